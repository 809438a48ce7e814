//! Every reader against every writer, on saves that the real frameworks wrote.
//!
//! Each pair either gives back the same weights, moments, groups and step, or reports a loss for each of those that
//! differs, or is refused. `EXPECTED` says which.
#![allow(clippy::unwrap_used, reason = "this is a test")]

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use reslice::{Error, Location, Options, Report, Role, State};

/// A name for the table, and the save within `tests/corpus`.
const SOURCES: &[(&str, &str)] = &[
    ("zero", "zero/stage2-tags/input"),
    ("universal", ""),
    ("dcp", "dcp/fsdp2-adam/input"),
    ("torch_dist", "dcp/megatron-gpt/input"),
    ("fsdp", "fsdp/verl-run/input"),
    ("megatron", "megatron/llama-tp2-pp2-bf16/input"),
    ("distrib_optim", "megatron/optimizer-tp2-dp2/input"),
    ("dp_reshardable", "megatron/optimizer-dp-reshardable/input"),
    ("meta", "megatron/meta-llama3-mp2/input"),
    ("colossalai", "colossalai/1d-tp2-pp2-fused/input"),
    ("mindspore", "mindspore/trained-adam/input"),
    ("unified", "mindspore/unified/input"),
    ("trainer", "hf/trainer/input"),
    ("adapter", "hf/peft-adapter/input/safetensors"),
    ("lightning", "torch/lightning/input/epoch=1-step=4.ckpt"),
    ("torch", "torch/optimizer/input/ckpt.pt"),
    ("safetensors", ""),
    ("with_tokenizer", "gguf/llama/input"),
    ("gguf", "gguf/llama/q8_0.gguf"),
];

/// Formats that a job resumes from, and so must keep the whole state. The others are exports of the weights.
const RESUMABLE: &[&str] = &[
    "colossalai",
    "dcp",
    "deepspeed-universal",
    "fsdp",
    "megatron",
    "torch_dist",
    "zero",
];

/// `SOURCE FORMAT OUTCOME`, where `*` stands for all. The first line that fits counts.
///
/// An outcome is `same`; or `loses` and what the report says is lost; or `refused` and words of the error; or
/// `rearranges`, where the format gives the same numbers other names and shapes; or `pads`, where it also adds zeros.
const EXPECTED: &str = "
    with_tokenizer   gguf                  same
    with_tokenizer   megatron,torch_dist   pads
    gguf             gguf                  refused no tokenizer
    torch_dist       gguf                  refused head counts
    *                gguf                  refused GGUF

    adapter       peft       same
    *             peft       refused LoRA
    adapter       hf         refused LoRA
    torch_dist    hf         refused head counts

    fsdp          fsdp       same
    *             fsdp       refused only a verl save

    meta          meta       same
    *             meta       refused Meta's files need names

    megatron,distrib_optim      megatron   same
    torch_dist,dp_reshardable   megatron   rearranges
    fsdp,trainer  megatron   refused fit no parameter
    *             megatron   refused Megatron's names

    megatron,distrib_optim      torch_dist   rearranges
    fsdp,trainer,lightning,torch,mindspore,unified   torch_dist   refused belongs to no parameter
    torch_dist,dp_reshardable   torch_dist   same
    *             torch_dist   refused Megatron's names

    zero,universal,dcp,megatron              colossalai   refused order of parameters
    distrib_optim,dp_reshardable             colossalai   refused order of parameters
    fsdp,mindspore,unified                   colossalai   refused fit no parameter
    trainer,lightning,torch                  colossalai   refused cannot carry
    torch_dist                               colossalai   loses step

    torch_dist,meta,adapter,safetensors,with_tokenizer,gguf   zero,deepspeed-universal   refused weights and optimizer state
    fsdp,trainer,lightning,torch             zero,deepspeed-universal   refused only numbers its parameters
    mindspore,unified                        zero,deepspeed-universal   refused parameter groups

    mindspore,unified                        dcp   loses groups
    fsdp                                     dcp   loses step

    *             *          same
";

/// What a resumed job depends on.
#[derive(Debug)]
struct Run {
    weights: Tensors,
    moments: Tensors,
    groups: Vec<GroupFacts>,
    step: Option<u64>,
}

