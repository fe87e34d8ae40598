//! Telling what a row holds: text, a conversation in one of its spellings, or token ids.

use anyhow::Result;
use serde_json::{Map, Value};

use crate::fault::{fault, refuse};
use crate::record::{Document, Message};

type Row = Map<String, Value>;

const CONVERSATION_COLUMNS: [&str; 3] = ["messages", "conversations", "conversation"];

pub(super) fn document(row: Value, text_field: Option<&str>) -> Result<Document> {
    match row {
        Value::Object(row) => from_columns(row, text_field),
        other => from_value(other),
    }
}

/// A column by name. Spreadsheets capitalise them.
pub fn column<'a>(row: &'a Row, name: &str) -> Option<&'a Value> {
    row.get(name).or_else(|| row.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value))
}

fn from_columns(mut row: Row, text_field: Option<&str>) -> Result<Document> {
    let listed = |row: &Row| row.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
    let filled = |name: &str| column(&row, name).filter(|value| !value.is_null());
    if let Some(name) = text_field {
        let value = column(&row, name).ok_or_else(|| {
            fault!(Unsupported, "there is no column {name}", advice = "set text_field to one of {}", listed(&row))
        })?;
        return from_value(value.clone());
    }
    if let Some(turns) = CONVERSATION_COLUMNS.into_iter().find_map(filled) {
        let mut messages = conversation(turns)?;
        messages.splice(0..0, system_message(&row));
        return Ok(Document::Chat(messages));
    }
    if let Some(text) = row.get_mut("text").filter(|text| text.is_string()) {
        return from_value(text.take());
    }
    let filled = |name: &str| column(&row, name).filter(|value| !value.is_null());
    if let Some((prompt, completion)) = filled("prompt").zip(filled("completion")) {
        return Ok(match prompt.as_str().zip(completion.as_str()) {
            Some((prompt, completion)) => Document::Completion(prompt.into(), completion.into()),
            None => Document::Chat([conversation(prompt)?, conversation(completion)?].concat()),
        });
    }
    let text = |name: &str| filled(name).and_then(Value::as_str);
    if let Some((instruction, output)) = text("instruction").zip(text("output")) {
        let input = text("input")
            .filter(|input| !input.trim().is_empty())
            .map_or(String::new(), |input| format!("\n\n{input}"));
        let exchange = [Message::new("user", format!("{instruction}{input}")), Message::new("assistant", output)];
        return Ok(Document::Chat(system_message(&row).into_iter().chain(exchange).collect()));
    }
    if let Some(ids) = filled("input_ids").and_then(Value::as_array) {
        let is_padding = |at: usize| filled("attention_mask").is_some_and(|mask| mask[at] == 0);
        let kept = || (0..ids.len()).filter(|&at| !is_padding(at));
        // Labels that are the ids themselves, with -100 for those left out, say which tokens count.
        let label = |at: usize| {
            filled("labels").map(|labels| &labels[at]).filter(|label| **label == ids[at] || **label == -100)
        };
        let labelled: Option<Vec<_>> = kept().map(|at| Some(*label(at)? != -100)).collect();
        return Ok(match (from_value(kept().map(|at| ids[at].clone()).collect())?, labelled) {
            (Document::Tokens(ids), Some(labelled)) if labelled.contains(&false) => Document::Labelled(ids, labelled),
            (document, _) => document,
        });
    }
    let mut texts = row.values().filter(|value| value.is_string() || row.len() == 1);
    let only_text = texts.next().filter(|_| texts.next().is_none());
    match column(&row, "text").or(column(&row, "content")).or(only_text) {
        Some(value) => from_value(value.clone()),
        None => refuse!(
            Unsupported,
            "it is not clear which column holds the text",
            advice = "set text_field to one of {}",
            listed(&row)
        ),
    }
}

fn from_value(value: Value) -> Result<Document> {
    let id = |id: &Value| u32::try_from(id.as_u64()?).ok();
    match value {
        Value::Null => Ok(Document::Text(String::new())),
        Value::String(text) => Ok(Document::Text(text)),
        Value::Array(ref items) if items.first().is_some_and(Value::is_object) => {
            conversation(&value).map(Document::Chat)
        }
        other => {
            let ids = other.as_array().and_then(|items| items.iter().map(id).collect());
            ids.map(Document::Tokens).ok_or_else(|| {
                fault!(
                    Unsupported,
                    "it holds no text, conversation or token ids",
                    advice = "name the right column with text_field"
                )
            })
        }
    }
}

fn system_message(row: &Row) -> Option<Message> {
    column(row, "system")?.as_str().filter(|text| !text.is_empty()).map(|text| Message::new("system", text))
}

/// Turns with `role` and `content`, or ShareGPT's `from` and `value`.
fn conversation(turns: &Value) -> Result<Vec<Message>> {
    let message = |turn: &Value| {
        let mut extra = turn.as_object()?.clone();
        let role = extra.shift_remove("role").or_else(|| extra.shift_remove("from"))?;
        let content = match extra.shift_remove("content").or_else(|| extra.shift_remove("value")).unwrap_or_default() {
            Value::Array(parts) => parts.iter().map(|part| part["text"].as_str()).collect::<Option<_>>()?,
            Value::Null => String::new(),
            text => text.as_str()?.to_owned(),
        };
        let role = match role.as_str()? {
            "human" => "user",
            "gpt" | "model" | "bot" => "assistant",
            role => role,
        };
        // Columnar formats give every turn the keys of all the others.
        extra.retain(|_, value| !value.is_null());
        Some(Message { role: role.to_owned(), content, extra })
    };
    let messages = turns.as_array().and_then(|turns| turns.iter().map(message).collect());
    messages.ok_or_else(|| {
        fault!(
            Unsupported,
            "its conversation is not a list of turns that each have a role and text",
            advice = "give rows like that, or name a column with text_field"
        )
    })
}
