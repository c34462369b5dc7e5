//! Load, optimize, quantize and save. Any error is fine, but for one that blames a pass.
#![no_main]

use onnxforge_ir::Model;
use onnxforge_passes::{ConvertFp16, Pipeline, QuantizeInt4, QuantizeInt8, Target};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(mut model) = Model::from_bytes(bytes.to_vec()) else { return };
    let pipeline = match bytes.len() % 4 {
        0 => Pipeline::default().then(QuantizeInt4::default()).then(ConvertFp16::default()),
        1 => Pipeline::default().target(Target::Onnx).then(QuantizeInt8::default()),
        _ => Pipeline::default().then(QuantizeInt8::default()),
    };
    match pipeline.run(&mut model).map_err(|error| error.to_string()) {
        Ok(_) => drop(Model::from_bytes(model.to_bytes().unwrap()).expect("we read what we write")),
        Err(error) => assert!(!error.contains("after pass") && !error.contains("never stops"), "{error}"),
    }
});
