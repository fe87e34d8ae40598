//! `stepwatch compare`

use anyhow::Result;

use super::options::StateOption;
use super::table;
use super::terminal::{self, Output};
use crate::escape::{markdown, printable};
use crate::record::Measure;
use crate::status::compare::loss::{Comparison, Member, Mover, Side};
use crate::status::compare::tasks::{Compared, Difference, Flips};
use crate::status::compare::{self, Answer};

#[derive(clap::Args)]
pub struct Args {
    /// The baseline: RUN for its latest step, RUN@STEP or RUN@best. A group, or runs joined by commas, are seeds of one recipe
    #[arg(value_name = "RUN[@STEP]")]
    a: String,
    /// What is compared with it
    #[arg(value_name = "RUN[@STEP]")]
    b: String,
    #[command(flatten)]
    state: StateOption,
    /// The set to compare on [default: the one that decides the verdict]
    #[arg(long, value_name = "NAME")]
    split: Option<String>,
    /// Compare on this task alone, and list the items that flipped. Repeat it for more
    #[arg(long, value_name = "NAME", conflicts_with = "split")]
    task: Vec<String>,
    /// Print a table fit to publish
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    let store = args.state.open()?;
    let (a, b) = (compare::with_names(&store, &args.a)?, compare::with_names(&store, &args.b)?);
    let found = store.transaction(|| {
        let runs = compare::load_sides(&store, [&a, &b])?;
        compare::compare(&store, &runs.iter().collect::<Vec<_>>(), [&a, &b], args.split.as_deref(), &args.task)
    })?;
    output.print(&found, || {
        let lay_out = if args.markdown { markdown_table } else { table::columns };
        let safe = if args.markdown { markdown } else { printable };
        let tasks = || found.tasks.0.iter().filter_map(|(name, task)| if let Compared::Found(found) = task { Some((name.as_str(), &**found)) } else { None });
        let mut parts = Vec::from_iter(found.loss.as_ref().map(if args.markdown { publish } else { describe }));
        if tasks().next().is_some() {
            let note = "Paired by item, with 95% margins. The answer is for the second against the first, and allows for the number of tasks.";
            parts.push(format!("{}\n{note}\n", lay_out(&task_rows(tasks()))));
        }
        parts.extend(tasks().filter(|_| !args.task.is_empty() && !args.markdown).map(|(name, found)| flipped(name, found)));
        let refusals = found.loss_error.as_deref().into_iter().chain(found.tasks.0.iter().filter_map(|(_, task)| task.refusal()));
        parts.extend(refusals.map(|refusal| format!("Not compared: {}.\n", safe(refusal))));
        parts.retain(|part| !part.is_empty());
        parts.join("\n")
    })
}

fn task_rows<'a>(tasks: impl Iterator<Item = (&'a str, &'a Difference)>) -> Vec<Vec<String>> {
    let mut rows = Vec::new();
    for (name, found) in tasks {
        if rows.is_empty() {
            let heading = [
                "task",
                &found.a.name,
                &found.b.name,
                "difference",
                "gained",
                "lost",
                "p",
                "answer",
                "n",
                "shots",
                "settings",
            ];
            rows.push(heading.map(String::from).to_vec());
        }
        let (spell, count) = (
            |value| Measure::spell(&found.metric, value),
            |count: Option<usize>| count.map_or(String::new(), |count| count.to_string()),
        );
        let points = |value: f64| spell(value).trim_end_matches('%').to_owned();
        let margin = found.margin.map_or(String::new(), |margin| format!(" ±{}", points(margin)));
        let answer = match found.answer {
            Answer::Better => "better",
            Answer::Worse => "worse",
            Answer::CannotTell => "cannot tell",
            Answer::NotShown => "not shown: within seeds",
        };
        rows.push(vec![
            format!("{name} {}", found.metric),
            spell(found.a.score),
            spell(found.b.score),
            format!("{}{}{margin}", if found.difference < 0.0 { "" } else { "+" }, points(found.difference)),
            count(found.gained.as_ref().map(|flips| flips.count)),
            count(found.lost.as_ref().map(|flips| flips.count)),
            format!("{:.4}", found.adjusted_p_value),
            answer.into(),
            found.n.to_string(),
            count(found.shots),
            found.settings.clone(),
        ]);
    }
    rows
}

