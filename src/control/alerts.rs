//! When `on_verdict` fires, and seeing each firing through to its webhook and its command.

use std::collections::BTreeMap;

use super::backlog::Need;
use super::folder::Folder;
use super::run::Run;
use super::{Delivery, Mode, judging, work};
use crate::config::Hook;
use crate::history::{Acted, CheckpointRecord, CheckpointState, History, Notice, Title, WITHHELD};
use crate::record::{CheckpointId, State, digest};

/// Seconds after each failed try of a webhook. The last stands for all later ones.
const WEBHOOK_WAITS: [f64; 7] = [1.0, 2.0, 5.0, 15.0, 60.0, 300.0, 600.0];

/// Tries in all, which take about a day; and tries in a row for `--once`.
const WEBHOOK_TRIES: u32 = 150;
const TRIES_FOR_ONCE: u32 = 3;

/// The command may stop the daemon, so the webhook goes first, for up to this many seconds.
const WEBHOOK_HEAD_START: f64 = 5.0;

/// The most seconds that the hook waits for more of the sample, if the time between saves is not known.
const DEPTH_PATIENCE: f64 = 60.0;

/// The share of the time between saves that is well before the next.
const SPARE_SHARE: f64 = 0.5;

/// The hook acts on the trainer's log once our own losses have not caught up with it for this many saves.
const SAVES_TO_CATCH_UP: usize = 2;

/// The run's verdict, and the checkpoint that it is for.
#[derive(Clone, Copy)]
struct Standing<'a> {
    latest: &'a CheckpointRecord,
    state: State,
    is_by_log: bool,
}

#[derive(Default)]
pub struct Alerting {
    /// Checkpoints up to this step were waiting when the daemon came to the run, and a verdict must take them all in.
    horizon: u64,
    /// Whether the hook would fire, but for the copy of the best.
    pub awaits_copy: bool,
    /// Since when it would fire, but for more of the sample.
    awaiting_depth_since: Option<f64>,
    /// The newest step when the trainer's log, standing in, was first seen to call for the hook.
    log_called_at: Option<u64>,
    /// The hook as it last stood. A message is still sent once its run is no longer watched.
    pub hook: Option<Hook>,
    /// By notice.
    deliveries: BTreeMap<String, Progress>,
}

#[derive(Default)]
struct Progress {
    /// When its verdict was found to stand, by this process. An older process's command may be out of date.
    confirmed_at: Option<f64>,
    next_post: f64,
    posts: u32,
    is_posting: bool,
    is_executing: bool,
}

impl Alerting {
    pub fn wait_for_all_of(&mut self, history: &History) {
        self.horizon = history.on_curve().next_back().map_or(0, |newest| newest.step);
    }

    pub fn awaits_depth(&self) -> bool {
        self.awaiting_depth_since.is_some()
    }

    /// Whether a delivery is under way or is to be tried.
    pub fn is_active(&self, history: &History, mode: Mode) -> bool {
        history.run.conditions.alerts.outbox.iter().any(|notice| {
            let Some(progress) = self.deliveries.get(&notice.id) else { return false };
            let has_tries_left = mode == Mode::Watch || progress.posts < TRIES_FOR_ONCE;
            progress.is_posting
                || notice.webhook_due && has_tries_left
                || notice.command_due && progress.confirmed_at.is_some()
        })
    }
}

/// Whether there is no job left for the hook to stop, or no copy left for it to name.
fn is_over(history: &History) -> bool {
    history.run.displaced || history.run.forgetting || history.is_finished()
}

fn standing(run: &Run) -> Option<Standing<'_>> {
    let stand_in = run.judging.stand_in.as_ref();
    let latest = run.history.get(stand_in.map(|stand_in| stand_in.newest).or(run.judging.latest)?)?;
    let state = stand_in.map(|stand_in| stand_in.verdict.state).or(latest.verdict)?;
    Some(Standing { latest, state, is_by_log: stand_in.is_some() })
}

/// Whether the hook has yet to act on this checkpoint's state.
fn is_news(history: &History, Standing { latest, state, .. }: Standing) -> bool {
    let Some(acted) = &history.run.conditions.alerts.acted else { return true };
    !acted.states.contains(&state) && history.get(acted.checkpoint).is_none_or(|earlier| earlier.step < latest.step)
}

