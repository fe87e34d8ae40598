//! Recording the losses that a worker reports, and what follows from them for the run's curves and notes.

use super::run::Run;
use crate::config::SetRecipes;
use crate::history::{CheckpointState, History, SetKey, SetRecord};
use crate::job::Setup;
use crate::record::{CheckpointId, Scored, Stage, percent_scored};

/// Two losses of one checkpoint on the same tokens are taken for the same number if they are within this share.
const SAME_LOSS: f64 = 1e-5;

/// `seconds` are those that the worker has taken so far. The log gets a checkpoint's first result, and its whole one.
pub fn record(run: &mut Run, id: CheckpointId, sets: &[SetRecord], losses: Vec<Scored>, setup: &Setup, seconds: f64) {
    let history = &mut run.history;
    let before = history.stage(id).filter(|_| history[id].state == CheckpointState::Evaluated);
    for scored in losses {
        let Some(set) = sets.iter().find(|set| set.key.name == scored.split) else { continue };
        history.add_loss(id, set.clone(), scored, setup);
        if let Some(wanted) = run.orders.as_ref().and_then(|orders| orders.prepared()) {
            carry_over(history, id, set, &wanted.sets);
        }
    }
    history.edit(id, |checkpoint| {
        checkpoint.state = CheckpointState::Evaluated;
        checkpoint.fault = None;
    });
    // A job that scored no set has nothing to say of them.
    if !sets.is_empty() || history.sets().is_empty() {
        history.run.conditions.notes.clone_from(&setup.notes);
    }
    if !sets.is_empty() {
        note_edited_data(history, setup);
    }
    if before.is_none() || before < Some(Stage::WHOLE) && history.stage(id) == Some(Stage::WHOLE) {
        run.working.results.push((history[id].step, format!("{} in {seconds:.1} s", describe(history, id))));
    }
}

fn describe(history: &History, id: CheckpointId) -> String {
    let mut shown = Vec::new();
    for set in history.sets() {
        let Some(loss) = history.loss(&set.key, id) else { continue };
        let figures = &loss.figures;
        let margin = figures.loss_margin.map_or(String::new(), |margin| format!(" ±{margin:.3}"));
        let share = loss.part.as_ref().map_or(String::new(), |part| format!(", on {}", percent_scored(part.share)));
        shown.push(format!("{} {:.4}{margin} ({:.3} bpb{share})", set.key.name, figures.loss, figures.bpb));
        shown.extend(figures.preference.map(|preference| format!("its preference loss {:.4}", preference.loss)));
    }
    shown.extend(history[id].trainer.val_loss.map(|loss| format!("trainer's val {loss:.4}")));
    if shown.is_empty() { "read".into() } else { shown.join(", ") }
}

/// When a data file is moved, or a whole project, its losses are filed under a new key. The old ones join them once a
/// result shows that the tokens are the same, and that the settings or the numbers are.
fn carry_over(history: &mut History, id: CheckpointId, set: &SetRecord, recipes: &SetRecipes) {
    let Some(new) = history.loss(&set.key, id).cloned() else { return };
    let is_same_measure = |key: &&SetKey| {
        let both = history.loss(key, id).and_then(|old| old.on_shared_text(&new));
        let is_same_number = both.is_some_and(|[old, new]| (old - new).abs() <= SAME_LOSS * new.abs());
        let is_first_result = || history.loss_count(&set.key) == 1;
        let has_same_settings =
            || history.samples().keys().any(|&sample| recipes.recipe(sample, &history.run.facts) == key.recipe);
        **key != set.key && (is_same_number || is_first_result() && has_same_settings())
    };
    for from in history.set_keys().filter(is_same_measure).cloned().collect::<Vec<_>>() {
        history.carry_losses(&from, &set.key, Some(new.protocol));
    }
}

/// Says which data files differ from when their sample was frozen.
fn note_edited_data(history: &mut History, setup: &Setup) {
    let mut notes = Vec::new();
    for set in history.sets() {
        let note = format!(
            "{} has changed since its sample was frozen. The curve stays on the frozen text; to score the new text, give it under another file name.",
            set.path.display()
        );
        let was_noted = history.run.conditions.data_notes.contains(&note);
        let now = setup.source_stamps.iter().find(|(key, _)| *key == set.sample_key).map(|(_, stamp)| *stamp);
        let is_edited = now
            .zip(history.samples().get(&set.sample_key))
            .map_or(was_noted, |(now, frozen)| now != frozen.source_stamp);
        if is_edited && !was_noted {
            tracing::warn!("{}: {note}", history.run.name);
        }
        notes.extend(is_edited.then_some(note));
    }
    history.run.conditions.data_notes = notes;
}
