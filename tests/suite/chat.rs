//! Conversations: their spellings, their templates, and which of their tokens count.

use serde_json::{Value, json};
use stepwatch::config::{Section, Settings, Turns};
use stepwatch::eval::Subject;
use stepwatch::job::ModelPart;
use stepwatch::record::Document;
use stepwatch::text::windows::Encoded;
use stepwatch::text::{Reading, Tokenizer};

use crate::support::*;

pub fn tokenizer_of(checkpoint: &std::path::Path) -> Tokenizer {
    let settings = Settings::new(&Section::default()).unwrap();
    Subject::open(checkpoint, checkpoint, &settings, ModelPart::Whole).unwrap().tokenizer(&settings).unwrap()
}

fn encode(tokenizer: &Tokenizer, messages: &Value) -> (Vec<u32>, Vec<bool>) {
    let encoded = Encoded::new(
        &Document::Chat(serde_json::from_value(messages.clone()).unwrap()),
        tokenizer,
        &Reading::with(Some(Turns::Assistant), &Default::default()),
    )
    .unwrap();
    (encoded.tokens, encoded.mask.unwrap())
}

/// The text of the tokens that count.
fn scored_text(tokenizer: &Tokenizer, messages: &Value) -> String {
    let (tokens, mask) = encode(tokenizer, messages);
    tokenizer
        .decode(&tokens.into_iter().zip(mask).filter_map(|(token, counts)| counts.then_some(token)).collect::<Vec<_>>())
        .unwrap()
}

#[test]
#[ignore = "needs torch and transformers"]
fn tokens_masks_and_loss_match_apply_chat_template() {
    let scene = Scene::new();
    let cases = python("chat.py", &[scene.path("").as_os_str()]);
    assert_eq!(cases.len(), 6);
    for case in cases {
        let (checkpoint, conversations) =
            (case["checkpoint"].as_str().unwrap(), case["conversations"].as_array().unwrap());
        let tokenizer = tokenizer_of(checkpoint.as_ref());
        for (index, messages) in conversations.iter().enumerate() {
            let (tokens, mask) = encode(&tokenizer, messages);
            assert_eq!(json!(tokens), case["tokens"][index], "{checkpoint}");
            assert_eq!(json!(mask.into_iter().map(u8::from).collect::<Vec<_>>()), case["masks"][index], "{checkpoint}");
        }
        scene.write(
            "chat.jsonl",
            conversations.iter().map(|messages| json!({"messages": messages}).to_string() + "\n").collect::<String>(),
        );
        scene.write("sheet.yaml", json!([{"messages": [conversations[0][0]]}]).to_string());
        let found = scene
            .json(&format!("eval {checkpoint} --val chat.jsonl --prompts sheet.yaml --max-new-tokens 8 --ignore-eos"));
        assert_eq!(found["splits"]["val"]["tokens"], case["scored"]);
        assert_close(&found["splits"]["val"]["loss"], case["loss"].as_f64().unwrap());
        assert!(found["samples"][0]["token_ids"].as_array().unwrap().starts_with(case["greedy"].as_array().unwrap()));
    }
}

/// `hf-qwen2` with a ChatML template, and `<|im_end|>` in one of its spare rows.
fn chatml_model() -> Scene {
    let scene = Scene::new();
    copy(fixture("hf-qwen2"), scene.path("model"));
    copy(fixture("templates/chatml.jinja"), scene.path("model/chat_template.jinja"));
    edit_json(scene.path("model/tokenizer.json"), |tokenizer| {
        let mut token = tokenizer["added_tokens"][0].clone();
        (token["id"], token["content"]) = (json!(500), json!("<|im_end|>"));
        tokenizer["added_tokens"].as_array_mut().unwrap().push(token);
    });
    scene
}

