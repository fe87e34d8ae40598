//! What can happen to the database, and to the files that a curve depends on.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::support::*;

pub struct Mount(PathBuf);

impl Mount {
    pub fn new(at: PathBuf, command: &mut Command) -> Self {
        fs::create_dir_all(&at).unwrap();
        Finished::of(command.arg(&at)).ok();
        Self(at)
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

#[test]
#[ignore = "needs root, to mount a small file system"]
fn the_disk_full_and_then_freed() {
    let scene = Scene::with_steps(&[22]);
    let _disk = Mount::new(scene.path("state"), Command::new("mount").args(["-t", "tmpfs", "-o", "size=8m", "tmpfs"]));
    scene.write("watch.yaml", "keep_best: false");
    let daemon = scene.watch(&format!("{SCORING} --config watch.yaml"));
    scene.assert_settles(&[(22, 22)], 0);
    assert!(fs::write(scene.path("state/filler"), vec![1; 8 << 20]).is_err());
    scene.save(44, 44);
    daemon.wait_for_log("disk is full");
    assert_eq!(daemon.metric(r#"evaluated_step{run="out"}"#), Some(22.0));
    fs::remove_file(scene.path("state/filler")).unwrap();
    scene.assert_settles(&[(22, 22), (44, 44)], 0);
}

#[test]
#[ignore = "needs root and bindfs"]
fn a_state_directory_that_is_not_local_gets_no_write_ahead_log() {
    let scene = Scene::with_steps(&[22]);
    fs::create_dir(scene.path("server")).unwrap();
    let _share = Mount::new(scene.path("state"), Command::new("bindfs").arg(scene.path("server")));
    let daemon = scene.watch(SCORING);
    scene.assert_settles(&[(22, 22)], 0);
    assert!(!scene.path("state/stepwatch.db-wal").exists());

    // Without that log a reader blocks the writer, which waits for it.
    let reader = scene.database();
    reader.execute_batch("BEGIN; SELECT count(*) FROM losses;").unwrap();
    scene.save(44, 44);
    daemon.wait_for_log("database is locked");
    drop(reader);
    scene.assert_settles(&[(22, 22), (44, 44)], 0);
}

#[test]
fn a_reader_holding_the_database() {
    let scene = Scene::with_steps(&[22]);
    let _daemon = scene.watch(SCORING);
    scene.assert_settles(&[(22, 22)], 0);
    let reader = scene.database();
    reader.execute_batch("BEGIN; SELECT count(*) FROM losses;").unwrap();
    scene.save(44, 44);
    scene.assert_settles(&[(22, 22), (44, 44)], 0);
    assert_eq!(reader.query_row("SELECT count(*) FROM losses", [], |row| row.get::<_, i64>(0)), Ok(1));
}

#[test]
fn a_database_from_a_newer_version_is_refused_untouched() {
    let scene = Scene::with_steps(&[22]);
    scene.once(SCORING);
    scene.database().pragma_update(None, "user_version", 99).unwrap();
    let before = fs::read(scene.path("state/stepwatch.db")).unwrap();
    for command in ["watch out --once", "watch out --listen 127.0.0.1:0", "status", "samples"] {
        scene.run(command).refused(1, &["newer stepwatch", "99"]);
    }
    assert_eq!(fs::read(scene.path("state/stepwatch.db")).unwrap(), before);
}

#[test]
fn a_damaged_database_gets_advice_and_costs_no_kept_copy() {
    let scene = Scene::with_steps(&[88]);
    scene.once(SCORING);
    let mut torn = fs::read(scene.path("state/stepwatch.db")).unwrap();
    torn[8192..].fill(0xff);
    for bytes in [&torn[..], b"some other file, long enough to have been a database's header"] {
        scene.write("state/stepwatch.db", bytes);
        for command in ["watch out --once", "watch out --listen 127.0.0.1:0", "status"] {
            scene.run(command).refused(1, &["stepwatch.db is damaged", ".recover", "move it aside"]);
        }
    }
    scene.shell("mv state/stepwatch.db damaged.db && rm -r out");
    scene.save(22, 22);
    assert_has(scene.once(SCORING)["best_path"].to_string(), "kept/out.");
    assert!(
        fs::read(scene.path("state/kept/out/best/model.safetensors")).unwrap()
            == fs::read(example(88).join("model.safetensors")).unwrap()
    );
}

#[test]
#[ignore = "needs root, to mount a folder read-only"]
fn a_state_folder_on_a_read_only_mount_is_read() {
    let scene = Scene::with_steps(&[66]);
    scene.once(SCORING);
    let _view =
        Mount::new(scene.path("view"), Command::new("mount").args(["--bind", "-o", "ro"]).arg(scene.path("state")));
    let best = || scene.json("status --state view")["runs"][0]["best_step"].take();
    assert_eq!(best(), 66);

    // While a daemon writes it, and after one was killed with results still in its log.
    scene.save(88, 88);
    let daemon = scene.watch(SCORING);
    scene.wait_for_steps(&[66, 88]);
    assert_eq!(best(), 88);
    drop(daemon);
    assert_eq!(best(), 88);
    scene.shell("rm state/stepwatch.db-shm");
    assert_eq!(best(), 88);

    scene.shell("rm -r state/*");
    copy(fixture("format-1/stepwatch.db"), scene.path("state/stepwatch.db"));
    assert_eq!(best(), 88);
}

#[test]
fn a_validation_file_edited_mid_run_leaves_the_curve_on_its_frozen_text() {
    let scene = Scene::with_steps(&[22]);
    let _daemon = scene.watch(SCORING);
    scene.assert_settles(&[(22, 22)], 0);
    copy(scene.path("train.jsonl"), scene.path("val.jsonl"));
    scene.save(44, 44);
    scene.assert_settles(&[(22, 22), (44, 44)], 0);
    assert_has(scene.status()["notes"].to_string(), "has changed since its sample was frozen");
}

#[test]
fn other_text_or_another_tokenizer_starts_another_curve() {
    let scene = Scene::with_steps(&[22, 44]);
    scene.once(SCORING);
    fs::remove_dir_all(scene.path("out/checkpoint-22")).unwrap();
    let run = scene.once("out --val train.jsonl --prompts none");
    assert_close(&at(&run, 44)["splits"]["val"]["loss"], expected(44, "train_loss"));
    assert!(at(&run, 22)["splits"].get("val").is_none());
    assert_scored_as(&scene.once(SCORING), 22, 22);

    scene.save(66, 66);
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        copy(fixture("hf-gpt2").join(name), scene.path("out/checkpoint-66").join(name));
    }
    let run = scene.once(SCORING);
    assert_eq!((&run["verdict"], &run["best_step"]), (&"too_early".into(), &66.into()));
    assert_has(run["notes"].to_string(), "2 results on val used another tokenizer");
    assert_eq!(scene.count("losses"), 4);
}

#[test]
fn an_edited_prompt_or_setting_gets_a_row_of_its_own() {
    let scene = Scene::with_steps(&[22]);
    for (step, prompt, tokens) in [(44, "The baker", 4), (66, "The sailor", 4), (88, "The sailor", 6)] {
        scene.write("p.yaml", format!("- {{id: same, prompt: {prompt}}}"));
        scene.save(step, step);
        scene.once(&format!("out --prompts p.yaml --max-new-tokens {tokens} --ignore-eos"));
    }
    let rows = scene.json("samples --steps 22,44,66,88")["prompts"].take();
    let shape = |row: &serde_json::Value| {
        format!(
            "{} {} {} {}",
            row["prompt"],
            row["settings"]["max_new_tokens"],
            row["retired"],
            row["samples"].as_array().unwrap().len()
        )
    };
    assert_eq!(
        rows.as_array().unwrap().iter().map(shape).collect::<Vec<_>>(),
        ["\"The sailor\" 6 false 4", "\"The baker\" 4 true 2", "\"The sailor\" 4 true 3"]
    );
}

/// The fixture is as version 0.1.0 wrote it. It is never written again: every later version must open it, whole.
#[test]
fn a_database_of_format_1_opens_whole() {
    let scene = Scene::new();
    copy(fixture("format-1/stepwatch.db"), scene.path("state/stepwatch.db"));
    std::fs::create_dir(scene.path("empty")).unwrap();
    scene.run("watch --once empty").ok();

    let run = &scene.json("status out")["runs"][0];
    assert_eq!((&run["verdict"], &run["best_step"]), (&"overfitting".into(), &88.into()));
    let counts = ["checkpoints", "losses", "unit_nats", "generations", "task_results", "task_outcomes", "samples"];
    assert_eq!(counts.map(|table| scene.count(table)), [8, 14, 14, 42, 7, 7, 2]);
    for step in [22, 88, 132] {
        assert_scored_as(run, step, step);
        assert_close(&at(run, step)["splits"]["train"]["loss"], expected(step, "train_loss"));
        assert_eq!(at(run, step)["tasks"]["endings"]["n"], 40);
    }
    assert_eq!(at(run, 154)["state"], "failed");
    assert_has(run["notes"].to_string(), "kept off the curve: 1.");
    let wanted = &read_json(fixture("overfit.expected.json"))["generation"]["prompts"][1];
    assert_eq!(
        scene.json("samples out --steps 88")["prompts"][1]["samples"][0]["token_ids"],
        wanted["continuation_ids"]
    );
    let compared = scene.json("compare out@22 out@88");
    assert_eq!(compared["answer"], "better");
    assert!(
        compared["most_better"][0]["text"].is_string()
            && compared["tasks"]["endings"]["gained"]["items"][0]["prompt"].is_string()
    );
    scene.run("report --out report.html").ok();
}

/// The state folder that version 0.1.0 left after the example's step 154, with only steps 132 and 154 in the run folder.
fn state_of_format_1() -> Scene {
    let scene = Scene::with_steps(&[132, 154]);
    copy(fixture("format-1/state"), scene.path("state"));
    let kept = fs::read_to_string(fixture("format-1/best.txt")).unwrap();
    copy(example(88), scene.path("state/kept/out").join(kept.trim()));
    std::os::unix::fs::symlink(kept.trim(), scene.path("state/kept/out/best")).unwrap();
    scene
}

#[test]
fn a_state_folder_of_format_1_goes_on_with_its_kept_best_in_another_place() {
    let scene = state_of_format_1();
    let before = snapshot(&scene.path("state/kept"));
    assert_has(scene.status()["best_path"].to_string(), "state/kept/out/best");
    let format = scene.database().pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0));
    assert_eq!((format, snapshot(&scene.path("state/kept"))), (Ok(1), before), "reading changes nothing");

    scene.save(176, 176);
    scene.write("watch.yaml", "on_verdict: {command: [touch, fired]}");
    let run = scene.once(&format!("{SCORING} --config watch.yaml"));
    crate::keeping::assert_keeps_88(&scene, &run);
    (22..=176).step_by(22).for_each(|step| assert_scored_as(&run, step, step));
    assert_eq!((scene.names(), &run["notes"]), (vec!["out".into()], &serde_json::json!([])));
    assert!(!scene.path("fired").exists(), "version 0.1.0 had acted on this verdict");
}

#[test]
fn conversations_that_format_1_froze_start_a_new_curve_and_the_kept_best_survives() {
    let scene = state_of_format_1();
    let frozen = r#"[{"chat": [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Mina."}]}]"#;
    let database = scene.database();
    database.execute("UPDATE samples SET documents = ?", [frozen]).unwrap();
    database.execute("UPDATE losses SET loss = 9", []).unwrap();
    // The keys hold the data's path, so the run is put where it would have been had it been watched here.
    let recorded = Scene::with_steps(&[22]);
    recorded.once(&SCORING.replace("val.jsonl", scene.path("val.jsonl").to_str().unwrap()));
    let keys = |row: &rusqlite::Row| Ok([row.get::<_, String>(0)?, row.get(1)?]);
    let [sample, recipe] = recorded.database().query_row("SELECT sample_key, recipe FROM splits", [], keys).unwrap();
    database.execute("UPDATE samples SET sample_key = ?", [&sample]).unwrap();
    database.execute("UPDATE splits SET sample_key = ?, recipe = ?", [&sample, &recipe]).unwrap();
    database.execute("UPDATE losses SET recipe = ?", [&recipe]).unwrap();
    let losses = scene.count("losses");
    assert_eq!(at(&scene.status(), 22)["splits"]["val"]["loss"], 9.0);

    let run = scene.once(SCORING);
    crate::keeping::assert_keeps_88(&scene, &run);
    [88, 132, 154].into_iter().for_each(|step| assert_scored_as(&run, step, step));
    assert_eq!((at(&run, 22)["splits"].get("val"), scene.count("losses")), (None, losses + 3));
}

#[test]
fn a_best_of_format_1_is_parted_from_the_trainers_files_even_if_its_run_is_not_watched() {
    let scene = state_of_format_1();
    scene.shell("mkdir empty && ln state/kept/out/best/model.safetensors trainers");
    scene.once("empty");
    scene.write("trainers", "rewritten");
    crate::keeping::assert_keeps_88(&scene, &scene.json("status --state state")["runs"].as_array().unwrap()[1]);
}
