//! Upper bounds on |x| that hold for every input of the model.
//!
//! Float inputs are unbounded. Bounds start at constants, embedding tables and normalizations. They
//! say nothing about NaN.

use itertools::{Itertools, izip};
use onnxforge_ir::ops::OpTrait::*;
use onnxforge_ir::ops::fused::ATTENTION;
use onnxforge_ir::{Dim, Matrix, NodeRef, Tensor, ValueId, ValueRef, ops};
use rustc_hash::FxHashMap;

use super::constants::get_norm_parameters;
use crate::numerics::{RowStatistics, get_output_bound};

/// Limits the recursion. A caller that asks in topological order never reaches it.
const MAX_DEPTH: usize = 64;
/// Larger constants are streamed as matrices.
const MAX_COPIED_ELEMENTS: usize = 1 << 16;

/// Caches the bound of each value, since that of a MatMul reads its whole weight.
#[derive(Default)]
pub(crate) struct MagnitudeBounds {
    bounds: FxHashMap<ValueId, f64>,
    depth: usize,
}

impl MagnitudeBounds {
    /// Infinite if no bound is proven.
    pub fn get(&mut self, value: ValueRef) -> f64 {
        if let Some(&bound) = self.bounds.get(&value.id) {
            return bound;
        }
        self.depth += 1;
        let bound = (self.depth <= MAX_DEPTH).then(|| self.compute(value)).flatten();
        self.depth -= 1;
        let bound = bound.filter(|bound| !bound.is_nan()).unwrap_or(f64::INFINITY);
        self.bounds.insert(value.id, bound);
        bound
    }

    fn get_input(&mut self, node: NodeRef, index: usize) -> f64 {
        node.input(index).map_or(0.0, |input| self.get(input))
    }

    fn compute(&mut self, value: ValueRef) -> Option<f64> {
        if let Some(constant) = value.constant() {
            return get_constant_bound(constant);
        }
        if let Some((low, high)) = value.dtype().integer_range() {
            return Some(high.max(-low) as f64);
        }
        let node = value.producer()?;
        let data_inputs = node.inputs().filter(|input| input.dtype() == value.dtype());
        if node.has_trait(Selection) {
            return data_inputs.map(|input| self.get(input)).reduce(f64::max);
        }
        if node.has_trait(Sum) || node.is("Sub") {
            return Some(data_inputs.map(|input| self.get(input)).sum());
        }
        if [DataMovement, Pooling, Contracting].into_iter().any(|class| node.has_trait(class)) {
            return Some(self.get_input(node, 0));
        }
        if node.has_trait(Saturating) {
            return Some(1.0);
        }
        if let Some(count) = get_normalized_count(value) {
            let [gamma, beta] = match node.has_trait(Normalization) {
                true => [1, 2].map(|index| self.get_input(node, index)),
                false => [1.0, 0.0],
            };
            return Some(count.sqrt() * gamma + beta);
        }
        Some(match node.op() {
            "Softmax" => 1.0,
            "Cast" => self.get_input(node, 0),
            "LeakyRelu" => {
                self.get_input(node, 0)
                    * f64::from(node.float("alpha").unwrap_or(0.0).abs().max(1.0))
            }
            "Mul" => self.get_input(node, 0) * self.get_input(node, 1),
            "Div" => self.get_input(node, 0) / node.input(1)?.scalar()?.abs(),
            "RotaryEmbedding" => {
                let tables = self.get_input(node, 1) + self.get_input(node, 2);
                self.get_input(node, 0) * tables.max(1.0)
            }
            "MatMul" => self.compute_matmul(node)?,
            "Gemm" => {
                let factor = |name| f64::from(node.float(name).unwrap_or(1.0).abs());
                factor("alpha") * self.compute_matmul(node)?
                    + factor("beta") * self.get_input(node, 2)
            }
            "Conv" => {
                let input = Some(self.get_input(node, 0)).filter(|bound| bound.is_finite())?;
                let filters = RowStatistics::of(&node.input(1)?.constant()?.matrix()?)?.rows;
                let max_l1_norm =
                    filters.iter().map(|filter| filter.magnitudes).reduce(f64::max)?;
                input * max_l1_norm + self.get_input(node, 2)
            }
            // Each result is a weighted mean of values; a present output joins new and past ones.
            ATTENTION => {
                let new = if node.output_id(1) == Some(value.id) { 1 } else { 2 };
                self.get_input(node, new).max(self.get_input(node, new + 3))
            }
            _ => return None,
        })
    }

