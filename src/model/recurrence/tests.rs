//! The kernels and the plain operations, against loops that take one token at a time in f64.

use burn::tensor::{Device, Tensor};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;

use super::convolve::{Filter, Recent};
use super::scan::{Inputs, States};
use crate::family::spec::{Activation, Recurrence, Update};
use crate::model::Batch;
use crate::model::backend::{Backend, to_host};

/// A token's inputs, side by side.
type Token = Vec<f32>;

fn both() -> [Backend; 2] {
    [Backend::Cpu, Backend::Plain(Device::flex())]
}

fn noise(random: &mut Pcg64, count: usize) -> Vec<f32> {
    (0..count).map(|_| random.random_range(-1.0..1.0)).collect()
}

/// Lists of passes. Those of one list share a cache.
fn histories(random: &mut Pcg64) -> Vec<Vec<Batch>> {
    let in_slots = |spans: &[(usize, usize, usize)]| {
        let mut batch = Batch::default();
        spans.iter().for_each(|&(slot, start, end)| _ = batch.push(slot, &vec![0; end], start));
        batch
    };
    let mut tree = |sequences: usize, longest_branch: usize| {
        let (mut batch, mut length) = (Batch::default(), 0);
        for _ in 0..sequences {
            let shared = random.random_range(0..=length).max(random.random_range(0..=length));
            length = shared + random.random_range(1..=longest_branch);
            batch.branch(&vec![0; length], shared);
        }
        batch
    };
    let mut choices = Batch::default();
    choices.branch(&[0; 70], 0);
    (0..150).for_each(|choice| choices.branch(&vec![0; 65 - choice / 50], 64 - choice / 50));
    // Two branches from a span that goes on from the cache, and then each from its own slot.
    let mut forked = in_slots(&[(0, 5, 9)]);
    forked.branch(&[0; 10], 7);
    forked.branch(&[0; 8], 6);
    vec![
        vec![tree(8, 90)],
        vec![tree(40, 3)],
        vec![choices],
        // One goes on, one rests, and one starts again and is shorter than a convolution's reach.
        vec![
            in_slots(&[(0, 0, 130), (1, 0, 1), (3, 0, 33)]),
            in_slots(&[(0, 130, 131), (3, 0, 2)]),
            in_slots(&[(1, 1, 70), (2, 0, 3), (3, 2, 3)]),
            in_slots(&[(0, 131, 132), (1, 70, 71), (2, 3, 4), (3, 3, 4)]),
        ],
        vec![in_slots(&[(0, 0, 5)]), forked, in_slots(&[(0, 9, 10), (1, 10, 12), (2, 8, 9)])],
    ]
}

/// Holds what `run` gives for each row of the passes to what `expected` gives for that row's whole sequence.
fn assert_follows(
    what: &str,
    passes: &[Batch],
    mut token: impl FnMut() -> Token,
    mut run: impl FnMut(&Batch, &[Token]) -> Tensor<2>,
    expected: impl Fn(&[Token]) -> Vec<Vec<f64>>,
) {
    let mut slots = vec![Vec::<Token>::new(); 200];
    for batch in passes {
        let tokens: Vec<_> = (0..batch.rows()).map(|_| token()).collect();
        let found = to_host(run(batch, &tokens));
        let found: Vec<_> = found.chunks(found.len() / batch.rows()).collect();
        for span in &batch.spans {
            let opening = &slots[span.parent.map_or(span.slot, |parent| batch.spans[parent].slot)][..span.start];
            slots[span.slot] = [opening, &tokens[span.rows.clone()]].concat();
            for (row, wanted) in span.rows.clone().zip(&expected(&slots[span.slot])[span.start..]) {
                let scale = wanted.iter().fold(0.1f64, |largest, value| largest.max(value.abs()));
                assert_eq!(found[row].len(), wanted.len());
                for (&found, wanted) in found[row].iter().zip(wanted) {
                    assert!((f64::from(found) - wanted).abs() < 2e-5 * scale, "{what}, row {row}: {found}, {wanted}");
                }
            }
        }
    }
}

