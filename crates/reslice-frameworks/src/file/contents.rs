//! An open file of either kind.

use reslice_core::{Checkpoint, Checksum, Error, Location, Result, Span, State};
use reslice_safetensors::Header;
use reslice_torch_zip::{Archive, SNIFF_BYTES, is_torch, named_tensors};

use super::roles;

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
            [b'G', b'G', b'U', b'F', ..] => "it is GGUF, which is not read",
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
            Self::Safetensors(header) => roles::of_header(header, state),
            Self::Torch(archive) => roles::of_graph(&archive.root(), state)?,
        };
        checkpoint.check_names()?;
        Ok(checkpoint)
    }

    /// The damage that the headers of `file` show.
    pub(crate) fn check(file: &Location) -> Vec<Error> {
        let tensors = Self::open(file).and_then(|contents| match contents {
            Self::Safetensors(_) => Ok(Vec::new()),
            Self::Torch(archive) => named_tensors(&archive.root()),
        });
        let is_damage =
            |why: &&Error| !matches!(why.root_cause(), Error::Unsupported(_) | Error::Limit(_));
        match tensors {
            Ok(tensors) => (tensors.iter())
                .filter_map(|named| {
                    Some(
                        named
                            .tensor
                            .refusal()
                            .filter(is_damage)?
                            .clone()
                            .in_tensor(&named.name()),
                    )
                })
                .collect(),
            Err(problem) => vec![problem],
        }
    }

    pub(crate) fn checksums(file: &Location) -> Result<Vec<Checksum>> {
        Ok(match Self::open(file)? {
            Self::Safetensors(_) => Vec::new(),
            Self::Torch(archive) => archive.checksums(),
        })
    }

    /// The training step that a torch file records at its top.
    pub(crate) fn step(&self) -> Option<u64> {
        if let Self::Torch(archive) = self {
            roles::step(&archive.root())
        } else {
            None
        }
    }
}

pub(super) fn is_safetensors(file: &Location) -> Result<bool> {
    Ok(reslice_safetensors::is_safetensors(&head(&file.open()?)?))
}

fn head(span: &Span) -> Result<Vec<u8>> {
    Ok(span
        .slice(0, span.len().min(SNIFF_BYTES as u64))?
        .read_all()?)
}
