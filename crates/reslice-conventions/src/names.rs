//! Which paths in a job's state dict are the model's and which an optimizer's, and what their tensors are called.
//!
//! This goes by the recorded nesting and never splits a key at dots: `("model.norm.weight",)` has no wrapper, and
//! `("model", "model.norm.weight")` has one.

use std::collections::HashSet;
use std::sync::Arc;

use reslice_core::{Key, LossKind, Role, Value};

use crate::{Convention, all, composer, decimal, ema, part_under_key, scripts, torch};

/// Where the model and the optimizers lie in one state dict.
#[derive(Clone, Debug)]
pub struct Names {
    model: Model,
    optimizers: Optimizers,
}

#[derive(Clone, Debug)]
enum Model {
    /// What lies under these keys. With none, all that is no optimizer's.
    Under(Vec<Key>),
    /// The paths of one key.
    TopLevel,
}

#[derive(Clone, Debug)]
enum Optimizers {
    /// In a flattened dict: what lies under an optimizer's key, also within the model's.
    UnderKey,
    /// In a flattened dict: everything, with no key around it.
    Bare,
    /// In a pickled dict: what is outside the model's keys, and has one of these keys or one that is named like an
    /// optimizer's. Such tensors are called by their whole paths.
    Pickled(HashSet<String>),
    /// In a pickled dict: everything.
    BarePickled,
}

impl Names {
    /// For a dict that DCP flattened, from the paths of its tensors.
    pub fn of_flattened<'a>(paths: impl IntoIterator<Item = &'a [Key]>) -> Self {
        let paths: Vec<&[Key]> = paths
            .into_iter()
            .filter(|path| optimizer_depth(path).is_none())
            .collect();
        let is_average = |path: &&[Key]| path.len() > 1 && ema::is_key(text(&path[0]));
        let mut live = paths.clone();
        live.retain(|path| !is_average(path));
        let wrapper = match lone_average(&paths) {
            Some(key) => shallowest_wrapper(&paths).or(Some(key)),
            None => shallowest_wrapper(&live),
        };
        let model = match wrapper {
            Some(keys) => Model::Under(keys.into()),
            None if paths.iter().any(|path| path.len() == 1) => Model::TopLevel,
            None => Model::Under(Vec::new()),
        };
        Self {
            model,
            optimizers: Optimizers::UnderKey,
        }
    }

    /// For a flattened dict that is one optimizer's, with no key around it.
    pub fn of_bare_optimizer() -> Self {
        Self {
            model: Model::Under(Vec::new()),
            optimizers: Optimizers::Bare,
        }
    }

    /// For the dict `root` that `torch.save` pickled whole, from the paths of its tensors.
    pub fn of_pickled<'a>(root: &Value, paths: impl IntoIterator<Item = &'a [Key]>) -> Self {
        let model = Model::Under(outermost_wrappers(root, paths.into_iter().collect()));
        let mut keys = HashSet::new();
        for (path, _) in torch::find_state_dicts(root) {
            let Some(first) = path.first() else {
                let optimizers = Optimizers::BarePickled;
                return Self { model, optimizers };
            };
            keys.insert(first.to_string());
        }
        let optimizers = Optimizers::Pickled(keys);
        Self { model, optimizers }
    }

    /// The keys around the model.
    pub fn wrapper(&self) -> &[Key] {
        match &self.model {
            Model::Under(keys) => keys,
            Model::TopLevel => &[],
        }
    }

    /// Those keys as an [entry's prefix](reslice_core::Entry::prefix), such as `app.model.`.
    pub fn prefix(&self) -> Option<Arc<str>> {
        match self.wrapper() {
            [] => None,
            keys => Some(format!("{}.", join(keys)).into()),
        }
    }

    /// In a flattened dict: how many of a path's first keys lead into an optimizer's state dict, if it lies in one.
    pub fn optimizer_depth(&self, path: &[Key]) -> Option<usize> {
        match self.optimizers {
            Optimizers::Bare => optimizer_depth(path).or(Some(0)),
            _ => optimizer_depth(path),
        }
    }

    /// Whether an optimizer's state dict lies under `key`.
    pub fn is_optimizers_key(&self, key: &str) -> bool {
        match &self.optimizers {
            Optimizers::UnderKey | Optimizers::Bare => is_optimizer_key(key),
            Optimizers::Pickled(keys) => keys.contains(key) || starts_like_optimizer_key(key),
            Optimizers::BarePickled => starts_like_optimizer_key(key),
        }
    }

    /// The name and the role of the tensor at `path`. One that is not named within the model or an optimizer is called
    /// `whole_name`, which spells the whole path.
    pub fn label(&self, whole_name: &str, path: &[Key]) -> (String, Role) {
        let wrapper = self.wrapper();
        let is_wrapped = !wrapper.is_empty() && is_under(path, wrapper);
        let is_pickled_state = match &self.optimizers {
            Optimizers::UnderKey | Optimizers::Bare => match self.optimizer_depth(path) {
                Some(depth) => return state_label(&path[depth..]),
                None => false,
            },
            Optimizers::Pickled(_) => path.iter().any(|key| self.is_optimizers_key(text(key))),
            Optimizers::BarePickled => true,
        };
        if is_wrapped {
            return (join(&path[wrapper.len()..]), Role::Weight);
        }
        let role = match &self.model {
            _ if is_pickled_state => Role::Optimizer,
            Model::Under(keys) if keys.is_empty() => Role::Weight,
            Model::TopLevel if path.len() == 1 => Role::Weight,
            _ => Role::Other,
        };
        (whole_name.into(), role)
    }
}

