//! Random operator stacks and output files, against a model that works one element at a time.
#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use reslice_core::{
    CrcEncoding, DType, ElementOp, OutputFile, Region, Segment, Span, Tensor, Tiles,
    row_major_strides,
};
use reslice_exec::{Executor, Settings};
use reslice_plan::{Plan, Schedule, Sizes};
use reslice_store::{Destination, Location, Sink, Source};

/// A tensor, and the values that it must have.
#[derive(Clone)]
struct Model {
    tensor: Tensor,
    values: Vec<f32>,
}

fn indices(shape: &[u64]) -> impl Iterator<Item = Vec<u64>> {
    let strides = row_major_strides(shape);
    (0..shape.iter().product()).map(move |at: u64| {
        strides
            .iter()
            .zip(shape)
            .map(|(stride, len)| at / stride % len)
            .collect()
    })
}

fn dot(index: &[u64], strides: &[u64]) -> usize {
    index
        .iter()
        .zip(strides)
        .map(|(index, stride)| index * stride)
        .sum::<u64>() as usize
}

fn encode(values: &[f32], dtype: DType) -> Vec<u8> {
    let one = |value: &f32| match dtype {
        DType::BF16 => value.to_le_bytes()[2..].to_vec(),
        DType::F64 => f64::from(*value).to_le_bytes().to_vec(),
        _ => value.to_le_bytes().to_vec(),
    };
    values.iter().flat_map(one).collect()
}

impl Model {
    fn at(&self, index: &[u64]) -> f32 {
        self.values[dot(index, &row_major_strides(self.tensor.shape()))]
    }

    fn by_index(tensor: Tensor, value: impl Fn(Vec<u64>) -> f32) -> Self {
        Self {
            values: indices(tensor.shape()).map(value).collect(),
            tensor,
        }
    }

    fn slice(&self, region: &Region) -> Self {
        let shifted = |index: Vec<u64>| {
            index
                .iter()
                .zip(region.start())
                .map(|(a, b)| a + b)
                .collect::<Vec<_>>()
        };
        Self::by_index(self.tensor.slice(region).unwrap(), |index| {
            self.at(&shifted(index))
        })
    }

    /// A view of a storage with its dimensions in any order, some far apart and some repeated.
    fn stored(random: &mut Rng, shape: &[u64], dtype: DType) -> Self {
        let mut dims = Vec::from_iter(0..shape.len());
        let mut strides = vec![0; shape.len()];
        let mut reach = 1;
        random.shuffle(&mut dims);
        for (order, dim) in dims.into_iter().enumerate() {
            let gap = if order == 1 && reach < 20 && random.u8(..8) == 0 {
                2100
            } else {
                random.u64(..4) / 3
            };
            strides[dim] = if random.u8(..10) == 0 { 0 } else { reach + gap };
            reach += strides[dim] * (shape[dim] - 1);
        }
        let offset = random.u64(..3);
        let storage: Vec<f32> = (0..offset + reach).map(|_| random.i8(..).into()).collect();
        let span = Span::new(Arc::new(Counted::new(encode(&storage, dtype))));
        let tensor =
            Tensor::strided(&span, dtype, shape.to_vec(), offset, strides.clone()).unwrap();
        Self::by_index(tensor, |index| {
            storage[offset as usize + dot(&index, &strides)]
        })
    }

