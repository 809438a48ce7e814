//! MindFormers' "Checkpoint 2.0" (`checkpoint/checkpoint.py` and `checkpoint/utils.py`, mindformers 2.1.0).
//!
//! A save is `iteration_STEP/`. Each rank writes a file of the model and one of the optimizer. Then rank 0 writes
//! [`COMMON_FILE`], [`METADATA_FILE`] and the run's tracker, in that order.

use reslice_core::{Batch, Checkpoint, Error, LossScale, Remainder, Result, Role, Training};

use crate::{Convention, Saves, decimal};

/// The owner of the [`Remainder`] of such a save.
pub const NAME: &str = "mindformers";
/// The job's counters.
pub const COMMON_FILE: &str = "common.json";
/// How each tensor is cut, and which files hold its shards. A job of one rank writes none.
pub const METADATA_FILE: &str = "metadata.json";
/// The key in [`COMMON_FILE`] under which the job's health monitor puts 0 for a sound save and 1 for another.
pub const STATUS_KEY: &str = "ckpt_status";

/// MindFormers' names.
pub static CONVENTION: Convention = Convention {
    saves: Saves {
        prefixes: &["iteration_"],
        ..Saves::NONE
    },
    ..Convention::named("MindFormers")
};

/// What the name of a file of tensors says, as in `qwen3-opt-0000002-0000008.safetensors`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileName {
    /// Whether it holds the optimizer, and not the model.
    pub is_optimizer: bool,
    /// Its number. That is its rank, unless the save leaves out replicas.
    pub index: u32,
    /// How many files of its kind the save has.
    pub count: u32,
}

impl FileName {
    /// `None` for any other name, and for a path.
    pub fn parse(name: &str) -> Option<Self> {
        const DIGITS: usize = 7;
        if name.contains(['/', '\\']) || name.starts_with('.') {
            return None;
        }
        let number = |field: &str| decimal(field).filter(|_| field.len() == DIGITS);
        let mut fields = name.strip_suffix(".safetensors")?.rsplit('-');
        let count = number(fields.next()?)?;
        let index = number(fields.next()?)?;
        let is_optimizer = match fields.next()? {
            "model" => false,
            "opt" => true,
            _ => return None,
        };
        (index < count).then_some(Self {
            is_optimizer,
            index,
            count,
        })
    }
}

/// What a tensor of an optimizer's file is to the job.
///
/// Each optimizer has its own prefixes, such as `adam_m`, `muon_m` and `main_param`. So the state's weight is the
/// longest one that ends its name (`_find_base_param_name` in `checkpoint/sharded_tensor.py`).
pub fn optimizer_role(name: &str, is_weight: impl Fn(&str) -> bool) -> Role {
    for (dot, _) in name.match_indices('.') {
        let of = &name[dot + 1..];
        if is_weight(of) {
            return Role::State {
                of: of.into(),
                key: name[..dot].into(),
            };
        }
    }
    Role::Optimizer
}

/// The run that [`COMMON_FILE`] describes. `number` gives its value for a key, and `iteration` is the folder's number.
pub fn read_training(iteration: Option<u64>, number: impl Fn(&str) -> Option<f64>) -> Training {
    let count = |key: &str| {
        let whole = number(key).filter(|number| *number >= 0.0 && number.fract() == 0.0);
        whole.map(|number| number as u64)
    };
    let mut training = Training::default();
    // `step_num` is no help: the PyNative trainer puts the length of the whole run there
    // (`pynative/callback/checkpoint_callback.py`).
    training.progress.step = iteration.or(count("global_step"));
    training.progress.epoch = count("epoch_num");
    training.progress.samples = count("consumed_samples");
    training.batch = count("global_batch_size").map(|global| Batch {
        global: Some(global),
        ..Batch::default()
    });
    // A job that does not scale its loss records 1.
    let scale = number("loss_scale").filter(|scale| *scale != 1.0);
    training.loss_scale = scale.map(|scale| LossScale {
        scale,
        is_dynamic: false,
        good_steps: None,
    });
    training.remainder = Remainder::new(NAME, Vec::new());
    training
}

/// Fails if `checkpoint` is MindFormers' and has a fused MLP, which Megatron's rules would misread.
///
/// It has Megatron's name. But its rows are the gate's and the up projection's in turn, unless the job turned
/// `use_interleaved_weight_layout_mlp` off (`checkpoint/converter/convert_op.py`), and no save records which.
pub fn refuse_fused_mlp(checkpoint: &Checkpoint) -> Result<()> {
    if checkpoint.extras.training.remainder.of(NAME).is_none() {
        return Ok(());
    }
    let mut entries = checkpoint.entries.iter();
    match entries.find(|entry| entry.name.contains(".linear_fc1.")) {
        None => Ok(()),
        Some(entry) => Err(Error::unsupported(format!(
            "MindFormers by default interleaves the gate and up rows of {}, where Megatron has two halves, and the \
             save does not say whether this job did; convert it to safetensors first, with a rules file that \
             reorders those rows if it did, and then convert that file",
            entry.name
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_mindformers_file_names_are_read() {
        let expected = FileName {
            is_optimizer: true,
            index: 2,
            count: 8,
        };
        for name in ["opt", "my-model-opt"] {
            let name = format!("{name}-0000002-0000008.safetensors");
            assert_eq!(FileName::parse(&name), Some(expected));
        }
        for stem in [
            "model-00001-of-00002",
            "model-1-2",
            "model-0000002-0000002",
            "../a-model-0000000-0000001",
        ] {
            assert_eq!(FileName::parse(&format!("{stem}.safetensors")), None);
        }
    }

    #[test]
    fn a_renamed_save_has_the_step_done_and_not_the_length_of_the_run() {
        let number = |key: &str| match key {
            "step_num" => Some(1000.0),
            "global_step" => Some(7.0),
            _ => None,
        };
        assert_eq!(read_training(None, number).progress.step, Some(7));
        assert_eq!(read_training(Some(8), number).progress.step, Some(8));
    }
}
