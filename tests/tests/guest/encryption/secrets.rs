//! Where a passphrase must not be found.

use blockagent_tests::guest::{self, PoolLab};
use blockagent_tests::*;

use super::*;
use crate::pools::discard;

/// Matches [`PASSPHRASE`], and is not in the command line that searches for it.
const PATTERN: &str = "correct [h]orse";

/// How often `pattern` is in the writable memory of the unit's program.
fn count_in_memory(guest: &Guest, unit: &str, pattern: &str) -> u32 {
    let script = format!(
        r#"pid=$(systemctl show --value -p MainPID {unit})
           awk '$2 == "rw-p" {{ print $1 }}' /proc/$pid/maps | while IFS=- read -r from to; do
               dd if=/proc/$pid/mem bs=4k skip=$((0x$from / 4096)) count=$(((0x$to - 0x$from) / 4096)) status=none
           done | grep -ac '{pattern}' || :"#
    );
    guest.run(script).parse().unwrap()
}

#[test]
fn the_passphrase_is_in_no_log_record_error_or_process() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    let spy =
        r#"cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ >>/run/seen 2>/dev/null; exec $tool "$@""#;
    lab.wrap_tool("cryptsetup", spy);
    lab.run("rm -f /run/key /run/old; systemctl restart blockagent");

    let volume = create(&guest, "default", Source::Empty, 32 * MIB, Access::EXT4).unwrap();
    let bad_option = volume.variant(|it| it.with_flags(&["no_such_option"]));
    let wrong = volume.variant(|it| it.with_passphrase(&format!("{PASSPHRASE}!")));
    for failing in [bad_option, wrong] {
        let status = failing.stage().unwrap_err();
        assert!(!format!("{status:?}").contains("horse"), "{status:?}");
    }
    assert!(!format!("{:?}", volume.stage_request()).contains("horse"));
    volume.bring_up();
    // Growth has the volume key in hand for a moment.
    volume.expand(48 * MIB).unwrap();
    let key = lab.run("dmsetup table --target crypt --showkeys | cut -d ' ' -f 6");
    assert_eq!((key.len(), count_in_memory(&guest, "blockagent", &key[..32])), (128, 0));

    assert_mentions(
        &lab.run(r"tr '\0' ' ' </run/seen"),
        &["luksFormat", "open", "--key-file=/proc/self/fd/"],
    );
    lab.run("journalctl --sync; journalctl -o export >/run/journal; blockctl volumes --json >/run/volumes");
    let places = "/run/seen /run/journal /run/volumes /run/blockagent /var/lib/blockagent";
    assert_eq!(lab.run(format!("grep -rl -D skip '{PATTERN}' {places} || [ $? = 1 ]")), "");
    assert!(!lab.metrics().0.contains("horse"));
    for (program, known) in [("blockagent", &*volume.id), ("blockagent-csi@local", "agent.sock")] {
        assert!(
            count_in_memory(&guest, program, known) > 0,
            "the search reads nothing of {program}"
        );
        assert_eq!(count_in_memory(&guest, program, PATTERN), 0, "{program}");
    }
    discard(&volume);
    lab.run("rm /run/seen /run/journal /run/volumes");
}
