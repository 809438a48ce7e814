//! The Python files that a model needs: the modules that its configs name, and what they import.

use std::collections::BTreeSet;

use regex::Regex;
use reslice_core::{Error, Result};
use serde_json::Value as Json;

/// No model's packages are nested deeper.
const MAX_DEPTH: usize = 16;

/// The paths of the modules that `auto_map` and `custom_pipelines` name, at any depth of `config`.
pub(super) fn named_modules(config: &Json) -> BTreeSet<String> {
    let mut references = Vec::new();
    collect_references(config, false, &mut references);
    // `org/repo--module.Class` is fetched from that repository (`dynamic_module_utils.py`, transformers 5.27).
    let local = references
        .into_iter()
        .filter(|reference| !reference.contains("--"));
    let modules = local.filter_map(|reference| Some(reference.rsplit_once('.')?.0));
    let is_module = |module: &&str| {
        module
            .split('.')
            .all(|part| !part.is_empty() && !part.contains(['/', '\0']))
    };
    modules
        .filter(is_module)
        .map(|module| format!("{}.py", module.replace('.', "/")))
        .collect()
}

fn collect_references<'a>(json: &'a Json, is_reference: bool, found: &mut Vec<&'a str>) {
    match json {
        Json::String(text) if is_reference => found.push(text),
        Json::Array(items) => {
            for item in items {
                collect_references(item, is_reference, found);
            }
        }
        Json::Object(entries) => {
            for (key, value) in entries {
                if key == "custom_pipelines" {
                    let pipelines = value
                        .as_object()
                        .into_iter()
                        .flat_map(|pipelines| pipelines.values());
                    found.extend(pipelines.filter_map(|pipeline| pipeline["impl"].as_str()));
                } else {
                    collect_references(value, is_reference || key == "auto_map", found);
                }
            }
        }
        _ => {}
    }
}

/// Finds the imports of Python source by their lines, as transformers does (`dynamic_module_utils.py`, 5.27).
pub(super) struct Imports(Regex);

impl Imports {
    pub(super) fn new() -> Result<Self> {
        let pattern = r"(?m)^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]*(\([^)]*\)|[ \t](?:\\\r?\n|[^\n#;])*)";
        Regex::new(pattern)
            .map(Self)
            .map_err(|error| Error::invalid(error.to_string()))
    }

    /// The paths that the imports in `source`, the text of the file at `path`, could mean. Most name no file.
    pub(super) fn paths(&self, path: &str, source: &str) -> BTreeSet<String> {
        let mut paths = BTreeSet::new();
        for found in self.0.captures_iter(source) {
            let lines = found[2]
                .lines()
                .map(|line| line.split('#').next().unwrap_or_default());
            let list = lines
                .collect::<Vec<_>>()
                .join(" ")
                .replace(['(', ')', '\\'], " ");
            let names = list
                .split(',')
                .filter_map(|item| item.split_whitespace().next());
            for name in names {
                let module = match found.get(1).map(|package| package.as_str()) {
                    Some(dots) if dots.ends_with('.') => format!("{dots}{name}"),
                    Some(package) => format!("{package}.{name}"),
                    None => name.to_owned(),
                };
                paths.extend(files_on_the_way(path, &module));
            }
        }
        paths
    }
}

/// The files that importing `module` from `importer` could run: for `.a.b`, `a.py`, `a/__init__.py`, `a/b.py` and so on.
fn files_on_the_way(importer: &str, module: &str) -> Vec<String> {
    let name = module.trim_start_matches('.');
    let dots = module.len() - name.len();
    let mut parts: Vec<&str> = if dots == 0 {
        Vec::new()
    } else {
        importer.split('/').collect()
    };
    let Some(kept) = parts.len().checked_sub(dots) else {
        return Vec::new();
    };
    parts.truncate(kept);
    let is_identifier =
        |part: &&str| !part.is_empty() && part.chars().all(|c| c.is_alphanumeric() || c == '_');
    let mut files = Vec::new();
    for part in name.split('.').take_while(is_identifier).take(MAX_DEPTH) {
        parts.push(part);
        let stem = parts.join("/");
        files.push(format!("{stem}.py"));
        files.push(format!("{stem}/__init__.py"));
    }
    files
}
