//! How much of the machine a worker may take.

use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::files;

/// Long enough for the kernel's ticks to show which cores are busy.
const IDLE_SAMPLE: Duration = Duration::from_millis(100);

pub fn all_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The cores that this process may use and that nothing else is using; at least one.
pub fn idle_cores() -> usize {
    (idle_cores_during(|| std::thread::sleep(IDLE_SAMPLE)).round() as usize).clamp(1, all_cores())
}

pub fn idle_cores_during(wait: impl FnOnce()) -> f64 {
    let before = core_times();
    wait();
    let share = |(now, then): (&(f64, f64), &(f64, f64))| (now.0 - then.0) / (now.1 - then.1).max(1.0);
    core_times().iter().zip(&before).map(share).sum()
}

/// Idle and total ticks of each core in this process's affinity mask.
fn core_times() -> Vec<(f64, f64)> {
    // SAFETY: the set is plain data that the call fills, and its size is passed with it.
    let allowed = unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        libc::sched_getaffinity(0, size_of_val(&set), &mut set);
        set
    };
    let times = |line: &str| {
        let mut fields = line.split_whitespace();
        let core: usize = fields.next()?.strip_prefix("cpu")?.parse().ok()?;
        // user, nice, system, idle, iowait, irq, softirq, steal
        let ticks: Vec<f64> = fields.take(8).filter_map(|field| field.parse().ok()).collect();
        // SAFETY: the index is within the set.
        let is_allowed = core < libc::CPU_SETSIZE as usize && unsafe { libc::CPU_ISSET(core, &allowed) };
        is_allowed.then_some((ticks.get(3)? + ticks.get(4)?, ticks.iter().sum()))
    };
    files::read_text(Path::new("/proc/stat")).unwrap_or_default().lines().filter_map(times).collect()
}

/// Bytes that can be taken without pressing on anyone: what the machine has free, and what each enclosing cgroup allows.
pub fn free_memory() -> u64 {
    let machine = field(Path::new("/proc/meminfo"), "MemAvailable:").map(|kib| kib * 1024);
    let groups = files::read_text(Path::new("/proc/self/cgroup")).unwrap_or_default();
    let rooms = groups.lines().flat_map(|line| {
        let (root, files) = match line.split(':').nth(1) {
            Some("") => ("/sys/fs/cgroup", ["memory.max", "memory.current", "inactive_file"]),
            Some("memory") => {
                ("/sys/fs/cgroup/memory", ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"])
            }
            _ => return Vec::new(),
        };
        let own = PathBuf::from(format!("{root}{}", line.splitn(3, ':').last().unwrap_or_default()));
        own.ancestors().filter_map(|group| room_in(group, files)).collect()
    });
    rooms.chain(machine).min().unwrap_or(u64::MAX)
}

/// Cached files that have not been used lately count as room, since the kernel drops them first.
fn room_in(group: &Path, [limit, usage, cached]: [&str; 3]) -> Option<u64> {
    let used = field(&group.join(usage), "")?.saturating_sub(field(&group.join("memory.stat"), cached).unwrap_or(0));
    Some(field(&group.join(limit), "")?.saturating_sub(used))
}

/// The number after `key` on the first line that starts with it.
fn field(path: &Path, key: &str) -> Option<u64> {
    files::read_text(path)
        .ok()?
        .lines()
        .find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok())
}

/// While it lives, this process can allocate only so much more. A file that claims an absurd size then ends
/// the worker at once, instead of pressing on the trainer's memory.
pub struct MemoryCap(libc::rlimit);

impl MemoryCap {
    pub fn new(bytes: u64) -> Self {
        let in_use = field(Path::new("/proc/self/status"), "VmData:").map_or(u64::MAX, |kib| kib * 1024);
        let mut before = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
        // SAFETY: plain system calls, with pointers to live values.
        unsafe {
            libc::getrlimit(libc::RLIMIT_DATA, &mut before);
            libc::setrlimit(
                libc::RLIMIT_DATA,
                &libc::rlimit { rlim_cur: before.rlim_cur.min(in_use.saturating_add(bytes)), ..before },
            );
        }
        Self(before)
    }
}

impl Drop for MemoryCap {
    fn drop(&mut self) {
        // SAFETY: as above.
        unsafe { libc::setrlimit(libc::RLIMIT_DATA, &self.0) };
    }
}
