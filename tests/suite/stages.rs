//! Scoring in stages, the trainer's log standing in, and `check` before training.

use std::process::Command;

use serde_json::{Value, json};
use stepwatch::config::{Section, Settings};
use stepwatch::eval::{Builtin, Predictor, Request, Subject};
use stepwatch::job::ModelPart;
use stepwatch::model::{Backend, Demand, Model, Plan};
use stepwatch::record::Decoding;

use crate::support::*;

/// A sheet that takes hours, and so keeps every loss at its first stage.
const ENDLESS_SHEET: &str = "--prompts many.txt --max-new-tokens 4000 --ignore-eos";
const LONG: &str = "out --val long.jsonl --threads 1";

/// With enough text that the example's tiny model is scored in stages.
fn long_scene(steps: &[u64]) -> Scene {
    let scene = Scene::with_steps(steps);
    let rows = std::fs::read_to_string(scene.path("val.jsonl")).unwrap();
    let texts: Vec<_> = rows.lines().map(|row| serde_json::from_str::<Value>(row).unwrap()["text"].take()).collect();
    let pair =
        |at: usize| [at, at + 1 + at / texts.len()].map(|at| texts[at % texts.len()].as_str().unwrap()).join(" ");
    scene.write("long.jsonl", (0..1500).map(|at| format!("{}\n", json!({"text": pair(at)}))).collect::<String>());
    scene.write("many.txt", (0..500).map(|number| format!("Mina counted {number}\n")).collect::<String>());
    scene
}

fn val(run: &Value, step: u64) -> &Value {
    &at(run, step)["splits"]["val"]
}

