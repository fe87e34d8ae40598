//! Rows that were tokenized beforehand.

use anyhow::Result;
use serde_json::Value;

use super::{Row, present, turns};
use crate::config::MAX_CONTEXT;
use crate::fault::{fault, refuse};
use crate::record::Document;

/// What stands in `labels` for a token that is not learnt.
const IGNORED: i64 = -100;

/// Columns of 1 for a token that counts, and 0 for one that does not.
const MASKS: [&str; 2] = ["assistant_masks", "loss_mask"];

pub(super) fn read(row: &Row, ids: &Value) -> Result<Document> {
    let ids = numbers(ids, "input_ids")?;
    let beside = |name: &str| {
        let Some(values) = present(row, name).map(|values| numbers(values, name)).transpose()? else { return Ok(None) };
        if values.len() != ids.len() {
            refuse!(Corrupt, "it has {} input_ids but {} in {name}", ids.len(), values.len(), advice = "give one each");
        }
        Ok::<_, anyhow::Error>(Some(values))
    };
    let attention = beside("attention_mask")?;
    let kept: Vec<_> = (0..ids.len()).filter(|&at| attention.as_ref().is_none_or(|mask| mask[at] != 0)).collect();
    let restarts = beside("position_ids")?.is_some_and(|positions| !kept.iter().map(|&at| positions[at]).is_sorted());
    if restarts || present(row, "seq_lengths").is_some_and(|lengths| lengths.get(1).is_some()) {
        refuse!(
            Unsupported,
            "its {} show that it packs several sequences",
            if restarts { "position_ids" } else { "seq_lengths" },
            advice = "give the rows from before packing"
        );
    }

    let (mut labelled, mut completion) = (vec![true; kept.len()], None);
    if let Some(labels) = beside("labels")? {
        if kept.iter().any(|&at| labels[at] != ids[at] && labels[at] != IGNORED) {
            refuse!(
                Unsupported,
                "its labels are neither its input_ids nor {IGNORED}",
                advice = "give labels that are not shifted, or score all tokens with text_field input_ids"
            );
        }
        labelled = kept.iter().map(|&at| labels[at] != IGNORED).collect();
    } else {
        for name in MASKS {
            let Some(mask) = beside(name)? else { continue };
            labelled.iter_mut().zip(&kept).for_each(|(counts, &at)| *counts &= mask[at] != 0);
        }
        completion = beside("completion_mask")?.map(|mask| kept.iter().map(|&at| mask[at] != 0).collect());
    }

    let id = |&at: &usize| u32::try_from(ids[at]).map_err(|_| fault!(Corrupt, "{} is not a token id", ids[at]));
    let ids = kept.iter().map(id).collect::<Result<Vec<_>>>()?;
    Ok(match completion {
        Some(completion) => {
            let has_texts = row.contains_key("prompt") && row.contains_key("completion");
            Document::Completed { ids, labelled, completion, has_texts }
        }
        // A row with more tokens than any context is a stream, and is cut into pieces.
        None if ids.is_empty() || ids.len() > MAX_CONTEXT && !labelled.contains(&false) => Document::Tokens(ids),
        None => Document::Labelled(ids, labelled),
    })
}

fn numbers(value: &Value, name: &str) -> Result<Vec<i64>> {
    let whole = |item: &Value| item.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i64);
    let number = |item: &Value| item.as_bool().map(i64::from).or(whole(item));
    let numbers = turns::decoded(value).as_array().and_then(|items| items.iter().map(number).collect());
    numbers.ok_or_else(|| {
        fault!(Unsupported, "its {name} is not a list of whole numbers", advice = "give one sequence in each row")
    })
}