fn flipped(task: &str, found: &Difference) -> String {
    let list = |(title, flips): (&str, &Option<Flips>)| {
        let flips = flips.as_ref().filter(|flips| flips.count > 0)?;
        let shown =
            if flips.items.len() < flips.count { format!(", the first {}", flips.items.len()) } else { String::new() };
        let heading = vec![
            format!("{task}: {title} {}{shown}", flips.count),
            "expected".into(),
            found.a.name.clone(),
            found.b.name.clone(),
        ];
        let rows = flips
            .items
            .iter()
            .map(|one| [&one.question.prompt, &one.question.expected, &one.a, &one.b].map(String::clone).to_vec());
        Some(table::grid(&[heading].into_iter().chain(rows).collect::<Vec<_>>(), terminal::width()))
    };
    [("gained", &found.gained), ("lost", &found.lost)].into_iter().filter_map(list).collect()
}

/// The first column and the last are words, and those between are set to the right.
fn markdown_table(rows: &[Vec<String>]) -> String {
    let line =
        |row: &Vec<String>| format!("| {} |\n", row.iter().map(|cell| markdown(cell)).collect::<Vec<_>>().join(" | "));
    format!(
        "{}|---|{}---|\n{}",
        line(&rows[0]),
        "--:|".repeat(rows[0].len() - 2),
        rows[1..].iter().map(line).collect::<String>()
    )
}

fn rows(found: &Comparison) -> Vec<Vec<String>> {
    let row = |side: &Side| {
        let each = |field: fn(&Member) -> String| {
            let mut values: Vec<_> = side.checkpoints.iter().map(field).collect();
            values.dedup();
            values.join(", ")
        };
        let figure = table::with_margin(side.bpb, side.bpb_margin, 4);
        let settings = [
            each(|one| one.step.to_string()),
            each(|one| one.tokens.to_string()),
            each(|one| one.context.to_string()),
            each(|one| one.precision.clone()),
        ];
        let preference = side.preference.into_iter().flat_map(table::preference);
        let figures = preference.chain([figure, side.checkpoints.len().to_string()]);
        [side.name.clone()].into_iter().chain(figures).chain(settings).collect()
    };
    let preference = found.preference.iter().flat_map(|_| table::PREFERENCE_HEADINGS);
    let others = ["bits per byte", "seeds", "step", "tokens", "context", "precision"];
    let heading = ["model"].into_iter().chain(preference).chain(others).map(String::from).collect();
    vec![heading, row(&found.a), row(&found.b)]
}

fn describe(found: &Comparison) -> String {
    let movers = |title: &str, movers: &[Mover]| {
        let lines: String = movers
            .iter()
            .map(|mover| format!("  {:+.3}  {}\n", mover.difference, table::isolated(&printable(&mover.text))))
            .collect();
        if lines.is_empty() { lines } else { format!("\n{title}:\n{lines}") }
    };
    let (worse, better) = (movers("Got most worse", &found.most_worse), movers("Got most better", &found.most_better));
    format!(
        "{}\n{}\n\n{}{worse}{better}",
        printable(&found.summary),
        printable(&found.method),
        table::columns(&rows(found))
    )
}

fn publish(found: &Comparison) -> String {
    let version = env!("CARGO_PKG_VERSION");
    format!(
        "{}\n{} {} Margins are 95% half-widths. Scored in rolling windows by stepwatch {version}.\n",
        markdown_table(&rows(found)),
        markdown(&found.summary),
        markdown(&found.method)
    )
}
