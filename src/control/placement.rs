//! Giving each arrival in a folder to its run: one that is there, one that has moved there, or a new one.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::folder::{Arrival, Folder, Sight};
use super::kinship::{self, Continuity, Kinship, LogEvidence};
use super::reconcile::{self, Joining};
use super::run::Run;
use super::{Contents, Controller, Effect, Log, Look, Now, Records, Sighting, alerts, keeping, patience};
use crate::history::{CheckpointKind, CheckpointRecord, Leftover};
use crate::record::{CheckpointId, RunId, Series};

/// Seconds between tries at arrivals that are being waited for.
const RETRY: f64 = 0.25;

/// The database is searched for the logs of at most this many arrivals at a time.
const MAX_SEARCHES: usize = 8;

/// What has been done with the arrivals of one look.
struct Batch {
    first_id: CheckpointId,
    /// The runs that gained a save, in the order of their lowest.
    gainers: Vec<RunId>,
}

impl Controller {
    /// The folder is taken out of the controller meanwhile. Whatever has to wait stays among its arrivals.
    pub(super) fn place(&mut self, path: &Path, folder: &mut Folder, records: &dyn Records, now: Now) -> Result<()> {
        folder.placing.due = Some(now.steady + RETRY * (1.0 + folder.arrivals.len() as f64 / 100.0));
        loop {
            let ready = ready_arrivals(folder, now.steady, self);
            self.load_relatives(folder, &ready, records, now)?;
            if self.ask_for_hashes(path, folder, &ready) {
                return Ok(());
            }
            self.place_known(path, folder, &ready);
            match self.take_in_moved_run(path, folder, &ready, records)? {
                Some(true) => {}
                Some(false) => break,
                None => return Ok(()),
            }
        }
        self.follow_returned_run(path, folder, records)?;

        let dismissed = if folder.arrivals.is_empty() { Vec::new() } else { records.dismissed(path)? };
        let mut batch = Batch { first_id: self.ids.next_checkpoint(), gainers: Vec::new() };
        let (finals, saves): (Vec<_>, Vec<_>) =
            ready_arrivals(folder, now.steady, self).into_iter().partition(|at| folder.arrivals[at].sighting.is_final);
        for at in saves {
            let sighting = &folder.arrivals[&at].sighting;
            let Ok(contents) = &sighting.contents else { continue };
            let found =
                Leftover { fingerprint: contents.fingerprint, stamp: sighting.stamp, saved_at: sighting.saved_at };
            if dismissed.iter().any(|leftover| leftover.is_same_as(&found)) {
                folder.arrivals.remove(&at);
            } else {
                self.place_save(path, folder, &at, &mut batch, records, now)?;
            }
        }
        // Of two experiments found together, the one at the lower steps is the later: the other would have overwritten it.
        if let Some(&claimant) = batch.gainers.first() {
            self.hand_folder_to(claimant, path, folder, records)?;
            folder.continuity = Continuity::Unbroken;
        }
        let current = self.ensure_current(path, folder, records, now)?;
        for at in finals {
            self.place_final(path, folder, &at, !batch.gainers.is_empty());
        }
        self.place_unreadable(folder, current, now);

        let run = self.runs.get_mut(&current).expect("the current run is loaded");
        reconcile::add_base(&mut run.history, &mut self.ids);
        if folder.sight == Sight::First {
            run.alerting.wait_for_all_of(&run.history);
            if std::mem::take(&mut folder.was_forgotten) || keeping::was_left_long_ago(run, now.steady) {
                alerts::mark_lifeless(&mut run.history);
            }
        } else if !batch.gainers.is_empty() {
            run.pace.note_save(now.steady);
        }
        if folder.continuity == Continuity::Unknown && run.sources.trainer_has_any() {
            folder.continuity = Continuity::Unbroken;
        }
        folder.sight = Sight::Following;
        folder.placing.has_left.clear();
        if folder.arrivals.is_empty() {
            folder.placing.due = None;
        }
        // What was left of that branch, and has not changed, may belong on the curve again.
        if std::mem::take(&mut run.has_changed_branch) {
            folder.clear(Sight::Waking);
        }
        Ok(())
    }

