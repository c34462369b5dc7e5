//! Writing to standard output and standard error.

use std::fmt::{Display, Write as _};
use std::io::{self, Write};
use std::path::Path;

use onnxforge_ir::{Error, Result};
use serde::Serialize;

use crate::report::format::Escaped;

pub(super) fn print_error(error: &dyn Display) {
    // A failure to write to standard error cannot be reported anywhere.
    let _ = writeln!(io::stderr(), "error: {}", Escaped(error));
}

/// A pipe that its reader has closed, as `head` does, is not an error.
pub(super) fn print_text(text: impl Display) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.to_string().as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.map_err(Error::io("write to", Path::new("standard output"))),
    }
}

/// Also escapes the characters that JSON allows but a terminal interprets, such as U+009B.
pub(super) fn format_json(data: &impl Serialize) -> String {
    let json = serde_json::to_string_pretty(data).expect("reports have string keys");
    let mut escaped = String::with_capacity(json.len() + 1);
    for character in json.chars().chain(['\n']) {
        if character < '\x7f' || character.escape_debug().len() == 1 {
            escaped.push(character);
        } else {
            for unit in character.encode_utf16(&mut [0; 2]) {
                let _ = write!(escaped, "\\u{unit:04x}");
            }
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::format_json;

    #[test]
    fn json_escapes_control_and_format_characters() {
        let name = "模型\u{7f}\u{9b}\u{202e}\u{e0001}";
        let json = format_json(&name);
        assert_eq!(json, "\"模型\\u007f\\u009b\\u202e\\udb40\\udc01\"\n");
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), name);
    }
}
