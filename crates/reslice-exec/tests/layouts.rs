//! The planner and the executor against a model that moves one element at a time, on pairs of layouts.
#![allow(clippy::unwrap_used)]

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use reslice_core::{DType, OutputFile, Rank, Segment, Span, Tensor};
use reslice_exec::{Executor, Settings};
use reslice_layout::{Holdings, Layout};
use reslice_plan::Plan;
use reslice_store::{Destination, Sink};
use serde_json::{Value, from_value};

/// A layout, and for each rank the row-major indices of its elements, found without `Layout`.
#[derive(Debug)]
struct Side {
    layout: Arc<Layout>,
    elements: Vec<Vec<u64>>,
}

#[derive(Debug)]
struct Draw {
    matrix: Vec<Rank>,
    map: Vec<Vec<usize>>,
    shards: Rank,
}

impl Draw {
    fn new(random: &mut Rng, ndim: usize) -> Self {
        let matrix: Vec<Rank> = (0..random.usize(0..=3))
            .map(|_| random.u32(1..=3))
            .collect();
        let mut axes: Vec<usize> = (0..matrix.len()).collect();
        random.shuffle(&mut axes);
        let mut map = vec![Vec::new(); ndim];
        let mut replicas = 1;
        for axis in axes {
            match map.get_mut(random.usize(..=ndim)) {
                Some(cutting) => cutting.push(axis),
                None => replicas *= matrix[matrix.len() - 1 - axis],
            }
        }
        let divisors: Vec<Rank> = (1..=replicas)
            .filter(|shards| replicas % shards == 0)
            .collect();
        Self {
            shards: random.choice(divisors).unwrap(),
            matrix,
            map,
        }
    }

    /// The (index, count) of `rank`'s block along each dimension.
    fn cuts(&self, rank: Rank) -> Vec<(u64, u64)> {
        let sizes: Vec<u64> = self.matrix.iter().rev().map(|&size| size.into()).collect();
        let place = |axes: &[usize]| {
            let coordinate =
                |axis: usize| u64::from(rank) / sizes[..axis].iter().product::<u64>() % sizes[axis];
            axes.iter().fold((0, 1), |(index, count), &axis| {
                (index * sizes[axis] + coordinate(axis), count * sizes[axis])
            })
        };
        let free: Vec<_> = (0..sizes.len())
            .rev()
            .filter(|axis| !self.map.concat().contains(axis))
            .collect();
        let mut cuts = self.map.iter().map(|axes| place(axes)).collect::<Vec<_>>();
        let shards = u64::from(self.shards);
        cuts[0] = (
            cuts[0].0 * shards + place(&free).0 % shards,
            cuts[0].1 * shards,
        );
        cuts
    }

    fn side(&self, shape: &[u64]) -> Side {
        let held = |rank| {
            let cuts = self.cuts(rank);
            let is_held = |&element: &u64| {
                let mut rest = element;
                shape.iter().zip(&cuts).rev().all(|(len, (index, count))| {
                    let at = rest % len;
                    rest /= len;
                    at * count / len == *index
                })
            };
            (0..shape.iter().product()).filter(is_held).collect()
        };
        let layout = Layout::new(&self.matrix, &self.map)
            .unwrap()
            .with_optimizer_shards(self.shards)
            .unwrap();
        Side {
            layout: Arc::new(layout),
            elements: (0..self.matrix.iter().product()).map(held).collect(),
        }
    }
}

/// Bytes that differ from element to element, and within one.
fn bytes_of(elements: &[u64], dtype: DType) -> Vec<u8> {
    let bytes = |element: &u64| {
        (element + 1)
            .wrapping_mul(0x9E37_79B9_7F4A_7C15)
            .to_be_bytes()
    };
    elements
        .iter()
        .flat_map(|element| bytes(element).into_iter().take(dtype.size() as usize))
        .collect()
}

struct Saved(BTreeMap<Rank, Tensor>);

impl Holdings for Saved {
    fn load(&self, rank: Rank) -> reslice_core::Result<Option<Tensor>> {
        Ok(self.0.get(&rank).cloned())
    }
}

