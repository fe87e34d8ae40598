//! Noticing that the worker is waiting for a mount or a download, so that the daemon can give its place to another run.

use std::path::Path;
use std::sync::Mutex;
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

/// Starts a thread that only looks at the others, and whose own running is no sign of work.
pub fn spawn_onlooker(look: impl FnOnce() + Send + 'static) {
    std::thread::spawn(|| {
        let mut clock = 0;
        // SAFETY: plain calls about this thread, with a pointer to a live value.
        let id = unsafe {
            libc::pthread_getcpuclockid(libc::pthread_self(), &mut clock);
            libc::gettid()
        };
        onlookers().push((id, clock));
        look()
    });
}

fn onlookers() -> std::sync::MutexGuard<'static, Vec<(libc::pid_t, libc::clockid_t)>> {
    static ONLOOKERS: Mutex<Vec<(libc::pid_t, libc::clockid_t)>> = Mutex::new(Vec::new());
    ONLOOKERS.lock().expect("no holder panics")
}

/// The processor time that the working threads have had.
pub fn time_at_work() -> Duration {
    let looking: Duration = onlookers().iter().map(|&(_, clock)| priority::processor_time(clock)).sum();
    priority::processor_time(libc::CLOCK_PROCESS_CPUTIME_ID).saturating_sub(looking)
}

pub fn watch() {
    spawn_onlooker(|| {
        let (mut used, mut still) = (time_at_work(), 0);
        loop {
            std::thread::sleep(INTERVAL);
            let before = std::mem::replace(&mut used, time_at_work());
            let is_still =
                used.saturating_sub(before) < LEAST_WORK && !EXPECTS_WAITS.load(Ordering::Relaxed) && !could_run();
            let was_stalled = still >= STILL_INTERVALS;
            still = if is_still { still + 1 } else { 0 };
            if was_stalled != (still >= STILL_INTERVALS) {
                emit(Event::Stalled(!was_stalled));
            }
        }
    });
}

/// Whether a working thread could run, if the trainer left it a core.
pub fn could_run() -> bool {
    let looking: Vec<_> = onlookers().iter().map(|(id, _)| id.to_string()).collect();
    let is_runnable = |task: &std::path::PathBuf| {
        let status = std::fs::read_to_string(task.join("stat")).unwrap_or_default();
        status.rsplit_once(") ").is_some_and(|(_, fields)| fields.starts_with('R'))
    };
    let tasks = files::children(Path::new("/proc/self/task"));
    tasks.iter().filter(|task| !looking.contains(&files::name(task).to_string())).any(is_runnable)
}
