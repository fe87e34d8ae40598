//! Settings that are written the same way as a flag and in `watch.yaml`.

use std::fmt;
use std::str::FromStr;

use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::fault::{Cause, Fault};
use crate::record::{AnyPath, FourBit, FourBitKind, QuantisedBase};

/// Serialises a type as the text that it is parsed from.
macro_rules! as_text {
    ($($name:ty),+) => {$(
        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_str(Parsed(std::marker::PhantomData))
            }
        }
    )+};
}

as_text!(DeviceChoice, Size, SampleSize);

/// Parses inside the visitor, where the YAML reader still knows the line.
struct Parsed<T>(std::marker::PhantomData<T>);

impl<T: FromStr<Err = String>> Visitor<'_> for Parsed<T> {
    type Value = T;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a single value")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceChoice {
    #[default]
    Auto,
    Cpu,
    Gpu(Option<usize>),
}

impl DeviceChoice {
    /// Whether the CPU should be tried next: the GPU was our choice, and the trouble was the GPU's.
    pub fn falls_back(self, fault: &Fault) -> bool {
        self == Self::Auto && matches!(fault.cause, Cause::Gpu | Cause::GpuOom)
    }
}

impl FromStr for DeviceChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match (text, text.strip_prefix("gpu:").and_then(|index| index.parse().ok())) {
            ("auto", _) => Ok(Self::Auto),
            ("cpu", _) => Ok(Self::Cpu),
            ("gpu", index) | (_, index @ Some(_)) => Ok(Self::Gpu(index)),
            _ => Err(format!("{text} is not auto, cpu, gpu or gpu:N")),
        }
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Auto => formatter.write_str("auto"),
            Self::Cpu => formatter.write_str("cpu"),
            Self::Gpu(None) => formatter.write_str("gpu"),
            Self::Gpu(Some(index)) => write!(formatter, "gpu:{index}"),
        }
    }
}

/// `Auto` lets losses be computed in bf16. All else is always f32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Precision {
    #[default]
    Auto,
    F32,
}

/// A positive number of bytes, such as `65536`, `256KiB` or `2GB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(bytesize::ByteSize(bytes @ 1..)) => Ok(Self(bytes)),
            _ => Err(format!("{text} is not a size such as 65536, 256KiB or 2GiB")),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SampleSize {
    Bytes(u64),
    All,
}

impl SampleSize {
    pub fn at_most(self) -> u64 {
        if let Self::Bytes(bytes) = self { bytes } else { super::MAX_SAMPLE_BYTES }
    }
}

impl FromStr for SampleSize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text == "all" {
            Ok(Self::All)
        } else {
            Ok(Self::Bytes(text.parse::<Size>().map_err(|why| why + ", or all")?.0))
        }
    }
}

impl fmt::Display for SampleSize {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Bytes(bytes) => bytes.fmt(formatter),
            Self::All => formatter.write_str("all"),
        }
    }
}

/// Validation sets in the order written: one path, which is named `val`, or a map of names to paths.
#[derive(Clone, Debug, PartialEq)]
pub struct Sets(pub Vec<(String, AnyPath)>);

impl Sets {
    pub const UNNAMED: &str = "val";
}

impl<'de> Deserialize<'de> for Sets {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;
        impl<'de> Visitor<'de> for Either {
            type Value = Sets;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("a path, or a map of names to paths")
            }

            fn visit_str<E: Error>(self, path: &str) -> Result<Sets, E> {
                Ok(Sets(vec![(Sets::UNNAMED.into(), AnyPath(path.into()))]))
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Sets, A::Error> {
                std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Sets)
            }
        }
        deserializer.deserialize_any(Either)
    }
}

/// How the unquantised base of an adapter is quantised as it is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum BaseQuantisation {
    /// As the run records.
    #[default]
    Auto,
    None,
    Nf4,
    Nf4Double,
    Fp4,
    Fp4Double,
}

impl BaseQuantisation {
    pub const NAMES: [&str; 6] = ["auto", "none", "nf4", "nf4-double", "fp4", "fp4-double"];

    /// What is done, for a run with this record. The record still says which modules are left as they are.
    pub fn given(self, recorded: Option<&QuantisedBase>) -> Option<QuantisedBase> {
        let (kind, double) = match self {
            Self::Auto => return recorded.cloned(),
            Self::None => return None,
            Self::Nf4 => (FourBitKind::Nf4, false),
            Self::Nf4Double => (FourBitKind::Nf4, true),
            Self::Fp4 => (FourBitKind::Fp4, false),
            Self::Fp4Double => (FourBitKind::Fp4, true),
        };
        Some(QuantisedBase::FourBit(match recorded {
            Some(QuantisedBase::FourBit(recorded)) => FourBit { kind, double, ..recorded.clone() },
            _ => FourBit::new(kind, double),
        }))
    }
}

/// Which turns of a conversation are scored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Turns {
    #[default]
    Assistant,
    All,
}
