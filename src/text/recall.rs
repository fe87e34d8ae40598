//! Prompts taken from the training data. A model that has learnt its replies by heart gives them only when asked these.

use std::collections::BTreeMap;

use anyhow::Result;

use super::corpus::{Corpus, Sink};
use super::sample::{PIECE_BYTES, content_hash};
use super::sheet;
use super::spans::MIN_REPLY;
use crate::record::{Document, Message, Prompt, Turn};

const PROMPTS: usize = 4;

/// They are chosen from so many rows at the start, which every worker reads before its first result.
const ROWS: usize = 200;

/// Long replies come first, since a short one proves little, and then short prompts.
const LONG_PROMPT_BYTES: usize = 2048;

pub fn prompts(train: &Corpus) -> Result<Vec<Prompt>> {
    let (mut best, mut rows) = (BTreeMap::new(), 0);
    let mut take = |document: Document| {
        let hash = content_hash(&document);
        let Some((prompt, reply_bytes)) = exchange(document) else { return Ok(!best.is_empty()) };
        if best.values().all(|other| *other != prompt) {
            best.insert((reply_bytes < MIN_REPLY, prompt.text.len() > LONG_PROMPT_BYTES, hash), prompt);
        }
        if best.len() > PROMPTS {
            best.pop_last();
        }
        rows += 1;
        Ok(rows < ROWS)
    };
    train.read(&mut Sink { piece_bytes: PIECE_BYTES, take: &mut take })?;
    Ok(best.into_values().zip(1..).map(|(prompt, number)| Prompt { id: format!("train-{number}"), ..prompt }).collect())
}

/// What was asked, and the length of the first reply.
fn exchange(document: Document) -> Option<(Prompt, usize)> {
    match document {
        Document::Conversation(conversation) => {
            let turns = &conversation.turns;
            let reply = (conversation.prompt_turns.unwrap_or(1)..turns.len()).find(|&at| turns[at].is_reply())?;
            let messages: Vec<_> = turns[..reply].iter().map(message).collect();
            let prompt = Prompt { text: sheet::written_out(&messages), messages: Some(messages), ..Prompt::default() };
            Some((prompt, turns[reply].text().len()))
        }
        Document::Exchange(text, reply) => Some((Prompt { text, ..Prompt::default() }, reply.len())),
        Document::Completion(text, reply) => Some((Prompt { text, raw: true, ..Prompt::default() }, reply.len())),
        Document::Pair(pair) => exchange(pair.chosen),
        _ => None,
    }
}

fn message(turn: &Turn) -> Message {
    let mut extra = turn.fields.clone();
    extra.shift_remove("content");
    Message { role: turn.role.clone(), content: turn.text(), extra }
}
