//! nginx in front of gunicorn in front of PostgreSQL, each in a network namespace of its own. It needs root.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use nix::sys::signal::Signal;
use slowcall_analysis::explain::hops::HopFollower;
use slowcall_analysis::explain::{Stall, explain_requests};
use slowcall_analysis::index::functions::FunctionTable;
use slowcall_analysis::index::recording::RecordingIndex;
use slowcall_analysis::joins::ExchangeEnd;
use slowcall_format::base::units::Nanos;
use slowcall_format::{EventHeader, EventTag, Recording};

use super::Incident;
use crate::support::{AS_NOBODY, Running, Work, eventually, postgresql, rewrite, source};

/// The hosts, which are also the names of their recordings.
pub const HOSTS: [&str; 3] = ["edge", "app", "db"];
pub const ALL: &str = "db edge app";
pub const TRACE_ID: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
pub const PARENT_ID: &str = "00f067aa0ba902b7";

/// Each kind of trouble, and what the first sentence of the answer must have.
pub const INCIDENTS: [Incident; 3] = [
    (
        "update",
        &[
            "gunicorn, which waited for postgres, where an UPDATE was mostly waiting for a lock",
            "waiting for its client",
        ],
    ),
    ("sleep", &["gunicorn, which waited for postgres, where a SELECT was mostly sleeping in pg_sleep"]),
    ("compute", &["served by gunicorn, where a GET was mostly running in price_every_basket"]),
];

/// A namespace lasts as long as a process is in it, so nothing is left of these when the test ends.
pub struct Chain<'a> {
    work: &'a Work,
    /// In the order of [`HOSTS`].
    servers: [Running; 3],
    namespaces: [Running; 3],
}

fn inside(namespace: &Running) -> String {
    format!("nsenter --net --uts --target {}", namespace.pid())
}

/// A connection to nginx, which is kept open.
pub struct Client(UnixStream);

impl Client {
    /// Whether the reply is `ok`.
    fn try_get(&mut self, path: &str, headers: &str) -> bool {
        let (mut reply, mut buffer) = (Vec::new(), [0; 1024]);
        self.0.write_all(format!("GET /{path} HTTP/1.1\r\nHost: shop\r\n{headers}\r\n").as_bytes()).unwrap();
        while !reply.ends_with(b"\r\n\r\nok") && !reply.ends_with(b"</html>\r\n") {
            let length = self.0.read(&mut buffer).unwrap();
            assert!(length > 0, "the reply ends after {}", crate::support::text(&reply));
            reply.extend(&buffer[..length]);
        }
        reply.ends_with(b"ok")
    }

    pub fn get(&mut self, path: &str, headers: &str) {
        assert!(self.try_get(path, headers), "/{path}");
    }
}

