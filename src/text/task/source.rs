//! Where a public task's rows are: in the user's folder, else on the hub.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::fault::fault;
use crate::job::TaskOrder;
use crate::text::corpus::{self, Corpus};
use crate::{files, hub};

pub fn files_at(path: &Path) -> Result<Vec<PathBuf>> {
    Ok(Corpus::open(path, None, 0)?.shards.into_iter().map(|shard| shard.path).collect())
}

/// The data files of a folder that have the split as a word of their name. Of two formats, the first is taken.
fn split_in(folder: &Path, split: &str) -> Vec<PathBuf> {
    let is_named = |path: &Path| files::name(path).split(|c: char| !c.is_alphanumeric()).any(|word| word == split);
    let mut found = files::children(folder);
    found.retain(|path| corpus::is_data(path) && is_named(path) && !files::name(path).starts_with('.'));
    let ending = found.first().map(|first| first.extension().map(ToOwned::to_owned));
    found.retain(|path| Some(path.extension().map(ToOwned::to_owned)) == ending);
    found
}

/// `wanted` is a folder and a split. If the task is `alone`, `given` may be that folder under any name, or the file.
pub fn find(order: &TaskOrder, wanted: &str, given: Option<&Path>, alone: bool) -> Result<Vec<PathBuf>> {
    let (name, split) = wanted.rsplit_once('/').unwrap_or(("", wanted));
    let dataset = order.definition.hub.as_deref().unwrap_or_default();
    if let Some(file) = given.filter(|given| alone && given.is_file() && wanted == order.definition.data) {
        return Ok(vec![file.to_owned()]);
    }
    let itself = given.filter(|given| alone || files::name(given) == name).map(Path::to_owned);
    // The hub keeps a split under its configuration, or under `data`.
    let below =
        ["", dataset.rsplit('/').next().unwrap_or_default(), "data", order.group.as_deref().unwrap_or_default()];
    let folders: Vec<_> = given.map(|given| given.join(name)).into_iter().chain(itself).collect();
    let whole = folders.iter().flat_map(|folder| below.map(|below| split_in(&folder.join(below), split)));
    let by_group = folders
        .iter()
        .take(usize::from(order.definition.group.is_some()))
        .map(|folder| files::children(folder).iter().flat_map(|group| split_in(group, split)).collect());
    whole.chain(by_group).find(|found| !found.is_empty()).map_or_else(|| hub::dataset(dataset, split), Ok).map_err(
        |error| {
            let place = given.map_or("DIR".into(), |given| given.display().to_string());
            let task = &order.name;
            fault!(
                Unreadable,
                "{task}: cannot download {dataset} ({error:#})",
                advice = "save it as {place}/{wanted}.jsonl or .parquet, for --task-data {place}"
            )
        },
    )
}
