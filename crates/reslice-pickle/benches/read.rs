//! The reader's speed on a pickle shaped like the metadata of a distributed checkpoint.
#![allow(missing_docs)]

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use reslice_pickle::{Value, parse, write};
use std::hint::black_box;

fn metadata(tensors: u64, chunks: u64) -> Value {
    let size = |dims: [u64; 2]| {
        Value::reduce(
            Value::new_global("torch", "Size"),
            [Value::tuple(dims.map(Value::from))],
        )
    };
    let chunk = |index: u64| {
        let fields = Value::dict([
            ("offsets", size([512 * index, 0])),
            ("sizes", size([512, 4096])),
        ]);
        Value::new_object(Value::new_global("metadata", "Chunk"), fields)
    };
    Value::dict((0..tensors).map(|index| {
        (
            format!("layers.{index}.weight"),
            Value::list((0..chunks).map(chunk)),
        )
    }))
}

fn read(criterion: &mut Criterion) {
    let bytes = write(&metadata(10_000, 8), &mut |_| None).expect("the graph has no opaque nodes");
    let mut group = criterion.benchmark_group("pickle");
    group.throughput(Throughput::Bytes(bytes.len() as u64));
    group.bench_function("read 10,000 tensors of 8 chunks", |bencher| {
        bencher.iter(|| parse(black_box(&bytes)))
    });
    group.finish();
}

criterion_group!(benches, read);
criterion_main!(benches);
