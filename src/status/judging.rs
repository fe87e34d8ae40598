//! Applying the verdict's rule to what is recorded of a run.

use std::collections::HashMap;

use anyhow::Result;

use super::Curves;
use crate::config::Thresholds;
use crate::record::{Logged, State};
use crate::stats;
use crate::store::{CheckpointRow, Progress, RunRow, Store};
use crate::verdict::{Judge, Point};

/// Paired errors by the ids of their two losses, which never change.
#[derive(Default)]
pub struct PairedErrors(HashMap<(i64, i64), Option<f64>>);

/// Sets the verdict of the run and of each of its checkpoints, in step order, and saves the checkpoints that changed.
pub fn judge(
    store: &Store,
    run: &mut RunRow,
    rows: &mut [CheckpointRow],
    curves: &Curves,
    thresholds: &Thresholds,
    known: &mut PairedErrors,
) -> Result<()> {
    let (val, train, log) = (curves.deciding(), curves.train(), store.trainer_log(run.id)?);
    let mut rows: Vec<_> = rows.iter_mut().filter(|row| !row.superseded).collect();
    let mut logged = Vec::new();
    let mut rest = &log[..];
    for row in &rows {
        let since;
        (since, rest) = rest.split_at(rest.partition_point(|entry| entry.step <= row.step));
        logged.push(Logged::summary(row.step, since));
    }

    // Without a validation set of our own, a checkpoint that we missed still has the trainer's figures.
    let counts =
        |row: &CheckpointRow| val.map_or(row.state != Progress::Pending, |curve| curve.losses.contains_key(&row.id));
    let judged: Vec<_> = (0..rows.len()).filter(|&index| counts(rows[index])).collect();
    let point = |&index: &usize| {
        let ours = |curve: &super::Curve| curve.losses.get(&rows[index].id).map(|loss| loss.figures.loss);
        let theirs: Logged = logged[index];
        Point {
            step: theirs.step,
            train: train.map_or(theirs.train_loss, ours),
            val: val.map_or(theirs.val_loss.or(theirs.val_bpb), ours),
        }
    };
    let points: Vec<_> = judged.iter().map(point).collect();
    let mut paired_error = |a: u64, b: u64| {
        let loss_at =
            |step: u64| Some(val?.losses[&rows[rows.binary_search_by_key(&step, |row| row.step).ok()?].id].id);
        let (a, b) = loss_at(a).zip(loss_at(b))?;
        *known.0.entry((a, b)).or_insert_with(|| stats::paired_loss_error(&store.units(a).ok()?, &store.units(b).ok()?))
    };
    let mut judge = Judge::new(*thresholds, train.is_some());
    let verdicts: Vec<_> = points.iter().map(|&point| judge.next(point, &mut paired_error)).collect();

    for (index, row) in rows.iter_mut().enumerate() {
        let finite = |value: Option<f64>| value.filter(|value| !value.is_nan());
        // A validation figure is the checkpoint's own only if it was taken at its step.
        let at_step = log.binary_search_by_key(&row.step, |entry| entry.step).map(|at| log[at]).unwrap_or_default();
        let trainer = Logged {
            step: row.step,
            train_loss: finite(logged[index].train_loss),
            val_loss: finite(at_step.val_loss),
            val_bpb: finite(at_step.val_bpb),
        };
        let verdict = judged.binary_search(&index).ok().map(|point| verdicts[point].state);
        if (row.verdict, row.trainer) != (verdict, trainer) {
            (row.verdict, row.trainer) = (verdict, trainer);
            store.save_checkpoint(row)?;
        }
    }

    let Some(last) = verdicts.last() else {
        (run.verdict, run.reason, run.best_step) = (State::Unknown, "no checkpoint has been scored yet".into(), None);
        return Ok(());
    };
    let has = |loss: fn(&Point) -> Option<f64>| points.iter().any(|point| loss(point).is_some());
    let source = match (val, train) {
        (None, _) if !has(|point| point.val) => Some("the trainer logs none, so give --val"),
        (None, _) => Some("with no --val, this rests on the trainer's logged losses"),
        (_, None) if !has(|point| point.train) => {
            Some("the trainer logs no training loss, so give --train to tell overfitting from other rises")
        }
        (_, None) => Some("with no --train, the trainer's logged training loss stands in"),
        _ => None,
    };
    let hidden = run.facts.hides_overfitting.as_deref().filter(|_| !last.state.alerts());
    run.reason = [Some(last.reason.as_str()), source, hidden].into_iter().flatten().collect::<Vec<_>>().join("; ");
    (run.verdict, run.best_step) = (last.state, last.best_step);
    Ok(())
}
