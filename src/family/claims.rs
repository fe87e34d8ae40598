//! Handing a checkpoint's tensors to a family, so that one missing, misshapen or left unused is refused by name.

mod vocabulary;

use std::collections::BTreeSet;

use anyhow::Result;

use super::lora::Lora;
use super::spec::{Dense, DenseId, Input, Layer, Lookup, Norm, Output, Part, Spec, TableId, VectorId};
use super::{Source, names};
use crate::fault::{fault, refuse};
use crate::weights::{Dtype, Stored, Tensors};

const HEAD: &str = "lm_head";

/// Rows of the output head in one block. The logits of a block stay in the CPU's cache, and under any GPU's buffer limit.
pub const HEAD_BLOCK_ROWS: usize = 4096;

/// Masks and tables that follow from the config.
const BUFFER_ENDS: [&str; 6] =
    [".attn.bias", ".attention.bias", ".masked_bias", "rotary_emb.inv_freq", "position_ids", "freqs_cis"];

pub struct Claims {
    tensors: Tensors,
    used: BTreeSet<String>,
    pub lora: Option<Lora>,
    imagined: Option<Dtype>,
    /// The module of the token embedding.
    embedding: String,
    tables: Vec<Lookup>,
    /// What has been claimed since the last [`Self::take_part`].
    pub part: Part,
    /// Whether weights are `[inputs, outputs]`, as in GPT-2's `Conv1D`.
    pub transposed: bool,
}

impl Claims {
    /// Names are made relative to the module that holds `embedding`, whatever wraps it.
    pub fn new(Source { mut tensors, lora, imagined }: Source, embedding: &str) -> Result<Self> {
        tensors.retain(|name, _| !names::is_unused_on_text(name) && !BUFFER_ENDS.iter().any(|end| name.ends_with(end)));
        let (module, embedding) = (embedding.to_owned(), format!("{embedding}.weight"));
        let prefixes = tensors.keys().filter_map(|name| name.strip_suffix(&embedding));
        let prefixes: Vec<_> =
            prefixes.filter(|prefix| prefix.is_empty() || prefix.ends_with('.')).map(str::to_owned).collect();
        let prefix = match &prefixes[..] {
            [prefix] => prefix,
            [] if imagined.is_some() => "",
            [] => refuse!(Unsupported, "tensor {embedding} is missing"),
            [a, b, ..] => refuse!(Unsupported, "it holds more than one model, under {a} and {b}"),
        };
        let mut relative = Tensors::new();
        for (name, stored) in tensors {
            let is_head = [HEAD, "embed_out"].iter().any(|head| name.ends_with(&format!("{head}.weight")));
            let short =
                if is_head { format!("{HEAD}.weight") } else { name.strip_prefix(prefix).unwrap_or(&name).to_owned() };
            if relative.insert(short, stored).is_some() {
                refuse!(Unsupported, "tensor {name} is there under two names");
            }
        }
        let (used, tables, part) = Default::default();
        Ok(Self { tensors: relative, used, lora, imagined, embedding: module, tables, part, transposed: false })
    }

    pub fn shape_of(&self, name: &str) -> Option<&[usize]> {
        let replaced = self.lora.as_ref().and_then(|lora| lora.shape_of(name));
        replaced.or_else(|| self.tensors.get(name).map(|stored| &stored.shape[..]))
    }

    /// Takes a tensor away, so that its parts can be put back with [`Self::insert`].
    pub fn remove(&mut self, name: &str, shape: &[usize]) -> Result<Stored> {
        let stored = self.take(name, shape)?;
        self.tensors.remove(name);
        Ok(stored)
    }

    pub fn insert(&mut self, name: String, stored: Stored) {
        self.tensors.insert(name, stored);
    }

    /// Drops the base's tensors of a module that an adapter replaces under other names.
    pub fn pass_over(&mut self, module: &str) {
        let start = format!("{module}.");
        self.tensors.retain(|name, _| !name.starts_with(&start));
    }

    pub fn take(&mut self, name: &str, shape: &[usize]) -> Result<Stored> {
        self.used.insert(name.to_owned());
        if let Some(dtype) = &self.imagined {
            self.tensors.insert(name.to_owned(), Stored::imagined(dtype.clone(), shape));
        }
        let replaced = self.lora.as_mut().and_then(|lora| lora.replacement(name));
        let stored = replaced.or_else(|| self.tensors.get(name).cloned());
        checked(name, stored.ok_or_else(|| fault!(Unsupported, "tensor {name} is missing"))?, shape)
    }

    /// An adapter may have added rows.
    pub fn table(&mut self, module: &str, rows: usize, width: usize) -> Result<TableId> {
        let name = format!("{module}.weight");
        let count = self.replaced_rows(&name).unwrap_or(rows);
        let mut table = Lookup { rows: self.take(&name, &[count, width])?, adapter: None };
        if let Some(lora) = &mut self.lora {
            if let Some(replaced) = lora.token_rows(module, [count, width])? {
                table.rows = replaced.over(table.rows);
            }
            table.adapter = lora.table(module, count, width)?;
        }
        self.tables.push(table);
        Ok(TableId(self.tables.len() - 1))
    }

