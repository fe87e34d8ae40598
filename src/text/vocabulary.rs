//! The three kinds of tokenizer that trainers save, behind one interface.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Result, anyhow};
use serde_json::{Value, json};
use tiktoken_rs::CoreBPE;
use tokenizers::{DecodeOptions, EncodeOptions};

use super::added_tokens;
use super::class::{self, Class};
use crate::fault::{fault, refuse};
use crate::files;
use crate::pickle::Pickle;

pub const END_OF_TEXT: &str = "<|endoftext|>";

pub enum Vocabulary {
    Transformers(tokenizers::Tokenizer),
    Tiktoken { encoding: Box<CoreBPE>, size: usize },
    Characters { ids: HashMap<char, u32>, characters: Vec<char> },
}

impl Vocabulary {
    pub fn gpt2() -> Result<Self> {
        Ok(Self::Tiktoken { encoding: Box::new(tiktoken_rs::r50k_base()?), size: 50_257 })
    }

    /// A `tokenizer.json`, GPT-2's `vocab.json`, nanoGPT's `meta.pkl` or nanochat's `tokenizer.pkl`.
    pub(super) fn read(path: &Path, class: Class) -> Result<Self> {
        let damaged = |why: &dyn std::fmt::Display| {
            fault!(
                Corrupt,
                "{} is not a usable tokenizer: {why}",
                path.display(),
                advice = "give another with --tokenizer"
            )
        };
        let name = files::name(path);
        if !name.ends_with(".pkl") {
            let settings = class::settings_beside(path)?;
            let text = match name.as_str() {
                "vocab.json" => byte_level(path, &settings, class)?.to_string(),
                _ => files::read_text(path)?,
            };
            let text = class.impose(text, &settings).map_err(|error| damaged(&error))?;
            let parse =
                |text: &str| tokenizers::from_str(text).map(Self::Transformers).map_err(|error| damaged(&error));
            let plain = parse(&text)?;
            return match added_tokens::complete(&plain, &text, files::parent(path))? {
                Some(completed) => parse(&completed),
                None => Ok(plain),
            };
        }
        let pickle = Pickle::read(path)?;
        let root = pickle.root();
        if let Some(table) = root.get("itos") {
            let single = |text: &str| text.chars().next().filter(|first| first.len_utf8() == text.len());
            let pairs: Option<Vec<_>> =
                table.entries().map(|(id, text)| Some((id.count()?, single(text.str()?)?))).collect();
            let mut pairs = pairs.ok_or_else(|| damaged(&"its tokens are not single characters"))?;
            pairs.sort_unstable();
            if pairs.is_empty() || pairs.iter().zip(0..).any(|(pair, id)| pair.0 != id) {
                return Err(damaged(&"its ids are not 0, 1, 2 and so on"));
            }
            let characters: Vec<_> = pairs.into_iter().map(|(_, character)| character).collect();
            return Ok(Self::Characters { ids: characters.iter().copied().zip(0..).collect(), characters });
        }
        // One of tiktoken's own encodings pickles as its name alone.
        if root.state().and_then(|state| state.str()).is_some_and(|name| ["gpt2", "r50k_base"].contains(&name)) {
            return Self::gpt2();
        }
        let pattern = root
            .get("pat_str")
            .and_then(|pattern| pattern.str())
            .ok_or_else(|| damaged(&"it has neither itos nor pat_str"))?;
        let table = |key: &str| root.get(key).into_iter().flat_map(|table| table.entries());
        let id = |value: crate::pickle::Value| u32::try_from(value.count()?).ok();
        let ranks: Vec<_> =
            table("mergeable_ranks").filter_map(|(token, rank)| Some((token.bytes()?.to_vec(), id(rank)?))).collect();
        let specials: Vec<_> =
            table("special_tokens").filter_map(|(token, rank)| Some((token.str()?.to_owned(), id(rank)?))).collect();
        let mut all: Vec<_> = ranks.iter().map(|entry| entry.1).chain(specials.iter().map(|entry| entry.1)).collect();
        all.sort_unstable();
        if ranks.iter().filter(|(token, _)| token.len() == 1).count() != 256
            || all.windows(2).any(|pair| pair[0] == pair[1])
        {
            return Err(damaged(&"its tokens do not cover every byte, or share an id"));
        }
        let encoding = CoreBPE::new(ranks.into_iter().collect(), specials.into_iter().collect(), pattern)
            .map_err(|error| damaged(&error))?;
        Ok(Self::Tiktoken { encoding: Box::new(encoding), size: all.last().map_or(0, |&last| last as usize + 1) })
    }

    /// Tokens, which may be fewer than the model has rows.
    pub fn size(&self) -> usize {
        match self {
            Self::Transformers(inner) => inner.get_vocab_size(true),
            Self::Tiktoken { size, .. } => *size,
            Self::Characters { characters, .. } => characters.len(),
        }
    }

    /// The id of one whole token.
    pub fn id(&self, token: &str) -> Option<u32> {
        let ids = match self {
            Self::Transformers(inner) => return inner.token_to_id(token),
            Self::Tiktoken { encoding, .. } => encoding.encode_with_special_tokens(token),
            Self::Characters { .. } => self.encode(token).ok()?,
        };
        (ids.len() == 1).then(|| ids[0])
    }

