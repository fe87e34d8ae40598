//! From a frozen sample to its windows, and from their losses to a result.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result};

use super::pairs::Pairs;
use super::reference::Reference;
use super::slicing::{self, Cut, Cuts};
use crate::config::Split;
use crate::fault::refuse;
use crate::job::BegunLoss;
use crate::record::{
    Document, Pair, PairNats, Protocol, Quantity, ReferenceScores, Sample, Scored, Slice, Sliced, Slicing, Stage,
    digest,
};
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
    /// If it has a preference loss.
    pub pairs: Option<Pairs>,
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
        reference: Option<&Reference>,
        also: &impl serde::Serialize,
    ) -> Result<Self> {
        let path = || split.path.display().to_string();
        let rows = pairs_in(sample).with_context(path)?;
        let (pairs, units, mut whole) = match reference.filter(|_| !rows.is_empty()) {
            Some(reference) => {
                let (pairs, units, whole) =
                    Pairs::new(&rows, reference, tokenizer, reading, context).with_context(path)?;
                (Some(pairs), units, whole)
            }
            None => {
                let (units, whole) = units_of(sample, tokenizer, reading, context).with_context(path)?;
                (None, units, whole)
            }
        };
        if whole.iter().all(|unit| unit.tokens == 0) {
            refuse!(
                Unsupported,
                "{} has no tokens to score",
                split.path.display(),
                advice = "rows need a reply that begins before they are cut to the trainer's length; set `context`, or `turns: all`"
            );
        }
        let cuts = if pairs.is_some() { Cuts::between_units(&units) } else { Cuts::new(&units) };
        let slice = |cut: &Cut| match pairs {
            Some(_) => Ok(whole[cut.unit]),
            None => split_off(&mut whole[cut.unit], &targets(&units[cut.unit])[cut.tokens.clone()], tokenizer),
        };
        let slicing = Slicing { slices: cuts.each.iter().map(slice).collect::<Result<_>>()?, ends: cuts.ends() };

        let windows: Vec<_> = units.iter().flatten().collect();
        let longest = windows.iter().map(|window| window.input.len() + 1).max().unwrap_or(0);
        let text_hash = digest(&(&sample.documents, reading.identity(&sample.documents, longest)));
        let protocol = Protocol::of(&(SCORING_VERSION, &text_hash, &windows, also));
        let (protocol, quantity) = match &pairs {
            Some(pairs) => (Protocol::of(&(protocol, pairs.protocol())), Quantity::Preference),
            None if rows.is_empty() => (protocol, Quantity::CrossEntropy),
            None => (protocol, Quantity::ChosenReplies),
        };
        let sliced = Sliced { slicing, nats: Vec::new(), pairs: Vec::new() };
        let (split, precision) = (split.name.clone(), String::new());
        let scored = Scored { split, protocol, text_hash, context, quantity, precision, sliced };
        Ok(Self { units, pairs, cuts, scored })
    }

    /// Takes over an earlier worker's results, if they are on the same tokens.
    pub fn go_on_from(&mut self, begun: &BegunLoss) {
        if begun.protocol == self.scored.protocol && begun.nats.len() <= self.cuts.each.len() {
            self.scored.precision.clone_from(&begun.precision);
            self.scored.sliced.nats.clone_from(&begun.nats);
            self.scored.sliced.pairs.clone_from(&begun.pairs);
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
            self.scored.sliced.pairs.clear();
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

    /// The windows that score these slices.
    pub fn windows_of(&self, slices: Range<usize>) -> Vec<Window> {
        self.reaches(slices).into_iter().flat_map(|(unit, reach)| slicing::opening(&self.units[unit], reach)).collect()
    }

    /// The windows that take it to `end` slices.
    pub fn wanted(&self, end: usize) -> Vec<Window> {
        self.windows_of(self.done()..end)
    }

    /// Takes the loss of each token of those windows from `nats`.
    pub fn take(&mut self, end: usize, nats: &mut impl Iterator<Item = f64>) {
        for (unit, nats) in self.by_slice(self.done()..end, nats) {
            match self.pairs.as_ref().map(|pairs| pairs.nats(unit, &nats)) {
                Some(own) => self.take_pair(own),
                None => self.scored.sliced.nats.push(nats.iter().sum()),
            }
        }
    }

    fn take_pair(&mut self, own: PairNats) {
        let place = self.done();
        let score = self.pairs.as_ref().map(|pairs| pairs.score(self.cuts.each[place].unit, place, own));
        self.scored.sliced.pairs.extend(score);
        self.scored.sliced.nats.push(own.chosen);
    }

    /// None if it has no preference loss.
    pub fn reference(&self) -> Option<&ReferenceScores> {
        self.pairs.as_ref().map(|pairs| &pairs.reference)
    }

    /// Whether the reference has yet to score pairs of this stage.
    pub fn lacks_reference(&self, stage: Stage) -> bool {
        self.reference().is_some_and(|scores| scores.pairs.len() < self.end_of(stage))
    }

    /// As [`Self::take`], for the reference's next slices.
    pub fn take_reference(&mut self, slices: Range<usize>, nats: &mut impl Iterator<Item = f64>) {
        let by_slice = self.by_slice(slices, nats);
        let Some(pairs) = &mut self.pairs else { return };
        for (unit, nats) in by_slice {
            pairs.reference.pairs.push(pairs.nats(unit, &nats));
        }
    }

    /// For a model that is its own reference, and so has been scored as far as that has.
    pub fn take_reference_as_own(&mut self, precision: &str) {
        let Some(scores) = self.reference().map(|scores| scores.pairs.clone()) else { return };
        self.set_precision(precision);
        for own in scores.into_iter().skip(self.done()) {
            self.take_pair(own);
        }
    }

    /// For each of these slices, its unit and the loss of each of its tokens.
    fn by_slice(&self, slices: Range<usize>, nats: &mut impl Iterator<Item = f64>) -> Vec<(usize, Vec<f64>)> {
        let of_unit = |(unit, reach)| (unit, nats.take(reach).collect());
        let by_unit: BTreeMap<usize, Vec<f64>> = self.reaches(slices.clone()).into_iter().map(of_unit).collect();
        self.cuts_in(slices).map(|cut| (cut.unit, by_unit[&cut.unit][cut.tokens.clone()].to_vec())).collect()
    }

    /// For each unit that these slices are of, how many of its tokens they reach.
    fn reaches(&self, slices: Range<usize>) -> BTreeMap<usize, usize> {
        self.cuts_in(slices).map(|cut| (cut.unit, cut.tokens.end)).collect()
    }

    fn cuts_in(&self, slices: Range<usize>) -> impl Iterator<Item = &Cut> {
        self.cuts.each.iter().take(slices.end).skip(slices.start)
    }
}

/// All of its documents, or none.
pub fn pairs_in(sample: &Sample) -> Result<Vec<&Pair>> {
    let all = sample.documents.iter();
    let pairs: Vec<_> =
        all.filter_map(|document| if let Document::Pair(pair) = document { Some(&**pair) } else { None }).collect();
    if !pairs.is_empty() && pairs.len() < sample.documents.len() {
        refuse!(
            Unsupported,
            "it mixes preference pairs with other rows",
            advice = "give each kind as a set of its own"
        );
    }
    Ok(pairs)
}

/// The windows of each unit, and its size.
fn units_of(
    sample: &Sample,
    tokenizer: &Tokenizer,
    reading: &Reading,
    context: usize,
) -> Result<(Vec<Vec<Window>>, Vec<Slice>)> {
    let (mut units, mut whole) = (Vec::new(), Vec::new());
    for (document, content) in sample.documents.iter().enumerate() {
        let encoded = Encoded::new(content, tokenizer, reading)?;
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
    Ok((units, whole))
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
