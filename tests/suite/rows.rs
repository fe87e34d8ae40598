//! Rows of every kind: the tokens that are scored, what is said of them, and what is refused.

use serde_json::{Value, json};

use crate::support::*;

/// A fixture's model with room for long rows, and the files of a folder of `rows` laid over it.
fn scene_for(model: &str, kind: &str) -> Scene {
    let scene = Scene::new();
    copy(fixture(model), scene.path("model"));
    copy(fixture("rows").join(kind), scene.path("model"));
    edit_json(scene.path("model/config.json"), |config| config["max_position_embeddings"] = 512.into());
    scene
}

fn chat_scene() -> Scene {
    scene_for("hf-llama", "tools-column")
}

/// The first row as `check` shows it.
fn shown(scene: &Scene, row: Value, flags: &str) -> String {
    scene.write("row.jsonl", row.to_string());
    let found = scene.json(&format!("check --base model --val row.jsonl --prompts none {flags}"));
    let runs: Vec<(String, bool)> = serde_json::from_value(found["runs"][0]["row"].clone()).unwrap();
    let text = runs.into_iter().map(|(text, is_scored)| if is_scored { format!("⟦{text}⟧") } else { text });
    text.collect::<String>().replace("<|begin_of_text|>", "^").replace("<|end_of_text|>", "$")
}

