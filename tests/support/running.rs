//! Processes that end with the test.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Stdio};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use super::{Work, eventually, status};

impl Work {
    /// Starts Redis on loopback. Also returns the command of a client.
    pub fn redis(&self, port: u16, options: &str) -> (Running, String) {
        let server =
            self.start(&format!("redis-server --bind 127.0.0.1 --port {port} --save '' --logfile redis.log {options}"));
        let cli = format!("redis-cli -h 127.0.0.1 -p {port}");
        eventually("Redis answers", || self.run(&format!("{cli} ping")).stdout == b"PONG\n");
        (server, cli)
    }

    /// Starts one command in a process group of its own, with pipes to and from it.
    pub fn start(&self, line: &str) -> Running {
        let mut command = self.shell(&format!("exec {line}"));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0).spawn().unwrap();
        Running { output: BufReader::new(child.stdout.take().unwrap()), child }
    }

    /// Starts a program that prints a line when it is ready.
    pub fn serve(&self, line: &str) -> Running {
        let mut running = self.start(line);
        assert_eq!(running.line(), "ready", "{line}");
        running
    }

    /// Starts a recorder on a process, and waits until it traces.
    pub fn attach(&self, pid: u32, options: &str) -> Running {
        let mut recorder = self.start(&format!("slowcall record {options} -p {pid} 2>&1"));
        let line = recorder.line();
        assert!(line.starts_with("slowcall: tracing"), "{line}");
        recorder
    }
}

pub struct Running {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Running {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().is_ok_and(|status| status.is_none())
    }

    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.output.read_line(&mut line).unwrap();
        // What an ordinary user is told, what a busy machine can cause, what the memory budget has left out, and how to get names.
        let asides = ["BPF is not allowed", "over the budget of", "traced in part", "to stay within", "have no names"];
        if asides.iter().any(|aside| line.contains(aside)) { self.line() } else { line.trim_end().into() }
    }

    pub fn send_line(&mut self, line: &str) {
        self.child.stdin.as_mut().unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    /// Sends a line, and waits for the answer.
    pub fn order(&mut self, line: &str) {
        self.send_line(line);
        assert_eq!(self.line(), "done");
    }

    pub fn ask(&mut self) {
        self.order("");
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    /// Closes its input, and returns its status and its next line of output.
    pub fn finish(&mut self) -> (i32, String) {
        drop(self.child.stdin.take());
        let line = self.line();
        (status(self.child.wait().unwrap()), line)
    }

    /// Stops a recorder as a user would.
    #[track_caller]
    pub fn interrupt(&mut self) {
        self.signal(Signal::SIGINT);
        let (status, line) = self.finish();
        assert!(status == 0 && line.starts_with("slowcall: timed"), "status {status}: {line}");
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.is_running() {
            let _ = killpg(Pid::from_raw(self.pid() as i32), Signal::SIGKILL);
            let _ = self.child.wait();
        }
    }
}
