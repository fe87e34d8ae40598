//! A task's fields, worked out for a row.

use anyhow::Result;
use minijinja::{Environment, UndefinedBehavior};
use regex::Regex;
use serde_json::Value;

use crate::config::task::Definition;
use crate::fault::{fault, refuse};
use crate::text::corpus::column;

/// Template instructions allowed for one field of one row.
const FUEL: u64 = 100_000;

pub struct Fields(Environment<'static>);

pub enum Field {
    Column(String),
    /// By its name in the environment. One that is a single expression keeps its type, by way of JSON.
    Template {
        name: String,
        is_json: bool,
    },
    List(Vec<Field>),
    Constant(Value),
}

pub fn regex(pattern: &str) -> Result<Regex> {
    let why = |error: regex::Error| error.to_string().lines().last().unwrap_or_default().replace("error: ", "");
    Regex::new(pattern).map_err(|error| fault!(Usage, "{pattern} is not a regular expression: {}", why(error)))
}

/// Python's idea of white space.
pub fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\u{1c}'..='\u{1f}').contains(&character)
}

impl Fields {
    pub fn new(definition: &Definition) -> Result<Self> {
        let rules = definition.clean.iter().map(|(pattern, with)| Ok((regex(pattern)?, with.clone())));
        let rules: Vec<_> = rules.collect::<Result<_>>()?;
        let mut environment = Environment::new();
        environment.set_syntax(minijinja::syntax::SyntaxConfig::builder().keep_trailing_newline(true).build()?);
        environment.set_undefined_behavior(UndefinedBehavior::Strict);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("trim", |text: &str| text.trim_matches(is_space).to_owned());
        environment.add_filter("clean", move |text: String| {
            rules.iter().fold(text, |text, (pattern, with)| pattern.replace_all(&text, with).into_owned())
        });
        Ok(Self(environment))
    }

    /// `key` is the field's name in the YAML. Within a list, plain words stand for themselves.
    pub fn compile(&mut self, key: &str, written: &Value, in_list: bool) -> Result<Field> {
        Ok(match written {
            Value::Array(parts) => {
                let each =
                    parts.iter().zip(1..).map(|(part, number)| self.compile(&format!("{key} {number}"), part, true));
                Field::List(each.collect::<Result<_>>()?)
            }
            Value::String(text) if text.contains("{{") || text.contains("{%") => {
                let expression = text.strip_prefix("{{").and_then(|rest| rest.strip_suffix("}}"));
                let expression =
                    expression.filter(|inner| !inner.contains("{{") && !inner.contains("}}") && !inner.ends_with('-'));
                let source = expression.map_or(text.clone(), |inner| {
                    format!("{{% set it = {inner} %}}{{{{ it | tojson if it is defined else it }}}}")
                });
                self.0.add_template_owned(key.to_owned(), source).map_err(|error| fault!(Usage, "`{key}`: {error}"))?;
                Field::Template { name: key.to_owned(), is_json: expression.is_some() }
            }
            Value::String(name) if !in_list => Field::Column(name.clone()),
            Value::Object(_) => refuse!(Usage, "`{key}` reads as a map", advice = "put a template in quotes"),
            other => Field::Constant(other.clone()),
        })
    }

    fn value(&self, field: &Field, row: &Value) -> Result<Value> {
        let columns = || row.as_object().into_iter().flat_map(|row| row.keys()).cloned().collect::<Vec<_>>().join(", ");
        Ok(match field {
            Field::Constant(value) => value.clone(),
            Field::List(parts) => parts.iter().map(|part| self.value(part, row)).collect::<Result<_>>()?,
            Field::Column(name) => {
                let found = row.as_object().and_then(|row| column(row, name));
                found
                    .ok_or_else(|| fault!(Usage, "there is no column {name}", advice = "there are: {}", columns()))?
                    .clone()
            }
            Field::Template { name, is_json } => {
                let text = self.0.get_template(name).and_then(|template| template.render(minijinja::value::Serde(row)));
                let text = text.map_err(|error| fault!(Usage, "{error}", advice = "the columns are: {}", columns()))?;
                if *is_json { serde_json::from_str(&text)? } else { text.into() }
            }
        })
    }

    /// One text, or each of a list. An empty cell is an empty text.
    pub fn texts(&self, field: &Field, row: &Value) -> Result<Vec<String>> {
        let text = |value: Value| match value {
            Value::String(text) => Ok(text),
            Value::Null => Ok(String::new()),
            Value::Array(_) | Value::Object(_) => {
                refuse!(Usage, "{value} is not text", advice = "take a part of it with a template")
            }
            other => Ok(other.to_string()),
        };
        match self.value(field, row)? {
            Value::Array(values) => values.into_iter().map(text).collect(),
            value => Ok(vec![text(value)?]),
        }
    }
}
