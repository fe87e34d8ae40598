//! A run is an experiment, and not a path.

use std::fs;

use serde_json::{Value, json};

use crate::keeping::{assert_keeps_88, kept_steps, replayed};
use crate::support::*;

fn steps(run: &Value) -> Vec<u64> {
    states(run).into_iter().map(|(step, _)| step).collect()
}

#[track_caller]
fn assert_is_the_replayed_run(scene: &Scene, run: &Value) {
    assert_keeps_88(scene, run);
    assert_eq!((steps(run), &run["verdict"]), (vec![22, 44, 66, 88, 110, 132, 154], &json!("overfitting")));
    steps(run).into_iter().for_each(|step| assert_scored_as(run, step, step));
}

fn named(scene: &Scene, name: &str) -> Value {
    scene.json(&format!("status {name}"))["runs"][0].take()
}

#[test]
fn a_new_experiment_in_the_folder_takes_its_name_and_the_old_one_can_be_watched_where_it_went() {
    let scene = replayed();
    scene.shell("mv out out-v1");
    scene.save_other_experiment("out", 66, 22);
    let run = scene.once(SCORING);
    assert_eq!((&run["name"], steps(&run), kept_steps(&run)), (&json!("out"), vec![22], vec![22]));
    assert_has(run["best_path"].to_string(), "kept/out/best");
    assert_is_the_replayed_run(&scene, &named(&scene, "out~1"));
    assert_has(scene.run("status out~1").ok().stdout, "out~1: overfitting (not watched)");

    assert_is_the_replayed_run(&scene, &scene.once("out-v1 --val val.jsonl --prompts none"));
    assert_eq!((scene.names(), scene.count("losses")), (vec!["out".into(), "out-v1".into()], 8));
}

