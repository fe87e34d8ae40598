//! The hashes by which things are told apart. Each is a type of its own, and is written as 16 hexadecimal digits.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A short, stable digest of any serialisable value.
pub fn digest(value: &impl Serialize) -> String {
    format!("{:016x}", hash(value))
}

fn hash(value: &impl Serialize) -> u64 {
    xxhash_rust::xxh3::xxh3_64(&serde_json::to_vec(value).expect("plain data serialises"))
}

macro_rules! hashes {
    ($($(#[$documentation:meta])+ $name:ident,)+) => {$(
        $(#[$documentation])+
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u64);

        impl $name {
            pub fn of(value: &impl Serialize) -> Self {
                Self(hash(value))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                write!(formatter, "{:016x}", self.0)
            }
        }

        impl FromStr for $name {
            type Err = std::num::ParseIntError;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                u64::from_str_radix(text, 16).map(Self)
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    )+};
}

hashes! {
    /// Of files' names, sizes, permissions and modification times. It says when to look again, never what they hold.
    Stamp,
    /// Of a few values from each of a model's tensors. It is quick to take, and the same wherever the weights are put.
    Fingerprint,
    /// Of all of a model's values.
    ContentHash,
    /// Of the names and shapes of a model's tensors.
    Architecture,
    /// Of the settings that a trainer was started with.
    TrainerSettings,
    /// Of a checkpoint's name without its numbers, which all the saves of one trainer share.
    Series,
    /// Of a data file's path and of how much of it is wanted.
    SampleKey,
    /// Of a [`SampleKey`] and every setting that bears on a loss.
    Recipe,
    /// Of the tokens that were scored and their windows. Only losses with the same one are compared.
    Protocol,
}
