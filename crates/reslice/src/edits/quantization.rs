//! The edits for quantized models: a dtype dequantizes them first, and FP8 quantizes last.

use reslice_conventions::peft;
use reslice_core::{Checkpoint, DType, Error, Notes, Optional, Result, Setting, message};
use reslice_discovery::Save;
use reslice_frameworks::{Writer, model_config};
use reslice_models::quantization::{dequantize, quantize_to_fp8};
use serde_json::Value as Json;

use super::Edits;

impl Edits {
    /// With a dtype, gives the weights of a quantized model their values.
    ///
    /// This comes first, so patterns and rules see no scales.
    pub(crate) fn dequantize(&self, model: &mut Checkpoint, source: Option<&Save>) -> Result<()> {
        // The config beside an adapter tells how its base is quantized.
        let Some(cast) = self
            .cast
            .as_ref()
            .filter(|_| adapter_tensor(model).is_none())
        else {
            return Ok(());
        };
        let dtype = match cast.dtype {
            wide if wide.is_wide_float() => wide,
            _ => DType::BF16,
        };
        dequantize(model, &self.config_of(model, source)?, dtype, &cast.keep)
    }

    /// With FP8 as the dtype, quantizes the model, which has the form of its output by now.
    pub(super) fn quantize(
        &self,
        model: &mut Checkpoint,
        source: Option<&Save>,
        writer: Option<&Writer>,
        notes: &Notes,
    ) -> Result<()> {
        let Some(cast) = self.cast.as_ref().filter(|cast| cast.dtype.is_fp8()) else {
            return Ok(());
        };
        let fp8 = Setting::Dtype.to("fp8");
        let is_for_serving =
            |writer: &Writer| (writer.wants_hf_names || writer.is_flat) && !writer.finishes_tensors;
        let has_optimizer = model.entries.iter().any(|entry| entry.role.is_optimizer());
        if has_optimizer || !writer.is_none_or(is_for_serving) {
            return Err(Error::invalid(message!(
                "{} is for serving: it takes weights alone, without optimizer state, and writes only a Hugging Face folder or one file of tensors",
                fp8
            )));
        }
        if let Some(name) = adapter_tensor(model) {
            return Err(Error::invalid(message!(
                "{name} belongs to an adapter, which must be merged first; {} needs {} too",
                fp8,
                Setting::MergeLora
            )));
        }
        quantize_to_fp8(model, &self.config_of(model, source)?, &cast.keep, notes)
    }

    /// Null if there is none. A format that needs the config reports what is wrong with it.
    fn config_of(&self, model: &Checkpoint, source: Option<&Save>) -> Result<Json> {
        let config = model_config(model, self.forms.assets.as_ref(), source).optional()?;
        Ok(config.flatten().unwrap_or_default())
    }
}

fn adapter_tensor(model: &Checkpoint) -> Option<&str> {
    let mut names = model.entries.iter().map(|entry| entry.name.as_str());
    names.find(|name| peft::is_adapter(name))
}
