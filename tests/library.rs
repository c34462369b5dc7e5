//! The Rust library as its users see it.

use onnx_protobuf::ModelProto;
use onnxforge::rewrite::{Rule, Site};
use onnxforge::{Error, Level, Model, Pipeline, QuantizeInt8};
use protobuf::Message;

#[expect(dead_code, reason = "its main is not called")]
#[path = "../examples/custom_pass.rs"]
mod custom_pass;

const GPT2: &str = "tests/fixtures/gpt2/model.onnx";

#[test]
fn example_runs_custom_pass() {
    let directory = tempfile::tempdir().unwrap();
    let output = directory.path().join("out.onnx");
    let findings = custom_pass::shrink(GPT2, output.to_str().unwrap()).unwrap();
    assert_eq!((findings.count("attention"), findings.count("GELU approximated")), (2, 2));
    let mut model = Model::load(output).unwrap();
    model.inline_functions().unwrap();
    let operators = onnxforge::inspect::inspect(&model).operators;
    assert_eq!(operators["com.microsoft::QuickGelu"], 2);
    assert_eq!(operators["com.microsoft::QGemm"], 9);
}

#[test]
fn independent_decoder_reads_written_model() {
    let mut model = Model::load(GPT2).unwrap();
    Pipeline::optimize(Level::Merge).then(QuantizeInt8::default()).run(&mut model).unwrap();
    let decoded = ModelProto::parse_from_bytes(&model.to_bytes().unwrap()).unwrap();
    let attributes = decoded.graph.node.iter().flat_map(|node| &node.attribute);
    let in_branches: usize = attributes.map(|attribute| attribute.g.node.len()).sum();
    assert_eq!(decoded.graph.node.len() + in_branches, model.graph.node_count());
    assert_eq!(decoded.graph.initializer.len(), model.graph.constants().count());
    for (id, tensor) in model.graph.constants() {
        if let Some(name) = &model.graph.value(id).name {
            let written =
                decoded.graph.initializer.iter().find(|own| own.name == name.as_str()).unwrap();
            assert_eq!(written.raw_data, &tensor.bytes()[..], "{name}");
        }
    }
}

#[test]
fn non_terminating_rule_is_an_error() {
    let endless = Rule::new("endless", "MatMul", &|at: &Site| {
        let mut patch = at.patch();
        patch.node_like(at.node, at.input_ids().to_vec()).replacing(at.node);
        Some(patch)
    });
    let result = Pipeline::default().then(endless).run(&mut Model::load(GPT2).unwrap());
    assert!(matches!(result, Err(Error::Usage(message)) if message.contains("endless")));
}

#[test]
fn observer_can_interrupt_run() {
    let result = Pipeline::default().observe(|_, _, _| false).run(&mut Model::load(GPT2).unwrap());
    assert!(matches!(result, Err(Error::Interrupted)));
}

#[test]
fn every_truncation_is_an_error() {
    let bytes = std::fs::read("tests/fixtures/detector/model.onnx").unwrap();
    for length in (0..bytes.len()).step_by(7) {
        assert!(Model::from_bytes(bytes[..length].to_vec()).is_err(), "{length}");
    }
}

/// Inputs that the fuzzer once made us panic, hang or run out of memory on.
#[test]
fn fuzzer_regressions_do_not_panic() {
    for file in std::fs::read_dir("tests/fuzzed").unwrap() {
        let Ok(original) = Model::load(file.unwrap().path()) else { continue };
        let optimize = Pipeline::default;
        let to_fp16 = optimize().then(onnxforge::ConvertFp16::default());
        for pipeline in [optimize().then(QuantizeInt8::default()), to_fp16] {
            let mut model = original.clone();
            match pipeline.run(&mut model) {
                Ok(_) => drop(Model::from_bytes(model.to_bytes().unwrap()).unwrap()),
                Err(error) => assert!(!error.to_string().contains("never stops"), "{error}"),
            }
        }
    }
}
