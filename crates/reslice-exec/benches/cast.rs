//! Casts and transposes of one block in memory.
#![allow(missing_docs, clippy::unwrap_used, reason = "a benchmark")]

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use reslice_core::{DType, Span, Tensor};

fn block(dtype: DType) -> Tensor {
    Tensor::stored(
        Span::memory("block", vec![0x3C; 512 * 512 * dtype.size() as usize]),
        dtype,
        vec![512, 512],
    )
    .unwrap()
}

fn kernels(criterion: &mut Criterion) {
    use DType::{BF16, F16, F32};
    let casts = [(F32, BF16), (F32, F16), (BF16, F32), (F16, BF16)]
        .map(|(from, to)| (format!("{from} to {to}"), block(from).cast(to)));
    let transposes = [F32, BF16].map(|dtype| {
        (
            format!("transpose {dtype}"),
            block(dtype).permute(vec![1, 0]),
        )
    });
    let mut group = criterion.benchmark_group("block");
    for (name, tensor) in casts.into_iter().chain(transposes) {
        let tensor = tensor.unwrap();
        group.throughput(Throughput::Bytes(tensor.byte_len()));
        group.bench_function(name, |bencher| {
            bencher.iter(|| reslice_exec::read(&tensor).unwrap())
        });
    }
}

criterion_group!(benches, kernels);
criterion_main!(benches);
