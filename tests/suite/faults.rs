//! What can happen to a checkpoint, or to its folder, while it is watched.

use std::fs;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::time::Duration;

use rand::{RngExt, SeedableRng};
use serde_json::json;

use crate::support::*;

fn wait_for_note(scene: &Scene, part: &str) {
    wait_for(part, || scene.status()["notes"].to_string().contains(part).then_some(()));
}

#[test]
fn written_slowly_with_long_pauses() {
    let scene = Scene::new();
    let daemon = scene.watch(SCORING);
    fs::create_dir_all(scene.path("out/checkpoint-22")).unwrap();
    for name in [
        "config.json",
        "model.safetensors",
        "tokenizer_config.json",
        "tokenizer.json",
        "training_args.bin",
        "trainer_state.json",
    ] {
        let (bytes, mut file) = (
            fs::read(example(22).join(name)).unwrap(),
            fs::File::create(scene.path("out/checkpoint-22").join(name)).unwrap(),
        );
        for part in bytes.chunks(bytes.len().div_ceil(2)) {
            file.write_all(part).unwrap();
            std::thread::sleep(Duration::from_millis(700));
        }
        if name == "model.safetensors" {
            // Longer than a finished checkpoint is given to mend.
            std::thread::sleep(Duration::from_secs(11));
        }
    }
    scene.assert_settles(&[(22, 22)], 0);
    assert!(!daemon.log().contains("failed"));
}

#[test]
fn truncated_at_any_byte() {
    let scene = Scene::with_steps(&[22]);
    copy(fixture("nanogpt-char"), scene.path("second"));
    let mut random = rand_pcg::Pcg64::seed_from_u64(7);
    for (run, name) in [
        ("out", "checkpoint-22/model.safetensors"),
        ("out", "checkpoint-22/config.json"),
        ("out", "checkpoint-22/tokenizer.json"),
        ("second", "ckpt.pt"),
    ] {
        let (path, mut cuts) = (format!("{run}/{name}"), vec![0, 1, 7, 8, 9]);
        let bytes = fs::read(scene.path(&path)).unwrap();
        let length = bytes.trim_ascii_end().len();
        cuts.extend((0..5).map(|_| random.random_range(0..length)).chain([length - 1]));
        for cut in cuts {
            scene.write(&path, &bytes[..cut]);
            let finished = scene.run(&format!("watch {run} --once --json --val val.jsonl --prompts none"));
            assert_has(finished.stdout, name);
            assert_eq!(scene.count("losses"), 0, "{path} cut at {cut}");
        }
        scene.write(&path, bytes);
    }
    let _daemon = scene.watch(SCORING);
    scene.assert_settles(&[(22, 22)], 0);
}

#[test]
fn preallocated_and_filled_later() {
    let scene = Scene::with_steps(&[22, 44, 66]);
    let (path, bytes) =
        (scene.path("out/checkpoint-44/model.safetensors"), fs::read(example(44).join("model.safetensors")).unwrap());
    let file = fs::File::create(path).unwrap();
    file.set_len(bytes.len() as u64).unwrap();
    let _daemon = scene.watch(SCORING);
    wait_for_note(&scene, "cut short");
    file.write_all_at(&bytes[..bytes.len() / 2], 0).unwrap();
    wait_for_note(&scene, "ends in zeros");
    file.write_all_at(&bytes, 0).unwrap();
    scene.assert_settles(&[(22, 22), (44, 44), (66, 66)], 0);
}

#[test]
fn a_shard_missing() {
    let (scene, shard) = (Scene::new(), "model-00002-of-00003.safetensors");
    copy(fixture("hf-llama"), scene.path("out/checkpoint-5"));
    fs::remove_file(scene.path("out/checkpoint-5").join(shard)).unwrap();
    let _daemon = scene.watch(SCORING);
    wait_for_note(&scene, shard);
    copy(fixture("hf-llama").join(shard), scene.path("out/checkpoint-5").join(shard));
    assert_close(
        &at(&scene.wait_for_steps(&[5]), 5)["splits"]["val"]["loss"],
        read_json(fixture("hf-llama/expected.json"))["totals"]["loss"].as_f64().unwrap(),
    );
    assert_eq!(scene.count("losses"), 1);
}

