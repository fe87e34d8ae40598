//! A task's rows as items: what is asked, what may be answered, and what is right.

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::fields::{Fields, is_space, regex};
use super::selection;
use crate::config::MAX_SAMPLE_BYTES;
use crate::config::task::{AnswerIs, Definition, Kind};
use crate::escape::excerpt;
use crate::fault::refuse;
use crate::job::TaskOrder;
use crate::record::{AnyPath, Message, Question};
use crate::text::corpus::Corpus;

/// Characters shown of a prompt and of an answer.
const SHOWN: usize = 300;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Item {
    #[serde(skip)]
    pub row: usize,
    pub group: String,
    pub header: String,
    /// One prompt with several choices, or several prompts with one. Without choices there is one prompt.
    pub prompts: Vec<String>,
    pub choices: Vec<String>,
    /// The right option.
    pub gold: usize,
    /// Any of them is right. For a task that scores text, the text whose size counts.
    pub answers: Vec<String>,
    /// Indices into the pool.
    pub shots: Vec<usize>,
}

pub struct Items {
    pub items: Vec<Item>,
    pub pool: Vec<Item>,
    /// How many there were to choose from.
    pub available: usize,
}

impl Item {
    pub fn options(&self) -> usize {
        self.prompts.len().max(self.choices.len())
    }

    pub fn prompt(&self, option: usize) -> &str {
        &self.prompts[option.min(self.prompts.len() - 1)]
    }

    /// What follows the prompt in this option.
    pub fn ending(&self, option: usize) -> &str {
        self.choices.get(option).or(self.choices.last()).unwrap_or(&self.answers[0])
    }

    /// An option as people see it: the part that differs from the others.
    pub fn shown(&self, option: usize) -> String {
        excerpt(if self.prompts.len() > 1 { self.prompt(option) } else { self.ending(option) }, SHOWN)
    }

    pub fn question(&self, kind: Kind) -> Question {
        let asked = if self.prompts.len() > 1 { format!("… {}", self.ending(0)) } else { self.prompts[0].clone() };
        // A question comes after its passage.
        let start = asked.char_indices().nth_back(SHOWN).map(|(start, _)| start).filter(|_| kind != Kind::Text);
        let text = &self.answers[0];
        // As Python's `re.split` counts them, with the empty pieces at either end.
        let gaps = || text.split(|character| !is_space(character)).filter(|gap| !gap.is_empty()).count() as u64;
        Question {
            row: self.row,
            prompt: start.map_or(excerpt(&asked, SHOWN), |start| format!("…{}", &asked[start..])),
            expected: if kind == Kind::Text { String::new() } else { self.shown(self.gold) },
            bytes_and_words: (kind == Kind::Text).then(|| (text.len() as u64, gaps() + 1)),
        }
    }

    /// The option that the answer names, read in one way.
    fn named_option(&self, reading: AnswerIs) -> Option<usize> {
        let answer = self.answers[0].trim();
        let option = match reading {
            AnswerIs::Text => {
                let matching =
                    |same: fn(&str, &str) -> bool| self.choices.iter().position(|choice| same(choice.trim(), answer));
                matching(|a, b| a == b).or_else(|| matching(str::eq_ignore_ascii_case))?
            }
            AnswerIs::Letter => answer.parse::<char>().ok()?.to_digit(36)?.checked_sub(10)? as usize,
            AnswerIs::Index => answer.parse().ok()?,
            AnswerIs::Number => answer.parse::<usize>().ok()?.checked_sub(1)?,
        };
        (option < self.options()).then_some(option)
    }
}

impl Items {
    pub fn load(order: &TaskOrder) -> Result<Self> {
        let mut items = read(&order.definition, &order.data)?;
        items.retain(|item| order.group.as_ref().is_none_or(|group| item.group == *group));
        if items.is_empty() {
            refuse!(Usage, "{} has no rows for {}", order.data[0].display(), order.name);
        }
        let pool = (!order.shot_data.is_empty()).then(|| read(&order.definition, &order.shot_data)).transpose()?;
        selection::select(order, items, pool)
    }

    /// The header, the shots and the item's own prompt, as running text.
    pub fn context(&self, definition: &Definition, item: &Item, option: usize) -> String {
        let shot = |&index: &usize| {
            let shot = &self.pool[index];
            format!("{}{}{}\n\n", shot.prompt(shot.gold), definition.delimiter(), shot.ending(shot.gold))
        };
        format!("{}{}{}", item.header, item.shots.iter().map(shot).collect::<String>(), item.prompt(option))
    }

    /// The same as a conversation: the header is the system's, and each shot an earlier exchange.
    pub fn conversation(&self, item: &Item, option: usize) -> Vec<Message> {
        let shots = item.shots.iter().map(|&index| &self.pool[index]).flat_map(|shot| {
            [Message::new("user", shot.prompt(shot.gold)), Message::new("assistant", shot.ending(shot.gold))]
        });
        let system = (!item.header.is_empty()).then(|| Message::new("system", &item.header));
        system.into_iter().chain(shots).chain([Message::new("user", item.prompt(option))]).collect()
    }
}

