//! Borrowed tensors whose shape is known to match their data.

use smallvec::SmallVec;

use crate::error::{Result, bail, ensure};

/// The dimensions of a tensor.
pub type Shape = SmallVec<usize, 4>;

/// A dense row-major tensor.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'a, T = f32> {
    pub(crate) shape: &'a [usize],
    pub(crate) data: &'a [T],
}

impl<'a, T> Tensor<'a, T> {
    /// Fails unless `data` has exactly the elements that `shape` describes.
    pub fn new(shape: &'a [usize], data: &'a [T]) -> Result<Self> {
        let (expected, actual) = (count_elements(shape)?, data.len());
        ensure!(expected == actual, "shape {shape:?} has {expected} elements, not {actual}");
        Ok(Self { shape, data })
    }

    pub(crate) fn check_shape(&self, name: &str, expected: &[usize]) -> Result<()> {
        ensure!(self.shape == expected, "{name} has shape {:?}, expected {expected:?}", self.shape);
        Ok(())
    }

    pub(crate) fn get_dims<const RANK: usize>(&self, name: &str) -> Result<[usize; RANK]> {
        match self.shape.try_into() {
            Ok(dims) => Ok(dims),
            Err(_) => bail!("{name} has shape {:?}, expected rank {RANK}", self.shape),
        }
    }
}

/// Also fails for an empty shape whose other dimensions overflow, so that any product of some of a
/// checked shape's dimensions is a valid size.
pub(crate) fn count_elements(shape: &[usize]) -> Result<usize> {
    const MAX_ELEMENTS: usize = isize::MAX as usize / 64;
    let product = shape.iter().try_fold(1usize, |product, &dim| product.checked_mul(dim.max(1)));
    ensure!(product.is_some_and(|count| count <= MAX_ELEMENTS), "shape {shape:?} is too large");
    Ok(shape.iter().product())
}

/// Checks that there is one buffer of the right length for each output shape.
pub(crate) fn check_outputs(outputs: &[&mut [f32]], shapes: &[Shape]) -> Result<()> {
    ensure!(outputs.len() == shapes.len(), "{} outputs, expected {}", outputs.len(), shapes.len());
    for (output, shape) in outputs.iter().zip(shapes) {
        Tensor::new(shape, output)?;
    }
    Ok(())
}