/// Does `act` to step 22 after a worker has begun to read it and before it has finished.
fn during_the_read(act: impl Fn(&Scene)) -> (Scene, Daemon) {
    let scene = Scene::with_steps(&[22]);
    // The worker hashes the weights, reads the data, and then loads the weights. This data keeps it busy in between.
    scene.write("train.jsonl", "{\"text\": \"The baker\"}\n".repeat(400_000));
    scene.write("watch.yaml", "keep_best: false\nsample_bytes: 16KiB");
    let daemon = scene.watch(&format!("{SCORING} --config watch.yaml --train train.jsonl"));
    let has_data_open = |pid: &u32| {
        stepwatch::files::children(format!("/proc/{pid}/fd").as_ref())
            .iter()
            .any(|fd| fd.read_link().is_ok_and(|file| file.ends_with("train.jsonl")))
    };
    let worker = loop {
        if let Some(worker) = daemon.workers().into_iter().find(has_data_open) {
            break worker;
        }
        assert_eq!(scene.count("losses"), 0, "the worker was too quick to catch");
    };
    kill(worker, libc::SIGSTOP);
    act(&scene);
    kill(worker, libc::SIGCONT);
    (scene, daemon)
}

#[test]
fn overwritten_during_the_read() {
    let (scene, daemon) = during_the_read(|scene| scene.save(88, 22));
    assert_scored_as(&scene.wait_for_steps(&[22]), 22, 88);
    assert!(scene.count("losses WHERE split = 'val'") == 1 && !daemon.log().contains("failed"));
}

#[test]
fn renamed_during_the_read() {
    let (scene, daemon) =
        during_the_read(|scene| fs::rename(scene.path("out/checkpoint-22"), scene.path("out/good-22")).unwrap());
    assert_scored_as(&scene.wait_for_steps(&[22]), 22, 22);
    assert!(scene.count("losses WHERE split = 'val'") == 1 && !daemon.log().contains("failed"));
}

#[test]
fn deleted_during_the_read() {
    let (scene, daemon) = during_the_read(|scene| fs::remove_dir_all(scene.path("out/checkpoint-22")).unwrap());
    wait_for("the miss", || (states(&scene.status()) == [(22, "missed".into())]).then_some(()));
    assert!(scene.count("losses") == 0 && !daemon.log().contains("failed"));
}

#[test]
fn a_temporary_folder_and_a_last_link_are_not_checkpoints() {
    let scene = Scene::with_steps(&[22]);
    copy(example(44), scene.path("out/tmp-checkpoint-44"));
    for (link, target) in
        [("last", "checkpoint-22"), ("latest-1", "checkpoint-22"), ("broken-9", "nowhere"), ("loop-3", "loop-3")]
    {
        std::os::unix::fs::symlink(target, scene.path("out").join(link)).unwrap();
    }
    let _daemon = scene.watch(SCORING);
    scene.assert_settles(&[(22, 22)], 0);
    fs::rename(scene.path("out/tmp-checkpoint-44"), scene.path("out/checkpoint-44")).unwrap();
    scene.assert_settles(&[(22, 22), (44, 44)], 0);
}

