//! The frozen sample of a body of text.

use serde::{Deserialize, Serialize};

use super::{Document, Stamp};

/// The frozen text on which every checkpoint of a run is scored.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sample {
    pub documents: Vec<Document>,
    /// Sizes and times of the source files when the sample was taken.
    pub source_stamp: Stamp,
    /// Absent if there was no training data to search.
    pub in_training: Option<Overlap>,
}

/// How many of a sample's documents were met in the training data.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Overlap {
    pub documents: u64,
    /// The share of the training data that was searched, unless all of it was.
    pub searched: Option<f64>,
}

impl Overlap {
    /// A lower bound if only a part was searched, and unknown if that held none.
    pub fn count(self) -> Option<u64> {
        (self.documents > 0 || self.searched.is_none()).then_some(self.documents)
    }
}
