//! Chooses the format of an output.

use reslice_conventions::peft;
use reslice_core::{Checkpoint, Error, Location, Result, Setting, message};
use reslice_discovery::Save;
use reslice_frameworks::{Describe, Framework, Writer, writers};
use reslice_plan::edit::nearest;

use crate::formats::{convert_formats, formats, reshard_formats};
use crate::request::WriteRequest;
use crate::source::framework_of;

/// For a target whose name implies no other format.
const FOLDER_FORMAT: &str = "hf";
/// In its place, for the save of a LoRA job.
const ADAPTER_FORMAT: &str = "peft";
/// For ranks that are cut by a strategy.
pub(crate) const STRATEGY_FORMAT: &str = "safetensors";

/// Whole tensors, or files for another layout.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verb {
    Convert,
    Reshard,
}

/// A way to describe one format's files.
#[derive(Clone, Copy)]
pub(crate) struct Format {
    pub(crate) writer: &'static Writer,
    pub(super) describe: Describe,
}

impl Format {
    pub(crate) fn named(name: &str, verb: Verb) -> Result<Self> {
        Self::find(name, verb).ok_or_else(|| no_such_format(name, verb))
    }

    pub(crate) fn is_only_for_reshard(name: &str) -> bool {
        Self::find(name, Verb::Convert).is_none() && Self::find(name, Verb::Reshard).is_some()
    }

    fn find(name: &str, verb: Verb) -> Option<Self> {
        let mut namesakes = writers().filter(|writer| writer.name == name);
        namesakes.find_map(|writer| {
            let describe = match verb {
                Verb::Convert => writer.convert?,
                Verb::Reshard => writer.reshard?,
            };
            Some(Self { writer, describe })
        })
    }

    /// The format for `checkpoint`, where this one was only implied: a folder of LoRA tensors is an adapter.
    pub(super) fn for_tensors(
        self,
        request: &WriteRequest,
        checkpoint: &Checkpoint,
    ) -> Result<Self> {
        let is_implied = request.format.is_none() && self.writer.name == FOLDER_FORMAT;
        let mut model = checkpoint.entries.iter().filter(|it| it.role.is_model());
        if is_implied && model.any(|entry| peft::is_lora(&entry.name)) {
            return Self::named(ADAPTER_FORMAT, request.verb);
        }
        Ok(self)
    }

    /// The format that `request` names, or else the one that `save` and `target` imply.
    pub(crate) fn for_save(
        request: &WriteRequest,
        save: &Save,
        target: Option<&Location>,
    ) -> Result<Self> {
        if let Some(format) = request.format {
            return Ok(format);
        }
        let framework = framework_of(save)?;
        let name = match (request.verb, target) {
            (Verb::Convert, Some(target)) => {
                check_extension(target)?;
                format_by_extension(target, Some(framework))
            }
            (Verb::Convert, None) => match framework.default_output(save)? {
                Some(output) => output.format,
                None => FOLDER_FORMAT,
            },
            (Verb::Reshard, _) if request.write_options.to_strategy.is_some() => STRATEGY_FORMAT,
            (Verb::Reshard, _) => framework.reshards_to(save).ok_or_else(|| {
                Error::invalid(message!(
                    "{} has no ranks of its own, so reshard cannot tell which format to write; name one with {}",
                    &save.path,
                    Setting::To
                ))
            })?,
        };
        Self::named(name, request.verb)
    }
}

fn no_such_format(name: &str, verb: Verb) -> Error {
    let known = formats();
    let (choices, other_verb) = match verb {
        Verb::Convert => (convert_formats(), "reshard"),
        Verb::Reshard => (reshard_formats(), "convert"),
    };
    let choices = choices.join(", ");
    if known.contains(&name) {
        return Error::invalid(format!(
            "the format {name} is written by `{other_verb}`; the choices here are {choices}"
        ));
    }
    let advice = match nearest(name, known.iter().copied()) {
        Some(near) => format!("did you mean {near}?"),
        None => format!("the choices are {choices}"),
    };
    Error::invalid(format!("there is no format {name:?}; {advice}"))
}

/// The format that the name of `target` implies for a save of `source`.
pub(crate) fn format_by_extension(
    target: &Location,
    source: Option<&dyn Framework>,
) -> &'static str {
    let name = target.name();
    let (_, extension) = split_extension(&name);
    let preferred = source.map(Framework::preferred_formats).unwrap_or_default();
    // Of the formats that share an extension, the source's own wins, and else the last, which is the most general.
    writers()
        .filter(|writer| writer.extensions.contains(&extension))
        .map(|writer| writer.name)
        .max_by_key(|name| preferred.contains(name))
        .unwrap_or(FOLDER_FORMAT)
}

/// A name that is plainly meant for a file must not become a folder.
fn check_extension(target: &Location) -> Result<()> {
    let advice = match split_extension(&target.name()).1 {
        "safetensor" => "did you mean .safetensors?",
        "onnx" | "npz" | "h5" => "reslice does not write such files.",
        _ => return Ok(()),
    };
    Err(Error::invalid(message!(
        "{target} names no format; {advice} With {}, it becomes a folder of that name",
        Setting::To.to(FOLDER_FORMAT)
    )))
}

/// The stem and the extension, which may be empty.
pub(super) fn split_extension(path: &str) -> (&str, &str) {
    path.rsplit_once('.').unwrap_or((path, ""))
}
