//! Giving way to the trainer.

/// Puts this thread, and those that it starts, behind every other for the CPU and the disk.
pub fn lower_thread() {
    const IOPRIO_WHO_PROCESS: libc::c_int = 1;
    const IOPRIO_CLASS_IDLE: libc::c_int = 3 << 13;
    // SAFETY: plain system calls on this thread. Lowering a priority needs no privilege.
    unsafe {
        libc::setpriority(libc::PRIO_PROCESS, 0, 19);
        libc::syscall(libc::SYS_ioprio_set, IOPRIO_WHO_PROCESS, 0, IOPRIO_CLASS_IDLE);
    }
}

/// For a worker, before it starts any thread: also runs only on idle cores, and dies first when memory runs out.
pub fn lower_process() {
    lower_thread();
    // SAFETY: a plain system call, with a pointer to a live value.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_IDLE, &std::mem::zeroed()) };
    // A sandbox may forbid it, and the worker is then no worse off than any process.
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
}

/// What one of the clocks that count a thread's or a process's work reads; zero once its thread has ended.
pub fn processor_time(clock: libc::clockid_t) -> std::time::Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: a plain system call, with a pointer to a live value.
    unsafe { libc::clock_gettime(clock, &mut time) };
    std::time::Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
