//! The nodes whose weights can be quantized, and why the others cannot.

use onnxforge_ir::graph::Source;
use onnxforge_ir::ops::{self, OpTrait};
use onnxforge_ir::{DType, Dim, Graph, Matrix, NodeId, NodeRef, Result, Role, ValueId, ValueRef};
use rustc_hash::FxHashSet;

use super::selection::{Filter, Selection};
use super::sensitive::SensitiveWeights;
use crate::context::Context;
use crate::diagnostics::{Category, RuleKind, SkipReason};
use crate::ops::{ATTENTION, AttentionInputs, LayerInputs};

/// Below this, the nodes around a weight cost more than it saves.
pub(super) const MIN_ELEMENTS: usize = 4096;
/// Beyond about twice this, a sum of 8-bit products could overflow 32 bits.
const MAX_CHANNELS: usize = 1 << 16;

pub(super) const MATMUL: RuleKind =
    Category::Quantization.kind("quantize-matmul", "MatMul or Gemm");
pub(super) const EMBEDDING: RuleKind =
    Category::Quantization.kind("quantize-embedding", "embedding table");
pub(super) const CONV: RuleKind = Category::Quantization.kind("quantize-conv", "Conv");

pub(super) const NOT_FINITE: &str = "its weight holds NaN or infinity";

/// A constant as a `[K, N]` matrix: K channels in, N out. An embedding table has one entry per column.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct WeightKey {
    pub constant: ValueId,
    pub is_transposed: bool,
}

/// A MatMul, Gemm or Gather whose weight can be quantized.
pub(super) struct QuantizationCandidate {
    pub node: NodeId,
    pub key: WeightKey,
    pub matrix: Matrix,
    /// What the weight is multiplied by; a Gather has none.
    pub activation: Option<ValueId>,
}

impl QuantizationCandidate {
    pub fn get_kind(&self) -> RuleKind<'static> {
        if self.activation.is_some() { MATMUL } else { EMBEDDING }
    }
}

/// In execution order. Reports the nodes that are skipped, except the `handled` ones.
pub(super) fn find_candidates(
    graph: &Graph,
    selection: &Selection,
    handled: &FxHashSet<NodeId>,
    context: &mut Context,
) -> Result<Vec<QuantizationCandidate>> {
    let (filter, sensitive) = (selection.filter(graph)?, SensitiveWeights::new(graph));
    let nodes = graph.get_recursive_order().into_iter().map(|id| graph.node_ref(id));
    let mut candidates = Vec::new();
    for node in nodes.filter(|node| node.role == Role::Original && !handled.contains(&node.id)) {
        let (kind, checked) = match () {
            _ if node.has_trait(OpTrait::MatMul) => (MATMUL, check_matmul(node, &filter)),
            _ if is_embedding_gather(node) => (EMBEDDING, check_gather(node, &filter, selection)),
            _ => continue,
        };
        let check_sensitivity = |own: QuantizationCandidate| {
            sensitive
                .get_skip_reason(node, &own.matrix)
                .map_or(Ok(own), |reason| Err(reason.into()))
        };
        match checked.and_then(check_sensitivity) {
            Ok(candidate) => candidates.push(candidate),
            Err(reason) => context.record_skipped(kind, reason, node.label()),
        }
    }
    Ok(candidates)
}

pub(super) fn make_overridable_reason() -> SkipReason {
    SkipReason::actionable("its weight is an input that callers may override; see --freeze-inputs")
        .with_option("--freeze-inputs")
}

/// The value behind any Transposes, float Casts and added axes; whether it is transposed; and the
/// names of the values on the way.
pub(super) fn find_weight_source(mut value: ValueRef<'_>) -> (ValueRef<'_>, bool, Vec<&str>) {
    let (mut is_transposed, mut names) = (false, Vec::new());
    loop {
        names.extend(value.get().name.as_deref());
        let Some((node, input)) = value.producer().and_then(|node| Some((node, node.input(0)?)))
        else {
            break;
        };
        match node.op() {
            "Transpose" if ops::permutation(node).is_some_and(|perm| perm == [1, 0]) => {
                is_transposed ^= true
            }
            "Cast" if input.dtype().is_float() && value.dtype().is_float() => {}
            "Identity" => {}
            _ if node.has_trait(OpTrait::Reshape)
                && input.rank() == Some(2)
                && get_matrix_dims(value) == input.shape() => {}
            _ => break,
        }
        value = input;
    }
    (value, is_transposed, names)
}

/// The last two sizes, if all before them are 1.
pub(super) fn get_matrix_dims(value: ValueRef) -> Option<Vec<Dim>> {
    let shape = value.shape()?;
    let (leading, matrix) = shape.split_at(shape.len().checked_sub(2)?);
    leading.iter().all(|size| *size == 1).then(|| matrix.to_vec())
}

