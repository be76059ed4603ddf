use super::*;

#[test]
fn an_endpoint_is_a_unix_socket_however_it_is_spelled() {
    for text in ["unix:///csi/a:b", "unix:/csi/a:b", "UNIX:///csi/a:b", "/csi/a:b"] {
        assert_eq!(endpoint(text), Ok("/csi/a:b".into()), "{text}");
    }
    assert_eq!(endpoint("unix://csi.sock"), Ok("csi.sock".into()));
    for text in ["", "unix://", "tcp://127.0.0.1:10000", "localhost:10000"] {
        assert!(endpoint(text).is_err(), "{text}");
    }
}

#[test]
fn legacy_xfs_is_taken_with_or_without_a_value() {
    let base = ["shim", "--backend=ebs", "--endpoint=unix:/a", "--node-id=i-1"];
    for (flag, on) in [
        ("--legacy-xfs", true),
        ("--legacy-xfs=true", true),
        ("--legacy-xfs=false", false),
        ("--node-expand-only", false),
    ] {
        let flags = Flags::try_parse_from(base.into_iter().chain([flag])).unwrap();
        assert_eq!(flags.legacy_xfs, on, "{flag}");
    }
}

#[test]
fn a_bad_command_line_is_refused_by_flag() {
    let cases = [
        ("--endpoint=unix:/a", "--backend"),
        ("--backend=disk", "--endpoint"),
        ("node", "--endpoint"),
        ("controller", "pre-stop-hook"),
        ("pre-stop-hook --node-name=../x", "--node-name"),
        ("node --endpoint=unix:/a --zone=a/b", "--zone"),
        ("node --endpoint=unix:/a --volume-attach-limit -2", "--volume-attach-limit"),
        ("node --endpoint=unix:/a --http-endpoint=9808", "--http-endpoint"),
        ("node --endpoint=unix:/a --kubelet-registration-path=/b", "--registration-dir"),
        ("node --endpoint=/a --registration-dir=/r --kubelet-registration-path=b", "absolute"),
        // Serving plain HTTP to someone who asked for TLS would be worse than not starting.
        ("node --endpoint=unix:/a --metrics-cert-file=/c", "--metrics-cert-file"),
    ];
    for (line, word) in cases {
        let error = Flags::try_parse_from(["shim"].into_iter().chain(line.split(' '))).unwrap_err();
        assert!(error.to_string().contains(word), "{line}: {error}");
    }
}

#[test]
fn an_http_endpoint_may_leave_out_its_host() {
    for (text, address) in [(":9808", "[::]:9808"), ("[::1]:1", "[::1]:1")] {
        assert_eq!(http_endpoint(text).unwrap().to_string(), address);
    }
}
