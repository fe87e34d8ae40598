//! Which parts of a rendered conversation the assistant wrote.
//!
//! A template may mark them itself. Otherwise a reply is all that the template wrote for the turn, less the cue: the
//! opening that a prompt already ends with, which the model is never asked to write.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;
use serde_json::{Map, Value};

use super::patches::{self, Patch};
use super::template::{Rendered, Segment, Template};
use crate::fault::{fault, refuse};
use crate::record::{Conversation, Turn};

const THOUGHT_OPENERS: [&str; 3] = ["<think>", THOUGHT_END, CHANNEL];
const CHANNEL: &str = "<|channel>";
const THOUGHT_END: &str = "</think>";

/// Gemma 4 writes a tool's results inside the turn that called it, between these.
const RESULTS: [&str; 2] = ["<|tool_response>", "<tool_response|>"];

/// GLM has no token to end a turn, other than that which opens the next.
const OPENERS: [&str; 3] = ["<|user|>", "<|observation|>", "<|system|>"];

#[derive(Default)]
pub(super) struct Marked {
    pub text: String,
    pub spans: Vec<Range<usize>>,
}

pub(super) fn mark(template: &Template, conversation: &Conversation, heeds_switches: bool) -> Result<Marked> {
    let turns = patches::prepare(template.patches, conversation)?;
    Marker { template, turns: &turns, variables: &conversation.variables, heeds_switches }.mark(false)
}

/// The conversation as [`mark`] writes it, up to where the assistant is about to speak again.
pub(super) fn prompt(template: &Template, conversation: &Conversation) -> Result<String> {
    let turns = patches::prepare(template.patches, conversation)?;
    let marker = Marker { template, turns: &turns, variables: &conversation.variables, heeds_switches: false };
    Ok(marker.mark(true)?.text)
}

fn hidden() -> anyhow::Error {
    fault!(
        Unsupported,
        "the chat template hides where the assistant's turns are",
        advice = "mark them with {{% generation %}}, or set `turns: all`"
    )
}

struct Marker<'a> {
    template: &'a Template,
    turns: &'a [Turn],
    variables: &'a Map<String, Value>,
    heeds_switches: bool,
}

