//! Deciding which checkpoints to keep, and copying them on a thread of their own.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::mpsc::{self, Sender};

use anyhow::Result;

use super::history::BASE_STAMP;
use super::run::Run;
use super::scheduler::Message;
use super::shelf::{BEST, Item, Shelf, Stock, Wish};
use crate::files;
use crate::record::AnyPath;
use crate::store::{CheckpointRow, Progress, Store};

const MAX_HELD: usize = 2;

/// Of the checkpoints that were there before watching began, only this many of the newest are in danger of rotation.
const NEWEST: usize = 3;

pub struct Keeper(Sender<(i64, Shelf, Wish)>);

impl Keeper {
    pub fn start(answers: Sender<Message>) -> Self {
        let (sender, wishes) = mpsc::channel::<(i64, Shelf, Wish)>();
        std::thread::spawn(move || {
            crate::priority::lower_thread();
            while let Ok(first) = wishes.recv() {
                // Only a run's latest wish counts.
                let latest: BTreeMap<_, _> = [first]
                    .into_iter()
                    .chain(wishes.try_iter())
                    .map(|(run, shelf, wish)| (run, (shelf, wish)))
                    .collect();
                for (run, (shelf, wish)) in latest {
                    let _ = answers.send(Message::Stocked(run, shelf.arrange(&wish)));
                }
            }
        });
        Self(sender)
    }

    /// Passes on the run's wish if it is new, or in any case with `again`, which has the free space looked at.
    pub fn ask(&self, run: &mut Run, again: bool) {
        let Some(shelf) = run.shelf.clone().filter(|_| !run.once) else { return };
        let Some(wish) = run.wish() else { return };
        if again || run.wished.as_ref() != Some(&wish) {
            let _ = self.0.send((run.row.id, shelf, run.wished.insert(wish).clone()));
        }
    }
}

/// All that is below a path, not following links.
fn bytes_under(path: &Path) -> u64 {
    path.symlink_metadata().map_or(0, |about| {
        if about.is_dir() { files::children(path).iter().map(|child| bytes_under(child)).sum() } else { about.len() }
    })
}

impl Run {
    /// None until a checkpoint has been seen.
    pub(super) fn wish(&mut self) -> Option<Wish> {
        self.measure_newest();
        let rows: Vec<_> = self.current().filter(|row| row.stamp != BASE_STAMP).collect();
        let item = |row: &CheckpointRow| Item {
            row: row.id,
            step: row.step,
            path: row.path.0.clone(),
            stamp: row.read_stamp.clone().filter(|_| row.content.is_some()).unwrap_or(row.stamp.clone()),
            linkable: self.sightings.get(&row.path.0).is_some_and(|sighting| sighting.candidate.step.is_some()),
        };
        let best = rows.iter().find(|row| Some(row.step) == self.row.best_step).map(|row| item(row));
        let in_danger = |(age, row): &(usize, &&CheckpointRow)| {
            let arrived_while_watching = row.saved_at > self.began || self.stock.copies.contains_key(&row.id);
            let is_unscored =
                row.state == Progress::Pending || self.busy.contains(&row.id) && row.state != Progress::Evaluated;
            (*age < NEWEST || arrived_while_watching) && (is_unscored || self.begun.contains_key(&row.id))
        };
        let mut unscored: Vec<_> =
            rows.iter().rev().enumerate().filter(in_danger).map(|(_, row)| *row).filter(|_| !self.once).collect();
        unscored.sort_by_key(|row| (row.state == Progress::Evaluated, !self.busy.contains(&row.id)));
        let held = unscored.into_iter().take(MAX_HELD).map(item).collect();
        rows.first().map(|_| Wish {
            best,
            held,
            checkpoint_bytes: self.checkpoint_bytes.1,
            settings: self.wanted.config.settings.clone(),
        })
    }

    /// nanochat writes its optimizer to files of their own, which have the step in their names too.
    fn measure_newest(&mut self) {
        let newest =
            self.current().rfind(|row| self.sightings.contains_key(&row.path.0) && *row.path != *self.row.path);
        let Some(newest) = newest
            .or(self.current().next_back())
            .filter(|row| row.stamp != self.checkpoint_bytes.0 || self.busy.contains(&row.id))
        else {
            return;
        };
        let (path, tag) = (files::canonical(&newest.path), format!("optim_{:06}", newest.step));
        let beside = if path.is_dir() { Vec::new() } else { files::children(files::parent(&path)) };
        let optimizer: u64 =
            beside.iter().filter(|other| files::name(other).starts_with(&tag)).map(|other| bytes_under(other)).sum();
        self.checkpoint_bytes = (newest.stamp.clone(), self.checkpoint_bytes.1.max(bytes_under(&path) + optimizer));
    }

    /// Takes the keeper's answer. Returns whether anything changed.
    pub(super) fn restock(&mut self, store: &Store, mut stock: Stock) -> Result<bool> {
        let step_of = |id: i64| self.rows.iter().find(|row| row.id == id && !row.superseded).map(|row| row.step);
        let lost = self
            .wished
            .as_ref()
            .and_then(|wish| wish.best.as_ref())
            .filter(|best| stock.best != Some(best.row) && !best.path.exists());
        if let Some(best) = lost.filter(|_| stock.note.is_none()) {
            let instead =
                stock.best.and_then(step_of).map_or(String::new(), |step| format!("; `{BEST}` is step {step}"));
            stock.note =
                Some(format!("The best checkpoint, step {}, is gone and no copy of it is kept{instead}.", best.step));
        }
        if stock == self.stock
            && self.row.conditions.keep_note == stock.note
            && self.row.conditions.kept.as_ref().map(|(_, row)| *row) == stock.best
        {
            return Ok(false);
        }
        if let Some(note) = stock.note.as_ref().filter(|_| stock.note != self.row.conditions.keep_note) {
            tracing::warn!("{}: {note}", self.row.name);
        }
        self.row.conditions.keep_note.clone_from(&stock.note);
        self.row.conditions.kept = self.shelf.as_ref().map(|shelf| AnyPath(shelf.0.join(BEST))).zip(stock.best);
        self.stock = stock;
        self.note_missing(store).map(|()| true)
    }
}
