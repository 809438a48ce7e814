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
    let assets = assets(options)?;
    let rules_file = read_rules_file(options)?;
    let forms = Forms {
        file: model_file(rules_file.as_ref(), options)?,
        assets: assets.clone(),
        keep_names: options.keep_names,
    };
    let mut preset_options = PresetOptions::default();
    preset_options.assets = assets;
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
        rules: parse_rules(rules_file.as_ref())?,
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
            "{} takes weights alone, since the optimizer's state belongs to the adapter and not to the merged model; leave {} out",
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

/// The rules alone, for a call that makes no edits.
pub(super) fn rules(options: &Options) -> Result<Rules> {
    parse_rules(read_rules_file(options)?.as_ref())
}

/// The file that the option `rules` names. It holds either rules or a model.
struct RulesFile {
    name: String,
    text: String,
}

/// `None` if the option is not given, or names a preset.
fn read_rules_file(options: &Options) -> Result<Option<RulesFile>> {
    let file = match location(&options.rules)? {
        Some(file) if preset(options).is_none() => file,
        _ => return Ok(None),
    };
    if file.stat()?.is_none() {
        return Err(no_such_rules(&file));
    }
    Ok(Some(RulesFile {
        name: file.to_string(),
        text: file.read_text()?,
    }))
}

/// Empty if there is no file, or if it is a model file.
fn parse_rules(file: Option<&RulesFile>) -> Result<Rules> {
    match file {
        Some(file) if !Architecture::is_model_file(&file.text) => {
            Rules::parse(&file.text, &file.name)
        }
        _ => Ok(Rules::default()),
    }
}

fn model_file(file: Option<&RulesFile>, options: &Options) -> Result<Option<Architecture>> {
    let Some(file) = file.filter(|file| Architecture::is_model_file(&file.text)) else {
        return Ok(None);
    };
    let architecture = Architecture::parse(&file.text, &file.name)?;
    if options.keep_names {
        return Err(Error::invalid(message!(
            "{} turns off the model file that {} gives; leave one of them out",
            Setting::KeepNames,
            Setting::Rules
        )));
    }
    Ok(Some(architecture))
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
