//! The scan of `recurrence::scan`. A task takes a few heads through one sequence and all its branches, so that their state
//! stays in the processor's cache.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use burn::tensor::Tensor;
use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use super::kernel::{Tile, most_rows, panel_width, prefetch};
use super::{ARCH, Rows, Shared, math};
use crate::family::spec::{Recurrence, Update};
use crate::model::batch::Span;
use crate::model::recurrence::chunks::{self, Chunk, Origin};
use crate::model::recurrence::scan::{Inputs, LENGTH_EPSILON};

/// Rows in a chunk: a whole number of panels on every CPU. The work within a chunk grows with its square.
const CHUNK: usize = 32;

const LINE: usize = 16;

/// The most value heads in a task. They share the products of their queries and keys.
const TASK_HEADS: usize = 4;

/// Less of a token than this counts as none, since arithmetic on subnormals is slow.
const FORGOTTEN: f32 = 1e-24;

/// By slot and then by task, `[head][panel of values][key][value]`.
#[derive(Default)]
pub struct States(Vec<Vec<Vec<Line>>>);

/// A cache line. A vector that lies across two takes twice as long to load or store.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
struct Line([f32; LINE]);

// SAFETY: it is all floats, with no padding.
unsafe impl bytemuck::Zeroable for Line {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Line {}

/// The bytes of one slot's state.
pub fn state_bytes(spec: &Recurrence) -> usize {
    4 * spec.value_heads * spec.key_width * spec.value_width.next_multiple_of(panel_width())
}

pub fn scan(spec: &Recurrence, spans: &[Span], inputs: &Inputs<Rows>, mut kept: Option<&mut States>) -> Tensor<2> {
    let chunks = &chunks::cut(spans, CHUNK, kept.is_some());
    let mut shares = Vec::new();
    for first in (0..spec.value_heads).step_by(spec.group()) {
        let end = first + spec.group();
        shares.extend((first..end).step_by(TASK_HEADS).map(|head| head..end.min(head + TASK_HEADS)));
    }
    let out = Shared::new(inputs.values.count, inputs.values.width);
    let mut tasks = Vec::new();
    for (first, chunk) in chunks.iter().enumerate().filter(|(_, chunk)| chunk.is_first()) {
        for (share, heads) in shares.iter().cloned().enumerate() {
            let state = match (chunk.origin, &mut kept) {
                (Origin::Slot(slot), Some(kept)) => Some(std::mem::take(&mut kept.0[slot][share])),
                _ => None,
            };
            tasks.push((share, Task { spec, inputs, chunks, out: &out, heads, first, state }));
        }
    }
    if let Some(kept) = &mut kept {
        for span in spans {
            kept.0.resize_with(kept.0.len().max(span.slot + 1), Vec::new);
            kept.0[span.slot] = vec![Vec::new(); shares.len()];
        }
    }

    let ends: Vec<_> = tasks.into_par_iter().with_max_len(1).map(|(share, task)| (share, task.run())).collect();
    if let Some(kept) = kept {
        for (share, ends) in ends {
            ends.into_iter().for_each(|(slot, state)| kept.0[slot][share] = state);
        }
    }
    assert_eq!(spans.iter().map(|span| span.rows.len()).sum::<usize>(), inputs.values.count);
    // SAFETY: the spans hold every row, the chunks every span, and the tasks every head of every chunk.
    unsafe { out.filled() }
}

struct Task<'a> {
    spec: &'a Recurrence,
    inputs: &'a Inputs<Rows>,
    chunks: &'a [Chunk],
    out: &'a Shared,
    /// Value heads with one key head.
    heads: Range<usize>,
    first: usize,
    state: Option<Vec<Line>>,
}

thread_local! {
    static SCRATCH: RefCell<Vec<Line>> = const { RefCell::new(Vec::new()) };
}

