//! Causal attention with a key-value cache, as plain burn operations or as the CPU kernel.

use burn::tensor::{Tensor, activation};

use super::backend::{Backend, soft_capped};
use super::batch::Span;
use super::cpu::{self, Rows};
use crate::family::spec::{Heads, Weighing};

/// The most attention scores held at once.
const MAX_SCORES: usize = 16 << 20;

/// Key counts are rounded up to this, so that generation reuses a few compiled kernels.
const KEY_STEP: usize = 32;

/// One layer's keys and values so far.
#[derive(Default)]
pub struct KeyValues {
    kernel: cpu::attention::Cache,
    /// All keys and all values, packed, and for each slot the rows that are its own.
    plain: Option<[Tensor<2>; 2]>,
    rows_of: Vec<Vec<usize>>,
}

impl KeyValues {
    /// Keys and values have one row a token, and their heads side by side.
    pub fn store(&mut self, backend: &Backend, heads: Heads, spans: &[Span], keys: Tensor<2>, values: Tensor<2>) {
        if backend.is_cpu() {
            return cpu::attention::store(&mut self.kernel, heads, spans, &Rows::of(keys), &Rows::of(values));
        }
        let new = [keys, values];
        let held = self.plain.as_ref().map_or(0, |[keys, _]| keys.dims()[0]);
        for span in spans {
            self.rows_of.resize(self.rows_of.len().max(span.slot + 1), Vec::new());
            if let Some(parent) = span.parent {
                self.rows_of[span.slot] = self.rows_of[spans[parent].slot].clone();
            }
            self.rows_of[span.slot].truncate(span.start);
            self.rows_of[span.slot].extend(span.rows.clone().map(|row| held + row));
        }
        let mut all = match self.plain.take() {
            Some(old) => [0, 1].map(|side| Tensor::cat(vec![old[side].clone(), new[side].clone()], 0)),
            None => new,
        };
        // A sequence that starts again leaves its old rows behind.
        let live = self.rows_of.concat();
        if live.len() < all[0].dims()[0] {
            all = all.map(|side| side.select(0, backend.indices(live.iter().copied())));
            self.rows_of.iter_mut().flatten().zip(0..).for_each(|(row, index)| *row = index);
        }
        self.plain = Some(all);
    }

    /// The keys and values of these spans must have been stored. `sinks` is one row.
    pub fn attend(
        &self,
        backend: &Backend,
        spec: &Weighing,
        spans: &[Span],
        queries: Tensor<2>,
        sinks: Option<Tensor<2>>,
    ) -> Tensor<2> {
        if backend.is_cpu() {
            let sinks = sinks.map(Rows::of);
            let sinks = sinks.as_ref().map(|sinks| sinks.row(0));
            return cpu::attention::attend(&self.kernel, spec, spans, &Rows::of(queries), sinks);
        }
        let queries = queries * spec.scale;

        // Long sequences are cut into runs of queries, and short ones are grouped and padded, to fill the limit.
        let longest = spans.iter().map(Span::end).max().unwrap_or(1).next_multiple_of(KEY_STEP);
        let max_queries = (MAX_SCORES / (spec.heads.query * longest)).max(1);
        let runs: Vec<_> = spans
            .iter()
            .flat_map(|span| {
                span.rows.clone().step_by(max_queries).map(move |top| Span {
                    start: span.start + top - span.rows.start,
                    rows: top..span.rows.end.min(top + max_queries),
                    ..*span
                })
            })
            .collect();
        let tallest = runs.iter().map(|run| run.rows.len()).max().unwrap_or(1);
        let groups = runs.chunks((max_queries / tallest).max(1));
        Tensor::cat(groups.map(|group| self.attend_padded(backend, spec, group, &queries, sinks.clone())).collect(), 0)
    }

    fn attend_padded(
        &self,
        backend: &Backend,
        spec: &Weighing,
        runs: &[Span],
        queries: &Tensor<2>,
        sinks: Option<Tensor<2>>,
    ) -> Tensor<2> {
        let held = self.plain.clone().expect("keys are stored before they are attended to");
        let (heads, count) = (spec.heads, runs.len());
        let height = runs.iter().map(|run| run.rows.len()).max().unwrap_or(1);
        let length = runs.iter().map(Span::end).max().unwrap_or(1).next_multiple_of(KEY_STEP);
        // Padding repeats a run's last query and last key; the mask hides those keys, and those queries are dropped.
        let padded = |index: fn(&Span, usize) -> usize| {
            runs.iter().flat_map(move |run| (0..height).map(move |at| index(run, at.min(run.rows.len() - 1))))
        };
        let queries = queries.clone().select(0, backend.indices(padded(|run, at| run.rows.start + at)));
        let queries = queries.reshape([count, height, heads.query, heads.width]).swap_dims(1, 2);
        let queries = queries.reshape([count, heads.key_value, heads.group() * height, heads.width]);
        let key_rows = backend.indices(
            runs.iter().flat_map(|run| (0..length).map(move |at| self.rows_of[run.slot][at.min(run.end() - 1)])),
        );
        let [keys, values] = held.map(|side| {
            let width = side.dims()[1] / heads.key_value;
            side.select(0, key_rows.clone()).reshape([count, length, heads.key_value, width]).swap_dims(1, 2)
        });

        let distance = backend.indices(padded(|run, at| run.start + at)).reshape([count, 1, height, 1])
            - backend.indices(0..length).reshape([1, 1, 1, length]);
        let window = spec.window.unwrap_or(length).min(length) as i32;
        let hidden = distance.clone().lower_elem(0).bool_or(distance.greater_equal_elem(window));
        let shape = [count, heads.query, height, length];
        let mut scores = queries.matmul(keys.swap_dims(2, 3)).reshape(shape);
        if let Some(cap) = spec.soft_cap {
            scores = soft_capped(scores, cap);
        }
        scores = scores.mask_fill(hidden.expand(shape), -1e30);
        let weights = match sinks {
            Some(sinks) => {
                let sinks = sinks.reshape([1, heads.query, 1, 1]).expand([count, heads.query, height, 1]);
                activation::softmax(Tensor::cat(vec![scores, sinks], 3), 3).narrow(3, 0, length)
            }
            None => activation::softmax(scores, 3),
        };
        let weights = weights.reshape([count, heads.key_value, heads.group() * height, length]);
        let mixed = weights.matmul(values).reshape([count, heads.query, height, heads.value_width]).swap_dims(1, 2);
        let real = runs.iter().enumerate().flat_map(|(index, run)| index * height..index * height + run.rows.len());
        mixed.reshape([count * height, heads.query * heads.value_width]).select(0, backend.indices(real))
    }
}
