//! Tasks that are decided by what the model writes.

use anyhow::{Context, Result};

use super::{Prepared, calculator};
use crate::escape::excerpt;
use crate::eval::{Predictor, Progress, Request};
use crate::fault::refuse;
use crate::record::{Decoding, Outcome};
use crate::text::Tokenizer;
use crate::text::chat::Chat;
use crate::text::task::Item;
use crate::text::task::marking::Marker;

/// Characters kept of a reply.
const KEPT: usize = 4000;

/// The prompt's tokens, cut from the left to leave room for the reply.
pub fn input(task: &Prepared, item: &Item) -> Result<Vec<u32>> {
    let (definition, cut) = (task.definition, task.limits.positions);
    let mut tokens = if definition.chat {
        task.encode_chat(&task.items.conversation(item, 0))?
    } else {
        task.encode(&task.items.context(definition, item, 0))?
    };
    if tokens.is_empty() {
        tokens.push(task.tokenizer.prefix);
    }
    // A reply whose length nobody chose gives way to the prompt; the model then slides its window.
    let room = if definition.max_new_tokens.is_some() { cut.saturating_sub(definition.max_new_tokens()) } else { cut };
    if room == 0 {
        refuse!(
            Unsupported,
            "replies of {} tokens leave no room for a prompt in a context of {cut}",
            definition.max_new_tokens()
        );
    }
    tokens.drain(..tokens.len().saturating_sub(room));
    task.limits.admit(&tokens, task.tokenizer)?;
    Ok(tokens)
}

/// nanochat's tokens around a call to its calculator, and around the result.
#[derive(Clone, Copy)]
struct Tool {
    call: [u32; 2],
    result: [u32; 2],
}

impl Tool {
    fn of(tokenizer: &Tokenizer) -> Option<Self> {
        let pair =
            |name: &str| Some([tokenizer.id(&format!("<|{name}_start|>"))?, tokenizer.id(&format!("<|{name}_end|>"))?]);
        matches!(tokenizer.chat, Some(Chat::Nanochat { .. }))
            .then(|| Some(Self { call: pair("python")?, result: pair("output")? }))?
    }

    /// What is put into a reply that has just closed a call. Nothing is, if the call fails.
    fn answer(self, reply: &[u32], tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        let before = &reply[..reply.len() - 1];
        let opened = before.iter().rposition(|id| self.call.contains(id)).filter(|&at| before[at] == self.call[0]);
        let expression = opened.map(|at| tokenizer.decode(&before[at + 1..])).transpose()?;
        let Some(value) = expression.and_then(|expression| calculator::evaluate(&expression)) else {
            return Ok(Vec::new());
        };
        Ok([&self.result[..1], &tokenizer.encode(&value)?, &self.result[1..]].concat())
    }
}

pub fn outcomes(
    task: &Prepared,
    items: &[Item],
    model: &mut dyn Predictor,
    progress: Progress,
) -> Result<Vec<Outcome>> {
    let (tokenizer, marker, most) = (task.tokenizer, &Marker::new(task.definition)?, task.definition.max_new_tokens());
    let inputs = items.iter().map(|item| input(task, item).with_context(|| task.place(item)));
    let inputs: Vec<_> = inputs.collect::<Result<_>>()?;
    let (mut stops, tool) = (tokenizer.stops.clone(), Tool::of(tokenizer).filter(|_| task.definition.chat));
    // Special tokens are left out of a reply, so those that end it must do so as tokens.
    let is_special = |&id: &u32| tokenizer.bytes(&[id], false).is_ok_and(|bytes| bytes.is_empty());
    stops.extend(task.definition.until.iter().flatten().filter_map(|stop| tokenizer.id(stop)).filter(is_special));
    if task.definition.chat {
        stops.extend(task.chat()?.end_of_turn(tokenizer));
    }

    // A reply pauses at each call to the calculator, and goes on in the next round.
    let (mut replies, mut going): (_, Vec<_>) = (vec![Some(Vec::new()); items.len()], (0..items.len()).collect());
    while !going.is_empty() {
        let so_far = |index: usize| replies[index].as_deref().unwrap_or_default();
        let request = |&index: &usize| {
            let room = most - so_far(index).len();
            let ended = move |new: &[u32]| tokenizer.decode(new).is_ok_and(|text| marker.ended(&text).is_some());
            let stops = stops.iter().copied().chain(tool.map(|tool| tool.call[1])).collect();
            Request {
                enough: Some(Box::new(move |new| new.len() >= room || ended(new))),
                ..Request::new([&inputs[index], so_far(index)].concat(), stops)
            }
        };
        let requests: Vec<_> = going.iter().map(request).collect();
        let written = model.generate(&requests, Decoding::greedy(most), tokenizer.size(), progress)?;
        for (index, new) in std::mem::take(&mut going).into_iter().zip(written) {
            replies[index] = replies[index].take().zip(new).map(|(old, new)| [old, new].concat());
            let Some(reply) = &mut replies[index] else { continue };
            if let Some(tool) = tool.filter(|tool| reply.last() == Some(&tool.call[1])) {
                reply.extend(tool.answer(reply, tokenizer)?);
                going.extend((reply.len() < most).then_some(index));
            }
            reply.truncate(most);
        }
    }

    let outcome = |(item, reply): (&Item, Option<Vec<u32>>)| {
        let Some(mut reply) = reply else { return Ok(Outcome { nats: f64::NAN, ..Outcome::default() }) };
        reply.pop_if(|last| stops.contains(last));
        let text = String::from_utf8_lossy(&tokenizer.bytes(&reply, tool.is_some())?).into_owned();
        let text = marker.ended(&text).unwrap_or(&text).trim();
        let (right, also_right) = marker.mark(text, &item.answers)?;
        Ok(Outcome { right, also_right, nats: 0.0, given: excerpt(text, KEPT) })
    };
    items.iter().zip(replies).map(outcome).collect()
}
