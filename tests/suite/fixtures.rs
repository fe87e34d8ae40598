//! The forward pass against PyTorch's numbers, which `tests/fixtures/README.md` describes.

use std::path::{Path, PathBuf};

use serde_json::Value;
use stepwatch::config::{DeviceChoice, Section, Settings};
use stepwatch::eval::{Builtin, Detail, Predictor, Subject};
use stepwatch::job::ModelPart;
use stepwatch::model::{Demand, Model, Plan, device};
use stepwatch::record::{AnyPath, Document};
use stepwatch::text::windows::Encoded;

use crate::support::*;

const TOLERANCE: f64 = 1e-4;

/// The loss of each token of a text, through the library.
pub fn token_losses(
    checkpoint: &Path,
    section: &Section,
    text: &str,
    context: usize,
    device: DeviceChoice,
) -> (Vec<u32>, Vec<f32>) {
    let settings = Settings::new(section).unwrap();
    let subject = Subject::open(checkpoint, checkpoint, &settings, ModelPart::Whole).unwrap();
    let encoded = Encoded::new(
        &Document::Text(text.into()),
        &subject.tokenizer(&settings).unwrap(),
        &stepwatch::text::Reading::new(&settings, &subject.checkpoint.rows),
    )
    .unwrap();
    let (spec, chosen) = (subject.spec().unwrap(), device::choose(device, false, 0).unwrap());
    let plan = Plan::new(
        &spec,
        chosen.adapter.is_none(),
        Demand { longest_sequence: context, generated_tokens: 0, generated_sequences: 0, budget: u64::MAX },
    )
    .unwrap();
    let predictions = Builtin(Model::load(spec, chosen.backend, plan).unwrap())
        .predict(&encoded.windows(context), Detail::Loss, &mut |_, _| ())
        .unwrap();
    (encoded.tokens, predictions.concat().iter().map(|prediction| prediction.nats).collect())
}

fn matches_pytorch(folder: &Path, expected: &Value, device: DeviceChoice) {
    let scene = Scene::new();
    let count = expected["totals"]["documents"].as_u64().unwrap() as usize;
    let rows: Vec<_> =
        std::fs::read_to_string(scene.path("val.jsonl")).unwrap().lines().take(count).map(str::to_owned).collect();
    scene.write("val.jsonl", rows.join("\n"));
    let checkpoint = folder.join(expected["checkpoint"].as_str().unwrap());
    let arguments: Vec<_> = expected["args"].as_array().unwrap().iter().map(|word| word.as_str().unwrap()).collect();
    let flags: Vec<(&str, PathBuf)> = arguments.chunks(2).map(|pair| (pair[0], folder.join(pair[1]))).collect();

    let mut command = scene.command(&format!(
        "eval --json --val val.jsonl --prompts @prompts.txt --max-new-tokens 24 --ignore-eos --device {device}"
    ));
    flags.iter().for_each(|(flag, path)| _ = command.arg(flag).arg(path));
    let found = Finished::of(command.arg(&checkpoint)).ok().json();
    assert_eq!(found["device"], device.to_string());
    assert_eq!(found["context"], expected["context"]);
    for key in ["documents", "tokens", "bytes"] {
        assert_eq!(found["splits"]["val"][key], expected["totals"][key], "{key}");
    }
    for key in ["loss", "bpb"] {
        assert_close(&found["splits"]["val"][key], expected["totals"][key].as_f64().unwrap());
    }
    let prompts = expected["generation"]["prompts"].as_array().unwrap();
    assert_eq!(found["samples"].as_array().unwrap().len(), prompts.len());
    for (index, prompt) in prompts.iter().enumerate() {
        assert_eq!(found["samples"][index]["token_ids"], prompt["continuation_ids"], "{}", prompt["prompt"]);
        assert_eq!(found["samples"][index]["text"], prompt["continuation_text"]);
    }

    let given = |name: &str| flags.iter().find(|(flag, _)| *flag == name).map(|(_, path)| AnyPath(path.clone()));
    let section = Section {
        base: given("--base"),
        tokenizer: given("--tokenizer"),
        model_config: given("--model-config"),
        ..Section::default()
    };
    let first: Value = serde_json::from_str(&rows[0]).unwrap();
    let (tokens, nats) = token_losses(
        &checkpoint,
        &section,
        first["text"].as_str().unwrap(),
        expected["context"].as_u64().unwrap() as usize,
        device,
    );
    assert_eq!(tokens[0], expected["prefix_token_id"]);
    assert_eq!(Value::from(&tokens[1..]), expected["first_document"]["token_ids"]);
    let wanted = expected["first_document"]["nll"].as_array().unwrap();
    assert_eq!(nats.len(), wanted.len());
    for (index, (found, wanted)) in nats.iter().zip(wanted).enumerate() {
        assert!(
            (f64::from(*found) - wanted.as_f64().unwrap()).abs() < TOLERANCE,
            "token {index}: {found} against {wanted}"
        );
    }
}

