//! A trainer's own record of its losses: a Trainer state, a CSV, or nanoGPT's or nanochat's console output.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use regex::Regex;

use super::{MAX_STEP, hf};
use crate::fault::{fault, refuse};
use crate::files;
use crate::record::Logged;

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
    let mut bytes = Vec::new();
    std::io::Read::read_to_end(&mut files::decoded(&files::read_bytes(path)?[..]), &mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    let is_state = text.trim_start().starts_with('{')
        && (text.contains("\"log_history\"") || files::name(path).ends_with(".json"));
    let (written, rescored_train) =
        match is_state.then(|| super::trainer_state::read_trainer_state(path)).transpose()? {
            Some(state) => (state.logged, false),
            None => table(&text, path)?.map_or_else(|| console(&text), |rows| (rows, false)),
        };
    if written.is_empty() {
        refuse!(
            Corrupt,
            "{} holds no losses",
            path.display(),
            advice = "give a trainer_state.json, a CSV with step, train_loss and val_loss, or nanoGPT's or nanochat's output"
        );
    }
    Ok(Log { rows: in_order(written), rescored_train })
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

/// None if no line near the top names the columns.
fn table(text: &str, path: &Path) -> Result<Option<Vec<Logged>>> {
    let plain = |name: &str| name.trim().trim_matches('"').to_lowercase().replace([' ', '/', '-'], "_");
    let header = text
        .split_inclusive(['\n', '\r'])
        .scan(0, |end, line| Some((std::mem::replace(end, *end + line.len()), line)))
        .take(20)
        .find_map(|(start, line)| {
            let delimiter = files::delimiter(line.as_bytes())?;
            let names: Vec<_> = line.split(char::from(delimiter)).map(plain).collect();
            let column = |known: &[&str]| known.iter().find_map(|known| names.iter().position(|name| name == known));
            Some((start, delimiter, names.len(), column(&STEP_COLUMNS)?, column(&TRAIN_COLUMNS), column(&VAL_COLUMNS)))
        });
    let Some((start, delimiter, width, step, train, val)) = header else { return Ok(None) };
    let mut rows = Vec::new();
    let mut reader = csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .flexible(true)
        .trim(csv::Trim::All)
        .from_reader(&text.as_bytes()[start..]);
    let above = text[..start].lines().count() as u64;
    for record in reader.records() {
        let record = record.map_err(|error| fault!(Corrupt, "{}: {error}", path.display()))?;
        let line = above + record.position().map_or(0, csv::Position::line);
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
    Ok(Some(rows))
}

fn console(text: &str) -> (Vec<Logged>, bool) {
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
    (text.split(['\n', '\r']).filter_map(row).collect(), forms[0].is_match(text))
}