/// The latest verdict, if the hook would act on it once all before it are scored.
fn unanswered<'a>(run: &'a Run, hook: &Hook) -> Option<Standing<'a>> {
    let history = &run.history;
    let standing = standing(run).filter(|one| !one.latest.superseded && hook.states.contains(&one.state))?;
    let alerts = &history.run.conditions.alerts;
    let is_unconfirmed = |notice: &Notice| {
        notice.command_due
            && run.alerting.deliveries.get(&notice.id).is_none_or(|progress| progress.confirmed_at.is_none())
    };
    (!is_over(history) && (is_news(history, standing) || alerts.outbox.iter().any(is_unconfirmed))).then_some(standing)
}

/// The highest step that the hook is waiting to have scored. Those steps come before any newer ones, or a run that
/// saves faster than it is scored would never have a settled verdict.
pub fn awaited_through(run: &Run) -> Option<u64> {
    unanswered(run, run.hook()?).map(|standing| standing.latest.step.max(run.alerting.horizon))
}

/// The latest verdict, if nothing that is still to come can change it or its best.
fn settled<'a>(run: &'a Run, folder: &Folder, now: f64) -> Option<Standing<'a>> {
    let standing = standing(run).filter(|_| run.judging.is_fresh() && run.can_score)?;
    let latest = standing.latest;
    let through = latest.step.max(run.alerting.horizon);
    let knows_its_copies = run.sources.stock.is_some() || run.keeping.stuck;
    let is_too_late = |step: u64| run.history.from_step(step + 1).len() >= SAVES_TO_CATCH_UP;
    let is_scored =
        run.first_open().is_none_or(|open| open > through) || run.alerting.log_called_at.is_some_and(is_too_late);
    // Files that were touched may be another experiment's.
    let is_checked = run.backlog.need(latest.id) != Some(Need::Check) || run.retries.is_hopeless(latest.id);
    let saved_at = run.sources.original(latest.id).map(|original| original.changed_at);
    (knows_its_copies && is_scored && is_checked && folder.is_known_through(through, saved_at, now)).then_some(standing)
}

/// Puts a notice in the outbox if one is due. It is stored together with the verdict, before anything is done.
pub fn review(run: &mut Run, folder: &Folder, now: f64) {
    run.alerting.awaits_copy = false;
    let was_withheld = std::mem::take(&mut run.history.run.conditions.alerts.is_withheld);
    let Some(hook) = folder.orders.config.hook.as_ref() else { return };
    if is_over(&run.history) {
        cancel_commands(&mut run.history);
    }
    let called = unanswered(run, hook).map(|standing| (standing.latest.step, standing.is_by_log));
    let by_log = called.filter(|&(_, is_by_log)| is_by_log);
    run.alerting.log_called_at = by_log.map(|(step, _)| run.alerting.log_called_at.unwrap_or(step));
    run.alerting.awaiting_depth_since.take_if(|_| called.is_none());
    let Some(standing) = settled(run, folder, now) else { return };
    let (id, step, state, is_by_log) = (standing.latest.id, standing.latest.step, standing.state, standing.is_by_log);
    if has_recovered(&run.history, hook, standing) {
        run.history.run.conditions.alerts.acted = None;
        cancel_commands(&mut run.history);
    }
    // With none of its checkpoints in the folder, whatever job is running there is not this run's.
    let is_there = run.sources.trainer_has_any() || folder.is_being_written(now);
    if unanswered(run, hook).is_none() || !is_there {
        return;
    }
    if run.history.run.conditions.alerts.lifeless_through >= run.history.last_save().map(|last| last.id) {
        if !was_withheld {
            tracing::warn!("{}: {WITHHELD}", run.history.run.name);
        }
        run.history.run.conditions.alerts.is_withheld = true;
        return;
    }
    if !is_by_log && waits_for_depth(run, now) {
        return;
    }
    run.alerting.awaits_copy = run.keeping.best_is_coming;
    if run.alerting.awaits_copy {
        return;
    }

    if let Some(best) = run.judging.stand_in.as_ref().and_then(|stand_in| stand_in.unscored_best)
        && let Some(loss) = run.history.logged_up_to(run.history[best].step).validation()
    {
        judging::add_title(&mut run.history, best, Title::Logged { loss });
    }
    let history = &mut run.history;
    let loss_of = |one: &CheckpointRecord| match is_by_log {
        true => history.logged_up_to(one.step).validation(),
        false => history.deciding_loss(one.id),
    };
    let preference_of = |one: &CheckpointRecord| {
        history.deciding_curve().filter(|_| !is_by_log)?.get(one.id).and_then(|loss| loss.figures.preference)
    };
    let best = history.run.best_step.and_then(|step| history.at_step(step));
    let notice = Notice {
        id: digest(&(&history.run.conditions.keeping.owner, id, state, &history.run.conditions.alerts.fired)),
        verdict: state,
        reason: history.run.reason.clone(),
        step,
        val_loss: loss_of(&history[id]).filter(|loss| loss.is_finite()),
        best_step: history.run.best_step,
        best_loss: best.and_then(loss_of),
        preference: preference_of(&history[id]).filter(|preference| preference.loss.is_finite()),
        best_preference: best.and_then(preference_of),
        share: run.judging.share(history).filter(|_| !is_by_log),
        tied_steps: run.judging.doubts.ties.iter().map(|&id| history[id].step).collect(),
        command_due: !hook.command.is_empty(),
        webhook_due: hook.webhook.is_some(),
        webhook_failures: 0,
    };
    let is_new = is_news(history, Standing { latest: &history[id], state, is_by_log });
    let saved_through = history.last_save().map_or(step, |last| last.step);
    let alerts = &mut history.run.conditions.alerts;
    if is_new {
        tracing::warn!("{}: {}, so on_verdict fires", history.run.name, state.name());
        let mut states = alerts.acted.take().map_or(Vec::new(), |acted| acted.states);
        states.push(state);
        alerts.acted = Some(Acted { states, checkpoint: id, saved_through });
        alerts.fired += 1;
        alerts.outbox.push(notice);
    }
    for notice in &alerts.outbox {
        run.alerting.deliveries.entry(notice.id.clone()).or_default().confirmed_at.get_or_insert(now);
    }
}

