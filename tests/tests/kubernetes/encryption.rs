//! An encrypted claim, whose passphrase kubelet takes from a Secret.

use blockagent_tests::{Access, MIB};

use crate::lab::{self, Driver};

const PLAINTEXT: &str = "the plans are in the third drawer";

#[test]
fn a_pod_uses_an_encrypted_claim_through_a_resize_and_a_reboot() {
    let cluster = lab::exclusive();
    let (kubectl, guest) = (&cluster.kubectl, &cluster.guest);
    kubectl.run("create secret generic volume-passphrase --from-literal=passphrase=swordfish");
    kubectl.create(&kubectl.read(&lab::manifest_path("examples/encrypted-class.yaml"))[0]);
    let object = cluster.claim_object("blockagent-encrypted", Access::EXT4, 64 * MIB);
    let claim = cluster.create_claim(Driver::Local, &object);
    let mut pod = claim.pod(&format!(
        "trap 'exit 0' TERM; [ -e /data/note ] && echo found $(cat /data/note) || echo {PLAINTEXT} >/data/note
         while :; do sync /data/note; echo size $(($(stat -f -c '%b * %S' /data) >> 26)); sleep 2; done"
    ));
    pod["spec"]["restartPolicy"] = "Always".into();
    let pod = claim.start(pod);

    // It prints the filesystem's size in whole units of 64 MiB.
    pod.wait_for_text("size 0");
    claim.resize(128 * MIB);
    claim.wait_for_size(128 * MIB);
    pod.wait_for_text("size 1");

    cluster.reboot_node();
    let log = pod.wait_for_text(&format!("found {PLAINTEXT}\nsize"));
    assert!(!log.contains("size 0"), "{log}");
    let image = format!("/var/lib/blockagent/pool/{}/image", claim.id);
    guest.run(format!("printf swordfish | cryptsetup open --test-passphrase --key-file - {image}"));
    let elsewhere = "/var/lib/blockagent /var/lib/kubelet/plugins /var/lib/kubelet/pods";
    let outside =
        format!("find {elsewhere} -xdev -type f -exec grep -lF '{PLAINTEXT}' {{}} + || :");
    assert_eq!(guest.run(outside), "");

    pod.delete();
    claim.delete();
    assert_eq!(guest.run("dmsetup ls --target crypt"), "No devices found");
    kubectl.delete("storageclass/blockagent-encrypted secret/volume-passphrase");
}
