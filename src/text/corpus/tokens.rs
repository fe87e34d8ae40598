//! Files of token ids: nanoGPT's bare `.bin`, and llm.c's shards with their header.

use std::io::Read;

use anyhow::Result;

use super::{MAX_ROW_BYTES, Sink};
use crate::fault::refuse;
use crate::record::Document;

const HEADER_BYTES: u64 = 1024;

/// llm.c's magic numbers, each with the width of the ids that follow.
const HEADERS: [(u32, usize); 2] = [(20_240_520, 2), (20_240_801, 4)];

pub(super) fn read(
    open: impl Fn(u64) -> Result<Box<dyn Read>>,
    offset: u64,
    bare_width: usize,
    sink: &mut Sink,
) -> Result<bool> {
    let mut magic = Vec::new();
    open(0)?.take(4).read_to_end(&mut magic)?;
    let header = HEADERS.iter().find(|(known, _)| magic == known.to_le_bytes());
    let (width, mut source) = (header.map_or(bare_width, |header| header.1), open(offset)?);
    if header.is_some() {
        std::io::copy(&mut source.by_ref().take(HEADER_BYTES.saturating_sub(offset)), &mut std::io::sink())?;
    }
    let piece = (sink.piece_tokens() as u64).min(MAX_ROW_BYTES) * width as u64;
    loop {
        let mut bytes = Vec::new();
        if source.by_ref().take(piece).read_to_end(&mut bytes)? == 0 {
            return Ok(true);
        }
        if bytes.len() % width != 0 {
            refuse!(
                Corrupt,
                "it does not hold a whole number of {}-bit token ids",
                8 * width,
                advice = "prepare it again"
            );
        }
        let ids = bytes.chunks(width).map(|id| id.iter().rev().fold(0, |sum, &byte| sum << 8 | u32::from(byte)));
        if !sink.put(Document::Tokens(ids.collect()))? {
            return Ok(false);
        }
    }
}
