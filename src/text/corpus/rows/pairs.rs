//! Rows with a chosen and a rejected reply.

use anyhow::Result;
use serde_json::Value;

use super::{CONVERSATIONS, Row, cell_text, chat_column, conversation, present, question, turns};
use crate::fault::refuse;
use crate::record::{Document, Pair, Turn};

pub(super) fn read(row: &Row, chosen: &Value, rejected: &Value) -> Result<Document> {
    let pair = |chosen, rejected| {
        let whole = present(row, "messages").map(|turns| conversation(row, turns::read(turns)?, Vec::new()));
        Ok(Document::Pair(Pair { chosen, rejected, messages: whole.transpose()? }.into()))
    };
    if let Some((prompt, chosen, rejected)) = as_plain_text(row, chosen, rejected)? {
        return pair(Document::Completion(prompt.clone(), chosen), Document::Completion(prompt, rejected));
    }
    let (mut chosen, mut rejected) = (turns::side(chosen, "assistant")?, turns::side(rejected, "assistant")?);
    let listed = ["prompt"].into_iter().chain(CONVERSATIONS).find_map(|name| turns::list(present(row, name)?));
    let prompt = if chosen.first().is_some_and(|first| !first.is_reply()) {
        // Each side is a whole conversation, and the prompt is what they share.
        let shared = chosen.iter().zip(&rejected).take_while(|(a, b)| a == b).count();
        let shared = shared.min(chosen.len() - 1).min(rejected.len().saturating_sub(1));
        rejected.drain(..shared);
        chosen.drain(..shared).collect()
    } else if let Some(listed) = listed {
        turns::read(&listed)?
    } else {
        Vec::from_iter(question(row)?.map(|question| Turn::new("user", question)))
    };
    if prompt.is_empty() || chosen.is_empty() || rejected.is_empty() {
        refuse!(
            Unsupported,
            "its chosen and rejected are not two replies to one prompt",
            advice = "give the prompt in a column of that name, or open both with the same turns"
        );
    }
    pair(conversation(row, prompt.clone(), chosen)?, conversation(row, prompt, rejected)?)
}

/// The prompt and the two replies, if the row is one that TRL would join with no template.
fn as_plain_text(row: &Row, chosen: &Value, rejected: &Value) -> Result<Option<(String, String, String)>> {
    let is_text = |value: &Value| value.is_string() && turns::list(value).is_none();
    let has_turns = CONVERSATIONS.into_iter().any(|name| present(row, name).is_some());
    if !is_text(chosen) || !is_text(rejected) || has_turns || chat_column(row).is_some() {
        return Ok(None);
    }
    let (chosen, rejected) = (cell_text(chosen, "chosen")?, cell_text(rejected, "rejected")?);
    match present(row, "prompt") {
        Some(prompt) if is_text(prompt) => Ok(Some((cell_text(prompt, "prompt")?, chosen, rejected))),
        None if question(row)?.is_none() => {
            let end = prompt_length(&chosen, &rejected);
            Ok(Some((chosen[..end].to_owned(), chosen[end..].to_owned(), rejected[end..].to_owned())))
        }
        _ => Ok(None),
    }
}

/// Each reply keeps a space that comes before it, and at least one character.
fn prompt_length(chosen: &str, rejected: &str) -> usize {
    let mut last = 0;
    for ((at, ours), theirs) in chosen.char_indices().zip(rejected.chars()) {
        if ours != theirs {
            return at - usize::from(chosen[..at].ends_with(' '));
        }
        last = at;
    }
    last
}
