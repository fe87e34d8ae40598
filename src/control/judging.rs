//! Applying the verdict's rule to a run's history, and naming its best.

use super::Records;
use super::deepening::Doubts;
use super::differences::Differences;
use super::trainer_verdict::{self, Lag, LogJudge, StandIn};
use crate::config::Thresholds;
use crate::history::{CheckpointKind, CheckpointRecord, CheckpointState, History, Loss, NOTHING_SCORED, SetKey, Title};
use crate::record::{CheckpointId, Objective, Protocol, Quantity, State, TRAIN, percent_scored};
use crate::verdict::{Judge, Point, Sampling, Verdict};

/// A result that falls into a gap has all later verdicts worked out again. For more than this many, that is done at
/// intervals in proportion to their number, so that the whole of a long backlog takes time in proportion to its length.
const JUDGED_AT_ONCE: usize = 200;
const SECONDS_A_CHECKPOINT: f64 = 0.001;

/// The trainer's log must put its best this far below ours before it is believed.
const LOG_ADVANTAGE: f64 = 0.02;

#[derive(Default)]
pub struct Judging {
    /// The rule as it stands after the checkpoints below which nothing is left to score.
    settled: Option<Progress>,
    differences: Differences,
    lag: Lag,
    is_lagging: bool,
    is_stale: bool,
    judged_at: f64,
    /// The highest checkpoint that has a verdict.
    pub latest: Option<CheckpointId>,
    /// The best of those that were scored. The run's `best_step` may be one that only the trainer's log knows.
    pub best: Option<CheckpointId>,
    pub doubts: Doubts,
    /// While the run's verdict is the trainer's log's, and not that of `latest`.
    pub stand_in: Option<StandIn>,
}

/// All but the losses that a verdict rests on.
#[derive(Clone, PartialEq)]
struct Basis {
    thresholds: Thresholds,
    objective: Objective,
    quantity: Quantity,
    curves: [Option<(SetKey, Option<Protocol>)>; 2],
    /// After a change of settings, the fuller curve from before it and how many more points that has.
    earlier: Option<(SetKey, usize)>,
}

#[derive(Clone)]
struct Progress {
    basis: Basis,
    /// The lowest step that has not been taken.
    next_step: u64,
    ours: Judge,
    last: Option<(CheckpointId, Verdict)>,
    /// Whether any point had a validation loss, and a training loss.
    has_losses: [bool; 2],
    /// How many points there were, an adapter's base aside.
    saves: usize,
    theirs: LogJudge,
}

impl Judging {
    /// Whether the verdict reflects all that is recorded.
    pub fn is_fresh(&self) -> bool {
        self.settled.is_some() && !self.is_stale
    }

    /// `first_open` is the lowest step that is still to be scored. Returns whether the verdict was worked out again.
    pub fn update(
        &mut self,
        history: &mut History,
        thresholds: Thresholds,
        first_open: Option<u64>,
        records: &dyn Records,
        now: f64,
    ) -> bool {
        if let Some(changed) = history.take_earliest_changed_step() {
            self.is_stale = true;
            self.settled.take_if(|settled| changed < settled.next_step);
        }
        let is_lagging = self.lag.is_long(history, now);
        self.is_stale |= std::mem::replace(&mut self.is_lagging, is_lagging) != is_lagging;
        if self.is_fresh() && self.settled.as_ref().is_some_and(|settled| settled.basis.thresholds == thresholds) {
            return false;
        }
        let to_judge = history.from_step(self.settled.as_ref().map_or(0, |settled| settled.next_step)).len();
        let is_too_soon = now < self.judged_at + SECONDS_A_CHECKPOINT * to_judge as f64;
        if to_judge > JUDGED_AT_ONCE && first_open.is_some() && is_too_soon {
            return false;
        }

        let basis = Basis::new(history, thresholds);
        let mut settled = match self.settled.take() {
            Some(settled) if settled.basis == basis => settled,
            _ => Progress::new(history, basis),
        };
        self.advance(&mut settled, history, first_open, records);
        if first_open.is_some_and(|step| history.from_step(step).any(|checkpoint| is_point(history, checkpoint))) {
            let mut rest = settled.clone();
            self.advance(&mut rest, history, None, records);
            self.conclude(&rest, history, records);
        } else {
            let unjudged = history.from_step(settled.next_step).filter(|checkpoint| checkpoint.verdict.is_some());
            for id in unjudged.map(|checkpoint| checkpoint.id).collect::<Vec<_>>() {
                history.edit(id, |checkpoint| checkpoint.verdict = None);
            }
            self.conclude(&settled, history, records);
        }
        self.settled = Some(settled);
        self.is_stale = false;
        self.judged_at = now;
        true
    }

