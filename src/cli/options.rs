//! Flags that several commands share.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::config::{
    self, BaseQuantisation, DeviceChoice, Precision, SampleSize, Section, Sets, Size, TaskRequest, Turns,
};
use crate::fault::fault;
use crate::record::AnyPath;
use crate::store::Store;

#[derive(clap::Args, Clone)]
pub struct EvalOptions {
    /// Validation text: a file, folder or glob. Repeat it as NAME=FILE for several sets; the first decides the verdict
    #[arg(long, value_name = "FILE", help_heading = "Data")]
    val: Vec<OsString>,
    /// Training text. Without it, the trainer's logged training loss stands in
    #[arg(long, value_name = "FILE", help_heading = "Data")]
    train: Option<PathBuf>,
    /// The column that holds the text, or those of a question and its answer, as in question,answer
    #[arg(long, value_name = "NAME", help_heading = "Data")]
    text_field: Option<String>,
    /// Which turns of a conversation are scored [default: those that the trainer learns from, else assistant]
    #[arg(long, help_heading = "Data", value_parser = PossibleValuesParser::new(["assistant", "all"]).map(|turns| if turns == "all" { Turns::All } else { Turns::Assistant }))]
    turns: Option<Turns>,
    /// Validation text to score; training text gets a quarter. More narrows the margins and takes longer [default: 256KiB]
    #[arg(long, value_name = "N|all", help_heading = "Data")]
    sample_bytes: Option<SampleSize>,
    /// Tokens in a window [default: the training length, else the model's limit up to 2048]
    #[arg(long, value_name = "N", help_heading = "Data")]
    context: Option<usize>,

    /// A text file with one prompt a line, or a YAML list [default: a built-in sheet of 20]
    #[arg(long, value_name = "FILE|none", help_heading = "Generation")]
    prompts: Option<PathBuf>,
    /// [default: 64]
    #[arg(long, value_name = "N", help_heading = "Generation")]
    max_new_tokens: Option<usize>,
    /// Sample at this temperature; 0 is greedy [default: 0]
    #[arg(long, value_name = "T", help_heading = "Generation")]
    temperature: Option<f64>,
    /// The seed for sampling, the same at every checkpoint [default: 0]
    #[arg(long, value_name = "N", help_heading = "Generation")]
    seed: Option<u64>,
    /// Go on past the end-of-text token
    #[arg(long, help_heading = "Generation")]
    ignore_eos: bool,

    /// A benchmark such as hellaswag, mmlu, core or core/copa, or your own test's YAML file. Repeat it for more
    #[arg(long, value_name = "NAME", help_heading = "Tasks")]
    task: Vec<String>,
    /// A folder with the benchmarks' files; those that it lacks are downloaded once
    #[arg(long, value_name = "DIR", help_heading = "Tasks")]
    task_data: Option<PathBuf>,
    /// Solved examples put before each item [default: the task's own]
    #[arg(long, value_name = "N", help_heading = "Tasks")]
    shots: Option<usize>,
    /// Items of each task [default: 500 for watch, all otherwise]
    #[arg(long, value_name = "N", help_heading = "Tasks")]
    limit: Option<usize>,

    /// auto takes a GPU only if no other process is computing on it [default: auto]
    #[arg(long, value_name = "auto|cpu|gpu[:N]", help_heading = "Machine")]
    device: Option<DeviceChoice>,
    /// auto computes losses in bf16 where that is faster and moves them by under 0.1% [default: auto]
    #[arg(long, help_heading = "Machine", value_parser = PossibleValuesParser::new(["auto", "f32"]).map(|name| if name == "f32" { Precision::F32 } else { Precision::Auto }))]
    precision: Option<Precision>,
    /// [default: the idle cores for watch, all cores otherwise]
    #[arg(long, value_name = "N", help_heading = "Machine")]
    threads: Option<usize>,
    /// A model that does not fit is read a layer at a time [default: from what is free]
    #[arg(long, value_name = "SIZE", help_heading = "Machine")]
    memory_limit: Option<Size>,

