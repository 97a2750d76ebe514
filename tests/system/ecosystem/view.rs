//! The browser view, in real browsers. The steps are in `tests/readers/view.js`.

use serde_json::Value;

use crate::support::*;

/// Makes the folder `flight`, with snapshots that overlap. Returns their paths.
pub fn record_snapshots(work: &Work) -> Vec<String> {
    let line = "slowcall record -o flight --budget off --before 60s --when 'request > 200ms' -- outliers 2>log";
    let mut recorder = work.workload("outliers").serve(line);
    let snapshots = || Vec::from_iter(text(&work.run("ls flight/snapshot-*").stdout).lines().map(String::from));
    for (count, order) in [(1, "slow 300"), (2, "slow 250")] {
        recorder.order(order);
        eventually("a snapshot is there", || snapshots().len() >= count);
    }
    recorder.finish();
    snapshots()
}

fn serve(work: &Work, file: &str) -> (Running, String) {
    let mut server = work.start(&format!("slowcall view {file} --port 0 2>view.log"));
    let url = server.line();
    assert!(url.starts_with("http://127.0.0.1:"), "{}", work.read("view.log"));
    (server, url)
}

/// Goes through the served page and then through the standalone one. Returns what each run printed.
fn browse(work: &Work, file: &str, scenario: &str) -> [String; 2] {
    let (_server, url) = serve(work, file);
    work.ok(&format!("slowcall view {file} --html page.html 2>html.log"));
    [url, "file://$PWD/page.html".into()].map(|url| work.reader("view", &format!("{scenario} {url}")))
}

/// Until the planted stall is the worst, which the machine may outdo now and then.
fn record(work: &Work, command: &str, function: &str, cause: &str) {
    eventually("the stall is first", || {
        work.ok(&format!("slowcall record {command}"));
        let first = &work.json("explain")["stalls"][0];
        first["function"].as_str().is_some_and(|name| name.starts_with(function))
            && first["causes"][0]["cause"] == cause
    });
}

#[test]
fn from_the_stall_to_its_cause_and_back_from_the_heat_map() {
    let work = Work::new();
    record(work.workload("stalls"), "--budget off -- ./stalls lock", "handle_request", "lock");
    browse(&work, "", "lock");
    let (_server, url) = serve(&work, "");
    work.reader("view", &format!("lock {url} firefox"));
    assert!(work.read("html.log").contains("at most 16MiB, and this one leaves out"));
}

#[test]
fn a_server_opens_on_its_requests_and_the_keyboard_leads_to_the_slowest() {
    let work = Work::new();
    let (redis, cli) = work.redis(free_port(), "--enable-debug-command yes");
    let mut recorder = work.attach(redis.pid(), "");
    work.ok(&format!("{cli} -r 500 ping; {cli} debug sleep 1; {cli} -r 500 ping"));
    recorder.interrupt();
    browse(&work, "", "requests");
    let (_server, url) = serve(&work, "");
    work.reader("view", &format!("requests {url} firefox"));
}

#[test]
fn odd_names_stay_text() {
    let work = Work::new();
    record(work.workload("names"), "-- ./names", "odd", "sleep");
    browse(&work, "", "names");
}

#[test]
fn a_folder_opens_on_its_worst_snapshot() {
    let work = Work::new();
    record_snapshots(&work);
    browse(&work, "flight", "snapshots");
}

#[test]
fn a_damaged_or_empty_recording_shows_what_it_has_and_says_so() {
    let work = Work::new();
    work.workload("stalls").ok(&format!("slowcall record {EVERYTHING} -- ./stalls none 5000"));
    work.ok("head -c -100 slowcall.data >cut; head -c 16 slowcall.data >bare; touch nothing");
    for said in browse(&work, "cut", "read") {
        assert!(said.contains("cut is incomplete") && said.contains("handle_request"), "{said}");
    }
    for said in browse(&work, "bare", "read") {
        let words = ["bare is incomplete", "Can't tell", "No call was recorded", "Nothing was recorded"];
        assert!(words.iter().all(|words| said.contains(words)), "{said}");
    }
    work.refuses("slowcall view nothing", 1, &["nothing is empty"]);
}

