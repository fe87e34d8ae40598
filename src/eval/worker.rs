//! The worker process: reads one job, does it, and reports each result as soon as it has it.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::job::{run, unchanged};
use super::{governor, resources, stall};
use crate::fault::{Cause, Fault};
use crate::job::{Event, FORMAT, Job, Purpose};

pub(super) fn emit(event: Event) {
    let mut line = serde_json::to_vec(&event).expect("plain data serialises");
    line.push(b'\n');
    if std::io::stdout().lock().write_all(&line).is_err() {
        quit();
    }
}

/// Ends the worker and any scorer at once. No one is left to report to, or all has been said.
fn quit() -> ! {
    // SAFETY: plain system calls. The group is signalled only if this process leads it.
    unsafe {
        if crate::priority::leads_its_group() {
            libc::kill(0, libc::SIGKILL);
        }
        libc::_exit(1)
    }
}

pub(super) fn fail(fault: Fault) -> ! {
    emit(Event::Failed(fault));
    quit()
}

/// Reports a stage's progress, a few times a second at most.
pub(super) fn progress(stage: &str) -> impl FnMut(u64, u64) {
    let mut last = Instant::now();
    move |done, total| {
        if last.elapsed() > Duration::from_millis(200) {
            last = Instant::now();
            emit(Event::Progress { stage: stage.into(), done, total });
        }
    }
}

fn read_job(line: &str) -> Result<Job> {
    #[derive(serde::Deserialize)]
    struct Versioned {
        #[serde(default)]
        format: u32,
    }
    let context = "the worker was given no job; it is started by other commands";
    if serde_json::from_str::<Versioned>(line).context(context)?.format != FORMAT {
        let fault =
            Fault::new(Cause::Other, "stepwatch has been replaced by a version that cannot work for this daemon");
        fail(fault.advise("restart the daemon"));
    }
    serde_json::from_str(line).context(context)
}

pub fn main() -> Result<()> {
    let mut line = String::new();
    std::io::stdin().read_line(&mut line)?;
    let job = read_job(&line)?;
    let threads = match job.purpose {
        Purpose::Watch { sharing, claim, .. } => {
            stall::watch();
            governor::start(claim);
            let most = resources::all_cores().div_ceil(sharing);
            job.settings
                .threads
                .unwrap_or_else(|| if claim.is_some() { most } else { resources::idle_cores().min(most) })
        }
        _ => job.settings.threads.unwrap_or_else(resources::all_cores),
    };
    // More threads than cores would only wait for one another.
    let threads = threads.min(resources::all_cores());
    // Whoever started the worker holds its input open, also through a cluster's launcher.
    std::thread::spawn(|| {
        let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        quit()
    });
    // burn reports a GPU's errors by panicking, on threads of its own.
    std::panic::set_hook(Box::new(|panic| {
        let message = panic.to_string().replace('\n', " ");
        let cause =
            if message.to_lowercase().replace(' ', "").contains("outofmemory") { Cause::Oom } else { Cause::Other };
        fail(Fault::new(cause, format!("the worker {message}")))
    }));
    emit(Event::Started);

    rayon::ThreadPoolBuilder::new().num_threads(threads).stack_size(16 << 20).build_global()?;
    // Inside the pool, parallel work starts without a hand-over between threads.
    let outcome = rayon::scope(|_| run(&job, threads));
    governor::settle_up();
    match outcome {
        Ok(()) => emit(Event::Done),
        // Any error may come of reading files while they changed.
        Err(error) => emit(Event::Failed(Fault::of(&unchanged(&job).err().unwrap_or(error)))),
    }
    // SAFETY: all is written. Freeing the weights and closing a GPU driver would only take time, or crash.
    unsafe { libc::_exit(0) }
}
