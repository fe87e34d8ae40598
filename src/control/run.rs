//! A run that is in memory: its history, and what the planners know of it besides.

use std::path::Path;
use std::sync::Arc;

use super::alerts::Alerting;
use super::backlog::{self, Backlog, Need};
use super::folder::Folder;
use super::judging::{self, Judging};
use super::keeping::{self, Keeping};
use super::kinship::{self, Continuity, Kinship};
use super::pace::Pace;
use super::retries::Retries;
use super::sources::Sources;
use super::speed::Speed;
use super::work::Working;
use super::{Mode, Orders, Records, Sighting};
use crate::config::Hook;
use crate::history::{CheckpointKind, CheckpointState, History, SetRecord, TaskKey};
use crate::record::{CheckpointId, Facts, RunId, Stage, Start};

pub struct Run {
    pub history: History,
    /// None while its folder is not watched.
    pub orders: Option<Arc<Orders>>,
    /// The facts that its sets were last worked out from.
    facts_followed: Option<Facts>,
    /// Whether its sets are those that the orders ask for. A displaced run stays on its own.
    pub can_score: bool,
    pub sources: Sources,
    pub backlog: Backlog,
    pub retries: Retries,
    pub working: Working,
    pub judging: Judging,
    pub pace: Pace,
    pub speed: Speed,
    pub keeping: Keeping,
    pub alerting: Alerting,
    /// Checkpoints that a resume took off the curve before they were scored, and that are not counted yet.
    pub never_scored: usize,
    /// Whether an earlier branch of it has just been put back.
    pub has_changed_branch: bool,
    /// Whether it has been looked over for checkpoints that were missed, since its copies became known.
    pub has_looked_for_missed: bool,
    /// False once something has changed that touched none of its checkpoints.
    pub is_reviewed: bool,
}

impl Run {
    pub fn new(mut history: History, now: f64) -> Self {
        // Format 1 recorded no titles, and the settings may be about to change.
        if let Some(best) = history.run.best_step.and_then(|step| history.at_step(step)).map(|best| best.id) {
            judging::entitle(&mut history, best);
        }
        Self {
            history,
            orders: None,
            facts_followed: None,
            can_score: false,
            sources: Sources::default(),
            backlog: Backlog::default(),
            retries: Retries::default(),
            working: Working::default(),
            judging: Judging::default(),
            pace: Pace::default(),
            speed: Speed::default(),
            keeping: Keeping::new(now),
            alerting: Alerting::default(),
            never_scored: 0,
            has_changed_branch: false,
            has_looked_for_missed: false,
            is_reviewed: false,
        }
    }

    pub fn id(&self) -> RunId {
        self.history.run.id
    }

    pub fn folder(&self) -> &Path {
        &self.history.run.folder
    }

    pub fn hook(&self) -> Option<&Hook> {
        self.orders.as_ref()?.config.hook.as_ref()
    }

    /// Forgets what it had in its folder.
    pub fn leave_folder(&mut self) {
        for id in self.sources.with_originals() {
            self.history.touch(id);
        }
        self.sources.clear_originals();
        self.has_looked_for_missed = false;
    }

    /// Settings that were changed after its last save were probably meant for the experiment that came next.
    pub fn displace(&mut self) {
        let history = &mut self.history;
        history.run.displaced = true;
        let earlier = history.run.conditions.lineage.sets_at_last_save.clone();
        let points = |sets: &[SetRecord]| sets.first().map_or(0, |set| history.loss_count(&set.key));
        if points(&earlier) > points(history.sets()) {
            history.set_sets(earlier);
        }
        self.facts_followed = None;
    }

    /// Whether this checkpoint, found in another folder, is one of its own.
    pub fn claims(&self, sighting: &Sighting) -> bool {
        let Ok(contents) = &sighting.contents else { return false };
        let lineage = &self.history.run.conditions.lineage;
        let is_recorded = kinship::recognise(&self.history, sighting).is_some_and(|id| self.history[id].step > 0)
            || kinship::is_final_model(&self.history, sighting);
        is_recorded
            || match kinship::kinship(&self.history, &self.sources, contents, Continuity::Unknown) {
                Kinship::Proven { .. } => true,
                Kinship::Assumed { .. } => {
                    lineage.settings.is_some_and(|settings| contents.start == Start::Fresh(settings))
                }
                Kinship::Unrelated => false,
            }
    }

    /// The lowest step whose loss is still to be expected.
    pub fn first_open(&self) -> Option<u64> {
        let mut open = self.backlog.in_step_order(Need::Loss);
        open.find(|&(_, id)| !self.retries.is_hopeless(id)).map(|(step, _)| step)
    }

