//! What there is to say about a run besides its verdict.

use super::{Summary, cross_check, overlap_note};
use crate::history::{CheckpointKind, CopyRole, Curve, History, TaskScores, WITHHELD};
use crate::record::Quantity;

pub(super) fn about(history: &History, summary: &Summary, curves: &[Curve], tasks: &TaskScores) -> Vec<String> {
    let conditions = &history.run.conditions;
    let mut notes = Vec::new();
    if history.run.displaced {
        notes.push("Another experiment has since taken its folder.".into());
    }
    notes.extend(summary.stuck.iter().map(|what| format!("Stuck: {what}.")));
    notes.extend(conditions.waiting.iter().map(|why| format!("Waiting: {why}.")));
    notes.extend(conditions.pace_note.clone().filter(|_| summary.backlog > 0));
    if conditions.alerts.is_withheld && summary.watched {
        notes.push(WITHHELD.into());
    }
    notes.extend(about_the_best(history, summary));
    for step in &conditions.keeping.given_up {
        notes.push(format!("The copy of step {step} was given up, since the trainer's disk was about to run out."));
    }
    notes.extend(conditions.keeping.notes.iter().chain(&conditions.data_notes).chain(&conditions.notes).cloned());
    if history.last_save().is_some_and(|last| last.kind == CheckpointKind::Counted) {
        notes.push("These checkpoints record no step, so each save counts as one.".into());
    }
    let superseded = history.all().len() - history.on_curve().len();
    if superseded > 0 {
        notes.push(format!("Checkpoints replaced by a resume, whose results are kept off the curve: {superseded}."));
    }
    notes.extend(super::sheet::latest_copied_note(history));
    let left_off = tasks.left_off();
    if left_off > 0 {
        notes.push(format!("{left_off} task results are on other items than the latest, and are not shown."));
    }
    for (index, curve) in curves.iter().enumerate() {
        notes.extend(about_curve(history, curve, index == 0));
    }
    notes
}

fn about_the_best(history: &History, summary: &Summary) -> Option<String> {
    let step = summary.best_step?;
    if history.at_step(step).is_some_and(|best| best.kind == CheckpointKind::Base) {
        return Some("The best is the base model with no adapter. No copy of that is made.".into());
    }
    let kept = summary.kept.iter().find(|copy| copy.role == CopyRole::Best && copy.step != step).map(|copy| copy.step);
    match (&summary.best_path, kept) {
        (None, None) => Some(format!("The best checkpoint, step {step}, is gone and no copy of it is kept.")),
        (None, Some(kept)) => {
            Some(format!("The best checkpoint, step {step}, is gone; `best` is step {kept}, the best that is left."))
        }
        (Some(_), Some(kept)) => {
            Some(format!("`best` is still step {kept}, since step {step} has not been copied yet."))
        }
        (Some(_), None) => None,
    }
}

fn about_curve(history: &History, curve: &Curve, is_first: bool) -> Vec<String> {
    let name = &curve.set.key.name;
    let mut notes = Vec::new();
    let Some(about) = curve.protocol.and_then(|protocol| history.protocol(protocol)) else { return notes };
    if let Some(loss) = history.on_curve().rev().find_map(|one| curve.get(one.id)) {
        let in_training = history.samples().get(&curve.set.sample_key).and_then(|sample| sample.in_training);
        notes.extend(overlap_note(name, in_training, loss.part.is_none().then_some(loss.figures.documents)));
    }
    // A part may be only the openings of documents, which are harder than the rest, so a whole loss is preferred.
    let losses = || history.on_curve().rev().filter_map(|one| Some((one, curve.get(one.id)?)));
    let checked = losses().find(|(_, loss)| loss.part.is_none()).or_else(|| losses().next());
    if let Some((checkpoint, loss)) = checked.filter(|_| is_first) {
        let objective = &history.run.facts.objective;
        notes.extend(cross_check(
            name,
            &loss.figures,
            curve.quantity,
            &checkpoint.trainer,
            objective,
            about.chance_loss,
        ));
    }
    let left_off = curve.left_off().filter(|&id| !history[id].superseded).count();
    if left_off > 0 {
        let others = if curve.quantity == Quantity::CrossEntropy { "" } else { "reference, beta, " };
        notes.push(format!("{left_off} results on {name} used another {others}tokenizer, template or context than the latest, and are kept off the curve."));
    }
    notes
}
