//! From numbers to decisions: verdicts on logs, comparisons, the kept best, hooks and exports.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::MetadataExt;

use serde_json::{Value, json};

use crate::support::*;
use crate::watching::{nanogpt_at, worse_nanogpt_at};

fn verdicts(judged: &Value) -> Vec<(u64, &str)> {
    judged["checkpoints"]
        .as_array()
        .unwrap()
        .iter()
        .map(|one| (one["step"].as_u64().unwrap(), one["verdict"].as_str().unwrap()))
        .collect()
}

#[test]
fn every_kind_of_log_gets_the_same_verdicts() {
    let scene = Scene::new();
    let curve = [(10, 3.0, 3.1), (20, 2.0, 2.5), (30, 1.5, 2.4), (40, 1.2, 2.45), (50, 1.0, 2.5)];
    let each = |line: fn(u64, f64, f64) -> String| {
        curve.iter().map(|&(step, train, val)| line(step, train, val)).collect::<String>()
    };
    let plain = format!("step,train_loss,val_loss\n{}", each(|step, train, val| format!("{step},{train},{val}\n")));
    let mut shuffled: Vec<_> = plain.lines().collect();
    shuffled[1..].reverse();
    let history = each(|step, train, val| {
        format!(r#"{{"step": {step}, "loss": {train}}}, {{"step": {step}, "eval_loss": {val}}},"#)
    });
    for (name, text) in [
        ("plain.csv", plain.clone()),
        ("shuffled.csv", shuffled.join("\n")),
        (
            "excel.csv",
            format!(
                "\u{feff}My run\r\n\r\nStep;Train Loss;Val Loss\r\n{}",
                each(|step, train, val| format!("{step};{train};{val}\r\n").replace('.', ","))
            ),
        ),
        (
            "sparse.csv",
            format!(
                "val_loss,step,train_loss\n{}",
                each(|step, train, val| format!(
                    ",{},{}\n,{step},{}\n{val},{step},\n",
                    step - 5,
                    train + 0.5,
                    train - 0.5
                ))
            ),
        ),
        ("resumed.csv", plain.replacen("30,", "30,9,9\n40,8,nan\n45,7,7\n30,", 1)),
        // The last row is the Trainer evaluating its best model again.
        (
            "trainer_state.json",
            format!(r#"{{"best_metric": NaN, "log_history": [{history} {{"step": 50, "eval_loss": 2.4}}]}}"#),
        ),
        (
            "nanogpt.log",
            each(|step, train, val| {
                format!(
                    "iter {}: loss 9.9, time 5ms\nstep {step}: train loss {train:.4}, val loss {val:.4}\n",
                    step - 1
                )
            }),
        ),
        (
            "nanochat.log",
            each(|step, train, val| {
                format!(
                    "step {:05}/00050 (9.00%) | loss: {train:.6} | lrm: 1.00\nStep {step:05} | Validation bpb: {val:.6}\n",
                    step - 1
                )
            }),
        ),
    ] {
        scene.write(name, text);
        let judged = scene.json(&format!("verdict {name}"));
        assert_eq!(
            verdicts(&judged),
            [(10, "too_early"), (20, "too_early"), (30, "improving"), (40, "above_best"), (50, "overfitting")],
            "{name}"
        );
        assert_eq!(
            judged["reason"], "validation loss is 4.2% above its best at step 30, while training loss fell 33%",
            "{name}"
        );
    }
    scene.write("lost.csv", format!("{plain}55,nan,\n56,nan,\n"));
    assert_eq!(verdicts(&scene.json("verdict lost.csv")).pop(), Some((55, "diverged")));
    scene.write("typo.csv", "step,val_loss\n1,2.0\n2,two\n");
    scene.run("verdict typo.csv").refused(1, &["typo.csv, line 3", "two"]);
    scene.run("verdict val.jsonl").refused(1, &["no losses"]);
    assert_eq!(
        Finished::of(scene.command("verdict --json").arg(example(220).join("trainer_state.json"))).ok().json()["best_step"],
        88
    );
}

/// One run for each fixture, all on the same text.
fn scored_fixtures(runs: &[(&str, &str)]) -> Scene {
    let scene = Scene::new();
    let entries: Vec<_> = runs.iter().map(|(name, group)| json!({"dir": fixture(name), "group": group})).collect();
    scene.write("watch.yaml", json!({"val": "val.jsonl", "prompts": "none", "runs": entries}).to_string());
    scene.once("--config watch.yaml");
    scene
}

#[test]
fn a_comparison_across_tokenizers_matches_scipy() {
    let scene = scored_fixtures(&[("hf-llama", "a"), ("hf-gpt2", "b"), ("hf-qwen3", "c")]);
    // From the fixtures' per-document losses, with d their difference and w the bytes times ln 2:
    // r = d.sum() / w.sum(); scipy.stats.ttest_1samp((d - r * w) / w.mean() + r, 0).confidence_interval()
    let found = scene.json("compare hf-llama hf-gpt2");
    assert_close(&found["interval"][0], 0.107941);
    assert_close(&found["interval"][1], 0.159733);
    assert_eq!((&found["answer"], &found["documents"]), (&json!("worse"), &json!(40)));
    assert_close(&found["most_worse"][0]["difference"], 0.633105);
    assert_eq!(scene.json("compare hf-gpt2@1 hf-llama@best")["answer"], "better");

    let close = scene.json("compare hf-llama hf-qwen3");
    assert_close(&close["interval"][0], -0.003492);
    assert_eq!(close["answer"], "cannot_tell");
    assert!(close["bytes_needed"].as_u64() > Some(10_410));
    assert_has(scene.run("compare hf-llama hf-gpt2 --markdown").ok().stdout, "| hf-llama@1 | 0.3507 ±");

    scene.once("@hf-olmo2 --val train.jsonl --prompts none");
    scene.run("compare hf-llama hf-olmo2").refused(1, &["different text"]);
    scene.run("compare hf-llama@7 hf-gpt2").refused(1, &["no result at step 7"]);
}

#[test]
fn a_difference_within_that_between_seeds_is_not_shown() {
    let scene = scored_fixtures(&[
        ("hf-llama", "wide"),
        ("hf-gpt2", "wide"),
        ("hf-qwen3", "narrow"),
        ("hf-olmo2", "narrow"),
        ("nanogpt-char", "characters"),
    ]);
    let found = scene.json("compare wide narrow");
    assert_eq!(found["answer"], "not_shown");
    assert!(found["interval"][1].as_f64() < Some(0.0), "the text alone would have called it");
    assert_eq!(scene.json("compare hf-llama,hf-gpt2 narrow")["difference"], found["difference"]);
    assert_eq!(scene.json("compare wide characters")["answer"], "worse");
}

fn kept_loss(scene: &Scene) -> Option<f64> {
    let best = scene.status()["best_path"].as_str().filter(|path| path.ends_with("state/kept/out/best"))?.to_owned();
    serde_json::from_str::<Value>(&scene.run(&format!("eval {best} --val val.jsonl --prompts none --json")).stdout)
        .ok()?["splits"]["val"]["loss"]
        .as_f64()
}

#[test]
fn the_best_outlives_its_original_with_its_tokenizer_and_without_the_optimizer() {
    let scene = Scene::with_steps(&[66, 88, 110]);
    scene.write("out/checkpoint-88/optimizer.pt", "large");
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        fs::rename(scene.path("out/checkpoint-88").join(name), scene.path("out").join(name)).unwrap();
    }
    scene.once("out --val val.jsonl --prompts none");
    assert!(!scene.path("state/kept/out/best/optimizer.pt").exists());
    fs::remove_dir_all(scene.path("out")).unwrap();
    assert_close(&json!(kept_loss(&scene)), expected(88, "val_loss"));
    assert!(stepwatch::files::children(&scene.path("state/kept/out/copies")).is_empty());
}

#[test]
fn keep_dir_moves_the_copies_and_leaves_other_files_alone() {
    let scene = Scene::with_steps(&[88]);
    scene.write("vault/out/copies/mine/notes.txt", "not stepwatch's");
    scene.write("watch.yaml", "{dir: out, val: val.jsonl, prompts: none, keep_dir: vault}");
    let best = scene.once("--config watch.yaml")["best_path"].as_str().unwrap().to_owned();
    assert!(
        best.contains("/vault/out.")
            && scene.path(best).join("model.safetensors").exists()
            && scene.path("vault/out/copies/mine/notes.txt").exists()
    );
    scene.write("watch.yaml", "{dir: out, val: val.jsonl, prompts: none, keep_best: false}");
    assert!(
        scene.once("--config watch.yaml --state other")["best_path"].as_str().unwrap().ends_with("out/checkpoint-88")
    );
}

#[test]
fn a_file_that_is_overwritten_is_copied_and_never_linked() {
    let scene = Scene::new();
    copy(fixture("nanogpt-char/data"), scene.path("data"));
    let loss = |name: &str| read_json(fixture(name).join("expected.json"))["totals"]["loss"].as_f64().unwrap();
    for bytes in [nanogpt_at("nanogpt-char", 300), worse_nanogpt_at(400)] {
        scene.write("out/ckpt.pt", bytes);
        scene.once("out --val val.jsonl --prompts none");
        assert_eq!(fs::metadata(scene.path("out/ckpt.pt")).unwrap().nlink(), 1);
    }
    fs::remove_dir_all(scene.path("data")).unwrap();
    assert_close(&json!(kept_loss(&scene)), loss("nanogpt-char"));
}

#[test]
fn checkpoints_are_held_while_behind_and_one_that_was_not_is_missed() {
    let scene = Scene::with_steps(&[22]);
    // A launcher that stands in a queue until it is told to go.
    scene.write("watch.yaml", r#"{dir: out, val: val.jsonl, prompts: none, launcher: [sh, -c, 'until [ -e go ]; do sleep 0.1; done; exec "$@"', sh]}"#);
    let copies = || scene.status()["kept"].as_array().map_or(0, Vec::len);
    let mut daemon = scene.watch("--config watch.yaml");
    wait_for("the first copy", || (copies() == 1).then_some(()));
    daemon.stop();
    fs::remove_dir_all(scene.path("state/kept/out/copies/step-22")).unwrap();
    fs::remove_dir_all(scene.path("out/checkpoint-22")).unwrap();

    [44, 88, 110].into_iter().for_each(|step| scene.save(step, step));
    let daemon = scene.watch("--config watch.yaml");
    wait_for("three copies", || (copies() == 3).then_some(()));
    wait_for("the miss", || {
        daemon.metric(r#"checkpoints_skipped_total{run="out",reason="vanished"}"#).filter(|&count| count == 1.0)
    });
    fs::remove_dir_all(scene.path("out")).unwrap();
    scene.write("go", "");
    let wanted = [(22, "missed".into()), (44, "evaluated".into()), (88, "evaluated".into()), (110, "evaluated".into())];
    let run = wait_for("the held ones", || Some(scene.status()).filter(|run| states(run) == wanted));
    assert_scored_as(&run, 44, 44);
    wait_for("only the best to stay", || (copies() == 1).then_some(()));
    assert_close(&json!(wait_for("the best", || kept_loss(&scene))), expected(88, "val_loss"));
}

#[test]
fn copies_are_given_up_to_leave_the_trainer_room() {
    let scene = Scene::with_steps(&[88]);
    scene.once("out --val val.jsonl --prompts none");
    assert!(kept_loss(&scene).is_some());
    // A sparse optimizer file, such that another checkpoint like this one would not fit.
    let about = stepwatch::files::file_system(&scene.path("")).unwrap();
    scene.save(110, 110);
    fs::File::create(scene.path("out/checkpoint-110/optimizer.pt"))
        .unwrap()
        .set_len(about.f_bavail * about.f_bsize as u64)
        .unwrap();
    let run = scene.once("out --val val.jsonl --prompts none");
    assert_has(run["notes"].to_string(), "given up");
    assert!(run["best_path"].as_str().unwrap().ends_with("out/checkpoint-88"));
    assert!(!scene.path("state/kept/out/best").exists());
}

#[test]
#[ignore = "needs torch, transformers and accelerate"]
fn beside_a_real_trainer_the_kept_best_loads_in_pytorch() {
    for style in ["trainer", "nanogpt"] {
        let scene = Scene::new();
        let _daemon = scene.watch("out --val val.jsonl --prompts none --tokenizer @nanogpt-char/data/meta.pkl");
        python("keep.py", &["train".as_ref(), style.as_ref(), scene.path("out").as_os_str()]);
        let run = wait_for("the last step", || {
            Some(scene.status()).filter(|run| {
                at(run, 480)["state"] == "evaluated" && run["backlog"] == 0 && run["best_path"].is_string()
            })
        });
        let best = run["best_step"].as_u64().unwrap();
        assert!(best < 480 && !scene.path(format!("out/checkpoint-{best}")).exists(), "{run}");
        let loaded = python("keep.py", &["load".as_ref(), style.as_ref(), run["best_path"].as_str().unwrap().as_ref()]);
        assert_close(&at(&run, best)["splits"]["val"]["loss"], loaded[0].as_f64().unwrap());
    }
}

#[test]
fn a_command_fires_once_with_the_facts_in_its_environment() {
    const RUN: &str = "a; touch $(hacked)";
    let scene = Scene::new();
    let command =
        ["sh", "-c", r#"echo "$STEPWATCH_RUN|$STEPWATCH_VERDICT|$STEPWATCH_STEP|$STEPWATCH_BEST_STEP" >> fired"#];
    scene.write("conf/watch.yaml", json!({"dir": format!("../{RUN}"), "on_verdict": {"command": command}}).to_string());
    let fired_after = |steps: &[u64], state: &str| {
        steps.iter().for_each(|&step| scene.save_in(RUN, step, step));
        scene.once(&format!("--config conf/watch.yaml --val val.jsonl --prompts none --state {state}"));
        fs::read_to_string(scene.path("conf/fired")).unwrap_or_default()
    };
    let once = format!("{RUN}|overfitting|132|88\n");
    assert_eq!(fired_after(&[66, 88, 110], "state"), "");
    assert_eq!(fired_after(&[132], "state"), once);
    assert_eq!(fired_after(&[22, 154], "state"), once, "not after a restart, for a late arrival or for the next step");
    assert_eq!(fired_after(&[220], "fresh"), once, "not for a finished run");
}

#[test]
fn a_webhook_gets_a_message_that_slack_accepts() {
    let (scene, server) = (Scene::new(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    [66, 88].iter().for_each(|&step| scene.save_in("<!channel>", step, step));
    scene.save_in("<!channel>", 110, 110);
    let hook = json!({"webhook": format!("http://{}/secret", server.local_addr().unwrap()), "states": ["above_best"]});
    scene.write(
        "watch.yaml",
        json!({"dir": "<!channel>", "val": "val.jsonl", "prompts": "none", "on_verdict": hook}).to_string(),
    );
    let daemon = scene.watch("--config watch.yaml");
    server.set_nonblocking(true).unwrap();
    let mut stream = BufReader::new(wait_for("the request", || server.accept().ok()).0);
    let head: Vec<_> =
        stream.by_ref().lines().map(|line| line.unwrap().to_lowercase()).take_while(|line| !line.is_empty()).collect();
    let mut body =
        vec![0; head.iter().find_map(|line| line.strip_prefix("content-length: ")).unwrap().parse().unwrap()];
    stream.read_exact(&mut body).unwrap();
    stream.get_mut().write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n").unwrap();
    let body: Value = serde_json::from_slice(&body).unwrap();
    assert!(head[0].starts_with("post /secret") && head.contains(&"content-type: application/json".to_owned()));
    assert!(
        body["text"]
            .as_str()
            .unwrap()
            .starts_with("&lt;!channel&gt;: above_best; validation loss is 3.8% above its best at step 88")
    );
    assert_eq!((&body["run"], &body["step"]), (&json!("<!channel>"), &json!(110)));
    assert!(!daemon.log().contains("secret"));
}

#[test]
fn the_csv_holds_the_curve_and_no_formula() {
    let scene = Scene::new();
    [66, 88, 110, 132].iter().for_each(|&step| scene.save_in("=1+1", step, step));
    scene.once("=1+1 --val val.jsonl --train train.jsonl --prompts none");
    let table = scene.run("status --csv").ok().stdout;
    let rows: Vec<std::collections::HashMap<String, String>> =
        csv::Reader::from_reader(table.as_bytes()).deserialize().map(Result::unwrap).collect();
    assert_eq!(
        [&rows[1]["run"], &rows[1]["step"], &rows[1]["verdict"], &rows[1]["pass_rate"]],
        ["'=1+1", "88", "too_early", ""]
    );
    assert_close(&rows[1]["val_loss"].parse().unwrap(), expected(88, "val_loss"));
    scene.write("status.csv", table);
    assert_eq!(scene.json("verdict status.csv")["verdict"], "overfitting");
}

#[test]
#[ignore = "needs tensorboard"]
fn tensorboard_reads_the_event_files() {
    let scene = Scene::with_steps(&[44, 88]);
    scene.write("watch.yaml", "{dir: out, val: val.jsonl, tensorboard: true}");
    let daemon = scene.watch("--config watch.yaml --prompts @prompts.txt --max-new-tokens 24");
    // One is added to the file, and a late arrival has it written again.
    for (step, attempts) in [(110, 2.0), (22, 3.0), (132, 4.0)] {
        wait_for("the attempts", || {
            daemon.metric(r#"evaluations_total{run="out"}"#).filter(|&count| count == attempts)
        });
        scene.save(step, step);
    }
    let read = || python("events.py", &[scene.path("state/tensorboard/out").as_os_str()]).remove(0);
    let found = wait_for("five steps", || Some(read()).filter(|found| found["generations/1"][4].is_array()));
    for (index, step) in [22, 44, 88, 110, 132].into_iter().enumerate() {
        assert_eq!(found["loss/val"][index][0], step);
        assert_close(&found["loss/val"][index][1], expected(step, "val_loss"));
    }
    assert_has(found["generations/1"][2][1].to_string(), "    The baker ▸  weighed the green wheel");
}
