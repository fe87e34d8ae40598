//! nanochat's conversations, which have no template: each turn is tokenized alone, between two special tokens.

use anyhow::Result;

use crate::fault::refuse;
use crate::record::Conversation;
use crate::text::Tokenizer;
use crate::text::encoding::Masked;

pub(super) fn encode(
    tokenizer: &Tokenizer,
    conversation: &Conversation,
    user: [u32; 2],
    assistant: [u32; 2],
) -> Result<Masked> {
    if let Some(name) = conversation.variables.keys().next() {
        refuse!(Unsupported, "nanochat has no template to give {name} to", advice = "leave that column out");
    }
    let (mut tokens, mut mask, mut system) = (vec![tokenizer.prefix], vec![false], String::new());
    for turn in &conversation.turns {
        if !turn.calls().is_empty() || turn.reasoning().is_some() {
            refuse!(Unsupported, "nanochat has no place for tool_calls or reasoning", advice = "put them in content");
        }
        let frame = match turn.role.as_str() {
            // It joins a system message to the first user's.
            "system" => {
                system = format!("{}\n\n", turn.text());
                continue;
            }
            "user" => user,
            "assistant" => assistant,
            role => {
                refuse!(Unsupported, "nanochat has no role named {role}", advice = "use system, user and assistant")
            }
        };
        tokens.push(frame[0]);
        mask.push(false);
        tokens.extend(tokenizer.encode(&(std::mem::take(&mut system) + &turn.text()))?);
        tokens.push(frame[1]);
        mask.resize(tokens.len(), turn.is_reply() && !turn.is_switched_off());
    }
    Ok(Masked { tokens, mask })
}
