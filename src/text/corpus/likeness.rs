//! Telling a cell of several lines from rows that lie between two stray quotes. Both are valid CSV.

use std::collections::HashSet;

use anyhow::Result;

use super::cells::{QUOTING_ADVICE, Record};
use crate::fault::refuse;

/// So many rows show what the table's rows look like.
const LEARNT_ROWS: usize = 1000;

/// Two lines like rows are enough at first. Each sound cell of several lines shows that a program did the quoting,
/// and asks for one more, up to this many.
const MOST_LINES_ASKED: usize = 50;

/// With one column any line could be a row, so it takes this many rows before, and this many lines like them.
const CONVINCING_IN_ONE_COLUMN: usize = 20;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Holds {
    Nothing,
    Number,
    Text,
}

fn shape<'a>(cells: impl Iterator<Item = &'a str>) -> Vec<Holds> {
    let holds = |cell: &str| match cell.trim() {
        "" => Holds::Nothing,
        cell if cell.parse::<f64>().is_ok() => Holds::Number,
        _ => Holds::Text,
    };
    cells.map(holds).collect()
}

/// What the rows so far have looked like.
pub(super) struct Likeness {
    delimiter: Option<char>,
    columns: usize,
    /// Whether the table is typed as `a, b`.
    is_spaced: bool,
    shapes: HashSet<Vec<Holds>>,
    rows: usize,
    bytes: usize,
    /// Rows so far that have had a cell of several lines.
    long_rows: usize,
}

impl Likeness {
    pub fn new(delimiter: Option<u8>, names: &[String]) -> Self {
        Self {
            delimiter: delimiter.map(char::from),
            columns: names.len(),
            is_spaced: names.iter().any(|name| name.starts_with(' ')),
            shapes: HashSet::new(),
            rows: 0,
            bytes: 0,
            long_rows: 0,
        }
    }

    /// Refuses a record whose lines look like rows, and learns from any other.
    pub fn refuse_swallowed_rows(&mut self, record: &Record) -> Result<()> {
        if record.last_line > record.line {
            let text = record.cells.join(&String::from_iter(self.delimiter));
            let are_rows = match self.delimiter {
                Some(delimiter) => self.have_the_shape_of_rows(&text, delimiter),
                None => self.have_the_length_of_rows(&text),
            };
            if are_rows && !record.cells.iter().any(|cell| self.was_quoted_with_care(cell)) {
                refuse!(
                    Corrupt,
                    "line {} seems to have a stray quote: the cell that it opens takes in the rows up to line {}",
                    record.line,
                    record.last_line,
                    advice = "{QUOTING_ADVICE}; if they are one cell, give the data as JSON Lines"
                );
            }
            self.long_rows += 1;
        }
        if self.rows < LEARNT_ROWS {
            self.shapes.insert(shape(record.cells.iter().map(String::as_str)));
            self.bytes += record.cells.iter().map(String::len).sum::<usize>();
            self.rows += 1;
        }
        Ok(())
    }

    /// Whoever doubled the quotes inside a long cell meant the ones around it. A lone one may be a row's empty `""`.
    fn was_quoted_with_care(&self, cell: &str) -> bool {
        let mut parts = cell.split(['\n', '\r', self.delimiter.unwrap_or('\n')]);
        cell.contains('\n') && parts.any(|part| part.len() > 1 && part.contains('"'))
    }

    /// Four lines in five must have it, since a table may have a few odd rows.
    fn have_the_shape_of_rows(&self, text: &str, delimiter: char) -> bool {
        let shape_of = |line: &str| shape(self.cells_of(line, delimiter).into_iter());
        let lines = || text.lines().filter(|line| !line.trim().is_empty());
        let first = lines().next().map(shape_of).filter(|first| self.shapes.is_empty() && first.len() >= self.columns);
        let alike = lines().map(shape_of).filter(|shape| self.shapes.contains(shape) || first.as_ref() == Some(shape));
        let (alike, least) = (alike.count(), MOST_LINES_ASKED.min(2 + self.long_rows));
        alike >= least && 5 * alike >= 4 * lines().count()
    }

    /// Leaves out what follows a comma of prose, as in `yes, sir` and `some 1,000 boxes`.
    fn cells_of<'a>(&self, line: &'a str, delimiter: char) -> Vec<&'a str> {
        let mut cells: Vec<&str> = Vec::new();
        for part in line.split(delimiter) {
            let is_prose = cells.last().is_some_and(|last| {
                let digits = part.bytes().take_while(u8::is_ascii_digit).count();
                let ends_in_number = last.contains(' ') && last.ends_with(|end: char| end.is_ascii_digit());
                part.starts_with(' ') && !self.is_spaced || ends_in_number && digits == 3 && part.len() > digits
            });
            if !is_prose {
                cells.push(part);
            }
        }
        cells
    }

    fn have_the_length_of_rows(&self, text: &str) -> bool {
        if self.long_rows > 0 || self.rows < CONVINCING_IN_ONE_COLUMN {
            return false;
        }
        let (lines, usual) = (text.lines().count(), self.bytes / self.rows);
        lines >= CONVINCING_IN_ONE_COLUMN
            && text.lines().all(|line| !line.trim().is_empty())
            && (usual / 2..=usual * 2).contains(&(text.len() / lines))
    }
}
