//! Lowering a tensor that lies in 1024 flat pieces.
#![allow(missing_docs, clippy::unwrap_used, reason = "a benchmark")]

use criterion::{Criterion, criterion_group, criterion_main};
use reslice_core::{DType, Span, Tensor};
use reslice_plan::{Choice, lower};

fn lowering(criterion: &mut Criterion) {
    let piece =
        |_| Tensor::stored(Span::memory("rank", vec![0; 4000]), DType::F32, vec![1000]).unwrap();
    let whole = Tensor::concat((0..1024).map(piece).collect(), 0)
        .and_then(|flat| flat.reshape(vec![4000, 256]))
        .unwrap();
    for (name, tensor) in [
        ("whole", whole.clone()),
        ("columns", whole.narrow(1, 32..64).unwrap()),
    ] {
        criterion.bench_function(name, |bencher| {
            bencher.iter(|| lower(&tensor, 0..tensor.element_count(), &Choice::default()).unwrap())
        });
    }
}

criterion_group!(benches, lowering);
criterion_main!(benches);
