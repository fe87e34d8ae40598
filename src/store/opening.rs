//! Opening the database: as its one writer, or as a reader that changes nothing.

use std::fs::{File, TryLockError};
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rusqlite::{Connection, OpenFlags};

use super::migration::FORMAT;
use super::{DATABASE, Store};
use crate::fault::{Cause, Fault, refuse};
use crate::files;

const LOCK: &str = "lock";

/// A reader holds the lock for an instant, to see whether a daemon does.
const LOCK_PATIENCE: Duration = Duration::from_millis(300);

impl Store {
    /// Opens the store for writing, making it if need be. Only one process can at a time.
    pub fn own(state: &Path) -> Result<Self> {
        // Generations can echo private training data.
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(state).with_context(|| {
            format!("cannot make the state directory {}; give another with --state", state.display())
        })?;
        let lock = lock(state)?;
        let mut store = Self::connect(
            state,
            &state.join(DATABASE),
            OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_CREATE,
        )?;
        store.lock = Some(lock);
        let format = store.format()?;
        let prepare = || {
            // A write-ahead log needs memory shared between all readers and the writer, which a network cannot give.
            store.pragma("journal_mode", if is_networked(state) { "delete" } else { "wal" })?;
            store.pragma("synchronous", "full")?;
            if format < FORMAT {
                store.migrate(format)?;
            }
            store.pragma("foreign_keys", true)?;
            store.execute("UPDATE runs SET watched = 0 WHERE watched", [])
        };
        prepare().with_context(|| format!("cannot write {}", store.path.display()))?;
        Ok(store)
    }

    /// Opens the store for reading; none if nothing has been recorded there.
    pub fn read(state: &Path) -> Result<Option<Self>> {
        let path = state.join(DATABASE);
        if !path.try_exists().with_context(|| format!("cannot read {}", path.display()))? {
            return Ok(None);
        }
        // Not opened read-only, so that it can undo what a killed writer left half done. SQLite falls back to that if it must.
        let mut store = Self::connect(state, &path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        let format = match store.format() {
            // Even to read a write-ahead log, SQLite must make files beside it, which a read-only folder forbids.
            Err(error) if Fault::of(&error).cause == Cause::Other && store.connection.is_readonly("main")? => {
                store = Self::private_copy(state, |copy| copy_files(&path, copy))?;
                store.format()?
            }
            format => format?,
        };
        if format == 0 {
            return Ok(None);
        }
        // Only its owner may migrate it, and that may be an earlier version that is still running.
        if format < FORMAT {
            store = Self::private_copy(state, |copy| {
                store.execute("VACUUM INTO ?", [crate::record::AnyPath(copy.to_owned())]).map(drop)
            })?;
            store.migrate(format)?;
        }
        store.pragma("query_only", true)?;
        Ok(Some(store))
    }

    /// Asks whoever owns the store, now or next, to forget these runs.
    pub fn ask_to_forget(state: &Path, runs: &[crate::record::RunId]) -> Result<()> {
        let store = Self::connect(state, &state.join(DATABASE), OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        if store.format()? < FORMAT {
            refuse!(Other, "an earlier stepwatch is using {}", state.display(), advice = "restart it first");
        }
        for run in runs {
            store.execute("UPDATE runs SET forgetting = 1 WHERE id = ?", [run])?;
        }
        Ok(())
    }

    /// Whether a daemon has the store now.
    pub fn is_owned(state: &Path) -> bool {
        File::open(state.join(LOCK)).is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    /// Whether it is a reader's own copy, which another reader would have to make again.
    pub fn is_copy(&self) -> bool {
        self.copy.is_some()
    }

    fn private_copy(state: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<Self> {
        let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
        let path = folder.path().join(DATABASE);
        fill(&path)
            .with_context(|| format!("cannot read {} through a temporary copy", state.join(DATABASE).display()))?;
        let mut store = Self::connect(state, &path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        store.copy = Some(folder);
        Ok(store)
    }

    fn connect(state: &Path, file: &Path, flags: OpenFlags) -> Result<Self> {
        let connection = Connection::open_with_flags(file, flags | OpenFlags::SQLITE_OPEN_NO_MUTEX)
            .with_context(|| format!("cannot open {}", file.display()))?;
        connection.busy_timeout(Duration::from_secs(5))?;
        connection.set_prepared_statement_cache_capacity(64);
        Ok(Self { connection, state: state.to_owned(), path: state.join(DATABASE), lock: None, copy: None })
    }

    fn format(&self) -> Result<usize> {
        let read = self.rows("PRAGMA user_version", [], |row| row.get::<_, u32>(0));
        let format = read.with_context(|| format!("cannot read {}", self.path.display()))?[0] as usize;
        if format > FORMAT {
            refuse!(
                Unsupported,
                "{} was written by a newer stepwatch (format {format}, and this one reads up to {FORMAT})",
                self.path.display(),
                advice = "upgrade, or give another --state"
            );
        }
        Ok(format)
    }
}

/// With whatever its writer had not yet moved into it.
fn copy_files(database: &Path, copy: &Path) -> Result<()> {
    for ending in ["", "-wal", "-journal"] {
        let [from, to] = [database, copy].map(|path| path.with_file_name(format!("{DATABASE}{ending}")));
        if from.exists() {
            std::io::copy(&mut files::open(&from)?, &mut File::create(to)?)?;
        }
    }
    Ok(())
}

fn lock(state: &Path) -> Result<File> {
    let path = state.join(LOCK);
    let mut file = File::options()
        .append(true)
        .create(true)
        .open(&path)
        .with_context(|| format!("cannot write {}", path.display()))?;
    let deadline = Instant::now() + LOCK_PATIENCE;
    loop {
        match file.try_lock() {
            Ok(()) => break,
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => std::thread::sleep(LOCK_PATIENCE / 30),
            Err(TryLockError::WouldBlock) => refuse!(
                Other,
                "another stepwatch (process {}) is using {}",
                files::read_text(&path).unwrap_or_default().trim(),
                state.display(),
                advice = "add this run to its config, or give this one its own --state and --listen"
            ),
            Err(TryLockError::Error(error)) => {
                refuse!(Other, "cannot lock {}: {error}", path.display(), advice = "give a --state on a local disk")
            }
        }
    }
    // The number only improves the message above, so a full disk need not stop us here.
    let _ = file.set_len(0).and_then(|()| writeln!(file, "{}", std::process::id()));
    Ok(file)
}

fn is_networked(path: &Path) -> bool {
    // NFS, SMB, CIFS, SMB2, Lustre, GPFS, BeeGFS, Ceph, AFS, 9P, WEKA, and anything through FUSE.
    const MAGIC: [u32; 12] = [
        0x6969,
        0x517b,
        0xff53_4d42,
        0xfe53_4d42,
        0x0bd0_0bd0,
        0x4750_4653,
        0x1983_0326,
        0x00c3_6400,
        0x5346_414f,
        0x0102_1997,
        0x1803_1977,
        0x6573_5546,
    ];
    files::file_system(path).is_some_and(|about| MAGIC.contains(&(about.f_type as u32)))
}
