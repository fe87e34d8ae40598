//! Where a simulated daemon's records go: the real database, or a model of it that is a thousand times as quick.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use stepwatch::control::{Listing, Records};
use stepwatch::history::{Change, Leftover, SampleRecord, SetKey, Stored};
use stepwatch::record::*;
use stepwatch::store::Store;

#[derive(Default)]
struct Tables {
    runs: BTreeMap<RunId, Stored>,
    samples: BTreeMap<(RunId, SampleKey), Sample>,
    slices: BTreeMap<(CheckpointId, SetKey), Sliced>,
    dismissed: Vec<(PathBuf, Leftover)>,
}

/// With a real database, that is what answers, and the model is held to it.
#[derive(Default)]
pub struct Database {
    tables: RefCell<Tables>,
    real: Option<(Store, tempfile::TempDir)>,
    pub is_full: Cell<bool>,
    pub refusals: Cell<u64>,
}

impl Database {
    pub fn real() -> Self {
        let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        Self { real: Some((Store::own(folder.path()).unwrap(), folder)), ..Self::default() }
    }

    pub fn ask_to_forget(&self, run: RunId) {
        self.tables.borrow_mut().runs.get_mut(&run).unwrap().run.forgetting = true;
        if let Some((store, _)) = &self.real {
            Store::ask_to_forget(&store.state, &[run]).unwrap();
        }
    }

    pub fn to_forget(&self) -> Vec<RunId> {
        self.tables.borrow().runs.values().filter(|stored| stored.run.forgetting).map(|stored| stored.run.id).collect()
    }

    pub fn with_runs<T>(&self, look: impl FnOnce(&BTreeMap<RunId, Stored>) -> T) -> T {
        look(&self.tables.borrow().runs)
    }

    fn matching(&self, matches: impl Fn(&Stored) -> bool) -> Vec<RunId> {
        self.with_runs(|runs| runs.values().filter(|stored| matches(stored)).map(|stored| stored.run.id).collect())
    }

    fn same_runs(&self, modelled: Vec<RunId>, real: impl FnOnce(&Store) -> Result<Vec<RunId>>) -> Result<Vec<RunId>> {
        if let Some((store, _)) = &self.real {
            let mut real = real(store)?;
            real.sort();
            real.dedup();
            assert_eq!(real, modelled);
        }
        Ok(modelled)
    }
}

/// In one order, and with each fault as the one line that the database keeps of it.
fn comparable(mut stored: Stored) -> String {
    stored.checkpoints.sort_by_key(|checkpoint| checkpoint.id);
    for fault in stored.checkpoints.iter_mut().filter_map(|checkpoint| checkpoint.fault.as_mut()) {
        *fault = stepwatch::fault::Fault::new(fault.cause, fault.to_string());
    }
    stored.logs.sort_by_key(|(id, _)| *id);
    stored.samples.sort_by_key(|(key, _)| *key);
    stored.protocols.sort_by_key(|(protocol, _)| *protocol);
    format!("{stored:?}")
}

impl Tables {
    fn apply(&mut self, run: RunId, change: &Change) -> Result<()> {
        match change {
            Change::Run(record) if !self.runs.contains_key(&run) => {
                _ = self.runs.insert(run, Stored::new((**record).clone()))
            }
            Change::Dismiss(folder, weights) => {
                self.dismissed.extend(weights.iter().map(|&one| (folder.0.clone(), one)))
            }
            Change::DropRun => {
                let gone = self.runs.remove(&run).map(|stored| stored.checkpoints).unwrap_or_default();
                self.slices.retain(|(id, _), _| gone.iter().all(|checkpoint| checkpoint.id != *id));
                self.samples.retain(|(of, _), _| *of != run);
            }
            _ => self.edit(run, change)?,
        }
        Ok(())
    }

    fn edit(&mut self, run: RunId, change: &Change) -> Result<()> {
        let stored = self.runs.get_mut(&run).context("a change to a run that is not stored")?;
        match change {
            Change::Run(record) => {
                let forgetting = stored.run.forgetting;
                stored.run.clone_from(record);
                stored.run.forgetting = forgetting;
            }
            Change::Checkpoint(record) => {
                let is_rival = |other: &stepwatch::history::CheckpointRecord| {
                    other.id != record.id && other.step == record.step && !other.superseded
                };
                ensure!(
                    record.superseded || !stored.checkpoints.iter().any(is_rival),
                    "two checkpoints at step {}",
                    record.step
                );
                match stored.checkpoints.iter_mut().find(|known| known.id == record.id) {
                    Some(known) => known.clone_from(record),
                    None => stored.checkpoints.push((**record).clone()),
                }
            }
            Change::Log(id, entries) => {
                stored.logs.retain(|(known, _)| known != id);
                stored.logs.extend((!entries.is_empty()).then(|| (*id, entries.clone())));
            }
            Change::Sets(sets) => stored.sets.clone_from(sets),
            Change::Tasks(tasks) => stored.tasks.clone_from(tasks),
            Change::Sample(key, sample) => {
                ensure!(self.samples.insert((run, *key), sample.clone()).is_none(), "a sample frozen twice");
                stored.samples.push((*key, SampleRecord { source_stamp: sample.source_stamp, in_training: None }));
            }
            Change::Loss { checkpoint, set, loss, about, sliced } => {
                ensure!(self.samples.contains_key(&(run, set.sample_key)), "a loss with no sample");
                self.slices.insert((*checkpoint, set.key.clone()), sliced.clone());
                if stored.protocols.iter().all(|(known, _)| *known != loss.protocol) {
                    stored.protocols.push((loss.protocol, about.clone()));
                }
                let earlier = stored.losses.entry(set.key.clone()).or_default().insert(*checkpoint, loss.clone());
                ensure!(earlier.is_none_or(|earlier| earlier.part.is_some()), "a whole loss stored twice");
            }
            Change::CarriedLoss { checkpoint, from, to } => {
                let sliced = self.slices[&(*checkpoint, from.clone())].clone();
                self.slices.insert((*checkpoint, to.clone()), sliced);
                let loss = stored.losses[from][checkpoint].clone();
                let earlier = stored.losses.entry(to.clone()).or_default().insert(*checkpoint, loss);
                ensure!(earlier.is_none_or(|earlier| earlier.part.is_some()), "a whole loss carried twice");
            }
            Change::KeepRun => stored.run.forgetting = false,
            other => bail!("the model has no {other:?}"),
        }
        Ok(())
    }
}

