//! Project quotas, which need a kernel that has them.

use blockagent_tests::guest;
use blockagent_tests::*;

use crate::support::attached_ebs;

cases!(a_volume_that_is_formatted_for_prjquota_mounts_and_holds_a_project_to_its_limit:
    ext4 = Access::EXT4, xfs = Access::XFS);
fn a_volume_that_is_formatted_for_prjquota_mounts_and_holds_a_project_to_its_limit(access: Access) {
    let guest = guest::shared();
    let (ebs, volume) = attached_ebs(&guest, access);
    let volume = volume.variant(|it| it.with_flags(&["prjquota"]));
    volume.bring_up();
    let (root, staging) = (volume.target.display(), volume.staging.display());
    // On ext4, root may go over a limit.
    let printed = guest.run(format!(
        "cd {root}; mkdir -m 777 limited; chattr +P -p 7 limited
         xfs_quota -x -f -c 'limit -p bhard=1m 7' {staging}; cd limited
         ! setpriv --reuid=1000 --inh-caps=-all dd if=/dev/zero of=file bs=1M count=2 2>&1
         stat -c %s file"
    ));
    let written: u64 = printed.lines().last().unwrap().parse().unwrap();
    assert!((1..=MIB).contains(&written), "{printed}");
    volume.tear_down();
    guest.detach(&ebs);
}
