//! `stepwatch verdict`

use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;

use super::table;
use super::terminal::Output;
use crate::config::Thresholds;
use crate::layout::read_log;
use crate::record::{Logged, Quantity, State};
use crate::verdict::{Judge, Point, Sampling};

#[derive(clap::Args)]
pub struct Args {
    /// A trainer_state.json, a CSV with step, train_loss and val_loss, or nanoGPT's or nanochat's console output
    log: PathBuf,
}

#[derive(Default, Serialize)]
struct Document {
    verdict: State,
    reason: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    best_step: Option<u64>,
    checkpoints: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    losses: Logged,
    verdict: State,
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    let log = read_log(&args.log)?;
    let mut judge = Judge::new(Thresholds::default(), log.rescored_train).of(Quantity::Logged).under(&log.objective);
    let reason = judge.caveat().map_or("the log has no validation loss", |caveat| &caveat.reason).to_owned();
    let mut document = Document { reason, ..Document::default() };
    for rows in log.rows.split_inclusive(|row| row.val_loss.or(row.val_bpb).is_some()) {
        let losses = Logged::summary(rows[rows.len() - 1].step, rows);
        let mut point = Point { step: losses.step, train: losses.train_loss, val: losses.val_loss.or(losses.val_bpb) };
        // Training rows after the last evaluation matter only if they are not finite.
        if point.val.is_none() {
            let Some(lost) = rows.iter().find(|row| row.train_loss.is_some_and(|loss| !loss.is_finite())) else {
                break;
            };
            point.step = lost.step;
        }
        let verdict = judge.next(point, &mut |_, _| Sampling::default());
        document.checkpoints.push(Row { losses: Logged { step: point.step, ..losses }, verdict: verdict.state });
        (document.verdict, document.reason, document.best_step) = (verdict.state, verdict.reason, verdict.best_step);
    }
    output.print(&document, || {
        let number = |value: Option<f64>| value.map_or(String::new(), |value| format!("{value:.4}"));
        let line = |Row { losses, verdict }: &Row| {
            let best = if Some(losses.step) == document.best_step { ", best" } else { "" };
            vec![
                losses.step.to_string(),
                number(losses.train_loss),
                number(losses.val_loss.or(losses.val_bpb)),
                format!("{}{best}", verdict.name()),
            ]
        };
        let heading = ["step", "train", "val", "verdict"].map(String::from).to_vec();
        let rows: Vec<_> = [heading].into_iter().chain(document.checkpoints.iter().map(line)).collect();
        format!("{}\n{}: {}", table::columns(&rows), document.verdict.name(), document.reason)
    })
}