/// The hook waits for whole figures where they keep up with the saves. Elsewhere near ties for the best get only the
/// spare time that there is before the next save, since a verdict on part of the sample may be late already.
fn waits_for_depth(run: &mut Run, now: f64) -> bool {
    if work::worth_waiting_for(run).is_empty() {
        return false;
    }
    let (gap, waited) = (run.pace.usual_gap(), now - *run.alerting.awaiting_depth_since.get_or_insert(now));
    match gap.zip(run.pace.silence(now)).filter(|_| !run.speed.keeps_up(gap)) {
        Some((gap, since_the_save)) => waited.max(since_the_save) < SPARE_SHARE * gap,
        None => waited < gap.unwrap_or(DEPTH_PATIENCE),
    }
}

/// Keeps the hook from acting on the checkpoints that the run has so far.
pub fn mark_lifeless(history: &mut History) {
    let newest = history.all().next_back().map(|newest| newest.id);
    history.run.conditions.alerts.lifeless_through = newest;
}

/// A rerun with the same seed saves the same weights. Once it is where the run turned, there is a job to stop again.
pub fn note_rerun(run: &mut Run, id: CheckpointId) {
    let Some(hook) = run.hook() else { return };
    let is_in_a_state = |one: &CheckpointRecord| one.verdict.is_some_and(|state| hook.states.contains(&state));
    let checkpoint = &run.history[id];
    if is_in_a_state(checkpoint) && !run.history.below_step(checkpoint.step).next_back().is_some_and(is_in_a_state) {
        let alerts = &mut run.history.run.conditions.alerts;
        (alerts.acted, alerts.lifeless_through) = (None, None);
    }
}