/// The shape and the numbers of each tensor. A format may hold them in a wider dtype.
type Tensors = BTreeMap<String, (Vec<u64>, Vec<u64>)>;

#[derive(Debug, PartialEq)]
struct GroupFacts {
    members: Vec<Option<String>>,
    lr: Option<f64>,
    betas: Option<[f64; 2]>,
    eps: Option<f64>,
    weight_decay: Option<f64>,
}

#[test]
fn every_pair_keeps_the_run_or_says_what_it_cannot() {
    let scratch = tempfile::tempdir().unwrap();
    let mut surprises = Vec::new();
    for (name, path) in SOURCES {
        let source = source(name, path, scratch.path());
        for format in reslice::formats() {
            let target = scratch.path().join(format!("{name}-to-{format}"));
            let found = outcome(name, &source, format, &Location::local(target));
            let expected = expected(name, format);
            let fits = match expected.strip_prefix("refused ") {
                Some(words) => found.starts_with("refused") && found.contains(words),
                None => found == expected,
            };
            if !fits {
                surprises.push(format!("{name} {format} {found}"));
            }
        }
    }
    assert!(surprises.is_empty(), "\n{}", surprises.join("\n"));
}

fn corpus() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/corpus")
}

/// The two sources that the corpus has no sound save for are made from its ZeRO save.
fn source(name: &str, path: &str, scratch: &Path) -> Location {
    if !path.is_empty() {
        return Location::local(corpus().join(path));
    }
    let zero = Location::local(corpus().join(SOURCES[0].1));
    let made = Location::local(scratch.join(name));
    let mut options = Options::default();
    options.to = Some(name.replace("universal", "deepspeed-universal"));
    reslice::convert(&zero, Some(&made), &options).unwrap();
    made
}

fn expected(source: &str, format: &str) -> &'static str {
    for line in EXPECTED.lines().filter(|line| !line.is_empty()) {
        let (sources, rest) = line.trim().split_once(' ').unwrap();
        let (formats, outcome) = rest.trim_start().split_once(' ').unwrap();
        let lists = |list: &str, name| list == "*" || list.split(',').any(|listed| listed == name);
        if lists(sources, source) && lists(formats, format) {
            return outcome.trim_start();
        }
    }
    panic!("the table has no line for {source} {format}");
}

fn outcome(name: &str, source: &Location, format: &str, target: &Location) -> String {
    let mut reading = Options::default();
    reading.no_sync = true;
    if name == "colossalai" {
        reading.rules = Some(corpus().join("colossalai/1d-tp2-pp2-fused/rules.toml"));
    }
    let is_resumable = RESUMABLE.contains(&format)
        || (["mindspore", "unified"].contains(&name) && format.starts_with("mindspore"));
    reading.state = Some(if is_resumable {
        State::All
    } else {
        State::Model
    });
    let report = match write(name, source, format, target, reading.clone()) {
        Ok(report) => report,
        Err(error) => return format!("refused {error}"),
    };
    // A format may imply other names for the tensors.
    reading.to = Some(format.into());
    let mut before = read(source, &reading, is_resumable);
    // GGUF's names and rows are compared in the published form.
    let mut reading_back = Options::default();
    reading_back.rules = (format == "gguf").then(|| "gguf-to-hf".into());
    let mut after = read(target, &reading_back, is_resumable);
    // It records no order of parameters.
    if format == "torch_dist" {
        for group in before.groups.iter_mut().chain(&mut after.groups) {
            group.members.sort();
        }
    }
    assert!(!before.weights.is_empty(), "{name}");
    if after.weights != before.weights {
        let old = all_numbers(&before.weights);
        let new = all_numbers(&after.weights);
        // Zeros sort first.
        let added = new.strip_suffix(old.as_slice());
        return if new == old {
            "rearranges"
        } else if added.is_some_and(|added| added.iter().all(|&bits| bits == 0)) {
            "pads"
        } else {
            "gives other weights"
        }
        .into();
    }
    if !is_resumable {
        return "same".into();
    }
    let parts = [
        ("optimizer", after.moments == before.moments),
        ("step", before.step.is_none() || after.step == before.step),
        ("groups", after.groups == before.groups),
    ];
    let mut lost = Vec::new();
    for (part, is_same) in parts {
        let is_reported = report.losses.iter().any(|loss| loss.kind.name() == part);
        match (is_same, is_reported) {
            (true, false) => {}
            (false, true) => lost.push(part),
            // The source has none, so the job must set them.
            (true, true) if part == "groups" && before.groups.is_empty() => lost.push(part),
            (true, true) => return format!("reports the {part} as lost, but has it"),
            (false, false) => return format!("changes the {part} in silence"),
        }
    }
    if lost.is_empty() {
        "same".into()
    } else {
        format!("loses {}", lost.join(" "))
    }
}

