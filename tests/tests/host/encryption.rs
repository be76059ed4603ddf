//! What is decided about encryption before anything is opened. The guest has the rest.

use std::fs;
use std::path::Path;

use blockagent_tests::*;

const HEADER: u64 = 16 * MIB;

fn class(node: &Node) -> Csi {
    node.local().with_parameter("encrypted", "True")
}

#[test]
fn a_claim_gets_its_full_size_and_the_header_is_extra() {
    let node = Node::builder().pool(Pool::Ext4, 512 * MIB).start();
    let room = node.local().capacity(Source::Empty).unwrap();
    assert_eq!(class(&node).capacity(Source::Empty).unwrap(), room - HEADER);

    let mut request = Csi::create_request(Source::Empty, "data", 32 * MIB, Access::EXT4);
    request.capacity_range.as_mut().unwrap().limit_bytes = 32 * MIB as i64;
    for _repeat in 0..2 {
        assert_eq!(
            class(&node).create_with(request.clone()).unwrap().capacity_bytes,
            32 * MIB as i64
        );
    }
    let volume = class(&node).volume(&Node::id_of("pool", "data"), Access::EXT4);
    assert_eq!(data::size(&node.image(&volume.id)), 32 * MIB + HEADER);
    assert_eq!(volume.controller_expand(40_000_000).unwrap().capacity_bytes, 39 * MIB as i64);
    assert_eq!(data::size(&node.image(&volume.id)), 39 * MIB + HEADER);

    let snapshot = volume.snapshot("moment").unwrap();
    assert_eq!(snapshot.size_bytes, 40_000_000);
    let source = Source::Snapshot(&snapshot.snapshot_id);
    let restored = class(&node).create_from(source, "restored", 40_000_000, Access::EXT4).unwrap();
    assert_eq!(node.inspect(&restored.id).size_bytes, 39 * MIB);
    let too_small = class(&node).create_from(source, "small", 32 * MIB, Access::EXT4);
    too_small.refused(Code::OutOfRange, &[&(39 * MIB).to_string()]);

    let smallest = class(&node).create("xfs", MIB, Access::XFS).unwrap();
    assert_eq!(node.inspect(&smallest.id).size_bytes, 300 * MIB);
}

#[test]
fn a_copy_is_encrypted_as_its_source_is_or_is_refused_at_creation() {
    let node = Node::start();
    let (plain_class, encrypted_class) = (&**node.local(), &class(&node));
    for (own, other, name, words) in [
        (encrypted_class, plain_class, "secret", ["is encrypted", "class with encrypted"]),
        (plain_class, encrypted_class, "open", ["is not encrypted", "class without encrypted"]),
    ] {
        let volume = own.create(name, 32 * MIB, Access::EXT4).unwrap();
        let snapshot = volume.snapshot(&format!("of-{name}")).unwrap().snapshot_id;
        for source in [Source::Snapshot(&snapshot), Source::Volume(&volume.id)] {
            node.assert_unchanged_by(|| other.create_from(source, "copy", 0, Access::EXT4))
                .refused(Code::InvalidArgument, &words);
        }
        other.create(name, 32 * MIB, Access::EXT4).refused(Code::AlreadyExists, &["encryption"]);
        let copy = node.blockctl(&["--json", "clone", name, &format!("{name}-2")]).json();
        assert_eq!(copy["encrypted"], name == "secret");
    }
    let mistyped = node.local().with_parameter("encrypted", "yes").create("x", MIB, Access::Block);
    mistyped.refused(Code::InvalidArgument, &["encrypted = \"yes\""]);
}

cases!(encryption_is_refused_on_a_disk_with_plain_data: filesystem = Access::EXT4, raw = Access::Block);
fn encryption_is_refused_on_a_disk_with_plain_data(access: Access) {
    let node = Node::start();
    let disk = node.disk("data", 64 * MIB);
    let volume = node.disks().volume("data", access).encrypted("key");
    let assert_refused = |found| {
        let before = disk.digest();
        volume.stage().refused(Code::FailedPrecondition, &["not encrypted", found, "in place"]);
        assert_eq!(disk.digest(), before);
    };
    disk.write_at(MIB, b"a raw database");
    assert_refused("data at byte 1048576");
    disk.format("ext4");
    assert_refused("ext4");

    let plain = node.disks().volume("data", access);
    plain.stage().unwrap();
    volume.stage().refused(Code::AlreadyExists, &["without encryption"]);
    volume.publish().refused(Code::FailedPrecondition, &["without encryption"]);
    plain.unstage().unwrap();
    assert_eq!(node.tools.count("cryptsetup"), 0);
}

