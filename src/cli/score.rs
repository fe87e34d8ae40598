//! `stepwatch score`

use std::io::{BufWriter, StdoutLock, Write};
use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;

use super::options::EvalOptions;
use super::table;
use super::terminal::{Output, show_progress};
use crate::config::Settings;
use crate::escape::{excerpt, printable};
use crate::fault::{Fault, fault, refuse};
use crate::job::{Event, Job, Purpose, Setup, Texts, Work};
use crate::record::{AnyPath, Figures, TextScore, Unit};
use crate::stats;
use crate::stats::texts::{self, Kept, Leak};
use crate::text::corpus::Corpus;

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("keep").requires("out")))]
pub struct Args {
    /// A checkpoint, or a run's folder for its latest
    checkpoint: PathBuf,
    /// The documents: a file, folder or glob
    texts: PathBuf,
    /// Take each line of plain text as a document, not each file
    #[arg(long)]
    lines: bool,

    /// Test for a leak, against texts of the same kind that the model has not seen
    #[arg(long, value_name = "FILE", help_heading = "Uses")]
    reference: Option<PathBuf>,
    /// The percentage of tokens that Min-K% and Min-K%++ take [default with --reference: 20]
    #[arg(long, value_name = "PERCENT", value_parser = share, help_heading = "Uses")]
    min_k: Option<f64>,
    /// Keep the documents that reach this many bits per byte
    #[arg(long, value_name = "BPB", group = "keep", help_heading = "Uses")]
    keep_above: Option<f64>,
    /// Keep this percentage of the documents: those with the most bits per byte
    #[arg(long, value_name = "PERCENT", value_parser = share, group = "keep", help_heading = "Uses")]
    keep_top: Option<f64>,
    /// Where the kept documents go, in the input's format. It must not exist
    #[arg(long, value_name = "FILE", requires = "keep", help_heading = "Uses")]
    out: Option<PathBuf>,
    /// List this many documents that are oddest for their length
    #[arg(long, value_name = "N", num_args = 0..=1, default_missing_value = "20", help_heading = "Uses")]
    anomalies: Option<usize>,
    #[command(flatten)]
    options: EvalOptions,
}

fn share(text: &str) -> Result<f64, String> {
    let percent = text.trim_end_matches('%').parse().ok();
    // A bare 0.2 is more likely meant as a fifth than as a five-hundredth.
    let percent =
        percent.filter(|&percent: &f64| percent <= 100.0 && (percent > 1.0 || percent > 0.0 && text.ends_with('%')));
    percent.map(|percent| percent / 100.0).ok_or_else(|| "write a percentage, such as 20%".into())
}

#[derive(Serialize)]
struct Row {
    index: usize,
    tokens: u64,
    bytes: u64,
    loss: f64,
    perplexity: f64,
    bpb: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    min_k: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    min_k_plus: Option<f64>,
}

/// What follows the documents.
#[derive(Default, Serialize)]
struct Ending {
    device: String,
    precision: String,
    context: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    total: Option<Figures>,
    #[serde(skip_serializing_if = "Option::is_none")]
    leak: Option<Leak>,
    #[serde(skip_serializing_if = "Option::is_none")]
    kept: Option<Subset>,
    #[serde(skip_serializing_if = "Option::is_none")]
    anomalies: Option<Vec<Anomaly>>,
    /// With it, the documents stop short.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

#[derive(Serialize)]
struct Subset {
    documents: usize,
    least_bpb: f64,
    path: String,
}

#[derive(Serialize)]
struct Anomaly {
    index: usize,
    score: f64,
    bpb: f64,
    text: String,
}

/// Prints each document as it comes.
struct Stream {
    out: BufWriter<StdoutLock<'static>>,
    json: bool,
    /// With a question to answer, people get the answer alone.
    quiet: bool,
    started: bool,
}

impl Stream {
    fn row(&mut self, score: &TextScore, bpb: f64) -> std::io::Result<()> {
        let Unit { document: index, tokens, bytes, .. } = score.unit;
        let Figures { loss, perplexity, .. } = stats::figures(&[score.unit]);
        let is_first = !std::mem::replace(&mut self.started, true);
        if self.json {
            self.out.write_all(if is_first { b"{\"documents\":[\n" } else { b",\n" })?;
            let row =
                Row { index, tokens, bytes, loss, perplexity, bpb, min_k: score.min_k, min_k_plus: score.min_k_plus };
            return Ok(serde_json::to_writer(&mut self.out, &row)?);
        }
        if self.quiet {
            return Ok(());
        }
        if is_first {
            writeln!(self.out, "   index   tokens  perplexity  bits/byte  text")?;
        }
        let (perplexity, text) =
            (table::with_margin(perplexity, None, 2), table::isolated(&printable(&excerpt(&score.excerpt, 60))));
        writeln!(self.out, "{index:>8} {tokens:>8} {perplexity:>11} {bpb:>10.4}  {text}")
    }

