//! What a trainer's module says about it, as data.

use reslice_core::LossKind;

use crate::StepName;

/// How one trainer nests and names its state.
///
/// A save seldom says who wrote it, so readers try the names of [all](crate::CONVENTIONS) trainers, in order.
#[derive(Debug)]
#[non_exhaustive]
pub struct Convention {
    /// What its users call it.
    pub name: &'static str,
    /// The keys of its state dict.
    pub keys: Keys,
    /// The folders within a save.
    pub folders: Folders,
    /// The files that it saves beside the weights.
    pub files: &'static [KnownFile],
    /// How the names of some of those files, or of their folders, begin: those that each save of a run has if one has.
    pub in_every_save: &'static [&'static str],
    /// How its saves are named.
    pub saves: Saves,
}

impl Convention {
    /// The start of a description: a trainer that names nothing.
    pub(crate) const fn named(name: &'static str) -> Self {
        Self {
            name,
            keys: Keys::NONE,
            folders: Folders::NONE,
            files: &[],
            in_every_save: &[],
            saves: Saves::NONE,
        }
    }
}

/// The keys of a trainer's state dict. Of two in one list, the earlier wins.
#[derive(Debug)]
#[non_exhaustive]
pub struct Keys {
    /// They hold the model's state dict.
    pub model: &'static [&'static str],
    /// They hold an optimizer's, or a list of them. A suffix such as `_0` or `_state_dict` may follow.
    pub optimizer: &'static [&'static str],
    /// They hold the job's step.
    pub step: &'static [&'static str],
    /// They hold the epoch.
    pub epoch: &'static [&'static str],
    /// They hold the number of samples seen.
    pub samples: &'static [&'static str],
    /// They hold the number of tokens seen.
    pub tokens: &'static [&'static str],
    /// They hold a dict in which those counters may lie.
    pub progress: &'static [&'static str],
    /// They hold a scheduler's state dict, or a list of them.
    pub scheduler: &'static [&'static str],
    /// They hold a gradient scaler's state dict.
    pub loss_scale: &'static [&'static str],
    /// They hold the position in the data.
    pub data_position: &'static [&'static str],
    /// They hold the state of random number generators.
    pub random_state: &'static [&'static str],
}

impl Keys {
    pub(crate) const NONE: Self = Self {
        model: &[],
        optimizer: &[],
        step: &[],
        epoch: &[],
        samples: &[],
        tokens: &[],
        progress: &[],
        scheduler: &[],
        loss_scale: &[],
        data_position: &[],
        random_state: &[],
    };
}

/// The folders within a trainer's save. A name that ends in `_0` is the first of a numbered series.
#[derive(Debug)]
#[non_exhaustive]
pub struct Folders {
    /// They hold the model, or another such folder.
    pub model: &'static [&'static str],
    /// They hold the optimizer, beside the model's folder.
    pub optimizer: &'static [&'static str],
    /// They hold the optimizer, within one of those.
    pub within_optimizer: &'static [&'static str],
    /// Paths, from the folder around the weights, of an optimizer in a form that reslice does not read.
    pub unread_optimizers: &'static [&'static str],
    /// Each holds one of the models that the job trains, with its optimizer.
    pub roles: &'static [&'static str],
    /// Of those, the one whose model is the run's result.
    pub main_role: &'static [&'static str],
    /// They hold the weights as `save_pretrained` writes them. Each may be a path.
    pub pretrained: &'static [&'static str],
    /// Each holds a model that the job only runs.
    pub frozen_roles: &'static [&'static str],
    /// They hold side files.
    pub side_files: &'static [&'static str],
    /// The step folders that a save of this trainer is written with, below its tracker.
    pub steps: &'static [&'static str],
    /// What comes before the rank, in the name of a folder that each rank has for itself.
    pub rank_prefixes: &'static [&'static str],
    /// The job makes them before it writes into them, so an empty one shows an unfinished save.
    pub filled_later: &'static [&'static str],
    /// They hold the model's config and tokenizer.
    pub assets: &'static [&'static str],
    /// They hold those too, but lie beside the [folder of all saves](Saves::parents).
    pub assets_of_run: &'static [&'static str],
}

impl Folders {
    pub(crate) const NONE: Self = Self {
        model: &[],
        optimizer: &[],
        within_optimizer: &[],
        unread_optimizers: &[],
        roles: &[],
        main_role: &[],
        pretrained: &[],
        frozen_roles: &[],
        side_files: &[],
        steps: &[],
        rank_prefixes: &[],
        filled_later: &[],
        assets: &[],
        assets_of_run: &[],
    };
}

/// How a trainer names its saves.
#[derive(Debug)]
#[non_exhaustive]
pub struct Saves {
    /// What comes before the step, as in `checkpoint-`.
    pub prefixes: &'static [&'static str],
    /// Reads the names that are more than a prefix and a step.
    pub parse: Option<fn(&str) -> Option<StepName>>,
    /// The folders of a run that hold all its saves.
    pub parents: &'static [&'static str],
    /// Reads the number of a folder that the trainer makes for each launch of a job.
    pub launch: Option<fn(&str) -> Option<u64>>,
    /// For the name of a save, that of the file which lies beside it until it is finished.
    pub unfinished_marker: Option<fn(&str) -> Option<String>>,
    /// The file that finishes a save.
    pub last_file: Option<LastFile>,
}

/// The file that a trainer writes last, without which a job cannot resume.
#[derive(Debug)]
#[non_exhaustive]
pub struct LastFile {
    /// Its name.
    pub name: &'static str,
    /// A file or folder that is written before it, and shows that this trainer made the save.
    pub after: &'static str,
}

impl Saves {
    pub(crate) const NONE: Self = Self {
        prefixes: &[],
        parse: None,
        parents: &[],
        launch: None,
        unfinished_marker: None,
        last_file: None,
    };
}

/// A file that a trainer saves beside the weights.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct KnownFile {
    /// Its name. If each rank has its own, this holds `{rank}`, and perhaps `{world_size}` before that.
    pub name: &'static str,
    /// The parts of the run that it holds.
    pub holds: &'static [LossKind],
    /// Whether `torch.save` wrote it. The others are JSON.
    pub is_torch: bool,
    /// Its name in a job of one rank, if that is another.
    pub name_if_alone: Option<&'static str>,
    /// Whether anyone might call a file so. The name then says nothing, outside a save that is known to be this kind.
    pub has_generic_name: bool,
}

impl KnownFile {
    /// A file that `torch.save` wrote.
    pub(crate) const fn torch(name: &'static str, holds: &'static [LossKind]) -> Self {
        Self {
            name,
            holds,
            is_torch: true,
            name_if_alone: None,
            has_generic_name: false,
        }
    }

    /// A file of JSON.
    pub(crate) const fn json(name: &'static str, holds: &'static [LossKind]) -> Self {
        Self {
            is_torch: false,
            ..Self::torch(name, holds)
        }
    }

    /// The same, with a name that anyone might use.
    pub(crate) const fn generic(self) -> Self {
        Self {
            has_generic_name: true,
            ..self
        }
    }
}
