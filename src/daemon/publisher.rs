//! Showing what has been stored: on the board, and in TensorBoard's event files.

use std::collections::BTreeMap;
use std::time::Instant;

use super::tensorboard::EventFile;
use crate::control::Controller;
use crate::record::RunId;
use crate::status::{Board, Entry, Run};
use crate::store::Store;

/// Both take time in proportion to a run's length, so each rests for this many times as long as it took.
const REST: u32 = 30;

pub struct Publisher {
    board: Board,
    board_due: Instant,
    /// Each with whether it is behind.
    event_files: BTreeMap<RunId, (EventFile, bool)>,
    events_due: Instant,
}

impl Publisher {
    pub fn new(board: Board) -> Self {
        Self { board, board_due: Instant::now(), event_files: BTreeMap::new(), events_due: Instant::now() }
    }

    pub fn next_due(&self, controller: &Controller) -> Option<Instant> {
        controller.has_news().then_some(self.board_due)
    }

    pub fn publish(&mut self, controller: &mut Controller, store: &Store) {
        if self.board_due <= Instant::now() {
            self.board_due = after_rest(|| self.update_board(controller, store));
        }
        if self.events_due <= Instant::now() {
            self.events_due = after_rest(|| self.write_events(store));
        }
    }

    pub fn finish(&mut self, controller: &mut Controller, store: &Store) {
        self.update_board(controller, store);
        self.write_events(store);
    }

    fn update_board(&mut self, controller: &mut Controller, store: &Store) {
        let mut entries = Vec::new();
        controller.publish(|id, shown| {
            match shown.as_ref().filter(|shown| shown.orders.is_some_and(|orders| orders.config.tensorboard)) {
                Some(_) => self.event_files.entry(id).or_default().1 = true,
                None => _ = self.event_files.remove(&id),
            }
            entries.push((id, shown.and_then(|shown| Some(Entry::new(shown.history, &store.state, shown.activity?)))));
        });
        self.board.publish(entries);
    }

    /// The database has all of it, so a failure loses nothing.
    fn write_events(&mut self, store: &Store) {
        for (&id, (file, is_behind)) in &mut self.event_files {
            if std::mem::take(is_behind)
                && let Err(error) =
                    store.history(id).and_then(|history| file.sync(&Run::whole(&history, &store.state), store))
            {
                tracing::warn!("cannot write TensorBoard's events: {error:#}");
            }
        }
    }
}

/// Does `work`, and returns when it may be done again.
fn after_rest(work: impl FnOnce()) -> Instant {
    let used = || crate::priority::processor_time(libc::CLOCK_THREAD_CPUTIME_ID);
    let before = used();
    work();
    Instant::now() + used().saturating_sub(before) * REST
}
