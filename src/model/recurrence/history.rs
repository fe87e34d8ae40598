//! Where a causal convolution finds the tokens before a span: in the spans that it branches from, or in its slot.

use crate::model::batch::Span;

#[derive(Clone, Copy)]
pub enum Source {
    /// Before the sequence's start.
    Nothing,
    /// A row of what is kept, which has `reach` rows for each slot, the oldest first.
    Kept(usize),
    Row(usize),
}

/// For a convolution that sees `reach` tokens before the current one.
pub struct History<'a> {
    pub spans: &'a [Span],
    pub reach: usize,
}

impl History<'_> {
    /// The token that is `back` places before a position of the span.
    pub fn source(&self, span: &Span, position: usize, back: usize) -> Source {
        let Some(position) = position.checked_sub(back) else { return Source::Nothing };
        let mut holder = span;
        while position < holder.start {
            match holder.parent {
                Some(parent) => holder = &self.spans[parent],
                None => return Source::Kept((holder.slot + 1) * self.reach - (holder.start - position)),
            }
        }
        Source::Row(holder.rows.start + position - holder.start)
    }

    /// For each row of the batch in turn, its taps' tokens. The last is its own.
    pub fn taps(&self) -> Vec<Source> {
        let mut sources = Vec::new();
        for span in self.spans {
            for position in span.start..span.end() {
                sources.extend((0..=self.reach).rev().map(|back| self.source(span, position, back)));
            }
        }
        sources
    }

    /// What each kept row is to be after this batch, when there were so many before it.
    pub fn to_keep(&self, kept_rows: usize) -> Vec<Source> {
        let mut sources: Vec<_> = (0..kept_rows).map(Source::Kept).collect();
        for span in self.spans {
            let end = (span.slot + 1) * self.reach;
            sources.resize(sources.len().max(end), Source::Nothing);
            for back in 1..=self.reach {
                sources[end - back] = self.source(span, span.end(), back);
            }
        }
        sources
    }
}
