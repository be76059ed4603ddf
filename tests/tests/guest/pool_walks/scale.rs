//! A pool with many logical volumes.

use blockagent_tests::guest::{self, PoolLab};
use blockagent_tests::*;

use crate::pools::{POOL, pool_on_two_disks};

const VOLUMES: u32 = 200;

#[test]
fn with_200_logical_volumes_a_scrape_and_get_capacity_start_no_program() {
    let guest = guest::shared();
    let lab = PoolLab::new(&guest);
    pool_on_two_disks(&lab, "lvm");
    let class = lab.class(POOL);
    let room = class.capacity(Source::Empty).unwrap();
    let staged = lab.volume_in_use(POOL, "0", 2 * MIB, Access::Block);
    for name in 1..VOLUMES {
        class.create(&name.to_string(), 2 * MIB, Access::Block).unwrap();
    }

    let programs_started_by = |work: &dyn Fn()| {
        let mut trace = lab.start(format!(
            "strace -f -e trace=execve -e signal=none -o /run/trace -p {} 2>&1 & cat
             kill -INT $!; wait $! || :; echo programs: $(grep -c execve /run/trace)",
            lab.agent_pid()
        ));
        trace.expect("attached");
        work();
        trace.finish().rsplit_once("programs: ").unwrap().1.parse::<u32>().unwrap()
    };
    let reading = || {
        assert_eq!(
            lab.metrics().lines("blockagent_volume_info", &[("pool", POOL)]).len(),
            VOLUMES as usize
        );
        assert_eq!(class.capacity(Source::Empty).unwrap(), room - u64::from(VOLUMES) * 2 * MIB);
        assert_eq!(class.volumes().unwrap().len(), VOLUMES as usize);
        staged.stats().unwrap();
        staged.tear_down();
        // The pool's own rounds start none either.
        lab.run("sleep 5");
    };
    assert_eq!(programs_started_by(&reading), 0);
    assert_eq!(programs_started_by(&|| staged.bring_up()), 1);
    staged.tear_down();
}
