//! `adapter_config.json`: the settings that decide a merge, and those that rule one out.

use fancy_regex::Regex;
use reslice_core::{Error, Result};
use reslice_plan::edit::has_token_rows;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json};

/// With any of these, the trained model is not the base plus a product for each weight.
const OTHER_VARIANTS: [&str; 6] = [
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
];
/// The values of `init_lora_weights` that leave the base as it is, besides true and false.
const PLAIN_INITS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];
/// How those begin that change the base before training.
const BASE_CHANGING_INITS: [&str; 6] = ["pissa", "olora", "corda", "astra", "loftq", "lora_ga"];
/// peft's default for both `r` and `lora_alpha`.
const DEFAULT_SIZE: f64 = 8.0;

/// The settings of a LoRA adapter.
#[derive(Debug)]
pub struct Config {
    /// What messages call the file.
    pub(crate) file: String,
    rank: ByModule,
    alpha: ByModule,
    use_rslora: bool,
    pub(crate) use_dora: bool,
    pub(crate) fan_in_fan_out: bool,
    pub(crate) ensure_weight_tying: bool,
    modules_to_save: Vec<String>,
    target_parameters: Vec<String>,
    /// The rows for each end of a module's name. A plain list has the empty end.
    token_indices: Vec<(String, Vec<u64>)>,
    /// The value of `init_lora_weights`, if training began by changing the base.
    pub(crate) base_changing_init: Option<String>,
    /// The first three numbers of `peft_version`; zeros if there is none.
    pub(crate) version: [u64; 3],
    pub(crate) mentions_unsloth: bool,
}

/// A number, and the patterns that give some modules another.
#[derive(Debug)]
struct ByModule {
    default: f64,
    patterns: Vec<(Regex, f64)>,
}

impl Config {
    /// Takes the content of the `file`. It refuses other methods than LoRA, and the variants that cannot be merged.
    pub fn new(json: &Json, file: &str) -> Result<Self> {
        Self::parse(json, file).map_err(|error| error.within(file))
    }

    fn parse(json: &Json, file: &str) -> Result<Self> {
        refuse_other_methods(json)?;
        let switch = |key| setting::<bool>(json, key).map(Option::unwrap_or_default);
        let names = |key| setting::<Vec<String>>(json, key).map(Option::unwrap_or_default);
        Ok(Self {
            file: file.into(),
            rank: ByModule::new(json, "r", "rank_pattern")?,
            alpha: ByModule::new(json, "lora_alpha", "alpha_pattern")?,
            use_rslora: switch("use_rslora")?,
            use_dora: switch("use_dora")?,
            fan_in_fan_out: switch("fan_in_fan_out")?,
            ensure_weight_tying: switch("ensure_weight_tying")?,
            modules_to_save: names("modules_to_save")?,
            target_parameters: names("target_parameters")?,
            token_indices: token_indices(json)?,
            base_changing_init: base_changing_init(json)?,
            version: version(json)?,
            mentions_unsloth: json.to_string().to_lowercase().contains("unsloth"),
        })
    }

    /// The rank of the module or parameter `name`, and the factor of its product.
    pub(crate) fn rank_and_scale(&self, name: &str) -> Result<(u64, f32)> {
        let rank = self.rank.of(name)?;
        if rank < 1.0 || rank.fract() != 0.0 {
            let file = &self.file;
            return Err(Error::invalid(format!(
                "{file} gives {name} the rank r = {rank}, which is no positive integer"
            )));
        }
        let divisor = if self.use_rslora { rank.sqrt() } else { rank };
        Ok((rank as u64, (self.alpha.of(name)? / divisor) as f32))
    }

    /// Whether training had a copy of its own of the module that holds the tensor `name`.
    pub(crate) fn saves_module_of(&self, name: &str) -> bool {
        let module = name.rsplit_once('.').map_or(name, |(module, _)| module);
        self.modules_to_save.iter().any(|end| module.ends_with(end))
    }

    /// Whether it adapts parameters directly, such as stacks of experts.
    pub(crate) fn targets_parameters(&self) -> bool {
        !self.target_parameters.is_empty()
    }

    /// The full names that the targeted parameters would have in `module`.
    pub(crate) fn parameters_in(&self, module: &str) -> Vec<String> {
        let mut names = Vec::new();
        for target in &self.target_parameters {
            let name = format!("{module}.{}", target.rsplit('.').next().unwrap_or(target));
            let is_match = name == *target || name.ends_with(&format!(".{target}"));
            if is_match && !names.contains(&name) {
                names.push(name);
            }
        }
        names
    }