#[test]
fn a_part_says_so_everywhere_and_in_time_becomes_the_whole() {
    let scene = long_scene(&[44, 88]);
    let mut daemon = scene.watch(&format!("{LONG} {ENDLESS_SHEET}"));
    scene.wait_for_first_stages(&[44, 88]);
    wait_for("the sheet", || (scene.status()["underway"][0]["doing"] == "generating").then_some(()));
    scene.save(220, 220);
    let part = scene.wait_for_first_stages(&[44, 88, 220]);
    let share = val(&part, 220)["share"].as_f64().unwrap();
    assert!(share > 0.0 && share <= 1.0 / 30.0, "{part}");
    assert_eq!((&part["best_step"], &part["part_scored"]), (&json!(88), &json!(3)));
    assert_has(part["reason"].to_string(), "of the sample so far");
    assert_has(scene.run("status").ok().stdout, " share ");
    assert_has(scene.run("status --csv").ok().stdout, &format!(",{share}\n"));
    wait_for("the metric", || (daemon.metric(r#"scored_ratio{run="out",split="val"}"#) == Some(share)).then_some(()));
    let compared = scene.json("compare out@88 out@220");
    assert_eq!(compared["share"].as_f64().unwrap(), share.min(val(&part, 88)["share"].as_f64().unwrap()));
    assert_eq!(compared["a"]["checkpoints"][0]["tokens"], compared["b"]["checkpoints"][0]["tokens"]);
    assert_eq!(scene.count("curve"), 0, "only whole results are in the view");
    daemon.stop();
    assert_eq!(scene.status()["underway"], json!([]));

    let _daemon = scene.watch(&format!("{LONG} --prompts none"));
    let whole = wait_for("whole results", || Some(scene.status()).filter(|run| run["part_scored"] == 0));
    for step in [44, 88, 220] {
        let alone = scene.json(&format!("eval out/checkpoint-{step} --val long.jsonl --prompts none"));
        let (alone, staged) = (&alone["splits"]["val"], val(&whole, step));
        for key in ["share", "documents", "tokens", "bytes", "loss", "loss_margin", "bpb"] {
            assert!((alone[key].as_f64().unwrap() - staged[key].as_f64().unwrap()).abs() < 1e-6, "{alone} {staged}");
        }
        assert!(val(&part, step)["loss_margin"].as_f64() > staged["loss_margin"].as_f64());
    }
}

#[test]
fn a_part_is_placed_by_the_text_that_it_shares_with_a_whole_loss() {
    let scene = long_scene(&[88]);
    let whole = scene.once(&format!("{LONG} --prompts none"));
    assert_eq!(val(&whole, 88)["share"], 1.0);
    scene.save(220, 220);
    let mut daemon = scene.watch(&format!("{LONG} {ENDLESS_SHEET}"));
    let part = scene.wait_for_first_stages(&[88, 220]);
    daemon.stop();
    let shared = scene.json("compare out@88 out@220");
    let number = |value: &Value| value.as_f64().unwrap();
    assert!(number(&shared["share"]) < 1.0);
    let shown = number(&val(&part, 220)["loss"]) / number(&val(&part, 88)["loss"]);
    assert!((shown - number(&shared["b"]["bpb"]) / number(&shared["a"]["bpb"])).abs() < 1e-9);
    assert_eq!(val(&scene.once(&format!("{LONG} --prompts none")), 220)["share"], 1.0);
}

#[test]
fn a_slip_in_the_settings_keeps_the_copies_that_may_yet_be_the_best() {
    let scene = long_scene(&[22, 88, 110]);
    let mut daemon = scene.watch(&format!("{LONG} {ENDLESS_SHEET}"));
    let kept = |run: &Value| {
        let mut steps: Vec<_> =
            run["kept"].as_array().unwrap().iter().map(|copy| copy["step"].as_u64().unwrap()).collect();
        steps.sort();
        steps
    };
    scene.wait_for_first_stages(&[22, 88, 110]);
    let part = wait_for("the copies", || Some(scene.status()).filter(|run| kept(run) == [22, 88, 110]));
    daemon.stop();
    let loss = |step| val(&part, step)["loss"].as_f64().unwrap();
    assert!((loss(110) / loss(88) - 1.0).abs() < 0.05 && loss(22) > 1.1 * loss(88), "{part}");
    scene.shell("rm -r out/checkpoint-88 out/checkpoint-110");

    assert_eq!(kept(&scene.once("out --prompts none")), [88, 110]);
    let whole = scene.once(&format!("{LONG} --prompts none"));
    assert_eq!((&val(&whole, 110)["share"], &whole["best_step"]), (&json!(1.0), &json!(88)));
}

#[test]
fn on_a_core_that_the_trainer_fills_the_shortest_stage_claims_its_share() {
    let scene = long_scene(&[88]);
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let core = status.split("Cpus_allowed_list:").nth(1).unwrap().trim().split(['-', ',', '\n']).next().unwrap();
    let on_the_core = |program: &str, line: &str| {
        let mut command = Command::new("taskset");
        command.args(["-c", core, program]).args(line.split(' ')).current_dir(scene.path(""));
        command
    };
    let mut trainer = on_the_core("timeout", "120 sha1sum /dev/zero").spawn().unwrap();
    let line = format!("watch --listen 127.0.0.1:0 --state state --sample-bytes 1MiB {LONG} {ENDLESS_SHEET}");
    let daemon = scene.start(&mut on_the_core(BINARY, &line));
    let run = scene.wait_for_first_stages(&[88]);
    assert!(val(&run, 88)["share"].as_f64().unwrap() < 0.01, "{run}");
    wait_for("the reason", || (daemon.metric(r#"slow{run="out",reason="starved"}"#) == Some(1.0)).then_some(()));
    assert_has(scene.run("status").ok().stdout, "starved, since no core is idle");
    kill(trainer.id(), libc::SIGTERM);
    trainer.wait().unwrap();
}

#[test]
fn the_trainers_log_stands_in_while_nothing_can_be_scored() {
    let scene = Scene::with_steps(&[22, 44, 66, 88, 110, 132, 154, 176]);
    scene.write("watch.yaml", "scorer: [sleep, '600']");
    let daemon = scene.watch(&format!("{SCORING} --config watch.yaml"));
    let run = wait_for("a verdict", || Some(scene.status()).filter(|run| run["verdict"] == "overfitting"));
    assert_eq!((&run["by_trainer_log"], &run["best_step"]), (&json!(true), &json!(88)));
    assert_has(run["reason"].to_string(), "by the trainer's log");
    wait_for("the metric", || (daemon.metric(r#"verdict_by_trainer_log{run="out"}"#) == Some(1.0)).then_some(()));
    drop(daemon);
    let run = scene.once(SCORING);
    assert_eq!((&run["by_trainer_log"], &run["verdict"]), (&json!(false), &json!("overfitting")));
}

#[test]
fn a_generation_that_was_interrupted_goes_on_to_the_same_tokens() {
    let path = example(88);
    let settings = Settings::new(&Section::default()).unwrap();
    let spec = Subject::open(&path, &path, &settings, ModelPart::Whole).unwrap().spec().unwrap();
    let (tokens, demand) = (
        spec.vocabulary,
        Demand { longest_sequence: 64, generated_tokens: 256, generated_sequences: 4, budget: u64::MAX },
    );
    let plan = Plan::new(&spec, true, demand).unwrap();
    let mut model = Builtin(Model::load(spec, Backend::Cpu, plan).unwrap());
    let decoding = Decoding { temperature: 1.0, ..Decoding::greedy(20) };
    let mut generate = |begun: [&[u32]; 2]| {
        let requests = [(5, begun[0]), (9, begun[1])].map(|(token, written)| Request {
            seed: token.into(),
            written: written.to_vec().into(),
            ..Request::new(vec![1, token], Vec::new())
        });
        let written = model.generate(&requests, decoding, tokens, &mut |_, _| ()).unwrap();
        written.into_iter().flatten().collect::<Vec<_>>()
    };
    let unbroken = generate([&[], &[]]);
    assert_eq!(unbroken[1].len(), 20);
    assert_eq!(generate([&unbroken[0][..7], &unbroken[1][..12]]), unbroken);
}

#[test]
fn check_needs_only_a_config_and_counts_parameters_as_they_are_published() {
    let scene = Scene::new();
    // Llama 3.1 8B, which its model card and its index give as 8,030,261,248 parameters.
    let config = json!({
        "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 8192, "rope_theta": 500_000.0, "tie_word_embeddings": false, "dtype": "bfloat16",
    });
    scene.write("model/config.json", config.to_string());
    let found = &scene.json("check --model-config model/config.json --device cpu --memory-limit 4GiB")["runs"][0];
    assert_eq!((&found["model"], &found["streamed"]), (&json!("Llama, 8.03B parameters in 32 layers"), &json!(true)));
    let seconds = |key: &str| found[key].as_f64().unwrap();
    assert!(seconds("starting_seconds") < seconds("first_verdict_seconds"));
    assert!(seconds("first_verdict_seconds") < seconds("estimated_seconds"));
    assert_has(found["warnings"].to_string(), "With no --val");
    assert!(!scene.path("state").exists());
}

#[test]
fn check_takes_a_base_with_tasks_before_the_run_has_a_folder() {
    let scene = Scene::new();
    let line = "check out --base @hf-gpt2 --val val.jsonl --task piqa --task-data @tasks --threads 1000 --device cpu";
    let found = &scene.json(line)["runs"][0];
    let scored = scene.json("eval @hf-gpt2 --val val.jsonl --prompts none");
    assert_eq!(found["tokens"][0][1], scored["splits"]["val"]["tokens"]);
    assert_eq!(found["threads"], std::thread::available_parallelism().unwrap().get());
    assert!(found["task_seconds"].as_f64().unwrap() > 0.0);
    assert_has(scene.run(line).ok().stdout, "of which tasks take");
    scene.run("check --base no/such-model").refused(1, &["no/such-model", "--model-config"]);
}

#[test]
fn a_config_alone_gives_the_same_model_as_its_weights() {
    let scene = Scene::new();
    let families = "gpt2 llama qwen2 qwen3 mistral gpt-neox gemma3 olmo2 phi3 smollm3 qwen3-moe";
    for folder in families.split(' ').map(|family| format!("hf-{family}")) {
        let checkpoint = read_json(fixture(&folder).join("expected.json"))["checkpoint"].take();
        let model = format!("@{folder}/{}", checkpoint.as_str().unwrap());
        let [real, imagined] = [format!("--base {model}"), format!("--model-config {model}/config.json")]
            .map(|given| scene.json(&format!("check {given} --val val.jsonl --device cpu"))["runs"][0]["model"].take());
        assert!(real.is_string() && real == imagined, "{real} {imagined}");
    }
}