/// The keys joined by dots.
pub fn join(path: &[Key]) -> String {
    let keys: Vec<String> = path.iter().map(Key::to_string).collect();
    keys.join(".")
}

/// The text of a string key. It is empty for an index.
pub fn text(key: &Key) -> &str {
    match key {
        Key::Name(name) => name,
        Key::Index(_) => "",
    }
}

/// How many of the first keys lead into an optimizer's state dict, if any do.
pub fn optimizer_depth(path: &[Key]) -> Option<usize> {
    let is_optimizers = |key: &Key| is_optimizer_key(text(key));
    let (_, outer) = path.split_last()?;
    let first = outer.iter().position(is_optimizers)?;
    let in_a_row = outer[first..].iter().take_while(|key| is_optimizers(key));
    let depth = first + in_a_row.count();
    // Lightning keeps a list of optimizers.
    let is_in_list = matches!(&path[depth..], [number, part, _, ..]
        if decimal::<u64>(&number.to_string()).is_some() && [torch::STATE, torch::PARAM_GROUPS].contains(&text(part)));
    Some(depth + usize::from(is_in_list))
}

/// Whether `key` holds an optimizer's state dict, as `optimizer`, `optim_2` and `optimizer_state_dict` do.
pub fn is_optimizer_key(key: &str) -> bool {
    let is_suffix = |suffix: &str| {
        let number = suffix.strip_prefix('_').and_then(decimal::<u64>);
        matches!(suffix, "" | "_state" | "_states" | "_state_dict") || number.is_some()
    };
    all(|trainer| trainer.keys.optimizer).any(|stem| key.strip_prefix(stem).is_some_and(is_suffix))
}

/// Whether the first word of `key` is an optimizer's key, as in `optimizer_g` and the flat `optimizer.w.exp_avg`.
pub fn starts_like_optimizer_key(key: &str) -> bool {
    let ends_a_word = |rest: &str| rest.is_empty() || rest.starts_with(['_', '.']);
    all(|trainer| trainer.keys.optimizer)
        .any(|stem| key.strip_prefix(stem).is_some_and(ends_a_word))
}

/// The name and the role of the tensor at `inner` in an optimizer's state dict: `state.P.K` is `optimizer.P.K`.
pub fn state_label(inner: &[Key]) -> (String, Role) {
    let joined = join(inner);
    let Some(rest) = joined.strip_prefix("state.") else {
        return (joined, Role::Optimizer);
    };
    let owner = match inner {
        [state, of, keys @ ..] if text(state) == torch::STATE && !keys.is_empty() => {
            Some((of.to_string(), join(keys)))
        }
        // torchtitan flattens the dict itself.
        _ => rest
            .rsplit_once('.')
            .map(|(of, key)| (of.into(), key.into())),
    };
    let role = match owner {
        // A plain `optimizer.state_dict()` numbers its parameters.
        Some((of, key)) if decimal::<u64>(&of).is_none() => Role::State { of, key },
        _ => Role::Optimizer,
    };
    (format!("optimizer.{rest}"), role)
}

