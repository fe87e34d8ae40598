//! A run's losses as curves: only those scored under one protocol share one.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Change, History, estimates};
use crate::config::Split;
use crate::job::Setup;
use crate::record::{
    AnyPath, BF16, CheckpointId, Figures, Overlap, Preference, Protocol, Quantity, Recipe, Sample, SampleKey, Scored,
    Stage, Stamp, TRAIN,
};
use crate::stats;

/// What losses are filed under.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SetKey {
    pub name: String,
    pub recipe: Recipe,
}

/// A body of text that a run is scored on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SetRecord {
    pub key: SetKey,
    pub path: AnyPath,
    pub sample_key: SampleKey,
}

impl From<&Split> for SetRecord {
    fn from(split: &Split) -> Self {
        let key = SetKey { name: split.name.clone(), recipe: split.recipe };
        Self { key, path: split.path.clone(), sample_key: split.sample_key }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Loss {
    pub protocol: Protocol,
    /// As they are shown and compared. Those of a part-scored loss are [estimated](super::estimates).
    pub figures: Figures,
    /// While it is part scored: its figures on its own share of the text.
    pub part: Option<Box<Figures>>,
    /// The loss on the text of each stage that it has reached.
    pub stage_losses: Vec<f64>,
    /// Likewise, if it has a preference loss.
    pub stage_preferences: Vec<Preference>,
    pub device: String,
    pub precision: String,
}

impl Loss {
    pub fn stage(&self) -> Stage {
        if self.part.is_some() { Stage(self.stage_losses.len() - 1) } else { Stage::WHOLE }
    }

    /// Both deciding losses on the most text that they share.
    pub fn on_shared_text(&self, other: &Self) -> Option<[f64; 2]> {
        match self.stage().min(other.stage()) {
            _ if self.protocol != other.protocol => None,
            Stage::WHOLE => Some([self.deciding(), other.deciding()]),
            stage => Some([self.deciding_at(stage)?, other.deciding_at(stage)?]),
        }
    }

    /// The loss by which it is judged and ranked.
    pub fn deciding(&self) -> f64 {
        self.figures.deciding_loss()
    }

    fn deciding_at(&self, Stage(stage): Stage) -> Option<f64> {
        self.stage_preferences.get(stage).map(|preference| preference.loss).or(self.stage_losses.get(stage).copied())
    }

    /// What its deciding loss would be shown as, were it placed by `other` alone.
    pub fn placed_by(&self, other: &Self) -> Option<f64> {
        let [own, theirs] = self.on_shared_text(other)?;
        let is_preference = self.figures.preference.is_some();
        Some(if is_preference { other.deciding() + own - theirs } else { other.deciding() * (own / theirs) })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ProtocolRecord {
    pub text_hash: String,
    pub context: u64,
    pub chance_loss: f64,
    pub quantity: Quantity,
}

/// What is known of a sample without its text.
#[derive(Clone, Debug, PartialEq)]
pub struct SampleRecord {
    pub source_stamp: Stamp,
    pub in_training: Option<Overlap>,
}

/// Every loss that is filed under one key, those of superseded checkpoints too.
#[derive(Debug, Default)]
pub(super) struct Filed {
    by_checkpoint: BTreeMap<CheckpointId, Loss>,
    /// Those that are part scored, and those among them that cannot be shown beside the whole ones.
    parts: BTreeSet<CheckpointId>,
    hidden: BTreeSet<CheckpointId>,
    has_f32: bool,
    /// Whether they have more than one protocol among them.
    is_mixed: bool,
}

impl Filed {
    pub(super) fn insert(&mut self, checkpoint: CheckpointId, loss: Loss) {
        self.has_f32 |= loss.precision != BF16;
        self.is_mixed |= self.by_checkpoint.values().next().is_some_and(|other| other.protocol != loss.protocol);
        self.hidden.remove(&checkpoint);
        match loss.part {
            Some(_) => self.parts.insert(checkpoint),
            None => self.parts.remove(&checkpoint),
        };
        self.by_checkpoint.insert(checkpoint, loss);
    }

    fn get(&self, checkpoint: CheckpointId) -> Option<&Loss> {
        self.by_checkpoint.get(&checkpoint).filter(|_| !self.hidden.contains(&checkpoint))
    }

    /// Returns the checkpoints whose figures have changed.
    fn estimate(&mut self, is_superseded: &dyn Fn(CheckpointId) -> bool) -> Vec<CheckpointId> {
        let mut changed = Vec::new();
        if self.parts.is_empty() {
            return changed;
        }
        for (id, figures) in estimates::estimate(&self.by_checkpoint, is_superseded) {
            let losses = |figures: &Figures| [figures.loss, figures.deciding_loss()].map(f64::to_bits);
            let before = self.get(id).map(|loss| losses(&loss.figures));
            changed.extend((before != figures.as_ref().map(losses)).then_some(id));
            self.hidden.remove(&id);
            match figures {
                Some(figures) => self.by_checkpoint.get_mut(&id).expect("it is filed").figures = figures,
                None => _ = self.hidden.insert(id),
            }
        }
        changed
    }
}

/// The losses on one set.
#[derive(Clone, Copy)]
pub struct Curve<'a> {
    pub set: &'a SetRecord,
    /// That of the highest step.
    pub protocol: Option<Protocol>,
    /// Of its deciding losses; cross-entropy while it has none.
    pub quantity: Quantity,
    filed: Option<&'a Filed>,
}

impl<'a> Curve<'a> {
    /// The checkpoint's loss, if it can be compared with the others.
    pub fn get(&self, checkpoint: CheckpointId) -> Option<&'a Loss> {
        self.filed?.get(checkpoint).filter(|loss| Some(loss.protocol) == self.protocol)
    }

    /// The checkpoints that have a loss under another protocol, as when the tokenizer changed during the run.
    pub fn left_off(&self) -> impl Iterator<Item = CheckpointId> {
        let all = self.filed.filter(|filed| filed.is_mixed).into_iter().flat_map(|filed| &filed.by_checkpoint);
        all.filter(|(_, loss)| Some(loss.protocol) != self.protocol).map(|(&id, _)| id)
    }

    /// The checkpoints whose losses are part scored.
    pub fn parts(&self) -> impl Iterator<Item = CheckpointId> {
        self.filed.into_iter().flat_map(|filed| &filed.parts).copied()
    }

    /// Whether it has whole losses, all from before there were stages, so that a part could not be set beside them.
    pub fn needs_a_whole_loss(&self) -> bool {
        let mut whole = self.filed.into_iter().flat_map(|filed| filed.by_checkpoint.values().rev()).filter(|loss| {
            loss.part.is_none() && Some(loss.protocol) == self.protocol && loss.figures.loss.is_finite()
        });
        whole.next().is_some_and(|last| last.stage_losses.is_empty() && whole.all(|loss| loss.stage_losses.is_empty()))
    }

    pub fn has_f32(&self) -> bool {
        self.filed.is_some_and(|filed| filed.has_f32)
    }
}

impl History {
    /// The validation sets in order, then the training set.
    pub fn sets(&self) -> &[SetRecord] {
        &self.sets
    }

    pub fn curve<'a>(&'a self, set: &'a SetRecord) -> Curve<'a> {
        let filed = self.losses.get(&set.key);
        let latest = filed.and_then(|filed| self.order.iter().rev().find_map(|(_, id)| filed.by_checkpoint.get(id)));
        let protocol = latest.map(|loss| loss.protocol);
        let about = protocol.and_then(|protocol| self.protocol(protocol));
        Curve { set, protocol, quantity: about.map_or(Quantity::CrossEntropy, |about| about.quantity), filed }
    }

    pub fn curves(&self) -> Vec<Curve<'_>> {
        self.sets.iter().map(|set| self.curve(set)).collect()
    }

    /// The validation set that decides the verdict.
    pub fn deciding_curve(&self) -> Option<Curve<'_>> {
        self.sets.first().filter(|set| set.key.name != TRAIN).map(|set| self.curve(set))
    }