fn write(
    name: &str,
    source: &Location,
    format: &str,
    target: &Location,
    mut options: Options,
) -> Result<Report, Error> {
    options.to = Some(format.into());
    match format {
        "dcp" | "fsdp" => options.world_size = Some(3),
        "zero" => {
            options.world_size = Some(3);
            options.zero_stage = Some(3);
        }
        // Megatron pads the vocabulary for each tensor-parallel size.
        "megatron" if ["megatron", "distrib_optim"].contains(&name) => options.pp = Some(1),
        "colossalai" | "megatron" => {
            options.tp = Some(1);
            options.pp = Some(1);
        }
        _ => return reslice::convert(source, Some(target), &options),
    }
    reslice::reshard(source, target, &options)
}

fn all_numbers(tensors: &Tensors) -> Vec<u64> {
    let mut numbers: Vec<u64> = tensors
        .values()
        .flat_map(|(_, numbers)| numbers)
        .copied()
        .collect();
    numbers.sort_unstable();
    numbers
}

/// With `takes_masters`, a weight's master stands for it: ZeRO keeps nothing else, and Megatron keeps both.
fn read(save: &Location, options: &Options, takes_masters: bool) -> Run {
    let open = |state| {
        let mut options = options.clone();
        options.state = Some(state);
        reslice::open(save, &options).unwrap()
    };
    let tensors = |opened: &reslice::Opened, wanted: fn(&Role) -> bool| {
        let mut tensors = Tensors::new();
        for entry in opened
            .checkpoint
            .entries
            .iter()
            .filter(|entry| wanted(&entry.role))
        {
            // A step counter may be a tensor in one format and a setting of the group in another.
            if entry.role.is_optimizer() && entry.tensor.ndim() == 0 {
                continue;
            }
            let mut bytes = vec![0; entry.tensor.byte_len() as usize];
            opened.read_into(&entry.tensor, &mut bytes).unwrap();
            let mut numbers = Vec::new();
            entry.tensor.dtype().widen(&bytes, &mut numbers);
            let bits = numbers.into_iter().map(f64::to_bits).collect();
            let name = match entry.role {
                // Each format puts other keys before state that belongs to no named parameter.
                Role::Optimizer => entry
                    .name
                    .rsplit("state.")
                    .next()
                    .unwrap()
                    .replace("optimizer.", ""),
                _ => entry.name.clone(),
            };
            tensors.insert(name, (entry.tensor.shape().to_vec(), bits));
        }
        tensors
    };
    let whole = open(State::All);
    let training = &whole.checkpoint.extras.training;
    let groups = training
        .groups()
        .filter(|group| !group.members.is_empty())
        .map(|group| GroupFacts {
            members: group
                .members
                .iter()
                .map(|member| member.name().map(String::from))
                .collect(),
            lr: group.lr(),
            betas: group.betas(),
            eps: group.eps(),
            weight_decay: group.weight_decay(),
        });
    let mut weights = tensors(&open(State::Model), Role::is_model);
    let mut moments = tensors(&whole, Role::is_optimizer);
    for (name, weight) in weights.iter_mut().filter(|_| takes_masters) {
        if let Some(master) = moments.remove(&format!("optimizer.{name}.fp32_param")) {
            *weight = master;
        }
    }
    Run {
        weights,
        moments,
        groups: groups.collect(),
        step: training.progress.step,
    }
}
