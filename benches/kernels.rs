//! Micro-benchmarks of the weight kernels and the graph passes: `cargo bench`.

use divan::Bencher;
use divan::counter::BytesCount;
use onnxforge::ir::proto::ValueInfoProto;
use onnxforge::ir::{DType, Graph, Node, ScopeId, Tensor};
use onnxforge::{ConvertFp16, Level, Model, Pass, Pipeline, QuantizeInt4, QuantizeInt8};

const SIDE: usize = 2048;
const EXPORT: &str = "tests/fixtures/smollm2/model.onnx";

fn main() {
    divan::main();
}

/// A model with one Gemm, whose weight is stored in `layout`.
fn build_gemm_model(layout: &str) -> Model {
    let values: Vec<f32> =
        std::iter::repeat_with(|| fastrand::f32() - 0.5).take(SIDE * SIDE).collect();
    let weight = Tensor::from_f32(&[SIDE, SIDE], &values);
    let weight = match weight.to_f16().filter(|_| layout == "f16") {
        Some(converted) => {
            Tensor::from_bytes(DType::F16, &[SIDE, SIDE], converted.bytes().into_owned())
        }
        None => weight,
    };
    let make_value_info =
        |name: &str| ValueInfoProto { name: Some(name.into()), ..Default::default() };
    let mut graph = Graph::default();
    graph.opsets.insert(String::new(), 18);
    let inputs =
        [graph.add_input(ScopeId::MAIN, make_value_info("x")), graph.add_constant(None, weight)];
    let (mut gemm, y) = (Node::new("Gemm", inputs.map(Some)), graph.add_value(ScopeId::MAIN, None));
    gemm.set("transB", i64::from(layout == "transposed"));
    graph.add_node(ScopeId::MAIN, gemm, [Some(y)]);
    graph.add_output(ScopeId::MAIN, y, make_value_info("y"));
    let mut model = Model::load(EXPORT).unwrap();
    model.graph = graph;
    model
}

/// Throughput is in bytes of f32 weights.
fn bench_pass(bencher: Bencher, layout: &str, pass: impl Pass + 'static) {
    let (model, pipeline) = (build_gemm_model(layout), Pipeline::default().then(pass));
    bencher.counter(BytesCount::new(SIDE * SIDE * 4)).with_inputs(|| model.clone()).bench_values(
        |mut model| {
            pipeline.run(&mut model).unwrap();
            model.to_bytes().unwrap()
        },
    );
}

#[divan::bench(args = ["f32", "transposed", "f16"])]
fn int8(bencher: Bencher, layout: &str) {
    bench_pass(bencher, layout, QuantizeInt8::default());
}

#[divan::bench(args = ["f32", "transposed"])]
fn int4(bencher: Bencher, layout: &str) {
    bench_pass(bencher, layout, QuantizeInt4::default());
}

#[divan::bench]
fn fp16(bencher: Bencher) {
    bench_pass(bencher, "f32", ConvertFp16::default());
}

#[divan::bench]
fn load() -> Model {
    Model::load(EXPORT).unwrap()
}

#[divan::bench]
fn infer(bencher: Bencher) {
    bencher.with_inputs(load).bench_refs(|model| model.graph.infer_from_scratch());
}

#[divan::bench(args = [Level::Clean, Level::Fuse, Level::Merge])]
fn optimize(bencher: Bencher, level: Level) {
    bencher.with_inputs(load).bench_refs(|model| Pipeline::optimize(level).run(model).unwrap());
}