    /// None if its losses are not of the kind that decides.
    pub fn training_curve(&self) -> Option<Curve<'_>> {
        let train = self.sets.last().filter(|set| set.key.name == TRAIN).map(|set| self.curve(set))?;
        let is_other_kind = |val: Curve| val.protocol.and(train.protocol).is_some() && val.quantity != train.quantity;
        (!self.deciding_curve().is_some_and(is_other_kind)).then_some(train)
    }

    /// What the verdict's validation losses are of.
    pub fn deciding_quantity(&self) -> Quantity {
        self.deciding_curve().map_or(Quantity::Logged, |curve| curve.quantity)
    }

    /// Under any protocol.
    pub fn loss(&self, key: &SetKey, checkpoint: CheckpointId) -> Option<&Loss> {
        self.losses.get(key)?.get(checkpoint)
    }

    /// How far it has been scored on all of the run's sets; none if it lacks a loss on one.
    pub fn stage(&self, checkpoint: CheckpointId) -> Option<Stage> {
        let stages = self.sets.iter().map(|set| self.loss(&set.key, checkpoint).map(Loss::stage));
        stages.min().unwrap_or(Some(Stage::WHOLE))
    }

    /// Whether it was left part scored by earlier settings, and within this share of their lowest loss.
    pub fn was_left_near_the_best(&self, checkpoint: CheckpointId, share: f64) -> bool {
        let is_whole_under = |protocol| {
            let mut all = self.losses.values().filter_map(|filed| filed.get(checkpoint));
            all.any(|loss| loss.protocol == protocol && loss.part.is_none())
        };
        let is_retired = |key: &SetKey| key.name != TRAIN && self.sets.iter().all(|set| set.key != *key);
        self.losses.iter().filter(|(key, _)| is_retired(key)).any(|(_, filed)| {
            filed.get(checkpoint).filter(|own| !is_whole_under(own.protocol)).is_some_and(|own| {
                let is_far_better =
                    |other: &Loss| other.protocol == own.protocol && other.deciding() * (1.0 + share) < own.deciding();
                own.deciding().is_finite() && !filed.by_checkpoint.values().any(is_far_better)
            })
        })
    }

    pub fn loss_count(&self, key: &SetKey) -> usize {
        self.losses.get(key).map_or(0, |filed| filed.by_checkpoint.len())
    }

    /// All that any loss of the run is filed under.
    pub fn set_keys(&self) -> impl Iterator<Item = &SetKey> {
        self.losses.keys()
    }

    pub fn protocol(&self, protocol: Protocol) -> Option<&ProtocolRecord> {
        self.protocols.get(&protocol)
    }

    pub fn samples(&self) -> &BTreeMap<SampleKey, SampleRecord> {
        &self.samples
    }

    /// A set that is only renamed takes its losses with it.
    pub fn set_sets(&mut self, sets: Vec<SetRecord>) {
        if sets == self.sets {
            return;
        }
        for set in &sets {
            let is_renamed = |key: &&SetKey| key.recipe == set.key.recipe && key.name != set.key.name;
            let earlier_names: Vec<_> = self.losses.keys().filter(is_renamed).cloned().collect();
            for from in earlier_names {
                self.carry_losses(&from, &set.key, None);
            }
        }
        self.changes.push(Change::Sets(sets.clone()));
        self.sets = sets;
        self.touch_all();
    }

    pub fn add_sample(&mut self, key: SampleKey, sample: Sample) {
        self.samples.insert(key, SampleRecord { source_stamp: sample.source_stamp, in_training: sample.in_training });
        self.changes.push(Change::Sample(key, sample));
    }

    /// A whole loss stands, and a part gives way to what has been scored since.
    pub fn add_loss(&mut self, checkpoint: CheckpointId, set: SetRecord, scored: Scored, setup: &Setup) {
        let Some(figures) = stats::figures_so_far(&scored.sliced) else { return };
        if self.loss(&set.key, checkpoint).is_some_and(|loss| loss.part.is_none()) {
            return;
        }
        let loss = Loss {
            protocol: scored.protocol,
            part: (scored.sliced.stage() < Some(Stage::WHOLE)).then(|| figures.clone().into()),
            figures,
            stage_losses: scored.sliced.losses(),
            stage_preferences: stats::stage_preferences(&scored.sliced),
            device: setup.device_name(),
            precision: scored.precision,
        };
        let about = ProtocolRecord {
            text_hash: scored.text_hash,
            context: scored.context as u64,
            chance_loss: setup.chance_loss,
            quantity: scored.quantity,
        };
        self.protocols.insert(loss.protocol, about.clone());
        self.losses.entry(set.key.clone()).or_default().insert(checkpoint, loss.clone());
        self.changes.push(Change::Loss { checkpoint, set, loss, about, sliced: scored.sliced });
        self.touch_point(checkpoint);
        self.estimate();
    }

    /// Works out again what the part-scored losses are shown as.
    pub(super) fn estimate(&mut self) {
        let is_superseded = |id| self.checkpoints.get(&id).is_none_or(|checkpoint| checkpoint.superseded);
        let changed: Vec<_> = self.losses.values_mut().flat_map(|filed| filed.estimate(&is_superseded)).collect();
        for id in changed {
            self.touch_point(id);
        }
    }

    /// Files losses under a second key, which has turned out to mean the same. With a protocol, only those that have it.
    pub fn carry_losses(&mut self, from: &SetKey, to: &SetKey, protocol: Option<Protocol>) {
        let Some(source) = self.losses.get(from) else { return };
        let mut carried = Vec::new();
        for (&checkpoint, loss) in &source.by_checkpoint {
            let is_deeper = self.loss(to, checkpoint).is_none_or(|there| there.stage() < loss.stage());
            if protocol.is_none_or(|protocol| protocol == loss.protocol) && is_deeper {
                carried.push((checkpoint, loss.clone()));
            }
        }
        for (checkpoint, loss) in carried {
            self.losses.entry(to.clone()).or_default().insert(checkpoint, loss);
            self.changes.push(Change::CarriedLoss { checkpoint, from: from.clone(), to: to.clone() });
            self.touch_point(checkpoint);
        }
        self.estimate();
    }
}
