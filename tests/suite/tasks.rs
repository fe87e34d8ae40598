//! Benchmarks and users' own tests.

use std::io::{BufRead, BufReader, Write};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::support::*;

fn rights(items: &Value) -> Vec<bool> {
    items.as_array().unwrap().iter().map(|item| item["right"] == true).collect()
}

/// Against lm_eval and nanochat's own code, as `tests/fixtures/README.md` describes.
fn every_item_agrees(device: &str) {
    let scene = Scene::new();
    for case in read_json(fixture("tasks/expected.json")).as_array().unwrap() {
        let (tasks, checkpoint, flags) = (case["tasks"].as_object().unwrap(), &case["checkpoint"], &case["flags"]);
        // A software GPU would take minutes over the long replies.
        let tasks: Vec<_> = tasks.iter().filter(|(task, _)| device == "cpu" || !task.contains("gsm8k")).collect();
        let asked: String = tasks.iter().map(|(task, _)| format!(" --task {task}")).collect();
        let (checkpoint, flags) = (checkpoint.as_str().unwrap(), flags.as_str().unwrap());
        let found =
            scene.json(&format!("eval @{checkpoint} --task-data @tasks --items --device {device} {flags}{asked}"));
        for (task, expected) in tasks {
            let (items, expected) = (found["items"][task].as_array().unwrap(), expected.as_array().unwrap());
            assert_eq!((items.len(), &found["tasks"][task]["n"]), (expected.len(), &expected.len().into()), "{task}");
            for (item, expected) in items.iter().zip(expected) {
                let near = |nats: &Value| (nats.as_f64().unwrap() - item["nats"].as_f64().unwrap()).abs() < 2e-3;
                for (key, value) in expected.as_object().unwrap() {
                    let agrees = match key.as_str() {
                        "all_nats" => value.as_array().unwrap().iter().any(near),
                        "nats" => near(value),
                        // lm_eval numbers the rows of each subject by themselves.
                        "row" if task.starts_with("mmlu/") => true,
                        _ => item[key] == *value,
                    };
                    assert!(agrees, "{checkpoint} {flags} {task}, {key}: {item} against {expected}");
                }
            }
        }
    }
}

#[test]
fn every_item_agrees_with_lm_eval_and_nanochat() {
    every_item_agrees("cpu");
}

mod wgpu {
    #[test]
    #[ignore = "needs a Vulkan driver"]
    fn every_item_agrees_with_lm_eval_and_nanochat() {
        super::every_item_agrees("gpu");
    }
}

#[test]
fn a_partial_bundle_is_centred_and_named_as_partial() {
    let (scene, expected) = (Scene::new(), read_json(fixture("tasks/expected.json")));
    let found = scene.json("eval @hf-gpt2 --task core --task-data @tasks/eval_bundle");
    let centred = [("choice", 0.333), ("choice_shots", 0.25), ("schema", 0.5), ("words", 0.0)].map(|(task, chance)| {
        let rights = rights(&expected[3]["tasks"][format!("core/{task}")]);
        (rights.iter().filter(|&&right| right).count() as f64 / rights.len() as f64 - chance) / (1.0 - chance)
    });
    assert_close(&found["tasks"]["core_partial"]["centred"], centred.iter().sum::<f64>() / 4.0);
    assert_has(found["tasks"]["core_partial"]["settings"].to_string(), "4 of its 22");
    assert_eq!((found["tasks"].get("core"), &found["samples"]), (None, &json!([])));
    let refused = |flags: &str, code, part| {
        scene.run(&format!("eval @hf-gpt2 --task-data @tasks {flags}")).refused(code, &[part])
    };
    refused("--task core/choice_shots --limit 6", 2, "raise --limit");
    refused("--task core/copa", 2, "it lists choice, choice_shots");
    refused("--task hellaswog", 2, "hellaswag");
    refused("--task gsm8k", 1, "no room for a prompt in a context of 64");
    refused("--task chat/mmlu", 1, "no chat template");
}

#[test]
fn a_limit_takes_from_every_subject() {
    let scene = Scene::new();
    let rows = std::fs::read_to_string(fixture("tasks/mmlu/test.jsonl")).unwrap();
    let mut rows: Vec<_> = rows.lines().collect();
    rows.sort_by_key(|row| row.contains("world_religions"));
    scene.write("data/mmlu/test.jsonl", rows.join("\n"));
    let found = scene.json("eval @hf-gpt2 --task mmlu --task-data data --limit 4 --items");
    assert_eq!(
        found["items"]["mmlu"].as_array().unwrap().iter().map(|item| &item["row"]).collect::<Vec<_>>(),
        [0, 1, 5, 6]
    );
}

