//! Conversion of symbolic dimensions to `dim_param` strings.

use std::fmt::Write;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Graph, ScopeId};
use crate::dim::{Definition, Dim, Symbol};
use crate::proto::{
    DimensionProto, ElementTypeProto, MapTypeProto, TensorShapeProto, TensorTypeProto, TypeProto,
};
use crate::{TensorType, Type};

/// Assigns each symbol a unique name. ONNX Runtime shares buffers between tensors whose dimensions
/// have equal names, so dimensions that may differ need different names.
pub struct DimNames<'g> {
    graph: &'g Graph,
    names: FxHashMap<Symbol, String>,
    used_names: FxHashSet<String>,
    suffixes: FxHashMap<String, usize>,
}

impl<'g> DimNames<'g> {
    /// Reuses the `dim_param` names that the inputs of `graph` declare.
    pub fn new(graph: &'g Graph) -> Self {
        let main = graph.scope(ScopeId::MAIN);
        let outputs = main.outputs.iter().map(|output| &output.declared);
        let inputs = main.inputs.iter().filter_map(|&id| graph.value(id).declared.as_deref());
        let used_names = inputs.chain(outputs).flat_map(|info| info.dims()).flatten();
        let used_names = used_names.filter_map(|dim| dim.dim_param.clone()).collect();
        let mut this =
            Self { graph, names: Default::default(), used_names, suffixes: Default::default() };
        // The first input to use a name keeps it.
        let mut assigned_names = FxHashSet::default();
        for &input in &main.inputs {
            for dim in graph.value_ref(input).shape().into_iter().flatten() {
                if let Dim::Symbol(symbol) = dim
                    && !this.names.contains_key(&symbol)
                    && let Some(name) = this.declared_name(symbol)
                    && assigned_names.insert(name)
                {
                    this.names.insert(symbol, name.to_owned());
                }
            }
        }
        this
    }

    fn declared_name(&self, symbol: Symbol) -> Option<&'g str> {
        let Definition::Axis(value, axis) = self.graph.sizes().definition(symbol) else {
            return None;
        };
        let value = self.graph.value(*value);
        let is_main_input = value.is_input() && value.scope == ScopeId::MAIN;
        let dims = value.declared.as_ref().filter(|_| is_main_input)?.dims()?;
        let name = dims.get(*axis)?.dim_param.as_deref()?;
        (!name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_')).then_some(name)
    }

    fn get_or_assign_name(&mut self, symbol: Symbol) -> &str {
        if !self.names.contains_key(&symbol) {
            let stem = self.declared_name(symbol).unwrap_or("dim");
            let suffix = self.suffixes.entry(stem.to_owned()).or_default();
            let name = loop {
                *suffix += 1;
                let name = format!("{stem}_{suffix}");
                if self.used_names.insert(name.clone()) {
                    break name;
                }
            };
            self.names.insert(symbol, name);
        }
        &self.names[&symbol]
    }

    /// Formats `dim`, for example as `12*batch` or `past + sequence`.
    pub fn text(&mut self, dim: &Dim) -> String {
        let Dim::Sum(terms) = dim else {
            return match dim {
                Dim::Fixed(size) => size.to_string(),
                Dim::Symbol(symbol) => self.get_or_assign_name(*symbol).to_owned(),
                _ => "?".to_owned(),
            };
        };
        let mut text = String::new();
        for term in terms.iter() {
            text += match (text.is_empty(), term.coefficient < 0) {
                (true, false) => "",
                (true, true) => "-",
                (false, false) => " + ",
                (false, true) => " - ",
            };
            let (magnitude, mut separator) = (term.coefficient.unsigned_abs(), "");
            if magnitude != 1 || term.symbols.is_empty() {
                let _ = write!(text, "{magnitude}");
                separator = "*";
            }
            for &symbol in &term.symbols {
                text += std::mem::replace(&mut separator, "*");
                text += self.get_or_assign_name(symbol);
            }
        }
        text
    }
}

impl Type {
    /// Converts the type to protobuf, with dimension names from `names`.
    pub fn to_proto(&self, names: &mut DimNames) -> TypeProto {
        let mut proto = TypeProto::default();
        let mut boxed = |inner: &Type| Some(Box::new(inner.to_proto(names)));
        match self {
            Self::Unknown => {}
            Self::Sequence(inner) => {
                proto.sequence_type = Some(ElementTypeProto { elem_type: boxed(inner) });
            }
            Self::Optional(inner) => {
                proto.optional_type = Some(ElementTypeProto { elem_type: boxed(inner) });
            }
            Self::Map(key, inner) => {
                let (key_type, value_type) = (Some(*key as i32), boxed(inner));
                proto.map_type = Some(MapTypeProto { key_type, value_type });
            }
            Self::Other(other) => proto = (**other).clone(),
            Self::Tensor(TensorType { dtype, shape, .. }) => {
                let mut dim = |dim: &Dim| DimensionProto {
                    dim_value: dim.fixed(),
                    dim_param: dim.symbols().next().map(|_| names.text(dim)),
                    denotation: None,
                };
                let shape = shape.as_ref().map(|shape| shape.iter().map(&mut dim).collect());
                let shape = shape.map(|dim| TensorShapeProto { dim });
                proto.tensor_type = Some(TensorTypeProto { elem_type: Some(*dtype as i32), shape });
            }
        }
        proto
    }
}