    fn random(random: &mut Rng, shape: &[u64], dtype: DType, depth: u32) -> Self {
        let below = |random: &mut Rng, shape: &[u64]| Self::random(random, shape, dtype, depth - 1);
        let dim = random.usize(..shape.len().max(1));
        match if depth == 0 { 0 } else { random.u8(..10) } {
            1 => {
                let start: Vec<_> = shape.iter().map(|_| random.u64(..2)).collect();
                let larger: Vec<_> = shape
                    .iter()
                    .zip(&start)
                    .map(|(len, start)| len + start + random.u64(..3) / 2)
                    .collect();
                below(random, &larger).slice(&Region::at(&start, shape))
            }
            kind @ (2 | 3) if shape.get(dim) > Some(&1) => {
                let cut = random.u64(1..shape[dim]);
                let regions =
                    [0..cut, cut..shape[dim]].map(|range| Region::whole(shape).with(dim, range));
                let parts = regions.clone().map(|region| below(random, &region.shape()));
                let tensors = parts.iter().map(|part| part.tensor.clone());
                let tensor = match kind {
                    2 => Tensor::concat(tensors.collect(), dim),
                    _ => Tensor::from_pieces(
                        dtype,
                        shape.to_vec(),
                        Tiles::new(
                            regions
                                .into_iter()
                                .zip(tensors.map(|t| (t, None)))
                                .collect(),
                        )
                        .unwrap(),
                    ),
                };
                Self::by_index(tensor.unwrap(), |mut index| {
                    let side = usize::from(index[dim] >= cut);
                    index[dim] -= cut * side as u64;
                    parts[side].at(&index)
                })
            }
            4..=6 => {
                let mut left = shape.iter().product::<u64>();
                let mut other = Vec::new();
                for _ in 0..random.u8(..3) {
                    other.push(
                        random
                            .choice((1..=left).filter(|len| left % len == 0).collect::<Vec<_>>())
                            .unwrap(),
                    );
                    left /= other[other.len() - 1];
                }
                let input = below(random, &[other, vec![left]].concat());
                Self {
                    tensor: input.tensor.reshape(shape.to_vec()).unwrap(),
                    ..input
                }
            }
            7 => {
                let mut dims = Vec::from_iter(0..shape.len());
                random.shuffle(&mut dims);
                let back = |of: &[u64]| {
                    (0..of.len())
                        .map(|d| of[dims.iter().position(|&e| e == d).unwrap()])
                        .collect::<Vec<_>>()
                };
                let input = below(random, &back(shape));
                Self::by_index(input.tensor.permute(dims.clone()).unwrap(), |index| {
                    input.at(&back(&index))
                })
            }
            8 => {
                let from = any_dtype(random);
                let input = Self::random(random, shape, from, depth - 1);
                Self {
                    tensor: input.tensor.cast(dtype).unwrap(),
                    ..input
                }
            }
            9 => {
                let input = below(random, shape);
                let twice = Tensor::matching(vec![input.tensor.clone(); 2], "").unwrap();
                Self {
                    tensor: twice.map(ElementOp::Neg).unwrap(),
                    values: input.values.iter().map(|value| -value).collect(),
                }
            }
            _ => Self::stored(random, shape, dtype),
        }
    }
}

fn any_dtype(random: &mut Rng) -> DType {
    [DType::BF16, DType::F32, DType::F64][random.usize(..3)]
}

/// Bytes that cannot be lent, and a count of those read.
struct Counted {
    bytes: Vec<u8>,
    read: AtomicU64,
}

impl Counted {
    fn new(bytes: Vec<u8>) -> Self {
        Self {
            bytes,
            read: 0.into(),
        }
    }
}

impl Source for Counted {
    fn name(&self) -> &str {
        "counted"
    }

    fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> reslice_store::Result<()> {
        self.read.fetch_add(buffer.len() as u64, Ordering::Relaxed);
        buffer.copy_from_slice(&self.bytes[offset as usize..][..buffer.len()]);
        Ok(())
    }

    fn location(&self) -> Option<Location> {
        Some(Location::local("counted"))
    }
}

/// Files in memory, which hold the executor to what a destination may ask.
#[derive(Clone, Default)]
struct Memory {
    in_order: bool,
    files_at_once: usize,
    open: Arc<Mutex<BTreeMap<String, Vec<u8>>>>,
    finished: Arc<Mutex<BTreeMap<String, Vec<u8>>>>,
}

impl Destination for Memory {
    fn create(&self, path: &str, _len: u64) -> reslice_store::Result<Box<dyn Sink>> {
        let mut open = self.open.lock().unwrap();
        assert!(open.insert(path.into(), Vec::new()).is_none() && open.len() <= self.files_at_once);
        Ok(Box::new(MemoryFile(self.clone(), path.into())))
    }

    fn in_order(&self) -> bool {
        self.in_order
    }

    fn files_at_once(&self) -> usize {
        self.files_at_once
    }
}

struct MemoryFile(Memory, String);

impl Sink for MemoryFile {
    fn write_at(&self, offset: u64, bytes: &[u8]) -> reslice_store::Result<()> {
        let mut open = self.0.open.lock().unwrap();
        let range = offset as usize..offset as usize + bytes.len();
        let file = open.get_mut(&self.1).unwrap();
        assert!(!self.0.in_order || range.start == file.len());
        file.resize(file.len().max(range.end), 0);
        file[range].copy_from_slice(bytes);
        Ok(())
    }

    fn finish(&self) -> reslice_store::Result<()> {
        let bytes = self.0.open.lock().unwrap().remove(&self.1).unwrap();
        assert!(
            self.0
                .finished
                .lock()
                .unwrap()
                .insert(self.1.clone(), bytes)
                .is_none()
        );
        Ok(())
    }
}

fn executor(threads: usize, block_size: u64) -> Executor {
    let mut settings = Settings::default();
    settings.threads = threads;
    settings.block_size = block_size;
    Executor::new(settings).unwrap()
}

fn write(
    executor: &Executor,
    files: Vec<OutputFile>,
    memory: Memory,
) -> reslice_core::Result<Vec<Vec<u8>>> {
    executor.write(&Plan::new(files, &false.into())?, &memory)?;
    Ok(memory.finished.lock().unwrap().values().cloned().collect())
}

