//! Settings: read from `watch.yaml` and flags, then checked and given their defaults, once.

mod section;
mod sets;
pub mod task;
mod values;
mod yaml;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

pub use section::{NO_PROMPTS, Section, path_from};
pub use sets::{SetRecipes, Split};
pub use task::{TaskRequest, TaskSettings};
pub use values::{BaseQuantisation, DeviceChoice, Precision, SampleSize, Sets, Size, Turns};
pub use yaml::{parse_yaml, read_yaml};

use crate::fault::{fault, refuse};
use crate::files;
use crate::record::{AnyPath, Decoding, State, TRAIN};

pub const DEFAULT_LISTEN: &str = "127.0.0.1:8417";
const DEFAULT_SAMPLE_BYTES: u64 = 256 << 10;
pub const DEFAULT_CPU_SHARE: f64 = 0.05;
pub const MAX_SAMPLE_BYTES: u64 = 64 << 20;
pub const MAX_NEW_TOKENS: usize = 4096;
pub const MAX_CONTEXT: usize = 1 << 17;
const MAX_THREADS: usize = 1024;
pub const MAX_SHOTS: usize = 100;

/// Items of each task that `watch` scores, as nanochat does during training.
pub const WATCHED_ITEMS: usize = 500;

/// How one checkpoint is evaluated.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub val: Vec<(String, AnyPath)>,
    pub train: Option<AnyPath>,
    pub text_field: Option<String>,
    /// None to do as the trainer did.
    pub turns: Option<Turns>,
    pub sample_bytes: SampleSize,
    pub context: Option<usize>,
    /// A sheet's file, [`NO_PROMPTS`], or none for the built-in sheet.
    pub prompts: Option<AnyPath>,
    pub decoding: Decoding,
    pub device: DeviceChoice,
    pub precision: Precision,
    pub threads: Option<usize>,
    pub memory_limit: Option<Size>,
    pub tokenizer: Option<AnyPath>,
    pub model_config: Option<AnyPath>,
    pub base: Option<AnyPath>,
    pub base_quantisation: BaseQuantisation,
    /// The model that preference pairs are scored against, where that is not the one that the run's files name.
    pub reference: Option<AnyPath>,
    pub scorer: Option<Vec<String>>,
}

impl Settings {
    pub fn new(section: &Section) -> Result<Self> {
        let given = section.clone();
        let val = given.val.map_or(Vec::new(), |sets| sets.0);
        for (index, (name, _)) in val.iter().enumerate() {
            if name == TRAIN || name.is_empty() || val[..index].iter().any(|(earlier, _)| earlier == name) {
                refuse!(
                    Usage,
                    "the validation set named \"{name}\" needs a name of its own, as in --val french=fr.txt"
                );
            }
        }
        let temperature = given.temperature.unwrap_or(0.0);
        if !(temperature.is_finite() && temperature >= 0.0) {
            refuse!(Usage, "temperature is {temperature}", advice = "give 0 for greedy decoding, or more for sampling");
        }
        if let Some(SampleSize::Bytes(bytes)) = given.sample_bytes {
            within("sample_bytes", Some(bytes as usize), MAX_SAMPLE_BYTES as usize)?;
        }
        let scorer = given.scorer.filter(|command| !command.is_empty());
        Ok(Self {
            val,
            train: given.train,
            text_field: given.text_field,
            turns: given.turns,
            sample_bytes: given.sample_bytes.unwrap_or(SampleSize::Bytes(DEFAULT_SAMPLE_BYTES)),
            context: within("context", given.context, MAX_CONTEXT)?,
            prompts: given.prompts,
            decoding: Decoding {
                max_new_tokens: within("max_new_tokens", given.max_new_tokens, MAX_NEW_TOKENS)?.unwrap_or(64),
                temperature,
                seed: given.seed.unwrap_or(0),
                ignore_eos: given.ignore_eos.unwrap_or(false),
            },
            device: given.device.unwrap_or_default(),
            precision: given.precision.unwrap_or_default(),
            threads: within("threads", given.threads, MAX_THREADS)?,
            memory_limit: given.memory_limit,
            tokenizer: given.tokenizer,
            model_config: given.model_config,
            base: given.base,
            // A scorer loads the base in its own way.
            base_quantisation: if scorer.is_some() {
                BaseQuantisation::None
            } else {
                given.base_quantisation.unwrap_or_default()
            },
            reference: given.reference,
            scorer,
        })
    }

