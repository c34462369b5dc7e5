//! Prints this machine's int8 arithmetic and memory bandwidth limits as JSON: `limits THREADS`.
#![allow(unsafe_code)]

use std::hint::black_box;
use std::sync::Barrier;
use std::time::Instant;

/// Larger than a last-level cache, and about the size of a small language model.
const BUFFER_SIZE: usize = 256 << 20;
/// A core reads several streams faster than one.
const STREAM_COUNT: usize = 4;

/// Repeats `$instructions` for 12 accumulators, and evaluates to the multiply-accumulates done.
#[cfg(target_arch = "x86_64")]
macro_rules! run_loop {
    ($vector_size:literal, $instructions:literal) => {{
        const ITERATION_COUNT: usize = 2_000_000;
        std::arch::asm!(
            "2:", ".irp sum, 0,1,2,3,4,5,6,7,8,9,10,11", $instructions, ".endr",
            "dec rax", "jnz 2b", "vzeroupper",
            inout("rax") ITERATION_COUNT => _, clobber_abi("C"), options(nomem, nostack),
        );
        ITERATION_COUNT * 12 * $vector_size
    }};
}

/// Multiplies u8 by i8 in registers, with the CPU's fastest exact instructions short of AMX.
fn multiply_bytes() -> usize {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: each loop runs only on a CPU that has its instructions, and changes only registers.
    unsafe {
        if is_x86_feature_detected!("avx512vnni") {
            return run_loop!(64, r"vpdpbusd zmm\sum, zmm12, zmm13");
        } else if is_x86_feature_detected!("avxvnni") {
            return run_loop!(32, r"{{vex}} vpdpbusd ymm\sum, ymm12, ymm13");
        } else if is_x86_feature_detected!("avx512bw") {
            return run_loop!(
                64,
                r"vpmaddubsw zmm14, zmm12, zmm13; vpmaddwd zmm14, zmm14, zmm15; vpaddd zmm\sum, zmm14, zmm\sum"
            );
        } else if is_x86_feature_detected!("avx2") {
            return run_loop!(
                32,
                r"vpmaddubsw ymm14, ymm12, ymm13; vpmaddwd ymm14, ymm14, ymm15; vpaddd ymm\sum, ymm14, ymm\sum"
            );
        }
    }
    eprintln!("the arithmetic limit can be measured on x86-64 with AVX2 only");
    std::process::exit(2)
}

/// Loads each cache line, and returns the bytes that this transfers.
fn read_memory(bytes: &[u8]) -> usize {
    let (length, mut sum) = (bytes.len() / STREAM_COUNT, 0);
    for offset in (0..length).step_by(64) {
        sum = (0..STREAM_COUNT).fold(sum, |sum, stream| sum ^ bytes[stream * length + offset]);
    }
    black_box(sum);
    bytes.len()
}

/// The best rate, in units of 10⁹ a second, at which the threads together do `work(thread_index)`.
fn measure_rate(thread_count: usize, work: impl Fn(usize) -> usize + Sync) -> f64 {
    let barrier = Barrier::new(thread_count);
    let measure_once = |thread_index| {
        barrier.wait();
        (Instant::now(), work(thread_index), Instant::now())
    };
    let measure_round = |_| {
        let results: Vec<_> = std::thread::scope(|scope| {
            let threads: Vec<_> =
                (0..thread_count).map(|index| scope.spawn(move || measure_once(index))).collect();
            threads.into_iter().map(|thread| thread.join().expect("no thread panics")).collect()
        });
        let (start, amount, end) = (results.into_iter())
            .reduce(|a, b| (a.0.min(b.0), a.1 + b.1, a.2.max(b.2)))
            .expect("there is a thread");
        amount as f64 / (end - start).as_nanos() as f64
    };
    (0..60).map(measure_round).fold(0.0, f64::max)
}

fn main() {
    let argument = std::env::args().nth(1).and_then(|text| text.parse().ok());
    let Some(thread_count @ 1..) = argument else {
        eprintln!("usage: limits THREADS");
        std::process::exit(2)
    };
    let (buffer, share) = (vec![1u8; BUFFER_SIZE], BUFFER_SIZE / thread_count);
    let arithmetic = measure_rate(thread_count, |_| multiply_bytes());
    let bandwidth =
        measure_rate(thread_count, |index| read_memory(&buffer[index * share..][..share]));
    println!(r#"{{"GMAC/s": {arithmetic:.1}, "GB/s": {bandwidth:.1}}}"#);
}
