//! Sharded checkpoints, checkpoints that lie further down, and folders that cannot be read.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::*;

/// The `fsdp` and `deepspeed` fixtures share a config, and have the tokenizer of `hf-qwen3`.
const TINY: &str = "--model-config @deepspeed/config.json --tokenizer @hf-qwen3";
const TEXT: &str = "--val val.jsonl --prompts none --precision f32";
const ROWS: &str = "--val @fsdp/rows.jsonl --prompts none --precision f32";

fn loss(result: &Value) -> &Value {
    &result["splits"]["val"]["loss"]
}

fn trainers_loss(checkpoint: &Path) -> f64 {
    let state = read_json(checkpoint.join("trainer_state.json"));
    state["log_history"].as_array().unwrap().iter().rev().find_map(|row| row["eval_loss"].as_f64()).unwrap()
}

fn deepspeeds_loss(stage: &str) -> f64 {
    read_json(fixture("deepspeed/expected.json"))[stage].as_f64().unwrap()
}

fn fixtures_loss(name: &str) -> f64 {
    read_json(fixture(name).join("expected.json"))["totals"]["loss"].as_f64().unwrap()
}

/// The example's model, without the Trainer's records.
fn save_model(scene: &Scene, from: u64, folder: &str) {
    for name in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
        copy(example(from).join(name), scene.path(folder).join(name));
    }
}

/// Checks that the kept best gives this loss by itself, once the trainer's folder is gone.
#[track_caller]
fn assert_best_outlives_the_run(scene: &Scene, data: &str, expected: f64) {
    fs::remove_dir_all(scene.path("out")).unwrap();
    assert_close(loss(&scene.json(&format!("eval state/kept/out/best {data}"))), expected);
}

#[test]
fn a_sharded_fsdp_checkpoint_gives_the_trainers_loss_and_is_kept_with_its_config() {
    let (scene, expected) = (Scene::new(), trainers_loss(&fixture("fsdp/full/checkpoint-2")));
    copy(fixture("fsdp/full"), scene.path("out"));
    scene.write("out/checkpoint-2/optimizer_0/__0_0.distcp", "never read");
    scene.run(&format!("eval out {ROWS} --tokenizer @hf-qwen3")).refused(1, &["--model-config"]);
    assert_close(loss(&scene.json(&format!("eval out/checkpoint-2 {ROWS} {TINY}"))), expected);
    assert_eq!(scene.json(&format!("check out {ROWS} {TINY}"))["runs"][0]["format"], "FSDP");

    // The next save has not ended.
    copy(fixture("fsdp/full/checkpoint-2/pytorch_model_fsdp_0"), scene.path("out/checkpoint-4/pytorch_model_fsdp_0"));
    fs::remove_file(scene.path("out/checkpoint-4/pytorch_model_fsdp_0/.metadata")).unwrap();
    let run = scene.once(&format!("out {ROWS} {TINY}"));
    assert_eq!(states(&run), [(2, "evaluated".into())]);
    assert_close(loss(at(&run, 2)), expected);
    assert!(!scene.path("state/kept/out/best/optimizer_0").exists());
    assert_best_outlives_the_run(&scene, ROWS, expected);
}

