//! `Display` adapters that all reports share.

use std::fmt::{self, Display, Write};

/// Text from a model or a file name, with the characters that a terminal interprets escaped.
pub(crate) struct Escaped<T>(pub T);

impl<T: Display> Display for Escaped<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.to_string().chars().try_for_each(|c| match c {
            '"' | '\'' | '\\' => f.write_char(c),
            _ => c.escape_debug().fmt(f),
        })
    }
}

/// A size in B, kB or MB.
pub(crate) struct ByteSize(pub u64);

impl Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match self.0 {
            ..1_000 => format!("{} B", self.0),
            1_000..1_000_000 => format!("{:.1} kB", self.0 as f64 / 1e3),
            _ => format!("{:.2} MB", self.0 as f64 / 1e6),
        })
    }
}

/// A count with a noun whose plural ends in `s`: "1 graph", "2 graphs".
pub(crate) struct Count(pub usize, pub &'static str);

impl Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}{}", self.0, self.1, if self.0 == 1 { "" } else { "s" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_terminal_control_characters() {
        assert_eq!(Escaped("a\u{1b}[0m\n\"é\"").to_string(), "a\\u{1b}[0m\\n\"é\"");
    }

    #[test]
    fn count_pluralizes_noun() {
        assert_eq!([0, 1].map(|n| Count(n, "graph").to_string()), ["0 graphs", "1 graph"]);
    }
}
