//! One `optimize` or `quantize`, from options to a report.

mod budget;
mod calibration;
mod directory;
mod layout;
mod options;
mod quantize_flags;
mod quantize_options;
mod quantizer;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use onnxforge_ir::{Error, Model, OverwriteCheck, Result, SaveOptions};
use onnxforge_passes::{Observer, Pipeline, restore_growing_caches};

pub use calibration::RuntimeCalibrator;
pub use layout::Layout;
pub(crate) use layout::{find_named_graph, list_layout_paths};
pub use options::OptimizeOptions;
pub(crate) use quantize_flags::QuantizeFlags;
pub use quantize_options::{Calibration, ErrorBudget, QuantizationMode, QuantizeOptions};

use crate::dataset::list_npz_files;
use crate::files::{OutputName, OverwritePolicy};
use crate::report::{NOTHING_QUANTIZED, Report, Storage, measure_layer_sizes};
use crate::runtime;
use crate::source::Source;
use crate::verify::signature::Signature;
use crate::verify::{self, VerifyOptions};

const KERNEL_NOTE: &str = "it runs on any ONNX Runtime, and faster with onnxforge's kernels: onnxforge.create_session(path)";

/// One `optimize` or `quantize` command, for a model in memory, a file or a directory.
#[derive(Clone, Default)]
pub struct Job {
    /// The level, the target and the passes.
    pub optimize: OptimizeOptions,
    /// `None` only optimizes.
    pub quantize: Option<QuantizeOptions>,
    /// Put weights in `<output>.data` even if they would fit in the model's file.
    pub external_data: bool,
    /// The structure of an output directory.
    pub layout: Layout,
    /// Compare the result with the input in ONNX Runtime.
    pub verify: Option<VerifyOptions>,
    /// Receives the current task and its progress; returns false to stop.
    pub observer: Option<Arc<Observer>>,
}

impl Job {
    /// `model.onnx` gives `model-opt.onnx` or `model-int8.onnx`.
    pub fn derive_output_path(&self, input: &Path) -> PathBuf {
        let mut name = input.file_stem().unwrap_or_default().to_owned();
        name.push(self.get_output_suffix());
        name.push(".onnx");
        input.with_file_name(name)
    }

