//! Quantised weights against their own libraries, and the base that a QLoRA adapter is scored on.

use std::path::Path;

use serde_json::{Value, json};
use stepwatch::config::{DeviceChoice, Section};
use stepwatch::layout::Checkpoint;
use stepwatch::record::AnyPath;
use stepwatch::weights::{self, Dtype, Tensors};

use crate::fixtures::token_losses;
use crate::support::*;

/// Returns how many tensors were compared. `tests/python/quantised.py` describes the files.
fn assert_dequantised_alike(folder: &Path) -> usize {
    let open =
        |name| weights::open(&Checkpoint::inspect(&folder.join(format!("{name}.safetensors"))).unwrap()).unwrap();
    let (mut found, expected): (Tensors, _) = (open("saved"), open("expected"));
    weights::fold(&mut found, Some([16, 32])).unwrap();
    for (name, plain) in open("plain") {
        let [_, kind, double, dtype] = name.split('.').collect::<Vec<_>>()[..] else { panic!("{name}") };
        let (kind, dtype) = (serde_json::from_value(kind.into()).unwrap(), Dtype::of_torch(dtype).unwrap());
        found.insert(name.clone(), weights::quantised_on_reading(plain, kind, double == "double", dtype));
    }
    assert!(found.keys().eq(expected.keys()));
    for ((name, found), expected) in found.iter().zip(expected.values()) {
        assert_eq!((&found.shape, &found.dtype), (&expected.shape, &expected.dtype), "{name}");
        let (values, wanted) = (found.read_f32().unwrap(), expected.read_f32().unwrap());
        let last = found.shape[0] - 1;
        assert_eq!(found.entry(last).read_f32().unwrap(), values[last * values.len() / found.shape[0]..], "{name}");
        if !name.contains("double") {
            assert!(values == wanted, "{name}");
            continue;
        }
        // The last bit of the scales' mean depends on the order of the sum, and can tip a value's rounding.
        let largest = wanted.iter().fold(0f32, |largest, value| largest.max(value.abs()));
        let errors = || values.iter().zip(&wanted).map(|(found, wanted)| ((found - wanted).abs(), wanted.abs()));
        assert!(errors().all(|(error, size)| error <= 1e-6 * largest + size / 128.0), "{name}");
        assert!(errors().filter(|(error, _)| *error > 1e-6 * largest).count() <= values.len() / 100, "{name}");
    }
    found.len()
}

#[test]
fn every_format_reads_as_its_library_dequantised_it() {
    assert_eq!(assert_dequantised_alike(&fixture("quantised")), 31);
}

#[test]
#[ignore = "needs torch, transformers and bitsandbytes"]
fn generated_tensors_read_as_their_libraries_dequantise_them() {
    let scene = Scene::new();
    python("quantised.py", &["tensors".as_ref(), scene.path("").as_os_str(), "6".as_ref(), "1500".as_ref()]);
    assert_eq!(assert_dequantised_alike(&scene.path("")), 6 * 31);
}

