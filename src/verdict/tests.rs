use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;

use super::*;
use crate::record::State::*;

fn judge(curve: impl IntoIterator<Item = (f64, f64)>, interval: u64, paired_error: Option<f64>) -> Vec<Verdict> {
    let mut judge = Judge::new(Thresholds::default(), true);
    let point = |((train, val), number): ((f64, f64), u64)| Point {
        step: number * interval,
        train: Some(train),
        val: Some(val),
    };
    curve
        .into_iter()
        .zip(1..)
        .map(|pair| {
            judge.next(point(pair), &mut |_, _| Sampling { error: paired_error.unwrap_or(0.0), ..Sampling::default() })
        })
        .collect()
}

fn states(train: &[f64], val: &[f64]) -> Vec<State> {
    let curve = || train.iter().copied().zip(val.iter().copied());
    let [dense, sparse] = [10, 10_000]
        .map(|interval| judge(curve(), interval, None).iter().map(|verdict| verdict.state).collect::<Vec<_>>());
    assert_eq!(dense, sparse, "the interval between checkpoints does not matter");
    dense
}

pub(crate) fn gaussian(random: &mut Pcg64) -> f64 {
    (-2.0 * (1.0 - random.random::<f64>()).ln()).sqrt() * (std::f64::consts::TAU * random.random::<f64>()).cos()
}

/// 500 checkpoints with 0.1 to 0.5% of noise. Validation settles, training goes on falling, and `rise` is added from checkpoint 300.
fn simulated(seed: u64, rise: f64) -> Vec<Verdict> {
    let mut random = Pcg64::seed_from_u64(seed);
    let (noise, pace) = (random.random_range(0.001..0.005), [10.0, 30.0, 100.0, 300.0][seed as usize % 4]);
    let curve = (0..500).map(|index| {
        let at = f64::from(index);
        let base = 2.5 + 2.0 * if seed.is_multiple_of(3) { (at + 1.0).powf(-0.5) } else { (-at / pace).exp() };
        let [train, val] = [1.0 - 0.15 * at / 500.0, 1.0 + rise * (at - 300.0).max(0.0)];
        (base * train * (1.0 + noise * gaussian(&mut random)), base * val * (1.0 + noise * gaussian(&mut random)))
    });
    judge(curve, 10, None)
}

#[test]
fn long_noisy_healthy_runs_stay_silent_and_steady() {
    let runs: Vec<_> = (0..200).map(|seed| simulated(seed, 0.0)).collect();
    assert_eq!(runs.iter().filter(|run| run.iter().any(|verdict| verdict.state.alerts())).count(), 0);
    let changes: usize = runs.iter().map(|run| run.chunk_by(|a, b| a.state == b.state).count() - 1).sum();
    assert!(changes < 10 * runs.len(), "{changes} changes of state");
}

#[test]
fn a_slow_rise_is_found_under_the_same_noise() {
    // 0.05% a checkpoint, on the runs whose validation loss has settled by then.
    for seed in (0..60).filter(|seed| seed % 4 < 2) {
        let first = simulated(seed, 0.0005).iter().position(|verdict| verdict.state == Overfitting);
        assert!(first.is_some_and(|first| (300..430).contains(&first)), "seed {seed}: {first:?}");
    }
}

#[test]
fn overfitting_takes_two_small_rises_or_one_large_and_has_its_numbers() {
    assert_eq!(
        states(&[3.0, 2.5, 2.0, 1.8, 1.56], &[3.0, 2.6, 2.5, 2.53, 2.5775]),
        [TooEarly, TooEarly, Improving, AboveBest, Overfitting]
    );
    assert_eq!(states(&[2.0, 1.0], &[2.0, 2.2]), [TooEarly, Overfitting]);
    let last = judge([(3.0, 3.0), (2.5, 2.6), (2.0, 2.5), (1.8, 2.53), (1.56, 2.5775)], 40, None).pop().unwrap();
    assert_eq!(last.reason, "validation loss is 3.1% above its best at step 120, while training loss fell 22%");
    assert_eq!(last.best_step, Some(120));
}

#[test]
fn an_alert_does_not_flap_at_its_threshold() {
    let val = [3.0, 2.0, 2.012, 2.014, 2.009, 2.011, 2.008, 2.011, 2.001];
    let found = states(&[3.0, 2.0, 1.8, 1.7, 1.6, 1.5, 1.4, 1.3, 1.2], &val);
    assert_eq!(found[3..8], [Overfitting; 5]);
    assert!(!found[8].alerts());
}

#[test]
fn a_rise_within_its_paired_error_does_not_count() {
    let curve = [(3.0, 3.0), (2.0, 2.0), (1.5, 2.02), (1.2, 2.04)];
    assert_eq!(judge(curve, 1, Some(0.01))[3].state, Overfitting);
    assert_eq!(judge(curve, 1, Some(0.05))[3].state, AboveBest);
}

