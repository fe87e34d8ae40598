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

/// One line for the user: the file and the cause, and then what to do.
#[derive(Clone, Debug, PartialEq, thiserror::Error, Serialize, Deserialize)]
pub struct Fault {
    pub cause: Cause,
    pub message: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub advice: Option<String>,
}

impl std::fmt::Display for Fault {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match &self.advice {
            Some(advice) => write!(formatter, "{}; {advice}", self.message),
            None => formatter.write_str(&self.message),
        }
    }
}

impl Fault {
    pub fn new(cause: Cause, message: impl Into<String>) -> Self {
        Self { cause, message: message.into(), advice: None }
    }

    pub fn advise(self, advice: impl Into<String>) -> Self {
        Self { advice: Some(advice.into()), ..self }
    }

    /// Flattens an error and its context into one line.
    pub fn of(error: &anyhow::Error) -> Self {
        let found = error.downcast_ref::<Self>();
        let cause = match found {
            Some(fault) => fault.cause,
            None if error.is::<std::io::Error>() => Cause::Unreadable,
            None => Cause::Other,
        };
        let describe = |part: &(dyn std::error::Error + 'static)| match part.downcast_ref::<Self>() {
            Some(fault) => fault.message.clone(),
            None => part.to_string(),
        };
        let message = error.chain().map(describe).collect::<Vec<_>>().join(": ").replace('\n', " ");
        Self { cause, message, advice: found.and_then(|fault| fault.advice.clone()) }
    }
}

/// An error with the given [`Cause`] and a formatted message. After that may come `advice =` and a second format.
macro_rules! fault {
    (@$cause:ident [$($message:tt)+]) => {
        anyhow::Error::from($crate::fault::Fault::new($crate::fault::Cause::$cause, format!($($message)+)))
    };
    (@$cause:ident [$($message:tt)+] , advice = $($advice:tt)+) => {
        anyhow::Error::from(
            $crate::fault::Fault::new($crate::fault::Cause::$cause, format!($($message)+)).advise(format!($($advice)+)),
        )
    };
    (@$cause:ident [$($message:tt)+] $next:tt $($rest:tt)*) => {
        $crate::fault::fault!(@$cause [$($message)+ $next] $($rest)*)
    };
    ($cause:ident, $format:tt $($rest:tt)*) => { $crate::fault::fault!(@$cause [$format] $($rest)*) };
}

/// Returns early with a [`fault!`].
macro_rules! refuse {
    ($($arguments:tt)+) => { return Err($crate::fault::fault!($($arguments)+)) };
}

pub(crate) use {fault, refuse};
