//! Runs that are not trained on cross-entropy: preference pairs, and losses that say nothing of a run.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

const PAIRS: &str = "--val pairs.jsonl --prompts none --device cpu";
const EXAMPLE_STEPS: [u64; 4] = [44, 88, 132, 176];

fn each<'a>(run: &'a Value, key: &str) -> Vec<&'a Value> {
    run["checkpoints"].as_array().unwrap().iter().map(|one| &one[key]).collect()
}

fn preference(run: &Value, step: u64) -> &Value {
    &at(run, step)["splits"]["val"]["preference"]
}

#[track_caller]
fn assert_figures(found: &Value, expected: &Value) {
    for key in ["loss", "accuracy", "reward_margin"] {
        assert_close(&found[key], expected[key].as_f64().unwrap());
    }
}

/// What `DPOTrainer` evaluates the fixtures' adapter to, under the arguments with this name.
fn by_trl(arguments: &str) -> Value {
    read_json(fixture("preference/expected.json"))[arguments].take()
}

/// With the fixtures' pairs, and the base of their adapter.
fn paired_scene() -> Scene {
    let scene = Scene::new();
    copy(fixture("preference/val.jsonl"), scene.path("pairs.jsonl"));
    copy(fixture("hf-qwen3"), scene.path("hf-qwen3"));
    scene
}

fn save_arguments(scene: &Scene, step: u64, name: &str) {
    copy(fixture(&format!("preference/{name}.bin")), scene.path(format!("out/checkpoint-{step}/training_args.bin")));
}

/// Saves a fixture as a checkpoint of DPO. `strength` scales what an adapter adds to its base.
fn save_tuned(scene: &Scene, model: &str, step: u64, strength: f32) {
    let folder = scene.path(format!("out/checkpoint-{step}"));
    copy(fixture(model), &folder);
    let (file, scaled) = if model == "hf-lora" { ("adapter_model", "lora_B") } else { ("model", "model.norm") };
    edit_tensors(folder.join(format!("{file}.safetensors")), |tensors| {
        for (.., data) in tensors.iter_mut().filter(|(name, ..)| name.contains(scaled)) {
            for value in data.as_chunks_mut().0 {
                *value = (f32::from_le_bytes(*value) * strength).to_le_bytes();
            }
        }
    });
    save_arguments(scene, step, "sigmoid");
    let log: Vec<_> = (1..=step).map(|step| json!({"step": step, "loss": 0.7 / step as f64})).collect();
    let state = json!({"global_step": step, "max_steps": 100, "log_history": log});
    fs::write(folder.join("trainer_state.json"), state.to_string()).unwrap();
}

#[test]
fn a_preference_loss_is_the_trainers_own_or_is_withheld_by_name() {
    let scene = paired_scene();
    save_tuned(&scene, "hf-lora", 1, 1.0);
    let eval = || scene.json(&format!("eval out {PAIRS}"));
    let chosen = eval()["splits"]["val"]["loss"].as_f64().unwrap();
    for arguments in ["sigmoid", "mixed"] {
        save_arguments(&scene, 1, arguments);
        assert_figures(&eval()["splits"]["val"]["preference"], &by_trl(arguments));
    }
    assert_has(scene.run(&format!("eval out {PAIRS}")).ok().stdout, "reward margin");

    save_arguments(&scene, 1, "aot");
    let unmatched = eval();
    assert_eq!(unmatched["splits"]["val"]["preference"], Value::Null);
    assert_close(&unmatched["splits"]["val"]["loss"], chosen);
    assert_has(unmatched["notes"].to_string(), "aot");

    // Rewards are in proportion to beta, which was 0.7.
    fs::remove_file(scene.path("out/checkpoint-1/training_args.bin")).unwrap();
    let unrecorded = eval();
    let margin = by_trl("sigmoid")["reward_margin"].as_f64().unwrap() / 7.0;
    assert_close(&unrecorded["splits"]["val"]["preference"]["reward_margin"], margin);
    assert_has(unrecorded["notes"].to_string(), "records no DPO settings, a beta of 0.1");

    scene.run(&format!("eval out {PAIRS} --reference nowhere")).refused(1, &["the reference nowhere"]);
    scene.run(&format!("eval out {PAIRS} --reference @hf-llama")).refused(1, &["hf-llama has another tokenizer"]);
    assert_has(scene.run(&format!("check out {PAIRS}")).ok().stdout, "Preference pairs are scored against");
}

