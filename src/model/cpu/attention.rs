//! Causal attention over sequences packed end to end. Keys that a block of queries cannot see are skipped.

use std::cell::RefCell;
use std::ops::Range;

use burn::tensor::Tensor;
use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use super::kernel::{ROWS, Tile, panel_width};
use super::{ARCH, Rows, Shared, math};
use crate::family::spec::{Heads, Weighing};
use crate::model::batch::Span;

/// Query rows scored together: each key that is fetched serves all of them.
const BLOCK_ROWS: usize = 8 * ROWS;
/// Keys whose values are weighed together, so that they stay in the first-level cache.
const BLOCK_KEYS: usize = 128;

/// One layer's keys and values, by slot and then by key head.
#[derive(Default)]
pub struct Cache(Vec<Head>);

/// Both lists are in the form that the kernel multiplies by.
#[derive(Default)]
struct Head {
    /// The first position here, which starts a panel. Earlier ones are in the head of the span's parent.
    first: usize,
    /// `[panel of keys][dimension][key]`
    keys: Vec<f32>,
    /// `[panel of dimensions][key][dimension]`
    values: Vec<Vec<f32>>,
}

impl Head {
    fn write(&mut self, span: &Span, spans: &[Span], heads: Heads, head: usize, keys: &Rows, values: &Rows) {
        let (panel, width, value_width) = (panel_width(), heads.width, heads.value_width);
        // A panel is never shared in part, so the parent's share of the first one is written again.
        self.first = span.parent.map_or(0, |_| span.start / panel * panel);
        let room = (span.end() - self.first).next_multiple_of(panel);
        grow(&mut self.keys, room * width);
        self.values.resize(value_width.div_ceil(panel), Vec::new());
        self.values.iter_mut().for_each(|list| grow(list, room * panel));
        for position in span.parent.map_or(span.start, |_| self.first)..span.end() {
            let (row, at) = (span.row_at(spans, position), position - self.first);
            let (lines, column) = (self.keys[at / panel * panel * width..].chunks_exact_mut(panel), at % panel);
            lines.zip(&keys.row(row)[head * width..][..width]).for_each(|(line, &key)| line[column] = key);
            for (list, part) in
                self.values.iter_mut().zip(values.row(row)[head * value_width..][..value_width].chunks(panel))
            {
                list[at * panel..][..part.len()].copy_from_slice(part);
            }
        }
    }
}

/// The head that holds a position, out of a sequence's own and its ancestors', and the position at which it gives way.
fn holder<'a>(line: &[&'a Head], position: usize) -> (&'a Head, usize) {
    let index = line.partition_point(|head| head.first > position);
    (line[index], index.checked_sub(1).map_or(usize::MAX, |child| line[child].first))
}

/// Doubling, as `resize` alone would, could leave half of the cache's memory unused.
fn grow(list: &mut Vec<f32>, length: usize) {
    list.reserve_exact(length.saturating_sub(list.len()));
    list.resize(length, 0.0);
}

pub fn store(cache: &mut Cache, heads: Heads, spans: &[Span], keys: &Rows, values: &Rows) {
    let mut by_slot = vec![None; spans.iter().map(|span| span.slot + 1).max().unwrap_or(0)];
    spans.iter().for_each(|span| by_slot[span.slot] = Some(span));
    cache.0.resize_with(cache.0.len().max(by_slot.len() * heads.key_value), Head::default);
    cache.0.par_iter_mut().enumerate().for_each(|(index, head)| {
        if let Some(Some(span)) = by_slot.get(index / heads.key_value) {
            head.write(span, spans, heads, index % heads.key_value, keys, values);
        }
    });
}

/// The keys and values of these spans must have been stored.
pub fn attend(cache: &Cache, spec: &Weighing, spans: &[Span], queries: &Rows, sinks: Option<&[f32]>) -> Tensor<2> {
    let heads = spec.heads;
    // A block's rows are the query heads that share one key head, position by position.
    let mut blocks = Vec::new();
    for span in spans {
        let rows = span.rows.len() * heads.group();
        for key_head in 0..heads.key_value {
            blocks.extend((0..rows).step_by(BLOCK_ROWS).map(|top| (span, key_head, top..rows.min(top + BLOCK_ROWS))));
        }
    }
    let out = Shared::new(queries.count, heads.query * heads.value_width);
    blocks.into_par_iter().with_max_len(16).for_each(|(span, key_head, rows)| {
        let line: &Vec<_> = &span.line(spans).map(|span| &cache.0[span.slot * heads.key_value + key_head]).collect();
        SCRATCH.with_borrow_mut(|scratch| {
            ARCH.dispatch(Block { spec, span, key_head, rows, queries, sinks, line, out: &out, scratch })
        });
    });
    assert_eq!(spans.iter().map(|span| span.rows.len()).sum::<usize>(), queries.count);
    // SAFETY: the spans hold every row, and the blocks every head of those.
    unsafe { out.filled() }
}

