//! Where transformers keeps a tokenizer's chat templates.

use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use crate::files;

/// `name` is `default`, or that of a template for a special use. `settings` are the tokenizer's config.
pub(super) fn find(folder: &Path, settings: &Value, name: &str) -> Result<Option<String>> {
    let file = match name {
        "default" => folder.join("chat_template.jinja"),
        _ => folder.join(format!("additional_chat_templates/{name}.jinja")),
    };
    if file.exists() {
        return files::read_text(&file).map(Some);
    }
    let inside = |config: &Value| {
        let found = match &config["chat_template"] {
            Value::Array(listed) => &listed.iter().find(|entry| entry["name"] == name)?["template"],
            Value::Object(by_name) => by_name.get(name)?,
            only => (name == "default").then_some(only)?,
        };
        found.as_str().map(str::to_owned)
    };
    let of_processor = files::read_json_if_present(&folder.join("chat_template.json"))?;
    Ok(inside(settings).or_else(|| inside(&of_processor)))
}
