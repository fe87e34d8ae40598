//! A trainer's own record of its losses: a Trainer state, a CSV, or nanoGPT's or nanochat's console output.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::Result;
use regex::Regex;

use super::objective::Keys;
use super::trainer_state::read_trainer_state;
use super::{MAX_STEP, hf, trainer};
use crate::fault::{fault, refuse};
use crate::files;
use crate::record::{Logged, Objective};

/// The kind of log is told from this much of it.
const HEAD_BYTES: u64 = 1 << 20;

/// Column names, best first, in lower case with `_` for any separator.
const STEP_COLUMNS: [&str; 7] =
    ["step", "global_step", "steps", "iter", "iteration", "train_global_step", "trainer_global_step"];
const TRAIN_COLUMNS: [&str; 5] = ["train_loss", "training_loss", "train_loss_step", "loss", "train"];
const VAL_COLUMNS: [&str; 5] = ["val_loss", "eval_loss", "validation_loss", "valid_loss", "val"];

pub struct Log {
    /// One entry a step, in order, without what a resume undid.
    pub rows: Vec<Logged>,
    /// Whether the training loss was measured as the validation loss was, and not along the way.
    pub rescored_train: bool,
    pub objective: Objective,
}

pub fn read_log(path: &Path) -> Result<Log> {
    let path = &if path.is_dir() {
        [path.to_owned(), super::latest(path)]
            .map(|dir| dir.join(hf::STATE))
            .into_iter()
            .find(|state| state.exists())
            .unwrap_or(path.to_owned())
    } else {
        path.to_owned()
    };
    // A console log may hold any bytes, in progress bars and samples.
    let mut head = Vec::new();
    files::decoded(files::open(path)?).take(HEAD_BYTES).read_to_end(&mut head)?;
    let is_state = head.trim_ascii_start().starts_with(b"{")
        && (memchr::memmem::find(&head, b"\"log_history\"").is_some() || files::name(path).ends_with(".json"));
    let mut log = if is_state {
        let state = read_trainer_state(path)?;
        let objective = trainer::recorded_objective(files::parent(path)).unwrap_or(state.objective);
        Log { rows: state.logged, rescored_train: false, objective }
    } else if let Some(header) = Header::find(&head) {
        table(&header, path)?
    } else {
        console(path)?
    };
    if log.rows.is_empty() && log.objective == Objective::CrossEntropy {
        refuse!(
            Corrupt,
            "{} holds no losses",
            path.display(),
            advice = "give a trainer_state.json, a CSV with step, train_loss and val_loss, or nanoGPT's or nanochat's output"
        );
    }
    log.rows = in_order(log.rows);
    Ok(log)
}

/// A line or a cell is held whole, so the file has a limit.
fn open_text(path: &Path) -> Result<impl BufRead> {
    let file = files::open(path)?;
    if file.metadata()?.len() > files::MAX_FILE_BYTES {
        refuse!(Unsupported, "{} is over the limit of 128 MiB for this kind of file", path.display());
    }
    Ok(BufReader::new(files::decoded(file)))
}

/// An earlier step that comes again with another value is a resume, which undoes all from there up.
/// The latest step again is an extra evaluation, such as the Trainer's of its best model, and a new lower step is only late.
fn in_order(written: Vec<Logged>) -> Vec<Logged> {
    let mut steps = BTreeMap::<u64, Logged>::new();
    for row in written {
        let figures = |row: &Logged| [row.train_loss, row.val_loss, row.val_bpb];
        let differs = |known: &Logged| {
            figures(known)
                .iter()
                .zip(figures(&row))
                .any(|(old, new)| old.zip(new).is_some_and(|(old, new)| old.to_bits() != new.to_bits()))
        };
        if steps.get(&row.step).is_some_and(differs) && steps.last_key_value().is_some_and(|(&last, _)| row.step < last)
        {
            steps.split_off(&row.step);
        }
        steps.entry(row.step).or_insert(row).fill_from(&row);
    }
    steps.into_values().collect()
}

fn plain(name: &str) -> String {
    name.trim().trim_matches('"').to_lowercase().replace([' ', '/', '-'], "_")
}

/// The line of a table that names its columns.
struct Header {
    /// The bytes and the lines before it.
    start: u64,
    above: u64,
    delimiter: u8,
    names: Vec<String>,
    step: usize,
}

