//! A document's tokens, cut into lm_eval's rolling windows.

use anyhow::Result;

use super::{Reading, Tokenizer};
use crate::config::Turns;
use crate::fault::fault;
use crate::record::{Document, Message, Pair};

/// A document ready to score. The first token is context only.
pub struct Encoded {
    pub tokens: Vec<u32>,
    /// Which tokens count; none means all.
    pub mask: Option<Vec<bool>>,
    /// The size of the text that counts.
    pub bytes: u64,
    pub characters: u64,
}

/// One input to the model. Output row `rows[i]` predicts `targets[i]`.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Window {
    pub input: Vec<u32>,
    pub rows: Vec<usize>,
    pub targets: Vec<u32>,
}

impl Window {
    /// Scores `tokens[from..]`, each given all before it. `from` is at least 1.
    pub fn ending(tokens: &[u32], from: usize) -> Self {
        let last = tokens.len() - 1;
        Self { input: tokens[..last].to_vec(), rows: (from - 1..last).collect(), targets: tokens[from..].to_vec() }
    }

    /// Scores its first `count` targets, at least one, exactly as the whole window does.
    pub fn opening(&self, count: usize) -> Self {
        let (rows, targets) = (self.rows[..count].to_vec(), self.targets[..count].to_vec());
        Self { input: self.input[..=rows[count - 1]].to_vec(), rows, targets }
    }
}

/// Bytes and code points, also of text whose edges cut a character.
pub fn measure(bytes: &[u8]) -> (u64, u64) {
    (bytes.len() as u64, bytes.iter().filter(|&&byte| byte & 0xc0 != 0x80).count() as u64)
}

impl Encoded {
    /// The chosen reply and the rejected one, each after the prompt, which never counts.
    pub fn pair(pair: &Pair, tokenizer: &Tokenizer, _: &Reading) -> Result<[Self; 2]> {
        let replies = Reading { turns: Turns::Assistant };
        Ok([Self::new(&pair.chosen, tokenizer, &replies)?, Self::new(&pair.rejected, tokenizer, &replies)?])
    }

    /// Its text in runs, each with whether it is scored.
    pub fn marked(&self, tokenizer: &Tokenizer) -> Result<Vec<(String, bool)>> {
        let is_scored = |at: usize| at > 0 && self.mask.as_ref().is_none_or(|mask| mask[at]);
        let positions = Vec::from_iter(0..self.tokens.len());
        let run = |run: &[usize]| Ok((tokenizer.decode(&self.tokens[run[0]..][..run.len()])?, is_scored(run[0])));
        positions.chunk_by(|&a, &b| is_scored(a) == is_scored(b)).map(run).collect()
    }

    /// Of a preference pair, the chosen reply.
    pub fn new(document: &Document, tokenizer: &Tokenizer, reading: &Reading) -> Result<Self> {
        let turns = reading.turns;
        let with = |tokens, mask: Option<Vec<bool>>, text: &[u8]| {
            let (bytes, characters) = measure(text);
            Self { tokens, mask: mask.filter(|_| turns == Turns::Assistant), bytes, characters }
        };
        let counted = |messages: &[Message]| -> String {
            messages
                .iter()
                .filter(|message| turns == Turns::All || message.role == "assistant")
                .map(|message| message.content.as_str())
                .collect()
        };
        Ok(match document {
            Document::Pair(pair) => {
                let [chosen, _] = Self::pair(pair, tokenizer, reading)?;
                chosen
            }
            Document::Text(text) => with(tokenizer.encode_document(text)?, None, text.as_bytes()),
            Document::Tokens(ids) => {
                let text = tokenizer.bytes(ids, false)?;
                // Rows tokenized with special tokens already start with BOS. A line break is text, though.
                let has_prefix =
                    ids.first() == Some(&tokenizer.prefix) && tokenizer.bytes(&ids[..1], false)?.is_empty();
                with(if has_prefix { ids.clone() } else { tokenizer.prefixed(ids) }, None, &text)
            }
            Document::Labelled(ids, labelled) => {
                let whole = Self::new(&Document::Tokens(ids.clone()), tokenizer, reading)?;
                let counted = ids.iter().zip(labelled).filter(|(_, labelled)| **labelled || turns == Turns::All);
                let text = tokenizer.bytes(&counted.map(|(&id, _)| id).collect::<Vec<_>>(), false)?;
                let mask = [&vec![false; whole.tokens.len() - ids.len()], &labelled[..]].concat();
                with(whole.tokens, Some(mask), &text)
            }
            Document::Completion(prompt, completion) => {
                let messages = [Message::new("user", prompt), Message::new("assistant", completion)];
                if tokenizer.chat.is_some() {
                    return Self::new(&Document::Chat(messages.into()), tokenizer, reading);
                }
                let tokens = tokenizer.encode_document(&format!("{prompt}{completion}"))?;
                let start = shared_length(&tokens, &tokenizer.encode_document(prompt)?);
                let mask = (0..tokens.len()).map(|at| at >= start).collect();
                with(tokens, Some(mask), counted(&messages).as_bytes())
            }
            Document::Chat(messages) => {
                let missing = || {
                    fault!(
                        Unsupported,
                        "it holds conversations, but {} has no chat template",
                        tokenizer.origin,
                        advice = "save the tokenizer with its template"
                    )
                };
                let (tokens, mask) = tokenizer.chat.as_ref().ok_or_else(missing)?.conversation(tokenizer, messages)?;
                with(tokens, Some(mask), counted(messages).as_bytes())
            }
        })
    }

    /// Each token is predicted once, in groups of `context`. A short last group gets as much history as fits.
    pub fn windows(&self, context: usize) -> Vec<Window> {
        let count = self.tokens.len().saturating_sub(1);
        let window = |start: usize| {
            let end = count.min(start + context);
            let first = end.saturating_sub(context);
            let scored: Vec<_> = (start..end).filter(|at| self.mask.as_ref().is_none_or(|mask| mask[at + 1])).collect();
            Some(Window {
                input: self.tokens[first..=*scored.last()?].to_vec(),
                rows: scored.iter().map(|at| at - first).collect(),
                targets: scored.iter().map(|at| self.tokens[at + 1]).collect(),
            })
        };
        (0..count).step_by(context).filter_map(window).collect()
    }
}

/// How many tokens two sequences have in common at their start.
pub fn shared_length(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_are_those_of_lm_eval() {
        // get_rolling_token_windows(range(10), prefix_token=99, max_seq_len=4, context_len=1)
        let encoded = Encoded { tokens: [99].into_iter().chain(0..10).collect(), mask: None, bytes: 0, characters: 0 };
        let found: Vec<_> = encoded.windows(4).into_iter().map(|window| (window.input, window.targets)).collect();
        let expected = [
            (vec![99, 0, 1, 2], vec![0, 1, 2, 3]),
            (vec![3, 4, 5, 6], vec![4, 5, 6, 7]),
            (vec![5, 6, 7, 8], vec![8, 9]),
        ];
        assert_eq!(found, expected);
    }
}
