//! A service with one worker and one blocking thread. Each path but `/` makes one kind of trouble.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

const LONG: Duration = Duration::from_millis(600);
static PRICES: Mutex<u64> = Mutex::const_new(0);

async fn look_up_price() -> &'static str {
    *PRICES.lock().await += 1;
    "ok"
}

async fn reload_prices() {
    let _held = PRICES.lock().await;
    tokio::time::sleep(LONG).await;
}

async fn read_config() {
    tokio::time::sleep(Duration::from_millis(20)).await;
    std::thread::sleep(LONG);
}

#[inline(never)]
fn resize_images() {
    let began = std::time::Instant::now();
    while began.elapsed() < LONG {
        (0..100_000u64).for_each(|pixel| _ = std::hint::black_box(pixel));
    }
}

async fn make_thumbnail() -> &'static str {
    spawn_blocking(resize_images);
    spawn_blocking(|| "ok").await.unwrap()
}

async fn wait_a_while() -> &'static str {
    tokio::time::sleep(LONG).await;
    "ok"
}

async fn ask_warehouse(warehouse: SocketAddr) -> &'static str {
    let mut stream = TcpStream::connect(warehouse).await.unwrap();
    stream.write_all(b"?").await.unwrap();
    stream.read_u8().await.unwrap();
    "ok"
}

/// A peer that answers late.
fn start_warehouse() -> SocketAddr {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            stream.read_exact(&mut [0]).unwrap();
            std::thread::sleep(LONG);
            stream.write_all(b"!").unwrap();
        }
    });
    address
}

fn in_background(task: impl Future<Output = ()> + Send + 'static) -> std::future::Ready<&'static str> {
    tokio::spawn(task);
    std::future::ready("ok")
}

fn main() {
    let (port, warehouse): (u16, _) = (std::env::args().nth(1).unwrap().parse().unwrap(), start_warehouse());
    let routes = Router::new()
        .route("/", get(look_up_price))
        .route("/hold", get(|| in_background(reload_prices())))
        .route("/block", get(|| in_background(read_config())))
        .route("/pool", get(make_thumbnail))
        .route("/timer", get(wait_a_while))
        .route("/peer", get(move || ask_warehouse(warehouse)));
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let runtime = builder.worker_threads(1).max_blocking_threads(1).enable_all().build().unwrap();
    runtime.block_on(async { axum::serve(TcpListener::bind(("127.0.0.1", port)).await?, routes).await }).unwrap();
}
