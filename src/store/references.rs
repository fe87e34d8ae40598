//! What reference models have scored of runs' preference pairs.

use anyhow::Result;
use rusqlite::params;

use super::Store;
use super::columns::{Columns, Json};
use crate::record::{Recipe, ReferenceScores, RunId};

impl Store {
    pub(super) fn reference_scores(&self, run: RunId, recipe: Recipe) -> Result<Option<ReferenceScores>> {
        let sql = "SELECT scores FROM reference_scores WHERE run_id = ? AND recipe = ?";
        Ok(self.rows(sql, params![run, recipe], |row| Columns::of(row).json())?.pop())
    }

    /// Of two workers that are at the same scores, the one that is behind changes nothing.
    pub(super) fn set_reference(&self, run: RunId, recipe: Recipe, scores: &ReferenceScores) -> Result<()> {
        let is_further = |known: ReferenceScores| {
            (known.tokens, known.model) == (scores.tokens, scores.model) && known.pairs.len() > scores.pairs.len()
        };
        if self.reference_scores(run, recipe)?.is_some_and(is_further) {
            return Ok(());
        }
        self.execute("INSERT OR REPLACE INTO reference_scores VALUES (?, ?, ?)", params![run, recipe, Json(scores)])
            .map(drop)
    }
}
