//! Weights. A tensor is a slice of a memory-mapped file, a small owned buffer, or a generator that
//! runs only when the model is written.

mod compare;
mod float16;
mod matrix;
mod scalars;
mod simd;
mod storage;
mod tile;

use std::borrow::Cow;
use std::fmt;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;

pub use matrix::Matrix;
pub use scalars::ScalarValues;
pub use simd::{dispatch_simd, transpose};
pub(crate) use storage::{MappedFile, Stored};
pub use tile::{Tile, split_range};

use crate::proto::TensorProto;
use crate::{DType, Dim};

/// A callback that receives `(part, offset, bytes)`: a byte range of one of a generator's tensors.
pub type Emit<'a> = dyn FnMut(usize, usize, &[u8]) + 'a;

/// Computes one or more tensors, called parts, in independent tiles that fit in the CPU cache.
pub trait TensorGenerator: Send + Sync {
    /// The number of tiles.
    fn tile_count(&self) -> usize;
    /// Computes `tile`. Together, the tiles emit each byte of each part exactly once.
    fn fill(&self, tile: usize, emit: &mut Emit);
}

/// An immutable tensor; cloning it copies no data.
#[derive(Clone)]
pub struct Tensor(Arc<Inner>);

struct Inner {
    dtype: DType,
    dims: Vec<usize>,
    data: Data,
    /// The name, doc string and metadata from the source file.
    extra_fields: Option<Box<TensorProto>>,
    fingerprint: OnceLock<u64>,
}

#[derive(Clone)]
pub(crate) enum Data {
    Stored(Stored),
    Strings(Arc<[Bytes]>),
    Matrix(Arc<Matrix>),
    Part(Arc<dyn TensorGenerator>, usize),
}

impl Tensor {
    /// Up to this many bytes, a tensor is held in memory and always written inside the graph.
    pub const MAX_INLINE_BYTES: usize = 1024;

    pub(crate) fn new(dtype: DType, dims: &[usize], data: Data) -> Self {
        Self(Arc::new(Inner {
            dtype,
            dims: dims.to_vec(),
            data,
            extra_fields: None,
            fingerprint: OnceLock::new(),
        }))
    }

    /// Attaches `extra_fields` to a tensor that has not been cloned.
    pub(crate) fn with_extra_fields(mut self, extra_fields: TensorProto) -> Self {
        Arc::get_mut(&mut self.0).expect("the tensor is not shared").extra_fields =
            Some(Box::new(extra_fields));
        self
    }

    /// A tensor from little-endian `bytes`.
    ///
    /// # Panics
    /// If the length of `bytes` does not match `dtype` and `dims`.
    pub fn from_bytes(dtype: DType, dims: &[usize], bytes: impl Into<Bytes>) -> Self {
        let bytes = bytes.into();
        assert_eq!(Self::size_of(dtype, dims), Some(bytes.len()), "{dtype} {dims:?}");
        Self::new(dtype, dims, Data::Stored(Stored::owned(bytes)))
    }

    /// A string tensor, with `strings` in row-major order.
    pub fn from_strings(dims: &[usize], strings: Vec<Bytes>) -> Self {
        Self::new(DType::String, dims, Data::Strings(strings.into()))
    }

    /// The tensor that `generator` emits as `part`.
    pub fn from_generator(
        dtype: DType,
        dims: &[usize],
        generator: Arc<dyn TensorGenerator>,
        part: usize,
    ) -> Self {
        Self::new(dtype, dims, Data::Part(generator, part))
    }

