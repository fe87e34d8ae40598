//! The kept best, through what users ordinarily do to their folders and settings.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use serde_json::{Value, json};

use crate::storage::Mount;
use crate::support::*;

/// The example, watched as it saves up to step 154 with only its last two checkpoints left. Its best is step 88.
pub fn replayed() -> Scene {
    let scene = Scene::new();
    scene.replay("out", SCORING, 154);
    scene
}

/// Checks that step 88 is named best, and that the path given for it is a folder of ours with its very weights.
#[track_caller]
pub fn assert_keeps_88(scene: &Scene, run: &Value) {
    assert_eq!(run["best_step"], 88, "{run}");
    let best = scene.path(run["best_path"].as_str().unwrap_or_else(|| panic!("{run}")));
    assert!(best.ends_with("best") && best.symlink_metadata().unwrap().is_dir(), "{}", best.display());
    assert!(
        fs::read(best.join("model.safetensors")).unwrap() == fs::read(example(88).join("model.safetensors")).unwrap()
    );
}

pub fn kept_steps(run: &Value) -> Vec<u64> {
    run["kept"].as_array().into_iter().flatten().map(|copy| copy["step"].as_u64().unwrap()).collect()
}

fn scored_steps(run: &Value, set: &str) -> Vec<u64> {
    states(run).into_iter().map(|(step, _)| step).filter(|&step| at(run, step)["splits"][set].is_object()).collect()
}

#[test]
fn after_a_change_of_sample_the_best_is_scored_again_from_its_copy() {
    let scene = replayed();
    let run = scene.once(&format!("{SCORING} --sample-bytes 4KiB"));
    assert_keeps_88(&scene, &run);
    assert_eq!((scored_steps(&run, "val"), &run["verdict"]), (vec![88, 132, 154], &json!("overfitting")));
    let alone =
        Finished::of(scene.command("eval --json --val val.jsonl --prompts none --sample-bytes 4KiB").arg(example(88)));
    assert_eq!(at(&run, 88)["splits"]["val"], alone.ok().json()["splits"]["val"]);
}

#[test]
fn a_validation_file_that_is_moved_or_renamed_keeps_its_whole_curve() {
    let scene = replayed();
    fs::rename(scene.path("val.jsonl"), scene.path("held-out.jsonl")).unwrap();
    for (flag, set) in [("held-out.jsonl", "val"), ("task=held-out.jsonl", "task")] {
        let run = scene.once(&format!("out --val {flag} --prompts none"));
        assert_keeps_88(&scene, &run);
        assert_eq!(scored_steps(&run, set), [22, 44, 66, 88, 110, 132, 154]);
        assert_close(&at(&run, 22)["splits"][set]["loss"], expected(22, "val_loss"));
    }
    assert_eq!(scene.json("compare out@22 out@88")["answer"], "better");
}

#[test]
fn a_best_on_other_text_does_not_replace_the_best_on_the_first() {
    let scene = replayed();
    let run = scene.once("out --val train.jsonl --prompts none");
    assert_eq!((&run["best_step"], kept_steps(&run)), (&json!(154), vec![154, 88]));
    assert_has(scene.run("status").ok().stdout, "former best: step 88");
    let run = scene.once(SCORING);
    assert_keeps_88(&scene, &run);
    assert_eq!(kept_steps(&run), [88, 154]);
}

#[test]
fn the_best_stays_whatever_changes_the_text_under_the_same_file_name() {
    let texts = |name: &str| -> Vec<Value> {
        let rows = fs::read_to_string(repo("examples/overfit").join(name)).unwrap();
        rows.lines().map(|row| serde_json::from_str::<Value>(row).unwrap()["text"].take()).collect()
    };
    let pairs = texts("val.jsonl").into_iter().zip(texts("train.jsonl").into_iter().cycle());
    let columns: Vec<_> = pairs.map(|(a, b)| json!({"a": a, "b": b}).to_string()).collect();
    let scene = Scene::new();
    scene.write("val.jsonl", columns.join("\n"));
    scene.replay("out", &format!("{SCORING} --text-field a"), 154);
    let run = scene.once(&format!("{SCORING} --text-field b"));
    assert_eq!(kept_steps(&run), [154, 88]);
    copy(repo("examples/overfit/train.jsonl"), scene.path("val.jsonl"));
    assert_eq!(kept_steps(&scene.once(&format!("{SCORING} --sample-bytes 300"))), [154, 88]);
    scene.write("val.jsonl", columns.join("\n"));
    assert_keeps_88(&scene, &scene.once(&format!("{SCORING} --text-field a")));
}

