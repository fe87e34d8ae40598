//! Tokens that transformers adds to a `tokenizer.json` as it loads it, since the files beside it name them.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::vocabulary::Vocabulary;
use crate::fault::refuse;
use crate::files;

/// The text of the tokenizer with those tokens, if it lacks any.
pub(super) fn complete(plain: &Vocabulary, text: &str, folder: &Path) -> Result<Option<String>> {
    let is_whole =
        |content: &str| plain.id(content).is_some_and(|id| plain.encode(content).is_ok_and(|ids| ids == [id]));
    let mut missing = named_in(folder)?;
    missing.retain(|token| token["content"].as_str().is_some_and(|content| !content.is_empty() && !is_whole(content)));
    if missing.is_empty() {
        return Ok(None);
    }
    let mut whole: Value = serde_json::from_str(text)?;
    let mut added = whole["added_tokens"].as_array().cloned().unwrap_or_default();
    let mut next_id = plain.size() as u32..;
    for mut token in missing {
        if added.iter().any(|known| known["content"] == token["content"]) {
            continue;
        }
        let id = json!(token["content"].as_str().and_then(|content| plain.id(content)).or_else(|| next_id.next()));
        if token.get("id").is_some_and(|listed| *listed != id) {
            refuse!(
                Unsupported,
                "the tokenizer in {} lists {} as token {}, but would load it as {id}",
                folder.display(),
                token["content"],
                token["id"],
                advice = "load it in transformers and save it again"
            );
        }
        token["id"] = id;
        added.push(token);
    }
    whole["added_tokens"] = added.into();
    Ok(Some(whole.to_string()))
}

/// Each in the form of an entry of `added_tokens`, in the order in which they get their ids.
fn named_in(folder: &Path) -> Result<Vec<Value>> {
    let read = |name: &str| files::read_json_if_present(&folder.join(name));
    let settings = read("tokenizer_config.json")?;
    let entries = |table: &Value| table.as_object().cloned().unwrap_or_default();
    let mut numbered = Vec::new();
    for (id, token) in entries(&settings["added_tokens_decoder"]) {
        numbered.extend(id.parse::<u64>().ok().map(|id| (id, entry(&token, false))));
    }
    if numbered.is_empty() {
        for (content, id) in entries(&read("added_tokens.json")?) {
            numbered.extend(id.as_u64().map(|id| (id, entry(&content.into(), false))));
        }
    }
    numbered.sort_by_key(|(id, _)| *id);
    let mut tokens = Vec::new();
    for (id, mut token) in numbered {
        token["id"] = id.into();
        tokens.push(token);
    }
    for (key, named) in entries(&settings) {
        match named {
            Value::Array(listed) if key.ends_with("_special_tokens") => {
                tokens.extend(listed.iter().map(|token| entry(token, true)));
            }
            token if key.ends_with("_token") => tokens.push(entry(&token, true)),
            _ => {}
        }
    }
    Ok(tokens)
}

/// `token` is its text, or an object with its options.
fn entry(token: &Value, is_special: bool) -> Value {
    let option = |name: &str, default: bool| token[name].as_bool().unwrap_or(default);
    let is_special = option("special", is_special);
    json!({
        "content": token.get("content").unwrap_or(token),
        "single_word": option("single_word", false),
        "lstrip": option("lstrip", false),
        "rstrip": option("rstrip", false),
        "normalized": option("normalized", !is_special),
        "special": is_special,
    })
}
