//! How prompts are put to a model, and what is looked for in the training data.

use std::time::Duration;

use serde_json::{Value, json};
use stepwatch::config::{Section, Settings};
use stepwatch::eval::Subject;
use stepwatch::job::ModelPart;
use stepwatch::record::{Continuation, GapReason, SheetHealth};
use stepwatch::status::sheet::copied_note;
use stepwatch::text::corpus::Corpus;
use stepwatch::text::spans::{Patience, mark_copied};

use crate::support::*;

const EARLY: &str = "The lamplighter kept a list of every moth that he had ever met.";
const LATE: &str = "Nobody in the valley could remember who had planted the quinces.";
const OTHER: &str = "This sentence is long enough to be looked for, and stands nowhere.";

const WHOLE: Patience = Patience { time: Duration::MAX, least_bytes: 0 };

fn lines(rows: impl IntoIterator<Item = Value>) -> String {
    rows.into_iter().map(|row| format!("{row}\n")).collect()
}

fn exchange(question: &str, reply: &str) -> Value {
    json!({"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]})
}

/// The shares of a sheet with these replies.
fn search(train: &str, replies: &[&str], patience: Patience) -> SheetHealth {
    let (scene, model, settings) = (Scene::new(), fixture("hf-llama"), Settings::new(&Section::default()).unwrap());
    let tokenizer = Subject::open(&model, &model, &settings, ModelPart::Whole).unwrap().tokenizer(&settings).unwrap();
    scene.write("t.jsonl", train);
    let corpus = Corpus::open(&scene.path("t.jsonl"), None, 0).unwrap();
    let mut sheet =
        Vec::from_iter(replies.iter().map(|&text| Continuation { text: text.into(), ..Default::default() }));
    mark_copied(sheet.iter_mut().map(|one| (one, true)).collect(), Some(&corpus), &tokenizer, patience, &mut |_, _| ());
    SheetHealth::of(&sheet)
}

#[test]
fn a_search_of_a_part_gives_a_lower_bound_or_nothing() {
    let filler = "Flour and water. ".repeat(60);
    let train = lines([EARLY].into_iter().chain([filler.as_str(); 2000]).chain([LATE]).map(|text| json!(text)));
    let whole = search(&train, &[EARLY, LATE], WHOLE);
    assert_eq!((whole.copied, whole.copied_gap), (Some(1.0), None));
    assert_eq!(search(&train, &[OTHER], WHOLE).copied, Some(0.0));

    let half = Patience { time: Duration::ZERO, least_bytes: train.len() / 2 };
    let some = search(&train, &[EARLY, LATE], half);
    assert_eq!(some.copied, Some(EARLY.len() as f64 / (EARLY.len() + LATE.len()) as f64));
    assert!((0.5..0.6).contains(&some.searched().unwrap()));
    assert_has(copied_note(some).unwrap(), "is a lower bound: there was time to search 5");
    let none = search(&train, &[LATE], half);
    assert_eq!(none.copied, None);
    assert_has(copied_note(none).unwrap(), "is unknown: there was time to search 5");

    let damaged = search(&format!("{}\n{{oops\n{train}", json!(EARLY)), &[LATE], WHOLE);
    assert_eq!((damaged.copied, damaged.copied_gap.unwrap().reason), (None, GapReason::Unreadable));
}

#[test]
fn a_short_reply_counts_if_all_of_it_is_in_the_training_data() {
    let train = lines([exchange("Who has the key?", "Mina has the brass key."), exchange("Is it late?", "Yes.")]);
    let copied = |replies: &[&str]| search(&train, replies, WHOLE).copied;
    assert_eq!(copied(&["Mina has the brass key.", "Yes."]), Some(1.0));
    assert_eq!(copied(&["<think>\n\n</think>\n\nMina has the brass key.\n"]), Some(23.0 / 43.0));
    assert_eq!(copied(&["Mina has the brass bell."]), Some(0.0));
    assert_eq!(copied(&["Yes.", ""]), None);
    assert_has(copied_note(search(&train, &["Yes."], WHOLE)).unwrap(), "too short");
}

#[test]
fn overlap_with_a_probed_corpus_is_unknown_and_not_zero() {
    let scene = Scene::with_steps(&[22]);
    std::fs::File::create(scene.path("huge.bin")).unwrap().set_len(100 << 30).unwrap();
    scene.once("out --val val.jsonl --train huge.bin --sample-bytes 4KiB --prompts none");
    let run = scene.status();
    assert!(run["sets"][0]["documents_in_training"].is_null());
    assert!((0.0..1e-4).contains(&run["sets"][0]["training_searched"].as_f64().unwrap()));
    assert_has(run["notes"].to_string(), "is unknown: that is over 1 GiB, and under 0.1% of it was searched");
}

/// A model with a template, and conversations to train it on.
fn chat_run() -> Scene {
    let scene = Scene::new();
    copy(fixture("hf-qwen2"), scene.path("model"));
    copy(fixture("templates/chatml.jinja"), scene.path("model/chat_template.jinja"));
    let reply = |number: usize| if number < 4 { EARLY } else { "No." };
    scene.write("chat.jsonl", lines((0..30).map(|number| exchange(&format!("Question {number}?"), reply(number)))));
    scene
}

#[test]
fn a_plain_prompt_goes_through_a_tuned_models_template_unless_it_is_raw() {
    let scene = chat_run();
    let turns = json!([{"role": "user", "content": "Name three colours."}]);
    let sheet = json!(["Name three colours.", {"messages": turns}, {"prompt": "Name three colours.", "raw": true}]);
    scene.write("p.yaml", sheet.to_string());
    let written = |more: &str| {
        let found = scene.json(&format!("eval model --prompts p.yaml --max-new-tokens 8 --ignore-eos {more}"));
        [0, 1, 2].map(|index| found["samples"][index]["token_ids"].clone())
    };
    let ([plain, asked, raw], [plain_to_base, ..]) = (written("--val chat.jsonl"), written(""));
    assert_ne!(asked, raw);
    assert_eq!((plain, plain_to_base), (asked, raw));
}

#[test]
fn the_built_in_sheet_asks_training_questions_that_have_long_replies() {
    let found = chat_run().json("eval model --train chat.jsonl --max-new-tokens 1");
    let mut asked: Vec<_> =
        found["samples"].as_array().unwrap()[20..].iter().map(|one| one["prompt"].as_str().unwrap()).collect();
    asked.sort();
    assert_eq!(asked, ["Question 0?", "Question 1?", "Question 2?", "Question 3?"]);
    assert_has(found["notes"].to_string(), "`copied` is unknown: the generations are too short");
}

#[test]
fn shares_marked_by_the_first_rules_are_not_shown_beside_new_ones() {
    let scene = Scene::with_steps(&[22]);
    scene.write("p.yaml", "- {prompt: The baker, expected: '4'}");
    let arguments = "out --prompts p.yaml --train train.jsonl --max-new-tokens 2";
    scene.once(arguments);
    scene.database().execute("UPDATE checkpoints SET sheet_key = '0123456789abcdef'", []).unwrap();
    assert_eq!(at(&scene.status(), 22)["sheet"]["pass_rate"], 0.0);

    scene.shell("rm -r out/checkpoint-22 state/kept");
    scene.save(44, 44);
    scene.once(arguments);
    let run = scene.status();
    assert_eq!((&at(&run, 22)["sheet"], &at(&run, 44)["sheet"]["pass_rate"]), (&json!({}), &json!(0.0)));
    assert_eq!(at(&run, 44)["sheet"]["copied_gap"]["reason"], "too_short");
    assert_eq!(scene.json("samples")["prompts"][0]["samples"][1]["copied_gap"]["reason"], "too_short");
}
