//! Chains onnxforge's passes with one of your own: `cargo run --example custom_pass IN.onnx OUT.onnx`.

use onnxforge::rewrite::{Patch, Rule, Site, apply};
use onnxforge::{Context, Findings, Level, Model, Pass, Pipeline, QuantizeInt8, Result};

/// Trades exactness for speed, which none of our own passes does.
struct ApproximateGelu;

/// GELU(x) ≈ x · sigmoid(1.702·x). A pass sees one `Gelu` node, however the file spelled it.
fn approximate(at: &Site) -> Option<Patch> {
    let mut patch = at.patch();
    let y = patch.node("Swish", [at.input_id(0)]).with("alpha", 1.702).output();
    patch.finish(y)
}

impl Pass for ApproximateGelu {
    fn name(&self) -> &str {
        "approximate-gelu"
    }

    fn run(&self, model: &mut Model, context: &mut Context) -> Result<()> {
        apply(&[Rule::new("GELU approximated", "Gelu", &approximate)], model, context)
    }
}

pub fn shrink(input: &str, output: &str) -> Result<Findings> {
    let mut model = Model::load(input)?;
    let pipeline =
        Pipeline::optimize(Level::Fuse).then(QuantizeInt8::default()).then(ApproximateGelu);
    let findings = pipeline.run(&mut model)?;
    model.save(output)?;
    Ok(findings)
}

pub fn main() -> Result<()> {
    let [_, input, output] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err(onnxforge::Error::Usage("expected IN.onnx OUT.onnx".into()));
    };
    println!("{} GELUs approximated", shrink(input, output)?.count("GELU approximated"));
    Ok(())
}
