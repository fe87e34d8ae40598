//! A batch's sequences, cut into the chunks that a scan takes at once. A cut is made wherever a sequence branches,
//! since a state cannot be wound back.

use std::collections::HashMap;
use std::ops::Range;

use crate::model::batch::Span;

/// Where a state comes from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    Fresh,
    Slot(usize),
    After(usize),
}

pub struct Chunk {
    pub rows: Range<usize>,
    pub origin: Origin,
    /// The chunks that go on from its end, its own sequence's first. Taken from a stack, the branches are then done
    /// before the sequence goes on, and few states are alive at a time.
    pub followers: Vec<usize>,
    /// The slot that is to keep the state after it.
    pub kept_in: Option<usize>,
}

impl Chunk {
    pub fn is_first(&self) -> bool {
        !matches!(self.origin, Origin::After(_))
    }

    pub fn leaves_a_state(&self) -> bool {
        self.kept_in.is_some() || !self.followers.is_empty()
    }
}

/// With `keep`, each span's last state goes to its slot.
pub fn cut(spans: &[Span], most_rows: usize, keep: bool) -> Vec<Chunk> {
    let mut ends: Vec<_> = spans.iter().map(|span| vec![span.end()]).collect();
    for span in spans {
        if let Some(parent) = span.parent {
            ends[parent].push(span.start);
        }
    }
    let (mut chunks, mut ending_at) = (Vec::<Chunk>::new(), HashMap::new());
    for (index, (span, mut ends)) in spans.iter().zip(ends).enumerate() {
        let mut origin = match span.parent {
            Some(parent) => Origin::After(ending_at[&(parent, span.start)]),
            None if span.start == 0 => Origin::Fresh,
            None => Origin::Slot(span.slot),
        };
        ends.sort_unstable();
        let mut position = span.start;
        for end in ends {
            while position < end {
                let (id, top) = (chunks.len(), span.rows.start + position - span.start);
                let count = most_rows.min(end - position);
                position += count;
                if let Origin::After(before) = origin {
                    chunks[before].followers.push(id);
                }
                let kept_in = (keep && position == span.end()).then_some(span.slot);
                chunks.push(Chunk { rows: top..top + count, origin, followers: Vec::new(), kept_in });
                origin = Origin::After(id);
            }
            ending_at.insert((index, end), chunks.len() - 1);
        }
    }
    chunks
}