impl<'a> Chain<'a> {
    /// With `has_nat`, both addresses and both ports of each connection are changed on the way.
    pub fn start(work: &'a Work, has_nat: bool) -> Self {
        let hold = |host| work.serve(&format!("unshare --net --uts sh -c 'hostname {host} && echo ready && exec cat'"));
        let namespaces = HOSTS.map(hold);
        for (network, pair) in (1..).zip(namespaces.windows(2)) {
            let (client, server) = (inside(&pair[0]), inside(&pair[1]));
            work.ok(&format!("{client} ip link add out up type veth peer name in netns {}", pair[1].pid()));
            work.ok(&format!("{client} ip address add 10.0.{network}.1/24 dev out && {client} ip address add 10.0.{network}.9/24 dev out"));
            work.ok(&format!("{server} ip address add 10.0.{network}.2/24 dev in && {server} ip link set in up"));
            let rules = format!(
                "table ip nat {{ chain to {{ type nat hook output priority -100; tcp dport 80 dnat to 10.0.{network}.2:7000; }}; \
                 chain from {{ type nat hook postrouting priority 100; tcp dport 7000 snat to 10.0.{network}.9:2000-9000; }}; }}"
            );
            if has_nat {
                work.ok(&format!("{client} nft '{rules}'"));
            }
        }
        let peer = |network| if has_nat { format!("10.0.{network}.80:80") } else { format!("10.0.{network}.2:7000") };
        let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path .;"));
        let configuration = format!(
            "daemon off; pid pid; events {{}} http {{ access_log off; {} keepalive_requests 1000000;
             upstream app {{ server {} max_fails=0; keepalive 4; }} server {{ listen unix:{};
             location / {{ proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection ''; }}
             location /sleep/999/ {{ proxy_pass http://app; proxy_read_timeout 500ms; }} }} }}",
            folders.concat(),
            peer(1),
            work.path("socket").display()
        );
        work.write("nginx.conf", configuration);
        let (bin, _) = postgresql();
        work.ok(&format!("{AS_NOBODY} {bin}/initdb --no-sync -A trust -U test data && echo 'host all all all trust' >data/pg_hba.conf"));
        let (python, services) = (source("target/python/bin"), source("tests/services"));
        let commands = [
            "nginx -p $PWD -e errors -c nginx.conf".into(),
            format!(
                "env DATABASE={} PYTHONDONTWRITEBYTECODE=1 '{}/gunicorn' --pythonpath '{}' --threads 8 -b 0.0.0.0:7000 orders:app",
                peer(2),
                python.display(),
                services.display()
            ),
            format!("{AS_NOBODY} {bin}/postgres -D data -p 7000 -h 0.0.0.0 -k '' -c fsync=off"),
        ];
        let start = |host: usize| work.start(&format!("{} {} 2>>log", inside(&namespaces[host]), commands[host]));
        let chain = Self { work, servers: [0, 1, 2].map(start), namespaces };
        let create = format!("{} -c 'create table stock as select 0 as count'", chain.psql());
        eventually("PostgreSQL answers", || work.run(&create).status.success());
        eventually("nginx answers", || work.path("socket").exists() && chain.connect().try_get("quick/0/0", ""));
        chain
    }

    fn psql(&self) -> String {
        format!("{} {}/psql -h 10.0.2.2 -p 7000 -U test -qAt postgres", inside(&self.namespaces[1]), postgresql().0)
    }

    pub fn connect(&self) -> Client {
        let mut stream = None;
        eventually("nginx listens", || {
            stream = UnixStream::connect(self.work.path("socket")).ok();
            stream.is_some()
        });
        Client(stream.unwrap())
    }

    /// Records each host during `act`, under a steady load. The recorders have monotonic clocks of their own, and each
    /// has its `options`. `prefix` goes before their commands.
    pub fn record(&self, prefix: &str, options: [&str; 3], act: impl FnOnce()) {
        self.work.ok(&format!("rm -rf {ALL}"));
        let is_over = AtomicBool::new(false);
        let steady = || {
            let mut client = self.connect();
            while !is_over.load(Relaxed) {
                client.get("quick/0/0", "");
                std::thread::sleep(Duration::from_millis(2));
            }
        };
        let start = |host: usize| {
            let place = format!("{} unshare --time --monotonic {}", inside(&self.namespaces[host]), 1000 * host);
            let command =
                format!("slowcall record -p {} -o {} {}", self.servers[host].pid(), HOSTS[host], options[host]);
            let mut recorder = self.work.start(&format!("{place} {prefix} {command} 2>&1"));
            while !recorder.line().starts_with("slowcall: tracing") {
                assert!(recorder.is_running(), "{command}");
            }
            recorder
        };
        let (acted, recorders) = std::thread::scope(|scope| {
            // Some connections are older than the recordings.
            (0..2).for_each(|_| _ = scope.spawn(steady));
            let recorded = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                let recorders = [0, 1, 2].map(start);
                std::thread::sleep(Duration::from_millis(1500));
                act();
                std::thread::sleep(Duration::from_millis(300));
                recorders
            }));
            is_over.store(true, Relaxed);
            (recorded.is_ok(), recorded.into_iter().flatten())
        });
        assert!(acted);
        for mut recorder in recorders {
            recorder.signal(Signal::SIGINT);
            assert_eq!(recorder.finish().0, 0);
        }
    }

    /// Sets the wall clocks of two of the recordings off by seconds.
    pub fn shift_wall_clocks(&self) {
        for (host, skew) in [("app", 7_000_000_000), ("db", -3_000_000_000)] {
            rewrite(&self.work.path(host), &self.work.path("shifted"), skew, |_| {});
            self.work.ok(&format!("mv shifted {host}"));
        }
    }

    /// One request, with a `traceparent`, that has this kind of trouble for about 600 ms.
    pub fn make_trouble(&self, kind: &str) {
        let mut holder = self.work.start(&self.psql());
        holder.order("begin; update stock set count = 2; select 'done';");
        std::thread::scope(|scope| {
            let headers = format!("Cookie: {}\r\nTraceParent: 00-{TRACE_ID}-{PARENT_ID}-01\r\n", "x".repeat(400));
            scope.spawn(move || self.connect().get(&format!("{kind}/600/1"), &headers));
            std::thread::sleep(Duration::from_millis(600));
            holder.order("commit; select 'done';");
        });
    }

    /// One request for which nginx gives up waiting.
    pub fn time_out(&self) {
        assert!(!self.connect().try_get("sleep/999/1", ""));
        std::thread::sleep(Duration::from_millis(600));
    }

    /// Six clients at once, whose requests each wait from 30 to 90 ms in the database, and have an id of their own.
    pub fn send_slow_requests(&self, each: u32) {
        std::thread::scope(|scope| {
            for client in 1..=6 {
                let (mut connection, mut random) = (self.connect(), fastrand::Rng::with_seed(client));
                let send =
                    move |number| connection.get(&format!("sleep/{}/id{client}x{number}y", random.u32(30..90)), "");
                scope.spawn(move || (0..each).for_each(send));
            }
        });
    }

    /// The requests of [`Self::send_slow_requests`] as nginx had them, in recordings that have their texts.
    pub fn slow_requests(&self) -> Vec<Stall> {
        let recording = Recording::open(&self.work.path("edge")).unwrap();
        let (functions, timeline) = (FunctionTable::new(&recording), recording.timeline());
        let is_slow =
            |event: EventHeader<'_>| event.tag == EventTag::Request && event.end - event.start > Nanos(20_000_000);
        let slow = ExchangeEnd::all_in(&recording, &timeline, is_slow).map(|end| end.timed);
        let planted = slow.filter(|it| it.exchange.text.as_ref().is_some_and(|text| text.contains("/id")));
        explain_requests(&RecordingIndex::new(&recording, &functions, &timeline), planted.collect())
    }

    pub fn follower(&self) -> HopFollower<'static> {
        HopFollower {
            files: HOSTS.map(|host| self.work.path(host)).into(),
            open: Box::new(|path| Recording::open(path).ok()),
        }
    }

