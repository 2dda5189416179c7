use pmu_core::{Details, Event, Handled, Interrupted, Refusal, SampleFlags, Skid};
use pmu_tests::{Rig, machine};
use std::sync::Arc;

const KERNEL: u64 = 0xFFFF_8000_0000_1000;
const CUT: SampleFlags = SampleFlags::STACK_CUT_SHORT;
const SAMPLED: Event = Event::INSTRUCTIONS.period(100).with_stack();

/// Its unwinder offers all of `stack`, even after it has been told to stop.
fn rig_with(stack: impl IntoIterator<Item = u64>) -> Rig {
    let stack: Vec<u64> = stack.into_iter().collect();
    let unwinder = move |_: &Interrupted, frame: &mut dyn FnMut(u64) -> bool| {
        stack.iter().for_each(|&address| _ = frame(address));
    };
    Rig::with(machine("skylake"), Rig::options().unwinder(Box::leak(Box::new(unwinder))))
}

fn next(rig: &Rig) -> Option<(SampleFlags, Vec<u64>)> {
    let mut details = Details::new();
    rig.pmu.next_sample(&mut details).map(|sample| (sample.flags, details.stack().to_vec()))
}

#[test]
fn stacks_are_refused_without_an_unwinder() {
    assert_eq!(Rig::new("skylake").refusal(SAMPLED), Refusal::NeedsUnwinder);
}

#[test]
fn a_stack_of_any_depth_comes_whole_or_flagged() {
    for depth in [0, 1, 7, 8, 9, 126, 127, 128, 1000] {
        let rig = rig_with(0..depth);
        rig.open(SAMPLED);
        let flags = if depth > 127 { CUT } else { SampleFlags::empty() };
        // Often enough to go round the ring.
        for _ in 0..300 {
            rig.user(100);
            assert_eq!(next(&rig), Some((flags, (0..depth.min(127)).collect())));
        }
        assert_eq!(next(&rig), None);
    }
}

#[test]
fn a_reader_may_take_the_frames_or_skip_them() {
    let rig = rig_with(0..20);
    rig.open(SAMPLED);
    rig.user(300);
    assert_eq!(next(&rig), Some((SampleFlags::empty(), (0..20).collect())));
    let rest: Vec<_> = rig.samples().iter().map(|sample| (sample.count, sample.flags)).collect();
    assert_eq!(rest, [(200, SampleFlags::empty()), (300, SampleFlags::empty())]);
}

#[test]
fn only_an_event_that_asks_gets_a_stack() {
    let rig = rig_with(0..20);
    rig.open(Event::INSTRUCTIONS.period(100));
    rig.user(100);
    assert_eq!(next(&rig), Some((SampleFlags::empty(), vec![])));
}

#[test]
fn a_stack_with_no_room_is_lost_and_harms_no_other() {
    let rig = rig_with(0..30);
    let id = rig.open(SAMPLED);
    rig.user(6000);
    // Each takes 5 of the 256 cells.
    let totals = rig.pmu.close(id).unwrap().samples;
    assert_eq!((totals.overflows, totals.kept, totals.lost), (60, 51, 9));
    let kept: Vec<_> = std::iter::from_fn(|| next(&rig)).collect();
    assert_eq!(kept, vec![(SampleFlags::empty(), (0..30).collect()); 51]);
}

#[test]
fn a_user_only_stack_ends_before_a_kernel_address() {
    for (event, expected) in [
        (SAMPLED.user_only(), (CUT, vec![1])),
        (SAMPLED, (SampleFlags::empty(), vec![1, KERNEL, 2])),
    ] {
        let rig = rig_with([1, KERNEL, 2]);
        rig.open(event);
        rig.user(100);
        assert_eq!(next(&rig), Some(expected));
    }
}

#[test]
fn the_skid_policy_covers_the_stack() {
    let (user, skidded) = (SAMPLED.user_only(), SampleFlags::SKIDDED_INTO_KERNEL);
    for (event, expected) in [
        (user, Some((skidded | SampleFlags::SCRUBBED, vec![]))),
        (user.on_skid(Skid::Drop), None),
        (user.on_skid(Skid::Keep).privileged(), Some((skidded, vec![1, KERNEL]))),
    ] {
        let rig = rig_with([1, KERNEL]).skid(10);
        rig.open(event);
        rig.user(100);
        rig.kernel(50);
        assert_eq!(next(&rig), expected);
    }
}

#[test]
fn a_late_sample_has_no_stack() {
    let rig = rig_with([1, 2]).skid(1000);
    let id = rig.open(SAMPLED);
    rig.user(100);
    rig.pmu.close(id).unwrap();
    assert_eq!(next(&rig), Some((SampleFlags::LATE, vec![])));
}

#[test]
fn a_deferred_pmi_has_no_stack_since_that_has_moved_on() {
    let rig = rig_with([1, 2]).skid(1000);
    let pmu = Arc::downgrade(&rig.pmu);
    // The callback of the late sample stands for an NMI inside `close`.
    let nmi = move |_: &_| {
        let handled = pmu.upgrade().unwrap().handle_pmi(Interrupted::from_frame(KERNEL, 0, KERNEL));
        assert_eq!(handled, Handled::Deferred);
    };
    let closed = rig.open(Event::CYCLES.period(100).on_overflow(Box::leak(Box::new(nmi))));
    rig.open(SAMPLED);
    rig.user(100);
    rig.pmu.close(closed).unwrap();
    assert_eq!(next(&rig), Some((SampleFlags::LATE, vec![])));
    assert_eq!(next(&rig), Some((CUT, vec![])));
}
