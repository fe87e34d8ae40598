//! Tokenizers whose class in transformers overrides their `tokenizer.json`, and the tokens that end a text.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};
use stepwatch::config::{Section, Settings};
use stepwatch::eval::Subject;
use stepwatch::job::ModelPart;
use stepwatch::record::AnyPath;
use stepwatch::text::Tokenizer;

use crate::support::*;

fn tokenizer(path: &Path, base: Option<&Path>) -> anyhow::Result<Tokenizer> {
    let settings = Settings::new(&Section { base: base.map(|base| AnyPath(base.into())), ..Section::default() })?;
    let part = if base.is_some() { ModelPart::Whole } else { ModelPart::Planned };
    Subject::open(path, path, &settings, part)?.tokenizer(&settings)
}

#[derive(Deserialize)]
struct Loaded {
    folder: String,
    settings: Value,
    texts: Vec<String>,
    ids: Vec<Vec<u32>>,
    decoded: Vec<String>,
    /// Of the first text.
    with_specials: Vec<u32>,
    bos: Option<u32>,
    eos: Option<u32>,
}

impl Loaded {
    fn check(&self, scene: &Scene) -> anyhow::Result<()> {
        let ours = tokenizer(&scene.path(&self.folder), None)?;
        for ((text, ids), decoded) in self.texts.iter().zip(&self.ids).zip(&self.decoded) {
            let (found, spelt) = (ours.encode(text)?, ours.decode(ids)?);
            anyhow::ensure!(found == *ids, "{text:?} is {found:?}, not {ids:?}");
            anyhow::ensure!(spelt == *decoded, "{ids:?} is {spelt:?}, not {decoded:?}");
        }
        anyhow::ensure!(ours.encode_with_specials(&self.texts[0])? == self.with_specials, "other special tokens");
        anyhow::ensure!(self.bos.or(self.eos).is_none_or(|prefix| prefix == ours.prefix), "another prefix");
        anyhow::ensure!(self.eos.is_none_or(|eos| ours.stops.contains(&eos)), "another end token");
        Ok(())
    }
}

#[test]
#[ignore = "needs transformers"]
fn every_model_type_and_class_gives_the_tokens_of_auto_tokenizer() {
    let scene = Scene::new();
    let cases = python("tokenizer_classes.py", &[scene.path("").as_os_str()]);
    assert!(cases.len() > 300);
    let mut wrong = String::new();
    for case in cases.into_iter().map(|case| Loaded::deserialize(case).unwrap()) {
        if let Err(error) = case.check(&scene) {
            wrong += &format!("{} {}: {error:#}\n", case.folder, case.settings);
        }
    }
    assert!(wrong.is_empty(), "{wrong}");
}

/// Phi-3's fixture puts a space after each special token, as Llama 2's did. Version 5's class for Llama does not.
fn save_legacy_llama(folder: &Path, version: &str) {
    copy(fixture("hf-llama"), folder);
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        copy(fixture("hf-phi3").join(name), folder.join(name));
    }
    edit_json(folder.join("tokenizer_config.json"), |settings| settings["tokenizer_class"] = json!("LlamaTokenizer"));
    edit_json(folder.join("config.json"), |config| config["transformers_version"] = json!(version));
}

fn adds_space(path: &Path, base: Option<&Path>) -> bool {
    let tokenizer = tokenizer(path, base).unwrap();
    let end = tokenizer.decode(&tokenizer.stops[tokenizer.stops.len() - 1..]).unwrap();
    tokenizer.decode(&tokenizer.encode(&format!("a{end}b")).unwrap()).unwrap().ends_with(" b")
}

