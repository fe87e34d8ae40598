//! Giving way to the trainer.

use std::time::{Duration, Instant};

/// Puts this thread, and those that it starts, behind every other for the CPU and the disk.
pub fn lower_thread() {
    lower_disk_priority();
    // SAFETY: a plain system call on this thread. Lowering a priority needs no privilege.
    unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, 19) };
}

fn lower_disk_priority() {
    const IOPRIO_WHO_PROCESS: libc::c_int = 1;
    const IOPRIO_CLASS_IDLE: libc::c_int = 3 << 13;
    // SAFETY: as above.
    unsafe { libc::syscall(libc::SYS_ioprio_set, IOPRIO_WHO_PROCESS, 0, IOPRIO_CLASS_IDLE) };
}

/// For a worker, before it starts its threads: it waits for the disk, and dies first when memory runs out.
pub fn give_way() {
    lower_disk_priority();
    // A sandbox may forbid it, and the worker is then no worse off than any process.
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
}

/// For this thread, and those that it starts.
pub fn run_only_when_idle() {
    lower_thread();
    // SAFETY: a plain system call, with a pointer to a live value.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_IDLE, &std::mem::zeroed()) };
    lower_session();
}

/// Where Linux shares the cores among sessions first, a priority counts only within one, and a trainer in another
/// terminal would lose half of them.
fn lower_session() {
    // SAFETY: plain system calls.
    let is_its_own = unsafe { libc::getsid(0) == libc::getpid() };
    let write = || std::fs::write("/proc/self/autogroup", "19");
    // The kernel takes one such request in a tenth of a second from all users but root together.
    for _ in 0..20 {
        if !is_its_own || write().err().is_none_or(|error| error.kind() != std::io::ErrorKind::WouldBlock) {
            return;
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub fn leads_its_group() -> bool {
    // SAFETY: plain system calls.
    unsafe { libc::getpgrp() == libc::getpid() }
}

/// Stops this process, and the group that it leads, until a timer of its own wakes it.
pub fn stop_group_for(pause: Duration) {
    const AGAIN: Duration = Duration::from_millis(10);
    let time = |time: Duration| libc::timespec { tv_sec: time.as_secs() as _, tv_nsec: time.subsec_nanos() as _ };
    // The timer repeats, in case it first fires before the process has stopped.
    let times = libc::itimerspec { it_value: time(pause.max(AGAIN)), it_interval: time(AGAIN) };
    // SAFETY: plain system calls, with pointers to live values. A group is signalled only if this process leads it.
    unsafe {
        let whom = if leads_its_group() { 0 } else { libc::getpid() };
        let (mut event, mut timer): (libc::sigevent, libc::timer_t) = (std::mem::zeroed(), std::mem::zeroed());
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, libc::SIGCONT);
        if libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer) != 0 {
            return;
        }
        if libc::timer_settime(timer, 0, &times, std::ptr::null_mut()) == 0 {
            let end = Instant::now() + pause;
            libc::kill(whom, libc::SIGSTOP);
            // Another thread may be the one to take the signal, and this one must not go on meanwhile.
            std::thread::sleep(end.saturating_duration_since(Instant::now()));
            libc::kill(whom, libc::SIGCONT);
        }
        libc::timer_delete(timer);
    }
}

/// What one of the clocks that count a thread's or a process's work reads; zero once its thread has ended.
pub fn processor_time(clock: libc::clockid_t) -> std::time::Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: a plain system call, with a pointer to a live value.
    unsafe { libc::clock_gettime(clock, &mut time) };
    std::time::Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
