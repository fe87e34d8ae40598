//! The one-off commands, and what they say about bad input.

use std::fs;

use serde_json::json;

use crate::support::*;

#[test]
fn the_example_config_reports_overfitting_at_the_right_step() {
    let scene = Scene::new();
    let run =
        Finished::of(scene.command("watch --once --json --config").arg(repo("watch.yaml.example"))).ok().json()["runs"]
            [0]
        .take();
    assert_eq!(
        (&run["verdict"], &run["best_step"], &run["finished"]),
        (&json!("overfitting"), &json!(88), &json!(true))
    );
    // From PyTorch's losses: 3.1287 / 2.5952 and 0.0526 / 0.6540.
    assert_eq!(run["reason"], "validation loss is 21% above its best at step 88, while training loss fell 92%");
    for step in (22..=220).step_by(22) {
        assert_scored_as(&run, step, step);
        assert_close(&at(&run, step)["splits"]["val"]["bpb"], expected(step, "val_bpb"));
        assert_close(&at(&run, step)["splits"]["train"]["loss"], expected(step, "train_loss"));
    }
    let verdicts: Vec<_> =
        [22, 44, 66, 88, 110, 132].iter().map(|&step| at(&run, step)["verdict"].as_str().unwrap()).collect();
    assert_eq!(verdicts, ["too_early", "too_early", "improving", "improving", "above_best", "overfitting"]);
    assert_eq!((scene.count("curve"), scene.count("sheet")), (20, 70));

    assert_has(scene.run("status").ok().stdout, "2.5952 ±");
    let samples = scene.json("samples");
    assert_eq!(samples["steps"], json!([22, 88, 220]));
    let wanted = &read_json(fixture("overfit.expected.json"))["generation"]["prompts"][0];
    assert!(
        samples["prompts"][0]["samples"][1]["text"]
            .as_str()
            .unwrap()
            .starts_with(wanted["continuation_text"].as_str().unwrap())
    );
    assert_has(scene.run("samples run --steps 88,110").ok().stdout, "step 88 (best)");
    scene.run("samples run --steps 90").refused(1, &["no step 90", "88"]);
    scene.run("status other").refused(1, &["no run named other", "run"]);
}

#[test]
fn without_data_the_trainers_log_stands_in_and_that_is_said() {
    let scene = Scene::with_steps(&[66, 88, 110, 132, 154]);
    let run = scene.once("out --val val.jsonl --prompts none");
    assert_eq!(run["verdict"], "overfitting");
    assert_has(run["reason"].to_string(), "with no --train, the trainer's logged training loss stands in");

    let run = scene.once("out --state other --max-new-tokens 4");
    assert_eq!(
        (&run["verdict"], &run["best_step"], &at(&run, 88)["splits"]),
        (&json!("overfitting"), &json!(88), &json!({}))
    );
    assert_has(run["reason"].to_string(), "with no --val");
    assert_eq!(scene.json("samples --state other")["prompts"].as_array().unwrap().len(), 20);
}

#[test]
fn named_sets_each_have_a_curve_and_the_first_decides() {
    let scene = Scene::with_steps(&[66, 88, 110, 132]);
    scene.write(
        "conf/watch.yaml",
        "prompts: none\nruns:\n  - dir: ../o*t\n    val: {seen: ../train.jsonl, held: ../val.jsonl}\n",
    );
    let run = scene.once("--config conf/watch.yaml");
    assert_eq!((&run["verdict"], &run["best_step"]), (&json!("improving"), &json!(132)));
    assert_close(&at(&run, 88)["splits"]["held"]["loss"], expected(88, "val_loss"));
    let run = scene.once("--config conf/watch.yaml --val held=val.jsonl --val seen=train.jsonl");
    assert_eq!((&run["best_step"], scene.count("losses")), (&json!(88), 8));
}

#[test]
fn runs_with_the_same_last_name_are_told_apart() {
    let scene = Scene::new();
    ["a/out", "b/out", "c/own"].iter().for_each(|run| scene.save_in(run, 22, 22));
    let status = scene.json("watch */o* --once --prompts none");
    assert_eq!(
        status["runs"].as_array().unwrap().iter().map(|run| &run["name"]).collect::<Vec<_>>(),
        ["a/out", "b/out", "own"]
    );
}