    /// Judges the checkpoints from where `progress` stands up to, but not including, the step `end`.
    fn advance(&mut self, progress: &mut Progress, history: &mut History, end: Option<u64>, records: &dyn Records) {
        let (val, train) = (history.deciding_curve(), history.training_curve());
        let mut states = Vec::new();
        for checkpoint in history.from_step(progress.next_step).take_while(|one| end.is_none_or(|end| one.step < end)) {
            progress.next_step = checkpoint.step + 1;
            if !val.map_or(checkpoint.state != CheckpointState::Pending, |curve| curve.get(checkpoint.id).is_some()) {
                states.push((checkpoint.id, None));
                continue;
            }
            let logged = history.logged_up_to(checkpoint.step);
            let ours = |curve: crate::history::Curve| curve.get(checkpoint.id).map(Loss::deciding);
            let point = Point {
                step: checkpoint.step,
                train: train.map_or(logged.train_loss, ours),
                val: val.map_or(logged.validation(), ours),
            };
            let mut sampling = |a: u64, b: u64| match (val, history.at_step(a).zip(history.at_step(b))) {
                (Some(curve), Some((a, b))) => self.differences.sampling(history, curve, [a.id, b.id], records),
                _ => Sampling::default(),
            };
            let ours = progress.ours.next(point, &mut sampling);
            progress.has_losses[0] |= point.val.is_some();
            progress.has_losses[1] |= point.train.is_some();
            progress.saves += usize::from(checkpoint.kind != CheckpointKind::Base);
            progress.theirs.advance(history, checkpoint.step);
            let verdict = progress.overrule(history, &ours, checkpoint.step).unwrap_or(ours);
            states.push((checkpoint.id, Some(verdict.state)));
            progress.last = Some((checkpoint.id, verdict));
        }
        for (id, state) in states {
            if history[id].verdict != state {
                history.edit(id, |checkpoint| checkpoint.verdict = state);
            }
        }
    }

    fn conclude(&mut self, progress: &Progress, history: &mut History, records: &dyn Records) {
        self.latest = progress.last.as_ref().map(|(id, _)| *id);
        self.best = progress.ours.best_step().and_then(|step| history.at_step(step)).map(|best| best.id);
        let ours = progress.last.as_ref().map(|(_, verdict)| verdict);
        self.doubts = Doubts::default();
        if let Some(best) = self.best {
            entitle(history, best);
            self.doubts = Doubts::about(best, history, &mut self.differences, records);
            self.doubts.alert = self.latest.filter(|_| ours.is_some_and(|ours| ours.is_in_doubt));
        }
        let may_stand_in = self.is_lagging && progress.basis.is_logged();
        self.stand_in =
            may_stand_in.then(|| trainer_verdict::stand_in(history, progress.theirs.clone(), ours)).flatten();
        history.run.conditions.log_stands_in = self.stand_in.is_some();
        let Some(last) = self.stand_in.as_ref().map(|stand_in| &stand_in.verdict).or(ours) else {
            history.run.verdict = State::Unknown;
            history.run.reason = NOTHING_SCORED.into();
            history.run.best_step = None;
            return;
        };
        let source = match (&progress.basis.curves, progress.has_losses) {
            _ if self.stand_in.is_some() || progress.ours.caveat().is_some() => None,
            ([None, _], [true, _]) if last.state == State::Unknown => None,
            ([None, _], [false, _]) => Some("the trainer logs none, so give --val"),
            ([None, _], _) => Some("with no --val, this rests on the trainer's logged losses"),
            ([_, None], [_, false]) => {
                Some("the trainer logs no training loss, so give --train to tell overfitting from other rises")
            }
            ([_, None], _) => Some("with no --train, the trainer's logged training loss stands in"),
            _ => None,
        };
        let hidden = history.run.facts.hides_overfitting.as_deref().filter(|_| !last.state.alerts());
        let share = self.share(history).filter(|&share| share < 1.0 && self.stand_in.is_none());
        let share = share.map(|share| format!("this is on {} of the sample so far", percent_scored(share)));
        let parts: Vec<_> =
            [Some(last.reason.as_str()), share.as_deref(), source, hidden].into_iter().flatten().collect();
        history.run.reason = parts.join("; ");
        history.run.verdict = last.state;
        history.run.best_step = last.best_step;
    }