    /// Brings the backlog, the verdict and the best up to date with whatever has changed.
    pub fn review(&mut self, mut folder: Option<&mut Folder>, mode: Mode, records: &dyn Records, now: f64) {
        self.follow(folder.as_ref().map(|folder| &folder.orders));
        let knows_its_sources =
            folder.as_ref().is_some_and(|folder| folder.has_been_placed()) && self.sources.stock.is_some();
        if knows_its_sources && !std::mem::replace(&mut self.has_looked_for_missed, true) {
            let waiting = self.history.on_curve().filter(|one| one.state == CheckpointState::Pending);
            for id in waiting.map(|one| one.id).collect::<Vec<_>>() {
                self.history.touch(id);
            }
        }
        let mut touched = self.history.take_touched();
        if !touched.is_empty() {
            touched
                .extend(self.history.at_step(0).filter(|first| first.kind == CheckpointKind::Base).map(|base| base.id));
            self.is_reviewed = false;
        }
        for id in touched {
            self.update_path(id);
            self.update_need(id, mode);
            if let Some(folder) = folder.as_mut().filter(|_| knows_its_sources) {
                self.update_missed(id, folder);
            }
        }
        if let Some(folder) = &mut folder {
            folder.activity.skip("superseded", std::mem::take(&mut self.never_scored));
        }

        if let Some(thresholds) = self.orders.as_ref().map(|orders| orders.config.thresholds) {
            let first_open = self.first_open();
            self.is_reviewed &= !self.judging.update(&mut self.history, thresholds, first_open, records, now);
        }
        if !std::mem::replace(&mut self.is_reviewed, true) {
            if self.judging.is_fresh() {
                keeping::choose_keepable(self);
            }
            keeping::record_copies(&mut self.history, &self.sources);
        }
    }

    fn follow(&mut self, orders: Option<&Arc<Orders>>) {
        let is_same = self.orders.as_ref().map(Arc::as_ptr) == orders.map(Arc::as_ptr);
        if is_same && self.facts_followed.as_ref() == Some(&self.history.run.facts) {
            return;
        }
        if !is_same {
            self.orders = orders.cloned();
            self.retries.clear();
            self.working.drafts.clear();
        }
        self.facts_followed = Some(self.history.run.facts.clone());
        self.can_score = false;
        let history = &mut self.history;
        if let Some((orders, prepared)) = orders.and_then(|orders| Some((orders, orders.prepared()?))) {
            let sets: Vec<_> = prepared.sets.splits(&history.run.facts).iter().map(SetRecord::from).collect();
            // One that never had sets has no curve to lose.
            if !history.run.displaced
                || history.run.conditions.lineage.sets_at_last_save.is_empty() && history.set_keys().next().is_none()
            {
                if sets != history.sets() {
                    self.alerting.wait_for_all_of(history);
                }
                history.set_sets(sets.clone());
                if history.run.conditions.lineage.sets_at_last_save.is_empty() {
                    history.run.conditions.lineage.sets_at_last_save.clone_from(&sets);
                }
                let tasks = prepared.tasks.iter().map(|task| TaskKey {
                    name: task.name.clone(),
                    recipe: prepared.sets.task_key(&task.key, &history.run.facts),
                });
                history.set_tasks(tasks.collect());
                history.run.conditions.group.clone_from(&orders.config.group);
                history.run.conditions.stall_seconds = orders.config.stall_seconds;
            }
            self.can_score = sets == history.sets();
        }
        history.touch_all();
    }

    /// For a run that has just been given its folder back.
    pub fn follow_afresh(&mut self) {
        self.facts_followed = None;
    }

    /// For a checkpoint that was there under two names, and has lost the first.
    fn update_path(&mut self, id: CheckpointId) {
        let Some((checkpoint, original)) = self.history.get(id).zip(self.sources.original(id)) else { return };
        if checkpoint.path.0 != original.path {
            self.history.edit(id, |checkpoint| {
                checkpoint.path.0.clone_from(&original.path);
                checkpoint.stamp = original.stamp;
            });
        }
    }

    fn update_need(&mut self, id: CheckpointId, mode: Mode) {
        let (history, wanted) = (&self.history, self.orders.as_ref().and_then(|orders| orders.prepared()));
        let checkpoint = history.get(id);
        let need = checkpoint.zip(wanted).filter(|_| self.can_score).and_then(|(checkpoint, wanted)| {
            let need = backlog::need(history, &self.sources, wanted, checkpoint, mode)?;
            let is_wanted = !history.run.displaced || !matches!(need, Need::Sheet | Need::Tasks);
            // A sheet that is no longer wanted would hide the need that comes after it.
            let is_part_scored = history.stage(id) < Some(Stage::WHOLE);
            Some((if is_wanted { need } else { is_part_scored.then_some(Need::Deeper)? }, checkpoint.step))
        });
        self.backlog.set(id, need);
        if need.is_none() {
            self.working.forget(id);
        }
        if self.retries.get(id).is_some() {
            let source = checkpoint.and_then(|checkpoint| self.sources.source(history, checkpoint));
            self.retries.keep_if_unchanged(id, source.map(|source| source.stamp));
        }
    }

    /// Marks a checkpoint that vanished unscored, and takes back one that has returned.
    fn update_missed(&mut self, id: CheckpointId, folder: &mut Folder) {
        let Some(checkpoint) = self.history.get(id).filter(|checkpoint| !checkpoint.superseded) else { return };
        if !matches!(checkpoint.state, CheckpointState::Pending | CheckpointState::Missed) {
            return;
        }
        let is_there = self.sources.source(&self.history, checkpoint).is_some() || self.working.busy.contains(&id);
        let state = match checkpoint.state {
            _ if is_there => CheckpointState::Pending,
            CheckpointState::Pending if folder.is_rewriting(checkpoint) || self.keeping.is_copying(id) => {
                self.has_looked_for_missed = false;
                return;
            }
            CheckpointState::Pending => {
                tracing::warn!(
                    "{} step {}: missed, since it was gone before it could be scored",
                    self.history.run.name,
                    checkpoint.step
                );
                folder.activity.skip("vanished", 1);
                CheckpointState::Missed
            }
            state => state,
        };
        self.history.edit(id, |checkpoint| checkpoint.state = state);
    }
}
