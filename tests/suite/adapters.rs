//! LoRA adapters against PEFT, and those that are refused.

use std::ffi::OsStr;
use std::path::Path;

use serde_json::{Value, json};
use stepwatch::config::{DeviceChoice, Section, Settings};
use stepwatch::eval::{Builtin, Detail, Predictor, Subject};
use stepwatch::job::ModelPart;
use stepwatch::model::{Demand, Model, Plan, device};
use stepwatch::record::{AnyPath, Document};
use stepwatch::text::Reading;
use stepwatch::text::windows::Encoded;

use crate::support::*;

/// The loss of each token of a case of `adapters.py`, with the weights held and then with none held.
fn token_losses(case: &Value, device: DeviceChoice) -> anyhow::Result<[Vec<f32>; 2]> {
    let text = |key: &str| case[key].as_str().unwrap();
    let (adapter, context) = (Path::new(text("adapter")), case["context"].as_u64().unwrap() as usize);
    let (base, tokenizer) = (Some(AnyPath(text("base").into())), Some(AnyPath(fixture("hf-llama"))));
    let settings = Settings::new(&Section { base, tokenizer, ..Section::default() })?;
    let subject = Subject::open(adapter, adapter, &settings, ModelPart::Whole)?;
    let reading = Reading::new(&settings, &subject.checkpoint.rows);
    let encoded = Encoded::new(&Document::Text(text("text").into()), &subject.tokenizer(&settings)?, &reading)?;
    assert_eq!(Value::from(&encoded.tokens[..]), case["tokens"]);
    let losses = |streamed: bool| {
        let (spec, chosen) = (subject.spec()?, device::choose(device, false, 0)?);
        let demand =
            Demand { longest_sequence: context, generated_tokens: 0, generated_sequences: 0, budget: u64::MAX };
        let mut plan = Plan::new(&spec, chosen.adapter.is_none(), demand)?;
        if streamed {
            (plan.held_parts, plan.streamed) = (0, true);
        }
        let mut model = Builtin(Model::load(spec, chosen.backend, plan)?);
        let predictions = model.predict(&encoded.windows(context), Detail::Loss, &mut |_, _| ())?;
        anyhow::Ok(predictions.concat().iter().map(|prediction| prediction.nats).collect())
    };
    Ok([losses(false)?, losses(true)?])
}

/// What is wrong with our answer to a case, if anything.
fn fault_in(case: &Value, device: DeviceChoice) -> Option<String> {
    let wanted: Vec<f32> = serde_json::from_value(case["nats"].clone()).unwrap();
    let is_close = |found: &Vec<f32>| {
        found.len() == wanted.len() && found.iter().zip(&wanted).all(|(found, wanted)| (found - wanted).abs() < 1e-4)
    };
    let is_excused = |refusal: &str| {
        case["may_be_refused"].as_array().unwrap().iter().any(|reason| refusal.contains(reason.as_str().unwrap()))
    };
    match token_losses(case, device) {
        Ok(found) if found.iter().all(is_close) => None,
        Ok([held, streamed]) => {
            Some(format!("{:?} held and {:?} streamed, not {:?}", &held[..3], &streamed[..3], &wanted[..3]))
        }
        Err(error) => Some(format!("{error:#}")).filter(|refusal| !is_excused(refusal)),
    }
}

/// So many on each of these fixtures, or as many as `ADAPTERS_EACH` says.
fn random_adapters_match_peft(count: usize, bases: &str, device: DeviceChoice) {
    let count = std::env::var("ADAPTERS_EACH").map_or(count, |count| count.parse().unwrap());
    let bases: Vec<_> = bases.split(' ').map(|name| format!("hf-{name}")).collect();
    let scene = Scene::new();
    let (out, each) = (scene.path(""), count.to_string());
    let arguments: Vec<_> = [out.as_os_str(), each.as_ref()].into_iter().chain(bases.iter().map(OsStr::new)).collect();
    let cases = python("adapters.py", &arguments);
    assert_eq!(cases.len(), count * bases.len());
    let wrong = cases.iter().filter_map(|case| Some(format!("{}: {}\n", case["about"], fault_in(case, device)?)));
    let wrong: String = wrong.collect();
    assert!(wrong.is_empty(), "{wrong}");
}

