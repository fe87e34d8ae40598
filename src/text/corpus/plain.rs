//! Plain text: the file is one document, cut at whitespace into pieces as it is read.

use std::io::BufRead;

use anyhow::Result;

use super::{MAX_ROW_BYTES, Sink};
use crate::fault::{fault, refuse};
use crate::record::Document;

pub(super) fn starts_character(byte: &u8) -> bool {
    byte & 0xc0 != 0x80
}

/// Where the first piece of a text longer than `limit` ends: before its last whitespace, so that words keep their leading space.
fn cut(text: &[u8], limit: usize) -> usize {
    let last = |wanted: fn(&u8) -> bool| text[..=limit].iter().rposition(wanted).filter(|&at| at > 0);
    let next_character = || (limit..text.len()).find(|&at| starts_character(&text[at])).unwrap_or(text.len());
    last(u8::is_ascii_whitespace).or_else(|| last(starts_character)).unwrap_or_else(next_character)
}

pub(super) fn pieces(mut text: &str, limit: usize) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let (piece, rest) = text.split_at(if text.len() > limit { cut(text.as_bytes(), limit) } else { text.len() });
        text = rest;
        (!piece.is_empty()).then_some(piece)
    })
}

pub(super) fn read(mut source: impl BufRead, sink: &mut Sink) -> Result<bool> {
    let mut held = Vec::new();
    loop {
        let block = source.fill_buf()?;
        let count = block.len();
        for line in block.split_inclusive(|&byte| byte == b'\n') {
            held.extend_from_slice(line);
            if held.ends_with(b"\r\n") {
                held.swap_remove(held.len() - 2);
            }
        }
        source.consume(count);
        if held.len() as u64 > MAX_ROW_BYTES {
            refuse!(
                Unsupported,
                "it is over the limit of 64 MiB for one document",
                advice = "give --sample-bytes a size, or `score` its --lines"
            );
        }

        // Until the end, a few bytes stay behind: the rest of a character or a line ending may follow.
        let (mut start, spare) = (0, if count == 0 { 0 } else { sink.piece_bytes.saturating_add(4) });
        while held.len() - start > spare {
            let rest = &held[start..];
            let piece = &rest[..if rest.len() > sink.piece_bytes { cut(rest, sink.piece_bytes) } else { rest.len() }];
            const ADVICE: &str = "save it as UTF-8, or give it the ending of its format";
            let text =
                str::from_utf8(piece).map_err(|_| fault!(Corrupt, "it is not UTF-8 text", advice = "{ADVICE}"))?;
            if text.contains('\0') {
                refuse!(Corrupt, "it is not UTF-8 text: it holds a NUL byte", advice = "{ADVICE}");
            }
            if !sink.put(Document::Text(text.into()))? {
                return Ok(false);
            }
            start += piece.len();
        }
        held.drain(..start);
        if count == 0 {
            return Ok(true);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_stream_with_crlf_is_cut_like_the_clean_text(text in "[aé🙂 \n]{0,80}", limit in 1usize..30, buffer in 1usize..9) {
            let mut found = Vec::new();
            let mut take = |document| {
                found.push(document);
                Ok(true)
            };
            let windows = text.replace('\n', "\r\n");
            read(std::io::BufReader::with_capacity(buffer, windows.as_bytes()), &mut Sink { piece_bytes: limit, take: &mut take }).unwrap();

            prop_assert_eq!(pieces(&text, limit).collect::<String>(), text.clone());
            prop_assert!(pieces(&text, limit).all(|piece| piece.len() <= limit.max(4)));
            let expected = pieces(&text, limit).filter(|piece| !piece.trim().is_empty()).map(|piece| Document::Text(piece.into()));
            prop_assert_eq!(found, expected.collect::<Vec<_>>());
        }
    }
}
