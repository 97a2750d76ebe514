//! A moment has the same state at each zoom of the timeline, and the same as in the explanation.

use slowcall_analysis::explain::explain_indexed;
use slowcall_analysis::index::functions::FunctionTable;
use slowcall_analysis::index::recording::RecordingIndex;
use slowcall_analysis::units::Focus;
use slowcall_analysis::views::level_of_detail::Overview;
use slowcall_analysis::views::state_track::{StateInterval, StateKind, StateWindow};
use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Recording, ThreadId};

use super::scenarios;
use super::server::Incident::*;
use super::server::Simulation;

/// What a picture of `time` with 1,000 columns draws.
fn drawn(index: &RecordingIndex<'_>, thread: ThreadId, time: Interval) -> Vec<StateInterval> {
    let bars = Overview::new(index).bars(index, time, 1000);
    StateWindow::new(index, bars.long_calls().collect(), time, bars.resolution()).states(thread)
}

#[test]
fn a_state_that_a_picture_tells_apart_is_the_same_in_every_other_and_in_the_text() {
    let (mut random, mut compared) = (fastrand::Rng::with_seed(1), 0);
    let incidents = [Computation, LatePeer, BackgroundHolder, Convoy, Preemption];
    for scenario in incidents.into_iter().flat_map(scenarios).filter(|scenario| scenario.threads <= 8) {
        let work = Simulation::run(scenario).sketch.saved();
        let recording = Recording::open(&work.path("slowcall.data")).unwrap();
        let (functions, timeline) = (FunctionTable::new(&recording), recording.timeline());
        let index = RecordingIndex::new(&recording, &functions, &timeline);
        let (all, stall) = (index.recorded_time(), explain_indexed(&index, Focus::EVERYWHERE).stalls.remove(0));
        let (stall, thread) = (serde_json::to_value(&stall).unwrap(), stall.thread_id);
        let [start, length] = ["start_ns", "duration_ns"].map(|field| stall[field].as_u64().unwrap());

        for round in 0..20 {
            let moment = random.u64(if round % 2 == 0 { start..start + length } else { all.start.0..all.end.0 });
            let at_zoom = |power: u32| {
                let (width, part) = (1000u64 << power, random.u64(0..1000));
                let from = moment.saturating_sub(width / 1000 * part);
                let states = drawn(&index, thread, Interval::new(Nanos(from), Nanos(from + width)));
                let state = states.into_iter().find(|it| (it.time.start.0..it.time.end.0).contains(&moment))?;
                let is_told = !state.is_mixed && ![StateKind::Ready, StateKind::Asleep].contains(&state.kind);
                is_told.then(|| (state.kind, state.resource, state.other.map(|other| other.thread)))
            };
            let told = Vec::from_iter((4..24).step_by(3).filter_map(at_zoom));
            assert!(told.iter().all(|state| *state == told[0]), "{scenario:?} at {moment}: {told:?}");
            compared += told.len().saturating_sub(1);
        }

        // A request's time in the queue is not its thread's.
        let chief = crate::support::chief_part(&stall);
        if chief["cause"] != "queued" {
            let states = drawn(&index, thread, Interval::new(Nanos(start), Nanos(start + length)));
            let is_chief = |state: &&StateInterval| matches!(state.kind, StateKind::Known(cause) if serde_json::to_value(cause).unwrap() == chief["cause"]);
            let time: u64 = states.iter().filter(is_chief).map(|state| state.time.duration().0).sum();
            assert!(time.abs_diff(chief["ns"].as_u64().unwrap()) < length / 50, "{scenario:?}: {time} {chief}");
        }
    }
    assert!(compared > 1000, "{compared}");
}
