//! The only changes to a model's inputs, each made on request.

use itertools::Itertools;
use onnxforge_ir::graph::Source;
use onnxforge_ir::proto::{DimensionProto, TensorShapeProto, ValueInfoProto};
use onnxforge_ir::{Error, Graph, Model, Result, ScopeId};

use crate::context::{Context, Pass};
use crate::diagnostics::{Category, RuleKind, SkipReason};

const FREEZE_INPUT: RuleKind = Category::Change.kind("freeze-input", "frozen inputs");
const OVERRIDABLE_INITIALIZER: RuleKind =
    Category::Change.kind("overridable-initializer", "initializer");

/// Fixes input shapes and dimensions, and freezes initializers that are also inputs.
#[derive(Clone, Debug, Default)]
pub struct Interface {
    /// Inputs, each with the shape that it will always have.
    pub shapes: Vec<(String, Vec<i64>)>,
    /// Dimension names, each with its size.
    pub dims: Vec<(String, i64)>,
    /// Turn initializers that callers could override into constants.
    pub freeze_inputs: bool,
}

impl Pass for Interface {
    fn name(&self) -> &str {
        "interface"
    }

    fn run(&self, model: &mut Model, context: &mut Context) -> Result<()> {
        let graph = &mut model.graph;
        for (input, shape) in &self.shapes {
            fix_shape(graph, input, shape)?;
        }
        for (name, size) in &self.dims {
            fix_dim(graph, name, *size)?;
        }
        let mut kept = Vec::new();
        for id in graph.scope(ScopeId::MAIN).inputs.clone() {
            match graph.value(id).source.clone() {
                Source::Input { default: Some(tensor) } if self.freeze_inputs => {
                    graph.set_constant(id, tensor);
                    context.record_changes(FREEZE_INPUT, 1);
                    continue;
                }
                Source::Input { default: Some(_) } => {
                    let reason =
                        "callers may override it as an input; --freeze-inputs makes it constant";
                    let name = graph.value(id).name.clone().unwrap_or_default();
                    context.record_skipped(
                        OVERRIDABLE_INITIALIZER,
                        SkipReason::actionable(reason),
                        name.into(),
                    );
                }
                _ => {}
            }
            kept.push(id);
        }
        graph.scope_mut(ScopeId::MAIN).inputs = kept;
        Ok(())
    }
}

fn fix(dim: &mut DimensionProto, size: i64) {
    (dim.dim_value, dim.dim_param) = (Some(size), None);
}

fn fix_shape(graph: &mut Graph, input: &str, sizes: &[i64]) -> Result<()> {
    let Some(index) = graph.declared_inputs().position(|info| info.name() == input) else {
        let inputs = graph.declared_inputs().map(|info| format!("{:?}", info.name())).join(", ");
        return Err(Error::Usage(format!("there is no input {input:?}; there are {inputs}")));
    };
    let id = graph.scope(ScopeId::MAIN).inputs[index];
    let declared = graph.value_mut(id).declared.as_mut();
    let tensor = declared.and_then(|info| info.r#type.as_mut()?.tensor_type.as_mut());
    let tensor = tensor.ok_or_else(|| Error::Usage(format!("input {input:?} is not a tensor")))?;
    let any = || TensorShapeProto { dim: vec![DimensionProto::default(); sizes.len()] };
    let dims = &mut tensor.shape.get_or_insert_with(any).dim;
    let fits = |(dim, &size): (&DimensionProto, &i64)| {
        size > 0 && (dim.dim_value() <= 0 || dim.dim_value() == size)
    };
    if dims.len() != sizes.len() || !dims.iter().zip(sizes).all(fits) {
        let text = |dim: &DimensionProto| dim.dim_value.map_or("?".into(), |size| size.to_string());
        let (declared, wanted) = (dims.iter().map(text).join("x"), sizes.iter().join("x"));
        return Err(Error::Usage(format!("input {input:?} is {declared}, and cannot be {wanted}")));
    }
    dims.iter_mut().zip(sizes).for_each(|(dim, &size)| fix(dim, size));
    Ok(())
}

fn fix_dim(graph: &mut Graph, name: &str, size: i64) -> Result<()> {
    let dims = graph.declared_inputs().flat_map(|info| info.dims()).flatten();
    let names: Vec<&str> = dims.filter_map(|dim| dim.dim_param.as_deref()).unique().collect();
    if !names.contains(&name) {
        return Err(Error::Usage(format!(
            "no input has a dimension {name:?}; they have {names:?}"
        )));
    }
    if size <= 0 {
        return Err(Error::Usage(format!("dimension {name:?} needs a positive size")));
    }
    let fix_in = |info: &mut ValueInfoProto| {
        let dims = info.dims_mut().into_iter().flatten();
        dims.filter(|dim| dim.dim_param() == name).for_each(|dim| fix(dim, size));
    };
    for id in graph.scope(ScopeId::MAIN).inputs.clone() {
        graph.value_mut(id).declared.as_deref_mut().map(fix_in);
    }
    Ok(())
}

impl Interface {
    /// Outputs follow inputs that have been fixed, where inference proves their size.
    pub(crate) fn update_outputs(&self, graph: &mut Graph) {
        let is_fixed = !self.shapes.is_empty() || !self.dims.is_empty();
        for index in (0..graph.scope(ScopeId::MAIN).outputs.len()).filter(|_| is_fixed) {
            let shape = graph.value_ref(graph.scope(ScopeId::MAIN).outputs[index].value()).shape();
            let declared = graph.scope_mut(ScopeId::MAIN).outputs[index].declared.dims_mut();
            if let Some((declared, shape)) = declared.zip(shape).filter(|(a, b)| a.len() == b.len())
            {
                let sizes = declared
                    .iter_mut()
                    .zip(shape)
                    .filter_map(|(dim, size)| Some((dim, size.fixed()?)));
                sizes.for_each(|(dim, size)| fix(dim, size));
            }
        }
    }
}
