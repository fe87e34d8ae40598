//! Noticing that the worker is waiting for a mount or a download, so that the daemon can give its place to another run.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::worker::emit;
use crate::job::Event;
use crate::{files, priority};

const INTERVAL: Duration = Duration::from_secs(1);

/// It has stalled after this many intervals in which its other threads used less than this much processor time each.
const STILL_INTERVALS: u32 = 5;
const LEAST_WORK: Duration = Duration::from_micros(500);

static EXPECTS_WAITS: AtomicBool = AtomicBool::new(false);

/// From now on the work is a scorer's or a GPU's, and waiting for it is no stall.
pub fn expect_waits() {
    EXPECTS_WAITS.store(true, Ordering::Relaxed);
}

pub fn watch() {
    std::thread::spawn(|| {
        let used_by_others = || {
            let own = priority::processor_time(libc::CLOCK_THREAD_CPUTIME_ID);
            priority::processor_time(libc::CLOCK_PROCESS_CPUTIME_ID).saturating_sub(own)
        };
        let (mut used, mut still) = (used_by_others(), 0);
        loop {
            std::thread::sleep(INTERVAL);
            let before = std::mem::replace(&mut used, used_by_others());
            let is_still =
                used.saturating_sub(before) < LEAST_WORK && !EXPECTS_WAITS.load(Ordering::Relaxed) && !is_starved();
            let was_stalled = still >= STILL_INTERVALS;
            still = if is_still { still + 1 } else { 0 };
            if was_stalled != (still >= STILL_INTERVALS) {
                emit(Event::Stalled(!was_stalled));
            }
        }
    });
}

/// Whether another of its threads could run, if the trainer left it a core.
fn is_starved() -> bool {
    let is_runnable = |task: &&std::path::PathBuf| {
        let status = std::fs::read_to_string(task.join("stat")).unwrap_or_default();
        status.rsplit_once(") ").is_some_and(|(_, fields)| fields.starts_with('R'))
    };
    files::children(Path::new("/proc/self/task")).iter().filter(is_runnable).count() > 1
}
