//! Comparing by bits per byte on the same text.

use std::f64::consts::LN_2;

use anyhow::{Context, Result};
use serde::Serialize;

use super::{Answer, members, name_of, preference, spread};
use crate::control::Records;
use crate::fault::{fault, refuse};
use crate::history::{CheckpointState, SetKey};
use crate::record::{CheckpointId, PairScore, Preference, Protocol, Quantity, Stage, Unit, percent_scored};
use crate::stats::{self, Ratio};
use crate::status::Run;
use crate::store::Store;

/// Documents listed on each side.
const MOVERS: usize = 5;

#[derive(Serialize)]
pub struct Comparison {
    pub a: Side,
    pub b: Side,
    pub split: String,
    /// How much of the sample all of them have been scored on, which is the text of every figure here.
    pub share: f64,
    pub documents: usize,
    pub bytes: u64,
    /// B minus A in bits per byte, and the paired 95% half-width and interval of that.
    pub difference: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub margin: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interval: Option<[f64; 2]>,
    /// The widest difference between two seeds of one recipe.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seed_spread: Option<f64>,
    /// By the preference loss, if the sides are compared on one.
    pub answer: Answer,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub preference: Option<preference::Difference>,
    /// How much text would tell, if the difference is as large as it looks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes_needed: Option<u64>,
    pub summary: String,
    pub method: String,
    pub most_worse: Vec<Mover>,
    pub most_better: Vec<Mover>,
}

/// One checkpoint, or the mean of the seeds of a recipe.
#[derive(Serialize)]
pub struct Side {
    pub name: String,
    pub bpb: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bpb_margin: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub preference: Option<Preference>,
    pub checkpoints: Vec<Member>,
    #[serde(skip)]
    units: Vec<Unit>,
}

#[derive(Serialize)]
pub struct Member {
    pub run: String,
    pub step: u64,
    pub bpb: f64,
    pub tokens: u64,
    pub context: u64,
    pub precision: String,
    #[serde(skip)]
    scored: Scored,
}

/// Where a member's loss is, and what it is on.
#[derive(Clone)]
struct Scored {
    checkpoint: CheckpointId,
    set: SetKey,
    text_hash: String,
    protocol: Protocol,
    quantity: Quantity,
    stage: Stage,
    share: f64,
}

#[derive(Clone, Serialize)]
pub struct Mover {
    /// Its place in the frozen sample.
    pub index: usize,
    pub text: String,
    pub difference: f64,
}

/// Windows differ between tokenizers, so they are summed into their documents.
fn by_document(units: &[Unit]) -> Vec<Unit> {
    let sum = |all: Unit, next: &Unit| Unit {
        nats: all.nats + next.nats,
        tokens: all.tokens + next.tokens,
        bytes: all.bytes + next.bytes,
        ..all
    };
    units.chunk_by(|a, b| a.document == b.document).map(|parts| parts[1..].iter().fold(parts[0], sum)).collect()
}

fn load(store: &Store, run: &Run, step: u64, split: Option<&str>) -> Result<Member> {
    let (name, history) = (&run.summary.name, store.history(run.summary.id)?);
    let curve = match split {
        Some(split) => history.curves().into_iter().find(|curve| curve.set.key.name == split),
        None => history.deciding_curve(),
    };
    let curve = curve.ok_or_else(|| {
        fault!(
            Other,
            "{name} is not scored on {}",
            split.unwrap_or("any validation set"),
            advice = "watch it with --val"
        )
    })?;
    let loss = run.checkpoint(Some(step)).and_then(|checkpoint| Some((checkpoint.id, curve.get(checkpoint.id)?)));
    let (checkpoint, loss) = loss.ok_or_else(|| {
        fault!(Other, "{name} has no result at step {step}", advice = "`stepwatch status` lists its steps")
    })?;
    if !loss.figures.bpb.is_finite() {
        refuse!(Other, "the loss of {name} at step {step} is not finite, so there is nothing to compare");
    }
    let protocol = history.protocol(loss.protocol).context("a loss has no protocol")?;
    Ok(Member {
        run: name.clone(),
        step,
        bpb: loss.figures.bpb,
        tokens: loss.figures.tokens,
        context: protocol.context,
        precision: loss.precision.clone(),
        scored: Scored {
            checkpoint,
            set: curve.set.key.clone(),
            text_hash: protocol.text_hash.clone(),
            protocol: loss.protocol,
            quantity: curve.quantity,
            stage: loss.stage(),
            share: loss.figures.share,
        },
    })
}

