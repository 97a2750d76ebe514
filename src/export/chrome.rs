//! The Trace Event format of Chrome, which speedscope also opens: a complete event for each call.

use std::fmt;
use std::io::{self, Write};

use serde_json::json;

use super::roster::Roster;
use super::{Edge, Exporter, Source, walk};
use crate::base::units::Nanos;
use crate::format::{End, ThreadId};

pub struct Chrome<W> {
    out: W,
    roster: Roster,
    /// What goes before the next event.
    separator: &'static str,
}

struct Micros(Nanos);

impl fmt::Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0.0 / 1000, self.0.0 % 1000)
    }
}

impl<W: Write> Chrome<W> {
    pub fn new(mut out: W) -> io::Result<Self> {
        write!(out, r#"{{"displayTimeUnit":"ns","traceEvents":["#)?;
        Ok(Self { out, roster: Roster::default(), separator: "\n" })
    }

    fn next(&mut self) -> io::Result<&mut W> {
        self.out.write_all(std::mem::replace(&mut self.separator, ",\n").as_bytes())?;
        Ok(&mut self.out)
    }
}

impl<W: Write> Exporter for Chrome<W> {
    fn add(&mut self, source: &Source<'_>) -> io::Result<()> {
        let (cast, rows) = (self.roster.admit(source)?, source.survey.rows);
        let processes =
            cast.processes.iter().map(|(pid, name)| ("process_name", ThreadId { pid: *pid, tid: *pid }, name));
        let threads = cast.threads.values().map(|(id, name)| ("thread_name", *id, name));
        for (kind, id, name) in processes.chain(threads).filter(|(.., name)| !name.is_empty()) {
            write!(
                self.next()?,
                "{}",
                json!({"ph": "M", "name": kind, "pid": id.pid, "tid": id.tid, "args": {"name": name}})
            )?;
        }
        let head = |name, module| format!(r#"{{"ph":"X","name":{},"cat":{}"#, json!(name), json!(module));
        let heads: Vec<String> = rows.iter().map(|row| head(&row.name, &row.module)).collect();
        walk(source, |edge| {
            let Edge::Begin(call, _) = edge else { return Ok(()) };
            let (head, ThreadId { pid, tid }) = (&heads[rows.id(call.function).0 as usize], cast.id(call.thread));
            let (out, start, duration) = (self.next()?, Micros(call.start + source.shift), Micros(call.duration));
            write!(out, r#"{head},"pid":{pid},"tid":{tid},"ts":{start},"dur":{duration}"#)?;
            if call.end != End::Return {
                write!(out, r#","args":{{"end":"{}"}}"#, call.end.name())?;
            }
            out.write_all(b"}")
        })
    }

    fn finish(mut self: Box<Self>) -> io::Result<()> {
        writeln!(self.out, "\n]}}")?;
        self.out.flush()
    }
}
