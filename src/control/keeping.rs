//! One run's dealings with the keeper: what is under way, what has failed, and what is recorded of its copies.

use std::path::{Path, PathBuf};

use super::copies::{BestCopy, ROOM_FOR_A_SAVE, Room, Situation};
use super::folder::Folder;
use super::run::Run;
use super::sources::{Sources, has_weights_of, made_for};
use super::{Chore, Condition, KeepOrder, Mode, Now, Stock, judging, naming};
use crate::fault::{Cause, Fault};
use crate::history::{CheckpointKind, CopyRecord, CopyRole, History, Title};
use crate::record::{AnyPath, CheckpointId};

/// Seconds between looks at the copies and the free space.
const STOCK_INTERVAL: f64 = 5.0;

/// Seconds to wait after a failure, and after finding that a checkpoint had changed.
const FAILURE_PAUSE: f64 = 30.0;
const CHANGE_PAUSE: f64 = 1.0;

/// Seconds for which the trainer's disk must be too full before a best is given up. Each save is a dip of its own.
const SHORTAGE_PATIENCE: f64 = 15.0;

/// A trainer is taken to be gone after this many of its usual gaps or this many seconds, whichever is longer; or, if its
/// gaps are not known, after the last.
const GONE_GAPS: f64 = 3.0;
const GONE_SECONDS: f64 = 600.0;
pub const LONG_SILENCE: f64 = 3600.0;

/// As `GONE_SECONDS`, where it is the last copy of a best that would be given up for the trainer.
const SURELY_ALIVE_SECONDS: f64 = 120.0;

pub struct Keeping {
    pub under_way: Option<Chore>,
    /// Whether that has stopped making progress.
    pub stuck: bool,
    /// What the latest plan wants done.
    pub planned: Option<Chore>,
    /// Whether the best is on its way to being kept.
    pub best_is_coming: bool,
    /// The best checkpoint whose weights still exist.
    pub keepable: Option<CheckpointId>,
    /// Whether forgetting has failed, and the store does not know that yet.
    pub forgetting_failed: bool,
    /// Where the folder should be, and where the last order that was carried out wanted it.
    wanted: Option<PathBuf>,
    asked: Option<PathBuf>,
    /// Where the order under way wants it.
    asking: Option<PathBuf>,
    next_stock: f64,
    paused_until: f64,
    failure: Option<String>,
    /// Checkpoints found changed in a row.
    changes: u32,
    lacks_room: bool,
    link_failed: bool,
    last_copied_at: f64,
    short_since: Option<f64>,
}

impl Keeping {
    pub fn new(now: f64) -> Self {
        Self {
            under_way: None,
            stuck: false,
            planned: None,
            best_is_coming: true,
            keepable: None,
            forgetting_failed: false,
            wanted: None,
            asked: None,
            asking: None,
            next_stock: now,
            paused_until: now,
            failure: None,
            changes: 0,
            lacks_room: false,
            link_failed: false,
            last_copied_at: now,
            short_since: None,
        }
    }

    pub fn take_stock_now(&mut self) {
        self.next_stock = f64::NEG_INFINITY;
    }

    pub fn is_copying(&self, id: CheckpointId) -> bool {
        matches!(&self.under_way, Some(Chore::Copy { original, .. } | Chore::Link { original }) if original.checkpoint == id)
    }

    /// Whether something is left undone until there is room, or a failure has passed.
    pub fn is_held_back(&self) -> bool {
        self.wanted.is_some() && (self.failure.is_some() || self.lacks_room)
    }

    /// Whether there is more to do than to look now and then.
    pub fn is_active(&self) -> bool {
        let is_to_be_retried = self.changes > 0 && self.failure.is_none();
        self.under_way.is_some() || self.planned.is_some() || is_to_be_retried
    }
}

fn silence(run: &Run, now: Now) -> Option<f64> {
    run.pace.silence(now.steady).or_else(|| run.history.last_save().map(|last| (now.wall - last.saved_at).abs()))
}

/// Whether more saves are to be expected.
pub fn is_training(run: &Run, now: Now) -> bool {
    let longest = run.pace.usual_gap().map_or(LONG_SILENCE, |gap| GONE_SECONDS.max(GONE_GAPS * gap));
    !run.history.run.displaced
        && !run.history.is_finished()
        && run.sources.trainer_has_any()
        && silence(run, now).is_some_and(|silence| silence < longest)
}