    /// Has the incident, and returns what is wrong with the first answer, if anything.
    pub fn grade(&self, (kind, pieces): Incident) -> Result<(), String> {
        self.record("", [""; 3], || self.make_trouble(kind));
        self.shift_wall_clocks();
        has_in_headline(&self.work.ok(&format!("slowcall explain {ALL}")), pieces)
    }
}

pub fn has_in_headline(text: &str, pieces: &[&str]) -> Result<(), String> {
    let headline = text.split("\n  ").next().unwrap().replace('\n', " ");
    let fits = text.lines().count() <= 50 && text.lines().all(|line| line.chars().count() <= 160);
    (fits && pieces.iter().all(|piece| headline.contains(piece))).then_some(()).ok_or(format!("{pieces:?}:\n{text}"))
}

/// How many followed requests there are of each outcome.
#[derive(Debug, Default)]
pub struct JoinScore {
    /// They lead to their own statement in the database.
    pub right: usize,
    pub unjoined: usize,
    /// They lead to another request. The answer says that it is inferred, or doesn't.
    pub wrong_and_marked: usize,
    pub wrong_and_unmarked: usize,
    /// Of those that are right, the ones with a join that is inferred.
    pub inferred: usize,
}

impl JoinScore {
    pub fn of(followed: &[Stall]) -> Self {
        let id = |stall: &Stall| {
            let text = stall.request.as_ref()?.identity.text.as_ref()?;
            Some(text.split_once("id")?.1.split_once('y')?.0.to_owned())
        };
        let mut score = Self::default();
        for stall in followed {
            let (mut last, mut hops, mut is_marked, mut is_inferred) = (stall, 0, false, false);
            while let Some((part, hop)) = last.dominant_part().and_then(|part| Some((part, part.hops.first()?))) {
                (last, hops) = (&hop.stall, hops + 1);
                (is_marked, is_inferred) = (is_marked || part.inferred || hop.inferred, is_inferred || hop.inferred);
            }
            *match (id(last) == id(stall), is_marked) {
                (true, _) if hops < 2 => &mut score.unjoined,
                (true, _) => &mut score.right,
                (false, true) => &mut score.wrong_and_marked,
                (false, false) => &mut score.wrong_and_unmarked,
            } += 1;
            score.inferred += usize::from(is_inferred && hops == 2 && id(last) == id(stall));
        }
        score
    }
}