    /// Adds no special tokens, and neither pads nor truncates.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        match self {
            Self::Transformers(inner) => encode_with(inner, text, EncodeOptions::no_specials()),
            Self::Tiktoken { encoding, .. } => Ok(encoding
                .encode(text, &Default::default())
                .map_err(|error| fault!(Unsupported, "the tokenizer fails: {error}"))?
                .0),
            Self::Characters { ids, .. } => {
                let missing = |character: char| fault!(Unsupported, "the model's vocabulary has no {character:?}");
                text.chars().map(|character| ids.get(&character).copied().ok_or_else(|| missing(character))).collect()
            }
        }
    }

    /// With whatever tokens it puts around a text when left to itself.
    pub fn encode_with_specials(&self, text: &str) -> Result<Vec<u32>> {
        match self {
            Self::Transformers(inner) => encode_with(inner, text, EncodeOptions::default()),
            _ => Ok([self.opening()?, self.encode(text)?].concat()),
        }
    }

    /// The tokens that it puts before a text when left to itself.
    pub fn opening(&self) -> Result<Vec<u32>> {
        let Self::Transformers(inner) = self else { return Ok(self.id("<|bos|>").into_iter().collect()) };
        let (mut whole, own) = (encode_with(inner, "a", EncodeOptions::default())?, self.encode("a")?);
        whole.truncate(whole.iter().position(|id| Some(id) == own.first()).unwrap_or(0));
        Ok(whole)
    }

    /// The bytes that the ids stand for. Special tokens are spelt out, or count for nothing.
    pub fn bytes(&self, ids: &[u32], spell_specials: bool) -> Result<Vec<u8>> {
        if let Some(id) = ids.iter().find(|&&id| id as usize >= self.size()) {
            refuse!(
                Unsupported,
                "token {id} is outside the tokenizer's {} tokens",
                self.size(),
                advice = "it was encoded with another tokenizer"
            );
        }
        match self {
            Self::Transformers(inner) => {
                let options = if spell_specials { DecodeOptions::keep_specials() } else { DecodeOptions::default() };
                inner
                    .decode(ids, &options)
                    .map(String::into_bytes)
                    .map_err(|error| anyhow!("the tokenizer cannot decode: {error}"))
            }
            Self::Tiktoken { encoding, .. } => {
                let specials: Vec<_> = encoding
                    .special_tokens()
                    .iter()
                    .filter(|_| !spell_specials)
                    .filter_map(|token| self.id(token))
                    .collect();
                let kept: Vec<_> = ids.iter().copied().filter(|id| !specials.contains(id)).collect();
                encoding.decode_bytes(&kept).map_err(|error| anyhow!("the tokenizer cannot decode: {error}"))
            }
            Self::Characters { characters, .. } => {
                Ok(ids.iter().map(|&id| characters[id as usize]).collect::<String>().into_bytes())
            }
        }
    }
}

fn encode_with(tokenizer: &tokenizers::Tokenizer, text: &str, options: EncodeOptions) -> Result<Vec<u32>> {
    let encoded = tokenizer.encode(text, &options.without_padding().without_truncation()).wait();
    let encoded = encoded.map_err(|error| fault!(Unsupported, "the tokenizer fails: {error}"))?;
    Ok(encoded.iter().flat_map(|encoding| encoding.ids()).copied().collect())
}

/// The `tokenizer.json` that GPT-2's Python tokenizer amounts to. Transformers 4 saves that one as two files.
fn byte_level(vocabulary: &Path, settings: &Value, class: Class) -> Result<Value> {
    let is_unknown = |name: &&str| !name.starts_with("GPT2") && !class.is_byte_level();
    if let Some(name) = settings["tokenizer_class"].as_str().filter(is_unknown) {
        refuse!(
            Unsupported,
            "{} is the slow form of {name}",
            vocabulary.display(),
            advice = "save the fast tokenizer, or name it with --tokenizer"
        );
    }
    let (tokens, merges): (Value, _) =
        (files::read_json(vocabulary)?, files::read_text(&vocabulary.with_file_name("merges.txt"))?);
    let added = |id: Option<u64>, content: &Value| json!({"id": id, "content": content, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false, "special": true});
    let listed = settings["added_tokens_decoder"].as_object().into_iter().flatten();
    let mut specials: Vec<_> = listed.map(|(id, token)| added(id.parse().ok(), &token["content"])).collect();
    if specials.is_empty() {
        specials.extend(tokens[END_OF_TEXT].as_u64().map(|id| added(Some(id), &END_OF_TEXT.into())));
    }
    let step = json!({"type": "ByteLevel", "add_prefix_space": settings["add_prefix_space"] == true, "trim_offsets": true, "use_regex": true});
    let merges: Vec<_> = merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version")).collect();
    Ok(
        json!({"version": "1.0", "added_tokens": specials, "pre_tokenizer": step, "decoder": step, "model": {"type": "BPE", "vocab": tokens, "merges": merges}}),
    )
}
