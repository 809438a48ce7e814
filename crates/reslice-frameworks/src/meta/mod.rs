//! Meta's Llama releases: `params.json`, and a flat state dict `consolidated.NN.pth` for each tensor-parallel rank.

mod config;
mod files;
mod preset;
mod torchtitan;
mod write;

use reslice_core::{
    Checkpoint, Error, Location, Notes, Placement, Rank, Remainder, Result, SideFile, State, Tensor,
};
use reslice_discovery::{Family, Folder, Found, Need, Save, Selection};
use reslice_layout::cut::Cut;

use crate::common::tensor_parallel::{self, ParallelSizes};
use crate::{Audit, Framework, Preset, ReadOptions, Writer};
use files::{Release, file_name, present_ranks, rank_of};

pub(crate) const FRAMEWORKS: &[&dyn Framework] = &[&Meta];
const NAME: &str = "meta";
const EMBEDDING: &str = "tok_embeddings.weight";

struct Meta;

impl Family for Meta {
    fn name(&self) -> &'static str {
        NAME
    }

    fn find(&self, folder: &Folder, _: &Selection) -> Result<Option<Found>> {
        // A Hugging Face folder may keep the original files beside its own.
        let is_hf = ["model.safetensors", "pytorch_model.bin"]
            .iter()
            .any(|name| folder.has_file(name) || folder.has_file(&format!("{name}.index.json")));
        let is_mine = !is_hf && folder.files().any(|name| rank_of(name).is_some());
        Ok(is_mine.then(|| Save::new(NAME, &folder.location, folder.location.clone()).into()))
    }

    fn check(&self, save: &Save, need: Need) -> Vec<Error> {
        let mut problems = Release::open(&save.path).err().unwrap_or_default();
        if need == Need::Tensors(State::Optimizer) {
            problems.push(no_optimizer(save));
        }
        problems
    }

    fn world_size(&self, save: &Save) -> Result<Option<Rank>> {
        Ok(Some(present_ranks(&Folder::list(&save.path)?).len() as Rank))
    }

    fn rank_path(&self, save: &Save, rank: Rank) -> Result<Location> {
        let file = save.path.join(file_name(rank));
        if file.is_file()? {
            Ok(file)
        } else {
            Err(Error::invalid(format!("{} has no rank {rank}", save.path)))
        }
    }
}

impl Framework for Meta {
    fn file_patterns(&self) -> &'static [&'static str] {
        &[r"consolidated\.\d+\.pth"]
    }

    fn read(&self, save: &Save, options: &ReadOptions, _: &Notes) -> Result<Checkpoint> {
        tensor_parallel::check_read_options(options, 1)?;
        if options.state == State::Optimizer {
            return Err(no_optimizer(save));
        }
        let Release {
            folder,
            shape,
            ranks,
        } = Release::open(&save.path).map_err(|mut problems| problems.remove(0))?;
        let tp = ranks.len() as Rank;
        let embedding = ranks[0]
            .weights()
            .iter()
            .find(|entry| entry.name == EMBEDDING);
        // Llama 3 cuts the embedding by token, and earlier models by column. One rank shows neither.
        let embedding_dim = match embedding {
            Some(_) if tp == 1 => None,
            Some(piece) if piece.tensor.shape().get(1) == Some(&shape.dim) => Some(0),
            Some(_) => Some(1),
            None => None,
        };
        let built_in = |name: &str, piece: &Tensor| {
            shape
                .repeated_heads(name, piece, tp)
                .or_else(|| cut(name, tp, embedding_dim.unwrap_or(0)))
        };
        let entries = tensor_parallel::join_ranks(&ranks, &options.rules, str::to_owned, built_in);
        let mut checkpoint = Checkpoint {
            entries,
            ..Checkpoint::default()
        };
        let extras = &mut checkpoint.extras;
        extras.format = NAME;
        extras.step = save.step;
        extras.world_size = Some(tp);
        extras.layout = Some(format!("tp {tp}"));
        // Weights, and `checklist.chk` with their checksums, do not hold for other ranks.
        let travels = |name: &&str| {
            ![".pth", ".pt", ".bin", ".safetensors", ".chk"]
                .iter()
                .any(|end| name.ends_with(end))
        };
        let side_file = |name: &str| SideFile {
            path: name.into(),
            location: save.path.join(name),
        };
        extras.side_files = folder.files().filter(travels).map(side_file).collect();
        extras.asset_folders = vec![save.path.clone()];
        extras.training.remainder = Remainder::new(NAME, Vec::new());
        let mut placement = Placement::default();
        placement.embedding_dim = embedding_dim;
        ParallelSizes { tp, pp: 1 }.record(&mut extras.training, placement);
        Ok(checkpoint)
    }

    fn is_piece_of_save(&self, file: &Location) -> Result<bool> {
        files::has_siblings(file)
    }

    fn audit(&self, save: &Save) -> Audit {
        match Folder::list(&save.path) {
            Ok(folder) => {
                let files = present_ranks(&folder)
                    .into_iter()
                    .map(|rank| save.path.join(file_name(rank)));
                tensor_parallel::audit(&files.collect::<Vec<_>>())
            }
            Err(problem) => Audit {
                problems: vec![problem],
                ..Audit::default()
            },
        }
    }

    fn reshards_to(&self, _: &Save) -> Option<&'static str> {
        Some(NAME)
    }

    fn writers(&self) -> &'static [Writer] {
        &[write::WRITER]
    }

    fn presets(&self) -> &'static [Preset] {
        &[
            Preset {
                name: torchtitan::TO_HF,
                implied_by_hf: torchtitan::is_implied,
                apply: torchtitan::to_hf,
            },
            Preset {
                name: torchtitan::FROM_HF,
                implied_by_hf: |_| false,
                apply: torchtitan::from_hf,
            },
            Preset {
                name: preset::PRESET,
                implied_by_hf: preset::is_implied,
                apply: preset::apply,
            },
        ]
    }
}

/// Whether `checkpoint` was read from Meta's files.
fn is_release(checkpoint: &Checkpoint) -> bool {
    checkpoint.extras.training.remainder.of(NAME).is_some()
}

fn no_optimizer(save: &Save) -> Error {
    Error::incomplete(format!(
        "{} holds weights only, and no optimizer",
        save.path
    ))
}

/// How Meta's model cuts the tensor `name`, if it is one that is known.
fn cut(name: &str, tp: Rank, embedding_dim: usize) -> Option<Cut> {
    let module = name
        .strip_suffix(".weight")
        .map(|module| module.rsplit('.').next().unwrap_or(module));
    Some(match module {
        Some("wq" | "wk" | "wv" | "w1" | "w3" | "output") => Cut::along(0, tp),
        Some("wo" | "w2") => Cut::along(1, tp),
        Some("tok_embeddings") => Cut::along(embedding_dim, tp),
        Some("attention_norm" | "ffn_norm" | "norm") => Cut::whole(tp),
        _ if name.ends_with("rope.freqs") => Cut::whole(tp),
        _ => return None,
    })
}
