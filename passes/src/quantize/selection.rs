//! The user's choice of weights to quantize.

use globset::{GlobBuilder, GlobMatcher};
use onnxforge_ir::{Error, Graph, NodeRef, Result};
use rustc_hash::FxHashSet;

use crate::diagnostics::SkipReason;

/// Which weights to quantize. Patterns are globs on the names of nodes, of their outputs and of
/// their weights, as the user's own file has them.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// If there are any, only what matches one is quantized.
    pub include: Vec<String>,
    /// Whatever matches one of these stays in float.
    pub exclude: Vec<String>,
    /// The exact names of the weights or nodes that an error budget keeps in float.
    pub kept_in_float: FxHashSet<String>,
    /// Leave embedding tables in float.
    pub keep_embeddings: bool,
    /// Also quantize the weights of convolutions and recurrent layers.
    pub all_weights: bool,
}

pub(super) struct Filter {
    include: Vec<Pattern>,
    exclude: Vec<Pattern>,
    kept_in_float: FxHashSet<String>,
}

/// A name may hold brackets, so a pattern also matches its own text.
struct Pattern(String, Option<GlobMatcher>);

impl Pattern {
    fn new(text: &str) -> Self {
        Self(
            text.to_owned(),
            GlobBuilder::new(text).build().map(|glob| glob.compile_matcher()).ok(),
        )
    }

    fn matches_in(&self, graph: &Graph) -> bool {
        let nodes = graph.nodes().flat_map(|node| node.get().known_names());
        nodes
            .chain(graph.values().filter_map(|value| value.get().name.as_ref()))
            .any(|name| self.matches(name))
    }

    fn matches(&self, name: &str) -> bool {
        self.0 == name || self.1.as_ref().is_some_and(|glob| glob.is_match(name))
    }
}

impl Selection {
    /// Whether a pattern matches any name in the model.
    pub fn matches_any(pattern: &str, model: &onnxforge_ir::Model) -> bool {
        Pattern::new(pattern).matches_in(&model.graph)
    }

    pub(super) fn filter(&self, graph: &Graph) -> Result<Filter> {
        let compile = |text: &String| {
            let unmatched =
                || Error::Usage(format!("the pattern {text:?} matches no node or weight"));
            Some(Pattern::new(text))
                .filter(|pattern| pattern.matches_in(graph))
                .ok_or_else(unmatched)
        };
        let compile_all =
            |patterns: &[String]| patterns.iter().map(compile).collect::<Result<Vec<_>>>();
        Ok(Filter {
            include: compile_all(&self.include)?,
            exclude: compile_all(&self.exclude)?,
            kept_in_float: self.kept_in_float.clone(),
        })
    }
}

impl Filter {
    /// Why a node is left alone, if it is. `weight_names` are those that its weight has beside the
    /// input's own.
    pub fn get_skip_reason(&self, node: NodeRef, weight_names: &[&str]) -> Option<SkipReason> {
        if self.include.is_empty() && self.exclude.is_empty() && self.kept_in_float.is_empty() {
            return None;
        }
        let weights = node.inputs().filter(|input| input.constant().is_some());
        let values = node.outputs().chain(weights).filter_map(|value| value.get().name.as_ref());
        let node_names = node.get().known_names().chain(values).map(|name| name.as_str());
        let names: &Vec<&str> = &node_names.chain(weight_names.iter().copied()).collect();
        let matches_any = |patterns: &[Pattern]| {
            itertools::iproduct!(patterns, names).any(|(pattern, name)| pattern.matches(name))
        };
        let make_reason =
            |text: &'static str, option| Some(SkipReason::from(text).with_option(option));
        match () {
            _ if matches_any(&self.exclude) => make_reason("it is excluded", "removing --exclude"),
            _ if !self.include.is_empty() && !matches_any(&self.include) => {
                make_reason("it is not included", "a wider --include")
            }
            _ if names.iter().any(|name| self.kept_in_float.contains(*name)) => {
                make_reason("--max-error chose to keep its weight in float", "a larger --max-error")
            }
            _ => None,
        }
    }
}