#[test]
fn a_missing_config_is_taken_from_the_run_or_from_the_model_that_it_names() {
    let expected = trainers_loss(&fixture("fsdp/full/checkpoint-2"));
    for (model, record, content, flags) in [
        ("out", "out/notes.txt", "", ""),
        ("start", "out/notes.txt", "", "--base start"),
        ("start", "out/args.json", r#"{"model_dir": "start"}"#, ""),
        ("org/start", "out/README.md", "---\nbase_model: org/start\ntags:\n- trl\n---\n", ""),
    ] {
        let scene = Scene::new();
        copy(fixture("fsdp/full"), scene.path("out"));
        scene.write(record, content);
        for file in ["deepspeed/config.json", "hf-qwen3/tokenizer.json", "hf-qwen3/tokenizer_config.json"] {
            copy(fixture(file), scene.path(model).join(fixture(file).file_name().unwrap()));
        }
        let run = scene.once(&format!("out {ROWS} {flags}"));
        assert_close(loss(at(&run, 2)), expected);
        assert_has(run["notes"].to_string(), &format!("{model}/config.json"));
        assert_best_outlives_the_run(&scene, ROWS, expected);
    }
}

#[test]
fn lora_under_fsdp_is_scored_once_its_config_is_there() {
    let (scene, expected) = (Scene::new(), trainers_loss(&fixture("fsdp/lora/checkpoint-2")));
    let flags = format!("{ROWS} --base @hf-qwen3");
    copy(fixture("fsdp/lora/checkpoint-2"), scene.path("out/checkpoint-2"));
    scene.run(&format!("eval out {flags}")).refused(1, &["adapter_config.json", "save_pretrained"]);
    copy(fixture("fsdp/lora/adapter_config.json"), scene.path("out/adapter_config.json"));
    let run = scene.once(&format!("out {flags}"));
    assert_close(loss(at(&run, 2)), expected);
    assert!((loss(at(&run, 0)).as_f64().unwrap() - expected).abs() > 1e-3, "the adapter must count");
    assert_best_outlives_the_run(&scene, &flags, expected);
}

#[test]
fn each_zero_stage_gives_the_loss_of_the_engines_own_weights() {
    for stage in ["stage-1", "stage-2", "stage-3"] {
        let scene = Scene::new();
        copy(fixture("deepspeed").join(stage), scene.path("out"));
        let found = scene.json(&format!("eval out {TEXT} {TINY}"));
        assert_eq!(found["step"], 2);
        assert_close(loss(&found), deepspeeds_loss(stage));
        assert_close(loss(at(&scene.once(&format!("out {TEXT} {TINY}")), 2)), deepspeeds_loss(stage));
        assert_best_outlives_the_run(&scene, TEXT, deepspeeds_loss(stage));
    }
}

#[test]
fn zero_shards_in_a_trainers_checkpoint_are_read_once_every_rank_has_saved() {
    let (scene, expected) = (Scene::new(), deepspeeds_loss("stage-3"));
    copy(fixture("deepspeed/stage-3"), scene.path("out/checkpoint-2"));
    // What the Trainer writes in place of weights that were not gathered.
    copy(example(22).join("model.safetensors"), scene.path("out/checkpoint-2/model.safetensors"));
    edit_tensors(scene.path("out/checkpoint-2/model.safetensors"), Vec::clear);
    let last = scene.path("out/checkpoint-2/global_step2/zero_pp_rank_2_mp_rank_00_optim_states.pt");
    let (whole, watch) = (fs::read(&last).unwrap(), format!("out {TEXT} {TINY}"));
    fs::remove_file(&last).unwrap();
    scene.run(&format!("eval {watch}")).refused(1, &["zero_pp_rank_2", "missing"]);
    assert_eq!(states(&scene.once(&watch)), []);
    fs::write(&last, &whole[..whole.len() / 2]).unwrap();
    assert_eq!(states(&scene.once(&watch)), []);

    fs::write(&last, whole).unwrap();
    scene.write("out/checkpoint-2/trainer_state.json", r#"{"global_step": 2}"#);
    assert_close(loss(at(&scene.once(&watch), 2)), expected);
    assert_best_outlives_the_run(&scene, TEXT, expected);
    assert!(scene.path("state/kept/out/best/latest").exists());
}

#[test]
fn a_model_that_deepspeed_split_in_another_way_is_refused() {
    let scene = Scene::new();
    copy(fixture("deepspeed/stage-2"), scene.path("out"));
    scene.write("out/global_step2/mp_rank_01_model_states.pt", "");
    scene.run(&format!("eval out {TINY}")).refused(1, &["mp_rank_01_model_states.pt", "save_pretrained"]);
}

#[test]
fn torchtunes_merged_weights_are_scored_and_kept_without_the_adapter_beside_them() {
    let scene = Scene::new();
    copy(fixture("hf-lora"), scene.path("out/step_10"));
    copy(fixture("hf-qwen3"), scene.path("out/step_10"));
    // With nothing to say that they are merged, the weights may be the base's.
    assert_close(loss(&scene.json(&format!("eval out {TEXT} --base @hf-qwen3"))), fixtures_loss("hf-lora"));

    scene.write("out/step_10/adapter_model.pt", "");
    scene.write("out/recipe_state/recipe_state.pt", "");
    let run = scene.once(&format!("out {TEXT}"));
    assert_eq!(states(&run), [(10, "evaluated".into())]);
    assert_best_outlives_the_run(&scene, TEXT, fixtures_loss("hf-qwen3"));
    assert!(!scene.path("state/kept/out/best/adapter_config.json").exists());
}

#[test]
fn an_adapter_may_hold_spare_copies_of_the_modules_that_it_replaces() {
    let (scene, mut embedding) = (Scene::new(), None);
    copy(fixture("hf-qwen3"), scene.path("base"));
    copy(fixture("hf-lora"), scene.path("adapter"));
    // The base loses its last rows, and the adapter brings the whole embedding and head as PEFT saves them.
    edit_json(scene.path("base/config.json"), |config| config["vocab_size"] = json!(499));
    edit_tensors(scene.path("base/model.safetensors"), |tensors| {
        let tensor = tensors.iter_mut().find(|tensor| tensor.0.ends_with("embed_tokens.weight")).unwrap();
        embedding = Some(tensor.clone());
        tensor.2[0] = 499;
        tensor.3.truncate(499 * tensor.2[1] * 4);
    });
    let (_, dtype, shape, values) = embedding.unwrap();
    edit_tensors(scene.path("adapter/adapter_model.safetensors"), |tensors| {
        for module in ["model.embed_tokens", "lm_head"] {
            for (copy, values) in
                [("", &values), (".modules_to_save", &values), (".original_module", &vec![1; values.len()])]
            {
                tensors.push((format!("base_model.model.{module}{copy}.weight"), dtype, shape.clone(), values.clone()));
            }
        }
    });
    assert_close(loss(&scene.json(&format!("eval adapter --base base {TEXT}"))), fixtures_loss("hf-lora"));
}

#[test]
#[ignore = "needs Python with transformers and peft"]
fn tokens_that_are_added_or_trained_in_any_of_pefts_ways_give_its_loss() {
    let scene = Scene::new();
    let rows = fs::read_to_string(scene.path("val.jsonl")).unwrap();
    scene.write("val.jsonl", rows.lines().take(3).collect::<Vec<_>>().join("\n"));
    let adapters = python("added_tokens.py", &[scene.path("").as_os_str()]);
    assert_eq!(adapters.len(), 28);
    for adapter in adapters {
        let found = scene.json(&format!("eval {} {TEXT}", adapter["folder"].as_str().unwrap()));
        assert_close(loss(&found), adapter["loss"].as_f64().unwrap());
    }
}

#[test]
fn runs_are_found_below_the_folder_that_is_given() {
    for inner in ["out/v0-20250301-101500", "out/run_1", "out/2025-03-01/10-15-00", "out/checkpoints/project/trial"] {
        let scene = Scene::new();
        scene.save_in(inner, 22, 22);
        scene.save_in(inner, 44, 44);
        // A final model does not make its run pass for a checkpoint.
        save_model(&scene, 44, inner);
        let run = scene.once(SCORING);
        assert!(run["path"].as_str().unwrap().ends_with(inner), "{run}");
        assert_scored_as(&run, 22, 22);
        assert_scored_as(&run, 44, 44);
        assert_close(loss(&scene.json(&format!("eval out {TEXT}"))), expected(44, "val_loss"));
    }
}

#[test]
fn a_run_that_appears_below_a_watched_folder_is_followed() {
    let scene = Scene::new();
    fs::create_dir(scene.path("out")).unwrap();
    let _daemon = scene.watch(SCORING);
    scene.save_in("out/v0-20250301-101500", 22, 22);
    let run = wait_for("the inner run", || {
        let runs = scene.json("status")["runs"].take();
        runs.as_array()?.iter().find(|run| at(run, 22)["splits"]["val"]["share"] == 1.0).cloned()
    });
    assert_scored_as(&run, 22, 22);
}

#[test]
fn a_model_is_found_within_its_steps_folder_and_kept_as_a_plain_one() {
    for inner in ["actor/huggingface", "hf_model", "policy/weights/model/consolidated"] {
        let scene = Scene::new();
        for step in [22, 44] {
            save_model(&scene, step, &format!("out/global_step_{step}/{inner}"));
            save_model(&scene, 220, &format!("out/global_step_{step}/critic/huggingface"));
            scene.write(&format!("out/global_step_{step}/actor/model_world_size_1_rank_0.pt"), "never read");
        }
        let found = scene.json(&format!("eval out/global_step_22 {TEXT}"));
        assert_eq!(found["step"], 22);
        assert_close(loss(&found), expected(22, "val_loss"));
        let run = scene.once(SCORING);
        assert_scored_as(&run, 22, 22);
        assert_scored_as(&run, 44, 44);
        assert!(scene.path("state/kept/out/best/model.safetensors").exists());
        assert_best_outlives_the_run(&scene, TEXT, expected(44, "val_loss"));
    }
}

#[test]
fn a_steps_folder_may_hold_one_file_but_not_two_models() {
    let scene = Scene::new();
    save_model(&scene, 22, "out/step_22");
    fs::rename(scene.path("out/step_22/model.safetensors"), scene.path("out/step_22/ckpt.safetensors")).unwrap();
    scene.write("out/step_22/optimizer.pt", "never read");
    assert_scored_as(&scene.once(SCORING), 22, 22);
    assert_best_outlives_the_run(&scene, TEXT, expected(22, "val_loss"));

    save_model(&scene, 22, "two/step_5/first");
    save_model(&scene, 44, "two/step_5/second");
    scene.run("eval two").refused(1, &["more than one model", "first, second"]);
}

#[test]
fn weights_that_cannot_be_read_are_named_with_the_way_forward() {
    for (file, advice) in [
        ("global_step_10/actor/model_world_size_2_rank_0.pt", "verl.model_merger"),
        ("0000100_adapters.safetensors", "mlx_lm.fuse"),
        ("step-000200/lit_model.pth", "convert_from_litgpt"),
        ("final/lit_model.pth.lora", "merge_lora"),
        ("model-q4.gguf", "the checkpoint that it was made from"),
        ("iter_0001000/mp_rank_00/model_optim_rng.pt", "transformers format"),
        ("checkpoints/1000/items/_METADATA", "Orbax"),
        ("checkpoint-5/pytorch_model_fsdp_rank0.bin", "SHARDED_STATE_DICT"),
        ("step1000/rank0.pt", "save_pretrained"),
        ("best.pth", "step-500.pt"),
    ] {
        let (scene, name) = (Scene::new(), file.rsplit('/').next().unwrap());
        scene.write(&format!("out/{file}"), "weights");
        for command in ["eval", "check"] {
            scene.run(&format!("{command} out")).refused(1, &[name, advice]);
        }
        assert_eq!(scene.run(&format!("watch --once {SCORING}")).code, Some(1), "{file}");
        let status = scene.run("status").ok().stdout.split_whitespace().collect::<Vec<_>>().join(" ");
        assert_has(&status, name);
        assert_has(&status, advice);
    }
}

#[test]
fn exports_and_predictions_beside_the_checkpoints_are_left_alone() {
    let scene = Scene::with_steps(&[22]);
    for file in ["model.gguf", "gguf-step-22/model.gguf", "eval_step_44/predictions.pt", "onnx/model.onnx"] {
        scene.write(&format!("out/{file}"), "not a checkpoint");
    }
    let run = scene.once(SCORING);
    assert_eq!((states(&run), &run["unsupported"]), (vec![(22, "evaluated".into())], &json!(false)));
}

#[test]
fn shards_alone_raise_the_metric_until_whole_weights_follow() {
    let scene = Scene::new();
    scene.write("out/global_step_22/actor/model_world_size_1_rank_0.pt", "weights");
    let daemon = scene.watch(SCORING);
    let wait_for_metric = |value| {
        wait_for("the metric", || (daemon.metric(r#"unsupported{run="out"}"#) == Some(value)).then_some(()));
    };
    wait_for_metric(1.0);
    daemon.wait_for_log("verl's per-rank shards");
    save_model(&scene, 22, "out/global_step_22/actor/huggingface");
    assert_scored_as(&scene.wait_for_steps(&[22]), 22, 22);
    wait_for_metric(0.0);
}

#[test]
fn a_save_that_has_only_begun_is_waited_for() {
    let scene = Scene::new();
    scene.write("out/checkpoint-44/.keep", "");
    assert_has(scene.run("check out").ok().stdout, "no checkpoint yet");
    scene.save(22, 22);
    scene.write("out/checkpoint-66/rng_state_1.pth", "");
    scene.write("out/checkpoint-88/pytorch_model_fsdp_0/.keep", "");
    scene.write("out/global_step_110/actor/model_world_size_1_rank_0.pt", "");
    scene.write("out/latest_checkpointed_iteration.txt", "22");
    assert_eq!(states(&scene.once(SCORING)), [(22, "evaluated".into())]);

    for file in
        ["train.bin", "val.pt", "step_0/logits.pt", "data/tokens.npz", "optimizer.pt", "logs/events.out.tfevents.1"]
    {
        scene.write(&format!("early/{file}"), "no weights");
    }
    assert_has(scene.run("check early").ok().stdout, "no checkpoint yet");
}

fn three_runs(second_data: &str) -> String {
    format!(
        "prompts: none\nthreads: 1\nruns:\n- {{dir: a, val: val.jsonl}}\n- {{dir: b, val: {second_data}}}\n\
         - {{dir: c, val: val.jsonl}}\n"
    )
}

#[test]
fn one_runs_bad_data_or_missing_folder_leaves_the_others_scored_once() {
    for data in ["missing.jsonl", "empty.jsonl", "broken.jsonl"] {
        let scene = Scene::new();
        ["a", "b"].iter().for_each(|run| scene.save_in(run, 22, 22));
        scene.write("empty.jsonl", "");
        scene.write("broken.jsonl", "{\"text\": ");
        scene.write("watch.yaml", three_runs(data) + "- {dir: 'none-*', val: val.jsonl}\n");
        let finished = scene.run("watch --once --config watch.yaml --json");
        assert_eq!(finished.code, Some(1));
        let runs = finished.json()["runs"].take();
        assert_scored_as(&runs[0], 22, 22);
        assert_has(runs[1]["error"].to_string(), data);

        let checked = scene.run("check --config watch.yaml --json");
        assert_eq!((checked.code, &checked.json()["runs"][0]["step"]), (Some(1), &json!(22)));
        scene.run(&format!("watch b --val {data} --listen 127.0.0.1:0")).refused(1, &[data]);
    }
}

#[test]
fn one_runs_bad_data_stops_neither_a_start_nor_a_reload() {
    let scene = Scene::new();
    scene.save_in("a", 22, 22);
    scene.save_other_experiment("b", 44, 44);
    scene.save_other_experiment("d", 66, 66);
    scene.write("watch.yaml", three_runs("missing.jsonl"));
    let daemon = scene.watch("--config watch.yaml");
    let wait_for_loss = |name: &str, step| {
        let run = wait_for(name, || {
            let run = scene.json("status")["runs"].as_array()?.iter().find(|run| run["name"] == name)?.clone();
            (at(&run, step)["splits"]["val"]["share"] == 1.0).then_some(run)
        });
        assert_scored_as(&run, step, step);
    };
    wait_for_loss("a", 22);
    daemon.wait_for_log("missing.jsonl");

    // The first run's new data is bad too, so it keeps its settings, and the new run is taken up.
    let config = three_runs("missing.jsonl").replacen("val.jsonl", "typo.jsonl", 1);
    scene.write("watch.yaml", config + "- {dir: d, val: val.jsonl}\n");
    daemon.signal(libc::SIGHUP);
    wait_for_loss("d", 66);
    daemon.wait_for_log("typo.jsonl");
    scene.save_in("a", 44, 44);
    wait_for_loss("a", 44);
}

#[test]
#[ignore = "needs Python with transformers and accelerate"]
fn a_real_fsdp_run_on_two_processes_gives_its_own_eval_loss_and_no_alert() {
    let scene = Scene::new();
    python("fsdp.py", &[scene.path("").as_os_str(), example(22).as_os_str()]);
    assert!(scene.path("out/checkpoint-6/pytorch_model_fsdp_0/__1_0.distcp").exists());
    let mut watch = scene.command("watch out --once --json --val rows.jsonl --precision f32 --model-config");
    let run = Finished::of(watch.arg(example(22))).ok().json()["runs"][0].take();
    for step in [2, 4, 6] {
        let theirs = trainers_loss(&scene.path(format!("out/checkpoint-{step}")));
        let ours = loss(at(&run, step)).as_f64().unwrap();
        println!("step {step}: {ours} against the Trainer's {theirs}");
        assert!((ours - theirs).abs() < 1e-3);
    }
    assert!(["improving", "plateau"].contains(&run["verdict"].as_str().unwrap()), "{run}");
    assert_eq!(run["alert_step"], Value::Null);
}
