//! The option `dtype`, where it casts floats.

use reslice_core::{Checkpoint, DType, Entry, Error, Notes, Result, Setting, message};
use reslice_frameworks::Writer;
use reslice_plan::edit::{self, Globs};

/// The ends of the names of the biases by which routers choose experts. The last is DeepSeek's own.
const ROUTING_BIASES: [&str; 3] = ["e_score_correction_bias", "expert_bias", ".ffn.gate.bias"];

/// A cast of the floats.
pub(crate) struct Cast {
    pub(crate) dtype: DType,
    /// The tensors that keep their dtype.
    pub(crate) keep: Globs,
}

impl Cast {
    /// `writer` is the output format, if there is one.
    pub(crate) fn apply(
        &self,
        checkpoint: &mut Checkpoint,
        writer: Option<&Writer>,
        notes: &Notes,
    ) -> Result<()> {
        // FP8 comes last, since it goes by the names of the output. Some writers cast for themselves.
        if self.dtype.is_fp8() || writer.is_some_and(|writer| writer.finishes_tensors) {
            return Ok(());
        }
        if self.dtype == DType::Q8_0 {
            return Err(Error::invalid(message!(
                "{} is only for a GGUF output, such as model.gguf",
                Setting::Dtype.to(self.dtype)
            )));
        }
        let entries = checkpoint.entries.iter().enumerate();
        let spared: Vec<_> = entries
            .filter(|(_, entry)| self.spares(entry))
            .map(|(index, entry)| (index, entry.clone()))
            .collect();
        if writer.is_some_and(|writer| writer.keeps_masters) {
            edit::cast_working_copies(checkpoint, self.dtype, &self.keep, notes)?;
        } else {
            edit::cast(checkpoint, self.dtype, &self.keep, notes)?;
        }
        for (index, entry) in spared {
            checkpoint.entries[index] = entry;
        }
        Ok(())
    }

    /// Routing biases stay in fp32, as they do in transformers: neighbours differ by less than bf16 can tell.
    fn spares(&self, entry: &Entry) -> bool {
        self.dtype != DType::F64
            && entry.tensor.dtype() == DType::F32
            && ROUTING_BIASES.iter().any(|end| entry.name.ends_with(end))
    }

    /// The dtype that `entry` will end up in, if that is a wide float, and else its own.
    pub(crate) fn dtype_for(&self, entry: &Entry) -> DType {
        if self.dtype.is_wide_float() && !self.keep.matches_entry(entry) && !self.spares(entry) {
            self.dtype
        } else {
            entry.tensor.dtype()
        }
    }
}
