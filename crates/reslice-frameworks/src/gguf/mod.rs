//! GGUF files, which llama.cpp runs: a model, its settings and its tokenizer in one.

mod config;
mod dtypes;
mod files;
mod keys;
mod preset;
mod tokenizer;
mod write;

use std::collections::HashMap;

use reslice_core::{
    Checkpoint, DType, Entry, Error, Location, Notes, Result, Role, Setting, Tensor,
};
use reslice_discovery::{Family, Folder, Found, Need, Save, Selection};
use reslice_gguf::{Listed, MAGIC};
use reslice_models::Form;

use crate::{Audit, Framework, Preset, Quantized, ReadOptions, Writer};

pub(crate) const FRAMEWORKS: &[&dyn Framework] = &[&Gguf];

/// Of the family, of its writer, and of its form in the model files.
const NAME: &str = "gguf";
const EMBEDDING: &str = "token_embd.weight";
const HEAD: &str = "output.weight";

const WRITER: Writer = Writer {
    convert: Some(write::describe),
    extensions: &["gguf"],
    settings: &[Setting::Assets],
    wants_hf_names: true,
    finishes_tensors: true,
    form: Some(Form::Published),
    ..Writer::named(NAME)
};

struct Gguf;

impl Family for Gguf {
    fn name(&self) -> &'static str {
        NAME
    }

    /// A GGUF is an export, and must not pass for a save of the run that it lies in.
    fn find(&self, _: &Folder, _: &Selection) -> Result<Option<Found>> {
        Ok(None)
    }

    fn find_by_file(&self, file: &Location) -> Result<Option<Save>> {
        let span = file.open()?;
        let head = span.slice(0, span.len().min(MAGIC.len() as u64))?;
        if head.read_all()? != MAGIC {
            return Ok(None);
        }
        let mut save = Save::new(NAME, &file.parent(), file.clone());
        save.files = files::of_split(file);
        Ok(Some(save))
    }

    fn check(&self, save: &Save, _: Need) -> Vec<Error> {
        files::open(save).err().into_iter().collect()
    }
}

impl Framework for Gguf {
    fn read(&self, save: &Save, options: &ReadOptions, _: &Notes) -> Result<Checkpoint> {
        let header = files::open(save)?;
        let mut checkpoint = Checkpoint::default();
        for listed in &header.tensors {
            let entry = Entry::new(&listed.name, values_of(listed)?, Role::Weight);
            checkpoint.entries.push(entry);
        }
        checkpoint.check_names()?;
        checkpoint.extras.format = NAME;
        checkpoint.extras.layout = config::architecture(&header).map(String::from);
        config::derive(&header, &mut checkpoint)?;
        if !options.state.wants(&Role::Weight) {
            checkpoint.entries.clear();
        }
        Ok(checkpoint)
    }

    fn quantized(&self, save: &Save) -> Result<HashMap<String, Quantized>> {
        let mut found = HashMap::new();
        for listed in files::open(save)?.tensors {
            if listed.tensor_type.group_len > 1 {
                let quantized = Quantized {
                    type_name: listed.tensor_type.name,
                    byte_len: listed.byte_len,
                };
                found.insert(listed.name, quantized);
            }
        }
        Ok(found)
    }

    fn is_always_fp32(&self, entry: &Entry) -> bool {
        dtypes::is_always_fp32(entry)
    }

    fn audit(&self, _: &Save) -> Audit {
        Audit::default()
    }

    fn writers(&self) -> &'static [Writer] {
        &[WRITER]
    }

    fn presets(&self) -> &'static [Preset] {
        &[preset::TO_HF]
    }
}

/// fp32 holds every value of Q8_0 exactly.
fn values_of(listed: &Listed) -> Result<Tensor> {
    match listed.tensor.dtype() {
        DType::Q8_0 => listed.tensor.dequantized_from_q8_0(DType::F32),
        _ => Ok(listed.tensor.clone()),
    }
}