#[test]
#[ignore = "needs torch, transformers and peft"]
fn random_adapters_on_dense_models_match_peft() {
    random_adapters_match_peft(4, "qwen3 gpt2 gpt-neox phi3 gemma3 gemma4 ministral3 llama-nf4", DeviceChoice::Cpu);
}

#[test]
#[ignore = "needs torch, transformers and peft"]
fn random_adapters_on_experts_match_peft() {
    random_adapters_match_peft(6, "qwen3-moe gpt-oss mixtral deepseek-v3 gemma4-moe", DeviceChoice::Cpu);
}

#[test]
#[ignore = "needs torch, transformers and peft"]
fn random_adapters_on_hybrids_match_peft() {
    random_adapters_match_peft(3, "qwen3-5-moe qwen3-next nemotron-h granite4 lfm2 lfm3", DeviceChoice::Cpu);
}

mod wgpu {
    use super::*;

    #[test]
    #[ignore = "needs a Vulkan driver, torch, transformers and peft"]
    fn random_adapters() {
        random_adapters_match_peft(3, "gpt2 gpt-oss", DeviceChoice::Gpu(None));
    }
}

/// A copy of a fixture's adapter in `adapter`, with these keys set in its config.
fn edited(name: &str, keys: Value) -> Scene {
    let scene = Scene::new();
    copy(fixture(name), scene.path("adapter"));
    edit_json(scene.path("adapter/adapter_config.json"), |config| {
        config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    });
    scene
}

#[test]
fn the_tensor_that_a_layers_experts_share_is_read_once() {
    let scene = edited("hf-lora-experts", json!({}));
    let settings = Settings::new(&Section { base: Some(AnyPath(fixture("hf-qwen3-moe"))), ..Section::default() });
    let path = scene.path("adapter");
    let spec = Subject::open(&path, &path, &settings.unwrap(), ModelPart::Whole).unwrap().spec().unwrap();
    let experts = spec.layers[0].experts();
    let read = |expert: usize| experts[expert].part.adapters().map(|one| one.up.read().unwrap()).collect::<Vec<_>>();
    let first = read(0);
    std::fs::remove_dir_all(path).unwrap();
    assert_eq!(read(0), first);
    assert!((1..experts.len()).all(|expert| read(expert) != first));
}

#[test]
fn merging_is_advised_only_where_it_keeps_the_model() {
    let advises_merging = |name: &str, base: &str, keys: Value| {
        let key = keys.as_object().unwrap().keys().next().unwrap().clone();
        let finished = edited(name, keys).run(&format!("eval adapter --base @{base}"));
        finished.refused(1, &[&key]);
        assert_ne!(finished.stderr.contains("merge"), finished.stderr.contains("scorer"), "{}", finished.stderr);
        finished.stderr.contains("merge")
    };
    let pissa = || json!({"init_lora_weights": "pissa"});
    assert!(advises_merging("hf-lora", "hf-qwen3", pissa()));
    assert!(advises_merging("hf-lora", "hf-qwen3", json!({"peft_type": "IA3"})));
    assert!(!advises_merging("hf-lora-tokens", "hf-qwen3", pissa()));
    assert!(!advises_merging("hf-lora", "hf-qwen3", json!({"peft_type": "PREFIX_TUNING"})));
    assert!(!advises_merging("hf-lora", "hf-qwen3", json!({"alora_invocation_tokens": [5]})));
}

#[test]
fn what_peft_adapts_in_another_way_is_refused_by_name() {
    let add = |scene: &Scene, tensors: &[(&str, &[usize])]| {
        edit_tensors(scene.path("adapter/adapter_model.safetensors"), |all| {
            for (name, shape) in tensors {
                let (name, values) = (format!("base_model.model.{name}"), vec![1; 4 * shape.iter().product::<usize>()]);
                all.push((name, safetensors::Dtype::F32, shape.to_vec(), values));
            }
        });
    };
    let scene = edited("hf-lora-qwen3-5", json!({}));
    add(&scene, &[("model.language_model.layers.0.linear_attn.conv1d.lora_A.weight", &[4, 56, 4])]);
    scene.run("eval adapter --base @hf-qwen3-5").refused(1, &["convolution", "layers.0.linear_attn.conv1d"]);

    let scene = edited("hf-lora", json!({"peft_version": null, "r": 2, "rank_pattern": {}}));
    edit_tensors(scene.path("adapter/adapter_model.safetensors"), Vec::clear);
    let config = read_json(fixture("hf-gemma3/config.json"));
    let [rows, hidden] = ["vocab_size", "hidden_size"].map(|key| config[key].as_u64().unwrap() as usize);
    add(&scene, &[("embed_tokens.lora_embedding_A", &[2, rows]), ("embed_tokens.lora_embedding_B", &[hidden, 2])]);
    scene.run("eval adapter --base @hf-gemma3").refused(1, &["peft_version", "multiplier"]);
}

