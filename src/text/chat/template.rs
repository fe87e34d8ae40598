//! Rendering a chat template, while noting which turn it is at as it writes each part of the text.
//!
//! A template writes its turns in a loop. Each loop is given a call that reports its item, and the call notes how much
//! has been written by then. The text itself is not touched.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use anyhow::Result;
use minijinja::value::Object;
use minijinja::{Environment, State};
use regex::{Captures, Regex};
use serde_json::{Map, Value};

use super::patches::{self, Patch};
use super::python;
use crate::fault::{fault, refuse};
use crate::record::Turn;

/// Template instructions allowed for one conversation.
const FUEL: u64 = 20_000_000;

/// A template that drops one of these does so in training too. Any other role that it drops is a mistake in the data.
const COMMON_ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "ipython"];

/// Fields of a turn that hold text, and that most templates have never heard of.
const RARE_FIELDS: [&str; 4] = ["function_call", "function_calls", "thought", "refusal"];

const TRACE: &str = "stepwatch_trace";

pub(super) struct Template {
    source: String,
    specials: Map<String, Value>,
    environment: OnceLock<Result<Environment<'static>, String>>,
    pub patches: &'static [Patch],
}

#[derive(Debug, Default)]
pub(super) struct Rendered {
    pub text: String,
    /// What the template marked with `{% generation %}`.
    pub generated: Vec<Range<usize>>,
    /// What it wrote for each turn, in order. A turn for which it wrote nothing has none.
    pub segments: Vec<Segment>,
    /// For each loop that is under way, the turn that it is at, if it is one over turns.
    loops: Vec<Option<Segment>>,
}

#[derive(Clone, Debug)]
pub(super) struct Segment {
    pub role: String,
    pub range: Range<usize>,
}

impl Template {
    pub fn new(source: String, specials: Map<String, Value>) -> Self {
        let source = source.replace("\r\n", "\n");
        Self { patches: patches::of(&source), source, specials, environment: OnceLock::new() }
    }

    pub fn has(&self, patch: Patch) -> bool {
        self.patches.contains(&patch)
    }

    pub fn render(&self, turns: &[Turn], variables: &Map<String, Value>, adds_prompt: bool) -> Result<Rendered> {
        let has_parts = turns.iter().any(has_parts);
        let run_on =
            |change: fn(&Turn) -> Turn| self.run(&Vec::from_iter(turns.iter().map(change)), variables, adds_prompt);
        let rendered = match self.run(turns, variables, adds_prompt) {
            // Trainers that take such rows with a template for text alone join the parts first.
            Err(_) if has_parts => run_on(joined)?,
            Ok(own) if has_parts && run_on(with_another_part).is_ok_and(|other| other.text == own.text) => refuse!(
                Unsupported,
                "the chat template drops content that is a list of parts",
                advice = "give each turn's content as one text"
            ),
            other => other?,
        };
        turns.iter().try_for_each(|turn| self.require_known(turn, &rendered))?;
        Ok(rendered)
    }

    fn require_known(&self, turn: &Turn, rendered: &Rendered) -> Result<()> {
        let is_written = || rendered.segments.iter().any(|segment| segment.role == turn.role);
        if !COMMON_ROLES.contains(&turn.role.as_str()) && !is_written() {
            refuse!(
                Unsupported,
                "the chat template has no place for the role {}",
                turn.role,
                advice = "use system, user, assistant and tool"
            );
        }
        match RARE_FIELDS.iter().find(|&&field| turn.fields.contains_key(field) && !self.source.contains(field)) {
            Some(field) => refuse!(
                Unsupported,
                "the chat template has no place for a turn's {field}",
                advice = "give it as content, reasoning_content or tool_calls"
            ),
            None => Ok(()),
        }
    }

    fn run(&self, turns: &[Turn], variables: &Map<String, Value>, adds_prompt: bool) -> Result<Rendered> {
        let failed = |why: &dyn std::fmt::Display| fault!(Unsupported, "the chat template fails: {why}");
        let environment = self.environment.get_or_init(|| compile(&self.source).map_err(|error| error.to_string()));
        let environment = environment.as_ref().map_err(|why| failed(why))?;

        let mut given = self.specials.clone();
        given.extend(["tools", "documents"].map(|key| (key.to_owned(), Value::Null)));
        given.extend(variables.clone());
        given.insert("messages".into(), serde_json::to_value(Vec::from_iter(turns.iter().map(with_aliases)))?);
        given.insert("add_generation_prompt".into(), adds_prompt.into());
        let trace = Arc::new(Trace::default());
        let values = given.iter().map(|(name, value)| (name.as_str(), minijinja::value::Serde(value).into()));
        let context =
            minijinja::Value::from_pairs(values.chain([(TRACE, minijinja::Value::from_dyn_object(trace.clone()))]));
        let template = environment.get_template("chat");
        template.and_then(|template| template.render_captured_to(context, &*trace)).map_err(|error| failed(&error))?;
        Ok(std::mem::take(&mut *trace.lock()))
    }
}

fn has_parts(turn: &Turn) -> bool {
    turn.fields.get("content").is_some_and(Value::is_array)
}