impl Records for Database {
    fn last_ids(&self) -> Result<(RunId, CheckpointId)> {
        let tables = self.tables.borrow();
        let checkpoints = tables.runs.values().flat_map(|stored| &stored.checkpoints).map(|checkpoint| checkpoint.id);
        let last = (tables.runs.keys().max().copied().unwrap_or_default(), checkpoints.max().unwrap_or_default());
        self.real.iter().for_each(|(store, _)| assert_eq!(store.last_ids().unwrap(), last));
        Ok(last)
    }

    fn listings(&self) -> Result<Vec<Listing>> {
        let listing = |stored: &Stored| Listing {
            id: stored.run.id,
            name: stored.run.name.clone(),
            folder: stored.run.folder.0.clone(),
        };
        self.real.as_ref().map_or_else(
            || Ok(self.with_runs(|runs| runs.values().map(listing).collect())),
            |(store, _)| store.listings(),
        )
    }

    fn load(&self, run: RunId) -> Result<Option<Stored>> {
        let modelled = self.tables.borrow().runs.get(&run).cloned();
        let Some((store, _)) = &self.real else { return Ok(modelled) };
        let real = store.load(run)?;
        assert_eq!(real.clone().map(comparable), modelled.map(comparable));
        Ok(real)
    }

    fn runs_with_weights(&self, fingerprint: Fingerprint, stamp: Stamp) -> Result<Vec<RunId>> {
        let is_it = |one: &stepwatch::history::CheckpointRecord| {
            one.fingerprint.map_or(one.stamp == stamp, |own| own == fingerprint)
        };
        let modelled = self.matching(|stored| stored.checkpoints.iter().any(is_it));
        self.same_runs(modelled, |store| store.runs_with_weights(fingerprint, stamp))
    }

    fn runs_that_began(&self, entry: Option<Logged>, settings: Option<TrainerSettings>) -> Result<Vec<RunId>> {
        let is_it = |known: &Logged| {
            let shares = |figure: fn(&Logged) -> Option<f64>| {
                figure(known).is_some() && figure(known) == entry.as_ref().and_then(figure)
            };
            Some(known.step) == entry.map(|entry| entry.step)
                && (shares(|one| one.train_loss) || shares(|one| one.val_loss))
        };
        let modelled = self.matching(|stored| {
            stored.logs.iter().flat_map(|(_, log)| log).any(is_it)
                || settings.is_some() && stored.run.conditions.lineage.settings == settings
        });
        self.same_runs(modelled, |store| store.runs_that_began(entry, settings))
    }

    fn dismissed(&self, folder: &Path) -> Result<Vec<Leftover>> {
        let modelled =
            || self.tables.borrow().dismissed.iter().filter(|(at, _)| at == folder).map(|(_, one)| *one).collect();
        self.real.as_ref().map_or_else(|| Ok(modelled()), |(store, _)| store.dismissed(folder))
    }

    fn sample(&self, run: RunId, key: SampleKey) -> Result<Option<Sample>> {
        self.real.as_ref().map_or_else(
            || Ok(self.tables.borrow().samples.get(&(run, key)).cloned()),
            |(store, _)| store.sample(run, key),
        )
    }

    fn reference(&self, _: RunId, _: Recipe) -> Result<Option<ReferenceScores>> {
        Ok(None)
    }

    fn generations(&self, _: CheckpointId) -> Result<Vec<(String, Continuation)>> {
        Ok(Vec::new())
    }

    fn units(&self, checkpoint: CheckpointId, set: &SetKey, stage: Stage) -> Result<Vec<Unit>> {
        let modelled = self.tables.borrow().slices[&(checkpoint, set.clone())].units(stage);
        self.real.iter().for_each(|(store, _)| assert_eq!(store.units(checkpoint, set, stage).unwrap(), modelled));
        Ok(modelled)
    }

    fn slices(&self, checkpoint: CheckpointId, set: &SetKey) -> Result<Option<Sliced>> {
        let modelled = self.tables.borrow().slices.get(&(checkpoint, set.clone())).cloned();
        let nats = |sliced: Option<Sliced>| sliced.map(|sliced| sliced.nats);
        if let Some((store, _)) = &self.real {
            assert_eq!(nats(store.slices(checkpoint, set)?), nats(modelled.clone()));
        }
        Ok(modelled)
    }

    fn commit(&self, changes: &[(RunId, Vec<Change>)]) -> Result<()> {
        if self.is_full.get() {
            self.refusals.set(self.refusals.get() + 1);
            bail!("the disk is full");
        }
        let mut tables = self.tables.borrow_mut();
        for (run, changes) in changes {
            changes.iter().for_each(|change| tables.apply(*run, change).unwrap());
        }
        self.real.iter().for_each(|(store, _)| store.commit(changes).unwrap());
        Ok(())
    }
}
