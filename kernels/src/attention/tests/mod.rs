mod reference;

use fastrand::Rng;

use self::reference::Problem;
use super::{Attention, AttentionAttributes, AttentionInputs, CacheShapes};
use crate::SingleThread;
use crate::testing::{
    OwnedTensor, assert_matches, choose, collect_outputs, generate_tensor, get_bits,
    get_supported_isas,
};

/// A length and `allows_int16` for decode, f32 prefill and i16 prefill.
const PATHS: [(usize, bool); 3] = [(3, false), (140, false), (140, true)];

#[test]
fn random_calls_match_the_reference() {
    for seed in 0..400 {
        let problem = Problem::generate(seed);
        let expected = problem.compute_expected();
        for isa in get_supported_isas() {
            let actual = problem.run_kernel(isa, 1 + seed as usize % 16);
            assert_matches(&actual, &expected, &format!("seed {seed}, {isa:?}"));
        }
    }
}

#[test]
fn in_place_calls_match_the_reference() {
    let is_supported = |problem: &Problem| {
        problem.past.iter().all(|past| past.as_ref().is_some_and(|past| past.shape[3] >= 4))
    };
    for (seed, mut problem) in (0..).zip((0..700).map(Problem::generate).filter(is_supported)) {
        (problem.attributes.allows_int16, problem.attributes.outputs_present) = (true, true);
        let expected = problem.compute_expected();
        for isa in get_supported_isas() {
            let actual = problem.run_in_place(isa, &mut Rng::with_seed(seed));
            assert_matches(&[actual], &expected[..1], &format!("seed {seed}, {isa:?}"));
        }
    }
}

#[test]
fn a_mask_gives_the_bits_of_its_bias() {
    for seed in 0..150 {
        let (mut problem, rng) = (Problem::generate(seed), &mut Rng::with_seed(seed));
        let Some(bias) = &mut problem.bias else { continue };
        let fill = choose(rng, &[f32::NEG_INFINITY, f32::MIN, -2.0]);
        let mask = OwnedTensor::from_fn(&bias.shape, |index| {
            if bias.data[index] < -0.9 { 0 } else { rng.u8(1..) }
        });
        *bias = OwnedTensor::from_fn(
            &mask.shape,
            |index| if mask.data[index] == 0 { fill } else { 0.0 },
        );
        problem.attributes.mask_fill = fill;
        let layer = Attention::new(problem.attributes).unwrap();
        let both = AttentionInputs { mask: Some(mask.view()), ..problem.get_inputs() };
        assert!(layer.prepare_call(both).is_err_and(|error| error.0.contains("both")));
        let call = layer.prepare_call(AttentionInputs { bias: None, ..both }).unwrap();
        for isa in get_supported_isas() {
            let actual =
                collect_outputs(call.get_output_shapes(), |own| call.run(isa, &SingleThread, own));
            assert_eq!(
                get_bits(&actual[0]),
                get_bits(&problem.run_kernel(isa, 1)[0]),
                "seed {seed}"
            );
        }
    }
}

#[test]
fn an_in_place_cache_must_hold_the_call() {
    let mut problem = Problem::generate_plain(&mut Rng::with_seed(0), 1, 3);
    problem.attributes.outputs_present = true;
    let layer = Attention::new(problem.attributes).unwrap();
    let cases: [(&[usize], _, _); 4] = [
        (&[1, 1, 8, 16], 6, "holds 8 positions"),
        (&[1, 1, 8, 16], usize::MAX, "too large"),
        (&[2, 1, 8, 16], 0, "past_key has shape"),
        (&[16], 0, "past_key has shape"),
    ];
    for (shape, past_length, message) in cases {
        let cache = CacheShapes { keys: shape, values: shape, past_length };
        let error = layer.prepare_in_place_call(problem.get_inputs(), cache).unwrap_err();
        assert!(error.0.contains(message), "{error}");
    }
}

