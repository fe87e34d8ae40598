//! What can happen to the database, and to the files that a curve depends on.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::support::*;

struct Mount(PathBuf);

impl Mount {
    fn new(at: PathBuf, command: &mut Command) -> Self {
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
    scene.write("state/stepwatch.db", "some other file, long enough to have been a database's header");
    scene.run("watch out --once").refused(1, &["stepwatch.db", "not a database"]);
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
    copy(fixture("hf-gpt2/tokenizer.json"), scene.path("out/checkpoint-66/tokenizer.json"));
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
