//! Names of models on the Hugging Face hub, where they turn up without `hf://`.

use std::path::Path;

use crate::{Location, Result};

/// How the names of files end that no one would give a model.
const FILE_ENDINGS: [&str; 6] = [".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".json"];

impl Location {
    /// The model `name` (`ORG/NAME`) as the local hub cache has it, such as the base that an adapter's config names.
    ///
    /// `None` if that is no model's name, or the cache lacks the revision, which is `main` by default. The hub is never
    /// asked, now or when the files are read: a name that a file gave should start no download.
    #[cfg_attr(not(feature = "hub"), allow(unused_variables))]
    pub fn in_hub_cache(name: &str, revision: Option<&str>) -> Result<Option<Self>> {
        #[cfg(feature = "hub")]
        return crate::remote::hub::locate_in_cache(name, revision);
        #[cfg(not(feature = "hub"))]
        Ok(None)
    }

    /// Says that this does not exist, with a hint if it looks like a model's name.
    pub fn describe_absence(&self) -> String {
        match self.as_hub_url() {
            Some(url) => format!("{self} does not exist; for the model on the hub, write {url}"),
            None => format!("{self} does not exist"),
        }
    }

    /// The `hf://` URL that may have been meant, if this is an absent local path that looks like `ORG/NAME`.
    pub fn as_hub_url(&self) -> Option<String> {
        if !cfg!(feature = "hub") || self.store().is_remote() {
            return None;
        }
        let text = self.path().to_str()?;
        // Python's pathlib makes one slash of the two.
        let text = text.strip_prefix("hf:/").unwrap_or(text);
        let name = text.split('@').next()?;
        let (owner, _) = name.split_once('/')?;
        let is_file_name = FILE_ENDINGS.iter().any(|ending| name.ends_with(ending));
        // If the first folder is there, the rest is more likely mistyped or not yet written.
        let is_local = Path::new(owner).exists() || self.path().exists();
        (is_model_name(name) && !is_file_name && !is_local).then(|| format!("hf://{text}"))
    }
}

/// Whether this is `ORG/NAME` or a bare `NAME` (`validate_repo_id` in `utils/_validators.py`, huggingface_hub 2.8).
pub(crate) fn is_model_name(name: &str) -> bool {
    let is_letter = |letter: char| letter.is_ascii_alphanumeric() || "-._".contains(letter);
    let is_part = |part: &str| {
        (1..=96).contains(&part.len())
            && part.chars().all(is_letter)
            && !part.starts_with(['-', '.'])
            && !part.ends_with(['-', '.'])
    };
    name.splitn(2, '/').all(is_part) && !name.contains("--") && !name.contains("..")
}
