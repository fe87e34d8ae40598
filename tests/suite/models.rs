//! Containers and scorers beyond the fixtures, and the guard against a model that only looks standard.

use serde_json::{Value, json};

use crate::support::*;

fn expected_loss(name: &str) -> f64 {
    read_json(fixture(name).join("expected.json"))["totals"]["loss"].as_f64().unwrap()
}

fn adapter_run() -> Scene {
    let scene = Scene::new();
    copy(fixture("hf-lora"), scene.path("out/checkpoint-50"));
    scene
}

#[test]
fn an_adapters_base_is_found_and_scored_as_step_zero() {
    let scene = adapter_run();
    scene.run("eval out --val val.jsonl").refused(1, &["hf-qwen3", "--base"]);
    copy(fixture("hf-qwen3"), scene.path("hub/models--hf-qwen3/snapshots/abc"));
    scene.write("hub/models--hf-qwen3/refs/main", "abc");
    let cached = Finished::of(
        scene.command("eval out --val val.jsonl --prompts none --json").env("HF_HUB_CACHE", scene.path("hub")),
    )
    .ok()
    .json();
    assert_close(&cached["splits"]["val"]["loss"], expected_loss("hf-lora"));

    // The recorded name is also a path from the trainer's working directory.
    copy(fixture("hf-qwen3"), scene.path("hf-qwen3"));
    copy(fixture("hf-lora"), scene.path("out/checkpoint-100"));
    let run = scene.once("out --val val.jsonl --prompts @prompts.txt");
    assert_close(&at(&run, 0)["splits"]["val"]["loss"], expected_loss("hf-qwen3"));
    assert_close(&at(&run, 50)["splits"]["val"]["loss"], expected_loss("hf-lora"));
    assert!(!run["notes"].to_string().contains("quantised"), "{run}");
    scene.once("out --val val.jsonl --prompts @prompts.txt");
    assert_eq!((scene.count("curve"), scene.count("sheet WHERE step = 0")), (3, 6));
}

#[test]
fn what_cannot_be_scored_is_refused_with_the_step_that_fixes_it() {
    let eval = "eval out/checkpoint-50 --base @hf-qwen3";
    let scene = adapter_run();
    edit_json(scene.path("out/checkpoint-50/adapter_config.json"), |config| config["peft_type"] = json!("VERA"));
    scene.run(eval).refused(1, &["VERA", "merge_and_unload"]);
    let scene = adapter_run();
    edit_tensors(scene.path("out/checkpoint-50/adapter_model.safetensors"), Vec::clear);
    scene.run(eval).refused(1, &["adapter is empty", "gather"]);

    copy(fixture("hf-qwen3"), scene.path("int8"));
    edit_tensors(scene.path("int8/model.safetensors"), |tensors| {
        let (_, dtype, _, data) = tensors.iter_mut().find(|tensor| tensor.0.ends_with("up_proj.weight")).unwrap();
        (*dtype, *data) = (safetensors::Dtype::I8, vec![1; data.len() / 4]);
    });
    scene.run("eval int8").refused(1, &["up_proj.weight is I8", "unquantised"]);
    scene.run("eval @lightning --tokenizer @lightning/hf").refused(1, &["--model-config"]);
}

#[test]
fn lightning_and_distributed_runs_are_watched_at_their_steps() {
    for name in ["lightning", "torch-dcp"] {
        let run =
            Scene::new().once(&format!("@{name} --model-config @{name}/hf/config.json --val val.jsonl --prompts none"));
        assert_close(&at(&run, 300)["splits"]["val"]["loss"], expected_loss(name));
    }
}

