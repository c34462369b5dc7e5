//! Runs consecutive kernel calls without a session.
//!
//! A decode step has a hundred or more calls of a few microseconds each. A session adds about as much
//! to each one, to allocate its outputs and describe its tensors.
#![deny(unsafe_code)]

mod storage;

use std::cell::RefCell;

use smallvec::SmallVec;

use self::storage::{Constants, ValueView, Variable};
use super::operators::{Element, Operands, Operator, map_operators};
use super::{ElementType, Node};
use crate::error::{Result, bail, catch_panic, ensure};
use crate::tensor::count_elements;
use crate::{Isa, Shape, Tensor, ThreadPool};

/// A tensor of a [`CallSequence`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueId {
    /// An index among the sequence's constants.
    Constant(usize),
    /// An index in a [`Workspace`].
    Variable(usize),
}

/// Copies `x[:, -1:]`, for an `x` of rank 3.
fn select_last_position(context: &impl Operands) -> Result<()> {
    let x = context.get_input::<f32>(0)?;
    let [batch_size, length @ (1..), width @ (1..)] = x.get_dims("x")? else {
        bail!("x has shape {:?}, expected a last position", x.shape);
    };
    context.with_outputs(&[Shape::from([batch_size, 1, width])], |_, outputs| {
        let rows = x.data.chunks(width).skip(length - 1).step_by(length);
        outputs[0]
            .chunks_mut(width)
            .zip(rows)
            .for_each(|(target, row)| target.copy_from_slice(row));
        Ok(())
    })
}

type Compute = dyn Fn(Isa, &Context) -> Result<()> + Send + Sync;
type AddCall = fn(&mut CallSequence, &dyn Node, &[Option<ValueId>]) -> Result<Vec<ValueId>>;

struct Call {
    compute: Box<Compute>,
    inputs: SmallVec<Option<ValueId>, 12>,
    /// Variables. One that is also an input is updated in place.
    outputs: SmallVec<usize, 4>,
    /// The next constant that a later call streams from memory.
    next_weight: Option<usize>,
}

/// Kernel calls in execution order, with copies of their constants.
pub struct CallSequence {
    constants: Constants,
    calls: Vec<Call>,
    variable_count: usize,
    /// Variables that later outputs may reuse.
    free_variables: Vec<usize>,
}

/// The variables of a [`CallSequence`], which keep their memory between runs.
pub struct Workspace(Vec<Variable>);

impl CallSequence {
    /// An empty sequence, with room for constants of these sizes in bytes.
    pub fn new(constant_sizes: impl Iterator<Item = usize>) -> Result<Self> {
        let constants = Constants::new(constant_sizes)?;
        Ok(Self { constants, calls: Vec::new(), variable_count: 0, free_variables: Vec::new() })
    }

    /// Copies a tensor into the sequence.
    pub fn add_constant(
        &mut self,
        element_type: ElementType,
        shape: &[usize],
        bytes: &[u8],
    ) -> Result<ValueId> {
        self.constants.push(element_type, shape, bytes).map(ValueId::Constant)
    }

    /// A variable that the caller sets in the workspace.
    pub fn add_input(&mut self) -> ValueId {
        ValueId::Variable(self.add_variable())
    }

    fn add_variable(&mut self) -> usize {
        self.variable_count += 1;
        self.variable_count - 1
    }

    /// Lets the outputs of later calls reuse the memory of `value`, which no later call reads.
    pub fn release_output(&mut self, value: ValueId) {
        if let ValueId::Variable(index) = value {
            self.free_variables.push(index);
        }
    }

    fn add_output(&mut self) -> usize {
        self.free_variables.pop().unwrap_or_else(|| self.add_variable())
    }

    /// Appends a call of the operator `name`, such as `LinearInt8V1_0`, and returns its outputs.
    pub fn add_call(
        &mut self,
        name: &str,
        node: &dyn Node,
        inputs: &[Option<ValueId>],
    ) -> Result<Vec<ValueId>> {
        let Some(operator) = find_operator(name) else { bail!("there is no kernel {name:?}") };
        (operator.add_call)(self, node, inputs)
    }

