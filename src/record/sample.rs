//! The frozen sample of a body of text.

use serde::{Deserialize, Serialize};

use super::{Document, Stamp};

/// The frozen text on which every checkpoint of a run is scored.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sample {
    pub documents: Vec<Document>,
    /// Sizes and times of the source files when the sample was taken.
    pub source_stamp: Stamp,
    /// How many of these documents were also met in the training data, if that was read.
    pub in_training: Option<usize>,
}
