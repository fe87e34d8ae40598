//! Where part-scored results leave a run's verdict or its best in doubt, and which of them to take further.

use super::Records;
use super::differences::Differences;
use crate::history::History;
use crate::record::{CheckpointId, Stage};

/// A checkpoint ties with the best while the rest of the sample could show it better by this share.
const TIE: f64 = 0.001;

/// Only so many of the lowest are looked into at a time.
const MOST_TIES: usize = 8;

#[derive(Default)]
pub struct Doubts {
    /// The latest checkpoint, if it would raise an alert were its rise surer.
    pub alert: Option<CheckpointId>,
    /// The lowest first.
    pub ties: Vec<CheckpointId>,
    /// While the best is part scored, the lowest whole result, which may yet be the best.
    pub best_whole: Option<CheckpointId>,
}

impl Doubts {
    pub fn about(best: CheckpointId, history: &History, differences: &mut Differences, records: &dyn Records) -> Self {
        let Some(curve) = history.deciding_curve() else { return Self::default() };
        let Some(lowest) = curve.get(best) else { return Self::default() };
        let rivals: Vec<_> = match lowest.part {
            Some(_) => history.on_curve().map(|checkpoint| checkpoint.id).collect(),
            None => curve.parts().filter(|&id| !history[id].superseded).collect(),
        };
        let mut rivals: Vec<_> = rivals.into_iter().filter_map(|id| Some((id, curve.get(id)?))).collect();
        rivals.retain(|&(id, loss)| id != best && loss.deciding().is_finite());
        rivals.sort_by(|a, b| a.1.deciding().total_cmp(&b.1.deciding()));

        let mut ties = Vec::new();
        for &(id, loss) in rivals.iter().take(MOST_TIES) {
            let doubt = differences.sampling(history, curve, [id, best], records).doubt;
            ties.extend((loss.deciding() - doubt < (1.0 - TIE) * lowest.deciding()).then_some(id));
        }
        let best_whole = rivals.iter().find(|(_, loss)| loss.part.is_none()).map(|&(id, _)| id);
        Self { alert: None, ties, best_whole }
    }

    /// Whether it may yet turn out to be the best.
    pub fn is_contender(&self, id: CheckpointId) -> bool {
        self.ties.contains(&id) || self.best_whole == Some(id)
    }
}

/// Those of the two that limit the text that they share: the one that is behind, or both. None if that cannot be done.
pub fn to_tell_apart(
    history: &History,
    pair: [CheckpointId; 2],
    can_deepen: &dyn Fn(CheckpointId) -> bool,
) -> Vec<CheckpointId> {
    let curve = history.deciding_curve();
    let stage = |id| curve.and_then(|curve| curve.get(id)).map_or(Stage::WHOLE, |loss| loss.stage());
    let shared = stage(pair[0]).min(stage(pair[1]));
    let behind: Vec<_> = pair.into_iter().filter(|&id| shared < Stage::WHOLE && stage(id) == shared).collect();
    if behind.iter().all(|&id| can_deepen(id)) { behind } else { Vec::new() }
}