fn assert_models_match_pytorch(families: usize, device: DeviceChoice) {
    let scene = Scene::new();
    let cases = python("quantised.py", &["models".as_ref(), scene.path("").as_os_str(), families.to_string().as_ref()]);
    assert_eq!(cases.len(), 2 * families + 3);
    let mut wrong = Vec::new();
    for case in &cases {
        let text = |key: &str| case[key].as_str().unwrap();
        let section = Section { tokenizer: Some(AnyPath(text("tokenizer").into())), ..Section::default() };
        let (_, nats) = token_losses(text("checkpoint").as_ref(), &section, text("text"), 64, device);
        let wanted = case["nats"].as_array().unwrap();
        assert_eq!(nats.len(), wanted.len());
        let errors =
            nats.iter().zip(wanted).map(|(found, wanted)| (f64::from(*found) - wanted.as_f64().unwrap()).abs());
        let worst = errors.max_by(f64::total_cmp).unwrap();
        if worst.is_nan() || worst > 1e-4 {
            wrong.push(format!("{}: off by {worst:e}\n", text("checkpoint")));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.concat());
}

#[test]
#[ignore = "needs torch, transformers, peft and bitsandbytes"]
fn quantised_models_and_their_adapters_match_pytorch() {
    assert_models_match_pytorch(16, DeviceChoice::Cpu);
}

#[test]
#[ignore = "needs torch, trl, peft and bitsandbytes"]
fn a_qlora_run_has_the_trainers_own_losses() {
    let scene = Scene::new();
    let logged = python("quantised.py", &["train".as_ref(), scene.path("").as_os_str()]);
    assert_eq!(logged.len(), 3);
    let run = scene.once(SCORING);
    for entry in &logged {
        assert_close(
            &at(&run, entry["step"].as_u64().unwrap())["splits"]["val"]["loss"],
            entry["loss"].as_f64().unwrap(),
        );
    }
    let plain = loss(&scene.json("eval out/checkpoint-6 --val val.jsonl --prompts none --base-quantisation none"));
    assert!((plain - logged[2]["loss"].as_f64().unwrap()).abs() > 1e-3);
}

fn loss(result: &Value) -> f64 {
    result["splits"]["val"]["loss"].as_f64().unwrap()
}

fn expected_loss(name: &str) -> f64 {
    read_json(fixture(name).join("expected.json"))["totals"]["loss"].as_f64().unwrap()
}

/// An adapter that changes nothing, on `hf-llama`, so that its loss is that fixture's or `hf-llama-nf4`'s.
fn run_on_llama(base_name: &str) -> Scene {
    let scene = Scene::new();
    copy(fixture("hf-llama"), scene.path(base_name));
    copy(fixture("hf-lora"), scene.path("out/checkpoint-5"));
    scene.shell("rm out/checkpoint-5/expected.json");
    let config = json!({"peft_type": "LORA", "r": 1, "lora_alpha": 1, "base_model_name_or_path": base_name});
    scene.write("out/checkpoint-5/adapter_config.json", config.to_string());
    edit_tensors(scene.path("out/checkpoint-5/adapter_model.safetensors"), |tensors| {
        let name = |half| format!("base_model.model.model.layers.0.self_attn.q_proj.lora_{half}.weight");
        let halves = [("A", vec![1, 64], 0x3c), ("B", vec![64, 1], 0)];
        *tensors =
            halves.map(|(half, shape, byte)| (name(half), safetensors::Dtype::F32, shape, vec![byte; 256])).into();
    });
    scene
}

/// As axolotl saves it before training.
fn record_four_bits(scene: &Scene) {
    copy(fixture("hf-llama-nf4/config.json"), scene.path("out/config.json"));
}

const EVAL: &str = "eval out/checkpoint-5 --val val.jsonl --prompts none";

#[test]
fn an_adapter_is_scored_on_the_base_that_its_run_records() {
    let (plain, quantised) = (expected_loss("hf-llama"), expected_loss("hf-llama-nf4"));
    let scene = run_on_llama("base");
    let found = scene.json(EVAL);
    assert_close(&loss(&found).into(), plain);
    assert!(!found["notes"].to_string().contains("quantised"));

    let found = scene.json(&format!("{EVAL} --base @hf-llama-nf4"));
    assert_close(&loss(&found).into(), quantised);
    assert_has(found["notes"].to_string(), "saved in NF4");

    record_four_bits(&scene);
    let found = scene.json(EVAL);
    assert_close(&loss(&found).into(), quantised);
    assert_has(found["notes"].to_string(), "in double-quantised NF4, as the run records");

    let found = scene.json(&format!("{EVAL} --base-quantisation none"));
    assert_close(&loss(&found).into(), plain);
    assert_has(found["notes"].to_string(), "It was trained on one quantised by double-quantised NF4");
}

#[test]
fn each_trainers_record_is_read() {
    let card = |config: &str| format!("<summary>See axolotl config</summary>\n\n```yaml\n{config}\n```\n");
    let swift = |bits| json!({"quant_method": "bnb", "quant_bits": bits, "bnb_4bit_quant_type": "fp4"}).to_string();
    let eight_bits = json!({"quantization_config": {"quant_method": "bitsandbytes", "load_in_8bit": true}});
    for (file, content, wanted) in [
        ("checkpoint-5/args.json", swift(4), Some("double-quantised FP4")),
        ("args.json", swift(8), Some("bitsandbytes' 8 bits")),
        ("args.json", json!({"quant_method": null, "bnb_4bit_quant_type": "nf4"}).to_string(), None),
        ("training_args.yaml", "double_quantization: false\nquantization_bit: 4\n".into(), Some("NF4")),
        ("training_args.yaml", "quantization_bit: 4\nquantization_method: hqq\n".into(), Some("hqq")),
        ("README.md", card("adapter: qlora\nload_in_4bit: True # small"), Some("double-quantised NF4")),
        ("README.md", card("adapter: lora\nload_in_4bit: true"), None),
        ("README.md", card("adapter: qlora\nquantize_moe_experts: true"), Some("axolotl's quantize_moe_experts")),
        ("README.md", "load_in_4bit: true".into(), None),
        ("config.json", eight_bits.to_string(), Some("bitsandbytes' 8 bits")),
        ("config.json", "[".into(), None),
    ] {
        let scene = Scene::new();
        copy(fixture("hf-lora"), scene.path("out/checkpoint-5"));
        scene.write(&format!("out/{file}"), &content);
        let recorded = Checkpoint::inspect(&scene.path("out/checkpoint-5")).unwrap().facts.quantised_base;
        assert_eq!(recorded.map(|base| base.to_string()).as_deref(), wanted, "{content}");
    }
}

#[test]
fn a_base_that_cannot_be_reproduced_is_refused_until_the_user_chooses() {
    let scene = run_on_llama("unsloth/llama-unsloth-bnb-4bit");
    scene.run(EVAL).refused(1, &["unsloth's dynamic 4 bits", "--base-quantisation none"]);
    assert_close(&loss(&scene.json(&format!("{EVAL} --base @hf-llama-nf4"))).into(), expected_loss("hf-llama-nf4"));
    scene.write("out/config.json", json!({"quantization_config": {"load_in_8bit": true}}).to_string());
    scene.run(EVAL).refused(1, &["8 bits", "--base-quantisation none"]);
    assert_close(&loss(&scene.json(&format!("{EVAL} --base-quantisation none"))).into(), expected_loss("hf-llama"));
}

#[test]
fn results_on_an_unquantised_base_are_not_reused_for_a_quantised_one() {
    let scene = run_on_llama("base");
    let watch = |flags: &str, base: &str| {
        let run = scene.once(&format!("{SCORING} --task piqa --task-data @tasks --limit 2 {flags}"));
        for step in [0, 5] {
            assert_close(&at(&run, step)["splits"]["val"]["loss"], expected_loss(base));
        }
        (scene.count("losses"), scene.count("task_results"))
    };
    // These are filed as a version filed them that read no record.
    assert_eq!(watch("", "hf-llama"), (2, 2));
    record_four_bits(&scene);
    assert_eq!(watch("", "hf-llama-nf4"), (4, 4));
    assert_eq!(watch("--base-quantisation none", "hf-llama"), (4, 4));
    assert_eq!(scene.count("protocols"), 2);
}

#[test]
fn the_setting_stands_in_for_a_record() {
    let scene = run_on_llama("base");
    // `hf-llama` is in bf16, and `hf-llama-nf4` was made of it in f32.
    edit_json(scene.path("base/config.json"), |config| config["dtype"] = "float32".into());
    scene.write("watch.yaml", "base_quantisation: nf4-double\n");
    let run = scene.once(&format!("{SCORING} --config watch.yaml"));
    assert_close(&at(&run, 0)["splits"]["val"]["loss"], expected_loss("hf-llama-nf4"));
    assert_has(run["notes"].to_string(), "as base_quantisation says");
}

#[test]
fn other_methods_and_damaged_tensors_are_refused_by_name() {
    let damaged = |edit: &dyn Fn(&Scene), parts: &[&str]| {
        let scene = Scene::new();
        copy(fixture("hf-llama-nf4"), scene.path("model"));
        edit(&scene);
        scene.run("eval model --val val.jsonl").refused(1, parts);
    };
    for (settings, named) in [
        (json!({"quant_method": "gptq"}), "gptq"),
        (json!({"quant_method": "compressed-tensors"}), "compressed-tensors"),
        (json!({"quant_method": "bitsandbytes", "load_in_8bit": true}), "bitsandbytes in 8 bits"),
        (json!({"quant_method": "fp8", "weight_block_size": [0, 128]}), "weight_block_size"),
    ] {
        let set = |config: &mut Value| config["quantization_config"] = settings.clone();
        damaged(&|scene| edit_json(scene.path("model/config.json"), set), &[named]);
    }
    for suffix in ["", ".absmax", ".nested_absmax", ".nested_quant_map", ".quant_state.bitsandbytes__nf4"] {
        let name = format!("model.layers.1.mlp.up_proj.weight{suffix}");
        let halve = |scene: &Scene| {
            edit_tensors(scene.path("model/model.safetensors"), |tensors| {
                let (_, dtype, shape, data) = tensors.iter_mut().find(|tensor| tensor.0 == name).unwrap();
                shape[0] /= 2;
                data.truncate(shape[0] * dtype.bitsize() / 8);
            });
        };
        damaged(&halve, &["layers.1.mlp.up_proj.weight"]);
    }
}

mod wgpu {
    #[test]
    #[ignore = "needs a Vulkan driver, torch, transformers, peft and bitsandbytes"]
    fn quantised_models_and_their_adapters_match_pytorch() {
        super::assert_models_match_pytorch(2, super::DeviceChoice::Gpu(None));
    }
}
