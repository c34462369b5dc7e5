mod reference;

use fastrand::Rng;

use self::reference::{Problem, apply_activation};
use super::{Activation, EmbeddingCall, EmbeddingInputs, Linear, Norm, epilogue};
use crate::isa::dispatch;
use crate::testing::{
    Expected, OwnedTensor, TestPool, assert_matches, choose, collect_outputs, generate_tensor,
    get_bits, get_supported_isas,
};
use crate::{Isa, SingleThread, SpinPool};

#[test]
fn random_calls_match_the_reference() {
    for seed in 0..200 {
        let problem = Problem::generate(seed);
        let expected = problem.compute_expected();
        for isa in get_supported_isas() {
            let actual = problem.run_kernel(isa, 1 + seed as usize % 16);
            assert_matches(&actual, &expected, &format!("seed {seed}, {isa:?}"));
        }
    }
}

#[test]
fn embeddings_match_the_reference() {
    for seed in 0..40 {
        let problem = Problem::generate(seed);
        let (width, block_size) = (problem.x.shape[2], problem.rotation.shape[0]);
        let (count, rng) = (problem.weight.shape[0] as i64, &mut Rng::with_seed(seed));
        let indices = OwnedTensor::from_fn(&[2, rng.usize(..20)], |_| rng.i64(-count..count));
        let means = generate_tensor(rng, &[width]);
        let compute_element = |(entry, k): (usize, usize)| {
            let factors = problem.rotation.data[k % block_size * block_size..][..block_size].iter();
            let terms = (k - k % block_size..).zip(factors);
            let sum: f64 = terms.map(|(j, &r)| problem.get_weight(entry, j) * f64::from(r)).sum();
            let smoothing = problem.smoothing.as_ref().map_or(1.0, |own| own.data[k]);
            let factor = f64::from(problem.weight_scale.data[entry] * smoothing);
            Expected { value: sum * factor + f64::from(means.data[k]), tolerance: 1e-5 }
        };
        let entries = indices.data.iter().map(|index| index.rem_euclid(count) as usize);
        let expected = entries.flat_map(|entry| (0..width).map(move |k| (entry, k)));
        let expected = [expected.map(compute_element).collect()];
        let layer = problem.get_inputs();
        let inputs = EmbeddingInputs {
            indices: indices.view(),
            weight: layer.weight,
            weight_scale: layer.weight_scale,
            rotation: layer.rotation,
            smoothing: layer.smoothing,
            means: Some(means.view()),
        };
        let (call, pool) =
            (EmbeddingCall::new(inputs, width).unwrap(), TestPool { thread_count: 3 });
        for isa in get_supported_isas() {
            let actual = collect_outputs(call.get_output_shapes(), |own| call.run(isa, &pool, own));
            assert_matches(&actual, &expected, &format!("seed {seed}, {isa:?}"));
        }
        for index in [count, -count - 1] {
            let indices = OwnedTensor::from_fn(&[], |_| index);
            let call =
                EmbeddingCall::new(EmbeddingInputs { indices: indices.view(), ..inputs }, width);
            assert!(call.is_err_and(|error| error.0.contains(&format!("contains {index}"))));
        }
    }
}

#[test]
fn results_do_not_depend_on_the_thread_count_or_earlier_calls() {
    for (seed, row_count) in [1, 5, 140].into_iter().enumerate() {
        let rng = &mut Rng::with_seed(seed as u64);
        let mut problem = Problem::generate_with_shape(rng, row_count, 40, vec![130, 70]);
        problem.attributes.has_constant_weight = true;
        for isa in get_supported_isas() {
            let (layer, expected) =
                (Linear::new(problem.attributes.clone()).unwrap(), problem.run_kernel(isa, 1));
            for thread_count in 1..=16 {
                assert_eq!(problem.run_layer(&layer, isa, thread_count), expected);
            }
        }
    }
}

#[test]
fn a_weight_that_is_not_constant_may_change_between_calls() {
    let mut problem = Problem::generate_with_shape(&mut Rng::with_seed(0), 3, 64, vec![40]);
    problem.attributes.has_constant_weight = false;
    let layer = Linear::new(problem.attributes.clone()).unwrap();
    for isa in get_supported_isas().flat_map(|isa| [isa; 2]) {
        problem.weight.data.iter_mut().for_each(|weight| *weight = -*weight);
        assert_matches(
            &problem.run_layer(&layer, isa, 2),
            &problem.compute_expected(),
            "negated weight",
        );
    }
}

