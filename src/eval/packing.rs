//! Packing windows into passes, so that an opening that several have in common is computed once.

use std::cmp::Reverse;

use crate::model::{Pass, Plan};
use crate::text::windows::{Window, shared_length};

/// A shorter opening is not worth keeping windows together for.
const LEAST_SHARED: usize = 4;

/// A pass grows past its usual size by up to this many times the opening that the next window would share.
const GROWTH: usize = 8;

/// Windows by their index, each with the number of tokens that it shares with the one before.
#[derive(Default)]
pub struct Pack {
    pub members: Vec<(usize, usize)>,
    pub tokens: usize,
}

/// `limit` is the model's [`cache_limit`](crate::family::Spec::cache_limit).
pub fn pack(windows: &[Window], plan: Plan, limit: usize) -> Vec<Pack> {
    let input = |index: usize| &windows[index].input[..];
    // Past the limit, rotary angles depend on the length of the whole sequence.
    let shared = |a: usize, b: usize| match shared_length(input(a), input(b)) {
        length if length >= LEAST_SHARED && input(a).len().max(input(b).len()) <= limit => length,
        _ => 0,
    };
    let mut order: Vec<_> = (0..windows.len()).collect();
    order.sort_by_key(|&index| input(index));
    // Families of like length go together, which leaves a GPU little to pad.
    let mut families: Vec<_> = order.chunk_by(|&a, &b| shared(a, b) > 0).collect();
    families.sort_by_key(|family| Reverse(input(family[0]).len()));

    let mut packs = vec![Pack::default()];
    for &index in families.into_iter().flatten() {
        let (last, length) = (packs.len() - 1, input(index).len());
        let opening = packs[last].members.last().map_or(0, |&(before, _)| shared(before, index));
        let room = plan.shared_pass_tokens.min(plan.pass_tokens + GROWTH * opening);
        if opening == length || packs[last].tokens + length - opening <= room {
            packs[last].members.push((index, opening));
            packs[last].tokens += length - opening;
        } else {
            packs.push(Pack { members: vec![(index, 0)], tokens: length });
        }
    }
    packs.retain(|pack| pack.tokens > 0);
    packs
}

impl Pack {
    /// Its targets are those of its members, in order.
    pub fn pass(&self, windows: &[Window]) -> Pass {
        let mut pass = Pass::default();
        for &(index, shared) in &self.members {
            let window = &windows[index];
            pass.batch.branch(&window.input, shared);
            pass.targets
                .extend(window.rows.iter().map(|&at| pass.batch.row_at(at)).zip(window.targets.iter().copied()));
        }
        pass.wanted = pass.targets.iter().map(|&(row, _)| row).collect();
        pass.wanted.sort_unstable();
        pass.wanted.dedup();
        for (row, _) in &mut pass.targets {
            *row = pass.wanted.partition_point(|wanted| wanted < row);
        }
        pass
    }
}
