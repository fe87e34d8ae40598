//! The text that a document holds, without any template.

use anyhow::Result;

use super::Tokenizer;
use crate::record::Document;

pub fn text_of(document: Document, tokenizer: &Tokenizer) -> Result<Vec<u8>> {
    Ok(match document {
        Document::Text(text) => text.into_bytes(),
        Document::Tokens(ids) | Document::Labelled(ids, _) => tokenizer.bytes(&ids, false)?,
        Document::Chat(messages) => {
            messages.into_iter().map(|message| message.content).collect::<Vec<_>>().join("\n").into_bytes()
        }
        Document::Completion(prompt, completion) => (prompt + &completion).into_bytes(),
        Document::Pair(pair) => [text_of(pair.chosen, tokenizer)?, text_of(pair.rejected, tokenizer)?].join(&b'\n'),
    })
}