#[test]
fn a_folder_that_is_renamed_under_a_glob_takes_its_history_along() {
    let scene = replayed();
    let daemon = scene.watch("out* --val val.jsonl --prompts none");
    scene.shell("mv out out-v1");
    scene.save_other_experiment("out", 66, 22);
    wait_for("both runs", || {
        let best = |run: &str| daemon.metric(&format!(r#"best_step{{run="{run}"}}"#));
        let are_kept = ["out", "out-v1"].iter().all(|run| scene.path(format!("state/kept/{run}/best")).is_dir());
        ((best("out"), best("out-v1")) == (Some(22.0), Some(88.0)) && are_kept).then_some(())
    });
    wait_for("the path", || named(&scene, "out-v1")["best_path"].to_string().contains("kept/out-v1/").then_some(()));
    assert_is_the_replayed_run(&scene, &named(&scene, "out-v1"));
    assert_eq!(scene.names(), ["out", "out-v1"]);
}

#[test]
fn a_project_that_is_moved_keeps_its_runs_whether_or_not_its_files_keep_their_times() {
    for how in ["mv a b", "cp -r a b && rm -r a"] {
        let scene = Scene::new();
        scene.write("a/watch.yaml", "{dir: 'runs/*', val: val.jsonl, prompts: none, keep_dir: vault}");
        copy(scene.path("val.jsonl"), scene.path("a/val.jsonl"));
        scene.replay("a/runs/first", "--config a/watch.yaml", 154);
        scene.save_other_experiment("a/runs/second", 44, 10);
        scene.once("--config a/watch.yaml");
        scene.shell(how);
        let run = scene.once("--config b/watch.yaml");
        assert_is_the_replayed_run(&scene, &run);
        assert_has(run["best_path"].to_string(), "/b/vault/first/best");
        assert_eq!(scene.names(), ["first", "second"]);
    }
}

#[test]
fn a_run_that_has_moved_and_trained_on_unseen_is_known_by_its_log() {
    let scene = replayed();
    scene.shell("rm -r out");
    scene.save_in("elsewhere", 220, 220);
    let run = scene.once("elsewhere --val val.jsonl --prompts none");
    assert_keeps_88(&scene, &run);
    assert_eq!((steps(&run).len(), scene.names()), (8, vec!["elsewhere".into()]));
}

#[test]
fn an_older_experiment_that_is_copied_in_is_another_run_and_each_comes_back_with_its_folder() {
    let scene = replayed();
    [(22, 30), (44, 60), (66, 200)]
        .into_iter()
        .for_each(|(from, step)| scene.save_other_experiment("older", from, step));
    scene.shell("find older -exec touch -d 2001-01-01 {} + && cp -a out backup && rm -r out && cp -a older out");
    assert_eq!(steps(&scene.once(SCORING)), [30, 60, 200]);
    assert_is_the_replayed_run(&scene, &named(&scene, "out~1"));

    scene.shell("rm -r out && cp -a backup out");
    let run = scene.once(SCORING);
    assert_is_the_replayed_run(&scene, &run);
    assert_has(run["best_path"].to_string(), "kept/out/best");
    assert_eq!((scene.names().len(), scene.count("losses")), (2, 10));
}

#[test]
fn other_weights_with_the_same_sizes_and_times_are_noticed() {
    let scene = Scene::new();
    let save = |from: u64| {
        scene.save_other_experiment("draft", from, 10);
        edit_json(scene.path("draft/checkpoint-10/trainer_state.json"), |state| state["log_history"] = json!([]));
        scene.shell("find draft -exec touch -d 2001-01-01 {} + && mkdir -p out && cp -a draft/* out/");
    };
    save(22);
    let _daemon = scene.watch(SCORING);
    scene.assert_settles(&[(10, 22)], 0);
    save(88);
    scene.assert_settles(&[(10, 88)], 1);
}

#[test]
fn a_resume_with_older_times_is_the_same_run_and_the_best_that_it_undoes_is_kept() {
    let scene = Scene::with_steps(&[44, 66, 88, 110]);
    scene.once(SCORING);
    scene.save(154, 88);
    edit_json(scene.path("out/checkpoint-88/trainer_state.json"), |state| state["log_history"][6]["loss"] = json!(0.5));
    scene.shell("find out/checkpoint-88 -exec touch -d 2001-01-01 {} +");
    let run = scene.once(SCORING);
    assert_eq!((steps(&run), kept_steps(&run), scene.names()), (vec![44, 66, 88], vec![66, 88], vec!["out".into()]));
    let former = scene.path(run["kept"][1]["path"].as_str().unwrap()).join("model.safetensors");
    assert!(fs::read(former).unwrap() == fs::read(example(88).join("model.safetensors")).unwrap());
}

#[test]
fn an_earlier_experiment_keeps_its_curve_when_the_settings_were_changed_for_the_next() {
    let scene = replayed();
    let for_the_next = "out --val train.jsonl --prompts none";
    scene.once(for_the_next);
    scene.save_other_experiment("out", 22, 10);
    assert_eq!(steps(&scene.once(for_the_next)), [10]);
    assert_is_the_replayed_run(&scene, &named(&scene, "out~1"));
}

#[test]
fn a_folder_typed_in_a_project_means_that_projects_run() {
    let scene = Scene::new();
    [("a/out", 22), ("b/out", 88), ("c/out", 44)].into_iter().for_each(|(run, step)| scene.save_in(run, step, step));
    scene.once("a/out --val val.jsonl --prompts none");
    scene.once("b/out --val val.jsonl --prompts none");
    let within = |project: &str, line: &str| Finished::of(scene.command(line).current_dir(scene.path(project)));
    assert_eq!(within("b", "status out --json").ok().json()["runs"][0]["best_step"], 88);
    assert_eq!(within("a", "status out --json").ok().json()["runs"][0]["best_step"], 22);
    assert_eq!(within("b", "compare ../a/out out@best --json").ok().json()["answer"], "better");
    assert_eq!(within("b", "forget out --dry-run --json").ok().json()["runs"][0]["name"], "b/out");
    within("c", "forget out").refused(1, &["c/out has not been watched", "a/out"]);
    assert_eq!(scene.json("status out")["runs"][0]["best_step"], 22);
}

#[test]
fn exports_beside_the_checkpoints_are_left_alone() {
    let scene = Scene::new();
    let save =
        |step: u64| copy(example(step).join("model.safetensors"), scene.path(format!("out/step_{step}.safetensors")));
    let once = || {
        let model = example(22).display().to_string();
        scene.once(&format!("{SCORING} --model-config {model} --tokenizer {model}"))
    };
    [22, 44].into_iter().for_each(save);
    once();
    for export in ["hf_export", "hf_step_44", "llama-3"] {
        copy(fixture("hf-gpt2"), scene.path("out").join(export));
    }
    [66, 88].into_iter().for_each(save);
    let run = once();
    assert_eq!((steps(&run), scene.names().len(), &run["finished"]), (vec![22, 44, 66, 88], 1, &json!(false)));
    steps(&run).into_iter().for_each(|step| assert_scored_as(&run, step, step));
}

#[test]
fn a_late_start_learns_from_the_trainers_log_that_the_best_is_gone() {
    let scene = Scene::with_steps(&[198, 220]);
    let run = scene.once(SCORING);
    assert_eq!(
        (&run["verdict"], &run["best_step"], &run["best_path"]),
        (&json!("overfitting"), &json!(88), &Value::Null)
    );
    // The trainer logged 3.1607 against 2.6281.
    assert_has(
        run["reason"].to_string(),
        "by the trainer's log, since step 88 was not there to be scored, validation loss is 20% above",
    );
    assert_has(run["notes"].to_string(), "`best` is step 198");

    // On the training text, the latest checkpoint is the best that there has been.
    let run = scene.once("out --val train.jsonl --prompts none --state other");
    assert_eq!((&run["verdict"], &run["best_step"]), (&json!("too_early"), &json!(220)));
}

#[test]
fn a_default_nanochat_run_is_finished_at_the_step_that_it_works_out() {
    let is_finished = |save_every: u64, ratio: f64| {
        let scene = Scene::new();
        copy(fixture("nanochat-head"), scene.path("nanochat"));
        edit_json(scene.path("nanochat/base_checkpoints/d4/meta_000200.json"), |meta| {
            let settings = meta["user_config"].as_object_mut().unwrap();
            settings.extend(
                [
                    ("num_iterations", json!(-1)),
                    ("save_every", json!(save_every)),
                    ("target_param_data_ratio", json!(ratio)),
                ]
                .map(|(key, value)| (key.into(), value)),
            );
        });
        scene.once("nanochat --prompts none --sample-bytes 1000")["finished"] == true
    };
    // Its blocks and head have 65,584 parameters, and int(2.44 × 65,584) // 800 is 200.
    assert_eq!([is_finished(10, 2.44), is_finished(10, 12.0), is_finished(30, 12.0)], [true, false, true]);
}

#[test]
fn a_trainer_that_never_records_its_end_is_taken_to_have_finished_after_a_long_stall() {
    let is_finished = |minutes_ago: u64| {
        let scene = Scene::new();
        for (number, step) in [300u16, 400, 500].into_iter().enumerate() {
            let mut bytes = fs::read(fixture("lightning/checkpoints/epoch=0-step=300.ckpt")).unwrap();
            let key = memchr::memmem::find(&bytes, b"global_step").unwrap();
            let value = key + memchr::memmem::find(&bytes[key..], b"M\x2c\x01").unwrap() + 1;
            bytes[value..value + 2].copy_from_slice(&step.to_le_bytes());
            // Without a monitored metric it saves at every epoch, so silence means something.
            for at in memchr::memmem::find_iter(&bytes.clone(), b"monitor") {
                bytes[at] = b'M';
            }
            scene.write(&format!("out/checkpoints/epoch={number}-step={step}.ckpt"), bytes);
            scene.shell(&format!(
                "touch -d '{} minutes ago' out/checkpoints/epoch={number}-*",
                minutes_ago + 2 - number as u64
            ));
        }
        let daemon =
            scene.watch("out --model-config @lightning/hf/config.json --tokenizer @lightning/hf --prompts none");
        let run = scene.wait_for_steps(&[300, 400, 500]);
        assert_eq!(daemon.metric(r#"run_finished{run="out"}"#) == Some(1.0), run["finished"] == true);
        run["finished"] == true
    };
    assert_eq!([is_finished(20), is_finished(40)], [false, true]);
}

#[test]
fn a_final_model_is_its_runs_when_the_checkpoints_are_gone_or_come_back_after_it() {
    // The Trainer's last step, and its best loaded at the end with the last step's state.
    for (weights, state) in [(154, None), (88, Some(154))] {
        let scene = replayed();
        copy(example(weights), scene.path("out"));
        fs::remove_file(scene.path("out/trainer_state.json")).unwrap();
        state.inspect(|&step| copy(example(step).join("trainer_state.json"), scene.path("out/trainer_state.json")));
        scene.once(SCORING);
        for act in ["mkdir aside && mv out/checkpoint-* aside", "mv aside/* out"] {
            scene.shell(act);
            assert_is_the_replayed_run(&scene, &scene.once(SCORING));
            assert_eq!(scene.names(), ["out"]);
        }
        scene.shell("rm -r out/checkpoint-* && mv out shipped");
        assert_is_the_replayed_run(&scene, &scene.once("shipped --val val.jsonl --prompts none"));
    }
}

#[test]
fn jobs_that_save_only_a_final_model_do_not_delete_each_others() {
    let scene = Scene::new();
    let save = |step: u64| {
        copy(example(step), scene.path("draft"));
        scene.shell("rm draft/trainer_state.json && mkdir -p out && mv draft/* out");
    };
    save(44);
    let daemon = scene.watch(SCORING);
    scene.wait_for_steps(&[1]);
    wait_for("the copy", || (kept_steps(&scene.status()) == [1]).then_some(()));
    save(66);
    wait_for("both copies", || (kept_steps(&scene.status()) == [2, 1]).then_some(()));

    scene.shell("rm -r out");
    wait_for("the note", || scene.status()["notes"].to_string().contains("does not exist").then_some(()));
    std::thread::sleep(std::time::Duration::from_secs(4));
    save(88);
    daemon.wait_for_log("the one before is now named out~1");
    assert_eq!(kept_steps(&named(&scene, "out~1")), [2, 1]);
}

#[test]
fn experiments_that_train_only_a_few_rows_are_told_apart() {
    let scene = Scene::new();
    let save = |run: &str, experiment: u8| {
        for step in [10, 20, 30] {
            scene.save_other_experiment(run, 88, step);
            let folder = scene.path(format!("{run}/checkpoint-{step}"));
            let mut bytes = fs::read(folder.join("model.safetensors")).unwrap();
            let first_value = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
            bytes[first_value] = step as u8 + experiment;
            fs::write(folder.join("model.safetensors"), bytes).unwrap();
            edit_json(folder.join("trainer_state.json"), |state| state["log_history"][0]["loss"] = json!(experiment));
        }
        scene.once(&format!("{run} --val val.jsonl --prompts none"))
    };
    save("out", 1);
    scene.shell("rm -r out");
    assert_eq!(steps(&save("other", 2)), [10, 20, 30]);
    scene.shell("rm -r other");
    assert_eq!(steps(&save("other", 3)), [10, 20, 30]);
    assert_eq!(scene.names(), ["other", "other~1", "out"]);
    assert_eq!(scene.count("(SELECT DISTINCT fingerprint FROM checkpoints)"), 1);
    assert_eq!((scene.count("checkpoints"), scene.count("checkpoints WHERE superseded")), (9, 0));
}

#[test]
fn the_best_of_an_experiment_that_gives_its_folder_back_is_under_its_new_name() {
    let scene = replayed();
    scene.shell("mv out first");
    scene.save_other_experiment("out", 66, 22);
    scene.once(SCORING);
    scene.shell("rm -r out && mv first out");
    assert_is_the_replayed_run(&scene, &scene.once(SCORING));
    assert_has(named(&scene, "out~2")["best_path"].to_string(), "kept/out~2/best");
}

#[test]
fn a_glob_passes_over_the_state_folder() {
    let scene = Scene::with_steps(&[22]);
    assert_eq!(scene.once("* --val val.jsonl --prompts none")["best_step"], 22);
}

#[test]
fn a_link_that_is_pointed_elsewhere_is_followed() {
    let scene = Scene::new();
    scene.save_in("first", 22, 22);
    scene.save_other_experiment("second", 88, 10);
    scene.shell("ln -s first latest");
    let daemon = scene.watch("latest --val val.jsonl --prompts none");
    scene.wait_for_steps(&[22]);
    assert_eq!(scene.status()["watched"], true);
    scene.shell("ln -sfn second latest");
    wait_for("the second run", || daemon.metric(r#"best_step{run="second"}"#));
    assert_eq!((daemon.metric(r#"best_step{run="first"}"#), &scene.status()["watched"]), (None, &json!(false)));
    let listed: Value = serde_json::from_str(&daemon.get("/api/runs")).unwrap();
    assert_eq!(
        [&listed[0]["watched"], &listed[0]["best_step"], &listed[1]["watched"]],
        [&json!(false), &json!(22), &json!(true)]
    );
}

#[test]
fn folders_that_rsync_has_made_and_not_filled_are_waited_for() {
    let scene = Scene::with_steps(&[22]);
    copy(example(66).join("config.json"), scene.path("out/checkpoint-66/config.json"));
    scene.shell("mkdir out/checkpoint-44 && find out -exec touch -d 2001-01-01 {} +");
    let run = scene.once(SCORING);
    assert_eq!(states(&run), [(22, "evaluated".into())]);
    assert_has(run["notes"].to_string(), "checkpoint-44 holds no model weights yet");
    let daemon = scene.watch(SCORING);
    [44, 66].into_iter().for_each(|step| scene.save(step, step));
    scene.assert_settles(&[(22, 22), (44, 44), (66, 66)], 0);
    assert!(!daemon.log().contains("failed"));
}
