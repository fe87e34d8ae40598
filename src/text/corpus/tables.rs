//! Rows written as text: JSON Lines, or a JSON array.

use std::io::{BufRead, Read};

use anyhow::{Context, Result};
use serde_json::Value;

use super::{MAX_ROW_BYTES, Rows, row_is_too_long};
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
    let mut line = Vec::new();
    for number in 1.. {
        line.clear();
        let at = || format!("line {number}");
        match source.by_ref().take(MAX_ROW_BYTES).read_until(b'\n', &mut line).with_context(at)? as u64 {
            0 => break,
            MAX_ROW_BYTES => return Err(row_is_too_long(at())),
            _ => {}
        }
        let line = as_text(&line).with_context(at)?;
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

fn as_text(row: &[u8]) -> Result<&str> {
    str::from_utf8(row).map_err(|_| fault!(Corrupt, "it is not UTF-8 text", advice = "save it as UTF-8"))
}

/// Each row's end is found before it is parsed, since parsed JSON can take forty times the memory of its text.
pub(super) fn read_array(mut source: impl BufRead, rows: Rows) -> Result<bool> {
    source.skip_until(b'[')?;
    let mut text = Vec::new();
    for number in 1.. {
        let at = || format!("row {number}");
        text.clear();
        let Some(end) = read_element(&mut source, &mut text)? else {
            if text.len() as u64 > MAX_ROW_BYTES {
                return Err(row_is_too_long(at()));
            }
            refuse!(Corrupt, "it is not a JSON array of rows: it ends in row {number}");
        };
        if text.trim_ascii().is_empty() {
            if number == 1 && end == b']' {
                break;
            }
            refuse!(Corrupt, "it is not a JSON array of rows: a comma stands where row {number} should be");
        }
        let row = files::parse_json(as_text(text.trim_ascii()).with_context(at)?)
            .map_err(|error| fault!(Corrupt, "it is not a JSON array of rows: {error} of row {number}"))?;
        if !rows(row).with_context(at)? {
            return Ok(false);
        }
        if end == b']' {
            break;
        }
    }
    each_line(source, &mut |_, _| refuse!(Corrupt, "it is not a JSON array of rows: text follows the array"))
}

/// Reads up to the comma or bracket that ends an element, and returns that. None at the end of the file or the limit.
fn read_element(source: &mut impl BufRead, text: &mut Vec<u8>) -> Result<Option<u8>> {
    let (mut depth, mut in_string, mut is_escaped) = (0, false, false);
    while text.len() as u64 <= MAX_ROW_BYTES {
        let block = source.fill_buf()?;
        let mut length = 0;
        while length < block.len() {
            match block[length] {
                _ if is_escaped => is_escaped = false,
                b'\\' => is_escaped = true,
                b'"' => in_string = !in_string,
                _ if in_string => {}
                b',' | b']' if depth == 0 => break,
                b'[' | b'{' => depth += 1,
                b']' | b'}' if depth > 0 => depth -= 1,
                _ => {}
            }
            length += 1;
        }
        let end = block.get(length).copied();
        text.extend_from_slice(&block[..length]);
        source.consume(length + usize::from(end.is_some()));
        if end.is_some() || length == 0 {
            return Ok(end);
        }
    }
    Ok(None)
}
