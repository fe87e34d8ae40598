//! Settings as written: the top of `watch.yaml`, one of its runs, or the command line.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::values::{BaseQuantisation, DeviceChoice, Precision, SampleSize, Sets, Size, Turns};
use super::{Hook, TaskRequest, Thresholds};
use crate::record::AnyPath;

/// The value of `prompts` that turns generation off.
pub const NO_PROMPTS: &str = "none";

macro_rules! section {
    ($($(#[$attribute:meta])? $key:ident: $type:ty,)+) => {
        #[derive(Clone, Debug, Default, Deserialize)]
        #[serde(deny_unknown_fields)]
        pub struct Section {
            $($(#[$attribute])? pub $key: Option<$type>,)+
        }

        impl Section {
            /// Fills each key that is not set from `defaults`.
            pub fn or(self, defaults: &Self) -> Self {
                Self { $($key: self.$key.or_else(|| defaults.$key.clone()),)+ }
            }
        }
    };
}

section! {
    listen: String,
    allow_hosts: Vec<String>,
    state: AnyPath,
    workers: usize,
    launcher: Vec<String>,
    runs: Vec<Section>,

    dir: AnyPath,
    val: Sets,
    train: AnyPath,
    text_field: String,
    turns: Turns,
    sample_bytes: SampleSize,
    context: usize,
    prompts: AnyPath,
    max_new_tokens: usize,
    temperature: f64,
    seed: u64,
    ignore_eos: bool,
    #[serde(alias = "task")]
    tasks: Vec<TaskRequest>,
    task_data: AnyPath,
    shots: usize,
    limit: usize,
    device: DeviceChoice,
    precision: Precision,
    threads: usize,
    memory_limit: Size,
    tokenizer: AnyPath,
    model_config: AnyPath,
    base: AnyPath,
    #[serde(alias = "base_quantization")]
    base_quantisation: BaseQuantisation,
    reference: AnyPath,
    scorer: Vec<String>,

    task_every: usize,
    cpu_share: f64,
    verdict: Thresholds,
    on_verdict: Hook,
    group: String,
    keep_best: bool,
    keep_dir: AnyPath,
    tensorboard: bool,
    stall_seconds: u64,
    timeout_seconds: u64,
}

/// A path as it is written in a file of `folder`.
pub fn path_from(folder: &Path, path: &Path) -> PathBuf {
    let home = path.strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    home.unwrap_or_else(|| folder.join(path)).components().collect()
}

impl Section {
    /// Makes relative paths absolute, starting from `folder`.
    pub fn anchored(mut self, folder: &Path) -> Self {
        let anchor = |path: &mut AnyPath| path.0 = path_from(folder, path);
        let sheet = self.prompts.as_mut().filter(|path| path.as_os_str() != NO_PROMPTS);
        let sets = self.val.iter_mut().flat_map(|sets| &mut sets.0).map(|(_, path)| path);
        let paths = [
            &mut self.state,
            &mut self.dir,
            &mut self.train,
            &mut self.model_config,
            &mut self.keep_dir,
            &mut self.task_data,
        ];
        paths.into_iter().flatten().chain(sheet).chain(sets).for_each(anchor);
        for task in self.tasks.iter_mut().flatten().filter(|task| task.is_file()) {
            task.name = path_from(folder, task.name.as_ref()).to_string_lossy().into_owned();
        }
        // These may be names on the hub instead.
        let models = [&mut self.tokenizer, &mut self.base, &mut self.reference].into_iter().flatten();
        models
            .filter(|path| path.is_absolute() || path.starts_with("~") || folder.join(&path.0).exists())
            .for_each(anchor);
        // A program is looked up on the PATH, unless it is given with a folder; its arguments may name files too.
        let commands =
            [self.scorer.as_mut(), self.launcher.as_mut(), self.on_verdict.as_mut().map(|hook| &mut hook.command)];
        for (index, word) in commands.into_iter().flatten().flat_map(|command| command.iter_mut().enumerate()) {
            if (index > 0 || word.contains('/')) && !word.starts_with('/') && folder.join(&*word).is_file() {
                *word = folder.join(&*word).to_string_lossy().into_owned();
            }
        }
        self.on_verdict.iter_mut().for_each(|hook| hook.folder = folder.to_owned());
        self.runs = self.runs.map(|runs| runs.into_iter().map(|run| run.anchored(folder)).collect());
        self
    }
}
