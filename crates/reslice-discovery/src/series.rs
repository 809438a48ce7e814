//! Saves whose names no trainer fixes. Those of one numbered series go by their numbers.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use reslice_conventions::scripts::NumberedName;
use reslice_core::Result;

use crate::signs::is_weights_file;
use crate::within::is_role;
use crate::{Candidate, Finder, Folder};

/// A numbered file with one of these in its name lies beside the model's.
const NOT_THE_MODEL: [&str; 5] = ["optim", "sched", "scaler", "rng", "random"];

impl Finder<'_> {
    /// The folders that hold a save, by the step that they record and then by their time, but a series by its numbers.
    pub(crate) fn any_folders(&self, folder: &Folder) -> Result<Vec<Candidate>> {
        let names = folder.visible_folders().filter(|name| !is_role(name));
        self.folders_among(folder, names)
    }

    /// The same, of those whose names show a save.
    pub(crate) fn numbered_folders(&self, folder: &Folder) -> Result<Vec<Candidate>> {
        let names = folder.visible_folders().filter(|name| names_a_save(name));
        self.folders_among(folder, names)
    }

    fn folders_among<'n>(
        &self,
        folder: &Folder,
        names: impl Iterator<Item = &'n str>,
    ) -> Result<Vec<Candidate>> {
        let mut candidates = Vec::new();
        let mut unknown = Vec::new();
        for name in names {
            let Some(run) = self.run_in(&Folder::list(&folder.location.join(name))?)? else {
                unknown.push(name);
                continue;
            };
            let step = match run.candidates.first() {
                Some(Candidate {
                    save: Some(save), ..
                }) => self.step_of(save)?,
                first => first.and_then(|first| first.step),
            };
            candidates.push(numbered(Candidate::of_folder(&folder.location, name, step)));
        }
        // The job may have died in one of a series before it wrote any weights.
        let known: HashSet<_> = candidates.iter().filter_map(|it| series(&it.tag)).collect();
        for name in unknown {
            if names_a_save(name) && series(name).is_some_and(|series| known.contains(&series)) {
                candidates.push(numbered(Candidate::of_folder(&folder.location, name, None)));
            }
        }
        let modified = |candidate: &Candidate| folder.entry(&candidate.tag)?.stat.modified;
        candidates.sort_by_key(|candidate| Reverse((candidate.step, modified(candidate))));
        order_each_series(&mut candidates);
        if let [first, second, ..] = candidates.as_slice()
            && first.step == second.step
            && !first.is_later_than(second)
        {
            self.notes.warn(format!(
                "no step shows which of {} and {} is newer, so the one that was modified last is taken as the newer",
                first.path, second.path
            ));
        }
        Ok(candidates)
    }

    /// Files such as `epoch_3.pt`, if they are all of one series. Of two, nothing tells which is the model's.
    pub(crate) fn numbered_files(&self, folder: &Folder) -> Result<Vec<Candidate>> {
        let is_a_save = |name: &&str| {
            let is_beside = NOT_THE_MODEL.iter().any(|word| name.contains(word));
            is_weights_file(name) && names_a_save(name) && !is_beside && !name.starts_with('.')
        };
        let names: Vec<_> = folder.files().filter(is_a_save).collect();
        let all_series: HashSet<_> = names.iter().map(|name| series(name)).collect();
        if all_series.len() != 1 || self.selection.suffix.is_some() {
            return Ok(Vec::new());
        }
        let mut candidates = Vec::new();
        for name in names {
            let mut save = self.offer_file(&folder.location.join(name))?;
            save.tag = name.into();
            let mut candidate = numbered(Candidate::from(save));
            if let Some(save) = &mut candidate.save {
                save.step = candidate.step;
            }
            candidates.push(candidate);
        }
        order_each_series(&mut candidates);
        Ok(candidates)
    }
}

/// Whether `name` is numbered, and its words show a save.
pub(crate) fn names_a_save(name: &str) -> bool {
    NumberedName::parse(name).is_some_and(|name| name.names_a_save())
}

fn series(name: &str) -> Option<String> {
    Some(NumberedName::parse(name)?.series().to_owned())
}

/// `candidate`, with what its name adds to what is known.
fn numbered(mut candidate: Candidate) -> Candidate {
    if let Some(name) = NumberedName::parse(&candidate.tag) {
        candidate.step = candidate.step.or(name.step());
        candidate.named_position = name.epoch().zip(name.step());
    }
    candidate
}

/// Puts each series in the order of its numbers, newest first, within the places that it has.
fn order_each_series(candidates: &mut [Candidate]) {
    let mut all_series = HashMap::<String, Vec<_>>::new();
    for (place, candidate) in candidates.iter().enumerate() {
        if let Some(name) = NumberedName::parse(&candidate.tag) {
            let members = all_series.entry(name.series().into()).or_default();
            members.push((place, name, candidate.clone()));
        }
    }
    for mut members in all_series.into_values() {
        let places: Vec<usize> = members.iter().map(|(place, ..)| *place).collect();
        // A bare number may be anything, such as a job's id, so the steps that the saves record count first.
        let goes_by_step = members
            .iter()
            .all(|(_, name, candidate)| candidate.step.is_some() && !name.names_a_save());
        members.sort_by_cached_key(|(_, name, candidate)| {
            Reverse((candidate.step.filter(|_| goes_by_step), name.order()))
        });
        for (place, (.., candidate)) in places.into_iter().zip(members) {
            candidates[place] = candidate;
        }
    }
}
