//! What is timed against `cp`. Jobs on one input stand together, since only one input is kept at a time.

pub(super) struct Job {
    pub(super) name: &'static str,
    /// The kind that `make-input` puts in `src`.
    pub(super) input: &'static str,
    pub(super) arguments: &'static str,
    /// The environment in which `benches/peers.py` does the same job.
    pub(super) peer: Option<&'static str>,
}

impl Job {
    /// Whether `cp` copies as much as it writes, or else as much as it reads. To quantize, the input is the larger.
    pub(super) fn is_measured_by_output(&self) -> bool {
        let quantizes = ["--dtype q8_0", "--dtype fp8"]
            .iter()
            .any(|flag| self.arguments.contains(flag));
        self.writes() && !quantizes
    }

    pub(super) fn writes(&self) -> bool {
        self.arguments.contains(" out/")
    }
}

const fn job(
    name: &'static str,
    input: &'static str,
    peer: Option<&'static str>,
    arguments: &'static str,
) -> Job {
    Job {
        name,
        input,
        arguments,
        peer,
    }
}

const TORCH: Option<&str> = Some("torch");
const MINDSPORE: Option<&str> = Some("ms");

pub(super) const JOBS: &[Job] = &[
    job("zero-merge", "zero", TORCH, "convert src out/model"),
    job(
        "zero-reshard",
        "zero",
        TORCH,
        "reshard src out/run --world-size 3",
    ),
    job("verify", "zero", None, "verify src"),
    job("stats", "zero", None, "stats src"),
    job(
        "zero-to-dcp",
        "two-jobs",
        None,
        "reshard src/zero out/run --like src/dcp",
    ),
    job(
        "dcp-to-zero",
        "two-jobs",
        None,
        "reshard src/dcp out/run --like src/zero",
    ),
    job("dcp-merge", "dcp", TORCH, "convert src out/model.pt"),
    job("fused-experts", "experts", None, "convert src out/model"),
    job(
        "lora-merge",
        "lora",
        None,
        "convert src/adapter out/model --merge-lora --base src/base",
    ),
    job(
        "q8_0",
        "with-tokenizer",
        None,
        "convert src out/model.gguf --dtype q8_0",
    ),
    job(
        "to-fp8",
        "with-tokenizer",
        None,
        "convert src out/model --dtype fp8",
    ),
    job(
        "from-fp8",
        "fp8",
        None,
        "convert src/fp8 out/model --dtype bf16",
    ),
    job(
        "average-3",
        "three-steps",
        None,
        "average src/1.safetensors src/2.safetensors src/3.safetensors -o out/model.safetensors",
    ),
    job(
        "ms-reshard",
        "mindspore",
        MINDSPORE,
        "reshard src/safetensors out/run --strategy src/mp4.json --to-strategy src/mp2pp2.json",
    ),
    job(
        "ms-unify",
        "mindspore",
        MINDSPORE,
        "convert src/safetensors out/run --strategy src/mp4.json --to mindspore-unified",
    ),
    job(
        "ms-ckpt",
        "mindspore",
        MINDSPORE,
        "convert src/ckpt out/run --per-file --to safetensors",
    ),
    job(
        "torch-copy",
        "torch",
        TORCH,
        "convert src out/model.safetensors",
    ),
    job(
        "torch-bf16",
        "torch",
        TORCH,
        "convert src out/model.safetensors --dtype bf16",
    ),
    job(
        "columns-to-8",
        "torch",
        None,
        "reshard src out/run --to colossalai --tp 8 --rules src/columns.toml",
    ),
    job(
        "narrow-columns",
        "narrow",
        None,
        "convert src/ranks out/model.safetensors --strategy src/columns.json",
    ),
    job(
        "transposed",
        "transposed",
        None,
        "convert src/model.pt out/model.safetensors --exclude flat",
    ),
    job(
        "tiny-tensors",
        "tiny",
        TORCH,
        "convert src out/model.safetensors",
    ),
];
