//! `/metrics`, made from the board at each scrape, so that a restart loses no gauge.

use std::collections::BTreeMap;
use std::sync::Arc;

use prometheus::proto::{Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType};

use crate::control::{self, Activity};
use crate::fault::Cause;
use crate::history::{CheckpointState, Slowness};
use crate::record::{State, now};
use crate::status::{Entry, Run, Summary};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

const SKIP_REASONS: [&str; 3] = ["vanished", "superseded", "incomplete"];

type Labels<'a> = &'a [(&'a str, &'a str)];

#[derive(Default)]
struct Families(BTreeMap<&'static str, MetricFamily>);

impl Families {
    fn add(&mut self, name: &'static str, help: &str, kind: MetricType, labels: Labels, mut metric: Metric) {
        let family = self.0.entry(name).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name(format!("stepwatch_{name}"));
            family.set_help(help.into());
            family.set_field_type(kind);
            family
        });
        let pair = |&(name, value): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.into());
            pair.set_value(value.into());
            pair
        };
        metric.set_label(labels.iter().map(pair).collect());
        family.mut_metric().push(metric);
    }

    /// An unknown value is left out.
    fn gauge(&mut self, name: &'static str, help: &str, labels: Labels, value: impl Into<Option<f64>>) {
        if let Some(value) = value.into() {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            self.add(name, help, MetricType::GAUGE, labels, Metric::from_gauge(gauge));
        }
    }

    fn counter(&mut self, name: &'static str, help: &str, labels: Labels, value: u64) {
        let (mut counter, mut metric) = (Counter::default(), Metric::default());
        counter.set_value(value as f64);
        metric.set_counter(counter);
        self.add(name, help, MetricType::COUNTER, labels, metric);
    }

    fn histogram(&mut self, name: &'static str, help: &str, labels: Labels, counts: &control::Histogram) {
        let bucket = |(bound, count): (f64, u64)| {
            let mut bucket = Bucket::default();
            bucket.set_upper_bound(bound);
            bucket.set_cumulative_count(count);
            bucket
        };
        let (mut histogram, mut metric) = (Histogram::default(), Metric::default());
        histogram.set_sample_count(counts.count);
        histogram.set_sample_sum(counts.sum);
        histogram.set_bucket(control::Histogram::BOUNDS.into_iter().zip(counts.at_most).map(bucket).collect());
        metric.set_histogram(histogram);
        self.add(name, help, MetricType::HISTOGRAM, labels, metric);
    }
}

pub fn render(entries: &[Arc<Entry>]) -> prometheus::Result<String> {
    let mut out = Families::default();
    let build =
        [("version", env!("CARGO_PKG_VERSION")), ("revision", option_env!("STEPWATCH_REVISION").unwrap_or("unknown"))];
    out.gauge("build_info", "Always 1.", &build, 1.0);
    for entry in entries {
        latest(&mut out, &entry.run);
        curves(&mut out, entry);
        tasks(&mut out, &entry.run);
        standing(&mut out, &entry.run);
        underway(&mut out, &entry.run.summary);
        work(&mut out, &entry.run.summary.name, &entry.activity);
    }
    prometheus::TextEncoder::new().encode_to_string(&Vec::from_iter(out.0.into_values()))
}

fn flag(value: bool) -> f64 {
    f64::from(u8::from(value))
}

