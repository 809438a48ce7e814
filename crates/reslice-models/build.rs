//! Lists the files in `models/`, so that a new model is one new file.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=models");
    let mut list = String::from("&[\n");
    for folder in ["", "parts/"] {
        let mut names = Vec::new();
        for entry in fs::read_dir(Path::new("models").join(folder))? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            names.extend(name.strip_suffix(".toml").map(String::from));
        }
        names.sort();
        for name in names {
            let path = format!("/models/{folder}{name}.toml");
            let text = format!("include_str!(concat!(env!(\"CARGO_MANIFEST_DIR\"), {path:?}))");
            writeln!(list, "(\"{folder}{name}\", {text}),")?;
        }
    }
    let target = PathBuf::from(env::var("OUT_DIR")?).join("files.rs");
    Ok(fs::write(target, list + "]")?)
}