#[test]
fn a_header_is_written_only_where_a_filesystem_could_be() {
    let node = Node::start();
    let disks =
        [("blank", 64), ("used", 64), ("small", 24)].map(|(id, size)| node.disk(id, size * MIB));
    let handle = |id| node.disks().volume(id, Access::EXT4);
    handle("used").bring_up();
    handle("used").tear_down();
    disks[1].zero(0, 64 * MIB);
    let created_plain = node.local().create("plain", 64 * MIB, Access::EXT4).unwrap();
    let before = disks.each_ref().map(Disk::digest);

    let cases = [
        (handle("used"), "blockctl forget"),
        (handle("blank").with_flags(&["x-blockagent.format=never"]), "format=never"),
        (handle("blank").with_mode(Mode::SingleNodeReaderOnly), "read-only"),
        (created_plain, "created unencrypted"),
    ];
    for (volume, words) in cases {
        volume.encrypted("key").stage().refused(Code::FailedPrecondition, &[words]);
    }
    handle("small")
        .encrypted("key")
        .stage()
        .refused(Code::OutOfRange, &["the header takes 16 MiB"]);
    handle("blank")
        .encrypted("")
        .stage()
        .refused(Code::FailedPrecondition, &["needs a passphrase"]);
    let misspelt = handle("blank").with_context("x-blockagent.encrypt", "true");
    misspelt.stage().refused(Code::InvalidArgument, &["write x-blockagent.encrypted"]);
    assert_eq!((disks.each_ref().map(Disk::digest), node.tools.count("cryptsetup")), (before, 0));
    node.assert_released();
}

#[test]
fn a_header_that_a_full_pool_has_no_room_for_is_blamed_on_the_pool() {
    let node = Node::builder().pool(Pool::Ext4, 256 * MIB).start();
    let volume = class(&node).create("data", 32 * MIB, Access::EXT4).unwrap();
    node.fill_pool(0);
    volume
        .with_passphrase("key")
        .stage()
        .refused(Code::ResourceExhausted, &["pool's filesystem is full"]);
    node.assert_released();
}

#[test]
fn a_passphrase_alone_gets_a_warning_or_on_a_new_raw_disk_a_refusal() {
    let node = Node::start();
    let _disk = node.disk("data", 32 * MIB);
    let [raw, filesystem] = [Access::Block, Access::EXT4]
        .map(|it| node.disks().volume("data", it).with_passphrase("key"));
    for raw in [raw.with_mode(Mode::MultiNodeMultiWriter), raw.clone()] {
        raw.stage().refused(Code::FailedPrecondition, &["volume attribute x-blockagent.encrypted"]);
    }
    for volume in [filesystem, raw] {
        volume.stage().unwrap();
        volume.unstage().unwrap();
    }
    assert_mentions(&node.agent_log(), &["it is not encrypted, as that was not asked for"]);
}

#[test]
fn without_cryptsetup_only_encrypted_volumes_fail_and_the_doctor_minds_only_then() {
    let node = Node::start();
    node.tools.remove("cryptsetup");
    assert_mentions(&node.blockctl(&["doctor"]).success(), &["not in use, and would fail"]);
    let volume =
        class(&node).create("data", 32 * MIB, Access::EXT4).unwrap().with_passphrase("key");
    node.assert_unchanged_by(|| volume.stage())
        .refused(Code::FailedPrecondition, &["cryptsetup package"]);
    node.blockctl(&["doctor"]).failure(&["encryption"]);
}

#[test]
fn blockctl_refuses_a_key_file_that_it_cannot_use() {
    let node = Node::start();
    node.blockctl(&["create", "data", "--encrypt"]).success();
    let key = node.scratch.join("key");
    let mount = || node.blockctl(&["mount", "data", "--key-file", key.to_str().unwrap()]);
    mount().failure(&["key file", "No such file"]);
    for (length, words) in [(0, "empty"), (8193, "over 8192 bytes")] {
        fs::write(&key, vec![b'k'; length]).unwrap();
        mount().failure(&[words]);
    }
    node.blockctl(&["mount", "data"]).failure(&["no terminal", "--key-file"]);
    node.assert_released();
}

#[test]
fn the_records_and_the_header_of_format_2_are_still_understood() {
    let node = Node::builder().stopped();
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/format-2");
    run(&format!("cp -r {}/.", fixture.display()), &node.scratch);
    let id = Node::id_of("pool", "vault");
    fs::File::create(node.image(&id)).unwrap().set_len(32 * MIB + HEADER).unwrap();
    node.start_agent();

    let volume = node.inspect(&id);
    assert_eq!(
        (volume.encrypted, volume.size_bytes, volume.limits.unwrap().read_iops),
        (true, 32 * MIB, 500)
    );
    let pulled = node.inspect("vol-0a1b");
    assert_eq!(
        (&*pulled.problems[0].reason, pulled.limits.unwrap().write_iops),
        ("disk_gone", 200)
    );
    assert_eq!(pulled.staging.unwrap().luks_device, "/dev/nvme999n1");

    let (disk, key) = (node.disk("raw", 32 * MIB), node.scratch.join("key"));
    fs::write(&key, "key").unwrap();
    for subsystem in ["blockagent", "blockagent-new"] {
        let options =
            format!("-q --pbkdf pbkdf2 --pbkdf-force-iterations 1000 --subsystem {subsystem}");
        run(&format!("cryptsetup luksFormat {options} --key-file {}", key.display()), &disk.device);
        node.disks()
            .volume("raw", Access::Block)
            .stage()
            .refused(Code::FailedPrecondition, &["is encrypted"]);
    }
}
