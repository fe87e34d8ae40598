//! Comparing by tasks, item against item.

use std::f64::consts::LN_2;

use anyhow::Result;
use serde::Serialize;

use super::{Answer, members, name_of, spread};
use crate::fault::refuse;
use crate::history::TaskScore;
use crate::record::{Outcome, Question};
use crate::stats::{self, Ratio};
use crate::status::{Checkpoint, Named, Run};
use crate::store::Store;

/// Flipped items listed on each side.
const LISTED: usize = 200;

#[derive(Serialize)]
#[serde(untagged)]
pub enum Compared {
    Found(Box<Difference>),
    Refused { error: String },
}

#[derive(Default, Serialize)]
pub struct Difference {
    pub a: Side,
    pub b: Side,
    pub metric: String,
    pub n: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shots: Option<usize>,
    pub settings: String,
    /// B minus A, and its paired 95% half-width.
    pub difference: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub margin: Option<f64>,
    pub p_value: f64,
    /// Holm's, for the number of tasks compared. It decides the answer.
    pub adjusted_p_value: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seed_spread: Option<f64>,
    pub answer: Answer,
    /// Between two single checkpoints: the items that only B, and only A, gets right.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gained: Option<Flips>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lost: Option<Flips>,
    /// For a task of CORE, what centring multiplies by, and how many go into the mean.
    #[serde(skip)]
    in_core: Option<(f64, usize)>,
}

#[derive(Default, Serialize)]
pub struct Side {
    pub name: String,
    pub score: f64,
    /// Of each seed.
    #[serde(skip)]
    scores: Vec<f64>,
    #[serde(skip)]
    centred: Vec<f64>,
}

#[derive(Serialize)]
pub struct Flips {
    pub count: usize,
    pub items: Vec<Flip>,
}

#[derive(Serialize)]
pub struct Flip {
    #[serde(flatten)]
    pub question: Question,
    /// What each side gave.
    pub a: String,
    pub b: String,
}

impl Compared {
    pub fn refusal(&self) -> Option<&str> {
        if let Self::Refused { error } = self { Some(error) } else { None }
    }
}

