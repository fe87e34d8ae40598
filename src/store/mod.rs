//! The SQLite database. One daemon writes it, and any number of commands read it.

mod checkpoints;
mod columns;
mod generations;
mod losses;
mod runs;
mod tasks;

use std::fs::File;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use rusqlite::{Connection, OpenFlags, Params, Row};

pub use checkpoints::{CheckpointRow, Progress};
pub use generations::PromptRow;
pub use losses::{LossRow, ProtocolRow, SampleRow};
pub use runs::{Conditions, RunRow, SplitRow};
pub use tasks::TaskRow;

use crate::fault::refuse;
use crate::files;

const DATABASE: &str = "stepwatch.db";

/// Each brings the schema from the version that is its index to the next.
const MIGRATIONS: [&str; 1] = [include_str!("schema-1.sql")];

pub struct Store {
    connection: Connection,
    pub path: PathBuf,
    /// Held by the writer for as long as it lives.
    _lock: Option<File>,
}

impl Store {
    /// Opens the store for writing, making it if need be. Only one process can at a time.
    pub fn own(state: &Path) -> Result<Self> {
        // Generations can echo private training data.
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(state).with_context(|| {
            format!("cannot make the state directory {}; give another with --state", state.display())
        })?;
        let (path, lock) = (state.join(DATABASE), lock(state)?);
        let store = Self::connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_CREATE, Some(lock))?;
        let version = store.version()?;
        let prepare = || {
            // A write-ahead log needs memory shared between all readers and the writer, which a network cannot give.
            store.connection.pragma_update(None, "journal_mode", if is_networked(state) { "delete" } else { "wal" })?;
            store.connection.pragma_update(None, "synchronous", "full")?;
            store.connection.pragma_update(None, "foreign_keys", true)?;
            for (migration, from) in MIGRATIONS.iter().zip(0..).skip(version) {
                store.transaction(|| {
                    store.connection.execute_batch(migration)?;
                    Ok(store.connection.pragma_update(None, "user_version", from + 1)?)
                })?;
            }
            anyhow::Ok(())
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
        let store = Self::connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE, None)?;
        store.connection.pragma_update(None, "query_only", true)?;
        Ok((store.version()? > 0).then_some(store))
    }

    fn connect(path: PathBuf, flags: OpenFlags, lock: Option<File>) -> Result<Self> {
        let connection = Connection::open_with_flags(&path, flags | OpenFlags::SQLITE_OPEN_NO_MUTEX)
            .with_context(|| format!("cannot open {}", path.display()))?;
        connection.busy_timeout(Duration::from_secs(5))?;
        connection.set_prepared_statement_cache_capacity(64);
        Ok(Self { connection, path, _lock: lock })
    }

    fn version(&self) -> Result<usize> {
        let version: u32 = self
            .connection
            .pragma_query_value(None, "user_version", |row| row.get(0))
            .with_context(|| format!("cannot read {}", self.path.display()))?;
        if version as usize > MIGRATIONS.len() {
            refuse!(
                Unsupported,
                "{} was written by a newer stepwatch (format {version}, and this one reads up to {})",
                self.path.display(),
                MIGRATIONS.len(),
                advice = "upgrade, or give another --state"
            );
        }
        Ok(version as usize)
    }

    /// All that `work` writes is kept or none of it, and all that it reads is of one moment.
    pub fn transaction<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let transaction = self.connection.unchecked_transaction()?;
        let value = work()?;
        transaction.commit()?;
        Ok(value)
    }

    fn execute(&self, sql: &str, parameters: impl Params) -> Result<usize> {
        Ok(self.connection.prepare_cached(sql)?.execute(parameters)?)
    }

    fn insert(&self, sql: &str, parameters: impl Params) -> Result<i64> {
        Ok(self.connection.prepare_cached(sql)?.insert(parameters)?)
    }

    fn rows<T>(
        &self,
        sql: &str,
        parameters: impl Params,
        read: impl FnMut(&Row) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        Ok(self.connection.prepare_cached(sql)?.query_map(parameters, read)?.collect::<Result<_, _>>()?)
    }
}

fn lock(state: &Path) -> Result<File> {
    let path = state.join("lock");
    let mut file = File::options()
        .append(true)
        .create(true)
        .open(&path)
        .with_context(|| format!("cannot write {}", path.display()))?;
    match file.try_lock() {
        Ok(()) => {}
        Err(std::fs::TryLockError::WouldBlock) => {
            let holder = files::read_text(&path).unwrap_or_default();
            refuse!(
                Other,
                "another stepwatch (process {}) is using {}",
                holder.trim(),
                state.display(),
                advice = "add this run to its config, or give this one its own --state and --listen"
            );
        }
        Err(std::fs::TryLockError::Error(error)) => {
            refuse!(Other, "cannot lock {}: {error}", path.display(), advice = "give a --state on a local disk")
        }
    }
    // The number only improves the message above, so a full disk need not stop us here.
    let _ = file.set_len(0).and_then(|()| writeln!(file, "{}", std::process::id()));
    Ok(file)
}

/// The figures of the file system that holds `path`.
pub fn file_system(path: &Path) -> Option<libc::statfs> {
    let path = std::ffi::CString::new(path.as_os_str().as_bytes()).ok()?;
    // SAFETY: the path is a valid C string, and the struct is plain data that the call fills.
    unsafe {
        let mut about: libc::statfs = std::mem::zeroed();
        (libc::statfs(path.as_ptr(), &mut about) == 0).then_some(about)
    }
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
    file_system(path).is_some_and(|about| MAGIC.contains(&(about.f_type as u32)))
}
