//! Opening all files of a save, and checking that they belong together.

use reslice_core::{Error, Location, Rank, Result, State, Tensor, Value};
use reslice_discovery::Need;

use super::config::Config;
use super::experts::Experts;
use super::files::{Files, Name};
use super::grid::Grid;
use super::groups::{self, Optimizer, Partitions, step_text};
use super::model_file::{ModelFile, mixed};
use super::optimizer_file::{OptimizerFile, auto_ep};
use super::problems::{Checked, all, both};
use super::{frozen, pipeline, universal};
use crate::common::support::in_parallel;

/// A save whose files are all there, and fit together.
pub(super) struct Opened {
    pub(super) files: Files,
    pub(super) grid: Grid,
    pub(super) config: Config,
    /// One for each model-parallel rank, so at least one.
    pub(super) shards: Vec<Shard>,
    /// For each tensor-parallel rank of a pipeline, its layers' state dict.
    pub(super) layers: Vec<Vec<(String, Value)>>,
}

pub(super) struct Shard {
    /// The first data-parallel rank's.
    pub(super) model: ModelFile,
    /// `None` without ZeRO.
    pub(super) optimizer: Option<Optimizer>,
    pub(super) frozen: Vec<(String, Tensor)>,
    pub(super) experts: Experts,
    step: Option<f64>,
}

impl Opened {
    pub(super) fn open(tag: &Location, need: Need) -> Checked<Self> {
        let files = Files::list(tag)?;
        let per_rank = has_model_file_per_rank(&files)?;
        let first = open_model(&files, 0, per_rank)?;
        refuse_unknown_layouts(&files, &first)?;
        let grid = Grid::of(&first, &files)?;
        let config = first.config();
        let opener = Opener {
            files: &files,
            first: &first,
            grid,
            config: &config,
            per_rank,
            need,
        };
        let mut shards = opener.shards()?;
        if files.is_universal() {
            universal::open(&files, grid, &config, &mut shards, need)?;
        }
        let mut run = Self {
            files,
            grid,
            config,
            shards,
            layers: Vec::new(),
        };
        if run.is_pipeline() && !run.files.is_universal() {
            run.layers = pipeline::open_layers(&run)?;
        }
        if run.has_experts() && (grid.tp > 1 || run.files.is_universal()) {
            let kind = if grid.tp > 1 {
                "with tensor parallelism"
            } else {
                "as a Universal checkpoint"
            };
            return Err(Error::unsupported(format!(
                "{tag}: a mixture of experts (MoE) {kind} is not supported"
            ))
            .into());
        }
        Ok(run)
    }

    pub(super) fn first(&self) -> &Shard {
        &self.shards[0]
    }

    pub(super) fn stage(&self) -> u8 {
        match &self.first().optimizer {
            Some(optimizer) => optimizer.stage,
            None if self.has_placeholders() => 3,
            None => 0,
        }
    }

    /// Whether `module` holds placeholders for the parameters.
    pub(super) fn has_placeholders(&self) -> bool {
        matches!(
            Name::parse(&self.first().model.location.name()),
            Some(Name::RankModel { .. })
        )
    }

    pub(super) fn is_pipeline(&self) -> bool {
        self.first().model.get("module").is_none()
    }

    pub(super) fn has_experts(&self) -> bool {
        self.shards.iter().any(|shard| !shard.experts.is_empty())
    }

    /// The shards of tensor-parallel rank `tp`: one for each pipeline stage.
    pub(super) fn stages_of(&self, tp: Rank) -> impl Iterator<Item = &Shard> {
        self.shards
            .iter()
            .skip(tp as usize)
            .step_by(self.grid.tp as usize)
    }

    /// The ZeRO optimizers of tensor-parallel rank `tp`: one for each pipeline stage.
    pub(super) fn optimizers_of(&self, tp: Rank) -> impl Iterator<Item = &Optimizer> {
        self.stages_of(tp)
            .filter_map(|shard| shard.optimizer.as_ref())
    }

