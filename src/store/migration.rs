//! Bringing a database of any earlier format to the present one.

use std::path::Path;

use anyhow::Result;
use rusqlite::params;
use serde::Deserialize;

use super::Store;
use super::columns::{Columns, Json};
use crate::history::{Acted, CheckpointKind, Conditions, CopyRecord, CopyRole, FinalModel, History, RunRecord};
use crate::record::{AnyPath, CheckpointId, RunId, State};
use crate::{control, files};

/// The present format.
pub const FORMAT: usize = 4;

impl Store {
    pub(super) fn migrate(&self, from: usize) -> Result<()> {
        // A table is made anew, which rows that refer to it would forbid.
        self.pragma("foreign_keys", false)?;
        self.transaction(|| {
            if from < 1 {
                self.execute_batch(include_str!("schema-1.sql"))?;
            }
            if from < 2 {
                self.execute_batch(include_str!("schema-2.sql"))?;
            }
            if from < 3 {
                self.execute_batch(include_str!("schema-3.sql"))?;
            }
            if from < 4 {
                self.execute_batch(include_str!("schema-4.sql"))?;
            }
            // This reads whole histories, so it needs the present tables.
            if from < 2 {
                self.execute_batch(include_str!("retire-rows-of-format-1.sql"))?;
                self.convert_conditions_of_format_1()?;
            }
            self.pragma("user_version", FORMAT as u32)
        })
    }

    fn convert_conditions_of_format_1(&self) -> Result<()> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Former {
            final_saved_at: Option<f64>,
            kept: Option<(AnyPath, CheckpointId)>,
            acted_on: Option<(State, CheckpointId)>,
        }
        let all: Vec<(RunId, Former)> = self.rows("SELECT id, conditions FROM runs", [], |row| {
            let mut next = Columns::of(row);
            Ok((next.get()?, next.json()?))
        })?;
        for (id, former) in all {
            let history = self.history(id)?;
            let run = &history.run;
            let mut conditions = run.conditions.clone();
            conditions.keeping =
                RunRecord::new(id, String::new(), run.folder.clone(), run.watched_since).conditions.keeping;
            conditions.keeping.format_1 = true;
            if let Some((best, checkpoint)) = former.kept {
                self.convert_kept(&mut conditions, &history, &best, checkpoint);
            }
            let saved_through = history.last_save().map_or(0, |last| last.step);
            conditions.alerts.acted =
                former.acted_on.map(|(state, checkpoint)| Acted { states: vec![state], checkpoint, saved_through });
            conditions.lineage.sets_at_last_save = history.sets().to_vec();
            conditions.lineage.final_model = former.final_saved_at.map(|saved_at| FinalModel {
                fingerprint: None,
                ends_the_run: history.on_curve().all(|checkpoint| checkpoint.saved_at <= saved_at),
            });
            // A file that is overwritten in place holds only the last checkpoint that was saved to it.
            conditions.trainer_has_best = run.best_step.and_then(|step| history.at_step(step)).is_some_and(|best| {
                best.kind != CheckpointKind::Base
                    && history.from_step(best.step + 1).all(|later| later.path != best.path)
            });
            self.execute("UPDATE runs SET conditions = ? WHERE id = ?", params![Json(&conditions), id])?;
        }
        Ok(())
    }

    /// Format 1 recorded the whole path of `best`, and the state folder may have been moved or copied since.
    fn convert_kept(&self, conditions: &mut Conditions, history: &History, best: &Path, checkpoint: CheckpointId) {
        let recorded = files::parent(best);
        let below_kept = control::as_path(&history.run.name).iter().count();
        let former_state = recorded.ancestors().nth(below_kept + 1).unwrap_or(recorded);
        let within_state = recorded.strip_prefix(former_state).ok().filter(|within| within.starts_with("kept"));
        let (ours, theirs) = (self.state.clone(), former_state.to_owned());
        let folder = match within_state {
            Some(within) if ours.join(within).is_dir() => within,
            _ if files::unless_stuck(move || theirs != ours && theirs.join(super::DATABASE).exists()) == Some(true) => {
                return;
            }
            _ => recorded,
        };
        conditions.keeping.folder = Some(AnyPath(folder.to_owned()));
        let Some(step) = history.get(checkpoint).map(|checkpoint| checkpoint.step) else { return };
        let best = self.state.join(folder).join(control::BEST);
        let bytes = files::unless_stuck(move || files::bytes_under(&files::canonical(&best))).unwrap_or(0);
        let name = control::BEST.to_owned();
        conditions.keeping.copies =
            vec![CopyRecord { name, step, checkpoint: Some(checkpoint), bytes, role: CopyRole::Best }];
    }
}
