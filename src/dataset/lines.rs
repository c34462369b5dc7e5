//! The lines of a UTF-8 text file, read in bounded memory.

use std::fs::File;
use std::io::{BufReader, Bytes, Read};
use std::iter::Peekable;
use std::path::{Path, PathBuf};

use onnxforge_ir::{DataError, Error, Result};

/// A longer line is split before a space, or else at twice this length.
const MAX_LINE_BYTES: usize = 1 << 16;

pub(crate) struct Line {
    pub text: String,
    /// Whether this is a further part of a long line.
    pub is_continuation: bool,
}

/// Skips byte order marks and blank lines. A line ends in LF, CRLF or CR.
pub(crate) struct Lines {
    path: PathBuf,
    bytes: Peekable<Bytes<BufReader<File>>>,
    is_within_line: bool,
    /// The number of bytes that have been read.
    pub offset: u64,
}

impl Lines {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(Error::io("read", path))?;
        let bytes = BufReader::new(file).bytes().peekable();
        Ok(Self { path: path.to_owned(), bytes, is_within_line: false, offset: 0 })
    }

    /// Reads the whole file, so that an error shows before any slow work. Returns its size.
    pub fn validate(path: &Path) -> Result<u64> {
        let refuse =
            |reason: &str| Err(DataError { path: path.to_owned(), reason: reason.into() }.into());
        if !path.metadata().map_err(Error::io("read", path))?.is_file() {
            return refuse("it is not a regular file");
        }
        let mut lines = Self::open(path)?;
        match lines.try_fold(0, |count, line| line.map(|_| count + 1))? {
            0u64 => refuse("it contains no text"),
            _ => Ok(lines.offset),
        }
    }

    fn read_line(&mut self) -> Result<Line> {
        let (mut line, start) = (Vec::new(), self.offset);
        let is_continuation = std::mem::replace(&mut self.is_within_line, true);
        let is_split_before = |length: usize, byte: u8| {
            let starts_character = byte & 0xC0 != 0x80 || length >= 3 * MAX_LINE_BYTES;
            length >= MAX_LINE_BYTES && byte == b' '
                || length >= 2 * MAX_LINE_BYTES && starts_character
        };
        while let Some(byte) = self
            .bytes
            .next_if(|next| !next.as_ref().is_ok_and(|&byte| is_split_before(line.len(), byte)))
        {
            self.offset += 1;
            match byte.map_err(|error| Error::io("read", &self.path)(error))? {
                b'\n' | b'\r' => {
                    self.is_within_line = false;
                    break;
                }
                byte => line.push(byte),
            }
        }
        // UTF-16 without a byte order mark can be valid UTF-8, but has zero bytes.
        let text = str::from_utf8(&line).map_err(|error| error.valid_up_to());
        let text =
            text.and_then(|text| text.find('\0').map_or(Ok(text), Err)).map_err(|index| {
                let reason = format!(
                    "it is not UTF-8 text: byte {} is {:#04x}; save it with the UTF-8 encoding",
                    start + index as u64,
                    line[index]
                );
                DataError { path: self.path.clone(), reason }
            })?;
        Ok(Line { text: text.trim_start_matches('\u{feff}').to_owned(), is_continuation })
    }
}

impl Iterator for Lines {
    type Item = Result<Line>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            self.bytes.peek()?;
            match self.read_line() {
                Ok(line) if line.text.trim().is_empty() => {}
                result => return Some(result),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Result<Vec<(String, bool)>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        Lines::open(file.path())?
            .map(|line| line.map(|line| (line.text, line.is_continuation)))
            .collect()
    }

    #[test]
    fn line_endings_and_blank_lines_are_normalized() {
        for text in ["a b\n模型", "\u{feff}a b\r\n\r\n \t\r\n模型\r\n", "\ra b\r模型\r"] {
            assert_eq!(
                read(text.as_bytes()).unwrap(),
                [("a b".into(), false), ("模型".into(), false)]
            );
        }
    }

    #[test]
    fn long_line_is_split_between_characters() {
        for text in ["word ".repeat(60_000), "模".repeat(100_000)] {
            let (parts, flags): (Vec<_>, Vec<_>) =
                read(text.as_bytes()).unwrap().into_iter().unzip();
            assert_eq!(parts.concat(), text);
            assert_eq!(flags[..3], [false, true, true]);
        }
    }

    #[test]
    fn other_encodings_are_refused() {
        for bytes in [&b"ok\ncaf\xe9"[..], b"\xff\xfea\0", b"a\0b\0"] {
            assert!(read(bytes).unwrap_err().to_string().contains("not UTF-8"));
        }
    }
}