    fn get_output_suffix(&self) -> &'static str {
        self.quantize.as_ref().map_or("-opt", |options| options.mode.get_suffix())
    }

    /// Rewrites a model in memory. No weight is computed until the result is saved.
    pub fn apply(&self, original: &Model) -> Result<(Model, Report)> {
        self.validate()?;
        let start = Instant::now();
        let mut report = Report::default();
        let mut original = original.clone();
        let had_shared_buffers = restore_growing_caches(&mut original);
        let (mut model, original) = (original.clone(), &original);
        match &self.quantize {
            None => report.findings = self.build_pipeline().run(&mut model)?,
            Some(options) => model = quantizer::quantize(self, options, original, &mut report)?,
        }
        self.optimize.check_dumped_passes(&report.findings)?;
        if let Some(options) = &self.quantize {
            let is_fp16 = options.mode == QuantizationMode::Fp16;
            report.storage = Some(Storage::measure(&model, &report.findings, is_fp16));
            if !report.has_quantized() {
                report.notes.push(NOTHING_QUANTIZED.into());
            }
        }
        if had_shared_buffers || self.layout == Layout::Genai {
            let is_shared = Signature::infer(&model)?.share_cache_buffers(&mut model);
            if had_shared_buffers && !is_shared {
                let reason = "its caches are shared buffers, which these options cannot keep";
                return Err(Error::Usage(format!("{reason}; start from the exported model")));
            }
        }
        if runtime::calls_kernels(&model) {
            report.notes.push(KERNEL_NOTE.into());
        }
        report.layers = measure_layer_sizes(original, &model);
        report.seconds = start.elapsed().as_secs_f64();
        Ok((model, report))
    }

    fn build_pipeline(&self) -> Pipeline {
        let pipeline = self.optimize.build_pipeline();
        match self.observer.clone() {
            Some(observer) => {
                pipeline.observe(move |task, done, total| observer(task, done, total))
            }
            None => pipeline,
        }
    }

    fn validate(&self) -> Result<()> {
        self.quantize.iter().try_for_each(QuantizeOptions::check_ranges).map_err(Error::Usage)?;
        self.verify.iter().try_for_each(VerifyOptions::validate)
    }

    fn iter_data_paths(&self) -> impl Iterator<Item = &Path> {
        let calibration = self.quantize.iter().flat_map(QuantizeOptions::iter_data_paths);
        calibration.chain(self.verify.iter().filter_map(|options| options.inputs.as_deref()))
    }

    /// A policy that protects the data files in the options.
    fn create_overwrite_policy(&self) -> OverwritePolicy {
        let mut policy = OverwritePolicy::default();
        policy.add_inputs(
            self.iter_data_paths().flat_map(|path| list_npz_files(path).unwrap_or_default()),
        );
        policy
    }

    /// Loads, rewrites, writes and optionally verifies one file. `output` is a file, or a directory
    /// if it exists as one or ends in a separator; it defaults to [`Job::derive_output_path`].
    pub fn run(&self, input: &Path, output: Option<&Path>) -> Result<Report> {
        let source = Source::resolve(input, self.observer.as_ref())?;
        if self.layout != Layout::Input {
            let reason = "takes a directory with the model's configs, but the input is";
            return Err(Error::Usage(format!("--layout {reason} {}", input.display())));
        }
        let nominal_path = source.nominal_path.as_deref().unwrap_or(input);
        self.run_file(&source.path, nominal_path, output, &mut self.create_overwrite_policy())
    }

    /// Without `output`, the result is named after `nominal_path`.
    fn run_file(
        &self,
        input: &Path,
        nominal_path: &Path,
        output: Option<&Path>,
        policy: &mut OverwritePolicy,
    ) -> Result<Report> {
        let start = Instant::now();
        let original = Model::load(input)?;
        if self.verify.is_some() {
            runtime::load_library()?;
        }
        let load_seconds = start.elapsed().as_secs_f64();
        let (model, mut report) = self.apply(&original).map_err(|error| error.in_file(input))?;
        report.findings.add_time("load", load_seconds);
        report.input = Some(input.to_owned());
        let (output, name) = match output {
            Some(path)
                if path.is_dir() || path.to_string_lossy().ends_with(std::path::is_separator) =>
            {
                std::fs::create_dir_all(path).map_err(Error::io("create", path))?;
                (path.join(input.file_name().unwrap_or_default()), OutputName::Explicit)
            }
            Some(path) => (path.to_owned(), OutputName::Explicit),
            None => (self.derive_output_path(nominal_path), OutputName::Derived),
        };
        let check_overwrite = |path: &Path| policy.check_model_file(path, &output, name);
        self.write_model(&model, &output, &check_overwrite, &mut report)?;
        policy.add_outputs(report.output.iter().chain(&report.data_file));
        report.seconds = start.elapsed().as_secs_f64();
        if let Some(options) = &self.verify {
            report.verification =
                Some(verify::compare(&original, &Model::load(&output)?, options)?);
        }
        Ok(report)
    }

    /// Writes the result of [`Job::apply`], and completes its report.
    pub fn save(&self, model: &Model, output: &Path, report: &mut Report) -> Result<()> {
        let policy = self.create_overwrite_policy();
        let check_overwrite =
            |path: &Path| policy.check_model_file(path, output, OutputName::Explicit);
        self.write_model(model, output, &check_overwrite, report)
    }

    fn write_model(
        &self,
        model: &Model,
        output: &Path,
        check_overwrite: &OverwriteCheck,
        report: &mut Report,
    ) -> Result<()> {
        let start = Instant::now();
        let progress = |done, total| {
            self.observer.as_ref().is_none_or(|observer| observer("writing", done, total))
        };
        let options = SaveOptions {
            external_data: self.external_data,
            data_suffix: self.layout.get_data_suffix(),
            progress: Some(&progress),
            check_overwrite: Some(check_overwrite),
        };
        let saved = model.save_with(output, &options)?;
        report.findings.add_time("write", start.elapsed().as_secs_f64());
        report.seconds += start.elapsed().as_secs_f64();
        (report.output, report.data_file) = (Some(saved.path), saved.data_path);
        (report.bytes_before, report.bytes_after) = (model.loaded_bytes(), Some(saved.bytes));
        report.replaced = saved.replaced;
        Ok(())
    }
}
