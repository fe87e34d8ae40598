//! Data files as users have them.

use std::io::Write;
use std::os::unix::fs::FileExt;

use serde_json::{Value, json};

use crate::support::*;

fn texts(scene: &Scene) -> Vec<String> {
    let lines = std::fs::read_to_string(scene.path("val.jsonl")).unwrap();
    lines
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap()["text"].as_str().unwrap().to_owned())
        .collect()
}

fn rows(texts: &[String], row: impl Fn(&str) -> Value) -> String {
    texts.iter().map(|text| row(text).to_string() + "\n").collect()
}

#[track_caller]
fn scored(scene: &Scene, val: &str) -> Value {
    scene.json(&format!("eval @hf-llama --prompts none --val {val}"))["splits"]["val"].take()
}

#[track_caller]
fn assert_whole_text(found: &Value) {
    let totals = &read_json(fixture("hf-llama/expected.json"))["totals"];
    assert_eq!((&found["tokens"], &found["bytes"]), (&totals["tokens"], &totals["bytes"]));
    assert_close(&found["loss"], totals["loss"].as_f64().unwrap());
}

#[test]
fn every_format_gives_the_same_sample_and_pytorchs_loss() {
    let scene = Scene::new();
    let mut texts = texts(&scene);
    texts.reverse();
    let lines = rows(&texts, |text| json!({"id": "x", "text": text}));
    let table = |delimiter: u8| {
        let mut writer = csv::WriterBuilder::new().delimiter(delimiter).from_writer(Vec::new());
        [["source", "Text"]]
            .into_iter()
            .chain(texts.iter().map(|text| ["a, b", text]))
            .for_each(|row| writer.write_record(row).unwrap());
        String::from_utf8(writer.into_inner().unwrap()).unwrap()
    };
    let windows = |text: &str| format!("\u{feff}{}\r\n\r\n", text.replace('\n', "\r\n"));
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(lines.as_bytes()).unwrap();
    scene.write("a.jsonl.gz", gzip.finish().unwrap());
    scene.write("a.jsonl.zst", zstd::encode_all(lines.as_bytes(), 1).unwrap());
    scene.write("windows.jsonl", windows(&lines.replace('\n', "\n\n")));
    scene.write("utf16.jsonl", windows(&lines).encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    scene.write(
        "array.json",
        serde_json::to_string_pretty(&texts.iter().map(|text| json!({"body": text, "n": 1})).collect::<Vec<_>>())
            .unwrap(),
    );
    scene.write("strings.json", json!(texts).to_string());
    scene.write("a.csv", table(b','));
    scene.write("excel.csv", windows(&table(b';')));
    scene.write("a.tsv", table(b'\t'));
    scene.write("shards/README.md", "Not data.");
    texts
        .chunks(15)
        .enumerate()
        .for_each(|(index, part)| scene.write(&format!("shards/{index}.jsonl"), rows(part, |text| json!(text))));

    let part = scored(&scene, "val.jsonl --sample-bytes 4000");
    assert!((2000..=4000).contains(&part["bytes"].as_u64().unwrap()));
    let parquet = "@nanochat-head/base_data_climbmix/shard_00001.parquet";
    for val in [
        "a.jsonl.gz",
        "a.jsonl.zst",
        "windows.jsonl",
        "utf16.jsonl",
        "array.json",
        "strings.json",
        "a.csv",
        "excel.csv",
        "a.tsv",
        "shards",
        "shards/*.jsonl",
        parquet,
    ] {
        assert_whole_text(&scored(&scene, val));
        assert_eq!(scored(&scene, &format!("{val} --sample-bytes 4000")), part, "{val}");
    }
}

#[test]
#[ignore = "needs datasets and transformers"]
fn what_datasets_saves_is_read() {
    let scene = Scene::new();
    python("tables.py", &[scene.path("").as_os_str()]);
    for val in ["arrow", "zstd.parquet", "pandas.csv", "ids", "ids.parquet"] {
        assert_whole_text(&scored(&scene, val));
    }
}

#[test]
fn token_ids_are_scored_as_stored() {
    let scene = Scene::new();
    let expected = read_json(fixture("hf-llama/expected.json"));
    let ids: Vec<u32> = serde_json::from_value(expected["first_document"]["token_ids"].clone()).unwrap();
    let narrow: Vec<u8> = ids.iter().flat_map(|&id| (id as u16).to_le_bytes()).collect();
    let header = |magic: u32, version: u32| {
        bytemuck::cast_slice(&[&[magic, version, ids.len() as u32][..], &[0; 253]].concat()).to_vec()
    };
    scene.write("bare.bin", &narrow);
    scene.write("gpt2.bin", [header(20_240_520, 1), narrow].concat());
    scene.write("llama.bin", [header(20_240_801, 7), bytemuck::cast_slice(&ids).to_vec()].concat());
    scene.write("ids.jsonl", json!({"input_ids": ([&[510], &ids[..], &[511]].concat()), "attention_mask": ([vec![1; ids.len() + 1], vec![0]].concat())}).to_string());
    scene.write("text.txt", texts(&scene)[0].replace('\n', "\r\n"));
    for val in ["bare.bin", "gpt2.bin", "llama.bin", "ids.jsonl", "text.txt"] {
        let (found, wanted) = (scored(&scene, val), &expected["documents"][0]);
        assert_eq!((&found["tokens"], &found["bytes"]), (&wanted["tokens"], &wanted["bytes"]), "{val}");
        assert_close(&found["loss"], wanted["nll"].as_f64().unwrap() / wanted["tokens"].as_f64().unwrap());
        assert!(found["loss_margin"].is_number(), "one document's margin comes from its windows");
    }
    scene.write("other.bin", [0xff; 64]);
    scene.run("eval @hf-llama --val other.bin").refused(1, &["other.bin", "another tokenizer"]);
}

#[test]
fn an_ambiguous_column_is_an_error_that_lists_them() {
    let scene = Scene::new();
    scene.write("two.jsonl", rows(&texts(&scene), |text| json!({"title": "t", "article": text})));
    scene.run("eval @hf-llama --val two.jsonl").refused(1, &["two.jsonl", "text_field", "title, article"]);
    scene.run("eval @hf-llama --val two.jsonl --text-field body").refused(1, &["no column body", "title, article"]);
    assert_whole_text(&scored(&scene, "two.jsonl --text-field article"));
}

#[test]
fn long_documents_are_cut_unless_all_is_asked_for() {
    let scene = Scene::new();
    let text = texts(&scene).join("\n").repeat(2);
    scene.write("long.txt", &text);
    let [cut, whole] = ["long.txt", "long.txt --sample-bytes all"].map(|val| scored(&scene, val));
    assert_eq!((&cut["documents"], &whole["documents"]), (&json!(3), &json!(1)));
    assert_eq!(
        (&cut["bytes"], &whole["bytes"], &whole["characters"]),
        (&json!(text.len()), &json!(text.len()), &json!(text.chars().count()))
    );
}

#[test]
fn a_hundred_gigabytes_are_probed_and_not_read() {
    let scene = Scene::new();
    // A sparse file: zero is a token like any other. Reading it whole would outlast any test run.
    let file = std::fs::File::create(scene.path("huge.bin")).unwrap();
    file.write_all_at(&[0; 2], (100 << 30) - 2).unwrap();
    let found = scored(&scene, "huge.bin --sample-bytes 16KiB");
    assert!((8 << 10..=16 << 10).contains(&found["bytes"].as_u64().unwrap()));
}

#[test]
fn validation_documents_in_the_training_data_are_counted() {
    let scene = Scene::with_steps(&[22]);
    scene.write(
        "leaky.jsonl",
        rows(&texts(&scene)[..3], |text| json!({"text": text})) + &json!({"text": "Something else."}).to_string(),
    );
    let run = scene.once("out --val val.jsonl --train leaky.jsonl --prompts none");
    assert_eq!(run["sets"][0]["documents_in_training"], 3);
    assert_has(run["notes"].to_string(), "3 of the 40 documents of val are also in the training data");
}

#[test]
fn a_document_is_found_in_training_data_that_is_cut_into_shorter_pieces() {
    let scene = Scene::new();
    scene.write("one.txt", "The baker sold bread. ".repeat(40));
    let found = scene.json("eval @hf-llama --val one.txt --train one.txt --sample-bytes 1000 --prompts none");
    assert_has(found["notes"].to_string(), "1 of the 1 documents of val are also in the training data");
}

#[test]
fn a_sheet_and_a_config_from_windows_read_the_same() {
    let scene = Scene::with_steps(&[88]);
    scene.write("p.txt", "\u{feff}The baker \r\n\r\nOn Monday, Mina counted\r\n");
    scene.write("watch.yaml", "\u{feff}dir: out\r\n\r\nprompts: p.txt\r\nmax_new_tokens: 24\r\nignore_eos: true\r\n");
    scene.once("--config watch.yaml");
    let (found, wanted) = (scene.json("samples"), read_json(fixture("overfit.expected.json")));
    for index in 0..2 {
        assert_eq!(
            found["prompts"][index]["samples"][0]["token_ids"],
            wanted["generation"]["prompts"][index]["continuation_ids"]
        );
    }
}

#[test]
fn what_spreadsheets_and_people_put_around_a_table_is_not_text() {
    let scene = Scene::with_steps(&[88]);
    let tables = [
        "id,text\n1,The baker\n2,\"He said \"\"no\"\"\"\n",
        "Report,\r\n,\r\nid,text\r\n1,The baker\r\n2,\"He said \"\"no\"\"\"\r\n",
        "sep=;\n# Exported: today\nid;text\n1;The baker\n2;\"He said \"\"no\"\"\"\n",
        "```csv\nid, text\n1, The baker\n2, \"He said \"\"no\"\"\"\n```\n",
        ",text\n1,The baker\n2,\"He said \"\"no\"\"\"\n",
    ];
    for table in tables {
        scene.write("table.csv", table);
        let found = scene.json("score out table.csv");
        assert_eq!(
            found["documents"].as_array().unwrap().iter().map(|one| &one["bytes"]).collect::<Vec<_>>(),
            [9, 12],
            "{table}"
        );
    }
}

#[test]
fn tokens_labelled_minus_100_are_context_only() {
    let (scene, first) = (Scene::new(), read_json(fixture("hf-gpt2/expected.json"))["first_document"].take());
    let (ids, losses) = (&first["token_ids"].as_array().unwrap()[..30], &first["nll"].as_array().unwrap()[..30]);
    let labels = [&vec![json!(-100); 11], &ids[10..]].concat();
    let prefix = read_json(fixture("hf-gpt2/config.json"))["bos_token_id"].take();
    scene.write("ids.jsonl", json!({"input_ids": ([&[prefix], ids].concat()), "labels": labels}).to_string());
    for (flags, from) in [("", 10), ("--turns all", 0)] {
        let found = scene.json(&format!("eval @hf-gpt2 --prompts none --val ids.jsonl {flags}"));
        let total: f64 = losses[from..].iter().map(|loss| loss.as_f64().unwrap()).sum();
        assert_close(&found["splits"]["val"]["loss"], total / (30 - from) as f64);
    }
}
