//! Reads the standard `OTEL_*` environment variables.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use percent_encoding::percent_decode_str;
use ureq::http::{HeaderName, HeaderValue, Uri};
use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig, parse_pem};

const TRACES_PATH: &str = "v1/traces";

pub struct OtlpSettings {
    pub url: Uri,
    pub headers: Vec<(HeaderName, HeaderValue)>,
    /// The timeout of one attempt.
    pub timeout: Option<Duration>,
    pub is_json: bool,
    pub is_gzipped: bool,
    pub tls: TlsConfig,
}

/// A variable's name and value. An empty variable counts as not set.
fn variable(name: &str) -> Option<(String, String)> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then(|| (name.into(), value))
}

/// The name and the value of an exporter's variable: the one for traces, or else the one for all signals.
fn setting(name: &str) -> Option<(String, String)> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}")).or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

/// Parses a variable's list of `KEY=VALUE`. The values can be secrets, so no message repeats them.
fn pairs(list: Option<(String, String)>) -> Result<Vec<(String, String)>> {
    let Some((name, list)) = list else { return Ok(Vec::new()) };
    let decoded = |text: &str| percent_decode_str(text.trim()).decode_utf8_lossy().into_owned();
    let pair = |(item, position): (&str, u32)| match item.split_once('=') {
        Some((key, value)) if !key.trim().is_empty() => Ok((decoded(key), decoded(value))),
        _ => bail!("item {position} of {name} is not KEY=VALUE; commas part the items, and %2C is a comma within one"),
    };
    list.split(',').zip(1..).filter(|(item, _)| !item.trim().is_empty()).map(pair).collect()
}

/// The user's resource attributes. Of two with one key, the later counts.
pub fn resource() -> Result<Vec<(String, String)>> {
    let mut attributes = pairs(variable("OTEL_RESOURCE_ATTRIBUTES"))?;
    attributes.extend(variable("OTEL_SERVICE_NAME").map(|(_, name)| ("service.name".into(), name)));
    Ok(attributes)
}

pub fn is_url(text: &str) -> bool {
    text.trim()
        .split_once("://")
        .is_some_and(|(scheme, _)| ["http", "https"].iter().any(|it| scheme.eq_ignore_ascii_case(it)))
}

/// Whether a setting has the second of its two possible values. The first is the default.
fn is_second_choice(name: &str, choices: [&str; 2]) -> Result<bool> {
    let Some((name, value)) = setting(name) else { return Ok(false) };
    let choice = choices.iter().position(|choice| value.eq_ignore_ascii_case(choice));
    choice.map(|choice| choice == 1).ok_or_else(|| anyhow!("{name} is {value}; slowcall has {}", choices.join(" and ")))
}

fn url(given: Option<&str>) -> Result<Uri> {
    let Some((name, text)) = given.map(|url| ("-o".into(), url.trim().into())).or_else(|| setting("ENDPOINT")) else {
        bail!("there is nowhere to export to; give -o FILE or -o URL, or set OTEL_EXPORTER_OTLP_ENDPOINT");
    };
    let url: Option<Uri> =
        text.parse().ok().filter(|url: &Uri| is_url(&text) && url.host().is_some_and(|it| !it.is_empty()));
    let url = url.ok_or_else(|| anyhow!("{name} is not a URL such as http://localhost:4318"))?;
    if name != "OTEL_EXPORTER_OTLP_ENDPOINT" && (given.is_none() || url.path() != "/") {
        return Ok(url);
    }
    let (base, query) = text.split_at(text.find('?').unwrap_or(text.len()));
    Ok(format!("{}/{TRACES_PATH}{query}", base.trim_end_matches('/')).parse()?)
}

/// Reads the file that a setting names. Returns words that identify it in a message, and its contents.
fn read_named_file(name: &str) -> Result<Option<(String, Vec<u8>)>> {
    let Some((name, path)) = setting(name) else { return Ok(None) };
    let which = format!("{path}, which {name} names");
    let bytes = std::fs::read(&path).with_context(|| format!("can't read {which}"))?;
    Ok(Some((which, bytes)))
}

fn certificates(name: &str) -> Result<Option<Vec<Certificate<'static>>>> {
    let Some((which, pem)) = read_named_file(name)? else { return Ok(None) };
    let found = parse_pem(&pem).map_while(Result::ok).filter_map(|item| match item {
        PemItem::Certificate(certificate) => Some(certificate),
        _ => None,
    });
    let found = Vec::from_iter(found);
    if found.is_empty() { bail!("there is no PEM certificate in {which}") } else { Ok(Some(found)) }
}

fn tls() -> Result<TlsConfig> {
    let client = match (certificates("CLIENT_CERTIFICATE")?, read_named_file("CLIENT_KEY")?) {
        (Some(chain), Some((which, pem))) => {
            let key = PrivateKey::from_pem(&pem).map_err(|_| anyhow!("there is no PEM private key in {which}"))?;
            Some(ClientCert::new_with_certs(&chain, key))
        }
        (None, None) => None,
        _ => bail!("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY go together"),
    };
    let roots = certificates("CERTIFICATE")?.map_or(RootCerts::PlatformVerifier, |own| RootCerts::new_with_certs(&own));
    let provider = crate::http::crypto_provider();
    Ok(TlsConfig::builder().unversioned_rustls_crypto_provider(provider).root_certs(roots).client_cert(client).build())
}

impl OtlpSettings {
    /// A URL that is `given` takes the place of the endpoint's variables.
    pub fn read(given: Option<&str>) -> Result<Self> {
        let header = |(name, value): (String, String)| match (name.parse(), value.parse()) {
            (Ok(name), Ok(value)) => Ok((name, value)),
            _ => bail!("one of OTEL_EXPORTER_OTLP_HEADERS has a character that HTTP doesn't allow there"),
        };
        let milliseconds = match setting("TIMEOUT") {
            Some((name, text)) => {
                text.parse().map_err(|_| anyhow!("{name} is {text}, and not a number of milliseconds"))?
            }
            None => 10_000_u32,
        };
        // A request for gRPC concerns the variables' endpoint, so it is ignored if a URL takes that one's place.
        let is_overridden =
            given.is_some() && setting("PROTOCOL").is_some_and(|(_, it)| it.eq_ignore_ascii_case("grpc"));
        Ok(Self {
            url: url(given)?,
            headers: pairs(setting("HEADERS"))?.into_iter().map(header).collect::<Result<_>>()?,
            timeout: (milliseconds > 0).then(|| Duration::from_millis(milliseconds.into())),
            is_json: !is_overridden && is_second_choice("PROTOCOL", ["http/protobuf", "http/json"])?,
            is_gzipped: is_second_choice("COMPRESSION", ["none", "gzip"])?,
            tls: tls()?,
        })
    }
}
