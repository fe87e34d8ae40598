//! Every chat template that TRL ships, on many shapes of row, against TRL's own tokens and masks.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::Value;
use stepwatch::layout::RowSettings;
use stepwatch::record::Document;
use stepwatch::text::Reading;
use stepwatch::text::corpus::Corpus;
use stepwatch::text::windows::Encoded;

use crate::chat::tokenizer_of;
use crate::support::*;

/// As `docs/conversations.md` lists them: how a template's name starts, and a part of the message.
const REFUSED: [(&str, &str); 6] = [
    ("cohere2", "no place for the role"),
    ("deepseekv4_1_flash", "needs a column tools"),
    ("laguna", "a list of parts"),
    ("minicpm5", "a list of parts"),
    ("qwen3", "a list of parts"),
    ("smollm3", "a list of parts"),
];

fn documents(path: &Path) -> Vec<Document> {
    let mut documents = Vec::new();
    let mut take = |document| {
        documents.push(document);
        Ok(())
    };
    Corpus::open(path, None, 0).unwrap().documents(false, &mut take).unwrap();
    documents
}

fn theirs(row: &Value) -> Encoded {
    let mask = row["mask"].as_array().unwrap().iter().map(|bit| *bit == 1).collect();
    Encoded {
        tokens: serde_json::from_value(row["tokens"].clone()).unwrap(),
        mask: Some(mask),
        bytes: 0,
        characters: 0,
    }
}

#[test]
#[ignore = "needs trl"]
fn tokens_and_masks_are_those_of_sfttrainer() {
    let scene = Scene::new();
    let cases = python("templates.py", &[scene.path("").as_os_str(), "1".as_ref()]);
    copy(fixture("hf-qwen2"), scene.path("model"));
    let (mut compared, mut templates, mut shapes, mut refused, mut wrong) =
        (0, BTreeSet::new(), BTreeSet::new(), Vec::new(), Vec::new());
    for case in &cases {
        let path = Path::new(case["template"].as_str().unwrap());
        let template = path.file_stem().unwrap().to_str().unwrap();
        scene.write("model/chat_template.jinja", std::fs::read(path).unwrap());
        copy(scene.path(case["tokenizer"].as_str().unwrap()), scene.path("model"));
        let tokenizer = tokenizer_of(&scene.path("model"));
        let trainer = RowSettings { assistant_only: case["assistant_only"].as_bool(), ..RowSettings::default() };
        let shown = |encoded: &Encoded| {
            let runs = encoded.marked(&tokenizer).unwrap().into_iter();
            runs.map(|(text, is_scored)| if is_scored { format!("⟦{text}⟧") } else { text }).collect::<String>()
        };
        for (index, document) in documents(&scene.path(case["file"].as_str().unwrap())).iter().enumerate() {
            let (shape, row) = (case["shapes"][index].as_str().unwrap(), &case["rows"][index]);
            if row.is_null() {
                continue;
            }
            compared += 1;
            templates.insert(template);
            shapes.insert(shape);
            let (about, theirs) = (format!("{template}, {shape}, {:?}", trainer.assistant_only), theirs(row));
            match Encoded::new(document, &tokenizer, &Reading::with(None, &trainer)) {
                Ok(ours) if (&ours.tokens, &ours.mask) == (&theirs.tokens, &theirs.mask) => {}
                Ok(ours) => wrong.push(format!("{about}\n  TRL: {:?}\n ours: {:?}", shown(&theirs), shown(&ours))),
                Err(error) => {
                    let message = format!("{error:#}");
                    match REFUSED.iter().find(|listed| template.starts_with(listed.0) && message.contains(listed.1)) {
                        Some(listed) => refused.push(listed),
                        None => wrong.push(format!("{about}\n  TRL: {:?}\n ours: {message}", shown(&theirs))),
                    }
                }
            }
        }
    }
    println!("{compared} rows of {} shapes, on {} templates; {} refused", shapes.len(), templates.len(), refused.len());
    assert!(wrong.is_empty(), "{} of {compared} differ:\n{}", wrong.len(), wrong.join("\n"));
    assert!(REFUSED.iter().all(|listed| refused.contains(&listed)), "a listed refusal no longer happens");
    assert!(refused.len() * 100 < compared * 3, "{} of {compared} are refused", refused.len());
    assert!(templates.len() >= 200 && shapes.len() >= 30 && compared > 50 * templates.len());
}
