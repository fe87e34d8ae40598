//! Conversations as the model saw them in training, and which of their tokens are the assistant's.

use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use minijinja::{Environment, ErrorKind};
use regex::Regex;
use serde_json::{Map, Value};

use super::Tokenizer;
use super::vocabulary::Vocabulary;
use super::windows::shared_length;
use crate::fault::{fault, refuse};
use crate::files;
use crate::record::Message;

/// Stand in for `{% generation %}` and `{% endgeneration %}` while rendering. Unicode keeps them for internal use.
const OPEN: char = '\u{fdd0}';
const CLOSE: char = '\u{fdd1}';

/// Template instructions allowed for one conversation.
const FUEL: u64 = 5_000_000;

/// A template that asks for today's date would change the text from one checkpoint to the next.
const FIXED_DATE: chrono::NaiveDate = chrono::NaiveDate::from_ymd_opt(2025, 1, 1).unwrap();

pub enum Chat {
    Template {
        source: String,
        environment: Box<std::sync::OnceLock<Result<Environment<'static>, String>>>,
        variables: Map<String, Value>,
    },
    /// The ids that open and close a user's turn and an assistant's.
    Nanochat { user: [u32; 2], assistant: [u32; 2] },
}

impl Chat {
    /// `variables` are the special tokens by role, such as `bos_token`.
    pub(super) fn find(
        vocabulary: &Vocabulary,
        folder: Option<&Path>,
        settings: &Value,
        variables: Map<String, Value>,
    ) -> Result<Option<Self>> {
        let Some(folder) = folder else {
            let pair = |role: &str| {
                Some([vocabulary.id(&format!("<|{role}_start|>"))?, vocabulary.id(&format!("<|{role}_end|>"))?])
            };
            return Ok(pair("user").zip(pair("assistant")).map(|(user, assistant)| Self::Nanochat { user, assistant }));
        };
        let (file, inline) = (folder.join("chat_template.jinja"), &settings["chat_template"]);
        let named = || inline.as_array()?.iter().find(|entry| entry["name"] == "default")?["template"].as_str();
        let source = if file.exists() {
            Some(files::read_text(&file)?)
        } else {
            inline.as_str().or_else(named).map(str::to_owned)
        };
        Ok(source.map(|source| Self::Template { source, environment: Default::default(), variables }))
    }

