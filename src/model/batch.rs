//! Sequences packed end to end, without padding.

use std::ops::Range;

/// The tokens of one sequence that are in this batch.
#[derive(Clone, Debug)]
pub struct Span {
    /// Its place in the key-value cache.
    pub slot: usize,
    /// The position of its first token here. Those before it are in the cache.
    pub start: usize,
    pub rows: Range<usize>,
}

impl Span {
    /// The length of the sequence so far.
    pub fn end(&self) -> usize {
        self.start + self.rows.len()
    }
}

#[derive(Default)]
pub struct Batch {
    pub(super) tokens: Vec<u32>,
    /// For each token, the one before it in its sequence.
    pub(super) previous: Vec<Option<u32>>,
    pub(super) spans: Vec<Span>,
}

impl Batch {
    /// Adds `sequence[start..]`, which must not be empty, and returns its rows.
    pub fn push(&mut self, slot: usize, sequence: &[u32], start: usize) -> Range<usize> {
        let rows = self.tokens.len()..self.tokens.len() + sequence.len() - start;
        self.tokens.extend(&sequence[start..]);
        self.previous.extend((start..sequence.len()).map(|at| Some(sequence[at.checked_sub(1)?])));
        self.spans.push(Span { slot, start, rows: rows.clone() });
        rows
    }

    pub fn rows(&self) -> usize {
        self.tokens.len()
    }

    pub(super) fn positions(&self) -> Vec<u32> {
        self.spans.iter().flat_map(|span| span.start as u32..span.end() as u32).collect()
    }
}
