//! How an adapter's base was quantised for training.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum QuantisedBase {
    FourBit(FourBit),
    /// In a way, named here, that cannot be repeated from the unquantised weights.
    Other(String),
}

/// bitsandbytes' `load_in_4bit`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FourBit {
    pub kind: FourBitKind,
    /// Whether the scales are quantised too.
    pub double: bool,
    /// PyTorch's name for the type that the model was loaded in. None for the model's own.
    pub dtype: Option<String>,
    /// Patterns for the modules that are left as they are. None for the output head alone.
    pub skipped: Option<Vec<String>>,
    /// There, experts and most routers were linear layers like any other, and so were quantised.
    pub by_transformers_4: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FourBitKind {
    Nf4,
    Fp4,
}

impl FourBit {
    pub fn new(kind: FourBitKind, double: bool) -> Self {
        Self { kind, double, dtype: None, skipped: None, by_transformers_4: false }
    }
}

impl fmt::Display for QuantisedBase {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::FourBit(FourBit { kind, double, .. }) => {
                let kind = if *kind == FourBitKind::Nf4 { "NF4" } else { "FP4" };
                write!(formatter, "{}{kind}", if *double { "double-quantised " } else { "" })
            }
            Self::Other(name) => formatter.write_str(name),
        }
    }
}