impl Marker<'_> {
    fn render(&self, turns: &[Turn], adds_prompt: bool) -> Result<Rendered> {
        self.template.render(turns, self.variables, adds_prompt)
    }

    fn mark(&self, adds_prompt: bool) -> Result<Marked> {
        let rendered = self.render(self.turns, adds_prompt)?;
        if !rendered.generated.is_empty() && !self.template.has(Patch::MarksTheCue) {
            return self.by_its_own_marks(rendered);
        }
        let replies = self.replies_in(&rendered)?;
        self.refuse_results_within(&rendered, &replies, adds_prompt)?;
        let usual_cue = self.cue(&[Turn::new("user", "Question")]).unwrap_or_default();
        let mut cues = HashMap::new();
        let (mut marked, mut copied) = (Marked::default(), 0);
        for (index, range) in replies {
            let before = &self.turns[..index];
            // What ends a prompt depends on the kind of turn that came last, and on nothing that was said.
            let cue = cues
                .entry(before.last().map(|turn| &turn.role))
                .or_insert_with(|| self.cue(before).unwrap_or_else(|_| usual_cue.clone()));
            let (reply, end) = self.as_trained(index, &rendered.text, range.clone(), cue, adds_prompt)?;
            marked.text.push_str(&rendered.text[copied.min(range.start)..range.start]);
            if !(self.heeds_switches && self.turns[index].is_switched_off()) {
                let start = self.cue_length(cue, &reply).or_else(|| self.cue_length(&usual_cue, &reply)).unwrap_or(0);
                let offset = marked.text.len();
                marked.spans.extend(self.spans(&reply, start).map(|span| offset + span.start..offset + span.end));
            }
            marked.text.push_str(&reply);
            copied = end;
        }
        marked.text.push_str(&rendered.text[copied..]);
        marked.text = patches::restore(self.template.patches, &marked.text);
        Ok(marked)
    }

    fn by_its_own_marks(&self, rendered: Rendered) -> Result<Marked> {
        let mut spans = rendered.generated.clone();
        // A mark inside a macro is placed by the text so far, which need not be where the macro's text ends up.
        spans.iter_mut().for_each(|span| span.end = rendered.text.floor_char_boundary(span.end));
        if self.heeds_switches && self.turns.iter().any(Turn::is_switched_off) {
            for (index, range) in self.replies_in(&rendered)? {
                spans.retain(|span| !(self.turns[index].is_switched_off() && range.contains(&span.start)));
            }
        }
        Ok(Marked { text: rendered.text, spans })
    }

    /// Each reply's place among the turns and in the text. Some templates write neighbouring replies as one.
    fn replies_in(&self, rendered: &Rendered) -> Result<Vec<(usize, Range<usize>)>> {
        let written = rendered.segments.iter().filter(|segment| segment.role == "assistant");
        let ranges: Vec<_> = written.map(|Segment { range, .. }| range.clone()).collect();
        let mut indices: Vec<_> = (0..self.turns.len()).filter(|&index| self.turns[index].is_reply()).collect();
        if indices.len() != ranges.len() && !self.turns.iter().any(Turn::is_switched_off) {
            indices.retain(|&index| index == 0 || !self.turns[index - 1].is_reply());
        }
        if indices.len() != ranges.len() {
            return Err(hidden());
        }
        Ok(indices.into_iter().zip(ranges).collect())
    }

    /// A template that writes a tool's result while it is at the assistant's turn would have that result scored.
    fn refuse_results_within(
        &self,
        rendered: &Rendered,
        replies: &[(usize, Range<usize>)],
        adds_prompt: bool,
    ) -> Result<()> {
        let is_result = |turn: &Turn| turn.role == "tool" && turn.fields.get("content").is_some_and(Value::is_string);
        if !self.turns.iter().any(is_result) {
            return Ok(());
        }
        let mut altered = self.turns.to_vec();
        for turn in altered.iter_mut().filter(|turn| is_result(turn)) {
            turn.fields.insert("content".into(), format!("{}.", turn.text()).into());
        }
        let other = self.render(&altered, adds_prompt)?;
        for ((_, own), (_, others)) in replies.iter().zip(self.replies_in(&other)?) {
            if own.len() != others.len() && !rendered.text[own.clone()].contains(RESULTS[1]) {
                refuse!(
                    Unsupported,
                    "the chat template writes a tool's result inside the assistant's turn",
                    advice = "mark the assistant's parts with {{% generation %}}, or set `turns: all`"
                );
            }
        }
        Ok(())
    }

    /// What the template adds to these turns to have the assistant speak.
    fn cue(&self, turns: &[Turn]) -> Result<String> {
        let prompt = self.render(turns, true)?;
        let after_turns = prompt.segments.last().map_or("", |last| &prompt.text[last.range.end..]);
        if !after_turns.is_empty() {
            return Ok(after_turns.to_owned());
        }
        Ok(prompt.text[agreement(&prompt.text, &self.render(turns, false)?.text)..].to_owned())
    }

    /// The text of a reply in TRL's version of the template, and where what it stands for ends in `text`.
    fn as_trained(
        &self,
        index: usize,
        text: &str,
        range: Range<usize>,
        cue: &str,
        adds_prompt: bool,
    ) -> Result<(String, usize)> {
        let (turn, later, question) = (&self.turns[index], &self.turns[index + 1..], Turn::new("user", "Question"));
        let (mut reply, mut end) = (text[range.clone()].to_owned(), range.end);
        let alone = |turns: &[Turn]| {
            let rendered = self.render(turns, false)?;
            let own = rendered.segments.iter().find(|segment| segment.role == "assistant").ok_or_else(hidden)?;
            Ok::<_, anyhow::Error>(rendered.text[own.range.clone()].to_owned())
        };
        for patch in self.template.patches {
            match patch {
                Patch::EachAsIfLast => reply = alone(&[question.clone(), turn.clone()])?,
                Patch::NoneAsIfLast => reply = alone(&[question.clone(), turn.clone(), question.clone()])?,
                Patch::EndsWithTheText if later.is_empty() && !adds_prompt => {
                    (reply, end) = (text[range.start..].to_owned(), text.len());
                }
                Patch::EndsWithTheNextOpener => {
                    let next = OPENERS.into_iter().find(|opener| text[end..].starts_with(opener));
                    reply += next.unwrap_or(OPENERS[usize::from(!turn.calls().is_empty())]);
                    end += next.map_or(0, str::len);
                }
                Patch::OpensWithTheCue if later.iter().all(|turn| turn.role != "user") => {
                    let header = &cue[..prefill_start(cue)];
                    let rest =
                        reply.strip_prefix(header).filter(|rest| !header.is_empty() && !rest.starts_with(CHANNEL));
                    reply = rest.map_or(reply.clone(), |rest| format!("{cue}{rest}"));
                }
                _ => {}
            }
        }
        Ok((reply, end))
    }

    /// How much of a reply is its cue; none if the cue has no part in it.
    fn cue_length(&self, cue: &str, reply: &str) -> Option<usize> {
        let (header, prefill) = cue.split_at(prefill_start(cue));
        let Some(start) = reply.find(header).filter(|&at| at == 0 || header.trim().len() > 2) else {
            return Some(agreement(header, reply)).filter(|&length| length > 0);
        };
        let rest = &reply[start + header.len()..];
        let thought_end = rest.find(THOUGHT_END).map(|at| at + THOUGHT_END.len());
        let is_thought = rest.trim_start().starts_with("<think>") || rest.trim_start().starts_with(THOUGHT_END);
        let skips_thoughts = is_thought && !self.template.has(Patch::ScoresUnaskedThoughts);
        let prefilled = match (prefill.split_once(THOUGHT_END), thought_end) {
            // With thinking off, the prompt closes the thought, so the model writes none of it.
            (Some((_, spacing)), Some(end)) if skips_thoughts => end + agreement(spacing, &rest[end..]),
            // The line breaks of an empty thought are one token, which the prompt has begun.
            _ if prefill.ends_with('\n') && rest.starts_with(&format!("{prefill}\n{THOUGHT_END}")) => prefill.len() + 1,
            _ if rest.starts_with(prefill) => prefill.len(),
            _ if self.template.has(Patch::CueMayBeCutShort) => agreement(prefill, rest),
            _ if self.template.has(Patch::OpensAsThePromptDoes) && rest.starts_with(THOUGHT_END) => THOUGHT_END.len(),
            _ => 0,
        };
        Some(start + header.len() + prefilled).filter(|&length| length > 0)
    }

    fn spans(&self, reply: &str, start: usize) -> impl Iterator<Item = Range<usize>> {
        let end = if self.template.has(Patch::EndsBeforeSpace) { reply.trim_end().len() } else { reply.len() };
        let results = reply.find(RESULTS[0]).zip(reply.rfind(RESULTS[1]));
        let gap = results.map_or(end..end, |(first, last)| first + RESULTS[0].len()..last + RESULTS[1].len());
        [start..gap.start, gap.end..end].into_iter().filter(|span| span.start < span.end)
    }
}

/// Where a cue goes on from naming the speaker to beginning its thought for it.
fn prefill_start(cue: &str) -> usize {
    THOUGHT_OPENERS.iter().filter_map(|opener| cue.find(opener)).min().unwrap_or(cue.len())
}

/// The length of the opening that `text` shares with `cue`, not counting a tag in which they part.
fn agreement(cue: &str, text: &str) -> usize {
    let same = cue.chars().zip(text.chars()).take_while(|(ours, theirs)| ours == theirs);
    let shared = &cue[..same.map(|(character, _)| character.len_utf8()).sum()];
    match shared.rfind('<') {
        Some(open) if shared.len() < cue.len() && !shared[open..].contains('>') => open,
        _ => shared.len(),
    }
}
