//! File events, which only bring a scan forward. Where there are none, as on NFS, the periodic scan finds everything.

use std::path::Path;
use std::sync::mpsc::Sender;

use notify::{Config, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};

use super::scheduler::Message;

/// A trainer appends to these all the time.
const LOG_ENDINGS: [&str; 6] = ["log", "out", "err", "txt", "csv", "jsonl"];

pub struct Waker(Option<RecommendedWatcher>);

impl Waker {
    pub fn new(sender: Option<Sender<Message>>) -> Self {
        Self(sender.and_then(|sender| {
            let wake = move |event: notify::Result<notify::Event>| {
                let is_log = |path: &Path| {
                    path.extension().is_some_and(|ending| LOG_ENDINGS.iter().any(|log| ending == *log))
                        || crate::files::name(path).starts_with("events.out")
                };
                if let Some(path) = event.into_iter().flat_map(|event| event.paths).find(|path| !is_log(path)) {
                    let _ = sender.send(Message::Wake(path));
                }
            };
            // Any wider mask would have our own reads wake the scan.
            RecommendedWatcher::new(wake, Config::default().with_event_kinds(EventKindMask::CORE)).ok()
        }))
    }

    /// Called at every scan, since the folder may have been made, or made again, since the last.
    pub fn watch(&mut self, run: &Path) {
        for (watcher, folder) in self.0.iter_mut().map(|watcher| (watcher, [run.to_owned(), run.join("checkpoints")])) {
            folder
                .iter()
                .filter(|folder| folder.is_dir())
                .for_each(|folder| _ = watcher.watch(folder, RecursiveMode::NonRecursive));
        }
    }

    pub fn unwatch(&mut self, run: &Path) {
        self.0.iter_mut().for_each(|watcher| _ = watcher.unwatch(run));
    }
}
