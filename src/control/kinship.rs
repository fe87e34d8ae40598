//! Whether a checkpoint belongs to a run. Weights, logs and the trainer's settings decide, and no clock does.

use super::sources::Sources;
use super::{Contents, Sighting};
use crate::history::{CheckpointKind, CheckpointRecord, History};
use crate::record::{CheckpointId, Logged, Start};

/// How a checkpoint that is not recorded stands to a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kinship {
    Unrelated,
    /// Nothing speaks against it. If nothing speaks for it either, it is doubted.
    Assumed {
        rewinds_to: Option<u64>,
        doubted: bool,
    },
    /// It carries the run's own log.
    Proven {
        rewinds_to: Option<u64>,
    },
}

/// What is known of a folder since its run last saved in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Continuity {
    Unbroken,
    /// No one was watching.
    Unknown,
    /// It was swapped or made anew, as a script that saves only one model may do at each save.
    Replaced,
    /// It was gone for a while, which is no trainer's doing.
    Deleted,
    /// Another experiment has taken it.
    Displaced,
}

/// What a checkpoint's log says of a run's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogEvidence {
    Silent,
    Agrees,
    /// They are the same up to a save, and differ from this step on.
    PartsAt(u64),
    /// They differ from their first shared step, which is this, but the run had saved before it.
    MayPartAt(u64),
    Contradicts,
}

/// The recorded checkpoint whose weights these are; one on the curve rather than a superseded one.
pub fn recognise(history: &History, sighting: &Sighting) -> Option<CheckpointId> {
    let contents = sighting.contents.as_ref().ok()?;
    let is_same = |known: &&CheckpointRecord| match (contents.content, known.content) {
        (Some(found), Some(recorded)) => found == recorded,
        _ => !needs_hash(history, known, sighting, contents),
    };
    let best = with_fingerprint(history, contents).filter(is_same).max_by_key(|known| (!known.superseded, known.id));
    best.or_else(|| without_fingerprint(history, contents).find(is_same)).map(|known| known.id)
}

/// Whether only the hash of all these weights, which has not been taken, can tell if they are recorded.
pub fn hangs_on_hash(history: &History, sighting: &Sighting) -> bool {
    let Ok(contents @ Contents { content: None, .. }) = &sighting.contents else { return false };
    let mut likely = with_fingerprint(history, contents).chain(without_fingerprint(history, contents));
    likely.next().is_some() && recognise(history, sighting).is_none()
}

/// A fingerprint misses training that moves only a few rows. The signs of that are a run whose checkpoints share one,
/// and a log that is not the recorded checkpoint's.
fn needs_hash(history: &History, known: &CheckpointRecord, sighting: &Sighting, contents: &Contents) -> bool {
    if known.stamp == sighting.stamp || known.content.is_none() {
        return false;
    }
    let differs = |other: &CheckpointRecord| other.content.is_some_and(|content| Some(content) != known.content);
    let has_other_log = || !matches!(compare_logs(history, contents), LogEvidence::Agrees | LogEvidence::Silent);
    known.fingerprint.is_none()
        || history.with_fingerprint(contents.fingerprint).any(differs)
        || !known.superseded && has_other_log()
}

/// Whether it is the model that the run left at its end, which may be found with no checkpoints beside it.
pub fn is_final_model(history: &History, sighting: &Sighting) -> bool {
    let (Ok(contents), None) = (&sighting.contents, sighting.named_step) else { return false };
    let recorded = history.run.conditions.lineage.final_model.and_then(|model| model.fingerprint);
    let is_a_save = |known: &CheckpointRecord| known.kind == CheckpointKind::Numbered && known.step > 0;
    recorded == Some(contents.fingerprint)
        || contents.step.is_none() && history.with_fingerprint(contents.fingerprint).any(is_a_save)
}

fn with_fingerprint<'a>(history: &'a History, contents: &Contents) -> impl Iterator<Item = &'a CheckpointRecord> {
    let step = contents.step;
    history.with_fingerprint(contents.fingerprint).filter(move |known| match step {
        Some(step) => known.step == step && known.kind != CheckpointKind::Base,
        None => matches!(known.kind, CheckpointKind::Counted | CheckpointKind::Final),
    })
}

/// The checkpoints of format 1 that these weights might be. Only their stamp or the hash of all their weights can tell.
fn without_fingerprint<'a>(history: &'a History, contents: &Contents) -> impl Iterator<Item = &'a CheckpointRecord> {
    let step = contents.step;
    history.without_fingerprint().rev().filter(move |known| {
        known.content.is_some() && step.map_or(known.kind != CheckpointKind::Numbered, |step| known.step == step)
    })
}