    /// The loaded runs of a folder, its current one first.
    fn runs_at<'a>(&'a self, path: &'a Path, folder: &Folder) -> impl Iterator<Item = &'a Run> {
        let current = folder.current;
        let others = self.runs.values().filter(move |run| Some(run.id()) != current && run.folder() == path);
        current.map(|id| &self.runs[&id]).into_iter().chain(others)
    }

    /// Whether there is no need to look further than the current run for these weights.
    fn plainly_continues(&self, folder: &Folder, contents: &Contents) -> bool {
        let Some(run) = folder.current.map(|id| &self.runs[&id]) else { return false };
        match kinship::kinship(&run.history, &run.sources, contents, folder.continuity) {
            Kinship::Proven { .. } => true,
            Kinship::Assumed { .. } => run.sources.trainer_has_any() && run.history.last_save().is_some(),
            Kinship::Unrelated => false,
        }
    }

    /// Loads every stored run that an arrival might belong to.
    fn load_relatives(&mut self, folder: &Folder, ready: &[PathBuf], records: &dyn Records, now: Now) -> Result<()> {
        let (mut relatives, mut searched) = (BTreeSet::new(), Vec::new());
        for sighting in ready.iter().map(|at| &folder.arrivals[at].sighting) {
            let Ok(contents) = &sighting.contents else { continue };
            if folder.current.is_some_and(|id| kinship::recognise(&self.runs[&id].history, sighting).is_some()) {
                continue;
            }
            relatives.extend(records.runs_with_weights(contents.fingerprint, sighting.stamp)?);
            let clue = (contents.log.first().filter(|_| contents.log_is_whole).copied(), contents.start.settings());
            if searched.len() < MAX_SEARCHES && !searched.contains(&clue) && !self.plainly_continues(folder, contents) {
                relatives.extend(records.runs_that_began(clue.0, clue.1)?);
                searched.push(clue);
            }
        }
        for id in relatives {
            self.load(id, records, now)?;
        }
        Ok(())
    }

    /// Returns whether any arrival has to wait for the hash of its weights.
    fn ask_for_hashes(&mut self, path: &Path, folder: &mut Folder, ready: &[PathBuf]) -> bool {
        let needs_hash = |sighting: &Sighting| {
            let is_a_relative = |run: &&Run| run.folder() == path || !sighting.is_final;
            self.runs.values().filter(is_a_relative).any(|run| kinship::hangs_on_hash(&run.history, sighting))
                && self.runs_at(path, folder).all(|run| kinship::recognise(&run.history, sighting).is_none())
        };
        let waiting: Vec<_> = ready.iter().filter(|at| needs_hash(&folder.arrivals[*at].sighting)).collect();
        let mut unasked = Vec::new();
        for &at in &waiting {
            let arrival = folder.arrivals.get_mut(at).expect("it is an arrival");
            if !std::mem::replace(&mut arrival.hashing, true) {
                unasked.push(at.clone());
            }
        }
        if !unasked.is_empty() {
            self.effects.push(Effect::Look(path.to_owned(), Look::Hashing(unasked)));
        }
        !waiting.is_empty()
    }

    fn place_known(&mut self, path: &Path, folder: &mut Folder, ready: &[PathBuf]) {
        for at in ready {
            let arrival = &folder.arrivals[at];
            let Ok(contents) = &arrival.sighting.contents else { continue };
            let known = self.runs_at(path, folder).filter_map(|run| {
                let id = kinship::recognise(&run.history, &arrival.sighting)?;
                Some((run.history[id].superseded, run.id(), id))
            });
            let Some((_, run, id)) = known.min_by_key(|(superseded, ..)| *superseded) else {
                self.place_lone_final(path, folder, at);
                continue;
            };
            if reconcile::welcome_back(self.runs.get_mut(&run).expect("it is loaded"), id, arrival, contents) {
                if !arrival.sighting.is_final {
                    folder.placing.returned.insert(run);
                }
                folder.arrivals.remove(at);
                folder.placed.insert(at.clone(), (run, id));
            }
        }
    }

