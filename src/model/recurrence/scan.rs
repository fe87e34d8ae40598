//! The recurrence under the delta rule and Mamba-2. Each head has a state `S`, a key's width by a value's. At each token
//! `S` decays, gains `k uᵀ`, and is read as `Sᵀq`. `u` is the rate times the value, or in the delta rule times `v − Sᵀk`.
//!
//! A chunk of tokens is taken at once, as a few matrix products from the state before it.

use std::collections::HashSet;

use burn::tensor::{Bool, Tensor};

use super::chunks::{self, Chunk, Origin};
use crate::family::spec::{Recurrence, Update};
use crate::model::Backend;
use crate::model::batch::Span;
use crate::model::cpu::{self, Rows};

/// Under the root, when the delta rule gives queries and keys their length.
pub const LENGTH_EPSILON: f32 = 1e-6;

const CHUNK: usize = 64;

/// Chunks that do not wait on each other are taken together, with up to this many values in their states.
const ROUND_VALUES: usize = 4 << 20;

/// One row a token, with the heads side by side.
pub struct Inputs<T> {
    pub queries: T,
    pub keys: T,
    pub values: T,
    /// These two have one column a value head.
    pub log_decays: T,
    pub rates: T,
    /// A single row: how much of its value each head adds to what it reads.
    pub skips: Option<T>,
}

/// One layer's states, by slot.
#[derive(Default)]
pub struct States {
    kernel: cpu::scan::States,
    plain: Pool,
}

/// States in one tensor, `[state][head][key][value]`, and where each is from.
#[derive(Default)]
struct Pool {
    origins: Vec<Origin>,
    states: Option<Tensor<4>>,
}

impl Pool {
    fn pick(&self, backend: &Backend, origins: impl Iterator<Item = Origin>) -> Tensor<4> {
        let place = |origin| self.origins.iter().position(|&held| held == origin).expect("the state is held");
        let (places, states): (Vec<_>, _) = (origins.map(place).collect(), self.states.clone().expect("it has states"));
        if places.iter().copied().eq(0..self.origins.len()) {
            states
        } else {
            states.select(0, backend.indices(places))
        }
    }

    fn retain(&mut self, backend: &Backend, wanted: impl Fn(Origin) -> bool) {
        let origins: Vec<_> = self.origins.iter().copied().filter(|&origin| wanted(origin)).collect();
        self.states = (!origins.is_empty()).then(|| self.pick(backend, origins.iter().copied()));
        self.origins = origins;
    }

    fn extend(&mut self, other: Self) {
        self.origins.extend(other.origins);
        self.states = match (self.states.take(), other.states) {
            (Some(old), Some(new)) => Some(Tensor::cat(vec![old, new], 0)),
            (old, new) => old.or(new),
        };
    }
}

impl Backend {
    /// What each token reads. With `kept`, spans may go on from their slots, and leave their last states there.
    pub fn scan(
        &self,
        spec: &Recurrence,
        spans: &[Span],
        inputs: Inputs<Tensor<2>>,
        kept: Option<&mut States>,
    ) -> Tensor<2> {
        if self.is_cpu() {
            let inputs = Inputs {
                queries: Rows::of(inputs.queries),
                keys: Rows::of(inputs.keys),
                values: Rows::of(inputs.values),
                log_decays: Rows::of(inputs.log_decays),
                rates: Rows::of(inputs.rates),
                skips: inputs.skips.map(Rows::of),
            };
            return cpu::scan::scan(spec, spans, &inputs, kept.map(|kept| &mut kept.kernel));
        }
        let chunks = chunks::cut(spans, CHUNK, kept.is_some());
        let read = match kept {
            Some(kept) => self.scan_in_rounds(spec, &chunks, &inputs, &mut kept.plain),
            None => self.scan_in_rounds(spec, &chunks, &inputs, &mut Pool::default()),
        };
        let Some(skips) = inputs.skips else { return read };
        let [rows, width] = read.dims();
        let values = inputs.values.reshape([rows, spec.value_heads, spec.value_width]);
        read + (values * skips.unsqueeze_dim(2)).reshape([rows, width])
    }

