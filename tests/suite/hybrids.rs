//! The configs that recurrent families were published with, and those that are refused.

use serde_json::{Value, json};

use crate::support::*;

const EVAL: &str = "eval model --val val.jsonl --prompts none --device cpu";

/// A copy of a fixture as `model`, with these keys set in its decoder's config.
fn with_keys(name: &str, keys: &Value) -> Scene {
    let scene = Scene::new();
    copy(fixture(name), scene.path("model"));
    edit_json(scene.path("model/config.json"), |config| {
        let decoder = if config["text_config"].is_object() { &mut config["text_config"] } else { config };
        decoder.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    });
    scene
}

fn assert_scored_as_fixture(scene: &Scene, line: &str, name: &str) {
    let expected = read_json(fixture(name).join("expected.json"))["totals"]["loss"].as_f64().unwrap();
    assert_close(&scene.json(line)["splits"]["val"]["loss"], expected);
}

#[test]
fn nemotron_is_read_as_it_was_published() {
    let keys = json!({
        "auto_map": {"AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM"},
        "layers_block_type": null, "hybrid_override_pattern": "ME*-M", "attention_head_dim": 16,
        "time_step_limit": [0.0, "BARE"], "rope_theta": 10_000, "partial_rotary_factor": 1.0,
    });
    let scene = with_keys("hf-nemotron-h", &keys);
    edit_json(scene.path("model/config.json"), |config| _ = config.as_object_mut().unwrap().remove("head_dim"));
    let text = std::fs::read_to_string(scene.path("model/config.json")).unwrap();
    scene.write("model/config.json", text.replace("\"BARE\"", "Infinity"));
    assert_scored_as_fixture(&scene, EVAL, "hf-nemotron-h");
}

#[test]
fn lfm3_asks_which_code_trained_it_only_where_the_two_differ() {
    let code = json!({"auto_map": {"AutoModelForCausalLM": "modeling_lfm3.Lfm3ForCausalLM"}});
    let scene = with_keys("hf-lfm3", &code);
    copy(scene.path("model/config.json"), scene.path("corrected.json"));
    edit_json(scene.path("model/config.json"), |config| {
        config["rope_parameters"]["full_attention"]["rope_type"] = json!("default");
    });
    scene.run(EVAL).refused(1, &["partial_rotary_factor", "trust_remote_code", "proportional", "--model-config"]);
    assert_scored_as_fixture(&scene, &format!("{EVAL} --model-config corrected.json"), "hf-lfm3");
}

#[test]
fn sizes_and_kinds_that_do_not_fit_are_refused_by_their_key() {
    for (name, key, value) in [
        ("hf-qwen3-5", "linear_num_value_heads", json!(3)),
        ("hf-qwen3-5", "linear_conv_kernel_dim", json!(0)),
        ("hf-qwen3-5", "layer_types", json!(["linear_attention"])),
        ("hf-qwen3-5", "layer_types", json!(["linear_attention", "linear_attention", "sliding_attention"])),
        ("hf-qwen3-5", "output_gate_type", json!("sigmoid")),
        ("hf-lfm2", "block_multiple_of", json!(0)),
        ("hf-lfm2", "layer_types", json!(["conv", "sliding_attention", "conv"])),
        ("hf-lfm3", "rope_parameters", json!({"rope_theta": 1000.0})),
        ("hf-nemotron-h", "n_groups", json!(3)),
        ("hf-nemotron-h", "layers_block_type", json!(["hybrid"])),
        ("hf-nemotron-h", "time_step_limit", json!([0.1])),
        ("hf-nemotron-h", "time_step_limit", json!([0.0, -1.0])),
        ("hf-granite4", "mamba_n_heads", json!(128)),
        ("hf-granite4", "residual_multiplier", json!("half")),
    ] {
        with_keys(name, &json!({key: value})).run(EVAL).refused(1, &[key]);
    }
}
