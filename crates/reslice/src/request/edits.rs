//! Compiles the patterns and loads the files that the edits name, so that a bad one fails before any save is opened.

use reslice_core::{Error, Location, Result, Setting, State, message};
use reslice_frameworks::{Preset, PresetOptions, presets};
use reslice_models::Architecture;
use reslice_plan::edit::{Globs, NameMap, Substitution, nearest};
use reslice_plan::rules::Rules;

use super::{Given, Options, Situation, assets, location, plain_source, template};
use crate::context::Runtime;
use crate::edits::{Cast, Edits};
use crate::forms::Forms;
use crate::lora::MergeLora;

pub(super) fn load(options: &Options, state: Option<State>, runtime: &Runtime) -> Result<Edits> {
    Given::of(options).check(Situation::Edits, &runtime.notes)?;
    let mut preset_options = PresetOptions::default();
    preset_options.assets = assets(options)?;
    let forms = forms(options)?;
    preset_options.model_file = forms.file.clone();
    let substitutions = options.rename.iter().map(|text| Substitution::parse(text));
    let name_map = location(&options.name_map)?;
    Ok(Edits {
        lora: lora(options, runtime)?,
        include: Globs::new(Setting::Include, &options.include)?,
        exclude: Globs::new(Setting::Exclude, &options.exclude)?,
        strip_prefix: options.strip_prefix.clone(),
        substitutions: substitutions.collect::<Result<_>>()?,
        name_map: name_map.as_ref().map(NameMap::load).transpose()?,
        rules: rules(options)?,
        preset: preset(options),
        preset_options,
        forms,
        vocab_size: options.vocab_size,
        template: template::of_weights(options, state, runtime)?,
        cast: cast(options)?,
        state,
        stage: options.stage,
        reads_a_part: options.stage.is_some() || options.per_file || options.exclude_frozen,
    })
}

fn lora(options: &Options, runtime: &Runtime) -> Result<Option<MergeLora>> {
    if !options.merge_lora {
        return Ok(None);
    }
    if options.state.is_some_and(|state| state != State::Model) {
        return Err(Error::invalid(message!(
            "{} takes weights alone, since the optimizer's state is the adapter's; leave {} out",
            Setting::MergeLora,
            Setting::State
        )));
    }
    Ok(Some(MergeLora {
        base: location(&options.base)?,
        reader: plain_source(None, &runtime.notes),
    }))
}

pub(super) fn cast(options: &Options) -> Result<Option<Cast>> {
    let Some(dtype) = options.dtype else {
        return Ok(None);
    };
    let keep = Globs::new(Setting::KeepDtype, &options.keep_dtype)?;
    Ok(Some(Cast { dtype, keep }))
}

fn preset(options: &Options) -> Option<&'static Preset> {
    let name = options.rules.as_ref()?.as_os_str();
    presets().find(|preset| name == preset.name)
}

/// The rules file. Empty if there is none, or if a preset or a model file was named in its place.
pub(super) fn rules(options: &Options) -> Result<Rules> {
    match rules_text(options)? {
        Some((name, text)) if !Architecture::is_model_file(&text) => Rules::parse(&text, &name),
        _ => Ok(Rules::default()),
    }
}

fn forms(options: &Options) -> Result<Forms> {
    let file = match rules_text(options)? {
        Some((name, text)) if Architecture::is_model_file(&text) => {
            Some(Architecture::parse(&text, &name)?)
        }
        _ => None,
    };
    if file.is_some() && options.keep_names {
        return Err(Error::invalid(message!(
            "{} turns off the model file that {} gives",
            Setting::KeepNames,
            Setting::Rules
        )));
    }
    Ok(Forms {
        file,
        assets: assets(options)?,
        keep_names: options.keep_names,
    })
}

/// The name and the text of the file that the option `rules` gives.
fn rules_text(options: &Options) -> Result<Option<(String, String)>> {
    let file = match location(&options.rules)? {
        Some(file) if preset(options).is_none() => file,
        _ => return Ok(None),
    };
    if file.stat()?.is_none() {
        return Err(no_such_rules(&file));
    }
    Ok(Some((file.to_string(), file.read_text()?)))
}

fn no_such_rules(file: &Location) -> Error {
    let known: Vec<_> = presets().map(|preset| preset.name).collect();
    let typed = file.name().replace('_', "-").to_lowercase();
    let advice = match nearest(&typed, known.iter().copied()) {
        Some(near) if !typed.ends_with(".toml") => format!("did you mean {near}?"),
        _ => format!("the presets are {}", known.join(", ")),
    };
    Error::invalid(message!(
        "{} is neither a file nor a preset; {advice}",
        Setting::Rules.to(file)
    ))
}