    fn replaced_rows(&self, name: &str) -> Option<usize> {
        self.lora.as_ref()?.shape_of(name)?.first().copied()
    }

    pub fn read_dense(&mut self, module: &str, inputs: usize, outputs: usize, bias: bool) -> Result<Dense> {
        let shape = if self.transposed { [inputs, outputs] } else { [outputs, inputs] };
        let weight = self.take(&format!("{module}.weight"), &shape)?;
        Ok(Dense {
            transposed: self.transposed,
            bias: bias.then(|| self.take(&format!("{module}.bias"), &[outputs])).transpose()?,
            adapter: match &mut self.lora {
                Some(lora) => lora.linear(module, inputs, outputs, self.transposed)?,
                None => None,
            },
            ..Dense::new(weight)
        })
    }

    pub fn dense(&mut self, module: &str, inputs: usize, outputs: usize, bias: bool) -> Result<DenseId> {
        let dense = self.read_dense(module, inputs, outputs, bias)?;
        Ok(self.part.add(dense))
    }

    pub fn vector(&mut self, name: &str, shape: &[usize]) -> Result<VectorId> {
        let stored = self.take(name, shape)?;
        Ok(self.part.add_vector(stored))
    }

    pub fn rms_norm(&mut self, module: &str, width: usize, epsilon: f32) -> Result<Norm> {
        let gain = Some(self.vector(&format!("{module}.weight"), &[width])?);
        Ok(Norm { gain, ..Norm::weightless(epsilon) })
    }

    pub fn layer_norm(&mut self, module: &str, width: usize, epsilon: f32, bias: bool) -> Result<Norm> {
        let bias = bias.then(|| self.vector(&format!("{module}.bias"), &[width])).transpose()?;
        Ok(Norm { centred: true, bias, ..self.rms_norm(module, width, epsilon)? })
    }

    pub fn take_part(&mut self) -> Part {
        std::mem::take(&mut self.part)
    }

    /// Claims the output head, and refuses if any tensor is left.
    pub fn finish(mut self, body: Body) -> Result<Spec> {
        let head = Dense { output_scale: body.logit_scale, ..self.head(&body)? };
        let (rows, hidden) = (head.weight.shape[0], head.weight.shape[1]);
        if let Some(name) = self.tensors.keys().find(|name| !self.used.contains(*name)) {
            refuse!(Unsupported, "tensor {name} has no place in a {} model", body.family);
        }
        if let Some(lora) = &self.lora {
            lora.refuse_unused(&body.family)?;
        }
        let vocabulary = body.vocabulary.unwrap_or(rows);
        let block = |start: usize| Part {
            denses: vec![head.rows(start..vocabulary.min(start + HEAD_BLOCK_ROWS))],
            vectors: Vec::new(),
        };
        Ok(Spec {
            family: body.family,
            hidden,
            vocabulary,
            max_positions: body.max_positions,
            tied: body.tied && head.weight == self.tables[0].rows && vocabulary == rows,
            output: Output {
                part: self.take_part(),
                backout: body.backout,
                norm: body.norm,
                head: (0..vocabulary).step_by(HEAD_BLOCK_ROWS).map(block).collect(),
                soft_cap: body.soft_cap,
            },
            tables: self.tables,
            input: body.input,
            layers: body.layers,
        })
    }
}

/// What a family has found, short of the output head.
pub struct Body {
    pub family: String,
    pub max_positions: usize,
    pub input: Input,
    pub layers: Vec<Layer>,
    pub norm: Norm,
    pub tied: bool,
    pub backout: Option<(usize, f32)>,
    pub logit_scale: f32,
    pub soft_cap: Option<f32>,
    /// The rows that take part in the softmax, if not all.
    pub vocabulary: Option<usize>,
}

impl Body {
    pub fn new(family: &str, max_positions: usize, layers: Vec<Layer>, norm: Norm, tied: bool) -> Self {
        Self {
            family: family.to_owned(),
            max_positions,
            input: Input::default(),
            layers,
            norm,
            tied,
            backout: None,
            logit_scale: 1.0,
            soft_cap: None,
            vocabulary: None,
        }
    }
}

pub fn checked(name: &str, stored: Stored, shape: &[usize]) -> Result<Stored> {
    if let Dtype::Other(dtype, _) = &stored.dtype {
        refuse!(Unsupported, "tensor {name} is {dtype}", advice = "save the weights unquantised, as f32, f16 or bf16");
    }
    if stored.shape != shape {
        refuse!(Unsupported, "tensor {name} is {:?}, but the config implies {shape:?}", stored.shape);
    }
    Ok(stored)
}
