//! Parquet, and the Arrow streams that `datasets` saves.

use std::fs::File;
use std::io::Read;

use anyhow::{Context, Result};
use arrow_array::Array;
use arrow_array::cast::AsArray;
use arrow_array::types::{
    Float32Type, Float64Type, Int8Type, Int16Type, Int32Type, Int64Type, UInt8Type, UInt16Type, UInt32Type, UInt64Type,
};
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::{Field, Row};
use serde_json::Value;

use super::{MAX_ROW_BYTES, Rows, row_is_too_long};
use crate::fault::fault;

/// The key under which `datasets` describes a file's columns.
const DATASETS: &str = "huggingface";

fn features(description: Option<&String>) -> Value {
    let description: Value = description.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    description["info"]["features"].clone()
}

/// Values of the type `Json`, at any depth, are stored as their text.
fn decode_json(value: &mut Value, feature: &Value) {
    match value {
        Value::String(text) if feature["_type"] == "Json" => {
            if let Ok(decoded) = serde_json::from_str(text) {
                *value = decoded;
            }
        }
        Value::Array(items) => {
            let inner = feature.get("feature").unwrap_or(&feature[0]);
            items.iter_mut().for_each(|item| decode_json(item, inner));
        }
        Value::Object(fields) => fields.iter_mut().for_each(|(name, field)| decode_json(field, &feature[name])),
        _ => {}
    }
}

fn damaged(format: &str, error: impl std::fmt::Display) -> anyhow::Error {
    fault!(Corrupt, "it is not a readable {format} file: {error}", advice = "write or copy it again")
}

fn start_of(group: &RowGroupMetaData) -> u64 {
    group.columns().first().map_or(0, |column| column.data_page_offset().max(0) as u64)
}

/// The start of the row group that holds `offset`.
pub(super) fn row_group_start(file: File, offset: u64) -> Result<u64> {
    let reader = SerializedFileReader::new(file).map_err(|error| damaged("Parquet", error))?;
    let starts = reader.metadata().row_groups().iter().map(start_of);
    Ok(starts.clone().filter(|&start| start <= offset).max().or(starts.min()).unwrap_or(0))
}

pub(super) fn read_parquet(file: File, offset: u64, rows: Rows) -> Result<bool> {
    let damaged = |error| damaged("Parquet", error);
    let reader = SerializedFileReader::new(file).map_err(damaged)?;
    let notes = reader.metadata().file_metadata().key_value_metadata().into_iter().flatten();
    let features = features(notes.filter(|note| note.key == DATASETS).find_map(|note| note.value.as_ref()));
    let mut number = 0;
    for index in (0..reader.num_row_groups()).filter(|&index| start_of(reader.metadata().row_group(index)) >= offset) {
        let group = reader.get_row_group(index).map_err(damaged)?;
        // Only their mean size is known before they are read.
        if group.metadata().total_byte_size() / group.metadata().num_rows().max(1) > MAX_ROW_BYTES as i64 {
            return Err(row_is_too_long(format!("a row of group {}", index + 1)));
        }
        for row in group.get_row_iter(None).map_err(damaged)? {
            number += 1;
            let mut row = parquet_row(row.map_err(damaged)?);
            decode_json(&mut row, &features);
            if !rows(row).with_context(|| format!("row {number}"))? {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

fn parquet_row(row: Row) -> Value {
    row.into_columns().into_iter().map(|(name, field)| (name, parquet_value(field))).collect()
}

fn parquet_value(field: Field) -> Value {
    match field {
        Field::Str(text) => text.into(),
        Field::Bool(flag) => flag.into(),
        Field::Float(number) => number.into(),
        Field::Double(number) => number.into(),
        Field::ULong(number) => number.into(),
        Field::Byte(number) => number.into(),
        Field::Short(number) => number.into(),
        Field::Int(number) => number.into(),
        Field::Long(number) => number.into(),
        Field::UShort(number) => number.into(),
        Field::UInt(number) => number.into(),
        Field::Group(row) => parquet_row(row),
        Field::ListInternal(list) => list.elements().iter().cloned().map(parquet_value).collect(),
        _ => Value::Null,
    }
}

pub(super) fn read_arrow(source: impl Read, rows: Rows) -> Result<bool> {
    let damaged = |error| damaged("Arrow stream", error);
    let mut number = 0;
    let batches = arrow_ipc::reader::StreamReader::try_new(source, None).map_err(damaged)?;
    let features = features(batches.schema().metadata().get(DATASETS));
    for batch in batches {
        let batch = arrow_array::StructArray::from(batch.map_err(damaged)?);
        for index in 0..batch.len() {
            number += 1;
            let mut row = arrow_value(&batch, index);
            decode_json(&mut row, &features);
            if !rows(row).with_context(|| format!("row {number}"))? {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

fn arrow_value(array: &dyn Array, index: usize) -> Value {
    macro_rules! scalars {
        ($($column:expr),+) => { None$(.or_else(|| Some(Value::from($column?.value(index)))))+ };
    }
    if array.is_null(index) {
        return Value::Null;
    }
    let list = || {
        array
            .as_list_opt::<i32>()
            .map(|list| list.value(index))
            .or_else(|| Some(array.as_list_opt::<i64>()?.value(index)))
    };
    let fields = || {
        let fields = array.as_struct_opt()?;
        Some(
            fields
                .column_names()
                .into_iter()
                .zip(fields.columns())
                .map(|(name, column)| (name, arrow_value(column, index)))
                .collect(),
        )
    };
    scalars!(
        array.as_string_opt::<i32>(),
        array.as_string_opt::<i64>(),
        array.as_string_view_opt(),
        array.as_boolean_opt(),
        array.as_primitive_opt::<Float32Type>(),
        array.as_primitive_opt::<Float64Type>(),
        array.as_primitive_opt::<UInt8Type>(),
        array.as_primitive_opt::<UInt64Type>(),
        array.as_primitive_opt::<Int8Type>(),
        array.as_primitive_opt::<Int16Type>(),
        array.as_primitive_opt::<Int32Type>(),
        array.as_primitive_opt::<Int64Type>(),
        array.as_primitive_opt::<UInt16Type>(),
        array.as_primitive_opt::<UInt32Type>()
    )
    .or_else(|| list().map(|items| (0..items.len()).map(|at| arrow_value(&items, at)).collect()))
    .or_else(fields)
    .unwrap_or_default()
}
