//! One line at the bottom of a terminal that says what slowcall is doing. Where standard error is no terminal, there is none.
//!
//! A thread of its own draws it, so that a terminal which has been stopped holds up no other work.

use std::io::{self, IsTerminal};
use std::sync::Once;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, SigmaskHow};
use nix::unistd::{getpgrp, tcgetpgrp};
use parking_lot::Mutex;
use slowcall_format::base::log::LogError;
use slowcall_format::base::text::Escaped;

use super::stderr;

const REFRESH: Duration = Duration::from_millis(200);

struct Activity {
    id: u64,
    text: String,
    began: Instant,
}

/// The number of activities so far, and those that are going on. The latest is shown.
static ACTIVITIES: Mutex<(u64, Vec<Activity>)> = Mutex::new((0, Vec::new()));

/// An activity is shown until this is dropped.
#[must_use]
pub struct Status(u64);

/// Whether standard error is a terminal, and slowcall is its foreground job.
pub fn is_watched() -> bool {
    io::stderr().is_terminal()
        && tcgetpgrp(io::stderr()) == Ok(getpgrp())
        && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
}

fn draw() -> ! {
    loop {
        std::thread::sleep(REFRESH);
        stderr::draw_status(|| {
            let (_, activities) = &*ACTIVITIES.lock();
            let (latest, seconds) = (activities.last()?, activities.first()?.began.elapsed().as_secs());
            is_watched().then(|| format!("slowcall: {} ({seconds} s)", Escaped(&latest.text)))
        });
    }
}

/// The thread takes no signal, whatever the others do with theirs later.
fn start_drawing() {
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK).or_log("block signals");
    std::thread::Builder::new().name("status".into()).spawn(|| draw()).or_log("start the thread for the status line");
    mask.and_then(|mask| mask.thread_set_mask().or_log("unblock signals"));
}

pub fn show(text: impl Into<String>) -> Status {
    static DRAWING: Once = Once::new();
    if io::stderr().is_terminal() {
        DRAWING.call_once(start_drawing);
    }
    let (count, activities) = &mut *ACTIVITIES.lock();
    *count += 1;
    activities.push(Activity { id: *count, text: text.into(), began: Instant::now() });
    Status(*count)
}

/// Whether any activity is going on.
pub fn is_shown() -> bool {
    !ACTIVITIES.lock().1.is_empty()
}

/// Ends every activity, as before a result is printed.
pub fn clear() {
    ACTIVITIES.lock().1.clear();
    stderr::erase_status();
}

impl Status {
    pub fn set(&self, text: String) {
        ACTIVITIES.lock().1.iter_mut().find(|it| it.id == self.0).into_iter().for_each(|it| it.text.clone_from(&text));
    }
}

impl Drop for Status {
    fn drop(&mut self) {
        let is_last = {
            let (_, activities) = &mut *ACTIVITIES.lock();
            activities.retain(|activity| activity.id != self.0);
            activities.is_empty()
        };
        if is_last {
            stderr::erase_status();
        }
    }
}
