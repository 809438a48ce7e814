//! Whether a file that is there already is the one that this job would write.
//!
//! It is only if a [record](super::records) proves that, or every byte has been compared. Size and samples prove nothing:
//! two runs that train a few rows differ nowhere else.

use std::collections::{BTreeMap, HashMap, HashSet};

use reslice_core::{Location, OutputFile, Result};
use reslice_discovery::Save;
use reslice_plan::in_parallel;

use super::Target;
use super::origin::{Origins, stamp};
use super::records::{Export, FileRecord, Record, Records, proves};
use super::same_bytes::has_same_bytes;

/// The [stamps](stamp) of files, by their paths within an output.
pub(crate) type Stamps = BTreeMap<String, String>;

/// What lies where a file of the output goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Found {
    Nothing,
    Different,
    Same,
}

/// What a look at a file's size tells.
enum Look {
    Absent,
    OtherSize,
    SameSize { stamp: String },
}

/// The files at a job's target, and what is known of them.
pub(crate) struct Existing<'a> {
    target: Target<'a>,
    origins: Origins<'a>,
    known_origins: HashMap<String, String>,
    records: Records,
    /// The files that are this job's for as long as they keep these stamps.
    proven: Stamps,
    /// Whether this process's record has changed since it was last saved.
    has_changed: bool,
}

impl<'a> Existing<'a> {
    /// For an output that is made from `saves`.
    pub(crate) fn at(target: Target<'a>, saves: &[Save]) -> Result<Self> {
        Self::within(target.location, target, saves)
    }

    /// For one of many outputs in the folder `home`, among which no records should lie.
    pub(crate) fn within(home: &Location, target: Target<'a>, saves: &[Save]) -> Result<Self> {
        Ok(Self {
            target,
            origins: Origins::new(target, saves)?,
            known_origins: HashMap::new(),
            records: Records::of(target.location, home, target.request.sync)?,
            proven: Stamps::new(),
            has_changed: false,
        })
    }

    /// What the target has for each of `files`.
    pub(crate) fn find(&mut self, files: &[OutputFile]) -> Result<Vec<Found>> {
        let looks = self.look_at(files)?;
        self.consult_records(files, &looks)?;
        let mut found = Vec::new();
        for (file, look) in files.iter().zip(&looks) {
            found.push(self.judge(file, look)?);
        }
        Ok(found)
    }

    /// The paths of those of `files` that a run of this job put in place before it was cut off.
    pub(crate) fn left_by_unfinished_run(
        &mut self,
        files: &[OutputFile],
    ) -> Result<HashSet<String>> {
        self.records.load();
        let mut claims = HashMap::<String, Vec<String>>::new();
        for record in self.records.others().filter(|record| record.is_unfinished) {
            for (path, file) in &record.files {
                claims
                    .entry(path.clone())
                    .or_default()
                    .push(file.origin.clone());
            }
        }
        let mut claimed: Vec<_> = files
            .iter()
            .filter(|file| claims.contains_key(&file.path))
            .cloned()
            .collect();
        self.note_origins(&claimed)?;
        claimed.retain(|file| claims[&file.path].contains(&self.known_origins[&file.path]));
        let mut paths = HashSet::new();
        for (found, file) in self.find(&claimed)?.into_iter().zip(claimed) {
            if found == Found::Same {
                self.record(&file.path, self.proven.get(&file.path).cloned());
                paths.insert(file.path);
            }
        }
        Ok(paths)
    }

    /// Notes that this process has files to write, until it [has finished](Self::save_last_record).
    pub(crate) fn note_unfinished(&mut self) {
        self.records.own.is_unfinished = true;
    }