/// A token has its queries, keys, values, logarithms of decay and rates.
fn scan_by_token(spec: &Recurrence, skips: &[f32], tokens: &[Token]) -> Vec<Vec<f64>> {
    let mut states = vec![vec![0.0; spec.key_width]; spec.value_columns()];
    let mut outputs = Vec::new();
    for token in tokens {
        let token: Vec<f64> = token.iter().map(|&value| value.into()).collect();
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let vector = |start: usize, length: f64| -> Vec<f64> {
            let vector = &token[start..][..spec.key_width];
            let scale = if spec.update == Update::Delta { length / (dot(vector, vector) + 1e-6).sqrt() } else { 1.0 };
            vector.iter().map(|value| value * scale).collect()
        };
        let mut output = Vec::new();
        for (head, states) in states.chunks_mut(spec.value_width).enumerate() {
            let start = head / spec.group() * spec.key_width;
            let query = vector(start, (spec.key_width as f64).powf(-0.5));
            let key = vector(spec.key_columns() + start, 1.0);
            let (decay, rate) = (token[spec.columns() + head].exp(), token[spec.columns() + spec.value_heads + head]);
            for (state, &value) in states.iter_mut().zip(&token[2 * spec.key_columns() + head * spec.value_width..]) {
                state.iter_mut().for_each(|held| *held *= decay);
                let known = if spec.update == Update::Delta { dot(state, &key) } else { 0.0 };
                state.iter_mut().zip(&key).for_each(|(held, key)| *held += key * rate * (value - known));
                output.push(dot(state, &query) + skips.get(head).map_or(0.0, |&skip| f64::from(skip) * value));
            }
        }
        outputs.push(output);
    }
    outputs
}

fn scan(
    backend: &Backend,
    spec: &Recurrence,
    skips: &[f32],
    batch: &Batch,
    tokens: &[Token],
    kept: Option<&mut States>,
) -> Tensor<2> {
    let (all, mut end) = (backend.matrix(tokens.concat(), tokens[0].len()), 0);
    let mut next = |width: usize| {
        end += width;
        all.clone().narrow(1, end - width, width)
    };
    let inputs = Inputs {
        queries: next(spec.key_columns()),
        keys: next(spec.key_columns()),
        values: next(spec.value_columns()),
        log_decays: next(spec.value_heads),
        rates: next(spec.value_heads),
        skips: (!skips.is_empty()).then(|| backend.matrix(skips.to_vec(), skips.len())),
    };
    backend.scan(spec, &batch.spans, inputs, kept)
}

fn heads(update: Update, [key_heads, key_width, value_heads, value_width]: [usize; 4]) -> Recurrence {
    Recurrence { update, key_heads, key_width, value_heads, value_width }
}

#[test]
fn scans_follow_the_recurrence_through_branches_and_a_cache() {
    let mut random = Pcg64::seed_from_u64(1);
    for spec in [
        heads(Update::Delta, [2, 7, 4, 3]),
        heads(Update::Delta, [1, 18, 1, 37]),
        heads(Update::Additive, [1, 5, 6, 2]),
        heads(Update::Additive, [2, 1, 2, 32]),
    ] {
        let skips = noise(&mut random, if spec.update == Update::Additive { spec.value_heads } else { 0 });
        for passes in histories(&mut random) {
            for backend in both() {
                let token = || {
                    let [decays, rates] = [(); 2].map(|()| noise(&mut random, spec.value_heads));
                    let gates = decays.iter().map(|x| -0.1 * x.abs()).chain(rates.iter().map(|x| x.abs()));
                    noise(&mut random, spec.columns()).into_iter().chain(gates).collect()
                };
                let mut kept = (passes.len() > 1).then(States::default);
                let run = |batch: &Batch, tokens: &[Token]| scan(&backend, &spec, &skips, batch, tokens, kept.as_mut());
                let what = format!("{spec:?}, kernel {}", backend.is_cpu());
                assert_follows(&what, &passes, token, run, |tokens| scan_by_token(&spec, &skips, tokens));
            }
        }
    }
}

