//! Runs a model in stages, each of which is a session for the nodes between two layers.

use itertools::Itertools;
use onnxforge_ir::graph::{DimNames, Source};
use onnxforge_ir::proto::ValueInfoProto;
use onnxforge_ir::{DType, Error, Model, NodeId, Result, ScopeId, Type, ValueId};
use onnxforge_passes::{Executor, Frame, Pipeline, Target};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::runtime::{GraphOptimizations, Implementation, OutputValue, Session, TensorMap};
use crate::verify::distributions::Distributions;
use crate::verify::{OutputKind, probe};

pub(super) struct StagedExecutor {
    /// Lowered, and without outputs. Its value ids are the keys of frames.
    model: Model,
    keys: FxHashMap<ValueId, ValueId>,
    /// The output that divergences are measured on.
    output: Option<(ValueId, OutputKind)>,
    /// The nodes that have yet to run.
    pending: FxHashSet<NodeId>,
    /// Nodes that run in each stage that needs them: their results are constant, or not tensors.
    repeated: FxHashSet<NodeId>,
}

/// A session, and the keys of its inputs and outputs by name.
struct Stage {
    session: Session,
    inputs: Vec<(String, ValueId)>,
    outputs: Vec<(String, ValueId)>,
}

impl StagedExecutor {
    /// Replaces each `If` around one of `values` by the branch that most samples take, and drops
    /// the other samples.
    pub fn inline_branches(
        model: &mut Model,
        values: &[ValueId],
        samples: &mut Vec<TensorMap>,
    ) -> Result<()> {
        let mut visited = FxHashSet::default();
        loop {
            let graph = &model.graph;
            let scopes = values.iter().flat_map(|&value| graph.enclosing(graph.value(value).scope));
            let owners = scopes
                .filter_map(|scope| graph.scope(scope).owner)
                .filter(|&id| graph.contains(id));
            let mut branches = owners
                .map(|id| graph.node_ref(id))
                .filter(|node| node.is("If") && node.scope() == ScopeId::MAIN);
            let Some((id, Some(condition))) = branches
                .find(|node| visited.insert(node.id))
                .map(|node| (node.id, node.input_id(0)))
            else {
                return Ok(());
            };
            drop(branches);
            let mut executor = Self::new(model.clone(), &[condition], None)?;
            let Some(key) = executor.get_key(condition) else { continue };
            let mut frames = executor.create_frames(samples);
            executor.advance(key, &mut frames)?;
            let is_true =
                |frame: &Frame| frame.get(&key).and_then(|flag| flag.scalar()) != Some(0.0);
            let majority = 2 * frames.iter().filter(|frame| is_true(frame)).count() > frames.len();
            let mut flags = frames.iter().map(is_true);
            samples.retain(|_| flags.next() == Some(majority));
            onnxforge_passes::inline_branch(&mut model.graph, id, majority);
        }
    }

    pub fn new(
        mut model: Model,
        values: &[ValueId],
        output: Option<(String, OutputKind)>,
    ) -> Result<Self> {
        let is_visible = |id: &ValueId| {
            let value = model.graph.value(*id);
            value.scope == ScopeId::MAIN
                && !matches!(value.source, Source::Removed | Source::Constant(_))
        };
        let values = values.iter().copied().filter(is_visible).unique().collect_vec();
        let names = probe::expose_values(&mut model, &values);
        // The model has internal operators, which must be lowered before it can run.
        Pipeline::default().target(Target::Ort).only([""; 0]).run(&mut model)?;
        model.inline_functions()?;
        let graph = &mut model.graph;
        let outputs = graph.take_outputs(ScopeId::MAIN);
        let by_name: FxHashMap<_, _> =
            outputs.iter().map(|output| (output.declared.name(), output.value())).collect();
        let keys: FxHashMap<_, _> = values
            .into_iter()
            .zip(names)
            .filter_map(|(id, name)| Some((id, *by_name.get(&*name)?)))
            .collect();
        let output = output.and_then(|(name, kind)| Some((*by_name.get(&*name)?, kind)));

        let mut repeated = FxHashSet::default();
        for id in graph.order(ScopeId::MAIN) {
            let mut is_constant = true;
            graph.for_each_read(id, &mut |value| {
                is_constant &= match graph.value(value).source {
                    Source::Output(producer, _) => {
                        repeated.contains(&producer) && is_tensor(&graph.value(value).ty)
                    }
                    ref source => !matches!(source, Source::Input { .. }),
                }
            });
            if is_constant || !graph.node_ref(id).outputs().all(|value| is_tensor(&value.ty)) {
                repeated.insert(id);
            }
        }
        let pending = graph.order(ScopeId::MAIN).into_iter().collect();
        let mut executor = Self { model, keys, output, pending, repeated };
        let roots = executor.keys.values().copied().chain(output.map(|(id, _)| id)).collect();
        executor.pending = executor.find_pending_ancestors(roots);
        Ok(executor)
    }

