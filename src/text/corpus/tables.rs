//! Rows written as text: JSON Lines, a JSON array, CSV and TSV.

use std::io::{BufRead, Read};

use anyhow::{Context, Result};
use serde::de::{Deserializer, Error, SeqAccess, Visitor};
use serde_json::Value;

use super::MAX_ROW_BYTES;
use super::Rows;
use crate::fault::{fault, refuse};
use crate::files;

/// Whether the JSON is one array of rows. JSON Lines of arrays, such as ids, close theirs on the first line and go on.
pub(super) fn is_array(source: &mut impl BufRead) -> Result<bool> {
    let start = source.fill_buf()?.trim_ascii();
    let first_line_closes = start
        .iter()
        .position(|&byte| byte == b'\n')
        .is_some_and(|end| serde_json::from_slice::<Value>(&start[..end]).is_ok());
    Ok(start.starts_with(b"[") && !first_line_closes)
}

pub(super) fn read_json(source: impl BufRead, rows: Rows) -> Result<bool> {
    let mut source = with_full_buffer(source)?;
    if is_array(&mut source)? {
        return read_array(source, rows);
    }
    each_line(source, &mut |number, line| {
        let row = files::parse_json(line.trim()).map_err(|error| {
            let why = error.to_string().replace(" at line 1 ", " at ");
            fault!(
                Corrupt,
                "line {number} is not JSON ({why})",
                advice = "each line must be one whole row, or the file one array of rows"
            )
        })?;
        rows(row).with_context(|| format!("line {number}"))
    })
}

