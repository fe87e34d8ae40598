//! `stepwatch compare`

use anyhow::Result;

use super::options::StateOption;
use super::table;
use super::terminal::Output;
use crate::escape::{markdown, printable};
use crate::status::Run;
use crate::status::compare::{Comparison, Member, Mover, Side, compare};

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
    /// Print a table fit to publish
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    let store = args.state.open()?;
    let found = store.transaction(|| {
        let runs = Run::load_all(&store, &[])?;
        compare(&store, &runs.iter().collect::<Vec<_>>(), &args.a, &args.b, args.split.as_deref())
    })?;
    output.print(&found, || if args.markdown { publish(&found) } else { describe(&found) })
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
        [side.name.clone(), figure, side.checkpoints.len().to_string()].into_iter().chain(settings).collect()
    };
    vec![
        ["model", "bits per byte", "seeds", "step", "tokens", "context", "precision"].map(String::from).to_vec(),
        row(&found.a),
        row(&found.b),
    ]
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
    let mut lines: Vec<_> = rows(found)
        .iter()
        .map(|row| format!("| {} |", row.iter().map(|cell| markdown(cell)).collect::<Vec<_>>().join(" | ")))
        .collect();
    lines.insert(1, "|---|--:|--:|--:|--:|--:|---|".into());
    let version = env!("CARGO_PKG_VERSION");
    format!(
        "{}\n\n{} {} Margins are 95% half-widths. Scored in rolling windows by stepwatch {version}.",
        lines.join("\n"),
        markdown(&found.summary),
        markdown(&found.method)
    )
}
