//! A parameter has one name whatever the options, and its group and state follow every edit.
#![allow(clippy::unwrap_used, reason = "this is a test")]

use std::path::Path;

use reslice::{Checkpoint, Location, Options, State};

/// `{"model": {"model.embed.weight": .., "lm_head.weight": ..}, "optimizer": ..}`
fn open(edit: impl FnOnce(&mut Options)) -> Checkpoint {
    let save =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/corpus/dcp/fsdp2-adam/input");
    let mut options = Options::default();
    options.state = Some(State::All);
    edit(&mut options);
    reslice::open(&Location::local(save), &options)
        .unwrap()
        .checkpoint
}

fn members(checkpoint: &Checkpoint) -> Vec<&str> {
    let groups = checkpoint.extras.training.groups();
    groups
        .flat_map(|group| &group.members)
        .filter_map(|member| member.name())
        .collect()
}

#[test]
fn a_flat_list_spells_the_path_and_the_groups_do_not() {
    let checkpoint = open(|_| {});
    assert!(checkpoint.get("model.model.embed.weight").is_some());
    assert!(
        checkpoint
            .get("optimizer.model.embed.weight.exp_avg")
            .is_some()
    );
    assert!(members(&checkpoint).contains(&"model.embed.weight"));
}

#[test]
fn a_rename_may_use_the_name_or_the_path() {
    for rename in [
        r"^model\.embed=tokens",
        r"^model\.model\.embed=model.tokens",
    ] {
        let checkpoint = open(|options| options.rename = vec![rename.into()]);
        assert!(checkpoint.get("model.tokens.weight").is_some(), "{rename}");
        assert!(
            checkpoint.get("optimizer.tokens.weight.exp_avg").is_some(),
            "{rename}"
        );
        assert!(members(&checkpoint).contains(&"tokens.weight"), "{rename}");
        assert!(
            !members(&checkpoint).contains(&"model.embed.weight"),
            "{rename}"
        );
    }
}

#[test]
fn taking_the_wrapper_off_the_paths_renames_no_parameter() {
    let checkpoint = open(|options| options.strip_prefix = Some("model.".into()));
    assert!(checkpoint.get("model.embed.weight").is_some());
    assert!(
        checkpoint
            .get("optimizer.model.embed.weight.exp_avg")
            .is_some()
    );
    assert_eq!(members(&checkpoint), members(&open(|_| {})));
}

#[test]
fn a_parameter_that_is_left_out_takes_its_state_along_and_leaves_its_group() {
    for glob in ["score.*", "model.score.*"] {
        let checkpoint = open(|options| options.exclude = vec![glob.into()]);
        assert!(
            checkpoint
                .entries
                .iter()
                .all(|entry| !entry.name.contains("score")),
            "{glob}"
        );
        assert_eq!(
            members(&checkpoint).len() + 2,
            members(&open(|_| {})).len(),
            "{glob}"
        );
    }
}
