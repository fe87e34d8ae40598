//! What a row of data holds, in one spelling.

use serde::{Deserialize, Serialize};

/// One turn of a conversation. Other keys, such as tool calls, are kept for the chat template.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub role: String,
    pub content: String,
    #[serde(flatten)]
    pub extra: serde_json::Map<String, serde_json::Value>,
}

impl Message {
    pub fn new(role: &str, content: impl Into<String>) -> Self {
        Self { role: role.to_owned(), content: content.into(), extra: Default::default() }
    }
}

/// A document, or a piece of a long one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Document {
    Text(String),
    Tokens(Vec<u32>),
    /// Token ids, and for each whether the trainer takes a loss on it.
    Labelled(Vec<u32>, Vec<bool>),
    Chat(Vec<Message>),
    /// A prompt and its completion: one exchange for a chat model, running text for any other.
    Completion(String, String),
    Pair(Box<Pair>),
}

/// A better and a worse reply to one prompt. Each is a whole document, the prompt included.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pair {
    pub chosen: Document,
    pub rejected: Document,
}

impl Document {
    /// Whether it is read through a chat template.
    pub fn is_conversation(&self) -> bool {
        match self {
            Self::Chat(_) => true,
            Self::Pair(pair) => pair.chosen.is_conversation(),
            _ => false,
        }
    }

    /// Enough to know it by.
    pub fn excerpt(&self) -> String {
        let text = match self {
            Self::Text(text) | Self::Completion(text, _) => text,
            Self::Chat(messages) => {
                messages.iter().find(|message| message.role != "system").map_or("", |message| &message.content)
            }
            Self::Pair(pair) => return pair.chosen.excerpt(),
            Self::Tokens(ids) | Self::Labelled(ids, _) => {
                return format!("{} token ids, from {:?}", ids.len(), &ids[..ids.len().min(6)]);
            }
        };
        crate::escape::excerpt(text.trim_start(), 120)
    }
}