#[test]
fn a_non_finite_row_gives_nan_and_leaves_other_rows_unchanged() {
    for seed in 0..30 {
        let rng = &mut Rng::with_seed(seed);
        let (row_count, depth, width) = (rng.usize(2..20), 37, 21);
        let mut clean = Problem::generate_with_shape(rng, row_count, depth, vec![width]);
        if seed % 2 == 1 {
            clean = clean.with_int4_weight(rng);
        }
        let (mut poisoned, row) = (clean.clone(), rng.usize(..row_count));
        poisoned.x.data[row * depth + rng.usize(..depth)] =
            [f32::NAN, f32::INFINITY, f32::NEG_INFINITY][seed as usize % 3];
        for isa in get_supported_isas() {
            let mut expected = clean.run_kernel(isa, 1).swap_remove(0);
            expected[row * width..][..width].fill(f32::NAN);
            assert_eq!(
                get_bits(&poisoned.run_kernel(isa, 3)[0]),
                get_bits(&expected),
                "seed {seed}"
            );
        }
    }
}

#[test]
fn a_row_alone_gives_the_same_bits_as_in_a_batch() {
    for seed in 0..10 {
        let mut batch = Problem::generate_with_shape(&mut Rng::with_seed(seed), 20, 50, vec![45]);
        (batch.gate, batch.residual) = (None, None);
        let x = OwnedTensor::from_fn(&[50], |k| batch.x.data[19 * 50 + k]);
        let single = Problem { x, ..batch.clone() };
        for isa in get_supported_isas() {
            assert_eq!(single.run_kernel(isa, 1)[0], batch.run_kernel(isa, 1)[0][19 * 45..]);
        }
    }
}

#[test]
fn a_single_row_matches_the_reference_for_ranges_of_any_length() {
    let pools = [1, 3].map(|thread_count| SpinPool::new(thread_count).unwrap());
    for seed in 0..60 {
        let rng = &mut Rng::with_seed(seed);
        let (depth, split) = (rng.usize(1..200), vec![rng.usize(1..600), rng.usize(1..40)]);
        let mut problem =
            Problem::generate_with_shape(rng, 1, depth, split[..1 + seed as usize % 3 % 2].into());
        if seed % 2 == 1 {
            problem = problem.with_int4_weight(rng);
        }
        let layer = Linear::new(problem.attributes.clone()).unwrap();
        let call = layer.prepare_call(problem.get_inputs()).unwrap();
        for isa in get_supported_isas() {
            let results = problem.run_kernel(isa, 2);
            assert_matches(&results, &problem.compute_expected(), &format!("seed {seed}, {isa:?}"));
            for pool in &pools {
                let actual =
                    collect_outputs(call.get_output_shapes(), |own| call.run(isa, pool, own));
                assert_eq!(actual, results, "seed {seed}, {isa:?}");
            }
        }
    }
}

#[test]
fn extreme_rows_and_weights_do_not_saturate() {
    for row_count in [3, 9] {
        let mut problem =
            Problem::generate_with_shape(&mut Rng::with_seed(1), row_count, 128, vec![8]);
        (problem.attributes.norm, problem.attributes.outputs_normalized) = (None, false);
        (problem.gamma, problem.beta, problem.smoothing) = (None, None, None);
        // One channel in each block rotates to ±127 throughout. Every third row is zero.
        let block_size = problem.rotation.shape[0];
        problem.x = OwnedTensor::from_fn(&[1, row_count, 128], |index| {
            if index % block_size == 0 { [1.0, -1.0, 0.0][index / 128 % 3] } else { 0.0 }
        });
        problem.weight = OwnedTensor::from_fn(&problem.weight.shape, |index| {
            [[127, 0], [-64, -63], [127, -127], [0, -127]][index / 128 % 4][index % 2]
        });
        for isa in get_supported_isas() {
            assert_matches(&problem.run_kernel(isa, 1), &problem.compute_expected(), "extremes");
        }
        let values = OwnedTensor::from_fn(&[problem.weight.shape[0], 4, 16], |index| {
            [0x00, 0xff, 0x0f][index / 64 % 3]
        });
        let scales = OwnedTensor::from_fn(&values.shape[..2], |_| 3);
        problem.int4_weight = Some((values, scales));
        for isa in get_supported_isas() {
            assert_matches(&problem.run_kernel(isa, 1), &problem.compute_expected(), "int4");
        }
    }
}

