//! Sends batches by OTLP/HTTP, and tries again where its specification says to.

use std::io::{self, Read, Write};
use std::time::Duration;

use flate2::write::GzEncoder;
use opentelemetry_proto::tonic::collector::trace::v1::{ExportTracePartialSuccess, ExportTraceServiceResponse};
use prost::Message;
use ureq::http::Response;
use ureq::{Agent, Body};

use super::Batch;
use super::settings::Settings;
use crate::base::text::{counted, note};
use crate::base::units::Nanos;

const ATTEMPTS: u32 = 5;
/// It doubles with each attempt, and up to half of it is left out at random.
const FIRST_WAIT: Duration = Duration::from_millis(500);
/// That an endpoint may ask for.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const RETRIED: [u16; 4] = [429, 502, 503, 504];
const MAX_ANSWER: u64 = 64 << 10;
const MAX_MESSAGE: usize = 300;

pub struct Sender {
    agent: Agent,
    settings: Settings,
    sent: u64,
    rejected: u64,
}

struct Failure {
    why: String,
    /// None if it is not to be tried again. Zero unless the endpoint has said when.
    wait: Option<Duration>,
}

/// What is needed of `google.rpc.Status`.
#[derive(Message)]
struct Status {
    #[prost(string, tag = "2")]
    message: String,
}

fn retry_after(response: &Response<Body>) -> Option<Duration> {
    let text = response.headers().get("retry-after")?.to_str().ok()?.trim();
    text.parse().map(Duration::from_secs).ok().or_else(|| {
        let time = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text).ok()?;
        time.duration_since(jiff::Timestamp::now()).try_into().ok()
    })
}

impl Sender {
    pub fn new(url: Option<&str>) -> anyhow::Result<Self> {
        let settings = Settings::read(url)?;
        let config = Agent::config_builder()
            .http_status_as_error(false)
            // The headers may have secrets, which are for this endpoint only.
            .max_redirects(0)
            .timeout_global(settings.timeout)
            .user_agent(concat!("slowcall/", env!("CARGO_PKG_VERSION")))
            .tls_config(settings.tls.clone());
        Ok(Self { agent: config.build().new_agent(), settings, sent: 0, rejected: 0 })
    }

    /// Without a password or a query.
    fn endpoint(&self) -> String {
        let url = &self.settings.url;
        let host = url.authority().and_then(|authority| authority.as_str().rsplit('@').next()).unwrap_or_default();
        format!("{}://{host}{}", url.scheme_str().unwrap_or_default(), url.path())
    }

    pub(super) fn send(&mut self, batch: &Batch) -> io::Result<()> {
        let mut body = if self.settings.is_json { serde_json::to_vec(batch)? } else { batch.encode_to_vec() };
        if self.settings.is_gzipped {
            let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
            body = encoder.write_all(&body).and_then(|()| encoder.finish())?;
        }
        let mut attempt = 1;
        let partial = loop {
            let why = match self.attempt(&body) {
                Ok(partial) => break partial,
                Err(Failure { why, wait: None }) => why,
                Err(Failure { why, .. }) if attempt == ATTEMPTS => format!("{why}, at the last of {ATTEMPTS} attempts"),
                Err(Failure { why, wait: Some(wait) }) if wait > LONGEST_WAIT => {
                    format!("{why}, and asks for a wait of {}", Nanos::from(wait))
                }
                Err(Failure { why, wait: Some(wait) }) => {
                    let jitter = f64::from(getrandom::u32().unwrap_or(0)) / f64::from(u32::MAX) / 2.0;
                    let wait = wait.max(FIRST_WAIT.mul_f64(f64::from(1 << (attempt - 1)) * (1.0 - jitter)));
                    note(format!("{}: {why}; trying again in {}", self.endpoint(), Nanos::from(wait)));
                    std::thread::sleep(wait);
                    attempt += 1;
                    continue;
                }
            };
            let (endpoint, sent) = (self.endpoint(), counted(self.sent, "span"));
            return Err(io::Error::other(format!(
                "can't send to {endpoint}: {why}. It has got {sent}; the recordings are as they were"
            )));
        };
        if !partial.error_message.is_empty() {
            note(format!("{} says: {:.MAX_MESSAGE$}", self.endpoint(), partial.error_message));
        }
        let scopes = batch.resource_spans.iter().flat_map(|resource| &resource.scope_spans);
        let count: u64 = scopes.map(|scope| scope.spans.len() as u64).sum();
        let rejected = (partial.rejected_spans.max(0) as u64).min(count);
        (self.sent, self.rejected) = (self.sent + count - rejected, self.rejected + rejected);
        Ok(())
    }