/// The whole tensor, from those of the source's ranks that `is_there`.
fn joined(source: &Side, shape: &[u64], dtype: DType, is_there: impl Fn(Rank) -> bool) -> Tensor {
    let piece = |rank: Rank| {
        let bytes = Span::memory(
            format!("rank {rank}"),
            bytes_of(&source.elements[rank as usize], dtype),
        );
        (
            rank,
            Tensor::stored(
                bytes,
                dtype,
                source.layout.region_of(rank, shape).unwrap().shape(),
            )
            .unwrap(),
        )
    };
    let saved = Saved(
        (0..source.layout.ranks())
            .filter(|&rank| is_there(rank))
            .map(piece)
            .collect(),
    );
    source.layout.join(0, dtype, shape.to_vec(), saved).unwrap()
}

/// A header of odd length comes first, so that no element is aligned.
const HEADER: &[u8] = b"odd";

fn plan(
    whole: &Tensor,
    target: &Side,
    ranks: impl Iterator<Item = Rank>,
) -> reslice_core::Result<Plan> {
    let file = |rank: Rank| {
        let piece = Segment::tensor("w", target.layout.cut(whole, rank).unwrap());
        OutputFile::new(
            rank.to_string(),
            vec![Segment::Literal(HEADER.into()), piece],
        )
        .of_rank(rank)
    };
    Plan::new(ranks.map(file).collect(), &AtomicBool::new(false))
}

#[derive(Clone, Default)]
struct MemoryFile(Arc<Mutex<Vec<u8>>>);

