//! What a worker takes of a machine that has no idle core.
//!
//! A worker at the lowest priority gets next to nothing there, and only root may raise a priority again. So it says that
//! it is starved, and for a first stage the daemon starts another in its place, which claims a share. That one keeps
//! the usual priority, and stops itself for all but that share of the time. Its threads run together, in short bursts,
//! since a trainer whose threads wait for one another loses as much to one busy core as to all of them.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::worker::emit;
use super::{resources, stall};
use crate::job::Event;
use crate::priority;

const BURST: Duration = Duration::from_millis(50);

/// A worker may be starved if it could run and gets less than this much of a core, for this many intervals.
const STARVED_CORES: f64 = 0.85;
const STARVED_INTERVALS: u32 = 3;
const INTERVAL: Duration = Duration::from_millis(250);

/// Where Linux shares the cores among sessions first, the lowest priority still takes a fifth of a core from a trainer
/// that has 16. A starved worker stops itself so as to take only this much of one.
const UNCLAIMED_CORES: f64 = 0.01;

/// With this much of a core idle while it was stopped, the next worker need not claim anything.
const ENOUGH_IDLE_CORES: f64 = 0.6;

/// With all of them idle, it runs for this long between pauses that are only long enough to see that they still are.
const FREE_BURST: Duration = Duration::from_millis(200);
const LOOK: Duration = Duration::from_millis(40);

struct Claim {
    share: f64,
    burst_began: Instant,
    is_starved: bool,
    has_machine_to_itself: bool,
}

static CLAIM: Mutex<Option<Claim>> = Mutex::new(None);

/// To be called before the worker's threads are started, since it sets their priority and must keep its own.
pub fn start(share: Option<f64>) {
    if let Some(share) = share {
        emit(Event::Starved(true));
        let claim = Claim { share, burst_began: Instant::now(), is_starved: true, has_machine_to_itself: false };
        *CLAIM.lock().expect("no holder panics") = Some(claim);
        stall::spawn_onlooker(|| {
            loop {
                std::thread::sleep(end_burst_if_due());
            }
        });
    } else {
        stall::spawn_onlooker(watch_for_starvation);
        priority::run_only_when_idle();
    }
    priority::give_way();
}

/// Waits out the last burst, or a row of short jobs would never pause.
pub fn settle_up() {
    CLAIM.lock().expect("no holder panics").iter_mut().for_each(Claim::pause);
}

/// Returns how long the present burst may still last.
fn end_burst_if_due() -> Duration {
    let mut claim = CLAIM.lock().expect("no holder panics");
    let claim = claim.as_mut().expect("a share is claimed");
    if claim.time_left().is_zero() {
        claim.pause();
    }
    claim.time_left()
}

impl Claim {
    fn time_left(&self) -> Duration {
        if self.has_machine_to_itself { FREE_BURST } else { BURST }.saturating_sub(self.burst_began.elapsed())
    }

    fn pause(&mut self) {
        let owed = self.burst_began.elapsed().min(2 * FREE_BURST).mul_f64(1.0 / self.share - 1.0);
        let are_all_idle = |idle: f64| idle >= resources::all_cores() as f64 - (1.0 - ENOUGH_IDLE_CORES);
        let mut idle = resources::idle_cores_during(|| priority::stop_group_for(LOOK));
        self.has_machine_to_itself = are_all_idle(idle);
        if !self.has_machine_to_itself && owed > LOOK {
            idle = resources::idle_cores_during(|| priority::stop_group_for(owed - LOOK));
        }
        if self.is_starved != (idle < ENOUGH_IDLE_CORES) {
            self.is_starved = !self.is_starved;
            emit(Event::Starved(self.is_starved));
        }
        self.burst_began = Instant::now();
    }
}

fn watch_for_starvation() {
    let (mut is_starved, mut lean_intervals) = (false, 0);
    let mut say = |starved: bool| {
        if std::mem::replace(&mut is_starved, starved) != starved {
            emit(Event::Starved(starved));
        }
    };
    loop {
        let before = stall::time_at_work();
        std::thread::sleep(INTERVAL);
        let used = stall::time_at_work().saturating_sub(before);
        let is_lean = used < INTERVAL.mul_f64(STARVED_CORES) && stall::could_run();
        lean_intervals = if is_lean { lean_intervals + 1 } else { 0 };
        if lean_intervals < STARVED_INTERVALS {
            say(false);
            continue;
        }
        let pauses = (used.div_duration_f64(INTERVAL) / UNCLAIMED_CORES) as u32;
        for _ in 0..pauses.max(1) {
            let has_idle_core =
                resources::idle_cores_during(|| priority::stop_group_for(INTERVAL)) >= ENOUGH_IDLE_CORES;
            say(!has_idle_core);
            if has_idle_core {
                lean_intervals = 0;
                break;
            }
        }
    }
}
