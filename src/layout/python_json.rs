//! JSON as Python writes it, turned into strict JSON as it is read, in little memory.

use std::io::{BufRead, Error, ErrorKind, Read, Result};

/// The most that a parser is given of one string, or of one item of a list or an object below the top.
const MAX_ITEM_BYTES: usize = 16 << 20;

/// A bare `NaN` or `Infinity` becomes the string `"NaN"`.
pub struct Strict<R> {
    source: R,
    ready: Vec<u8>,
    given: usize,
    scan: Scan,
}

#[derive(Default)]
struct Scan {
    place: Place,
    depth: usize,
    item_bytes: usize,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Place {
    #[default]
    Outside,
    /// After a minus that has not been passed on, since `Infinity` may follow.
    Minus,
    Word,
    Text,
    Escape,
}

impl<R: BufRead> Strict<R> {
    pub fn new(source: R) -> Self {
        Self { source, ready: Vec::new(), given: 0, scan: Scan::default() }
    }
}

impl<R: BufRead> Read for Strict<R> {
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        while self.given == self.ready.len() {
            let bytes = self.source.fill_buf()?;
            let count = bytes.len();
            if count == 0 {
                return Ok(0);
            }
            self.ready.clear();
            self.given = 0;
            for &byte in bytes {
                self.scan.take(byte, &mut self.ready);
            }
            self.source.consume(count);
            if self.scan.item_bytes > MAX_ITEM_BYTES {
                return Err(Error::new(ErrorKind::InvalidData, "one of its entries is over 16 MiB"));
            }
        }
        let count = (&self.ready[self.given..]).read(buffer)?;
        self.given += count;
        Ok(count)
    }
}

impl Scan {
    fn take(&mut self, byte: u8, out: &mut Vec<u8>) {
        self.item_bytes += 1;
        self.place = match (self.place, byte) {
            (Place::Text, b'"') => Place::Outside,
            (Place::Text, b'\\') => Place::Escape,
            (Place::Text | Place::Escape, _) => Place::Text,
            (Place::Word, _) if byte.is_ascii_alphabetic() => return,
            (_, b'N' | b'I') => {
                out.extend(b"\"NaN\"");
                self.place = Place::Word;
                return;
            }
            (place, _) => {
                if place == Place::Minus {
                    out.push(b'-');
                }
                self.outside(byte)
            }
        };
        if self.place != Place::Minus {
            out.push(byte);
        }
    }

    fn outside(&mut self, byte: u8) -> Place {
        match byte {
            b'"' => return Place::Text,
            b'-' => return Place::Minus,
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => self.depth = self.depth.saturating_sub(1),
            b',' if self.depth <= 2 => self.item_bytes = 0,
            _ => {}
        }
        Place::Outside
    }
}

#[cfg(test)]
mod tests {
    use std::io::BufReader;

    use super::*;

    #[test]
    fn only_bare_words_are_quoted_wherever_the_reads_fall() {
        let written = r#"{"a": [NaN,-Infinity, -1e-05, Infinity], "NaN \" -Infinity\\": null}"#;
        for size in [1, 2, 3, 100] {
            let read = std::io::read_to_string(Strict::new(BufReader::with_capacity(size, written.as_bytes())));
            assert_eq!(read.unwrap(), r#"{"a": ["NaN","NaN", -1e-05, "NaN"], "NaN \" -Infinity\\": null}"#);
        }
    }
}
