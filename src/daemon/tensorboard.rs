//! A run's curves and generations as a TensorBoard event file. Field numbers are those of TensorFlow's
//! `event.proto`, `summary.proto` and `tensor.proto`.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::escape::printable;
use crate::files;
use crate::history::CheckpointState;
use crate::record::{Preference, digest, now};
use crate::status::{Checkpoint, Run, sheet};
use crate::store::{PromptRow, Store};

/// The file being added to, and a digest of each checkpoint in it.
#[derive(Default)]
pub struct EventFile {
    path: PathBuf,
    written: Vec<String>,
}

/// Where a run's events go.
pub fn events_folder(state: &Path, run: &str) -> PathBuf {
    state.join("tensorboard").join(crate::control::as_path(run))
}

/// Removes our files, and the folder if that leaves it empty.
pub fn remove_events(folder: &Path) {
    for path in files::children(folder).iter().filter(|path| files::name(path).ends_with(".stepwatch")) {
        let _ = fs::remove_file(path);
    }
    let _ = fs::remove_dir(folder);
}

impl EventFile {
    /// TensorBoard takes a step that goes down for a restart, and drops what came after it. So checkpoints are added
    /// in order, and if an earlier one has changed, a new file replaces the old.
    pub fn sync(&mut self, run: &Run, store: &Store) -> Result<()> {
        let folder = &events_folder(&store.state, &run.summary.name);
        // The run has been renamed. Its file is gone already if another has taken its name.
        if !self.path.starts_with(folder) && fs::remove_file(&self.path).is_ok() {
            let _ = fs::remove_dir(files::parent(&self.path));
        }
        let scored: Vec<_> =
            run.checkpoints.iter().filter(|checkpoint| checkpoint.state == CheckpointState::Evaluated).collect();
        let prompts = store.prompts(run.summary.id)?;
        let wanted: Vec<_> = scored
            .iter()
            .map(|checkpoint| {
                digest(&(checkpoint.id, &checkpoint.splits, checkpoint.sheet, &checkpoint.tasks, prompts.len()))
            })
            .collect();
        // Until this succeeds, the file is not known to be whole.
        let written = std::mem::take(&mut self.written);
        let from = if wanted.starts_with(&written) && self.path.exists() { written.len() } else { 0 };
        let mut bytes = if from == 0 { record(now(), 0, &delimited(3, b"brain.Event:2")) } else { Vec::new() };
        for checkpoint in &scored[from..] {
            let values = [scalars(checkpoint), texts(store, &prompts, checkpoint)?].concat();
            bytes.extend(record(checkpoint.saved_at, checkpoint.step, &delimited(5, &values)));
        }
        if from > 0 {
            File::options().append(true).open(&self.path)?.write_all(&bytes)?;
        } else {
            fs::create_dir_all(folder)?;
            let old = files::children(folder);
            self.path = folder.join(format!("events.out.tfevents.{:.6}.stepwatch", now()));
            files::write_whole(&self.path, &bytes)?;
            old.iter().filter(|path| files::name(path).ends_with(".stepwatch")).try_for_each(fs::remove_file)?;
        }
        self.written = wanted;
        Ok(())
    }
}

fn scalars(checkpoint: &Checkpoint) -> Vec<u8> {
    let losses = checkpoint.splits.0.iter().flat_map(|(split, figures)| {
        let own = [
            ("loss", figures.loss),
            ("perplexity", figures.perplexity),
            ("bpb", figures.bpb),
            ("share", figures.share),
        ];
        let preference = figures.preference.into_iter().flat_map(Preference::named);
        own.into_iter().chain(preference).map(move |(name, value)| (format!("{name}/{split}"), value))
    });
    let health = checkpoint.sheet.unwrap_or_default();
    let health = [
        ("repetition", health.repetition),
        ("copied", health.copied),
        ("copied_searched", health.copied_gap.and(health.searched())),
        ("pass_rate", health.pass_rate),
    ];
    let tasks = checkpoint.tasks.0.iter().flat_map(|(task, figures)| {
        figures.measures.iter().map(move |measure| (format!("tasks/{task}/{}", measure.name), measure.value))
    });
    let all = losses
        .chain(tasks)
        .chain(health.into_iter().filter_map(|(name, value)| Some((format!("sheet/{name}"), value?))));
    all.flat_map(|(tag, value)| {
        delimited(1, &[delimited(1, tag.as_bytes()), vec![2 << 3 | 5], (value as f32).to_le_bytes().into()].concat())
    })
    .collect()
}

fn texts(store: &Store, prompts: &[PromptRow], checkpoint: &Checkpoint) -> Result<Vec<u8>> {
    const STRING_TYPE: u8 = 7;
    let written =
        prompts.iter().zip(sheet::column(store, prompts, checkpoint.id)?).filter_map(|(prompt, continuation)| {
            let continuation = continuation.filter(|one| one.skipped.is_none() && !prompt.retired)?;
            // TensorBoard renders Markdown, in which indented lines stay as they are.
            let text: String = format!("{} ▸ {}", prompt.prompt, continuation.text)
                .split('\n')
                .map(|line| format!("    {}\n", printable(line)))
                .collect();
            let tensor = [vec![1 << 3, STRING_TYPE], delimited(2, &[]), delimited(8, text.as_bytes())].concat();
            let metadata = delimited(1, &delimited(1, b"text"));
            Some(delimited(
                1,
                &[
                    delimited(1, format!("generations/{}", prompt.id).as_bytes()),
                    delimited(9, &metadata),
                    delimited(8, &tensor),
                ]
                .concat(),
            ))
        });
    Ok(written.flatten().collect())
}

fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

/// A field that holds bytes, a string or a message.
fn delimited(field: u8, content: &[u8]) -> Vec<u8> {
    [&[field << 3 | 2], &varint(content.len() as u64)[..], content].concat()
}

/// One event in its TFRecord frame.
fn record(wall_time: f64, step: u64, what: &[u8]) -> Vec<u8> {
    let event = [&[1 << 3 | 1], &wall_time.to_le_bytes()[..], &[2 << 3], &varint(step), what].concat();
    let checked = |bytes: &[u8]| {
        [bytes, &crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()].concat()
    };
    [checked(&(event.len() as u64).to_le_bytes()), checked(&event)].concat()
}
