//! Prompts with their settings, and what each checkpoint wrote for them.

use anyhow::Result;
use rusqlite::params;
use serde::Serialize;

use super::Store;
use super::columns::{Columns, Json};
use crate::history::Computed;
use crate::record::{CheckpointId, Continuation, Decoding, Prompt, RunId};

#[derive(Clone, Debug, Serialize)]
pub struct PromptRow {
    /// The same in every run that has this prompt with these settings.
    pub protocol: String,
    pub id: String,
    pub prompt: String,
    pub chat: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expected: Option<String>,
    pub settings: Decoding,
    /// Whether it has since left the sheet, or its settings have changed.
    pub retired: bool,
}

impl Store {
    /// The sheet in order, then the prompts that were once on it.
    pub fn prompts(&self, run: RunId) -> Result<Vec<PromptRow>> {
        let sql = "SELECT protocol, name, prompt, messages IS NOT NULL, expected, max_new_tokens, temperature, seed, ignore_eos, position IS NULL
                   FROM prompts WHERE run_id = ? ORDER BY position NULLS LAST, id";
        self.rows(sql, [run], |row| {
            let mut next = Columns::of(row);
            Ok(PromptRow {
                protocol: next.get()?,
                id: next.get()?,
                prompt: next.get()?,
                chat: next.get()?,
                expected: next.get()?,
                settings: Decoding {
                    max_new_tokens: next.count()? as usize,
                    temperature: next.get()?,
                    seed: next.count()?,
                    ignore_eos: next.get()?,
                },
                retired: next.get()?,
            })
        })
    }

    /// Makes these prompts the run's sheet, and adds the new continuations, in place of any by another model.
    pub(super) fn add_generations(
        &self,
        run: RunId,
        checkpoint: CheckpointId,
        decoding: Decoding,
        entries: &[(Prompt, Option<Continuation>)],
        computed: &Computed,
    ) -> Result<()> {
        self.execute("UPDATE prompts SET position = NULL WHERE run_id = ?", [run])?;
        for ((prompt, continuation), position) in entries.iter().zip(0..) {
            let sql = "INSERT INTO prompts VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
                       ON CONFLICT DO UPDATE SET position = excluded.position, name = excluded.name RETURNING id";
            let Decoding { max_new_tokens, temperature, seed, ignore_eos } = decoding;
            let messages = prompt.messages.as_ref().map(Json);
            let values = params![
                run,
                decoding.protocol(prompt),
                position,
                prompt.id,
                prompt.text,
                messages,
                prompt.expected,
                max_new_tokens as i64,
                temperature,
                seed as i64,
                ignore_eos
            ];
            let id: i64 = self.rows(sql, values, |row| row.get(0))?[0];
            if let Some(one) = continuation {
                let (ids, repeated, copied) =
                    (Json(&one.token_ids), Json(&one.repeated), one.copied.as_ref().map(Json));
                let values = params![
                    checkpoint,
                    id,
                    one.text,
                    ids,
                    one.space_before,
                    one.skipped,
                    one.stopped,
                    one.passed,
                    repeated,
                    copied,
                    computed.device,
                    computed.precision,
                    one.copied_gap.map(Json)
                ];
                self.execute(
                    "INSERT OR REPLACE INTO generations VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                    values,
                )?;
            }
        }
        Ok(())
    }

    /// Each with the protocol of its prompt.
    pub(super) fn continuations(&self, checkpoint: CheckpointId) -> Result<Vec<(String, Continuation)>> {
        let sql =
            "SELECT protocol, text, token_ids, space_before, skipped, stopped, passed, repeated, copied, copied_gap
                   FROM generations JOIN prompts ON prompts.id = prompt_id WHERE checkpoint_id = ?";
        self.rows(sql, [checkpoint], |row| {
            let mut next = Columns::of(row);
            let prompt = next.get()?;
            let continuation = Continuation {
                text: next.get()?,
                token_ids: next.json()?,
                space_before: next.get()?,
                skipped: next.get()?,
                stopped: next.get()?,
                passed: next.get()?,
                repeated: next.json()?,
                copied: next.optional_json()?,
                copied_gap: next.optional_json()?,
            };
            Ok((prompt, continuation))
        })
    }
}
