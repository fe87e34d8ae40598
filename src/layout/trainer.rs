//! What transformers' Trainer records of its run beside the weights.

use std::path::Path;

use anyhow::Result;

use super::hf::{ARGUMENTS, STATE};
use super::trainer_state::read_trainer_state;
use super::{Checkpoint, RowSettings, labelled_step, objective};
use crate::config::MAX_CONTEXT;
use crate::files;
use crate::pickle::Archive;
use crate::record::{Objective, Start, TrainerSettings};

/// What the arguments that are saved in this folder say, if that is not cross-entropy.
pub(super) fn recorded_objective(dir: &Path) -> Option<Objective> {
    objective::of_arguments(Archive::open(&dir.join(ARGUMENTS)).ok()?.pickle.root())
}

pub(super) fn describe(dir: &Path, found: &mut Checkpoint) -> Result<()> {
    if dir.join(STATE).exists() {
        let state = read_trainer_state(&dir.join(STATE))?;
        found.step = state.step.or(found.step);
        found.facts.last_step = state.last_step;
        found.facts.save_steps = state.save_steps;
        found.facts.objective = state.objective;
        found.logged = state.logged;
        found.log_file = Some(dir.join(STATE));
        found.spared_step = state.best_step;
    }
    // These only refine defaults, so a file that cannot be read is as good as none.
    if let Ok(archive) = Archive::open(&dir.join(ARGUMENTS)) {
        let arguments = archive.pickle.root();
        // `save_model` leaves no step and no log, so only these tell one job's model from another's.
        if found.log_file.is_none() && labelled_step(&files::name(dir).to_lowercase()).is_none() {
            found.start = Start::Fresh(TrainerSettings::of(&arguments.json()));
        }
        found.rows = RowSettings::of(&arguments.json());
        if let Some(objective) = objective::of_arguments(arguments) {
            found.facts.objective = objective;
        }
        let length = ["max_length", "max_seq_length"].iter().find_map(|key| arguments.get(key)?.count());
        found.training_length = length.filter(|&length| length > 0).map(|length| length as usize);
        if found.rows.is_unbounded {
            found.training_length = Some(MAX_CONTEXT);
        }
        if arguments.get("save_strategy").and_then(|strategy| strategy.argument(0)?.str()) == Some("best") {
            found.facts.hides_overfitting =
                Some("the Trainer saves only when its metric improves; set save_strategy=\"steps\"".into());
        }
    }
    found.rows.logs_cross_entropy = found.facts.objective == Objective::CrossEntropy && !found.logged.is_empty();
    Ok(())
}
