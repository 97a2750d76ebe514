//! Gives the running threads of a survey their stacks.

use std::time::{Duration, Instant};

use slowcall_format::ThreadId;
use slowcall_format::base::log::LogError;
use slowcall_format::survey::{Survey, SurveyedState, SurveyedThread};

use super::processes::OpenProcesses;
use crate::collect::runtimes::interpreters::AnchoredFrame;
use crate::collect::runtimes::stacks::StackBuilder;
use crate::kernel::OneSample;
use crate::runtimes::frames::SourceFrames;
use crate::sys::procfs::{self, TaskStatus};

/// The running threads are watched for this long, to see whether they ever sleep.
const WATCH: Duration = Duration::from_millis(100);
const POLL_PERIOD: Duration = Duration::from_millis(2);
/// This many are sampled at a time, since each takes locked memory.
const MAX_PENDING: usize = 8;
const MAX_READINGS: usize = 20;

fn sleeps(ThreadId { pid, tid }: ThreadId) -> Option<u32> {
    Some(TaskStatus::try_read(&procfs::task_dir(pid, tid))?.number("voluntary_ctxt_switches"))
}

/// The frames on which two readings in a row agree, since one reading of a running interpreter may be torn.
fn agreed_frames(mut read: impl FnMut() -> Vec<AnchoredFrame>) -> Vec<AnchoredFrame> {
    let (mut last, mut longest) = (read(), Vec::new());
    for next in std::iter::repeat_with(read).take(MAX_READINGS) {
        let same = last.iter().rev().zip(next.iter().rev()).take_while(|(a, b)| a == b).count();
        if same > longest.len() {
            longest = next[next.len() - same..].into();
        }
        last = next;
    }
    longest
}

pub fn add_stacks(
    survey: &mut Survey,
    processes: &mut OpenProcesses,
    stacks: &mut StackBuilder,
    source_frames: &SourceFrames,
) {
    let mut running = Vec::from_iter(survey.threads.iter_mut().filter(|it| it.state == SurveyedState::Running));
    let (sleeps_before, began) = (Vec::from_iter(running.iter().map(|it| sleeps(it.id))), Instant::now());
    let (mut unsampled, mut pending, mut is_refused) = (0..running.len(), Vec::new(), false);
    while !running.is_empty() && began.elapsed() < WATCH {
        for index in unsampled.by_ref().take(MAX_PENDING - pending.len()) {
            let sample = OneSample::request(running[index].id).or_log("sample a running thread");
            is_refused |= sample.is_none();
            pending.extend(sample.map(|sample| (index, sample)));
        }
        std::thread::sleep(POLL_PERIOD);
        pending.retain_mut(|(index, sample)| {
            let SurveyedThread { id, stack: frames, .. } = &mut *running[*index];
            let taken = sample.take(|stack| {
                let interpreted =
                    agreed_frames(|| stacks.interpreters.read_blocked(processes, *id, source_frames).to_vec());
                frames.clear();
                stacks.add_frames(processes, stack, &interpreted, source_frames, frames);
            });
            taken.is_none()
        });
    }
    let watched = began.elapsed();
    for (thread, before) in running.into_iter().zip(sleeps_before) {
        if before.is_some() && sleeps(thread.id) == before {
            thread.lasted = watched.into();
        }
        if thread.stack.is_empty() {
            let frames =
                agreed_frames(|| stacks.interpreters.read_blocked(processes, thread.id, source_frames).to_vec());
            thread.stack.extend(frames.iter().map(|anchored| anchored.frame));
        }
    }
    let advice = "a running thread's stack needs perf events; `slowcall doctor` says how to allow them";
    survey.notes.extend(is_refused.then(|| advice.into()));
}
