//! Which files of a folder belong to a checkpoint, so that replacing one deletes no others.

use std::sync::LazyLock;

use regex::RegexSet;
use reslice_conventions::{KnownFile, all};
use reslice_discovery::Tracker;

use crate::frameworks;

/// Where a model's config lies within a folder of assets. It is no part of a checkpoint, since users write their own.
pub const CONFIG_FILES: [&str; 2] = ["config.json", "huggingface/config.json"];

/// Whether the file at `path`, relative to an output folder, is named as part of some framework's checkpoint.
pub fn is_checkpoint_file(path: &str) -> bool {
    static PATTERNS: LazyLock<Option<RegexSet>> = LazyLock::new(|| RegexSet::new(patterns()).ok());
    Tracker::is_name(path) || PATTERNS.as_ref().is_some_and(|set| set.is_match(path))
}

/// Whether some trainer gives each rank a folder named like this.
pub fn is_rank_folder(name: &str) -> bool {
    all(|trainer| trainer.folders.rank_prefixes).any(|prefix| name.starts_with(prefix))
}

/// Regular expressions for whole paths.
fn patterns() -> Vec<String> {
    let of_families = frameworks().flat_map(|framework| framework.file_patterns());
    let mut patterns: Vec<String> = of_families.map(|pattern| pattern.to_string()).collect();
    for file in KnownFile::all().filter(|file| !file.has_generic_name) {
        let folders = if file.is_per_rank() { "{parts}" } else { "" };
        let name = file.name_with(r"\d+", r"\d+");
        for name in [name.as_str()].into_iter().chain(file.name_if_alone) {
            patterns.push(format!("{folders}{}", name.replace('.', r"\.")));
        }
    }
    let parts = parts_pattern();
    let whole = |pattern: &String| {
        let pattern = pattern.replace("{parts}", &parts);
        format!("^({})$", pattern.replace(r"\d", "[0-9]"))
    };
    patterns.iter().map(whole).collect()
}

/// The folders that one save spreads its files over. What lies in any other, such as `backup/`, is another checkpoint.
fn parts_pattern() -> String {
    let names = all(|trainer| trainer.folders.model)
        .chain(all(|trainer| trainer.folders.optimizer))
        .chain(all(|trainer| trainer.folders.within_optimizer))
        .chain(all(|trainer| trainer.folders.roles))
        .chain(all(|trainer| trainer.folders.side_files))
        .chain(all(|trainer| trainer.folders.steps));
    let pattern = |name: &str| match name.strip_suffix("_0") {
        Some(series) => format!(r"{}_\d+", regex::escape(series)),
        None => regex::escape(name),
    };
    let patterns: Vec<String> = names.map(pattern).collect();
    format!("(({})/)*", patterns.join("|"))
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
        let side_files = [
            "trainer_state.json",
            "rng_state.pth",
            "critic/extra_state_world_size_2_rank_1.pt",
        ];
        assert_eq!(side_files.map(is_checkpoint_file), [true; 3]);
        assert!(!is_checkpoint_file("data.pt"));
    }
}
