//! An ONNX Runtime session.

use half::{bf16, f16};
use itertools::Itertools;
use onnxforge_ir::proto::ValueInfoProto;
use onnxforge_ir::{
    DType, Error, Model, Node, Result, RuntimeError, ScopeId, TemporaryDirectory, Tensor, Type,
};
use ort::logging::LogLevel;
use ort::session::builder::{GraphOptimizationLevel, SessionBuilder};
use ort::session::{HasSelectedOutputs, OutputSelector, RunOptions};
use ort::value::{DynValue, DynValueTypeMarker, ValueType};

use super::value::convert_tensor;
use super::{
    GraphOptimizations, Implementation, OutputMap, OutputValue, TensorMap, check_interrupt,
    library, register_kernels, restore_caches,
};

pub(crate) struct Session {
    pub(super) session: ort::session::Session,
    pub(super) inputs: Vec<Input>,
    /// Each optional output, and the added output that says whether it has a value.
    optional_outputs: Vec<(String, String)>,
}

pub(super) struct Input {
    pub name: String,
    dtype: DType,
    /// False for an overridable initializer.
    pub is_required: bool,
}

impl Input {
    pub fn convert_feed(&self, feeds: &TensorMap) -> Result<DynValue> {
        create_value(&convert_feed(feeds, &self.name, self.dtype)?)
    }
}

/// The feed of the input `name`, as `dtype`.
pub(super) fn convert_feed(feeds: &TensorMap, name: &str, dtype: DType) -> Result<Tensor> {
    let missing = || Error::Usage(format!("there is no data for input {name:?}"));
    convert_tensor(feeds.get(name).ok_or_else(missing)?, dtype)
        .map_err(|reason| Error::Usage(format!("input {name:?}: {reason}")))
}

pub(super) fn convert_error(error: impl std::fmt::Display) -> Error {
    // The runtime's messages quote C++ source over several lines.
    RuntimeError::Session(error.to_string().split_whitespace().join(" ")).into()
}

impl Session {
    /// A decoder with shared cache buffers runs in the form that returns growing caches.
    pub fn new(
        model: &Model,
        optimizations: GraphOptimizations,
        implementation: Implementation,
    ) -> Result<Self> {
        Self::with_options(&restore_caches(model), |builder| {
            let level = match optimizations {
                GraphOptimizations::Disabled => GraphOptimizationLevel::Disable,
                GraphOptimizations::Enabled => GraphOptimizationLevel::All,
            };
            let builder = builder.with_optimization_level(level).map_err(convert_error)?;
            let mut builder =
                builder.with_intra_threads(rayon::current_num_threads()).map_err(convert_error)?;
            if implementation == Implementation::Kernels {
                register_kernels(&mut builder)?;
            }
            Ok(builder)
        })
    }

    pub(super) fn with_options(
        model: &Model,
        configure: impl FnOnce(SessionBuilder) -> Result<SessionBuilder>,
    ) -> Result<Self> {
        let environment = library::get_environment()?;
        model.check_sources()?;
        let flagged = add_presence_flags(model);
        let (model, optional_outputs) =
            flagged.as_ref().map_or((model, Vec::new()), |(model, names)| (model, names.clone()));
        let directory;
        let path = match model.file() {
            Some(path) => path.to_owned(),
            None => {
                directory = TemporaryDirectory::new()?;
                model.save(directory.path().join("model.onnx"))?.path
            }
        };
        let builder = ort::session::Session::builder(&environment).map_err(convert_error)?;
        let builder = builder.with_log_level(LogLevel::Fatal).map_err(convert_error)?;
        let session = configure(builder)?.commit_from_file(path).map_err(convert_error)?;

        let describe = |name: &str, ty: &ValueType, is_required| {
            let code = ty.tensor_type().map(ort::sys::ONNXTensorElementDataType::from);
            let dtype = DType::from_code(code.map_or(0, |code| code as i64));
            Input { name: name.to_owned(), dtype, is_required }
        };
        let required = session.inputs().iter().map(|i| describe(i.name(), i.dtype(), true));
        let overridable = session.overridable_initializers();
        let optional = overridable.iter().map(|i| describe(i.name(), i.dtype(), false));
        let inputs = required.chain(optional).collect();
        Ok(Self { session, inputs, optional_outputs })
    }

    /// Entries of `feeds` that are not inputs are ignored.
    pub fn run(&mut self, feeds: &TensorMap) -> Result<OutputMap> {
        let (options, absent) = self.select_outputs(feeds)?;
        let inputs = self.bind_inputs(feeds)?;
        let outputs = self.session.run_with_options(inputs, &options).map_err(convert_error)?;
        let present = outputs.iter().map(|(name, value)| (name.to_owned(), read_output(&value)));
        Ok(present.chain(absent.into_iter().map(|name| (name, OutputValue::Absent))).collect())
    }

    /// The duration of one run, without copying inputs and outputs.
    pub fn measure_seconds(&mut self, feeds: &TensorMap) -> Result<f64> {
        let (options, _) = self.select_outputs(feeds)?;
        let inputs = self.bind_inputs(feeds)?;
        let start = std::time::Instant::now();
        self.session.run_with_options(inputs, &options).map_err(convert_error)?;
        Ok(start.elapsed().as_secs_f64())
    }