impl Header {
    /// None if no line near the top is one.
    fn find(head: &[u8]) -> Option<Self> {
        let mut start = 0;
        for line in head.split_inclusive(|byte| b"\n\r".contains(byte)).take(20) {
            if let Some(delimiter) = files::delimiter(line) {
                let names: Vec<_> = String::from_utf8_lossy(line).split(char::from(delimiter)).map(plain).collect();
                if let Some(step) = column(&names, &STEP_COLUMNS) {
                    let above = memchr::memchr_iter(b'\n', &head[..start]).count() as u64;
                    return Some(Self { start: start as u64, above, delimiter, names, step });
                }
            }
            start += line.len();
        }
        None
    }
}

fn column(names: &[String], known: &[&str]) -> Option<usize> {
    known.iter().find_map(|known| names.iter().position(|name| name == known))
}

fn table(header: &Header, path: &Path) -> Result<Log> {
    let Header { start, above, delimiter, ref names, step } = *header;
    let (width, train, val) = (names.len(), column(names, &TRAIN_COLUMNS), column(names, &VAL_COLUMNS));
    let mut text = open_text(path)?;
    std::io::copy(&mut text.by_ref().take(start), &mut std::io::sink())?;
    let mut reader =
        csv::ReaderBuilder::new().delimiter(delimiter).flexible(true).trim(csv::Trim::All).from_reader(text);
    let mut rows = Vec::new();
    for record in reader.byte_records() {
        let record = record.map_err(|error| fault!(Corrupt, "{}: {error}", path.display()))?;
        let line = above + record.position().map_or(0, csv::Position::line);
        let record = csv::StringRecord::from_byte_record_lossy(record);
        let wrong = |what: String| fault!(Corrupt, "{}, line {line}: {what}", path.display());
        if record.iter().skip(width).any(|cell| !cell.is_empty()) {
            return Err(wrong(
                "there are more cells than columns; write numbers with a point and no thousands separator".into(),
            ));
        }
        let cell = |column: Option<usize>| record.get(column?).filter(|cell| !cell.is_empty());
        // Logs that were joined repeat their header.
        if cell(Some(step)).is_some_and(|cell| STEP_COLUMNS.contains(&plain(cell).as_str()))
            || cell(train).or(cell(val)).is_none()
        {
            continue;
        }
        // A loss has no thousands, so a comma in it is a decimal one. In a step it could be either.
        let loss = |column| {
            cell(column)
                .map(|cell| {
                    cell.replace(',', ".").parse().map_err(|_| {
                        wrong(format!("the loss \"{cell}\" is not a number; leave the cell empty if it is unknown"))
                    })
                })
                .transpose()
        };
        let written = cell(Some(step)).unwrap_or_default();
        let whole = written
            .parse::<f64>()
            .ok()
            .filter(|step| step.fract() == 0.0 && (0.0..=MAX_STEP as f64).contains(step) && !written.ends_with(".000"));
        let step = whole
            .ok_or_else(|| wrong(format!("the step \"{written}\" is not a whole number; write it in digits alone")))?
            as u64;
        rows.push(Logged { step, train_loss: loss(train)?, val_loss: loss(val)?, val_bpb: None });
    }
    let mut keys = Keys::default();
    for name in names {
        keys.note(name);
    }
    Ok(Log { objective: keys.objective(&rows), rows, rescored_train: false })
}

fn console(path: &Path) -> Result<Log> {
    const NUMBER: &str = r"-?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf)";
    let forms = [
        format!(r"step +(?<step>\d+): train loss (?<train>{NUMBER}), val loss (?<val>{NUMBER})"),
        format!(r"step (?<step>\d+) \| validation (?:bpb: (?<bpb>{NUMBER})|loss: (?<val>{NUMBER}))"),
        format!(r"step (?<step>\d+)(?:/\d+)?(?: \([\d.]+%\))? \| (?:training )?loss: (?<train>{NUMBER})"),
        // nanoGPT's loss of a single batch is too noisy to use beside its estimate, but it shows divergence first.
        r"iter (?<step>\d+): loss (?<train>-?(?:nan|inf))".to_owned(),
    ];
    let forms = forms.map(|form| Regex::new(&format!("(?i-u){form}")).expect("a valid pattern"));
    let row = |line: &str| {
        let found = forms.iter().find_map(|form| form.captures(line))?;
        let number = |name: &str| found.name(name)?.as_str().parse().ok();
        Some(Logged {
            step: found["step"].parse().ok().filter(|&step| step <= MAX_STEP)?,
            train_loss: number("train"),
            val_loss: number("val"),
            val_bpb: number("bpb"),
        })
    };
    let (mut rows, mut rescored_train) = (Vec::new(), false);
    for line in open_text(path)?.split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        rescored_train |= forms[0].is_match(&line);
        rows.extend(line.split('\r').filter_map(row));
    }
    Ok(Log { objective: Keys::default().objective(&rows), rows, rescored_train })
}
