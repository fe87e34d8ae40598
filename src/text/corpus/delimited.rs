//! CSV and TSV: rows under a line of column names.

use std::io::BufRead;

use anyhow::{Context, Result};
use serde_json::Value;

use super::cells::{Cells, QUOTING_ADVICE, Record};
use super::likeness::Likeness;
use super::{Rows, tables};
use crate::fault::refuse;
use crate::files;

/// A spreadsheet may wrap a column's name.
const MAX_NAME_LINES: usize = 3;

pub(super) struct Delimited<R> {
    cells: Cells<R>,
    likeness: Likeness,
    pub delimiter: Option<u8>,
    pub columns: Vec<String>,
}

/// Whether the first line stands above the names: a comment, a code fence, Excel's `sep=`, or a title in its first cell alone.
fn is_preamble(lines: &[&[u8]]) -> bool {
    let (line, is_delimiter) = (lines[0].trim_ascii_start(), |byte: &u8| b",;\t".contains(byte));
    let filled = |line: &[u8]| line.split(is_delimiter).filter(|cell| !cell.trim_ascii().is_empty()).count();
    let next = lines[1..].iter().map(|line| filled(line)).find(|&count| count > 0);
    let is_title = filled(line) == 1 && !is_delimiter(&lines[0][0]) && line.iter().any(is_delimiter) && next > Some(1);
    filled(line) == 0 || is_title || ["# ", "```", "sep="].iter().any(|start| line.starts_with(start.as_bytes()))
}

pub(super) fn open(source: impl BufRead) -> Result<Delimited<impl BufRead>> {
    let mut source = tables::with_full_buffer(source)?;
    let lines: Vec<_> = source.fill_buf()?.split_inclusive(|&byte| byte == b'\n').collect();
    let skipped = (0..lines.len()).find(|&at| !is_preamble(&lines[at..])).unwrap_or(0);
    let delimiter = files::delimiter(lines.get(skipped).copied().unwrap_or_default());
    let length = lines[..skipped].concat().len();
    source.consume(length);

    let mut cells = Cells::new(source, delimiter, skipped as u64 + 1);
    let header = cells.next_record()?.unwrap_or_default();
    let holds_delimiter = |name: &str| delimiter.is_some_and(|delimiter| name.contains(char::from(delimiter)));
    let holds_rows = |name: &String| name.lines().count() > if holds_delimiter(name) { 1 } else { MAX_NAME_LINES };
    if header.cells.iter().any(holds_rows) {
        refuse!(
            Corrupt,
            "line {} has a stray quote: a column's name takes in the rows up to line {}",
            header.line,
            header.last_line,
            advice = "{QUOTING_ADVICE}"
        );
    }
    let likeness = Likeness::new(delimiter, &header.cells);
    Ok(Delimited { cells, likeness, delimiter, columns: header.cells })
}

impl<R: BufRead> Delimited<R> {
    /// The next that is not blank.
    pub fn next_record(&mut self) -> Result<Option<Record>> {
        while let Some(record) = self.cells.next_record()? {
            if record.cells.iter().all(|cell| ["", "```"].contains(&cell.trim())) {
                continue;
            }
            let (line, cells, names) = (record.line, record.cells.len(), self.columns.len());
            self.likeness.refuse_swallowed_rows(&record)?;
            if cells < names || record.cells[names..].iter().any(|cell| !cell.is_empty()) {
                refuse!(
                    Corrupt,
                    "line {line} has {cells} cells under {names} column names",
                    advice = "the first line must name the columns, and text that holds the delimiter must be quoted"
                );
            }
            return Ok(Some(record));
        }
        Ok(None)
    }

    pub fn read(mut self, rows: Rows) -> Result<bool> {
        while let Some(Record { line, cells, .. }) = self.next_record()? {
            let row = self.columns.iter().zip(&cells).map(|(column, cell)| {
                (column.trim().to_owned(), Value::from(unspaced(cell, column).replace("\r\n", "\n")))
            });
            if !rows(row.collect()).with_context(|| format!("line {line}"))? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// In a table typed as `a, b`, the space is not part of the cell, and its quotes have not been seen as quotes.
fn unspaced(cell: &str, column: &str) -> String {
    let Some(cell) = cell.strip_prefix(' ').filter(|_| column.starts_with(' ')) else { return cell.to_owned() };
    cell.strip_prefix('"')
        .and_then(|rest| rest.strip_suffix('"'))
        .map_or(cell.to_owned(), |inner| inner.replace("\"\"", "\""))
}