    /// A final model is no new experiment for having lost its checkpoints, or for being put back before them.
    fn place_lone_final(&self, path: &Path, folder: &mut Folder, at: &Path) {
        let sighting = &folder.arrivals[at].sighting;
        let is_its_run = |run: &&Run| !sighting.is_final && kinship::is_final_model(&run.history, sighting);
        let Some(run) = self.runs_at(path, folder).find(is_its_run).map(Run::id) else { return };
        folder.placing.returned.insert(run);
        folder.arrivals.remove(at);
    }

    /// Returns whether a run of another folder has moved here; none while it is not known if it is still there too.
    fn take_in_moved_run(
        &mut self,
        path: &Path,
        folder: &mut Folder,
        ready: &[PathBuf],
        records: &dyn Records,
    ) -> Result<Option<bool>> {
        let is_unexplained = |sighting: &&Sighting| {
            let Ok(contents) = &sighting.contents else { return false };
            let is_proven = |run: &Run| kinship::compare_logs(&run.history, contents) == LogEvidence::Agrees;
            let is_beside_its_run = sighting.is_final && !folder.placed.is_empty();
            !is_beside_its_run
                && !self.plainly_continues(folder, contents)
                && !self.runs_at(path, folder).any(is_proven)
        };
        let arrivals = ready.iter().filter_map(|at| folder.arrivals.get(at));
        let unexplained: Vec<_> = arrivals.map(|arrival| &arrival.sighting).filter(is_unexplained).collect();
        let mut claims = Vec::new();
        for run in self.runs.values().filter(|run| run.folder() != path && !run.history.run.forgetting) {
            let claimed = unexplained.iter().filter(|sighting| run.claims(sighting)).count();
            let shared_ending = run.folder().iter().rev().zip(path.iter().rev()).take_while(|(a, b)| a == b).count();
            if claimed > 0 {
                // The first to move in takes the folder, so the experiment that had it last goes first.
                let seniority = run.history.run.displaced.then_some(Reverse(run.id()));
                claims.push(((seniority, Reverse((claimed, shared_ending))), run.id(), run.folder().to_owned()));
            }
        }
        claims.sort();
        for (_, run, other) in claims {
            match folder.placing.has_left.get(&run) {
                Some((asked_at, Some(true))) if *asked_at == other => {
                    self.move_run(run, path, folder, records)?;
                    return Ok(Some(true));
                }
                Some((asked_at, Some(false))) if *asked_at == other => {}
                Some((asked_at, None)) if *asked_at == other => return Ok(None),
                _ => {
                    folder.placing.has_left.insert(run, (other.clone(), None));
                    self.effects.push(Effect::LookElsewhere { folder: path.to_owned(), run, other });
                    return Ok(None);
                }
            }
        }
        Ok(Some(false))
    }

    /// Gives the folder to a run whose checkpoints have come back, if its current one has none there.
    fn follow_returned_run(&mut self, path: &Path, folder: &mut Folder, records: &dyn Records) -> Result<()> {
        let returned = std::mem::take(&mut folder.placing.returned);
        if folder.current.is_some_and(|current| self.runs[&current].sources.trainer_has_any()) {
            return Ok(());
        }
        let is_replaced = matches!(folder.continuity, Continuity::Replaced | Continuity::Deleted);
        let has_returned = |run: &&Run| returned.contains(&run.id()) || is_replaced && run.sources.trainer_has_any();
        let present = self.runs_at(path, folder).filter(has_returned);
        if let Some(run) = present.max_by_key(|run| (!run.history.run.displaced, run.id())) {
            self.hand_folder_to(run.id(), path, folder, records)?;
            folder.continuity = Continuity::Unbroken;
        }
        Ok(())
    }

