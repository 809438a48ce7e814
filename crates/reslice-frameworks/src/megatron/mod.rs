//! Megatron-LM's format `torch`:  `mp_rank_TT[_PPP][_EEE]/model_optim_rng.pt` in an iteration's folder.
//!
//! The presets, the optimizer and the handover here also serve `torch_dist`, whose folder the `dcp` family reads.

mod args;
mod completeness;
mod config;
mod core_names;
mod cuts;
mod dist_keys;
mod experts;
mod files;
mod job_flags;
mod layout_text;
mod like;
mod names;
mod numbering;
mod optimizer;
mod options;
mod order;
mod pipeline;
mod presets;
mod ranks;
mod read;
mod restacking;
mod sharing;
mod stacked;
mod stages;
mod torch_dist;
mod vocabulary;
mod write;

use reslice_core::{Checkpoint, Error, Location, Notes, Output, Rank, Result, State};
use reslice_discovery::{Family, Folder, Found, Need, Save, Selection};
use reslice_handover::Handover;

use crate::common::support::in_parallel;
use crate::common::tensor_parallel;
use crate::{Audit, Framework, Preset, ReadOptions, Writer};
use files::Iteration;

pub(crate) use like::torch_dist::renew as renew_dist_save;
pub use like::{Padding, prepare_handover};
pub(crate) use optimizer::torch_dist::read as read_dist_optimizer;
pub use options::MegatronOptions;

pub(crate) const FRAMEWORKS: &[&dyn Framework] = &[&Megatron];
const NAME: &str = reslice_conventions::megatron::NAME;

struct Megatron;

impl Family for Megatron {
    fn name(&self) -> &'static str {
        NAME
    }

    fn find(&self, folder: &Folder, _: &Selection) -> Result<Option<Found>> {
        let has_ranks = folder
            .folders()
            .any(|name| files::rank_numbers(name).is_some());
        Ok(has_ranks.then(|| Save::new(NAME, &folder.location, folder.location.clone()).into()))
    }

    fn check(&self, save: &Save, need: Need) -> Vec<Error> {
        let iteration = match Iteration::open(&save.path) {
            Ok(iteration) => iteration,
            Err(problem) => return vec![problem],
        };
        let needs_optimizer = match need {
            Need::Tensors(State::Model) => false,
            Need::Tensors(State::Optimizer) => true,
            Need::Tensors(State::All) | Need::Resume => iteration.has_optimizer(),
        };
        let check = |place: &ranks::Place| {
            let (file, root) = iteration.open_rank(*place)?;
            if needs_optimizer
                && root
                    .get("optimizer")
                    .is_none_or(|optimizer| optimizer.is_none())
            {
                return Err(Error::incomplete(format!("{file} has no `optimizer`")));
            }
            if needs_optimizer && iteration.args.is_on("use_distributed_optimizer") {
                files::check_distributed_optimizer(&file, &root)?;
            }
            Ok(())
        };
        let mut problems = iteration.absent_folders();
        let present: Vec<_> = iteration
            .ranks
            .places()
            .filter(|place| iteration.has(*place))
            .collect();
        problems.extend(
            in_parallel(&present, check)
                .into_iter()
                .filter_map(Result::err),
        );
        problems
    }

    fn world_size(&self, save: &Save) -> Result<Option<Rank>> {
        Ok(Some(Iteration::open(&save.path)?.ranks.world_size()))
    }
}

impl Framework for Megatron {
    fn file_patterns(&self) -> &'static [&'static str] {
        &[r"{parts}mp_rank_[\d_]+/(model_optim_rng|model_rng|distrib_optim)\.pt"]
    }

    fn read(&self, save: &Save, options: &ReadOptions, notes: &Notes) -> Result<Checkpoint> {
        read::read(save, options, notes)
    }

    fn has_whole_files(&self) -> bool {
        true
    }

    fn is_piece_of_save(&self, file: &Location) -> Result<bool> {
        Ok(files::is_rank_file(&file.name()))
    }

    fn audit(&self, save: &Save) -> Audit {
        match save.path.walk() {
            Ok(entries) => {
                let names = entries.iter().map(|entry| &entry.name);
                let names =
                    names.filter(|name| name.starts_with("mp_rank_") && name.ends_with(".pt"));
                tensor_parallel::audit(
                    &names
                        .map(|name| save.path.join(name))
                        .collect::<Vec<Location>>(),
                )
            }
            Err(problem) => Audit {
                problems: vec![problem.into()],
                ..Audit::default()
            },
        }
    }

    fn reshards_to(&self, _: &Save) -> Option<&'static str> {
        Some(NAME)
    }

    fn write_like(&self, template: &Save, handover: &Handover, notes: &Notes) -> Result<Output> {
        like::rank_files::write(template, handover, notes)
    }

    fn writers(&self) -> &'static [Writer] {
        &[write::WRITER, torch_dist::WRITER]
    }

    fn presets(&self) -> &'static [Preset] {
        presets::PRESETS
    }
}
