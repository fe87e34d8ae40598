//! A sample in slices, of which every checkpoint is scored on the first few, so that any two share the shorter one's text.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize};

use super::{PairScore, Unit};

/// How far a checkpoint has been scored. Each stage has about twice the text of the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Stage(pub usize);

impl Stage {
    pub const SHORTEST: Self = Self(0);
    /// A thirty-second of the sample.
    pub const LONGEST_FIRST: Self = Self(3);
    pub const WHOLE: Self = Self(8);

    pub fn all() -> impl DoubleEndedIterator<Item = Self> {
        (Self::SHORTEST.0..=Self::WHOLE.0).map(Self)
    }

    /// The share of the work that it is meant to take.
    pub fn share(self) -> f64 {
        0.5f64.powi((Self::WHOLE.0 - self.0) as i32)
    }
}

/// A unit, or some of its tokens in a row.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slice {
    pub unit: usize,
    pub document: usize,
    pub tokens: u64,
    pub bytes: u64,
    pub characters: u64,
}

/// The order in which a sample is scored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slicing {
    pub slices: Vec<Slice>,
    /// For each stage, how many slices it takes in.
    pub ends: Vec<usize>,
}

/// What one checkpoint has been scored on so far. It may have got further than its last stage.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sliced {
    pub slicing: Slicing,
    #[serde(deserialize_with = "reals")]
    pub nats: Vec<f64>,
    /// One for each of `nats` if there is a preference loss. A slice is then a whole pair, and counts its chosen reply.
    pub pairs: Vec<PairScore>,
}

/// Reads back numbers that JSON may have written as `null` because they were not finite.
pub fn reals<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<f64>, D::Error> {
    let written: Vec<Option<f64>> = Deserialize::deserialize(deserializer)?;
    Ok(written.into_iter().map(|number| number.unwrap_or(f64::NAN)).collect())
}

impl Slicing {
    /// The units, or their openings, that the first slices come to, in the sample's own order.
    pub fn units(&self, nats: impl IntoIterator<Item = f64>) -> Vec<Unit> {
        let mut units = BTreeMap::<usize, Unit>::new();
        for (slice, nats) in self.slices.iter().zip(nats) {
            let unit = units.entry(slice.unit).or_default();
            unit.document = slice.document;
            unit.nats += nats;
            unit.tokens += slice.tokens;
            unit.bytes += slice.bytes;
            unit.characters += slice.characters;
        }
        units.into_values().collect()
    }

    /// The share of the sample's tokens that a stage takes in.
    pub fn share(&self, stage: Stage) -> f64 {
        self.tokens(stage) as f64 / self.tokens(Stage::WHOLE) as f64
    }

    fn tokens(&self, stage: Stage) -> u64 {
        self.slices[..self.ends[stage.0]].iter().map(|slice| slice.tokens).sum()
    }
}

impl Sliced {
    /// The last stage that is complete.
    pub fn stage(&self) -> Option<Stage> {
        Stage::all().rfind(|stage| self.slicing.ends[stage.0] <= self.nats.len())
    }

    pub fn units(&self, stage: Stage) -> Vec<Unit> {
        self.slicing.units(self.nats_of(stage).iter().copied())
    }

    /// Empty if there is no preference loss.
    pub fn pairs_of(&self, stage: Stage) -> &[PairScore] {
        self.pairs.get(..self.slicing.ends[stage.0]).unwrap_or_default()
    }

    /// The preference loss of each pair, as a unit of one token.
    pub fn pair_units(&self, stage: Stage) -> Vec<Unit> {
        let unit = |(slice, pair): (&Slice, &PairScore)| Unit {
            document: slice.document,
            nats: pair.loss,
            tokens: 1,
            ..Unit::default()
        };
        self.slicing.slices.iter().zip(self.pairs_of(stage)).map(unit).collect()
    }

    /// The loss on the text of each complete stage.
    pub fn losses(&self) -> Vec<f64> {
        let reached = self.stage();
        let complete = Stage::all().filter(|&stage| Some(stage) <= reached);
        complete.map(|stage| self.nats_of(stage).iter().sum::<f64>() / self.slicing.tokens(stage) as f64).collect()
    }

    fn nats_of(&self, stage: Stage) -> &[f64] {
        &self.nats[..self.slicing.ends[stage.0]]
    }
}
