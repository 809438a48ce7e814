//! The rules that keep the layers of the code apart. `docs/architecture.md` gives the reasons.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::shell::repository;

/// A crate depends only on crates of earlier rows.
const LAYERS: &[&[&str]] = &[
    &["reslice-pickle", "reslice-store"],
    &["reslice-core"],
    &["reslice-layout"],
    &[
        "reslice-torch-zip",
        "reslice-safetensors",
        "reslice-mindspore-ckpt",
        "reslice-gguf",
    ],
    &["reslice-conventions", "reslice-plan"],
    &["reslice-discovery", "reslice-exec", "reslice-models"],
    &["reslice-handover", "reslice-lora"],
    &["reslice-frameworks"],
    &["reslice"],
    &["reslice-cli"],
    &["reslice-python"],
];
/// The crates that may name command-line flags.
const FRONT_ENDS: [&str; 2] = ["reslice-cli", "reslice-python"];
/// The folder of `reslice-frameworks` that is no family.
const COMMON: &str = "common";

/// Fails with a line for each place that breaks a rule.
pub(crate) fn check() -> Result<()> {
    let crates = repository().join("crates");
    let flags = flags(&read(&crates.join("reslice-core/src/setting.rs"))?);
    ensure!(
        flags.contains(&"--force".into()),
        "found no settings to look for"
    );
    let mut faults = Vec::new();
    for name in folders(&crates)? {
        let manifest = read(&crates.join(&name).join("Cargo.toml"))?;
        faults.extend(upward_dependencies(&name, &manifest));
        if FRONT_ENDS.contains(&name.as_str()) {
            continue;
        }
        for file in rust_files(&crates.join(&name).join("src"))? {
            for flag in named_flags(&read(&file)?, &flags) {
                faults.push(format!("{} names {flag}; use a Setting", file.display()));
            }
        }
    }
    faults.extend(sibling_imports(&crates.join("reslice-frameworks/src"))?);
    ensure!(
        faults.is_empty(),
        "the layers are mixed:\n{}",
        faults.join("\n")
    );
    Ok(())
}

fn upward_dependencies(name: &str, manifest: &str) -> Vec<String> {
    let layer_of = |name: &str| LAYERS.iter().position(|layer| layer.contains(&name));
    let Some(own) = layer_of(name) else {
        return vec![format!("{name} is in no layer; add it to LAYERS")];
    };
    // Tests may use any crate.
    let built_with = manifest
        .split("[dev-dependencies]")
        .next()
        .unwrap_or_default();
    let keys = built_with
        .lines()
        .filter_map(|line| line.split(['.', ' ']).next());
    keys.filter(|key| layer_of(key).is_some_and(|layer| layer >= own))
        .map(|key| format!("{name} depends on {key}, which is not below it"))
        .collect()
}

/// Each family is a folder. Only `lib.rs`, which lists them, may name one from outside.
fn sibling_imports(frameworks: &Path) -> Result<Vec<String>> {
    let mut families = folders(frameworks)?;
    families.retain(|name| name != COMMON);
    let mut faults = Vec::new();
    for file in rust_files(frameworks)? {
        let within = file.strip_prefix(frameworks)?;
        if within == Path::new("lib.rs") {
            continue;
        }
        for module in modules_used(within, &read(&file)?) {
            if families.contains(&module) && !within.starts_with(&module) {
                faults.push(format!("{} imports the family {module}", file.display()));
            }
        }
    }
    Ok(faults)
}

/// The names at the top of its crate that the file at `path` refers to, as in `crate::zero::x` or `crate::{zero, hf::y}`.
fn modules_used(path: &Path, code: &str) -> Vec<String> {
    let depth = path.components().count() - usize::from(path.ends_with("mod.rs"));
    let code = code.replace(&"super::".repeat(depth), "crate::");
    let mut modules = Vec::new();
    for rest in code.split("crate::").skip(1) {
        match rest.strip_prefix('{') {
            Some(group) => modules.extend(items_of_group(group).into_iter().map(first_name)),
            None => modules.push(first_name(rest)),
        }
    }
    modules
}

/// The text from the start of each item of a `use` group, whose opening brace is already taken off.
fn items_of_group(group: &str) -> Vec<&str> {
    let mut items = vec![group];
    let mut depth = 0;
    for (at, letter) in group.char_indices() {
        match letter {
            '{' => depth += 1,
            '}' if depth == 0 => break,
            '}' => depth -= 1,
            ',' if depth == 0 => items.push(&group[at + 1..]),
            _ => {}
        }
    }
    items
}

fn first_name(code: &str) -> String {
    let letters = code.trim_start().chars();
    letters
        .take_while(|&letter| letter.is_alphanumeric() || letter == '_')
        .collect()
}

/// The flag for each line such as `MaxShardSize = "max_shard_size",`.
fn flags(settings: &str) -> Vec<String> {
    let names = settings
        .lines()
        .filter_map(|line| line.split_once(" = \"")?.1.strip_suffix("\","));
    names
        .map(|name| format!("--{}", name.replace('_', "-")))
        .collect()
}

/// Those of `flags` that `code` has as whole words. A line that ends in "their flag" is about another program's.
fn named_flags<'a>(code: &'a str, flags: &[String]) -> Vec<&'a str> {
    let lines = code.lines().filter(|line| !line.ends_with("their flag"));
    let words = lines
        .flat_map(|line| line.split(|letter: char| !letter.is_alphanumeric() && letter != '-'));
    words
        .filter(|word| flags.iter().any(|flag| flag == word))
        .collect()
}

fn read(file: &Path) -> Result<String> {
    fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))
}

fn folders(parent: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(parent)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            names.push(entry.file_name().to_string_lossy().into_owned());
        }
    }
    Ok(names)
}

fn rust_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            files.extend(rust_files(&path)?);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_to_import_a_sibling_is_seen() {
        let code = "use crate::{Audit, hf::{a, b}, fsdp};\nuse super::super::zero::X;\nuse super::own;\ncrate::meta::f()";
        let used = modules_used(Path::new("dcp/read.rs"), code);
        assert_eq!(used, ["Audit", "hf", "fsdp", "zero", "meta"]);
        assert_eq!(
            modules_used(Path::new("dcp/mod.rs"), "use super::hf;"),
            ["hf"]
        );
    }

    #[test]
    fn a_dependency_must_lie_below() {
        let manifest = "reslice-store.workspace = true\nreslice-plan = { workspace = true }\n[dev-dependencies]\nreslice.workspace = true";
        let faults = upward_dependencies("reslice-core", manifest);
        assert_eq!(
            faults,
            ["reslice-core depends on reslice-plan, which is not below it"]
        );
    }

    #[test]
    fn flags_match_as_whole_words() {
        let flags = flags("    To = \"to\",\n    MaxShardSize = \"max_shard_size\",");
        let code = "\"use --max-shard-size, or --tokenizer\"\n\"--to\" // their flag";
        assert_eq!(named_flags(code, &flags), ["--max-shard-size"]);
    }
}