pub fn kinship(history: &History, sources: &Sources, contents: &Contents, continuity: Continuity) -> Kinship {
    let Some(last_save) = history.last_save() else {
        let is_in_use = continuity != Continuity::Displaced;
        return if is_in_use { Kinship::Assumed { rewinds_to: None, doubted: false } } else { Kinship::Unrelated };
    };
    let lineage = &history.run.conditions.lineage;
    let is_other_model = lineage.architecture.is_some_and(|known| known != contents.architecture);
    let Some(step) = contents.step else {
        let settings = contents.start.settings();
        let is_other_start = settings.zip(lineage.settings).is_some_and(|(found, known)| found != known);
        let was_given_up = matches!(continuity, Continuity::Displaced | Continuity::Deleted);
        if last_save.kind != CheckpointKind::Counted || is_other_model || is_other_start || was_given_up {
            return Kinship::Unrelated;
        }
        // The Trainer mostly saves such a model once, so a second may well be another job's.
        return Kinship::Assumed { rewinds_to: None, doubted: continuity == Continuity::Unknown || settings.is_some() };
    };

    let replaces = history.at_step(step).is_some_and(CheckpointRecord::is_known_save);
    // Step 0 is the same in every experiment that starts from one model.
    let is_anchor = |known: &CheckpointRecord| known.step > 0 && known.is_known_save() && sources.trainer_has(known.id);
    let is_anchored = history.below_step(step).rev().any(is_anchor);
    match compare_logs(history, contents) {
        LogEvidence::PartsAt(parting) => return Kinship::Proven { rewinds_to: Some(parting) },
        LogEvidence::MayPartAt(parting) if is_anchored && !is_other_model => {
            return Kinship::Assumed { rewinds_to: Some(parting), doubted: true };
        }
        LogEvidence::MayPartAt(_) | LogEvidence::Contradicts => return Kinship::Unrelated,
        LogEvidence::Agrees if !replaces => return Kinship::Proven { rewinds_to: None },
        // Other weights under the same log: the log is too sparse to show where they parted.
        LogEvidence::Agrees | LogEvidence::Silent => {}
    }

    let (same_settings, is_other_start) = match contents.start {
        Start::Fresh(settings) => {
            (lineage.settings == Some(settings), replaces || lineage.settings.is_some_and(|known| known != settings))
        }
        Start::Resumed | Start::Unknown => (false, false),
    };
    if last_save.kind == CheckpointKind::Counted || is_other_model || is_other_start {
        return Kinship::Unrelated;
    }
    let is_below = step <= last_save.step;
    let has_later = history.from_step(step + 1).any(is_anchor);
    if is_anchored {
        let rewinds = replaces || is_below && contents.start == Start::Resumed && !has_later;
        return Kinship::Assumed {
            rewinds_to: rewinds.then_some(step),
            doubted: is_below && !rewinds && !same_settings,
        };
    }
    match continuity {
        Continuity::Displaced => Kinship::Unrelated,
        _ if contents.start == Start::Resumed && (replaces || !has_later) => {
            let doubted = continuity != Continuity::Unbroken;
            Kinship::Assumed { rewinds_to: is_below.then_some(step), doubted }
        }
        _ if replaces => Kinship::Unrelated,
        // Folders are often copied in the order of their names, in which 110 comes before 22.
        _ if has_later => Kinship::Assumed { rewinds_to: None, doubted: !same_settings },
        _ if is_below => Kinship::Unrelated,
        Continuity::Replaced | Continuity::Deleted => Kinship::Unrelated,
        Continuity::Unknown => Kinship::Assumed { rewinds_to: None, doubted: !same_settings },
        Continuity::Unbroken => Kinship::Assumed { rewinds_to: None, doubted: false },
    }
}

pub fn compare_logs(history: &History, contents: &Contents) -> LogEvidence {
    let (Some(first), Some((&last_recorded, _))) = (contents.log.first(), history.log().last_key_value()) else {
        return LogEvidence::Silent;
    };
    if !contents.log_is_whole {
        return LogEvidence::Silent;
    }
    let mut agreed_through = None;
    for entry in contents.log.iter() {
        match history.log().get(&entry.step).and_then(|recorded| agree(recorded, entry)) {
            Some(true) => agreed_through = Some(entry.step),
            Some(false) => return parting(history, agreed_through, entry.step),
            None => {}
        }
    }
    // A resume would have carried the run's log with it.
    let spans_the_record = contents.log.len() > 1 && first.step <= last_recorded;
    let shares_a_step = || contents.log.iter().any(|entry| history.log().contains_key(&entry.step));
    match agreed_through {
        Some(_) => LogEvidence::Agrees,
        None if (history.run.conditions.lineage.log_carries_over || spans_the_record) && !shares_a_step() => {
            LogEvidence::Contradicts
        }
        None => LogEvidence::Silent,
    }
}

/// Two experiments with one seed log the same first steps, so only agreement up to a save shows a resume.
fn parting(history: &History, agreed_through: Option<u64>, step: u64) -> LogEvidence {
    let saved_before = history.below_step(step).any(|known| known.step > 0 && known.is_known_save());
    match agreed_through {
        Some(_) if saved_before => LogEvidence::PartsAt(step),
        // Its first saves may have been deleted before anyone watched.
        Some(agreed) if history.spacing().is_some_and(|spacing| agreed >= spacing) => LogEvidence::PartsAt(step),
        None if saved_before => LogEvidence::MayPartAt(step),
        _ => LogEvidence::Contradicts,
    }
}

/// Whether two entries for one step are the same. None if they share no figure, or only such as any broken run logs.
pub fn agree(a: &Logged, b: &Logged) -> Option<bool> {
    let mut agreed = None;
    for (a, b) in [(a.train_loss, b.train_loss), (a.val_loss, b.val_loss), (a.val_bpb, b.val_bpb)] {
        let (Some(a), Some(b)) = (a, b) else { continue };
        if a != b && !(a.is_nan() && b.is_nan()) {
            return Some(false);
        }
        if a.is_normal() {
            agreed = Some(true);
        }
    }
    agreed
}

/// Whether the log beside new weights is still that of the checkpoint which they are overwriting.
pub fn has_stale_log(history: &History, contents: &Contents) -> bool {
    let overwrites = contents.step.and_then(|step| history.at_step(step)).is_some_and(CheckpointRecord::is_known_save);
    contents.log_predates_weights && overwrites && compare_logs(history, contents) == LogEvidence::Agrees
}
