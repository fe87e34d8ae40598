//! Reading small files, with a size limit and the path in every error.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Context, Result};
use regex::{Captures, Regex};
use serde::de::DeserializeOwned;

use crate::fault::{fault, refuse};

/// The most that is read into memory as one config, tokenizer, log or pickle.
pub const MAX_FILE_BYTES: u64 = 128 << 20;

/// Opens a regular file. A pipe would block for ever, and could not be read twice.
pub fn open(path: &Path) -> Result<File> {
    let context = || format!("cannot read {}", path.display());
    if !path.metadata().with_context(context)?.is_file() {
        refuse!(Unreadable, "{} is not a regular file", path.display(), advice = "give the path of a file");
    }
    File::open(path).with_context(context)
}

fn open_small(path: &Path) -> Result<File> {
    let file = open(path)?;
    if file.metadata()?.len() > MAX_FILE_BYTES {
        refuse!(Unsupported, "{} is over the limit of 128 MiB for this kind of file", path.display());
    }
    Ok(file)
}

pub fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open_small(path)?.read_to_end(&mut bytes).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(bytes)
}

/// A reader of UTF-8 that honours a byte-order mark.
pub fn decoded(bytes: impl Read) -> impl Read {
    encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}

pub fn read_text(path: &Path) -> Result<String> {
    std::io::read_to_string(decoded(open_small(path)?))
        .map_err(|error| fault!(Corrupt, "{}: {error}", path.display(), advice = "save it as UTF-8"))
}

/// Parses JSON as Python writes it: a bare `NaN` or `Infinity` becomes the string `"NaN"`.
pub fn parse_json<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    static TOKEN: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"|(NaN|-?Infinity)"#).expect("a valid pattern"));
    serde_json::from_str(text).or_else(|_| {
        let quote = |found: &Captures| found.get(1).map_or(&found[0], |_| "\"NaN\"").to_owned();
        serde_json::from_str(&TOKEN.replace_all(text, quote))
    })
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    parse_json(&read_text(path)?).map_err(|error| fault!(Corrupt, "{} is not valid JSON: {error}", path.display()))
}

/// The JSON in `path`, or null if there is no such file.
pub fn read_json_if_present(path: &Path) -> Result<serde_json::Value> {
    if path.exists() { read_json(path) } else { Ok(serde_json::Value::Null) }
}

/// The entries of a folder in name order; none if it cannot be listed.
pub fn children(dir: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = dir.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// As [`children`], for a search that may stray into a folder of data: it stops at a few thousand.
pub fn first_children(dir: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = first_entries(dir).map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn first_entries(dir: &Path) -> impl Iterator<Item = std::fs::DirEntry> {
    dir.read_dir().into_iter().flatten().flatten().take(4096)
}

/// The folders up to `depth` levels below `dir`, nearest first, and no more than a few hundred. Links, hidden folders
/// and those that `enter` turns down are left out, with all below them.
pub fn folders_below(dir: &Path, depth: usize, mut enter: impl FnMut(&Path) -> bool) -> Vec<PathBuf> {
    const MOST: usize = 512;
    let (mut found, mut level) = (Vec::new(), vec![dir.to_owned()]);
    for _ in 0..depth {
        let entries = level.iter().flat_map(|above| first_entries(above));
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        let visible = folders.map(|entry| entry.path()).filter(|folder| !name(folder).starts_with('.'));
        level = visible.filter(|folder| enter(folder)).take(MOST - found.len()).collect();
        level.sort();
        found.extend_from_slice(&level);
    }
    found
}

/// Whether this part of a path would be read as a glob.
pub fn is_wildcard(part: &std::ffi::OsStr) -> bool {
    part.to_str().is_some_and(|text| text.contains(['*', '?', '[']))
}

/// None if the path holds no wildcard, or exists as it is written.
pub fn wildcards(pattern: &Path) -> Result<Option<glob::Pattern>> {
    let Some(text) = pattern.to_str().filter(|_| is_wildcard(pattern.as_os_str()) && !pattern.exists()) else {
        return Ok(None);
    };
    glob::Pattern::new(text).map(Some).map_err(|error| fault!(Usage, "{text} is not a valid pattern: {error}"))
}

/// The path itself if it has no [`wildcards`], else whatever matches it.
pub fn expand(pattern: &Path) -> Result<Vec<PathBuf>> {
    match wildcards(pattern)? {
        None => Ok(vec![pattern.to_owned()]),
        Some(pattern) => Ok(glob::glob(pattern.as_str())?.flatten().collect()),
    }
}

/// The last component of a path, for matching and for messages.
pub fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// The folder that holds `path`.
pub fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// The path with links resolved as far as it exists, so that it is the same before and after its folder is made.
pub fn canonical(path: &Path) -> PathBuf {
    let resolved =
        path.ancestors().find_map(|above| Some((above.canonicalize().ok()?, path.strip_prefix(above).ok()?)));
    resolved.map_or(path.to_owned(), |(above, rest)| above.join(rest).components().collect())
}

/// What `look` gives, unless a mount that does not answer holds it up for a second.
pub fn unless_stuck<T: Send + 'static>(look: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let (sender, answer) = std::sync::mpsc::channel();
    std::thread::spawn(move || sender.send(look()));
    answer.recv_timeout(std::time::Duration::from_secs(1)).ok()
}

/// The figures of the file system that holds `path`.
pub fn file_system(path: &Path) -> Option<libc::statfs> {
    let path = std::ffi::CString::new(path.as_os_str().as_encoded_bytes()).ok()?;
    // SAFETY: the path is a valid C string, and the struct is plain data that the call fills.
    unsafe {
        let mut about: libc::statfs = std::mem::zeroed();
        (libc::statfs(path.as_ptr(), &mut about) == 0).then_some(about)
    }
}

/// All that is at and below a path, not following links.
pub fn bytes_under(path: &Path) -> u64 {
    match path.symlink_metadata() {
        Ok(about) if about.is_dir() => {
            children(path).iter().map(|child| bytes_under(child)).fold(0, u64::saturating_add)
        }
        Ok(about) => about.len(),
        Err(_) => 0,
    }
}

/// Writes a file so that readers see all of it or none of it.
pub fn write_with(path: &Path, fill: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
    let write = || {
        let mode = std::os::unix::fs::PermissionsExt::from_mode(0o666);
        let mut draft = tempfile::Builder::new().permissions(mode).tempfile_in(parent(&std::path::absolute(path)?))?;
        fill(draft.as_file_mut())?;
        anyhow::Ok(draft.persist(path).map(drop).map_err(|failed| failed.error)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

pub fn write_whole(path: &Path, bytes: &[u8]) -> Result<()> {
    write_with(path, |file| Ok(std::io::Write::write_all(file, bytes)?))
}

/// What separates the cells of a table with this first line. Spreadsheets in much of the world write semicolons.
pub fn delimiter(header: &[u8]) -> Option<u8> {
    let present = b";\t,".iter().copied().filter(|delimiter| header.contains(delimiter));
    present.max_by_key(|&delimiter| memchr::memchr_iter(delimiter, header).count())
}

/// A model's config, given as the file or as its folder.
pub fn config_at(path: &Path) -> PathBuf {
    if path.is_dir() { path.join("config.json") } else { path.to_owned() }
}
