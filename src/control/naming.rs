//! What runs, and their folders of copies, are called.

use std::path::{Component, Path, PathBuf};

use super::{BEST, COPIES, Orders};
use crate::record::RunId;

/// Copies go one level down, in a folder of this name, where they would otherwise land among the runs.
pub const KEPT_APART: &str = "stepwatch-kept";

/// As much of a run as it takes to name another.
#[derive(Clone, Debug)]
pub struct Listing {
    pub id: RunId,
    pub name: String,
    pub folder: PathBuf,
}

/// The last part of the folder's path, with as many more as tell it from the other runs and watched folders.
pub fn after_folder<'a>(folder: &Path, others: &'a [Listing], watched: impl Iterator<Item = &'a PathBuf>) -> String {
    let rivals: Vec<_> = others.iter().map(|run| &run.folder).chain(watched).filter(|other| *other != folder).collect();
    let endings = folder.ancestors().skip(1).filter_map(|above| folder.strip_prefix(above).ok());
    let distinct = endings.filter(|ending| !rivals.iter().any(|other| other.ends_with(ending))).chain([folder]);
    let mut names = distinct.map(|name| name.to_string_lossy().into_owned());
    // Two paths that are not UTF-8 can read the same.
    names.find(|name| is_free(name, others)).unwrap_or_else(|| numbered(&folder.to_string_lossy(), others))
}

/// `name~1`, or the next number that is free.
pub fn numbered(name: &str, others: &[Listing]) -> String {
    (1..).map(|number| format!("{name}~{number}")).find(|name| is_free(name, others)).expect("some number is free")
}

fn is_free(name: &str, others: &[Listing]) -> bool {
    others.iter().all(|run| run.name != name)
}

/// A run's name as a path that stays inside whatever folder it is joined to, and clear of another run's copies.
pub fn as_path(name: &str) -> PathBuf {
    let mut path = PathBuf::new();
    for part in Path::new(name).components() {
        let Component::Normal(part) = part else { continue };
        let is_reserved = !path.as_os_str().is_empty() && (part == BEST || part == COPIES);
        path.push(part);
        if is_reserved {
            path.as_mut_os_string().push("_");
        }
    }
    path
}

/// Where the run's copies should be.
pub fn copies_folder(orders: &Orders, name: &str) -> Option<PathBuf> {
    let keep_dir = orders.config.keep_dir.as_ref()?;
    let plain = keep_dir.join(as_path(name));
    let is_among_runs = |pattern: &PathBuf| {
        let reaches_below_keep_dir = pattern.components().count() > keep_dir.components().count();
        reaches_below_keep_dir && may_overlap(pattern, &plain)
    };
    if orders.run_patterns.iter().any(is_among_runs) {
        return Some(keep_dir.join(KEPT_APART).join(as_path(name)));
    }
    Some(plain)
}

/// Whether a folder that the pattern matches could be `path`, or be above or below it.
fn may_overlap(pattern: &Path, path: &Path) -> bool {
    pattern.iter().zip(path).all(|(wanted, part)| {
        let glob = wanted.to_str().and_then(|wanted| glob::Pattern::new(wanted).ok());
        wanted == part || glob.is_some_and(|glob| glob.matches(&part.to_string_lossy()))
    })
}