impl Task<'_> {
    /// Returns the states that are to be kept, each with its slot.
    fn run(mut self) -> Vec<(usize, Vec<Line>)> {
        let size = self.heads.len() * self.spec.key_width * self.spec.value_width.next_multiple_of(panel_width());
        let state = self.state.take().unwrap_or_else(|| vec![Line::default(); size.div_ceil(LINE)]);
        let (mut waiting, mut kept) = (vec![(self.first, Rc::new(state))], Vec::new());
        while let Some((index, mut shared)) = waiting.pop() {
            let chunk = &self.chunks[index];
            // Branches that end within a chunk all read one state, and only those that go on have a copy.
            let state = if chunk.leaves_a_state() {
                State::Advanced(bytemuck::cast_slice_mut(Rc::make_mut(&mut shared).as_mut_slice()))
            } else {
                State::Read(bytemuck::cast_slice(&shared))
            };
            SCRATCH.with_borrow_mut(|scratch| {
                ARCH.dispatch(Step { task: &self, rows: chunk.rows.clone(), state, scratch });
            });
            waiting.extend(chunk.followers.iter().map(|&follower| (follower, shared.clone())));
            kept.extend(chunk.kept_in.map(|slot| (slot, Rc::unwrap_or_clone(shared))));
        }
        kept
    }
}

enum State<'a> {
    Read(&'a [f32]),
    Advanced(&'a mut [f32]),
}

impl State<'_> {
    #[inline(always)]
    fn values(&self) -> &[f32] {
        match self {
            Self::Read(values) => values,
            Self::Advanced(values) => values,
        }
    }
}

/// One chunk of a task.
struct Step<'a> {
    task: &'a Task<'a>,
    rows: Range<usize>,
    state: State<'a>,
    scratch: &'a mut Vec<Line>,
}

/// How much of the past each token of a chunk still sees. These are running products: differences of summed
/// logarithms lose their digits after one strong decay.
struct Decays {
    of_state: [f32; CHUNK],
    /// Of each token, at the chunk's end.
    at_end: [f32; CHUNK],
}

impl WithSimd for Step<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let (Task { spec, inputs, out, heads, .. }, rows) = (self.task, self.rows.clone());
        let (panel, count, key_width) = (2 * S::F32_LANES, rows.len(), spec.key_width);
        // The queries read the state and the chunk's keys. In the delta rule the keys do too, in rows below them.
        let readings = if spec.update == Update::Delta { 2 * count } else { count };
        self.scratch.resize(CHUNK / LINE * (3 * key_width + 4 * CHUNK + 3 * panel), Line::default());
        let (readers, rest) = bytemuck::cast_slice_mut::<_, f32>(self.scratch).split_at_mut(2 * CHUNK * key_width);
        let (turned_keys, rest) = rest.split_at_mut(key_width * CHUNK);
        let (products, rest) = rest.split_at_mut(2 * CHUNK * CHUNK);
        let (weights, rest) = rest.split_at_mut(2 * CHUNK * CHUNK);
        let (read, written) = rest.split_at_mut(2 * CHUNK * panel);

        gather(spec, inputs, heads.start / spec.group(), rows.clone(), readers, turned_keys);
        let readers = Left { values: readers, rows: readings, depth: key_width, stride: key_width };
        for column in (0..count).step_by(panel) {
            Product::new(readers, &turned_keys[column..], &mut products[column..], CHUNK).run(simd);
        }

        let mut place = 0;
        for head in heads.clone() {
            let decays = weigh(inputs, head, rows.clone(), &products[..readings * CHUNK], weights);
            let skip = inputs.skips.as_ref().map(|skips| skips.row(0)[head]);
            let end = (head + 1) * spec.value_width;
            for left in (head * spec.value_width..end).step_by(panel) {
                let columns = left..end.min(left + panel);
                Product::new(readers, &self.state.values()[place..], read, panel).run(simd);
                for (index, line) in read.chunks_exact_mut(panel).take(readings).enumerate() {
                    scale(line, decays.of_state[if index < count { index } else { index - count }]);
                }

                for (at, row) in rows.clone().enumerate() {
                    let (earlier, line) = written[..(at + 1) * panel].split_at_mut(at * panel);
                    pad::<S>(line, &inputs.values.row(row)[columns.clone()]);
                    fetch(inputs.values.row(ahead(row, inputs))[left..].as_ptr(), panel);
                    if let Some(skip) = skip {
                        add_scaled(simd, &mut read[at * panel..][..panel], line, skip);
                    }
                    if spec.update == Update::Delta {
                        let known = &mut read[(count + at) * panel..][..panel];
                        let left = Left { values: &weights[(count + at) * CHUNK..], rows: 1, depth: at, stride: CHUNK };
                        if at > 0 {
                            Product::new(left, earlier, known, panel).add(simd);
                        }
                        add_scaled(simd, line, known, -1.0);
                    }
                    scale(line, inputs.rates.row(row)[head]);
                }

                let left = Left { values: weights, rows: count, depth: count, stride: CHUNK };
                Product::new(left, written, read, panel).add(simd);
                for (row, line) in rows.clone().zip(read.chunks_exact(panel)) {
                    // SAFETY: a row is in one chunk, and a head of it in one task.
                    unsafe { out.write(row, columns.start, line[..columns.len()].iter().copied()) };
                }

                if let State::Advanced(state) = &mut self.state {
                    let keys = Left { values: turned_keys, rows: key_width, depth: count, stride: CHUNK };
                    advance(simd, &mut state[place..][..key_width * panel], keys, written, &decays);
                }
                place += key_width * panel;
            }
        }
    }
}

