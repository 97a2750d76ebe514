//! Serves a running recorder's figures to Prometheus. A scraper never holds the recorder up.

mod families;

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use prometheus_client::encoding::{prometheus_text, text};
use prometheus_client::registry::Registry;

use crate::record::Live;
use families::{Families, Shown};

const MAX_CLIENTS: usize = 16;
const MAX_REQUEST: usize = 1 << 14;
const PATIENCE: Duration = Duration::from_secs(10);
/// Each scrape is work for the recorder, so they come no closer than this.
const SPACING: Duration = Duration::from_millis(100);
const OPEN_METRICS: &str = "application/openmetrics-text";

struct Server {
    live: Live,
    /// The functions that have a histogram, and when the recorder was last asked.
    state: Mutex<(Shown, Option<Instant>)>,
}

pub fn serve(listener: TcpListener, live: Live) -> io::Result<()> {
    let server = Arc::new(Server { live, state: Mutex::default() });
    let accept = move || {
        for stream in listener.incoming() {
            let (Ok(stream), true) = (stream, Arc::strong_count(&server) <= MAX_CLIENTS) else {
                std::thread::sleep(SPACING);
                continue;
            };
            let server = server.clone();
            let _ = std::thread::Builder::new().spawn(move || server.answer(stream));
        }
    };
    std::thread::Builder::new().name("metrics".into()).spawn(accept).map(drop)
}

impl Server {
    fn answer(&self, mut stream: TcpStream) -> io::Result<()> {
        stream.set_write_timeout(Some(PATIENCE))?;
        let (began, mut bytes, mut length) = (Instant::now(), vec![0; MAX_REQUEST], 0);
        let plain = |status, body: &str| (status, "text/plain", format!("{body}\n"));
        let mut has_body = true;
        let (status, kind, body) = loop {
            stream.set_read_timeout(Some(PATIENCE.saturating_sub(began.elapsed())))?;
            let read = stream.read(&mut bytes[length..])?;
            length += read;
            let mut headers = [httparse::EMPTY_HEADER; 100];
            let mut request = httparse::Request::new(&mut headers);
            match request.parse(&bytes[..length]) {
                Ok(httparse::Status::Partial) if read > 0 => continue,
                Ok(httparse::Status::Complete(_)) => has_body = request.method != Some("HEAD"),
                _ => break plain("400 Bad Request", "this is not an HTTP request of up to 16 KiB"),
            }
            let accepts = request.headers.iter().filter(|header| header.name.eq_ignore_ascii_case("accept"));
            let is_open =
                accepts.into_iter().any(|header| String::from_utf8_lossy(header.value).contains(OPEN_METRICS));
            break match (request.method, request.path.and_then(|path| path.split('?').next())) {
                (Some("GET" | "HEAD"), Some("/" | "/metrics")) => match self.scrape(is_open) {
                    Some((kind, body)) => ("200 OK", kind, body),
                    None => plain("503 Service Unavailable", "tracing has stopped"),
                },
                (Some("GET" | "HEAD"), _) => plain("404 Not Found", "the metrics are at /metrics"),
                _ => plain("405 Method Not Allowed", "use GET"),
            };
        };
        let length = body.len();
        let head = format!(
            "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n"
        );
        stream.write_all((head + if has_body { &body } else { "" }).as_bytes())
    }

    /// The content type and the text.
    fn scrape(&self, is_open_metrics: bool) -> Option<(&'static str, String)> {
        let families = {
            let (shown, last) = &mut *self.state.lock().ok()?;
            std::thread::sleep(last.map_or(Duration::ZERO, |last| SPACING.saturating_sub(last.elapsed())));
            let figures = self.live.figures(false)?;
            *last = Some(Instant::now());
            Families::new(figures, shown)
        };
        let (mut registry, mut body) = (Registry::default(), String::new());
        registry.register_collector(Box::new(families));
        if is_open_metrics {
            text::encode(&mut body, &registry).ok()?;
            return Some(("application/openmetrics-text; version=1.0.0; charset=utf-8", body));
        }
        prometheus_text::encode(&mut body, &registry).ok()?;
        Some((prometheus_text::CONTENT_TYPE, body))
    }
}
