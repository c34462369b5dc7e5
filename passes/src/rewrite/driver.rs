//! The worklist driver.

use std::cell::Cell;

use onnxforge_ir::{Error, Graph, Model, Result};
use rustc_hash::FxHashMap;

use super::commit::commit;
use super::rule::{Rule, Site};
use crate::context::{Context, Pass};

impl Pass for Rule<'_> {
    fn name(&self) -> &str {
        self.kind.id
    }

    fn run(&self, model: &mut Model, context: &mut Context) -> Result<()> {
        apply(&[*self], model, context)
    }
}

/// Tries the rules on every node, in order, until none applies. New nodes are tried at once, so a
/// sweep follows a chain of rewrites to its end, and few sweeps are needed.
pub fn apply(rules: &[Rule], model: &mut Model, context: &mut Context) -> Result<()> {
    let graph = &mut model.graph;
    let mut by_root = FxHashMap::<&str, Vec<&Rule>>::default();
    for rule in rules {
        rule.roots.split_whitespace().for_each(|root| by_root.entry(root).or_default().push(rule));
    }
    let general: Vec<&Rule> = rules.iter().filter(|rule| rule.roots.is_empty()).collect();
    // A pass that runs again finds its skipped nodes anew.
    context
        .diagnostics
        .skipped
        .retain(|skipped| rules.iter().all(|rule| rule.kind.id != skipped.rule));
    let is_root_candidate = Graph::make_op_filter(by_root.keys().copied());
    let is_tried = |graph: &Graph, id| {
        if general.is_empty() { is_root_candidate(graph, id) } else { graph.contains(id) }
    };
    if !graph.node_ids().any(|id| is_tried(graph, id)) {
        return Ok(());
    }
    // Rules that undo each other would never end.
    let mut budget = 1000 + 100 * graph.node_ids().count();
    loop {
        let (revision, mut refusals) = (graph.revision(), Vec::new());
        let mut pending = graph.get_recursive_order();
        pending.reverse();
        while let Some(id) = pending.pop() {
            if context.is_rewrite_limit_reached() {
                return Ok(());
            }
            if !is_tried(graph, id) {
                continue;
            }
            let specific = by_root.get(graph.node(id).op()).into_iter().flatten();
            for rule in specific.chain(&general) {
                let site = Site {
                    node: graph.node_ref(id),
                    config: context.config,
                    refusal: Cell::new(None),
                };
                let Some(patch) = (rule.rewrite)(&site) else {
                    refusals.extend(site.refusal.take().map(|reason| (rule.kind, reason, id)));
                    continue;
                };
                match commit(graph, patch) {
                    Err(reason) => refusals.push((rule.kind, reason.into(), id)),
                    Ok(added) => {
                        let make_divergence_error = || {
                            Error::Usage(format!("rule {:?} never stops applying", rule.kind.id))
                        };
                        budget = budget.checked_sub(1).ok_or_else(make_divergence_error)?;
                        context.record_changes(rule.kind, 1);
                        pending.extend(added.into_iter().rev());
                        break;
                    }
                }
            }
        }
        if graph.revision() == revision {
            for (kind, reason, id) in refusals {
                context.record_skipped(kind, reason, graph.node_ref(id).label());
            }
            return Ok(());
        }
    }
}
