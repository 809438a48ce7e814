//! Which files of a folder belong to a checkpoint, so that `--force` deletes no others.

use std::collections::HashSet;
use std::sync::LazyLock;

use regex::RegexSet;

/// The folders that one save spreads its files over. What lies in any other, such as `backup/`, is another checkpoint.
const PARTS: &str = concat!(
    r"((iter_\d+|release|actor|critic|policy|model|weights|sharded|dist_ckpt|extra_state",
    r"|optim|optimizer(_\d+)?|pytorch_model_fsdp_\d+)/)*"
);

/// Whole relative paths, as the frameworks and reslice itself write them. A ZeRO tag may have any name.
const PATTERNS: &[&str] = &[
    r"latest(_universal|_checkpointed_iteration\.txt)?",
    r"(model|pytorch_model|adapter_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?",
    r"(scheduler|scaler)\.(pt|bin)|trainer_state\.json|training_args\.bin|meta\.pt|global_step\.pth",
    r"pytorch_model_fsdp\.bin|optimizer\.(pt|bin)|adapter_config\.json",
    r"{parts}(rng_state(_\d+)?\.pth|random_states_\d+\.pkl|extra_state_[^/]*rank_\d+\.pt)",
    r"([^/]+/)?([^/]*(model|optim)_states\.pt|zero/optimizer_state\.pt|zero/[^/]+/[^/]+\.pt)",
    r"{parts}(__\d+_\d+\.distcp|(__\d+)?\.metadata|shard-\d+-model-\d+-of-\d+\.safetensors)",
    r"{parts}((model|optim)_world_size_\d+_rank_\d+\.pt|pytorch_model_fsdp_\d+_rank\d+\.bin)",
    r"{parts}mp_rank_[\d_]+/(model_optim_rng|model_rng|distrib_optim)\.pt",
    r"(iter_\d+|release)/(common\.pt|metadata\.json)",
    r"epoch\d+-tp\d+-pp\d+[^/]*\.pt|consolidated\.\d+\.pth",
    r"rank_?\d+/([^/]+\.(safetensors|ckpt)|meta\.json)",
    r"(part\d+|hyper_param)\.safetensors|param_name_map\.json",
];

/// Whether the file at `path`, relative to an output folder, is named as part of some framework's checkpoint.
pub fn is_checkpoint_file(path: &str) -> bool {
    static SET: LazyLock<Option<RegexSet>> = LazyLock::new(|| {
        let whole = |pattern| format!("^({pattern})$").replace("{parts}", PARTS).replace(r"\d", "[0-9]");
        RegexSet::new(PATTERNS.iter().map(whole)).ok()
    });
    SET.as_ref().is_some_and(|set| set.is_match(path))
}

/// How many saves the files of these names are, of those that only a suffix or an epoch in the name tells apart.
///
/// A search finds those of one suffix, but [`is_checkpoint_file`] takes them all.
pub fn saves_among<'a>(names: impl Iterator<Item = &'a str>) -> usize {
    let epoch_and_suffix = |name: &'a str| {
        let (epoch, ranks) = name.strip_prefix("epoch")?.split_once("-tp")?;
        Some((epoch, ranks.split_once("-pp")?.1.trim_start_matches(|c: char| c.is_ascii_digit())))
    };
    names.filter(|name| is_checkpoint_file(name)).filter_map(epoch_and_suffix).collect::<HashSet<_>>().len()
}

#[cfg(test)]
mod tests {
    use super::is_checkpoint_file;

    #[test]
    fn shards_and_markers_are_and_a_users_own_files_are_not() {
        let ours =
            ["model-00002-of-00003.safetensors", "model.safetensors.index.json", "rank_3/net3.ckpt", "actor/.metadata"];
        assert_eq!(ours.map(is_checkpoint_file), [true; 4]);
        let theirs = ["notes.txt", "embeddings.pt", "backup/model.safetensors", "README.md", "tokenizer.json"];
        assert_eq!(theirs.map(is_checkpoint_file), [false; 5]);
        let other_saves = ["backup/.metadata", "old/global_step2/mp_rank_00_model_states.pt", "a/rng_state.pth"];
        assert_eq!(other_saves.map(is_checkpoint_file), [false; 3]);
    }
}
