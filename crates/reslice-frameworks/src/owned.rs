//! Which files of a folder belong to a checkpoint, so that `--force` deletes no others.

use std::sync::LazyLock;

use regex::RegexSet;
use reslice_discovery::Tracker;

use crate::common::per_rank;
use crate::frameworks;

/// The folders that one save spreads its files over. What lies in any other, such as `backup/`, is another checkpoint.
const PARTS: &str = concat!(
    r"((iter_\d+|release|actor|critic|policy|model|weights|sharded|dist_ckpt|extra_state",
    r"|optim|optimizer(_\d+)?|pytorch_model_fsdp_\d+)/)*"
);

/// Where a model's config lies within a folder of assets. It is no part of a checkpoint, since users write their own.
pub const CONFIG_FILES: [&str; 2] = ["config.json", "huggingface/config.json"];

/// Whether the file at `path`, relative to an output folder, is named as part of some framework's checkpoint.
pub fn is_checkpoint_file(path: &str) -> bool {
    static SET: LazyLock<Option<RegexSet>> = LazyLock::new(|| {
        let patterns = frameworks()
            .flat_map(|framework| framework.file_patterns())
            .chain([&per_rank::FILE_PATTERN]);
        let whole = |pattern| {
            format!("^({pattern})$")
                .replace("{parts}", PARTS)
                .replace(r"\d", "[0-9]")
        };
        RegexSet::new(patterns.map(whole)).ok()
    });
    Tracker::is_name(path) || SET.as_ref().is_some_and(|set| set.is_match(path))
}

#[cfg(test)]
mod tests {
    use super::is_checkpoint_file;

    #[test]
    fn shards_and_markers_are_and_a_users_own_files_are_not() {
        let ours = [
            "model-00002-of-00003.safetensors",
            "model.safetensors.index.json",
            "rank_3/net3.ckpt",
            "actor/.metadata",
        ];
        assert_eq!(ours.map(is_checkpoint_file), [true; 4]);
        let ranks = [
            "pytorch_model_fsdp_rank3.bin",
            "optimizer_0_rank3.bin",
            "best/layer_01-model_states.pt",
        ];
        assert_eq!(ranks.map(is_checkpoint_file), [true; 3]);
        let theirs = [
            "notes.txt",
            "embeddings.pt",
            "backup/model.safetensors",
            "old/my_model_states.pt",
            "tokenizer.json",
        ];
        assert_eq!(theirs.map(is_checkpoint_file), [false; 5]);
        let other_saves = [
            "backup/.metadata",
            "old/global_step2/mp_rank_00_model_states.pt",
            "a/rng_state.pth",
        ];
        assert_eq!(other_saves.map(is_checkpoint_file), [false; 3]);
    }
}