thread_local! {
    static SCRATCH: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

struct Block<'a> {
    spec: &'a Weighing,
    span: &'a Span,
    key_head: usize,
    rows: Range<usize>,
    queries: &'a Rows,
    sinks: Option<&'a [f32]>,
    line: &'a [&'a Head],
    out: &'a Shared,
    scratch: &'a mut Vec<f32>,
}

impl WithSimd for Block<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (heads, panel, count) = (self.spec.heads, 2 * S::F32_LANES, self.rows.len());
        let (width, group) = (heads.width, heads.group());
        // The token and the query head of a row of the block.
        let place = |row: usize| (self.span.rows.start + row / group, self.key_head * group + row % group);
        let visible = |row: usize| {
            let end = self.span.start + row / group + 1;
            end.saturating_sub(self.spec.window.unwrap_or(end))..end
        };
        let first_key = visible(self.rows.start).start / panel * panel;
        let key_count = visible(self.rows.end - 1).end - first_key;
        let (stride, padded) =
            (key_count.next_multiple_of(panel.max(32)) + 16, width.max(heads.value_width).next_multiple_of(panel));
        self.scratch.resize(self.scratch.len().max(count * (stride + padded)), 0.0);
        let (scores, vectors) = self.scratch.split_at_mut(count * stride);

        for (row, vector) in self.rows.clone().zip(vectors.chunks_exact_mut(padded)) {
            let (token, head) = place(row);
            for (scaled, query) in vector.iter_mut().zip(&self.queries.row(token)[head * width..][..width]) {
                *scaled = query * self.spec.scale;
            }
        }
        for key in (0..key_count).step_by(panel) {
            let (head, _) = holder(self.line, first_key + key);
            for top in (0..count).step_by(ROWS) {
                Tile {
                    rows: ROWS.min(count - top),
                    depth: width,
                    left: &vectors[top * padded..],
                    left_row_stride: padded,
                    left_depth_stride: 1,
                    panel: &head.keys[(first_key + key - head.first) * width..],
                    panel_stride: panel,
                    out: &mut scores[top * stride + key..],
                    out_stride: stride,
                    accumulate: false,
                    upcoming: bytemuck::cast_slice(&head.keys[..0]),
                }
                .run(simd);
            }
        }

        let mut totals = [0.0; BLOCK_ROWS];
        for ((row, scores), total) in self.rows.clone().zip(scores.chunks_exact_mut(stride)).zip(&mut totals) {
            // Whole vectors throughout: the masked scores become weights of zero.
            let (seen, scores) = (visible(row), &mut scores[..key_count.next_multiple_of(32)]);
            if let Some(cap) = self.spec.soft_cap {
                math::apply(
                    scores,
                    #[inline(always)]
                    |score| cap * math::tanh(score / cap),
                );
            }
            scores[..seen.start - first_key].fill(f32::NEG_INFINITY);
            scores[seen.end - first_key..].fill(f32::NEG_INFINITY);
            let sink = self.sinks.map_or(f32::NEG_INFINITY, |sinks| sinks[place(row).1]);
            let largest = math::max(scores).max(sink);
            math::apply(
                scores,
                #[inline(always)]
                |score| math::exp(score - largest),
            );
            *total = math::exp(sink - largest)
                + math::sum(
                    scores,
                    #[inline(always)]
                    |weight| weight,
                );
        }

        let mut key = 0;
        while key < key_count {
            let (head, end) = holder(self.line, first_key + key);
            let depth = BLOCK_KEYS.min(key_count.min(end - first_key) - key);
            for (part, values) in head.values.iter().enumerate() {
                for top in (0..count).step_by(ROWS) {
                    Tile {
                        rows: ROWS.min(count - top),
                        depth,
                        left: &scores[top * stride + key..],
                        left_row_stride: stride,
                        left_depth_stride: 1,
                        panel: &values[(first_key + key - head.first) * panel..],
                        panel_stride: panel,
                        out: &mut vectors[top * padded + part * panel..],
                        out_stride: padded,
                        accumulate: key > 0,
                        upcoming: bytemuck::cast_slice(&values[..0]),
                    }
                    .run(simd);
                }
            }
            key += depth;
        }
        for ((row, vector), total) in self.rows.clone().zip(vectors.chunks_exact(padded)).zip(totals) {
            let (token, head) = place(row);
            // SAFETY: each token's query head belongs to exactly one block.
            unsafe {
                self.out.write(
                    token,
                    head * heads.value_width,
                    vector[..heads.value_width].iter().map(|value| value / total),
                )
            };
        }
    }
}
