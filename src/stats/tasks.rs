//! The figures of a task, and tests of their differences.

use std::f64::consts::LN_2;

use statrs::distribution::{Binomial, DiscreteCDF};

use super::Ratio;
use crate::record::{Baseline, Measure, Measures, Outcome, TaskFigures, TaskResult};

/// The normal distribution's two-sided 95% point.
pub const Z_95: f64 = 1.959_964;

/// With fewer items right or wrong than this, the usual margin is too narrow and would leave the range.
const FEW: usize = 10;

pub const CORE_TASKS: usize = 22;

/// The interval is Wilson's. The margin is Wald's where that holds, and otherwise half of the interval.
pub fn proportion(name: &str, right: usize, count: usize) -> Measure {
    let (value, n) = (right as f64 / count as f64, count as f64);
    let (variance, pull) = (value * (1.0 - value) / n, Z_95 * Z_95 / n);
    let centre = (value + pull / 2.0) / (1.0 + pull);
    let half = Z_95 * (variance + pull / (4.0 * n)).sqrt() / (1.0 + pull);
    Measure {
        name: name.into(),
        value,
        margin: Some(if right.min(count - right) >= FEW { Z_95 * variance.sqrt() } else { half }),
        interval: Some([(centre - half).clamp(0.0, value), (centre + half).clamp(value, 1.0)]),
    }
}

/// A ratio and its interval, seen through a rising function.
fn through(name: &str, ratio: Ratio, function: impl Fn(f64) -> f64) -> Measure {
    let ends = ratio.margin().map(|margin| [ratio.value - margin, ratio.value + margin].map(&function));
    let interval = ends.filter(|ends| ends.iter().all(|end| end.is_finite()));
    Measure { name: name.into(), value: function(ratio.value), margin: interval.map(|[a, b]| (b - a) / 2.0), interval }
}

pub fn figures(result: &TaskResult) -> TaskFigures {
    let outcomes = &result.outcomes;
    let share = |name: &str, right: fn(&Outcome) -> bool| {
        proportion(name, outcomes.iter().filter(|outcome| right(outcome)).count(), outcomes.len())
    };
    let nats_per = |size: fn((u64, u64)) -> u64| {
        let sizes = result.questions.iter().map(move |question| question.bytes_and_words.map_or(1, size) as f64);
        Ratio::of(outcomes.iter().map(|outcome| outcome.nats).zip(sizes))
    };
    let (accuracy, second) = (share("accuracy", |one| one.right), |one: &Outcome| one.also_right == Some(true));
    let mut measures = match result.measures {
        Measures::Accuracy => vec![accuracy],
        Measures::AlsoNormalised => vec![accuracy, share("accuracy_norm", second)],
        Measures::AlsoFlexible => vec![accuracy, share("accuracy_flexible", second)],
        Measures::AlsoPerplexity => vec![accuracy, through("perplexity", nats_per(|_| 1), f64::exp)],
        Measures::Text => vec![
            through("bpb", nats_per(|(bytes, _)| bytes), |nats| nats / LN_2),
            through("word_perplexity", nats_per(|(_, words)| words), f64::exp),
            through("byte_perplexity", nats_per(|(bytes, _)| bytes), f64::exp),
        ],
    };
    if let Some(Baseline { chance, .. }) = result.baseline {
        let (centre, Measure { value, margin, interval, .. }) =
            (|x: f64| (x - chance) / (1.0 - chance), measures[0].clone());
        measures.push(Measure {
            name: "centred".into(),
            value: centre(value),
            margin: margin.map(|margin| margin / (1.0 - chance)),
            interval: interval.map(|ends| ends.map(centre)),
        });
    }
    if outcomes.iter().any(|outcome| !outcome.nats.is_finite()) {
        measures.iter_mut().for_each(|one| (one.value, one.margin, one.interval) = (f64::NAN, None, None));
    }
    TaskFigures { n: outcomes.len(), shots: Some(result.shots), settings: result.settings.clone(), measures }
}

/// The mean of independent figures, and its margin from theirs.
pub fn mean_of(parts: &[(f64, Option<f64>)]) -> (f64, Option<f64>) {
    let squares: Option<f64> = parts.iter().map(|(_, margin)| margin.map(|margin| margin * margin)).sum();
    let count = parts.len() as f64;
    (parts.iter().map(|(value, _)| value).sum::<f64>() / count, squares.map(|squares| squares.sqrt() / count))
}