#[test]
fn nanochats_unrecorded_constants_are_settings() {
    let scene = Scene::new();
    let loss = |constants: Value| {
        scene.write("constants.json", constants.to_string());
        scene.json("eval @nanochat-2025-10 --prompts none --model-config constants.json")["splits"]["val"]["loss"]
            .as_f64()
            .unwrap()
    };
    let expected = read_json(fixture("nanochat-2025-10/expected.json"));
    assert!(
        (loss(json!({"bf16_rotary": false})) - expected["with_f32_rotary"]["totals"]["loss"].as_f64().unwrap()).abs()
            < 1e-6
    );
    assert!((loss(json!({"logit_cap": 20})) - expected_loss("nanochat-2025-10")).abs() > 1e-3);
    scene.write("constants.json", r#"{"n_experts": 8}"#);
    scene.run("eval @nanochat-2025-10 --model-config constants.json").refused(1, &["n_experts"]);
}

#[test]
fn a_loss_that_the_trainers_own_contradicts_is_flagged() {
    let scene = Scene::with_steps(&[88]);
    let eval = "eval out --val val.jsonl --prompts none";
    let sound = scene.json(eval);
    assert_eq!(sound["notes"], json!([]));
    assert_close(&sound["trainer"]["val_loss"], 2.6281);

    for name in ["tokenizer.json", "tokenizer_config.json"] {
        copy(fixture("hf-mistral").join(name), scene.path("out/checkpoint-88").join(name));
    }
    assert_has(scene.json(eval)["notes"].to_string(), "no better than chance");
    assert_has(
        scene.once("out --val val.jsonl --prompts none")["notes"].to_string(),
        "wrong tokenizer, edited model code or other data",
    );

    scene.save(88, 88);
    assert_has(scene.json("eval out --val train.jsonl --prompts none")["notes"].to_string(), "too far apart");
}

#[test]
fn a_scorer_that_breaks_the_protocol_gives_no_number() {
    let scene = Scene::with_steps(&[22]);
    let answering = |answer: &str| {
        scene.write("scorer.sh", format!("read load; echo chatter; echo '{{}}'; read request; {answer}"));
        Finished::of(scene.command("eval out --val val.jsonl --prompts none").args(["--scorer", "sh scorer.sh"]))
    };
    answering(r#"echo '{"nats": [[1.0]]}'"#).refused(1, &["one number for each token"]);
    answering(r#"echo '{"error": "no such layer"}'"#).refused(1, &["no such layer"]);
    answering("echo 'KeyError: wte' >&2; exit 3").refused(1, &["ended without an answer", "KeyError: wte"]);
}

#[test]
#[ignore = "needs torch and transformers"]
fn the_example_scorer_gives_pytorchs_numbers() {
    let scene = Scene::with_steps(&[88]);
    let scorer = repo("examples/scorer.py");
    scene.write("watch.yaml", json!({"dir": "out", "scorer": ["python", scorer]}).to_string());
    let run = scene.once("--config watch.yaml --val val.jsonl --prompts @prompts.txt --max-new-tokens 24 --ignore-eos");
    assert_scored_as(&run, 88, 88);
    assert_eq!(at(&run, 88)["device"], "scorer");
    let wanted = &read_json(fixture("overfit.expected.json"))["generation"]["prompts"][1];
    assert_eq!(scene.json("samples")["prompts"][1]["samples"][0]["token_ids"], wanted["continuation_ids"]);
}

#[test]
#[ignore = "needs torch, transformers, accelerate and peft"]
fn the_example_scorer_batches_prompts_of_unlike_lengths_on_hybrids_wrappers_and_adapters() {
    let scene = Scene::new();
    let scorer = format!("python {} --device cpu --batch-tokens 700", repo("examples/scorer.py").display());
    for (name, more) in [("hf-lora-qwen3-5", "--base @hf-qwen3-5"), ("hf-granite4", ""), ("hf-gemma2", "")] {
        let wanted = read_json(fixture(name).join("expected.json"));
        let line = format!(
            "eval @{name} {more} --val val.jsonl --prompts @prompts.txt --max-new-tokens 24 --ignore-eos --json"
        );
        let found = Finished::of(scene.command(&line).args(["--scorer", &scorer])).ok().json();
        assert_eq!(found["context"], wanted["context"], "{name}");
        assert_close(&found["splits"]["val"]["loss"], expected_loss(name));
        let prompts = wanted["generation"]["prompts"].as_array().unwrap();
        let length = |prompt: &Value| prompt["input_ids"].as_array().unwrap().len();
        assert!(prompts.iter().any(|prompt| length(prompt) != length(&prompts[0])));
        for (index, prompt) in prompts.iter().enumerate() {
            assert_eq!(found["samples"][index]["token_ids"], prompt["continuation_ids"], "{name}");
        }
    }
}

#[test]
fn a_streamed_model_gives_the_same_numbers() {
    let scene = Scene::new();
    for name in ["hf-llama", "hf-gpt2", "nanochat-head"] {
        let arguments = format!("@{name} --val val.jsonl --prompts @prompts.txt --max-new-tokens 8 --device cpu");
        let whole = scene.json(&format!("eval {arguments}"));
        // Lower the limit until the model no longer fits.
        let mut limit = scene.json(&format!("check {arguments}"))["runs"][0]["memory_bytes"].as_u64().unwrap();
        while scene.json(&format!("check {arguments} --memory-limit {limit}"))["runs"][0]["streamed"] == false {
            limit -= 20_000;
        }
        let streamed = scene.json(&format!("eval {arguments} --memory-limit {limit}"));
        let loss = |found: &serde_json::Value| found["splits"]["val"]["loss"].as_f64().unwrap();
        assert!((loss(&streamed) - loss(&whole)).abs() < 1e-7, "{name}");
        assert_eq!(streamed["samples"], whole["samples"], "{name}");
    }
    scene.run("eval @hf-llama --memory-limit 1MiB").refused(1, &["one layer at a time", "--memory-limit"]);
}

#[test]
fn torchtitans_names_and_rotary_order_give_the_same_loss() {
    let scene = Scene::new();
    copy(example(88).join("model.safetensors"), scene.path("titan.safetensors"));
    let config = read_json(example(88).join("config.json"));
    let head_width = config["head_dim"].as_u64().unwrap() as usize;
    let names = "model.=|embed_tokens=tok_embeddings|self_attn.o_proj=attention.wo|self_attn.q_proj=attention.qkv_linear.wq|\
                 self_attn.k_proj=attention.qkv_linear.wk|self_attn.v_proj=attention.qkv_linear.wv|mlp.gate_proj=feed_forward.w1|\
                 mlp.down_proj=feed_forward.w2|mlp.up_proj=feed_forward.w3|input_layernorm=attention_norm|post_attention_layernorm=ffn_norm";
    edit_tensors(scene.path("titan.safetensors"), |tensors| {
        for (name, _, shape, data) in tensors {
            // transformers has each head's even rows first, and then its odd ones.
            if name.contains("q_proj") || name.contains("k_proj") {
                let rows: Vec<_> = data.chunks(data.len() / shape[0]).collect();
                let source = |row: usize| row - row % head_width + row % head_width / 2 + row % 2 * head_width / 2;
                *data = (0..shape[0]).flat_map(|row| rows[source(row)].to_vec()).collect();
            }
            *name = names
                .split('|')
                .filter_map(|pair| pair.split_once('='))
                .fold(name.clone(), |name, (from, to)| name.replace(from, to));
        }
    });
    let found = Finished::of(
        scene.command("eval titan.safetensors --val val.jsonl --prompts none --json --model-config").arg(example(88)),
    )
    .ok()
    .json();
    assert_close(&found["splits"]["val"]["loss"], expected(88, "val_loss"));
}