impl Sink for MemoryFile {
    fn write_at(&self, offset: u64, bytes: &[u8]) -> reslice_store::Result<()> {
        self.0.lock().unwrap()[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn finish(&self) -> reslice_store::Result<()> {
        Ok(())
    }
}

struct Memory {
    files: Mutex<BTreeMap<String, MemoryFile>>,
    in_order: bool,
}

impl Destination for Memory {
    fn create(&self, path: &str, len: u64) -> reslice_store::Result<Box<dyn Sink>> {
        let file = MemoryFile(Arc::new(Mutex::new(vec![0xEE; len as usize])));
        self.files.lock().unwrap().insert(path.into(), file.clone());
        Ok(Box::new(file))
    }

    fn in_order(&self) -> bool {
        self.in_order
    }

    fn files_at_once(&self) -> usize {
        5
    }
}

fn executor(threads: usize, block_size: u64) -> Executor {
    let mut settings = Settings::default();
    settings.threads = threads;
    settings.block_size = block_size;
    Executor::new(settings).unwrap()
}

fn writes_the_elements(
    executor: &Executor,
    plan: &Plan,
    target: &Side,
    dtype: DType,
    in_order: bool,
) -> bool {
    let memory = Memory {
        files: Mutex::default(),
        in_order,
    };
    executor.write(plan, &memory).unwrap();
    let files = memory.files.into_inner().unwrap();
    plan.files.iter().all(|planned| {
        let expected = bytes_of(&target.elements[planned.file.rank.unwrap() as usize], dtype);
        *files[&planned.file.path].0.lock().unwrap() == [HEADER, &expected].concat()
    })
}

fn least_common_multiple(a: u64, b: u64) -> u64 {
    (1..)
        .map(|factor| a * factor)
        .find(|multiple| multiple % b == 0)
        .unwrap()
}

#[test]
fn random_pairs_of_layouts_agree_with_the_model() {
    let executors = [(1, 1), (3, 7), (1, 24), (4, 100), (2, 1 << 20)]
        .map(|(threads, block)| executor(threads, block));
    for seed in 0..150 {
        let mut random = Rng::with_seed(seed);
        let ndim = random.usize(1..=3);
        let from = Draw::new(&mut random, ndim);
        let to = Draw::new(&mut random, ndim);
        let len =
            |(a, b): (&(u64, u64), (u64, u64))| least_common_multiple(a.1, b.1) * random.u64(1..=3);
        let shape: Vec<u64> = from.cuts(0).iter().zip(to.cuts(0)).map(len).collect();
        let dtype = random
            .choice([DType::U8, DType::BF16, DType::F32, DType::I64])
            .unwrap();
        let source = from.side(&shape);
        let target = to.side(&shape);
        let case = format!("seed {seed}: {dtype} {shape:?} from {from:?} to {to:?}");

        // Some ranks are gone, but one of each block is left.
        let is_last = |rank: usize| !source.elements[rank + 1..].contains(&source.elements[rank]);
        let is_there: Vec<bool> = (0..source.elements.len())
            .map(|rank| is_last(rank) || random.bool())
            .collect();
        let whole = joined(&source, &shape, dtype, |rank| is_there[rank as usize]);
        let plan = plan(&whole, &target, 0..target.layout.ranks()).unwrap();
        for executor in &executors {
            assert!(
                writes_the_elements(executor, &plan, &target, dtype, random.bool()),
                "{case}"
            );
        }
        for (file, wanted) in plan.files.iter().zip(&target.elements) {
            let is_needed = |held: &&Vec<u64>| {
                held.iter()
                    .any(|element| wanted.binary_search(element).is_ok())
            };
            let blocks: BTreeSet<_> = source.elements.iter().filter(is_needed).collect();
            assert_eq!(file.ranks.len(), blocks.len(), "{case}");
        }
    }
}

fn side_of_vector(side: &Value) -> Side {
    let axes = |entry: &Value| {
        let numbers = entry
            .as_array()
            .cloned()
            .unwrap_or_else(|| vec![entry.clone()]);
        numbers
            .iter()
            .filter_map(Value::as_u64)
            .map(|axis| axis as usize)
            .collect()
    };
    let map: Vec<_> = side["tensor_map"]
        .as_array()
        .unwrap()
        .iter()
        .map(axes)
        .collect();
    let plain = Layout::new(
        &from_value::<Vec<Rank>>(side["dev_matrix"].clone()).unwrap(),
        &map,
    )
    .unwrap();
    let shards = side["opt_size"]
        .as_u64()
        .map_or(plain.replicas(), |size| size.max(1) as Rank);
    Side {
        layout: Arc::new(plain.with_optimizer_shards(shards).unwrap()),
        elements: from_value(side["elements"].clone()).unwrap(),
    }
}

#[test]
fn the_ranks_that_mindspore_asks_for_are_enough_and_no_more_are_needed() {
    let path = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../tests/corpus/mindspore/layout-vectors.json"
    );
    let vectors: Vec<Value> =
        serde_json::from_str(&std::fs::read_to_string(path).unwrap()).unwrap();
    assert_eq!(vectors.len(), 300);
    let executor = executor(1, 16);
    for vector in vectors {
        let shape: Vec<u64> = from_value(vector["shape"].clone()).unwrap();
        let source = side_of_vector(&vector["src"]);
        let target = side_of_vector(&vector["dst"]);
        let lists: Vec<Vec<Rank>> = from_value(vector["rank_list_for_transform"].clone()).unwrap();
        let free = plan(
            &joined(&source, &shape, DType::I32, |_| true),
            &target,
            0..target.layout.ranks(),
        )
        .unwrap();
        assert_eq!(free.files.len(), lists.len());
        for ((rank, theirs), ours) in (0..).zip(&lists).zip(&free.files) {
            assert!(ours.ranks.len() <= theirs.len(), "rank {rank} of {vector}");
            let from_theirs = joined(&source, &shape, DType::I32, |rank| theirs.contains(&rank));
            let plan = plan(&from_theirs, &target, rank..rank + 1).unwrap();
            assert!(
                writes_the_elements(&executor, &plan, &target, DType::I32, false),
                "rank {rank} of {vector}"
            );
        }
    }
}

#[test]
fn a_block_that_no_rank_has_is_refused() {
    let rows = Draw {
        matrix: vec![2, 2],
        map: vec![vec![0]],
        shards: 1,
    }
    .side(&[4]);
    let whole = joined(&rows, &[4], DType::U8, |rank| rank % 2 == 0);
    assert!(plan(&whole, &rows, 0..1).is_ok());
    let error = plan(&whole, &rows, 1..2).err().unwrap();
    assert_eq!(
        error.to_string(),
        "tensor w: none of the ranks [1, 3] has its piece"
    );
}

#[test]
fn a_cut_by_fields_takes_a_part_of_each() {
    let layout = Arc::new(
        Layout::new(&[2], &[vec![0]])
            .unwrap()
            .with_fields(2)
            .unwrap(),
    );
    let stored = |bytes: &[u8]| {
        Tensor::stored(Span::memory("", bytes.to_vec()), DType::U8, vec![4]).unwrap()
    };
    let saved = Saved(BTreeMap::from([
        (0, stored(&[0, 1, 4, 5])),
        (1, stored(&[2, 3, 6, 7])),
    ]));
    let whole = layout.join(0, DType::U8, vec![8], saved).unwrap();
    assert_eq!(
        reslice_exec::read(&whole).unwrap(),
        [0, 1, 2, 3, 4, 5, 6, 7]
    );
    assert_eq!(
        reslice_exec::read(&layout.cut(&whole, 1).unwrap()).unwrap(),
        [2, 3, 6, 7]
    );
}
