//! The command line.

mod args;
mod generate;
mod output;
mod progress;
mod signals;

use std::convert::identity;
use std::ffi::OsString;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use clap::Parser;
use itertools::Itertools;
use onnxforge_ir::{Error, Model, Result, write_atomically};
use onnxforge_passes::Pipeline;
use serde::Serialize;
use serde_json::json;

use crate::evaluate::evaluate;
use crate::files::DirectoryListing;
use crate::files::names::is_merged_into;
use crate::job::list_layout_paths;
use crate::report::format::Escaped;
use crate::report::html::check_html_path;
use crate::report::{self, Report, get_exit_status};
use crate::source::{self, Source};
use crate::verify::{self, Verification, VerifyOptions};
use crate::{Job, QuantizeOptions, bench, inspect, runtime};
use args::{Cli, Command, RewriteArgs};
use output::{format_json, print_error, print_text};

/// Runs a command, and returns its exit status. It installs process-wide signal handlers.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let cli = match Cli::try_parse_from(arguments) {
        Ok(cli) => cli,
        Err(usage) => return usage.print().map_or(2, |()| usage.exit_code() as u8),
    };
    signals::install_handler();
    // This fails only if the embedding program has configured the pool.
    let _ = rayon::ThreadPoolBuilder::new()
        .num_threads(cli.threads.map_or(0, |count| count.get().min(1024)))
        .build_global();
    cli.run().unwrap_or_else(|error| {
        print_error(&error);
        get_exit_status(&error)
    })
}

impl Cli {
    fn run(&self) -> Result<u8> {
        match &self.command {
            Command::Optimize(rewrite) => self.rewrite(rewrite, None),
            Command::Quantize { quantize, rewrite } => {
                self.rewrite(rewrite, Some(quantize.clone().try_into().map_err(Error::Usage)?))
            }
            Command::Verify { original, new, expect, options, report } => {
                let paths = [original].into_iter().chain(new).map(PathBuf::as_path).collect_vec();
                self.verify(&paths, expect.as_deref(), options, report.as_deref())
            }
            Command::Evaluate { models, options, report } => {
                check_html_path(
                    report.as_deref(),
                    &models.iter().map(PathBuf::as_path).collect_vec(),
                )?;
                let evaluation = evaluate(models, options, progress::create_observer().as_deref())?;
                self.print_report(&evaluation, &evaluation)?;
                report.iter().try_for_each(|path| evaluation.save_html(path)).map(|()| 0)
            }
            Command::Inspect { model } => {
                let inspect = |paths: &[PathBuf]| Ok(inspect::inspect(&Model::load(&paths[0])?));
                self.for_each_graph(&[model], inspect).map(|(status, _)| status)
            }
            Command::Bench { models, options } => {
                let bench = |paths: &[PathBuf]| {
                    let models: Vec<Model> = paths.iter().map(Model::load).try_collect()?;
                    let names = paths.iter().map(|path| path.display().to_string());
                    bench::bench(&names.zip(&models).collect_vec(), options)
                };
                let paths = models.iter().map(PathBuf::as_path).collect_vec();
                self.for_each_graph(&paths, bench).map(|(status, _)| status)
            }
            Command::Generate(args) => args.run(self.json).map(|()| 0),
            Command::Export { checkpoint, output, options } => {
                let export = {
                    let observer = progress::create_observer();
                    source::export_checkpoint(
                        checkpoint,
                        output.as_deref(),
                        options,
                        observer.as_ref(),
                    )?
                };
                self.print_report(&export, &export).map(|()| 0)
            }
            Command::Passes => {
                let (mut rows, mut text) = (Vec::new(), String::new());
                for (name, level, summary) in Pipeline::passes() {
                    rows.push(json!({"name": name, "level": level, "summary": summary}));
                    text += &format!("{name:17} level {level}  {summary}\n");
                }
                self.print_report(&rows, &text).map(|()| 0)
            }
        }
    }

    fn print_report(&self, data: &impl Serialize, text: &dyn Display) -> Result<()> {
        match (self.json, self.verbose) {
            (true, _) => print_text(format_json(data)),
            (false, true) => print_text(format_args!("{text:#}")),
            (false, false) => print_text(text),
        }
    }