#[test]
fn a_run_of_version_4_keeps_the_tokens_that_it_was_trained_on() {
    let scene = Scene::new();
    for (name, version) in [("published", "4.40.0"), ("old/checkpoint-5", "4.40.0"), ("new/checkpoint-5", "5.1.0")] {
        save_legacy_llama(&scene.path(name), version);
    }
    scene.write("old/checkpoint-5/trainer_state.json", r#"{"global_step": 5}"#);
    save_legacy_llama(&scene.path("old/final"), "4.40.0");
    copy(scene.path("old/checkpoint-5"), scene.path("kept/best"));
    for (name, is_as_written) in [
        ("published", false),
        ("new/checkpoint-5", false),
        ("old/checkpoint-5", true),
        ("old/final", true),
        ("kept/best", true),
    ] {
        assert_eq!(adds_space(&scene.path(name), None), is_as_written, "{name}");
    }

    let (adapter, base) = (scene.path("lora/checkpoint-5"), scene.path("published"));
    copy(fixture("hf-lora"), &adapter);
    assert!(!adds_space(&adapter, Some(&base)));
    edit_json(adapter.join("adapter_config.json"), |config| config["peft_version"] = Value::Null);
    assert!(adds_space(&adapter, Some(&base)));
}

#[test]
fn tokens_that_a_class_changes_start_a_new_curve() {
    let scene = Scene::new();
    scene.write("val.jsonl", r#"{"text": " On Monday, Mina counted the boats."}"#);
    save_legacy_llama(&scene.path("out/checkpoint-5"), "5.1.0");
    save_legacy_llama(&scene.path("out/checkpoint-10"), "5.1.0");
    edit_json(scene.path("out/checkpoint-5/tokenizer_config.json"), |settings| {
        settings["tokenizer_class"] = json!("TokenizersBackend");
    });
    let run = scene.once(SCORING);
    assert_has(run["notes"].to_string(), "used another tokenizer");
    assert_eq!(scene.count("(SELECT DISTINCT protocol FROM curve)"), 2);
}

#[test]
fn a_wrapped_model_and_an_adapter_on_it_stop_where_its_configs_say() {
    let scene = Scene::new();
    let base = scene.path("base");
    copy(fixture("hf-qwen3-5"), &base);
    edit_json(base.join("config.json"), |config| config["text_config"]["eos_token_id"] = json!([7, 8]));
    scene.write("base/generation_config.json", r#"{"eos_token_id": 9}"#);
    for found in [tokenizer(&base, None), tokenizer(&fixture("hf-lora-qwen3-5"), Some(&base))] {
        let stops = found.unwrap().stops;
        assert!([7, 8, 9].iter().all(|id| stops.contains(id)), "{stops:?}");
    }
}

#[test]
#[ignore = "needs trl"]
fn a_turn_ends_where_each_familys_template_ends_it() {
    let scene = Scene::new();
    let find = "import importlib.util; print(importlib.util.find_spec('trl').origin)";
    let trl = Finished::of(std::process::Command::new("python").args(["-c", find])).ok().stdout;
    let templates = Path::new(trl.trim()).with_file_name("chat_templates");
    // GLM's turns have no end of their own: its generation config stops it at the next one's start.
    let ends = [
        ("gemma4", Some("<turn|>")),
        ("gptoss", Some("<|return|>")),
        ("muse_glimmer", Some("<|eot|>")),
        ("deepseekv3", Some("<｜end▁of▁sentence｜>")),
        ("mistral_medium_3_5", Some("</s>")),
        ("qwen3_5_think", Some("<|im_end|>")),
        ("qwen3_vl", Some("<|im_end|>")),
        ("lfm3", Some("<|im_end|>")),
        ("nemotron_3_nano", Some("<|im_end|>")),
        ("glm4_7", None),
    ];
    let listed: Vec<_> = ends.iter().filter_map(|(_, end)| *end).collect();
    for (name, end) in ends {
        let folder = scene.path(name);
        copy(fixture("hf-qwen3-5"), &folder);
        let eos = if name == "deepseekv3" { "<｜end▁of▁sentence｜>" } else { "</s>" };
        let settings = json!({"bos_token": "<s>", "eos_token": eos, "extra_special_tokens": listed});
        scene.write(&format!("{name}/tokenizer_config.json"), settings.to_string());
        // As a processor saves it.
        let template = std::fs::read_to_string(templates.join(format!("{name}.jinja"))).unwrap();
        scene.write(&format!("{name}/chat_template.json"), json!({"chat_template": template}).to_string());
        let found = tokenizer(&folder, None).unwrap();
        let id = found.chat.as_ref().unwrap().end_of_turn(&found);
        assert_eq!(id.map(|id| found.decode(&[id]).unwrap()).as_deref(), end, "{name}");
    }
}