fn latest(out: &mut Families, run: &Run) {
    let (name, Some(checkpoint)) = (run.summary.name.as_str(), run.latest()) else { return };
    out.gauge("evaluated_step", "Step that the latest values describe.", &[("run", name)], checkpoint.step as f64);
    for (split, figures) in &checkpoint.splits.0 {
        let (labels, finite) = (&[("run", name), ("split", split)], figures.loss.is_finite());
        out.gauge(
            "loss_nats",
            "Latest cross-entropy per scored token; NaN when not finite.",
            labels,
            if finite { figures.loss } else { f64::NAN },
        );
        out.gauge("loss_bpb", "Latest bits per UTF-8 byte of scored text.", labels, figures.bpb);
        out.gauge("perplexity", "Exponential of the latest loss.", labels, figures.perplexity);
        out.gauge("loss_finite", "1 if the latest loss is finite, else 0.", labels, flag(finite));
        out.gauge("scored_tokens", "Tokens behind the latest loss.", labels, figures.tokens as f64);
        out.gauge(
            "scored_ratio",
            "Share of the sample behind the latest loss; 1 when it is whole.",
            labels,
            figures.share,
        );
        out.gauge("loss_margin_nats", "95% half-width of the latest loss.", labels, figures.loss_margin);
        if let Some(preference) = figures.preference {
            out.gauge(
                "preference_loss",
                "Latest loss on preference pairs, against the reference.",
                labels,
                preference.loss,
            );
            out.gauge(
                "preference_accuracy_ratio",
                "Share of those pairs whose chosen reply has the higher reward.",
                labels,
                preference.accuracy,
            );
            out.gauge(
                "preference_reward_margin",
                "Mean reward of their chosen replies over the rejected ones.",
                labels,
                preference.reward_margin,
            );
        }
    }
    let logged = checkpoint.trainer.unwrap_or_default();
    for (split, loss) in [("train", logged.train_loss), ("val", logged.val_loss)] {
        out.gauge(
            "trainer_loss_nats",
            "The loss that the trainer itself logged for the latest scored checkpoint.",
            &[("run", name), ("split", split)],
            loss,
        );
    }
    let (labels, sheet) =
        (&[("run", name)], run.checkpoints.iter().rev().find_map(|checkpoint| checkpoint.sheet).unwrap_or_default());
    out.gauge(
        "generation_repetition_ratio",
        "Share of the latest generations' characters that are in loops.",
        labels,
        sheet.repetition,
    );
    out.gauge(
        "generation_copied_ratio",
        "Share of the latest generations' characters copied from the training text.",
        labels,
        sheet.copied,
    );
    out.gauge(
        "generation_copied_searched_ratio",
        "Share of the training data that was searched for copies. Under 1, the copied ratio is a lower bound.",
        labels,
        sheet.searched(),
    );
    out.gauge(
        "generation_pass_ratio",
        "Share of the prompts with expected text that the latest generations pass.",
        labels,
        sheet.pass_rate,
    );
}

fn curves(out: &mut Families, entry: &Entry) {
    for point in &entry.curve {
        let (split, step) = (entry.run.sets[point.set].name.as_str(), point.step.to_string());
        let labels = &[("run", entry.run.summary.name.as_str()), ("split", split), ("step", &step)];
        out.gauge("curve_loss_nats", "Loss at one step, for at most 200 steps.", labels, point.loss);
        out.gauge("curve_loss_bpb", "Bits per byte at the same steps.", labels, point.bpb);
        out.gauge("curve_preference_loss", "Preference loss at the same steps.", labels, point.preference_loss);
        let share = Some(point.share).filter(|&share| share < 1.0);
        out.gauge(
            "curve_scored_ratio",
            "Share of the sample, at those of the steps that are part scored.",
            labels,
            share,
        );
    }
}

fn tasks(out: &mut Families, run: &Run) {
    for (task, step, figures) in run.latest_tasks() {
        let labels = &[("run", run.summary.name.as_str()), ("task", task)];
        out.gauge("task_step", "Step that the task's latest scores describe.", labels, step as f64);
        out.gauge("task_items", "Items behind those scores.", labels, figures.n as f64);
        out.gauge("task_shots", "Examples put before each item.", labels, figures.shots.map(|shots| shots as f64));
        out.gauge("task_info", "Always 1.", &[labels[0], labels[1], ("settings", &figures.settings)], 1.0);
        for measure in &figures.measures {
            let (labels, end) = (&[labels[0], labels[1], ("metric", &measure.name)], |end| {
                measure.interval.map(|ends: [f64; 2]| ends[end])
            });
            out.gauge("task_score", "A task's latest score; an accuracy is a share of 1.", labels, measure.value);
            out.gauge("task_margin", "Its 95% half-width.", labels, measure.margin);
            out.gauge("task_score_low", "The low end of its 95% interval.", labels, end(0));
            out.gauge("task_score_high", "The high end of its 95% interval.", labels, end(1));
        }
    }
}