fn turn(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

#[test]
fn each_kind_of_row_gives_the_trainers_tokens_and_loss() {
    let kinds = read_json(fixture("rows/expected.json"));
    assert_eq!(kinds.as_object().unwrap().len(), 21);
    for (kind, expected) in kinds.as_object().unwrap() {
        let scene = scene_for(expected["model"].as_str().unwrap(), kind);
        let found = scene.json("eval model --val model/val.* --prompts none --precision f32")["splits"]["val"].take();
        assert_eq!(found["tokens"], expected["tokens"], "{kind}");
        let difference = found["loss"].as_f64().unwrap() - expected["loss"].as_f64().unwrap();
        assert!(difference.abs() < 2e-4, "{kind}: {found}");
        assert!(expected["bytes"].is_null() || found["bytes"] == expected["bytes"], "{kind}: {found}");
    }
}

#[test]
fn check_marks_what_is_scored() {
    let scene = chat_scene();
    let row = json!({"messages": [turn("user", "Who?\u{1b}[2J"), turn("assistant", "Mina")]});
    assert_eq!(shown(&scene, row.clone(), ""), "^user:\nWho?\u{1b}[2J\nBot:\n⟦Mina$⟧");
    assert_eq!(shown(&scene, row, "--turns all"), "^⟦user:\nWho?\u{1b}[2J\nBot:\nMina$⟧");
    let printed = scene.run("check --base model --val row.jsonl --prompts none").ok().stdout;
    assert_has(&printed, r"Who?\u{1b}[2J\nBot:\n⟦Mina<|end_of_text|>⟧");
    assert_has(&printed, "The loss on val is on the assistant's turns");
}

#[test]
fn other_trainers_spellings_are_read_whole() {
    let scene = chat_scene();
    let call = r#"{"name": "count", "arguments": {"at": 1}}"#;
    let swift = [("user", "Q"), ("assistant", "Wait."), ("tool_call", call), ("tool_response", "12")];
    let cases = [
        (
            json!({"messages": swift.map(|(role, content)| turn(role, content))}),
            format!("^user:\nQ\nBot:\n⟦Wait.CALL {call}$⟧tool:\n12\n"),
        ),
        (
            json!({"system": "S", "query": "Q", "response": 4, "history": "[[\"P\", \"R\"]]"}),
            "^system:\nS\nuser:\nP\nBot:\n⟦R$⟧user:\nQ\nBot:\n⟦4$⟧".into(),
        ),
        (
            json!({"messages": [turn("user", "P"), {"role": "assistant", "content": "R", "train": false}, turn("user", "Q"), turn("assistant", "A")]}),
            "^user:\nP\nBot:\nR$user:\nQ\nBot:\n⟦A$⟧".into(),
        ),
        (
            json!({"conversations": [{"from": "human", "value": "Q"}], "chosen": {"from": "gpt", "value": "A"}, "rejected": {"from": "gpt", "value": "B"}}),
            "^user:\nQ\nBot:\n⟦A$⟧".into(),
        ),
        (json!({"question": "Q", "chosen": "A", "rejected": "B"}), "^user:\nQ\nBot:\n⟦A$⟧".into()),
        (json!({"chosen": "The baker left", "rejected": "The baker came"}), "^The baker⟦ left$⟧".into()),
        (json!({"input_ids": [54, 71, 78], "assistant_masks": [0, 0, 1], "text": "Other"}), "Wh⟦o⟧".into()),
    ];
    for (row, expected) in cases {
        assert_eq!(shown(&scene, row, ""), expected);
    }
}

#[test]
fn what_bears_on_the_text_and_is_not_understood_is_refused_by_name() {
    let scene = chat_scene();
    let with = |reply: Value| json!({"messages": [turn("user", "Q"), reply, turn("assistant", "A")]});
    let cases = [
        (with(turn("critic", "No")), "role critic"),
        (with(turn("function_call", "count the boxes")), "function_call"),
        (with(json!({"role": "assistant", "text": "A"})), "only text"),
        (with(json!({"role": "assistant", "content": "", "function_call": {"name": "count"}})), "function_call"),
        (with(json!({"role": "assistant", "content": "A", "weight": 0.5})), "weight: 0.5"),
        (with(json!({"role": "assistant", "content": "A", "train_detail": []})), "train_detail"),
        (with(json!({"role": "user", "content": [{"type": "image"}]})), "type image"),
        (json!({"messages": [turn("user", "Q")], "images": ["a.png"]}), "images"),
        (json!({"messages": [turn("user", "Q")], "tools": "count"}), "tools"),
        (json!({"question": "Q", "choices": ["a", "b"], "answer": 1}), "choices"),
        (json!({"problem": "Q", "solution": "Since", "answer": "A"}), "solution"),
        (json!({"id": "1011", "data": ["Q", "A"]}), "data"),
        (json!({"topic": "Ropes", "data": ["Who carried it?", "Mina"]}), "data"),
        (json!({"prompt": "Q", "responses": ["a", "b"]}), "responses"),
        (json!({"prompt": "Q", "completion": "A", "system": "S"}), "system"),
        (json!({"prompt": "Q", "completion": "A", "label": false}), "label"),
        (json!({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}), "labels"),
        (json!({"input_ids": [1, 2, 3], "completion_mask": [0, 1]}), "completion_mask"),
        (json!({"input_ids": [1, 2, 3], "seq_lengths": [1, 2]}), "seq_lengths"),
    ];
    for (row, name) in cases {
        scene.write("row.jsonl", row.to_string());
        scene.run("eval model --val row.jsonl --prompts none").refused(1, &["row.jsonl", name]);
    }
}

#[test]
fn a_template_that_hides_the_replies_is_refused_unless_all_turns_count() {
    let scene = chat_scene();
    let turns = [("user", "Q"), ("assistant", "Wait."), ("tool", "12"), ("assistant", "A")];
    scene.write("row.jsonl", json!({"messages": turns.map(|(role, content)| turn(role, content))}).to_string());
    let joined = "{{ messages | map(attribute='content') | join(' ') }}";
    let inside = "{% for m in messages %}{% if m.role != 'tool' %}{{ m.content }}{% endif %}\
                  {% if loop.nextitem and loop.nextitem.role == 'tool' %}{{ loop.nextitem.content }}{% endif %}{% endfor %}";
    for (template, why) in [(joined, "hides where"), (inside, "result inside")] {
        scene.write("model/chat_template.jinja", template);
        scene.run("eval model --val row.jsonl --prompts none").refused(1, &[why, "turns: all"]);
        scene.run("eval model --val row.jsonl --prompts none --turns all").ok();
    }
}

#[test]
fn a_template_may_count_its_turns() {
    let scene = chat_scene();
    let template = "{% for i in range(messages | length) %}<{{ messages[i].role }}>{{ messages[i].content }}.{% endfor %}\
                    {{ '<assistant>' if add_generation_prompt }}";
    scene.write("model/chat_template.jinja", template);
    let row = json!({"messages": [turn("user", "Q"), turn("assistant", "a")]});
    assert_eq!(shown(&scene, row, ""), "<user>Q.<assistant>⟦a.⟧");
}

/// The expected text is what transformers 5.27 renders.
#[test]
fn a_template_writes_values_as_python_does() {
    let scene = chat_scene();
    let value = json!({"b": [1e-7, 2.0, 1e16, null, true], "a": "é'\n🙂", "c": {}});
    let row = json!({"messages": [turn("user", "")], "chat_template_kwargs": {"x": value}});
    let cases = [
        ("x", r#"{'b': [1e-07, 2.0, 1e+16, None, True], 'a': "é'\n🙂", 'c': {}}"#),
        ("x | tojson", r#"{"b": [1e-07, 2.0, 1e+16, null, true], "a": "é'\n🙂", "c": {}}"#),
        (
            "x | tojson(sort_keys=true, ensure_ascii=true, separators=(',', ':'))",
            r#"{"a":"\u00e9'\n\ud83d\ude42","b":[1e-07,2.0,1e+16,null,true],"c":{}}"#,
        ),
        (r#"'<a href="/">it\'s</a>' | e"#, "&lt;a href=&#34;/&#34;&gt;it&#39;s&lt;/a&gt;"),
        ("'tool_call (sub-TASK)' | title", "Tool_call (Sub-Task)"),
        ("[x.c, x.b[:1]] | tojson(indent=1)", "[\n {},\n [\n  1e-07\n ]\n]"),
    ];
    for (expression, expected) in cases {
        scene.write("model/chat_template.jinja", format!("{{{{ bos_token }}}}{{{{ {expression} }}}}"));
        assert_eq!(shown(&scene, row.clone(), "--turns all"), format!("^⟦{expected}⟧"));
    }
}

#[test]
#[ignore = "needs trl and torch"]
fn the_loss_on_a_real_fine_tune_is_the_trainers_own_whatever_it_masks() {
    let scene = Scene::new();
    let runs = python("supervised.py", &[scene.path("").as_os_str()]);
    assert_eq!(runs.len(), 9);
    for trained in runs {
        let name = trained["run"].as_str().unwrap();
        let flags = format!("--val {name}-val.jsonl --prompts none --precision f32");
        let run = scene.once(&format!("{name} {flags} --state state-of-{name}"));
        let losses: Vec<(u64, f64)> = serde_json::from_value(trained["losses"].clone()).unwrap();
        assert_eq!(losses.len(), 4);
        for (step, theirs) in losses {
            let ours = at(&run, step)["splits"]["val"]["loss"].as_f64().unwrap();
            assert!((ours - theirs).abs() < 1e-3, "{name} at step {step}: {ours} is not {theirs}");
        }
        assert_eq!(run["verdict"], "improving", "{name}");
        assert_has(run["notes"].to_string(), "as the trainer was set to learn");
    }
    // Rows that also hold a pair, as UltraFeedback's do, and a column of text that the trainer was told of.
    let rows = std::fs::read_to_string(scene.path("all-val.jsonl")).unwrap();
    let with_pair = |row: &str| {
        let mut row: Value = serde_json::from_str(row).unwrap();
        (row["prompt"], row["chosen"], row["rejected"]) = ("Q".into(), "A".into(), "B".into());
        row.to_string() + "\n"
    };
    scene.write("paired.jsonl", rows.lines().map(with_pair).collect::<String>());
    scene.write("texts.jsonl", json!({"text": "Not this.", "formatted": "This"}).to_string());
    let split = |file: &str| scene.json(&format!("eval all --val {file} --prompts none"))["splits"]["val"].take();
    assert_close(&split("paired.jsonl")["loss"], split("all-val.jsonl")["loss"].as_f64().unwrap());
    assert_eq!((&split("paired.jsonl")["preference"], &split("texts.jsonl")["bytes"]), (&Value::Null, &json!(4)));

    let scored = scene.json("score cut cut-val.jsonl")["documents"].take();
    assert!(scored.as_array().unwrap().iter().all(|document| document["tokens"].as_u64() > Some(0)), "{scored}");

    let notes = scene.json("eval all --val all-val.jsonl --prompts none --turns assistant")["notes"].to_string();
    assert_has(notes, "is on the assistant's turns, while the trainer was set to learn all turns");
}
