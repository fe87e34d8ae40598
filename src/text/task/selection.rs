//! Which items are scored and which shots each gets, as each style chooses them.

use std::collections::HashMap;

use anyhow::Result;

use super::items::{Item, Items};
use super::random::{Python, numpy_shuffle};
use crate::config::task::{ShotChoice, Style};
use crate::fault::refuse;
use crate::job::TaskOrder;

const SHUFFLE_SEED: usize = 1337;
const SHOT_SEED: usize = 1234;

/// Without a `pool` of their own, shots come from the items.
pub fn select(order: &TaskOrder, mut items: Vec<Item>, pool: Option<Vec<Item>>) -> Result<Items> {
    let (style, choice, shots, available) =
        (order.definition.style, order.definition.shot_choice, order.shots, items.len());
    let limit = order.limit.unwrap_or(usize::MAX);
    let mut pool = pool.or_else(|| (shots > 0 && style != Style::Core).then(|| items.clone())).unwrap_or_default();
    match style {
        Style::Core => Python::new(SHUFFLE_SEED).shuffle(&mut items),
        Style::NanochatChat => numpy_shuffle(&mut items),
        // Groups give their rows in turn, so that a limit takes from all of them.
        Style::LmEval => {
            let mut turns = HashMap::new();
            items
                .sort_by_cached_key(|item| *turns.entry(item.group.clone()).and_modify(|turn| *turn += 1).or_insert(0));
        }
    }
    items.truncate(limit);
    match style {
        Style::Core => pool = items.iter().filter(|_| shots > 0).cloned().collect(),
        Style::LmEval => items.sort_by_key(|item| item.row),
        Style::NanochatChat => {}
    }

    let mut random = Python::new(SHOT_SEED);
    for (index, item) in items.iter_mut().enumerate().filter(|_| shots > 0) {
        let is_other = |&other: &usize| {
            !order.shot_data.is_empty() || pool[other].prompts != item.prompts || pool[other].choices != item.choices
        };
        item.shots = match choice {
            _ if pool.len() < shots + usize::from(choice == ShotChoice::Others) => Vec::new(),
            _ if style == Style::Core => {
                let others = Python::new(SHOT_SEED + index).sample(pool.len() - 1, shots);
                others.into_iter().map(|other| other + usize::from(other >= index)).collect()
            }
            ShotChoice::First => {
                (0..pool.len()).filter(|&other| pool[other].group == item.group).filter(is_other).take(shots).collect()
            }
            ShotChoice::Random => random.sample(pool.len(), shots),
            // Rows that repeat the item could leave too few, and then the next ones fill in.
            ShotChoice::Others => {
                let drawn = random.sample(pool.len(), shots + 1);
                let rest = (0..pool.len()).filter(|other| !drawn.contains(other));
                drawn.iter().copied().chain(rest).filter(is_other).take(shots).collect()
            }
        };
        if item.shots.len() < shots {
            let remedy = if style == Style::Core {
                "raise --limit, since CORE draws them from the items, or lower --shots"
            } else {
                "lower --shots"
            };
            refuse!(Usage, "there are too few rows for {shots} shots", advice = "{remedy}");
        }
    }
    Ok(Items { items, pool, available })
}