    fn rewrite(&self, args: &RewriteArgs, quantize: Option<QuantizeOptions>) -> Result<u8> {
        let VerifyOptions { inputs, tolerance, .. } = &args.verify_options;
        if !args.verify && (inputs.is_some() || tolerance.is_some()) {
            return Err(Error::Usage("--inputs and --tolerance require --verify".into()));
        }
        check_html_path(args.report.as_deref(), &[&args.model])?;
        let job = Job {
            optimize: args.optimize.clone(),
            quantize,
            external_data: args.external_data,
            layout: args.layout,
            verify: args.verify.then(|| VerifyOptions {
                by_layer: args.report.is_some(),
                ..args.verify_options.clone()
            }),
            observer: progress::create_observer(),
        };
        let (status, reports) = if source::is_directory_input(&args.model) {
            let report = { job }.run_directory(&args.model, args.output.as_deref())?;
            self.print_report(&report, &report)?;
            report.failures.iter().for_each(|failure| print_error(&failure.error));
            (report.exit_status(), report.models)
        } else {
            let report = { job }.run(&args.model, args.output.as_deref())?;
            self.print_report(&report, &report)?;
            (report.exit_status(), vec![report])
        };
        for timing in reports
            .iter()
            .flat_map(|report| &report.findings.timings)
            .filter(|_| args.timings && !self.json)
        {
            print_text(format_args!(
                "  {:17} {:8.1} ms\n",
                Escaped(&timing.pass).to_string(),
                timing.seconds * 1e3
            ))?;
        }
        write_html(args.report.as_deref(), &reports, &[]).map(|()| status)
    }

    fn verify(
        &self,
        paths: &[&Path],
        expect: Option<&Path>,
        options: &VerifyOptions,
        html_path: Option<&Path>,
    ) -> Result<u8> {
        check_html_path(html_path, paths)?;
        options.validate()?;
        let options = VerifyOptions { by_layer: html_path.is_some(), ..options.clone() };
        let verify = |paths: &[PathBuf]| {
            let models: Vec<Model> = paths.iter().map(Model::load).try_collect()?;
            runtime::load_library()?;
            match (models.get(1), expect) {
                (Some(new), _) => verify::compare(&models[0], new, &options),
                (_, Some(expected)) => verify::expect(&models[0], expected, &options),
                _ => verify::check(&models[0], &options),
            }
        };
        let (status, results) = self.for_each_graph(paths, verify)?;
        write_html(html_path, &[], &results)?;
        Ok(status.max(results.iter().any(|(_, result)| !result.passed).into()))
    }

    /// Calls `work` on the files `paths`, or on each graph of the first directory together with its
    /// counterparts in the others. Prints the results, and returns them with the exit status of any errors.
    fn for_each_graph<T: Serialize + Display>(
        &self,
        paths: &[&Path],
        work: impl Fn(&[PathBuf]) -> Result<T>,
    ) -> Result<(u8, Vec<(String, T)>)> {
        let sources: Vec<Source> = paths.iter().map(|path| resolve_input(path)).try_collect()?;
        if !sources.iter().all(|source| source.path.is_dir()) {
            let graphs: Vec<_> = sources.iter().map(Source::find_single_graph).try_collect()?;
            let result = work(&graphs)?;
            self.print_report(&result, &result)?;
            return Ok((0, vec![(paths.iter().map(|path| path.display()).join(" and "), result)]));
        }
        let paths = sources.iter().map(|source| source.path.as_path()).collect_vec();
        let (mut status, mut results, listing) =
            (0, Vec::new(), DirectoryListing::read(paths[0], paths.get(1).copied())?);
        let is_in_all = |graph: &PathBuf| paths.iter().all(|path| path.join(graph).exists());
        let earlier = listing.earlier_outputs.into_iter().filter(is_in_all);
        let variants = listing.variants.into_iter().filter(|_| paths.len() == 1);
        for graph in listing.graphs.iter().cloned().chain(earlier).chain(variants) {
            let find_counterpart = |directory: &&Path| {
                let mut candidates = list_layout_paths(&graph).map(|path| directory.join(path));
                candidates.find(|path| path.exists()).ok_or_else(|| directory.join(&graph))
            };
            let found = paths.iter().map(find_counterpart).collect_vec();
            if found.iter().any(Result::is_err) && is_merged_into(&graph, &listing.graphs) {
                continue;
            }
            match work(&found.into_iter().map(|path| path.unwrap_or_else(identity)).collect_vec()) {
                Ok(result) => results.push((graph.display().to_string(), result)),
                Err(error) => {
                    print_error(&format_args!("{}: {error}", graph.display()));
                    status = status.max(get_exit_status(&error));
                }
            }
        }
        let section = |(name, result): &(String, T)| match self.verbose {
            true => format!("== {}\n{result:#}", Escaped(name)),
            false => format!("== {}\n{result}", Escaped(name)),
        };
        let by_name: std::collections::BTreeMap<_, _> =
            results.iter().map(|(name, result)| (name, result)).collect();
        self.print_report(&by_name, &results.iter().map(section).join("\n"))?;
        Ok((status, results))
    }
}

/// Downloads or exports `input` if necessary, with a progress bar.
fn resolve_input(input: &Path) -> Result<Source> {
    Source::resolve(input, progress::create_observer().as_ref())
}

fn write_html(
    html_path: Option<&Path>,
    reports: &[Report],
    verifications: &[(String, Verification)],
) -> Result<()> {
    html_path.map_or(Ok(()), |html_path| {
        write_atomically(html_path, report::render_html(reports, verifications).as_bytes(), None)
    })
}