fn is_under(path: &[Key], keys: &[Key]) -> bool {
    path.len() > keys.len() && path.starts_with(keys)
}

/// The keys that any trainer nests its model under. Those of `preferred` come first.
fn model_keys(preferred: &Convention) -> Vec<&'static str> {
    let mut keys = preferred.keys.model.to_vec();
    for key in all(|trainer| trainer.keys.model) {
        if !keys.contains(&key) {
            keys.push(key);
        }
    }
    keys
}

/// From the top, each model key that has a state dict or a module under it. A module's own children are no wrappers.
fn outermost_wrappers(root: &Value, mut paths: Vec<&[Key]>) -> Vec<Key> {
    let model_keys = model_keys(&scripts::TORCH_SAVE);
    let mut wrappers = Vec::new();
    let mut dict = root.clone();
    loop {
        let model_under = |key: &str| {
            let inner = dict.get(key)?;
            let is_list = inner.item_count().is_some();
            let has_tensors = paths.iter().any(|it| it.len() > 1 && text(&it[0]) == key);
            (has_tensors && !is_list).then(|| (key.to_owned(), inner))
        };
        let mut found = model_keys.iter().find_map(|key| model_under(key));
        if found.is_none() && wrappers.is_empty() {
            found = outer_key(root, &paths, &model_keys).and_then(model_under);
        }
        let Some((key, inner)) = found else {
            return wrappers;
        };
        let key = [Key::Name(key)];
        paths = paths
            .iter()
            .filter_map(|it| it.strip_prefix(&key))
            .collect();
        wrappers.extend(key);
        dict = inner;
    }
}

/// In a dict with no model under a model key: the key that leads to one all the same.
fn outer_key<'a>(root: &Value, paths: &[&'a [Key]], model_keys: &[&str]) -> Option<&'a str> {
    let is_composers = |path: &&[Key]| {
        matches!(path, [state, model, _, ..]
            if text(state) == composer::STATE_KEY && model_keys.contains(&text(model)))
    };
    if paths.iter().any(is_composers) {
        return Some(composer::STATE_KEY);
    }
    let is_none = |key: &&str| root.get(key).is_some_and(|value| value.is_none());
    let mut paths = paths.to_vec();
    if model_keys.iter().any(is_none) {
        // Ultralytics saves no model but the average, beside metrics that may be arrays.
        paths.retain(|path| path.len() > 1);
    }
    let optimizers = torch::find_state_dicts(root);
    paths.retain(|path| !optimizers.iter().any(|(keys, _)| path.starts_with(keys)));
    lone_average(&paths)?.first().map(text)
}

/// The top-level key of a moving average, if all other tensors are the run's and none is a weight.
fn lone_average<'a>(paths: &[&'a [Key]]) -> Option<&'a [Key]> {
    let is_of_run = |key: &str| {
        part_under_key(key) != LossKind::Values
            || starts_like_optimizer_key(key)
            || all(|trainer| trainer.keys.epoch).any(|it| it == key)
    };
    let average = paths
        .iter()
        .find(|path| path.len() > 1 && ema::is_key(text(&path[0])))?;
    let key = &average[..1];
    let is_no_weight = |path: &&[Key]| {
        path.starts_with(key) || path.first().is_some_and(|first| is_of_run(text(first)))
    };
    paths.iter().all(is_no_weight).then_some(key)
}