fn read(definition: &Definition, paths: &[AnyPath]) -> Result<Vec<Item>> {
    let mut fields = Fields::new(definition)?;
    let mut compile = |key: &str, written: &Option<Value>, default: Value| {
        fields.compile(key, written.as_ref().unwrap_or(&default), false)
    };
    let has_choices = definition.kind == Kind::MultipleChoice;
    let (prompt, choices, answer, header, group) = (
        compile("prompt", &definition.prompt, "prompt".into())?,
        compile("choices", &definition.choices, if has_choices { "choices".into() } else { json!([]) })?,
        compile(
            "answer",
            &definition.answer.clone().or(definition.prompt.clone().filter(|_| definition.kind == Kind::Text)),
            "answer".into(),
        )?,
        compile("header", &definition.header, Value::Null)?,
        compile("group", &definition.group, Value::Null)?,
    );
    let (mut items, mut bytes) = (Vec::new(), 0);
    let mut take = |row: Value| {
        let texts = |field| fields.texts(field, &row);
        let mut item = Item {
            row: items.len(),
            group: texts(&group)?.concat(),
            header: texts(&header)?.concat(),
            prompts: texts(&prompt)?,
            choices: texts(&choices)?,
            answers: texts(&answer)?,
            ..Item::default()
        };
        // A table has as many columns as its longest question has choices.
        while definition.choices.as_ref().is_some_and(Value::is_array)
            && item.choices.pop_if(|last| last.is_empty()).is_some()
        {}
        check(&item, has_choices)?;
        bytes += [&item.prompts, &item.choices, &item.answers].into_iter().flatten().map(String::len).sum::<usize>()
            + item.header.len();
        if bytes as u64 > MAX_SAMPLE_BYTES {
            refuse!(Unsupported, "the task is over the limit of 64 MiB of text");
        }
        items.push(item);
        Ok(true)
    };
    for path in paths {
        let corpus = Corpus::open(path, None, 0)?;
        corpus.rows(false, &mut |row| match row {
            Value::String(text) => {
                pages(&text, definition)?.into_iter().try_fold(true, |_, page| take(json!({"page": page})))
            }
            Value::Object(row) if corpus.shards[0].is_spreadsheet() => take(as_typed(row)),
            row => take(row),
        })?;
    }
    if has_choices {
        settle_answers(&mut items, definition.answer_is).with_context(|| paths[0].display().to_string())?;
    }
    Ok(items)
}

/// In a spreadsheet, spaces at the ends of a cell cannot be seen, and names are often capitalised.
fn as_typed(mut row: Map<String, Value>) -> Value {
    for (name, cell) in row.clone() {
        let cell = Value::from(cell.as_str().map(str::trim));
        row.entry(name.to_lowercase()).or_insert(cell.clone());
        row.insert(name, cell);
    }
    row.into()
}

fn check(item: &Item, has_choices: bool) -> Result<()> {
    if item.answers.is_empty() || item.answers.iter().any(|answer| answer.trim().is_empty()) {
        refuse!(Usage, "its answer is empty");
    }
    if item.prompts.concat().is_empty() {
        refuse!(Usage, "its prompt is empty");
    }
    let shape = (item.prompts.len(), item.choices.len());
    if has_choices && (!matches!(shape, (1, 2..) | (2.., 1)) || item.answers.len() > 1) {
        refuse!(
            Usage,
            "it needs one answer and two or more choices",
            advice = "for a table, write choices: [\"{{{{ a }}}}\", \"{{{{ b }}}}\"]"
        );
    }
    if !has_choices && shape != (1, 0) {
        refuse!(Usage, "only a multiple_choice task has choices, or several prompts");
    }
    Ok(())
}

fn pages<'a>(text: &'a str, definition: &Definition) -> Result<Vec<&'a str>> {
    let Some(pattern) = &definition.page_start else { return Ok(vec![text]) };
    let starts: Vec<_> = regex(&format!("(?m){pattern}"))?.find_iter(text).skip(1).map(|found| found.start()).collect();
    let page = |(start, end): (usize, Option<&usize>)| match end {
        Some(&end) => text[start..end].strip_suffix('\n').unwrap_or(&text[start..end]),
        None => &text[start..],
    };
    Ok([0].into_iter().chain(starts.iter().copied()).zip(starts.iter().map(Some).chain([None])).map(page).collect())
}

/// Answers are read in the one way that fits every row. Two ways that fit and differ are never guessed between.
fn settle_answers(items: &mut [Item], given: Option<AnswerIs>) -> Result<()> {
    let all = [AnswerIs::Text, AnswerIs::Letter, AnswerIs::Index, AnswerIs::Number];
    let read = |reading| (reading, items.iter().map_while(|item| item.named_option(reading)).collect::<Vec<_>>());
    let readings: Vec<_> =
        all.into_iter().filter(|reading| given.is_none_or(|given| given == *reading)).map(read).collect();
    let furthest = readings.iter().map(|(_, golds)| golds.len()).max().unwrap_or(0);
    if let Some(item) = items.get(furthest) {
        refuse!(
            Usage,
            "row {}: the answer {} names none of its {} choices in the way that the rows before it do",
            item.row + 1,
            item.answers[0],
            item.options()
        );
    }
    let mut fitting = readings.into_iter().filter(|(_, golds)| golds.len() == items.len());
    let (first, golds) = fitting.next().context("there is no reading")?;
    if let Some((other, _)) = fitting.find(|(_, others)| *others != golds) {
        let [a, b] = [first, other].map(|reading| format!("{reading:?}").to_lowercase());
        refuse!(
            Usage,
            "the answers can be read in two ways",
            advice = "set `answer_is: {a}` or `answer_is: {b}` (an index counts from 0, a number from 1)"
        );
    }
    items.iter_mut().zip(golds).for_each(|(item, gold)| item.gold = gold);
    Ok(())
}