/// With its figures on the text of this stage.
fn with_units(store: &Store, member: Member, stage: Stage) -> Result<(Member, Vec<Unit>)> {
    let units = store.units(member.scored.checkpoint, &member.scored.set, stage)?;
    let figures = stats::figures(&units);
    Ok((Member { bpb: figures.bpb, tokens: figures.tokens, ..member }, units))
}

/// For each of a side's seeds, its scores of the pairs of this stage.
fn pairs_of(store: &Store, side: &Side, stage: Stage) -> Result<Vec<Vec<PairScore>>> {
    let of_member = |member: &Member| {
        let sliced = store.slices(member.scored.checkpoint, &member.scored.set)?.context("a loss has no pairs")?;
        Ok(sliced.pairs_of(stage).to_vec())
    };
    side.checkpoints.iter().map(of_member).collect()
}

fn bits_per_byte(units: &[Unit]) -> Ratio {
    Ratio::of(units.iter().map(|unit| (unit.nats, unit.bytes as f64 * LN_2)))
}

impl Side {
    fn new(wanted: &str, loaded: Vec<(Member, Vec<Unit>)>, whole_documents: bool) -> Self {
        let (checkpoints, each): (Vec<_>, Vec<_>) = loaded
            .into_iter()
            .map(|(member, units)| (member, if whole_documents { by_document(&units) } else { units }))
            .unzip();
        let mean = |(index, unit): (usize, &Unit)| Unit {
            nats: each.iter().map(|units| units[index].nats).sum::<f64>() / each.len() as f64,
            ..*unit
        };
        let units: Vec<_> = each[0].iter().enumerate().map(mean).collect();
        let name = name_of(wanted, checkpoints.iter().map(|member| (member.run.as_str(), member.step)));
        let figure = bits_per_byte(&units);
        Self { name, bpb: figure.value, bpb_margin: figure.margin(), preference: None, checkpoints, units }
    }
}