#[test]
fn nanogpt_and_nanochat_find_their_own_data() {
    let scene = Scene::new();
    let run = scene.once("@nanogpt-char --prompts none");
    assert_eq!(
        at(&run, 500)["splits"]["val"]["tokens"],
        fs::metadata(fixture("nanogpt-char/data/val.bin")).unwrap().len() / 2
    );
    assert!(at(&run, 500)["splits"]["train"]["loss"].is_number() && run["finished"] == true);

    let run = scene.once("@nanochat-head --prompts none");
    assert_eq!(run["name"], "d4");
    assert_close(
        &at(&run, 200)["splits"]["val"]["loss"],
        read_json(fixture("nanochat-head/expected.json"))["totals"]["loss"].as_f64().unwrap(),
    );
    assert_has(scene.run("check @nanochat-2025-10").ok().stdout, "--save-every");
}

#[test]
fn a_prompt_that_cannot_be_encoded_is_skipped_and_the_rest_run() {
    let scene = Scene::new();
    scene.write("p.yaml", "- {id: han, prompt: 北京}\n- {id: ok, prompt: The baker, expected: the}\n");
    // 10 + 100 tokens is more than this model has positions for, so its window slides.
    let samples = &scene.json("eval @nanogpt-char/ckpt.pt --prompts p.yaml --max-new-tokens 100")["samples"];
    assert_has(samples[0]["skipped"].to_string(), "北");
    assert_eq!((samples[1]["token_ids"].as_array().unwrap().len(), &samples[1]["passed"]), (100, &json!(true)));
}

#[test]
fn sampling_is_seeded_and_never_picks_a_padding_row() {
    let scene = Scene::new();
    let draw =
        |more: &str| scene.json(&format!("eval @hf-qwen2 --temperature 50 --ignore-eos {more}"))["samples"].take();
    let first = draw("--seed 1");
    assert!(first == draw("--seed 1 --threads 1") && first != draw("--seed 2"));
    // The model has 512 rows for 500 tokens. 1,280 nearly uniform draws would meet some 30 of the spare ones.
    let ids: Vec<_> = first
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|sample| sample["token_ids"].as_array().unwrap())
        .map(|id| id.as_u64().unwrap())
        .collect();
    assert_eq!(ids.len(), 1280);
    assert!((480..500).contains(ids.iter().max().unwrap()));

    scene.write("one.txt", "3 + 4 =");
    assert_eq!(
        draw("--seed 1 --prompts one.txt")[0]["token_ids"],
        first[8]["token_ids"],
        "a prompt does not depend on its sheet"
    );
}

#[test]
fn generation_ends_at_the_stop_token_and_leaves_it_out() {
    let scene = Scene::new();
    copy(fixture("hf-llama"), scene.path("model"));
    let wanted = read_json(fixture("hf-llama/expected.json"))["generation"]["prompts"][0]["continuation_ids"].take();
    edit_json(scene.path("model/generation_config.json"), |config| config["eos_token_id"] = json!([511, wanted[3]]));
    let sample = &scene.json("eval model --prompts @prompts.txt")["samples"][0];
    assert_eq!((&sample["token_ids"], &sample["stopped"]), (&json!(wanted.as_array().unwrap()[..3]), &json!(true)));
}

