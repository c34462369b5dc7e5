//! Reads an `AttributeProto`, including any subgraphs.

use super::graph::GraphReader;
use crate::graph::Attribute;
use crate::proto::{AttributeProto, GraphProto};
use crate::write::attribute_kind as kind;
use crate::{Attr, Result, ScopeId};

impl GraphReader<'_> {
    pub(super) fn read_attribute(
        &mut self,
        scope: ScopeId,
        mut proto: AttributeProto,
    ) -> Result<Attribute> {
        let (name, doc_string) = (proto.name().into(), proto.doc_string.take());
        let mut subgraph = |graph: GraphProto| {
            let inner = self.graph.add_scope(scope);
            self.read(inner, graph).map(|()| inner)
        };
        let value = match proto.r#type() {
            kind::FLOAT => Attr::Float(proto.f()),
            kind::INT => Attr::Int(proto.i()),
            kind::STRING => Attr::String(proto.s().to_vec().into()),
            kind::FLOATS => Attr::Floats(proto.floats),
            kind::INTS => Attr::Ints(proto.ints),
            kind::STRINGS => Attr::Strings(proto.strings),
            kind::GRAPH => Attr::Graph(subgraph(*proto.g.unwrap_or_default())?),
            kind::GRAPHS => {
                Attr::Graphs(proto.graphs.into_iter().map(subgraph).collect::<Result<_>>()?)
            }
            kind::TENSOR => Attr::Tensor(self.tensors.read(*proto.t.unwrap_or_default())?),
            _ => {
                self.tensors.embed_in_attribute(&mut proto)?;
                Attr::Other(Box::new(proto))
            }
        };
        Ok(Attribute { name, value, doc_string })
    }
}
