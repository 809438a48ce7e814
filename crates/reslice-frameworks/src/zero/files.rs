//! The names of the files in a tag's folder.

use std::collections::BTreeMap;

use reslice_core::{Error, Location, Rank, Result, Value};
use reslice_discovery::Folder;
use reslice_torch_zip::Archive;

use crate::common::support::decimal;

/// The folder that makes a tag a Universal checkpoint.
pub(super) const UNIVERSAL_FOLDER: &str = "zero";
/// How many absent ranks one message lists.
const RANKS_LISTED: usize = 8;

/// What a file is, by its name. `dp` is the data-parallel rank, which the names call `pp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Name {
    Model { mp: Rank },
    RankModel { mp: Rank, dp: Rank },
    Optimizer { bf16: bool, mp: Rank, dp: Rank },
    Layer { layer: u32, tp: Rank },
    Expert { mp: Rank, layer: u32, expert: u32 },
}

impl Name {
    pub(super) fn parse(name: &str) -> Option<Self> {
        if let Some(stem) = name.strip_suffix("optim_states.pt") {
            // Early releases left this underscore out.
            let stem = stem.strip_suffix('_').unwrap_or(stem);
            let plain = stem.strip_prefix("bf16_");
            let (dp, mp) = plain
                .unwrap_or(stem)
                .strip_prefix("zero_pp_rank_")?
                .split_once("_mp_rank_")?;
            return Some(Self::Optimizer {
                bf16: plain.is_some(),
                mp: decimal(mp)?,
                dp: decimal(dp)?,
            });
        }
        if let Some(stem) = name.strip_suffix("-model_states.pt") {
            let stem = stem.strip_prefix("layer_")?;
            let (layer, tp) = stem.split_once("-model_").unwrap_or((stem, "0"));
            return Some(Self::Layer {
                layer: decimal(layer)?,
                tp: decimal(tp)?,
            });
        }
        let (prefix, mp) = name
            .strip_suffix("_model_states.pt")?
            .split_once("mp_rank_")?;
        let mp = decimal(mp)?;
        Some(match prefix.split('_').collect::<Vec<_>>()[..] {
            [""] => Self::Model { mp },
            ["zero", "pp", "rank", dp, ""] => Self::RankModel {
                mp,
                dp: decimal(dp)?,
            },
            ["expert", expert, ""] => Self::Expert {
                mp,
                layer: 0,
                expert: decimal(expert)?,
            },
            ["layer", layer, "expert", expert, ""] => Self::Expert {
                mp,
                layer: decimal(layer)?,
                expert: decimal(expert)?,
            },
            _ => return None,
        })
    }

    /// Whether only DeepSpeed writes such a file.
    pub(super) fn marks_a_tag(self) -> bool {
        !matches!(self, Self::Layer { .. } | Self::Expert { .. })
    }

    pub(super) fn text(self) -> String {
        match self {
            Self::Model { mp } => format!("mp_rank_{mp:02}_model_states.pt"),
            Self::RankModel { mp, dp } => {
                format!("zero_pp_rank_{dp}_mp_rank_{mp:02}_model_states.pt")
            }
            Self::Optimizer { bf16, mp, dp } => {
                format!(
                    "{}zero_pp_rank_{dp}_mp_rank_{mp:02}_optim_states.pt",
                    if bf16 { "bf16_" } else { "" }
                )
            }
            Self::Layer { layer, tp: 0 } => format!("layer_{layer:02}-model_states.pt"),
            Self::Layer { layer, tp } => format!("layer_{layer:02}-model_{tp:02}-model_states.pt"),
            Self::Expert { mp, layer, expert } => {
                format!("layer_{layer}_expert_{expert}_mp_rank_{mp:02}_model_states.pt")
            }
        }
    }
}

/// A tag's folder, with DeepSpeed's files sorted out.
pub(super) struct Files {
    pub(super) folder: Folder,
    known: BTreeMap<Name, String>,
}

impl Files {
    pub(super) fn list(tag: &Location) -> Result<Self> {
        Ok(Self::of(Folder::list(tag)?))
    }

    pub(super) fn of(folder: Folder) -> Self {
        let known = folder
            .files()
            .filter_map(|name| Some((Name::parse(name)?, name.to_owned())))
            .collect();
        Self { folder, known }
    }

