//! From a frozen sample to its windows, and from their losses to a result.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::slicing::{self, Cut, Cuts};
use crate::config::Split;
use crate::fault::refuse;
use crate::job::BegunLoss;
use crate::record::{Protocol, Sample, Scored, Slice, Sliced, Slicing, Stage, digest};
use crate::text::sample::PIECE_BYTES;
use crate::text::windows::{Encoded, Window, measure};
use crate::text::{Reading, Tokenizer};

/// Raise it when a change to scoring would move a loss.
const SCORING_VERSION: u32 = 1;

const FEW_DOCUMENTS: usize = 8;

/// A split, ready for the model, with what has been scored of it.
pub struct Prepared {
    /// The windows of each unit.
    units: Vec<Vec<Window>>,
    pub cuts: Cuts,
    pub scored: Scored,
}

impl Prepared {
    /// `also` is whatever else must be the same for two losses to share a curve.
    pub fn new(
        split: &Split,
        sample: &Sample,
        tokenizer: &Tokenizer,
        reading: &Reading,
        context: usize,
        also: &impl serde::Serialize,
    ) -> Result<Self> {
        let (mut units, mut whole) = (Vec::new(), Vec::new());
        for (document, content) in sample.documents.iter().enumerate() {
            let encoded =
                Encoded::new(content, tokenizer, reading).with_context(|| split.path.display().to_string())?;
            let own = encoded.windows(context);
            // Margins need several units, so a long document, or one of only a few, gives one for each window.
            let by_window = encoded.bytes > PIECE_BYTES as u64 || sample.documents.len() < FEW_DOCUMENTS;
            let tokens = own.iter().map(|window| window.targets.len() as u64).sum();
            let mut left = Slice { unit: 0, document, tokens, bytes: encoded.bytes, characters: encoded.characters };
            for group in own.chunks(if by_window { 1 } else { own.len().max(1) }) {
                whole.push(Slice { unit: units.len(), ..split_off(&mut left, &targets(group), tokenizer)? });
                units.push(group.to_vec());
            }
        }
        if units.is_empty() {
            refuse!(
                Unsupported,
                "{} has no tokens to score",
                split.path.display(),
                advice = "conversations need an assistant's turn, or `turns: all`"
            );
        }
        let cuts = Cuts::new(&units);
        let slice =
            |cut: &Cut| split_off(&mut whole[cut.unit], &targets(&units[cut.unit])[cut.tokens.clone()], tokenizer);
        let slicing = Slicing { slices: cuts.each.iter().map(slice).collect::<Result<_>>()?, ends: cuts.ends() };

        let text_hash = digest(&(&sample.documents, reading.turns));
        let windows: Vec<_> = units.iter().flatten().collect();
        let protocol = Protocol::of(&(SCORING_VERSION, &text_hash, &windows, also));
        let sliced = Sliced { slicing, nats: Vec::new() };
        let scored =
            Scored { split: split.name.clone(), protocol, text_hash, context, precision: String::new(), sliced };
        Ok(Self { units, cuts, scored })
    }

    /// Takes over an earlier worker's results, if they are on the same tokens.
    pub fn go_on_from(&mut self, begun: &BegunLoss) {
        if begun.protocol == self.scored.protocol && begun.nats.len() <= self.cuts.each.len() {
            self.scored.precision.clone_from(&begun.precision);
            self.scored.sliced.nats.clone_from(&begun.nats);
        }
    }

    pub fn begun_in(&self) -> Option<&str> {
        (self.done() > 0).then_some(&self.scored.precision)
    }

    /// One loss is never part in one precision and part in another.
    pub fn set_precision(&mut self, precision: &str) {
        if self.scored.precision != precision {
            self.scored.precision = precision.into();
            self.scored.sliced.nats.clear();
        }
    }

    pub fn name(&self) -> &str {
        &self.scored.split
    }

    pub fn windows(&self) -> impl Iterator<Item = &Window> {
        self.units.iter().flatten()
    }

    pub fn tokens(&self) -> usize {
        self.windows().map(|window| window.targets.len()).sum()
    }

    /// How many slices have been scored.
    pub fn done(&self) -> usize {
        self.scored.sliced.nats.len()
    }

    pub fn share_done(&self) -> f64 {
        self.cuts.cost(self.done()) as f64 / self.cuts.total() as f64
    }

    pub fn end_of(&self, stage: Stage) -> usize {
        self.scored.sliced.slicing.ends[stage.0]
    }

    pub fn end_of_next_stage(&self) -> usize {
        Stage::all().map(|stage| self.end_of(stage)).find(|&end| end > self.done()).unwrap_or(self.done())
    }

    /// The windows that take it to `end` slices.
    pub fn wanted(&self, end: usize) -> Vec<Window> {
        self.reaches(end).into_iter().flat_map(|(unit, reach)| slicing::opening(&self.units[unit], reach)).collect()
    }

    /// Takes the loss of each token of those windows from `nats`.
    pub fn take(&mut self, end: usize, nats: &mut impl Iterator<Item = f64>) {
        let of_unit = |(unit, reach)| (unit, nats.take(reach).collect());
        let by_unit: BTreeMap<usize, Vec<f64>> = self.reaches(end).into_iter().map(of_unit).collect();
        for cut in self.cuts.each.iter().take(end).skip(self.done()) {
            self.scored.sliced.nats.push(by_unit[&cut.unit][cut.tokens.clone()].iter().sum());
        }
    }

    /// For each unit that the next slices are of, how many of its tokens they reach.
    fn reaches(&self, end: usize) -> BTreeMap<usize, usize> {
        self.cuts.each.iter().take(end).skip(self.done()).map(|cut| (cut.unit, cut.tokens.end)).collect()
    }
}

fn targets(windows: &[Window]) -> Vec<u32> {
    windows.iter().flat_map(|window| window.targets.iter().copied()).collect()
}

/// Takes these tokens off the front of `left`. A token may end inside a character, so the last of them take what
/// remains and the totals stay exact.
fn split_off(left: &mut Slice, ids: &[u32], tokenizer: &Tokenizer) -> Result<Slice> {
    let tokens = ids.len() as u64;
    let (bytes, characters) =
        if tokens < left.tokens { measure(&tokenizer.bytes(ids, false)?) } else { (left.bytes, left.characters) };
    let taken = Slice { tokens, bytes: bytes.min(left.bytes), characters: characters.min(left.characters), ..*left };
    left.tokens -= taken.tokens;
    left.bytes -= taken.bytes;
    left.characters -= taken.characters;
    Ok(taken)
}