    /// The settings that decide which model a checkpoint is.
    pub fn model_recipe(&self) -> serde_json::Value {
        let paths = [&self.tokenizer, &self.model_config, &self.base];
        serde_json::json!([paths.map(|path| path.as_ref().map(|path| AnyPath(files::canonical(path)))), &self.scorer])
    }
}

impl TaskSettings {
    /// `limit` is for the tasks that are given none.
    pub fn new(section: &Section, limit: Option<usize>) -> Result<Self> {
        let complete = |request: &TaskRequest| {
            Ok(TaskRequest {
                name: request.name.clone(),
                shots: request.shots.or(section.shots),
                limit: within("limit", request.limit.or(section.limit).or(limit), u32::MAX as usize)?,
                every: within("every", request.every.or(section.task_every), u32::MAX as usize)?,
            })
        };
        let requests = section.tasks.iter().flatten().map(complete).collect::<Result<_>>()?;
        Ok(Self { requests, data: section.task_data.clone() })
    }
}

fn within(key: &str, value: Option<usize>, most: usize) -> Result<Option<usize>> {
    match value {
        Some(value) if !(1..=most).contains(&value) => {
            refuse!(Usage, "{key} is {value}", advice = "give a number from 1 to {most}")
        }
        _ => Ok(value),
    }
}

/// The verdict's thresholds, as fractions of a loss. `docs/verdict.md` says how each is used.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Thresholds {
    pub rise: f64,
    pub sharp_rise: f64,
    pub val_rising: f64,
    pub diverged: f64,
    pub train_fall: f64,
    pub flat: f64,
}

impl Default for Thresholds {
    fn default() -> Self {
        Self { rise: 0.005, sharp_rise: 0.05, val_rising: 0.02, diverged: 0.5, train_fall: 0.03, flat: 0.0025 }
    }
}

/// What to do when a run's verdict turns.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Hook {
    pub states: Vec<State>,
    pub command: Vec<String>,
    pub webhook: Option<String>,
    /// Where the command runs: the config's folder.
    #[serde(skip)]
    pub folder: PathBuf,
}

impl Default for Hook {
    fn default() -> Self {
        Self {
            states: vec![State::Overfitting, State::Diverged],
            command: Vec::new(),
            webhook: None,
            folder: PathBuf::new(),
        }
    }
}

/// One entry of `runs`, which a glob may turn into several runs.
#[derive(Clone, Debug, PartialEq)]
pub struct RunConfig {
    pub dir: PathBuf,
    pub settings: Settings,
    pub tasks: TaskSettings,
    pub thresholds: Thresholds,
    pub hook: Option<Hook>,
    /// Runs of one group are seeds of one recipe.
    pub group: Option<String>,
    /// Where the best checkpoint is kept; none to keep nothing.
    pub keep_dir: Option<PathBuf>,
    pub tensorboard: bool,
    pub stall_seconds: Option<u64>,
    /// The share of a machine with no idle core that first stages may take.
    pub cpu_share: f64,
    /// How long a worker may go without progress.
    pub timeout: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct WatchConfig {
    pub listen: String,
    pub allow_hosts: Vec<String>,
    pub state: PathBuf,
    pub workers: usize,
    pub launcher: Vec<String>,
    pub runs: Vec<RunConfig>,
}

impl WatchConfig {
    pub fn without_runs(state: &Path) -> Self {
        let (allow_hosts, launcher, runs) = Default::default();
        Self { listen: DEFAULT_LISTEN.into(), allow_hosts, state: state.to_owned(), workers: 1, launcher, runs }
    }