/// Gives `take` each line that is not blank, with its number and without its ending, for as long as it returns true.
pub(super) fn each_line(mut source: impl BufRead, take: &mut dyn FnMut(u64, &str) -> Result<bool>) -> Result<bool> {
    let mut line = String::new();
    for number in 1.. {
        line.clear();
        let at = || format!("line {number}");
        match source.by_ref().take(MAX_ROW_BYTES).read_line(&mut line).with_context(at)? as u64 {
            0 => break,
            MAX_ROW_BYTES => {
                refuse!(
                    Unsupported,
                    "line {number} is over the limit of 64 MiB",
                    advice = "put each document on its own line"
                )
            }
            _ => {}
        }
        // Files joined with `cat` keep each one's byte-order mark.
        let text = line.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
        if !text.trim().is_empty() && !take(number, text)? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// A decoder may hand over a few bytes at a time, and the start of a file says how to read it.
pub(super) fn with_full_buffer(mut source: impl BufRead) -> Result<impl BufRead> {
    let mut start = Vec::new();
    source.by_ref().take(64 << 10).read_to_end(&mut start)?;
    Ok(std::io::Cursor::new(start).chain(source))
}

pub(super) fn read_array(source: impl Read, rows: Rows) -> Result<bool> {
    /// Leaves the reason in `stopped` when it ends before the array does.
    struct Each<'a, 'b> {
        rows: Rows<'b>,
        stopped: &'a mut Option<Result<bool>>,
    }
    impl<'de> Visitor<'de> for Each<'_, '_> {
        type Value = ();

        fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
            formatter.write_str("an array of rows")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<(), A::Error> {
            for number in 1.. {
                let Some(row) = array.next_element()? else { break };
                let put = (self.rows)(row).with_context(|| format!("row {number}"));
                if !matches!(put, Ok(true)) {
                    *self.stopped = Some(put);
                    return Err(A::Error::custom("stopped"));
                }
            }
            Ok(())
        }
    }
    let (mut stopped, mut parser) = (None, serde_json::Deserializer::from_reader(source));
    let parsed = (&mut parser).deserialize_seq(Each { rows, stopped: &mut stopped }).and_then(|()| parser.end());
    stopped.unwrap_or_else(|| {
        parsed.map(|()| true).map_err(|error| fault!(Corrupt, "it is not a JSON array of rows: {error}"))
    })
}

/// A table under a line of column names.
pub(super) struct Delimited<R> {
    reader: csv::Reader<R>,
    pub delimiter: Option<u8>,
    pub columns: csv::StringRecord,
    /// The reader has not seen those above the names, and counts one that ends in CRLF only once the next has begun.
    lines_behind: u64,
}

const DELIMITED_HINT: &str = "the first line must name the columns, and text that holds the delimiter must be quoted";

/// Whether the first line stands above the names: a comment, a code fence, Excel's `sep=`, or a title in its first cell alone.
fn is_preamble(lines: &[&[u8]]) -> bool {
    let (line, is_delimiter) = (lines[0].trim_ascii_start(), |byte: &u8| b",;\t".contains(byte));
    let filled = |line: &[u8]| line.split(is_delimiter).filter(|cell| !cell.trim_ascii().is_empty()).count();
    let next = lines[1..].iter().map(|line| filled(line)).find(|&count| count > 0);
    let is_title = filled(line) == 1 && !is_delimiter(&lines[0][0]) && line.iter().any(is_delimiter) && next > Some(1);
    filled(line) == 0 || is_title || ["# ", "```", "sep="].iter().any(|start| line.starts_with(start.as_bytes()))
}

pub(super) fn delimited(source: impl BufRead) -> Result<Delimited<impl Read>> {
    let mut source = with_full_buffer(source)?;
    let lines: Vec<_> = source.fill_buf()?.split_inclusive(|&byte| byte == b'\n').collect();
    let skipped = (0..lines.len()).find(|&at| !is_preamble(&lines[at..])).unwrap_or(0);
    let header = lines.get(skipped).copied().unwrap_or_default();
    let (delimiter, lines_behind) = (files::delimiter(header), skipped as u64 + u64::from(header.ends_with(b"\r\n")));
    let length = lines[..skipped].concat().len();
    source.consume(length);
    // With one column, no character is a delimiter.
    let mut reader = csv::ReaderBuilder::new().delimiter(delimiter.unwrap_or(0)).flexible(true).from_reader(source);
    let columns = reader.headers().map_err(|error| fault!(Corrupt, "{error}", advice = "{DELIMITED_HINT}"))?.clone();
    Ok(Delimited { reader, delimiter, columns, lines_behind })
}

impl<R: Read> Delimited<R> {
    /// Those that are not blank.
    pub fn records(&mut self) -> impl Iterator<Item = Result<csv::StringRecord>> {
        let records = self
            .reader
            .records()
            .map(|record| record.map_err(|error| fault!(Corrupt, "{error}", advice = "{DELIMITED_HINT}")));
        records.filter(|record| {
            !record.as_ref().is_ok_and(|record| record.iter().all(|cell| ["", "```"].contains(&cell.trim())))
        })
    }

    pub fn read(mut self, rows: Rows) -> Result<bool> {
        let (columns, behind) = (self.columns.clone(), self.lines_behind);
        for record in self.records() {
            let record = record?;
            let (line, cells, names) =
                (record.position().map_or(0, csv::Position::line) + behind, record.len(), columns.len());
            if cells < names || record.iter().skip(names).any(|cell| !cell.is_empty()) {
                refuse!(
                    Corrupt,
                    "line {line} has {cells} cells under {names} column names",
                    advice = "{DELIMITED_HINT}"
                );
            }
            let row = columns.iter().zip(&record).map(|(column, cell)| {
                (column.trim().to_owned(), Value::from(unspaced(cell, column).replace("\r\n", "\n")))
            });
            if !rows(row.collect()).with_context(|| format!("line {line}"))? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// In a table typed as `a, b`, the space is not part of the cell, and the reader has not seen its quotes as quotes.
fn unspaced(cell: &str, column: &str) -> String {
    let Some(cell) = cell.strip_prefix(' ').filter(|_| column.starts_with(' ')) else { return cell.to_owned() };
    cell.strip_prefix('"')
        .and_then(|rest| rest.strip_suffix('"'))
        .map_or(cell.to_owned(), |inner| inner.replace("\"\"", "\""))
}
