//! The memory of a sequence's constants and variables.

use std::ops::Range;

use memmap2::MmapMut;

use crate::error::{Error, Result, bail};
use crate::runtime::ElementType;
use crate::runtime::operators::Element;
use crate::scratch::LINE;
use crate::{Shape, Tensor};

const LINE_SIZE: usize = LINE * size_of::<f32>();

pub(super) struct ValueView<'a> {
    element_type: ElementType,
    pub shape: &'a [usize],
    pub bytes: &'a [u8],
}

impl<'a> ValueView<'a> {
    pub fn to_tensor<T: Element>(&self) -> Result<Tensor<'a, T>> {
        match bytemuck::try_cast_slice(self.bytes) {
            Ok(data) if self.element_type == T::TYPE => Tensor::new(self.shape, data),
            _ => bail!("a tensor has type {:?}, expected {:?}", self.element_type, T::TYPE),
        }
    }
}

/// Tensors side by side in one mapping. A step reads all of them, which huge pages make cheaper.
pub(super) struct Constants {
    memory: MmapMut,
    entries: Vec<(ElementType, Shape, Range<usize>)>,
}

impl Constants {
    /// Has room for tensors of these sizes in bytes.
    pub fn new(sizes: impl Iterator<Item = usize>) -> Result<Self> {
        let size = sizes.map(|size| size.next_multiple_of(LINE_SIZE)).sum();
        let memory = MmapMut::map_anon(size)
            .map_err(|error| Error(format!("cannot allocate {size} bytes: {error}")))?;
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        Ok(Self { memory, entries: Vec::new() })
    }

    /// Returns the tensor's index.
    pub fn push(
        &mut self,
        element_type: ElementType,
        shape: &[usize],
        bytes: &[u8],
    ) -> Result<usize> {
        let start =
            self.entries.last().map_or(0, |(.., range)| range.end.next_multiple_of(LINE_SIZE));
        let range = start..start + bytes.len();
        let Some(target) = self.memory.get_mut(range.clone()) else {
            bail!("there is no room for a constant of {} bytes", bytes.len());
        };
        target.copy_from_slice(bytes);
        self.entries.push((element_type, shape.into(), range));
        Ok(self.entries.len() - 1)
    }

    pub fn get(&self, index: usize) -> Option<ValueView<'_>> {
        let (element_type, shape, range) = self.entries.get(index)?;
        Some(ValueView { element_type: *element_type, shape, bytes: &self.memory[range.clone()] })
    }
}

/// Memory that starts at a cache line, so that threads which write whole lines share none.
#[derive(Default)]
pub(super) struct Buffer {
    memory: Vec<f32>,
    /// In bytes.
    size: usize,
}

impl Buffer {
    /// Growing discards the contents. New memory is not resident until it is written.
    pub fn resize(&mut self, size: usize) -> Result<()> {
        let length = size.div_ceil(size_of::<f32>()) + LINE;
        if self.memory.len() < length {
            self.memory = bytemuck::allocation::try_zeroed_vec(length)
                .map_err(|()| Error(format!("cannot allocate {size} bytes")))?;
        }
        self.size = size;
        Ok(())
    }

    fn get_offset(&self) -> usize {
        self.memory.as_ptr().align_offset(LINE_SIZE).min(self.memory.len())
    }

    fn get_bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.memory[self.get_offset()..])[..self.size]
    }

    pub fn get_bytes_mut(&mut self) -> &mut [u8] {
        let offset = self.get_offset();
        &mut bytemuck::cast_slice_mut(&mut self.memory[offset..])[..self.size]
    }
}

pub(super) struct Variable {
    pub element_type: ElementType,
    pub shape: Shape,
    pub buffer: Buffer,
}

impl Default for Variable {
    fn default() -> Self {
        Self { element_type: f32::TYPE, shape: Shape::from([0]), buffer: Buffer::default() }
    }
}

impl Variable {
    pub fn assign(
        &mut self,
        element_type: ElementType,
        shape: &[usize],
        bytes: &[u8],
    ) -> Result<()> {
        self.buffer.resize(bytes.len())?;
        self.buffer.get_bytes_mut().copy_from_slice(bytes);
        (self.element_type, self.shape) = (element_type, shape.into());
        Ok(())
    }

    pub fn view(&self) -> ValueView<'_> {
        ValueView {
            element_type: self.element_type,
            shape: &self.shape,
            bytes: self.buffer.get_bytes(),
        }
    }
}