    /// The size in bytes of a tensor with `dtype` and `dims`, or `None` on overflow.
    pub fn size_of(dtype: DType, dims: &[usize]) -> Option<usize> {
        // Zeros are skipped so that no part of the product can overflow later.
        let mut sizes = dims.iter().filter(|&&dim| dim != 0);
        let bits = sizes.try_fold(dtype.bits().max(1), |bits, &dim| bits.checked_mul(dim))?;
        i64::try_from(bits).ok()?;
        Some(if dims.contains(&0) || dtype.bits() == 0 { 0 } else { bits.div_ceil(8) })
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// The length of each axis.
    pub fn dims(&self) -> &[usize] {
        &self.0.dims
    }

    /// The length of each axis, as a [`Dim`].
    pub fn shape(&self) -> Vec<Dim> {
        self.dims().iter().map(|&dim| Dim::Fixed(dim as i64)).collect()
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.dims().len()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.dims().iter().product()
    }

    /// Whether the tensor has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The size of the elements in bytes.
    pub fn byte_len(&self) -> usize {
        match self.strings() {
            Some(strings) => strings.iter().map(Bytes::len).sum(),
            None => (self.len() * self.dtype().bits()).div_ceil(8),
        }
    }

    /// Whether the tensor was loaded from the source file rather than created by a pass.
    pub fn is_original(&self) -> bool {
        self.0.extra_fields.is_some()
    }

    pub(crate) fn data(&self) -> &Data {
        &self.0.data
    }

    pub(crate) fn extra_fields(&self) -> Option<&TensorProto> {
        self.0.extra_fields.as_deref()
    }

    /// The elements of a string tensor.
    pub fn strings(&self) -> Option<&[Bytes]> {
        match self.data() {
            Data::Strings(strings) => Some(strings),
            _ => None,
        }
    }

    /// The same elements with the shape `dims`, if the element count matches.
    pub fn reshaped(&self, dims: &[usize]) -> Option<Self> {
        Self::size_of(self.dtype(), dims)?;
        let is_same_count = dims.iter().product::<usize>() == self.len();
        is_same_count.then(|| Self::new(self.dtype(), dims, self.data().clone()))
    }

    /// All elements as little-endian bytes, running the generator if there is one. For a large
    /// weight, [`Tensor::matrix`] needs less memory.
    pub fn bytes(&self) -> Cow<'_, [u8]> {
        if let Data::Stored(stored) = self.data() {
            return Cow::Borrowed(stored.bytes());
        }
        let [buffer] = Self::read_together(std::array::from_ref(self));
        Cow::Owned(buffer)
    }

    /// The same tensor, with its elements computed and held in memory if it is lazy.
    pub fn materialized(&self) -> Self {
        match self.data() {
            Data::Stored(_) | Data::Strings(_) => self.clone(),
            _ => Self::from_bytes(self.dtype(), self.dims(), self.bytes().into_owned()),
        }
    }

    /// The bytes of each tensor. A generator that several of them share runs once.
    pub fn read_together<const N: usize>(tensors: &[Self; N]) -> [Vec<u8>; N] {
        let mut buffers = tensors.each_ref().map(|tensor| vec![0; tensor.byte_len()]);
        let mut remaining: Vec<_> = (tensors.iter().zip(&mut buffers))
            .filter_map(|(tensor, buffer)| Some((tensor.generator()?, buffer)))
            .collect();
        while let Some(generator) = remaining.first().map(|((first, _), _)| first.clone()) {
            let mut parts: Vec<_> =
                remaining.extract_if(.., |((own, _), _)| Arc::ptr_eq(own, &generator)).collect();
            for tile in 0..generator.tile_count() {
                generator.fill(tile, &mut |part, offset, bytes| {
                    for (_, buffer) in parts.iter_mut().filter(|((_, own), _)| *own == part) {
                        buffer[offset..][..bytes.len()].copy_from_slice(bytes);
                    }
                });
            }
        }
        buffers
    }

    /// Releases the tensor's memory-mapped pages from resident memory.
    pub fn release(&self) {
        if let Data::Stored(stored) = self.data() {
            stored.release(0..stored.bytes().len());
        }
    }

    /// The generator of the bytes, and this tensor's part index. `None` for strings.
    pub(crate) fn generator(&self) -> Option<(Arc<dyn TensorGenerator>, usize)> {
        match self.data() {
            Data::Stored(stored) => Some((Arc::new(stored.clone()), 0)),
            Data::Matrix(matrix) => Some((Arc::new(matrix.make_generator(self.dtype())), 0)),
            Data::Part(generator, part) => Some((generator.clone(), *part)),
            Data::Strings(_) => None,
        }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype(), self.dims())?;
        match (self.len() <= 8).then(|| self.to_scalar_values()).flatten() {
            Some(ScalarValues::Ints(ints)) => write!(f, "={ints:?}"),
            Some(ScalarValues::Floats(floats)) => write!(f, "={floats:?}"),
            None => Ok(()),
        }
    }
}
