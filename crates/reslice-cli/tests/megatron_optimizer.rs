//! Megatron's distributed optimizer, on saves of the real one.
//!
//! `tests/interop/test_megatron_optimizer.py` has Megatron's own loader judge what is written.
#![allow(clippy::unwrap_used, reason = "helpers of tests")]

mod support;

use support::{Scratch, copy, corpus};

const FORMS: [&str; 6] = [
    "tp2-dp2",
    "packed-experts-ep2",
    "dp-reshardable",
    "gather-scatter",
    "fully-reshardable",
    "model-space",
];
const BUFFERS: &str = "input/iter_0000003/mp_rank_01/distrib_optim.pt";
const COMMON: &str = "input/iter_0000003/common.pt";
const MERGE: &str = "convert input state.safetensors --state optimizer";

fn case(form: &str) -> Scratch {
    Scratch::of(&format!("megatron/optimizer-{form}"))
}

fn position(bytes: &[u8], text: &[u8]) -> usize {
    bytes.windows(text.len()).position(|it| it == text).unwrap()
}

/// Turns on a setting of the `args` in a torch file. Its value is the pickle's next `False`.
fn turn_on(scratch: &Scratch, file: &str, setting: &str) {
    scratch.drop_crcs(file);
    let mut bytes = scratch.read(file);
    let end = position(&bytes, setting.as_bytes()) + setting.len();
    // The name is followed by its number in the memo, of one byte or of four.
    let value = end + if bytes[end] == b'q' { 2 } else { 5 };
    assert_eq!(bytes[value], 0x89);
    bytes[value] = 0x88;
    scratch.write(file, bytes);
}

/// Changes the first element of the final norm, so that it is no longer its master, rounded.
fn spoil_a_weight(scratch: &Scratch) {
    scratch.ok("convert input norm.safetensors --force --include decoder.final_layernorm.weight");
    let norm = scratch.read("norm.safetensors");
    let header = u64::from_le_bytes(norm[..8].try_into().unwrap()) as usize;
    let norm = &norm[8 + header..];
    for file in scratch.files("input") {
        let file = format!("input/{file}");
        if scratch.read(&file).windows(norm.len()).any(|it| it == norm) {
            scratch.drop_crcs(&file);
            let mut bytes = scratch.read(&file);
            let at = position(&bytes, norm);
            bytes[at] ^= 1;
            scratch.write(&file, bytes);
        }
    }
}

#[test]
fn every_form_comes_back_through_other_layouts_and_its_own_template() {
    for form in FORMS {
        let scratch = case(form);
        scratch.ok("reshard input ranks --to megatron --tp 1 --pp 1 --moe-grouped-gemm=false");
        scratch.ok("reshard ranks dist --to torch_dist");
        scratch.ok("reshard dist back --like input");
        scratch.ok("diff input back --state all");
    }
}

#[test]
fn experts_go_to_other_expert_parallel_ranks() {
    let scratch = case("packed-experts-ep2");
    scratch.ok("reshard input four --ep 4");
    assert!(
        scratch
            .files("four")
            .contains(&"iter_0000003/mp_rank_00_003/distrib_optim.pt".into())
    );
    scratch.ok("diff input four --state all");
    scratch.ok("reshard input one --to torch_dist --ep 1");
    scratch.ok("reshard input two --to torch_dist");
    scratch.ok("diff one two --state all");
    scratch.refuses("reshard input three --ep 3", &["--ep 3", "4 experts"]);
    case("tp2-dp2").refuses("reshard input out --ep 2", &["no experts"]);
}

#[test]
fn another_ranks_buffers_are_refused() {
    let scratch = case("tp2-dp2");
    scratch.write(
        BUFFERS,
        scratch.read(&BUFFERS.replace("rank_01", "rank_00")),
    );
    let words = ["mp_rank_01", "is not that weight", "--state model"];
    scratch.refuses(MERGE, &words);
    scratch.refuses("reshard input out --tp 1", &words);
    scratch.ok("reshard input out --tp 1 --state model");
}

#[test]
fn buffers_of_another_length_are_refused() {
    let scratch = case("tp2-dp2");
    scratch.ok("reshard input whole --tp 1");
    scratch.write(
        BUFFERS,
        scratch.read("whole/iter_0000003/mp_rank_00/distrib_optim.pt"),
    );
    scratch.refuses(MERGE, &["mp_rank_01", "elements, but the weights make"]);
}

#[test]
fn buffers_from_before_they_were_coalesced_are_refused() {
    let scratch = case("tp2-dp2");
    scratch.drop_crcs(BUFFERS);
    let mut bytes = scratch.read(BUFFERS);
    let at = position(&bytes, b"buckets_coalesced");
    bytes[at] = b'_';
    scratch.write(BUFFERS, bytes);
    scratch.refuses(MERGE, &["buckets_coalesced", "0.7"]);
}

#[test]
fn masters_that_are_not_their_weights_are_refused_in_every_form() {
    for form in FORMS {
        let scratch = case(form);
        spoil_a_weight(&scratch);
        let words = ["final_layernorm.weight is not that weight"];
        scratch.refuses(MERGE, &words);
        scratch.refuses("reshard input out --to torch_dist", &words);
        copy(
            &corpus(&format!("megatron/optimizer-{form}/input")),
            &scratch.path("sound"),
        );
        scratch.refuses("reshard input out --like sound", &words);
        scratch.refuses("reshard sound out --like input", &words);
        scratch.ok("convert input weights.safetensors");
    }
}

#[test]
fn fp8_weights_and_remainders_of_masters_are_refused_by_name_but_copied() {
    for form in ["dp-reshardable", "fully-reshardable"] {
        for setting in ["fp8_param_gather", "use_precision_aware_optimizer"] {
            let scratch = case(form);
            spoil_a_weight(&scratch);
            turn_on(&scratch, COMMON, setting);
            scratch.refuses(MERGE, &[setting, "--state model"]);
            scratch.ok("reshard input copy --world-size 3");
            scratch.refuses(
                "convert copy state.safetensors --state optimizer",
                &[setting],
            );
        }
    }
}

#[test]
fn a_handover_between_models_that_only_look_alike_is_refused() {
    let scratch = case("fully-reshardable");
    copy(&scratch.path("input"), &scratch.path("plain"));
    turn_on(&scratch, COMMON, "quick_geglu");
    scratch.refuses("reshard input out --like plain", &["quick_geglu"]);
    turn_on(&scratch, COMMON, "rotary_interleaved");
    scratch.refuses("reshard input out --like plain", &["rotary_interleaved"]);
    copy(
        &corpus("trainers/trainer-fsdp/input"),
        &scratch.path("trainer"),
    );
    scratch.refuses("reshard input out --like trainer", &["rotary_interleaved"]);
    scratch.refuses("reshard trainer out --like input", &["rotary_interleaved"]);
}
