//! The daemon beside a run that is still being written.

use std::fs;

use serde_json::json;

use crate::support::*;

#[test]
fn a_folder_is_waited_for_and_each_checkpoint_is_scored_and_exported() {
    let scene = Scene::new();
    let mut daemon = scene.watch("out --val val.jsonl --train train.jsonl --max-new-tokens 8");
    assert_eq!(daemon.metric(r#"verdict{run="out",state="unknown"}"#), Some(1.0));
    assert_eq!(daemon.metric(r#"best_step{run="out"}"#), None, "an unknown gauge is absent");
    let steps = [66, 88, 110, 132];
    for count in 1..=steps.len() {
        scene.save(steps[count - 1], steps[count - 1]);
        scene.wait_for_steps(&steps[..count]);
    }
    wait_for("all attempts to end", || daemon.metric(r#"evaluations_total{run="out"}"#).filter(|&count| count == 4.0));
    assert_eq!(daemon.metric(r#"generations_total{run="out"}"#), Some(80.0));
    assert_has(daemon.log(), "out step 88: val 2.5952 ±");
    assert_has(daemon.request("GET /metrics", &daemon.address), "text/plain; version=0.0.4; charset=utf-8");
    assert_eq!(daemon.stop().code(), Some(0));

    // Gauges come back from the database, and counters start again.
    let daemon = scene.watch("out --val val.jsonl --train train.jsonl --max-new-tokens 8");
    for (series, value) in [
        (r#"verdict{run="out",state="overfitting"}"#, 1.0),
        (r#"verdict{run="out",state="improving"}"#, 0.0),
        (r#"best_step{run="out"}"#, 88.0),
        (r#"evaluated_step{run="out"}"#, 132.0),
        (r#"best_loss_nats{run="out"}"#, expected(88, "val_loss")),
        (r#"loss_nats{run="out",split="train"}"#, expected(132, "train_loss")),
        (r#"loss_bpb{run="out",split="val"}"#, expected(132, "val_bpb")),
        (r#"curve_loss_nats{run="out",split="val",step="110"}"#, expected(110, "val_loss")),
        (r#"run_finished{run="out"}"#, 0.0),
        (r#"evaluations_total{run="out"}"#, 0.0),
    ] {
        assert_close(&json!(daemon.metric(series)), value);
    }
}

#[test]
fn a_checkpoint_still_being_written_is_waited_for() {
    let scene = Scene::with_steps(&[22]);
    let weights = fs::read(example(44).join("model.safetensors")).unwrap();
    copy(example(44).join("config.json"), scene.path("out/checkpoint-44/config.json"));
    scene.write("out/checkpoint-44/model.safetensors", &weights[..weights.len() / 2]);
    assert_eq!(states(&scene.once("out --val val.jsonl --prompts none")), [(22, "evaluated".into())]);

    let daemon = scene.watch("out --val val.jsonl --prompts none");
    scene.write("out/checkpoint-44/model.safetensors", &weights);
    wait_for("the note", || {
        scene.status()["notes"].to_string().contains("checkpoint-44 has no trainer_state.json yet").then_some(())
    });
    scene.save(44, 44);
    assert_scored_as(&scene.wait_for_steps(&[22, 44]), 44, 44);
    assert_eq!(daemon.metric(r#"evaluation_failure_streak{run="out"}"#), Some(0.0));
    assert!(!daemon.log().contains("failed"));
}

/// nanoGPT's checkpoint with another `iter_num`, which its pickle holds as two bytes.
pub fn nanogpt_at(name: &str, step: u16) -> Vec<u8> {
    let mut bytes = fs::read(fixture(name).join("ckpt.pt")).unwrap();
    let key = memchr::memmem::find(&bytes, b"iter_num").unwrap();
    let value = key + memchr::memmem::find(&bytes[key..], b"M\xf4\x01").unwrap() + 1;
    bytes[value..value + 2].copy_from_slice(&step.to_le_bytes());
    bytes
}

/// The same run at a later step, made worse by scaling its first tensor.
pub fn worse_nanogpt_at(step: u16) -> Vec<u8> {
    let mut bytes = nanogpt_at("nanogpt-char", step);
    let mut archive = zip::ZipArchive::new(std::io::Cursor::new(bytes.clone())).unwrap();
    let tensor = archive.by_name("ckpt/data/0").unwrap();
    let start = tensor.data_start().unwrap() as usize;
    for value in bytes[start..start + tensor.size() as usize].as_chunks_mut().0 {
        *value = (f32::from_le_bytes(*value) * 0.5).to_le_bytes();
    }
    bytes
}

#[test]
fn a_file_overwritten_in_place_gives_one_result_a_step() {
    let scene = Scene::new();
    copy(fixture("nanogpt-char/data"), scene.path("data"));
    let daemon = scene.watch("out --val val.jsonl --prompts none");
    let loss = |name: &str| read_json(fixture(name).join("expected.json"))["totals"]["loss"].as_f64().unwrap();
    scene.write("out/ckpt.pt", worse_nanogpt_at(300));
    scene.wait_for_steps(&[300]);
    let next = nanogpt_at("nanogpt-char", 400);
    scene.write("out/ckpt.pt", &next[..100_000]);
    wait_for("the note", || scene.status()["notes"].to_string().contains("cut short").then_some(()));
    scene.write("out/ckpt.pt", &next);
    let run = scene.wait_for_steps(&[300, 400]);
    assert!(at(&run, 300)["splits"]["val"]["loss"].as_f64().unwrap() > loss("nanogpt-char") + 0.1);
    assert_close(&at(&run, 400)["splits"]["val"]["loss"], loss("nanogpt-char"));

    // The step goes down, and the trainer says that it started from scratch.
    scene.write("out/ckpt.pt", nanogpt_at("nanogpt-char", 350));
    scene.wait_for_steps(&[350]);
    // Another model with other settings is another experiment, even at a later step.
    scene.write("out/ckpt.pt", nanogpt_at("nanogpt-char-compiled-bias", 450));
    assert_close(&at(&scene.wait_for_steps(&[450]), 450)["splits"]["val"]["loss"], loss("nanogpt-char-compiled-bias"));
    assert_eq!(scene.names(), ["out", "out~1", "out~2"]);
    assert_eq!(scene.count("curve WHERE split = 'val'"), 4);
    assert!(!daemon.log().contains("failed"));
}

#[test]
fn a_resume_supersedes_from_its_step_up_and_a_late_arrival_does_not() {
    let scene = Scene::with_steps(&[44, 66, 88, 110]);
    let once = || scene.once("out --val val.jsonl --prompts none");
    once();
    scene.save(22, 22);
    scene.save(66, 66);
    assert_eq!(
        (states(&once()).len(), scene.count("losses")),
        (5, 5),
        "the same weights saved again are not scored again"
    );

    // While nothing watches, two steps are saved again with other weights; 110 is left from before.
    scene.save(198, 66);
    scene.save(220, 88);
    let run = once();
    assert_eq!(states(&run).iter().map(|(step, _)| *step).collect::<Vec<_>>(), [22, 44, 66, 88]);
    assert_scored_as(&run, 66, 198);
    assert_scored_as(&run, 88, 220);
    assert_eq!(scene.count("losses"), 7, "what left the curve is kept");

    scene.save(110, 110);
    assert_eq!(states(&once()).len(), 4, "a leftover that is merely touched stays off the curve");
    scene.save(176, 110);
    assert_scored_as(&once(), 110, 176);
}

#[test]
fn a_final_model_ends_the_run_and_is_not_another() {
    let save_final = |scene: &Scene, from: u64| {
        for name in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
            copy(example(from).join(name), scene.path("out").join(name));
        }
        scene.once("out --val val.jsonl --prompts none")
    };
    let run = save_final(&Scene::with_steps(&[88, 198]), 220);
    assert_eq!((states(&run).len(), &run["finished"]), (3, &json!(true)));
    assert_scored_as(&run, 220, 220);

    // `load_best_model_at_end` saves an earlier checkpoint as the final model; the run did not recover.
    let run = save_final(&Scene::with_steps(&[88, 198]), 88);
    assert_eq!((states(&run).len(), &run["finished"], &run["verdict"]), (2, &json!(true), &json!("overfitting")));

    // With no steps anywhere, saves are counted.
    let scene = Scene::new();
    save_final(&scene, 22);
    let run = save_final(&scene, 44);
    assert_scored_as(&run, 1, 22);
    assert_scored_as(&run, 2, 44);
}

#[test]
fn workers_run_at_the_lowest_priority_and_end_with_the_daemon() {
    let scene = Scene::with_steps(&[22]);
    let mut daemon = scene.watch("out --max-new-tokens 4096 --ignore-eos");
    let worker = wait_for("a worker at nice 19", || {
        daemon.workers().pop().filter(|&pid| process_field(pid, 16).as_deref() == Some("19"))
    });
    wait_for("the idle policy", || process_field(worker, 38).filter(|policy| *policy == libc::SCHED_IDLE.to_string()));
    wait_for("the idle I/O class", || {
        (unsafe { libc::syscall(libc::SYS_ioprio_get, 1, worker) } >> 13 == 3).then_some(())
    });
    kill(worker, libc::SIGSTOP);
    daemon.child.kill().unwrap();
    wait_for("the worker to end", || (!is_alive(worker)).then_some(()));
}
