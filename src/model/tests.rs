//! Each CPU kernel against the plain burn operation that it stands in for.

use burn::tensor::{Device, Tensor};
use half::{bf16, f16};
use rand::{RngExt, SeedableRng};
use safetensors::tensor::TensorView;

use super::Batch;
use super::attend::KeyValues;
use super::backend::{Backend, Precision, to_host};
use super::linear::Linear;
use super::params::Params;
use crate::family::Rope;
use crate::family::spec::{Activation, Dense, DenseId, Gating, Heads, Norm, Part, Weighing};
use crate::layout::Checkpoint;

fn noise(seed: u64, count: usize) -> Vec<f32> {
    let mut random = rand_pcg::Pcg64::seed_from_u64(seed);
    (0..count).map(|_| random.random_range(-2.0..2.0)).collect()
}

fn matrix(backend: &Backend, seed: u64, rows: usize, width: usize) -> Tensor<2> {
    backend.matrix(noise(seed, rows * width), width)
}

fn both() -> [Backend; 2] {
    [Backend::Cpu, Backend::Plain(Device::flex())]
}

fn attend(
    backend: &Backend,
    spec: &Weighing,
    batch: &Batch,
    qkv: [Tensor<2>; 3],
    cache: &mut KeyValues,
    has_sinks: bool,
) -> Tensor<2> {
    let [queries, keys, values] = qkv;
    cache.store(backend, spec.heads, &batch.spans, keys, values);
    cache.attend(backend, spec, &batch.spans, queries, has_sinks.then(|| matrix(backend, 9, 1, spec.heads.query)))
}

#[track_caller]
fn assert_same(what: &str, operation: impl Fn(&Backend) -> Tensor<2>) {
    let [fast, plain] = both().map(|backend| to_host(operation(&backend)));
    assert_eq!(fast.len(), plain.len(), "{what}");
    let scale = plain.iter().fold(1.0f32, |largest, value| largest.max(value.abs()));
    for (index, (fast, plain)) in fast.iter().zip(&plain).enumerate() {
        assert!((fast - plain).abs() <= 3e-6 * scale, "{what}, value {index}: {fast} against {plain}");
    }
}

#[test]
fn multiplying_matches_for_every_type_layout_and_activation() {
    use Activation::*;
    let folder = tempfile::tempdir().unwrap();
    let mut activations =
        [None, Some(Gelu), Some(GeluTanh), Some(QuickGelu), Some(Silu), Some(Relu), Some(ReluSquared)]
            .into_iter()
            .cycle();
    for (rows, inputs, outputs) in [(1, 1, 1), (20, 515, 37), (7, 33, 600), (301, 300, 530)] {
        for (dtype, transposed) in [safetensors::Dtype::F32, safetensors::Dtype::F16, safetensors::Dtype::BF16]
            .into_iter()
            .flat_map(|dtype| [(dtype, false), (dtype, true)])
        {
            let encode = |values: Vec<f32>| -> Vec<u8> {
                let bytes = |value: f32| match dtype {
                    safetensors::Dtype::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
                    safetensors::Dtype::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
                    _ => value.to_le_bytes().to_vec(),
                };
                values.into_iter().flat_map(|value| bytes(value / 8.0)).collect()
            };
            let (weight, bias) = (encode(noise(1, inputs * outputs)), encode(noise(2, outputs)));
            let shape = if transposed { vec![inputs, outputs] } else { vec![outputs, inputs] };
            let views = [
                ("w", TensorView::new(dtype, shape, &weight).unwrap()),
                ("b", TensorView::new(dtype, vec![outputs], &bias).unwrap()),
            ];
            let path = folder.path().join("dense.safetensors");
            safetensors::serialize_to_file(views, None, &path).unwrap();
            let stored = crate::weights::open(&Checkpoint::inspect(&path).unwrap()).unwrap();
            let dense = Dense { transposed, bias: Some(stored["b"].clone()), ..Dense::new(stored["w"].clone()) };
            let (part, activation) = (Part { denses: vec![dense], vectors: Vec::new() }, activations.next().unwrap());
            assert_same(&format!("{rows}×{inputs}×{outputs} {dtype} {transposed} {activation:?}"), |backend| {
                // A view with gaps between its rows, as a fused projection gives.
                let x = matrix(backend, 3, rows, inputs + 5).narrow(1, 2, inputs);
                Linear::load(backend, &part.denses[0]).unwrap().apply(x, activation, Precision::F32)
            });

            // In bf16 it is the f32 product of the rounded factors. Other CPUs never take that path.
            let (backend, round) =
                (Backend::Cpu, |values: Vec<f32>| values.into_iter().map(|x| bf16::from_f32(x).to_f32()).collect());
            let faster = backend.faster_precision();
            let prepare = if faster.is_some() { round } else { std::convert::identity };
            let weight = backend.matrix(prepare(stored["w"].read_f32().unwrap()), stored["w"].shape[1]);
            let product = backend.matrix(prepare(noise(3, rows * inputs)), inputs).matmul(if transposed {
                weight
            } else {
                weight.transpose()
            });
            let found = Params::load(&backend, &part)
                .unwrap()
                .at(faster.unwrap_or(Precision::F32))
                .dense(DenseId(0), matrix(&backend, 3, rows, inputs));
            let wrong = to_host(found - product - backend.matrix(stored["b"].read_f32().unwrap(), outputs));
            assert!(wrong.iter().all(|wrong| wrong.abs() < 5e-5), "{rows}×{inputs}×{outputs} {dtype} in bf16");
        }
    }
}

