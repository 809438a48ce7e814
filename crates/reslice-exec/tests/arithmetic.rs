//! Computed tensors against plain formulas, under every kind of cut, and with any threads and blocks.
#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

use std::sync::atomic::AtomicBool;

use fastrand::Rng;
use half::bf16;
use reslice_core::{DType, OutputFile, Region, Segment, Span, Tensor};
use reslice_exec::{Executor, Settings, read};
use reslice_plan::{Choice, Plan, Schedule, Sizes, lower};

fn stored(bytes: Vec<u8>, dtype: DType, shape: &[u64]) -> Tensor {
    Tensor::stored(Span::memory("test", bytes), dtype, shape.into()).unwrap()
}

fn singles(values: &[f32], shape: &[u64]) -> Tensor {
    let bytes = values.iter().flat_map(|value| value.to_le_bytes());
    stored(bytes.collect(), DType::F32, shape)
}

fn random(seed: u64, shape: &[u64]) -> Tensor {
    let mut random = Rng::with_seed(seed);
    let values = (0..shape.iter().product::<u64>()).map(|_| bf16::from_f32(random.f32() - 0.5));
    stored(
        values.flat_map(bf16::to_le_bytes).collect(),
        DType::BF16,
        shape,
    )
}

fn numbers(tensor: &Tensor) -> Vec<f64> {
    let mut numbers = Vec::new();
    tensor.dtype().widen(&read(tensor).unwrap(), &mut numbers);
    numbers
}

fn assert_close(tensor: &Tensor, expected: impl Fn(usize) -> f64, tolerance: f64) {
    for (at, found) in numbers(tensor).into_iter().enumerate() {
        let expected = expected(at);
        assert!(
            (found - expected).abs() <= tolerance,
            "element {at}: {found} for {expected}"
        );
    }
}

/// One result of each kernel, with 24 rows.
fn every_kernel() -> Vec<Tensor> {
    let shape = [24, 96];
    let base = random(1, &shape);
    let [left, right] = [random(2, &[24, 3]), random(3, &[3, 96])];
    let merged = base.plus_product(&left, &right, 0.7, DType::BF16).unwrap();
    let (fp8, scales) = merged.to_fp8([5, 7]).unwrap();
    let q8_0 = base.quantized_to_q8_0().unwrap();
    let packed = stored(
        (0..24 * 48).map(|at| at as u8).collect(),
        DType::U8,
        &[24, 48],
    );
    let exponents = stored((90..90 + 72).collect(), DType::U8, &[24, 3]);
    let results = [
        Tensor::mean(&[base, merged.clone()], &[1.0, 2.0], DType::F16),
        merged.with_row_norms(&random(4, &[24]), DType::F32),
        fp8.scaled_by_blocks(&scales, [5, 7], DType::BF16),
        q8_0.dequantized_from_q8_0(DType::F32),
        Tensor::from_mxfp4(&packed, &exponents, DType::BF16),
    ];
    let direct = [merged, fp8, scales, q8_0];
    results
        .into_iter()
        .map(Result::unwrap)
        .chain(direct)
        .collect()
}

#[test]
fn no_cut_changes_a_byte() {
    let mut random = Rng::with_seed(7);
    for whole in every_kernel() {
        let plain = stored(read(&whole).unwrap(), whole.dtype(), whole.shape());
        for _ in 0..30 {
            let mut range = |&len: &u64| {
                let start = random.u64(..len);
                start..random.u64(start + 1..=len)
            };
            let region: Region = whole.shape().iter().map(&mut range).collect();
            let dims = if random.bool() { [0, 1] } else { [1, 0] };
            let cut = |tensor: &Tensor| tensor.slice(&region)?.permute(dims.into());
            let mut settings = Settings::default();
            settings.threads = random.usize(1..4);
            settings.block_size = random.u64(1..200);
            let computed = cut(&whole).unwrap();
            let mut found = vec![0; computed.byte_len() as usize];
            let executor = Executor::new(settings).unwrap();
            executor.read_into(&computed, &mut found).unwrap();
            assert!(
                found == read(&cut(&plain).unwrap()).unwrap(),
                "{whole} {region} {dims:?}"
            );
        }
    }
}

#[test]
fn a_mean_keeps_the_bits_that_all_inputs_share() {
    let shared = [-0.0, f32::INFINITY, 0.1, f32::MAX];
    let inputs = [1.0, 2.0, 7.0].map(|last| singles(&[&shared[..], &[last]].concat(), &[5]));
    for (weights, last) in [([3e300, -1.5e300, 1.5e300], 3.5), ([1.0, 2.0, 5.0], 5.0)] {
        for dtype in [DType::F32, DType::F64] {
            let found = numbers(&Tensor::mean(&inputs, &weights, dtype).unwrap());
            let expected = numbers(&singles(&[&shared[..], &[last]].concat(), &[5]));
            assert_eq!(format!("{found:?}"), format!("{expected:?}"));
        }
    }
    assert!(Tensor::mean(&inputs, &[1.0, -2.0, 1.0], DType::F32).is_err());
}

