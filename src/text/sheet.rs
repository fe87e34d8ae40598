//! Prompt sheets: the built-in ones, and a user's in plain text or YAML.

use std::collections::HashSet;
use std::path::Path;

use anyhow::Result;
use serde::Deserialize;
use serde::de::value::MapAccessDeserializer;
use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};

use crate::config::{NO_PROMPTS, Settings, parse_yaml};
use crate::fault::refuse;
use crate::files;
use crate::job::Sheet;
use crate::record::{Message, Prompt};

const MAX_PROMPTS: usize = 1000;

/// The sheet that the settings ask for, or none if generation is off.
pub fn wanted(settings: &Settings) -> Result<Option<Sheet>> {
    Ok(match &settings.prompts {
        Some(path) if path.as_os_str() == NO_PROMPTS => None,
        path => Some(Sheet {
            prompts: path.as_deref().map(|path| parse(&files::read_text(path)?, path)).transpose()?,
            done: Vec::new(),
            drafts: Default::default(),
        }),
    })
}

/// Sentence starts for a base model, or questions for one that is tuned for chat.
pub fn built_in(chat: bool) -> Vec<Prompt> {
    let text = if chat { include_str!("sheets/chat.yaml") } else { include_str!("sheets/base.yaml") };
    parse(text, Path::new("built-in.yaml")).expect("the built-in sheets are valid")
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    id: Option<String>,
    prompt: Option<String>,
    messages: Option<Vec<Message>>,
    #[serde(alias = "expect")]
    expected: Option<String>,
    raw: Option<bool>,
}

/// An entry, or just its prompt.
struct Short(Entry);

/// A list of entries, alone or under `prompts`, where a `raw` beside it stands for each plain prompt.
struct Entries(Vec<Short>);

impl<'de> Deserialize<'de> for Short {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;
        impl<'de> Visitor<'de> for Either {
            type Value = Entry;

            fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
                formatter.write_str("a prompt in quotes, or a map with id, prompt and expected")
            }

            fn visit_str<E>(self, prompt: &str) -> Result<Entry, E> {
                Ok(Entry { prompt: Some(prompt.into()), ..Entry::default() })
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Entry, A::Error> {
                Entry::deserialize(MapAccessDeserializer::new(map))
            }
        }
        deserializer.deserialize_any(Either).map(Self)
    }
}

impl<'de> Deserialize<'de> for Entries {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Keyed {
            prompts: Vec<Short>,
            raw: Option<bool>,
        }
        struct Either;
        impl<'de> Visitor<'de> for Either {
            type Value = Vec<Short>;

            fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
                formatter.write_str("a list of prompts")
            }

            fn visit_none<E>(self) -> Result<Vec<Short>, E> {
                Ok(Vec::new())
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Vec<Short>, A::Error> {
                std::iter::from_fn(|| list.next_element().transpose()).collect()
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Vec<Short>, A::Error> {
                let Keyed { mut prompts, raw } = Keyed::deserialize(MapAccessDeserializer::new(map))?;
                for Short(entry) in prompts.iter_mut().filter(|entry| entry.0.messages.is_none()) {
                    entry.raw = entry.raw.or(raw);
                }
                Ok(prompts)
            }
        }
        deserializer.deserialize_any(Either).map(Self)
    }
}

fn parse(text: &str, path: &Path) -> Result<Vec<Prompt>> {
    let name = files::name(path).to_lowercase();
    let entries: Vec<Entry> = if [".yaml", ".yml", ".json"].iter().any(|ending| name.contains(ending)) {
        parse_yaml::<Entries>(text, path)?.0.into_iter().map(|entry| entry.0).collect()
    } else {
        // A space at the end of a line cannot be seen, and would change the next token.
        let lines = text.split(['\n', '\r']).map(str::trim_end).filter(|line| !line.is_empty());
        lines.map(|line| Entry { prompt: Some(line.into()), ..Entry::default() }).collect()
    };
    if !(1..=MAX_PROMPTS).contains(&entries.len()) {
        refuse!(
            Usage,
            "{} has {} prompts",
            path.display(),
            entries.len(),
            advice = "give 1 to {MAX_PROMPTS}, or use --prompts {NO_PROMPTS}"
        );
    }

    let mut ids = HashSet::new();
    let prompt = |(Entry { id, prompt, messages, expected, raw }, number): (Entry, usize)| {
        let text = match (prompt, messages.as_deref()) {
            (Some(text), None) => text,
            (None, Some(_)) if raw == Some(true) => {
                refuse!(
                    Usage,
                    "{}: entry {number} has `messages`, which cannot be `raw`",
                    path.display(),
                    advice = "give it a `prompt`"
                )
            }
            (None, Some(turns @ [_, ..])) => written_out(turns),
            _ => refuse!(Usage, "{}: entry {number} needs either `prompt` or `messages`", path.display()),
        };
        if let Some(id) = id.as_ref().filter(|id| !ids.insert(id.to_string())) {
            refuse!(Usage, "{}: two prompts have the id {id}", path.display(), advice = "give each its own");
        }
        Ok(Prompt {
            id: id.unwrap_or(number.to_string()),
            text,
            messages,
            raw: raw == Some(true),
            expected: expected.filter(|text| !text.trim().is_empty()),
        })
    };
    entries.into_iter().zip(1..).map(prompt).collect()
}

/// A conversation's turns, for reading.
pub(super) fn written_out(turns: &[Message]) -> String {
    match turns {
        [only] => only.content.clone(),
        _ => turns.iter().map(|turn| format!("{}: {}", turn.role, turn.content)).collect::<Vec<_>>().join("\n"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_built_in_sheets_have_twenty_prompts_of_their_kind() {
        for chat in [false, true] {
            assert_eq!(built_in(chat).iter().filter(|prompt| prompt.messages.is_some() == chat).count(), 20);
        }
    }

    #[test]
    fn numbers_in_a_yaml_sheet_stay_as_typed() {
        let sheet = parse("- {id: 7, prompt: 1.5 + 1.5 =, expected: 3.0}\n- Once", Path::new("p.yaml")).unwrap();
        assert_eq!((sheet[0].id.as_str(), sheet[0].expected.as_deref()), ("7", Some("3.0")));
        assert_eq!((sheet[1].id.as_str(), sheet[1].text.as_str()), ("2", "Once"));
    }

    #[test]
    fn raw_is_said_of_a_prompt_or_of_the_sheet() {
        let raw =
            |yaml| parse(yaml, Path::new("p.yaml")).map(|all| Vec::from_iter(all.iter().map(|prompt| prompt.raw)));
        assert_eq!(raw("[a, {prompt: b, raw: true}]").unwrap(), [false, true]);
        assert_eq!(raw("{raw: true, prompts: [a, {prompt: b, raw: false}]}").unwrap(), [true, false]);
        let error = raw("[{raw: true, messages: [{role: user, content: a}]}]").unwrap_err();
        assert!(error.to_string().contains("entry 1"));
    }
}
