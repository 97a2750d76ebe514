//! Web services on each runtime, from `tests/services` and `tests/go`, with the incidents that they can have and what an answer must say.

pub mod chain;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde_json::Value;

use super::go::{self, Go};
use super::{Running, Work, chief_part, eventually, free_port, int, list, source};

const TOMCAT: &str = "/usr/share/java/tomcat10-embed-core.jar:/usr/share/java/tomcat10-annotations-api.jar";

/// A path that makes trouble, and the pieces that the JSON of the first stall's larger parts must have.
pub type Incident = (&'static str, &'static [&'static str]);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Framework {
    Axum,
    Uvicorn,
    Gunicorn,
    Express,
    Tomcat,
    NetHttp,
}

impl Framework {
    pub const ALL: [Self; 6] = [Self::Axum, Self::Uvicorn, Self::Gunicorn, Self::Express, Self::Tomcat, Self::NetHttp];

    pub fn incidents(self) -> &'static [Incident] {
        match self {
            Self::Axum => &[
                ("hold", &[r#""cause":"lock""#, "async mutex", r#""name":"shop::reload_prices""#, "a timer"]),
                ("block", &[r#""cause":"queued""#, r#""name":"shop::read_config""#, r#""cause":"sleep""#]),
                ("pool", &["blocking pool", "shop::resize_images"]),
                ("timer", &[r#""cause":"sleep""#, "a timer"]),
                ("peer", &[r#""cause":"network""#, r#""resource":"127.0.0.1:"#]),
            ],
            Self::Uvicorn | Self::Gunicorn => &[
                ("compute", &[r#""function":"price_every_basket""#, r#""function":"spin""#, "shop.py"]),
                ("sleep", &[r#""cause":"sleep""#, r#""function":"read_config""#]),
                ("gil", &["the GIL", r#""function":"rebuild_search_index""#]),
                ("gc", &[r#""cause":"gc""#, r#""function":"collect""#]),
            ],
            Self::Express => {
                &[("compute", &[r#""function":"priceEveryBasket""#, "shop.js"]), ("gc", &[r#""cause":"gc""#])]
            }
            Self::Tomcat => &[
                ("compute", &[r#""function":"Shop.priceEveryBasket""#]),
                ("hold", &["a Java monitor", r#""thread":"reloader""#]),
                ("gc", &[r#""cause":"gc""#, "safepoint"]),
            ],
            Self::NetHttp => &[
                ("compute", &[r#""function":"main.priceEveryBasket""#, r#""function":"main.spin""#, "shop/main.go"]),
                ("hold", &[r#""cause":"lock""#, "utex", r#""name":"main.reloadPrices""#, r#""cause":"sleep""#]),
                ("report", &["receiving from a channel", r#""name":"main.renderReports""#]),
                ("timer", &[r#""cause":"sleep""#, "a timer"]),
                (
                    "peer",
                    &[r#""cause":"network""#, r#""resource":"127.0.0.1:"#, "main.askWarehouse", "main.main.func1"],
                ),
                ("crowd", &[r#""cause":"queued""#, "main.priceEveryBasket"]),
                ("gc", &[r#""cause":"gc""#, "main.collectAll"]),
            ],
        }
    }

    /// Starts the service as its manual says, with what gives its compiled functions their names.
    pub fn start(self, work: &Work) -> Service {
        let (folder, python) = (source("tests/services"), source("target/python/bin"));
        let (folder, python) = (folder.display(), format!("env PYTHONDONTWRITEBYTECODE=1 '{}'", python.display()));
        let command = match self {
            Self::Axum => {
                let target = source("target/services");
                work.ok(&format!(
                    "cd '{folder}/axum' && cargo build --quiet --locked --release --target-dir '{}'",
                    target.display()
                ));
                format!("'{}/release/shop' PORT", target.display())
            }
            Self::Uvicorn => format!("{python}/uvicorn --app-dir '{folder}' --no-access-log --port PORT shop:app"),
            Self::Gunicorn => format!(
                "{python}/gunicorn --pythonpath '{folder}' -k uvicorn.workers.UvicornWorker -b 127.0.0.1:PORT shop:app"
            ),
            Self::Express => {
                format!("node --expose-gc --perf-basic-prof --interpreted-frames-native-stack '{folder}/shop.js' PORT")
            }
            Self::Tomcat => {
                work.ok(&format!("javac -Xlint:all,-path -Werror -cp {TOMCAT} -d . '{folder}/Shop.java'"));
                format!("java -Xmx2g -cp {TOMCAT}:. Shop PORT")
            }
            Self::NetHttp => {
                Go::version(go::NEWEST).unwrap_or(Go::INSTALLED).build(work, "shop", "", "-ldflags='-s -w'");
                "./shop PORT".into()
            }
        };
        let service = Service::start(work, &command);
        if self == Self::Tomcat {
            work.ok(&format!("jcmd {} Compiler.perfmap", service.pid()));
        }
        service
    }
}

/// One connection, which is kept open.
pub struct HttpClient(TcpStream);

impl HttpClient {
    /// How long the reply took, which must be `ok`.
    pub fn get(&mut self, path: &str) -> Duration {
        let (began, mut reply, mut buffer) = (Instant::now(), Vec::new(), [0; 1024]);
        self.0.write_all(format!("GET /{path} HTTP/1.1\r\nHost: shop\r\n\r\n").as_bytes()).unwrap();
        while !reply.ends_with(b"\r\n\r\nok") {
            let length = self.0.read(&mut buffer).unwrap();
            assert!(length > 0, "the reply ends after {}", super::text(&reply));
            reply.extend(&buffer[..length]);
        }
        began.elapsed()
    }
}

pub struct Service {
    running: Running,
    pub port: u16,
}

impl Service {
    /// Runs a command in which `PORT` stands for a free port, and warms the server up.
    pub fn start(work: &Work, command: &str) -> Self {
        let port = free_port();
        let service =
            Self { running: work.start(&format!("{} >log 2>&1", command.replace("PORT", &port.to_string()))), port };
        eventually("the service listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        let mut client = service.connect();
        (0..2000).for_each(|_| _ = client.get(""));
        service
    }

    pub fn pid(&self) -> u32 {
        self.running.pid()
    }

    pub fn connect(&self) -> HttpClient {
        let stream = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        HttpClient(stream)
    }

    /// Records two steady clients, and in their midst one request for `path`. Returns the longest that any request took.
    pub fn record(&self, work: &Work, options: &str, path: &str) -> Duration {
        work.ok("rm -rf slowcall.data");
        let (mut recorder, is_over) = (work.attach(self.pid(), options), AtomicBool::new(false));
        let steady = || {
            let mut client = self.connect();
            let get =
                || (!is_over.load(Relaxed)).then(|| (std::thread::sleep(Duration::from_millis(2)), client.get("")).1);
            std::iter::from_fn(get).max().unwrap_or_default()
        };
        let slowest = std::thread::scope(|scope| {
            let clients = [scope.spawn(steady), scope.spawn(steady)];
            std::thread::sleep(Duration::from_millis(700));
            let took = self.connect().get(path);
            std::thread::sleep(Duration::from_millis(900).saturating_sub(took) + Duration::from_millis(100));
            is_over.store(true, Relaxed);
            clients.into_iter().map(|client| client.join().unwrap()).fold(took, Duration::max)
        });
        recorder.signal(Signal::SIGINT);
        assert_eq!(recorder.finish().0, 0);
        slowest
    }

    /// Has the incident, and returns what is wrong with the first answer, if anything.
    pub fn grade(&self, work: &Work, options: &str, (path, pieces): Incident) -> Result<Value, String> {
        let slowest = self.record(work, options, path).as_nanos() as i64;
        let (stall, text) = (work.json("explain")["stalls"][0].take(), || work.ok("slowcall explain"));
        if stall["duration_ns"].as_i64().is_none_or(|duration| duration < slowest / 3) {
            return Err(format!("/{path} is not the first stall:\n{}", text()));
        }
        let chief = list(&stall["causes"]).iter().filter(|part| int(&part["ns"]) >= int(&stall["duration_ns"]) / 10);
        let said = String::from_iter(chief.chain([chief_part(&stall)]).map(Value::to_string));
        match pieces.iter().find(|piece| !said.contains(*piece)) {
            Some(piece) => Err(format!("/{path} lacks {piece}:\n{}", text())),
            None => Ok(stall),
        }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(format!("/tmp/perf-{}.map", self.pid()));
    }
}