    /// Flags override a run's own keys, which override those at the top of the file.
    pub fn load(file: Option<&Path>, flags: &Section) -> Result<Self> {
        let top = match file {
            Some(file) => read_yaml::<Option<Section>>(file)?
                .unwrap_or_default()
                .anchored(files::parent(&std::path::absolute(file)?)),
            None => Section::default(),
        };
        let mut entries = top.runs.clone().unwrap_or_default();
        if entries.iter().any(|run| {
            run.listen.is_some()
                || run.allow_hosts.is_some()
                || run.state.is_some()
                || run.workers.is_some()
                || run.launcher.is_some()
                || run.runs.is_some()
        }) {
            refuse!(
                Usage,
                "{}: listen, allow_hosts, state, workers, launcher and runs belong at the top, not in a run",
                file.unwrap_or(Path::new("")).display()
            );
        }
        if let Some(dir) = &flags.dir {
            let covers = |pattern: &Path| {
                files::expand(pattern)
                    .is_ok_and(|found| found.iter().any(|path| files::canonical(path) == files::canonical(dir)))
            };
            entries.retain(|run| run.dir.as_deref().is_some_and(covers));
            entries.truncate(1);
        }
        if entries.is_empty() {
            entries.push(Section::default());
        }
        let common = flags.clone().or(&top);
        let state = state_dir(common.state.as_deref())?;
        Ok(Self {
            runs: entries
                .into_iter()
                .map(|run| RunConfig::new(flags.clone().or(&run).or(&top), &state))
                .collect::<Result<_>>()?,
            listen: common.listen.unwrap_or(DEFAULT_LISTEN.into()),
            allow_hosts: common.allow_hosts.unwrap_or_default(),
            workers: within("workers", common.workers, MAX_THREADS)?.unwrap_or(1),
            launcher: common.launcher.unwrap_or_default(),
            state,
        })
    }
}

pub fn cpu_share(section: &Section) -> Result<f64> {
    let share = section.cpu_share.unwrap_or(DEFAULT_CPU_SHARE);
    if share != 0.0 && !(0.001..=1.0).contains(&share) {
        refuse!(Usage, "cpu_share is {share}", advice = "give a share from 0.001 to 1, such as 0.05 for 5%, or 0");
    }
    Ok(share)
}

impl RunConfig {
    fn new(section: Section, state: &Path) -> Result<Self> {
        let (settings, tasks) = (Settings::new(&section)?, TaskSettings::new(&section, Some(WATCHED_ITEMS))?);
        let cpu_share = cpu_share(&section)?;
        let dir = section.dir.ok_or_else(|| {
            fault!(
                Usage,
                "there is no run to watch",
                advice = "give its folder, or a --config whose runs each have a `dir`"
            )
        })?;
        if section.on_verdict.as_ref().is_some_and(|hook| hook.command.is_empty() && hook.webhook.is_none()) {
            refuse!(Usage, "on_verdict has nothing to do", advice = "give it a `command` or a `webhook`");
        }
        let keep_dir = section.keep_dir.map_or(state.join("kept"), |dir| dir.0);
        Ok(Self {
            dir: dir.0,
            settings,
            tasks,
            thresholds: section.verdict.unwrap_or_default(),
            hook: section.on_verdict,
            group: section.group,
            keep_dir: section.keep_best.unwrap_or(true).then_some(keep_dir),
            tensorboard: section.tensorboard.unwrap_or(false),
            stall_seconds: section.stall_seconds,
            cpu_share,
            timeout: Duration::from_secs(section.timeout_seconds.unwrap_or(3600)),
        })
    }
}

/// The given folder, else `$STEPWATCH_STATE`, else the user's XDG state directory.
pub fn state_dir(given: Option<&Path>) -> Result<PathBuf> {
    let variable = |name: &str| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let xdg = || {
        Some(variable("XDG_STATE_HOME").or_else(|| Some(std::env::home_dir()?.join(".local/state")))?.join("stepwatch"))
    };
    let dir = given.map(Path::to_owned).or_else(|| variable("STEPWATCH_STATE")).or_else(xdg);
    Ok(files::canonical(&std::path::absolute(
        dir.ok_or_else(|| fault!(Usage, "there is no home directory to keep results in", advice = "give --state"))?,
    )?))
}
