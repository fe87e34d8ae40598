//! A model's config, read key by key, with the key named in every refusal.

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::spec::{Activation, Heads};
use crate::fault::{fault, refuse};

/// No real size is near this, and products of two sizes cannot overflow.
const MAX_SIZE: usize = 1 << 28;

#[derive(Clone, Debug)]
pub struct Config(pub Value);

impl Config {
    /// The same config with a family's defaults for absent keys. A key set to null stays null.
    pub fn with_defaults(&self, mut defaults: Value) -> Self {
        for (key, value) in self.0.as_object().into_iter().flatten() {
            defaults[key] = value.clone();
        }
        Self(defaults)
    }

    /// The same config with defaults for keys that are absent or null.
    pub fn or_where_null(&self, defaults: Value) -> Self {
        let mut config = self.clone();
        for (key, value) in defaults.as_object().into_iter().flatten() {
            if config.0[key].is_null() {
                config.0[key] = value.clone();
            }
        }
        config
    }

    /// The same config with `key` set from another name that transformers accepts for it, if that is there.
    pub fn with_alias(&self, alias: &str, key: &str) -> Self {
        let mut config = self.clone();
        if !self.0[alias].is_null() {
            config.0[key] = self.0[alias].clone();
        }
        config
    }

    pub fn is_from_version_4(&self) -> bool {
        self.0["transformers_version"].as_str().is_some_and(|version| version.starts_with("4."))
    }

    /// None if the key is absent or null.
    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        serde::Deserialize::deserialize(&self.0[key]).map_err(|error| fault!(Unsupported, "config key {key}: {error}"))
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| fault!(Unsupported, "config key {key} is missing"))
    }

    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.optional(key)?.unwrap_or(false))
    }

    pub fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        self.optional::<usize>(key)?.map(|_| self.size(key)).transpose()
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        match self.get(key)? {
            size @ 1..=MAX_SIZE => Ok(size),
            size => refuse!(Unsupported, "config key {key} is {size}, outside 1 to {MAX_SIZE}"),
        }
    }

    /// The entry for one layer in a list that has one for each.
    pub fn for_layer<T: DeserializeOwned>(&self, key: &str, layer: usize) -> Result<Option<T>> {
        let entry = |list: Vec<T>| {
            list.into_iter()
                .nth(layer)
                .ok_or_else(|| fault!(Unsupported, "config key {key} has no entry for layer {layer}"))
        };
        self.optional(key)?.map(entry).transpose()
    }

    pub fn activation(&self, key: &str) -> Result<Activation> {
        Ok(match self.get::<String>(key)?.as_str() {
            "gelu" | "gelu_python" => Activation::Gelu,
            "gelu_new" | "gelu_fast" | "gelu_accurate" | "gelu_pytorch_tanh" | "gelu_python_tanh" => {
                Activation::GeluTanh
            }
            "quick_gelu" => Activation::QuickGelu,
            "silu" | "swish" => Activation::Silu,
            "relu" => Activation::Relu,
            "relu2" => Activation::ReluSquared,
            other => refuse!(Unsupported, "config key {key} is {other}, which is not implemented"),
        })
    }

    /// `width` is the head's own width, where the config gives one.
    pub fn heads(&self, hidden: usize, query_key: &str, key_value_key: &str, width: Option<usize>) -> Result<Heads> {
        let query = self.size(query_key)?;
        let key_value = self.optional_size(key_value_key)?.unwrap_or(query);
        if query % key_value != 0 || width.is_none() && hidden < query {
            refuse!(Unsupported, "config key {query_key} is {query}, which does not fit the other sizes");
        }
        let width = width.unwrap_or(hidden / query);
        Ok(Heads { query, key_value, width, value_width: width })
    }

    /// Refuses any key outside `known`. For small configs, where a new key means edited model code.
    pub fn only(&self, known: &[&str]) -> Result<()> {
        let mut set = self.0.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        match set.find(|(key, _)| !known.contains(&key.as_str())) {
            Some((key, _)) => refuse!(Unsupported, "config key {key} is not implemented"),
            None => Ok(()),
        }
    }
}
