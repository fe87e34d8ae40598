//! Handing a checkpoint's tensors to a family, so that one missing, misshapen or left unused is refused by name.

use std::collections::BTreeSet;

use anyhow::Result;

use super::lora::{Lora, TokenRows};
use super::spec::{Adapter, Dense, DenseId, Input, Layer, Norm, Output, Part, Spec, TableId, VectorId};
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
    lora: Option<Lora>,
    imagined: Option<Dtype>,
    /// The name of the token embedding.
    embedding: String,
    /// Those of its rows that an adapter has replaced.
    token_rows: Option<TokenRows>,
    tables: Vec<Stored>,
    /// What has been claimed since the last [`Self::take_part`].
    pub part: Part,
    /// Whether weights are `[inputs, outputs]`, as in GPT-2's `Conv1D`.
    pub transposed: bool,
}

impl Claims {
    /// Names are made relative to the module that holds `embedding`, whatever wraps it.
    pub fn new(Source { mut tensors, lora, imagined }: Source, embedding: &str) -> Result<Self> {
        tensors.retain(|name, _| !names::is_unused_on_text(name) && !BUFFER_ENDS.iter().any(|end| name.ends_with(end)));
        let embedding = format!("{embedding}.weight");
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
        Ok(Self {
            tensors: relative,
            used,
            lora,
            imagined,
            embedding,
            token_rows: None,
            tables,
            part,
            transposed: false,
        })
    }

    pub fn shape_of(&self, name: &str) -> Option<&[usize]> {
        self.tensors.get(name).map(|stored| &stored.shape[..])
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

    /// The token embedding, which must be the first table. Returns its rows: an adapter may have added tokens.
    pub fn embedding(&mut self, rows: usize, hidden: usize) -> Result<usize> {
        let name = self.embedding.clone();
        let rows = self.lora.as_ref().and_then(|lora| lora.rows_of(&name)).unwrap_or(rows);
        let mut stored = self.take(&name, &[rows, hidden])?;
        self.token_rows = self.token_rows_of(name.trim_end_matches(".weight"), [rows, hidden])?;
        if let Some(replaced) = self.token_rows.clone() {
            stored = replaced.over(stored);
        }
        self.tables.push(stored);
        Ok(rows)
    }

    fn token_rows_of(&mut self, module: &str, shape: [usize; 2]) -> Result<Option<TokenRows>> {
        self.lora.as_mut().map_or(Ok(None), |lora| lora.token_rows(module, shape))
    }

    pub fn table(&mut self, module: &str, rows: usize, width: usize) -> Result<TableId> {
        let stored = self.take(&format!("{module}.weight"), &[rows, width])?;
        self.tables.push(stored);
        Ok(TableId(self.tables.len() - 1))
    }

    pub fn read_dense(&mut self, module: &str, inputs: usize, outputs: usize, bias: bool) -> Result<Dense> {
        let shape = if self.transposed { [inputs, outputs] } else { [outputs, inputs] };
        let weight = self.take(&format!("{module}.weight"), &shape)?;
        Ok(Dense {
            transposed: self.transposed,
            bias: bias.then(|| self.take(&format!("{module}.bias"), &[outputs])).transpose()?,
            adapter: self.adapter(module, inputs, outputs)?,
            ..Dense::new(weight)
        })
    }

    fn adapter(&mut self, module: &str, inputs: usize, outputs: usize) -> Result<Option<Adapter>> {
        self.lora.as_mut().map_or(Ok(None), |lora| lora.adapter(module, inputs, outputs))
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
        let (rows, hidden) = (self.tables[0].shape[0], self.tables[0].shape[1]);
        let (name, embedding) = (format!("{HEAD}.weight"), self.tensors[&self.embedding].clone());
        // A head that was saved with other values was trained apart, whatever the config says.
        let shared = body.tied && self.tensors.get(&name).map_or(Ok(true), |head| head.same_values(&embedding))?;
        if shared {
            self.tensors.insert(name, embedding);
        }
        self.transposed = false;
        let mut head = self.read_dense(HEAD, hidden, rows, false)?;
        head.output_scale = body.logit_scale;
        if let Some(replaced) = self.token_rows_of(HEAD, [rows, hidden])?.or(self.token_rows.take().filter(|_| shared))
        {
            head.weight = replaced.over(head.weight);
        }

        let unused = self.tensors.keys().find(|name| !self.used.contains(*name));
        if let Some(name) = unused.map(String::as_str).or_else(|| self.lora.as_ref()?.unused()) {
            refuse!(Unsupported, "tensor {name} has no place in a {} model", body.family);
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
            tied: shared && head.weight == self.tables[0] && vocabulary == rows,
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
