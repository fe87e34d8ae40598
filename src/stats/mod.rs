//! Losses and their sampling error. Tokens of one document are correlated, so the unit is the document.

pub mod preference;
mod ranks;
pub mod tasks;
pub mod texts;

use std::f64::consts::LN_2;

use statrs::distribution::{ContinuousCDF, StudentsT};

use crate::record::{Figures, Preference, Sliced, Stage, Unit};

/// A total over a total, with its standard error.
#[derive(Clone, Copy, Debug)]
pub struct Ratio {
    pub value: f64,
    /// Absent for fewer than two units.
    pub standard_error: Option<f64>,
    pub units: usize,
}

impl Ratio {
    /// Divides total by total. Averaging per-unit ratios would overweight short documents.
    pub fn of(pairs: impl Iterator<Item = (f64, f64)> + Clone) -> Self {
        let (top, bottom, units) = pairs.clone().fold((0.0, 0.0, 0), |sum, (n, d)| (sum.0 + n, sum.1 + d, sum.2 + 1));
        let value: f64 = top / bottom;
        let squares: f64 = pairs.map(|(n, d)| (n - value * d).powi(2)).sum();
        let error = (units as f64 / (units as f64 - 1.0) * squares).sqrt() / bottom;
        Self { value, standard_error: (units > 1 && error.is_finite()).then_some(error), units }
    }

    /// The 95% half-width.
    pub fn margin(&self) -> Option<f64> {
        self.standard_error.map(|error| error * t_95(self.units as f64 - 1.0))
    }

    /// The two-sided chance of a value this far from zero, were the true one zero.
    pub fn p_value(&self) -> Option<f64> {
        let (error, t) = (self.standard_error?, StudentsT::new(0.0, 1.0, self.units as f64 - 1.0).ok()?);
        Some(if self.value == 0.0 { 1.0 } else { 2.0 * t.sf((self.value / error).abs()) })
    }

    /// How many times as many units would tell a value of this size from zero, four times out of five.
    pub fn times_needed(&self) -> Option<f64> {
        // The normal distribution's 80% point.
        const POWER: f64 = 0.841_621;
        Some(((self.margin()? + POWER * self.standard_error?) / self.value).powi(2)).filter(|times| times.is_finite())
    }
}

/// The two-sided 95% point of Student's t.
pub fn t_95(degrees: f64) -> f64 {
    // The quantile loses accuracy at very many degrees, where it no longer changes.
    StudentsT::new(0.0, 1.0, degrees.min(1e5)).map_or(f64::NAN, |t| t.inverse_cdf(0.975))
}

pub fn figures(units: &[Unit]) -> Figures {
    let per = |size: fn(&Unit) -> u64, scale: f64| Ratio::of(units.iter().map(|u| (u.nats, size(u) as f64 * scale)));
    let (loss, bpb, bpc) = (per(|u| u.tokens, 1.0), per(|u| u.bytes, LN_2), per(|u| u.characters, LN_2));
    let perplexity = loss.value.exp();
    Figures {
        share: 1.0,
        documents: units.chunk_by(|a, b| a.document == b.document).count() as u64,
        tokens: units.iter().map(|unit| unit.tokens).sum(),
        bytes: units.iter().map(|unit| unit.bytes).sum(),
        characters: units.iter().map(|unit| unit.characters).sum(),
        loss: loss.value,
        perplexity,
        bpb: bpb.value,
        bpc: bpc.value,
        loss_margin: loss.margin(),
        perplexity_margin: loss.margin().map(|margin| perplexity_margin(loss.value, margin)),
        bpb_margin: bpb.margin(),
        bpc_margin: bpc.margin(),
        preference: None,
    }
}

/// Of the last stage that is complete, or of the whole.
pub fn figures_so_far(sliced: &Sliced) -> Option<Figures> {
    let stage = sliced.stage()?;
    let preference = preference::figures(sliced.pairs_of(stage));
    Some(Figures { share: sliced.slicing.share(stage), preference, ..figures(&sliced.units(stage)) })
}

/// On the pairs of each complete stage; none if there is no preference loss.
pub fn stage_preferences(sliced: &Sliced) -> Vec<Preference> {
    Stage::all().map_while(|stage| preference::figures(sliced.pairs_of(stage))).collect()
}

/// Half the width of the loss's interval once both ends are turned into perplexities.
pub fn perplexity_margin(loss: f64, loss_margin: f64) -> f64 {
    loss.exp() * loss_margin.sinh()
}

/// The sampling error of the difference in loss between two checkpoints.
#[derive(Clone, Copy, Debug)]
pub struct Paired {
    pub error: f64,
    /// Units of unequal size count for fewer than they are.
    degrees: f64,
}

