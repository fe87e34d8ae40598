//! How long files that cannot be read are taken to be unfinished, and not damaged.

use super::{Completion, Mode};
use crate::fault::{Cause, Fault};

/// Seconds without a write: for a checkpoint that its trainer has marked complete, and for one that may be in a long pause.
pub const SEALED: f64 = 10.0;
pub const OPEN: f64 = 600.0;

/// Seconds for which a numbered folder is left alone after its weights, in case a tokenizer or a log follows.
pub const SMALL_FILES: f64 = 1.0;

/// Seconds without a write after which this fault is the checkpoint's own. `--once` cannot wait for a sealed one to mend.
pub fn with_fault(fault: &Fault, completion: Completion, mode: Mode) -> f64 {
    if !matches!(fault.cause, Cause::Incomplete | Cause::Corrupt | Cause::Unreadable) {
        return 0.0;
    }
    match (completion, mode) {
        // rsync makes every folder first, and may take hours to come back to it.
        (Completion::Empty, _) => f64::INFINITY,
        (Completion::AwaitsState | Completion::OpenFolder, Mode::Watch) => OPEN,
        (Completion::AwaitsState | Completion::OpenFolder | Completion::Unmarked, _)
            if fault.cause == Cause::Incomplete =>
        {
            OPEN
        }
        (_, Mode::Watch) => SEALED,
        (_, Mode::Once) => 0.0,
    }
}

/// Seconds without a write after which a checkpoint's own log is no longer expected to replace the one that it overwrote.
/// A trainer pauses for longer between the files of a larger model.
pub fn with_stale_log(model_bytes: u64, mode: Mode) -> f64 {
    const BYTES_A_SECOND: f64 = 20e6;
    match mode {
        Mode::Watch => OPEN.min(SEALED + model_bytes as f64 / BYTES_A_SECOND),
        Mode::Once => 0.0,
    }
}