#[test]
fn copies_that_a_fresh_database_does_not_know_are_left_and_named() {
    let scene = replayed();
    scene.shell("rm state/stepwatch.db*");
    assert_has(scene.once(SCORING)["notes"].to_string(), "kept/out is not this database's");
    assert_keeps_88(&scene, &json!({"best_step": 88, "best_path": "state/kept/out/best"}));
}

#[test]
fn a_former_best_goes_once_a_better_one_is_kept_and_the_users_own_files_stay() {
    let scene = Scene::new();
    scene.replay("out", SCORING, 66);
    scene.write("state/kept/out/best/model.gguf", "the user's own");
    scene.save(88, 88);
    let run = scene.once(SCORING);
    assert_keeps_88(&scene, &run);
    assert_eq!(kept_steps(&run), [88]);
    assert_has(run["notes"].to_string(), "copies/yours-from-step-66 is yours");
    let left = stepwatch::files::children(&scene.path("state/kept/out/copies/yours-from-step-66"));
    assert_eq!(left.iter().map(|path| stepwatch::files::name(path)).collect::<Vec<_>>(), ["model.gguf"]);
}

#[test]
fn permissions_and_times_of_the_copies_do_not_matter() {
    let scene = replayed();
    for act in ["chmod -R g+w state/kept", "find state/kept -exec touch -d 2001-01-01 {} +"] {
        scene.shell(act);
        let run = scene.once(SCORING);
        assert_keeps_88(&scene, &run);
        assert_eq!(run["notes"], json!([]));
    }
}

#[test]
fn the_state_folder_can_be_moved_or_copied() {
    let scene = replayed();
    scene.shell("mv state moved && cp -r moved copied");
    for state in ["moved", "copied"] {
        let before = scene.json(&format!("status --state {state}"))["runs"][0].take();
        for run in [before, scene.once(&format!("{SCORING} --state {state}"))] {
            assert_keeps_88(&scene, &run);
            assert_has(run["best_path"].to_string(), &format!("/{state}/kept/out/best"));
        }
    }
}

#[test]
fn the_best_and_the_trainers_files_never_change_each_other_and_cp_copies_it() {
    let scene = Scene::with_steps(&[66, 88, 110]);
    let weights = |folder: &str| fs::read(scene.path(folder).join("model.safetensors")).unwrap();
    scene.once(SCORING);
    scene.shell("cp -r state/kept/out/best ship");
    assert_close(
        &scene.json("eval ship --val val.jsonl --prompts none")["splits"]["val"]["loss"],
        expected(88, "val_loss"),
    );

    // A damaged best is set aside, and made again while the trainer still has it.
    scene.shell("printf x | dd of=state/kept/out/best/model.safetensors bs=1 seek=70001 conv=notrunc status=none");
    assert!(weights("out/checkpoint-88") == weights("ship"));
    let run = scene.once(SCORING);
    assert_keeps_88(&scene, &run);
    assert_has(run["notes"].to_string(), "are no longer those of step 88");

    scene.write("out/checkpoint-88/model.safetensors", weights("out/checkpoint-110"));
    assert!(weights("state/kept/out/best") == weights("ship"));
}

#[test]
fn a_best_whose_config_was_edited_stays_and_is_never_deleted() {
    let scene = Scene::new();
    scene.replay("out", SCORING, 66);
    scene.write("state/kept/out/best/generation_config.json", "{}");
    assert_has(scene.once(SCORING)["best_path"].to_string(), "kept/out/best");
    scene.save(88, 88);
    let run = scene.once(SCORING);
    assert_keeps_88(&scene, &run);
    assert_eq!(fs::read_to_string(scene.path("state/kept/out/copies/step-66/generation_config.json")).unwrap(), "{}");
}

#[test]
fn copies_stay_out_of_the_run_folders_wherever_keep_dir_is() {
    for (dir, keep_dir) in [("runs/a", "runs"), ("runs/*", "runs"), ("runs/*", "runs/kept"), ("runs/a", "link")] {
        let scene = Scene::new();
        scene.save_in("runs/a", 88, 88);
        scene.shell("ln -s runs link");
        let before = snapshot(&scene.path("runs/a"));
        scene.write(
            "watch.yaml",
            json!({"dir": dir, "keep_dir": keep_dir, "val": "val.jsonl", "prompts": "none"}).to_string(),
        );
        for _ in 0..2 {
            assert_keeps_88(&scene, &scene.once("--config watch.yaml"));
        }
        assert_eq!((snapshot(&scene.path("runs/a")), scene.names()), (before, vec!["a".into()]), "{dir} {keep_dir}");
    }
    let scene = Scene::with_steps(&[88]);
    scene.write("watch.yaml", "{dir: 'o*', keep_dir: out/kept}");
    scene.run("watch --once --config watch.yaml").refused(2, &["inside the run folder"]);
}

