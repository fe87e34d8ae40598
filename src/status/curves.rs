//! A run's losses as curves: only those scored under one protocol share one.

use std::collections::HashMap;

use anyhow::Result;

use super::Scores;
use crate::record::TRAIN;
use crate::store::{LossRow, SplitRow, Store};

pub struct Curve {
    pub split: SplitRow,
    /// That of the highest step.
    pub protocol: Option<String>,
    /// By checkpoint id.
    pub losses: HashMap<i64, LossRow>,
    /// Results under another protocol, as when the tokenizer changed during the run.
    pub left_off: Vec<i64>,
}

pub struct Curves {
    /// The validation sets in order, then the training set.
    pub sets: Vec<Curve>,
    pub tasks: Scores,
}

impl Curves {
    pub fn load(store: &Store, run: i64) -> Result<Self> {
        let empty = |split| Curve { split, protocol: None, losses: HashMap::new(), left_off: Vec::new() };
        let mut curves: Vec<_> = store.splits(run)?.into_iter().map(empty).collect();
        for loss in store.losses(run)?.into_iter().rev() {
            let curve = &mut curves[loss.split];
            if *curve.protocol.get_or_insert_with(|| loss.protocol.clone()) == loss.protocol {
                curve.losses.insert(loss.checkpoint, loss);
            } else {
                curve.left_off.push(loss.checkpoint);
            }
        }
        Ok(Self { sets: curves, tasks: Scores::load(store, run)? })
    }

    /// The validation set that decides the verdict.
    pub fn deciding(&self) -> Option<&Curve> {
        self.sets.first().filter(|curve| curve.split.name != TRAIN)
    }

    pub fn train(&self) -> Option<&Curve> {
        self.sets.last().filter(|curve| curve.split.name == TRAIN)
    }
}

impl Curve {
    /// Whether the checkpoint has been scored on this split, under any protocol.
    pub fn has(&self, checkpoint: i64) -> bool {
        self.losses.contains_key(&checkpoint) || self.left_off.contains(&checkpoint)
    }
}
