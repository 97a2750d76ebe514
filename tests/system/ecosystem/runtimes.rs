//! Incidents in web services on tokio, Python, Node and the JVM, and in C++ coroutines.

use crate::support::services::{Framework, Service};
use crate::support::*;

fn has_each_incident_explained(framework: Framework) -> (Service, Work) {
    let work = Work::alone();
    let service = framework.start(&work);
    let faults = framework.incidents().iter().filter_map(|&incident| service.grade(&work, "", incident).err());
    let faults = Vec::from_iter(faults);
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    (service, work)
}

fn shortfalls(work: &Work) -> String {
    work.json("report")["shortfalls"].to_string()
}

#[test]
#[ignore = "needs root"]
fn axum_is_explained_by_its_tasks_in_a_flight_recorder_too() {
    let (service, work) = has_each_incident_explained(Framework::Axum);
    let stall = service.grade(&work, "--when 'request > 300ms'", Framework::Axum.incidents()[0]).unwrap();
    assert!(
        stall["task"]["id"].is_u64() && stall["task"]["id"] != chief_part(&stall)["other"]["task"]["id"],
        "{stall}"
    );
}

#[test]
fn tasks_that_cannot_be_followed_get_a_note() {
    let work = Work::alone();
    drop(Framework::Axum.start(&work));
    work.ok(&format!("strip -o shop '{}'", source("target/services/release/shop").display()));
    // Without a port, the service ends at once.
    work.run("slowcall record -- ./shop");
    assert!(shortfalls(&work).contains("tokio's tasks can't be followed"));

    work.ok(&format!("g++ -std=c++20 -O2 '{}' -o shop", source("tests/services/coroutines.cpp").display()));
    work.ok("slowcall record -- ./shop 2>log");
    assert!(shortfalls(&work).contains("tasks switch too often"));
    assert!(
        work.report()
            .rows()
            .iter()
            .any(|row| row["name"].as_str().unwrap().starts_with("count(") && row["retired"] == true)
    );
}

#[test]
#[ignore = "needs root"]
fn fastapi_is_explained_by_its_functions_the_gil_and_the_collector() {
    has_each_incident_explained(Framework::Gunicorn);
}

#[test]
#[ignore = "needs root"]
fn express_is_explained_by_its_callbacks_and_the_collector() {
    let (_service, work) = has_each_incident_explained(Framework::Express);
    assert!(!shortfalls(&work).contains("--perf-basic-prof"));
}

#[test]
#[ignore = "needs root"]
fn tomcat_is_explained_by_its_methods_monitors_and_safepoints_with_little_of_the_jvm_patched() {
    let (service, work) = has_each_incident_explained(Framework::Tomcat);
    let report = work.report();
    let timed =
        report.rows().iter().filter(|row| row["module"] == "libjvm.so").map(|row| row["name"].as_str().unwrap());
    let timed = Vec::from_iter(timed);
    assert!(
        !timed.is_empty()
            && timed
                .iter()
                .all(|name| name.starts_with("SafepointSynchronize::") || name.starts_with("ObjectMonitor::")),
        "{timed:?}"
    );

    // As if the method's code had been freed since the map was written, and another's were there now.
    let map = format!("/tmp/perf-{}.map", service.pid());
    work.ok(&format!("sed -i s/priceEveryBasket/longGone/ {map}"));
    let stall = service.grade(&work, "", ("compute", &["[unknown code]"])).unwrap();
    assert!(!stall.to_string().contains("longGone"), "{stall}");

    std::fs::remove_file(map).unwrap();
    service.record(&work, "", "compute");
    assert!(shortfalls(&work).contains(&format!("jcmd {} Compiler.perfmap", service.pid())));
}

#[test]
fn node_is_named_by_a_jitdump_and_never_by_another_processs_map() {
    let work = Work::alone();
    // V8 writes a jitdump in blocks of 2 MB, so more code follows the function that is to be named.
    let script = "function priceEveryBasket(ms) { let sum = 0; for (const end = Date.now() + ms; Date.now() < end; ) for (let i = 0; i < 1e5; i++) sum ^= i; return sum }
        for (let round = 0; round < 300; round++) priceEveryBasket(1);
        for (let number = 0; number < 4000; number++) new Function(`return ${number}`)();
        require('http').createServer((request, reply) => reply.end(request.url == '/' || priceEveryBasket(600) + 1 ? 'ok' : '')).listen(process.argv[2], '127.0.0.1')";
    work.write("shop.cjs", script);
    let service = Service::start(&work, "node --perf-prof --interpreted-frames-native-stack shop.cjs PORT");
    service.grade(&work, "", ("compute", &[r#""function":"priceEveryBasket""#])).unwrap();
    assert!(!shortfalls(&work).contains("dump"), "{}", shortfalls(&work));

    let service = Service::start(&work, "node shop.cjs PORT");
    let map = format!("/tmp/perf-{}.map", service.pid());
    work.ok(&format!("echo '0 7fffffffffff JS:*leftOver /a.js:1' >{map} && touch -d '1 hour ago' {map}"));
    let stall = service.grade(&work, "", ("compute", &["[unknown code]"])).unwrap();
    assert!(!stall.to_string().contains("leftOver") && shortfalls(&work).contains("--perf-basic-prof"), "{stall}");
}

#[test]
fn a_coroutines_slices_are_joined_into_one_task() {
    let work = Work::alone();
    for compiler in ["g++", "clang++-19"] {
        work.ok(&format!("{compiler} -std=c++20 -O2 '{}' -o shop", source("tests/services/coroutines.cpp").display()));
        let service = Service::start(&work, "./shop PORT");
        let stall = service.grade(&work, "", ("timer", &[r#""cause":"blocked""#, r#""function":"serve("#])).unwrap();
        assert!(stall["task"]["name"].as_str().unwrap().starts_with("serve("), "{stall}");
    }
}

#[test]
fn threads_names_a_goroutine_that_waits_and_the_gil_s_holder_in_their_own_frames() {
    let work = Work::new();
    let during = |service: Service, path: &str, holds: &dyn Fn(&serde_json::Value) -> bool| {
        let is_over = std::sync::atomic::AtomicBool::new(false);
        let keep_asking = |path: &str| {
            let mut client = service.connect();
            let began = std::time::Instant::now();
            while !is_over.load(std::sync::atomic::Ordering::Relaxed) && began.elapsed().as_secs() < 120 {
                client.get(path);
            }
        };
        std::thread::scope(|scope| {
            scope.spawn(|| keep_asking(path));
            scope.spawn(|| keep_asking(path));
            work.threads_when(service.pid(), |threads| threads.iter().any(holds));
            is_over.store(true, std::sync::atomic::Ordering::Relaxed);
        });
    };
    during(Framework::NetHttp.start(&work), "hold", &|it| {
        it["cause"] == "lock" && it["task"]["id"].is_u64() && path_of(it).contains(&"main.handle")
    });
    let python =
        Service::start(&work, &format!("/usr/bin/python3 '{}' PORT", source("tests/services/threaded.py").display()));
    during(python, "slow", &|it| {
        it["detail"] == "the GIL" && it["other"].is_object() && path_of(&it["other"]).contains(&"price_every_basket")
    });
}