#[test]
fn the_preference_loss_decides_and_is_shown_everywhere() {
    let scene = paired_scene();
    for (step, strength) in [(1, 1.0), (2, 2.0), (3, 3.0), (4, 4.0)] {
        save_tuned(&scene, "hf-lora", step, strength);
    }
    scene.write(
        "watch.yaml",
        "{tensorboard: true, on_verdict: {states: [val_rising], command: [sh, -c, 'env > fired']}}",
    );
    let run = scene.once(&format!("out {PAIRS} --config watch.yaml"));
    assert_figures(preference(&run, 0), &json!({"loss": std::f64::consts::LN_2, "accuracy": 0, "reward_margin": 0}));
    assert_figures(preference(&run, 1), &by_trl("sigmoid"));
    assert_eq!((&run["verdict"], &run["best_step"]), (&json!("val_rising"), &json!(0)), "{run}");
    assert_has(run["reason"].to_string(), "validation preference loss is");
    assert_eq!(preference(&scene.status(), 1), preference(&run, 1));

    let fired = wait_for("the hook", || fs::read_to_string(scene.path("fired")).ok().filter(|env| env.ends_with('\n')));
    assert_has(&fired, &format!("STEPWATCH_VAL_LOSS={}\n", preference(&run, 4)["loss"]));
    assert_has(&fired, &format!("STEPWATCH_PREFERENCE={}\n", preference(&run, 4)));
    let loss = preference(&run, 1)["loss"].as_f64().unwrap();
    assert_has(scene.run("status").ok().stdout, &format!("{loss:.4}"));
    let table = scene.run("status --csv").ok().stdout;
    assert_has(&table, ",val_preference_loss,val_preference_accuracy,val_preference_reward_margin\n");
    assert_has(&table, &format!(",{loss},0.5,"));
    assert_eq!(scene.count(&format!("curve WHERE abs(preference_loss - {loss}) < 1e-9")), 1);
    let events = fs::read(&stepwatch::files::children(&scene.path("state/tensorboard/out"))[0]).unwrap();
    assert_has(String::from_utf8_lossy(&events), "preference_accuracy/val");

    let compared = scene.json("compare out@0 out@1");
    assert_figures(&compared["b"]["preference"], &by_trl("sigmoid"));
    assert_close(&compared["preference"]["difference"], loss - std::f64::consts::LN_2);
    assert_has(scene.run("compare out@4 out@0").ok().stdout, "out@0 is better than out@4");

    let daemon = scene.watch(&format!("out {PAIRS}"));
    let latest = wait_for("the metric", || daemon.metric(r#"preference_loss{run="out",split="val"}"#));
    assert_close(&preference(&run, 4)["loss"], latest);
    assert_eq!(daemon.metric(r#"deciding_loss_nats{run="out"}"#), Some(latest));
}

#[test]
fn a_reference_is_scored_once_and_another_reference_or_beta_starts_a_new_curve() {
    let scene = paired_scene();
    copy(fixture("hf-qwen3"), scene.path("start"));
    let against = |name: &str| scene.once(&format!("out {PAIRS} --reference {}", scene.path(name).display()));
    save_tuned(&scene, "hf-lora", 1, 2.0);
    against("start");
    fs::remove_dir_all(scene.path("start")).unwrap();
    save_tuned(&scene, "hf-lora", 2, 1.0);
    assert_figures(preference(&against("start"), 2), &by_trl("sigmoid"));

    save_tuned(&scene, "hf-lora", 3, 0.5);
    save_arguments(&scene, 3, "mixed");
    let run = against("start");
    assert!(preference(&run, 2).is_null() && preference(&run, 3).is_object(), "{run}");
    assert_has(run["notes"].to_string(), "another reference, beta");

    // An adapter may be the reference, and has no margin over itself.
    copy(scene.path("out/checkpoint-3"), scene.path("other"));
    assert_close(&preference(&against("other"), 3)["reward_margin"], 0.0);
    scene.run("forget out --yes").ok();
    assert_eq!(scene.count("reference_scores"), 0);
}

#[test]
fn a_reference_that_was_named_by_a_relative_path_may_be_deleted() {
    let scene = paired_scene();
    save_tuned(&scene, "hf-qwen3", 1, 2.0);
    let watch = || scene.once(&format!("out {PAIRS} --reference hf-qwen3"));
    let before = watch();
    fs::remove_dir_all(scene.path("hf-qwen3")).unwrap();
    assert_figures(preference(&watch(), 1), preference(&before, 1));
}

#[test]
fn a_full_fine_tune_raises_no_alert_until_its_reference_is_known() {
    let scene = paired_scene();
    (1..=5).for_each(|step| save_tuned(&scene, "hf-qwen3", step, step as f32));
    let run = scene.once(&format!("out {PAIRS}"));
    let chosen = |step| at(&run, step)["splits"]["val"]["loss"].as_f64().unwrap();
    assert!(chosen(5) > 2.0 * chosen(1) && preference(&run, 5).is_null(), "{run}");
    assert_eq!((each(&run, "verdict"), &run["best_step"]), (vec![&json!("unknown"); 5], &Value::Null));
    assert_has(run["reason"].to_string(), "give `reference`");

    let given = scene.json(&format!("eval out {PAIRS} --reference hf-qwen3"))["splits"]["val"].take();
    assert_close(&given["loss"], chosen(5));
    copy(fixture("hf-qwen3"), scene.path("hub/models--some--start/snapshots/main"));
    scene.write("out/README.md", "---\nbase_model: some/start\nlibrary_name: transformers\n---\n");
    let mut eval = scene.command(&format!("eval out {PAIRS} --json"));
    let named = Finished::of(eval.env("HF_HUB_CACHE", scene.path("hub"))).ok().json();
    assert_figures(&named["splits"]["val"]["preference"], &given["preference"]);
}

#[test]
fn pairs_are_scored_in_stages_and_come_to_the_same_whole() {
    let scene = paired_scene();
    let rows = fs::read_to_string(scene.path("pairs.jsonl")).unwrap();
    let numbered = |number: usize| rows.replace("Who carried", &format!("{number}. Who carried"));
    scene.write("pairs.jsonl", (0..24).map(numbered).collect::<String>());
    scene.write("many.txt", (0..500).map(|number| format!("Mina counted {number}\n")).collect::<String>());
    save_tuned(&scene, "hf-lora", 1, 1.0);
    let mut daemon =
        scene.watch("out --val pairs.jsonl --device cpu --prompts many.txt --max-new-tokens 4000 --ignore-eos");
    let part = scene.wait_for_first_stages(&[0, 1]);
    daemon.stop();
    assert!(at(&part, 1)["splits"]["val"]["share"].as_f64().unwrap() < 0.1, "{part}");
    assert_has(part["reason"].to_string(), "preference loss");

    let (whole, alone) = (scene.once(&format!("out {PAIRS}")), scene.json(&format!("eval out {PAIRS}")));
    assert_figures(preference(&whole, 1), &alone["splits"]["val"]["preference"]);
    let [early, margin] = ["loss", "loss_margin"].map(|key| preference(&part, 1)[key].as_f64().unwrap());
    assert!((early - preference(&whole, 1)["loss"].as_f64().unwrap()).abs() < 2.0 * margin, "{part}");
}

/// The example overfits, by our losses and by its log, under an objective of which that says nothing.
#[test]
fn under_another_objective_only_a_loss_that_is_not_finite_alerts() {
    for (arguments, name, best) in [("grpo", "GRPO", None), ("sigmoid", "DPO", None), ("dft", "DFT", Some(88))] {
        let scene = Scene::with_steps(&EXAMPLE_STEPS);
        EXAMPLE_STEPS.iter().for_each(|&step| save_arguments(&scene, step, arguments));
        scene.write("watch.yaml", "on_verdict: {command: [touch, fired]}");
        let run = scene.once(&format!("{SCORING} --config watch.yaml"));
        assert_scored_as(&run, 176, 176);
        assert_eq!((each(&run, "verdict"), run["best_step"].as_u64()), (vec![&json!("unknown"); 4], best));
        for judged in [run, scene.once("out --prompts none --config watch.yaml"), scene.json("verdict out")] {
            assert_eq!(judged["verdict"], "unknown");
            assert_has(judged["reason"].to_string(), &format!("{name}, which is not a language-model loss"));
        }
        assert!(!scene.path("fired").exists());

        scene.save(198, 198);
        save_arguments(&scene, 198, arguments);
        edit_tensors(scene.path("out/checkpoint-198/model.safetensors"), |tensors| tensors[0].3.fill(0xff));
        assert_eq!(scene.once(SCORING)["verdict"], "diverged");
    }
}

#[test]
fn a_log_shows_its_objective_by_its_keys_or_by_a_negative_loss() {
    let scene = Scene::new();
    let judged = scene.json("verdict @logs/grpo.json");
    assert_eq!((each(&judged, "verdict"), &judged["best_step"]), (vec![&json!("unknown"); 8], &Value::Null));
    assert_has(judged["reason"].to_string(), "decide by the trainer's reward");

    let curve = [(10, 3.0, 3.1), (20, 2.0, 2.5), (30, 1.5, 2.4), (40, 1.2, 2.45), (50, 1.0, 2.5)];
    for (keys, offset, reason) in [
        ("entropy mean_token_accuracy aux_loss", 0.0, "above its best"),
        ("entropy", -2.0, "goes below zero"),
        ("objective/kl rewards/accuracies", 0.0, "a reward"),
        ("rewards/length/mean", 0.0, "a reward"),
        ("rewards/chosen rewards/accuracies", 0.0, "DPO"),
        ("rewards/chosen kl", 0.0, "KTO"),
        ("rewards/chosen nll_loss log_odds_ratio", 0.0, "ORPO"),
        ("rewards/chosen nll_loss", 0.0, "a likelihood term"),
        ("accuracy margin mean_reward", 0.0, "a reward model"),
        ("teacher/0/jsd", 0.0, "distillation"),
    ] {
        let (mut log, mut table) = (Vec::new(), format!("step,loss,eval/loss,{}\n", keys.replace(' ', ",")));
        for (step, train, val) in curve {
            let mut row = json!({"step": step, "loss": train + offset});
            keys.split(' ').for_each(|key| row[key] = 1.into());
            // A metric of the user's own changes nothing.
            log.extend([row, json!({"step": step, "eval_loss": val, "eval_reward": 1})]);
            table += &format!("{step},{},{val}\n", train + offset);
        }
        scene.write("state.json", json!({"log_history": log}).to_string());
        scene.write("log.csv", table);
        for judged in ["verdict state.json", "verdict log.csv"].map(|line| scene.json(line)) {
            assert_has(judged["reason"].to_string(), reason);
            assert_eq!(judged["verdict"] == "unknown", reason != "above its best", "{keys}");
        }
    }
}

#[test]
fn a_loss_of_another_kind_is_no_check_on_ours() {
    let scene = Scene::with_steps(&[88]);
    for (key, is_checked) in [("entropy", true), ("rewards/margins", false)] {
        edit_json(scene.path("out/checkpoint-88/trainer_state.json"), |state| {
            state["log_history"] = json!([{"step": 88, "loss": 0.41, key: 0.7}, {"step": 88, "eval_loss": 0.41}]);
        });
        let watched = scene.once(&format!("{SCORING} --state state-{is_checked}"));
        for found in [watched, scene.json(&format!("eval {SCORING}"))] {
            assert_eq!(found["notes"].to_string().contains("Check the setup"), is_checked, "{found}");
        }
    }
}

#[test]
fn an_evaluation_that_was_never_finite_is_no_divergence_while_training_is_sound() {
    let scene = Scene::with_steps(&[22]);
    let log = fs::read_to_string(fixture("logs/nan-evaluation.json")).unwrap();
    scene.write("out/checkpoint-22/trainer_state.json", log.replace("\"global_step\": 60", "\"global_step\": 22"));
    for judged in [scene.json("verdict @logs/nan-evaluation.json"), scene.once("out --prompts none")] {
        assert!(each(&judged, "verdict").iter().all(|verdict| *verdict == "unknown"), "{judged}");
        assert_eq!(judged["reason"], "the trainer's validation loss has never been finite, so give --val");
    }
    for lost in [log.replace("1.1684", "NaN"), log.replace("1.1684", "0.0"), log.replacen("NaN", "2.1", 1)] {
        scene.write("lost.json", lost);
        assert_eq!(scene.json("verdict lost.json")["verdict"], "diverged");
    }
}

#[test]
fn a_part_of_a_loss_is_never_taken_for_the_validation_loss() {
    let scene = Scene::new();
    // In each the first set's loss is `%`. The Trainer sorts a row's keys, so a part often comes first.
    for keys in [
        "eval_code_aux_loss %eval_code_loss eval_code_runtime; eval_math_aux_loss eval_math_loss eval_math_runtime",
        "eval_code_aux_loss eval_code_extra_loss %eval_code_loss",
        "eval_aux_loss %eval_code_loss",
        "eval_aux_loss eval_code_z_loss; %eval_code_loss",
        "eval_aux_aux_loss %eval_aux_loss eval_aux_runtime",
        "eval_aux_loss %eval_loss",
    ] {
        let mut log = Vec::new();
        for (step, loss) in [(10, 3.0), (20, 2.0), (30, 2.5)] {
            for keys in keys.split("; ") {
                let mut row = json!({"step": step});
                for key in keys.split(' ') {
                    row[key.trim_start_matches('%')] =
                        if key.starts_with('%') { loss } else { 1.0 / f64::from(step) }.into();
                }
                log.push(row);
            }
        }
        scene.write("state.json", json!({"log_history": log}).to_string());
        assert_eq!(each(&scene.json("verdict state.json"), "val_loss"), [3.0, 2.0, 2.5], "{keys}");
    }
}

#[test]
fn a_long_log_is_read_in_little_memory() {
    let scene = Scene::new();
    let figures: String = (0..20).map(|number| format!(r#""figure_{number}": 0.5, "#)).collect();
    let rows: String = (1..=40_000).map(|step| format!(r#"{{{figures}"loss": 2.0, "step": {step}}}, "#)).collect();
    scene.write("state.json", format!(r#"{{"log_history": [{rows}{{"eval_loss": 2.5, "step": 40000}}]}}"#));
    // Parsed whole, these rows take over 150 MiB.
    scene.shell(&format!("ulimit -d 65536 && {BINARY} verdict state.json --json > judged.json"));
    assert_eq!(read_json(scene.path("judged.json"))["best_step"], 40_000);
}

/// Trains with TRL, and watches the run under these flags.
fn trained(action: &str, flags: &str) -> Value {
    let scene = Scene::new();
    python("objectives.py", &[action.as_ref(), scene.path("").as_ref()]);
    let run = scene.once(&format!("out {flags}"));
    let is_calm = |verdict: &&Value| !["diverged", "overfitting", "val_rising"].contains(&verdict.as_str().unwrap());
    assert!(each(&run, "verdict").iter().all(is_calm) && !run["notes"].to_string().contains("Check the"), "{run}");
    run
}

#[track_caller]
fn assert_matches_eval_loss(run: &Value, steps: &[u64]) {
    for &step in steps {
        let [ours, theirs] = [&preference(run, step)["loss"], &at(run, step)["trainer"]["val_loss"]].map(Value::as_f64);
        println!("step {step}: {ours:?} and {theirs:?}");
        assert!((ours.unwrap() - theirs.unwrap()).abs() < 1e-3, "step {step}: {run}");
    }
    assert_eq!(run["best_step"].as_u64(), steps.last().copied());
}

#[test]
#[ignore = "needs TRL"]
fn a_real_dpo_run_of_an_adapter_matches_its_eval_loss() {
    assert_matches_eval_loss(&trained("lora", "--val val.jsonl"), &[4, 8, 12, 16, 20, 24]);
}

#[test]
#[ignore = "needs TRL"]
fn a_real_dpo_run_of_a_trained_adapter_is_scored_against_its_frozen_copy() {
    assert_matches_eval_loss(&trained("continued", "--val val.jsonl --base base"), &[4, 8]);
}

#[test]
#[ignore = "needs TRL"]
fn a_real_dpo_run_of_a_whole_model_matches_its_eval_loss() {
    assert_matches_eval_loss(&trained("full", "--val val.jsonl --reference base"), &[4, 8, 12, 16, 20, 24]);
}

#[test]
#[ignore = "needs TRL"]
fn a_real_grpo_run_raises_no_alert() {
    let run = trained("grpo", "--val val.jsonl");
    assert_has(run["reason"].to_string(), "GRPO, which is not a language-model loss");
    assert_eq!(states(&run).iter().filter(|(_, state)| state == "evaluated").count(), 8);
}

#[test]
#[ignore = "needs TRL"]
fn every_kind_of_dpo_loss_is_that_of_trl() {
    let scene = Scene::new();
    let variants = python("objectives.py", &["variants".as_ref(), scene.path("").as_ref()]);
    assert_eq!(variants.len(), 20);
    for expected in variants.iter().filter(|expected| expected["variant"] != "aot") {
        let name = expected["variant"].as_str().unwrap();
        let found = scene.json(&format!("eval {name} --val val.jsonl --base base --prompts none"));
        println!("{name}: {} and {expected}", found["splits"]["val"]["preference"]);
        assert_figures(&found["splits"]["val"]["preference"], expected);
    }
}