#[test]
fn long_scans_survive_repeated_keys_and_sudden_decay() {
    let mut batch = Batch::default();
    batch.push(0, &[0; 1500], 0);
    for update in [Update::Delta, Update::Additive] {
        for backend in both() {
            let (spec, mut random, mut position) = (heads(update, [1, 4, 3, 8]), Pcg64::seed_from_u64(2), 0);
            let token = || {
                position += 1;
                // One head never forgets, one forgets all now and then, and one does at every token.
                let sudden = [f32::NEG_INFINITY, -1e4].get(position % 97).copied().unwrap_or(-1e-3);
                let fixed_key = vec![0.5, -0.25, 1.0, 0.125];
                [noise(&mut random, 4), fixed_key, noise(&mut random, 24), vec![0.0, sudden, -40.0], vec![1.0; 3]]
                    .concat()
            };
            let run = |batch: &Batch, tokens: &[Token]| scan(&backend, &spec, &[], batch, tokens, None);
            let what = format!("{update:?}, kernel {}", backend.is_cpu());
            assert_follows(&what, std::slice::from_ref(&batch), token, run, |all| scan_by_token(&spec, &[], all));
        }
    }
}

#[test]
fn a_sequence_that_is_not_finite_spoils_no_other() {
    let (spec, mut batch) = (heads(Update::Delta, [1, 4, 1, 4]), Batch::default());
    for (slot, length) in [40, 3, 40].into_iter().enumerate() {
        batch.push(slot, &vec![0; length], 0);
    }
    let tokens: Vec<_> = (0..83).map(|row| vec![if (40..43).contains(&row) { 0.5 } else { f32::NAN }; 14]).collect();
    for backend in both() {
        let found = to_host(scan(&backend, &spec, &[], &batch, &tokens, None));
        for (index, value) in found.iter().enumerate() {
            assert_eq!(value.is_finite(), (40..43).contains(&(index / 4)), "value {index}");
        }
    }
}

#[test]
fn convolutions_see_their_own_sequence_through_branches_and_a_cache() {
    let mut random = Pcg64::seed_from_u64(3);
    for (channels, taps, has_extras) in [(5, 4, true), (1, 7, false), (3, 1, true), (530, 2, true)] {
        let (weight, bias) = (noise(&mut random, channels * taps), noise(&mut random, channels));
        let expected = |tokens: &[Token]| {
            let at = |position: usize, channel: usize| {
                let seen = tokens[..=position].iter().rev().zip(weight[channel * taps..][..taps].iter().rev());
                let sum: f64 = seen.map(|(token, &tap)| f64::from(token[channel]) * f64::from(tap)).sum();
                let biased = sum + f64::from(bias[channel]);
                if has_extras { biased / (1.0 + (-biased).exp()) } else { sum }
            };
            (0..tokens.len()).map(|position| (0..channels).map(|channel| at(position, channel)).collect()).collect()
        };
        for passes in histories(&mut random) {
            for backend in both() {
                let mut recent = (passes.len() > 1).then(Recent::default);
                let run = |batch: &Batch, tokens: &[Token]| {
                    let filter = Filter {
                        weight: backend.matrix(weight.clone(), taps),
                        bias: has_extras.then(|| backend.matrix(bias.clone(), channels)),
                        activation: has_extras.then_some(Activation::Silu),
                    };
                    backend.convolve(filter, &batch.spans, backend.matrix(tokens.concat(), channels), recent.as_mut())
                };
                let what = format!("{taps} taps, kernel {}", backend.is_cpu());
                assert_follows(&what, &passes, || noise(&mut random, channels), run, expected);
            }
        }
    }
}

#[test]
fn softplus_keeps_its_digits_at_both_ends() {
    let inputs: Vec<_> = (-300..1200).map(|step| step as f32 / 10.0).collect();
    for (found, x) in to_host(super::softplus(Backend::Cpu.matrix(inputs.clone(), 1))).into_iter().zip(inputs) {
        assert!((f64::from(found) / f64::from(x).exp().ln_1p() - 1.0).abs() < 1e-6, "softplus({x}) is {found}");
    }
}
