//! A text form of graphs, for dumps and snapshot tests.

use std::fmt::Write;

use itertools::Itertools;
use onnxforge_ir::graph::DimNames;
use onnxforge_ir::{Attr, Graph, NodeRef, ScopeId, Tensor, ValueId};
use rustc_hash::FxHashMap;

/// Longer constants are shown by their type and shape.
const MAX_SHOWN_ELEMENTS: usize = 8;

/// One line for each input, node and output, in execution order.
pub(crate) fn format_graph(graph: &Graph) -> String {
    let mut printer = Printer {
        graph,
        dim_names: DimNames::new(graph),
        numbers: FxHashMap::default(),
        text: String::new(),
    };
    printer.print_scope(ScopeId::MAIN, "");
    printer.text
}

struct Printer<'g> {
    graph: &'g Graph,
    dim_names: DimNames<'g>,
    /// Of the values that have no name, in order of appearance.
    numbers: FxHashMap<ValueId, usize>,
    text: String,
}

impl Printer<'_> {
    fn print_scope(&mut self, scope: ScopeId, indent: &str) {
        let graph = self.graph;
        for &input in &graph.scope(scope).inputs {
            let definition = self.format_definition(input);
            _ = writeln!(self.text, "{indent}input {definition}");
        }
        for node in graph.order(scope) {
            self.print_node(graph.node_ref(node), indent);
        }
        let outputs =
            graph.scope(scope).outputs.iter().map(|own| self.format_use(own.value())).join(", ");
        _ = writeln!(self.text, "{indent}output {outputs}");
    }

    fn print_node(&mut self, node: NodeRef, indent: &str) {
        let inputs = node
            .input_ids()
            .iter()
            .map(|id| id.map_or("_".into(), |id| self.format_use(id)))
            .join(", ");
        let outputs = node
            .output_ids()
            .iter()
            .map(|id| id.map_or("_".into(), |id| self.format_definition(id)))
            .join(", ");
        let attributes = node.attributes.iter().filter_map(|attribute| {
            Some(format!(
                "{}={}",
                attribute.name.escape_debug(),
                format_attribute(&attribute.value)?
            ))
        });
        let attributes = Some(attributes.collect_vec()).filter(|all| !all.is_empty());
        let attributes = attributes.map(|all| format!("<{}>", all.join(", "))).unwrap_or_default();
        _ = writeln!(
            self.text,
            "{indent}{outputs} = {}{attributes}({inputs})",
            node.op().escape_debug()
        );
        for scope in node.subgraphs() {
            _ = writeln!(self.text, "{indent}{{");
            self.print_scope(scope, &format!("{indent}  "));
            _ = writeln!(self.text, "{indent}}}");
        }
    }

    fn format_name(&mut self, id: ValueId) -> String {
        let next_number = self.numbers.len();
        match &self.graph.value(id).name {
            Some(name) => name.escape_debug().to_string(),
            None => format!("%{}", self.numbers.entry(id).or_insert(next_number)),
        }
    }

    fn format_definition(&mut self, id: ValueId) -> String {
        let value = self.graph.value_ref(id);
        let dims =
            value.shape().map(|shape| shape.iter().map(|dim| self.dim_names.text(dim)).join(","));
        let dims = dims.map(|dims| format!("[{dims}]")).unwrap_or_default();
        format!("{}: {}{dims}", self.format_name(id), value.dtype())
    }

    fn format_use(&mut self, id: ValueId) -> String {
        let value = self.graph.value_ref(id);
        match value.constant().filter(|_| value.producer().is_none()) {
            Some(tensor) => format_tensor(tensor),
            None => self.format_name(id),
        }
    }
}

fn format_tensor(tensor: &Tensor) -> String {
    let shown = Some(tensor).filter(|tensor| tensor.len() <= MAX_SHOWN_ELEMENTS);
    let elements = shown.and_then(|tensor| match tensor.ints() {
        Some(ints) => Some(ints.iter().join(",")),
        None => Some(tensor.floats()?.iter().map(|&x| format!("{:?}", x as f32)).join(",")),
    });
    let elements = elements.map(|elements| format!("{{{elements}}}")).unwrap_or_default();
    format!("{}[{}]{elements}", tensor.dtype(), tensor.dims().iter().join(","))
}

/// `None` for subgraphs, which follow their node.
fn format_attribute(value: &Attr) -> Option<String> {
    Some(match value {
        Attr::Int(int) => int.to_string(),
        Attr::Float(float) => format!("{float:?}"),
        Attr::String(bytes) => format!("{:?}", String::from_utf8_lossy(bytes)),
        Attr::Tensor(tensor) => format_tensor(tensor),
        Attr::Ints(ints) => format!("[{}]", ints.iter().join(",")),
        Attr::Floats(floats) => format!("{floats:?}"),
        Attr::Strings(_) | Attr::Other(_) => "…".into(),
        Attr::Graph(_) | Attr::Graphs(_) => return None,
    })
}
