//! The SQLite database. One daemon writes it, and any number of commands read it.

mod checkpoints;
mod columns;
mod generations;
mod losses;
mod migration;
mod opening;
mod records;
mod references;
mod runs;
mod stages;
mod tasks;

use std::fs::File;
use std::path::PathBuf;

use anyhow::Result;
use rusqlite::{Connection, ErrorCode, Params, Row, ToSql, Transaction, TransactionBehavior};

pub use generations::PromptRow;

use crate::fault::fault;

const DATABASE: &str = "stepwatch.db";

pub struct Store {
    connection: Connection,
    pub state: PathBuf,
    pub path: PathBuf,
    /// Held by the writer for as long as it lives.
    lock: Option<File>,
    /// Where a reader has its own copy, if it cannot use the database as it is.
    copy: Option<tempfile::TempDir>,
}

impl Store {
    /// All that `work` writes is kept or none of it, and all that it reads is of one moment.
    pub fn transaction<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if !self.connection.is_autocommit() {
            return work();
        }
        let behaviour =
            if self.lock.is_some() { TransactionBehavior::Immediate } else { TransactionBehavior::Deferred };
        let transaction = self.explain(Transaction::new_unchecked(&self.connection, behaviour))?;
        let value = work()?;
        self.explain(transaction.commit())?;
        Ok(value)
    }

    fn execute(&self, sql: &str, parameters: impl Params) -> Result<usize> {
        self.explain(self.connection.prepare_cached(sql).and_then(|mut statement| statement.execute(parameters)))
    }

    fn execute_batch(&self, sql: &str) -> Result<()> {
        self.explain(self.connection.execute_batch(sql))
    }

    fn pragma(&self, name: &str, value: impl ToSql) -> Result<()> {
        self.explain(self.connection.pragma_update(None, name, value))
    }

    fn insert(&self, sql: &str, parameters: impl Params) -> Result<i64> {
        self.explain(self.connection.prepare_cached(sql).and_then(|mut statement| statement.insert(parameters)))
    }

    fn rows<T>(
        &self,
        sql: &str,
        parameters: impl Params,
        read: impl FnMut(&Row) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        let statement = self.connection.prepare_cached(sql);
        self.explain(statement.and_then(|mut statement| statement.query_map(parameters, read)?.collect()))
    }

    fn explain<T>(&self, outcome: rusqlite::Result<T>) -> Result<T> {
        outcome.map_err(|error| match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => fault!(
                Corrupt,
                "{} is damaged ({error})",
                self.path.display(),
                advice = "restore it from a backup, rescue what is left with `sqlite3 {DATABASE} .recover`, or move it \
                          aside to start afresh, which leaves the kept copies as they are"
            ),
            _ => error.into(),
        })
    }
}
