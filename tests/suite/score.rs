//! `stepwatch score`: each document's figures, and the three things done with them.

use std::fs;
use std::process::Command;

use rand::SeedableRng;
use rand::seq::SliceRandom;
use serde_json::{Value, json};

use crate::support::*;

fn lines(scene: &Scene, name: &str) -> Vec<String> {
    fs::read_to_string(scene.path(name)).unwrap().lines().map(str::to_owned).collect()
}

fn texts(scene: &Scene, name: &str) -> Vec<String> {
    let text = |line: &String| serde_json::from_str::<Value>(line).unwrap()["text"].as_str().unwrap().to_owned();
    lines(scene, name).iter().map(text).collect()
}

fn write_texts(scene: &Scene, name: &str, texts: impl IntoIterator<Item = String>) {
    scene.write(name, texts.into_iter().map(|text| json!({"text": text}).to_string() + "\n").collect::<String>());
}

fn figures(found: &Value, key: &str) -> Vec<Value> {
    found["documents"].as_array().unwrap().iter().map(|document| document[key].clone()).collect()
}

#[test]
fn each_document_has_pytorchs_loss_in_input_order_and_an_empty_one_keeps_its_place() {
    let scene = Scene::with_steps(&[88]);
    // Several batches' worth.
    write_texts(
        &scene,
        "many.jsonl",
        [String::new()].into_iter().chain(texts(&scene, "val.jsonl").into_iter().cycle().take(400)),
    );
    let (found, expected) = (scene.json("score out many.jsonl"), read_json(fixture("overfit.expected.json")));
    assert_eq!(figures(&found, "index"), (0..=400).map(Value::from).collect::<Vec<_>>());
    assert_eq!((&found["documents"][0]["tokens"], &found["documents"][0]["bpb"]), (&0.into(), &Value::Null));
    for (found, expected) in
        found["documents"].as_array().unwrap()[1..].iter().zip(expected["documents"].as_array().unwrap().iter().cycle())
    {
        let [nats, tokens, bytes] = ["nll", "tokens", "bytes"].map(|key| expected[key].as_f64().unwrap());
        assert_close(&found["loss"], nats / tokens);
        assert_close(&found["bpb"], nats / bytes / 2f64.ln());
    }
}

#[test]
fn a_bad_row_ends_the_stream_with_whole_json_and_writes_nothing() {
    let scene = Scene::with_steps(&[88]);
    scene.write("bad.jsonl", fs::read_to_string(scene.path("val.jsonl")).unwrap().repeat(10) + "{oops\n");
    let finished = scene.run("score out bad.jsonl --json --keep-top 50% --out new.jsonl");
    finished.refused(1, &["line 401 is not JSON"]);
    assert!(finished.json()["error"].is_string() && !scene.path("new.jsonl").exists());
    scene.run("score out val.jsonl --keep-top 50% --out val.jsonl").refused(2, &["exists"]);
    scene.run("score out val.jsonl --keep-top 50% --out new.csv").refused(2, &["own format"]);
}

#[test]
fn training_text_shows_as_a_leak_and_unseen_text_does_not() {
    let scene = Scene::with_steps(&[154]);
    let leak =
        |texts: &str, reference: &str| scene.json(&format!("score out {texts} --reference {reference}"))["leak"].take();
    let trained = leak("train.jsonl", "val.jsonl");
    assert!(trained["answer"] == "leak" && trained["auc"].as_f64().unwrap() > 0.9, "{trained}");

    let mut unseen = texts(&scene, "val.jsonl");
    unseen.sort_by_key(String::len);
    for (name, part) in [
        ("even", unseen.iter().step_by(2)),
        ("odd", unseen[1..].iter().step_by(2)),
        ("few", unseen[1..].iter().step_by(4)),
        ("long", unseen[20..].iter().step_by(1)),
    ] {
        write_texts(&scene, &format!("{name}.jsonl"), part.cloned());
    }
    let answers = ["odd", "few", "long"].map(|name| leak(&format!("{name}.jsonl"), "even.jsonl")["answer"].take());
    assert_eq!(answers, ["no_leak", "cannot_tell", "cannot_tell"]);
}

#[test]
#[ignore = "needs torch and transformers"]
fn min_k_and_its_successor_match_their_definitions() {
    let scene = Scene::new();
    let cases = python("leak.py", &[scene.path("").as_os_str()]);
    assert_eq!(cases.len(), 3);
    for case in cases {
        let found = scene.json(&format!("score {} val.jsonl --min-k 20%", case["checkpoint"].as_str().unwrap()));
        assert!(case["documents"].as_array().unwrap().len() > 5);
        for expected in case["documents"].as_array().unwrap() {
            for key in ["min_k", "min_k_plus"] {
                let found = found["documents"][expected["index"].as_u64().unwrap() as usize][key].as_f64().unwrap();
                assert!(
                    (found / expected[key].as_f64().unwrap() - 1.0).abs() < 1e-3,
                    "{key}: {found} against {expected}"
                );
            }
        }
    }
}