    pub fn create_frames(&self, samples: &[TensorMap]) -> Vec<Frame> {
        let graph = &self.model.graph;
        let create_frame = |sample: &TensorMap| {
            let inputs = graph.scope(ScopeId::MAIN).inputs.iter();
            inputs
                .filter_map(|&id| Some((id, sample.get(graph.value(id).name.as_deref()?)?.clone())))
                .collect()
        };
        samples.iter().map(create_frame).collect()
    }

    fn find_pending_ancestors(&self, mut values: Vec<ValueId>) -> FxHashSet<NodeId> {
        let (graph, mut nodes) = (&self.model.graph, FxHashSet::default());
        while let Some(value) = values.pop() {
            if let Source::Output(node, _) = graph.value(value).source
                && self.pending.contains(&node)
                && nodes.insert(node)
            {
                graph.for_each_read(node, &mut |read| values.push(read));
            }
        }
        nodes
    }

    /// Marks the ancestors of `key` as run. Returns those nodes, and the values that are then live.
    fn schedule(&mut self, key: ValueId) -> (FxHashSet<NodeId>, FxHashSet<ValueId>) {
        let nodes = self.find_pending_ancestors(vec![key]);
        self.pending.retain(|node| !nodes.contains(node) || self.repeated.contains(node));
        let mut live = FxHashSet::from_iter([key].into_iter().chain(self.output.map(|(id, _)| id)));
        for &node in &self.pending {
            self.model.graph.for_each_read(node, &mut |read| _ = live.insert(read));
        }
        (nodes, live)
    }

    /// A session that computes `outputs` from the values of a frame like `example`.
    fn build_stage(&self, outputs: Vec<ValueId>, example: &Frame) -> Result<Stage> {
        let mut model = self.model.clone();
        let graph = &mut model.graph;
        let (mut inputs, mut dim_names) = (Vec::new(), DimNames::new(&self.model.graph));
        for (index, (&key, tensor)) in example.iter().sorted_by_key(|(key, _)| **key).enumerate() {
            let name = format!("onnxforge.input.{index}");
            // The session converts an array to the type that the model declares.
            let dtype =
                Some(graph.value_ref(key).dtype()).filter(|&dtype| dtype != DType::Undefined);
            let ty = Type::tensor(dtype.unwrap_or(tensor.dtype()), None);
            let declared = ValueInfoProto {
                name: Some(name.clone()),
                r#type: Some(ty.to_proto(&mut dim_names)),
                ..Default::default()
            };
            let input = graph.add_input(ScopeId::MAIN, declared);
            graph.replace_uses(key, input);
            inputs.push((name, key));
        }
        let names = probe::expose_values(&mut model, &outputs);
        let graph = &mut model.graph;
        graph.remove_dead_values(graph.values().map(|value| value.id).collect_vec());
        let is_used = |id: &ValueId| graph.value_ref(*id).is_used();
        graph.scope_mut(ScopeId::MAIN).inputs =
            graph.scope(ScopeId::MAIN).inputs.iter().copied().filter(is_used).collect();
        let session =
            Session::new(&model, GraphOptimizations::Disabled, Implementation::FunctionBodies)?;
        Ok(Stage { session, inputs, outputs: names.into_iter().zip(outputs).collect() })
    }
}

