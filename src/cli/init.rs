//! `stepwatch init`

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::terminal::Output;
use crate::escape::printable;
use crate::fault::{fault, refuse};
use crate::files;
use crate::layout::{self, Checkpoint};
use crate::text::corpus;

#[derive(clap::Args)]
pub struct Args {
    /// The folder that the trainer saves to. It need not exist yet
    run_dir: PathBuf,
    /// The file to write, which must not exist
    #[arg(long, value_name = "FILE", default_value = "watch.yaml")]
    out: PathBuf,
}

const VAL_WORDS: [&str; 5] = ["val", "valid", "validation", "eval", "dev"];
const TRAIN_WORDS: [&str; 2] = ["train", "training"];

pub fn run(args: Args, output: &Output) -> Result<()> {
    let [dir, out] =
        [std::path::absolute(&args.run_dir)?, std::path::absolute(&args.out)?].map(|path| files::canonical(&path));
    if out.starts_with(&dir) {
        refuse!(
            Usage,
            "{} would be inside the run folder, where stepwatch never writes",
            out.display(),
            advice = "give another place with --out"
        );
    }
    let folder = files::parent(&out);
    // JSON is YAML too, and it keeps any character of a path from being read as syntax.
    let written = |path: &Path| {
        serde_json::json!(crate::record::AnyPath(path.strip_prefix(folder).unwrap_or(path).to_owned())).to_string()
    };
    let checkpoint = Checkpoint::inspect(&layout::latest(&dir)).ok();
    let facts = checkpoint.as_ref().map(|found| found.facts.clone()).unwrap_or_default();
    let line = |key: &str, own: Option<&Path>, words: &[&str]| match (own, guess(&[folder, files::parent(&dir)], words))
    {
        (Some(own), _) => format!("# {key}: {}  # the trainer's own, which is found without this line", written(own)),
        (None, Some(found)) => {
            format!("{key}: {}  # found by its name; check that it is the right one", written(&found))
        }
        (None, None) => format!("# {key}: data/{key}.jsonl"),
    };
    let found = checkpoint.as_ref().map_or("No checkpoint is there yet.".into(), |found| {
        format!("It holds {} checkpoints.", found.format.describe())
    });
    let hidden = facts
        .hides_overfitting
        .as_ref()
        .map_or(String::new(), |why| format!("\n    # Overfitting will not show: {why}."));
    let text = format!(
        include_str!("init.yaml"),
        found = found,
        hidden = hidden,
        dir = written(&dir),
        val = line("val", facts.own_val.as_deref(), &VAL_WORDS),
        train = line("train", facts.own_train.as_deref(), &TRAIN_WORDS),
    );
    let created = std::fs::File::create_new(&out).and_then(|mut file| file.write_all(text.as_bytes()));
    created.map_err(|error| {
        fault!(Other, "cannot write {}: {error}", out.display(), advice = "give another file with --out")
    })?;
    let shown = printable(&args.out.display().to_string());
    output.print(&serde_json::json!({"path": out.to_string_lossy()}), || {
        format!("Wrote {shown}. Look over its `val` and `train`, then run:\n  stepwatch check --config {shown}\n  stepwatch watch --config {shown}")
    })
}

/// The one data file in these folders, or in their `data`, that has one of `words` in its name.
fn guess(folders: &[&Path], words: &[&str]) -> Option<PathBuf> {
    let is_named = |path: &PathBuf| {
        files::name(path).to_lowercase().split(|c: char| !c.is_alphabetic()).any(|word| words.contains(&word))
    };
    let is_output = |path: &PathBuf| {
        ["result", "log", "arg", "config", "metric"].iter().any(|word| files::name(path).contains(word))
    };
    let places = folders.iter().flat_map(|folder| [folder.to_path_buf(), folder.join("data")]);
    let mut found: Vec<_> = places
        .flat_map(|place| files::children(&place))
        .filter(|path| corpus::is_data(path) && is_named(path) && !is_output(path))
        .collect();
    found.sort();
    found.dedup();
    found.pop().filter(|_| found.is_empty())
}