    /// The rows of `module` that were trained.
    pub(crate) fn token_indices(&self, module: &str) -> Option<&[u64]> {
        let mut lists = self.token_indices.iter();
        let (_, indices) = lists.find(|(end, _)| module.ends_with(end))?;
        Some(indices)
    }

    /// Those of the token embedding, which a module that is tied to it shares.
    pub(crate) fn token_indices_of_embedding(&self) -> Option<&[u64]> {
        let mut lists = self.token_indices.iter();
        let (_, indices) = lists.find(|(end, _)| has_token_rows(&format!("{end}.weight")))?;
        Some(indices)
    }
}

impl ByModule {
    fn new(json: &Json, key: &str, pattern_key: &str) -> Result<Self> {
        let mut patterns = Vec::new();
        let given = setting::<Map<String, Json>>(json, pattern_key)?;
        for (pattern, value) in given.unwrap_or_default() {
            let bad = |why| Error::invalid(format!("the key '{pattern}' of {pattern_key} {why}"));
            // As `get_pattern_key` in `utils/other.py`. Python's `\Z` is `\z` here.
            let whole = format!(r"^(.*\.)?({})$", pattern.replace(r"\Z", r"\z"));
            let regex = Regex::new(&whole)
                .map_err(|cause| bad(format!("is no regular expression: {cause}")))?;
            let value = value.as_f64().ok_or_else(|| bad("has no number".into()))?;
            patterns.push((regex, value));
        }
        let default = setting(json, key)?.unwrap_or(DEFAULT_SIZE);
        Ok(Self { default, patterns })
    }

    /// By the first pattern that matches.
    fn of(&self, name: &str) -> Result<f64> {
        for (regex, value) in &self.patterns {
            let gave_up = |cause| Error::limit(format!("matching {name} with {regex}: {cause}"));
            if regex.is_match(name).map_err(gave_up)? {
                return Ok(*value);
            }
        }
        Ok(self.default)
    }
}

/// `None` if the key is absent or null.
fn setting<T: DeserializeOwned>(json: &Json, key: &str) -> Result<Option<T>> {
    serde_json::from_value(json[key].clone())
        .map_err(|cause| Error::invalid(format!("{key}: {cause}")))
}

fn refuse_other_methods(json: &Json) -> Result<()> {
    let method = &json["peft_type"];
    if method != "LORA" {
        return Err(Error::unsupported(format!(
            "its peft_type is {method}, and only \"LORA\" can be merged"
        )));
    }
    let is_set = |key: &&str| match &json[*key] {
        Json::Null | Json::Bool(false) => false,
        Json::Array(items) => !items.is_empty(),
        _ => true,
    };
    match OTHER_VARIANTS.into_iter().find(is_set) {
        Some(key) => Err(Error::unsupported(format!(
            "an adapter with {key} cannot be merged"
        ))),
        None => Ok(()),
    }
}

fn base_changing_init(json: &Json) -> Result<Option<String>> {
    let value = &json["init_lora_weights"];
    let init = value.as_str().unwrap_or_default().to_lowercase();
    if value.is_null() || value.is_boolean() || PLAIN_INITS.contains(&init.as_str()) {
        return Ok(None);
    }
    if BASE_CHANGING_INITS.iter().any(|it| init.starts_with(it)) {
        return Ok(Some(init));
    }
    Err(Error::unsupported(format!(
        "init_lora_weights is {value}, and it is not known what that does to the base"
    )))
}

fn token_indices(json: &Json) -> Result<Vec<(String, Vec<u64>)>> {
    const KEY: &str = "trainable_token_indices";
    let Some(modules) = json[KEY].as_object() else {
        let list = setting(json, KEY)?;
        return Ok(Vec::from_iter(list.map(|list| (String::new(), list))));
    };
    let mut lists = Vec::new();
    for end in modules.keys() {
        let list = setting(&json[KEY], end).map_err(|error| error.within(KEY))?;
        lists.push((end.clone(), list.unwrap_or_default()));
    }
    Ok(lists)
}

/// Of a text such as `0.19.1` or `0.19.2.dev0@1a2b3c`.
fn version(json: &Json) -> Result<[u64; 3]> {
    let text: String = setting(json, "peft_version")?.unwrap_or_default();
    let mut numbers = text.split(|c: char| !c.is_ascii_digit());
    Ok([(); 3].map(|()| numbers.next().and_then(|it| it.parse().ok()).unwrap_or(0)))
}