    fn scan_in_rounds(
        &self,
        spec: &Recurrence,
        chunks: &[Chunk],
        inputs: &Inputs<Tensor<2>>,
        pool: &mut Pool,
    ) -> Tensor<2> {
        let mut waiting: Vec<_> = (0..chunks.len()).filter(|&index| chunks[index].is_first()).collect();
        if chunks.iter().any(|chunk| chunk.origin == Origin::Fresh) {
            let zeros = Tensor::zeros([1, spec.value_heads, spec.key_width, spec.value_width], &inputs.values.device());
            pool.extend(Pool { origins: vec![Origin::Fresh], states: Some(zeros) });
        }
        let replaced: HashSet<_> = chunks.iter().filter_map(|chunk| chunk.kept_in).collect();
        let most = (ROUND_VALUES / round_values(spec)).max(1);
        let (mut outputs, mut order) = (Vec::new(), Vec::new());
        while !waiting.is_empty() {
            let round = waiting.split_off(waiting.len().saturating_sub(most));
            let taken: Vec<_> = round.iter().map(|&index| &chunks[index]).collect();
            let before = pool.pick(self, taken.iter().map(|chunk| chunk.origin));
            let (read, states) = Round::new(self, spec, &taken).run(inputs, before);
            outputs.push(read);
            order.extend(taken.iter().flat_map(|chunk| chunk.rows.clone()));

            waiting.extend(taken.iter().flat_map(|chunk| &chunk.followers));
            let is_wanted = |origin| match origin {
                Origin::Slot(slot) if !replaced.contains(&slot) => true,
                Origin::After(index) if chunks[index].kept_in.is_some() => true,
                _ => waiting.iter().any(|&index| chunks[index].origin == origin),
            };
            let mut after = Pool { origins: round.into_iter().map(Origin::After).collect(), states };
            after.retain(self, is_wanted);
            pool.retain(self, is_wanted);
            pool.extend(after);
        }
        for origin in &mut pool.origins {
            if let Origin::After(index) = *origin {
                *origin = Origin::Slot(chunks[index].kept_in.expect("no other is still wanted"));
            }
        }
        let mut places: Vec<_> = (0..order.len()).collect();
        places.sort_unstable_by_key(|&place| order[place]);
        Tensor::cat(outputs, 0).select(0, self.indices(places))
    }
}

/// The values in the largest tensor that a round has for each chunk.
fn round_values(spec: &Recurrence) -> usize {
    spec.value_heads * spec.key_width.max(CHUNK) * spec.value_width.max(CHUNK)
}

/// Chunks that are taken together, padded to one height. Its tensors are `[chunk][value head][row][column]`.
struct Round<'a> {
    backend: &'a Backend,
    spec: &'a Recurrence,
    chunks: &'a [&'a Chunk],
    height: usize,
}

