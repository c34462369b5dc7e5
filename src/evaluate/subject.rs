//! One of the evaluated models, in a session.

use std::path::{Path, PathBuf};
use std::time::Instant;

use onnxforge_ir::{Error, Model, Result, Tensor};

use crate::dataset::TextInputs;
use crate::job::find_named_graph;
use crate::runtime::{GraphOptimizations, Implementation, OutputValue, Session};
use crate::source::Source;
use crate::verify::{OutputKind, find_main_output};

/// In order of preference, for a directory with several graphs.
const GRAPH_FILES: [&str; 4] =
    ["model.onnx", "decoder_model_merged.onnx", "decoder_model.onnx", "decoder.onnx"];

pub(super) struct Subject {
    pub graph_path: PathBuf,
    pub model: Model,
    pub inputs: TextInputs,
    session: Session,
    output: String,
    pub output_kind: OutputKind,
    token_count: usize,
    seconds: f64,
}

fn find_graph(path: &Path) -> Result<PathBuf> {
    let source = Source::resolve(path, None)?;
    find_named_graph(&source.path, &GRAPH_FILES).map_or_else(|| source.find_single_graph(), Ok)
}

impl Subject {
    pub fn load(path: &Path) -> Result<Self> {
        let graph_path = find_graph(path)?;
        let model = Model::load(&graph_path)?;
        let name_file = |error| match error {
            Error::Usage(reason) => Error::Usage(format!("{}: {reason}", graph_path.display())),
            other => other.in_file(&graph_path),
        };
        let inputs = TextInputs::new(&model).map_err(name_file)?;
        let (output, output_kind) =
            find_main_output(&model, &inputs.signature).ok_or_else(|| {
                name_file(Error::unsupported_model("it has no output besides caches".into()))
            })?;
        let session = Session::new(&model, GraphOptimizations::Enabled, Implementation::Kernels)?;
        Ok(Self {
            graph_path,
            model,
            inputs,
            session,
            output,
            output_kind,
            token_count: 0,
            seconds: 0.0,
        })
    }

    /// The output for one sequence: `[positions, width]`, or `[width]` for the whole sequence.
    pub fn run(&mut self, tokens: &[u32], encoder_tokens: &[u32]) -> Result<Tensor> {
        let feeds = self.inputs.build_decoder_feeds(tokens, encoder_tokens)?;
        let start = Instant::now();
        let output = self.session.run(&feeds)?.remove(&self.output);
        self.seconds += start.elapsed().as_secs_f64();
        self.token_count += tokens.len();
        let extract_sequence = |tensor: Tensor| {
            // A model with fixed sizes has further rows, and padding.
            let dims = match *tensor.dims() {
                _ if tensor.is_empty() => return None,
                [_, length, width] => vec![length.min(tokens.len()), width],
                [_, width] => vec![width],
                [_] => vec![1],
                _ => return None,
            };
            let size =
                Tensor::size_of(tensor.dtype(), &dims).filter(|_| tensor.dtype().is_float())?;
            tensor.reshaped(&dims).or_else(|| {
                Some(Tensor::from_bytes(tensor.dtype(), &dims, tensor.bytes()[..size].to_vec()))
            })
        };
        output
            .as_ref()
            .and_then(OutputValue::as_tensor)
            .cloned()
            .and_then(extract_sequence)
            .ok_or_else(|| {
                let reason =
                    format!("its output {:?} is not a float tensor of rank 1 to 3", self.output);
                Error::unsupported_model(reason).in_file(&self.graph_path)
            })
    }

    /// Forgets the runs so far, of which the first is slower.
    pub fn reset_timing(&mut self) {
        (self.token_count, self.seconds) = (0, 0.0);
    }

    pub fn get_tokens_per_second(&self) -> f64 {
        self.token_count as f64 / self.seconds
    }
}
