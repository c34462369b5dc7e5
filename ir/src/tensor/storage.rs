//! Bytes in a mapped file or in memory.
#![allow(unsafe_code)]

use std::fs::{self, File, Metadata};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use memmap2::Mmap;

use super::{Emit, TensorGenerator};
use crate::{Error, FileError, Result};

pub(crate) struct MappedFile {
    pub path: PathBuf,
    map: Mmap,
    version: (u64, Option<SystemTime>),
}

fn get_file_version(metadata: &Metadata) -> (u64, Option<SystemTime>) {
    (metadata.len(), metadata.modified().ok())
}

impl MappedFile {
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        let open = || {
            // Checked first, since opening a pipe would block.
            let metadata = fs::metadata(path)?;
            if !metadata.is_file() {
                return Err(std::io::Error::other("not a regular file"));
            }
            // SAFETY: the map is never written. Another process could change the file beneath it,
            // so `check_unchanged` runs before weights are read and before an output is kept.
            let map = unsafe { Mmap::map(&File::open(path)?)? };
            Ok(Self { path: std::path::absolute(path)?, map, version: get_file_version(&metadata) })
        };
        open().map(Arc::new).map_err(Error::io("read", path))
    }

    pub fn bytes(self: &Arc<Self>) -> Bytes {
        struct Owner(Arc<MappedFile>);
        impl AsRef<[u8]> for Owner {
            fn as_ref(&self) -> &[u8] {
                &self.0.map
            }
        }
        Bytes::from_owner(Owner(self.clone()))
    }

    pub fn len(&self) -> usize {
        self.map.len()
    }

    pub fn check_unchanged(&self) -> Result<()> {
        match fs::metadata(&self.path) {
            Ok(metadata) if get_file_version(&metadata) != self.version => {
                Err(FileError::Changed(self.path.clone()).into())
            }
            // A deleted file stays readable through its map.
            _ => Ok(()),
        }
    }

    /// Releases the pages of `part` from resident memory; they stay in the page cache.
    #[cfg(unix)]
    pub fn release(&self, part: &[u8]) {
        // Reading one byte may map a whole huge page.
        const HUGE_PAGE: usize = 2 << 20;
        let Some(offset) = (part.as_ptr() as usize).checked_sub(self.map.as_ptr() as usize) else {
            return;
        };
        let start = offset / HUGE_PAGE * HUGE_PAGE;
        let end = (offset + part.len()).next_multiple_of(HUGE_PAGE).min(self.map.len());
        if start < end {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: a read-only map of a file has no private changes to lose; a later read finds
            // the same bytes again. Failure costs only memory.
            let _ = unsafe { self.map.unchecked_advise_range(advice, start, end - start) };
        }
    }

    /// Other systems have no such advice, and reclaim mapped pages under memory pressure.
    #[cfg(not(unix))]
    pub fn release(&self, _part: &[u8]) {}
}

#[derive(Clone)]
pub(crate) struct Stored {
    bytes: Bytes,
    file: Option<Arc<MappedFile>>,
}

impl Stored {
    pub fn owned(bytes: Bytes) -> Self {
        Self { bytes, file: None }
    }

    pub fn new(bytes: Bytes, file: Option<&Arc<MappedFile>>) -> Self {
        Self { bytes, file: file.cloned() }
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    pub fn release(&self, range: Range<usize>) {
        if let Some(file) = &self.file {
            file.release(&self.bytes[range]);
        }
    }

    pub fn tile(&self, tile: usize) -> Range<usize> {
        tile * COPY_TILE..((tile + 1) * COPY_TILE).min(self.bytes.len())
    }
}

const COPY_TILE: usize = 8 << 20;

impl TensorGenerator for Stored {
    fn tile_count(&self) -> usize {
        self.bytes.len().div_ceil(COPY_TILE)
    }

    fn fill(&self, tile: usize, emit: &mut Emit) {
        let range = self.tile(tile);
        // Writes are serialized, so fault the pages in while another thread is writing.
        std::hint::black_box(
            self.bytes[range.clone()]
                .iter()
                .step_by(4096)
                .fold(0, |combined, byte| combined | byte),
        );
        emit(0, range.start, &self.bytes[range.clone()]);
        self.release(range);
    }
}