fn fixture_matches(name: &str, device: DeviceChoice) {
    matches_pytorch(&fixture(name), &read_json(fixture(name).join("expected.json")), device);
}

macro_rules! fixtures {
    (on_both { $($name:ident: $folder:literal,)+ } on_the_cpu { $($other:ident: $its_folder:literal,)+ }) => {
        mod cpu {
            use super::*;
            $(#[test] fn $name() { fixture_matches($folder, DeviceChoice::Cpu) })+
            $(#[test] fn $other() { fixture_matches($its_folder, DeviceChoice::Cpu) })+
        }
        mod wgpu {
            use super::*;
            $(#[test] #[ignore = "needs a Vulkan driver"] fn $name() {
                fixture_matches($folder, DeviceChoice::Gpu(None));
            })+
        }
    };
}

// A software driver is slow, so wgpu gets only enough of them to have every block.
fixtures! {
    on_both {
        gpt2: "hf-gpt2",
        llama: "hf-llama",
        nanochat: "nanochat-head",
        nanochat_with_bigrams: "nanochat-2026-01-27",
        gpt_neox: "hf-gpt-neox",
        olmo2: "hf-olmo2",
        phi3: "hf-phi3",
        gemma2: "hf-gemma2",
        gemma4: "hf-gemma4",
        gemma4_moe: "hf-gemma4-moe",
        gpt_oss: "hf-gpt-oss",
        ministral3: "hf-ministral3",
        deepseek_v3: "hf-deepseek-v3",
        muse_glimmer: "hf-muse-glimmer",
        qwen3_next: "hf-qwen3-next",
        lfm3: "hf-lfm3",
        granite4: "hf-granite4",
        llama_in_four_bits: "hf-llama-nf4",
        dora: "hf-lora-dora",
        lora_on_embeddings: "hf-lora-embeddings",
        lora_on_all_of_a_moe: "hf-lora-all-linear-moe",
    }
    on_the_cpu {
        qwen2: "hf-qwen2",
        qwen3: "hf-qwen3",
        nanogpt: "nanogpt-char",
        nanogpt_compiled_with_biases: "nanogpt-char-compiled-bias",
        first_nanochat: "nanochat-2025-10",
        nanochat_with_windows: "nanochat-2026-01-11",
        nanochat_with_value_embeddings: "nanochat-2026-01-18",
        nanochat_with_narrow_gates: "nanochat-2026-03-09",
        mistral: "hf-mistral",
        gemma3: "hf-gemma3",
        smollm3: "hf-smollm3",
        qwen3_moe: "hf-qwen3-moe",
        qwen3_vl: "hf-qwen3-vl",
        gemma4_unified: "hf-gemma4-unified",
        mixtral: "hf-mixtral",
        glm4_moe: "hf-glm4-moe",
        glm4_moe_lite: "hf-glm4-moe-lite",
        olmo3: "hf-olmo3",
        qwen3_5: "hf-qwen3-5",
        qwen3_5_moe: "hf-qwen3-5-moe",
        lfm2: "hf-lfm2",
        nemotron_h: "hf-nemotron-h",
        lora: "hf-lora",
        lora_on_a_wrapped_hybrid: "hf-lora-qwen3-5",
        lora_on_experts: "hf-lora-experts",
        lora_with_trainable_tokens: "hf-lora-tokens",
        lightning: "lightning",
        distributed_checkpoint: "torch-dcp",
    }
}

#[test]
fn the_example_runs_best_checkpoint() {
    matches_pytorch(&repo("examples/overfit/run"), &read_json(fixture("overfit.expected.json")), DeviceChoice::Cpu);
}

pub fn published_gpt2() -> PathBuf {
    stepwatch::hub::cached(Path::new("openai-community/gpt2"), None).expect("download openai-community/gpt2 first")
}

#[test]
#[ignore = "needs openai-community/gpt2 in the hub cache"]
fn the_published_gpt2() {
    matches_pytorch(&published_gpt2(), &read_json(fixture("gpt2-124m.expected.json")), DeviceChoice::Cpu);
}

#[test]
#[ignore = "needs openai-community/gpt2 in the hub cache"]
fn automatic_precision_keeps_the_loss_within_a_thousandth() {
    let (scene, gpt2) = (Scene::new(), published_gpt2());
    scene.write("prose.txt", std::fs::read_to_string(fixture("prose.txt")).unwrap());
    let line = format!("eval {} --val prose=prose.txt --val val=val.jsonl --prompts none --device cpu", gpt2.display());
    let [auto, exact] = ["auto", "f32"].map(|precision| scene.json(&format!("{line} --precision {precision}")));
    assert_eq!(exact["precision"], "f32");
    let loss = |found: &Value| found["splits"]["val"]["loss"].as_f64().unwrap();
    assert!((loss(&auto) / loss(&exact) - 1.0).abs() < 1e-3, "{auto}");
    assert_eq!(auto["precision"] == "f32", loss(&auto) == loss(&exact), "a loss says how it was computed");
}