/// A mean over fewer than all of CORE's tasks goes by another name.
pub fn core_name(tasks: usize) -> &'static str {
    if tasks == CORE_TASKS { "core" } else { "core_partial" }
}

/// The mean centred accuracy and its name, once all the tasks that are scored together are there.
pub fn core<'a>(tasks: impl Iterator<Item = (Option<Baseline>, &'a TaskFigures)>) -> Option<(String, TaskFigures)> {
    let parts: Vec<_> = tasks.filter_map(|(baseline, figures)| Some((baseline?.together?, figures))).collect();
    let count = Some(parts.first()?.0).filter(|&count| count == parts.len())?;
    let centred = parts.iter().filter_map(|(_, figures)| figures.measures.last());
    let (value, margin) = mean_of(&centred.map(|one| (one.value, one.margin)).collect::<Vec<_>>());
    let interval = margin.map(|margin| [value - margin, (value + margin).min(1.0)]);
    let most = parts.iter().map(|(_, figures)| figures.n).max()?;
    let partial = if count == CORE_TASKS { "" } else { "partial, so not comparable with published CORE: " };
    let figures = TaskFigures {
        n: parts.iter().map(|(_, figures)| figures.n).sum(),
        shots: parts[0].1.shots.filter(|&shots| parts.iter().all(|(_, figures)| figures.shots == Some(shots))),
        settings: format!("{partial}the mean of {count} of its {CORE_TASKS} tasks, of up to {most} items each"),
        measures: vec![Measure { name: "centred".into(), value, margin, interval }],
    };
    Some((core_name(count).into(), figures))
}

/// The exact two-sided test, from the numbers of items that only the one and only the other got right.
pub fn mcnemar(gained: usize, lost: usize) -> f64 {
    let coin = Binomial::new(0.5, (gained + lost) as u64).expect("a half is a probability");
    (2.0 * coin.cdf(gained.min(lost) as u64)).min(1.0)
}

/// Holm's adjustment of p-values for their number.
pub fn holm(p_values: &[f64]) -> Vec<f64> {
    let mut order: Vec<_> = (0..p_values.len()).collect();
    order.sort_by(|&a, &b| p_values[a].total_cmp(&p_values[b]));
    let (mut adjusted, mut highest) = (p_values.to_vec(), 0.0);
    for (rank, index) in order.into_iter().enumerate() {
        highest = (p_values[index] * (p_values.len() - rank) as f64).clamp(highest, 1.0);
        adjusted[index] = highest;
    }
    adjusted
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn margins_are_the_textbook_ones_and_intervals_stay_in_range() {
        let points = |right, count| (1000.0 * proportion("", right, count).margin.unwrap()).round() / 10.0;
        assert_eq!((points(150, 500), points(30, 100)), (4.0, 9.0));
        // scipy.stats.binomtest(x, n).proportion_ci(method="wilson")
        let wilson = [
            (60, 100, 0.502_003, 0.690_599),
            (1, 32, 0.005_538, 0.157_443),
            (0, 20, 0.0, 0.161_125),
            (20, 20, 0.838_875, 1.0),
        ];
        for (right, count, low, high) in wilson {
            let Measure { interval: Some([a, b]), margin: Some(margin), .. } = proportion("", right, count) else {
                panic!()
            };
            assert!((a - low).abs() < 1e-6 && (b - high).abs() < 1e-6 && a >= 0.0 && b <= 1.0 && margin > 0.07);
        }
    }

    #[test]
    fn the_paired_tests_match_scipy() {
        // binomtest(5, 20).pvalue, and ttest_1samp([1, 0, 2, 4], 0).pvalue
        assert!((mcnemar(5, 15) - 0.041_389).abs() < 1e-6);
        assert_eq!((mcnemar(0, 0), mcnemar(7, 7)), (1.0, 1.0));
        let p = Ratio::of([1.0, 0.0, 2.0, 4.0].into_iter().map(|value| (value, 1.0))).p_value().unwrap();
        assert!((p - 0.132_842).abs() < 1e-6, "{p}");
        assert_eq!(holm(&[0.125, 0.0625, 0.75, 0.078_125]), [0.25, 0.25, 0.75, 0.25]);
    }
}