#[test]
fn sums_in_16_bits_equal_those_in_32_bits() {
    for seed in 0..60 {
        let rng = &mut Rng::with_seed(seed);
        let (row_count, depth) = (choose(rng, &[32, 70, 129]), choose(rng, &[48, 64, 300]));
        let mut problem = Problem::generate_with_shape(rng, row_count, depth, vec![21, 50]);
        // Without a norm, one large channel makes a block of ±127. Its products with weights of equal
        // magnitude and sign attain the bound, and pass 2¹⁵ from a weight of 33 on.
        if seed % 2 == 0 {
            (problem.attributes.norm, problem.attributes.outputs_normalized) = (None, false);
            (problem.gamma, problem.beta, problem.smoothing) = (None, None, None);
            problem.x.data.iter_mut().step_by(depth).for_each(|value| *value *= 1e4);
        }
        let magnitude = choose(rng, &[1, 31, 32, 33, 34, 63]);
        let has_constant_elements = seed % 3 > 0;
        for weight in &mut problem.weight.data {
            *weight = if has_constant_elements { magnitude } else { *weight / 2 };
        }
        for isa in get_supported_isas() {
            let [in_i16, in_i32] = [true, false].map(|is_constant| {
                problem.attributes.has_constant_weight = is_constant;
                problem.run_kernel(isa, 2)
            });
            assert_eq!(in_i16, in_i32, "seed {seed}");
        }
    }
}

#[test]
fn activations_are_accurate_over_their_whole_range() {
    let mut inputs: Vec<f32> = (-2000..2000).map(|step| step as f32 * 0.0107).collect();
    inputs.extend([-1e30, -200.0, 200.0, 1e30]);
    let swish = Activation::Swish { alpha: 1.0 };
    for activation in [Activation::Relu, Activation::Gelu, Activation::GeluTanh, swish] {
        for isa in get_supported_isas() {
            let mut results = [&inputs[..], &[f32::NAN]].concat();
            dispatch!(isa, |simd| {
                epilogue::apply_activation(simd, activation, &mut results);
                Ok(())
            })
            .unwrap();
            assert!(results.pop().unwrap().is_nan());
            for (&input, result) in inputs.iter().zip(results) {
                let error = f64::from(result)
                    - apply_activation(Some(activation), input.clamp(-100.0, f32::MAX).into());
                assert!(
                    error.abs() <= 1e-6 * f64::from(input.max(1.0)),
                    "{activation:?}({input}) = {result}"
                );
            }
        }
    }
}

#[test]
fn invalid_calls_are_errors() {
    fn build_zeros(shape: &[usize]) -> OwnedTensor {
        OwnedTensor::from_fn(shape, |_| 0.0)
    }
    type Mutation = fn(&mut Problem);
    let cases: [(&str, Mutation); 15] = [
        ("x has shape", |problem| problem.x = build_zeros(&[])),
        ("x has shape", |problem| problem.x = build_zeros(&[2, 0])),
        ("weight has shape", |problem| problem.x = build_zeros(&[1, 2, 65])),
        ("weight has no rows", |problem| problem.weight = OwnedTensor::from_fn(&[0, 64], |_| 0)),
        ("rotation has shape", |problem| problem.rotation = build_zeros(&[8, 8])),
        ("rotation has shape", |problem| problem.rotation = build_zeros(&[32, 1])),
        ("weight_scale has shape", |problem| problem.weight_scale = build_zeros(&[1])),
        ("bias has shape", |problem| problem.bias = Some(build_zeros(&[1]))),
        ("smoothing has shape", |problem| problem.smoothing = Some(build_zeros(&[63]))),
        ("means has shape", |problem| problem.means = Some(build_zeros(&[1, 64]))),
        ("gate has shape", |problem| problem.gate = Some(build_zeros(&[6]))),
        ("residual has shape", |problem| problem.residual = Some(build_zeros(&[2, 1, 6]))),
        ("norm requires gamma", |problem| problem.gamma = None),
        ("split is", |problem| problem.attributes.split = vec![usize::MAX, 7]),
        ("split is", |problem| problem.attributes.split = vec![0, 6]),
    ];
    let rng = &mut Rng::with_seed(0);
    let mut valid = Problem::generate_with_shape(rng, 2, 64, vec![6]);
    valid.attributes.norm = Some(Norm { subtracts_mean: true, epsilon: 1e-5 });
    valid.gamma = Some(generate_tensor(rng, &[64]));
    for (message, mutate) in cases {
        let mut problem = valid.clone();
        mutate(&mut problem);
        let layer = Linear::new(problem.attributes.clone());
        let result = layer.and_then(|layer| layer.prepare_call(problem.get_inputs()).map(drop));
        assert!(
            result.clone().is_err_and(|error| error.0.contains(message)),
            "{message}: {result:?}"
        );
    }
    let layer = Linear::new(valid.attributes.clone()).unwrap();
    let call = layer.prepare_call(valid.get_inputs()).unwrap();
    assert!(call.run(Isa::Emulated, &SingleThread, &mut [&mut [0.0; 11]]).is_err());
}