#[test]
fn results_do_not_depend_on_the_thread_count() {
    for seed in 0..48 {
        let problem = Problem::generate(seed);
        for isa in get_supported_isas() {
            let [single, parallel] =
                [1, 1 + seed as usize % 16].map(|count| problem.run_kernel(isa, count).concat());
            assert_eq!(get_bits(&single), get_bits(&parallel), "seed {seed}, {isa:?}");
        }
    }
}

#[test]
fn a_fully_masked_row_is_uniform_for_the_lowest_float_and_nan_for_negative_infinity() {
    for (length, allows_int16) in PATHS {
        let mut problem = Problem::generate_plain(&mut Rng::with_seed(0), 2, length);
        problem.attributes.allows_int16 = allows_int16;
        let masks = [f32::MIN, f32::NEG_INFINITY];
        problem.bias =
            Some(OwnedTensor::from_fn(&[2, 1, 1, length], |index| masks[index / length]));
        let mean = problem.new[1].data.iter().step_by(16).take(length).sum::<f32>() / length as f32;
        for isa in get_supported_isas() {
            let output = problem.run_kernel(isa, 2).swap_remove(0);
            let (lowest, infinite) = output.split_at(output.len() / 2);
            assert!(lowest.iter().step_by(16).all(|value| (value - mean).abs() < 1e-4));
            assert!(infinite.iter().all(|value| value.is_nan()));
        }
    }
}

#[test]
fn a_sliced_causal_bias_with_left_padding_gives_zeros_in_the_padded_rows() {
    for (length, allows_int16) in PATHS {
        let mut problem = Problem::generate_plain(&mut Rng::with_seed(0), 2, length);
        problem.new =
            [1, 2].map(|seed| generate_tensor(&mut Rng::with_seed(seed), &[2, length, 32]));
        problem.attributes = AttentionAttributes {
            kv_head_count: 2,
            allows_int16,
            slices_bias: true,
            zeroes_masked_rows: true,
            ..problem.attributes
        };
        let (width, padding) = (length + 1, [0, length / 2]);
        problem.bias = Some(OwnedTensor::from_fn(&[2, 1, length, width], |index| {
            let (batch, query, key) =
                (index / width / length, index / width % length, index % width);
            if (padding[batch]..=query).contains(&key) || key == length {
                0.0
            } else {
                f32::NEG_INFINITY
            }
        }));
        for isa in get_supported_isas() {
            let outputs = problem.run_kernel(isa, 3);
            assert!(outputs[0][length * 32..][..padding[1] * 32].iter().all(|&value| value == 0.0));
            assert_matches(&outputs, &problem.compute_expected(), "left padding");
        }
    }
}

#[test]
fn a_non_finite_input_reaches_its_own_rows_only() {
    for (length, allows_int16) in PATHS {
        let mut clean = Problem::generate_plain(&mut Rng::with_seed(1), 2, length);
        clean.attributes.allows_int16 = allows_int16;
        for (isa, poison) in
            get_supported_isas().flat_map(|isa| [(isa, f32::NAN), (isa, f32::INFINITY)])
        {
            let expected = clean.run_kernel(isa, 1).swap_remove(0);
            // Element 0 of a query belongs to one row, and that of a value to a whole sequence.
            for (is_query, affected_length) in [(true, 16), (false, length * 32)] {
                let mut poisoned = clean.clone();
                if is_query { &mut poisoned.query } else { &mut poisoned.new[1] }.data[0] = poison;
                let actual = poisoned.run_kernel(isa, 3).swap_remove(0);
                assert!(
                    actual[..affected_length].iter().step_by(16).all(|value| !value.is_finite())
                );
                assert_eq!(actual[affected_length..], expected[affected_length..]);
            }
        }
    }
}

#[test]
fn a_future_token_does_not_change_earlier_results() {
    for (length, allows_int16) in PATHS {
        let mut problem = Problem::generate_plain(&mut Rng::with_seed(2), 1, length);
        (problem.attributes.allows_int16, problem.attributes.is_causal) = (allows_int16, true);
        let mut changed = problem.clone();
        changed.new.iter_mut().for_each(|tensor| tensor.data[(length - 1) * 16..].fill(1e6));
        for isa in get_supported_isas() {
            let [before, after] =
                [&problem, &changed].map(|problem| problem.run_kernel(isa, 1).swap_remove(0));
            assert_eq!(before[..(length - 1) * 32], after[..(length - 1) * 32]);
            assert_ne!(before, after);
        }
    }
}

