//! The Jinja environment of transformers, with Python's ways of writing values.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};

/// A template that asks for today's date would change the text from one checkpoint to the next.
const FIXED_DATE: chrono::NaiveDate = chrono::NaiveDate::from_ymd_opt(2025, 1, 1).unwrap();

/// Nesting and indents past these are a template's mistake.
const MAX_DEPTH: usize = 128;
const MAX_INDENT: usize = 64;

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

pub(super) fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(minijinja::syntax::SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_formatter(|output, _, value| Ok(output.write_str(&text(value)?)?));
    environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
    environment.add_function("strftime_now", |format: String| {
        let mut date = String::new();
        let written = FIXED_DATE.and_time(chrono::NaiveTime::MIN).format(&format).write_to(&mut date);
        written.map(|()| date).map_err(|_| invalid("a date format is not valid"))
    });
    environment.add_filter("tojson", tojson);
    environment.add_filter("string", |value: &Value| text(value));
    environment.add_filter("e", escape);
    environment.add_filter("escape", escape);
    environment.add_filter("title", title);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::String | ValueKind::Undefined)
    });
    Ok(environment)
}

/// As `str` writes it.
fn text(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::Seq | ValueKind::Map | ValueKind::Number => {
            Style { is_json: false, ..Style::json() }.write(value, 0)
        }
        _ => Ok(value.to_string()),
    }
}

fn escape(value: &Value) -> Result<String, Error> {
    let entities = [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("'", "&#39;"), ("\"", "&#34;")];
    Ok(entities.into_iter().fold(text(value)?, |text, (character, entity)| text.replace(character, entity)))
}

/// For Jinja, a word starts after a space, a hyphen or an opening bracket.
fn title(text: &str) -> String {
    let (mut titled, mut starts_word) = (String::new(), true);
    for character in text.chars() {
        titled.push_str(&if starts_word {
            character.to_uppercase().to_string()
        } else {
            character.to_lowercase().to_string()
        });
        starts_word = character.is_whitespace() || "-({[<".contains(character);
    }
    titled
}

/// As `json.dumps` writes it.
pub(super) fn dumps(value: &serde_json::Value) -> Result<String, Error> {
    Style::json().write(&minijinja::value::Serde(value).into(), 0)
}

/// Jinja's own filter escapes for HTML; transformers replaces it with `json.dumps`.
fn tojson(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let mut style = Style::json();
    style.is_ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false);
    style.sorts_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    if let Some(indent) = options.get::<Option<Value>>("indent")? {
        let spaces = || indent.as_usize().map(|count| " ".repeat(count.min(MAX_INDENT)));
        style.indent = indent.as_str().map(str::to_owned).or_else(spaces);
        style.separators[0] = ",".into();
    }
    if let Some(separators) = options.get::<Option<Vec<String>>>("separators")? {
        style.separators = separators.try_into().map_err(|_| invalid("tojson needs two separators"))?;
    }
    options.assert_all_used()?;
    style.write(value, 0)
}

/// `json.dumps` with its options, or `repr`.
struct Style {
    is_json: bool,
    is_ascii: bool,
    sorts_keys: bool,
    indent: Option<String>,
    /// Between items, and after a key.
    separators: [String; 2],
}

impl Style {
    fn json() -> Self {
        Self { is_json: true, is_ascii: false, sorts_keys: false, indent: None, separators: [", ".into(), ": ".into()] }
    }

    fn write(&self, value: &Value, depth: usize) -> Result<String, Error> {
        if depth > MAX_DEPTH {
            return Err(invalid("a value is nested too deeply"));
        }
        Ok(match value.kind() {
            ValueKind::Undefined if self.is_json => return Err(invalid("tojson is given an undefined value")),
            ValueKind::None if self.is_json => "null".into(),
            ValueKind::Bool if self.is_json => value.is_true().to_string(),
            ValueKind::Number if !value.is_integer() => float(f64::try_from(value.clone())?),
            ValueKind::String => self.quoted(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.write(&item, depth + 1));
                self.enclosed(['[', ']'], items.collect::<Result<_, _>>()?, depth)
            }
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sorts_keys {
                    keys.sort();
                }
                let entry = |key: &Value| {
                    let name = if self.is_json { self.quoted(&key.to_string()) } else { self.write(key, depth + 1)? };
                    Ok(format!("{name}{}{}", self.separators[1], self.write(&value.get_item(key)?, depth + 1)?))
                };
                self.enclosed(['{', '}'], keys.iter().map(entry).collect::<Result<_, Error>>()?, depth)
            }
            _ => value.to_string(),
        })
    }

    fn enclosed(&self, [open, close]: [char; 2], items: Vec<String>, depth: usize) -> String {
        let indent = self.indent.as_ref().filter(|_| !items.is_empty());
        let line = |depth: usize| indent.map_or(String::new(), |indent| format!("\n{}", indent.repeat(depth)));
        let between = format!("{}{}", self.separators[0], line(depth + 1));
        format!("{open}{}{}{}{close}", line(depth + 1), items.join(&between), line(depth))
    }

    fn quoted(&self, text: &str) -> String {
        if !self.is_json {
            return represented(text);
        }
        let mut quoted = String::new();
        for character in serde_json::Value::from(text).to_string().chars() {
            if self.is_ascii && character > '~' {
                character.encode_utf16(&mut [0; 2]).iter().for_each(|unit| _ = write!(quoted, "\\u{unit:04x}"));
            } else {
                quoted.push(character);
            }
        }
        quoted
    }
}

/// As `repr` writes a string.
fn represented(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let mut written = String::from(quote);
    for character in text.chars() {
        let is_hidden = character != ' ' && (character.is_control() || character.is_whitespace())
            || matches!(character, '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{feff}');
        match character {
            '\\' | '\n' | '\r' | '\t' => written.extend(character.escape_default()),
            _ if character == quote => written.extend(['\\', quote]),
            ..='\u{ff}' if is_hidden => _ = write!(written, "\\x{:02x}", u32::from(character)),
            _ if is_hidden => _ = write!(written, "\\u{:04x}", u32::from(character)),
            _ => written.push(character),
        }
    }
    written + &quote.to_string()
}

/// Python turns to an exponent, of two digits or more, below 1e-4 and from 1e16. So does Rust's debug form.
fn float(number: f64) -> String {
    let written = format!("{number:?}");
    match written.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => written,
    }
}