#[test]
fn every_spelling_of_a_conversation_scores_the_same() {
    let scene = chatml_model();
    let (question, answer) = ("Count them.\n\nBoxes", "Mina counted 12 boxes.");
    let [user, assistant] =
        [("user", question), ("assistant", answer)].map(|(role, content)| json!({"role": role, "content": content}));
    let split = |row: Value, more: &str| {
        scene.write("chat.jsonl", row.to_string());
        scene.json(&format!("eval model --val chat.jsonl --prompts none {more}"))["splits"]["val"].take()
    };
    let first = split(json!({"messages": [user, assistant]}), "");
    assert_eq!(first["bytes"], answer.len() + "\n".len());
    for row in [
        json!({"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]}),
        json!({"messages": [user, {"role": "assistant", "content": [{"type": "text", "text": answer}]}]}),
        json!({"question": question, "answer": answer}),
        json!({"instruction": "Count them.", "context": "Boxes", "response": answer}),
        json!({"messages": json!([user, assistant]).to_string()}),
        json!({"prompt": [user], "completion": [assistant]}),
        json!({"instruction": "Count them.", "input": "Boxes", "output": answer}),
    ] {
        assert_eq!(split(row, ""), first);
    }
    assert_eq!(split(json!({"Frage": question, "Antwort": answer}), "--text-field frage,antwort"), first);
    assert!(split(json!({"messages": [user, assistant]}), "--turns all")["tokens"].as_u64() > first["tokens"].as_u64());
    scene.run("eval @hf-qwen2 --val chat.jsonl").refused(1, &["chat.jsonl", "no chat template"]);
}

#[test]
fn a_template_that_rewrites_earlier_turns_is_masked_as_it_wrote_them() {
    let scene = chatml_model();
    let template = "{% for m in messages %}[{{ m.role }}]{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|im_end|>{% endfor %}{{ '[assistant]' if add_generation_prompt }}";
    scene.write("model/chat_template.jinja", template);
    let turns = [
        ("user", "one"),
        ("assistant", "<think>hm</think>one"),
        ("user", "two"),
        ("assistant", "<think>so</think>two"),
    ];
    let messages = json!(turns.map(|(role, content)| json!({"role": role, "content": content})));
    assert_eq!(
        scored_text(&tokenizer_of(&scene.path("model")), &messages),
        "one<|im_end|><think>so</think>two<|im_end|>"
    );
}

#[test]
fn only_a_tuned_model_gets_the_questions() {
    let scene = chatml_model();
    let first_prompt =
        |more: &str| scene.json(&format!("eval {more} --max-new-tokens 2"))["samples"][4]["prompt"].take();
    assert_eq!(first_prompt("model"), "The capital of Japan is");
    scene.write("chat.jsonl", json!({"question": "a", "answer": "b"}).to_string());
    assert_eq!(first_prompt("model --val chat.jsonl"), "What is the capital of Japan?");
    edit_json(scene.path("model/generation_config.json"), |config| config["eos_token_id"] = json!([499, 500]));
    assert_eq!(first_prompt("model"), "What is the capital of Japan?");

    copy(fixture("nanochat-head/tokenizer"), scene.path("nanochat/tokenizer"));
    copy(fixture("nanochat-head/base_checkpoints"), scene.path("nanochat/chatsft_checkpoints"));
    assert_eq!(first_prompt("nanochat"), "What is the capital of Japan?");
    assert_eq!(first_prompt("@nanochat-head"), "The capital of Japan is");
}

#[test]
fn a_turn_ends_at_the_templates_own_token() {
    let scene = chatml_model();
    // So hot that every token, the end of a turn among them, comes up within 2,000 draws or so.
    scene.write("sheet.yaml", json!((0..6).map(|seed| json!({"messages": [{"role": "system", "content": ""}, {"role": "user", "content": seed.to_string()}]})).collect::<Vec<_>>()).to_string());
    let written = |more: &str| {
        scene.json(&format!("eval model --prompts sheet.yaml --temperature 1000 --max-new-tokens 1500 {more}"))["samples"].take()
    };
    let (stopping, endless) = (written(""), written("--ignore-eos"));
    let ends = (0..6).map(|index| {
        endless[index]["token_ids"][stopping[index]["token_ids"].as_array().unwrap().len()].as_u64().unwrap()
    });
    assert_eq!(ends.collect::<std::collections::BTreeSet<_>>(), [499, 500].into());
}

#[test]
fn nanochat_conversations_use_its_own_tokens() {
    let tokenizer = tokenizer_of(&fixture("nanochat-head/base_checkpoints/d4/model_000200.pt"));
    let messages = json!([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]);
    let whole = "<|bos|><|user_start|>Be brief.\n\nHi<|user_end|><|assistant_start|>Yes<|assistant_end|>";
    assert_eq!(tokenizer.decode(&encode(&tokenizer, &messages).0).unwrap(), whole);
    assert_eq!(scored_text(&tokenizer, &messages), "Yes<|assistant_end|>");
}
