//! Reading a YAML file that a person typed.

use std::path::Path;

use anyhow::Result;
use serde::de::DeserializeOwned;

use crate::fault::fault;
use crate::files;

pub fn parse_yaml<T: DeserializeOwned>(text: &str, path: &Path) -> Result<T> {
    serde_yaml::from_str(text).map_err(|error| {
        let message = error.to_string();
        let line = error.location().map_or(String::new(), |at| format!(", line {}", at.line()));
        let told =
            nearest_key(&message).unwrap_or_else(|| message.split(" at line ").next().unwrap_or_default().to_owned());
        fault!(Usage, "{}{line}: {told}", path.display())
    })
}

pub fn read_yaml<T: DeserializeOwned>(path: &Path) -> Result<T> {
    parse_yaml(&files::read_text(path)?, path)
}

/// Rewrites serde's "unknown field `x`, expected one of `a`, `b`".
fn nearest_key(message: &str) -> Option<String> {
    let mut quoted = message.split_once("unknown field ")?.1.split('`').skip(1).step_by(2);
    let unknown = quoted.next()?;
    let closeness =
        |key: &&str| strsim::jaro_winkler(unknown, key) + strsim::normalized_damerau_levenshtein(unknown, key);
    let nearest = quoted.max_by(|a, b| closeness(a).total_cmp(&closeness(b)))?;
    Some(format!("unknown key `{unknown}`; did you mean `{nearest}`?"))
}
