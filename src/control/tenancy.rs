//! Which run has which folder and name: runs that begin, move, give way to another, and are forgotten.

use std::path::Path;

use anyhow::Result;

use super::folder::{Folder, Sight};
use super::kinship::Continuity;
use super::naming::{self, Listing};
use super::run::Run;
use super::{Controller, Effect, Look, Now, Records};
use crate::history::{Change, CheckpointKind, FinalModel, History, Leftover, RunRecord};
use crate::record::{AnyPath, RunId};

impl Controller {
    /// Does nothing for a run that is loaded, or is no longer stored.
    pub(super) fn load(&mut self, id: RunId, records: &dyn Records, now: Now) -> Result<()> {
        if self.runs.contains_key(&id) || self.dropped.iter().any(|(dropped, _)| *dropped == id) {
            return Ok(());
        }
        if let Some(stored) = records.load(id)? {
            if let Some(folder) =
                self.folders.get_mut(&stored.run.folder.0).filter(|folder| folder.sight == Sight::Resting)
            {
                folder.clear(Sight::Waking);
            }
            self.runs.insert(id, Run::new(stored.into(), now.steady));
        }
        Ok(())
    }

    /// Loads the folder's runs, and has it looked at afresh. Its earlier runs may have copies to score or to move.
    pub(super) fn wake(&mut self, path: &Path, folder: &mut Folder, records: &dyn Records, now: Now) -> Result<()> {
        for listing in self.listings(records)?.into_iter().filter(|listing| listing.folder == path) {
            self.load(listing.id, records, now)?;
        }
        folder.current = None;
        for run in self.runs.values_mut().filter(|run| run.folder() == path) {
            run.leave_folder();
            if !run.history.run.displaced {
                folder.current = Some(run.id());
            }
        }
        folder.clear(Sight::Awaited);
        self.effects.push(Effect::Look(path.to_owned(), Look::Afresh));
        Ok(())
    }

    /// Every run, as it is now and not as it was last stored.
    fn listings(&self, records: &dyn Records) -> Result<Vec<Listing>> {
        let mut all = records.listings()?;
        all.retain(|run| !self.runs.contains_key(&run.id) && self.dropped.iter().all(|(id, _)| *id != run.id));
        for run in self.runs.values() {
            all.push(Listing { id: run.id(), name: run.history.run.name.clone(), folder: run.folder().to_owned() });
        }
        Ok(all)
    }

    fn other_listings(&self, run: RunId, records: &dyn Records) -> Result<Vec<Listing>> {
        let mut others = self.listings(records)?;
        others.retain(|other| other.id != run);
        Ok(others)
    }

    /// A new run, which has not been given the folder yet.
    pub(super) fn add_run(&mut self, path: &Path, records: &dyn Records, now: Now) -> Result<RunId> {
        let (id, others) = (self.ids.run(), self.listings(records)?);
        let name = self.name_without_folder(path, &others);
        let record = RunRecord { displaced: true, ..RunRecord::new(id, name, AnyPath(path.to_owned()), now.wall) };
        self.runs.insert(id, Run::new(History::new(record), now.steady));
        Ok(id)
    }

    fn name_without_folder(&self, path: &Path, others: &[Listing]) -> String {
        let mut in_use = self.runs.values().filter(|run| run.folder() == path && !run.history.run.displaced);
        let name = match in_use.next() {
            Some(current) => current.history.run.name.clone(),
            None => naming::after_folder(path, others, self.folders.keys()),
        };
        naming::numbered(&name, others)
    }

    /// A folder always has a run, if only to show what is being waited for.
    pub(super) fn ensure_current(
        &mut self,
        path: &Path,
        folder: &mut Folder,
        records: &dyn Records,
        now: Now,
    ) -> Result<RunId> {
        if let Some(current) = folder.current {
            return Ok(current);
        }
        let id = self.add_run(path, records, now)?;
        self.hand_folder_to(id, path, folder, records)?;
        Ok(id)
    }

