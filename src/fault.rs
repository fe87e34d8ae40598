//! Errors that carry a cause, which decides whether work is retried and how it is counted.

use serde::{Deserialize, Serialize};

/// Why something could not be done.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// A file is missing or may not be read.
    Unreadable,
    /// A file is not what its name says.
    Corrupt,
    /// The input is sound, but stepwatch would give a wrong number for it.
    Unsupported,
    Oom,
    /// The GPU or its driver failed, or another process claimed it.
    Gpu,
    GpuOom,
    Timeout,
    /// The trainer has not finished writing.
    Incomplete,
    /// The checkpoint changed while it was being read.
    Changed,
    /// The command line or the config is wrong.
    Usage,
    Other,
}

impl Cause {
    /// The values of the `reason` label.
    pub const LABELS: [&str; 6] = ["unreadable", "corrupt", "unsupported", "oom", "timeout", "other"];

    pub fn label(self) -> &'static str {
        match self {
            Self::Unreadable => "unreadable",
            Self::Corrupt | Self::Incomplete => "corrupt",
            Self::Unsupported => "unsupported",
            Self::Oom | Self::GpuOom => "oom",
            Self::Timeout => "timeout",
            Self::Gpu | Self::Changed | Self::Usage | Self::Other => "other",
        }
    }
}

/// One line for the user: the file, the cause and what to do.
#[derive(Clone, Debug, PartialEq, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub struct Fault {
    pub cause: Cause,
    pub message: String,
}

impl Fault {
    pub fn new(cause: Cause, message: impl Into<String>) -> Self {
        Self { cause, message: message.into() }
    }

    /// Flattens an error and its context into one line.
    pub fn of(error: &anyhow::Error) -> Self {
        let cause = match error.downcast_ref::<Self>() {
            Some(fault) => fault.cause,
            None if error.is::<std::io::Error>() => Cause::Unreadable,
            None => Cause::Other,
        };
        Self::new(cause, format!("{error:#}").replace('\n', " "))
    }
}

/// An error with the given [`Cause`] and a formatted message.
macro_rules! fault {
    ($cause:ident, $($message:tt)+) => {
        anyhow::Error::from($crate::fault::Fault::new($crate::fault::Cause::$cause, format!($($message)+)))
    };
}

/// Returns early with a [`fault!`].
macro_rules! refuse {
    ($($arguments:tt)+) => { return Err($crate::fault::fault!($($arguments)+)) };
}

pub(crate) use {fault, refuse};
