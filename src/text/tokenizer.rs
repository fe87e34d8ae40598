//! Finding a checkpoint's tokenizer, and the tokens that begin and end a text.

use std::ops::Deref;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Map, Value};

use super::chat::Chat;
use super::class::Class;
use super::vocabulary::{END_OF_TEXT, Vocabulary};
use crate::fault::{fault, refuse};
use crate::layout::{self, Checkpoint, Format};
use crate::{files, hub};

/// What a folder may hold, best first.
const FILES: [&str; 4] = ["tokenizer.json", "tokenizer.pkl", "meta.pkl", "vocab.json"];

/// nanoGPT's sizes for GPT-2's tokenizer: as it is, and padded.
const GPT2_ROWS: [u64; 2] = [50_257, 50_304];

pub struct Tokenizer {
    vocabulary: Vocabulary,
    /// Where it came from, for people.
    pub origin: String,
    /// Put before every document and prompt: BOS, else EOS, else a line break.
    pub prefix: u32,
    /// Tokens that end a text.
    pub stops: Vec<u32>,
    pub chat: Option<Chat>,
    /// As its own files spell them.
    pub(super) bos: Option<String>,
    pub(super) eos: Option<String>,
}

impl Deref for Tokenizer {
    type Target = Vocabulary;

    fn deref(&self) -> &Vocabulary {
        &self.vocabulary
    }
}

fn file_in(place: &Path) -> Option<PathBuf> {
    if place.is_file() {
        Some(place.to_owned())
    } else {
        FILES.iter().map(|name| place.join(name)).find(|path| path.exists())
    }
}

/// The checkpoint's own, else its run's, else `given`, else one in `last_resorts`.
fn locate(checkpoint: &Checkpoint, given: Option<&Path>, last_resorts: &[PathBuf]) -> Result<Option<PathBuf>> {
    let search = |places: &[PathBuf]| places.iter().find_map(|place| file_in(place));
    Ok(match (search(&checkpoint.tokenizer_places), given) {
        (Some(own), _) => Some(own),
        (None, Some(given)) if given.exists() => Some(file_in(given).ok_or_else(|| {
            fault!(
                Unreadable,
                "{} holds none of {}",
                given.display(),
                FILES.join(", "),
                advice = "give the tokenizer's folder"
            )
        })?),
        (None, Some(name)) => file_in(&hub::tokenizer(name)?),
        (None, None) => search(last_resorts),
    })
}

/// The files of the checkpoint's tokenizer, each with the place beside the weights where it would be found.
pub fn tokenizer_files(checkpoint: &Checkpoint, given: Option<&Path>) -> Vec<(PathBuf, PathBuf)> {
    let Ok(Some(main)) = locate(checkpoint, given, &[]) else { return Vec::new() };
    let folder = Path::new(if checkpoint.format == Format::Nanochat { "tokenizer" } else { "" });
    let belongs = |name: &str| layout::is_tokenizer_file(name) || ["meta.pkl", "token_bytes.pt"].contains(&name);
    let all = files::children(files::parent(&main)).into_iter().filter(|path| belongs(&files::name(path)));
    all.map(|path| (folder.join(files::name(&path)), path)).collect()
}

impl Tokenizer {
    /// `config` is the model's. For an adapter, the first of `last_resorts` is its base.
    pub fn find(
        checkpoint: &Checkpoint,
        config: &Value,
        given: Option<&Path>,
        last_resorts: &[PathBuf],
    ) -> Result<Self> {
        let path = locate(checkpoint, given, last_resorts)?;
        let rows = config["vocab_size"].as_u64().unwrap_or(0);
        let is_nanogpt = checkpoint.format == Format::NanoGpt;
        let path = path.filter(|path| !(is_nanogpt && GPT2_ROWS.contains(&rows) && path.ends_with("meta.pkl")));
        let class = path.as_ref().map_or(Ok(Class::Plain), |path| Class::find(path, checkpoint, config))?;
        let (vocabulary, origin) = match &path {
            Some(path) => (Vocabulary::read(path, class)?, path.display().to_string()),
            None if is_nanogpt && GPT2_ROWS.contains(&rows) => (Vocabulary::gpt2()?, "GPT-2's, built in".to_owned()),
            None => refuse!(
                Unreadable,
                "no tokenizer was found in {} or its run folder",
                checkpoint.path.display(),
                advice = "give its path or hub name with --tokenizer"
            ),
        };
        // These trainers size the model to the tokenizer, so a difference means that it is another one.
        let exact =
            matches!(vocabulary, Vocabulary::Characters { .. }) && is_nanogpt || checkpoint.format == Format::Nanochat;
        if exact && vocabulary.size() as u64 != rows {
            refuse!(
                Unsupported,
                "{origin} has {} tokens, but the model was trained with {rows}",
                vocabulary.size(),
                advice = "put back the tokenizer that it was trained with"
            );
        }
        let folder = path.as_deref().map(files::parent).filter(|_| matches!(vocabulary, Vocabulary::Transformers(_)));
        // An adapter stops where its base does.
        let base = last_resorts.first().filter(|_| checkpoint.format == Format::Peft);
        let generation = base.map_or(checkpoint.model_path(), PathBuf::as_path).join("generation_config.json");
        let generation = files::read_json_if_present(&generation)?;
        Self::new(vocabulary, class, origin, folder, &[&generation, config, &config["text_config"]])
    }