#[test]
fn a_model_that_says_nothing_gets_no_score_for_it() {
    let scene = Scene::new();
    let fill = |value: f32| {
        copy(fixture("hf-gpt2"), scene.path("model"));
        edit_tensors(scene.path("model/model.safetensors"), |tensors| {
            tensors.iter_mut().for_each(|(.., bytes)| *bytes = value.to_le_bytes().repeat(bytes.len() / 4));
        });
        scene.json("eval model --task-data @tasks --task lambada_openai --task piqa")["tasks"].take()
    };
    assert_eq!(fill(0.5)["lambada_openai"]["accuracy"], 0.0, "of equal logits, only the first is the likeliest");
    let lost = fill(f32::NAN);
    assert_eq!((&lost["piqa"]["accuracy"], lost["piqa"].get("margin")), (&Value::Null, None));
}

/// Serves these bodies on loopback, with `HOME` in them standing for its own address. Returns that, and the paths asked for.
fn serve(bodies: Vec<(&'static str, Vec<u8>)>) -> (String, Arc<Mutex<Vec<String>>>) {
    let (server, asked) = (std::net::TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(Vec::new())));
    let address = format!("http://{}", server.local_addr().unwrap());
    let (home, log) = (address.clone(), asked.clone());
    std::thread::spawn(move || {
        for mut stream in server.incoming().flatten() {
            let head: Vec<_> =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let path = head[0].split(' ').nth(1).unwrap();
            log.lock().unwrap().push(path.to_owned());
            let body = bodies.iter().find(|(known, _)| *known == path).map(|(_, body)| body.clone());
            let (status, body) = body.map_or((404, Vec::new()), |body| (200, body));
            let body = str::from_utf8(&body).map_or(body.clone(), |text| text.replace("HOME", &home).into());
            write!(stream, "HTTP/1.1 {status} X\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len())
                .unwrap();
            stream.write_all(&body).unwrap();
        }
    });
    (address, asked)
}

#[test]
fn files_are_downloaded_once_and_only_whole() {
    let (scene, mut archive) = (Scene::new(), zip::ZipWriter::new(std::io::Cursor::new(Vec::new())));
    for name in ["core.yaml", "eval_meta_data.csv", "eval_data/schema.jsonl"].map(|name| format!("eval_bundle/{name}"))
    {
        let options = zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Deflated);
        archive.start_file(name.as_str(), options).unwrap();
        archive.write_all(&std::fs::read(fixture("tasks").join(name)).unwrap()).unwrap();
    }
    let parquet = std::fs::read(fixture("tasks/piqa.parquet")).unwrap();
    let (address, asked) = serve(vec![
        ("/bundle.zip", archive.finish().unwrap().into_inner()),
        ("/api/datasets/baber/piqa/parquet/default/validation", br#"["HOME/0.parquet"]"#.into()),
        (
            "/api/datasets/Rowan/hellaswag/parquet/default/validation",
            br#"["HOME/0.parquet", "HOME/cut.parquet"]"#.into(),
        ),
        ("/cut.parquet", parquet[..100].into()),
        ("/0.parquet", parquet),
    ]);
    let run = |tasks: &str| {
        let mut command = scene.command(&format!("eval @hf-gpt2 --json {tasks}"));
        command
            .env("HF_ENDPOINT", &address)
            .env("STEPWATCH_CORE_URL", format!("{address}/bundle.zip"))
            .env("NO_PROXY", "*");
        command.env("XDG_CACHE_HOME", scene.path("cache")).env("HF_HOME", scene.path("hub"));
        Finished::of(command.env_remove("HF_HUB_OFFLINE").env_remove("HF_TOKEN"))
    };
    let local = scene.json("eval @hf-gpt2 --task piqa --task core/schema --task-data @tasks");
    for _ in 0..2 {
        assert_eq!(run("--task piqa --task core/schema").ok().json()["tasks"], local["tasks"]);
        assert_eq!(asked.lock().unwrap().len(), 3);
    }
    for _ in 0..2 {
        assert_has(run("--task hellaswag").stderr, "cut.parquet is not a whole Parquet file");
    }
    assert_has(run("--task winogrande").stderr, "winogrande/validation.jsonl or .parquet, for --task-data");
}

#[test]
fn own_choices_read_the_same_from_a_spreadsheet_and_are_never_guessed_at() {
    let scene = Scene::with_steps(&[88]);
    let rows = std::fs::read_to_string(fixture("tasks/piqa/validation.jsonl")).unwrap();
    let rows: Vec<Value> = rows.lines().map(|row| serde_json::from_str(row).unwrap()).collect();
    let run = |answer: &dyn Fn(&Value) -> String, more: &str| {
        let line = |row: &Value| format!("{};{};{}; ;{} \r\n", row["goal"], row["sol1"], row["sol2"], answer(row));
        scene.write("t/quiz.csv", format!("\u{feff}Q;a;b;c;Answer\r\n{}", rows.iter().map(line).collect::<String>()));
        let fields = r#"prompt: "Question: {{ q }}\nAnswer:", choices: ["{{ a }}", "{{ b }}", "{{ c }}"]"#;
        scene.write("t/quiz.yaml", format!("{{kind: multiple_choice, data: quiz.csv, {fields}{more}}}"));
        scene.run("eval @hf-gpt2 --task t/quiz.yaml --items --json")
    };
    let label = |row: &Value| row["label"].as_u64().unwrap() as usize;
    let trimmed = rows.iter().map(|row| row.to_string().replace(" \",\"sol1", "\",\"sol1") + "\n");
    scene.write("piqa/validation.jsonl", trimmed.collect::<String>());
    let expected = rights(&scene.json("eval @hf-gpt2 --task piqa --task-data . --items")["items"]["piqa"]);
    let text = |row: &Value| row[["sol1", "sol2"][label(row)]].as_str().unwrap().to_owned();
    for answer in [
        &text as &dyn Fn(&Value) -> String,
        &|row| ["A", "b"][label(row)].into(),
        &|row| label(row).to_string(),
        &|row| (label(row) + 1).to_string(),
    ] {
        assert_eq!(rights(&run(answer, "").ok().json()["items"]["quiz"]), expected);
    }
    run(&|_| "1".into(), "").refused(2, &["quiz.csv", "answer_is: index", "answer_is: number"]);
    run(&|_| "1".into(), ", answer_is: number").ok();
    run(&|_| "C".into(), "").refused(2, &["row 1", "the answer C"]);
    run(&text, ", answer: solution").refused(2, &["no column solution", "Q, a, b, c, Answer"]);
    run(&text, ", header: '{{ topic }}'").refused(2, &["header", "line 2", "Q, a, b, c, Answer"]);
    run(&text, ", shot: 2").refused(2, &["did you mean `shots`"]);
}

#[test]
fn replies_are_those_of_pytorch_and_are_marked() {
    let (scene, expected) = (Scene::new(), read_json(fixture("hf-llama/expected.json")));
    let first = &expected["generation"]["prompts"][0];
    let reply = first["continuation_text"].as_str().unwrap().trim_start().split_once('.').unwrap().0;
    let row = |answer: &str| json!({"prompt": first["prompt"], "answer": answer}).to_string() + "\n";
    scene.write("rows.jsonl", [reply, reply.split(' ').next().unwrap(), "zebra", "^[a-z ]+$"].map(row).concat());
    let kinds = [
        ("exact_match", [true, false, false, false]),
        ("contains", [true, true, false, false]),
        ("regex", [true, true, false, true]),
    ];
    for (kind, marks) in kinds {
        scene.write("own.yaml", format!("{{kind: {kind}, data: rows.jsonl, until: ['.']}}"));
        let found = scene.json("eval @hf-llama --task own.yaml --items");
        assert_eq!((rights(&found["items"]["own"]), &found["items"]["own"][0]["given"]), (marks.into(), &reply.into()));
    }
}

fn with_quiz(steps: &[u64]) -> Scene {
    let scene = Scene::with_steps(steps);
    ["endings.yaml", "endings.jsonl"]
        .iter()
        .for_each(|name| copy(repo("examples/overfit").join(name), scene.path(name)));
    scene
}

fn tested(run: &Value, task: &str) -> Vec<u64> {
    states(run).into_iter().map(|(step, _)| step).filter(|&step| at(run, step)["tasks"][task].is_object()).collect()
}

#[test]
fn watch_stores_every_nth_and_compare_pairs_the_items() {
    let scene = with_quiz(&[22, 44, 66, 88, 110]);
    let config = |tasks: Value| {
        scene.write(
            "watch.yaml",
            json!({"dir": "out", "prompts": "none", "task_data": fixture("tasks"), "tasks": tasks}).to_string(),
        )
    };
    config(json!(["endings.yaml", {"name": "core", "every": 2, "limit": 12}]));
    let run = scene.once("--config watch.yaml");
    assert_eq!((tested(&run, "endings"), tested(&run, "core_partial")), (vec![22, 44, 66, 88, 110], vec![44, 88]));

    let [a, b] = [22, 110].map(|step| scene.json(&format!("eval out/checkpoint-{step} --task endings.yaml --items")));
    assert_eq!(at(&run, 110)["tasks"], b["tasks"]);
    let pairs = || rights(&a["items"]["endings"]).into_iter().zip(rights(&b["items"]["endings"]));
    let [gained, lost] = [(false, true), (true, false)].map(|flip| pairs().filter(|pair| *pair == flip).count());
    let found = &scene.json("compare out@22 out --task endings")["tasks"]["endings"];
    assert_eq!((&found["gained"]["count"], &found["lost"]["count"]), (&gained.into(), &lost.into()));
    assert_close(&found["difference"], (gained as f64 - lost as f64) / 40.0);
    assert_close(&found["p_value"], stepwatch::stats::tasks::mcnemar(gained, lost));
    assert_has(scene.run("compare out@22 out --task endings").ok().stdout, &format!("gained {gained}"));
    let core = &scene.json("compare out@44 out --task core")["tasks"]["core_partial"];
    let centred = |step| at(&run, step)["tasks"]["core_partial"]["centred"].as_f64().unwrap();
    assert_close(&core["difference"], centred(88) - centred(44));
    assert_has(scene.run("status --csv").ok().stdout, "endings_accuracy,endings_accuracy_margin,endings_accuracy_n");
    assert_eq!(scene.count("scores WHERE task = 'endings' AND metric = 'accuracy' AND margin > 0"), 5);

    scene.save_in("other", 88, 88);
    for (flags, why) in
        [("--shots 1", "different shots (0 and 1)"), ("--limit 30", "different subsets (40 and 30 items)")]
    {
        scene.once(&format!("other --prompts none --task endings.yaml {flags}"));
        scene.run("compare out other --task endings").refused(1, &[why]);
        scene.run("compare out other").refused(1, &[why]);
    }

    // Edited items are scored afresh, and the old results stay stored.
    let stored = scene.count("task_results");
    scene.write("endings.jsonl", std::fs::read_to_string(scene.path("endings.jsonl")).unwrap().replacen("The", "A", 1));
    assert_eq!(tested(&scene.once("--config watch.yaml"), "endings").len(), 5);
    assert_eq!(scene.count("task_results"), stored + 5);
}

#[test]
fn a_task_gives_way_to_a_new_checkpoint_and_goes_on_where_it_stopped() {
    let scene = with_quiz(&[22]);
    scene.write("endings.jsonl", std::fs::read_to_string(scene.path("endings.jsonl")).unwrap().repeat(3));
    // While `hold` exists, a worker's reports stop after its first outcomes. Its jobs are logged.
    let script = r#"tee -a jobs | "$@" | while IFS= read -r line; do
        printf '%s\n' "$line"
        case $line in *Outcomes*) while [ -e hold ]; do touch held; sleep 0.05; done;; *Done*) kill 0;; esac
    done"#;
    scene.write("launch.sh", script);
    scene.write("hold", "");
    scene.write("watch.yaml", "launcher: [sh, launch.sh]\ntasks: [endings.yaml]");
    let daemon = scene.watch(&format!("{SCORING} --config watch.yaml"));
    wait_for("the task to be under way", || scene.path("held").exists().then_some(()));
    scene.save(44, 44);
    let run = scene.wait_for_steps(&[22, 44]);
    assert_scored_as(&run, 44, 44);
    assert!(tested(&run, "endings").is_empty());
    std::fs::remove_file(scene.path("hold")).unwrap();

    let run = wait_for("both results", || Some(scene.status()).filter(|run| tested(run, "endings") == [22, 44]));
    assert_has(std::fs::read_to_string(scene.path("jobs")).unwrap(), r#""first":0,"outcomes":[{"right""#);
    assert_eq!(at(&run, 22)["tasks"], scene.json("eval out/checkpoint-22 --task endings.yaml")["tasks"]);
    let score = daemon.metric(r#"task_score{run="out",task="endings",metric="accuracy"}"#);
    assert_eq!(score, at(&run, 44)["tasks"]["endings"]["accuracy"].as_f64());
    assert_eq!(daemon.metric(r#"task_items{run="out",task="endings"}"#), Some(120.0));
}

#[test]
fn a_task_that_cannot_run_costs_neither_the_loss_nor_the_other_tasks() {
    let scene = with_quiz(&[22]);
    let finished =
        scene.run(&format!("watch --once --json {SCORING} --task gsm8k --task endings.yaml --task-data @tasks"));
    let run = &finished.json()["runs"][0];
    assert_scored_as(run, 22, 22);
    assert_eq!((finished.code, tested(run, "endings")), (Some(1), vec![22]));
    assert_has(at(run, 22)["error"].to_string(), "gsm8k");
}

#[test]
#[ignore = "needs torch and transformers"]
fn a_scorer_gives_the_same_outcomes() {
    let scene = Scene::new();
    let line = "eval @hf-gpt2 --task-data @tasks --task lambada_openai --task core/words --task piqa --items --json";
    let scorer = format!("python {}", repo("examples/scorer.py").display());
    let [ours, theirs] =
        [&[][..], &["--scorer", &scorer]].map(|more| Finished::of(scene.command(line).args(more)).ok().json());
    for task in ["lambada_openai", "core/words", "piqa"] {
        assert_eq!(rights(&ours["items"][task]), rights(&theirs["items"][task]), "{task}");
    }
    assert!(rights(&ours["items"]["core/words"]).contains(&true));
}