    /// Deselects the optional outputs that have no value, on which `ort` panics, and names them.
    fn select_outputs(
        &mut self,
        feeds: &TensorMap,
    ) -> Result<(RunOptions<HasSelectedOutputs>, Vec<String>)> {
        let create_options = |selector| {
            Ok::<_, Error>(RunOptions::new().map_err(convert_error)?.with_outputs(selector))
        };
        let mut absent = Vec::new();
        if !self.optional_outputs.is_empty() {
            let flags = self.optional_outputs.iter().map(|(_, flag)| flag);
            let options =
                create_options(flags.fold(OutputSelector::no_default(), OutputSelector::with))?;
            let inputs = self.bind_inputs(feeds)?;
            let outputs = self.session.run_with_options(inputs, &options).map_err(convert_error)?;
            let is_absent = |flag: &str| {
                outputs.get(flag).and_then(read_tensor).and_then(|flag| flag.scalar()) == Some(0.0)
            };
            absent.extend(
                self.optional_outputs
                    .iter()
                    .filter(|(_, flag)| is_absent(flag))
                    .map(|(name, _)| name.clone()),
            );
        }
        Ok((
            create_options(absent.iter().fold(OutputSelector::default(), OutputSelector::without))?,
            absent,
        ))
    }

    fn bind_inputs(&self, feeds: &TensorMap) -> Result<Vec<(String, DynValue)>> {
        check_interrupt()?;
        let bind = |input: &Input| Ok((input.name.clone(), input.convert_feed(feeds)?));
        let is_bound = |input: &&Input| input.is_required || feeds.contains_key(&input.name);
        self.inputs.iter().filter(is_bound).map(bind).collect()
    }
}

/// A copy of `model` with a boolean output for each optional one, and the names of each pair.
/// `None` if it has no optional output.
fn add_presence_flags(model: &Model) -> Option<(Model, Vec<(String, String)>)> {
    let outputs = model.graph.scope(ScopeId::MAIN).outputs.iter();
    let mut optional = outputs
        .filter(|output| matches!(output.declared.declared_type(), Type::Optional(_)))
        .peekable();
    let mut flagged = optional.peek().map(|_| model.clone())?;
    let mut names = Vec::new();
    for (index, output) in optional.enumerate() {
        let (graph, name) = (&mut flagged.graph, format!("onnxforge.has_value.{index}"));
        let flag = graph.add_value(ScopeId::MAIN, None);
        graph.add_node(
            ScopeId::MAIN,
            Node::new("OptionalHasElement", [Some(output.value())]),
            [Some(flag)],
        );
        graph.add_output(
            ScopeId::MAIN,
            flag,
            ValueInfoProto { name: Some(name.clone()), ..Default::default() },
        );
        names.push((output.declared.name().to_owned(), name));
    }
    Some((flagged, names))
}

fn read_output(value: &DynValue) -> OutputValue {
    let read_sequence = || {
        let elements = value.try_extract_sequence::<DynValueTypeMarker>().ok()?;
        Some(OutputValue::Sequence(elements.iter().map(read_output).collect()))
    };
    (read_tensor(value).map(OutputValue::Tensor))
        .or_else(read_sequence)
        .or_else(|| value.try_extract_key_values::<i64, f32>().ok().map(create_map))
        .or_else(|| value.try_extract_key_values::<String, f32>().ok().map(create_map))
        .unwrap_or_else(|| OutputValue::Unreadable(value.dtype().to_string()))
}

fn create_map<K: Ord + std::fmt::Debug>(mut entries: Vec<(K, f32)>) -> OutputValue {
    entries.sort_by(|a, b| a.0.cmp(&b.0));
    let (keys, values): (_, Vec<f32>) =
        entries.into_iter().map(|(key, value)| (format!("{key:?}"), value)).unzip();
    OutputValue::Map { keys, values: Tensor::from_f32(&[values.len()], &values) }
}

macro_rules! define_conversions {
    ($($dtype:ident $Element:ty),*) => {
        fn create_value(tensor: &Tensor) -> Result<DynValue> {
            let (dims, bytes) = (tensor.dims().to_vec(), tensor.bytes());
            match tensor.dtype() {
                $(DType::$dtype => {
                    let elements: Vec<$Element> = bytemuck::pod_collect_to_vec(&bytes);
                    ort::value::Tensor::from_array((dims, elements)).map(|value| value.into_dyn())
                })*
                DType::Bool => {
                    let elements: Vec<bool> = bytes.iter().map(|&byte| byte != 0).collect();
                    ort::value::Tensor::from_array((dims, elements)).map(|value| value.into_dyn())
                }
                DType::String => {
                    let strings = tensor.strings().unwrap_or_default().iter();
                    let elements = strings.map(|s| String::from_utf8_lossy(s).into_owned()).collect_vec();
                    ort::value::Tensor::from_string_array((dims, &elements[..])).map(|value| value.into_dyn())
                }
                other => return Err(Error::unsupported_model(format!("inputs of type {other} cannot be fed"))),
            }
            .map_err(convert_error)
        }

        pub(crate) fn read_tensor(value: &DynValue) -> Option<Tensor> {
            let to_dims = |shape: &[i64]| shape.iter().map(|&size| size as usize).collect_vec();
            $(if let Ok((shape, elements)) = value.try_extract_tensor::<$Element>() {
                return Some(Tensor::from_bytes(DType::$dtype, &to_dims(shape), bytemuck::cast_slice(elements).to_vec()));
            })*
            if let Ok((shape, elements)) = value.try_extract_tensor::<bool>() {
                return Some(Tensor::from_bytes(DType::Bool, &to_dims(shape), bytemuck::cast_slice(elements).to_vec()));
            }
            let (shape, strings) = value.try_extract_strings().ok()?;
            Some(Tensor::from_strings(&to_dims(shape), strings.into_iter().map(Into::into).collect()))
        }
    };
}
define_conversions!(F32 f32, I64 i64, I32 i32, F16 f16, BF16 bf16, F64 f64, I8 i8, U8 u8, I16 i16, U16 u16, U32 u32, U64 u64);