    /// Whether the pipeline stages differ in their number of groups.
    pub(super) fn has_uneven_stages(&self) -> bool {
        let counts: Vec<_> = self.optimizers_of(0).map(|it| it.groups.len()).collect();
        counts.iter().any(|count| *count != counts[0])
    }

    /// The number of ranks that the experts are spread over.
    pub(super) fn expert_ranks(&self) -> Rank {
        let groups = self
            .optimizers_of(0)
            .flat_map(|optimizer| &optimizer.groups);
        groups
            .map(|group| group.parts.len() as Rank)
            .max()
            .unwrap_or(1)
    }

    /// The faults that spoil single tensors, and so do not keep the save from opening.
    pub(super) fn damaged_tensors(&self, need: Need) -> Vec<Error> {
        let mut tensors = Vec::new();
        for (_, param) in self.optimizers_of(0).flat_map(Optimizer::params) {
            if need != Need::Tensors(State::Optimizer) {
                tensors.push(&param.master);
            }
            tensors.extend(param.moments.iter().map(|(_, tensor)| tensor));
        }
        tensors
            .into_iter()
            .filter_map(Tensor::refusal)
            .filter(|why| !matches!(why, Error::Unsupported(_)))
            .cloned()
            .collect()
    }
}

fn has_model_file_per_rank(files: &Files) -> Result<bool> {
    let per_rank = files.has(|name| matches!(name, Name::RankModel { .. }));
    let shared = files.has(|name| matches!(name, Name::Model { .. }));
    if per_rank && shared && !files.is_universal() {
        let folder = &files.folder.location;
        return Err(Error::mismatch(format!(
            "{folder} has the model files of both stage 3 and a lower stage; remove those of the earlier save"
        )));
    }
    Ok(per_rank && !shared)
}

fn open_model(files: &Files, mp: Rank, per_rank: bool) -> Result<ModelFile> {
    let name = if per_rank {
        Name::RankModel { mp, dp: 0 }
    } else {
        Name::Model { mp }
    };
    ModelFile::open(&files.need(name, || {
        if mp == 0 {
            "rank 0".into()
        } else {
            format!("model-parallel rank {mp}")
        }
    })?)
}

fn refuse_unknown_layouts(files: &Files, model: &ModelFile) -> Result<()> {
    if files.has_folder("offloaded_tensors") {
        return Err(Error::unsupported(format!(
            "{}: saves with NVMe offload (offloaded_tensors/) are not supported; save with offload to the CPU",
            files.folder.location
        )));
    }
    let is_list = |key| {
        model
            .get(key)
            .is_some_and(|layers| layers.item_count().is_some())
    };
    if is_list("ds_autoep_layers") || is_list("autoep_layers") {
        Err(auto_ep(&model.location))
    } else {
        Ok(())
    }
}

struct Opener<'a> {
    files: &'a Files,
    first: &'a ModelFile,
    grid: Grid,
    config: &'a Config,
    per_rank: bool,
    need: Need,
}

