//! Mount options, compared with what mount(8) makes of them.

use std::collections::BTreeSet;
use std::path::Path;

use blockagent_tests::process::try_run;
use blockagent_tests::*;

/// From mount(8) and libmount, and some that only work together.
const GENERIC: &str = "async atime noatime auto noauto context=system_u:object_r:tmp_t:s0 \
    fscontext=system_u:object_r:tmp_t:s0 defcontext=system_u:object_r:tmp_t:s0 \
    rootcontext=system_u:object_r:tmp_t:s0 seclabel smackfsdef=_ defaults dev nodev diratime \
    nodiratime dirsync exec noexec group nogroup iversion noiversion mand nomand _netdev nofail \
    relatime norelatime strictatime nostrictatime lazytime nolazytime suid nosuid silent loud owner \
    noowner remount ro rw sync user user=ada nouser users nousers X-note x-note=1 X-mount.mkdir \
    comment=a symfollow nosymfollow loop bind rbind move shared rshared slave rslave private \
    rprivate unbindable runbindable nonsense user,exec noatime,norelatime \
    strictatime,nostrictatime ro,rw";

/// From ext4(5), and then those that only the kernel documents. `abort` leaves errors, so is last.
const EXT4: &str = "acl noacl bsddf minixdf check=none nocheck debug errors=continue \
    errors=remount-ro grpid bsdgroups nogrpid sysvgroups grpquota noquota quota usrquota nouid32 \
    oldalloc orlov resgid=7 resuid=7 user_xattr nouser_xattr norecovery noload ro,noload \
    data=journal data=ordered data=writeback data_err=ignore data_err=abort barrier=0 barrier=1 \
    barrier nobarrier commit=30 jqfmt=vfsold jqfmt=vfsv0 jqfmt=vfsv1 journal_checksum \
    nojournal_checksum journal_async_commit journal_async_commit,data=writeback \
    inode_readahead_blks=64 inode_readahead_blks=3 stripe=16 delalloc nodelalloc \
    max_batch_time=100 min_batch_time=10 journal_ioprio=2 auto_da_alloc noauto_da_alloc \
    noinit_itable init_itable init_itable=5 discard nodiscard block_validity noblock_validity \
    dioread_lock dioread_nolock max_dir_size_kb=64 i_version nombcache prjquota \
    dax dax=always dax=inode dax=never nodioread_nolock no_mbcache nobh bh inlinecrypt \
    mb_optimize_scan=0 prefetch_block_bitmaps no_prefetch_block_bitmaps warn_on_error \
    nowarn_on_error reservation noreservation commit=soon abort";

/// From xfs(5), with those that it lists as removed.
const XFS: &str = "allocsize=64k attr2 noattr2 dax dax=always dax=inode dax=never discard nodiscard \
    grpid bsdgroups nogrpid sysvgroups filestreams ikeep noikeep inode32 inode64 largeio nolargeio \
    logbufs=4 logbufs=99 logbsize=64k noalign norecovery ro,norecovery nouuid noquota uquota \
    usrquota quota uqnoenforce qnoenforce gquota grpquota gqnoenforce pquota prjquota pqnoenforce \
    sunit=8,swidth=8 sunit=8 swalloc wsync delaylog nodelaylog ihashsize=1 irixsgid osyncisdsync \
    barrier nobarrier debug";

fn options_at(path: &Path) -> BTreeSet<String> {
    let mount = kernel::mount_at(path);
    mount.options.into_iter().chain(mount.filesystem_options).collect()
}

cases!(an_option_is_accepted_just_when_mount_accepts_it_and_gives_the_same_mount:
    ext4 = ("ext4", "errors=remount-ro", EXT4), xfs = ("xfs", "nouuid", XFS));