    fn place_save(
        &mut self,
        path: &Path,
        folder: &mut Folder,
        at: &Path,
        batch: &mut Batch,
        records: &dyn Records,
        now: Now,
    ) -> Result<()> {
        let arrival = &folder.arrivals[at];
        let Ok(mut contents) = arrival.sighting.contents.clone() else { return Ok(()) };
        if self.runs_at(path, folder).any(|run| kinship::has_stale_log(&run.history, &contents)) {
            if now.steady - arrival.changed_at < patience::with_stale_log(contents.model_bytes, self.mode) {
                return Ok(());
            }
            contents.log = Log::default();
        }
        let arrival = folder.arrivals.remove(at).expect("it is an arrival");
        for run in batch.gainers.iter().chain(&folder.current) {
            let run = self.runs.get_mut(run).expect("it is loaded");
            if let Some(id) =
                kinship::recognise(&run.history, &arrival.sighting).filter(|&id| !run.history[id].superseded)
            {
                reconcile::welcome_back(run, id, &arrival, &contents);
                folder.placed.insert(at.to_owned(), (run.id(), id));
                return Ok(());
            }
            if is_export(run, &arrival.sighting, &contents) {
                tracing::info!("{}: {} is taken for an export, and is not scored", run.history.run.name, at.display());
                return Ok(());
            }
        }

        let (run, rewinds_to, doubted) = match self.closest_kin(path, folder, &contents, batch) {
            Some((run, Kinship::Proven { rewinds_to })) => (run, rewinds_to, false),
            Some((run, Kinship::Assumed { rewinds_to, doubted })) => (run, rewinds_to, doubted),
            Some((_, Kinship::Unrelated)) | None => (self.add_run(path, records, now)?, None, false),
        };
        let joining = Joining { rewinds_to, doubted, found_with: batch.first_id };
        let twin = self.twin_acted_on(&arrival.sighting).cloned();
        let loaded = self.runs.get_mut(&run).expect("it is loaded");
        let id = reconcile::add_save(loaded, &arrival, &contents, joining, &mut self.ids);
        if twin.is_some_and(|twin| !loaded.pace.note_repeat(&twin, arrival.sighting.saved_at)) {
            alerts::mark_lifeless(&mut loaded.history);
        }
        folder.placed.insert(at.to_owned(), (run, id));
        if !batch.gainers.contains(&run) {
            batch.gainers.push(run);
        }
        Ok(())
    }

    /// The same checkpoint in a run for which the hook has fired, as when that run's folder is being backed up.
    fn twin_acted_on(&self, sighting: &Sighting) -> Option<&CheckpointRecord> {
        let mut histories = self.runs.values().map(|run| &run.history);
        histories.find_map(|history| {
            history.run.conditions.alerts.acted.as_ref()?;
            history.get(kinship::recognise(history, sighting)?)
        })
    }

    /// A run that the checkpoint's log proves; else the one that is saving now; else one that it follows on from.
    fn closest_kin(
        &self,
        path: &Path,
        folder: &Folder,
        contents: &Contents,
        batch: &Batch,
    ) -> Option<(RunId, Kinship)> {
        let gainers = batch.gainers.iter().map(|id| &self.runs[id]);
        let mut assumed = None;
        for run in gainers.chain(self.runs_at(path, folder)) {
            let continuity = if batch.gainers.contains(&run.id()) {
                Continuity::Unbroken
            } else if folder.current == Some(run.id()) {
                folder.continuity
            } else if run.history.run.displaced {
                Continuity::Displaced
            } else {
                Continuity::Unknown
            };
            let is_empty = run.history.last_save().is_none();
            match kinship::kinship(&run.history, &run.sources, contents, continuity) {
                proven @ Kinship::Proven { .. } => return Some((run.id(), proven)),
                Kinship::Unrelated => {}
                _ if assumed.is_some_and(|(_, _, was_empty): (_, _, bool)| !was_empty) => {}
                kinship => assumed = Some((run.id(), kinship, is_empty)),
            }
        }
        assumed.map(|(run, kinship, _)| (run, kinship))
    }

