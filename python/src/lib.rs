//! The bindings. Options arrive as dicts, and each result leaves as its `--json` fields and its text.

mod background;
mod generation;

// This makes the extension module the custom-operator library too.
pub use onnxforge_kernels::runtime::RegisterCustomOps;
use pyo3::prelude::*;
use serde::de::DeserializeOwned;

use background::UsageError;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn parse_options<T: DeserializeOwned>(options: &Bound<PyAny>) -> PyResult<T> {
    pythonize::depythonize(options)
        .map_err(|error| UsageError::new_err(format!("invalid option: {error}")))
}

#[pymodule]
mod _native {
    use std::ffi::OsString;
    use std::fmt::Display;
    use std::path::PathBuf;

    use onnxforge::source::{self, Source};
    use onnxforge::{Job, Report, verify};
    use pyo3::prelude::*;
    use pyo3::pybacked::PyBackedBytes;
    use serde::Serialize;

    #[pymodule_export]
    use crate::generation::{TextDecoder, TextGenerator, TokenStream};
    use crate::{background, parse_options};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// The fields of a result, and its text.
    type RawRecord = (Py<PyAny>, String);
    type Callback = Option<Py<PyAny>>;

    fn to_record(py: Python, result: &(impl Serialize + Display)) -> PyResult<RawRecord> {
        // Through a JSON value, so that the fields equal those of `--json`: infinity is `None`.
        let fields = serde_json::to_value(result).expect("reports have string keys");
        Ok((pythonize::pythonize(py, &fields)?.unbind(), result.to_string()))
    }

    /// `options` is the pair of the options of `optimize`, and of `quantize` or `None`.
    fn parse_job(options: &Bound<PyAny>) -> PyResult<Job> {
        let (optimize, quantize) = parse_options(options)?;
        Ok(Job { optimize, quantize, ..Job::default() })
    }

    #[pyclass(frozen)]
    struct Model {
        model: onnxforge::Model,
        report: Report,
    }

    impl From<onnxforge::Model> for Model {
        fn from(model: onnxforge::Model) -> Self {
            Self { report: Report::for_unchanged_model(&model), model }
        }
    }

    #[pymethods]
    impl Model {
        #[staticmethod]
        fn load(py: Python, path: PathBuf) -> PyResult<Self> {
            background::run(py, None, |observer| {
                let graph = Source::resolve(&path, Some(&observer))?.find_single_graph()?;
                onnxforge::Model::load(graph).map(Self::from)
            })
        }

        #[staticmethod]
        fn from_bytes(py: Python, bytes: PyBackedBytes) -> PyResult<Self> {
            background::run(py, None, |_| {
                onnxforge::Model::from_bytes(bytes::Bytes::from_owner(bytes)).map(Self::from)
            })
        }

        fn rewrite(
            &self,
            py: Python,
            options: &Bound<PyAny>,
            progress: Callback,
        ) -> PyResult<Self> {
            let job = parse_job(options)?;
            background::run(py, progress.as_ref(), |observer| {
                let (model, report) = Job { observer: Some(observer), ..job }.apply(&self.model)?;
                Ok(Self { model, report: report.merge_earlier(&self.report) })
            })
        }

        fn save(
            &self,
            py: Python,
            path: PathBuf,
            external_data: bool,
            progress: Callback,
        ) -> PyResult<RawRecord> {
            let mut report = self.report.clone();
            background::run(py, progress.as_ref(), |observer| {
                let job = Job { observer: Some(observer), external_data, ..Job::default() };
                job.save(&self.model, &path, &mut report)
            })?;
            to_record(py, &report)
        }

        fn to_bytes(&self, py: Python) -> PyResult<Vec<u8>> {
            background::run(py, None, |_| self.model.to_bytes())
        }

        fn get_report(&self, py: Python) -> PyResult<RawRecord> {
            to_record(py, &self.report)
        }

        fn inspect(&self, py: Python) -> PyResult<RawRecord> {
            let inspection =
                background::run(py, None, |_| Ok(onnxforge::inspect::inspect(&self.model)))?;
            to_record(py, &inspection)
        }

        fn verify(
            &self,
            py: Python,
            original: Option<&Model>,
            expect: Option<PathBuf>,
            options: &Bound<PyAny>,
        ) -> PyResult<RawRecord> {
            let options = parse_options(options)?;
            let verification = background::run(py, None, |_| match (expect, original) {
                (Some(expected), _) => verify::expect(&self.model, &expected, &options),
                (None, Some(original)) => verify::compare(&original.model, &self.model, &options),
                (None, None) => verify::check(&self.model, &options),
            })?;
            to_record(py, &verification)
        }
    }

    #[pyfunction]
    fn run_directory(
        py: Python,
        input: PathBuf,
        output: Option<PathBuf>,
        options: &Bound<PyAny>,
        output_options: &Bound<PyAny>,
        progress: Callback,
    ) -> PyResult<RawRecord> {
        let (layout, external_data, verify): (_, _, bool) = parse_options(output_options)?;
        let verify = verify.then(Default::default);
        let job = Job { layout, external_data, verify, ..parse_job(options)? };
        let report = background::run(py, progress.as_ref(), |observer| {
            Job { observer: Some(observer), ..job }.run_directory(&input, output.as_deref())
        })?;
        to_record(py, &report)
    }

    #[pyfunction]
    fn export_checkpoint(
        py: Python,
        input: PathBuf,
        output: Option<PathBuf>,
        options: &Bound<PyAny>,
        progress: Callback,
    ) -> PyResult<RawRecord> {
        let options = parse_options(options)?;
        let export = background::run(py, progress.as_ref(), |observer| {
            source::export_checkpoint(&input, output.as_deref(), &options, Some(&observer))
        })?;
        to_record(py, &export)
    }

    #[pyfunction]
    fn set_python_interpreter(path: PathBuf) {
        source::set_python_interpreter(path);
    }

    #[pyfunction]
    fn bench(
        py: Python,
        models: Vec<(String, Py<Model>)>,
        options: &Bound<PyAny>,
    ) -> PyResult<RawRecord> {
        let options = parse_options(options)?;
        let models: Vec<_> =
            models.iter().map(|(name, wrapper)| (name.clone(), &wrapper.get().model)).collect();
        to_record(py, &background::run(py, None, |_| onnxforge::bench::bench(&models, &options))?)
    }

    #[pyfunction]
    fn evaluate(
        py: Python,
        paths: Vec<PathBuf>,
        options: &Bound<PyAny>,
        report: Option<PathBuf>,
        progress: Callback,
    ) -> PyResult<RawRecord> {
        let options = parse_options(options)?;
        let evaluation = background::run(py, progress.as_ref(), |observer| {
            let evaluation = onnxforge::evaluate::evaluate(&paths, &options, Some(&*observer))?;
            report.iter().try_for_each(|path| evaluation.save_html(path)).map(|()| evaluation)
        })?;
        to_record(py, &evaluation)
    }

    #[pyfunction]
    fn set_runtime_package_directory(directory: PathBuf) {
        onnxforge::runtime::set_package_directory(directory);
    }

    #[pyfunction]
    fn main(py: Python, arguments: Vec<OsString>) -> u8 {
        py.detach(|| onnxforge::cli::main(arguments))
    }
}
