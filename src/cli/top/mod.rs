//! `slowcall top`: a recorder that writes nothing lasting, and a thread that shows its figures.

mod screen;
mod table;

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use slowcall_analysis::stats::report::{DEPENDENCIES_MODULE, REQUESTS_MODULE};
use slowcall_format::base::log::LogError;
use slowcall_instrument::elf::debug::DebugSearch;
use slowcall_recorder::options::{Keep, TraceTarget};
use slowcall_recorder::sys::terminal::stderr;
use slowcall_recorder::{LiveFunction, RecorderHandle};

use screen::{InputMode, Screen};

use super::record::TracingArguments;

const REFRESH: Duration = Duration::from_secs(1);
const FIRST_REFRESH: Duration = Duration::from_millis(200);

/// Watch a process's functions live; Enter explains a function's slowest call
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slowcall top -p 4127")]
pub struct Arguments {
    /// The process to trace until q, Ctrl-C or its end; it is then restored
    #[arg(short, long, value_parser = clap::value_parser!(u32).range(1..), display_order = 0)]
    pid: u32,
    #[command(flatten)]
    tracing: TracingArguments,
}

pub fn run(arguments: Arguments, debug: DebugSearch) -> Result<u8> {
    if !(io::stdin().is_terminal() && io::stdout().is_terminal()) {
        bail!(
            "top needs a terminal; for a table in a file, use `slowcall record --duration TIME` and `slowcall report`"
        );
    }
    let every_call = "* > 0".parse().map_err(|why: String| anyhow!(why))?;
    let options = arguments.tracing.options(Default::default(), Keep::Slowest, vec![every_call], debug.clone());
    let (sender, receiver) = std::sync::mpsc::channel();
    let outcome = slowcall_recorder::record(options, &TraceTarget::Process(arguments.pid), |live| {
        std::thread::spawn(move || {
            let result = stderr::deferring(|| {
                let result = ratatui::try_init().and_then(|terminal| {
                    // If the terminal has hung up, dropping `terminal` would abort slowcall with the process still
                    // patched.
                    let mut terminal = std::mem::ManuallyDrop::new(terminal);
                    show(&mut terminal, &live, arguments.pid, &debug).and(terminal.show_cursor())
                });
                ratatui::try_restore().and(result)
            });
            live.stop();
            sender.send(result)
        });
    })?;
    receiver
        .recv_timeout(3 * REFRESH)
        .or_log("wait for the screen to be restored")
        .transpose()
        .context("can't use the terminal")?;
    Ok(u8::from(!outcome.is_restored))
}

/// Shows the figures until the user quits or the recorder stops.
fn show(terminal: &mut DefaultTerminal, live: &RecorderHandle, pid: u32, debug: &DebugSearch) -> io::Result<()> {
    let mut screen = Screen::new(pid);
    for period in std::iter::once(FIRST_REFRESH).chain(std::iter::repeat(REFRESH)) {
        let Some(stats) = live.stats(true) else { break };
        let refreshed = Instant::now();
        screen.table.update(stats, refreshed);
        loop {
            terminal.draw(|frame| screen.draw(frame))?;
            if !has_event(period.saturating_sub(refreshed.elapsed()))? {
                break;
            }
            if let Event::Key(key) = event::read()?
                && !handle_key(&mut screen, key, debug)
            {
                return Ok(());
            }
        }
    }
    Ok(())
}

/// Waits for a terminal event. The waiting is done here, since crossterm would spin for ever on a terminal that has
/// hung up.
fn has_event(timeout: Duration) -> io::Result<bool> {
    let input = io::stdin();
    for timeout in [Duration::ZERO, timeout] {
        let mut terminal = [PollFd::new(input.as_fd(), PollFlags::POLLIN)];
        match poll(&mut terminal, PollTimeout::try_from(timeout).unwrap_or(PollTimeout::ZERO)) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
        if terminal[0].revents().is_some_and(|events| events.intersects(PollFlags::POLLHUP | PollFlags::POLLERR)) {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if event::poll(Duration::ZERO)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Returns false if the key is to quit.
fn handle_key(screen: &mut Screen, key: KeyEvent, debug: &DebugSearch) -> bool {
    let page = screen.page as isize;
    let step = match key.code {
        KeyCode::Up => -1,
        KeyCode::Down => 1,
        KeyCode::PageUp => -page,
        KeyCode::PageDown => page,
        KeyCode::Home => isize::MIN,
        KeyCode::End => isize::MAX,
        _ => 0,
    };
    let table = &mut screen.table;
    match (&mut screen.mode, key.code) {
        (_, KeyCode::Char('c')) if key.modifiers.contains(KeyModifiers::CONTROL) => return false,
        (InputMode::Explaining { top, lines }, _) if step != 0 => {
            *top = top.saturating_add_signed(step).min(lines.len() - 1)
        }
        _ if step != 0 => table.step(step),
        (InputMode::Filtering, KeyCode::Char(letter)) => table.set_filter(|filter| filter.push(letter)),
        (InputMode::Filtering, KeyCode::Backspace) => table.set_filter(|filter| _ = filter.pop()),
        (InputMode::Filtering | InputMode::Browsing, KeyCode::Esc) => {
            table.set_filter(String::clear);
            screen.mode = InputMode::Browsing;
        }
        (_, KeyCode::Char('q')) => return false,
        (InputMode::Filtering | InputMode::Explaining { .. }, KeyCode::Enter | KeyCode::Esc) => {
            screen.mode = InputMode::Browsing
        }
        (InputMode::Browsing, KeyCode::Char('/')) => screen.mode = InputMode::Filtering,
        (InputMode::Browsing, KeyCode::Char('s') | KeyCode::Right | KeyCode::Tab) => table.sort_by_next(1),
        (InputMode::Browsing, KeyCode::Left | KeyCode::BackTab) => table.sort_by_next(-1),
        (InputMode::Browsing, KeyCode::Enter) => {
            if let Some(figure) = table.selected() {
                let text = explain(figure, debug).unwrap_or_else(|error| format!("{error:#}"));
                screen.mode = InputMode::Explaining { lines: text.split('\n').map(Into::into).collect(), top: 0 };
            }
        }
        _ => {}
    }
    true
}

fn explain(figure: &LiveFunction, debug: &DebugSearch) -> Result<String> {
    if [REQUESTS_MODULE, DEPENDENCIES_MODULE].contains(&figure.module.as_str()) {
        bail!("top keeps no single request. `slowcall record --when 'request > 100ms'` keeps the slow ones.");
    }
    let Some(slowest) = &figure.slowest else {
        bail!("No call of this function has been kept yet. Only calls of --min-duration or more are.");
    };
    super::explain::one_call(&slowest.snapshot.0, &slowest.call, debug)
}
