//! The turns of a conversation, from any trainer's spelling to the one that chat templates expect.

use anyhow::Result;
use serde_json::{Value, json};

use super::cell_text;
use crate::fault::{fault, refuse};
use crate::record::Turn;

/// These choose parts of a turn to learn from, or weigh it.
const FINER_MASKS: [&str; 4] = ["train_detail", "training_detail", "loss_scale", "loss_weight"];

/// A spreadsheet, or a column of the type `Json`, holds a list or an object as its text.
pub(super) fn decoded(value: &Value) -> Value {
    let text = value.as_str().filter(|text| text.trim_start().starts_with(['[', '{']));
    text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_else(|| value.clone())
}

/// The value decoded, if it is a list of turns.
pub(super) fn list(value: &Value) -> Option<Value> {
    let may_be = value.is_array() || value.as_str()?.starts_with('[');
    let turns = may_be.then(|| decoded(value))?;
    let first = decoded(turns.get(0)?);
    first.get("role").or(first.get("from")).is_some().then_some(turns)
}

/// A prompt or a reply: turns, one turn, or the text of one with this role.
pub(super) fn side(value: &Value, role: &str) -> Result<Vec<Turn>> {
    match value {
        Value::Object(_) => read(&json!([value])),
        _ if value.is_array() || list(value).is_some() => read(value),
        text => Ok(vec![Turn::new(role, cell_text(text, "prompt or reply")?)]),
    }
}

/// LLaMA-Factory's earlier exchanges: pairs of a question and an answer.
pub(super) fn history(value: &Value) -> Result<Vec<Turn>> {
    if list(value).is_some() {
        return read(value);
    }
    let pairs: Vec<(String, String)> = serde_json::from_value(decoded(value)).map_err(|_| {
        fault!(Unsupported, "its history is not a list of pairs", advice = "give [question, answer] for each exchange")
    })?;
    Ok(pairs.into_iter().flat_map(|(asked, said)| [Turn::new("user", asked), Turn::new("assistant", said)]).collect())
}

fn malformed() -> anyhow::Error {
    fault!(
        Unsupported,
        "its conversation is not a list of turns that each have a role and text",
        advice = "give rows like that, or name a column with text_field"
    )
}

/// Turns with `role` and `content`, or ShareGPT's `from` and `value`.
pub(super) fn read(value: &Value) -> Result<Vec<Turn>> {
    let Value::Array(written) = decoded(value) else { return Err(malformed()) };
    let mut turns: Vec<Turn> = Vec::new();
    for one in &written {
        let mut turn = turn(one)?;
        if !["function_call", "tool_call"].contains(&turn.role.as_str()) {
            turns.push(turn);
            continue;
        }
        let calls = calls(&turn)?;
        // ms-swift gives each call a turn of its own, after any words that go with them.
        if let Some(earlier) = turns.last_mut().filter(|earlier| earlier.is_reply() && turn.role == "tool_call") {
            earlier.fields.insert("tool_calls".into(), [earlier.calls(), &calls].concat().into());
        } else {
            turn.fields.extend([("content".to_owned(), "".into()), ("tool_calls".to_owned(), calls.into())]);
            turns.push(Turn { role: "assistant".into(), ..turn });
        }
    }
    Ok(turns)
}

fn turn(written: &Value) -> Result<Turn> {
    let Value::Object(mut fields) = decoded(written) else { return Err(malformed()) };
    // Columnar formats give every turn the keys of all the others, and transformers drops them too.
    fields.retain(|_, value| !value.is_null());
    let role = fields.shift_remove("role").or_else(|| fields.shift_remove("from")).ok_or_else(malformed)?;
    let role = match role.as_str().ok_or_else(malformed)? {
        "human" => "user",
        "gpt" | "model" | "bot" => "assistant",
        "observation" | "tool_response" => "tool",
        role => role,
    };
    if let Some(content) = fields.shift_remove("value") {
        fields.entry("content").or_insert(content);
    }
    let turn = Turn { role: role.to_owned(), fields };
    check(&turn)?;
    Ok(turn)
}

fn check(turn: &Turn) -> Result<()> {
    match turn.fields.get("content") {
        Some(Value::Array(parts)) => {
            let is_text =
                |part: &&Value| part["text"].is_string() && (part["type"] == "text" || part["type"].is_null());
            if let Some(part) = parts.iter().find(|part| !is_text(part)) {
                let kind = part["type"].as_str().unwrap_or("unknown");
                refuse!(Unsupported, "a turn has a part of type {kind}", advice = "give turns that are text alone");
            }
        }
        Some(content) if !content.is_string() && turn.role != "tool" => return Err(malformed()),
        None if turn.calls().is_empty()
            && turn.reasoning().is_none()
            && !turn.fields.contains_key("function_calls") =>
        {
            let others = turn.fields.keys().map(|key| format!(", only {key}")).collect::<String>();
            refuse!(Unsupported, "a turn of {} has no content{others}", turn.role, advice = "put its text in content");
        }
        _ => {}
    }
    let is_graded =
        |key: &&str| turn.fields.get(*key).is_some_and(|value| !value.is_boolean() && *value != 0.0 && *value != 1.0);
    let finer = FINER_MASKS.into_iter().find(|key| turn.fields.contains_key(*key));
    match finer.or(Turn::SWITCHES.into_iter().find(is_graded)) {
        Some(key) => refuse!(
            Unsupported,
            "a turn has {key}: {}, and a turn can only be scored whole or not at all",
            crate::escape::excerpt(&turn.fields[key].to_string(), 40),
            advice = "give a weight of 0 or 1, or rows of input_ids and labels"
        ),
        None => Ok(()),
    }
}

/// The text of such a turn is one call, or a list of them, as JSON.
fn calls(turn: &Turn) -> Result<Vec<Value>> {
    let calls = match decoded(&turn.text().into()) {
        Value::Array(calls) => calls,
        call => vec![call],
    };
    if !calls.iter().all(|call| call["name"].is_string()) {
        refuse!(
            Unsupported,
            "a turn of {} is not a call in JSON",
            turn.role,
            advice = "give its name and arguments, or write it as an assistant's tool_calls"
        );
    }
    Ok(calls.into_iter().map(|call| json!({"type": "function", "function": call})).collect())
}
