//! The bindings of text generation.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use onnxforge::generate::{self, Prompt};
use onnxforge::ir::Tensor;
use onnxforge::source::Source;
use pyo3::prelude::*;

use crate::background::{self, UsageError, convert_error};
use crate::parse_options;

/// The ONNX code of the element type, the shape, and the little-endian bytes.
type RawArray = (i64, Vec<usize>, Vec<u8>);

fn convert_array((code, dims, bytes): RawArray) -> PyResult<Tensor> {
    let dtype = onnxforge::ir::DType::from_code(code);
    match Tensor::size_of(dtype, &dims) == Some(bytes.len()) {
        true => Ok(Tensor::from_bytes(dtype, &dims, bytes)),
        false => Err(UsageError::new_err("the size of an array does not match its shape")),
    }
}

#[pyclass(frozen)]
pub struct TextGenerator(generate::TextGenerator);

#[pyclass(frozen)]
pub struct TokenStream(Mutex<generate::TokenStream>);

#[pyclass(frozen)]
pub struct TextDecoder(Mutex<generate::TextDecoder>);

#[pymethods]
impl TextGenerator {
    #[new]
    fn new(py: Python, path: PathBuf, thread_count: Option<NonZeroUsize>) -> PyResult<Self> {
        background::run(py, None, |observer| {
            let source = Source::resolve(&path, Some(&observer))?;
            generate::TextGenerator::load(source.path, thread_count).map(Self)
        })
    }

    fn encode(&self, prompt: &str, options: &Bound<PyAny>) -> PyResult<Vec<u32>> {
        self.0.encode(prompt, &parse_options(options)?).map_err(convert_error)
    }

    fn create_text_decoder(&self, prompt_ids: Vec<u32>) -> PyResult<TextDecoder> {
        Ok(TextDecoder(self.0.create_text_decoder(&prompt_ids).map_err(convert_error)?.into()))
    }

    fn start(
        &self,
        py: Python,
        token_ids: Vec<Vec<u32>>,
        embeddings: Option<RawArray>,
        encoder_inputs: BTreeMap<String, RawArray>,
        options: &Bound<PyAny>,
    ) -> PyResult<TokenStream> {
        let convert_entry = |(name, array)| Ok((name, convert_array(array)?));
        let prompt = Prompt {
            token_ids,
            embeddings: embeddings.map(convert_array).transpose()?,
            encoder_inputs: encoder_inputs
                .into_iter()
                .map(convert_entry)
                .collect::<PyResult<_>>()?,
        };
        let options = parse_options(options)?;
        background::run(py, None, |_| {
            Ok(TokenStream(self.0.stream_tokens(prompt, &options)?.into()))
        })
    }
}

#[pymethods]
impl TokenStream {
    fn generate_step(&self, py: Python) -> PyResult<Option<Vec<Option<u32>>>> {
        let step = py.detach(|| self.0.lock().unwrap_or_else(PoisonError::into_inner).next());
        step.transpose().map_err(convert_error)
    }
}

#[pymethods]
impl TextDecoder {
    fn push(&self, token: u32) -> PyResult<String> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(token).map_err(convert_error)
    }
}