    fn end(mut self, ending: &Ending) -> Result<()> {
        show_progress(None);
        if self.json && self.started {
            writeln!(self.out, "\n],{}", &serde_json::to_string(ending)?[1..])?;
        } else if ending.error.is_none() {
            write!(self.out, "{}{}", if self.quiet { "" } else { "\n" }, describe(ending))?;
        }
        Ok(self.out.flush()?)
    }
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    let section = args.options.clone().section(None)?;
    if section.tasks.is_some() {
        refuse!(Usage, "`score` runs no tasks", advice = "give --task to `stepwatch eval`");
    }
    let (settings, checkpoint) = (Settings::new(&section)?, super::eval::checkpoint(&args.checkpoint)?);
    let paths = [&args.texts].into_iter().chain(&args.reference).map(|path| std::path::absolute(path).map(AnyPath));
    let paths = paths.collect::<Result<Vec<_>, _>>()?;
    let corpora = paths.iter().map(|path| Corpus::open(path, None, 0)).collect::<Result<Vec<_>>>()?;
    let (corpus, stamp) = (&corpora[0], corpora[0].stamp());
    let targets = args.out.as_ref().map(|out| corpus.subset_paths(out, args.lines)).transpose()?;
    let texts = Texts { paths, lines: args.lines, min_k: args.min_k.or(args.reference.as_ref().map(|_| 0.2)) };
    let job = Job { work: vec![Work::Texts(texts)], ..super::eval::job(&checkpoint, &settings, &[], Purpose::Eval)? };

    let quiet = args.reference.is_some() || args.out.is_some() || args.anomalies.is_some();
    let mut stream = Stream { out: BufWriter::new(std::io::stdout().lock()), json: output.json, quiet, started: false };
    let (mut setup, mut kept, mut units, mut excerpts) =
        (Setup::default(), [Vec::new(), Vec::new()], Vec::new(), Vec::new());
    let scored = super::eval::follow(job, |event| {
        match event {
            Event::Ready(ready) => setup = *ready,
            Event::Texts(side, scores) => {
                show_progress(None);
                // After a fall-back to the CPU, the first documents come again.
                let seen = kept[side].len();
                for score in scores.into_iter().filter(|score| score.unit.document >= seen) {
                    let one = Kept::of(&score);
                    let bpb = one.bpb;
                    kept[side].push(one);
                    if side == 0 {
                        stream.row(&score, bpb)?;
                        units.push(score.unit);
                        excerpts.extend(args.anomalies.map(|_| score.excerpt));
                    }
                }
                stream.out.flush()?;
            }
            _ => {}
        }
        Ok(())
    });

    let mut ending =
        Ending { device: setup.device, precision: setup.precision, context: setup.context, ..Ending::default() };
    let [documents, reference] = &kept;
    let concluded = scored.and_then(|()| {
        if units.iter().all(|unit| unit.tokens == 0) {
            refuse!(
                Corrupt,
                "{} holds no text",
                args.texts.display(),
                advice = "give a file with at least one document"
            );
        }
        ending.total = Some(stats::figures(&units));
        if quiet && units.iter().any(|unit| !unit.nats.is_finite()) {
            refuse!(Unsupported, "the model's output is not finite, so the documents cannot be judged");
        }
        if args.reference.is_some() {
            ending.leak =
                Some(texts::leak(documents, reference).ok_or_else(|| fault!(Corrupt, "the reference holds no text"))?);
        }
        let anomaly = |(index, score): (usize, f64)| Anomaly {
            index,
            score,
            bpb: documents[index].bpb,
            text: excerpts[index].clone(),
        };
        ending.anomalies =
            args.anomalies.map(|count| texts::anomalies(documents).into_iter().take(count).map(anomaly).collect());
        if let Some((targets, out)) = targets.zip(args.out) {
            if corpus.stamp() != stamp {
                refuse!(
                    Changed,
                    "{} changed while it was being scored",
                    args.texts.display(),
                    advice = "nothing is written"
                );
            }
            let least_bpb =
                args.keep_above.unwrap_or_else(|| texts::top_threshold(documents, args.keep_top.unwrap_or(1.0)));
            let keep: Vec<_> = documents.iter().map(|one| one.bpb >= least_bpb).collect();
            corpus.write_subset(&targets, args.lines, &keep)?;
            ending.kept = Some(Subset {
                documents: keep.iter().filter(|&&kept| kept).count(),
                least_bpb,
                path: out.display().to_string(),
            });
        }
        Ok(())
    });
    ending.error = concluded.as_ref().err().map(|error| Fault::of(error).to_string());
    let ended = stream.end(&ending);
    concluded.and(ended)
}

fn describe(ending: &Ending) -> String {
    let total = ending.total.iter().map(|total| {
        let (Figures { documents, tokens, .. }, bpb) = (total, table::bpb(total));
        let Ending { context, precision, device, .. } = ending;
        format!("{documents} documents, {tokens} tokens: perplexity {:.2}, {bpb} bits per byte; context {context}; {precision} on {device}\n", total.perplexity)
    });
    let anomalies = ending.anomalies.iter().map(|anomalies| {
        let row = |one: &Anomaly| {
            let why = if one.score > 0.0 { "hard to predict" } else { "too predictable" };
            vec![
                one.index.to_string(),
                format!("{:+.1}", one.score),
                format!("{:.4}", one.bpb),
                why.into(),
                excerpt(&one.text, 70),
            ]
        };
        let heading = ["index", "deviations", "bits/byte", "why", "text"].map(String::from).to_vec();
        table::columns(&[heading].into_iter().chain(anomalies.iter().map(row)).collect::<Vec<_>>())
    });
    let kept = ending.kept.iter().map(|Subset { documents, least_bpb, path }| {
        format!("Wrote the {documents} documents with at least {least_bpb:.4} bits per byte to {}.\n", printable(path))
    });
    total
        .chain(ending.leak.iter().map(|leak| format!("{}\n", leak.summary)))
        .chain(anomalies)
        .chain(kept)
        .collect::<Vec<_>>()
        .join("\n")
}
