use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

use super::generate::GenerateArgs;
use crate::bench::BenchOptions;
use crate::evaluate::EvaluateOptions;
use crate::job::QuantizeFlags;
use crate::source::ExportOptions;
use crate::verify::VerifyOptions;
use crate::{Layout, OptimizeOptions};

const EXAMPLES: &str = "\
Examples:
  onnxforge optimize --level 1 model.onnx       writes model-opt.onnx
  onnxforge quantize --int8 model.onnx          optimizes too; writes model-int8.onnx
  onnxforge quantize --int8 export/ -o small/   every graph of an export
  onnxforge quantize --int4 hf://ORG/NAME       from the Hugging Face Hub; writes NAME-int4/
  onnxforge verify model.onnx model-int8.onnx   compares their outputs
  onnxforge evaluate export/ small/ --text FILE quality on your text
  onnxforge generate small/ \"A prompt\"          streams text, then tokens/s

Wherever a directory is expected, hf://ORG/NAME[@REVISION] or a checkpoint works too.

Exit status: 0 success, 1 a comparison or an error budget failed or was inconclusive,
2 bad input or usage, 130 interrupted.";

/// A graph optimizer and post-training quantizer for ONNX models.
#[derive(Parser)]
#[command(name = "onnxforge", bin_name = "onnxforge", version, after_help = EXAMPLES)]
pub(super) struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print the report as JSON
    #[arg(long, global = true, help_heading = "General")]
    pub json: bool,
    /// List every node and output in the report
    #[arg(short, long, global = true, help_heading = "General")]
    pub verbose: bool,
    /// The number of threads [default: one for each core]
    #[arg(long, global = true, value_name = "N", help_heading = "General")]
    pub threads: Option<NonZeroUsize>,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Clean up and fuse; results stay the same to float rounding
    Optimize(RewriteArgs),
    /// Optimize, then store and compute in fewer bits
    Quantize {
        #[command(flatten)]
        quantize: QuantizeFlags,
        #[command(flatten)]
        rewrite: RewriteArgs,
    },
    /// Compare two models, or check one against saved outputs or for export errors
    ///
    /// With one model and no --expect, it checks that each dynamic dimension works at several
    /// sizes, and that cached decoding steps agree with the full pass.
    Verify {
        /// The original model: an .onnx file, or a directory of them
        original: PathBuf,
        /// The optimized or quantized model to compare with it
        new: Option<PathBuf>,
        /// Expected outputs by name, with their inputs: an .npz file, or a directory
        #[arg(long, value_name = "DATA", conflicts_with = "new")]
        expect: Option<PathBuf>,
        #[command(flatten)]
        options: VerifyOptions,
        /// Also write the result as a self-contained HTML page
        #[arg(long, value_name = "FILE.html")]
        report: Option<PathBuf>,
    },
    /// Measure the quality of models on your text, beside their size and speed
    Evaluate {
        /// The reference, then the models to compare with it: .onnx files or export directories
        #[arg(required = true)]
        models: Vec<PathBuf>,
        #[command(flatten)]
        options: EvaluateOptions,
        /// Also write the result as a self-contained HTML page
        #[arg(long, value_name = "FILE.html")]
        report: Option<PathBuf>,
    },
    /// Show inputs, outputs, caches, operators, and the largest weights
    Inspect {
        /// An .onnx file, or a directory of them
        model: PathBuf,
    },
    /// Time models side by side in ONNX Runtime
    Bench {
        /// .onnx files that take the same inputs, or directories of them
        #[arg(required = true)]
        models: Vec<PathBuf>,
        #[command(flatten)]
        options: BenchOptions,
    },
    /// Generate text with a language model, and report tokens/s
    Generate(GenerateArgs),
    /// Export a Transformers checkpoint to ONNX; needs `pip install "onnxforge[export]"`
    Export {
        /// A directory with config.json and weights, or hf://ORG/NAME[@REVISION]
        checkpoint: PathBuf,
        /// The directory to write [default: NAME-onnx]
        #[arg(short, long, value_name = "DIRECTORY")]
        output: Option<PathBuf>,
        #[command(flatten)]
        options: ExportOptions,
    },
    /// List the passes that --passes and --skip-pass take
    Passes,
}

#[derive(Args)]
#[command(next_help_heading = "Files and reports")]
pub(super) struct RewriteArgs {
    /// An .onnx file, a directory of them, a checkpoint or hf://ORG/NAME; it is never overwritten
    #[arg(help_heading = "Arguments")]
    pub model: PathBuf,
    /// The file or directory to write [default: beside the input, with a suffix such as -opt]
    #[arg(short, long, value_name = "PATH")]
    pub output: Option<PathBuf>,
    /// The structure of the output directory
    #[arg(long, value_enum, default_value_t)]
    pub layout: Layout,
    /// Put the weights in <OUTPUT>.data, which is automatic above 2 GB
    #[arg(long)]
    pub external_data: bool,
    /// Compare the result with the input in ONNX Runtime
    #[arg(long)]
    pub verify: bool,
    #[command(flatten)]
    pub verify_options: VerifyOptions,
    /// Also write the report as a self-contained HTML page
    #[arg(long, value_name = "FILE.html")]
    pub report: Option<PathBuf>,
    /// Show the time that each pass took
    #[arg(long)]
    pub timings: bool,
    #[command(flatten)]
    pub optimize: OptimizeOptions,
}