    fn add_operator<O: Operator + 'static>(
        &mut self,
        node: &dyn Node,
        inputs: &[Option<ValueId>],
    ) -> Result<Vec<ValueId>> {
        let operator = O::create(node, matches!(inputs.get(1), Some(Some(ValueId::Constant(_)))))?;
        let mut outputs = SmallVec::new();
        for index in 0..node.get_output_count()? {
            let pair = O::IN_PLACE_PAIRS.iter().find(|&&(_, output)| output == index);
            outputs.push(match pair.map(|&(input, _)| inputs.get(input)) {
                None => self.add_output(),
                Some(Some(&Some(ValueId::Variable(variable)))) => variable,
                Some(_) => {
                    bail!("output {index} is updated in place, but its input is no variable")
                }
            });
        }
        if let Some(&Some(ValueId::Constant(weight))) = inputs.get(1).filter(|_| O::STREAMS_WEIGHT)
        {
            let earlier = self.calls.iter_mut().rev().take_while(|call| call.next_weight.is_none());
            earlier.for_each(|call| call.next_weight = Some(weight));
        }
        let compute = Box::new(move |isa, context: &Context| operator.compute(isa, context));
        let call = self.calls.push_mut(Call {
            compute,
            inputs: inputs.into(),
            outputs,
            next_weight: None,
        });
        Ok(call.outputs.iter().map(|&index| ValueId::Variable(index)).collect())
    }

    /// Appends a copy of `x[:, -1:]`, for an `x` of rank 3.
    pub fn add_last_position(&mut self, x: ValueId) -> ValueId {
        let output = self.add_output();
        self.calls.push(Call {
            compute: Box::new(|_, context| select_last_position(context)),
            inputs: [Some(x)].into(),
            outputs: [output].into(),
            next_weight: None,
        });
        ValueId::Variable(output)
    }

    /// Its variables are empty.
    pub fn create_workspace(&self) -> Workspace {
        Workspace((0..self.variable_count).map(|_| Variable::default()).collect())
    }

    /// Runs all calls, on a workspace of this sequence.
    pub fn run(&self, isa: Isa, pool: &dyn ThreadPool, workspace: &mut Workspace) -> Result<()> {
        let variables = &mut workspace.0;
        let run_call = |call: &Call| {
            if let Some(weight) = call.next_weight.and_then(|index| self.constants.get(index)) {
                pool.announce_weight(weight.bytes);
            }
            let take_output = |&index: &usize| Variable {
                buffer: std::mem::take(&mut variables[index].buffer),
                ..Variable::default()
            };
            let outputs = RefCell::new(call.outputs.iter().map(take_output).collect());
            let context = Context { call, constants: &self.constants, variables, outputs, pool };
            let result = (call.compute)(isa, &context);
            for (&index, output) in call.outputs.iter().zip(context.outputs.into_inner()) {
                variables[index] = output;
            }
            result
        };
        catch_panic(|| self.calls.iter().try_for_each(run_call))?
    }
}

/// What a caller needs to know about an operator, to find the calls that a sequence can run.
pub struct OperatorInfo {
    /// The inputs that the kernel reads. Those after them are for the function body.
    pub input_count: usize,
    /// Whether the call updates inputs in place, which are then also its outputs.
    pub is_in_place: bool,
    add_call: AddCall,
}

/// `None` unless the library would register `name`.
pub fn find_operator(name: &str) -> Option<OperatorInfo> {
    fn describe<O: Operator + 'static>(name: &str, suffix: &str) -> Option<OperatorInfo> {
        let is_alias =
            name == O::NAME && (0..O::ALIAS_COUNT).any(|alias| alias.to_string() == suffix);
        is_alias.then_some(OperatorInfo {
            input_count: O::INPUT_COUNT,
            is_in_place: !O::IN_PLACE_PAIRS.is_empty(),
            add_call: CallSequence::add_operator::<O>,
        })
    }
    let (name, suffix) = name.rsplit_once('_')?;
    map_operators!(describe(name, suffix)).into_iter().flatten().next()
}

impl Workspace {
    fn get_variable(&mut self, id: ValueId) -> Result<&mut Variable> {
        match id {
            ValueId::Variable(index) if index < self.0.len() => Ok(&mut self.0[index]),
            _ => bail!("{id:?} is not in the workspace"),
        }
    }

    /// Copies a tensor into the variable `id`.
    pub fn set_input(
        &mut self,
        id: ValueId,
        element_type: ElementType,
        shape: &[usize],
        bytes: &[u8],
    ) -> Result<()> {
        self.get_variable(id)?.assign(element_type, shape, bytes)
    }

