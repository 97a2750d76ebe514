//! The recorder's loop: what it sees to in each round, and how long it sleeps in between.

use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use super::chore::Chore;
use super::keeping::Keeping;
use super::live::Question;
use super::tracer::Tracer;
use crate::base::text::note;
use crate::process::launch::Child;
use crate::process::signals::Signals;

const MIN_SLEEP: Duration = Duration::from_micros(50);
const MAX_SLEEP: Duration = Duration::from_millis(10);
/// A flight recorder has no rings to drain, and waking up is most of what it costs.
const MAX_FLIGHT_SLEEP: Duration = Duration::from_millis(30);
const SECOND: Duration = Duration::from_secs(1);
const CLOCK_POINT_EVERY: Duration = Duration::from_secs(10);

/// Until the time is up, the user has had enough, or nothing is left to trace.
pub fn run(
    tracer: &mut Tracer,
    keeping: &mut Keeping,
    questions: Receiver<Question>,
    mut child: Option<&mut Child>,
    signals: &Signals,
) {
    let began = Instant::now();
    let end = tracer.options.duration.and_then(|duration| began.checked_add(duration.into()));
    let (mut sweep, mut govern) = (Chore::after(MAX_SLEEP), Chore::after(SECOND / 10));
    let (mut flush, mut clock_point) = (Chore::after(Duration::ZERO), Chore::after(Duration::ZERO));
    let (mut sleep, mut last_retirement) = (MIN_SLEEP, began);
    let max_sleep = if matches!(keeping, Keeping::Outliers(_)) { MAX_FLIGHT_SLEEP } else { MAX_SLEEP };
    let (mut was_asked, mut is_outliving) = (false, false);
    while !tracer.sink.has_failed() && end.is_none_or(|end| Instant::now() < end) {
        let served = tracer.serve_gates();
        sleep = match tracer.drain() {
            0.25.. => Duration::ZERO,
            _ if served => MIN_SLEEP,
            0.05.. => sleep / 2,
            _ => (sleep + sleep / 4 + MIN_SLEEP / 10).min(max_sleep),
        };
        if sweep.is_due() || tracer.is_short_of_stacks() {
            sweep = Chore::after(tracer.sweep());
        }
        if govern.is_due() {
            if tracer.govern() {
                last_retirement = Instant::now();
            }
            govern = Chore::after((last_retirement.elapsed() / 8).clamp(SECOND / 10, SECOND / 2));
        }
        if flush.is_due() {
            let point = tracer.clock.adjust();
            if clock_point.is_due() {
                tracer.sink.context().clock.push(point);
                clock_point = Chore::after(CLOCK_POINT_EVERY);
            }
            tracer.sink.flush(&tracer.library);
            flush = Chore::after(SECOND);
        }
        let has_children = child.as_mut().map(|child| child.reap(|pid, ending| tracer.last_look(pid, ending)));
        // A command that the user has stopped didn't crash.
        tracer.deaths.retain(|_| !was_asked);
        keeping.tend(tracer);
        if questions.try_recv().is_ok_and(|question| !answer(tracer, keeping, question)) {
            return;
        }

        let is_running = child.as_ref().is_some_and(|child| child.status().is_none());
        match has_children {
            _ if is_running => {}
            _ if tracer.images.is_empty() => return,
            Some(has_children) if !has_children || was_asked || !tracer.options.children => return,
            Some(_) if !is_outliving && !tracer.live_processes().is_empty() => {
                is_outliving = true;
                note("the command has ended; still tracing the processes that it left, until they end or Ctrl-C");
            }
            _ => {}
        }
        let left = end.map_or(sleep, |end| end.saturating_duration_since(Instant::now()));
        match (signals.sleep(sleep.min(left)), child.as_ref().filter(|_| is_running)) {
            (None, _) => {}
            (Some(_), None) => return,
            (Some(request), Some(child)) => {
                was_asked = true;
                child.pass_on(request);
            }
        }
    }
}

/// Returns whether to go on.
fn answer(tracer: &mut Tracer, keeping: &mut Keeping, question: Question) -> bool {
    match (question, keeping) {
        (Question::Stop, _) => return false,
        (Question::Figures { of_all, answer }, keeping) => drop(answer.send(keeping.figures(tracer, of_all))),
        (Question::Snapshot(answer), Keeping::Outliers(flight)) => {
            let _ = answer.send(flight.write_requested(tracer).map_err(|error| error.to_string()));
        }
        (Question::Snapshot(answer), _) => {
            let _ =
                answer.send(Err("it is not a flight recorder; start one with `slowcall record --when RULE`".into()));
        }
    }
    true
}