    /// The tokens of a whole conversation, and for each whether the assistant wrote it.
    pub fn conversation(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<(Vec<u32>, Vec<bool>)> {
        if let Self::Nanochat { user, assistant } = self {
            return nanochat_turns(tokenizer, messages, *user, *assistant);
        }
        let (text, mut spans) = self.render(messages, false)?;
        if spans.is_empty() {
            spans = self.assistant_spans(&text, messages)?;
        }
        let tokens = tokenizer.encode(&text)?;
        let mut mask = vec![false; tokens.len()];
        for span in spans {
            // A token that straddles an edge counts as inside, as it does for transformers.
            let start = shared_length(&tokens, &tokenizer.encode(&text[..span.start])?);
            let up_to_end = tokenizer.encode(&text[..span.end])?;
            let shared = shared_length(&tokens, &up_to_end);
            let end = tokens.len().min(shared + usize::from(shared < up_to_end.len()));
            mask[start.min(end)..end].fill(true);
        }
        Ok((tokens, mask))
    }

    /// The tokens up to where the assistant is about to speak.
    pub fn prompt(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<u32>> {
        match self {
            Self::Nanochat { assistant, .. } => {
                Ok([self.conversation(tokenizer, messages)?.0, vec![assistant[0]]].concat())
            }
            Self::Template { .. } => tokenizer.encode(&self.render(messages, true)?.0),
        }
    }

    /// The special token that closes an assistant's turn, if there is one.
    pub fn end_of_turn(&self, tokenizer: &Tokenizer) -> Option<u32> {
        const REPLY: &str = "Reply";
        if let Self::Nanochat { assistant, .. } = self {
            return Some(assistant[1]);
        }
        let (text, _) =
            self.render(&[Message::new("user", "Question"), Message::new("assistant", REPLY)], false).ok()?;
        let after = tokenizer.encode(text.rsplit_once(REPLY)?.1).ok()?;
        after
            .into_iter()
            .find(|&id| tokenizer.decode(&[id]).is_ok_and(|token| token.starts_with('<') && token.ends_with('>')))
    }

    /// For a template that does not mark them: each runs from the generation prompt to the end of its turn.
    fn assistant_spans(&self, text: &str, messages: &[Message]) -> Result<Vec<Range<usize>>> {
        let length = |count: usize, prompt: bool| {
            let (start, _) = self.render(&messages[..count], prompt).ok()?;
            text.starts_with(&start).then_some(start.len())
        };
        let (mut spans, mut cursor) = (Vec::new(), 0);
        for (index, message) in messages.iter().enumerate() {
            // Some templates rewrite earlier turns, to drop their reasoning. Then the turn is found by its words.
            let words = message.content.rsplit("</think>").next().unwrap_or_default().trim();
            let opened = length(index, true).filter(|_| message.role == "assistant");
            let from = opened.unwrap_or(cursor);
            let found = text[from..].find(words).map(|at| from + at..from + at + words.len());
            cursor = found.as_ref().map_or(cursor, |found| found.end);
            if message.role != "assistant" {
                continue;
            }
            let closed = length(index + 1, false)
                .or_else(|| Some(found.as_ref()?.end + self.closing(&text[found.as_ref()?.end..])));
            match opened.or(found.map(|found| found.start)).zip(closed) {
                Some((start, end)) if start <= end => spans.push(start..end),
                _ => refuse!(
                    Unsupported,
                    "the chat template hides where the assistant's turns are",
                    advice = "mark them with {{% generation %}}, or set `turns: all`"
                ),
            }
        }
        Ok(spans)
    }

    /// The length of what the template puts after a reply, if `rest` starts with that.
    fn closing(&self, rest: &str) -> usize {
        let probe = self.render(&[Message::new("user", "Question"), Message::new("assistant", "Reply")], false);
        probe
            .ok()
            .and_then(|(text, _)| {
                text.rsplit_once("Reply").map(|(_, after)| after).filter(|after| rest.starts_with(after)).map(str::len)
            })
            .unwrap_or(0)
    }

    /// The text, and the byte ranges that the template marked as generated.
    fn render(&self, messages: &[Message], add_generation_prompt: bool) -> Result<(String, Vec<Range<usize>>)> {
        let Self::Template { source, environment, variables } = self else { unreachable!("nanochat has no template") };
        let failed = |why: &dyn std::fmt::Display| fault!(Unsupported, "the chat template fails: {why}");
        let environment = environment
            .get_or_init(|| compile(source).map_err(|error| error.to_string()))
            .as_ref()
            .map_err(|why| failed(why))?;
        let mut context = variables.clone();
        context.insert("messages".into(), serde_json::to_value(messages)?);
        context.insert("add_generation_prompt".into(), add_generation_prompt.into());
        context.extend(["tools", "documents"].map(|key| (key.to_owned(), Value::Null)));
        let marked = environment
            .get_template("chat")
            .and_then(|template| template.render(minijinja::value::Serde(&context)))
            .map_err(|error| failed(&error))?;

        let (mut text, mut spans, mut start) = (String::with_capacity(marked.len()), Vec::new(), 0);
        for character in marked.chars() {
            match character {
                OPEN => start = text.len(),
                CLOSE => spans.push(start..text.len()),
                _ => text.push(character),
            }
        }
        Ok((text, spans))
    }
}

/// The Jinja environment of transformers.
fn compile(source: &str) -> Result<Environment<'static>, minijinja::Error> {
    let tag = Regex::new(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}").expect("a valid pattern");
    // A block tag at each end keeps the whitespace rules that applied to the original.
    let source = tag.replace_all(source, |found: &regex::Captures| {
        let mark = if found.get(2).is_some() { CLOSE } else { OPEN };
        format!("{{%{} if true %}}{mark}{{% endif {}%}}", &found[1], &found[3])
    });
    let mut environment = Environment::new();
    let syntax = minijinja::syntax::SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
    environment.set_syntax(syntax);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| {
        Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
    });
    environment.add_function("strftime_now", |format: String| {
        let mut date = String::new();
        let written = FIXED_DATE.and_time(chrono::NaiveTime::MIN).format(&format).write_to(&mut date);
        written
            .map(|()| date)
            .map_err(|_| minijinja::Error::new(ErrorKind::InvalidOperation, "a date format is not valid"))
    });
    // Jinja's own filter escapes for HTML; transformers replaces it with json.dumps.
    environment.add_filter("tojson", |value: minijinja::Value, options: minijinja::value::Kwargs| {
        let value = serde_json::to_value(&value).unwrap_or_default();
        Ok::<_, minijinja::Error>(python_json(
            &value,
            options.get::<Option<usize>>("indent")?.map(|indent| indent.min(16)),
        ))
    });
    environment.add_template_owned("chat", source.into_owned())?;
    Ok(environment)
}

/// As `json.dumps` spaces it.
fn python_json(value: &Value, indent: Option<usize>) -> String {
    let (padding, mut bytes) = (" ".repeat(indent.unwrap_or(0)), Vec::new());
    let formatter = serde_json::ser::PrettyFormatter::with_indent(padding.as_bytes());
    serde::Serialize::serialize(value, &mut serde_json::Serializer::with_formatter(&mut bytes, formatter))
        .expect("JSON serialises");
    let text = String::from_utf8_lossy(&bytes);
    if indent.is_some() { text.into_owned() } else { text.replace(",\n", ", ").replace('\n', "") }
}

/// nanochat joins a system message to the first user's, and tokenizes each turn alone.
fn nanochat_turns(
    tokenizer: &Tokenizer,
    messages: &[Message],
    user: [u32; 2],
    assistant: [u32; 2],
) -> Result<(Vec<u32>, Vec<bool>)> {
    let (mut tokens, mut mask, mut system) = (vec![tokenizer.prefix], vec![false], String::new());
    for message in messages {
        let (frame, scored) = match message.role.as_str() {
            "system" => {
                system = format!("{}\n\n", message.content);
                continue;
            }
            "user" => (user, false),
            "assistant" => (assistant, true),
            role => {
                refuse!(Unsupported, "nanochat has no role named {role}", advice = "use system, user and assistant")
            }
        };
        tokens.push(frame[0]);
        mask.push(false);
        tokens.extend(tokenizer.encode(&(std::mem::take(&mut system) + &message.content))?);
        tokens.push(frame[1]);
        mask.resize(tokens.len(), scored);
    }
    Ok((tokens, mask))
}
