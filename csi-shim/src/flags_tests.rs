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
        ("--legacy-xfs=1", true),
        ("--legacy-xfs=T", true),
        ("--legacy-xfs=False", false),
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
        ("node --endpoint=unix:/a --legacy-xfs=yes", "true or false"),
        ("node --endpoint=unix:/a --extra-tags=a=b", "--extra-tags"),
    ];
    for (line, word) in cases {
        let error = Flags::try_parse_from(["shim"].into_iter().chain(line.split(' '))).unwrap_err();
        assert!(error.to_string().contains(word), "{line}: {error}");
    }
}

#[test]
fn only_the_local_driver_shortens_a_long_node_name_and_never_a_given_id() {
    let name = format!("{}.example.internal", "n".repeat(60));
    let id = |flags: String| {
        let line = format!("shim --endpoint=unix:/a {flags}");
        Flags::try_parse_from(line.split(' ')).unwrap().settings().map(|it| it.node_id)
    };
    let shortened = blockagent_proto::id::for_node(&name);
    assert_eq!(id(format!("--backend=local --node-name={name}")), Ok(shortened));
    assert_eq!(id(format!("--backend=disk --node-name={name}")), Ok(name.clone()));
    assert!(id(format!("--backend=local --node-id={name}")).unwrap_err().contains("63"));
}

fn node_flags(line: &str) -> Flags {
    let base = ["shim", "node", "--endpoint=unix:/a"];
    Flags::try_parse_from(base.into_iter().chain(line.split_whitespace())).unwrap()
}

#[test]
fn each_flag_of_the_ebs_plugin_is_taken_and_those_without_effect_are_named() {
    let cases = [
        ("", ""),
        ("--v=2 --v 7", "--v"),
        ("-v=2 -v 3 -v4", "--v"),
        ("--vmodule=node=4,mount*=2 --log-flush-frequency 5s", "--vmodule --log-flush-frequency"),
        ("--logtostderr --log-text-split-stream=0", "--logtostderr --log-text-split-stream"),
        ("--log-json-split-stream=True", "--log-json-split-stream"),
        ("--log-text-info-buffer-size=2Ki", "--log-text-info-buffer-size"),
        ("--log-json-info-buffer-size=1M", "--log-json-info-buffer-size"),
        ("--metadata-sources=imds --metadata-sources kubernetes", "--metadata-sources"),
        ("--csi-mount-point-prefix=", "--csi-mount-point-prefix"),
        ("--enable-otel-tracing --volume-attach-limit -1", "--enable-otel-tracing"),
        ("--windows-host-process=false", "--windows-host-process"),
        ("--logging-format=text", ""),
        ("--logging-format=json", ""),
        ("--logging-format=xml", "--logging-format"),
    ];
    for (line, ignored) in cases {
        assert_eq!(node_flags(line).ignored().join(" "), ignored, "{line}");
    }
}

#[test]
fn an_empty_value_unsets_a_flag_as_it_does_in_the_ebs_plugin() {
    let set = "--http-endpoint=:1 --kubeconfig=/k --metrics-key-file=/key";
    let emptied = format!("{set} --http-endpoint= --kubeconfig= --metrics-key-file=");
    for (line, is_set) in [("", false), (set, true), (&emptied, false)] {
        let flags = node_flags(line);
        let addresses = [flags.http_endpoint.is_some(), flags.ebs.kubeconfig.is_some()];
        assert_eq!((addresses, flags.metrics_need_tls()), ([is_set; 2], is_set), "{line}");
    }
}

#[test]
fn an_http_endpoint_may_leave_out_its_host() {
    for (text, address) in [(":9808", "[::]:9808"), ("[::1]:1", "[::1]:1")] {
        assert_eq!(http::parse_endpoint(text).unwrap().to_string(), address);
    }
}