impl Paired {
    /// How far the rest of the sample could take the difference in one direction, one time in a hundred.
    pub fn doubt(self, share: f64) -> f64 {
        let t = StudentsT::new(0.0, 1.0, self.degrees.clamp(1.0, 1e5)).map_or(f64::INFINITY, |t| t.inverse_cdf(0.99));
        t * self.error * (1.0 - share).sqrt()
    }
}

/// Both must have been scored on the same units.
pub fn paired_loss(a: &[Unit], b: &[Unit]) -> Option<Paired> {
    let error = Ratio::of(a.iter().zip(b).map(|(a, b)| (a.nats - b.nats, a.tokens as f64))).standard_error?;
    let sizes = |power: i32| a.iter().map(|unit| (unit.tokens as f64).powi(power)).sum::<f64>();
    Some(Paired { error, degrees: sizes(1).powi(2) / sizes(2) - 1.0 })
}

/// `b` minus `a` in bits per byte, over the same units of text.
pub fn paired_bits_per_byte(a: &[Unit], b: &[Unit]) -> Ratio {
    Ratio::of(a.iter().zip(b).map(|(a, b)| (b.nats - a.nats, a.bytes as f64 * LN_2)))
}

/// The middle value; none for an empty list.
pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let upper = *values.get(values.len() / 2)?;
    Some((values[(values.len() - 1) / 2] + upper) / 2.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unit(document: usize, nats: f64, tokens: u64, bytes: u64) -> Unit {
        Unit { document, nats, tokens, bytes, characters: bytes }
    }

    fn perplexity_of(probabilities: &[f64]) -> f64 {
        let units: Vec<_> = probabilities.iter().map(|p| unit(0, -p.ln(), 1, 1)).collect();
        figures(&units).perplexity
    }

    #[test]
    fn perplexity_is_the_inverse_geometric_mean() {
        assert!((perplexity_of(&[0.5, 0.5, 0.5]) - 2.0).abs() < 1e-12);
        assert!((perplexity_of(&[0.25, 0.25]) - 4.0).abs() < 1e-12);
    }

    #[test]
    fn a_loss_converts_to_perplexity_and_bits_per_byte() {
        let found = figures(&[unit(0, 2.05 * 10.0, 10, 31)]);
        assert!((found.perplexity - 7.8).abs() < 0.05);
        assert!((found.bpb - 0.954).abs() < 0.0005);
        assert_eq!(found.bpb_margin, None, "one unit has no sampling error to show");
    }

    #[test]
    fn the_margin_is_students_t_times_the_ratio_error() {
        // By hand: 1.202246 bits per byte with error 0.115686. scipy.stats.t.ppf(0.975, 2) = 4.302653.
        let found = figures(&[unit(0, 10.0, 5, 12), unit(1, 30.0, 9, 40), unit(2, 20.0, 7, 20)]);
        assert!((found.bpb - 1.202246).abs() < 1e-6);
        assert!((found.bpb_margin.unwrap() - 0.115686 * 4.302653).abs() < 1e-5);
        assert_eq!(found.documents, 3);
    }

    /// The share of 4,000 samples of this many documents whose interval holds the true difference.
    fn coverage(documents: usize) -> f64 {
        use rand::SeedableRng;
        let mut random = rand_pcg::Pcg64::seed_from_u64(documents as u64);
        let mut normal = || crate::verdict::tests::gaussian(&mut random);
        const TRUE_DIFFERENCE: f64 = 0.01;
        let covered = (0..4000).filter(|_| {
            // Lengths are log-normal up to a piece's limit. The change has a part for the document and a part for each byte.
            let pair = |document| {
                let bytes = (6.5 + normal()).exp().clamp(20.0, 8192.0).round();
                let (bpb, change) =
                    (1.0 + 0.2 * normal(), TRUE_DIFFERENCE + 0.02 * normal() + 0.5 * normal() / bytes.sqrt());
                [bpb, bpb + change].map(|bpb| unit(document, bpb * bytes * LN_2, 1, bytes as u64)).into()
            };
            let (a, b): (Vec<_>, Vec<_>) = (0..documents).map(pair).collect::<Vec<(_, _)>>().into_iter().unzip();
            let found = paired_bits_per_byte(&a, &b);
            (found.value - TRUE_DIFFERENCE).abs() <= found.margin().unwrap()
        });
        covered.count() as f64 / 4000.0
    }

    #[test]
    fn the_paired_interval_covers_the_true_difference() {
        for documents in [60, 250] {
            let share = coverage(documents);
            println!("{documents} documents: {share}");
            assert!((0.93..=0.97).contains(&share), "{documents} documents: {share}");
        }
    }

    #[test]
    fn a_loss_that_is_not_finite_has_no_margin() {
        let found = figures(&[unit(0, f64::NAN, 5, 12), unit(1, 30.0, 9, 40)]);
        assert!(found.loss.is_nan() && found.loss_margin.is_none());
    }
}