#[test]
fn a_part_scored_rise_is_an_alert_only_beyond_its_doubt() {
    let last = |doubt: f64| {
        let mut judge = Judge::new(Thresholds::default(), true);
        let curve = [(3.0, 3.0), (2.0, 2.0), (1.5, 2.02), (1.2, 2.04)].into_iter().zip(1..);
        let each = curve.map(|((train, val), step)| {
            judge.next(Point { step, train: Some(train), val: Some(val) }, &mut |_, _| Sampling {
                error: 0.001,
                doubt,
                train_change: None,
            })
        });
        each.fold(None, |_, verdict| Some((verdict.state, verdict.is_in_doubt))).unwrap()
    };
    assert_eq!([0.02, 0.035, f64::INFINITY].map(last), [(Overfitting, false), (AboveBest, true), (AboveBest, true)]);
}

#[test]
fn a_sharp_rise_on_a_few_noisy_pairs_calls_for_more_of_them() {
    let last = |doubt: f64| {
        let mut judge = Judge::new(Thresholds::default(), true).of(Quantity::Preference);
        let curve = [(0.6, 0.69), (0.3, 0.53), (0.1, 0.65), (0.05, 0.72)].into_iter().zip(1..);
        let mut sampling = |_, _| Sampling { error: 0.25, doubt, train_change: None };
        let each = curve
            .map(|((train, val), step)| judge.next(Point { step, train: Some(train), val: Some(val) }, &mut sampling));
        each.fold(None, |_, verdict| Some((verdict.state.alerts(), verdict.is_in_doubt))).unwrap()
    };
    assert_eq!([0.4, 0.0].map(last), [(false, true), (false, false)]);
}

#[test]
fn one_lucky_low_among_ordinary_losses_is_no_alert() {
    let train: Vec<_> = (0..16).map(|at| 3.0 * 0.9f64.powi(at)).collect();
    for (lucky, depth, pace) in [(1, 0.08, 0.01), (4, 0.03, 0.005), (6, 0.1, 0.015), (9, 0.06, 0.0)] {
        let val: Vec<_> =
            (0..16).map(|at| 3.0 * (1.0 - pace * f64::from(at) - f64::from(at == lucky) * depth)).collect();
        assert!(!states(&train, &val).into_iter().any(State::alerts), "{val:?}");
    }
}

#[test]
fn a_loss_that_has_just_turned_upward_is_not_improving() {
    let last = judge([(1.3, 1.29), (0.9, 0.927), (0.8, 0.942)], 1, Some(0.05)).pop().unwrap();
    assert_eq!(last.state, AboveBest);
    assert!(last.reason.starts_with("validation loss is 1.6% above its best at step 2"), "{}", last.reason);
}

#[test]
fn a_lasting_rise_is_overfitting_though_training_loss_falls_little() {
    assert_eq!(states(&[2.1, 2.0, 1.99, 1.98, 1.96], &[2.1, 2.0, 2.05, 2.1, 2.15]).pop(), Some(Overfitting));
}

#[test]
fn a_rise_without_a_fall_in_training_loss_is_not_overfitting() {
    assert_eq!(
        states(&[2.1, 2.0, 2.0, 2.0, 2.0], &[2.1, 2.0, 2.05, 2.1, 2.15])[2..],
        [AboveBest, AboveBest, ValRising]
    );
}

#[test]
fn a_spike_that_is_coming_down_is_not_an_alert_and_one_that_stays_is() {
    let recovers = [2.2, 2.1, 2.0, 5.0, 4.0, 3.2, 2.7, 2.4, 2.2, 2.1, 1.99];
    assert!(!states(&recovers, &recovers).into_iter().any(State::alerts));
    let stays = [2.2, 2.1, 2.0, 5.0, 5.0, 4.0];
    assert_eq!(states(&stays, &stays)[3..], [AboveBest, Diverged, Diverged]);
    let stalls = [2.2, 2.1, 2.0, 2.8, 2.4, 2.3, 2.3, 2.3, 2.3];
    assert_eq!(states(&stalls, &stalls).pop(), Some(ValRising));
}

#[test]
fn a_loss_that_is_not_finite_is_flagged_at_once_and_is_never_the_best() {
    for (train, val) in [(1.0, f64::NAN), (1.0, f64::NEG_INFINITY), (f64::INFINITY, 0.5)] {
        let last = judge([(2.0, 2.0), (train, val)], 1, None).pop().unwrap();
        assert_eq!((last.state, last.best_step), (Diverged, Some(1)));
        assert_eq!(judge([(train, val)], 1, None)[0].best_step, None);
    }
}

#[test]
fn flat_validation_is_a_plateau_or_a_widening_gap() {
    assert_eq!(states(&[2.0; 3], &[2.0, 1.999, 1.998])[2], Plateau);
    assert_eq!(states(&[2.0, 1.9, 1.8], &[2.0, 1.999, 1.998])[2], GapWidening);
    let no_val = Point { step: 1, train: Some(1.0), val: None };
    assert_eq!(Judge::new(Thresholds::default(), true).next(no_val, &mut |_, _| Sampling::default()).state, Unknown);
}