/// Takes one panel of a state to the chunk's end.
#[inline(always)]
fn advance<S: Simd>(simd: S, state: &mut [f32], keys: Left, written: &mut [f32], decays: &Decays) {
    let (panel, decay) = (2 * S::F32_LANES, decays.of_state[keys.depth - 1]);
    if keys.depth == 1 {
        // Generation waits on memory, so it makes one pass and fetches the next panel meanwhile.
        let (size, decay, written) = (state.len(), simd.splat_f32s(decay), S::as_simd_f32s(&written[..panel]).0);
        for (line, &key) in state.chunks_exact_mut(panel).zip(keys.values.iter().step_by(keys.stride)) {
            fetch(line.as_ptr().wrapping_add(size), panel);
            for (value, &new) in S::as_mut_simd_f32s(line).0.iter_mut().zip(written) {
                *value = simd.mul_add_e_f32s(simd.splat_f32s(key), new, simd.mul_f32s(*value, decay));
            }
        }
        return;
    }
    for (line, &left) in written.chunks_exact_mut(panel).zip(&decays.at_end[..keys.depth]) {
        scale(line, left);
    }
    scale(state, decay);
    Product::new(keys, written, state, panel).add(simd);
}

/// The row to fetch now for the next chunk. A head's rows are too far apart for the processor to foresee.
#[inline(always)]
fn ahead(row: usize, inputs: &Inputs<Rows>) -> usize {
    (row + CHUNK).min(inputs.values.count - 1)
}

#[inline(always)]
fn fetch(start: *const f32, count: usize) {
    for offset in (0..count).step_by(LINE) {
        prefetch(start.wrapping_add(offset).cast());
    }
}

/// Copies a head's queries and then its keys into `readers`, and the keys as columns into `turned_keys`.
#[inline(always)]
fn gather(
    spec: &Recurrence,
    inputs: &Inputs<Rows>,
    key_head: usize,
    rows: Range<usize>,
    readers: &mut [f32],
    turned_keys: &mut [f32],
) {
    let width = spec.key_width;
    let (queries, keys) = readers.split_at_mut(rows.len() * width);
    for (at, row) in rows.enumerate() {
        let (query, key) = (&mut queries[at * width..][..width], &mut keys[at * width..][..width]);
        query.copy_from_slice(&inputs.queries.row(row)[key_head * width..][..width]);
        key.copy_from_slice(&inputs.keys.row(row)[key_head * width..][..width]);
        for side in [&inputs.queries, &inputs.keys] {
            fetch(side.row(ahead(row, inputs))[key_head * width..].as_ptr(), width + 1);
        }
        if spec.update == Update::Delta {
            set_length(query, (width as f32).sqrt().recip());
            set_length(key, 1.0);
        }
        for (line, &value) in turned_keys.as_chunks_mut::<CHUNK>().0.iter_mut().zip(&*key) {
            line[at] = value;
        }
    }
}