/// Whether there is good reason to think so. A job that the hook has stopped may still finish one save.
fn is_surely_training(run: &Run, now: Now) -> bool {
    let history = &run.history;
    let has_command = run.hook().is_some_and(|hook| !hook.command.is_empty());
    let acted = history.run.conditions.alerts.acted.as_ref().filter(|_| has_command);
    let was_stopped = acted.is_some_and(|acted| history.from_step(acted.saved_through + 1).len() < 2);
    let gap = run.pace.usual_gap().or_else(|| history.usual_gap()).unwrap_or(0.0);
    !was_stopped && silence(run, now).is_some_and(|silence| silence < SURELY_ALIVE_SECONDS.max(GONE_GAPS * gap))
}

/// Whether a run that has just been looked at afresh had long stopped saving. It goes by when its files last changed,
/// which no copy can backdate.
pub fn was_left_long_ago(run: &Run, now: f64) -> bool {
    let longest = run.history.usual_gap().map_or(LONG_SILENCE, |gap| GONE_SECONDS.max(GONE_GAPS * gap));
    let mut originals = run.sources.with_originals().filter_map(|id| run.sources.original(id));
    run.sources.trainer_has_any() && originals.all(|original| now - original.changed_at > longest)
}

/// Works out the best that can still be kept, after a change to the results or to where weights are.
pub fn choose_keepable(run: &mut Run) {
    let (history, sources) = (&run.history, &run.sources);
    let exists = |&id: &CheckpointId| {
        history[id].kind != CheckpointKind::Base && (sources.trainer_has(id) || sources.copy_of(&history[id]).is_some())
    };
    let next_best = || {
        let all = sources.with_originals().chain(sources.copies().iter().map(|copy| copy.checkpoint));
        let is_sound = |&id: &CheckpointId| {
            let train = history.training_curve().and_then(|curve| curve.get(id));
            history.get(id).is_some_and(|one| one.verdict.is_some() && !one.superseded)
                && train.is_none_or(|loss| loss.figures.loss.is_finite())
        };
        let scored = all.filter(is_sound).filter(exists).filter_map(|id| Some((history.deciding_loss(id)?, id)));
        scored.filter(|(loss, _)| loss.is_finite()).min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, id)| id)
    };
    run.keeping.keepable = run.judging.best.and_then(|best| Some(best).filter(exists).or_else(next_best));
    if let Some(id) = run.keeping.keepable {
        judging::entitle(&mut run.history, id);
    }
}

/// `trainers_need` gives the largest checkpoint that any run is saving to a device.
pub fn plan(run: &mut Run, folder: Option<&Folder>, trainers_need: &dyn Fn(u64) -> u64, mode: Mode, now: Now) {
    let wanted = run.orders.as_ref().and_then(|orders| naming::copies_folder(orders, &run.history.run.name));
    if wanted != run.keeping.wanted {
        run.keeping.wanted = wanted;
        run.keeping.take_stock_now();
        run.keeping.link_failed = false;
    }
    if run.history.run.forgetting {
        run.keeping.planned = Some(Chore::DiscardAll);
        return;
    }
    let space = run.sources.stock.as_ref().and_then(|stock| stock.space);
    let (Some(space), Some(orders), Some(folder), Some(_)) = (space, &run.orders, folder, &run.keeping.wanted) else {
        let is_wanted = run.orders.is_some() || run.history.run.conditions.keeping.format_1;
        let is_first = is_wanted && run.sources.stock.is_none();
        let is_due = is_first || run.keeping.wanted.is_some() && run.keeping.next_stock <= now.steady;
        run.keeping.best_is_coming = is_due && !run.keeping.stuck && run.keeping.failure.is_none();
        run.keeping.planned = is_due.then_some(Chore::TakeStock);
        if run.sources.stock.is_some() {
            describe(run, Vec::from_iter(run.keeping.failure.clone()));
        }
        return;
    };

    let shares_device = folder.identity.is_some_and(|identity| identity.device == space.device);
    let is_being_written = folder.is_being_written(now.steady);
    let is_short = shares_device
        && (space.free as f64) < ROOM_FOR_A_SAVE * run.pace.checkpoint_bytes as f64
        && !is_being_written
        && is_training(run, now);
    run.keeping.short_since = is_short.then(|| run.keeping.short_since.unwrap_or(now.steady));
    let is_running_out =
        run.keeping.short_since.is_some_and(|since| mode == Mode::Once || now.steady - since >= SHORTAGE_PATIENCE);
    let situation = Situation {
        history: &run.history,
        sources: &run.sources,
        backlog: &run.backlog,
        retries: &run.retries,
        pace: &run.pace,
        settings: &orders.config.settings,
        mode,
        now: now.steady,
        best: run.judging.best,
        keepable: run.keeping.keepable,
        doubts: &run.judging.doubts,
        best_by_log: run.judging.stand_in.as_ref().and_then(|stand_in| stand_in.unscored_best),
        is_judged: run.judging.is_fresh() && folder.has_been_placed(),
        is_scoring: run.first_open().is_some(),
        is_urgent: run.alerting.awaits_copy,
        in_use: &|id| run.working.is_using(id),
        space,
        room: Room {
            for_any_trainer: trainers_need(space.device),
            is_running_out,
            is_surely_needed: is_running_out && mode == Mode::Watch && is_surely_training(run, now),
            is_being_written,
        },
        can_link: shares_device && !run.keeping.link_failed,
        last_copied_at: run.keeping.last_copied_at,
    };
    let is_paused = now.steady < run.keeping.paused_until;
    let chore = if is_paused {
        situation.make_room().filter(|_| run.keeping.failure.is_none())
    } else {
        situation.next_chore()
    };
    let best_copy = situation.best_copy();
    let is_coming = best_copy == BestCopy::Coming || situation.secure_best_by_log().is_some();
    let mut notes = situation.notes();
    notes.extend(run.keeping.failure.clone());
    notes.extend(note_on_place(run));
    run.keeping.lacks_room = matches!(best_copy, BestCopy::NoRoom(_));
    run.keeping.best_is_coming = is_coming && run.keeping.failure.is_none() && !run.keeping.stuck;
    run.keeping.planned = chore.or((run.keeping.next_stock <= now.steady).then_some(Chore::TakeStock));
    // A run that has been renamed takes its folder along before anyone is told where its best is.
    run.keeping.best_is_coming |= run.keeping.wanted != run.keeping.asked && !run.keeping.stuck;
    if !is_paused && run.keeping.planned.is_none() && run.keeping.under_way.is_none() {
        run.keeping.changes = 0;
    }
    describe(run, notes);
}