#[test]
fn unreadable_and_then_readable() {
    let scene = Scene::with_steps(&[22, 44]);
    let set_mode = |mode| {
        fs::set_permissions(scene.path("out/checkpoint-44/model.safetensors"), fs::Permissions::from_mode(mode))
            .unwrap()
    };
    set_mode(0o000);
    let mut command = scene.command(&format!("watch --listen 127.0.0.1:0 {SCORING}"));
    // Root reads anything unless it gives up CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH.
    let give_up_overrides = || {
        [1, 2].iter().for_each(|&capability| _ = unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability) });
        Ok(())
    };
    let daemon = scene.start(unsafe { command.pre_exec(give_up_overrides) });
    wait_for("the failure", || {
        at(&scene.status(), 44)["error"].as_str().map(|error| assert_has(error, "Permission denied"))
    });
    assert!(daemon.metric(r#"evaluation_failures_total{run="out",reason="unreadable"}"#) >= Some(1.0));
    set_mode(0o600);
    scene.assert_settles(&[(22, 22), (44, 44)], 0);
}

#[test]
fn weights_that_are_nan_diverge_and_are_never_the_best() {
    let scene = Scene::with_steps(&[22, 44]);
    edit_tensors(scene.path("out/checkpoint-44/model.safetensors"), |tensors| {
        tensors.iter_mut().find(|tensor| tensor.0.ends_with("0.self_attn.k_proj.weight")).unwrap().3[..4]
            .copy_from_slice(&f32::NAN.to_le_bytes());
    });
    let daemon = scene.watch("out --val val.jsonl");
    let run = wait_for("the sheets", || {
        Some(scene.status()).filter(|run| at(run, 22)["sheet"].is_object() && at(run, 44)["sheet"].is_object())
    });
    assert_eq!((&run["verdict"], &run["best_step"]), (&json!("diverged"), &json!(22)));
    assert_eq!(at(&run, 44)["splits"]["val"].get("loss"), Some(&json!(null)));
    assert_eq!(daemon.metric(r#"loss_finite{run="out",split="val"}"#), Some(0.0));
    assert_has(scene.run("samples").ok().stdout, "finite");
}

#[test]
fn a_resume_that_rewinds() {
    let scene = Scene::with_steps(&[22, 44, 66]);
    let _daemon = scene.watch(SCORING);
    scene.assert_settles(&[(22, 22), (44, 44), (66, 66)], 0);
    scene.save(110, 44);
    scene.assert_settles(&[(22, 22), (44, 110)], 2);
    scene.save(132, 66);
    scene.assert_settles(&[(22, 22), (44, 110), (66, 132)], 2);
}

#[test]
fn a_new_run_in_the_same_folder_that_saves_at_other_steps() {
    let scene = Scene::with_steps(&[22, 44, 66]);
    scene.once(SCORING);
    scene.save(88, 30);
    edit_json(scene.path("out/checkpoint-30/trainer_state.json"), |state| {
        state["log_history"] = json!([{"step": 22, "loss": 1.5}])
    });
    let _daemon = scene.watch(SCORING);
    scene.assert_settles(&[(30, 88)], 3);
}

#[test]
fn the_folder_deleted_and_made_again() {
    let scene = Scene::with_steps(&[44, 66]);
    let _daemon = scene.watch(SCORING);
    scene.assert_settles(&[(44, 44), (66, 66)], 0);
    fs::remove_dir_all(scene.path("out")).unwrap();
    wait_for_note(&scene, "does not exist");
    assert_eq!(scene.count("curve"), 2);
    scene.save(110, 44);
    scene.assert_settles(&[(44, 110)], 2);
}

#[test]
fn no_file_events_at_all() {
    let scene = Scene::new();
    scene.save_in("mount/out", 22, 22);
    std::os::unix::fs::symlink("mount/out", scene.path("out")).unwrap();
    let _daemon = scene.watch(SCORING);
    scene.assert_settles(&[(22, 22)], 0);
    // The folder above is swapped, so nothing happens to the one that is being watched.
    fs::create_dir_all(scene.path("next/out")).unwrap();
    [22, 44].iter().for_each(|&step| scene.save_in("next/out", step, step));
    fs::rename(scene.path("mount"), scene.path("old")).unwrap();
    fs::rename(scene.path("next"), scene.path("mount")).unwrap();
    scene.assert_settles(&[(22, 22), (44, 44)], 0);
}

#[test]
fn names_with_spaces_and_bytes_that_are_not_utf8() {
    let scene = Scene::new();
    let [run, val] =
        [&b"my \"run\"\n\x1b[2J\xff"[..], b"val \xe9.jsonl"].map(|name| scene.path(std::ffi::OsStr::from_bytes(name)));
    copy(example(22), run.join("checkpoint-22"));
    fs::rename(scene.path("val.jsonl"), &val).unwrap();
    for _ in 0..2 {
        let daemon = scene.start(scene.command("watch --listen 127.0.0.1:0 --prompts none --val").arg(&val).arg(&run));
        assert_scored_as(&scene.wait_for_steps(&[22]), 22, 22);
        assert_has(daemon.get("/metrics"), "stepwatch_best_step{run=\"my \\\"run\\\"\\n\u{1b}[2J\u{fffd}\"} 22");
        assert!(!daemon.log().contains('\u{1b}') && !scene.run("status").ok().stdout.contains('\u{1b}'));
    }
    assert_eq!((scene.count("runs"), scene.count("losses")), (1, 1));
}