#[test]
fn an_adapter_that_contradicts_its_config_is_refused_by_name() {
    for (mut keys, parts) in [
        (json!({"r": 2}), ["experts.base_layer.lora_A.weight", "rank"]),
        (json!({"r": 0}), ["key r", "is 0"]),
        (json!({"target_parameters": ["experts.down_proj"]}), ["target_parameters", "layers.0.mlp.experts"]),
        (json!({"target_parameters": ["down_proj_bias"]}), ["target_parameters", "down_proj_bias"]),
        (json!({"use_dora": true}), ["lora_magnitude_vector", "missing"]),
        (json!({"rank_pattern": {"(": 2}}), ["rank_pattern", "cannot be read"]),
        (json!({"lora_B_layout": "mixed"}), ["lora_B_layout", "mixed"]),
        (json!({"auto_mapping": {"unsloth_fixed": true}}), ["two ways", "lora_B_layout"]),
    ] {
        keys["rank_pattern"]["q_proj"] = 3.into();
        edited("hf-lora-experts", keys).run("eval adapter --base @hf-qwen3-moe").refused(1, &parts);
    }
    let scene = edited("hf-lora-dora", json!({"use_dora": false}));
    scene.run("eval adapter --base @hf-qwen3").refused(1, &["lora_magnitude_vector has no place"]);
}

#[test]
fn generations_follow_a_change_of_the_base() {
    let scene = Scene::new();
    copy(fixture("hf-lora"), scene.path("out/checkpoint-50"));
    let rest = "out --base @hf-qwen3 --prompts @prompts.txt --max-new-tokens 24 --ignore-eos";
    let mut seen = Vec::new();
    for quantisation in ["fp4", "none"] {
        let arguments = format!("{rest} --base-quantisation {quantisation}");
        scene.once(&format!("{arguments} --val val.jsonl"));
        let (stored, fresh) = (scene.json("samples"), scene.json(&format!("eval {arguments}")));
        for (prompt, wanted) in stored["prompts"].as_array().unwrap().iter().zip(fresh["samples"].as_array().unwrap()) {
            assert_eq!(prompt["samples"].as_array().unwrap().last().unwrap()["token_ids"], wanted["token_ids"]);
        }
        seen.push(fresh["samples"].clone());
    }
    assert_ne!(seen[0], seen[1]);
}

#[test]
fn a_base_that_is_deeper_or_set_up_otherwise_than_in_training_is_refused() {
    let (scene, eval) = (Scene::new(), "eval out --val val.jsonl --prompts none --base");
    copy(fixture("hf-lora-experts"), scene.path("out/checkpoint-50"));
    copy(fixture("hf-qwen3-moe/config.json"), scene.path("out/config.json"));
    scene.run(&format!("{eval} @hf-qwen3-moe")).ok();
    edit_json(scene.path("out/config.json"), |config| config["num_experts_per_tok"] = json!(4));
    scene.run(&format!("{eval} @hf-qwen3-moe")).refused(1, &["num_experts_per_tok is 2", "but 4", "--model-config"]);
    scene.run(&format!("{eval} @hf-qwen3-moe --model-config out/config.json")).ok();

    let scene = Scene::new();
    copy(fixture("hf-lora"), scene.path("out/checkpoint-50"));
    edit_tensors(scene.path("out/checkpoint-50/adapter_model.safetensors"), |tensors| {
        tensors.retain(|tensor| tensor.0.contains("layers.0."));
    });
    scene.run(&format!("{eval} @hf-qwen3")).refused(1, &["adapter is for 1 layers", "--base"]);
    edit_json(scene.path("out/checkpoint-50/adapter_config.json"), |config| config["layers_to_transform"] = json!([0]));
    scene.run(&format!("{eval} @hf-qwen3")).ok();
}
