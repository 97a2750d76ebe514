//! Fetches debug files from the servers in `DEBUGINFOD_URLS`, into the cache that gdb and perf use too.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::path::Path;
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::Duration;
use std::{env, fmt, fs};

use anyhow::{Context, Result, anyhow};
use debuginfod::{BuildId, CachingClient, Client, HttpClient, HttpClientError, Readable};
use slowcall_format::Module;
use slowcall_format::base::log::LogError;
use slowcall_instrument::elf::ElfFile;
use slowcall_instrument::elf::debug::{DebugSearch, DwarfLocator};
use slowcall_recorder::sys::terminal::status;
use tracing::warn;
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

const MAX_FILE_BYTES: u64 = 8 << 30;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A server may have to unpack a package before it answers. `DEBUGINFOD_TIMEOUT` sets another number of seconds.
const ANSWER_TIMEOUT: u64 = 90;
/// A whole file may take this many times as long.
const DOWNLOAD_FACTOR: u32 = 10;

struct Servers {
    /// Those that have not failed.
    urls: Vec<String>,
    /// The build ids that none of them has.
    missing: BTreeSet<String>,
}

static SERVERS: LazyLock<Mutex<Servers>> = LazyLock::new(|| {
    let list = env::var("DEBUGINFOD_URLS").unwrap_or_default();
    let urls = list.split([' ', '\t', '\n', ',']).filter(|url| !url.is_empty());
    let with_scheme = |url: &str| if url.contains("://") { url.into() } else { format!("http://{url}") };
    Mutex::new(Servers { urls: urls.map(with_scheme).collect(), missing: BTreeSet::new() })
});

#[derive(Debug)]
struct Server {
    url: String,
    agent: Agent,
}

struct Download(ureq::BodyReader<'static>);

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl fmt::Debug for Download {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a download")
    }
}

impl HttpClient for Server {
    fn get(&self, url: &str) -> Result<Box<dyn Readable>, HttpClientError> {
        // The crate drops the path of a server's URL.
        let file = url.rsplit_once("/buildid/").map_or(url, |(_, file)| file);
        let base = self.url.trim_end_matches('/').trim_end_matches("/buildid");
        let answer = self.agent.get(format!("{base}/buildid/{file}")).call();
        match answer.map_err(|error| HttpClientError::Other(error.into()))? {
            found if found.status().is_success() => {
                Ok(Box::new(Download(found.into_body().into_with_config().limit(MAX_FILE_BYTES).reader())))
            }
            refused => Err(HttpClientError::StatusCode(refused.status())),
        }
    }
}

fn client(url: &str) -> Result<CachingClient> {
    let seconds = env::var("DEBUGINFOD_TIMEOUT").ok().and_then(|text| text.trim().parse::<u32>().ok());
    let timeout = Duration::from_secs(seconds.filter(|&seconds| seconds > 0).map_or(ANSWER_TIMEOUT, u64::from));
    let tls = TlsConfig::builder().unversioned_rustls_crypto_provider(crate::http::crypto_provider());
    let config = Agent::config_builder()
        .http_status_as_error(false)
        .timeout_connect(Some(CONNECT_TIMEOUT))
        .timeout_recv_response(Some(timeout))
        .timeout_recv_body(Some(timeout * DOWNLOAD_FACTOR))
        .user_agent(concat!("slowcall/", env!("CARGO_PKG_VERSION")))
        .tls_config(tls.root_certs(RootCerts::PlatformVerifier).build());
    let server = Server { url: url.into(), agent: config.build().new_agent() };
    CachingClient::from_env(Client::builder().http_client(server).build([url])?.context("it is no URL")?)
}

/// None if the server has no such file. A file of another build is an error, and doesn't stay in the cache.
fn fetch_from(url: &str, module: &Module, debug: &DebugSearch) -> Result<Option<(ElfFile, DwarfLocator)>> {
    let (client, id) = (client(url)?, BuildId::raw(hex::decode(&module.build_id)?));
    // The first may come from the cache, where other tools leave an empty file for what they did not find.
    for _ in 0..2 {
        let Some(file) = client.fetch_debug_info(&id)? else { return Ok(None) };
        if let Some(found) = debug.check_fetched(&module.build_id, Path::new(&module.path), &file) {
            return Ok(Some(found));
        }
        fs::remove_file(&file).or_log(format_args!("remove {}", file.display()));
    }
    Err(anyhow!("what it sent is not the debug file of that build"))
}

pub fn has_servers() -> bool {
    !SERVERS.lock().unwrap_or_else(PoisonError::into_inner).urls.is_empty()
}

/// A server that fails is named in a warning, and is not asked again.
pub fn fetch(module: &Module, debug: &DebugSearch) -> Option<(ElfFile, DwarfLocator)> {
    let Servers { urls, missing } = &mut *SERVERS.lock().unwrap_or_else(PoisonError::into_inner);
    // The id comes from a recording, and becomes a part of a path and of a URL.
    if missing.contains(&module.build_id) || hex::decode(&module.build_id).unwrap_or_default().is_empty() {
        return None;
    }
    let (_status, mut found) = (status::show(format!("fetching the names of {}", module.name)), None);
    urls.retain(|url| {
        let fetched = if found.is_some() { return true } else { fetch_from(url, module, debug) };
        // What comes before an @ may be a password.
        let host = url.rsplit('@').next().unwrap_or_default();
        let warn = |error: anyhow::Error| warn!("{host} gave no names for {}: {}", module.name, error.root_cause());
        fetched.map(|file| found = file).map_err(warn).is_ok()
    });
    missing.extend(found.is_none().then(|| module.build_id.clone()));
    found
}
