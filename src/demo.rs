//! The service that `slowcall demo` traces: a store of sessions that sorts its whole index again
//! when its journal is full. Nothing here knows that it is traced.

use std::hint::black_box;
use std::time::Duration;

pub const REQUESTS: u64 = 3000;
const SESSIONS: u64 = 1_500_000;
const JOURNAL: usize = 2000;

struct Store {
    index: Vec<u64>,
    journal: Vec<u64>,
}

fn scramble(key: u64) -> u64 {
    (key ^ key >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

pub fn serve() {
    let mut store = Store { index: (0..SESSIONS).map(scramble).collect(), journal: Vec::new() };
    for request in 0..REQUESTS {
        if request % 8 == 0 {
            wait_for_requests();
        }
        black_box(handle_request(&mut store, request));
    }
}

#[inline(never)]
fn wait_for_requests() {
    std::thread::sleep(Duration::from_millis(1));
    black_box(());
}

#[inline(never)]
fn handle_request(store: &mut Store, request: u64) -> u64 {
    let session = authenticate(request);
    save_session(store, session);
    black_box(session)
}

#[inline(never)]
fn authenticate(request: u64) -> u64 {
    let (mut token, mut rounds) = (request, 0);
    while rounds < 30_000 {
        token = black_box((token ^ token >> 29).wrapping_mul(0x2545_f491_4f6c_dd1d));
        rounds += 1;
    }
    token
}

#[inline(never)]
fn save_session(store: &mut Store, session: u64) {
    store.journal.push(session);
    if store.journal.len() == JOURNAL {
        rebuild_index(store);
    }
    black_box(());
}

/// A radix sort, a byte at a time.
#[inline(never)]
fn rebuild_index(store: &mut Store) {
    store.index.append(&mut store.journal);
    let mut sorted = store.index.clone();
    for shift in (0..64).step_by(8) {
        let mut places = [0; 257];
        store.index.iter().for_each(|key| places[(key >> shift & 0xff) as usize + 1] += 1);
        (1..places.len()).for_each(|digit| places[digit] += places[digit - 1]);
        for &key in &store.index {
            let place = &mut places[(key >> shift & 0xff) as usize];
            sorted[*place] = key;
            *place += 1;
        }
        std::mem::swap(&mut store.index, &mut sorted);
    }
}
