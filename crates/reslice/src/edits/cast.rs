//! The option `dtype`, where it casts floats.

use reslice_core::{Checkpoint, DType, Entry, Error, Notes, Result, Setting, message};
use reslice_frameworks::Writer;
use reslice_plan::edit::{self, Globs};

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
        if writer.is_some_and(|writer| writer.keeps_masters) {
            return edit::cast_working_copies(checkpoint, self.dtype, &self.keep, notes);
        }
        edit::cast(checkpoint, self.dtype, &self.keep, notes)
    }

    /// The dtype that `entry` will end up in, if that is a wide float, and else its own.
    pub(crate) fn dtype_for(&self, entry: &Entry) -> DType {
        if self.dtype.is_wide_float() && !self.keep.matches_entry(entry) {
            self.dtype
        } else {
            entry.tensor.dtype()
        }
    }

    /// As [`apply`](Self::apply), for a model that was dequantized. The biases by which routers choose experts stay in
    /// fp32, as they do in transformers: neighbours differ by less than bf16 can tell.
    pub(super) fn apply_to_dequantized(
        &self,
        model: &mut Checkpoint,
        writer: Option<&Writer>,
        notes: &Notes,
    ) -> Result<()> {
        let is_routing_bias = |entry: &Entry| {
            let ends = ["e_score_correction_bias", "expert_bias"];
            entry.tensor.dtype() == DType::F32 && ends.iter().any(|end| entry.name.ends_with(end))
        };
        let entries = model.entries.iter().cloned().enumerate();
        let biases: Vec<_> = entries
            .filter(|(_, entry)| is_routing_bias(entry))
            .collect();
        self.apply(model, writer, notes)?;
        for (index, bias) in biases {
            model.entries[index] = bias;
        }
        Ok(())
    }
}
