//! Distinguishing near ties from real differences.
//!
//! A decision is a discontinuous operator on floats, such as ArgMax, TopK or Ceil. Rounding noise in
//! its operand can change a class index or an output's length. So each decision of the candidate is
//! fed the original's operand: then the operands must agree within the tolerance, and the outputs
//! must agree as usual.

use onnxforge_ir::proto::ValueInfoProto;
use onnxforge_ir::{
    DType, Error, Graph, Model, NodeId, NodeRef, Result, ScopeId, Type, ValueId, graph::DimNames,
};

use super::inputs::Step;
use super::matching::match_nodes;
use super::outputs::OutputSpec;
use super::reference::{Reference, Replay};
use super::{Outcome, Tolerance, Verification, probe};
use crate::runtime::{Implementation, TensorMap, calls_kernels};

const NEAR_TIE_NOTE: &str = "near ties change some discrete results (ArgMax, TopK, rounding, a threshold or a phase); \
    their operands are within the tolerance, so the outputs were compared with the original's choices";

fn is_decision(node: &NodeRef) -> bool {
    match node.op() {
        "ArgMax"
        | "ArgMin"
        | "TopK"
        | "Hardmax"
        | "NonMaxSuppression"
        | "NonZero"
        | "Greater"
        | "GreaterOrEqual"
        | "Less"
        | "LessOrEqual"
        | "Round"
        | "Floor"
        | "Ceil"
        | "Sign"
        | "ai.onnx.ml::Binarizer" => true,
        // The sine of an accumulated phase is as sensitive to rounding as a threshold is.
        "CumSum" => feeds_sine(*node),
        "Cast" => DType::from_code(node.int("to").unwrap_or(0)).integer_range().is_some(),
        _ => false,
    }
}

fn feeds_sine(node: NodeRef) -> bool {
    let chain = std::iter::successors(Some(node), |node| {
        node.output(0)?.consumers().find(|consumer| !consumer.is("Shape"))
    });
    chain.take(16).any(|node| matches!(node.op(), "Sin" | "Cos"))
}

/// The indices of the float inputs that are computed at run time.
fn list_operand_slots(node: NodeRef) -> Vec<usize> {
    let is_operand = |&slot: &usize| {
        node.input(slot).is_some_and(|input| {
            input.dtype().is_float() && input.constant().is_none() && input.producer().is_some()
        })
    };
    (0..node.input_ids().len()).filter(is_operand).collect()
}

fn list_decisions(model: &Model) -> Vec<NodeRef<'_>> {
    let nodes = model.graph.order(ScopeId::MAIN).into_iter().map(|id| model.graph.node_ref(id));
    nodes.filter(is_decision).filter(|&node| !list_operand_slots(node).is_empty()).collect()
}

fn inline_and_infer(model: &Model) -> Result<Model> {
    let mut model = model.clone();
    if !calls_kernels(&model) {
        model.inline_functions()?;
    }
    model.graph.infer_from_scratch();
    Ok(model)
}

/// An operand of a decision that both models make.
struct Operand {
    original: ValueId,
    candidate: ValueId,
    /// The candidate's decision node, and the index of the operand among its inputs.
    consumer: (NodeId, usize),
}

fn match_operands(original: &Model, candidate: &Model) -> Vec<Operand> {
    let mut operands = Vec::new();
    for (expected, actual) in match_nodes(&list_decisions(original), &list_decisions(candidate)) {
        let actual_slots = list_operand_slots(actual);
        let slots =
            list_operand_slots(expected).into_iter().filter(|slot| actual_slots.contains(slot));
        operands.extend(slots.filter_map(|slot| {
            let (original, candidate) = expected.input_id(slot).zip(actual.input_id(slot))?;
            Some(Operand { original, candidate, consumer: (actual.id, slot) })
        }));
    }
    operands
}

/// Makes the decision read a new graph input `name` instead of `operand`.
fn redirect_to_input(graph: &mut Graph, operand: &Operand, name: String) {
    let ty = Type::tensor(graph.value_ref(operand.candidate).dtype(), None);
    let r#type = Some(ty.to_proto(&mut DimNames::new(graph)));
    let input = graph.add_input(
        ScopeId::MAIN,
        ValueInfoProto { name: Some(name), r#type, ..Default::default() },
    );
    graph.set_input(operand.consumer.0, operand.consumer.1, Some(input));
}

/// The comparison with aligned decisions, if near ties explain every failure.
pub(super) fn compare_with_aligned_decisions(
    reference: &Reference,
    candidate: &Model,
    implementation: Implementation,
    tolerance: Tolerance,
) -> Result<Option<Verification>> {
    const MAX_ATTEMPTS: usize = 2;
    let (mut original, mut candidate) =
        (inline_and_infer(&reference.model)?, inline_and_infer(candidate)?);
    let operands = match_operands(&original, &candidate);
    if operands.is_empty() {
        return Ok(None);
    }
    let (original_ids, candidate_ids): (Vec<_>, Vec<_>) =
        operands.iter().map(|operand| (operand.original, operand.candidate)).unzip();
    let names = probe::expose_values(&mut original, &original_ids);
    probe::expose_values(&mut candidate, &candidate_ids);
    let expected_steps = match reference.rerun(&original) {
        Err(Error::Runtime(_)) => return Ok(None),
        steps => steps?,
    };
    let get_input_name = |name: &String| format!("{name}.reference");
    let get_feeds = |step: &Step| -> TensorMap {
        let get_feed =
            |name| Some((get_input_name(name), step.outputs.get(name)?.as_tensor()?.clone()));
        names.iter().filter_map(get_feed).collect()
    };
    let extra_feeds: Vec<_> = expected_steps.iter().map(get_feeds).collect();

    let mut aligned: Vec<_> = operands.iter().zip(&names).collect();
    for _ in 0..MAX_ATTEMPTS {
        let mut model = candidate.clone();
        for (operand, name) in &aligned {
            redirect_to_input(&mut model.graph, operand, get_input_name(name));
        }
        let Replay::Completed(steps) =
            reference.replay(&model, implementation, &tolerance, &extra_feeds)?
        else {
            break;
        };
        let pairs: Vec<_> =
            expected_steps.iter().zip(steps.iter().map(|step| &step.outputs)).collect();
        // A decision whose operand exceeds the tolerance is no near tie. It is left to the
        // candidate, so that its effect shows in the outputs.
        let count = aligned.len();
        aligned.retain(|(_, name)| {
            let spec = OutputSpec::for_intermediate(name.to_string());
            Verification::evaluate(&[spec], &pairs, tolerance).outcome != Outcome::Fail
        });
        if aligned.len() == count {
            let mut verification = Verification::evaluate(&reference.outputs, &pairs, tolerance);
            verification.notes.push(NEAR_TIE_NOTE.into());
            return Ok(Some(verification).filter(|result| result.outcome != Outcome::Fail));
        } else if aligned.is_empty() {
            break;
        }
    }
    Ok(None)
}