#[test]
fn parallel_queries_and_keys_do_not_overflow_int16_sums() {
    let mut problem = Problem::generate_plain(&mut Rng::with_seed(3), 1, 70);
    problem.attributes.allows_int16 = true;
    problem.query.data.fill(1.0);
    problem.new[0] = OwnedTensor::from_fn(&[1, 70, 16], |index| [0.1, -0.1][index / 16 % 2]);
    problem.new[1] = OwnedTensor::from_fn(&[1, 70, 16], |index| [-1.0, 0.0][index / 16 % 2]);
    for isa in get_supported_isas() {
        assert_matches(&problem.run_kernel(isa, 1), &problem.compute_expected(), "extremes");
    }
}

#[test]
fn invalid_calls_are_errors() {
    fn build_zeros(shape: &[usize]) -> OwnedTensor {
        OwnedTensor::from_fn(shape, |_| 0.0)
    }
    fn set_rotary(problem: &mut Problem, shape: &[usize], position: Option<i64>) {
        (problem.cos, problem.sin) = (Some(build_zeros(shape)), Some(build_zeros(shape)));
        problem.position_ids = position.map(|position| OwnedTensor::from_fn(&[1, 3], |_| position));
    }
    type Mutation = fn(&mut Problem);
    let cases: [(&str, Mutation); 20] = [
        ("does not broadcast", |problem| problem.bias = Some(build_zeros(&[1, 1, 3, 4]))),
        ("does not broadcast", |problem| {
            problem.attributes.slices_bias = true;
            problem.bias = Some(build_zeros(&[1, 1, 3, 2]));
        }),
        ("heads is 2", |problem| problem.attributes.kv_head_count = 0),
        ("heads is 2", |problem| problem.attributes.kv_head_count = 3),
        ("softcap is", |problem| problem.attributes.softcap = f32::NAN),
        ("query has shape", |problem| problem.query = build_zeros(&[2, 2, 3, 16])),
        ("query has shape", |problem| problem.query = build_zeros(&[2, 3, 0])),
        ("head size", |problem| problem.new[0] = build_zeros(&[2, 3, 8])),
        ("expected a batch of 2", |problem| problem.new[0] = build_zeros(&[3, 3, 16])),
        ("differ in", |problem| problem.new[1] = build_zeros(&[2, 4, 16])),
        ("both be present", |problem| problem.past[0] = Some(build_zeros(&[2, 1, 4, 16]))),
        ("past_key has shape", |problem| problem.past.fill(Some(build_zeros(&[1, 1, 4, 16])))),
        ("does not broadcast", |problem| problem.bias = Some(build_zeros(&[1, 1, 3, 2]))),
        ("expected rank 4", |problem| problem.bias = Some(build_zeros(&[3, 3]))),
        ("contains 5", |problem| set_rotary(problem, &[5, 8], Some(5))),
        ("contains -1", |problem| set_rotary(problem, &[5, 8], Some(-1))),
        ("half the head size", |problem| set_rotary(problem, &[5, 9], Some(0))),
        ("tokens", |problem| set_rotary(problem, &[2, 2, 8], None)),
        ("as many new keys", |problem| {
            set_rotary(problem, &[1, 3, 8], None);
            problem.new.fill(build_zeros(&[2, 4, 16]));
        }),
        ("causal requires", |problem| {
            problem.attributes.is_causal = true;
            problem.new.fill(build_zeros(&[2, 2, 16]));
        }),
    ];
    for (message, mutate) in cases {
        let mut problem = Problem::generate_plain(&mut Rng::with_seed(0), 2, 3);
        mutate(&mut problem);
        let layer = Attention::new(problem.attributes);
        let result = layer.and_then(|layer| layer.prepare_call(problem.get_inputs()).map(drop));
        assert!(
            result.clone().is_err_and(|error| error.0.contains(message)),
            "{message}: {result:?}"
        );
    }
}
