//! Standard error, with a way to defer writing to it.
//!
//! A write blocks for as long as a pipe is full or a terminal is stopped. That must not happen while a traced thread is
//! paused, so lines that are logged then are written afterwards.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

/// The most text that is deferred. Further lines are counted and dropped.
const MAX_PENDING_BYTES: usize = 4 << 20;

struct Pending {
    /// How many calls of [`deferring`] are under way.
    deferrals: usize,
    text: Vec<u8>,
    dropped_lines: u64,
}

static PENDING: Mutex<Pending> = Mutex::new(Pending { deferrals: 0, text: Vec::new(), dropped_lines: 0 });

/// Whether the terminal's last line is a status.
static HAS_STATUS: AtomicBool = AtomicBool::new(false);
const ERASE_LINE: &str = "\r\x1b[K";

/// A writer to standard error that obeys [`deferring`]. Each write must be a whole line.
pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut pending = PENDING.lock();
        if pending.deferrals == 0 {
            drop(pending);
            write_now(line);
        } else if pending.text.len() + line.len() <= MAX_PENDING_BYTES {
            pending.text.extend(line);
        } else {
            pending.dropped_lines += 1;
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Runs `work`, and only then writes the lines that any thread has logged meanwhile.
pub fn deferring<T>(work: impl FnOnce() -> T) -> T {
    PENDING.lock().deferrals += 1;
    let _even_on_panic = Deferral;
    work()
}

struct Deferral;

impl Drop for Deferral {
    fn drop(&mut self) {
        let mut pending = PENDING.lock();
        pending.deferrals -= 1;
        if pending.deferrals == 0 {
            let (text, dropped_lines) = (std::mem::take(&mut pending.text), std::mem::take(&mut pending.dropped_lines));
            drop(pending);
            if !text.is_empty() {
                write_now(&text);
            }
            if dropped_lines > 0 {
                tracing::warn!("{dropped_lines} further lines of the log were dropped");
            }
        }
    }
}

#[expect(
    clippy::let_underscore_must_use,
    reason = "a closed standard error must not stop a recorder, and there is nowhere else to say so"
)]
fn write_now(text: &[u8]) {
    let mut out = io::stderr().lock();
    let erasing = if HAS_STATUS.swap(false, Relaxed) { ERASE_LINE } else { "" };
    let _ = out.write_all(&[erasing.as_bytes(), text].concat());
}

/// Puts a line without an end in place of the last such one, cut to the terminal's width. Any other line replaces it.
pub(super) fn draw_status(text: impl FnOnce() -> Option<String>) {
    // Holding this makes sure that a status which has been erased is not drawn once more.
    let _out = io::stderr().lock();
    let is_deferred = PENDING.lock().deferrals > 0;
    if let Some(text) = text().filter(|_| !is_deferred) {
        let columns = rustix::termios::tcgetwinsize(io::stderr()).map_or(0, |size| usize::from(size.ws_col));
        write_now(String::from_iter(text.chars().take(columns.checked_sub(1).unwrap_or(79))).as_bytes());
        HAS_STATUS.store(true, Relaxed);
    }
}

pub(super) fn erase_status() {
    let _out = io::stderr().lock();
    write_now(&[]);
}
