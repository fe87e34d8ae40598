//! Every family against PyTorch on seeded random configs, and against itself however the work is arranged.
//!
//! `STEPWATCH_SEEDS=0..50` chooses the seeds.

use std::io::{BufRead, BufReader, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Mutex;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use stepwatch::config::{DeviceChoice, Section, Settings};
use stepwatch::eval::{Builtin, Detail, Predictor, Request, Subject};
use stepwatch::job::ModelPart;
use stepwatch::model::{Cache, Demand, Model, Pass, Plan, Precision, device};
use stepwatch::record::{AnyPath, Decoding};
use stepwatch::text::windows::Window;

use crate::support::*;

const TOLERANCE_NATS: f32 = 1e-4;
/// One round of the containers that `tests/python/families` takes in turn.
const CPU_SEEDS: Range<u32> = 0..9;
const GPU_SEEDS: Range<u32> = 0..1;
const NEW_TOKENS: usize = 8;

#[derive(Deserialize)]
struct Case {
    about: String,
    checkpoint: PathBuf,
    model_config: Option<PathBuf>,
    /// A key that asks for what is not implemented.
    refusal: Option<String>,
    /// The longest comes first, and most of the others branch from it.
    sequences: Vec<Sequence>,
    /// The text of the first of `continuations`.
    prompt: String,
    continuations: Vec<Continuation>,
    /// The size of the tokenizer's, which may be less than the model's.
    vocabulary: usize,
}

#[derive(Deserialize)]
struct Sequence {
    tokens: Vec<u32>,
    /// From the second token up to the first near tie between experts.
    nats: Vec<f32>,
}

#[derive(Deserialize)]
struct Continuation {
    tokens: Vec<u32>,
    /// Up to the first near tie.
    greedy: Vec<u32>,
}

/// A process that writes models. It takes seconds to start, so tests hand it on; it ends when its input closes.
struct Writer {
    child: Child,
    answers: BufReader<ChildStdout>,
}

static IDLE_WRITERS: Mutex<Vec<Writer>> = Mutex::new(Vec::new());

impl Writer {
    fn start() -> Self {
        let mut command = Command::new("python");
        command.args(["-B", "-W", "ignore", "-m", "families"]).current_dir(repo("tests/python"));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { answers: BufReader::new(child.stdout.take().unwrap()), child }
    }

    fn write(&mut self, family: &str, seed: u32, folder: &Path) -> Result<Case> {
        writeln!(self.child.stdin.as_ref().unwrap(), "{family} {seed} {}", folder.display()).unwrap();
        let line = (&mut self.answers).lines().next().expect("Python ended early").unwrap();
        serde_json::from_str::<Result<Case, String>>(&line)?.map_err(|traceback| anyhow!(traceback))
    }
}

impl Sequence {
    fn window(&self) -> Window {
        Window::ending(&self.tokens, 1)
    }

    fn assert_close(&self, found: &[f32], wanted: &[f32]) -> Result<()> {
        for at in 0..self.nats.len() {
            let (found, wanted, length) = (found[at], wanted[at], self.tokens.len());
            ensure!((found - wanted).abs() < TOLERANCE_NATS, "token {at} of {length} has {found}, not {wanted}");
        }
        Ok(())
    }
}

impl Case {
    /// Held in memory, or else streamed within the least memory that will do.
    fn load(&self, device: DeviceChoice, streamed: bool) -> Result<Builtin> {
        let section = Section { model_config: self.model_config.clone().map(AnyPath), ..Section::default() };
        let settings = Settings::new(&section)?;
        let spec = Subject::open(&self.checkpoint, &self.checkpoint, &settings, ModelPart::Whole)?.spec()?;
        let chosen = device::choose(device, false, 0)?;
        let longest_sequence = self.sequences[0].tokens.len();
        let generated_sequences = self.continuations.len();
        let generated_tokens = generated_sequences * longest_sequence;
        let plan = |budget| {
            let demand = Demand { longest_sequence, generated_tokens, generated_sequences, budget };
            Plan::new(&spec, chosen.adapter.is_none(), demand)
        };
        let (mut too_little, mut enough) = (0, 1 << 40);
        while streamed && too_little + 1 < enough {
            let middle = u64::midpoint(too_little, enough);
            if plan(middle).is_ok() { enough = middle } else { too_little = middle }
        }
        let plan = plan(enough)?;
        ensure!(plan.streamed == streamed, "{plan:?}");
        Ok(Builtin(Model::load(spec, chosen.backend, plan)?))
    }

    fn check(&self, scene: &Scene, device: DeviceChoice) -> Result<()> {
        if let Some(key) = &self.refusal {
            self.eval(scene, device).refused(1, &[key, "mish"]);
            return Ok(());
        }
        let mut held = self.load(device, false)?;
        let mut alone = Vec::new();
        for sequence in &self.sequences {
            let found = losses(&mut held, &[sequence.window()])?.remove(0);
            sequence.assert_close(&found, &sequence.nats).context("alone, against PyTorch")?;
            alone.push(found);
        }
        self.check_batched(&held.0, &alone).context("batched")?;
        self.check_shared(&mut held, &alone).context("with shared openings")?;
        self.check_cached(&held.0, &alone).context("cached")?;
        self.check_greedy(&mut held).context("generated")?;

        let mut streamed = self.load(device, true)?;
        self.check_shared(&mut streamed, &alone).context("streamed")?;
        self.check_greedy(&mut streamed).context("generated while streamed")?;

        let finished = self.eval(scene, device);
        ensure!(finished.code == Some(0), "{}", finished.stderr);
        let written: Vec<u32> = serde_json::from_value(finished.json()["samples"][0]["token_ids"].take())?;
        ensure!(written.starts_with(&self.continuations[0].greedy), "eval wrote {written:?}");
        Ok(())
    }

    fn eval(&self, scene: &Scene, device: DeviceChoice) -> Finished {
        scene.write("prompt.txt", &self.prompt);
        let mut command = scene.command("eval --json --tokenizer @hf-llama --prompts prompt.txt --ignore-eos");
        command.args(["--max-new-tokens", &NEW_TOKENS.to_string(), "--device", &device.to_string()]);
        if let Some(path) = &self.model_config {
            command.arg("--model-config").arg(path);
        }
        Finished::of(command.arg(&self.checkpoint))
    }

    /// End to end in one pass, sharing nothing.
    fn check_batched(&self, model: &Model, alone: &[Vec<f32>]) -> Result<()> {
        let mut pass = Pass::default();
        for (slot, window) in self.sequences.iter().map(Sequence::window).enumerate() {
            pass.targets.extend(pass.batch.push(slot, &window.input, 0).zip(window.targets));
        }
        pass.wanted = (0..pass.batch.rows()).collect();
        let predictions = model.predict(&[pass], false, Precision::F32, &mut || ())?;
        let mut nats = predictions.iter().flatten().map(|prediction| prediction.nats);
        for (sequence, wanted) in self.sequences.iter().zip(alone) {
            sequence.assert_close(&nats.by_ref().take(wanted.len()).collect::<Vec<_>>(), wanted)?;
        }
        Ok(())
    }

    /// Whole sequences, and then only their ends, as a task scores them.
    fn check_shared(&self, model: &mut Builtin, alone: &[Vec<f32>]) -> Result<()> {
        for scored in [usize::MAX, 2] {
            let unscored = |sequence: &Sequence| (sequence.tokens.len() - 1).saturating_sub(scored);
            let windows: Vec<_> =
                self.sequences.iter().map(|one| Window::ending(&one.tokens, 1 + unscored(one))).collect();
            for ((sequence, found), wanted) in self.sequences.iter().zip(losses(model, &windows)?).zip(alone) {
                sequence.assert_close(&[&wanted[..unscored(sequence)], &found].concat(), wanted)?;
            }
        }
        Ok(())
    }

    /// All sequences go through one cache together, in steps of unlike lengths, and drop out as they end.
    fn check_cached(&self, model: &Model, alone: &[Vec<f32>]) -> Result<()> {
        let (mut cache, mut found) = (Cache::default(), alone.to_vec());
        let mut cached = vec![0; alone.len()];
        for step in 0..8 {
            let (mut pass, mut asked) = (Pass::default(), Vec::new());
            for (slot, sequence) in self.sequences.iter().enumerate() {
                let end = cached[slot] + if step == 0 { [129, 64, 1, 20][slot % 4] } else { 1 };
                if end < sequence.tokens.len() && sequence.tokens.len() <= model.spec.cache_limit() {
                    pass.wanted.push(pass.batch.push(slot, &sequence.tokens[..end], cached[slot]).end - 1);
                    asked.push((slot, end));
                    cached[slot] = end;
                }
            }
            if asked.is_empty() {
                break;
            }
            for ((slot, end), logits) in asked.into_iter().zip(model.logits(pass, &mut cache)?) {
                let log_sum = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
                found[slot][end - 1] = log_sum as f32 - logits[self.sequences[slot].tokens[end] as usize];
            }
        }
        let mut compared = self.sequences.iter().zip(&found).zip(alone);
        compared.try_for_each(|((sequence, found), wanted)| sequence.assert_close(found, wanted))
    }

    /// PyTorch's were written without a cache.
    fn check_greedy(&self, model: &mut Builtin) -> Result<()> {
        let requests: Vec<_> =
            self.continuations.iter().map(|one| Request::new(one.tokens.clone(), Vec::new())).collect();
        let written = model.generate(&requests, Decoding::greedy(NEW_TOKENS), self.vocabulary, &mut |_, _| ())?;
        for (found, Continuation { greedy, .. }) in written.iter().zip(&self.continuations) {
            ensure!(found.as_ref().is_some_and(|found| found.starts_with(greedy)), "{found:?}, not {greedy:?}");
        }
        Ok(())
    }
}

fn losses(model: &mut Builtin, windows: &[Window]) -> Result<Vec<Vec<f32>>> {
    let predictions = model.predict(windows, Detail::Loss, &mut |_, _| ())?;
    Ok(predictions.iter().map(|each| each.iter().map(|prediction| prediction.nats).collect()).collect())
}

fn chosen_seeds() -> Option<Range<u32>> {
    let given = std::env::var("STEPWATCH_SEEDS").ok()?;
    let (first, end) = given.split_once("..").expect("STEPWATCH_SEEDS is a range, such as 0..50");
    Some(first.parse().unwrap()..end.parse().unwrap())
}

fn matches_pytorch(family: &str, device: DeviceChoice, seeds: Range<u32>) {
    let idle = IDLE_WRITERS.lock().unwrap().pop();
    let mut writer = idle.unwrap_or_else(Writer::start);
    let mut wrong = Vec::new();
    for seed in chosen_seeds().unwrap_or(seeds) {
        let scene = Scene::new();
        let case = writer.write(family, seed, &scene.path("model"));
        let checked = case.and_then(|case| {
            let checked = std::panic::catch_unwind(|| case.check(&scene, device));
            checked.unwrap_or_else(|_| Err(anyhow!("panicked"))).map_err(|error| anyhow!("{error:#}\n  {}", case.about))
        });
        if let Err(error) = checked {
            wrong.push(format!("{family} {seed}: {error:#}\n"));
        }
    }
    IDLE_WRITERS.lock().unwrap().push(writer);
    assert!(wrong.is_empty(), "{}", wrong.concat());
}

macro_rules! families {
    ($device:expr, $seeds:expr, $needs:literal: $($family:ident)+) => {
        $(#[test] #[ignore = $needs] fn $family() {
            matches_pytorch(stringify!($family), $device, $seeds);
        })+
    };
}

families! {
    DeviceChoice::Cpu, CPU_SEEDS, "needs torch, transformers and peft":
    gpt2 gpt_neox llama mistral mixtral ministral3 mistral3 smollm3 phi3 olmo2 olmo3
    qwen2 qwen2_5_vl qwen3 qwen3_moe qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe qwen3_next
    gemma2 gemma3 gemma4 gemma4_moe gemma4_unified gpt_oss muse_glimmer
    deepseek_v3 glm4_moe glm4_moe_lite lfm2 lfm2_moe lfm2_vl lfm3 lfm3_vl nemotron_h granitemoehybrid falcon_h1
}

mod wgpu {
    use super::*;

    // Between them they have every block.
    families! {
        DeviceChoice::Gpu(None), GPU_SEEDS, "needs torch, transformers, peft and a Vulkan driver":
        gemma2 gemma4_moe gpt_oss deepseek_v3 qwen3_5_moe lfm3 nemotron_h
    }
}
