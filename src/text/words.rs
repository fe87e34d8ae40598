//! The text that a document holds, without any template.

use anyhow::Result;
use serde_json::Value;

use super::Tokenizer;
use crate::record::{Conversation, Document, Turn};

pub fn text_of(document: Document, tokenizer: &Tokenizer) -> Result<Vec<u8>> {
    Ok(match document {
        Document::Text(text) => text.into_bytes(),
        Document::Tokens(ids) | Document::Labelled(ids, _) | Document::Completed { ids, .. } => {
            tokenizer.bytes(&ids, false)?
        }
        Document::Conversation(conversation) => {
            // Tools are often longer than the turns, and the model has to read them too.
            let tools = conversation.variables.get("tools").map(Value::to_string);
            Vec::from_iter(tools.into_iter().chain(conversation.turns.iter().map(said_in))).join("\n").into_bytes()
        }
        Document::Chat(messages) => text_of(Conversation::of(&messages).into(), tokenizer)?,
        Document::Completion(prompt, completion) => (prompt + &completion).into_bytes(),
        Document::Exchange(question, answer) => format!("{question}\n{answer}").into_bytes(),
        Document::Pair(pair) => [text_of(pair.chosen, tokenizer)?, text_of(pair.rejected, tokenizer)?].join(&b'\n'),
    })
}

fn said_in(turn: &Turn) -> String {
    let reasoning = turn.reasoning().and_then(Value::as_str).map(str::to_owned);
    let calls = turn.calls().iter().map(|call| call.get("function").unwrap_or(call).to_string());
    Vec::from_iter(reasoning.into_iter().chain([turn.text()]).chain(calls)).join("\n")
}
