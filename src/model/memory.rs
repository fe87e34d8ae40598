//! Fitting a model into a memory budget: what stays loaded, and how much is computed at once.

use anyhow::Result;
use bytesize::ByteSize;

use crate::family::HEAD_BLOCK_ROWS;
use crate::family::spec::{Part, Spec};
use crate::fault::refuse;
use crate::weights::Stored;

/// Tokens in one pass: enough to keep the device busy, and no more.
const CPU_PASS_TOKENS: usize = 1024;
const GPU_PASS_TOKENS: usize = 4096;
/// How many more it may take, where memory allows, to share an opening among more sequences.
const SHARING_TOKENS: usize = 3072;

/// A streamed layer serves this many tokens each time it is read, so that reading costs about 1% of the time.
const STREAMED_TOKENS: usize = 8192;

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
    /// Tokens that the key-value cache may hold.
    pub cache_tokens: usize,
    /// The expected peak.
    pub bytes: usize,
}

/// What the model will be asked to do.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub longest_sequence: usize,
    /// All prompts and their continuations together.
    pub generated_tokens: usize,
    pub budget: u64,
}

impl Plan {
    /// For a streamed model, how many tokens one read of it serves.
    pub fn tokens_a_read(&self) -> Option<usize> {
        self.streamed.then_some(self.round_tokens)
    }

    /// The CPU keeps weights in their stored type; a GPU holds them as f32, and no tables.
    pub fn new(spec: &Spec, on_cpu: bool, demand: Demand) -> Result<Self> {
        let size = |stored: &Stored| if on_cpu { stored.bytes() } else { 4 * stored.elements() };
        let parts: Vec<usize> = spec.parts().map(|part: &Part| part.tensors().map(size).sum()).collect();
        let tables: usize = spec.tables.iter().skip(usize::from(spec.tied && on_cpu)).map(Stored::bytes).sum();
        let budget = usize::try_from(demand.budget).unwrap_or(usize::MAX);

        let pass_tokens = if on_cpu { CPU_PASS_TOKENS } else { GPU_PASS_TOKENS }.max(demand.longest_sequence);
        let widest = spec
            .parts()
            .flat_map(|part| &part.denses)
            .map(|dense| dense.weight.shape[usize::from(dense.transposed)])
            .max();
        let widest = widest.unwrap_or(HEAD_BLOCK_ROWS);
        let pass_token = 4 * (8 * spec.hidden + 3 * widest);
        let working = OVERHEAD_BYTES + pass_tokens * pass_token;
        let cache_token: usize = spec.layers.iter().map(|layer| 2 * 4 * layer.attention.heads.key_width()).sum();
        let one_sequence = demand.generated_tokens.min(demand.longest_sequence);

        let whole = working + tables + parts.iter().sum::<usize>();
        if whole + one_sequence * cache_token <= budget {
            let cache_tokens = demand.generated_tokens.min((budget - whole) / cache_token);
            let bytes = whole + cache_tokens * cache_token;
            return Ok(Self {
                held_parts: parts.len(),
                streamed: false,
                pass_tokens,
                shared_pass_tokens: pass_tokens + SHARING_TOKENS.min((budget - whole) / pass_token),
                round_tokens: pass_tokens,
                cache_tokens,
                bytes,
            });
        }

        // Each token of a round beyond the pass at work has its stream, and nanochat's up to three more of that size.
        let round_token = 4 * spec.hidden * if spec.input.nanochat.is_some() { 4 } else { 1 };
        let base = working + parts.iter().max().unwrap_or(&0);
        let least = base + one_sequence * cache_token;
        if least > budget {
            let (least, budget) = (ByteSize(least as u64), ByteSize(demand.budget));
            refuse!(
                Oom,
                "even one layer at a time needs {least}, and {budget} may be used",
                advice = "raise --memory-limit or lower --context"
            );
        }
        let waiting_tokens = STREAMED_TOKENS.saturating_sub(pass_tokens).min((budget - base) / round_token);
        let round_tokens = pass_tokens + waiting_tokens;
        let cache_tokens = demand.generated_tokens.min((budget - base) / cache_token);
        let mut bytes = base + (waiting_tokens * round_token).max(cache_tokens * cache_token);
        let fitting = parts.iter().take_while(|&&part| {
            let fits = bytes + part <= budget;
            bytes += if fits { part } else { 0 };
            fits
        });
        let (held_parts, shared_pass_tokens) = (fitting.count(), pass_tokens);
        Ok(Self { held_parts, streamed: true, pass_tokens, shared_pass_tokens, round_tokens, cache_tokens, bytes })
    }
}
