//! Cutting a sample into the slices by which it is scored in stages.
//!
//! Stored results rest on this order, so any change to it needs a migration that empties the table `stages`.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64;

use crate::record::Stage;
use crate::text::windows::Window;

/// A sampling error needs about this many units. Long ones would not fit in a short stage, so it takes their openings.
const OPENED_UNITS: usize = 12;

/// The scored tokens of an opening, as the stages lengthen it.
const OPENING_TOKENS: [usize; 5] = [16, 32, 64, 128, 256];

/// No stage is cut below this many tokens, or below this share of a small sample.
const LEAST_TOKENS: usize = 256;
const LEAST_SHARE: usize = 16;

/// Some of the scored tokens of one unit.
#[derive(Clone, Debug, PartialEq)]
pub struct Cut {
    pub unit: usize,
    pub tokens: Range<usize>,
}

pub struct Cuts {
    pub each: Vec<Cut>,
    /// For each number of cuts from none to all, the tokens that go through the model to score those from nothing.
    costs: Vec<usize>,
    /// No stage has fewer cuts.
    least: usize,
}

/// The windows that score the first so many tokens of a unit.
pub fn opening(unit: &[Window], mut tokens: usize) -> Vec<Window> {
    let mut windows = Vec::new();
    for window in unit {
        let count = tokens.min(window.targets.len());
        windows.extend((count > 0).then(|| window.opening(count)));
        tokens -= count;
    }
    windows
}

fn cost(unit: &[Window], tokens: usize) -> usize {
    opening(unit, tokens).iter().map(|window| window.input.len()).sum()
}

impl Cuts {
    /// Each unit is given as its windows. Two units are the fewest that have a sampling error.
    pub fn new(units: &[Vec<Window>]) -> Self {
        Self::with_openings(units, &OPENING_TOKENS, 2)
    }

    /// One cut a unit, for units that have no loss until all of their tokens do.
    pub fn between_units(units: &[Vec<Window>]) -> Self {
        Self::with_openings(units, &[], OPENED_UNITS)
    }

    fn with_openings(units: &[Vec<Window>], openings: &[usize], least: usize) -> Self {
        let length = |unit: usize| units[unit].iter().map(|window| window.targets.len()).sum::<usize>();
        // A sample that is scored whole is in the order of its file, and a long document's windows are in a row.
        let mut order: Vec<_> = (0..units.len()).collect();
        order.sort_by_key(|&unit| xxh3_64(&(unit as u64).to_le_bytes()));

        let mut reaches = Vec::new();
        for &tokens in openings {
            for &unit in order.iter().take(OPENED_UNITS) {
                // A later stage goes through a prompt again, so an opening is worth it only if it leaves out more.
                let reach = tokens.max(units[unit][0].rows[0]);
                reaches.push((unit, if 3 * reach > 2 * length(unit) { length(unit) } else { reach }));
            }
        }
        reaches.extend(order.iter().map(|&unit| (unit, length(unit))));

        let (mut cuts, mut reached) = (Self { each: Vec::new(), costs: vec![0], least }, vec![0; units.len()]);
        for (unit, reach) in reaches {
            if reach > reached[unit] {
                cuts.costs.push(cuts.total() + cost(&units[unit], reach) - cost(&units[unit], reached[unit]));
                cuts.each.push(Cut { unit, tokens: reached[unit]..reach });
                reached[unit] = reach;
            }
        }
        cuts
    }

    pub fn cost(&self, count: usize) -> usize {
        self.costs[count]
    }

    pub fn total(&self) -> usize {
        self.cost(self.each.len())
    }

    /// How many cuts fit in this share of the whole cost.
    pub fn within(&self, share: f64) -> usize {
        self.costs.partition_point(|&cost| cost as f64 <= share * self.total() as f64) - 1
    }

    /// For each stage, how many cuts it takes in.
    pub fn ends(&self) -> Vec<usize> {
        let least = LEAST_TOKENS.min(self.total() / LEAST_SHARE) as f64 / self.total() as f64;
        Stage::all().map(|stage| self.within(stage.share().max(least)).max(self.least).min(self.each.len())).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::text::windows::Encoded;

    fn unit(prompt: usize, reply: usize, context: usize) -> Vec<Window> {
        let count = 1 + prompt + reply;
        let mask = (0..count).map(|at| at > prompt).collect();
        Encoded { tokens: (0..count as u32).collect(), mask: Some(mask), bytes: 0, characters: 0 }.windows(context)
    }

    #[test]
    fn the_cuts_take_every_token_once_and_in_order() {
        let mut random = rand_pcg::Pcg64::seed_from_u64(0);
        for _ in 0..200 {
            let (longest, context) = (1 << random.random_range(1..12), 1 << random.random_range(4..12));
            let units: Vec<_> = (0..random.random_range(1..40))
                .map(|_| {
                    unit(
                        random.random_range(0..2) * random.random_range(0..300),
                        random.random_range(1..longest),
                        context,
                    )
                })
                .collect();
            let (cuts, mut reached) = (Cuts::new(&units), vec![0; units.len()]);
            for cut in &cuts.each {
                assert!(cut.tokens.start == reached[cut.unit] && !cut.tokens.is_empty());
                reached[cut.unit] = cut.tokens.end;
            }
            for (unit, reach) in units.iter().zip(reached) {
                assert_eq!(opening(unit, reach), *unit);
                assert_ne!(opening(unit, reach - 1), *unit);
            }
            assert_eq!(cuts.total(), units.iter().flatten().map(|window| window.input.len()).sum::<usize>());
            assert!(cuts.ends().is_sorted() && cuts.ends()[Stage::WHOLE.0] == cuts.each.len());
        }
    }

    #[test]
    fn a_thirty_second_has_a_dozen_units_whether_they_are_long_or_short() {
        for (count, prompt, reply) in [(32, 0, 2048), (260, 0, 250), (400, 40, 120)] {
            let cuts = Cuts::new(&vec![unit(prompt, reply, 2048); count]);
            let end = cuts.ends()[3];
            assert!(cuts.each[..end].iter().map(|cut| cut.unit).collect::<BTreeSet<_>>().len() >= 12);
            assert!((cuts.total() / 40..=cuts.total() / 32).contains(&cuts.cost(end)));
        }
    }
}