#[test]
fn the_server_answers_only_to_its_own_name_and_address() {
    let work = Work::new();
    let (_server, url) = serve(&work, &format!("'{}'", source("tests/recordings/version-1.data").display()));
    let root = url.trim_end_matches('/').rsplit_once('/').unwrap().0;
    let status = |arguments: String| {
        work.ok(&format!("curl -s --noproxy '*' --path-as-is -o /dev/null -w '%{{http_code}}' {arguments}"))
    };
    for (host, expected) in
        [("localhost:1", "200"), ("other.example", "403"), ("127.0.0.1.other.example:80", "403"), ("", "403")]
    {
        assert_eq!(status(format!("-H 'Host:{host}' {url}0/summary")), expected, "{host}");
    }
    for path in
        ["../slowcall", "0/summary/more", "1/summary", "0/heat/99999", "0/call/1.1/5/1", "0", "0/timeline/x/1/1/1"]
    {
        assert_eq!(status(format!("{url}{path}")), "404", "{path}");
    }
    assert_eq!(status(format!("{root}/0/summary")), "404");
    assert_eq!(status(format!("-d x {url}")), "405");
    for frame in ["-9223372036854775808/9223372036854775807/1/99", "5/0/0/0", "0/1/99999999999/1/7.7"] {
        assert_eq!(status(format!("{url}0/timeline/{frame}")), "200", "{frame}");
    }
    let port = root.rsplit(':').next().unwrap();
    work.refuses(
        &format!("slowcall view '{}' --port {port}", source("tests/recordings/version-1.data").display()),
        1,
        &[port, "in use"],
    );
}

#[test]
fn a_picture_counts_every_call_at_any_zoom_and_stays_small() {
    let work = Work::new();
    work.workload("stalls").ok(&format!("slowcall record {EVERYTHING} -- ./stalls lock 25000"));
    let (calls, (_server, url)) = (work.calls(), serve(&work, ""));
    let get = |path: String| {
        serde_json::from_str::<Value>(&work.ok(&format!("curl -sf --noproxy '*' {url}0/{path}"))).unwrap()
    };
    let (summary, list) = (get("summary".into()), |value: &Value| value.as_array().unwrap().clone());
    let (length, mut random) = (summary["length"].as_u64().unwrap(), fastrand::Rng::with_seed(1));
    let narrow = (0..12).map(|power| (random.u64(0..length), length >> (2 * power), 1000));
    for (from, span, columns) in [(0, length, 1000), (0, length, 20)].into_iter().chain(narrow) {
        let picture = get(format!("timeline/{from}/{}/{columns}/8", from + span));
        let (origin, grain) =
            (picture["origin"].as_str().unwrap().parse::<u64>().unwrap(), picture["grain"].as_u64().unwrap());
        let within = |margin: u64| {
            calls.0.iter().filter(move |call| {
                let [start, duration] = ["start_ns", "duration_ns"].map(|field| call[field].as_u64().unwrap());
                start <= origin + from + span + margin && start + duration + margin >= origin + from
            })
        };
        let lanes: Vec<Value> = list(&picture["tracks"]).iter().flat_map(|track| list(&track["lanes"])).collect();
        let bars: Vec<Value> = lanes.iter().flat_map(|lane| list(&lane[1])).collect();
        let counted = bars.iter().map(|bar| bar[3].as_u64().unwrap() as usize).sum();
        assert!((within(0).count()..=within(2 * grain).count()).contains(&counted), "{from} {span}");
        assert!(bars.len() <= lanes.len() * 2 * (columns + 2), "{} bars", bars.len());
        for call in within(0).filter(|call| call["duration_ns"].as_u64() >= Some(grain)) {
            let start = call["start_ns"].as_u64().unwrap() - origin;
            assert!(bars.iter().any(|bar| bar[0] == start && bar[1] == call["duration_ns"] && bar[3] == 1), "{call}");
        }
    }
    let row = list(&summary["functions"]).into_iter().find(|row| row["name"] == "handle_request").unwrap();
    let heat = get(format!("heat/{}", row["row"]));
    assert_eq!(list(&heat["cells"]).iter().map(|cell| cell[3].as_u64().unwrap()).sum::<u64>(), 25_000);
    assert_eq!(heat["slowest"][0]["duration"], row["max"]);
}

#[test]
fn a_picture_has_the_values_of_the_calls_that_it_draws() {
    let work = Work::new();
    let options = "--only descend --capture 'descend(arg0:i32) -> ret:i32'";
    work.workload("orders").ok(&format!("slowcall record {EVERYTHING} {options} -- orders"));
    let (_server, url) = serve(&work, "");
    let get =
        |path: &str| serde_json::from_str::<Value>(&work.ok(&format!("curl -sf --noproxy '*' {url}0/{path}"))).unwrap();
    // A call narrower than a pixel has no values, and on a busy machine the program's start is most of the recording.
    let whole = get(&format!("timeline/0/{}/8000/1", get("summary")["length"]));
    let start = whole["tracks"][0]["lanes"][0][1][0][0].as_i64().unwrap();
    let picture = get(&format!("timeline/{start}/{}/8000/1", start + 1_000_000));
    let track = &picture["tracks"][0];
    for lane in 0..10 {
        let bar = &track["lanes"][lane][1][0];
        let expected = format!("(arg0={}) -> {}", 300 - lane, 301 - lane);
        assert_eq!(track["values"][format!("{} {} {}", bar[0], bar[1], bar[2])], expected, "{bar}");
    }
}
