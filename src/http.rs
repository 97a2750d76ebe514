//! The little of HTTP that the metrics and the view need: one GET for each connection, within limits of
//! time, size and number. When all connections are taken, the client that has kept the server waiting
//! longest loses its own, so idle and slow clients don't lock others out.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use slowcall_format::base::log::LogError;

const MAX_CLIENTS: usize = 64;
const MAX_REQUEST_BYTES: usize = 1 << 14;
/// The time that a client has to send its request, and that one write to it may take.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
/// A client may keep the server waiting this long before it loses its connection to another.
const EVICTION_GRACE: Duration = Duration::from_millis(250);
const RETRY_DELAY: Duration = Duration::from_millis(10);

/// The cryptography of slowcall's own HTTPS clients.
#[allow(deprecated, reason = "it lacks post-quantum keys, but the other provider takes minutes to build")]
pub fn crypto_provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

pub struct HttpRequest<'a> {
    /// The path, without the query.
    pub path: &'a str,
    headers: &'a [httparse::Header<'a>],
}

impl HttpRequest<'_> {
    pub fn header<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        let named = self.headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name));
        named.map(|header| str::from_utf8(header.value).unwrap_or_default())
    }
}

pub struct HttpResponse {
    pub status: &'static str,
    pub content_type: &'static str,
    pub body: String,
}

impl HttpResponse {
    pub fn ok(content_type: &'static str, body: String) -> Self {
        Self { status: "200 OK", content_type, body }
    }

    pub fn error(status: &'static str, why: &str) -> Self {
        Self { status, content_type: "text/plain; charset=utf-8", body: format!("{why}\n") }
    }
}

struct Client {
    stream: TcpStream,
    /// Since when the server has been waiting for the client to send or to receive. None while the response is being
    /// made.
    awaited_since: Mutex<Option<Instant>>,
}

impl Client {
    fn awaited_since(&self) -> Option<Instant> {
        *self.awaited_since.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn set_awaited_since(&self, since: Option<Instant>) {
        *self.awaited_since.lock().unwrap_or_else(PoisonError::into_inner) = since;
    }
}

/// Serves each connection on a thread of its own. It never returns.
pub fn serve(listener: &TcpListener, respond: impl Fn(&HttpRequest<'_>) -> HttpResponse + Sync) {
    let mut clients = Vec::new();
    std::thread::scope(|scope| {
        for stream in listener.incoming() {
            let Some(stream) = stream.or_log("accept a connection") else {
                std::thread::sleep(RETRY_DELAY);
                continue;
            };
            while !make_room(&mut clients) {
                std::thread::sleep(RETRY_DELAY);
            }
            let (client, respond) = (Arc::new(Client { stream, awaited_since: Some(Instant::now()).into() }), &respond);
            clients.push(Arc::downgrade(&client));
            let serve = move || handle_client(&client, respond).or_log("answer an HTTP client");
            std::thread::Builder::new().spawn_scoped(scope, serve).or_log("start a thread for an HTTP client");
        }
    });
}

/// Returns whether there is room for another client, after evicting the slowest one if need be.
fn make_room(clients: &mut Vec<Weak<Client>>) -> bool {
    clients.retain(|client| client.strong_count() > 0);
    if clients.len() >= MAX_CLIENTS {
        let awaited =
            clients.iter().enumerate().filter_map(|(at, client)| Some((client.upgrade()?.awaited_since()?, at)));
        let slowest = awaited.min().filter(|(since, _)| since.elapsed() > EVICTION_GRACE);
        if let Some(client) = slowest.and_then(|(_, at)| clients.swap_remove(at).upgrade()) {
            // The read or write on the client's thread then fails at once.
            client.stream.shutdown(Shutdown::Both).or_log("close a slow client's connection");
        }
    }
    clients.len() < MAX_CLIENTS
}

fn handle_client(client: &Client, respond: impl Fn(&HttpRequest<'_>) -> HttpResponse) -> io::Result<()> {
    let mut stream = &client.stream;
    stream.set_write_timeout(Some(CLIENT_TIMEOUT))?;
    let (began, mut bytes, mut length) = (Instant::now(), vec![0; MAX_REQUEST_BYTES], 0);
    let mut has_body = true;
    let HttpResponse { status, content_type, body } = loop {
        stream.set_read_timeout(Some(CLIENT_TIMEOUT.saturating_sub(began.elapsed())))?;
        let read = stream.read(&mut bytes[length..])?;
        length += read;
        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&bytes[..length]) {
            Ok(httparse::Status::Partial) if read > 0 => continue,
            Ok(httparse::Status::Complete(_)) => has_body = request.method != Some("HEAD"),
            _ => break HttpResponse::error("400 Bad Request", "this is not an HTTP request of up to 16 KiB"),
        }
        client.set_awaited_since(None);
        break match (request.method, request.path.and_then(|path| path.split('?').next())) {
            (Some("GET" | "HEAD"), Some(path)) => respond(&HttpRequest { path, headers: request.headers }),
            _ => HttpResponse::error("405 Method Not Allowed", "use GET"),
        };
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {}\r\nConnection: close\r\n\
         Cache-Control: no-store\r\nX-Content-Type-Options: nosniff\r\n\r\n",
        body.len()
    );
    client.set_awaited_since(Some(Instant::now()));
    stream.write_all((head + if has_body { &body } else { "" }).as_bytes())
}
