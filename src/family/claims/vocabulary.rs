//! The token embedding and the output head, which may be one weight that an adapter changes for either or for both.

use anyhow::Result;

use super::{Body, Claims, HEAD};
use crate::family::lora::unsaved_rows;
use crate::family::spec::{Dense, Lookup};
use crate::fault::refuse;
use crate::weights::Stored;

impl Claims {
    /// The token embedding, which must be the first table. Returns its rows: an adapter may have added tokens.
    pub fn embedding(&mut self, rows: usize, hidden: usize) -> Result<usize> {
        let names = self.vocabulary_weights();
        let rows = names.iter().find_map(|name| self.replaced_rows(name)).unwrap_or(rows);
        // What an adapter makes of it depends on whether the head is tied, so it is settled with the head.
        let stored = match self.tensors.get(&names[0]) {
            Some(base) if self.lora.is_some() => Stored::imagined(base.dtype.clone(), &[rows, hidden]),
            _ => self.take(&names[0], &[rows, hidden])?,
        };
        self.tables.push(Lookup { rows: stored, adapter: None });
        Ok(rows)
    }

    fn vocabulary_weights(&self) -> [String; 2] {
        [&self.embedding, HEAD].map(|module| format!("{module}.weight"))
    }

    /// Also lays the adapter over the embedding.
    pub(super) fn head(&mut self, body: &Body) -> Result<Dense> {
        let shape = [0, 1].map(|axis| self.tables[0].rows.shape[axis]);
        let names = self.vocabulary_weights();
        let shared = body.tied && self.tie(&names)?;
        let mut embedding = self.vocabulary_weight(&names[0], shape)?;
        let mut head = Dense::new(self.vocabulary_weight(&names[1], shape)?);
        // PEFT saves each of a tied pair, and one is enough to hold.
        if shared && head.weight.same_values(&embedding)? {
            head.weight = embedding.clone();
        }
        let Some(lora) = &mut self.lora else { return Ok(head) };

        let embedding_rows = lora.token_rows(&self.embedding, shape)?;
        if let Some(replaced) = &embedding_rows {
            embedding = replaced.over(embedding);
        }
        if let Some(replaced) = lora.token_rows(HEAD, shape)?.or(embedding_rows.filter(|_| shared)) {
            head.weight = replaced.over(head.weight);
        }
        let [rows, hidden] = shape;
        if let Some(&[wanted, _]) = lora.shape_of(&format!("{HEAD}.lora_B.weight"))
            && wanted > rows
        {
            return Err(unsaved_rows(HEAD, rows, wanted));
        }
        head.adapter = lora.linear(HEAD, hidden, rows, false)?;
        let adapter = lora.table(&self.embedding, rows, hidden)?;
        if adapter.is_some() && body.family == "Gemma 3" && lora.may_skip_embedding_scale() {
            refuse!(
                Unsupported,
                "the adapter has no key peft_version, and PEFT before 0.18 left Gemma 3's multiplier out of LoRA on {}",
                self.embedding,
                advice = "set that key if a later release trained it, or use your own `scorer` (docs/scorer.md)"
            );
        }
        self.tables[0] = Lookup { rows: embedding, adapter };
        Ok(head)
    }

    /// Gives both names the one weight that training began with, unless the base's head was saved with other values: it
    /// was then trained apart, whatever the config says.
    fn tie(&mut self, names: &[String; 2]) -> Result<bool> {
        let embedding = &self.tensors[&names[0]];
        if let Some(head) = self.tensors.get(&names[1])
            && !head.same_values(embedding)?
        {
            return Ok(false);
        }
        let frozen = self.lora.as_ref().and_then(|lora| names.iter().find_map(|name| lora.frozen(name)));
        let common = frozen.unwrap_or(embedding).clone();
        self.tensors.extend(names.clone().map(|name| (name, common.clone())));
        Ok(true)
    }

    fn vocabulary_weight(&mut self, name: &str, shape: [usize; 2]) -> Result<Stored> {
        let is_resized = self.vocabulary_weights().iter().any(|either| self.replaced_rows(either).is_some());
        match self.shape_of(name) {
            Some(&[rows, width]) if is_resized && rows != shape[0] && width == shape[1] => {
                Err(unsaved_rows(name, rows, shape[0]))
            }
            _ => self.take(name, &shape),
        }
    }
}
