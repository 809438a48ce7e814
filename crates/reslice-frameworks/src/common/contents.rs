//! An open file of tensors: `torch.save`'s or safetensors, told apart by content.

use reslice_core::{Checkpoint, Checksum, Error, Location, Optional, Result, Span, State};
use reslice_safetensors::Header;
use reslice_torch_zip::{Archive, SNIFF_BYTES, is_torch, named_tensors};

use super::{placeholders, state_dict};

pub(crate) enum Contents {
    Safetensors(Header),
    Torch(Archive),
}

impl Contents {
    pub(crate) fn open(file: &Location) -> Result<Self> {
        let span = file.open()?;
        let head = head(&span)?;
        if reslice_safetensors::is_safetensors(&head) {
            return Header::open(span).map(Self::Safetensors);
        }
        // The torch reader has its own words for an empty file and a Git LFS pointer.
        if is_torch(&head) || head.is_empty() || head.starts_with(b"version https://git-lfs") {
            return Archive::open(span).map(Self::Torch);
        }
        let hint = match head.trim_ascii_start() {
            [b'<', ..] => "it looks like a web page, so its download may have failed",
            [b'G', b'G', b'U', b'F', ..] => "it is GGUF, which is read only as a source of its own",
            [0x1f, 0x8b, ..] => "it is compressed with gzip; unpack it first",
            [0x80, 2..=5, ..] if head.len() > 16 => {
                "it is a plain pickle, which torch.save did not write"
            }
            _ if head.len() < 16 => "it may be cut short",
            _ => "its first bytes are not those of torch.save, safetensors or MindSpore",
        };
        Err(Error::damaged(file, format!("not a checkpoint: {hint}")))
    }

    /// The tensors that `state` asks for, and the file's other entries.
    pub(crate) fn into_checkpoint(self, state: State) -> Result<Checkpoint> {
        let checkpoint = match self {
            Self::Safetensors(header) => state_dict::of_safetensors(header, state),
            Self::Torch(archive) => state_dict::of_torch(archive.into_root(), state)?,
        };
        checkpoint.check_names()?;
        Ok(checkpoint)
    }

    /// The damage that the headers of `file` show.
    pub(crate) fn check(file: &Location) -> Vec<Error> {
        match Self::open(file).and_then(|contents| contents.damaged_tensors()) {
            Ok(problems) => problems,
            Err(problem) => vec![problem],
        }
    }

    /// The same for a file of weights, which must not be placeholders.
    pub(crate) fn check_weights(file: &Location) -> Vec<Error> {
        let check = || {
            let contents = Self::open(file)?;
            let mut problems = contents.damaged_tensors()?;
            if let Some(model) = contents.into_checkpoint(State::Model).optional()? {
                problems.extend(placeholders::check(&model.entries, file));
            }
            Ok(problems)
        };
        check().unwrap_or_else(|problem: Error| vec![problem])
    }

    fn damaged_tensors(&self) -> Result<Vec<Error>> {
        let Self::Torch(archive) = self else {
            return Ok(Vec::new());
        };
        let mut problems = Vec::new();
        for named in named_tensors(&archive.root())? {
            if let Some(why) = named.tensor.refusal()
                && !matches!(why.root_cause(), Error::Unsupported(_) | Error::Limit(_))
            {
                problems.push(why.clone().in_tensor(&named.name()));
            }
        }
        Ok(problems)
    }

    pub(crate) fn checksums(file: &Location) -> Result<Vec<Checksum>> {
        Ok(match Self::open(file)? {
            Self::Safetensors(_) => Vec::new(),
            Self::Torch(archive) => archive.checksums(),
        })
    }

    /// The training step that a torch file records.
    pub(crate) fn step(&self) -> Option<u64> {
        match self {
            Self::Safetensors(_) => None,
            Self::Torch(archive) => reslice_conventions::read_progress(&archive.root()).step,
        }
    }
}

pub(crate) fn is_safetensors(file: &Location) -> Result<bool> {
    let head = head(&file.open()?)?;
    Ok(reslice_safetensors::is_safetensors(&head))
}

fn head(span: &Span) -> Result<Vec<u8>> {
    let len = span.len().min(SNIFF_BYTES as u64);
    Ok(span.slice(0, len)?.read_all()?)
}