    pub(super) fn names(&self) -> impl Iterator<Item = Name> {
        self.known.keys().copied()
    }

    pub(super) fn has(&self, kind: impl Fn(Name) -> bool) -> bool {
        self.names().any(kind)
    }

    pub(super) fn has_folder(&self, name: &str) -> bool {
        self.folder
            .entry(name)
            .is_some_and(|entry| entry.stat.is_folder)
    }

    pub(super) fn is_universal(&self) -> bool {
        self.has_folder(UNIVERSAL_FOLDER)
            && !self.has(|name| matches!(name, Name::Optimizer { .. }))
    }

    pub(super) fn get(&self, name: Name) -> Option<Location> {
        self.known
            .get(&name)
            .map(|name| self.folder.location.join(name))
    }

    /// The file of this name, which `holder` should have written.
    pub(super) fn need(&self, name: Name, holder: impl FnOnce() -> String) -> Result<Location> {
        self.get(name).ok_or_else(|| self.lacking(name, &holder()))
    }

    fn lacking(&self, name: Name, holder: &str) -> Error {
        Error::incomplete(format!(
            "{} lacks {}, the file of {holder}; restore it or use another save",
            self.folder.location,
            name.text()
        ))
    }

    /// One file for each of `ranks` data-parallel ranks.
    pub(super) fn of_each_rank(
        &self,
        ranks: Rank,
        name: impl Fn(Rank) -> Name,
    ) -> Result<Vec<(Rank, Location)>> {
        let mut absent = (0..ranks).filter(|&dp| !self.known.contains_key(&name(dp)));
        let Some(first) = absent.next() else {
            return Ok((0..ranks)
                .filter_map(|dp| Some((dp, self.get(name(dp))?)))
                .collect());
        };
        let mut others: Vec<_> = absent
            .by_ref()
            .take(RANKS_LISTED)
            .map(|dp| dp.to_string())
            .collect();
        if absent.next().is_some() {
            others.push("and more".into());
        }
        let others = if others.is_empty() {
            String::new()
        } else {
            format!(" (also absent: rank {})", others.join(", "))
        };
        Err(self.lacking(name(first), &format!("rank {first} of {ranks}{others}")))
    }

    /// The lowest rank's model file.
    pub(super) fn first_model_file(&self) -> Option<Location> {
        self.get(
            self.names()
                .find(|name| matches!(name, Name::Model { .. } | Name::RankModel { .. }))?,
        )
    }
}

/// The object in a `torch.save` file.
pub(super) fn load(file: &Location) -> Result<Value> {
    Ok(Archive::open(file.open()?)?.root())
}

/// Every file under `tag` that DeepSpeed wrote with `torch.save`.
pub(super) fn torch_files(tag: &Location) -> Result<Vec<Location>> {
    let in_universal = |name: &str| {
        name.split_once('/')
            .is_some_and(|(top, _)| top == UNIVERSAL_FOLDER)
    };
    let is_ours =
        |name: &str| name.ends_with("_states.pt") || (in_universal(name) && name.ends_with(".pt"));
    Ok(tag
        .walk()?
        .iter()
        .filter(|entry| is_ours(&entry.name))
        .map(|entry| tag.join(&entry.name))
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_of_old_and_new_releases_are_known() {
        let optimizer = |bf16| {
            Some(Name::Optimizer {
                bf16,
                mp: 1,
                dp: 10,
            })
        };
        assert_eq!(
            Name::parse("bf16_zero_pp_rank_10_mp_rank_01_optim_states.pt"),
            optimizer(true)
        );
        assert_eq!(
            Name::parse("zero_pp_rank_10_mp_rank_01optim_states.pt"),
            optimizer(false)
        );
        assert_eq!(
            Name::parse("layer_103-model_02-model_states.pt"),
            Some(Name::Layer { layer: 103, tp: 2 })
        );
        assert_eq!(
            Name::parse("expert_3_mp_rank_00_model_states.pt"),
            Some(Name::Expert {
                mp: 0,
                layer: 0,
                expert: 3
            })
        );
        assert_eq!(Name::parse("expp_rank_0_mp_rank_00_optim_states.pt"), None);
        assert_eq!(Name::parse("old_mp_rank_00_model_states.pt"), None);
    }
}
