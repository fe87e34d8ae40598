//! How TRL departs from some published chat templates when it trains on replies alone.
//!
//! It knows a template by its exact text and swaps in a version of its own, which may write other tokens. Where that
//! version only marks the replies, as most do, nothing is listed here. `tests/suite/templates.rs` holds the list to TRL.

use anyhow::Result;
use serde_json::Value;

use self::Patch::*;
use super::python;
use crate::fault::refuse;
use crate::record::{Conversation, Turn};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Patch {
    /// Every reply is written as the last one is, with its reasoning.
    EachAsIfLast,
    /// The last reply is closed as the others are.
    NoneAsIfLast,
    /// What follows the last reply belongs to it.
    EndsWithTheText,
    /// A reply takes in the token that opens the next turn, even if there is none.
    EndsWithTheNextOpener,
    /// The white space that ends a reply does not count.
    EndsBeforeSpace,
    /// A reply to the last question that has no thought is given the prompt's empty one.
    OpensWithTheCue,
    /// A reply opens its thought, or closes it, as the prompt would.
    OpensAsThePromptDoes,
    /// A thought counts even with thinking off.
    ScoresUnaskedThoughts,
    /// As much of the prompt's thought as a reply shares does not count.
    CueMayBeCutShort,
    /// Any marks of the template's own take in the cue, and are not used.
    MarksTheCue,
    /// A thought within the content is not cut out.
    KeepsThoughts,
    ContentMayBeAbsent,
    ArgumentsAsJson,
    /// Turns of other roles than the usual three are written otherwise, in a way that is not followed here.
    ChangesOtherRoles,
    /// So are the turns before a tool's result, unless the tools are listed.
    ChangesUnlistedCalls,
}

/// The patches, and the xxh3 hashes of the templates that get them.
const KNOWN: &[(&[Patch], &str)] = &[
    // Qwen3 to Qwen3.8, and MiniCPM-V 4.7
    (
        &[EachAsIfLast, MarksTheCue],
        "0283f874ff58d644 0851ab9cd45ab48a 0ed0a1d8b9d7e0be 579b2c2e5ecdae85 662433d68c296f1d 910a5108042f4b0a \
         a1659b123e777606 b488fed7dae5f0ed bdee364f122d2352 c9e0155c80737cf2 ea7113e61d9a8bcf",
    ),
    // OLMo 3 Instruct
    (&[NoneAsIfLast], "08ceae8a44e6f8cc 322ecaa7334590a4 9b863c6019e6e058"),
    // Phi-3, Phi-3.5 and Phi-4-mini
    (&[EndsWithTheText], "1c0680782a7c9316 1f2a6bc14198687d 82fc89c04c54ba66 cd8aff863abd4554"),
    // GLM-4.5 to GLM-5.3
    (
        &[EndsWithTheNextOpener],
        "07a2df9295945cdc 09e3074e7ecb4a59 405e56b20418a67e 84b32ecff5b8e311 9809edbfa235c2a8 9908ff553a4cc3df \
         a59a37db2b6d44d1 cabbee745e7189fa f81bebaf95473666 f828d92ba7541971",
    ),
    // LLaVA-NeXT and TinyLlama
    (&[EndsBeforeSpace], "1db34e9fc60441d8 e0e4ebff14316be1"),
    // Later revisions of Gemma 4
    (&[OpensWithTheCue], "4877e3d855886569 93b99ad534cd7af0 a8323b0f6e6a24a5 ee1d2baa49816bb7"),
    // Nemotron 3
    (&[ScoresUnaskedThoughts], "450ca704f00e546f c87f8761e06a21d0 dd23cf4bd0fdd75a f44bce180f7f274d"),
    // Laguna, LFM2.5, Muse Spark and SmolLM3
    (
        &[MarksTheCue],
        "17cb0b322d57c471 3512179104d0d809 6f4bf8abea37b99d 741d25156e7a63c5 7c728bac14feca38 a7378c92fb95c56c \
         a93d1dda63bab131 ba509e5e165ffb6e c322ee8e55f528cc e50a49b335ce59fc fe3876dd711656de",
    ),
    // LFM3
    (&[MarksTheCue, ScoresUnaskedThoughts, CueMayBeCutShort], "0d1246b5fa4a7131 e917a8a717e1ca1f"),
    // DeepSeek-R1-Distill
    (&[KeepsThoughts, ContentMayBeAbsent], "55b25ceb4910aa64 759e4eeeb1ec9b77"),
    // DeepSeek-V3 and R1
    (&[KeepsThoughts, ContentMayBeAbsent, ArgumentsAsJson], "56a138c31521e7c8 58cd1105c674f0cc 9aeb415ffad02d34"),
    // The first DeepSeek-V3
    (&[ContentMayBeAbsent], "6878d9ac13b3ef51"),
    // DeepSeek-V3.1 and V3.2
    (&[KeepsThoughts, ContentMayBeAbsent, ArgumentsAsJson, OpensAsThePromptDoes], "ab9a527abb097f43 c82a573ea4abbd4e"),
    // The first DeepSeek-V4.1-Flash
    (&[ChangesUnlistedCalls], "87a0c479da74f8d4"),
    // Tiny Aya
    (&[ChangesOtherRoles], "70030d47d420498e"),
];

/// Hides the end of a thought from a template. It is as long as what it stands for, so that no span moves.
const DISGUISES: [&str; 2] = ["</think>", "</\u{fdd0}nk>"];

pub(super) fn of(source: &str) -> &'static [Patch] {
    let text = source.strip_suffix('\n').unwrap_or(source);
    let hash = format!("{:016x}", xxhash_rust::xxh3::xxh3_64(text.as_bytes()));
    KNOWN.iter().find(|(_, hashes)| hashes.contains(&hash)).map_or(&[], |(patches, _)| patches)
}

/// Turns for which the published template writes what TRL's would for these.
pub(super) fn prepare(patches: &[Patch], conversation: &Conversation) -> Result<Vec<Turn>> {
    let mut turns = conversation.turns.clone();
    for turn in &mut turns {
        for patch in patches {
            match patch {
                KeepsThoughts => {
                    if let Some(Value::String(content)) = turn.fields.get_mut("content") {
                        *content = content.replace(DISGUISES[0], DISGUISES[1]);
                    }
                }
                ContentMayBeAbsent => _ = turn.fields.entry("content").or_insert("".into()),
                OpensAsThePromptDoes => _ = turn.fields.insert("prefix".into(), true.into()),
                ArgumentsAsJson => {
                    let calls = turn.fields.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
                    for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
                        *arguments = python::dumps(arguments)?.into();
                    }
                }
                ChangesOtherRoles if !["system", "user", "assistant"].contains(&turn.role.as_str()) => refuse!(
                    Unsupported,
                    "the chat template has no place for the role {}",
                    turn.role,
                    advice = "use system, user and assistant"
                ),
                ChangesUnlistedCalls if turn.role == "tool" && !conversation.variables.contains_key("tools") => {
                    refuse!(
                        Unsupported,
                        "with this chat template, a tool's result needs a column tools",
                        advice = "list the tools there"
                    )
                }
                _ => {}
            }
        }
    }
    Ok(turns)
}

/// Undoes in the rendered text what [`prepare`] disguised.
pub(super) fn restore(patches: &[Patch], text: &str) -> String {
    if patches.contains(&KeepsThoughts) { text.replace(DISGUISES[1], DISGUISES[0]) } else { text.to_owned() }
}
