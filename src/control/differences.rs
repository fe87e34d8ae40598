//! How surely two checkpoints differ, by the text that both have been scored on.

use std::collections::BTreeMap;

use super::Records;
use crate::history::{Change, Curve, History, SetKey};
use crate::record::{CheckpointId, Quantity, Sliced, Stage, Unit};
use crate::stats::{self, Paired};
use crate::verdict::Sampling;

/// Working one out reads both checkpoints' results from the store, so they are remembered.
#[derive(Default)]
pub struct Differences {
    known: BTreeMap<(CheckpointId, CheckpointId, Stage), Option<Paired>>,
    /// The set that those are on.
    set: Option<SetKey>,
}

impl Differences {
    /// What sampling leaves unknown of the difference between the losses that are shown for `a` and `b`.
    pub fn sampling(
        &mut self,
        history: &History,
        curve: Curve,
        [a, b]: [CheckpointId; 2],
        records: &dyn Records,
    ) -> Sampling {
        let key = &curve.set.key;
        if self.set.as_ref() != Some(key) || self.known.len() > 4 * history.all().len() {
            *self = Self { known: BTreeMap::new(), set: Some(key.clone()) };
        }
        let Some((ours, theirs)) = curve.get(a).zip(curve.get(b)) else { return Sampling::default() };
        let train = history.training_curve().and_then(|curve| curve.get(a).zip(curve.get(b)));
        let train = train.filter(|(ours, theirs)| ours.part.is_some() || theirs.part.is_some());
        let train_change =
            train.and_then(|(ours, theirs)| ours.on_shared_text(theirs)).map(|[now, then]| now / then - 1.0);
        let stage = ours.stage().min(theirs.stage());
        let paired = *self.known.entry((a, b, stage)).or_insert_with(|| {
            stats::paired_loss(&units(history, records, curve, a, stage)?, &units(history, records, curve, b, stage)?)
        });
        if stage == Stage::WHOLE {
            return Sampling { error: paired.map_or(0.0, |paired| paired.error), doubt: 0.0, train_change };
        }
        let Some(paired) = paired else { return Sampling { error: 0.0, doubt: f64::INFINITY, train_change } };
        // What is shown may have been worked out by way of a third checkpoint.
        let detour = ours.placed_by(theirs).map_or(f64::INFINITY, |direct| (ours.deciding() - direct).abs());
        let share = ours.figures.share.min(theirs.figures.share);
        Sampling { error: paired.error * share.sqrt(), doubt: paired.doubt(share) + detour, train_change }
    }
}

/// Those of the deciding loss.
fn units(history: &History, records: &dyn Records, curve: Curve, id: CheckpointId, stage: Stage) -> Option<Vec<Unit>> {
    let (stored_under, unstored) = latest_unstored(history.unstored_changes(), &curve.set.key, id);
    match (unstored, curve.quantity) {
        (Some(sliced), Quantity::Preference) => Some(sliced.pair_units(stage)),
        (None, Quantity::Preference) => Some(records.slices(id, stored_under).ok()??.pair_units(stage)),
        (Some(sliced), _) => Some(sliced.units(stage)),
        (None, _) => records.units(id, stored_under, stage).ok(),
    }
}

/// A result that is not stored yet; else the key under which to ask the store.
fn latest_unstored<'a>(
    changes: &'a [Change],
    mut key: &'a SetKey,
    id: CheckpointId,
) -> (&'a SetKey, Option<&'a Sliced>) {
    for change in changes.iter().rev() {
        match change {
            Change::Loss { checkpoint, set, sliced, .. } if *checkpoint == id && set.key == *key => {
                return (key, Some(sliced));
            }
            Change::CarriedLoss { checkpoint, from, to } if *checkpoint == id && to == key => key = from,
            _ => {}
        }
    }
    (key, None)
}
