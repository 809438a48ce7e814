//! Finds the files whose permissions an output has to stay within.

use reslice_core::{Location, Result, Segment};
use reslice_discovery::Save;
use reslice_frameworks::is_checkpoint_file;
use reslice_plan::Plan;
use reslice_store::Privacy;

use crate::job::Job;
use crate::options::located;

impl Job<'_> {
    /// Refuses code in what `plan` makes of `saves`, and gives the limits within which it may be written to `target`.
    pub(crate) fn approve(
        &self,
        saves: &[Save],
        plan: &Plan,
        target: &Location,
    ) -> Result<Privacy> {
        self.refuse_code(plan)?;
        self.privacy(saves, plan, target)
    }

    fn privacy(&self, saves: &[Save], plan: &Plan, target: &Location) -> Result<Privacy> {
        let mut files: Vec<_> = plan
            .sources()
            .iter()
            .filter_map(|source| source.location())
            .collect();
        let mut folders: Vec<_> = located(&self.options.assets)?.into_iter().collect();
        for save in saves.iter().filter(|save| has_permissions(&save.path)) {
            files.extend(files_of(save)?);
            folders.extend([
                save.path.clone(),
                save.path.join("huggingface"),
                save.root.clone(),
                save.root.parent(),
            ]);
        }
        // A config or a tracker is edited in memory, so no plan shows that it is read.
        for planned in &plan.files {
            if let [Segment::Literal(_)] = planned.file.segments[..]
                && !planned.file.path.is_empty()
            {
                let namesakes = folders.iter().map(|folder| folder.join(&planned.file.path));
                files.extend(namesakes.filter(has_permissions));
            }
        }
        files.extend(located(&self.options.ds_config)?);
        // An earlier output's shards may have other names than ours.
        if self.options.force
            && !self.options.per_file
            && has_permissions(target)
            && target.is_folder()?
        {
            files.extend(checkpoint_files_in(target)?);
        }
        let mut privacy = Privacy::default();
        privacy.add(&files, target)?;
        Ok(privacy)
    }
}

/// The save's own path, and its files as far as they are known without reading it.
pub(crate) fn files_of(save: &Save) -> Result<Vec<Location>> {
    let mut files = vec![save.path.clone()];
    files.extend(save.files.iter().cloned());
    if save.files.is_empty() && save.path.is_folder()? {
        let within = save
            .path
            .walk()?
            .into_iter()
            .filter(|file| is_checkpoint_file(&file.name));
        files.extend(within.map(|file| save.path.join(file.name)));
    }
    Ok(files)
}

fn checkpoint_files_in(folder: &Location) -> Result<Vec<Location>> {
    let files = folder
        .list()?
        .into_iter()
        .filter(|entry| is_checkpoint_file(&entry.name));
    Ok(files.map(|entry| folder.join(entry.name)).collect())
}

fn has_permissions(place: &Location) -> bool {
    matches!(place.store().permissions(place.path()), Ok(Some(_)))
}