fn an_option_is_accepted_just_when_mount_accepts_it_and_gives_the_same_mount(
    (filesystem, agents_own, specific): (&'static str, &str, &str),
) {
    let (node, access) = (Node::start(), Access::Filesystem(filesystem));
    let (ours, theirs) =
        (node.disk("data", access.small_size()), node.disk("twin", access.small_size()));
    ours.format(filesystem);
    theirs.format(filesystem);
    let dir = node.scratch.dir("by-hand");

    let (mut accepted, mut differences) = (0, Vec::new());
    for option in GENERIC.split(' ').chain(specific.split(' ')) {
        let line =
            format!("mount -t {filesystem} -o {agents_own},{option} {}", theirs.device.display());
        let by_mount = try_run(&line, &dir).status.success().then(|| {
            let options = options_at(&dir);
            run("umount", &dir);
            // With `loop`, a loop device has the disk open for a moment longer.
            wait_until("mount's own loop device to go", || {
                kernel::loops_under(&theirs.image).len() == 1
            });
            options
        });
        let volume = node.disks().volume("data", access).with_flags(&[option]);
        let by_agent = volume.stage().map(|()| {
            let options = options_at(&volume.staging);
            volume.unstage().unwrap();
            options
        });
        accepted += usize::from(by_mount.is_some());
        if by_mount.as_ref() != by_agent.as_ref().ok() {
            differences.push(format!("{option}: mount gives {by_mount:?}, the agent {by_agent:?}"));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    assert!(accepted > 70, "mount accepted only {accepted} options");
    node.assert_released();
}

#[test]
fn options_that_were_copied_from_examples_reach_a_new_volume_and_its_pod() {
    let node = Node::start();
    let volume = node.local().create("data", 32 * MIB, Access::EXT4).unwrap();
    let volume = volume.with_flags(&["debug", "norelatime", "dax=never", "user,exec"]);
    volume.bring_up();
    volume.write(b"it mounts");
    let target = kernel::mount_at(&volume.target);
    assert!(target.has("debug") && target.has("nosuid") && !target.has("noexec"), "{target:?}");
    volume.tear_down();
}

/// The guest's tests mount one, as its kernel has quotas.
#[test]
fn prjquota_on_a_filesystem_that_was_made_without_it_says_how_to_add_the_feature() {
    let node = Node::start();
    let disk = node.disk("data", 32 * MIB);
    disk.format("ext4");
    let volume = node.disks().volume("data", Access::EXT4).with_flags(&["prjquota"]);
    volume
        .stage()
        .refused(Code::FailedPrecondition, &["project feature", "tune2fs -O quota,project"]);

    let blank = node.disk("blank", 32 * MIB);
    let before = blank.digest();
    let ext3 = node.disks().volume("blank", Access::Filesystem("ext3")).with_flags(&["prjquota"]);
    ext3.stage().refused(Code::InvalidArgument, &["prjquota", "ext3"]);
    assert_eq!(blank.digest(), before);
}

cases!(a_dirty_journal_on_a_read_only_device_is_named_and_both_cures_work:
    ext4 = Access::EXT4, xfs = Access::XFS);
fn a_dirty_journal_on_a_read_only_device_is_named_and_both_cures_work(access: Access) {
    let node = Node::start();
    let disk = node.disk("data", access.small_size());
    let volume = node.disks().volume("data", access);
    volume.bring_up();
    volume.write(b"only in the journal");
    run("xfs_io -x -c shutdown", &volume.target);
    volume.tear_down();

    // A device of its own, since the read-only flag of a loop device outlives its detach.
    let read_only = Disk::attach(&disk.image, "--read-only");
    node.link("copy", &read_only);
    let reader = node.disks().volume("copy", access).with_mode(Mode::SingleNodeReaderOnly);
    let words = ["not unmounted cleanly", "read-only device", "writable", "norecovery"];
    reader.stage().refused(Code::FailedPrecondition, &words);
    reader.with_flags(&["norecovery"]).stage().unwrap();
    reader.unstage().unwrap();

    if access == Access::EXT4 {
        let writable = volume.with_flags(&["noload"]);
        writable.stage().refused(Code::FailedPrecondition, &["needs replay", "add ro"]);
    }
    volume.bring_up();
    volume.tear_down();
    run("blockdev --flushbufs", &read_only.device);
    reader.bring_up();
    reader.assert_holds(b"only in the journal");
    reader.tear_down();
}
