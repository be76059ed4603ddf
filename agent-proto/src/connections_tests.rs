use std::pin::pin;

use super::*;

/// Admits a connection for each history, and takes it through that.
async fn admit_all(limit: &Arc<ConnectionLimit>, histories: &[&[Activity]]) -> Vec<Slot> {
    let mut slots = Vec::new();
    for history in histories {
        let slot = limit.try_admit().await.unwrap();
        history.iter().for_each(|&activity| slot.set_activity(activity));
        slots.push(slot);
    }
    slots
}

fn evicted(slots: &[Slot]) -> Vec<usize> {
    let cx = Context::from_waker(Waker::noop());
    (0..slots.len()).filter(|&index| slots[index].poll_evicted(&cx).is_ready()).collect()
}

const SILENT: &[Activity] = &[];
const STALLED: &[Activity] = &[Activity::Receiving];
const BUSY: &[Activity] = &[Activity::Busy];
const USED: &[Activity] = &[Activity::Busy, Activity::Idle];

#[tokio::test]
async fn the_longest_idle_connection_makes_room_and_an_unused_one_before_a_used_one() {
    // The first three connections, all later ones, and which is closed.
    let cases = [
        ([SILENT, SILENT, SILENT], SILENT, 0),
        ([BUSY, STALLED, SILENT], SILENT, 1),
        ([BUSY, USED, SILENT], SILENT, 2),
        ([BUSY, USED, SILENT], USED, 1),
    ];
    for (first, later, closed) in cases {
        let histories = [&first[..], &[later; SPARE_CONNECTIONS + 1]].concat();
        let slots = admit_all(&ConnectionLimit::new(3), &histories).await;
        assert_eq!(evicted(&slots), [closed], "{first:?}, then {later:?}");
    }
}

#[tokio::test]
async fn a_connection_waits_while_too_many_are_busy() {
    let limit = ConnectionLimit::new(2);
    let slots = admit_all(&limit, &[SILENT, BUSY, BUSY]).await;
    assert!(limit.try_admit().await.is_none());
    let (mut next, mut cx) = (pin!(limit.admit()), Context::from_waker(Waker::noop()));
    assert!((0..3).all(|_| next.as_mut().poll(&mut cx).is_pending()));
    slots[1].set_activity(Activity::Idle);
    next.await;
    assert_eq!(evicted(&slots), []);
}

#[tokio::test]
async fn only_another_callers_half_sent_request_counts_as_stalled() {
    let limit = ConnectionLimit::new(2);
    let slots = admit_all(&limit, &[STALLED, SILENT, USED, BUSY, STALLED]).await;
    assert!(limit.close_stalled(slots[0].id()));
    assert!(!limit.close_stalled(slots[0].id()));
    assert_eq!(evicted(&slots), [4]);
}