/// Whether the run has since left the hook's states for a better one, or been resumed from before it entered them.
fn has_recovered(history: &History, hook: &Hook, Standing { latest, state, is_by_log }: Standing) -> bool {
    let Some(acted) = &history.run.conditions.alerts.acted else { return false };
    let Some(earlier) = history.get(acted.checkpoint) else { return true };
    // The log is on other text, and cannot take back what our own losses have shown.
    if is_by_log && earlier.state == CheckpointState::Evaluated {
        return false;
    }
    let is_rise = |state: State| state.alerts() || state == State::AboveBest;
    if earlier.superseded {
        // A resume from a checkpoint that had already turned has changed nothing.
        let resumed_from = history.on_curve().rfind(|kept| kept.id < earlier.id && kept.step < earlier.step);
        if resumed_from.and_then(|kept| kept.verdict).is_none_or(|then| !acted.states.contains(&then)) {
            return true;
        }
    }
    // Fewer points after a change of settings, or one low loss, can make a run that is no better look less bad.
    let says_little = matches!(state, State::Unknown | State::TooEarly)
        || is_rise(state) && acted.states.iter().copied().any(is_rise);
    (earlier.superseded || latest.step > earlier.step) && !hook.states.contains(&state) && !says_little
}

fn cancel_commands(history: &mut History) {
    let outbox = &mut history.run.conditions.alerts.outbox;
    for notice in outbox.iter_mut() {
        notice.command_due = false;
    }
    outbox.retain(|notice| notice.webhook_due);
}

/// What to send or start now. With `is_last_chance`, webhooks do not wait for their turn.
pub fn due_deliveries(run: &mut Run, mode: Mode, is_last_chance: bool, now: f64) -> Vec<(Delivery, Notice)> {
    match &run.orders {
        Some(orders) => run.alerting.hook.clone_from(&orders.config.hook),
        None => run.alerting.deliveries.values_mut().for_each(|progress| progress.confirmed_at = None),
    }
    let Some(hook) = &run.alerting.hook else {
        run.alerting.deliveries.clear();
        return Vec::new();
    };
    let mut due = Vec::new();
    let outbox = &mut run.history.run.conditions.alerts.outbox;
    for notice in outbox.iter_mut() {
        notice.webhook_due &= hook.webhook.is_some();
        notice.command_due &= !hook.command.is_empty();
        let progress = run.alerting.deliveries.entry(notice.id.clone()).or_default();
        let has_tries_left = mode == Mode::Watch || progress.posts < TRIES_FOR_ONCE;
        let is_its_turn = is_last_chance || progress.next_post <= now;
        if notice.webhook_due && has_tries_left && is_its_turn && !progress.is_posting {
            progress.is_posting = true;
            progress.posts += 1;
            due.push((Delivery::Webhook, notice.clone()));
        }
        let webhook_had_its_chance = |since: f64| {
            !notice.webhook_due || now - since >= WEBHOOK_HEAD_START || !has_tries_left && !progress.is_posting
        };
        if notice.command_due
            && !is_last_chance
            && !progress.is_executing
            && progress.confirmed_at.is_some_and(webhook_had_its_chance)
        {
            progress.is_executing = true;
            due.push((Delivery::Command, notice.clone()));
        }
    }
    outbox.retain(|notice| notice.webhook_due || notice.command_due);
    run.alerting.deliveries.retain(|id, _| outbox.iter().any(|notice| notice.id == *id));
    due
}

/// A command is done once it has been started, whatever comes of it.
pub fn note_delivery(run: &mut Run, id: &str, delivery: Delivery, failure: Option<String>, now: f64) {
    let record = &mut run.history.run;
    let outbox = &mut record.conditions.alerts.outbox;
    let (Some(notice), Some(progress)) =
        (outbox.iter_mut().find(|notice| notice.id == id), run.alerting.deliveries.get_mut(id))
    else {
        return;
    };
    match (delivery, failure) {
        (Delivery::Command, failure) => {
            notice.command_due = false;
            if let Some(failure) = failure {
                tracing::error!("{}: on_verdict failed: {failure}", record.name);
            }
        }
        (Delivery::Webhook, None) => {
            progress.is_posting = false;
            notice.webhook_due = false;
        }
        (Delivery::Webhook, Some(failure)) => {
            progress.is_posting = false;
            progress.next_post = now + WEBHOOK_WAITS[WEBHOOK_WAITS.len().min(progress.posts as usize) - 1];
            notice.webhook_failures += 1;
            notice.webhook_due = notice.webhook_failures < WEBHOOK_TRIES;
            let next = if notice.webhook_due { "it will be tried again" } else { "it has been given up" };
            tracing::error!("{}: the webhook did not take the message ({failure}); {next}", record.name);
        }
    }
    outbox.retain(|notice| notice.webhook_due || notice.command_due);
}
