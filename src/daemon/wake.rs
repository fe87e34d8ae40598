//! File events, which only bring a look forward. Where there are none, as on NFS, the periodic look finds everything.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Sender};

use notify::{Config, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};

use super::driver::Message;

/// A trainer appends to these all the time.
const LOG_ENDINGS: [&str; 6] = ["log", "out", "err", "txt", "csv", "jsonl"];

/// Takes a folder, and whether its events are wanted. Asking for them may block on a mount, so a thread does that.
pub struct Waker(Sender<(PathBuf, bool)>);

impl Waker {
    pub fn start(bell: Sender<Message>) -> Self {
        let (sender, requests) = mpsc::channel::<(PathBuf, bool)>();
        std::thread::spawn(move || {
            let again = bell.clone();
            let wake = move |event: notify::Result<notify::Event>| {
                for path in event.into_iter().flat_map(|event| event.paths).filter(|path| !is_log(path)) {
                    let _ = bell.send(Message::FileEvent(path));
                }
            };
            // Any wider mask would have our own reads wake the look.
            let config = Config::default().with_event_kinds(EventKindMask::CORE);
            let Ok(mut watcher) = RecommendedWatcher::new(wake, config) else { return };
            for (run, is_wanted) in requests {
                for folder in [run.join("checkpoints"), run.clone()] {
                    let _ = watcher.unwatch(&folder);
                    if is_wanted && folder.is_dir() {
                        let _ = watcher.watch(&folder, RecursiveMode::NonRecursive);
                    }
                }
                // Something may have happened since the look that led to this.
                if is_wanted {
                    let _ = again.send(Message::FileEvent(run));
                }
            }
        });
        Self(sender)
    }

    /// Also for a folder that has been made again.
    pub fn watch(&self, run: &Path) {
        let _ = self.0.send((run.to_owned(), true));
    }

    pub fn unwatch(&self, run: &Path) {
        let _ = self.0.send((run.to_owned(), false));
    }
}

fn is_log(path: &Path) -> bool {
    path.extension().is_some_and(|ending| LOG_ENDINGS.iter().any(|log| ending == *log))
        || crate::files::name(path).starts_with("events.out")
}
