//! Fitting a model into a memory budget: what stays loaded, and how much is computed at once.

use std::ops::Range;

use anyhow::Result;
use bytesize::ByteSize;

use super::adapter::{self, Update};
use super::matrix::Matrix;
use super::{mixer, runs_within};
use crate::family::HEAD_BLOCK_ROWS;
use crate::family::spec::{Dense, Layer, Part, Spec};
use crate::fault::refuse;

/// Tokens in one pass: enough to keep the device busy, and no more.
const CPU_PASS_TOKENS: usize = 1024;
const GPU_PASS_TOKENS: usize = 4096;
/// How many more it may take, where memory allows, to share an opening among more sequences.
const SHARING_TOKENS: usize = 3072;

/// A streamed layer serves this many tokens each time it is read, so that reading costs about 1% of the time.
const STREAMED_TOKENS: usize = 8192;

/// Experts are given about this many tokens each at a time, so that fetching their weights is a small part of the work.
const EXPERT_TOKENS: usize = 256;

/// The program, its tokenizer and the sample.
const OVERHEAD_BYTES: usize = 128 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// How many of the model's parts stay loaded. The others are read each time they are used.
    pub held_parts: usize,
    pub streamed: bool,
    pub pass_tokens: usize,
    /// A pass may grow to this, to take in more sequences that share their opening.
    pub shared_pass_tokens: usize,
    /// Tokens that go through one layer before the next is needed.
    pub round_tokens: usize,
    /// What the mixers may remember of the sequences being generated.
    pub cache_bytes: usize,
    state: StateSize,
    /// The expected peak.
    pub bytes: usize,
}

/// What the model will be asked to do.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub longest_sequence: usize,
    /// All prompts and their continuations together.
    pub generated_tokens: usize,
    pub generated_sequences: usize,
    pub budget: u64,
}

/// Bytes that all the mixers keep for each token of a sequence, and for the sequence whatever its length.
#[derive(Clone, Copy, Debug)]
struct StateSize {
    token: usize,
    sequence: usize,
}

impl StateSize {
    fn of(spec: &Spec) -> Self {
        let costs = || spec.mixers().map(|one| mixer::of(one).cost());
        Self {
            token: costs().map(|cost| cost.token_bytes).sum(),
            sequence: costs().map(|cost| cost.sequence_bytes).sum(),
        }
    }

    fn bytes(self, sequences: usize, tokens: usize) -> usize {
        sequences * self.sequence + tokens * self.token
    }
}

impl Plan {
    /// For a streamed model, how many tokens one read of it serves.
    pub fn tokens_a_read(&self) -> Option<usize> {
        self.streamed.then_some(self.round_tokens)
    }

    /// Sequences that will grow to these lengths, in the groups whose states fit in memory.
    pub fn generated_together(&self, lengths: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
        runs_within(lengths.map(|length| self.state.bytes(1, length)), self.cache_bytes)
    }

