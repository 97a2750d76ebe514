//! The little of HTTP that the metrics and the view need: one GET for each connection, within limits of
//! time, size and number, so that no client can hold the server up.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

const MAX_CLIENTS: usize = 16;
const MAX_REQUEST: usize = 1 << 14;
const PATIENCE: Duration = Duration::from_secs(10);
const WHEN_FULL: Duration = Duration::from_millis(100);

pub struct Request<'a> {
    /// Without the query.
    pub path: &'a str,
    headers: &'a [httparse::Header<'a>],
}

impl Request<'_> {
    pub fn header<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        let named = self.headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name));
        named.map(|header| str::from_utf8(header.value).unwrap_or_default())
    }
}

pub struct Response {
    pub status: &'static str,
    pub kind: &'static str,
    pub body: String,
}

impl Response {
    pub fn ok(kind: &'static str, body: String) -> Self {
        Self { status: "200 OK", kind, body }
    }

    pub fn refusal(status: &'static str, why: &str) -> Self {
        Self { status, kind: "text/plain; charset=utf-8", body: format!("{why}\n") }
    }
}

/// Never returns.
pub fn serve(listener: &TcpListener, respond: impl Fn(&Request<'_>) -> Response + Sync) {
    let clients = Arc::new(());
    std::thread::scope(|scope| {
        for stream in listener.incoming() {
            let (Ok(stream), true) = (stream, Arc::strong_count(&clients) <= MAX_CLIENTS) else {
                std::thread::sleep(WHEN_FULL);
                continue;
            };
            let (client, respond) = (clients.clone(), &respond);
            let _ = std::thread::Builder::new().spawn_scoped(scope, move || (answer(stream, respond), drop(client)));
        }
    });
}

fn answer(mut stream: TcpStream, respond: impl Fn(&Request<'_>) -> Response) -> io::Result<()> {
    stream.set_write_timeout(Some(PATIENCE))?;
    let (began, mut bytes, mut length) = (Instant::now(), vec![0; MAX_REQUEST], 0);
    let mut has_body = true;
    let Response { status, kind, body } = loop {
        stream.set_read_timeout(Some(PATIENCE.saturating_sub(began.elapsed())))?;
        let read = stream.read(&mut bytes[length..])?;
        length += read;
        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&bytes[..length]) {
            Ok(httparse::Status::Partial) if read > 0 => continue,
            Ok(httparse::Status::Complete(_)) => has_body = request.method != Some("HEAD"),
            _ => break Response::refusal("400 Bad Request", "this is not an HTTP request of up to 16 KiB"),
        }
        break match (request.method, request.path.and_then(|path| path.split('?').next())) {
            (Some("GET" | "HEAD"), Some(path)) => respond(&Request { path, headers: request.headers }),
            _ => Response::refusal("405 Method Not Allowed", "use GET"),
        };
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {}\r\nConnection: close\r\n\
         Cache-Control: no-store\r\nX-Content-Type-Options: nosniff\r\n\r\n",
        body.len()
    );
    stream.write_all((head + if has_body { &body } else { "" }).as_bytes())
}
