//! Runs `tests/workloads/echo.c` under the recorder, and is its client.

use std::io::{Read, Write};
use std::net::TcpStream;

use slowcall_analysis::joins::ExchangeEnd;
use slowcall_format::{EventHeader, EventTag, Recording};

use super::{Running, Work};

pub struct Echo {
    pub running: Running,
    pub address: String,
}

/// Sends a request, and waits for its reply.
pub fn ask(connection: &mut (impl Read + Write), request: impl AsRef<[u8]>) {
    connection.write_all(request.as_ref()).unwrap();
    connection.read_exact(&mut [0; 2]).unwrap();
}

/// Waits until the server has closed its end too. By then the hook of its last write has run.
pub fn hang_up(mut connection: TcpStream) {
    connection.shutdown(std::net::Shutdown::Write).unwrap();
    connection.read_to_end(&mut Vec::new()).unwrap();
}

impl Echo {
    /// `line` starts the server, perhaps under `slowcall record`.
    pub fn start(work: &Work, line: &str) -> Self {
        let mut running = work.start(line);
        Self { address: format!("127.0.0.1:{}", running.line()), running }
    }

    pub fn connect(&self) -> TcpStream {
        TcpStream::connect(&self.address).unwrap()
    }
}

impl Work {
    /// The two ids of each listed request's `traceparent`, in the order of the requests.
    pub fn traceparents(&self) -> Vec<Option<String>> {
        let recording = Recording::open(&self.path("slowcall.data")).unwrap();
        let (timeline, is_request) = (recording.timeline(), |event: EventHeader<'_>| event.tag == EventTag::Request);
        let mut requests = Vec::from_iter(ExchangeEnd::all_in(&recording, &timeline, is_request).map(|end| end.timed));
        requests.sort_by_key(|request| request.time);
        let ids = requests.iter().map(|request| request.exchange.traceparent);
        Vec::from_iter(ids.map(|ids| Some(format!("{}-{}", hex::encode(ids?.trace_id), hex::encode(ids?.parent_id)))))
    }

    /// How many requests the recording has for each label, as in `-=1 GET=20`.
    pub fn labels(&self) -> String {
        let requests = Recording::open(&self.path("slowcall.data")).unwrap().summary.requests;
        let counts =
            requests.iter().map(|one| format!("{}={}", one.label.as_deref().unwrap_or("-"), one.stats.calls()));
        Vec::from_iter(counts).join(" ")
    }
}
