//! Writing the inputs. Whole tensors are written here, and the optimised binary in `$RESLICE` does the rest.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use reslice_core::{DType, Location, OutputFile, Segment, Value};
use reslice_exec::{Executor, Settings};
use reslice_plan::Plan;
use reslice_store::{Layout, Staging, StagingOptions};
use serde_json::{Map, json};

use crate::model::{Shapes, noise};

/// Runs each of `commands` on a safetensors file of these shapes, named `WHOLE` in them and removed afterwards.
pub(crate) fn derive(shapes: &Shapes, dtype: DType, commands: &[&str]) -> Result<()> {
    let mut header = Map::new();
    let mut end = 0;
    for (name, shape) in shapes {
        let start = end;
        end += shape.iter().product::<u64>() * dtype.size();
        let entry =
            json!({ "dtype": format!("{dtype:?}"), "shape": shape, "data_offsets": [start, end] });
        header.insert(name.clone(), entry);
    }
    let header = serde_json::to_vec(&header)?;
    let head = Segment::Literal([&(header.len() as u64).to_le_bytes(), &header[..]].concat());
    write_segments(
        "WHOLE",
        vec![head, Segment::tensor("", noise(DType::U8, &[end])?)],
    )?;
    commands.iter().try_for_each(|command| reslice(command))?;
    Ok(fs::remove_file("WHOLE")?)
}

/// Replaces the one-rank save in the folder `one` by one of `ranks` in the current folder.
pub(crate) fn reshard_here(ranks: u64) -> Result<()> {
    reslice(&format!("reshard one ranks --world-size {ranks}"))?;
    fs::remove_dir_all("one")?;
    for entry in fs::read_dir("ranks")? {
        let entry = entry?;
        fs::rename(entry.path(), entry.file_name())?;
    }
    Ok(fs::remove_dir("ranks")?)
}

/// `torch.save`.
pub(crate) fn save(path: &str, value: &Value) -> Result<()> {
    write_segments(path, reslice_torch_zip::describe(value)?)
}

pub(crate) fn write_segments(path: &str, segments: Vec<Segment>) -> Result<()> {
    let plan = Plan::new(vec![OutputFile::new("", segments)], &false.into())?;
    let options = StagingOptions {
        force: false,
        sync: false,
        is_replaceable: |_| false,
    };
    let files = [(String::new(), plan.files[0].byte_len())];
    let staging = Staging::begin(&Location::local(path), Layout::File, &files, options)?;
    Executor::new(Settings::default())?.write(&plan, &staging)?;
    Ok(staging.commit(&[])?)
}

pub(crate) fn reslice(arguments: &str) -> Result<()> {
    let binary = std::env::var_os("RESLICE").context("RESLICE must name the reslice binary")?;
    let status = Command::new(binary)
        .args(arguments.split(' '))
        .args(["--no-sync", "--quiet"])
        .status()?;
    ensure!(status.success(), "reslice {arguments} failed");
    Ok(())
}