/// The keys up to the shallowest model key, and on through any that hold all of what is under it.
fn shallowest_wrapper<'a>(paths: &[&'a [Key]]) -> Option<&'a [Key]> {
    let model_keys = model_keys(&scripts::DISTRIBUTED_SAVE);
    let preference = |key: &Key| model_keys.iter().position(|known| *known == text(key));
    let first_model_key = |path: &'a [Key]| {
        let (_, outer) = path.split_last()?;
        let depth = outer.iter().position(|key| preference(key).is_some())?;
        Some((depth, path))
    };
    let (depth, path) = paths
        .iter()
        .filter_map(|path| first_model_key(path))
        .min_by_key(|&(depth, path)| (depth, preference(&path[depth])))?;
    let mut wrapper = &path[..=depth];
    let wrapped: Vec<_> = paths.iter().filter(|it| is_under(it, wrapper)).collect();
    while let Some(next) = path.get(wrapper.len()) {
        let longer = &path[..=wrapper.len()];
        if preference(next).is_none() || !wrapped.iter().all(|it| is_under(it, longer)) {
            break;
        }
        wrapper = longer;
    }
    Some(wrapper)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(keys: &str) -> Vec<Key> {
        let key = |key: &str| match key.parse() {
            Ok(index) => Key::Index(index),
            Err(_) => Key::Name(key.into()),
        };
        keys.split('/').map(key).collect()
    }

    /// Dicts that have these paths.
    fn nest(paths: Vec<&[Key]>) -> Value {
        let keys: HashSet<&Key> = paths.iter().filter_map(|path| path.first()).collect();
        Value::dict(keys.into_iter().map(|key| {
            let inner = paths.iter().filter(|path| path.first() == Some(key));
            (text(key), nest(inner.map(|path| &path[1..]).collect()))
        }))
    }

    /// The wrapper of a flattened dict with these paths, and that of a pickled one.
    fn wrappers(paths: &[&str]) -> [String; 2] {
        let paths: Vec<_> = paths.iter().map(|keys| path(keys)).collect();
        let paths = || paths.iter().map(Vec::as_slice);
        [
            Names::of_flattened(paths()),
            Names::of_pickled(&nest(paths().collect()), paths()),
        ]
        .map(|it| join(it.wrapper()))
    }

    #[test]
    fn wrappers_go_by_keys_and_not_by_dots() {
        assert_eq!(wrappers(&["model.norm.weight", "model"]), ["", ""]);
        assert_eq!(
            wrappers(&["ema/model/w", "module/w", "state_dict/w"]),
            ["state_dict"; 2]
        );
        assert_eq!(
            wrappers(&["model/w", "state_dict/w"]),
            ["model", "state_dict"]
        );
        assert_eq!(
            wrappers(&["app/model/module/a", "step"]),
            ["app.model.module", ""]
        );
        assert_eq!(
            wrappers(&["model/module/a", "model/b"]),
            ["model", "model.module"]
        );
        assert_eq!(wrappers(&["model/module"]), ["model"; 2]);
        assert_eq!(wrappers(&["model_state/w"]), ["model_state"; 2]);
        assert_eq!(wrappers(&["state/model/w", "rng/0"]), ["state.model"; 2]);
    }

    #[test]
    fn an_average_is_the_model_only_if_there_is_no_other() {
        assert_eq!(wrappers(&["ema/w", "optimizer/m", "step"]), ["ema"; 2]);
        assert_eq!(wrappers(&["ema/module/w"]), ["ema.module"; 2]);
        assert_eq!(wrappers(&["ema/w", "model/w"]), ["model"; 2]);
        assert_eq!(wrappers(&["ema/w", "net/w"]), [""; 2]);
        assert_eq!(wrappers(&["ema/model/w", "w"]), [""; 2]);
    }

    #[test]
    fn optimizer_keys_match_in_full_and_are_not_last() {
        for keys in [
            "optim/x",
            "optimizer_12/x",
            "optimizers/x",
            "optimizer_state_dict/x",
            "optim_states/x",
        ] {
            assert_eq!(optimizer_depth(&path(keys)), Some(1), "{keys}");
        }
        for keys in [
            "optimizer",
            "model/optim",
            "optimized/x",
            "optimizer_/x",
            "my_optimizer/x",
        ] {
            assert_eq!(optimizer_depth(&path(keys)), None, "{keys}");
        }
    }

    #[test]
    fn every_spelling_of_optimizer_state_gets_one_name() {
        let role = Role::State {
            of: "up.weight".into(),
            key: "m".into(),
        };
        let expected = ("optimizer.up.weight.m".into(), role);
        assert_eq!(state_label(&path("state/up.weight/m")), expected);
        assert_eq!(state_label(&path("state.up.weight.m")), expected);
        assert_eq!(
            state_label(&path("state/3/m")),
            ("optimizer.3.m".into(), Role::Optimizer)
        );
    }
}