    /// How much of the sample the latest checkpoint and the best have both been scored on.
    pub fn share(&self, history: &History) -> Option<f64> {
        let curve = history.deciding_curve()?;
        let losses = [self.latest, self.best].into_iter().flatten().filter_map(|id| curve.get(id));
        losses.map(|loss| loss.figures.share).reduce(f64::min)
    }
}

impl Basis {
    fn new(history: &History, thresholds: Thresholds) -> Self {
        let curves = [history.deciding_curve(), history.training_curve()];
        let is_retired = |key: &&SetKey| key.name != TRAIN && history.sets().iter().all(|set| set.key != **key);
        let fullest = history.set_keys().filter(is_retired).max_by_key(|key| history.loss_count(key));
        let earlier = fullest.zip(curves[0]).and_then(|(fullest, present)| {
            let missing = history.loss_count(fullest).saturating_sub(history.loss_count(&present.set.key));
            (missing > 0).then(|| (fullest.clone(), missing))
        });
        let curves = curves.map(|curve| curve.map(|curve| (curve.set.key.clone(), curve.protocol)));
        let (objective, quantity) = (history.run.facts.objective.clone(), history.deciding_quantity());
        Self { thresholds, objective, quantity, curves, earlier }
    }

    /// Whether the trainer's validation losses are of the kind that decides.
    fn is_logged(&self) -> bool {
        self.objective.logs(self.quantity)
    }
}

impl Progress {
    fn new(history: &History, basis: Basis) -> Self {
        let mut ours =
            Judge::new(basis.thresholds, basis.curves[1].is_some()).of(basis.quantity).under(&basis.objective);
        if let Some((key, missing)) = &basis.earlier {
            let losses = history.on_curve().filter_map(|checkpoint| history.loss(key, checkpoint.id));
            let is_alike = |loss: &&Loss| loss.figures.preference.is_some() == (basis.quantity == Quantity::Preference);
            let losses: Vec<_> = losses.filter(is_alike).map(Loss::deciding).filter(|loss| loss.is_finite()).collect();
            ours.recall(&losses, *missing);
        }
        let theirs = LogJudge::new(basis.thresholds, basis.quantity);
        Self { basis, next_step: 0, ours, last: None, has_losses: [false; 2], saves: 0, theirs }
    }

    /// The log's verdict in place of ours, if the run was clearly at its best where we have nothing to score.
    fn overrule(&self, history: &History, ours: &Verdict, step: u64) -> Option<Verdict> {
        let (_, theirs) = self.theirs.last.as_ref().filter(|_| self.basis.is_logged())?;
        let (our_best, their_best) = (ours.best_step?, theirs.best_step?);
        let logged_at = |step: u64| history.log().range(..=step).rev().find_map(|(_, entry)| entry.validation());
        let is_clearly_better = || Some(logged_at(our_best)? > (1.0 + LOG_ADVANTAGE) * logged_at(their_best)?);
        // Our text may not be the trainer's, and on it the run may be doing well.
        let is_still_improving = our_best == step && self.saves > 1;
        if !theirs.state.alerts()
            || is_still_improving
            || !was_never_scored(history, their_best, step)
            || !is_clearly_better()?
        {
            return None;
        }
        let reason =
            format!("by the trainer's log, since step {their_best} was not there to be scored, {}", theirs.reason);
        let state = if ours.state == State::Diverged { ours.state } else { theirs.state };
        Some(Verdict { state, reason, best_step: Some(their_best), is_in_doubt: false })
    }
}