    /// Makes the variable `id` an f32 buffer for calls that update it in place.
    pub fn allocate_buffer(&mut self, id: ValueId, shape: &[usize]) -> Result<()> {
        let value = self.get_variable(id)?;
        value.buffer.resize(count_elements(shape)? * size_of::<f32>())?;
        (value.element_type, value.shape) = (f32::TYPE, shape.into());
        Ok(())
    }

    /// The shape and the elements of an output that has not been released.
    pub fn get_output(&mut self, id: ValueId) -> Result<(&[usize], &[f32])> {
        self.get_variable(id)?.view().to_tensor().map(|Tensor { shape, data }| (shape, data))
    }
}

struct Context<'a> {
    call: &'a Call,
    constants: &'a Constants,
    /// The call's outputs have their former shapes, but no memory.
    variables: &'a [Variable],
    outputs: RefCell<SmallVec<Variable, 4>>,
    pool: &'a dyn ThreadPool,
}

impl Context<'_> {
    fn find_input(&self, index: usize) -> Option<ValueView<'_>> {
        match (*self.call.inputs.get(index)?)? {
            ValueId::Constant(index) => self.constants.get(index),
            ValueId::Variable(index) => self.variables.get(index).map(Variable::view),
        }
    }
}

impl Operands for Context<'_> {
    fn find_input_shape(&self, index: usize) -> Option<&[usize]> {
        Some(self.find_input(index)?.shape)
    }

    fn get_optional_input<T: Element>(&self, index: usize) -> Result<Option<Tensor<'_, T>>> {
        let is_in_place = matches!(
            self.call.inputs.get(index),
            Some(Some(ValueId::Variable(variable))) if self.call.outputs.contains(variable)
        );
        self.find_input(index).filter(|_| !is_in_place).map(|input| input.to_tensor()).transpose()
    }

    fn with_outputs(
        &self,
        shapes: &[Shape],
        body: impl FnOnce(&dyn ThreadPool, &mut [&mut [f32]]) -> Result<()> + Send,
    ) -> Result<()> {
        let (mut outputs, mut slices) = (self.outputs.borrow_mut(), SmallVec::<_, 4>::new());
        ensure!(
            outputs.len() == shapes.len(),
            "{} outputs, expected {}",
            outputs.len(),
            shapes.len()
        );
        for (output, shape) in outputs.iter_mut().zip(shapes) {
            output.shape.clone_from(shape);
            output.buffer.resize(count_elements(shape)? * size_of::<f32>())?;
            slices.push(bytemuck::cast_slice_mut(output.buffer.get_bytes_mut()));
        }
        body(self.pool, &mut slices)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SingleThread;

    #[test]
    fn only_registered_names_are_operators() {
        assert!(find_operator("InPlaceAttentionV1_15").is_some_and(|own| own.is_in_place));
        for name in ["LinearInt8V1", "LinearInt8V1_32", "LinearInt8V1_01", "LinearInt8V2_0"] {
            assert!(find_operator(name).is_none(), "{name}");
        }
    }

    #[test]
    fn inputs_are_validated_and_leave_the_workspace_usable() {
        let mut sequence = CallSequence::new(std::iter::empty()).unwrap();
        let x = sequence.add_input();
        let (y, mut workspace) = (sequence.add_last_position(x), sequence.create_workspace());
        let mut run = |element_type, shape: &[usize], elements: &[f32]| {
            workspace.set_input(x, element_type, shape, bytemuck::cast_slice(elements))?;
            sequence.run(Isa::Emulated, &SingleThread, &mut workspace)?;
            workspace.get_output(y).map(|(shape, data)| (shape.to_vec(), data.to_vec()))
        };
        let elements = [1.0, 2.0, 3.0, 4.0];
        for (element_type, shape, elements, message) in [
            (i64::TYPE, &[1, 1, 2][..], &elements[..], "has type"),
            (f32::TYPE, &[2, 2], &elements, "expected rank 3"),
            (f32::TYPE, &[2, 2, 2], &elements, "has 8 elements"),
            (f32::TYPE, &[2, 0, 2], &[], "expected a last position"),
        ] {
            assert!(
                run(element_type, shape, elements).is_err_and(|error| error.0.contains(message))
            );
        }
        assert_eq!(run(f32::TYPE, &[2, 2, 1], &elements), Ok((vec![2, 1, 1], vec![2.0, 4.0])));
    }
}
