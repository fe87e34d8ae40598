//! How our types go into columns and come back.

use std::os::unix::ffi::OsStrExt;

use rusqlite::Row;
use rusqlite::types::{Assign, FromSql, FromSqlError, FromSqlResult, ToSql, ValueRef};
use serde::Serialize;
use serde::de::{DeserializeOwned, IntoDeserializer};

use crate::record::{
    AnyPath, CheckpointId, ContentHash, Fingerprint, Protocol, Recipe, RunId, SampleKey, Stamp, TrainerSettings,
};

/// A value as JSON text.
pub struct Json<T>(pub T);

impl<T: Serialize> ToSql for Json<T> {
    fn to_sql(&self, slot: Assign) -> rusqlite::Result<()> {
        serde_json::to_string(&self.0)
            .map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))?
            .to_sql(slot)
    }
}

impl<T: DeserializeOwned> FromSql for Json<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_slice(value.as_bytes()?).map(Self).map_err(FromSqlError::other)
    }
}

/// Numbers as little-endian doubles.
pub struct Reals(pub Vec<f64>);

impl ToSql for Reals {
    fn to_sql(&self, slot: Assign) -> rusqlite::Result<()> {
        self.0.iter().flat_map(|number| number.to_le_bytes()).collect::<Vec<_>>().to_sql(slot)
    }
}

impl FromSql for Reals {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        Ok(Self(value.as_blob()?.as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes)).collect()))
    }
}

/// An enum as the name that it has in JSON.
pub struct Named<T>(pub T);

impl<T: Serialize> ToSql for Named<T> {
    fn to_sql(&self, slot: Assign) -> rusqlite::Result<()> {
        serde_json::to_value(&self.0).unwrap_or_default().as_str().to_sql(slot)
    }
}

impl<T: DeserializeOwned> FromSql for Named<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        T::deserialize(value.as_str()?.into_deserializer())
            .map(Self)
            .map_err(FromSqlError::other::<serde::de::value::Error>)
    }
}

impl ToSql for AnyPath {
    fn to_sql(&self, slot: Assign) -> rusqlite::Result<()> {
        ValueRef::Text(self.as_os_str().as_bytes()).to_sql(slot)
    }
}

impl FromSql for AnyPath {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        Ok(Self(std::ffi::OsStr::from_bytes(value.as_bytes()?).into()))
    }
}

macro_rules! as_integers {
    ($($name:ty),+) => {$(
        impl ToSql for $name {
            fn to_sql(&self, slot: Assign) -> rusqlite::Result<()> {
                self.0.to_sql(slot)
            }
        }

        impl FromSql for $name {
            fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
                value.as_i64().map(Self)
            }
        }
    )+};
}

as_integers!(RunId, CheckpointId);

macro_rules! as_text {
    ($($name:ty),+) => {$(
        impl ToSql for $name {
            fn to_sql(&self, slot: Assign) -> rusqlite::Result<()> {
                self.to_string().to_sql(slot)
            }
        }

        impl FromSql for $name {
            fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
                value.as_str()?.parse().map_err(FromSqlError::other)
            }
        }
    )+};
}

as_text!(Stamp, Fingerprint, ContentHash, TrainerSettings, SampleKey, Recipe, Protocol);

/// Reads a row's columns from left to right.
pub struct Columns<'a, 'b>(&'a Row<'b>, usize);

impl<'a, 'b> Columns<'a, 'b> {
    pub fn of(row: &'a Row<'b>) -> Self {
        Self(row, 0)
    }

    pub fn get<T: FromSql>(&mut self) -> rusqlite::Result<T> {
        self.1 += 1;
        self.0.get(self.1 - 1)
    }

    pub fn count(&mut self) -> rusqlite::Result<u64> {
        self.get::<i64>().map(|count| count as u64)
    }

    pub fn optional_count(&mut self) -> rusqlite::Result<Option<u64>> {
        Ok(self.get::<Option<i64>>()?.map(|count| count as u64))
    }

    /// A number that is NULL when it is NaN.
    pub fn real(&mut self) -> rusqlite::Result<f64> {
        Ok(self.get::<Option<f64>>()?.unwrap_or(f64::NAN))
    }

    pub fn json<T: DeserializeOwned>(&mut self) -> rusqlite::Result<T> {
        self.get().map(|Json(value)| value)
    }

    pub fn optional_json<T: DeserializeOwned>(&mut self) -> rusqlite::Result<Option<T>> {
        Ok(self.get::<Option<Json<T>>>()?.map(|json| json.0))
    }

    pub fn named<T: DeserializeOwned>(&mut self) -> rusqlite::Result<T> {
        self.get().map(|Named(value)| value)
    }

    pub fn optional_named<T: DeserializeOwned>(&mut self) -> rusqlite::Result<Option<T>> {
        Ok(self.get::<Option<Named<T>>>()?.map(|named| named.0))
    }
}
