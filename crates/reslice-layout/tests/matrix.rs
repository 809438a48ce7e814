//! Layouts against the elements that MindSpore gives each rank, and layouts that cannot be.
#![allow(clippy::unwrap_used)]

use reslice_core::{Rank, Region, row_major_strides};
use reslice_layout::{Layout, Listing, Strategy};
use serde_json::{Value, from_value};

fn layout(side: &Value) -> Layout {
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
    plain.with_optimizer_shards(shards).unwrap()
}

fn elements(region: &Region, shape: &[u64]) -> Vec<u64> {
    region
        .iter()
        .zip(row_major_strides(shape))
        .fold(vec![0], |starts, (range, stride)| {
            starts
                .iter()
                .flat_map(|start| range.clone().map(move |index| start + index * stride))
                .collect()
        })
}

#[test]
fn every_vector_confirmed_by_mindspore_holds() {
    let path = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../tests/corpus/mindspore/layout-vectors.json"
    );
    let vectors: Vec<Value> =
        serde_json::from_str(&std::fs::read_to_string(path).unwrap()).unwrap();
    assert_eq!(vectors.len(), 300);
    for vector in vectors {
        let shape: Vec<u64> = from_value(vector["shape"].clone()).unwrap();
        for side in [&vector["src"], &vector["dst"]] {
            let layout = layout(side);
            let held = from_value::<Vec<Vec<u64>>>(side["elements"].clone()).unwrap();
            assert_eq!(layout.ranks() as usize, held.len());
            for (rank, expected) in (0..).zip(&held) {
                let region = layout.region_of(rank, &shape).unwrap();
                assert_eq!(
                    &elements(&region, &shape),
                    expected,
                    "rank {rank} of {side}"
                );
                assert_eq!(layout.whole_shape(&region.shape()).unwrap(), shape);
                let replicas: Vec<Rank> = (0..layout.ranks())
                    .filter(|&r| &held[r as usize] == expected)
                    .collect();
                assert_eq!(
                    layout.holders(&layout.block_of(rank)),
                    replicas,
                    "rank {rank} of {side}"
                );
            }
            if layout.optimizer_shards() > 1 {
                assert_eq!(side["opt_step"], layout.optimizer_step());
            }
        }
        let source = layout(&vector["src"]);
        let target = layout(&vector["dst"]);
        for rank in 0..target.ranks() {
            let wanted = target.region_of(rank, &shape).unwrap();
            let overlapping = (0..source.ranks())
                .filter(|&r| source.region_of(r, &shape).unwrap().overlaps(&wanted));
            let mut expected: Vec<_> = overlapping.map(|r| source.block_of(r)).collect();
            expected.sort();
            expected.dedup();
            assert_eq!(
                source.blocks_within(&wanted, &shape).unwrap(),
                expected,
                "{vector}"
            );
            assert_eq!(source.blocks_for(&target, rank), expected, "{vector}");
        }
    }
}

#[test]
fn optimizer_shards_follow_the_rule_where_mindspores_converter_does_not() {
    let rising = Layout::new(&[2, 2, 2], &[vec![0], vec![1]])
        .unwrap()
        .with_optimizer_shards(2)
        .unwrap();
    assert_eq!(rising.block_of(5), [3, 0]);
    let across_axes = Layout::new(&[2, 3], &[vec![]])
        .unwrap()
        .with_optimizer_shards(2)
        .unwrap();
    assert_eq!(across_axes.holders(&[1]), [1, 3, 5]);
}

#[test]
fn uneven_rows_are_found_by_their_ends() {
    let layout = Layout::new(&[3], &[vec![0], vec![]])
        .unwrap()
        .with_row_counts(&[5, 2, 5])
        .unwrap();
    assert_eq!(layout.whole_shape(&[2, 3]).unwrap(), [12, 3]);
    assert_eq!(
        layout.region_of(1, &[12, 3]).unwrap(),
        Region::from(vec![5..7, 0..3])
    );
    assert_eq!(
        layout
            .blocks_within(&Region::from(vec![5..8, 0..1]), &[12, 3])
            .unwrap(),
        [[1, 0], [2, 0]]
    );
    assert!(layout.check(&[13, 3]).is_err());
}

#[test]
fn impossible_layouts_are_refused() {
    let rows = |ranks| Layout::new(&[ranks], &[vec![0]]).unwrap();
    let listing = |stage, name: &str, layout| Listing {
        stage,
        name: name.into(),
        layout,
        shape: None,
    };
    let refusals = [
        (Layout::new(&[2], &[vec![1]]).err(), "no axis 1"),
        (Layout::new(&[2], &[vec![0], vec![0]]).err(), "axis 0 twice"),
        (Layout::new(&[2, 0], &[]).err(), "must have 1 to"),
        (
            Layout::new(&[1 << 16, 1 << 16], &[]).err(),
            "must have 1 to",
        ),
        (
            Layout::new(&[4], &[vec![]])
                .unwrap()
                .with_optimizer_shards(3)
                .err(),
            "do not divide 4 replicas",
        ),
        (
            Layout::new(&[4], &[vec![]])
                .unwrap()
                .with_optimizer_shards(0)
                .err(),
            "do not divide 4 replicas",
        ),
        (rows(2).check(&[3]).err(), "2 does not divide 3"),
        (rows(2).check(&[4, 4]).err(), "1 dimensions"),
        (
            Strategy::new([listing(0, "a", rows(2)), listing(0, "b", rows(4))]).err(),
            "tensor a: it is cut over 2",
        ),
        (
            Strategy::new([listing(u32::MAX, "a", rows(2))]).err(),
            "over the limit",
        ),
    ];
    for (error, words) in refusals {
        assert!(
            error
                .as_ref()
                .is_some_and(|error| error.to_string().contains(words)),
            "{error:?} lacks {words}"
        );
    }
}