/// The named tasks; with none named, all that both sides have. `core` stands for its tasks.
pub fn compare(store: &Store, runs: &[&Run], sides: [&str; 2], named: &[String]) -> Result<Named<Compared>> {
    let covers = |asked: &str, task: &str| {
        task == asked || asked.starts_with("core") && !asked.contains('/') && task.starts_with("core/")
    };
    let is_wanted = |task: &str| named.is_empty() || named.iter().any(|asked| covers(asked, task));
    let counts = |checkpoint: &Checkpoint| checkpoint.tasks.0.iter().any(|(task, _)| is_wanted(task));
    let load = |wanted: &str| {
        let members = members(runs, wanted, counts)?;
        let rows = |&(run, step): &(&Run, u64)| {
            let history = store.history(run.summary.id)?;
            let scores = run.checkpoint(Some(step)).map(|checkpoint| history.task_scores().of(checkpoint.id));
            Ok(scores.into_iter().flatten().cloned().collect::<Vec<_>>())
        };
        let name = name_of(wanted, members.iter().map(|(run, step)| (run.summary.name.as_str(), *step)));
        anyhow::Ok((name, members.iter().map(rows).collect::<Result<Vec<_>>>()?))
    };
    let loaded = [load(sides[0])?, load(sides[1])?];
    let mut compared = Vec::new();
    for task in loaded[0].1[0].iter().map(|row| &row.task.name).filter(|task| is_wanted(task)) {
        let rows = loaded.each_ref().map(|(name, members)| {
            let rows = members.iter().map(|rows| rows.iter().find(|row| row.task.name == *task));
            Some((name.as_str(), rows.collect::<Option<Vec<_>>>()?))
        });
        if let [Some(a), Some(b)] = rows {
            compared.push((task.clone(), difference(store, [a, b])));
        }
    }
    if let Some(missing) = named.iter().find(|asked| compared.iter().all(|(task, _)| !covers(asked, task))) {
        let [a, b] = [&loaded[0].0, &loaded[1].0];
        refuse!(
            Other,
            "{a} and {b} do not both have a result for {missing}",
            advice = "`stepwatch status` lists those that there are"
        );
    }

    let mut found: Vec<_> = compared.iter_mut().filter_map(|(_, found)| found.as_mut().ok()).collect();
    let adjusted = stats::tasks::holm(&found.iter().map(|one| one.p_value).collect::<Vec<_>>());
    found.iter_mut().zip(adjusted).for_each(|(one, adjusted)| one.decide(adjusted));
    let core = core(&found.into_iter().map(|one| &*one).collect::<Vec<_>>());
    let shown = |(task, found): (String, Result<Difference>)| {
        (
            task,
            found.map_or_else(
                |error| Compared::Refused { error: format!("{error:#}") },
                |found| Compared::Found(found.into()),
            ),
        )
    };
    Ok(Named(compared.into_iter().chain(core.map(|(name, core)| (name, Ok(core)))).map(shown).collect()))
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn difference(store: &Store, sides: [(&str, Vec<&TaskScore>); 2]) -> Result<Difference> {
    let (first, all) = (sides[0].1[0], || sides.iter().flat_map(|(_, rows)| rows));
    let (task, figures, [a, b]) = (&first.task.name, &first.figures, [sides[0].0, sides[1].0]);
    if let Some(other) = all().find(|row| row.protocol != first.protocol).map(|row| &row.figures) {
        let how = match (figures.shots.zip(other.shots).filter(|(a, b)| a != b), figures.n != other.n) {
            (Some((a, b)), _) => format!("different shots ({a} and {b})"),
            (_, true) => format!("different subsets ({} and {} items)", figures.n, other.n),
            _ => "different items or rules".into(),
        };
        refuse!(
            Other,
            "{a} and {b} ran {task} with {how}, so they cannot be compared",
            advice = "watch both with the same shots, limit and data"
        );
    }
    if all().any(|row| !row.figures.measures[0].value.is_finite()) {
        refuse!(Other, "the output of {a} or {b} on {task} is not finite, so there is nothing to compare");
    }

    let questions = store.questions(&first.protocol)?;
    let [of_a, of_b] =
        sides.each_ref().map(|(_, rows)| rows.iter().map(|row| store.outcomes(row)).collect::<Result<Vec<_>>>());
    let (of_a, of_b) = (of_a?, of_b?);
    let change = |(index, question): (usize, &Question)| {
        let value = |one: &Outcome| if question.bytes_and_words.is_some() { one.nats } else { f64::from(one.right) };
        let side =
            |seeds: &[Vec<Outcome>]| mean(&seeds.iter().map(|outcomes| value(&outcomes[index])).collect::<Vec<_>>());
        (side(&of_b) - side(&of_a), question.bytes_and_words.map_or(1.0, |(bytes, _)| bytes as f64 * LN_2))
    };
    let paired = Ratio::of(questions.iter().enumerate().map(change));
    let flips = |to_right: bool| {
        let ([a], [b], None) = (&of_a[..], &of_b[..], questions[0].bytes_and_words) else { return None };
        let flipped =
            || questions.iter().zip(a.iter().zip(b)).filter(|(_, (a, b))| a.right != b.right && b.right == to_right);
        let flip = |(question, (a, b)): (&Question, (&Outcome, &Outcome))| Flip {
            question: question.clone(),
            a: a.given.clone(),
            b: b.given.clone(),
        };
        Some(Flips { count: flipped().count(), items: flipped().take(LISTED).map(flip).collect() })
    };
    let (gained, lost) = (flips(true), flips(false));
    let exact =
        gained.as_ref().zip(lost.as_ref()).map(|(gained, lost)| stats::tasks::mcnemar(gained.count, lost.count));
    let [a, b] = sides.each_ref().map(|(name, rows)| {
        let scores: Vec<_> = rows.iter().map(|row| row.figures.measures[0].value).collect();
        let centred = rows.iter().filter_map(|row| Some(row.figures.measures.last()?.value)).collect();
        Side { name: (*name).to_owned(), score: mean(&scores), scores, centred }
    });
    let mut settings: Vec<_> = all().map(|row| row.figures.settings.as_str()).collect();
    settings.dedup();
    Ok(Difference {
        seed_spread: spread([a.scores.clone(), b.scores.clone()]),
        metric: figures.measures[0].name.clone(),
        n: figures.n,
        shots: figures.shots,
        settings: settings.join("; against "),
        difference: paired.value,
        margin: paired.margin().filter(|&margin| margin > 0.0),
        p_value: exact.or(paired.p_value()).unwrap_or(1.0),
        in_core: first.baseline.and_then(|baseline| Some((1.0 / (1.0 - baseline.chance), baseline.together?))),
        a,
        b,
        gained,
        lost,
        ..Difference::default()
    })
}

/// The difference in CORE, if all its tasks were compared. Being their summary, it is not adjusted for their number.
fn core(tasks: &[&Difference]) -> Option<(String, Difference)> {
    let parts: Vec<_> = tasks.iter().filter_map(|task| Some((*task, task.in_core?))).collect();
    let count = Some(parts.first()?.1.1).filter(|&count| count == parts.len())?;
    let centred =
        parts.iter().map(|(task, (scale, _))| (scale * task.difference, Some(scale * task.margin.unwrap_or(0.0))));
    let (difference, margin) = stats::tasks::mean_of(&centred.collect::<Vec<_>>());
    let side = |of: fn(&Difference) -> &Side| {
        let seed = |seed: usize| mean(&parts.iter().map(|(task, _)| of(task).centred[seed]).collect::<Vec<_>>());
        let scores: Vec<_> = (0..of(parts[0].0).centred.len()).map(seed).collect();
        Side { name: of(parts[0].0).name.clone(), score: mean(&scores), scores, centred: Vec::new() }
    };
    let (a, b, n) = (side(|task| &task.a), side(|task| &task.b), parts.iter().map(|(task, _)| task.n).sum());
    let test = Ratio { value: difference, standard_error: margin.map(|margin| margin / stats::tasks::Z_95), units: n };
    let mut core = Difference {
        seed_spread: spread([a.scores.clone(), b.scores.clone()]),
        metric: "centred".into(),
        settings: format!("the mean of {count} tasks"),
        p_value: test.p_value().unwrap_or(1.0),
        a,
        b,
        n,
        difference,
        margin,
        ..Difference::default()
    };
    core.decide(core.p_value);
    Some((stats::tasks::core_name(count).into(), core))
}

impl Difference {
    fn decide(&mut self, adjusted_p_value: f64) {
        self.adjusted_p_value = adjusted_p_value;
        self.answer = match (self.difference > 0.0) != (self.metric == "bpb") {
            _ if self.seed_spread.is_some_and(|spread| self.difference.abs() <= spread) => Answer::NotShown,
            _ if adjusted_p_value >= 0.05 => Answer::CannotTell,
            true => Answer::Better,
            false => Answer::Worse,
        };
    }
}
