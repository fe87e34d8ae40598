//! Each CPU kernel against the plain burn operation that it stands in for.

use burn::tensor::Tensor;
use half::{bf16, f16};
use rand::{RngExt, SeedableRng};
use safetensors::tensor::TensorView;

use super::Batch;
use super::attention::LayerCache;
use super::ops::{Engine, to_host};
use super::params::Params;
use crate::family::Rope;
use crate::family::spec::{Activation, Attention, Dense, DenseId, Heads, Norm, Part, Qkv};
use crate::layout::Checkpoint;

fn noise(seed: u64, count: usize) -> Vec<f32> {
    let mut random = rand_pcg::Pcg64::seed_from_u64(seed);
    (0..count).map(|_| random.random_range(-2.0..2.0)).collect()
}

fn matrix(engine: &Engine, seed: u64, rows: usize, width: usize) -> Tensor<2> {
    engine.matrix(noise(seed, rows * width), width)
}

#[track_caller]
fn assert_same(what: &str, operation: impl Fn(&Engine) -> Tensor<2>) {
    let [fast, plain] = [true, false].map(|kernels| to_host(operation(&Engine { kernels, ..Engine::cpu() })));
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
            let dense =
                Dense { weight: stored["w"].clone(), transposed, bias: Some(stored["b"].clone()), adapter: None };
            let (part, activation) = (Part { denses: vec![dense], vectors: Vec::new() }, activations.next().unwrap());
            assert_same(&format!("{rows}×{inputs}×{outputs} {dtype} {transposed} {activation:?}"), |engine| {
                // A view with gaps between its rows, as a fused projection gives.
                let x = matrix(engine, 3, rows, inputs + 5).narrow(1, 2, inputs);
                Params::load(engine, &part).unwrap().activated(DenseId(0), x, activation)
            });

            // In bf16 it is the f32 product of the rounded factors. Other CPUs never take that path.
            let (engine, round) =
                (Engine::cpu(), |values: Vec<f32>| values.into_iter().map(|x| bf16::from_f32(x).to_f32()).collect());
            engine.bf16.store(super::cpu::pairs::are_faster(), std::sync::atomic::Ordering::Relaxed);
            let prepare = if super::cpu::pairs::are_faster() { round } else { std::convert::identity };
            let weight = engine.matrix(prepare(stored["w"].read_f32().unwrap()), stored["w"].shape[1]);
            let product = engine.matrix(prepare(noise(3, rows * inputs)), inputs).matmul(if transposed {
                weight
            } else {
                weight.transpose()
            });
            let found = Params::load(&engine, &part).unwrap().dense(DenseId(0), matrix(&engine, 3, rows, inputs));
            let wrong = to_host(found - product - engine.matrix(stored["b"].read_f32().unwrap(), outputs));
            assert!(wrong.iter().all(|wrong| wrong.abs() < 5e-5), "{rows}×{inputs}×{outputs} {dtype} in bf16");
        }
    }
}

#[test]
fn row_operations_match() {
    for (centred, span) in [(true, 150), (false, 150), (false, 10)] {
        let norm = Norm { centred, epsilon: 1e-5, gain: None, gain_offset: 1.0, bias: None };
        assert_same("norm", |engine| {
            engine.norm(
                matrix(engine, 1, 9, 150),
                span,
                &norm,
                Some(matrix(engine, 2, 1, span)),
                Some(matrix(engine, 3, 1, span)),
            )
        });
    }
    let mut batch = Batch::default();
    batch.push(0, &[0; 12], 3);
    for rotated in [8, 20] {
        let rope = Rope::reversed(1e4, rotated, false);
        assert_same("rotate", |engine| {
            engine.rotate(matrix(engine, 1, 9, 60), 20, engine.angles(&rope, &batch).unwrap())
        });
    }
    assert_same("soft cap", |engine| engine.soft_cap(matrix(engine, 1, 5, 77) * 20.0, 15.0));
    assert_same("log-sum-exp", |engine| engine.log_sum_exp(matrix(engine, 1, 5, 777) * 60.0));
    for column in 0..4 {
        // Rounding makes equals, of which the first must be named.
        assert_same("describe", |engine| {
            engine.describe((matrix(engine, 1, 5, 777) * 4.0).round()).narrow(1, column, 1)
        });
    }
}

#[test]
fn attention_matches_with_groups_windows_and_a_cache() {
    for (query, key_value, width, window) in [(2, 2, 64, None), (6, 2, 10, Some(17)), (7, 1, 40, Some(1))] {
        let heads = Heads { query, key_value, width };
        let spec = Attention { window, ..Attention::new(heads, Qkv::Fused(DenseId(0)), DenseId(0)) };
        assert_same(&format!("{heads:?} {window:?}"), |engine| {
            let mut cache = LayerCache::default();
            // Slot, length and start: first whole sequences; then one goes on, one rests and one starts again.
            let steps =
                [&[(0, 300, 0), (1, 1, 0), (2, 33, 0)][..], &[(0, 301, 300), (2, 20, 0)], &[(1, 4, 1), (2, 21, 20)]];
            let outputs = steps.into_iter().zip(0..).map(|(spans, seed)| {
                let mut batch = Batch::default();
                for &(slot, length, start) in spans {
                    batch.push(slot, &vec![0; length], start);
                }
                let qkv = [(0, heads.query_width()), (1, heads.key_width()), (2, heads.key_width())];
                engine.attend(
                    &spec,
                    &batch.spans,
                    qkv.map(|(which, width)| matrix(engine, 3 * seed + which, batch.rows(), width)),
                    &mut cache,
                )
            });
            Tensor::cat(outputs.collect(), 0)
        });
    }
}

#[test]
fn attention_over_shared_openings_is_that_over_whole_sequences() {
    // Length, and tokens shared with the one before: within a panel, at its edge, nested, and back to an ancestor.
    let sequences = [(200, 0), (230, 150), (231, 229), (170, 160), (70, 64), (40, 3), (9, 0), (12, 9)];
    for (kernels, window) in [(true, None), (true, Some(50)), (false, None)] {
        let (engine, heads) = (Engine { kernels, ..Engine::cpu() }, Heads { query: 4, key_value: 2, width: 24 });
        let spec = Attention { window, ..Attention::new(heads, Qkv::Fused(DenseId(0)), DenseId(0)) };
        let (mut shared, mut whole, mut rows) = (Batch::default(), Batch::default(), Vec::new());
        for (length, opening) in sequences {
            shared.branch(&vec![0; length], opening);
            whole.branch(&vec![0; length], 0);
            rows.extend((0..length).map(|position| shared.row_at(position)));
        }
        let qkv = [(0, 96), (1, 48), (2, 48)].map(|(seed, width)| matrix(&engine, seed, shared.rows(), width));
        let spread = |x: Tensor<2>| x.select(0, engine.indices(rows.iter().copied()));
        let expected = engine.attend(&spec, &whole.spans, qkv.clone().map(spread), &mut LayerCache::default());
        let found = spread(engine.attend(&spec, &shared.spans, qkv, &mut LayerCache::default()));
        assert!(to_host(found - expected).iter().all(|difference| difference.abs() < 1e-5), "{kernels} {window:?}");
    }
}
