//! A worker process, from its start to the reason it ended.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::config::DeviceChoice;
use crate::fault::{Cause, Fault};
use crate::job::{Event, Job};

/// The hidden command that runs a worker.
pub const WORKER_COMMAND: &str = "worker";

/// Keeps the large buffers of one layer for the next instead of returning them to the kernel, and asks for huge pages.
const ALLOCATOR_TUNING: &str =
    "glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=268435456:glibc.malloc.hugetlb=1";

/// How long a launcher gets to cancel its job before it is killed.
const LAUNCHER_GRACE: Duration = Duration::from_millis(1200);

/// How Rust's runtime begins its last words when memory is refused.
const ALLOCATION_FAILED: &str = "memory allocation of";

pub enum Report {
    Event(Box<Event>),
    /// The last report. It has a fault unless the job was done.
    Ended(Option<Fault>),
}

/// Dropping it stops the worker.
pub struct Worker {
    group: libc::pid_t,
    launched: bool,
    /// Keeps the worker's input open. A worker whose input closes ends itself, so none outlives this process.
    _input: mpsc::Sender<()>,
    /// Disconnects once the process has exited, and before its id can be reused.
    exited: mpsc::Receiver<()>,
}

impl Worker {
    /// `report` is called from another thread.
    pub fn start(job: &Job, launcher: &[String], mut report: impl FnMut(Report) + Send + 'static) -> Result<Self> {
        let mut command = match launcher.split_first() {
            // This name keeps working when an upgrade replaces the file.
            None => Command::new("/proc/self/exe"),
            Some((program, arguments)) => {
                let mut command = Command::new(program);
                command.args(arguments).arg(own_path()?);
                command
            }
        };
        if launcher.is_empty() {
            command.arg0("stepwatch");
        }
        if std::env::var_os("GLIBC_TUNABLES").is_none() {
            command.env("GLIBC_TUNABLES", ALLOCATOR_TUNING);
        }
        // When the daemon dies, a stopped worker must wake to see its input close, and a launcher must leave its queue.
        let last_signal = if launcher.is_empty() { libc::SIGCONT } else { libc::SIGTERM };
        // Either way it leads a group. A session of its own can be given a priority of its own.
        let is_launched = !launcher.is_empty();
        // SAFETY: these calls are safe between fork and exec.
        unsafe {
            command.pre_exec(move || {
                libc::prctl(libc::PR_SET_PDEATHSIG, last_signal);
                let failed = if is_launched { libc::setpgid(0, 0) } else { libc::setsid() } < 0;
                if failed { Err(std::io::Error::last_os_error()) } else { Ok(()) }
            })
        };
        command
            .arg(WORKER_COMMAND)
            .env_remove("NOTIFY_SOCKET")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command
            .spawn()
            .with_context(|| format!("cannot start {}", launcher.first().map_or("a worker", String::as_str)))?;

        let (mut input, output, errors) = (
            child.stdin.take().context("no input")?,
            child.stdout.take().context("no output")?,
            child.stderr.take().context("no errors")?,
        );
        let ((keep_open, released), (running, exited)) = (mpsc::channel::<()>(), mpsc::channel());
        let (line, group) = (serde_json::to_string(job)? + "\n", child.id() as libc::pid_t);
        // The job may be larger than the pipe, and a queued worker reads nothing for hours.
        std::thread::spawn(move || input.write_all(line.as_bytes()).map(|()| released.recv()));
        let last_words = std::thread::spawn(move || last_line(errors));
        std::thread::spawn(move || {
            let mut outcome = None;
            let mut touching = None;
            // A launcher or a driver may print lines of its own.
            let events = BufReader::new(output)
                .split(b'\n')
                .map_while(Result::ok)
                .filter_map(|line| serde_json::from_slice::<Event>(&line).ok());
            for event in events {
                match &event {
                    Event::Done => outcome = Some(None),
                    Event::Failed(fault) => outcome = Some(Some(fault.clone())),
                    Event::Touching(what) => touching.clone_from(what),
                    _ => {}
                }
                report(Report::Event(event.into()));
            }
            // SAFETY: the group's leader is not yet reaped, so the id is still its own. This ends a scorer that outlived it.
            unsafe {
                libc::waitid(libc::P_PID, group as libc::id_t, &mut std::mem::zeroed(), libc::WEXITED | libc::WNOWAIT);
                libc::kill(-group, libc::SIGKILL);
            }
            drop(running);
            let status = child.wait().ok();
            let last_words = || last_words.join().unwrap_or_default();
            let mut fault = match outcome {
                None => Some(death(status, last_words())),
                // A scorer or a driver says why on its standard error.
                Some(Some(fault)) if fault.cause == Cause::Other => Some(with_words(fault, last_words())),
                Some(fault) => fault,
            };
            if let Some((fault, what)) =
                fault.as_mut().zip(touching).filter(|(fault, _)| matches!(fault.cause, Cause::Other | Cause::Oom))
            {
                *fault = Fault::new(
                    if fault.cause == Cause::Oom { Cause::GpuOom } else { Cause::Gpu },
                    format!("on {what}: {fault}"),
                );
            }
            report(Report::Ended(fault));
        });
        Ok(Self { group, launched: is_launched, _input: keep_open, exited })
    }

