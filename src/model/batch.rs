//! Sequences packed end to end, without padding. Those that open alike share the rows of their opening.

use std::ops::Range;

/// The tokens of one sequence that are in this batch.
#[derive(Clone, Debug)]
pub struct Span {
    /// Its place in the key-value cache.
    pub slot: usize,
    /// The position of its first token here. Those before it are its parent's, or else in the cache.
    pub start: usize,
    pub rows: Range<usize>,
    /// The earlier span of this batch that holds the position before `start`.
    pub parent: Option<usize>,
}

impl Span {
    /// The length of the sequence so far.
    pub fn end(&self) -> usize {
        self.start + self.rows.len()
    }

    /// This span, its parent, and so on.
    pub fn line<'a>(&'a self, spans: &'a [Span]) -> impl Iterator<Item = &'a Span> {
        std::iter::successors(Some(self), |span| Some(&spans[span.parent?]))
    }

    /// The row that holds a position of its sequence. The position must be in this batch.
    pub fn row_at(&self, spans: &[Span], position: usize) -> usize {
        let holder = self.line(spans).find(|span| span.start <= position).expect("the position is in the batch");
        holder.rows.start + position - holder.start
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
        self.spans.push(Span { slot, start, rows: rows.clone(), parent: None });
        rows
    }

    /// Adds a sequence in a slot of its own, but for its first `shared` tokens, which the one added last also has.
    pub fn branch(&mut self, sequence: &[u32], shared: usize) {
        if shared < sequence.len() {
            let slot = self.spans.len();
            let parent = self.spans.last().and_then(|last| last.line(&self.spans).find(|span| span.start < shared));
            let parent = parent.map(|span| span.slot);
            self.push(slot, sequence, shared);
            self.spans[slot].parent = parent;
        }
    }

    /// The row that holds a position of the sequence added last.
    pub fn row_at(&self, position: usize) -> usize {
        self.spans[self.spans.len() - 1].row_at(&self.spans, position)
    }

    pub fn rows(&self) -> usize {
        self.tokens.len()
    }

    pub(super) fn positions(&self) -> Vec<u32> {
        self.spans.iter().flat_map(|span| span.start as u32..span.end() as u32).collect()
    }
}

/// Splits items, in order, into runs whose sizes add up to at most `limit`. An item over it stands alone.
pub fn runs_within(sizes: impl Iterator<Item = usize>, limit: usize) -> Vec<Range<usize>> {
    let (mut runs, mut total) = (Vec::<Range<usize>>::new(), 0);
    for (index, size) in sizes.enumerate() {
        total += size;
        match runs.last_mut() {
            Some(run) if total <= limit => run.end += 1,
            _ => {
                runs.push(index..index + 1);
                total = size;
            }
        }
    }
    runs
}