#[test]
fn new_documents_are_written_back_as_they_were() {
    let scene = Scene::with_steps(&[88]);
    let (texts, expected) = (texts(&scene, "val.jsonl"), read_json(fixture("overfit.expected.json")));
    let is_new = |one: &Value| one["nll"].as_f64().unwrap() / one["bytes"].as_f64().unwrap() / 2f64.ln() >= 1.0;
    let new: Vec<_> = expected["documents"].as_array().unwrap().iter().map(is_new).collect();
    let count = new.iter().filter(|&&new| new).count();
    assert!((5..35).contains(&count));
    type Row<'a> = &'a dyn Fn(usize) -> String;
    let formats: [(&str, &str, Row); 2] = [
        ("jsonl", "", &|at| {
            format!("{{ \"id\": {at}.10, \"big\": 123456789012345678901234567890, \"text\": {} }}\n", json!(texts[at]))
        }),
        ("csv", "id;text\n", &|at| format!("{at};\"{}\"\n", texts[at].replace('"', "\"\""))),
    ];
    for (ending, head, row) in formats {
        let table =
            |keep: &dyn Fn(&usize) -> bool| head.to_owned() + &(0..40).filter(keep).map(row).collect::<String>();
        scene.write(&format!("all.{ending}"), table(&|_| true));
        let found = scene.json(&format!("score out all.{ending} --keep-above 1 --out new.{ending}"));
        assert_eq!(found["kept"]["documents"], count);
        let bare = |text: String| if ending == "csv" { text.replace('"', "") } else { text };
        assert_eq!(bare(fs::read_to_string(scene.path(format!("new.{ending}"))).unwrap()), bare(table(&|&at| new[at])));
    }

    scene.write("all.json", json!(texts).to_string());
    let wanted = figures(&scene.json("score out new.jsonl"), "bytes");
    for (from, to) in [("all.json", "new.json"), ("all.jsonl", "new.jsonl.gz"), ("all.csv", "new.csv.zst")] {
        scene.json(&format!("score out {from} --keep-top {}% --out {to}", count as f64 * 2.5));
        assert_eq!(figures(&scene.json(&format!("score out {to}")), "bytes"), wanted, "{to}");
    }
    scene.write("all.txt", "The baker weighed the basket.\r\n\r\nqzx jvk wqq\r\n");
    scene.json("score out all.txt --lines --keep-top 50% --out new.txt");
    assert_eq!(lines(&scene, "new.txt"), ["qzx jvk wqq"]);
}

#[test]
#[ignore = "needs datasets"]
fn pyarrow_reads_the_kept_rows_of_parquet_and_arrow() {
    let scene = Scene::with_steps(&[88]);
    python("tables.py", &[scene.path("").as_os_str()]);
    for (from, to, read) in [
        ("zstd.parquet", "a.parquet", "from_parquet"),
        ("ids.parquet", "b.parquet", "from_parquet"),
        ("arrow", "c", "from_file"),
    ] {
        let found = scene.json(&format!("score out {from} --keep-top 25% --out {to}"));
        let is_kept = |(_, bpb): &(usize, Value)| bpb.as_f64() >= found["kept"]["least_bpb"].as_f64();
        let kept: Vec<_> =
            figures(&found, "bpb").into_iter().enumerate().filter(is_kept).map(|(index, _)| index).collect();
        assert_eq!(kept.len(), 10);
        let check = format!(
            "import datasets, glob\n\
             files = lambda path: sorted(glob.glob(path + '/*.arrow')) or [path]\n\
             read = lambda path: [row for file in files(path) for row in datasets.Dataset.{read}(file)]\n\
             assert read('{to}') == [row for index, row in enumerate(read('{from}')) if index in {kept:?}]"
        );
        let mut python = Command::new("python");
        Finished::of(python.args(["-c", &check]).env("HF_HOME", scene.path("hub")).current_dir(scene.path(""))).ok();
    }
}

#[test]
#[ignore = "needs openai-community/gpt2 in the hub cache"]
fn shuffled_misdecoded_and_repeated_text_ranks_above_ordinary_text() {
    let (scene, ordinary) = (Scene::new(), fs::read_to_string(fixture("prose.txt")).unwrap());
    let mut all: Vec<_> = ordinary.lines().map(str::to_owned).collect();
    let count = all.len();
    all.sort_by_key(|text| std::cmp::Reverse(text.len()));
    for text in &all.clone()[..3] {
        let mut words: Vec<_> = text.split(' ').collect();
        words.shuffle(&mut rand_pcg::Pcg64::seed_from_u64(1));
        // UTF-8 read as UTF-16.
        let wide =
            text.as_bytes().as_chunks().0.iter().filter_map(|&pair| char::from_u32(u16::from_le_bytes(pair).into()));
        all.extend([words.join(" "), wide.collect()]);
    }
    all.push("Buy cheap watches now! ".repeat(30));
    write_texts(&scene, "mixed.jsonl", all);
    let gpt2 = crate::fixtures::published_gpt2();
    let found = scene.json(&format!("score {} mixed.jsonl --anomalies 7", gpt2.display()));
    assert!(
        found["anomalies"].as_array().unwrap().iter().all(|one| one["index"].as_u64().unwrap() >= count as u64),
        "{}",
        found["anomalies"]
    );
}