impl Opener<'_> {
    fn shards(&self) -> Checked<Vec<Shard>> {
        // A count from the file is believed only as far as there are files.
        let shards = (0..self.grid.mp())
            .take(self.files.names().count() + 1)
            .collect::<Vec<_>>();
        let shards = all(in_parallel(&shards, |&mp| self.shard(mp)))?;
        let expected = shards[0].step;
        for (mp, shard) in (0..).zip(&shards) {
            if let (Some(found), Some(expected)) = (shard.step, expected)
                && found.total_cmp(&expected).is_ne()
            {
                let file = self.files.get(self.optimizer_name(mp, 0));
                let file = file.as_ref().unwrap_or(&shard.model.location);
                let found = step_text(Some(found));
                let expected = step_text(Some(expected));
                return Err(mixed(file, self.grid.rank(mp, 0), &found, &expected).into());
            }
        }
        Ok(shards)
    }

    fn shard(&self, mp: Rank) -> Checked<Shard> {
        let model = match mp {
            0 => ModelFile {
                location: self.first.location.clone(),
                root: self.first.root.clone(),
            },
            _ => open_model(self.files, mp, self.per_rank)?,
        };
        self.first.check_same_save(&model, self.grid.rank(mp, 0))?;
        let experts = if self.files.is_universal() {
            universal::refuse_experts(&model)?;
            Experts::default()
        } else {
            Experts::open(self.files, &model, mp)?
        };
        let optimizer = self.optimizer(mp, &model, &experts);
        let frozen = self.frozen(mp, &model);
        let ((optimizer, step), frozen) = both(optimizer, frozen)?;
        Ok(Shard {
            model,
            optimizer,
            frozen,
            experts,
            step,
        })
    }

    fn frozen(&self, mp: Rank, model: &ModelFile) -> Checked<Vec<(String, Tensor)>> {
        let declared = frozen::declared_in(model)?;
        if !self.per_rank {
            return Ok(frozen::whole(model, &declared)?);
        }
        let name = |dp| Name::RankModel { mp, dp };
        let resumes = self.need == Need::Resume && !self.files.is_universal();
        let files = if resumes || declared.iter().any(|param| param.element_count > 0) {
            self.files.of_each_rank(self.grid.dp, name)?
        } else {
            (0..self.grid.dp)
                .filter_map(|dp| Some((dp, self.files.get(name(dp))?)))
                .collect()
        };
        let files: Vec<_> = files
            .into_iter()
            .map(|(dp, file)| (self.grid.rank(mp, dp), file))
            .collect();
        frozen::join(model, &declared, &files, self.grid.dp)
    }

    /// The optimizer, and its step.
    fn optimizer(
        &self,
        mp: Rank,
        model: &ModelFile,
        experts: &Experts,
    ) -> Checked<(Option<Optimizer>, Option<f64>)> {
        let has_files = self
            .files
            .has(|name| matches!(name, Name::Optimizer { .. }));
        if self.files.is_universal() || !(has_files || model.get("param_shapes").is_some()) {
            return Ok((None, None));
        }
        if !has_files && !self.per_rank && model.get("module").is_some() {
            return Err(Error::incomplete(format!(
                "{} has no optim_states.pt file of any rank, and those hold the fp32 weights; for the weights in \
                 working precision, give {} as the source",
                self.files.folder.location, model.location
            ))
            .into());
        }
        let name = self.optimizer_name(mp, 0);
        let bf16 = matches!(name, Name::Optimizer { bf16: true, .. });
        let files = self
            .files
            .of_each_rank(self.grid.dp, |dp| Name::Optimizer { bf16, mp, dp })?;
        let opened = all(in_parallel(&files, |(dp, location)| {
            let file = OptimizerFile::open(location)?;
            Ok::<_, Error>((
                (self.grid.rank(mp, *dp), file.rank_state()?),
                (*dp == 0).then_some(file),
            ))
        }))?;
        let (ranks, files): (Vec<_>, Vec<_>) = opened.into_iter().unzip();
        let (Some((_, reference)), Some(Some(first))) = (ranks.first(), files.first()) else {
            return Ok((None, None));
        };
        all(ranks
            .iter()
            .map(|(rank, state)| groups::check_same_save(reference, *rank, state)))?;
        if reference.cuts_parameters != self.per_rank {
            let model = &model.location;
            let file = &reference.file;
            return Err(Error::mismatch(format!(
                "{model} and {file} are of different ZeRO stages"
            ))
            .into());
        }
        let with_moments = self.need != Need::Tensors(State::Model);
        let optimizer = Partitions {
            model,
            first,
            ranks: &ranks,
            experts,
            config: self.config,
            with_moments,
        }
        .join()?;
        Ok((
            Some(optimizer),
            reference.flats.first().and_then(|flat| flat.step),
        ))
    }

    /// If files with and without `bf16_` are there, an earlier save of another precision left some behind.
    fn optimizer_name(&self, mp: Rank, dp: Rank) -> Name {
        let has = |wanted| {
            self.files
                .has(|name| matches!(name, Name::Optimizer { bf16, .. } if bf16 == wanted))
        };
        let configured = self.config.precision() == Some(reslice_core::DType::BF16);
        Name::Optimizer {
            bf16: if has(configured) || !has(!configured) {
                configured
            } else {
                !configured
            },
            mp,
            dp,
        }
    }
}
