//! Tasks that are decided by how likely given text is.

use anyhow::{Context, Result};

use super::Prepared;
use crate::config::task::{Kind, Style};
use crate::eval::{Detail, Predictor, Progress, total_nats};
use crate::fault::refuse;
use crate::model::Prediction;
use crate::record::{Measures, Outcome};
use crate::text::task::{Item, is_space};
use crate::text::windows::{Encoded, Window, shared_length};

/// Tokens, and the first of them that is scored.
type Sequence = (Vec<u32>, usize);

/// The windows of each option: none if it has no token of its own, and several only for a long text.
pub fn windows(task: &Prepared, item: &Item) -> Result<Vec<Vec<Window>>> {
    let (definition, cut) = (task.definition, task.limits.positions);
    let all = if definition.kind == Kind::Text {
        // lm_eval puts its prefix even before a BOS that the tokenizer has added.
        let tokens = [vec![task.tokenizer.prefix], task.encode(item.prompt(0))?].concat();
        vec![Encoded { tokens, mask: None, bytes: 0, characters: 0 }.windows(cut)]
    } else {
        // lm_eval counts only the tokens that are fed, and nanochat the last one too.
        let (sequences, kept) = match definition.style {
            Style::Core => (core(task, item)?, cut),
            _ => (
                (0..item.options()).map(|option| pair(task, item, option)).collect::<Result<_>>()?,
                cut.saturating_add(1),
            ),
        };
        let window = |(tokens, from): Sequence| match tokens.len().saturating_sub(kept) {
            _ if from >= tokens.len() => Ok(Vec::new()),
            dropped if dropped < from => Ok(vec![Window::ending(&tokens[dropped..], from - dropped)]),
            _ => refuse!(Unsupported, "its answer has {} tokens, too many for a context of {cut}", tokens.len() - from),
        };
        sequences.into_iter().map(window).collect::<Result<_>>()?
    };
    all.iter().try_for_each(|windows| task.limits.admit_windows(windows, task.tokenizer))?;
    Ok(all)
}

/// A context and what follows it, split into tokens as lm_eval does.
fn pair(task: &Prepared, item: &Item, option: usize) -> Result<Sequence> {
    let (definition, ending) = (task.definition, item.ending(option));
    let is_spaced = definition.kind == Kind::Completion && ending.starts_with(is_space);
    let continuation = format!("{}{ending}", if is_spaced { "" } else { definition.delimiter() });
    let (mut tokens, rest) = if definition.chat {
        (task.encode_chat(&task.items.conversation(item, option))?, task.tokenizer.encode(&continuation)?)
    } else {
        let context = task.items.context(definition, item, option);
        let whole = format!("{context}{continuation}");
        match context.trim_end_matches(is_space) {
            "" => (vec![task.tokenizer.prefix], task.tokenizer.encode(&whole)?),
            context => {
                let tokens = task.encode(context)?;
                let rest = task.encode(&whole)?.into_iter().skip(tokens.len()).collect();
                (tokens, rest)
            }
        }
    };
    if rest.is_empty() {
        refuse!(Unsupported, "the answer {ending} adds no token to its prompt");
    }
    let from = tokens.len();
    tokens.extend(rest);
    Ok((tokens, from))
}

/// Each option is tokenized whole, and what is scored is found from the tokens.
fn core(task: &Prepared, item: &Item) -> Result<Vec<Sequence>> {
    let asked = |option: usize| task.items.context(task.definition, item, option) + task.definition.delimiter();
    let whole = |option: usize| task.tokenizer.encode_document(&(asked(option) + item.ending(option)));
    let all: Vec<_> = (0..item.options()).map(whole).collect::<Result<_>>()?;
    let common =
        |length: fn(&[u32], &[u32]) -> usize| all.iter().map(|tokens| length(&all[0], tokens)).min().unwrap_or(0);
    let starts: Vec<_> = if task.definition.kind == Kind::Completion {
        let without = task.tokenizer.encode_document(asked(0).trim_matches(is_space))?;
        if !(all[0].starts_with(&without) && all[0].len() > without.len()) {
            refuse!(Unsupported, "the tokenizer joins its answer to its prompt, so CORE cannot score it");
        }
        vec![without.len()]
    } else if item.prompts.len() > 1 {
        let ending = common(|a, b| a.iter().rev().zip(b.iter().rev()).take_while(|(a, b)| a == b).count());
        // Options that are the same throughout leave nothing to score.
        all.iter()
            .map(|tokens| Some(tokens.len() - ending).filter(|&start| start > 0).unwrap_or(tokens.len()))
            .collect()
    } else {
        vec![common(shared_length); all.len()]
    };
    Ok(all.into_iter().zip(starts).collect())
}

pub fn outcomes(
    task: &Prepared,
    items: &[Item],
    model: &mut dyn Predictor,
    progress: Progress,
) -> Result<Vec<Outcome>> {
    let each = items.iter().map(|item| windows(task, item).with_context(|| task.place(item)));
    let each: Vec<_> = each.collect::<Result<_>>()?;
    let detail = if task.definition.kind == Kind::Completion { Detail::Likeliest } else { Detail::Loss };
    let all: Vec<_> = each.iter().flatten().flatten().cloned().collect();
    let mut predictions = model.predict(&all, detail, progress)?.into_iter();
    let outcome = |(item, options): (&Item, &Vec<Vec<Window>>)| {
        let scored = options.iter().map(|windows| predictions.by_ref().take(windows.len()).flatten().collect());
        decide(task, item, &scored.collect::<Vec<_>>())
    };
    Ok(items.iter().zip(&each).map(outcome).collect())
}

fn decide(task: &Prepared, item: &Item, options: &[Vec<Prediction>]) -> Outcome {
    let totals: Vec<_> = options.iter().map(|predictions| total_nats(predictions)).collect();
    let nats = if totals.iter().all(|total| total.is_finite()) { totals[item.gold] } else { f64::NAN };
    if task.definition.kind != Kind::MultipleChoice {
        return Outcome { right: options[0].iter().all(|one| one.likeliest), nats, ..Outcome::default() };
    }
    // As Python's `min`: the first of equals wins, and a mean over no tokens wins only if it comes first.
    let lowest_per = |size: &dyn Fn(usize) -> usize| {
        let loss = |option: usize| totals[option] / size(option) as f64;
        (0..totals.len()).fold(0, |best, option| if loss(option) < loss(best) { option } else { best })
    };
    let chosen = lowest_per(&|option| if task.definition.style == Style::Core { options[option].len() } else { 1 });
    let by_length = || lowest_per(&|option| item.ending(option).chars().count()) == item.gold;
    let also_right = (task.measures() == Measures::AlsoNormalised).then(by_length);
    Outcome { right: chosen == item.gold, also_right, nats, given: item.shown(chosen) }
}
