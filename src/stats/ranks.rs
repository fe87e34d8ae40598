//! Telling documents apart by their scores: two sets from each other, and odd ones from the rest.

use serde::Serialize;
use statrs::distribution::{ContinuousCDF, Normal};

use super::median;

/// Turns a median absolute deviation into a standard deviation.
const MAD_SCALE: f64 = 1.4826;

/// The Mann-Whitney test of whether one set's values lie above another's.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Separation {
    /// The chance that a value of the first set is above one of the second.
    pub auc: f64,
    pub z: f64,
    /// One-sided.
    pub p_value: f64,
}

/// By the normal approximation, with ties and continuity allowed for. None if a set is empty.
pub fn separation(first: &[f64], second: &[f64]) -> Option<Separation> {
    let mut all: Vec<_> = first.iter().map(|&x| (x, true)).chain(second.iter().map(|&x| (x, false))).collect();
    all.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (mut wins, mut below, mut ties) = (0.0, 0.0, 0.0);
    for equal in all.chunk_by(|a, b| a.0 == b.0) {
        let (size, ours) = (equal.len() as f64, equal.iter().filter(|(_, is_first)| *is_first).count() as f64);
        wins += ours * (below + (size - ours) / 2.0);
        below += size - ours;
        ties += size * (size * size - 1.0);
    }
    let (pairs, n) = (first.len() as f64 * second.len() as f64, all.len() as f64);
    let deviation = (pairs / 12.0 * (n + 1.0 - ties / (n * (n - 1.0)))).sqrt();
    let z = if deviation > 0.0 { (wins - pairs / 2.0 - 0.5) / deviation } else { 0.0 };
    (pairs > 0.0).then(|| Separation { auc: wins / pairs, z, p_value: Normal::standard().sf(z) })
}

/// Tukey's resistant line, never falling: through the medians of the first and last thirds. Points are in order of x.
fn resistant_line(points: &[(f64, f64)]) -> impl Fn(f64) -> f64 + use<> {
    let middle =
        |part: &[(f64, f64)], of: &dyn Fn(&(f64, f64)) -> f64| median(part.iter().map(of).collect()).unwrap_or(0.0);
    let third = points.len() / 3;
    let rise =
        |of: &dyn Fn(&(f64, f64)) -> f64| middle(&points[points.len() - third..], of) - middle(&points[..third], of);
    let slope = Some(rise(&|point| point.1) / rise(&|point| point.0)).filter(|slope| slope.is_finite() && *slope > 0.0);
    let slope = slope.unwrap_or(0.0);
    let intercept = middle(points, &|(x, y)| y - slope * x);
    move |x| intercept + slope * x
}

/// For each length and value, how many deviations the value lies from what is usual at that length.
/// Both the usual value and its spread grow as documents get shorter, in line with 1 / √length.
pub fn scores_for_length(documents: &[(f64, f64)]) -> Vec<f64> {
    let points: Vec<_> = documents.iter().map(|&(length, value)| (length.sqrt().recip(), value)).collect();
    let mut ordered = points.clone();
    ordered.sort_by(|a, b| a.0.total_cmp(&b.0));
    let usual = resistant_line(&ordered);
    let distances: Vec<_> = ordered.iter().map(|&(x, y)| (x, (y - usual(x)).abs())).collect();
    let least = median(distances.iter().map(|point| point.1).collect()).unwrap_or(0.0).max(1e-3) / 2.0;
    let spread = resistant_line(&distances);
    points.into_iter().map(|(x, y)| (y - usual(x)) / (MAD_SCALE * spread(x).max(least))).collect()
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;

    use super::*;

    #[test]
    fn separation_matches_scipy() {
        // mannwhitneyu(first, second, alternative="greater", method="asymptotic"): U is 38.5 of 56.
        let found = separation(&[1., 2., 2., 5., 7., 9., 9., 12.], &[0., 1., 2., 3., 3., 4., 9.]).unwrap();
        assert!((found.auc - 38.5 / 56.0).abs() < 1e-12 && (found.p_value - 0.121_454_13).abs() < 1e-7);
        assert!(separation(&[1.0], &[]).is_none());
    }

    #[test]
    fn a_long_odd_document_outranks_short_ordinary_ones() {
        let mut random = rand_pcg::Pcg64::seed_from_u64(3);
        let ordinary = |length: f64| (length, (4.0 + crate::verdict::tests::gaussian(&mut random)) / length.sqrt());
        let mut documents: Vec<_> = (0..300).map(|index| 1.02f64.powi(index) * 10.0).map(ordinary).collect();
        documents.push((2000.0, 0.5));
        assert!(documents[..50].iter().all(|(_, value)| *value > 0.3));
        let scores = scores_for_length(&documents);
        assert!(scores[300] > 8.0 && scores[..300].iter().all(|score| score.abs() < 4.5));
    }
}