/// For copies that have had to go beside their usual folder.
fn note_on_place(run: &Run) -> Option<String> {
    let folder = run.sources.stock.as_ref()?.folder.as_ref()?;
    let is_beside = folder.extension().is_some_and(|mark| *mark == *run.history.run.conditions.keeping.owner);
    let usual = folder.with_extension("");
    is_beside.then(|| {
        format!("{} is not this database's, and is left as it is. It may hold an earlier best.", usual.display())
    })
}

fn describe(run: &mut Run, notes: Vec<String>) {
    let record = &mut run.history.run;
    for note in notes.iter().filter(|note| !record.conditions.keeping.notes.contains(note)) {
        tracing::warn!("{}: {note}", record.name);
    }
    record.conditions.keeping.notes = notes;
}

/// Hands over the planned chore. While results cannot be stored, only one that makes room, or looks, is.
pub fn order(
    run: &mut Run,
    state: &Path,
    run_folders: &dyn Fn() -> Vec<PathBuf>,
    is_stored: bool,
) -> Option<KeepOrder> {
    let stays_put = run.keeping.wanted == run.keeping.asked;
    let is_allowed = |chore: &mut Chore| {
        let is_harmless = matches!(chore, Chore::TakeStock | Chore::Discard { condition: Condition::FreeBelow(_), .. });
        is_stored || is_harmless && stays_put
    };
    let chore = run.keeping.planned.take_if(is_allowed)?;
    run.keeping.under_way = Some(chore.clone());
    run.keeping.asking = run.keeping.wanted.clone();
    let recorded = &run.history.run.conditions.keeping;
    let stamps = || {
        run.history
            .all()
            .flat_map(|one| [Some(one.stamp), one.read_stamp].into_iter().flatten().map(|stamp| (one.id, stamp)))
    };
    Some(KeepOrder {
        owner: recorded.owner.clone(),
        recorded: recorded.folder.as_ref().map(|folder| state.join(&folder.0)),
        wanted: run.keeping.wanted.clone(),
        search: run.sources.stock.is_none() && run.history.all().len() > 0,
        run_folders: run_folders(),
        format_1: recorded.format_1.then(|| stamps().collect()),
        chore,
    })
}

