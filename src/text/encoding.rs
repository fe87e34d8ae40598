//! From a document to the tokens and the mask that a trainer would make of it.

use anyhow::Result;

use super::chat::Chat;
use super::windows::{Encoded, measure, shared_length};
use super::{Reading, Tokenizer};
use crate::config::Turns;
use crate::fault::{fault, refuse};
use crate::layout::Truncation;
use crate::record::{Conversation, Document, Pair};

/// A row's tokens, and for each whether it counts.
pub(super) struct Masked {
    pub tokens: Vec<u32>,
    pub mask: Vec<bool>,
}

impl Masked {
    pub fn whole(tokens: Vec<u32>) -> Self {
        Self { mask: vec![true; tokens.len()], tokens }
    }

    fn after(mut self, prompt_length: usize) -> Self {
        self.mask[..prompt_length].fill(false);
        self
    }

    /// Also less any token that is not `allowed`.
    fn within(mut self, allowed: &[bool]) -> Self {
        self.mask.iter_mut().zip(allowed).for_each(|(counts, is_allowed)| *counts &= is_allowed);
        self
    }

    fn finish(mut self, tokenizer: &Tokenizer, truncation: Option<Truncation>) -> Result<Encoded> {
        if let Some(Truncation { length, keeps_end }) = truncation {
            let start = if keeps_end { self.tokens.len().saturating_sub(length) } else { 0 };
            let kept = start..self.tokens.len().min(start + length);
            self = Self { tokens: self.tokens[kept.clone()].to_vec(), mask: self.mask[kept].to_vec() };
        }
        let mut encoded = Encoded { tokens: self.tokens, mask: Some(self.mask), bytes: 0, characters: 0 };
        let scored: Vec<_> = encoded.runs().into_iter().filter(|run| run.1).flat_map(|run| run.0).copied().collect();
        (encoded.bytes, encoded.characters) = measure(&text_within(&scored, tokenizer, false)?);
        Ok(encoded)
    }
}

impl Encoded {
    /// Of a preference pair, the chosen reply.
    pub fn new(document: &Document, tokenizer: &Tokenizer, reading: &Reading) -> Result<Self> {
        let running = |tokens, text: &[u8]| {
            let (bytes, characters) = measure(text);
            Ok(Self { tokens, mask: None, bytes, characters })
        };
        let masked = match document {
            Document::Text(text) => {
                let ids = tokenizer.encode(text)?;
                if !ids.first().is_some_and(|&first| tokenizer.is_special(first)) {
                    return running(tokenizer.prefixed(&ids), text.as_bytes());
                }
                // It was rendered beforehand, so it gets no more at its start than its trainer would add.
                let text = tokenizer.bytes(&ids, false)?;
                return running(if tokenizer.opening()?.is_empty() { ids } else { tokenizer.prefixed(&ids) }, &text);
            }
            Document::Tokens(ids) => return running(tokenizer.prefixed(ids), &tokenizer.bytes(ids, false)?),
            Document::Pair(pair) => return Self::pair(pair, tokenizer, reading).map(|[chosen, _]| chosen),
            Document::Chat(messages) => return Self::new(&Conversation::of(messages).into(), tokenizer, reading),
            Document::Exchange(question, answer) if tokenizer.chat.is_some() => {
                return Self::new(&Conversation::exchange(question, answer).into(), tokenizer, reading);
            }
            Document::Labelled(ids, _) | Document::Completed { ids, .. } if !reading.heeds_labels => {
                Masked::whole(ids.clone())
            }
            Document::Completed { ids, labelled, completion, has_texts }
                if reading.heeds_completion_mask(*has_texts) =>
            {
                Masked::whole(ids.clone()).within(labelled).within(completion)
            }
            Document::Labelled(ids, labelled) | Document::Completed { ids, labelled, .. } => {
                Masked::whole(ids.clone()).within(labelled)
            }
            Document::Completion(..) | Document::Exchange(..) | Document::Conversation(_) => {
                let (masked, prompt_length) = with_prompt(document, tokenizer, reading)?;
                masked.after(if reading.completion_only { prompt_length } else { 0 })
            }
        };
        masked.finish(tokenizer, reading.truncation)
    }