    /// Ends this process's record, or removes it unless it `is_needed`, and removes those of the runs that it went on with.
    pub(crate) fn save_last_record(&mut self, is_needed: bool) {
        let was_unfinished = std::mem::take(&mut self.records.own.is_unfinished);
        if self.records.own.files.is_empty() {
            return;
        }
        self.has_changed |= was_unfinished;
        if is_needed {
            self.save_record();
        } else {
            self.records.remove_own();
        }
        let own = &self.records.own.files;
        let is_own = |(path, file): (&String, &FileRecord)| {
            own.get(path).is_some_and(|own| own.origin == file.origin)
        };
        self.records
            .remove(|record| record.is_unfinished && record.files.iter().all(is_own));
    }

    /// Whether each of `files` is there at its size. If not, there is no need to look closer.
    pub(crate) fn has_all_sizes(&self, files: &[OutputFile]) -> Result<bool> {
        Ok(self
            .look_at(files)?
            .iter()
            .all(|look| matches!(look, Look::SameSize { .. })))
    }

    /// One of `files` that the target lacks, or has with other bytes.
    pub(crate) fn any_missing<'f>(
        &mut self,
        files: &'f [OutputFile],
    ) -> Result<Option<&'f OutputFile>> {
        let looks = self.look_at(files)?;
        if let Some(index) = looks
            .iter()
            .position(|look| !matches!(look, Look::SameSize { .. }))
        {
            return Ok(Some(&files[index]));
        }
        self.consult_records(files, &looks)?;
        for (file, look) in files.iter().zip(&looks) {
            if self.judge(file, look)? != Found::Same {
                return Ok(Some(file));
            }
        }
        Ok(None)
    }

    /// Notes what `files` are made from. This must come before they are written, as a source may be replaced after.
    pub(crate) fn note_origins<'f>(
        &mut self,
        files: impl IntoIterator<Item = &'f OutputFile>,
    ) -> Result<()> {
        let new: Vec<_> = files
            .into_iter()
            .filter(|file| !self.known_origins.contains_key(&file.path))
            .collect();
        let origins = in_parallel(&new, |file| self.origins.of(file));
        for (file, origin) in new.into_iter().zip(origins) {
            self.known_origins.insert(file.path.clone(), origin?);
        }
        Ok(())
    }

    /// Notes that the files at `paths` are about to be put in place.
    pub(crate) fn note_coming(&mut self, paths: &[&str]) {
        for path in paths {
            self.record(path, None);
        }
    }

    /// Notes that the files at `paths` have just been put in place, and returns their stamps.
    pub(crate) fn note_written(&mut self, paths: &[&str]) -> Result<Stamps> {
        let stamps = stamps_of(self.target.location, paths)?;
        for (path, stamp) in &stamps {
            self.record(path, Some(stamp.clone()));
        }
        Ok(stamps)
    }

    /// The files that were found to be this job's.
    pub(crate) fn proven(&self) -> &Stamps {
        &self.proven
    }

    /// The records of other processes, read anew.
    pub(crate) fn load_records(&mut self) -> impl Iterator<Item = &Record> {
        self.records.load();
        self.records.others()
    }

    /// Tells other workers and later runs what has been noted. If that fails, they compare bytes.
    pub(crate) fn save_record(&mut self) {
        if std::mem::take(&mut self.has_changed)
            && let Err(error) = self.records.save()
        {
            tracing::debug!(%error, "kept no record");
        }
    }

    /// Makes `files` and `export` the target's one record.
    pub(crate) fn save_export(&mut self, export: Export, files: &Stamps) -> Result<()> {
        let proves_all = |record: &Record| {
            let proves = |path: &String| {
                record
                    .files
                    .get(path)
                    .is_some_and(|file| self.is_proven_by(path, file))
            };
            record.export.as_ref() == Some(&export) && files.keys().all(proves)
        };
        if self.records.others().any(proves_all) {
            return Ok(());
        }
        for (path, stamp) in files {
            self.record(path, Some(stamp.clone()));
        }
        self.records.own.export = Some(export);
        self.records.load();
        self.records.save()?;
        self.records.remove(|_| true);
        Ok(())
    }

    /// Once all files are proven, removes the records of what was there before.
    ///
    /// Records that name none of this job's files go only if `is_whole`: else they may be another rank's or stage's.
    pub(crate) fn remove_outdated_records(&self, is_whole: bool) {
        // A worker of this job may not have looked at its last files yet.
        let is_coming = |path: &str, file: &FileRecord| {
            file.stamp.is_none() && self.known_origins.get(path) == Some(&file.origin)
        };
        self.records.remove(|record| {
            let is_current = record
                .files
                .iter()
                .any(|(path, file)| self.is_proven_by(path, file) || is_coming(path, file));
            !is_current
                && (is_whole
                    || record
                        .files
                        .keys()
                        .any(|path| self.proven.contains_key(path)))
        });
    }

    fn is_proven_by(&self, path: &str, file: &FileRecord) -> bool {
        let has_origin = self.known_origins.get(path) == Some(&file.origin);
        has_origin && file.stamp.is_some() && self.proven.get(path) == file.stamp.as_ref()
    }

    fn record(&mut self, path: &str, stamp: Option<String>) {
        if let Some(origin) = self.known_origins.get(path) {
            self.records.own.files.insert(
                path.into(),
                FileRecord {
                    origin: origin.clone(),
                    stamp,
                },
            );
            self.has_changed = true;
        }
    }

    fn look_at(&self, files: &[OutputFile]) -> Result<Vec<Look>> {
        let look = |file: &OutputFile| {
            Ok(match self.target.location.join(&file.path).stat()? {
                None => Look::Absent,
                Some(stat) if stat.is_folder || stat.len != file.byte_len() => Look::OtherSize,
                Some(stat) => Look::SameSize {
                    stamp: stamp(&stat),
                },
            })
        };
        in_parallel(files, look).into_iter().collect()
    }

    /// Adds to the proven files. The records are read after the look, so whoever wrote a file has announced it by then.
    fn consult_records(&mut self, files: &[OutputFile], looks: &[Look]) -> Result<()> {
        let mut unproven = Vec::new();
        for (file, look) in files.iter().zip(looks) {
            if let Look::SameSize { stamp } = look
                && self.proven.get(&file.path) != Some(stamp)
            {
                unproven.push((file, stamp));
            }
        }
        if unproven.is_empty() {
            return Ok(());
        }
        self.note_origins(unproven.iter().map(|(file, _)| *file))?;
        self.records.load();
        let by_path = self.records.by_path();
        for (file, stamp) in unproven {
            let origin = &self.known_origins[&file.path];
            if by_path
                .get(file.path.as_str())
                .is_some_and(|records| proves(records, origin, stamp))
            {
                self.proven.insert(file.path.clone(), stamp.clone());
            }
        }
        Ok(())
    }

    fn judge(&mut self, file: &OutputFile, look: &Look) -> Result<Found> {
        let stamp = match look {
            Look::Absent => return Ok(Found::Nothing),
            Look::OtherSize => return Ok(Found::Different),
            Look::SameSize { stamp } => stamp,
        };
        if self.proven.get(&file.path) != Some(stamp) {
            if !has_same_bytes(
                self.target.context,
                file,
                &self.target.location.join(&file.path),
            )? {
                return Ok(Found::Different);
            }
            self.proven.insert(file.path.clone(), stamp.clone());
            self.record(&file.path, Some(stamp.clone()));
        }
        Ok(Found::Same)
    }
}

/// The stamps of those of `paths` that are in `target`.
pub(crate) fn stamps_of(target: &Location, paths: &[&str]) -> Result<Stamps> {
    let mut stamps = Stamps::new();
    for (&path, stat) in paths
        .iter()
        .zip(in_parallel(paths, |path| target.join(path).stat()))
    {
        if let Some(stat) = stat? {
            stamps.insert(path.into(), stamp(&stat));
        }
    }
    Ok(stamps)
}
