//! Telling what a row holds: text, a conversation in one of its spellings, a preference pair, or token ids.

mod ids;
mod pairs;
mod turns;

use anyhow::Result;
use serde_json::{Map, Value};

use crate::fault::{fault, refuse};
use crate::record::{Conversation, Document, Turn};

type Row = Map<String, Value>;

const CONVERSATIONS: [&str; 3] = ["messages", "conversations", "conversation"];
const QUESTIONS: [&str; 6] = ["instruction", "question", "query", "problem", "prompt", "input"];
const ANSWERS: [&str; 5] = ["output", "response", "answer", "solution", "target"];

/// What goes with a question, after a blank line.
const DETAILS: [&str; 2] = ["input", "context"];
const SYSTEM: [&str; 2] = ["system", "system_prompt"];

/// Beside a question and an answer, each trainer puts these somewhere else.
const UNPLACED: [&str; 11] = [
    "choices",
    "options",
    "passage",
    "reasoning",
    "thinking",
    "thought",
    "rationale",
    "explanation",
    "cot",
    "complex_cot",
    "support",
];
const MEDIA: [&str; 7] = ["image", "images", "video", "videos", "audio", "audios", "pixel_values"];

/// These say that a row's reply may be one to avoid.
const VERDICTS: [&str; 2] = ["label", "kto_tag"];

pub(super) fn document(row: Value, text_field: Option<&str>) -> Result<Document> {
    match (row, text_field) {
        (Value::Object(row), Some(names)) => named(&row, names),
        (Value::Object(row), None) => recognised(row),
        (other, _) => from_value(other),
    }
}

/// A column by name. Spreadsheets capitalise them.
pub fn column<'a>(row: &'a Row, name: &str) -> Option<&'a Value> {
    row.get(name).or_else(|| row.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value))
}

fn present<'a>(row: &'a Row, name: &str) -> Option<&'a Value> {
    column(row, name).filter(|value| !value.is_null())
}

fn filled<'a>(row: &'a Row, name: &str) -> Option<&'a Value> {
    present(row, name).filter(|value| match value {
        Value::String(text) => !["", "[]"].contains(&text.trim()),
        Value::Array(items) => !items.is_empty(),
        _ => true,
    })
}

fn listed(row: &Row) -> String {
    row.keys().map(String::as_str).collect::<Vec<_>>().join(", ")
}

/// One column, or two with a comma between them.
fn named(row: &Row, names: &str) -> Result<Document> {
    let get = |name: &str| {
        column(row, name.trim()).ok_or_else(|| {
            fault!(Unsupported, "there is no column {name}", advice = "set text_field to one of {}", listed(row))
        })
    };
    let Some((first, second)) = names.split_once(',').filter(|_| column(row, names).is_none()) else {
        return match turns::list(get(names)?) {
            Some(turns) => conversation(row, turns::read(&turns)?, Vec::new()),
            None => from_value(get(names)?.clone()),
        };
    };
    let (question, answer) = (get(first)?, get(second)?);
    if turns::list(question).or(turns::list(answer)).is_some() {
        return conversation(row, turns::side(question, "user")?, turns::side(answer, "assistant")?);
    }
    let (question, answer) = (cell_text(question, first)?, cell_text(answer, second)?);
    match chat_column(row) {
        Some(_) => conversation(row, Conversation::exchange(&question, &answer).turns, Vec::new()),
        None => Ok(Document::Exchange(question, answer)),
    }
}

fn recognised(mut row: Row) -> Result<Document> {
    if let Some(name) = MEDIA.into_iter().find(|name| filled(&row, name).is_some()) {
        refuse!(
            Unsupported,
            "it has a column {name}, and only text can be scored",
            advice = "give rows without it, or score their text alone by naming its column with text_field"
        );
    }
    if let Some(ids) = present(&row, "input_ids") {
        return ids::read(&row, ids);
    }
    if let Some((chosen, rejected)) = present(&row, "chosen").zip(present(&row, "rejected")) {
        return pairs::read(&row, chosen, rejected);
    }
    if let Some((prompt, completion)) = present(&row, "prompt").zip(present(&row, "completion")) {
        return completed(&row, prompt, completion);
    }
    if let Some(turns) = CONVERSATIONS.into_iter().find_map(|name| present(&row, name)) {
        refuse_verdict(&row)?;
        return conversation(&row, turns::read(turns)?, Vec::new());
    }
    if let Some(text) = row.get_mut("text").filter(|text| text.is_string()) {
        return from_value(text.take());
    }
    if column(&row, "text").is_none()
        && let Some(question) = question(&row)?
        && let Some(answer) = answer(&row)?
    {
        refuse_verdict(&row)?;
        return conversation(&row, Conversation::exchange(&question, &answer).turns, Vec::new());
    }
    match column(&row, "text").or(column(&row, "content")).or(only_text(&row)) {
        Some(value) => from_value(value.clone()),
        None => refuse!(
            Unsupported,
            "it is not clear which column holds the text",
            advice = "set text_field to one of {}, or to two of them with a comma between",
            listed(&row)
        ),
    }
}

/// A question is only half of a row, an id is no text, and lists and objects beside it may hold the rest.
fn only_text(row: &Row) -> Option<&Value> {
    if row.len() == 1 {
        return row.values().next();
    }
    let mut texts = row.iter().filter(|(_, value)| value.is_string() || turns::list(value).is_some());
    let (name, value) = texts.next().filter(|_| texts.next().is_none())?;
    let name = name.to_lowercase();
    let others = row.values().map(text_length).sum::<usize>() - text_length(value);
    let is_id = ["id", "uuid"].contains(&name.as_str()) || name.ends_with("_id");
    let most_elsewhere = if QUESTIONS.contains(&name.as_str()) { 0 } else { text_length(value) };
    (!is_id && others <= most_elsewhere).then_some(value)
}