impl<'a> Round<'a> {
    fn new(backend: &'a Backend, spec: &'a Recurrence, chunks: &'a [&'a Chunk]) -> Self {
        let tallest = chunks.iter().map(|chunk| chunk.rows.len()).max().unwrap_or(1);
        Self { backend, spec, chunks, height: tallest.next_power_of_two() }
    }

    /// What the chunks' rows read, and the states after them if any is wanted.
    fn run(&self, inputs: &Inputs<Tensor<2>>, before: Tensor<4>) -> (Tensor<2>, Option<Tensor<4>>) {
        let (spec, count, height) = (self.spec, self.chunks.len(), self.height);
        let [mut queries, mut keys] = [&inputs.queries, &inputs.keys].map(|x| self.gather(x, spec.key_heads));
        let [values, log_decays, rates] =
            [&inputs.values, &inputs.log_decays, &inputs.rates].map(|x| self.gather(x, spec.value_heads));
        // Padding neither decays a state nor writes to it.
        let is_padding = |chunk: usize, row: usize, _| row >= self.chunks[chunk].rows.len();
        let padding = self.mask([count, height, 1], is_padding);
        let [log_decays, rates] = [log_decays, rates].map(|x| x.mask_fill(padding.clone(), 0.0));

        // Each stretch has a sum of its own: differences of one running sum lose their digits after a strong decay.
        let square = [count, spec.value_heads, height, height];
        let [up_to, after] = [usize::le, usize::lt]
            .map(|is_before| self.mask([count, height, height], |_, row, column| is_before(&row, &column)));
        let stretches = log_decays.clone().expand(square).mask_fill(up_to.clone(), 0.0).cumsum(2);
        let (of_tokens, of_state) = (stretches.exp().mask_fill(after, 0.0), log_decays.cumsum(2).exp());

        let written = match spec.update {
            Update::Additive => values * rates,
            Update::Delta => {
                queries = unit(queries) / (spec.key_width as f32).sqrt();
                keys = unit(keys);
                let new = (values - keys.clone().matmul(before.clone()) * of_state.clone()) * rates.clone();
                let overlaps = keys.clone().matmul(keys.clone().swap_dims(2, 3)) * of_tokens.clone() * rates;
                self.solve(overlaps.mask_fill(up_to, 0.0), new)
            }
        };
        let weights = queries.clone().matmul(keys.clone().swap_dims(2, 3)) * of_tokens.clone();
        let read = queries.matmul(before.clone()) * of_state.clone() + weights.matmul(written.clone());
        let states = self.chunks.iter().any(|chunk| chunk.leaves_a_state()).then(|| {
            let remaining = keys.swap_dims(2, 3) * of_tokens.narrow(2, height - 1, 1);
            before * of_state.narrow(2, height - 1, 1) + remaining.matmul(written)
        });

        let real = self.chunks.iter().zip(0..).flat_map(|(chunk, at)| at * height..at * height + chunk.rows.len());
        let read = read.swap_dims(1, 2).reshape([count * height, spec.value_heads * spec.value_width]);
        (read.select(0, self.backend.indices(real)), states)
    }

    /// Padding repeats a chunk's last row, and each of `heads` is repeated for the value heads that share it.
    fn gather(&self, x: &Tensor<2>, heads: usize) -> Tensor<4> {
        let (count, height, width) = (self.chunks.len(), self.height, x.dims()[1] / heads);
        let padded = |chunk: &&'a Chunk| {
            let rows = chunk.rows.clone();
            (0..height).map(move |at| (rows.start + at).min(rows.end - 1))
        };
        let x = x.clone().select(0, self.backend.indices(self.chunks.iter().flat_map(padded)));
        let x = x.reshape([count * height, heads, 1, width]);
        let x = x.expand([count * height, heads, self.spec.value_heads / heads, width]);
        x.reshape([count, height, self.spec.value_heads, width]).swap_dims(1, 2)
    }

    /// The same for every head, from a test of chunk, row and column.
    fn mask(
        &self,
        [count, rows, columns]: [usize; 3],
        is_set: impl Fn(usize, usize, usize) -> bool,
    ) -> Tensor<4, Bool> {
        let value = |at: usize| f32::from(is_set(at / columns / rows, at / columns % rows, at % columns));
        let values = self.backend.matrix((0..count * rows * columns).map(value).collect(), columns);
        values
            .reshape([count, 1, rows, columns])
            .expand([count, self.spec.value_heads, rows, columns])
            .greater_elem(0.5)
    }

    /// The `x` for which `x + lower·x = right`, where `lower` is zero on and above its diagonal. The inverse is built
    /// from blocks of doubling size. Its power series would be shorter, but overflows when keys repeat.
    fn solve(&self, lower: Tensor<4>, right: Tensor<4>) -> Tensor<4> {
        let (height, shape) = (self.height, lower.dims());
        let pattern = |is_one: &dyn Fn(usize, usize) -> bool| {
            let values = (0..height * height).map(|at| f32::from(is_one(at / height, at % height)));
            self.backend.matrix(values.collect(), height).reshape([1, 1, height, height])
        };
        if height == 1 {
            return right;
        }
        let mut inverse = pattern(&|row, column| row == column).expand(shape);
        for level in 0..height.ilog2() {
            let joining = lower.clone() * pattern(&|row, column| (row ^ column) >> level == 1);
            inverse = inverse.clone() - inverse.clone().matmul(joining).matmul(inverse);
        }
        inverse.matmul(right)
    }
}

fn unit(x: Tensor<4>) -> Tensor<4> {
    x.clone() / (x.square().sum_dim(3) + LENGTH_EPSILON).sqrt()
}
