//! Loads a model and saves it unchanged: `cargo run --example copy -- in.onnx out.onnx`.

use std::process::ExitCode;

use onnxforge::Model;

fn main() -> ExitCode {
    let paths: Vec<_> = std::env::args_os().skip(1).collect();
    let [source, target] = &paths[..] else {
        eprintln!("usage: copy <input> <output>");
        return ExitCode::from(2);
    };
    match Model::load(source).and_then(|model| model.save(target)) {
        Ok(_) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::from(2)
        }
    }
}
