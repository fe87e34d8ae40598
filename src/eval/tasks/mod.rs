//! Running a task on a loaded model.

mod calculator;
mod likelihood;
mod replies;

use anyhow::{Context, Result};

use super::{Limits, Predictor, Progress};
use crate::config::task::{Definition, Kind, Style};
use crate::fault::fault;
use crate::job::{Begun, Event, TaskOrder};
use crate::record::{Measures, Message, TaskResult, digest};
use crate::text::Tokenizer;
use crate::text::chat::Chat;
use crate::text::task::{self, Item, Items};

/// Raise it when a change would move a task's score.
const TASK_VERSION: u32 = 1;

/// Items scored together. It bounds memory, and what is lost when a task gives way to a new checkpoint.
const BATCH_ITEMS: usize = 64;
const BATCH_REPLIES: usize = 16;

/// nanochat cuts a conversation here.
const NANOCHAT_TOKENS: usize = 2048;

/// A task, ready for the model.
pub struct Prepared<'a> {
    pub order: &'a TaskOrder,
    definition: &'a Definition,
    items: Items,
    tokenizer: &'a Tokenizer,
    /// What the tokenizer would put before a text.
    opening: Vec<u32>,
    /// `positions` is where inputs are cut.
    limits: Limits,
}

impl<'a> Prepared<'a> {
    /// lm_eval cuts inputs to the length that the model was made for, and nanochat only to the most that it can take.
    pub fn new(order: &'a TaskOrder, tokenizer: &'a Tokenizer, limits: Limits, most: Option<usize>) -> Result<Self> {
        let definition = &order.definition;
        let positions = if definition.style == Style::LmEval { limits.positions } else { most.unwrap_or(usize::MAX) };
        let (items, opening) = (Items::load(order).context(order.name.clone())?, tokenizer.opening()?);
        Ok(Self { order, definition, items, tokenizer, opening, limits: Limits { positions, ..limits } })
    }

    pub fn count(&self) -> usize {
        self.items.items.len()
    }

    /// The tokens of its longest input, judged by bytes, and those that generation holds at once.
    pub fn demand(&self) -> Result<(usize, usize)> {
        let size = |item: &&Item| self.items.context(self.definition, item, 0).len() + item.ending(0).len();
        let longest = self.items.items.iter().max_by_key(size).context("a task has no items")?;
        let demand = if self.definition.generates() {
            let length = replies::input(self, longest).map(|input| input.len() + self.definition.max_new_tokens());
            length.map(|length| (length, length * self.count().min(BATCH_REPLIES)))
        } else {
            let windows = likelihood::windows(self, longest);
            windows.map(|all| (all.iter().flatten().map(|window| window.input.len()).max().unwrap_or(1), 0))
        };
        demand.with_context(|| self.place(longest))
    }

    pub fn run(
        &self,
        model: &mut dyn Predictor,
        begun: Option<&Begun>,
        report: &dyn Fn(Event) -> Result<()>,
        progress: Progress,
    ) -> Result<TaskResult> {
        let (order, definition, Items { items, pool, .. }) = (self.order, self.definition, &self.items);
        let protocol =
            digest(&(TASK_VERSION, task::rules(definition), items, pool, order.baseline.map(|one| one.chance)));
        let protocol = task::marking::versioned(protocol, definition);
        // Two runs may share a protocol and differ in model settings, but one checkpoint's outcomes may not.
        let attempt = digest(&(&protocol, &order.key));
        let mut outcomes =
            begun.filter(|begun| begun.protocol == attempt).map_or(Vec::new(), |begun| begun.outcomes.clone());
        let size = match definition.kind {
            Kind::Text => 1,
            _ if definition.generates() => BATCH_REPLIES,
            _ => BATCH_ITEMS,
        };
        for batch in items[outcomes.len()..].chunks(size) {
            let first = outcomes.len();
            let mut within = |done: u64, total: u64| {
                progress(first as u64 + batch.len() as u64 * done / total.max(1), items.len() as u64);
            };
            let score = if definition.generates() { replies::outcomes } else { likelihood::outcomes };
            outcomes.extend(score(self, batch, model, &mut within)?);
            report(Event::Outcomes(Begun { protocol: attempt.clone(), first, outcomes: outcomes[first..].to_vec() }))?;
        }
        Ok(TaskResult {
            name: order.name.clone(),
            key: order.key.clone(),
            protocol,
            shots: order.shots,
            settings: self.settings(),
            measures: self.measures(),
            baseline: order.baseline,
            questions: items.iter().map(|item| item.question(definition.kind)).collect(),
            outcomes,
        })
    }

    fn measures(&self) -> Measures {
        let definition = self.definition;
        let is_plain = definition.style == Style::LmEval;
        match definition.kind {
            Kind::Text => Measures::Text,
            Kind::Completion if is_plain => Measures::AlsoPerplexity,
            Kind::MultipleChoice if definition.normalised.unwrap_or(is_plain) => Measures::AlsoNormalised,
            _ if definition.generates() && definition.flexible_pattern.is_some() => Measures::AlsoFlexible,
            _ => Measures::Accuracy,
        }
    }

    fn settings(&self) -> String {
        let (definition, count, available) = (self.definition, self.count(), self.items.available);
        let style = match definition.style {
            Style::Core => "as CORE",
            Style::NanochatChat => "as nanochat's chat_eval",
            Style::LmEval if definition.chat => "as chat",
            Style::LmEval => "as lm_eval",
        };
        let parts = [
            Some(if count == available {
                format!("all {count} items")
            } else {
                format!("{count} of {available} items")
            }),
            Some(style.to_owned()),
            Some(self.limits.positions).filter(|&cut| cut < usize::MAX).map(|cut| format!("context {cut}")),
            definition.generates().then(|| format!("greedy, up to {} tokens", definition.max_new_tokens())),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }

    fn place(&self, item: &Item) -> String {
        format!("{}, row {}", self.order.name, item.row + 1)
    }

    /// As lm_eval does: with BOS only if the tokenizer adds it.
    fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let tokens = self.tokenizer.encode(text)?;
        Ok(if tokens.first() == Some(&self.tokenizer.prefix) {
            tokens
        } else {
            [self.opening.clone(), tokens].concat()
        })
    }

    fn chat(&self) -> Result<&Chat> {
        let origin = &self.tokenizer.origin;
        self.tokenizer
            .chat
            .as_ref()
            .ok_or_else(|| fault!(Unsupported, "the task is a conversation, but {origin} has no chat template"))
    }

    /// Up to where the assistant is about to speak.
    fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let mut tokens = self.chat()?.prompt(self.tokenizer, messages)?;
        if matches!(self.chat()?, Chat::Nanochat { .. }) && tokens.len() > NANOCHAT_TOKENS + 1 {
            tokens.drain(NANOCHAT_TOKENS..tokens.len() - 1);
        }
        Ok(tokens)
    }
}