fn standing(out: &mut Families, run: &Run) {
    let summary = &run.summary;
    let labels = &[("run", summary.name.as_str())];
    for (state, name) in State::NAMES {
        out.gauge(
            "verdict",
            "1 for the run's present state, 0 for the others.",
            &[labels[0], ("state", name)],
            flag(state == summary.verdict),
        );
    }
    let best_loss = run.checkpoint(summary.best_step).and_then(|best| run.deciding_loss(best));
    let scored_step = run.latest().map(|checkpoint| checkpoint.step);
    let unscored = run
        .checkpoints
        .iter()
        .filter(|checkpoint| Some(checkpoint.step) > scored_step && checkpoint.state != CheckpointState::Failed);
    let unscored_since = unscored.map(|checkpoint| checkpoint.saved_at).min_by(f64::total_cmp);
    let step = |step: Option<u64>| step.map(|step| step as f64);
    out.gauge("best_loss_nats", "Lowest finite validation loss.", labels, best_loss);
    out.gauge(
        "deciding_loss_nats",
        "Latest loss on the validation set that decides the verdict.",
        labels,
        run.latest().and_then(|latest| run.deciding_loss(latest)),
    );
    let best_share = run.checkpoint(summary.best_step).and_then(|best| best.splits.0.first());
    let best_share = best_share.map(|(_, figures)| figures.share);
    out.gauge("best_scored_ratio", "Share of the sample behind the best loss.", labels, best_share);
    out.gauge(
        "verdict_by_trainer_log",
        "1 while the verdict rests on the trainer's own validation losses.",
        labels,
        flag(summary.by_trainer_log),
    );
    out.gauge("best_step", "Step of the lowest validation loss.", labels, step(summary.best_step));
    out.gauge(
        "run_finished",
        "1 once training is known to be over, else 0.",
        labels,
        flag(summary.is_finished_at(now())),
    );
    out.gauge(
        "run_stuck",
        "1 while it waits for a mount or a download that does not answer.",
        labels,
        flag(summary.stuck.is_some()),
    );
    let kept_bytes: u64 = summary.kept.iter().map(|copy| copy.bytes).sum();
    out.gauge("kept_bytes", "Size of the run's kept copies.", labels, kept_bytes as f64);
    out.gauge(
        "last_checkpoint_step",
        "Step of the most recently saved complete checkpoint.",
        labels,
        step(summary.last_checkpoint_step),
    );
    let saved_at = summary.last_checkpoint_at.unwrap_or(summary.watched_since);
    out.gauge(
        "last_checkpoint_timestamp_seconds",
        "Unix time of that save; before any, when watching began.",
        labels,
        saved_at,
    );
    out.gauge(
        "stall_threshold_seconds",
        "Silence allowed between saves: configured, or learnt from the run's pace.",
        labels,
        summary.stall_seconds,
    );
    out.gauge("backlog_checkpoints", "Complete checkpoints waiting to be scored.", labels, summary.backlog as f64);
    out.gauge(
        "unscored_since_timestamp_seconds",
        "Save time of the oldest checkpoint newer than the latest scored one.",
        labels,
        unscored_since,
    );
    out.gauge(
        "unsupported",
        "1 while the newest checkpoint is refused for a reason that no retry will mend.",
        labels,
        flag(summary.unsupported),
    );
}

/// Of several workers, the one at the highest step.
fn underway(out: &mut Families, summary: &Summary) {
    let labels = &[("run", summary.name.as_str())];
    let count = summary.part_scored as f64;
    out.gauge("part_scored_checkpoints", "Checkpoints with a loss on only part of the sample.", labels, count);
    for why in Slowness::ALL {
        let applies = summary.underway.iter().any(|work| work.slow.contains(&why));
        out.gauge(
            "slow",
            "1 while a worker is slow for this reason.",
            &[labels[0], ("reason", why.name())],
            flag(applies),
        );
    }
    let Some(work) = summary.underway.iter().max_by_key(|work| work.step) else { return };
    out.gauge("underway_step", "Step that a worker is at.", &[labels[0], ("doing", &work.doing)], work.step as f64);
    out.gauge("underway_progress_ratio", "How far it is to its next result.", labels, work.progress);
    out.gauge("next_result_timestamp_seconds", "Unix time at which that result is expected.", labels, work.due_at);
}

fn work(out: &mut Families, run: &str, activity: &Activity) {
    let labels = &[("run", run)];
    out.gauge(
        "evaluation_failure_streak",
        "Failed attempts since the last success.",
        labels,
        activity.failure_streak as f64,
    );
    out.counter("evaluations_total", "Attempts ended, failed ones included.", labels, activity.durations.count);
    out.counter("generations_total", "Generations stored.", labels, activity.generations);
    out.histogram("evaluation_duration_seconds", "Time per attempt.", labels, &activity.durations);
    let reasons = [
        ("evaluation_failures_total", "Failed attempts.", &Cause::LABELS[..], &activity.failures),
        ("checkpoints_skipped_total", "Checkpoints never scored.", &SKIP_REASONS[..], &activity.skipped),
    ];
    for (name, help, reasons, counts) in reasons {
        for reason in reasons {
            out.counter(name, help, &[labels[0], ("reason", reason)], counts.get(reason).copied().unwrap_or(0));
        }
    }
}
