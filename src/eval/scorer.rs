//! A user's own program as the forward pass. `docs/scorer.md` has the protocol.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Detail, Predictor, Progress, Request};
use crate::fault::{fault, refuse};
use crate::files;
use crate::model::Prediction;
use crate::record::Decoding;
use crate::text::windows::{Window, shared_length};

/// Windows in one request, so that progress shows and the program can batch them.
const WINDOWS_AT_ONCE: usize = 16;

/// Its model's size is not known, and loading it probably takes longer than this many tokens do.
const QUICK_TOKENS: usize = 16_384;

pub struct Scorer {
    program: Child,
    answers: BufReader<ChildStdout>,
    name: String,
    /// The longest sequence that the model takes, if the program says.
    pub context: Option<usize>,
    /// The size of the tokenizer, once that is known.
    pub tokens: usize,
}

impl Scorer {
    /// Returns once the program has loaded the model.
    pub fn start(command: &[String], checkpoint: &Path, base: Option<&Path>) -> Result<Self> {
        let name = command.join(" ");
        let mut program = Command::new(&command[0])
            .args(&command[1..])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .with_context(|| format!("cannot start the scorer {name}"))?;
        let answers = BufReader::new(program.stdout.take().context("the scorer has no output")?);
        let mut scorer = Self { program, answers, name, context: None, tokens: 0 };
        let load =
            json!({"op": "load", "checkpoint": checkpoint.to_string_lossy(), "base": base.map(Path::to_string_lossy)});
        scorer.context = scorer.ask::<Option<usize>>(&load, "context")?.filter(|&context| context > 0);
        Ok(scorer)
    }

    /// One key of the answer. Lines that are not JSON objects are the program's own chatter.
    fn ask<T: for<'de> Deserialize<'de>>(&mut self, request: &Value, key: &str) -> Result<T> {
        // If it has died, the read below says so.
        let _ = self.program.stdin.as_mut().map(|input| input.write_all(format!("{request}\n").as_bytes()));
        for line in (&mut self.answers).split(b'\n') {
            let Ok(answer @ Value::Object(_)) = files::parse_json(&String::from_utf8_lossy(&line?)) else { continue };
            if let Some(error) = answer["error"].as_str() {
                refuse!(Unsupported, "the scorer {} refuses: {error}", self.name);
            }
            return T::deserialize(&answer[key]).map_err(|error| self.wrong(key, &error));
        }
        refuse!(Other, "the scorer {} ended without an answer ({})", self.name, self.program.wait()?)
    }

    fn wrong(&self, key: &str, why: &dyn std::fmt::Display) -> anyhow::Error {
        fault!(Unsupported, "the scorer {} gave a wrong `{key}`: {why}", self.name, advice = "see docs/scorer.md")
    }
}

impl Drop for Scorer {
    fn drop(&mut self) {
        let _ = self.program.kill();
        let _ = self.program.wait();
    }
}

impl Predictor for Scorer {
    fn predict(&mut self, windows: &[Window], detail: Detail, progress: Progress) -> Result<Vec<Vec<Prediction>>> {
        let mut all: Vec<Vec<_>> = Vec::new();
        for group in windows.chunks(WINDOWS_AT_ONCE) {
            // A window ends at its last scored row, so one more token completes it.
            let sequences: Vec<_> = group
                .iter()
                .map(|window| [&window.input[..], &window.targets[window.targets.len() - 1..]].concat())
                .collect();
            let answer: Vec<Vec<Value>> = self.ask(&json!({"op": "score", "windows": sequences}), "nats")?;
            if !answer.iter().map(Vec::len).eq(group.iter().map(|window| window.input.len())) {
                return Err(self.wrong("nats", &"each window needs one number for each token but its first"));
            }
            if answer.iter().flatten().any(|value| value.as_f64().is_some_and(|nats| nats < -1e-3)) {
                return Err(self.wrong("nats", &"a loss is negative, as a log-probability is"));
            }
            let pick = |(window, nats): (&Window, Vec<Value>)| {
                let nats = window.rows.iter().map(|&row| nats[row].as_f64().unwrap_or(f64::NAN) as f32);
                nats.map(|nats| Prediction { nats, ..Prediction::default() }).collect()
            };
            all.extend(group.iter().zip(answer).map(pick));
            progress(all.len() as u64, windows.len() as u64);
        }
        // The protocol has no likeliest token, but greedy generation shows it for as long as the text is followed.
        for (window, predictions) in windows.iter().zip(&mut all).filter(|_| detail == Detail::Likeliest) {
            let request = Request::new(window.input[..=window.rows[0]].to_vec(), Vec::new());
            let written = self.generate(&[request], Decoding::greedy(window.targets.len()), self.tokens, progress)?;
            let followed = shared_length(&window.targets, written[0].as_deref().unwrap_or_default());
            predictions[..followed].iter_mut().for_each(|prediction| prediction.likeliest = true);
        }
        Ok(all)
    }

    fn is_quick(&self, tokens: usize) -> bool {
        tokens < QUICK_TOKENS
    }

    fn generate(
        &mut self,
        requests: &[Request],
        decoding: Decoding,
        tokens: usize,
        _: Progress,
    ) -> Result<Vec<Option<Vec<u32>>>> {
        // Seeds stay within what every language's JSON reader keeps exact.
        let prompts: Vec<_> = requests
            .iter()
            .map(|request| json!({"tokens": request.input, "stop": request.stops, "seed": request.seed >> 32}))
            .collect();
        let ask = json!({"op": "generate", "prompts": prompts, "max_new_tokens": decoding.max_new_tokens, "temperature": decoding.temperature, "vocabulary": tokens});
        let mut answer: Vec<Vec<u32>> = self.ask(&ask, "tokens")?;
        if answer.len() != requests.len() {
            return Err(self.wrong("tokens", &"each prompt needs one list"));
        }
        for (ids, request) in answer.iter_mut().zip(requests) {
            let stop = ids.iter().position(|id| request.stops.contains(id));
            ids.truncate(stop.map_or(usize::MAX, |at| at + 1).min(decoding.max_new_tokens));
        }
        Ok(answer.into_iter().map(Some).collect())
    }
}
