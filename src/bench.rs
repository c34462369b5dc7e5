//! Load time and latency in ONNX Runtime. Runs are interleaved, so that all models see the same load.

use std::fmt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use itertools::Itertools;
use onnxforge_ir::{Error, Model, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::dataset::{COMPARED_WINDOW_COUNT, Dataset};
use crate::report::format::{ByteSize, Count, Escaped};
use crate::runtime::{self, GraphOptimizations, Implementation, KernelSupport, Session, TensorMap};
use crate::verify::{Scenario, Signature};

/// The options of `bench`.
#[derive(Clone, Debug, Default, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
#[serde(default, deny_unknown_fields)]
pub struct BenchOptions {
    /// Inputs to use instead of generated ones: an .npz file, or a directory of them
    #[cfg_attr(feature = "cli", arg(long, value_name = "DATA"))]
    pub inputs: Option<PathBuf>,
    /// The length of the generated sequence [default: 128]
    #[cfg_attr(feature = "cli", arg(long, value_name = "N"))]
    pub tokens: Option<usize>,
    /// How long to measure each model on each input [default: 1]
    #[cfg_attr(feature = "cli", arg(long, value_name = "S"))]
    pub seconds: Option<f64>,
}

/// The result of `bench`.
#[derive(Clone, Debug, JsonSchema, Serialize)]
pub struct Benchmark {
    /// The number of intra-op threads.
    pub threads: usize,
    /// A description of each input that was timed.
    pub runs: Vec<String>,
    /// The times of each model, in the order given.
    pub models: Vec<ModelTiming>,
    /// Remarks on the run.
    pub notes: Vec<String>,
}

/// The times of one model.
#[derive(Clone, Debug, JsonSchema, Serialize)]
pub struct ModelTiming {
    /// Its path, or the name that the caller gave.
    pub name: String,
    /// Its size with its external data.
    pub bytes: u64,
    /// The time to create a session.
    pub load_seconds: f64,
    /// The median latency for each of the runs.
    pub milliseconds: Vec<f64>,
    /// For a decoder on generated inputs: the speed of the prefill run, and of the decode run.
    pub tokens_per_second: Vec<f64>,
    /// For a model that calls onnxforge's kernels, its times with them registered. The times above
    /// are then those of the function bodies.
    pub with_kernels: Option<Box<ModelTiming>>,
}

const MIN_ROUNDS: usize = 5;
const WARM_UP: Duration = Duration::from_millis(50);

/// Times the named `models`. Inputs are generated for the first, and must suit the others.
pub fn bench(models: &[(String, &Model)], options: &BenchOptions) -> Result<Benchmark> {
    let seconds = Duration::try_from_secs_f64(options.seconds.unwrap_or(1.0))
        .ok()
        .filter(|time| time.as_secs() < 86_400);
    let seconds = seconds
        .ok_or_else(|| Error::Usage("--seconds must be at least 0 and less than 86400".into()))?;
    let (_, first) =
        models.first().ok_or_else(|| Error::Usage("there is no model to time".into()))?;
    runtime::load_library()?;
    let (mut sessions, mut timings) = (Vec::new(), Vec::new());
    let mut notes = Vec::new();
    for (name, model) in models {
        let support = KernelSupport::detect(model)?;
        notes.extend(support.note);
        let kernels = support.is_available.then_some(Implementation::Kernels);
        for implementation in [Implementation::FunctionBodies].into_iter().chain(kernels) {
            let start = Instant::now();
            sessions.push(Session::new(model, GraphOptimizations::Enabled, implementation)?);
            let timing = ModelTiming {
                name: name.clone(),
                bytes: model.loaded_bytes(),
                load_seconds: start.elapsed().as_secs_f64(),
                milliseconds: Vec::new(),
                tokens_per_second: Vec::new(),
                with_kernels: None,
            };
            timings.push((implementation, timing));
        }
    }
    let session_count = sessions.len() as u32;
    let runs = prepare_inputs(first, &mut sessions[0], options)?;
    for BenchmarkRun { feeds, token_count, .. } in &runs {
        let (mut times, start) = (vec![Vec::new(); sessions.len()], Instant::now());
        for round in (1..)
            .take_while(|&round| round <= MIN_ROUNDS || start.elapsed() < seconds * session_count)
        {
            for (session, samples) in sessions.iter_mut().zip(&mut times) {
                // Until the last session's threads have stopped spinning, and the caches are refilled.
                let slot_start = Instant::now();
                while slot_start.elapsed() < WARM_UP {
                    session.measure_seconds(feeds)?;
                }
                while slot_start.elapsed() < 2 * WARM_UP || samples.len() < round {
                    samples.push(session.measure_seconds(feeds)?);
                }
            }
        }
        for ((_, model), mut samples) in timings.iter_mut().zip(times) {
            samples.sort_by(f64::total_cmp);
            let median = samples[samples.len() / 2];
            model.milliseconds.push(median * 1e3);
            model.tokens_per_second.extend(token_count.map(|count| count as f64 / median));
        }
    }
    let mut models = Vec::<ModelTiming>::new();
    for (implementation, timing) in timings {
        match models.last_mut().filter(|_| implementation == Implementation::Kernels) {
            Some(model) => model.with_kernels = Some(Box::new(timing)),
            None => models.push(timing),
        }
    }
    Ok(Benchmark {
        threads: rayon::current_num_threads(),
        runs: runs.into_iter().map(|run| run.description).collect(),
        models,
        notes: notes.into_iter().unique().map(str::to_owned).collect(),
    })
}

struct BenchmarkRun {
    description: String,
    feeds: TensorMap,
    /// The number of tokens that a decoder processes in this run.
    token_count: Option<usize>,
}

/// A whole sequence and, for a decoder, one more token on its cache.
fn prepare_inputs(
    model: &Model,
    session: &mut Session,
    options: &BenchOptions,
) -> Result<Vec<BenchmarkRun>> {
    if let Some(path) = &options.inputs {
        let dataset = Dataset::open(path, model, COMPARED_WINDOW_COUNT)?;
        return dataset
            .iter_samples()
            .map_ok(|sample| BenchmarkRun {
                description: sample.description,
                feeds: sample.arrays,
                token_count: None,
            })
            .collect();
    }
    let (signature, run) = (Signature::infer(model)?, &mut |feeds: &TensorMap| session.run(feeds));
    let settings = signature.find_settings(options.tokens.unwrap_or(128).clamp(1, 1 << 20), run)?;
    let later_token_counts = Vec::from_iter(signature.has_cache().then_some(1));
    let (steps, _) =
        Scenario { later_token_counts, ..Scenario::new(settings) }.run_steps(&signature, run);
    let runs = steps.into_iter().zip([settings.token_count, 1]).map(|(step, count)| BenchmarkRun {
        description: step.description,
        feeds: step.feeds,
        token_count: signature.has_cache().then_some(count * settings.batch_size),
    });
    Ok(runs.collect())
}

impl fmt::Display for Benchmark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rows = Vec::new();
        for model in &self.models {
            let name = Escaped(&model.name);
            match &model.with_kernels {
                Some(with_kernels) => rows.extend([
                    (format!("{name} (function bodies)"), model),
                    (format!("{name} (onnxforge's kernels)"), with_kernels),
                ]),
                None => rows.push((name.to_string(), model)),
            }
        }
        let width = rows.iter().map(|(label, _)| label.chars().count()).max().unwrap_or(0).min(100);
        writeln!(f, "loading, with {}", Count(self.threads, "thread"))?;
        for (label, timing) in &rows {
            writeln!(
                f,
                "  {label:width$}  {:>9.2} s   {}",
                timing.load_seconds,
                ByteSize(timing.bytes)
            )?;
        }
        for (index, run) in self.runs.iter().enumerate() {
            writeln!(f, "{}", Escaped(run))?;
            for (label, timing) in &rows {
                let (latency, baseline) =
                    (timing.milliseconds[index], self.models[0].milliseconds[index]);
                let speed = timing
                    .tokens_per_second
                    .get(index)
                    .map(|speed| format!("  {speed:>8.1} tokens/s"));
                let speed = speed.unwrap_or_default();
                writeln!(
                    f,
                    "  {label:width$}  {latency:>9.2} ms  {:.2}x{speed}",
                    baseline / latency
                )?;
            }
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "note: {note}"))
    }
}