/// `split` defaults to each run's deciding set.
pub fn compare(store: &Store, runs: &[&Run], a: &str, b: &str, split: Option<&str>) -> Result<Comparison> {
    let side = |wanted: &str| {
        members(runs, wanted, |checkpoint| checkpoint.state == CheckpointState::Evaluated)?
            .into_iter()
            .map(|(run, step)| load(store, run, step, split))
            .collect::<Result<Vec<_>>>()
    };
    let sides = [side(a)?, side(b)?];
    let least = sides.iter().flatten().min_by_key(|member| member.scored.stage).context("a side has no runs")?;
    let Scored { stage, share, protocol: sliced_as, .. } = least.scored;
    let is_other_tokens =
        |one: &Member| one.scored.text_hash == least.scored.text_hash && one.scored.protocol != sliced_as;
    if stage < Stage::WHOLE && sides.iter().flatten().any(is_other_tokens) {
        refuse!(
            Other,
            "{}@{} is part scored, and models that tokenize differently share only the whole sample",
            least.run,
            least.step,
            advice = "compare them once `stepwatch status` shows a share of 100%"
        );
    }
    let [loaded_a, loaded_b] =
        sides.map(|side| side.into_iter().map(|member| with_units(store, member, stage)).collect::<Result<Vec<_>>>());
    let (loaded_a, loaded_b) = (loaded_a?, loaded_b?);
    let ((first, first_units), all) = (&loaded_a[0], || loaded_a.iter().chain(&loaded_b));
    let Scored { set: SetKey { name: split, .. }, text_hash, protocol, .. } = first.scored.clone();
    let sizes = |units: &[Unit]| by_document(units).iter().map(|unit| (unit.document, unit.bytes)).collect::<Vec<_>>();
    if let Some((other, _)) =
        all().find(|(other, units)| other.scored.text_hash != text_hash || sizes(units) != sizes(first_units))
    {
        refuse!(
            Other,
            "{} and {} were scored on different text, so they cannot be compared",
            first.run,
            other.run,
            advice = "watch both with the same --val and --sample-bytes, and for conversations the same --turns and --context"
        );
    }
    let (whole_documents, contexts_differ) = (
        all().any(|(other, _)| other.scored.protocol != protocol),
        all().any(|(other, _)| other.context != first.context),
    );
    let has_pairs = all().any(|(member, _)| member.scored.quantity != Quantity::CrossEntropy);
    let shares_a_preference_loss = first.scored.quantity == Quantity::Preference && !whole_documents;
    let (mut a, mut b) = (Side::new(a, loaded_a, whole_documents), Side::new(b, loaded_b, whole_documents));
    let mut by_preference = None;
    if shares_a_preference_loss {
        let sides = [pairs_of(store, &a, stage)?, pairs_of(store, &b, stage)?];
        [a.preference, b.preference] = sides.each_ref().map(preference::mean);
        by_preference = Some(preference::Difference::new(&sides));
    }

    let changes: Vec<_> = a.units.iter().zip(&b.units).map(|(a, b)| Unit { nats: b.nats - a.nats, ..*a }).collect();
    let (paired, bytes) =
        (stats::paired_bits_per_byte(&a.units, &b.units), changes.iter().map(|unit| unit.bytes).sum::<u64>());
    let (difference, margin, seed_spread) = (
        paired.value,
        paired.margin(),
        spread([&a, &b].map(|side| side.checkpoints.iter().map(|member| member.bpb).collect())),
    );
    let (answer, times_needed) = match &by_preference {
        Some(found) => (found.answer, found.times_needed),
        None => (Answer::of(difference, margin, seed_spread), paired.times_needed()),
    };
    let times_needed = times_needed.filter(|_| answer == Answer::CannotTell);

    let mut moved = by_document(&changes);
    let (documents, texts) = (moved.len(), store.documents(protocol)?);
    moved.retain(|unit| unit.bytes > 0);
    let mover = |unit: &Unit| Mover {
        index: unit.document,
        text: texts[unit.document].excerpt(),
        difference: bits_per_byte(&[*unit]).value,
    };
    moved.sort_by(|x, y| (x.nats / x.bytes as f64).total_cmp(&(y.nats / y.bytes as f64)));
    let mut comparison = Comparison {
        method: format!(
            "Paired by {}, on {documents} document{} ({bytes} bytes) of {split}.{}{}{}",
            if changes.len() > documents { "window" } else { "document" },
            if documents == 1 { "" } else { "s" },
            if share < 1.0 {
                format!(" That is the {} of the sample that both have been scored on so far.", percent_scored(share))
            } else {
                String::new()
            },
            if contexts_differ { " The context lengths differ, which favours the longer." } else { "" },
            match (has_pairs, shares_a_preference_loss) {
                (false, _) => "",
                (true, true) => " Bits per byte, and the documents that changed most, are of the chosen replies.",
                (true, false) =>
                    " They have no preference loss under one reference and beta, so this is on the chosen replies, whose loss rises in healthy DPO.",
            }
        ),
        most_worse: moved.iter().rev().take(MOVERS).filter(|unit| unit.nats > 0.0).map(mover).collect(),
        most_better: moved.iter().take(MOVERS).filter(|unit| unit.nats < 0.0).map(mover).collect(),
        bytes_needed: times_needed.map(|times| (times * bytes as f64) as u64),
        interval: margin.map(|margin| [difference - margin, difference + margin]),
        summary: String::new(),
        a,
        b,
        split,
        share,
        documents,
        bytes,
        difference,
        margin,
        seed_spread,
        answer,
        preference: by_preference,
    };
    comparison.summary = comparison.sentence();
    Ok(comparison)
}

impl Comparison {
    fn sentence(&self) -> String {
        let (a, b) = (&self.a.name, &self.b.name);
        let (difference, unit, interval, seed_spread) = match &self.preference {
            Some(found) => (found.difference, "in preference loss", found.interval, found.seed_spread),
            None => (self.difference, "bits per byte", self.interval, self.seed_spread),
        };
        let interval = interval.map_or(String::new(), |[low, high]| format!(" (95% interval {low:+.4} to {high:+.4})"));
        let figures = format!("{difference:+.4} {unit}{interval}");
        match (self.answer, self.bytes_needed) {
            (Answer::Better, _) => format!("{b} is better than {a}: {figures}."),
            (Answer::Worse, _) => format!("{b} is worse than {a}: {figures}."),
            (Answer::NotShown, _) => format!(
                "A difference between {b} and {a} is not shown: {figures}, while seeds of one recipe differ by up to {:.4}.",
                seed_spread.unwrap_or_default()
            ),
            (Answer::CannotTell, Some(needed)) => {
                let (times, needed) = (needed as f64 / self.bytes as f64, bytesize::ByteSize(needed));
                format!(
                    "Cannot tell {b} from {a}: {figures}. About {times:.0} times as much text ({needed}) would tell, if the difference is this large."
                )
            }
            (Answer::CannotTell, None) if self.margin.is_none() => format!(
                "Cannot tell {b} from {a}: {figures}, and one document gives no interval; give --sample-bytes a size."
            ),
            (Answer::CannotTell, None) => {
                format!("Cannot tell {b} from {a}: they score the same, and more text would not tell.")
            }
        }
    }
}
