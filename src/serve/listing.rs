//! The page's list of runs: the watched ones from the board, and the others from the database.

use std::collections::BTreeMap;
use std::sync::Mutex;

use anyhow::Result;

use crate::history::RunRecord;
use crate::record::{RunId, Stamp, now};
use crate::status::{Board, Run, Summary};
use crate::store::Store;

/// The summaries of runs that are not watched, once someone has asked for them, each with its revision.
#[derive(Default)]
pub struct Unwatched(Mutex<BTreeMap<RunId, (Summary, f64)>>);

impl Unwatched {
    /// Every run in name order, with its revision.
    pub fn with(&self, board: &Board, store: &Store) -> Result<Vec<(Summary, f64)>> {
        let mut known = self.0.lock().expect("no holder panics");
        let mut earlier = std::mem::take(&mut *known);
        let mut all = Vec::new();
        for record in store.runs()? {
            if let Some(entry) = board.get(record.id) {
                all.push((entry.run.summary.clone().as_of(now()), entry.revision));
                continue;
            }
            let revision = revision(board, &record);
            let summary = match earlier.remove(&record.id) {
                Some((summary, then)) if then == revision => summary,
                _ => Run::new(&store.history(record.id)?, &store.state, std::iter::empty()).summary,
            };
            all.push((summary.clone().as_of(now()), revision));
            known.insert(record.id, (summary, revision));
        }
        Ok(all)
    }
}

/// A number that changes when the run does.
pub fn revision(board: &Board, run: &RunRecord) -> f64 {
    let of_record = || Stamp::of(&(run.id, &run.name, run.watched, &run.reason, &run.conditions)).0 as u32;
    board.get(run.id).map_or_else(|| f64::from(of_record()), |entry| entry.revision)
}