#[test]
fn a_product_and_its_row_norms_follow_their_formulas() {
    let [base, left, right] =
        [[130, 1030], [130, 5], [5, 1030]].map(|shape| random(shape[0], &shape));
    let norms = random(9, &[130]);
    let [w, b, a, m] = [&base, &left, &right, &norms].map(numbers);
    let update = |at: usize| {
        (0..5)
            .map(|k| b[at / 1030 * 5 + k] * a[k * 1030 + at % 1030])
            .sum::<f64>()
    };
    let v: Vec<f64> = (0..w.len()).map(|at| w[at] + 2.0 * update(at)).collect();
    let merged = base.plus_product(&left, &right, 2.0, DType::BF16).unwrap();
    // Neither the cast nor the second kernel sees the rounding to bf16.
    assert_close(&merged.cast(DType::F32).unwrap(), |at| v[at], 1e-6);
    let length = |row: &[f64]| row.iter().map(|x| x * x).sum::<f64>().sqrt();
    let lengths: Vec<f64> = v.chunks(1030).map(length).collect();
    let dora = merged.with_row_norms(&norms, DType::F32).unwrap();
    assert_close(&dora, |at| m[at / 1030] * v[at] / lengths[at / 1030], 1e-7);
}

#[test]
fn quantized_values_come_back_within_their_precision() {
    let base = random(5, &[9, 64]);
    let values = numbers(&base);
    let (fp8, scales) = base.to_fp8([4, 48]).unwrap();
    assert_eq!(scales.shape(), [3, 2]);
    let back = fp8.scaled_by_blocks(&scales, [4, 48], DType::F32).unwrap();
    assert_close(&back, |at| values[at], 0.5 / 28.0);
    let q8_0 = base.quantized_to_q8_0().unwrap();
    assert_close(&q8_0, |at| values[at], 0.5 / 200.0);
    assert_eq!(
        numbers(&q8_0.dequantized_from_q8_0(DType::F32).unwrap()),
        numbers(&q8_0)
    );
}

#[test]
fn q8_0_rounds_halves_away_from_zero() {
    let mut values = [0.0; 32];
    values[..5].copy_from_slice(&[127.0, 0.5, -0.5, 2.5, -126.5]);
    let bytes = read(&singles(&values, &[32]).quantized_to_q8_0().unwrap()).unwrap();
    assert_eq!(bytes[..8], [0x00, 0x3C, 127, 1, 0xFF, 3, 0x81, 0]);
}

#[test]
fn a_block_of_vanishing_numbers_becomes_zeros_and_not_nan() {
    let (fp8, scales) = singles(&[1e-38, 0.0], &[1, 2]).to_fp8([1, 2]).unwrap();
    assert_eq!((numbers(&fp8), numbers(&scales)), (vec![0.0; 2], vec![1.0]));
}

#[test]
fn mxfp4_has_the_low_nibble_first() {
    let packed = stored(vec![0xF1; 16], DType::U8, &[1, 16]);
    let scales = stored(vec![129], DType::U8, &[1, 1]);
    let values = Tensor::from_mxfp4(&packed, &scales, DType::BF16).unwrap();
    assert_eq!(numbers(&values), [2.0, -24.0].repeat(16));
}

#[test]
fn a_result_beyond_fp16_is_refused() {
    let inputs = [6e4, 8e4].map(|value| singles(&[value], &[1]));
    let mean = Tensor::mean(&inputs, &[1.0, 1.0], DType::F16).unwrap();
    let executor = Executor::new(Settings::default()).unwrap();
    let error = executor.read_into(&mean, &mut [0; 2]).unwrap_err();
    assert!(error.to_string().contains("65504"), "{error}");
}

#[test]
fn inputs_stay_small_whatever_the_tensor() {
    let zeros = |shape: [u64; 2]| Tensor::zeros(DType::BF16, shape.into()).unwrap();
    let base = zeros([1 << 14, 1 << 15]);
    let [left, right] = [zeros([1 << 14, 512]), zeros([512, 1 << 15])];
    let merged = base.plus_product(&left, &right, 1.0, DType::BF16).unwrap();
    let scales = base.to_fp8([128, 128]).unwrap().1;
    // Every eighth band of 16 rows, as when keys are taken out of a fused QKV.
    let bands = merged.reshape(vec![128, 8, 16 << 15]).unwrap();
    let keys = bands.narrow(1, 6..7).unwrap();
    for (tensor, count) in [(&merged, 1 << 19), (&keys, 1 << 21), (&scales, 1 << 15)] {
        let work = lower(tensor, 0..count, &Choice::default()).unwrap();
        let tiles = || work.computations.iter();
        assert!(tiles().all(|tile| tile.input_len() <= 3 << 20));
        assert_eq!(
            tiles().map(|it| it.tile.element_count()).sum::<u64>(),
            count
        );
    }
}

#[test]
fn tasks_hold_whole_blocks_of_fp8_and_share_out_its_scales() {
    let base = Tensor::zeros(DType::BF16, vec![1024, 3072]).unwrap();
    let (values, scales) = base.to_fp8([128, 128]).unwrap();
    let segments = [scales, values].map(|tensor| Segment::Tensor {
        name: "w".into(),
        tensor,
    });
    let file = OutputFile::new("out", segments.into());
    let plan = Plan::new(vec![file], &AtomicBool::default()).unwrap();
    let tasks = Schedule::new(&plan.files, Sizes::of_block(1 << 20));
    let ends: Vec<u64> = tasks.flatten().map(|block| block.range.end).collect();
    let scale_bytes = 8 * 24 * 4;
    let (of_scales, of_values) = ends.split_at(6);
    assert_eq!(of_scales[5], scale_bytes);
    assert!(of_values.len() > 1);
    assert!(
        of_values
            .iter()
            .all(|end| (end - scale_bytes) % (128 * 3072) == 0)
    );
}
