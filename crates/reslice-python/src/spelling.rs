//! How messages name an option in Python: as the keyword that the caller would write.

use reslice::{Hint, Setting};

/// `force=True`, `state="all"` or `world_size=2`; and the bare keyword, in backticks, if no value is meant.
pub(crate) fn spell(hint: &Hint) -> String {
    let keyword = hint.setting.name();
    match &hint.value {
        Some(value) => format!("{keyword}={}", literal(hint.setting, value)),
        None if hint.setting.is_switch() => format!("{keyword}=True"),
        None => format!("`{keyword}`"),
    }
}

/// `value`, which is as a user would type it in a shell, as Python source.
fn literal(setting: Setting, value: &str) -> String {
    match setting {
        // Also a placeholder, such as the N of `world_size=N`.
        _ if takes_a_number(setting) => value.into(),
        Setting::MoeGroupedGemm if value == "false" => "False".into(),
        Setting::MoeGroupedGemm => "True".into(),
        Setting::SourceFiles => match value.split_once('=') {
            Some((rank, path)) => format!("{{{rank}: {}}}", quoted(path)),
            None => quoted(value),
        },
        _ => quoted(value),
    }
}

fn quoted(value: &str) -> String {
    let unquoted = value
        .strip_prefix('\'')
        .and_then(|rest| rest.strip_suffix('\''));
    // A JSON string is a Python string too.
    serde_json::Value::from(unquoted.unwrap_or(value)).to_string()
}

fn takes_a_number(setting: Setting) -> bool {
    matches!(
        setting,
        Setting::Atol
            | Setting::DecoderFirstPipelineNumLayers
            | Setting::DecoderLastPipelineNumLayers
            | Setting::Ep
            | Setting::Every
            | Setting::ExpertTensorParallelSize
            | Setting::Interval
            | Setting::NumLayersPerVirtualPipelineStage
            | Setting::NumVirtualStagesPerPipelineRank
            | Setting::Pp
            | Setting::Rank
            | Setting::Reads
            | Setting::Rtol
            | Setting::Stage
            | Setting::Step
            | Setting::StepB
            | Setting::Threads
            | Setting::Tp
            | Setting::VocabSize
            | Setting::WorldSize
            | Setting::ZeroStage
    )
}
