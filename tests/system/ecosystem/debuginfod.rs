//! Names from the servers in `DEBUGINFOD_URLS`.

use crate::support::*;

/// A recording of a stripped `stalls`, whose debug file is in `served/`. Also returns the build id.
fn recorded() -> (Work, String) {
    let work = Work::new();
    work.workload_with("stalls", "-g")
        .ok("mkdir served && objcopy --only-keep-debug stalls served/debug && strip stalls");
    work.ok("slowcall record -- ./stalls cpu");
    let id = work.ok("readelf -n stalls | sed -n 's/.*Build ID: //p'").trim().into();
    (work, id)
}

#[test]
#[ignore = "needs root"]
fn elfutils_server_gives_the_names_and_the_cache_keeps_them() {
    let (work, id) = recorded();
    assert!(!work.ok("slowcall report").contains("rebuild_index"));
    assert!(work.ok("slowcall explain").contains("Some functions of stalls have no names"));
    // This version listens on every address, so it gets a network of its own.
    let server = work.start("unshare --net sh -c 'ip link set lo up && exec debuginfod -d :memory: -F served 2>log'");
    let inside = format!("nsenter --net -t {} env NO_PROXY=127.0.0.1", server.pid());
    eventually("the server has scanned its folder", || {
        work.read("log").contains("started http server")
            && work.run(&format!("{inside} curl -sfo /dev/null 127.0.0.1:8002/buildid/{id}/debuginfo")).status.success()
    });
    let urls = "DEBUGINFOD_URLS='http://127.0.0.1:1 http://127.0.0.1:8002/'";
    let shown = work.ok(&format!("{inside} {urls} slowcall explain 2>&1"));
    assert!(shown.contains("rebuild_index") && shown.contains("stalls.c:"), "{shown}");
    assert!(
        shown.contains("127.0.0.1:1 gave no names")
            && work.path(&format!(".cache/debuginfod_client/{id}/debuginfo")).exists()
    );
}

#[test]
fn no_server_is_asked_unless_it_is_named_and_a_file_of_another_build_is_not_used() {
    let ((work, id), port) = (recorded(), free_port());
    let file = format!("served/symbols/buildid/{id}/debuginfo");
    work.workload_with("waits", "-g").ok(&format!("install -D waits {file}"));
    let mut server = work.start(&format!("python3 -um http.server -b 127.0.0.1 -d served {port} 2>log"));
    server.line();
    let variables = format!("NO_PROXY=127.0.0.1 DEBUGINFOD_URLS=http://127.0.0.1:{port}/symbols");
    work.ok("slowcall explain");
    assert_eq!(work.read("log"), "");

    let shown = work.ok(&format!("{variables} slowcall report 2>&1"));
    assert!(shown.contains("not the debug file of that build") && shown.contains("stalls+0x"), "{shown}");
    assert!(!work.path(&format!(".cache/debuginfod_client/{id}/debuginfo")).exists());
    work.ok(&format!("cp served/debug {file}"));
    assert!(work.ok(&format!("{variables} slowcall report")).contains("rebuild_index"));
    drop(server);
    assert!(work.ok(&format!("{variables} slowcall report")).contains("rebuild_index"));
}
