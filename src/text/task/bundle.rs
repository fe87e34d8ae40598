//! CORE's tasks, as nanochat's `eval_bundle` lists them.

use std::collections::HashMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::config::task::Definition;
use crate::config::{TaskRequest, parse_yaml, read_yaml};
use crate::fault::{fault, refuse};
use crate::job::TaskOrder;
use crate::record::Baseline;
use crate::text::corpus::Corpus;
use crate::{files, hub};

const HOME: &str = "https://karpathy-public.s3.us-west-2.amazonaws.com/eval_bundle.zip";
const FOLDER: &str = "eval_bundle";
const LIST: &str = "core.yaml";
const MAX_UNPACKED_BYTES: u64 = 1 << 30;

#[derive(Deserialize)]
struct List {
    icl_tasks: Vec<Listed>,
}

#[derive(Deserialize)]
struct Listed {
    label: String,
    dataset_uri: String,
    num_fewshot: Vec<usize>,
    icl_task_type: String,
    continuation_delimiter: Option<String>,
}

/// The task with this label; with none, all whose files are there.
pub fn orders(request: &TaskRequest, label: &str, given: Option<&Path>) -> Result<Vec<TaskOrder>> {
    let bundle = locate(given)?;
    let (mut listed, chances) = (read_yaml::<List>(&bundle.join(LIST))?.icl_tasks, chances(&bundle)?);
    let labels = listed.iter().map(|task| task.label.as_str()).collect::<Vec<_>>().join(", ");
    let data = |task: &Listed| bundle.join("eval_data").join(&task.dataset_uri);
    listed.retain(|task| if label.is_empty() { data(task).exists() } else { task.label == label });
    if listed.is_empty() {
        refuse!(Usage, "{} has no data for {}", bundle.display(), request.name, advice = "it lists {labels}");
    }
    let together = label.is_empty().then_some(listed.len());
    let types: HashMap<String, Definition> = parse_yaml(include_str!("built-in/core.yaml"), LIST.as_ref())?;
    let order = |task: Listed| {
        let lacking = |what: &str| fault!(Corrupt, "{} gives {} no {what}", bundle.display(), task.label);
        let definition = Definition {
            shots: *task.num_fewshot.first().ok_or_else(|| lacking("number of shots"))?,
            delimiter: task.continuation_delimiter.clone(),
            ..types.get(&task.icl_task_type).ok_or_else(|| lacking("known icl_task_type"))?.clone()
        };
        let chance = *chances.get(&task.label).ok_or_else(|| lacking("random baseline"))?;
        let order = super::order(format!("core/{}", task.label), definition, request)?;
        TaskOrder { baseline: Some(Baseline { chance, together }), ..order }.with_files(|_, _| Ok(vec![data(&task)]))
    };
    listed.into_iter().map(order).collect()
}

/// Each task's accuracy by guessing.
fn chances(bundle: &Path) -> Result<HashMap<String, f64>> {
    let mut chances = HashMap::new();
    Corpus::open(&bundle.join("eval_meta_data.csv"), None, 0)?.rows(false, &mut |row| {
        let cell = |name: &str| row[name].as_str().map(str::trim);
        let percent =
            cell("Random baseline").and_then(|cell| cell.parse().ok()).filter(|percent| (0.0..100.0).contains(percent));
        chances
            .extend(cell("Eval Task").zip(percent).map(|(task, percent): (_, f64)| (task.to_owned(), 0.01 * percent)));
        Ok(true)
    })?;
    Ok(chances)
}

fn locate(given: Option<&Path>) -> Result<PathBuf> {
    let holding =
        |folder: &Path| [folder.to_owned(), folder.join(FOLDER)].into_iter().find(|place| place.join(LIST).exists());
    if let Some(bundle) = given.and_then(holding) {
        return Ok(bundle);
    }
    let url = std::env::var("STEPWATCH_CORE_URL").unwrap_or(HOME.into());
    let unpack = |folder: &Path| {
        tracing::info!("downloading {url}");
        let (mut archive, mut room) =
            (zip::ZipArchive::new(std::io::Cursor::new(hub::fetch(&url)?))?, MAX_UNPACKED_BYTES);
        for index in 0..archive.len() {
            let entry = archive.by_index(index)?;
            let Some(path) = entry.enclosed_name().filter(|_| entry.is_file()).map(|name| folder.join(name)) else {
                continue;
            };
            std::fs::create_dir_all(files::parent(&path))?;
            room -= std::io::copy(&mut entry.take(room), &mut std::fs::File::create(path)?)?;
            anyhow::ensure!(room > 0, "it unpacks to over 1 GiB");
        }
        holding(folder).map(drop).context("it holds no core.yaml")
    };
    let found =
        hub::downloaded("core", unpack).and_then(|folder| holding(&folder).context("the cached copy is damaged"));
    found.map_err(|error| {
        fault!(Unreadable, "core: cannot download {url} ({error:#})", advice = "give --task-data the unpacked {FOLDER}")
    })
}