    /// Asks it to stop, without waiting. A launcher then cancels its job.
    pub fn interrupt(&self) {
        self.signal(if self.launched { libc::SIGTERM } else { libc::SIGKILL });
    }

    fn signal(&self, signal: libc::c_int) {
        if self.exited.try_recv() == Err(mpsc::TryRecvError::Empty) {
            // SAFETY: a plain system call, aimed at the group that this process made.
            unsafe { libc::kill(-self.group, signal) };
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.interrupt();
        if self.launched {
            let _ = self.exited.recv_timeout(LAUNCHER_GRACE);
            self.signal(libc::SIGKILL);
        }
    }
}

/// The path of this program. Once an upgrade has replaced the file, the kernel puts a remark after it.
fn own_path() -> Result<PathBuf> {
    let path = std::env::current_exe()?;
    let replaced = path.as_os_str().as_bytes().strip_suffix(b" (deleted)");
    Ok(replaced.map_or(path.clone(), |path| OsStr::from_bytes(path).into()))
}

fn last_line(errors: impl Read) -> String {
    let (mut errors, mut last) = (BufReader::new(errors), String::new());
    loop {
        let mut line = Vec::new();
        if !matches!(errors.by_ref().take(500).read_until(b'\n', &mut line), Ok(1..)) {
            return last;
        }
        if !line.trim_ascii().is_empty() && !last.starts_with(ALLOCATION_FAILED) {
            last = String::from_utf8_lossy(line.trim_ascii()).into_owned();
        }
    }
}

/// For a worker that ended without saying why.
fn death(status: Option<ExitStatus>, last_words: String) -> Fault {
    if last_words.starts_with(ALLOCATION_FAILED) {
        return Fault::new(Cause::Oom, last_words).advise("a config, tokenizer, chat template or data row asks for too much, or the model needs a lower --memory-limit");
    }
    if status.and_then(|status| status.signal()) == Some(libc::SIGKILL) {
        return Fault::new(Cause::Oom, "the worker was killed, most likely for memory")
            .advise("set a lower --memory-limit");
    }
    let status = status.map_or("unknown status".into(), |status| status.to_string());
    with_words(Fault::new(Cause::Other, format!("the worker ended early ({status})")), last_words)
}

fn with_words(fault: Fault, last_words: String) -> Fault {
    if last_words.is_empty() { fault } else { Fault::new(fault.cause, format!("{fault}: {last_words}")) }
}

/// Runs a job to its end, for a one-off command. After a fall-back to the CPU, `take` sees the events afresh.
pub fn run_job(mut job: Job, take: &mut dyn FnMut(Event) -> Result<()>) -> Result<()> {
    loop {
        let (sender, reports) = mpsc::channel();
        let (started, _worker) = (Instant::now(), Worker::start(&job, &[], move |report| _ = sender.send(report))?);
        for report in reports {
            match report {
                Report::Event(event) => take(*event)?,
                Report::Ended(None) => return Ok(()),
                Report::Ended(Some(fault)) if job.settings.device.falls_back(&fault) => {
                    tracing::warn!("{fault}; trying the CPU after {:.1} s", started.elapsed().as_secs_f64());
                    job.settings.device = DeviceChoice::Cpu;
                }
                Report::Ended(Some(fault)) => return Err(fault.into()),
            }
        }
    }
}
