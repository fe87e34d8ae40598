//! Telling a rise from a run's own noise: that of the optimiser, which no sampling margin covers.

use super::change;
use crate::stats::median;

/// Noise is measured on this many of the latest losses.
const WINDOW: usize = 100;

/// Runs of this many losses are averaged to bring out a slow rise.
const SPANS: [usize; 7] = [1, 2, 4, 8, 16, 32, 64];

/// With up to this many losses, noise has had few chances to look like a rise.
pub const SHORT_RUN: usize = 20;
const MAX_DEVIATIONS: f64 = 13.0;

/// The standard deviation of the losses around their trend, as a share of the loss.
pub fn level(losses: &[f64]) -> f64 {
    let latest = &losses[losses.len().saturating_sub(WINDOW)..];
    // A trend bends the same way for long, however steep. Noise bends one way and then the other.
    let bends: Vec<_> =
        latest.windows(3).map(|three| change(three[1], three[0]) + change(three[1], three[2])).collect();
    let mut zigzags: Vec<_> =
        bends.windows(2).map(|two| if two[0] * two[1] < 0.0 { two[0].abs().min(two[1].abs()) } else { 0.0 }).collect();
    zigzags.sort_by(f64::total_cmp);
    // The largest tenth are spikes. Both divisors make the figure a standard deviation for Gaussian noise.
    let kept = &zigzags[..zigzags.len() * 9 / 10];
    let from_bends = kept.iter().sum::<f64>() / kept.len().max(1) as f64 / 0.85;
    // A long run's trend is slight, and plain steps also see the noise that drifts.
    let steps = latest[latest.len() / 2..].windows(2).map(|two| change(two[0], two[1]).abs());
    from_bends.max(median(steps.collect()).filter(|_| latest.len() == WINDOW).unwrap_or(0.0) / 0.954)
}

/// Whether the latest losses stand higher than those around the best by more than noise would put them. `unseen` more
/// were taken that are not among them.
pub fn rise_stands_out(losses: &[f64], best: usize, noise: f64, unseen: usize) -> bool {
    let (count, age) = (losses.len(), losses.len() - 1 - best);
    // The best of many noisy losses is a lucky one, and each later loss is another chance of an unlucky one.
    let (later_chances, all_chances) = ((1 + age + unseen) as f64, (count + unseen) as f64);
    let deviations =
        (later_chances.log2() + 2.0 * (all_chances / SHORT_RUN as f64).max(1.0).log2()).min(MAX_DEVIATIONS);
    SPANS.into_iter().filter(|&span| span <= age && 2 * span <= count).any(|span| {
        let mean = |start: usize| losses[start..start + span].iter().sum::<f64>() / span as f64;
        let around_best = ((best + 1).saturating_sub(span)..=best.min(count - 2 * span)).map(mean).reduce(f64::min);
        // Neighbouring checkpoints share their noise, so averaging removes less than the square root.
        around_best
            .is_some_and(|lowest| change(lowest, mean(count - span)) > deviations * noise / (span as f64).powf(0.25))
    })
}

/// Whether the best loss is a dip: a third of the fall into it was undone at once, and the latest is no higher than
/// those before it, nor twice `rise` above those since. A run's first loss has none before it to look lucky beside.
pub fn rests_on_a_lucky_low(losses: &[f64], best: usize, rise: f64) -> bool {
    let lowest = |some: &[f64]| some.iter().copied().fold(f64::INFINITY, f64::min);
    let (before, after, latest) = (lowest(&losses[..best]), lowest(&losses[best + 1..]), losses[losses.len() - 1]);
    3.0 * (losses[best + 1] - losses[best]) > before - losses[best]
        && latest <= before
        && change(after, latest) <= 2.0 * rise
}

/// Whether a loss that jumped is on its way back down: a tenth of its rise has gone within the later half of the time since its peak.
pub fn is_recovering(losses: &[f64], best: usize) -> bool {
    let last = losses.len() - 1;
    let since_peak = last - (best..=last).max_by(|&a, &b| losses[a].total_cmp(&losses[b])).unwrap_or(last);
    has_eased(losses, best, since_peak.min(3).max(since_peak / 2))
}

/// Whether a tenth of the rise has gone in the last `steps` losses.
pub fn has_eased(losses: &[f64], best: usize, steps: usize) -> bool {
    let last = losses.len() - 1;
    losses[last] - losses[best] < 0.9 * (losses[last - steps] - losses[best])
}