    /// `with_saves` says that new checkpoints were found in the same look.
    fn place_final(&mut self, path: &Path, folder: &mut Folder, at: &Path, with_saves: bool) {
        let arrival = &folder.arrivals[at];
        let (Ok(contents), Some(current)) = (&arrival.sighting.contents, folder.current) else { return };
        let is_recorded = |run: &Run| {
            run.history
                .run
                .conditions
                .lineage
                .final_model
                .is_some_and(|model| model.fingerprint == Some(contents.fingerprint))
        };
        if self.runs_at(path, folder).any(is_recorded) {
            folder.arrivals.remove(at);
            return;
        }
        let run = self.runs.get_mut(&current).expect("the current run is loaded");
        let is_still_saving =
            folder.arrivals.values().any(|other| !other.sighting.is_final && other.sighting.contents.is_ok());
        let Some(last_save) = run.history.last_save().filter(|_| !is_still_saving) else { return };
        // Nothing in a final model says which experiment left it, so where it was not seen to come last, its time must.
        let is_older = (with_saves || folder.sight == Sight::First) && arrival.sighting.saved_at < last_save.saved_at;
        if let Some(id) = reconcile::add_final(run, arrival, contents, is_older, &mut self.ids) {
            folder.placed.insert(at.to_owned(), (current, id));
        }
        folder.arrivals.remove(at);
    }

    /// Those with no step, or at one that has results, stay among the arrivals as the folder's problem.
    fn place_unreadable(&mut self, folder: &mut Folder, current: RunId, now: Now) {
        let run = self.runs.get_mut(&current).expect("the current run is loaded");
        folder.arrivals.retain(|at, arrival| {
            let is_given_up = arrival.sighting.contents.is_err() && arrival.awaited(now.steady, self.mode).is_none();
            let step = arrival.sighting.named_step.filter(|_| is_given_up);
            let id = step.and_then(|step| reconcile::add_unreadable(run, arrival, step, &mut self.ids));
            folder.placed.extend(id.map(|id| (at.clone(), (current, id))));
            id.is_none()
        });
    }
}

/// In step order. At one step, the trainer's own checkpoint comes before an export of it.
fn ready_arrivals(folder: &Folder, now: f64, controller: &Controller) -> Vec<PathBuf> {
    let is_ready = |arrival: &&Arrival| arrival.awaited(now, controller.mode).is_none();
    let mut ready: Vec<_> = folder.arrivals.values().filter(is_ready).map(|arrival| &arrival.sighting).collect();
    let mut sizes = BTreeMap::<Series, usize>::new();
    for sighting in &ready {
        *sizes.entry(sighting.series).or_default() += 1;
    }
    ready.sort_by_key(|sighting| (sighting.step().unwrap_or(u64::MAX), Reverse(sizes[&sighting.series])));
    ready.into_iter().map(|sighting| sighting.path.clone()).collect()
}

/// Whether it is a model that someone made from one of the run's checkpoints, and named otherwise than the trainer does.
fn is_export(run: &Run, sighting: &Sighting, contents: &Contents) -> bool {
    let history = &run.history;
    let mut saves = run.sources.with_originals().rev().filter(|&id| history[id].kind == CheckpointKind::Numbered);
    let Some(latest) = saves.next().and_then(|id| run.sources.original(id)) else { return false };
    let is_of_a_recorded_step =
        contents.step.is_none_or(|step| history.at_step(step).is_some_and(|known| known.is_known_save()));
    let has_own_log = !matches!(kinship::compare_logs(history, contents), LogEvidence::Silent | LogEvidence::Agrees);
    latest.series != sighting.series && is_of_a_recorded_step && !has_own_log
}
