//! The thread that advances the light probes' ticks. It sleeps while no function is light.
//!
//! A late tick makes a caught call seem shorter, and never longer, since the probes go by the time at which it came.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::thread::Thread;
use std::time::Duration;

use parking_lot::Mutex;
use slowcall_format::base::log::LogError;

use crate::clock::Clock;
use crate::image::timebase::Timebase;
use crate::shm::{SharedMemory, light};

/// The ticks of one image.
pub struct ImageTicks {
    shared: Arc<SharedMemory>,
    timebase: Timebase,
    tick: Mutex<u32>,
    /// Whether any of the image's functions is light.
    is_needed: AtomicBool,
}

impl ImageTicks {
    pub fn new(shared: Arc<SharedMemory>, timebase: Timebase) -> Self {
        let tick = if shared.layout.has_light() {
            light::advance(&shared, 0, || timebase.to_probes(timebase.began()))
        } else {
            0
        };
        Self { shared, timebase, tick: Mutex::new(tick), is_needed: false.into() }
    }

    /// Returns the new tick.
    pub fn advance(&self, clock: &Clock) -> u32 {
        let mut tick = self.tick.lock();
        *tick = light::advance(&self.shared, *tick, || self.timebase.to_probes(clock.now()));
        *tick
    }
}

type Images = Mutex<Vec<Weak<ImageTicks>>>;

/// Its thread ends soon after it is dropped.
pub struct Ticker {
    images: Arc<Images>,
    thread: Thread,
}

impl Ticker {
    pub fn start(period: Duration, clock: Clock) -> std::io::Result<Self> {
        let images = Arc::default();
        let watched = Arc::downgrade(&images);
        let thread = std::thread::Builder::new().name("ticker".into()).spawn(move || run(&watched, period, &clock))?;
        Ok(Self { images, thread: thread.thread().clone() })
    }

    /// Starts or stops an image's ticks.
    pub fn set(&self, ticks: &Arc<ImageTicks>, is_needed: bool) {
        if ticks.is_needed.swap(is_needed, Relaxed) != is_needed {
            let mut images = self.images.lock();
            images.retain(|other| !other.ptr_eq(&Arc::downgrade(ticks)));
            images.extend(is_needed.then(|| Arc::downgrade(ticks)));
            self.thread.unpark();
        }
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        self.images = Arc::default();
        self.thread.unpark();
    }
}

fn run(images: &Weak<Images>, period: Duration, clock: &Clock) {
    // With slack, the kernel can wake this thread from an interrupt that it has to take anyway.
    let slack = period / 2;
    nix::sys::prctl::set_timerslack(slack.as_nanos() as u64).or_log("give the ticker's timer some slack");
    while let Some(images) = images.upgrade() {
        images.lock().retain(|ticks| ticks.upgrade().map(|ticks| ticks.advance(clock)).is_some());
        let is_idle = images.lock().is_empty();
        drop(images);
        if is_idle { std::thread::park() } else { std::thread::sleep(period - slack) }
    }
}