#[test]
fn the_tokenizer_is_sought_in_the_checkpoint_the_run_and_then_the_flag() {
    let scene = Scene::with_steps(&[88]);
    let shift = |from: &str, to: &str| {
        fs::create_dir_all(scene.path(to)).unwrap();
        for name in ["tokenizer.json", "tokenizer_config.json"] {
            fs::rename(scene.path(from).join(name), scene.path(to).join(name)).unwrap();
        }
    };
    let eval = "eval out/checkpoint-88 --val val.jsonl --prompts none";
    shift("out/checkpoint-88", "out");
    assert_close(&scene.json(eval)["splits"]["val"]["loss"], expected(88, "val_loss"));
    shift("out", "elsewhere");
    scene.run(eval).refused(1, &["checkpoint-88", "--tokenizer"]);
    assert_close(
        &scene.json(&format!("{eval} --tokenizer elsewhere"))["splits"]["val"]["loss"],
        expected(88, "val_loss"),
    );

    shift("elsewhere", "hub/models--some--name/snapshots/abc");
    scene.write("hub/models--some--name/refs/main", "abc");
    let cached = Finished::of(
        scene.command(&format!("{eval} --tokenizer some/name --json")).env("HF_HUB_CACHE", scene.path("hub")),
    );
    assert_close(&cached.ok().json()["splits"]["val"]["loss"], expected(88, "val_loss"));
}

#[test]
#[ignore = "needs the Hugging Face hub"]
fn a_tokenizer_is_downloaded_by_its_hub_name() {
    let scene = Scene::new();
    let gpt2 =
        stepwatch::hub::cached("openai-community/gpt2".as_ref(), None).expect("download openai-community/gpt2 first");
    copy(gpt2.join("config.json"), scene.path("model/config.json"));
    std::os::unix::fs::symlink(gpt2.join("model.safetensors"), scene.path("model/model.safetensors")).unwrap();
    let mut command = scene.command(
        "eval model --json --tokenizer openai-community/gpt2 --prompts @prompts.txt --max-new-tokens 24 --ignore-eos",
    );
    let found = Finished::of(command.env("HF_HUB_CACHE", scene.path("hub")).env("XDG_CACHE_HOME", scene.path("cache")))
        .ok()
        .json();
    assert_eq!(
        found["samples"][0]["token_ids"],
        read_json(fixture("gpt2-124m.expected.json"))["generation"]["prompts"][0]["continuation_ids"]
    );
}

#[test]
fn a_model_that_would_give_a_wrong_number_is_refused_by_name() {
    let refusal = |edit: &dyn Fn(&std::path::Path), parts: &[&str]| {
        let scene = Scene::new();
        copy(fixture("hf-qwen3"), scene.path("model"));
        edit(&scene.path("model"));
        scene.run("eval model --val val.jsonl").refused(1, parts);
    };
    let config = |key: &'static str, value: serde_json::Value| {
        move |model: &std::path::Path| edit_json(model.join("config.json"), |config| config[key] = value.clone())
    };
    refusal(&config("model_type", json!("mamba")), &["model_type is mamba", "scorer"]);
    refusal(&config("hidden_act", json!("xielu")), &["hidden_act"]);
    refusal(&config("rope_parameters", json!({"rope_type": "warp", "rope_theta": 1e4})), &["rope_type is warp"]);
    refusal(&config("quantization_config", json!({"bits": 4})), &["quantised"]);
    refusal(&config("num_hidden_layers", json!(1)), &["tensor layers.1."]);
    refusal(&config("intermediate_size", json!(70)), &["gate_proj", "[70, 32]"]);
    refusal(
        &|model| {
            edit_tensors(model.join("model.safetensors"), |tensors| {
                tensors.retain(|tensor| !tensor.0.ends_with("1.self_attn.k_norm.weight"))
            })
        },
        &["k_norm.weight is missing"],
    );
    refusal(&|model| fs::write(model.join("model.safetensors"), "not weights at all").unwrap(), &["model.safetensors"]);
}

