//! What a row of data holds, in one spelling.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// One turn of a prompt. Other keys, such as tool calls, are kept for the chat template.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub role: String,
    pub content: String,
    #[serde(flatten)]
    pub extra: Map<String, Value>,
}

impl Message {
    pub fn new(role: &str, content: impl Into<String>) -> Self {
        Self { role: role.to_owned(), content: content.into(), extra: Default::default() }
    }
}

/// One turn of a conversation, as a chat template is given it: `content` may be text, a list of parts, or absent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Turn {
    pub role: String,
    #[serde(flatten)]
    pub fields: Map<String, Value>,
}

impl Turn {
    /// The names under which a turn may give its reasoning.
    pub const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

    /// The keys by which trainers are told whether to learn from a turn.
    pub const SWITCHES: [&str; 4] = ["weight", "train", "training", "loss"];

    pub fn new(role: &str, content: impl Into<String>) -> Self {
        Self { role: role.to_owned(), fields: Map::from_iter([("content".to_owned(), content.into().into())]) }
    }

    pub fn is_reply(&self) -> bool {
        self.role == "assistant"
    }

    pub fn is_switched_off(&self) -> bool {
        Self::SWITCHES.iter().filter_map(|key| self.fields.get(*key)).any(|value| *value == false || *value == 0.0)
    }

    /// Its content, with any parts joined.
    pub fn text(&self) -> String {
        match self.fields.get("content") {
            Some(Value::Array(parts)) => parts.iter().filter_map(|part| part["text"].as_str()).collect(),
            content => content.and_then(Value::as_str).unwrap_or_default().to_owned(),
        }
    }

    pub fn reasoning(&self) -> Option<&Value> {
        Self::REASONING.iter().find_map(|key| self.fields.get(*key))
    }

    pub fn calls(&self) -> &[Value] {
        self.fields.get("tool_calls").and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }
}

impl From<&Message> for Turn {
    fn from(message: &Message) -> Self {
        let mut turn = Self::new(&message.role, &message.content);
        turn.fields.extend(message.extra.clone());
        turn
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Conversation {
    pub turns: Vec<Turn>,
    /// How many of the turns are the prompt, if the row sets a completion apart.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prompt_turns: Option<usize>,
    /// What else the template is given: `tools`, and the row's `chat_template_kwargs`.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub variables: Map<String, Value>,
}

impl Conversation {
    pub fn of(messages: &[Message]) -> Self {
        Self { turns: messages.iter().map(Turn::from).collect(), ..Self::default() }
    }

    pub fn exchange(question: &str, answer: &str) -> Self {
        Self { turns: vec![Turn::new("user", question), Turn::new("assistant", answer)], ..Self::default() }
    }
}

/// A document, or a piece of a long one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Document {
    Text(String),
    /// Part of a stream of token ids.
    Tokens(Vec<u32>),
    /// A row's token ids, and for each whether the row marks it as one to learn.
    Labelled(Vec<u32>, Vec<bool>),
    /// The same with a `completion_mask`, which a trainer may ignore.
    Completed {
        ids: Vec<u32>,
        labelled: Vec<bool>,
        completion: Vec<bool>,
        /// Whether the row still has its `prompt` and `completion`, by which TRL decides that if it is not told.
        has_texts: bool,
    },
    Conversation(Box<Conversation>),
    /// A conversation as format 1 stored it.
    Chat(Vec<Message>),
    /// A prompt and its completion, as running text.
    Completion(String, String),
    /// Two columns that the user named: one exchange for a chat model, running text for any other.
    Exchange(String, String),
    Pair(Box<Pair>),
}

/// A better and a worse reply to one prompt. Each is a whole document, the prompt included.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pair {
    pub chosen: Document,
    pub rejected: Document,
    /// The conversation that the row also holds, for a supervised run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub messages: Option<Document>,
}

impl From<Conversation> for Document {
    fn from(conversation: Conversation) -> Self {
        Self::Conversation(conversation.into())
    }
}

impl Document {
    /// Whether it is read through a chat template.
    pub fn is_conversation(&self) -> bool {
        match self {
            Self::Conversation(_) | Self::Chat(_) | Self::Exchange(..) => true,
            Self::Pair(pair) => pair.chosen.is_conversation(),
            _ => false,
        }
    }

    /// Enough to know it by.
    pub fn excerpt(&self) -> String {
        let text = match self {
            Self::Text(text) | Self::Completion(text, _) | Self::Exchange(text, _) => text,
            Self::Conversation(conversation) => {
                &conversation.turns.iter().find(|turn| turn.role != "system").map(Turn::text).unwrap_or_default()
            }
            Self::Chat(messages) => return Self::from(Conversation::of(messages)).excerpt(),
            Self::Pair(pair) => return pair.chosen.excerpt(),
            Self::Tokens(ids) | Self::Labelled(ids, _) | Self::Completed { ids, .. } => {
                return format!("{} token ids, from {:?}", ids.len(), &ids[..ids.len().min(6)]);
            }
        };
        crate::escape::excerpt(text.trim_start(), 120)
    }
}