/// Fills `weights` with the products of each token and those up to it, times the decay between them.
#[inline(always)]
fn weigh(inputs: &Inputs<Rows>, head: usize, rows: Range<usize>, products: &[f32], weights: &mut [f32]) -> Decays {
    let (products, weights) = (products.as_chunks::<CHUNK>().0, weights.as_chunks_mut::<CHUNK>().0);
    let (mut of_state, mut of_tokens, mut so_far) = ([0.0; CHUNK], [0.0; CHUNK], 1.0);
    for (at, row) in rows.clone().enumerate() {
        let decay = math::exp(inputs.log_decays.row(row)[head]);
        so_far = decayed(so_far, decay);
        of_state[at] = so_far;
        for left in &mut of_tokens {
            *left = decayed(*left, decay);
        }
        of_tokens[at] = 1.0;
        for line in (at..products.len()).step_by(rows.len()) {
            for column in 0..CHUNK {
                // Columns past the chunk's end hold what another sequence left there, which may not be finite.
                weights[line][column] = if column <= at { products[line][column] * of_tokens[column] } else { 0.0 };
            }
        }
    }
    Decays { of_state, at_end: of_tokens }
}

#[inline(always)]
fn decayed(left: f32, decay: f32) -> f32 {
    if left * decay < FORGOTTEN { 0.0 } else { left * decay }
}

#[inline(always)]
fn set_length(vector: &mut [f32], length: f32) {
    let squared = math::sum(
        vector,
        #[inline(always)]
        |value| value * value,
    );
    scale(vector, length / (squared + LENGTH_EPSILON).sqrt());
}

#[inline(always)]
fn scale(values: &mut [f32], factor: f32) {
    for value in values {
        *value *= factor;
    }
}

/// For whole vectors.
#[inline(always)]
fn add_scaled<S: Simd>(simd: S, sums: &mut [f32], values: &[f32], factor: f32) {
    for (sum, &value) in S::as_mut_simd_f32s(sums).0.iter_mut().zip(S::as_simd_f32s(values).0) {
        *sum = simd.mul_add_e_f32s(value, simd.splat_f32s(factor), *sum);
    }
}

#[inline(always)]
fn pad<S: Simd>(line: &mut [f32], values: &[f32]) {
    if let [first, second] = *S::as_simd_f32s(values).0 {
        S::as_mut_simd_f32s(line).0.copy_from_slice(&[first, second]);
    } else {
        line.fill(0.0);
        line[..values.len()].copy_from_slice(values);
    }
}

#[derive(Clone, Copy)]
struct Left<'a> {
    values: &'a [f32],
    rows: usize,
    depth: usize,
    stride: usize,
}

/// Any number of rows times one panel. The panel's rows and the output's are `stride` apart.
struct Product<'a> {
    left: Left<'a>,
    panel: &'a [f32],
    out: &'a mut [f32],
    stride: usize,
    accumulate: bool,
}

impl<'a> Product<'a> {
    #[inline(always)]
    fn new(left: Left<'a>, panel: &'a [f32], out: &'a mut [f32], stride: usize) -> Self {
        Self { left, panel, out, stride, accumulate: false }
    }

    /// Not inlined, so that the tiles of every height are compiled once.
    #[inline(never)]
    fn run<S: Simd>(self, simd: S) {
        simd.vectorize(self);
    }

    #[inline(always)]
    fn add<S: Simd>(self, simd: S) {
        Self { accumulate: true, ..self }.run(simd);
    }
}

impl WithSimd for Product<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (left, height) = (self.left, most_rows(2 * S::F32_LANES));
        for top in (0..left.rows).step_by(height) {
            Tile {
                rows: height.min(left.rows - top),
                depth: left.depth,
                left: &left.values[top * left.stride..],
                left_row_stride: left.stride,
                left_depth_stride: 1,
                panel: self.panel,
                panel_stride: self.stride,
                out: &mut self.out[top * self.stride..],
                out_stride: self.stride,
                accumulate: self.accumulate,
                upcoming: bytemuck::cast_slice(&self.panel[..0]),
            }
            .run(simd);
        }
    }
}
