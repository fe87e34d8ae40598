//! A config made ready to act on: its sheets read, its data files tried, its globs matched.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::run::Wanted;
use crate::config::WatchConfig;
use crate::fault::refuse;
use crate::text::corpus::Corpus;
use crate::text::{sheet, task};
use crate::{files, layout};

pub struct Orders {
    pub listen: String,
    pub allow_hosts: Vec<String>,
    pub state: PathBuf,
    pub workers: usize,
    pub launcher: Vec<String>,
    pub wanted: Vec<Wanted>,
}

impl Orders {
    /// Finds now the mistakes that would otherwise show only at the first checkpoint, with the user gone.
    pub fn new(config: WatchConfig) -> Result<Self> {
        let mut wanted = Vec::new();
        for run in config.runs {
            if run.dir.is_file() {
                refuse!(
                    Usage,
                    "{} is a file",
                    run.dir.display(),
                    advice = "watch the folder that holds it, or give it to `stepwatch eval`"
                );
            }
            for dir in files::expand(&run.dir)? {
                let own = [Some(&config.state), run.keep_dir.as_ref()];
                if let Some(inside) =
                    own.into_iter().flatten().find(|own| files::canonical(own).starts_with(files::canonical(&dir)))
                {
                    refuse!(
                        Usage,
                        "{} is inside the run folder {}, where stepwatch never writes",
                        inside.display(),
                        dir.display(),
                        advice = "give another --state or keep_dir"
                    );
                }
            }
            for split in run.settings.splits(&Default::default()) {
                if Corpus::open(&split.path, run.settings.text_field.as_deref(), 0)?.first()?.is_none() {
                    refuse!(
                        Corrupt,
                        "{} holds no text",
                        split.path.display(),
                        advice = "give a file with at least one document"
                    );
                }
            }
            let (sheet, tasks) = (sheet::wanted(&run.settings)?, task::orders(&run.tasks, &run.settings)?);
            wanted.push(Wanted { sheet, tasks, config: run });
        }
        Ok(Self {
            listen: config.listen,
            allow_hosts: config.allow_hosts,
            state: config.state,
            workers: config.workers,
            launcher: config.launcher,
            wanted,
        })
    }

    /// For a command that cannot wait for them.
    pub fn require_folders(&self) -> Result<()> {
        for pattern in self.wanted.iter().map(|wanted| &wanted.config.dir) {
            if !files::expand(pattern)?.iter().any(|dir| dir.is_dir()) {
                refuse!(Unreadable, "there is no folder {}", pattern.display(), advice = "check the path");
            }
        }
        Ok(())
    }

    /// Each run's canonical folder, with the first entry that covers it; and whether that list can no longer change.
    pub fn matches(&self, has_checkpoints: &dyn Fn(&Path) -> bool) -> (Vec<(PathBuf, &Wanted)>, bool) {
        let (mut matched, mut settled) = (Vec::<(PathBuf, &Wanted)>::new(), true);
        for wanted in &self.wanted {
            let pattern = &wanted.config.dir;
            settled &= has_checkpoints(&files::canonical(pattern));
            let found =
                files::expand(pattern).unwrap_or_default().into_iter().filter(|dir| dir == pattern || dir.is_dir());
            for dir in found.map(|dir| files::canonical(&dir)).filter(|dir| !self.state.starts_with(dir)) {
                for run in if has_checkpoints(&dir) { vec![dir] } else { layout::runs_in(&dir) } {
                    if matched.iter().all(|(known, _)| *known != run) {
                        matched.push((run, wanted));
                    }
                }
            }
        }
        (matched, settled)
    }
}
