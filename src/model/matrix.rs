//! A weight matrix in the form that its backend multiplies by.

use std::sync::Arc;

use anyhow::Result;
use burn::tensor::Tensor;

use super::backend::{Backend, Precision, activate};
use super::coded::Coded;
use super::cpu::Rows;
use super::cpu::matmul::Packed;
use crate::family::spec::Activation;
use crate::weights::{CodedRows, Dtype, Stored};

pub enum Matrix {
    Packed(Arc<Packed>),
    /// `[inputs, outputs]`
    Plain(Box<Tensor<2>>),
    Coded(Box<Coded>),
}

impl Matrix {
    /// `weight` is `[outputs, inputs]`, or the reverse if `transposed`.
    pub fn load(backend: &Backend, weight: &Stored, transposed: bool) -> Result<Self> {
        if backend.is_cpu() {
            return Ok(Self::Packed(Arc::new(Packed::read(weight, transposed)?)));
        }
        let outputs_first = if transposed { weight.transposed() } else { weight.clone() };
        if let Some(matrix) = outputs_first.coded_rows() {
            return Ok(Self::Coded(Box::new(Coded::load(backend, &matrix)?)));
        }
        let stored = backend.matrix(weight.read_f32()?, weight.shape[1]);
        Ok(Self::Plain(Box::new(if transposed { stored } else { stored.transpose() })))
    }

    /// What it takes once loaded. Quantised weights stay codes. The CPU keeps others in their stored type, and a GPU as f32.
    pub fn bytes(weight: &Stored, on_cpu: bool) -> usize {
        match on_cpu {
            true => as_codes(weight, Packed::bytes_as_codes).unwrap_or(weight.bytes()),
            false => as_codes(weight, Coded::bytes).unwrap_or(4 * weight.elements()),
        }
    }

    /// What it takes besides while it is multiplied by.
    pub fn working_bytes(weight: &Stored, on_cpu: bool) -> usize {
        if on_cpu { 0 } else { as_codes(weight, Coded::working_bytes).unwrap_or(0) }
    }

    /// From `[outputs, inputs]` floats that are in memory.
    pub fn of(backend: &Backend, dtype: &Dtype, values: &[u8], inputs: usize) -> Self {
        if backend.is_cpu() {
            return Self::Packed(Arc::new(Packed::of(dtype, values, inputs)));
        }
        Self::Plain(Box::new(backend.matrix(dtype.widen(values), inputs).transpose()))
    }

    /// What such a one takes. With few outputs, the CPU's is mostly padding.
    pub fn bytes_of(dtype: &Dtype, [outputs, inputs]: [usize; 2], on_cpu: bool) -> usize {
        if on_cpu { Packed::length(dtype, inputs, outputs) } else { 4 * outputs * inputs }
    }

    pub fn multiply(
        &self,
        x: Tensor<2>,
        bias: Option<Tensor<2>>,
        activation: Option<Activation>,
        precision: Precision,
    ) -> Tensor<2> {
        let mut sum = match self {
            Self::Packed(packed) => {
                let bias = bias.map(Rows::of);
                return packed.multiply(&Rows::of(x), bias.as_ref().map(|bias| bias.row(0)), activation, precision);
            }
            Self::Plain(weight) => x.matmul(Tensor::clone(weight)),
            Self::Coded(coded) => coded.multiply(x),
        };
        if let Some(bias) = bias {
            sum = sum + bias;
        }
        match activation {
            Some(activation) => activate(sum, activation),
            None => sum,
        }
    }
}

/// A size of a matrix that can be held as codes, whichever way round it lies.
fn as_codes(weight: &Stored, size: fn(&CodedRows) -> usize) -> Option<usize> {
    let turned = weight.transposed();
    weight.coded_rows().or(turned.coded_rows()).as_ref().map(size)
}

#[cfg(test)]
pub(super) mod tests {
    use burn::tensor::Device;

    use super::*;
    use crate::layout::Checkpoint;
    use crate::model::backend::to_host;
    use crate::record::FourBitKind;
    use crate::weights;

    /// Of every format, each way round. The suite holds their values to those of their libraries.
    pub fn quantised_matrices() -> Vec<Stored> {
        let open = |name: &str| {
            let path = format!("{}/tests/fixtures/quantised/{name}.safetensors", env!("CARGO_MANIFEST_DIR"));
            weights::open(&Checkpoint::inspect(path.as_ref()).unwrap()).unwrap()
        };
        let mut saved = open("saved");
        weights::fold(&mut saved, Some([16, 32])).unwrap();
        let quantise = |plain| weights::quantised_on_reading(plain, FourBitKind::Nf4, true, Dtype::Bf16);
        let all = saved.into_values().chain(open("plain").into_values().map(quantise));
        let matrices = all.map(|stored| if stored.shape.len() == 3 { stored.entry(1) } else { stored });
        matrices.flat_map(|matrix| [matrix.transposed(), matrix.narrow(1..matrix.shape[0]), matrix]).collect()
    }

    #[test]
    fn codes_multiply_as_the_weights_that_they_stand_for() {
        let mut held_as_codes = 0;
        for stored in quantised_matrices() {
            let (outputs, inputs) = (stored.shape[0], stored.shape[1]);
            let identity: Vec<_> = (0..inputs * inputs).map(|at| f32::from(at % (inputs + 1) == 0)).collect();
            let product = |backend: &Backend, precision| {
                let matrix = Matrix::load(backend, &stored.transposed(), true).unwrap();
                to_host(matrix.multiply(backend.matrix(identity.clone(), inputs), None, None, precision).transpose())
            };
            let weights = stored.read_f32().unwrap();
            assert!(product(&Backend::Cpu, Precision::F32) == weights, "{stored:?}");
            if let Some(bf16) = Backend::Cpu.faster_precision() {
                let rounded = weights.iter().map(|&weight| half::bf16::from_f32(weight).to_f32());
                assert!(rounded.eq(product(&Backend::Cpu, bf16)), "{stored:?}");
            }
            // It keeps all eleven bits of an f16 that is subnormal.
            let plain = product(&Backend::Plain(Device::flex()), Precision::F32);
            let allowed = if stored.dtype == Dtype::F16 { 2f32.powi(-24) } else { 0.0 };
            assert!(plain.iter().zip(&weights).all(|(plain, weight)| (plain - weight).abs() <= allowed), "{stored:?}");

            let last_row = Packed::read(&stored, false).unwrap().row(outputs - 1);
            assert_eq!(last_row, weights[(outputs - 1) * inputs..]);
            held_as_codes += usize::from(stored.coded_rows().is_some());
        }
        assert!(held_as_codes > 40, "{held_as_codes}");
    }

    #[test]
    fn four_bit_weights_take_four_and_a_half() {
        let weight = Stored::imagined(Dtype::Bf16, &[4096, 2880]);
        let weight = weights::quantised_on_reading(weight, FourBitKind::Nf4, true, Dtype::Bf16);
        for on_cpu in [true, false] {
            assert_eq!(Matrix::bytes(&weight, on_cpu), 4096 * 2880 * 9 / 16);
        }
    }
}
