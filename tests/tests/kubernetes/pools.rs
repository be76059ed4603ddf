//! Several pools on the node.

use blockagent_tests::guest::PoolLab;
use blockagent_tests::{Access, MIB, Source};

use crate::lab::{self, Driver, each};

#[test]
fn two_classes_put_their_volumes_in_two_pools_one_of_them_on_two_hot_plugged_nvme_disks() {
    let cluster = lab::exclusive();
    let node = PoolLab::new(&cluster.guest);
    let disks = [(); 2].map(|()| node.nvme(128 * MIB));
    node.configure(&PoolLab::table("fast", "lvm", &[&disks[0], &disks[1]]));
    let class = "examples/fast-class.yaml";
    cluster.kubectl.run(&format!("apply -f {}", lab::manifest_path(class).display()));
    let capacity = || cluster.local_csi().with_parameter("pool", "fast").capacity(Source::Empty);
    assert_eq!(blockagent_tests::retry(capacity).unwrap(), 0);
    drop(disks.map(|disk| node.add(disk)));
    assert_eq!(node.ready("fast", 2).available_bytes, capacity().unwrap());

    let wanted = [
        ("blockagent-local", Access::EXT4),
        ("blockagent-fast", Access::EXT4),
        ("blockagent-fast", Access::Block),
    ];
    let guest = &cluster.guest;
    let cluster = &*cluster;
    let found = each(wanted, |(class, access)| {
        let object = cluster.claim_object(class, access, 32 * MIB);
        let claim = cluster.create_claim(Driver::Local, &object);
        let file = if access == Access::Block { "/data" } else { "/data/note" };
        claim.run(&format!("echo {class} | dd of={file} conv=fsync status=none"));
        claim.release();
        assert_eq!(claim.run(&format!("head -c {} {file}", class.len())), class);

        let volume = guest.run(format!("blockctl volumes default/{} --json", claim.name));
        let volume: serde_json::Value = serde_json::from_str(&volume).unwrap();
        let stripes = guest.run(format!("lvs --noheadings -o stripes -S lv_name={}", claim.id));
        claim.delete();
        format!("{} {}", volume["pool"]["name"].as_str().unwrap(), stripes.trim())
    });
    assert_eq!(found, ["default ", "fast 2", "fast 2"]);
    cluster.kubectl.delete("storageclass/blockagent-fast");
}
