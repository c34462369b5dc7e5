//! An inspection as text for a terminal.

use std::fmt;

use itertools::Itertools;

use super::{Inspection, Port};
use crate::report::format::{ByteSize, Count, Escaped};

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let opsets = self
            .opsets
            .iter()
            .map(|(domain, version)| format!("{} {version}", Escaped(domain)))
            .join(", ");
        writeln!(
            f,
            "{}, {}, IR {}, opsets {opsets}",
            ByteSize(self.bytes),
            Count(self.nodes, "node"),
            self.ir_version
        )?;
        if let Some(options) = &self.optimized_with {
            writeln!(f, "optimized by onnxforge with {}", Escaped(options))?;
        }
        match &self.oldest_onnxruntime {
            Some(release) => writeln!(f, "loads in ONNX Runtime {release} and later")?,
            None => writeln!(f, "too new for ONNX Runtime 1.32")?,
        }
        for (title, ports) in [("inputs", &self.inputs), ("outputs", &self.outputs)] {
            writeln!(f, "\n{title}")?;
            // A decoder has dozens of caches that differ only in their names.
            let is_cache = |port: &Port| {
                self.caches
                    .iter()
                    .any(|cache| cache.input == port.name || cache.output == port.name)
            };
            let groups = ports.iter().enumerate().into_group_map_by(|(index, port)| {
                (&port.ty, &port.shape, (!is_cache(port)).then_some(*index))
            });
            for group in groups.into_values().sorted_by_key(|group| group[0].0) {
                let port = group[0].1;
                let shape = port
                    .shape
                    .as_ref()
                    .map(|shape| format!("[{}]", shape.join(", ")))
                    .unwrap_or_default();
                let more = if group.len() > 1 {
                    format!("  (and {} more like it)", group.len() - 1)
                } else {
                    String::new()
                };
                writeln!(f, "  {}  {}{}{more}", Escaped(&port.name), port.ty, Escaped(&shape))?;
            }
        }
        if !self.caches.is_empty() {
            writeln!(f, "\ncaches ({})", self.caches.len())?;
            for cache in self.caches.iter().take(4) {
                let when = if cache.grows { "" } else { "  (from the first step only)" };
                writeln!(f, "  {} -> {}{when}", Escaped(&cache.output), Escaped(&cache.input))?;
            }
            if self.caches.len() > 4 {
                writeln!(f, "  and more; --json lists all")?;
            }
        }
        let operators =
            self.operators.iter().sorted_by_key(|(_, count)| std::cmp::Reverse(**count));
        writeln!(
            f,
            "\noperators\n  {}",
            operators.map(|(op, count)| format!("{count} {}", Escaped(op))).join(", ")
        )?;
        writeln!(f, "\nbytes by kind")?;
        for (kind, &bytes) in
            self.bytes_by_kind.iter().sorted_by_key(|(_, bytes)| std::cmp::Reverse(**bytes)).take(6)
        {
            writeln!(f, "  {:>10}  {}", ByteSize(bytes), Escaped(kind))?;
        }
        writeln!(f, "\nlargest weights")?;
        self.largest_weights.iter().try_for_each(|weight| {
            writeln!(
                f,
                "  {:>10}  {}  {}{:?}",
                ByteSize(weight.bytes),
                Escaped(&weight.name),
                weight.ty,
                weight.shape
            )
        })
    }
}