#[test]
fn row_operations_match() {
    for (centred, span) in [(true, 150), (false, 150), (false, 10)] {
        let norm = Norm { centred, epsilon: 1e-5, gain: None, gain_offset: 1.0, bias: None };
        assert_same("norm", |backend| {
            backend.norm(
                matrix(backend, 1, 9, 150),
                span,
                &norm,
                Some(matrix(backend, 2, 1, span)),
                Some(matrix(backend, 3, 1, span)),
            )
        });
    }
    let mut batch = Batch::default();
    batch.push(0, &[0; 12], 3);
    for rotated in [8, 20] {
        let rope = Rope::reversed(1e4, rotated, false);
        assert_same("rotate", |backend| {
            backend.rotate(matrix(backend, 1, 9, 60), 20, backend.angles(&rope, &batch).unwrap())
        });
    }
    for (groups, within) in [(1, 7..30), (6, 3..7), (30, 1..2)] {
        assert_same("columns", |backend| backend.columns(matrix(backend, 1, 9, 60), groups, within.clone()));
    }
    let clamped = Gating::Clamped { limit: 1.5, slope: 1.7 };
    for (gates, gating) in [(60, Gating::By(Activation::Silu)), (4, Gating::By(Activation::Sigmoid)), (60, clamped)] {
        assert_same("gated", |backend| backend.gated(matrix(backend, 1, 9, gates), matrix(backend, 2, 9, 60), gating));
    }
    assert_same("rows", |backend| backend.rows(matrix(backend, 1, 9, 60), Some(&[0, 4, 8])));
    assert_same("soft cap", |backend| backend.soft_cap(matrix(backend, 1, 5, 77) * 20.0, 15.0));
    assert_same("log-sum-exp", |backend| backend.log_sum_exp(matrix(backend, 1, 5, 777) * 60.0));
    for column in 0..4 {
        // Rounding makes equals, of which the first must be named.
        assert_same("describe", |backend| {
            backend.describe((matrix(backend, 1, 5, 777) * 4.0).round()).narrow(1, column, 1)
        });
    }
}

#[test]
fn attention_matches_with_groups_windows_and_a_cache() {
    let cases = [(2, 2, 64, 64, None, None), (6, 2, 10, 70, Some(17), Some(1.5)), (7, 1, 40, 12, Some(1), None)];
    for (query, key_value, width, value_width, window, soft_cap) in cases {
        let heads = Heads { query, key_value, width, value_width };
        let spec = Weighing { window, soft_cap, ..Weighing::new(heads) };
        assert_same(&format!("{heads:?} {window:?}"), |backend| {
            let mut cache = KeyValues::default();
            // Slot, length and start: first whole sequences; then one goes on, one rests and one starts again.
            let steps =
                [&[(0, 300, 0), (1, 1, 0), (2, 33, 0)][..], &[(0, 301, 300), (2, 20, 0)], &[(1, 4, 1), (2, 21, 20)]];
            let outputs = steps.into_iter().zip(0..).map(|(spans, seed)| {
                let mut batch = Batch::default();
                for &(slot, length, start) in spans {
                    batch.push(slot, &vec![0; length], start);
                }
                let qkv = [(0, heads.query_width()), (1, heads.key_width()), (2, key_value * value_width)];
                let qkv = qkv.map(|(which, width)| matrix(backend, 3 * seed + which, batch.rows(), width));
                attend(backend, &spec, &batch, qkv, &mut cache, window.is_some())
            });
            Tensor::cat(outputs.collect(), 0)
        });
    }
}

#[test]
fn attention_over_shared_openings_is_that_over_whole_sequences() {
    // Length, and tokens shared with the one before: within a panel, at its edge, nested, and back to an ancestor.
    let sequences = [(200, 0), (230, 150), (231, 229), (170, 160), (70, 64), (40, 3), (9, 0), (12, 9)];
    let [kernels, plain] = both();
    for (backend, window) in [(kernels.clone(), None), (kernels, Some(50)), (plain, None)] {
        let spec = Weighing { window, ..Weighing::new(Heads { query: 4, key_value: 2, width: 24, value_width: 24 }) };
        let (mut shared, mut whole, mut rows) = (Batch::default(), Batch::default(), Vec::new());
        for (length, opening) in sequences {
            shared.branch(&vec![0; length], opening);
            whole.branch(&vec![0; length], 0);
            rows.extend((0..length).map(|position| shared.row_at(position)));
        }
        let qkv = [(0, 96), (1, 48), (2, 48)].map(|(seed, width)| matrix(&backend, seed, shared.rows(), width));
        let spread = |x: Tensor<2>| x.select(0, backend.indices(rows.iter().copied()));
        let expected = attend(&backend, &spec, &whole, qkv.clone().map(spread), &mut KeyValues::default(), false);
        let found = spread(attend(&backend, &spec, &shared, qkv, &mut KeyValues::default(), false));
        assert!(to_host(found - expected).iter().all(|difference| difference.abs() < 1e-5), "{window:?}");
    }
}