    /// The chosen reply and the rejected one, each after the prompt, which never counts.
    pub fn pair(pair: &Pair, tokenizer: &Tokenizer, reading: &Reading) -> Result<[Self; 2]> {
        let everything = Reading::with(Some(Turns::All), &Default::default());
        let (chosen, before_chosen) = with_prompt(&pair.chosen, tokenizer, &everything)?;
        let (rejected, before_rejected) = with_prompt(&pair.rejected, tokenizer, &everything)?;
        let finish =
            |side: Masked| side.after(before_chosen.min(before_rejected)).finish(tokenizer, reading.truncation);
        Ok([finish(chosen)?, finish(rejected)?])
    }

    /// Its text in runs, each with whether it is scored.
    pub fn marked(&self, tokenizer: &Tokenizer) -> Result<Vec<(String, bool)>> {
        let spelt = |ids| Ok::<_, anyhow::Error>(String::from_utf8_lossy(&text_within(ids, tokenizer, true)?).into());
        self.runs().into_iter().map(|(ids, is_scored)| Ok((spelt(ids)?, is_scored))).collect()
    }

    fn runs(&self) -> Vec<(&[u32], bool)> {
        let is_scored = |at: usize| at > 0 && self.mask.as_ref().is_none_or(|mask| mask[at]);
        let positions = Vec::from_iter(0..self.tokens.len());
        let runs = positions.chunk_by(|&a, &b| is_scored(a) == is_scored(b));
        runs.map(|run| (&self.tokens[run[0]..][..run.len()], is_scored(run[0]))).collect()
    }
}

/// The text of ids from the middle of a row. Decoded alone, they could lose a space at their start.
fn text_within(ids: &[u32], tokenizer: &Tokenizer, spell_specials: bool) -> Result<Vec<u8>> {
    let anchor = tokenizer.encode("a").unwrap_or_default();
    let mut text = tokenizer.bytes(&[&anchor, ids].concat(), spell_specials)?;
    Ok(text.split_off(tokenizer.bytes(&anchor, spell_specials)?.len().min(text.len())))
}

/// The row with its prompt still counted, and how many tokens it shares with that prompt alone.
fn with_prompt(document: &Document, tokenizer: &Tokenizer, reading: &Reading) -> Result<(Masked, usize)> {
    let (masked, prompt) = match document {
        Document::Conversation(conversation) => {
            let (chat, count) = (chat_of(tokenizer)?, conversation.prompt_turns);
            let wants_replies = reading.wants_replies(count.is_some());
            let masked = match wants_replies {
                true => chat.replies(tokenizer, conversation, reading.heeds_switches)?,
                false => Masked::whole(chat.tokens(tokenizer, conversation)?),
            };
            let prompt = count.map(|count| chat.prompt_of(tokenizer, conversation, count, wants_replies));
            (masked, prompt.transpose()?.unwrap_or_default())
        }
        Document::Completion(prompt, completion) | Document::Exchange(prompt, completion) => {
            let end = tokenizer.eos.as_deref().filter(|eos| !completion.ends_with(eos)).unwrap_or_default();
            (Masked::whole(plain(&format!("{prompt}{completion}{end}"), tokenizer)?), plain(prompt, tokenizer)?)
        }
        _ => refuse!(Unsupported, "a preference row needs a prompt and two replies"),
    };
    let prompt_length = shared_length(&masked.tokens, &prompt);
    Ok((masked, prompt_length))
}

fn plain(text: &str, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    let has_bos = tokenizer.bos.as_deref().is_some_and(|bos| text.starts_with(bos));
    if has_bos { tokenizer.encode(text) } else { tokenizer.encode_with_specials(text) }
}

fn chat_of(tokenizer: &Tokenizer) -> Result<&Chat> {
    tokenizer.chat.as_ref().ok_or_else(|| {
        fault!(
            Unsupported,
            "it holds conversations, but {} has no chat template",
            tokenizer.origin,
            advice = "save the tokenizer with its template, or join two columns of text with text_field FIRST,SECOND"
        )
    })
}
