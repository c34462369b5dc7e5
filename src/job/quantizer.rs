//! Builds and runs the pipeline of a quantization mode, within its budgets.

use std::sync::Arc;

use onnxforge_ir::{BudgetError, Error, Model, Result, SaveOptions, TemporaryDirectory};
use onnxforge_passes::{
    Calibrator, ConvertFp16, Findings, QuantizeInt4, QuantizeInt8, QuantizeStatic, Selection,
    SizeBudget,
};

use super::calibration::{self, RuntimeCalibrator};
use super::{Calibration, Job, QuantizationMode, QuantizeOptions, budget};
use crate::report::Report;

const UNCALIBRATED_NOTE: &str = "without ONNX Runtime or --calibration there are no activation statistics, which costs accuracy";

#[derive(Clone)]
pub(super) struct Quantizer<'a> {
    pub job: &'a Job,
    pub original: &'a Model,
    pub options: &'a QuantizeOptions,
    /// Shared by all runs, so that its samples are generated once.
    calibrator: Option<Arc<RuntimeCalibrator>>,
}

/// Returns the quantized model, and puts the findings and notes into `report`.
pub(super) fn quantize(
    job: &Job,
    options: &QuantizeOptions,
    original: &Model,
    report: &mut Report,
) -> Result<Model> {
    options.iter_data_paths().try_for_each(|path| calibration::validate_data(original, path))?;
    let create_calibrator =
        |data| Arc::new(RuntimeCalibrator::new_unchecked(original, data, job.observer.clone()));
    let calibrator = match &options.mode {
        QuantizationMode::Int4 { calibration: None, .. } => {
            let calibrator =
                calibration::can_generate_inputs(original).then(|| create_calibrator(None));
            report.notes.extend(calibrator.is_none().then(|| UNCALIBRATED_NOTE.to_owned()));
            calibrator
        }
        QuantizationMode::Int4 { calibration: Some(Calibration::Disabled), .. } => None,
        QuantizationMode::Int4 { .. }
        | QuantizationMode::CalibratedInt8 { .. }
        | QuantizationMode::StaticInt8 { .. } => {
            Some(create_calibrator(options.mode.get_calibration_path().map(Into::into)))
        }
        _ => None,
    };
    let quantizer = Quantizer { job, original, options, calibrator };
    let mut selection = options.selection.clone();
    if let Some(budget) = &options.budget {
        report.kept_in_float = budget::select_float_weights(&quantizer, budget)?;
        selection.kept_in_float.extend(report.kept_in_float.iter().cloned());
    }
    let (model, findings) = match options.mode {
        QuantizationMode::Int4 { max_size: Some(max_size), .. } => {
            quantizer.run_within_size(&selection, max_size)?
        }
        _ => quantizer.run(&selection, SizeBudget::default())?,
    };
    report.findings = findings;
    report.notes.extend(quantizer.calibrator.and_then(|calibrator| calibrator.describe_samples()));
    Ok(model)
}

impl Quantizer<'_> {
    /// The same mode without error feedback, which takes seconds.
    pub fn without_feedback(&self) -> Self {
        let is_static = matches!(self.options.mode, QuantizationMode::StaticInt8 { .. });
        Self { calibrator: self.calibrator.clone().filter(|_| is_static), ..*self }
    }

    pub fn run(&self, selection: &Selection, size_budget: SizeBudget) -> Result<(Model, Findings)> {
        let (pipeline, selection) = (self.job.build_pipeline(), selection.clone());
        let calibrator = self.calibrator.clone().map(|own| own as Arc<dyn Calibrator>);
        let pipeline = match self.options.mode {
            QuantizationMode::DynamicInt8 => {
                pipeline.then(QuantizeInt8 { selection, ..Default::default() })
            }
            QuantizationMode::WeightOnlyInt8 => {
                pipeline.then(QuantizeInt8 { selection, weights_only: true, calibrator })
            }
            QuantizationMode::CalibratedInt8 { weights_only, .. } => {
                pipeline.then(QuantizeInt8 { selection, weights_only, calibrator })
            }
            QuantizationMode::StaticInt8 { percentile, .. } => {
                let calibrator = calibrator
                    .ok_or_else(|| Error::Internal("static int8 has no calibrator".into()))?;
                pipeline.then(QuantizeStatic { selection, calibrator, percentile })
            }
            QuantizationMode::Int4 { block_size, fp16, .. } => {
                let block_size = block_size.unwrap_or(QuantizeInt4::default().block_size);
                let pipeline = pipeline.then(QuantizeInt4 {
                    selection: selection.clone(),
                    block_size,
                    calibrator,
                    size_budget,
                });
                if fp16 { pipeline.then(ConvertFp16 { selection }) } else { pipeline }
            }
            QuantizationMode::Fp16 => pipeline.then(ConvertFp16 { selection }),
        };
        let mut model = self.original.clone();
        let findings = pipeline.run(&mut model)?;
        Ok((model, findings))
    }

    /// Tables keep 8 bits if that fits, and the remaining bytes go to the other weights.
    fn run_within_size(&self, selection: &Selection, max_size: u64) -> Result<(Model, Findings)> {
        /// For the function bodies that a mix of precisions adds.
        const RESERVED_BYTES: u64 = 1 << 14;
        let measure_smallest = |has_int4_tables| {
            let budget = SizeBudget { has_int4_tables, extra_bytes: Some(0) };
            self.measure_size(&self.without_feedback().run(selection, budget)?.0)
        };
        let mut smallest_size = measure_smallest(false)?;
        let has_int4_tables = smallest_size > max_size;
        if has_int4_tables {
            smallest_size = smallest_size.min(measure_smallest(true)?);
        }
        let mut extra_bytes = (max_size.checked_sub(smallest_size))
            .ok_or(BudgetError::TooLarge { max_size, smallest_size })?
            .saturating_sub(RESERVED_BYTES);
        loop {
            let (model, findings) = self
                .run(selection, SizeBudget { has_int4_tables, extra_bytes: Some(extra_bytes) })?;
            let size = self.measure_size(&model)?;
            match size.saturating_sub(max_size) {
                0 => return Ok((model, findings)),
                _ if extra_bytes == 0 => {
                    return Err(BudgetError::TooLarge { max_size, smallest_size: size }.into());
                }
                excess => {
                    extra_bytes = extra_bytes
                        .min(size.saturating_sub(smallest_size))
                        .saturating_sub(excess + RESERVED_BYTES)
                }
            }
        }
    }

    fn measure_size(&self, model: &Model) -> Result<u64> {
        // Each weight in external data repeats the file's name, which is not known yet.
        let (directory, long_name) = (TemporaryDirectory::new()?, "m".repeat(200));
        let options = SaveOptions { external_data: self.job.external_data, ..Default::default() };
        Ok(model.save_with(directory.path().join(long_name), &options)?.bytes)
    }
}
