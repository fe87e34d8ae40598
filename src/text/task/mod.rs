//! Tasks: from a name or a YAML file to an order, and from an order to its items.

mod bundle;
mod fields;
mod items;
pub mod marking;
mod random;
mod selection;
mod source;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub use fields::is_space;
pub use items::{Item, Items};

use crate::config::task::{Definition, Kind};
use crate::config::{MAX_NEW_TOKENS, MAX_SHOTS, Settings, TaskRequest, TaskSettings, parse_yaml, path_from, read_yaml};
use crate::fault::refuse;
use crate::files;
use crate::job::TaskOrder;
use crate::record::{AnyPath, digest};

macro_rules! built_in {
    ($($name:literal),+) => { [$(($name, include_str!(concat!("built-in/", $name, ".yaml")))),+] };
}

const BUILT_IN: [(&str, &str); 13] = built_in![
    "hellaswag",
    "arc_easy",
    "arc_challenge",
    "piqa",
    "winogrande",
    "lambada_openai",
    "mmlu",
    "gsm8k",
    "wikitext",
    "chat/arc_easy",
    "chat/arc_challenge",
    "chat/mmlu",
    "chat/gsm8k"
];

/// Finds each task's files, and downloads those that are not there.
pub fn orders(tasks: &TaskSettings, settings: &Settings) -> Result<Vec<TaskOrder>> {
    let folder = tasks.data.as_deref();
    if let Some(missing) = folder.filter(|folder| !folder.exists() && !tasks.requests.is_empty()) {
        refuse!(Unreadable, "there is no {}", missing.display(), advice = "check --task-data");
    }
    let mut orders = Vec::new();
    for request in &tasks.requests {
        match request.name.split_once('/').unwrap_or((&request.name, "")) {
            _ if request.is_file() => orders.push(own(request, folder)?),
            ("core", label) => orders.extend(bundle::orders(request, label, folder)?),
            _ => orders.push(built_in(request, folder, tasks.requests.len() == 1)?),
        }
    }
    for index in 0..orders.len() {
        let (earlier, order) = orders.split_at_mut(index);
        let order = &mut order[0];
        if earlier.iter().any(|other| other.name == order.name) {
            refuse!(
                Usage,
                "two tasks are named {}",
                order.name,
                advice = "ask for each once, and give your own a `name`"
            );
        }
        // The contents count and the places do not, so that data can be moved, and an edit is noticed.
        let hash = |path: &AnyPath| Ok(xxhash_rust::xxh3::xxh3_64(&files::read_bytes(path)?));
        let contents = order.data.iter().chain(&order.shot_data).map(hash).collect::<Result<Vec<_>>>()?;
        let asked = (&order.name, rules(&order.definition), order.shots, order.limit, order.baseline);
        let key = digest(&(asked, contents, settings.context, settings.model_recipe()));
        order.key = marking::versioned(key, &order.definition);
    }
    Ok(orders)
}

/// A definition less what does not bear on a score.
pub fn rules(definition: &Definition) -> Definition {
    Definition { name: None, data: String::new(), shot_data: None, hub: None, shots: 0, ..definition.clone() }
}

/// With no files yet.
fn order(name: String, definition: Definition, request: &TaskRequest) -> Result<TaskOrder> {
    let shots = request.shots.filter(|_| definition.kind != Kind::Text).unwrap_or(definition.shots);
    if shots > MAX_SHOTS || !(1..=MAX_NEW_TOKENS).contains(&definition.max_new_tokens()) {
        refuse!(Usage, "{name}: give at most {MAX_SHOTS} shots, and max_new_tokens from 1 to {MAX_NEW_TOKENS}");
    }
    let (data, shot_data, key, group, baseline) = Default::default();
    let (limit, every) = (request.limit, request.every.unwrap_or(1));
    Ok(TaskOrder { name, key, definition, data, shot_data, group, shots, limit, baseline, every })
}

impl TaskOrder {
    fn with_files(mut self, find: impl Fn(&Self, &str) -> Result<Vec<PathBuf>>) -> Result<Self> {
        let paths = |given: &str| anyhow::Ok(find(&self, given)?.into_iter().map(AnyPath).collect());
        let shot_data = self.definition.shot_data.as_deref().filter(|_| self.shots > 0);
        (self.data, self.shot_data) = (paths(&self.definition.data)?, shot_data.map_or(Ok(Vec::new()), paths)?);
        Ok(self)
    }
}

fn built_in(request: &TaskRequest, folder: Option<&Path>, alone: bool) -> Result<TaskOrder> {
    let name = &request.name;
    let read = |wanted: &str| {
        let (_, text) = BUILT_IN.iter().find(|(known, _)| *known == wanted)?;
        Some(parse_yaml::<Definition>(text, wanted.as_ref()).expect("the built-in tasks are valid"))
    };
    let one_group = || {
        let (whole, group) = name.rsplit_once('/')?;
        Some((read(whole).filter(|definition| definition.group.is_some())?, Some(group.to_owned())))
    };
    let Some((definition, group)) = read(name).map(|definition| (definition, None)).or_else(one_group) else {
        let names = BUILT_IN.map(|(name, _)| name).join(", ");
        refuse!(
            Usage,
            "there is no task {name}",
            advice = "give a .yaml file, core, core/NAME, mmlu/SUBJECT or one of {names}"
        );
    };
    let order = TaskOrder { group, ..order(name.clone(), definition, request)? };
    order.with_files(|order, split| source::find(order, split, folder, alone))
}

/// Its items are made once now, so that a mistake shows while the user is still there.
fn own(request: &TaskRequest, folder: Option<&Path>) -> Result<TaskOrder> {
    let path = Path::new(&request.name);
    let definition: Definition = read_yaml(path)?;
    let name = definition.name.clone().unwrap_or(path.file_stem().unwrap_or_default().to_string_lossy().into_owned());
    if name.is_empty() || ["core", "core_partial"].contains(&name.as_str()) {
        refuse!(Usage, "{}: give the task another `name` than \"{name}\"", path.display());
    }
    let order = order(name, definition, request)?.with_files(|order, given| match order.definition.hub {
        Some(_) => source::find(order, given, folder, false),
        None => source::files_at(&path_from(files::parent(path), given.as_ref())),
    });
    let tried = order.and_then(|order| {
        marking::Marker::new(&order.definition)?.check(&Items::load(&order)?)?;
        Ok(order)
    });
    tried.with_context(|| path.display().to_string())
}
