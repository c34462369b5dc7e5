//! Shared by the kernels' tests.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering};

use fastrand::Rng;

use crate::{Isa, Result, Shape, Tensor, ThreadPool};

/// Takes tasks from the last to the first, so that a dependence on their order shows.
pub struct TestPool {
    pub thread_count: usize,
}

// SAFETY: the counter gives out each index once, and the scope joins all threads.
unsafe impl ThreadPool for TestPool {
    fn run_tasks(&self, task_count: usize, task: &(dyn Fn(usize) + Sync)) -> Result<()> {
        let taken_count = AtomicUsize::new(0);
        let take_task = || task_count.checked_sub(1 + taken_count.fetch_add(1, Ordering::Relaxed));
        let run_worker = || std::iter::from_fn(take_task).for_each(task);
        std::thread::scope(|scope| {
            for _ in 1..self.thread_count.min(task_count) {
                scope.spawn(run_worker);
            }
            run_worker();
        });
        Ok(())
    }
}

pub fn get_supported_isas() -> impl Iterator<Item = Isa> {
    Isa::ALL.into_iter().chain([Isa::Emulated]).filter(|isa| isa.check_support().is_ok())
}

/// Runs a kernel on outputs that hold a sentinel, so that an unwritten element fails a comparison.
pub fn collect_outputs(
    shapes: &[Shape],
    run: impl FnOnce(&mut [&mut [f32]]) -> Result<()>,
) -> Vec<Vec<f32>> {
    let mut outputs: Vec<_> =
        shapes.iter().map(|shape| vec![7e7; shape.iter().product()]).collect();
    run(&mut outputs.iter_mut().map(Vec::as_mut_slice).collect::<Vec<_>>()).unwrap();
    outputs
}

#[derive(Clone)]
pub struct OwnedTensor<T = f32> {
    pub shape: Vec<usize>,
    pub data: Vec<T>,
}

impl<T> OwnedTensor<T> {
    pub fn from_fn(shape: &[usize], element: impl FnMut(usize) -> T) -> Self {
        Self { shape: shape.to_vec(), data: (0..shape.iter().product()).map(element).collect() }
    }

    pub fn view(&self) -> Tensor<'_, T> {
        Tensor::new(&self.shape, &self.data).unwrap()
    }
}

/// Uniform in [−1, 1).
pub fn generate_tensor(rng: &mut Rng, shape: &[usize]) -> OwnedTensor {
    OwnedTensor::from_fn(shape, |_| 2.0 * rng.f32() - 1.0)
}

pub fn choose<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// A reference value, and how far a result may be from it.
#[derive(Clone, Copy, Debug)]
pub struct Expected {
    pub value: f64,
    pub tolerance: f64,
}

#[track_caller]
pub fn assert_matches(actual: &[Vec<f32>], expected: &[Vec<Expected>], context: &str) {
    assert_eq!(actual.len(), expected.len(), "{context}");
    for (output, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert_eq!(actual.len(), expected.len(), "{context}, output {output}");
        for (index, (&actual, expected)) in actual.iter().zip(expected).enumerate() {
            assert!(
                (f64::from(actual) - expected.value).abs() <= expected.tolerance
                    || actual.is_nan() && expected.value.is_nan(),
                "{context}: output {output}[{index}] is {actual}, {expected:?}"
            );
        }
    }
}

/// All NaNs count as equal.
pub fn get_bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| if value.is_nan() { u32::MAX } else { value.to_bits() }).collect()
}