    fn compute_matmul(&mut self, node: NodeRef) -> Option<f64> {
        let (x, weight) = (node.input(0).filter(|_| !node.flag("transA"))?, node.input(1)?);
        let input = Some(self.get(x)).filter(|bound| bound.is_finite())?;
        let Some(matrix) = get_weight_matrix(weight, node.flag("transB")) else {
            let is_mean = x.get_producer_if("Softmax").is_some_and(reduces_last_axis);
            let term_count = if is_mean { 1 } else { x.dim(-1)?.fixed()? };
            return Some(term_count as f64 * input * self.get(weight));
        };
        let channel_bounds = get_normalized_channel_bounds(x, matrix.rows())
            .unwrap_or_else(|| vec![[0.0, input as f32]; matrix.rows()]);
        Some(get_output_bound(&matrix, &channel_bounds))
    }
}

fn get_constant_bound(tensor: &Tensor) -> Option<f64> {
    if tensor.len() <= MAX_COPIED_ELEMENTS || tensor.rank() < 2 {
        return tensor.floats()?.into_iter().map(f64::abs).max_by(f64::total_cmp).or(Some(0.0));
    }
    // No element exceeds the norm of its row.
    let rows = RowStatistics::of(&tensor.matrix()?)?.rows;
    rows.iter().map(|row| row.squares.sqrt()).reduce(f64::max)
}

fn get_weight_matrix(weight: ValueRef, is_transposed: bool) -> Option<Matrix> {
    if let Some(transpose) = weight.get_producer_if("Transpose") {
        return get_weight_matrix(transpose.input(0)?, !is_transposed)
            .filter(|_| ops::permutation(transpose).is_some_and(|perm| perm == [1, 0]));
    }
    let matrix = weight.constant().filter(|tensor| tensor.rank() == 2)?.matrix()?;
    if is_transposed { matrix.transposed() } else { Some(matrix) }
}

fn reduces_last_axis(node: NodeRef) -> bool {
    let rank = node.input(0).and_then(ValueRef::rank);
    rank.is_some_and(|rank| ops::axis(node.int("axis").unwrap_or(-1), rank) == rank.checked_sub(1))
}

/// `[√K·γₖ, |βₖ|]` for the output of a norm over its K channels, which is far tighter than one bound
/// for all of them.
fn get_normalized_channel_bounds(x: ValueRef, channel_count: usize) -> Option<Vec<[f32; 2]>> {
    let norm =
        x.producer().filter(|&node| node.has_trait(Normalization) && reduces_last_axis(node))?;
    let [gamma, beta] = get_norm_parameters(norm, channel_count)?;
    let radius = get_normalized_count(x)?.sqrt();
    Some(
        izip!(gamma, beta)
            .map(|(gamma, beta)| [(radius * gamma) as f32, beta as f32])
            .collect_vec(),
    )
}

/// n, if `value` is a normalization over n elements: fused, or decomposed as d / √(mean(d²) + ε).
fn get_normalized_count(value: ValueRef) -> Option<f64> {
    let node = value.producer().filter(|node| node.output_id(0) == Some(value.id))?;
    let shape = value.shape()?;
    if node.has_trait(Normalization) {
        let first_axis = ops::axis(node.int("axis").unwrap_or(-1), shape.len())?;
        return Some(Dim::product(&shape[first_axis..]).fixed()? as f64);
    }
    let (x, root) = match node.op() {
        "Div" => node.operands().next()?,
        "Mul" => {
            node.operands().find_map(|(x, factor)| Some((x, get_reciprocal_input(factor)?)))?
        }
        _ => return None,
    };
    let sum = root.get_producer_if("Sqrt")?.input(0)?.get_producer_if("Add")?;
    let (mean, _) = sum.operands().find(|(_, epsilon)| epsilon.scalar() > Some(0.0))?;
    let mean = mean.get_producer_if("ReduceMean").filter(|mean| mean.int("keepdims") != Some(0))?;
    let square = mean.input(0)?.producer()?;
    let (base, other) = square.operands().next()?;
    let is_square =
        square.is("Mul") && other == x || square.is("Pow") && other.scalar() == Some(2.0);
    let axes =
        ops::reduced_axes(mean).filter(|_| is_square && base == x && value.has_shape_of(x))?;
    let reduced = izip!(&shape, axes).filter(|(_, is_reduced)| *is_reduced);
    Some(Dim::product(reduced.map(|(size, _)| size)).fixed()? as f64)
}

fn get_reciprocal_input(value: ValueRef<'_>) -> Option<ValueRef<'_>> {
    let node = value.producer()?;
    match node.op() {
        "Reciprocal" => node.input(0),
        "Div" if node.input(0)?.scalar() == Some(1.0) => node.input(1),
        _ => None,
    }
}