    /// A path or a hub name, for checkpoints that have no tokenizer
    #[arg(long, value_name = "PATH", help_heading = "Model")]
    tokenizer: Option<PathBuf>,
    /// A transformers config.json for checkpoints that have none, or nanochat's constants
    #[arg(long, value_name = "PATH", help_heading = "Model")]
    model_config: Option<PathBuf>,
    /// The model that an adapter applies to
    #[arg(long, value_name = "PATH", help_heading = "Model")]
    base: Option<PathBuf>,
    /// For QLoRA: how bitsandbytes quantised that model, with -double for double quantisation [default: auto, as the run records]
    #[arg(long, alias = "base-quantization", value_name = "KIND", help_heading = "Model", value_parser = PossibleValuesParser::new(BaseQuantisation::NAMES).try_map(|name| serde_json::from_value::<BaseQuantisation>(name.into())))]
    base_quantisation: Option<BaseQuantisation>,
    /// The model that preference pairs are scored against: a folder or a cached hub name [default: an adapter's base]
    #[arg(long, value_name = "PATH", help_heading = "Model")]
    reference: Option<PathBuf>,
    /// Your own program for the forward pass, as in "python my_scorer.py"
    #[arg(long, value_name = "COMMAND", help_heading = "Model")]
    scorer: Option<String>,
}

impl EvalOptions {
    /// The flags as settings, with `dir` as the run and every path made absolute.
    pub fn section(self, dir: Option<PathBuf>) -> Result<Section> {
        let section = Section {
            dir: dir.map(AnyPath),
            val: (!self.val.is_empty()).then(|| Sets(self.val.into_iter().map(named_set).collect())),
            train: self.train.map(AnyPath),
            text_field: self.text_field,
            turns: self.turns,
            sample_bytes: self.sample_bytes,
            context: self.context,
            prompts: self.prompts.map(AnyPath),
            max_new_tokens: self.max_new_tokens,
            temperature: self.temperature,
            seed: self.seed,
            ignore_eos: self.ignore_eos.then_some(true),
            tasks: (!self.task.is_empty()).then(|| self.task.into_iter().map(TaskRequest::named).collect()),
            task_data: self.task_data.map(AnyPath),
            shots: self.shots,
            limit: self.limit,
            device: self.device,
            precision: self.precision,
            threads: self.threads,
            memory_limit: self.memory_limit,
            tokenizer: self.tokenizer.map(AnyPath),
            model_config: self.model_config.map(AnyPath),
            base: self.base.map(AnyPath),
            base_quantisation: self.base_quantisation,
            reference: self.reference.map(AnyPath),
            scorer: self.scorer.map(|command| command.split_whitespace().map(str::to_owned).collect()),
            ..Section::default()
        };
        Ok(section.anchored(&std::env::current_dir()?))
    }
}

/// `NAME=FILE`, unless a file has that very name, as in `split=val/part.parquet`.
fn named_set(given: OsString) -> (String, AnyPath) {
    let at = given.as_bytes().iter().position(|&byte| byte == b'=' || byte == b'/');
    match at
        .filter(|&at| given.as_bytes()[at] == b'=' && !Path::new(&given).exists())
        .map(|at| given.as_bytes().split_at(at))
    {
        Some((name, rest)) => {
            (String::from_utf8_lossy(name).into_owned(), AnyPath(std::ffi::OsStr::from_bytes(&rest[1..]).into()))
        }
        None => (Sets::UNNAMED.into(), AnyPath(given.into())),
    }
}

#[derive(clap::Args, Clone)]
pub struct StateOption {
    /// Where results are kept [default: $STEPWATCH_STATE, else ~/.local/state/stepwatch]
    #[arg(long, value_name = "DIR")]
    pub state: Option<PathBuf>,
}

impl StateOption {
    pub fn open(&self) -> Result<Store> {
        let dir = config::state_dir(self.state.as_deref())?;
        Store::read(&dir)?.ok_or_else(|| {
            fault!(
                Unreadable,
                "{} holds no results",
                dir.display(),
                advice = "start `stepwatch watch`, or give the --state that it uses"
            )
        })
    }
}