fn text_length(value: &Value) -> usize {
    match value {
        Value::Array(items) => items.iter().map(text_length).sum(),
        Value::Object(fields) => fields.values().map(text_length).sum(),
        other => other.as_str().map_or(0, str::len),
    }
}

fn completed(row: &Row, prompt: &Value, completion: &Value) -> Result<Document> {
    refuse_verdict(row)?;
    if turns::list(prompt).or(turns::list(completion)).is_some() {
        return conversation(row, turns::side(prompt, "user")?, turns::side(completion, "assistant")?);
    }
    if let Some(name) = chat_column(row) {
        refuse!(
            Unsupported,
            "its prompt and completion are plain text, which has no place for the column {name}",
            advice = "set text_field to prompt,completion to read them as an exchange"
        );
    }
    Ok(Document::Completion(cell_text(prompt, "prompt")?, cell_text(completion, "completion")?))
}

/// A column that only a conversation has a use for.
fn chat_column(row: &Row) -> Option<&'static str> {
    SYSTEM.into_iter().chain(["history", "tools", "chat_template_kwargs"]).find(|name| filled(row, name).is_some())
}

fn refuse_verdict(row: &Row) -> Result<()> {
    match VERDICTS.into_iter().find(|name| column(row, name).is_some_and(|value| *value == false)) {
        Some(name) => refuse!(
            Unsupported,
            "its {name} marks the reply as one to avoid, which a loss would reward",
            advice = "give only the rows to learn from, or name their columns with text_field"
        ),
        None => Ok(()),
    }
}

fn cell_text(value: &Value, name: &str) -> Result<String> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Number(number) => Ok(number.to_string()),
        _ => refuse!(Unsupported, "its {name} is not text", advice = "give text there, or name others with text_field"),
    }
}

fn unplaced(row: &Row, name: &str) -> anyhow::Error {
    fault!(
        Unsupported,
        "it is not clear where the column {name} belongs in the exchange",
        advice = "write the rows as messages, or set text_field to two of {}",
        listed(row)
    )
}

fn question(row: &Row) -> Result<Option<String>> {
    let Some(name) = QUESTIONS.into_iter().find(|name| present(row, name).is_some_and(Value::is_string)) else {
        return Ok(None);
    };
    let mut parts = Vec::new();
    for part in [name].into_iter().chain(DETAILS.into_iter().filter(|detail| *detail != name)) {
        parts.extend(filled(row, part).map(|value| cell_text(value, part)).transpose()?);
    }
    Ok(Some(parts.join("\n\n")))
}

/// It is a guess from the columns' names, so a row with any other that could be part of the exchange is refused.
fn answer(row: &Row) -> Result<Option<String>> {
    let Some(name) = ANSWERS.into_iter().find(|name| present(row, name).is_some()) else { return Ok(None) };
    let questions = QUESTIONS.into_iter().filter(|name| !DETAILS.contains(name) && filled(row, name).is_some());
    let mut others = ANSWERS.into_iter().filter(|other| *other != name).chain(UNPLACED).chain(questions.skip(1));
    match others.find(|other| filled(row, other).is_some()) {
        Some(other) => Err(unplaced(row, other)),
        None => present(row, name).map(|answer| cell_text(answer, name)).transpose(),
    }
}

/// With the row's system message, history and tools. If there is a `completion`, the turns before it are its prompt.
fn conversation(row: &Row, own: Vec<Turn>, completion: Vec<Turn>) -> Result<Document> {
    let mut all = Vec::new();
    if let Some(name) = SYSTEM.into_iter().find(|name| filled(row, name).is_some())
        && own.first().is_none_or(|first| first.role != "system")
    {
        all.push(Turn::new("system", cell_text(filled(row, name).unwrap_or_default(), name)?));
    }
    all.extend(filled(row, "history").map(turns::history).transpose()?.unwrap_or_default());
    all.extend(own);
    let prompt_turns = (!completion.is_empty()).then_some(all.len());
    all.extend(completion);
    if all.is_empty() {
        return Ok(Document::Text(String::new()));
    }

    let mut variables = Map::new();
    match filled(row, "tools").map(turns::decoded) {
        Some(tools @ Value::Array(_)) => _ = variables.insert("tools".into(), tools),
        Some(_) => refuse!(Unsupported, "its tools are not a list", advice = "give a list of JSON schemas"),
        None => {}
    }
    match filled(row, "chat_template_kwargs").map(turns::decoded) {
        Some(Value::Object(more)) => variables.extend(more),
        Some(_) => refuse!(Unsupported, "its chat_template_kwargs are not an object", advice = "give names and values"),
        None => {}
    }
    let is_set = |name: &&str| variables.get(*name).is_some_and(|value| !value.is_null() && *value != false);
    if let Some(name) = ["chat_template", "continue_final_message", "add_generation_prompt"].into_iter().find(is_set) {
        refuse!(Unsupported, "its chat_template_kwargs set {name}, which is not supported", advice = "leave it out");
    }
    Ok(Conversation { turns: all, prompt_turns, variables }.into())
}

fn from_value(value: Value) -> Result<Document> {
    match value {
        Value::Null => Ok(Document::Text(String::new())),
        Value::String(text) => Ok(Document::Text(text)),
        turns if turns::list(&turns).is_some() => conversation(&Row::new(), turns::read(&turns)?, Vec::new()),
        Value::Array(ref items) if items.iter().all(Value::is_u64) => ids::read(&Row::new(), &value),
        _ => refuse!(
            Unsupported,
            "it holds no text, conversation or token ids",
            advice = "name the right column with text_field"
        ),
    }
}