fn check_weight(
    node: NodeRef,
    operand: ValueRef,
    is_transposed: bool,
    filter: &Filter,
) -> Result<QuantizationCandidate, SkipReason> {
    let (source, is_source_transposed, names) = find_weight_source(operand);
    let tensor = match (&source.get().source, source.constant()) {
        (_, Some(tensor)) => tensor,
        (Source::Input { default: Some(_) }, _) => Err(make_overridable_reason())?,
        (Source::Sparse(_), _) => Err("its weight is sparse")?,
        _ if is_dequantized(source, 8) => Err("it is already quantized")?,
        _ => Err("its second input is not a constant")?,
    };
    filter.get_skip_reason(node, &names).map_or(Ok(()), Err)?;
    if tensor.len() < MIN_ELEMENTS {
        Err(format!("its weight has fewer than {MIN_ELEMENTS} elements"))?;
    }
    if !matches!(operand.dtype(), DType::F32 | DType::F16 | DType::BF16)
        || tensor.dtype() == DType::F64
    {
        Err(format!("its weight is {}", tensor.dtype().max(operand.dtype())))?;
    }
    get_matrix_dims(source).ok_or("its weight is not a matrix")?;
    let stored =
        tensor.reshaped(&tensor.dims()[tensor.rank() - 2..]).and_then(|tensor| tensor.matrix());
    let key =
        WeightKey { constant: source.id, is_transposed: is_transposed != is_source_transposed };
    let matrix = stored
        .and_then(|matrix| if key.is_transposed { matrix.transposed() } else { Some(matrix) })
        .ok_or("its weight is computed from others in a way that cannot be streamed")?;
    if matrix.rows() > MAX_CHANNELS {
        Err(format!("its inner size is above {MAX_CHANNELS}, so its sums could overflow"))?;
    }
    Ok(QuantizationCandidate { node: node.id, key, matrix, activation: None })
}

fn is_dequantized(value: ValueRef, depth: usize) -> bool {
    match (value.constant(), value.producer()) {
        (Some(tensor), _) => tensor.dtype().bits() <= 8,
        (_, Some(node)) if depth > 0 => {
            node.inputs().take(2).any(|input| is_dequantized(input, depth - 1))
        }
        _ => false,
    }
}

fn check_matmul(node: NodeRef, filter: &Filter) -> Result<QuantizationCandidate, SkipReason> {
    let LayerInputs { x, weight, .. } = LayerInputs::of(node);
    let (x, weight) = x.zip(weight).ok_or("it lacks an input")?;
    let candidate = check_weight(node, weight, node.flag("transB"), filter)?;
    if weight.rank() > x.rank().max(Some(2)) {
        Err("its weight has more axes than its input")?;
    }
    let inner_size = x.dim(if node.flag("transA") { -2 } else { -1 }).and_then(|size| size.fixed());
    if inner_size.is_some_and(|size| size != candidate.matrix.rows() as i64) {
        Err("its input and its weight differ in their inner size, so it cannot run")?;
    }
    Ok(QuantizationCandidate { activation: Some(x.id), ..candidate })
}

pub(super) fn is_embedding_gather(node: NodeRef) -> bool {
    node.input(0).filter(|_| node.is("Gather")).is_some_and(|table| {
        find_weight_source(table).0.constant().is_some_and(|tensor| tensor.len() >= MIN_ELEMENTS)
            && table.dtype().is_float()
            && table.rank() == Some(2)
            && matches!(node.int("axis"), None | Some(0 | -2))
    })
}

fn check_gather(
    node: NodeRef,
    filter: &Filter,
    selection: &Selection,
) -> Result<QuantizationCandidate, SkipReason> {
    const MIN_WIDTH: usize = 16;
    let (table, entries) = node.input(0).zip(node.output(0)).ok_or("it lacks an input")?;
    let candidate = check_weight(node, table, true, filter)?;
    match () {
        _ if selection.keep_embeddings => {
            Err(SkipReason::from("--keep-embeddings is set")
                .with_option("removing --keep-embeddings"))?
        }
        _ if candidate.matrix.rows() < MIN_WIDTH => {
            Err(format!("its entries have fewer than {MIN_WIDTH} elements"))?
        }
        _ if is_position_encoding(entries, 6) => {
            Err("it holds angles or biases for attention, which need their precision")?
        }
        _ => Ok(candidate),
    }
}

fn is_position_encoding(value: ValueRef, depth: usize) -> bool {
    value.consumers().take(4).any(|consumer| match consumer.op() {
        "RotaryEmbedding" => consumer.input(0) != Some(value),
        ATTENTION => AttentionInputs::of(consumer).bias == Some(value),
        _ if consumer.has_trait(OpTrait::DataMovement) || consumer.is("Cast") => {
            depth > 0 && consumer.outputs().any(|output| is_position_encoding(output, depth - 1))
        }
        _ => false,
    })
}
