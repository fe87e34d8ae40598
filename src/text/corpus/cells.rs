//! Cutting delimited text into cells. The `csv` crate's reader accepts any quoting and a row of any length.

use std::io::BufRead;

use anyhow::Result;

use super::{MAX_ROW_BYTES, row_is_too_long};
use crate::fault::{fault, refuse};

/// An empty cell takes more memory than text, so their number has a limit of its own.
const MAX_CELLS: usize = 1 << 16;

pub(super) const QUOTING_ADVICE: &str = "put the whole cell in quotes, and double each quote inside it";

#[derive(Default)]
pub(super) struct Record {
    pub line: u64,
    pub last_line: u64,
    pub cells: Vec<String>,
}

pub(super) struct Cells<R> {
    source: R,
    /// With one column, there is none.
    delimiter: Option<u8>,
    line: u64,
    /// Of the record at hand.
    first_line: u64,
    bytes: u64,
}

impl<R: BufRead> Cells<R> {
    pub fn new(source: R, delimiter: Option<u8>, line: u64) -> Self {
        Self { source, delimiter, line, first_line: line, bytes: 0 }
    }

    pub fn next_record(&mut self) -> Result<Option<Record>> {
        if self.source.fill_buf()?.is_empty() {
            return Ok(None);
        }
        (self.first_line, self.bytes) = (self.line, 0);
        let mut cells = Vec::new();
        loop {
            let (cell, end) = self.cell()?;
            cells.push(cell);
            if end.is_none() || end != self.delimiter {
                let record = Record { line: self.first_line, last_line: self.line, cells };
                if end == Some(b'\r') {
                    self.skip(b'\n')?;
                }
                self.line += 1;
                return Ok(Some(record));
            }
            if cells.len() == MAX_CELLS {
                refuse!(Unsupported, "line {} is over the limit of {MAX_CELLS} cells", self.first_line);
            }
        }
    }

    /// With the byte that ends it. A quote is special only at the start of a cell.
    fn cell(&mut self) -> Result<(String, Option<u8>)> {
        let (mut cell, opened_on) = (Vec::new(), self.line);
        let is_quoted = self.skip(b'"')?;
        if is_quoted {
            self.read_quoted(&mut cell)?;
        }
        let (inside, delimiter) = (cell.len(), self.delimiter.unwrap_or(b'\n'));
        let end = self.read_until(&mut cell, |block| memchr::memchr3(delimiter, b'\n', b'\r', block))?;
        if is_quoted && !cell[inside..].trim_ascii().is_empty() {
            refuse!(
                Corrupt,
                "line {opened_on} has a stray quote: it opens a cell, and text follows the closing one on line {}",
                self.line,
                advice = "{QUOTING_ADVICE}"
            );
        }
        if self.bytes > MAX_ROW_BYTES {
            return Err(row_is_too_long(format!("line {}", self.first_line)));
        }
        let text = String::from_utf8(cell)
            .map_err(|_| fault!(Corrupt, "line {opened_on} is not UTF-8 text", advice = "save it as UTF-8"))?;
        Ok((text, end))
    }

    fn read_quoted(&mut self, cell: &mut Vec<u8>) -> Result<()> {
        loop {
            if self.read_until(cell, |block| memchr::memchr(b'"', block))?.is_none() {
                let within = if self.bytes > MAX_ROW_BYTES { " within the limit of 64 MiB for a row" } else { "" };
                refuse!(
                    Corrupt,
                    "line {} opens a quote that is not closed{within}",
                    self.line,
                    advice = "{QUOTING_ADVICE}"
                );
            }
            if !self.skip(b'"')? {
                self.line += memchr::memchr_iter(b'\n', cell).count() as u64;
                return Ok(());
            }
            cell.push(b'"');
        }
    }

    /// Adds to `cell` all before the byte that `find` finds, and returns that. None at the end of the file or the limit.
    fn read_until(&mut self, cell: &mut Vec<u8>, find: impl Fn(&[u8]) -> Option<usize>) -> Result<Option<u8>> {
        while self.bytes <= MAX_ROW_BYTES {
            let block = self.source.fill_buf()?;
            let length = find(block).unwrap_or(block.len());
            let end = block.get(length).copied();
            cell.extend_from_slice(&block[..length]);
            let used = length + usize::from(end.is_some());
            self.source.consume(used);
            self.bytes += used as u64;
            if end.is_some() || used == 0 {
                return Ok(end);
            }
        }
        Ok(None)
    }

    /// Passes over the next byte if it is this one.
    fn skip(&mut self, byte: u8) -> Result<bool> {
        let is_next = self.source.fill_buf()?.first() == Some(&byte);
        self.source.consume(usize::from(is_next));
        Ok(is_next)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Config::default() })]

        #[test]
        fn what_the_csv_crate_writes_is_read_back(
            rows in prop::collection::vec(prop::collection::vec("[aé,\" \r\n]{0,6}", 3), 0..6),
            crlf: bool,
            buffer in 1usize..9,
        ) {
            let ending = if crlf { csv::Terminator::CRLF } else { csv::Terminator::Any(b'\n') };
            let mut writer = csv::WriterBuilder::new().terminator(ending).from_writer(Vec::new());
            rows.iter().for_each(|row| writer.write_record(row).unwrap());
            let written = writer.into_inner().unwrap();
            let mut cells = Cells::new(std::io::BufReader::with_capacity(buffer, &written[..]), Some(b','), 1);
            let found: Vec<_> = std::iter::from_fn(|| cells.next_record().unwrap()).map(|record| record.cells).collect();
            prop_assert_eq!(found, rows);
        }
    }
}