    /// GPT-2's, with the plainest of chat templates.
    pub fn stand_in() -> Result<Self> {
        let origin = "GPT-2's, only to count the tokens, since none was found";
        let source = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}<|endoftext|>{% endfor %}\
                      {% if add_generation_prompt %}assistant:{% endif %}";
        let chat = Chat::of_template(source);
        Ok(Self { chat: Some(chat), ..Self::new(Vocabulary::gpt2()?, Class::Plain, origin.into(), None, &[])? })
    }

    /// `configs` are the model's, which may give ids where the tokenizer's files give no names.
    fn new(
        vocabulary: Vocabulary,
        class: Class,
        origin: String,
        folder: Option<&Path>,
        configs: &[&Value],
    ) -> Result<Self> {
        let read =
            |name: &str| folder.map_or(Ok(Value::Null), |folder| files::read_json_if_present(&folder.join(name)));
        let (settings, map) = (read("tokenizer_config.json")?, read("special_tokens_map.json")?);
        let mut names = Map::new();
        for (key, token) in [&map, &settings]
            .into_iter()
            .filter_map(Value::as_object)
            .flatten()
            .filter(|(key, _)| key.ends_with("_token"))
        {
            names.extend(token.as_str().or(token["content"].as_str()).map(|name| (key.clone(), name.into())));
        }
        for &(key, usual) in class.special_tokens() {
            if settings.get(key).is_none() && vocabulary.id(usual).is_some() {
                names.entry(key).or_insert(usual.into());
            }
        }
        let named = |key: &str| vocabulary.id(names.get(key)?.as_str()?);
        let configured = |key: &str| -> Vec<u32> {
            let listed = configs
                .iter()
                .flat_map(|config| config[key].as_array().map_or(std::slice::from_ref(&config[key]), Vec::as_slice));
            listed.filter_map(Value::as_u64).filter(|&id| id < vocabulary.size() as u64).map(|id| id as u32).collect()
        };
        let conventional = ["<|bos|>", END_OF_TEXT].iter().find_map(|token| vocabulary.id(token));
        let prefix = (named("bos_token").or(named("eos_token")))
            .or([configured("bos_token_id"), configured("eos_token_id")].concat().first().copied())
            .or(conventional)
            .or(vocabulary.id("\n"))
            .or(matches!(vocabulary, Vocabulary::Characters { .. }).then_some(0))
            .ok_or_else(|| {
                fault!(
                    Unsupported,
                    "{origin} has neither a BOS nor an EOS token",
                    advice = "name one as bos_token in tokenizer_config.json"
                )
            })?;
        let mut stops = configured("eos_token_id");
        stops.extend(named("eos_token").or(conventional));
        let chat = Chat::find(&vocabulary, folder, &settings, names.clone())?;
        let [bos, eos] = ["bos_token", "eos_token"].map(|key| Some(names.get(key)?.as_str()?.to_owned()));
        Ok(Self { vocabulary, origin, prefix, stops, chat, bos, eos })
    }

    /// The ids as text, special tokens spelt out.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.bytes(ids, true)?).into_owned())
    }

    /// The prefix token and then the text's.
    pub fn encode_document(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.prefixed(&self.encode(text)?))
    }

    /// Whether it stands for no text.
    pub(super) fn is_special(&self, id: u32) -> bool {
        self.bytes(&[id], false).is_ok_and(|text| text.is_empty())
            && self.bytes(&[id], true).is_ok_and(|spelt| !spelt.is_empty())
    }

    /// One prefix token, also for text that was rendered with its own.
    pub fn prefixed(&self, ids: &[u32]) -> Vec<u32> {
        let has_prefix = ids.first() == Some(&self.prefix) && self.is_special(self.prefix);
        if has_prefix { ids.to_vec() } else { [&[self.prefix], ids].concat() }
    }
}