    /// The folder's name goes with it, so that commands, metrics and alerts follow the experiment that is running.
    pub(super) fn hand_folder_to(
        &mut self,
        id: RunId,
        path: &Path,
        folder: &mut Folder,
        records: &dyn Records,
    ) -> Result<()> {
        if folder.current == Some(id) {
            return Ok(());
        }
        let mut inherited = None;
        let mut stale_final = None;
        if let Some(outgoing) = folder.current.replace(id) {
            // The incoming run's name is not free either, until its copies have moved.
            let mut others = self.listings(records)?;
            others.retain(|other| other.id != id || self.runs[&id].history.run.conditions.keeping.folder.is_some());
            let run = self.runs.get_mut(&outgoing).expect("the current run is loaded");
            if run.history.last_save().is_some() {
                let name = naming::numbered(&run.history.run.name, &others);
                tracing::info!(
                    "{}: another experiment has taken the folder; the one before is now named {name}",
                    run.history.run.name
                );
                inherited = Some(std::mem::replace(&mut run.history.run.name, name));
                stale_final = run.history.run.conditions.lineage.final_model;
                run.displace();
            } else {
                self.drop_run(outgoing, Vec::new());
                folder.placed.retain(|_, (run, _)| *run != outgoing);
            }
        }
        let others = self.other_listings(id, records)?;
        let run = self.runs.get_mut(&id).expect("it is loaded");
        run.follow_afresh();
        let record = &mut run.history.run;
        let still_fits = !record.displaced && path.ends_with(&record.name);
        match inherited {
            Some(name) => record.name = name,
            None if still_fits => {}
            None => record.name = naming::after_folder(path, &others, self.folders.keys()),
        }
        record.displaced = false;
        if let Some(stale) = stale_final {
            record.conditions.lineage.final_model.get_or_insert(FinalModel { ends_the_run: false, ..stale });
        }
        Ok(())
    }

    /// For a run that is no longer in the folder where it was.
    pub(super) fn move_run(
        &mut self,
        id: RunId,
        path: &Path,
        folder: &mut Folder,
        records: &dyn Records,
    ) -> Result<()> {
        let run = self.runs.get_mut(&id).expect("it is loaded");
        let from = std::mem::replace(&mut run.history.run.folder, AnyPath(path.to_owned()));
        tracing::info!("{}: it has moved from {} to {}", run.history.run.name, from.display(), path.display());
        run.leave_folder();
        // An adapter's base may have moved with it.
        if let Some(base) =
            run.history.at_step(0).filter(|first| first.kind == CheckpointKind::Base).map(|base| base.id)
        {
            run.history.edit(base, |base| base.read_stamp = None);
        }
        if let Some(left) = self.folders.get_mut(&from.0) {
            left.current = None;
            left.continuity = Continuity::Unknown;
            left.clear(Sight::Waking);
        }

        let is_taken = folder.current.is_some_and(|current| self.runs[&current].history.last_save().is_some());
        if !is_taken {
            folder.continuity = Continuity::Unknown;
            return self.hand_folder_to(id, path, folder, records);
        }
        self.runs.get_mut(&id).expect("it is loaded").history.run.displaced = true;
        let name = self.name_without_folder(path, &self.other_listings(id, records)?);
        self.runs.get_mut(&id).expect("it is loaded").history.run.name = name;
        Ok(())
    }

    /// Once its copies are gone.
    pub(super) fn finish_forgetting(&mut self, id: RunId) {
        let history = &self.runs[&id].history;
        tracing::info!("{}: forgotten", history.run.name);
        // What it left beside a later experiment must not come back as a still later one.
        let leftovers = history.all().filter_map(|one| {
            Some(Leftover { fingerprint: one.fingerprint?, stamp: one.stamp, saved_at: one.saved_at })
        });
        let dismissal = history.run.displaced.then(|| Change::Dismiss(history.run.folder.clone(), leftovers.collect()));
        if let Some(folder) = self.folders.get_mut(&history.run.folder.0) {
            folder.current = None;
            folder.was_forgotten = !history.run.displaced;
            folder.clear(Sight::Waking);
        }
        self.drop_run(id, Vec::from_iter(dismissal));
    }

    fn drop_run(&mut self, id: RunId, mut last_changes: Vec<Change>) {
        self.call_off_attempts(id);
        self.runs.remove(&id);
        last_changes.push(Change::DropRun);
        self.dropped.push((id, last_changes));
    }
}