    /// A GPU holds no tables.
    pub fn new(spec: &Spec, on_cpu: bool, demand: Demand) -> Result<Self> {
        let size = |part: &Part| {
            let adapters = part.adapters().map(|adapter| Update::bytes(adapter, on_cpu));
            part.tensors().map(|stored| Matrix::bytes(stored, on_cpu)).chain(adapters).sum()
        };
        let parts: Vec<usize> = spec.parts().map(size).collect();
        let tables: usize =
            spec.tables.iter().skip(usize::from(spec.tied && on_cpu)).map(|table| table.rows.bytes()).sum();
        let budget = usize::try_from(demand.budget).unwrap_or(usize::MAX);

        let pass_tokens = if on_cpu { CPU_PASS_TOKENS } else { GPU_PASS_TOKENS }.max(demand.longest_sequence);
        let waiting_token = waiting_token_bytes(spec);
        let pass_token = waiting_token + working_token_bytes(spec);
        let widening = spec.parts().flat_map(Part::tensors).map(|stored| Matrix::working_bytes(stored, on_cpu)).max();
        let working = OVERHEAD_BYTES + widening.unwrap_or(0) + adapter::lasting_bytes(spec) + pass_tokens * pass_token;
        let state = StateSize::of(spec);
        let all_states = state.bytes(demand.generated_sequences, demand.generated_tokens);
        let one_state =
            state.bytes(demand.generated_sequences.min(1), demand.generated_tokens.min(demand.longest_sequence));

        let whole = working + tables + parts.iter().sum::<usize>();
        let streamed = whole + one_state > budget;
        // An expert is read while its layer is in memory.
        let (shared, experts) = parts.split_at(spec.first_expert_part(0));
        let largest = shared.iter().max().unwrap_or(&0) + experts.iter().max().unwrap_or(&0);
        let base = if streamed { working + largest } else { whole };
        if base + one_state > budget {
            let (least, budget) = (ByteSize((base + one_state) as u64), ByteSize(demand.budget));
            refuse!(
                Oom,
                "even one layer at a time needs {least}, and {budget} may be used",
                advice = "raise --memory-limit or lower --context"
            );
        }

        let spare = budget - base;
        let wanted_round = if streamed { STREAMED_TOKENS } else { tokens_for_experts(spec).min(STREAMED_TOKENS) };
        let waiting_tokens = wanted_round.saturating_sub(pass_tokens).min(spare / waiting_token);
        let cache_bytes = all_states.min(spare);
        let mut plan = Self {
            held_parts: parts.len(),
            streamed,
            pass_tokens,
            shared_pass_tokens: pass_tokens,
            round_tokens: pass_tokens + waiting_tokens,
            cache_bytes,
            state,
            bytes: base + cache_bytes.max(waiting_tokens * waiting_token),
        };
        if streamed {
            plan.held_parts = 0;
            while let Some(part) = parts.get(plan.held_parts).filter(|&part| plan.bytes + part <= budget) {
                plan.bytes += part;
                plan.held_parts += 1;
            }
        } else {
            plan.shared_pass_tokens += SHARING_TOKENS.min((spare - waiting_tokens * waiting_token) / pass_token);
        }
        Ok(plan)
    }
}

/// The tokens that give each expert its fill; none without experts.
fn tokens_for_experts(spec: &Spec) -> usize {
    let all = spec.layers.iter().filter_map(|layer| layer.feed_forward.experts.as_ref());
    all.map(|experts| EXPERT_TOKENS * experts.each.len() / experts.router.choice.chosen).max().unwrap_or(0)
}

/// What each token of a round takes from the first layer to the last.
fn waiting_token_bytes(spec: &Spec) -> usize {
    let mut values = spec.hidden;
    if spec.output.backout.is_some() {
        values += spec.hidden;
    }
    if spec.layers.iter().any(|layer| layer.reentry.is_used()) {
        values += spec.hidden + spec.input.second.map_or(0, |second| spec.tables[second.table.0].rows.shape[1]);
    }
    // Experts take the whole round at once: its rows in one piece, normed, with their logits, and the sum of the outputs.
    if let Some(experts) = spec.layers.iter().map(|layer| layer.experts().len()).max().filter(|&count| count > 0) {
        values += 4 * spec.hidden + experts;
    }
    let lenders = spec.layers.iter().enumerate().filter(|(index, _)| spec.lends_keys(*index));
    let lent: usize = lenders.flat_map(|(_, layer)| &layer.mixers).map(|one| mixer::of(one).cost().token_bytes).sum();
    4 * values + lent
}

/// What each token takes besides while its pass is at work.
fn working_token_bytes(spec: &Spec) -> usize {
    let widest = spec.parts().flat_map(|part| &part.denses).map(Dense::outputs).max().unwrap_or(HEAD_BLOCK_ROWS);
    let mixing = |layer: &Layer| layer.mixers.iter().map(|one| mixer::of(one).cost().working_bytes).sum::<usize>();
    4 * 7 * spec.hidden + spec.layers.iter().map(mixing).fold(4 * 3 * widest, usize::max)
}