fn is_tensor(ty: &Type) -> bool {
    matches!(ty, Type::Tensor(_) | Type::Unknown)
}

impl Stage {
    fn run(&mut self, frame: &mut Frame) -> Result<()> {
        let feeds = self
            .inputs
            .iter()
            .filter_map(|(name, key)| Some((name.clone(), frame.get(key)?.clone())));
        let mut results = self.session.run(&feeds.collect())?;
        for (name, key) in &self.outputs {
            let Some(OutputValue::Tensor(tensor)) = results.remove(name) else {
                let reason = "a value between two layers is not a tensor; use --calibration none";
                return Err(Error::unsupported_model(reason.into()));
            };
            frame.insert(*key, tensor);
        }
        Ok(())
    }
}

impl Executor for StagedExecutor {
    fn get_key(&self, value: ValueId) -> Option<ValueId> {
        self.keys.get(&value).copied()
    }

    fn advance(&mut self, key: ValueId, frames: &mut [Frame]) -> Result<()> {
        let (nodes, live) = self.schedule(key);
        let completed = nodes.iter().filter(|node| !self.repeated.contains(node));
        let results = completed.flat_map(|&node| self.model.graph.node_ref(node).outputs());
        let outputs = results.map(|value| value.id).filter(|id| live.contains(id)).chain([key]);
        let example = frames.first().filter(|_| !nodes.is_empty());
        let outputs = outputs.sorted().dedup().collect();
        let mut stage = example.map(|example| self.build_stage(outputs, example)).transpose()?;
        for frame in frames {
            stage.as_mut().map(|stage| stage.run(frame)).transpose()?;
            frame.retain(|key, _| live.contains(key));
        }
        Ok(())
    }

    fn skip_producer(&mut self, key: ValueId) {
        if let Source::Output(node, _) = self.model.graph.value(key).source {
            self.pending.remove(&node);
        }
    }

    fn measure_divergences(
        &mut self,
        references: &[Frame],
        variants: &[Frame],
    ) -> Result<Vec<f64>> {
        let unmeasurable =
            || Error::unsupported_model("its first output is not a numeric tensor".into());
        let ((key, kind), example) =
            self.output.zip(references.first()).ok_or_else(unmeasurable)?;
        let is_known = example.contains_key(&key);
        let mut stage = (!is_known).then(|| self.build_stage(vec![key], example)).transpose()?;
        let mut compute_output = |frame: &Frame| {
            let mut frame = frame.clone();
            stage.as_mut().map(|stage| stage.run(&mut frame)).transpose()?;
            frame.remove(&key).ok_or_else(unmeasurable)
        };
        let mut divergences = vec![0.0; variants.len() / references.len()];
        for (index, reference) in references.iter().enumerate() {
            let expected = compute_output(reference)?;
            let distributions = Distributions::new(&expected, kind);
            for (divergence, frames) in
                divergences.iter_mut().zip(variants.chunks(references.len()))
            {
                let actual = compute_output(&frames[index])?;
                *divergence += match distributions.as_ref().zip(Distributions::new(&actual, kind)) {
                    Some((expected, actual)) => {
                        expected.compute_divergences(&actual).into_iter().sum::<f64>()
                    }
                    None => {
                        let (expected, actual) =
                            expected.floats().zip(actual.floats()).ok_or_else(unmeasurable)?;
                        expected
                            .iter()
                            .zip(actual)
                            .map(|(a, b)| (a - b).powi(2))
                            .filter(|x| x.is_finite())
                            .sum()
                    }
                };
            }
        }
        Ok(divergences)
    }
}