/// Takes the keeper's answer. Returns the chore, and why it failed if it did.
pub fn take_stock(
    run: &mut Run,
    mut stock: Stock,
    state: &Path,
    mode: Mode,
    now: f64,
) -> Option<(Chore, Option<Fault>)> {
    let chore = run.keeping.under_way.take()?;
    let failure = stock.failure.take();
    run.keeping.stuck = false;
    run.keeping.asked = run.keeping.asking.take();
    if run.keeping.asked == run.keeping.wanted {
        run.keeping.next_stock = if mode == Mode::Once { f64::INFINITY } else { now + STOCK_INTERVAL };
    }
    match &failure {
        None => note_success(run, &chore, now),
        Some(fault) => note_failure(&mut run.keeping, &chore, fault, mode, now),
    }

    let recorded = &mut run.history.run.conditions.keeping;
    if let Some(folder) = &stock.folder {
        recorded.folder = Some(AnyPath(folder.strip_prefix(state).unwrap_or(folder).to_owned()));
    }
    if failure.is_none() && (stock.folder.is_some() || run.keeping.wanted.is_some() && recorded.folder.is_none()) {
        recorded.format_1 = false;
    }
    if run.sources.stock.as_ref().is_none_or(|before| before.copies != stock.copies) {
        for copy in run.sources.copies().iter().chain(&stock.copies) {
            run.history.touch(copy.checkpoint);
        }
        recognise_copies(&mut run.history, &stock);
        run.is_reviewed = false;
    }
    run.sources.stock = Some(stock);
    Some((chore, failure))
}

fn note_success(run: &mut Run, chore: &Chore, now: f64) {
    match chore {
        Chore::TakeStock if now < run.keeping.paused_until => return,
        Chore::Copy { .. } | Chore::Detach { .. } => run.keeping.last_copied_at = now,
        Chore::Discard { copy, condition: Condition::FreeBelow(_) } => {
            let copy = run.sources.copies().iter().find(|known| known.name == *copy);
            let checkpoint = copy.and_then(|copy| made_for(&run.history, copy));
            if let Some(step) =
                checkpoint.filter(|checkpoint| !checkpoint.titles.is_empty()).map(|checkpoint| checkpoint.step)
            {
                tracing::warn!(
                    "{}: the copy of step {step} was given up, since the trainer's disk is about to run out",
                    run.history.run.name
                );
                run.history.run.conditions.keeping.given_up.push(step);
            }
        }
        _ => {}
    }
    run.keeping.failure = None;
    run.keeping.changes = 0;
}

fn note_failure(keeping: &mut Keeping, chore: &Chore, fault: &Fault, mode: Mode, now: f64) {
    if fault.cause == Cause::Changed && keeping.changes < 3 {
        keeping.changes += 1;
        keeping.paused_until = now + CHANGE_PAUSE;
        return;
    }
    let what = match chore {
        Chore::Link { .. } => {
            keeping.link_failed = true;
            return;
        }
        Chore::Copy { original, .. } => format!("Step {} could not be kept", original.step),
        _ => "The kept copies could not be put in order".into(),
    };
    keeping.failure = Some(format!("{what}: {fault}."));
    keeping.paused_until = if mode == Mode::Once { f64::INFINITY } else { now + FAILURE_PAUSE };
}

/// Format 1 recorded neither fingerprints nor why a copy was kept.
fn recognise_copies(history: &mut History, stock: &Stock) {
    for copy in &stock.copies {
        let Some(checkpoint) = made_for(history, copy) else { continue };
        let is_true_copy = has_weights_of(copy, checkpoint);
        history.edit(copy.checkpoint, |checkpoint| {
            if is_true_copy {
                checkpoint.fingerprint = Some(copy.fingerprint);
            }
            if copy.is_best() && checkpoint.titles.is_empty() {
                checkpoint.titles.push(Title::Unexplained);
            }
        });
    }
}

/// Puts what is kept on record, for commands to show.
pub fn record_copies(history: &mut History, sources: &Sources) {
    let Some(stock) = &sources.stock else { return };
    let mut copies = Vec::new();
    for copy in &stock.copies {
        let checkpoint = made_for(history, copy);
        let role = match checkpoint {
            _ if copy.is_best() => CopyRole::Best,
            Some(checkpoint) if !checkpoint.has_full_title() || copy.is_linked() => CopyRole::Held,
            _ => CopyRole::FormerBest,
        };
        copies.push(CopyRecord {
            name: copy.name.clone(),
            step: checkpoint.map_or(copy.step, |checkpoint| checkpoint.step),
            checkpoint: checkpoint
                .filter(|checkpoint| has_weights_of(copy, checkpoint))
                .map(|checkpoint| checkpoint.id),
            bytes: copy.bytes,
            role,
        });
    }
    let recorded = &mut history.run.conditions.keeping;
    recorded.given_up.retain(|&step| copies.iter().all(|copy| copy.step != step));
    recorded.copies = copies;
}