fn is_point(history: &History, checkpoint: &CheckpointRecord) -> bool {
    match history.sets().first().filter(|set| set.key.name != TRAIN) {
        Some(set) => history.loss(&set.key, checkpoint.id).is_some(),
        None => checkpoint.state != CheckpointState::Pending,
    }
}

/// Whether the trainer saved at or near this step, and that checkpoint was lost to us. Only the saves up to
/// `judged` count, so that a later one cannot alter an earlier verdict.
fn was_never_scored(history: &History, step: u64, judged: u64) -> bool {
    if let Some(checkpoint) = history.at_step(step) {
        return checkpoint.state == CheckpointState::Missed;
    }
    let below = history.below_step(step).next_back().filter(|below| below.kind != CheckpointKind::Base);
    let (Some(below), Some(above)) = (below, history.from_step(step).next()) else { return step > 0 };
    history.spacing_through(judged).is_some_and(|spacing| 2 * (above.step - below.step) > 3 * spacing)
}

/// Records that a checkpoint is named best on the run's present measure.
pub fn entitle(history: &mut History, id: CheckpointId) {
    let title = match (history.deciding_curve(), history.deciding_loss(id)) {
        (_, None) => return,
        (None, Some(loss)) => Title::Logged { loss },
        (Some(curve), Some(_)) => match (curve.protocol.unwrap_or_default(), curve.get(id)) {
            (protocol, Some(loss)) if loss.part.is_some() => Title::Leading { protocol },
            (protocol, _) => Title::Scored { protocol },
        },
    };
    add_title(history, id, title);
}

pub fn add_title(history: &mut History, id: CheckpointId, title: Title) {
    let is_outdated = |earlier: &Title| matches!((earlier, &title), (Title::Logged { .. }, Title::Logged { .. }));
    if !history[id].titles.contains(&title) {
        let mut titles: Vec<_> = history[id].titles.iter().filter(|earlier| !is_outdated(earlier)).cloned().collect();
        titles.push(title);
        history.edit(id, |checkpoint| checkpoint.titles = titles);
    }
}

/// Whether `rival` is of the same experiment as `former`, and better on every measure on which that was named best.
pub fn is_beaten(history: &History, former: &CheckpointRecord, rival: &CheckpointRecord) -> bool {
    let is_better = |theirs: Option<f64>, ours: Option<f64>| match (theirs, ours) {
        (Some(theirs), Some(ours)) => theirs < ours || rival.content.is_some() && rival.content == former.content,
        _ => false,
    };
    let is_lost_on = |protocol: Protocol, counts: fn(&&Loss) -> bool| {
        history.set_keys().any(|key| {
            let loss = |id| history.loss(key, id).filter(|loss| loss.protocol == protocol).filter(counts);
            is_better(loss(rival.id).map(Loss::deciding), loss(former.id).map(Loss::deciding))
        })
    };
    let is_lost = |title: &Title| match title {
        Title::Scored { protocol } => is_lost_on(*protocol, |loss| loss.part.is_none()),
        Title::Leading { protocol } => is_lost_on(*protocol, |_| true),
        Title::Logged { loss } => {
            !rival.superseded && is_better(history.logged_up_to(rival.step).validation(), Some(*loss))
        }
        Title::Unexplained => false,
    };
    !history.run.conditions.lineage.is_in_doubt(former.id, rival.id) && former.titles.iter().all(is_lost)
}
