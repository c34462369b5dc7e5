//! The user's files: what a directory contains, and which files a run may replace.

pub(crate) mod config;
mod copy;
mod listing;
pub(crate) mod names;
mod overwrite;
mod provenance;

use std::path::Path;

pub(crate) use copy::{copy_file, prepare_destination};
pub(crate) use listing::{DirectoryListing, list_visible_files};
pub(crate) use overwrite::{OutputName, OverwritePolicy};

/// Compares without regard to letter case.
pub(crate) fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|actual| actual.eq_ignore_ascii_case(extension))
}

/// Includes the `._NAME` files that macOS adds to archives and network drives.
pub(crate) fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}
