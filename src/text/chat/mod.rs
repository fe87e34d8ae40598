//! Conversations as the model saw them in training, and which of their tokens are the assistant's.

mod nanochat;
mod patches;
mod python;
mod replies;
mod sources;
mod template;

use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use serde_json::{Map, Value};

use self::template::Template;
use super::Tokenizer;
use super::encoding::Masked;
use super::vocabulary::Vocabulary;
use super::windows::shared_length;
use crate::fault::refuse;
use crate::record::{Conversation, Message};

pub enum Chat {
    Templates(Box<Templates>),
    /// The ids that open and close a user's turn and an assistant's.
    Nanochat {
        user: [u32; 2],
        assistant: [u32; 2],
    },
}

pub struct Templates {
    default: Template,
    /// For rows that list tools, if the tokenizer has another for those.
    tool_use: Option<Template>,
    /// Whether transformers would split up a special token that stands in a turn's text.
    is_sanitizing: bool,
}

impl Templates {
    fn choose(&self, tokenizer: &Tokenizer, conversation: &Conversation) -> Result<&Template> {
        for turn in conversation.turns.iter().filter(|_| self.is_sanitizing) {
            if tokenizer.encode(&turn.text())?.into_iter().any(|id| tokenizer.is_special(id)) {
                refuse!(
                    Unsupported,
                    "a turn holds a special token, and the tokenizer sets sanitize_control_tokens",
                    advice = "leave that row out, or give rows of input_ids"
                );
            }
        }
        Ok(self.tool_use.as_ref().filter(|_| conversation.variables.contains_key("tools")).unwrap_or(&self.default))
    }
}

impl Chat {
    /// `specials` are the special tokens by role, such as `bos_token`.
    pub(super) fn find(
        vocabulary: &Vocabulary,
        folder: Option<&Path>,
        settings: &Value,
        specials: Map<String, Value>,
    ) -> Result<Option<Self>> {
        let Some(folder) = folder else {
            let pair = |role: &str| {
                Some([vocabulary.id(&format!("<|{role}_start|>"))?, vocabulary.id(&format!("<|{role}_end|>"))?])
            };
            return Ok(pair("user").zip(pair("assistant")).map(|(user, assistant)| Self::Nanochat { user, assistant }));
        };
        let named = |name: &str| {
            sources::find(folder, settings, name).map(|found| found.map(|text| Template::new(text, specials.clone())))
        };
        let (tool_use, is_sanitizing) = (named("tool_use")?, settings["sanitize_control_tokens"] == true);
        Ok(named("default")?.map(|default| Self::Templates(Templates { default, tool_use, is_sanitizing }.into())))
    }

    pub(super) fn of_template(source: &str) -> Self {
        let default = Template::new(source.into(), Map::new());
        Self::Templates(Templates { default, tool_use: None, is_sanitizing: false }.into())
    }

    /// The tokens of a whole conversation.
    pub(super) fn tokens(&self, tokenizer: &Tokenizer, conversation: &Conversation) -> Result<Vec<u32>> {
        match self {
            Self::Nanochat { .. } => Ok(self.replies(tokenizer, conversation, false)?.tokens),
            Self::Templates(templates) => {
                let template = templates.choose(tokenizer, conversation)?;
                tokenizer.encode(&template.render(&conversation.turns, &conversation.variables, false)?.text)
            }
        }
    }

    /// The tokens for training on replies alone, of which those count that the assistant wrote.
    pub(super) fn replies(
        &self,
        tokenizer: &Tokenizer,
        conversation: &Conversation,
        heeds_switches: bool,
    ) -> Result<Masked> {
        match self {
            Self::Nanochat { user, assistant } => nanochat::encode(tokenizer, conversation, *user, *assistant),
            Self::Templates(templates) => {
                let marked = replies::mark(templates.choose(tokenizer, conversation)?, conversation, heeds_switches)?;
                masked(tokenizer, &marked.text, &marked.spans)
            }
        }
    }

    /// The tokens of the first `count` turns, up to where the assistant is about to speak.
    pub(super) fn prompt_of(
        &self,
        tokenizer: &Tokenizer,
        conversation: &Conversation,
        count: usize,
        is_for_replies: bool,
    ) -> Result<Vec<u32>> {
        let prompt = Conversation { turns: conversation.turns[..count].to_vec(), ..conversation.clone() };
        match self {
            Self::Nanochat { assistant, .. } => Ok([self.tokens(tokenizer, &prompt)?, vec![assistant[0]]].concat()),
            Self::Templates(templates) => {
                let template = templates.choose(tokenizer, &prompt)?;
                tokenizer.encode(&match is_for_replies {
                    true => replies::prompt(template, &prompt)?,
                    false => template.render(&prompt.turns, &prompt.variables, true)?.text,
                })
            }
        }
    }

    /// The tokens up to where the assistant is about to speak.
    pub fn prompt(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<u32>> {
        self.prompt_of(tokenizer, &Conversation::of(messages), messages.len(), false)
    }

    /// The special token that closes an assistant's turn, if there is one.
    pub fn end_of_turn(&self, tokenizer: &Tokenizer) -> Option<u32> {
        const REPLY: &str = "Reply";
        let template = match self {
            Self::Nanochat { assistant, .. } => return Some(assistant[1]),
            Self::Templates(templates) => &templates.default,
        };
        let text = replies::mark(template, &Conversation::exchange("Question", REPLY), false).ok()?.text;
        let after = tokenizer.encode(text.rsplit_once(REPLY)?.1).ok()?;
        after
            .into_iter()
            .find(|&id| tokenizer.decode(&[id]).is_ok_and(|token| token.starts_with('<') && token.ends_with('>')))
    }
}

/// A token that straddles the edge of a span counts as inside, as it does for transformers.
fn masked(tokenizer: &Tokenizer, text: &str, spans: &[Range<usize>]) -> Result<Masked> {
    let tokens = tokenizer.encode(text)?;
    // The last edge that fell between two tokens, from which the next is usually found without starting over.
    let (mut known_byte, mut known_token) = (0, 0);
    let mut around = |edge: usize| -> Result<Range<usize>> {
        for (byte, token) in [(known_byte, known_token), (0, 0)].into_iter().filter(|&(byte, _)| byte <= edge) {
            let piece = tokenizer.encode(&text[byte..edge])?;
            let shared = shared_length(&tokens[token..], &piece);
            if shared == piece.len() {
                (known_byte, known_token) = (edge, token + shared);
                return Ok(known_token..known_token);
            } else if byte == 0 {
                return Ok(shared..tokens.len().min(shared + 1));
            }
        }
        unreachable!("the start of the text is before any edge")
    };
    let mut mask = vec![false; tokens.len()];
    for span in spans {
        let (start, end) = (around(span.start)?.start, around(span.end)?.end);
        mask[start.min(end)..end].fill(true);
    }
    Ok(Masked { tokens, mask })
}