#[test]
fn copies_follow_keep_dir_to_another_file_system_and_back() {
    let (scene, elsewhere) = (replayed(), tempfile::tempdir_in("/dev/shm").unwrap());
    scene.write("watch.yaml", json!({"keep_dir": elsewhere.path()}).to_string());
    let run = scene.once(&format!("{SCORING} --config watch.yaml"));
    assert_keeps_88(&scene, &run);
    assert!(elsewhere.path().join("out/best").is_dir() && !scene.path("state/kept/out").exists());
    assert_keeps_88(&scene, &scene.once(SCORING));
    assert!(!elsewhere.path().join("out").exists());
}

#[test]
fn when_an_adapters_base_is_the_best_that_is_the_path() {
    let scene = Scene::new();
    copy(fixture("hf-qwen3"), scene.path("hf-qwen3"));
    copy(fixture("hf-lora"), scene.path("out/checkpoint-50"));
    edit_json(scene.path("out/checkpoint-50/adapter_config.json"), |config| config["lora_alpha"] = json!(2000));
    let run = scene.once(SCORING);
    assert_eq!(
        (&run["best_step"], &run["best_path"]),
        (&json!(0), &json!(scene.path("hf-qwen3").canonicalize().unwrap()))
    );
    assert_has(run["notes"].to_string(), "The best is the base model");
    assert!(!scene.path("state/kept/out/best").exists());
}

/// With a file that makes it too large to copy without a thought.
fn save_large(scene: &Scene, step: u64) {
    scene.write(&format!("draft/checkpoint-{step}/extra.safetensors"), vec![1; 24 << 20]);
    scene.save_in("draft", step, step);
    scene.shell(&format!("mkdir -p out && mv draft/checkpoint-{step} out/"));
}

