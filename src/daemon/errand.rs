//! Work that touches a trainer's disk or the network, and so may never return. Each piece gets a thread of its own.

use std::os::unix::thread::JoinHandleExt;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use super::driver::Message;
use crate::priority;

/// An errand that has used no processor time for this long is stuck.
pub const PATIENCE: Duration = Duration::from_secs(5);

pub struct Errand<T> {
    answer: Receiver<T>,
    /// The clock of its thread's processor time, what that last read, and when it last moved.
    clock: libc::clockid_t,
    worked: Duration,
    moved_at: Instant,
}

impl<T: Send + 'static> Errand<T> {
    /// `bell` is rung when it is done.
    pub fn start(bell: &Sender<Message>, work: impl FnOnce() -> T + Send + 'static) -> Self {
        let ((sender, answer), bell) = (mpsc::channel(), bell.clone());
        let thread = std::thread::spawn(move || {
            let _ = sender.send(work());
            let _ = bell.send(Message::ErrandDone);
        });
        let mut clock = libc::CLOCK_MONOTONIC;
        // SAFETY: the handle is alive, so its thread's id is valid.
        unsafe { libc::pthread_getcpuclockid(thread.as_pthread_t(), &mut clock) };
        Self { answer, clock, worked: Duration::ZERO, moved_at: Instant::now() }
    }

    /// One that has panicked, and said so, never answers and counts as stuck.
    pub fn poll(&self) -> Option<T> {
        self.answer.try_recv().ok()
    }

    pub fn wait(&self, until: Instant) -> Option<T> {
        self.answer.recv_timeout(until.saturating_duration_since(Instant::now())).ok()
    }

    pub fn has_been_still_for(&mut self, limit: Duration) -> bool {
        let worked = priority::processor_time(self.clock);
        if worked != std::mem::replace(&mut self.worked, worked) {
            self.moved_at = Instant::now();
        }
        self.moved_at.elapsed() >= limit
    }
}