#[test]
fn random_stacks_give_the_elements_of_a_naive_model() {
    let executors = [executor(1, 1), executor(3, 7), executor(1, 1 << 20)];
    for seed in 0..1500 {
        let random = &mut Rng::with_seed(seed);
        let ndim = random.u32(..4);
        let dtype = any_dtype(random);
        let shape: Vec<_> = (0..ndim)
            .map(|_| random.u64(1..if ndim == 3 { 6 } else { 20 }))
            .collect();
        let Model { tensor, values } = Model::random(random, &shape, dtype, 4);
        let mut bytes = vec![0xAA; tensor.byte_len() as usize];
        executors[seed as usize % 3]
            .read_into(&tensor, &mut bytes)
            .unwrap();
        assert!(
            bytes == encode(&values, dtype),
            "seed {seed}:\n{}",
            reslice_plan::explain(&tensor).join("\n")
        );
    }
}

#[test]
fn files_and_their_checksums_do_not_depend_on_the_schedule() {
    for seed in 0..150 {
        let random = &mut Rng::with_seed(seed);
        let models: Vec<_> = (0..4)
            .map(|_| Model::random(random, &[9, 12], DType::F32, 1))
            .collect();
        let mut files = Vec::new();
        let mut expected = Vec::new();
        for rank in 0..6 {
            let mut file = OutputFile::new(rank.to_string(), Vec::new());
            let mut bytes = Vec::new();
            for _ in 0..random.u8(..5) {
                let piece = models[random.usize(..4)].slice(&Region::from(vec![
                    0..9,
                    rank * 2..rank * 2 + random.u64(..3),
                ]));
                let head = vec![7; random.usize(..4)];
                let data = encode(&piece.values, DType::F32);
                bytes.extend([&head, &data, &crc32fast::hash(&data).to_be_bytes()[..]].concat());
                let checksum = Segment::Crc32 {
                    of: 1..2,
                    encoding: CrcEncoding::BigEndian,
                };
                file.append(vec![
                    Segment::Literal(head),
                    Segment::tensor("", piece.tensor),
                    checksum,
                ]);
            }
            files.push(file);
            expected.push(bytes);
        }
        let memory = Memory {
            in_order: random.bool(),
            files_at_once: random.usize(1..8),
            ..Memory::default()
        };
        assert!(
            write(
                &executor(random.usize(1..6), random.u64(1..200)),
                files,
                memory
            )
            .unwrap()
                == expected,
            "seed {seed}"
        );
    }
}

#[test]
fn a_column_cut_to_eight_ranks_reads_each_source_byte_once() {
    let source = Arc::new(Counted::new(vec![1; 3 << 20]));
    let whole = |index: u64| {
        Tensor::stored(
            Span::new(source.clone())
                .slice(index << 20, 1 << 20)
                .unwrap(),
            DType::F32,
            vec![512, 512],
        )
        .unwrap()
    };
    let cuts = |rank: u64| {
        (0..3)
            .map(|index| {
                Segment::tensor(
                    "",
                    whole(index).narrow(1, rank * 64..rank * 64 + 64).unwrap(),
                )
            })
            .collect()
    };
    for in_order in [false, true] {
        let files = (0..8)
            .map(|rank| OutputFile::new(rank.to_string(), cuts(rank)))
            .collect();
        write(
            &executor(2, 1 << 16),
            files,
            Memory {
                in_order,
                files_at_once: 8,
                ..Memory::default()
            },
        )
        .unwrap();
        assert_eq!(source.read.swap(0, Ordering::Relaxed), 3 << 20);
    }
}

#[test]
fn copies_are_compared_before_a_cast_could_hide_their_difference() {
    let copy = |last: f32| {
        Tensor::stored(
            Span::memory("", encode(&[1.0, 1.0, last], DType::F32)),
            DType::F32,
            vec![3],
        )
        .unwrap()
    };
    let tensor = Tensor::matching(vec![copy(1.0), copy(1.0), copy(1.000001)], "they drifted")
        .unwrap()
        .cast(DType::BF16)
        .unwrap();
    let files = vec![OutputFile::new("", vec![Segment::tensor("norm", tensor)])];
    let error = write(
        &executor(2, 2),
        files,
        Memory {
            files_at_once: 1,
            ..Memory::default()
        },
    )
    .unwrap_err()
    .to_string();
    assert!(
        error.starts_with("tensor norm: ") && error.contains("they drifted"),
        "{error}"
    );
}

#[test]
fn tasks_in_a_row_go_to_different_files() {
    let file = |len: usize| OutputFile::literal(len.to_string(), vec![0; len]);
    let plan = Plan::new([8, 16, 4].map(file).into(), &false.into()).unwrap();
    let mut sizes = Sizes::of_block(4);
    sizes.files_at_once = 3;
    sizes.lanes = 2;
    let files: Vec<_> = Schedule::new(&plan.files, sizes)
        .map(|blocks| blocks[0].file)
        .collect();
    assert_eq!(files, [0, 1, 0, 2, 1, 1, 1]);
}