#[test]
fn a_large_best_that_the_trainer_deletes_at_once_is_kept_without_being_copied() {
    let scene = Scene::new();
    // Each checkpoint is deleted as soon as it is held, and before it is scored.
    scene.write("watch.yaml", r#"launcher: [sh, -c, 'until rm go 2>/dev/null; do sleep 0.05; done; exec "$@"', sh]"#);
    let _daemon = scene.watch(&format!("{SCORING} --config watch.yaml"));
    let mut inode = 0;
    for step in [66, 88, 110] {
        save_large(&scene, step);
        wait_for("the link", || kept_steps(&scene.status()).contains(&step).then_some(()));
        if step == 88 {
            inode = fs::metadata(scene.path("out/checkpoint-88/extra.safetensors")).unwrap().ino();
        }
        fs::remove_dir_all(scene.path(format!("out/checkpoint-{step}"))).unwrap();
        wait_for("the result", || {
            scene.write("go", "");
            (at(&scene.status(), step)["state"] == "evaluated").then_some(())
        });
        let _ = fs::remove_file(scene.path("go"));
    }
    let run = wait_for("only the best", || {
        Some(scene.status()).filter(|run| kept_steps(run) == [88] && run["kept"][0]["role"] == "best")
    });
    assert_keeps_88(&scene, &run);
    // Where the file system can clone, that is used instead.
    let kept = fs::metadata(scene.path("state/kept/out/best/extra.safetensors")).unwrap();
    let is_clone = read_json(scene.path("state/kept/out/best/stepwatch.json"))["is_clone"] == true;
    assert!(kept.nlink() == 1 && (kept.ino() == inode || is_clone));
}

#[test]
fn a_large_best_that_the_trainer_still_has_ends_up_with_files_of_its_own() {
    let scene = Scene::new();
    let _daemon = scene.watch(SCORING);
    [66, 88].into_iter().for_each(|step| save_large(&scene, step));
    let run = wait_for("the best", || {
        Some(scene.status()).filter(|run| run["kept"][0]["role"] == "best" && kept_steps(run) == [88])
    });
    assert_keeps_88(&scene, &run);
    let linked = || Finished::of(Command::new("find").arg(scene.path("")).args(["-type", "f", "-links", "+1"])).stdout;
    wait_for("the links to go", || linked().is_empty().then_some(()));
}

fn small_disk(scene: &Scene, at: &str) -> Mount {
    Mount::new(scene.path(at), Command::new("mount").args(["-t", "tmpfs", "-o", "size=16m", "tmpfs"]))
}

/// Leaves about this many bytes free.
fn fill(scene: &Scene, folder: &str, leaving: u64) {
    let about = stepwatch::files::file_system(&scene.path(folder)).unwrap();
    scene.write(&format!("{folder}/filler"), vec![1; (about.f_bavail * about.f_bsize as u64 - leaving) as usize]);
}

#[test]
#[ignore = "needs root, to mount a small file system"]
fn a_full_disk_that_is_not_the_trainers_costs_nothing() {
    let scene = Scene::new();
    let _disk = small_disk(&scene, "state");
    scene.replay("out", SCORING, 154);
    let _daemon = scene.watch(SCORING);
    fill(&scene, "state", 100_000);
    std::thread::sleep(std::time::Duration::from_secs(25));
    assert_keeps_88(&scene, &scene.status());
}

#[test]
#[ignore = "needs root, to mount a small file system"]
fn the_last_copy_makes_way_for_the_trainer_only_if_that_lets_it_save() {
    let scene = Scene::new();
    let _disk = small_disk(&scene, "disk");
    scene.write("watch.yaml", "{dir: disk/out, keep_dir: disk/kept, val: val.jsonl, prompts: none}");
    scene.replay("disk/out", "--config watch.yaml", 154);
    scene.write("disk/out/checkpoint-154/optimizer.pt", vec![1; 400_000]);
    let _daemon = scene.watch("--config watch.yaml");

    // A checkpoint takes about 580 kB, and the copy would free 180.
    fill(&scene, "disk", 100_000);
    std::thread::sleep(std::time::Duration::from_secs(25));
    assert_keeps_88(&scene, &scene.status());
    fs::remove_file(scene.path("disk/filler")).unwrap();
    fill(&scene, "disk", 520_000);
    wait_for("the note", || scene.status()["notes"].to_string().contains("step 88 was given up").then_some(()));
    scene.write("disk/out/next", vec![1; 600_000]);
}

#[test]
#[ignore = "needs root, to mount a small file system"]
fn no_room_is_made_for_a_trainer_that_the_hook_has_stopped() {
    let scene = Scene::new();
    let _disk = small_disk(&scene, "disk");
    let hook = "on_verdict: {command: [touch, stopped]}";
    scene.write("watch.yaml", format!("{{dir: disk/out, keep_dir: disk/kept, val: val.jsonl, prompts: none, {hook}}}"));
    scene.replay("disk/out", "--config watch.yaml", 154);
    assert!(scene.path("stopped").exists());
    scene.write("disk/out/checkpoint-154/optimizer.pt", vec![1; 400_000]);
    let _daemon = scene.watch("--config watch.yaml");
    fill(&scene, "disk", 520_000);
    std::thread::sleep(std::time::Duration::from_secs(25));
    assert_keeps_88(&scene, &scene.status());
}

#[test]
fn forget_says_what_goes_and_leaves_all_else() {
    let scene = replayed();
    scene.save_in("other", 44, 44);
    scene.once("other --val val.jsonl --max-new-tokens 2");
    let before = snapshot(&scene.path("out"));
    let said = scene.run("forget out --dry-run").ok().stdout;
    assert!(said.contains("the results of 7 checkpoints") && said.contains("the copy of step 88 in"), "{said}");
    assert_keeps_88(&scene, &scene.json("status out")["runs"][0]);
    scene.run("forget out absent").refused(1, &["no run named absent"]);

    assert!(scene.run("forget out").ok().stdout.starts_with(&said));
    assert_eq!((scene.names(), snapshot(&scene.path("out"))), (vec!["other".into()], before));
    assert!(!scene.path("state/kept/out").exists() && scene.path("state/kept/other/best").is_dir());
    // The two runs shared a sample.
    assert_eq!(scene.json("compare other other@best")["documents"], 40);
    assert_eq!(scene.json("forget other")["runs"][0]["kept"][0]["step"], 44);
    for table in
        ["runs", "checkpoints", "losses", "unit_nats", "samples", "protocols", "prompts", "generations", "trainer_log"]
    {
        assert_eq!(scene.count(table), 0, "{table}");
    }
}

#[test]
fn a_running_daemon_forgets_an_earlier_experiment_and_does_not_take_its_leftovers_for_a_new_one() {
    let scene = replayed();
    scene.save_other_experiment("out", 22, 10);
    let mut daemon = scene.watch(SCORING);
    scene.wait_for_steps(&[10]);
    scene.run("forget out~1").ok();
    assert!(!scene.path("state/kept/out~1").exists());
    daemon.stop();
    scene.shell("chmod -R g+w out");
    scene.save_other_experiment("out", 44, 20);
    assert_eq!((states(&scene.once(SCORING)).len(), scene.names()), (2, vec!["out".into()]));
}