#[test]
fn bad_input_gets_one_line_and_the_right_exit_code() {
    let scene = Scene::with_steps(&[22]);
    scene.write("typo.yaml", "device: cpu\nruns:\n  - dir: out\n    promts: none\n");
    scene.run("watch --config typo.yaml").refused(2, &["typo.yaml, line 4", "`promts`", "`prompts`"]);
    scene.write("value.yaml", "\ndevice: cuda\n");
    scene.run("watch out --config value.yaml").refused(2, &["line 2", "cuda", "gpu:N"]);
    scene.write("broken.jsonl", "{\"text\": \"fine\"}\n{\"text\": \"cut\n");
    scene.run("eval out --val broken.jsonl").refused(1, &["broken.jsonl", "line 2"]);
    scene.write("empty.jsonl", "\n");
    scene.run("watch out --val empty.jsonl").refused(1, &["empty.jsonl", "no text"]);
    scene.run("watch out --val absent.jsonl").refused(1, &["absent.jsonl"]);
    scene.run("watch absent --once").refused(1, &["absent"]);
    scene.run("watch").refused(2, &["no run"]);
    scene.run("watch out --state out/state").refused(2, &["inside the run folder"]);
    scene.run("eval @hf-gpt2 --context 65").refused(2, &["64"]);
    scene.run("eval @hf-gpt2 --max-new-tokens 0").refused(2, &["max_new_tokens"]);
    scene.run("status").refused(1, &["no results"]);
    assert_eq!(scene.run("eval").code, Some(2));
}

#[test]
fn a_failed_checkpoint_is_recorded_and_the_others_are_scored() {
    let scene = Scene::with_steps(&[22, 44, 66]);
    scene.write("out/checkpoint-44/model.safetensors", "truncated");
    let finished = scene.run("watch out --once --json --val val.jsonl --prompts none");
    let run = &finished.json()["runs"][0];
    assert_eq!(finished.code, Some(1));
    assert_eq!(states(run), [(22, "evaluated".into()), (44, "failed".into()), (66, "evaluated".into())]);
    assert_has(at(run, 44)["error"].to_string(), "checkpoint-44/model.safetensors");
    scene.save(44, 44);
    assert_scored_as(&scene.once("out --val val.jsonl --prompts none"), 44, 44);
}

#[test]
fn check_says_what_it_found_and_stores_nothing() {
    let scene = Scene::with_steps(&[22, 44]);
    let found = &scene.json("check out --val val.jsonl --device cpu")["runs"][0];
    assert_eq!(
        (&found["checkpoints"], &found["step"], &found["context"], &found["prompts"]),
        (&json!(2), &json!(44), &json!(64), &json!(20))
    );
    assert_eq!(found["tokens"], json!([["val", 3313]]));
    assert!(found["estimated_seconds"].as_f64().unwrap() > 0.0 && !scene.path("state").exists());
    assert_has(found["warnings"].to_string(), "no --train");
}

#[test]
fn with_no_vulkan_driver_auto_takes_the_cpu_and_gpu_is_refused() {
    let scene = Scene::with_steps(&[22]);
    let run = |device: &str| {
        Finished::of(
            scene
                .command(&format!("eval out --json --prompts none --device {device}"))
                .env("VK_DRIVER_FILES", "/nonexistent.json"),
        )
    };
    assert_eq!(run("auto").ok().json()["device"], "cpu");
    run("gpu").refused(1, &["no GPU", "--device cpu"]);
}

#[test]
fn a_crashing_gpu_driver_costs_one_attempt() {
    let scene = Scene::with_steps(&[22]);
    // A Vulkan library that kills whatever loads it. Rust links with cc, so it is there.
    scene.write("crash.c", "__attribute__((constructor)) void crash(void) { __builtin_trap(); }");
    Finished::of(
        std::process::Command::new("cc")
            .args(["-shared", "-fPIC", "-o", "libvulkan.so.1", "crash.c"])
            .current_dir(scene.path("")),
    )
    .ok();
    let folder = scene.path("");
    let daemon = scene.watch_with("out --val val.jsonl", &[("LD_LIBRARY_PATH", folder.as_os_str())]);
    let run = scene.wait_for_steps(&[22]);
    assert_scored_as(&run, 22, 22);
    assert_eq!(at(&run, 22)["device"], "cpu");
    assert_eq!(daemon.metric(r#"evaluation_failures_total{run="out",reason="other"}"#), Some(1.0));

    let eval = |device: &str| {
        Finished::of(
            scene.command(&format!("eval out --json --prompts none --device {device}")).env("LD_LIBRARY_PATH", &folder),
        )
    };
    assert_eq!(eval("auto").ok().json()["device"], "cpu");
    eval("gpu").refused(1, &["Vulkan driver", "SIGILL"]);
}