fn with_another_part(turn: &Turn) -> Turn {
    let mut longer = turn.clone();
    if let Some(Value::Array(parts)) = longer.fields.get_mut("content") {
        parts.insert(0, serde_json::json!({"type": "text", "text": "More."}));
    }
    longer
}

fn joined(turn: &Turn) -> Turn {
    let mut joined = turn.clone();
    if has_parts(turn) {
        joined.fields.insert("content".into(), turn.text().into());
    }
    joined
}

/// transformers offers a turn's reasoning under both of the names that templates look for.
fn with_aliases(turn: &Turn) -> Turn {
    let mut aliased = turn.clone();
    if let Some(reasoning) = turn.reasoning() {
        aliased.fields.entry("thinking").or_insert(reasoning.clone());
        aliased.fields.insert("reasoning_content".into(), reasoning.clone());
    }
    aliased
}

#[derive(Debug, Default)]
struct Trace(Mutex<Rendered>);

impl Object for Trace {}

impl Trace {
    fn lock(&self) -> MutexGuard<'_, Rendered> {
        self.0.lock().expect("nothing panics while it is held")
    }

    fn note(state: &State, change: impl FnOnce(&mut Rendered)) {
        if let Some(trace) = state.lookup(TRACE).and_then(|value| value.downcast_object::<Self>()) {
            change(&mut trace.lock());
        }
    }
}

impl std::io::Write for &Trace {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.lock().text.push_str(&String::from_utf8_lossy(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Rendered {
    /// Ends the innermost loop's turn. One that is written within another turn belongs to that one.
    fn leave_item(&mut self) {
        let Some(mut segment) = self.loops.last_mut().and_then(Option::take) else { return };
        segment.range.end = self.text.len();
        if !segment.range.is_empty() && self.loops.iter().all(Option::is_none) {
            self.segments.push(segment);
        }
    }

    fn enter_item(&mut self, item: &minijinja::Value) {
        self.leave_item();
        let role = item.get_attr("role").ok().and_then(|role| role.as_str().map(str::to_owned));
        if let Some(innermost) = self.loops.last_mut() {
            *innermost = role.map(|role| Segment { role, range: self.text.len()..self.text.len() });
        }
    }
}

fn compile(source: &str) -> Result<Environment<'static>, minijinja::Error> {
    let mut environment = python::environment()?;
    environment.set_fuel(Some(FUEL));
    environment.add_function("stepwatch_loop", |state: &State| Trace::note(state, |trace| trace.loops.push(None)));
    environment.add_function("stepwatch_item", |state: &State, item: minijinja::Value| {
        Trace::note(state, |trace| trace.enter_item(&item));
    });
    environment.add_function("stepwatch_done", |state: &State| {
        Trace::note(state, |trace| {
            trace.leave_item();
            trace.loops.pop();
        });
    });
    environment.add_filter("stepwatch_generated", |state: &State, text: String| {
        Trace::note(state, |trace| trace.generated.push(trace.text.len()..trace.text.len() + text.len()));
        text
    });
    environment.add_template_owned("chat", instrumented(source))?;
    Ok(environment)
}

/// The first and the last tag of each replacement keep the whitespace control of the tag that it replaces.
fn instrumented(source: &str) -> String {
    const STRING: &str = r#""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"#;
    let untouched = format!(r"\{{#.*?#\}}|\{{%[-+]?\s*raw\s*[-+]?%\}}.*?endraw|\{{\{{(?:{STRING}|.)*?\}}\}}");
    let tag = format!(r"\{{%(?<left>[-+]?)\s*(?<name>\w+)(?<rest>(?:{STRING}|.)*?)(?<right>[-+]?)%\}}");
    let pattern = Regex::new(&format!("(?s){untouched}|{tag}")).expect("a valid pattern");
    // A loop may go over the indices of a list.
    let counted =
        Regex::new(r"\bin\s+range\((?:\d+\s*,)?\s*(\w+)\s*\|\s*(?:length|count)\s*\)").expect("a valid pattern");
    let replace = |found: &Captures| {
        let Some(name) = found.name("name") else { return found[0].to_owned() };
        let (left, rest, right) = (&found["left"], &found["rest"], &found["right"]);
        match name.as_str() {
            "generation" => format!("{{%{left} filter stepwatch_generated {right}%}}"),
            "endgeneration" => format!("{{%{left} endfilter {right}%}}"),
            "for" => {
                // In `for index, turn in ...`, it is the last name.
                let names = rest.split_whitespace().take_while(|word| *word != "in").collect::<String>();
                let item = names.rsplit(',').next().unwrap_or_default().trim_matches(['(', ')']);
                let item = match counted.captures(rest) {
                    Some(list) => format!("{0}[{item}] if {0} is sequence", &list[1]),
                    None => item.to_owned(),
                };
                format!("{{%{left} do stepwatch_loop() %}}{{% for {rest} %}}{{% do stepwatch_item({item}) {right}%}}")
            }
            "endfor" => format!("{{%{left} endfor %}}{{% do stepwatch_done() {right}%}}"),
            _ => found[0].to_owned(),
        }
    };
    pattern.replace_all(source, replace).into_owned()
}