    pub(super) fn finish(&self) -> io::Result<()> {
        let (endpoint, sent) = (self.endpoint(), counted(self.sent, "span"));
        if self.rejected > 0 {
            return Err(io::Error::other(format!("{endpoint} has taken {sent} and rejected {}", self.rejected)));
        }
        note(format!("sent {sent} to {endpoint}"));
        Ok(())
    }

    fn attempt(&self, body: &[u8]) -> Result<ExportTracePartialSuccess, Failure> {
        let Settings { url, headers, is_json, is_gzipped, .. } = &self.settings;
        let mut request =
            self.agent.post(url).content_type(if *is_json { "application/json" } else { "application/x-protobuf" });
        if *is_gzipped {
            request = request.header("content-encoding", "gzip");
        }
        let request = headers.iter().fold(request, |request, (name, value)| request.header(name, value));
        let mut response = request.send(body).map_err(|error| {
            let (why, is_retried) = match error {
                ureq::Error::Timeout(_) => ("it didn't answer in time".into(), true),
                // This is how TLS fails.
                ureq::Error::Io(error) => (error.to_string(), error.kind() != io::ErrorKind::InvalidData),
                ureq::Error::HostNotFound | ureq::Error::ConnectionFailed => (error.to_string(), true),
                ureq::Error::Protocol(_) => ("its answer is not HTTP/1.1; is that the port for gRPC?".into(), false),
                error => (error.to_string(), false),
            };
            Failure { why, wait: is_retried.then_some(Duration::ZERO) }
        })?;

        // The status says what has become of the spans, also if the rest of the answer is lost.
        let mut answer = Vec::new();
        let _ = response.body_mut().as_reader().take(MAX_ANSWER).read_to_end(&mut answer);
        let (status, kind) = (response.status(), response.body().mime_type().unwrap_or_default());
        let json: serde_json::Value = serde_json::from_slice(&answer).unwrap_or_default();
        if status.is_success() && *is_json {
            let (rejected, message) =
                (&json["partialSuccess"]["rejectedSpans"], &json["partialSuccess"]["errorMessage"]);
            let rejected_spans = rejected.as_i64().or_else(|| rejected.as_str()?.parse().ok()).unwrap_or(0);
            return Ok(ExportTracePartialSuccess {
                rejected_spans,
                error_message: message.as_str().unwrap_or_default().into(),
            });
        } else if status.is_success() {
            return Ok(ExportTraceServiceResponse::decode(&*answer)
                .ok()
                .and_then(|it| it.partial_success)
                .unwrap_or_default());
        }
        let message = match kind {
            "application/x-protobuf" => Status::decode(&*answer).unwrap_or_default().message,
            "text/plain" => String::from_utf8_lossy(&answer).trim().into(),
            _ => json["message"].as_str().unwrap_or_default().into(),
        };
        Err(Failure {
            why: if message.is_empty() {
                format!("it answers {status}")
            } else {
                format!("it answers {status} ({message:.MAX_MESSAGE$})")
            },
            wait: RETRIED.contains(&status.as_u16()).then(|| retry_after(&response).unwrap_or_default()),
        })
    }
}
