//! Options that mean nothing for this source or this output. Where they ask for other tensors that is an error.

use reslice_core::{Error, Location, Output, Result, Setting};
use reslice_discovery::Save;
use reslice_frameworks::Writer;

use crate::job::{Job, framework_of};

impl Job<'_> {
    pub(crate) fn check_source_options(&self, save: &Save) -> Result<()> {
        let (options, framework, Save { path, family, .. }) =
            (self.options, framework_of(save)?, save);
        let has_ranks = framework.reshards_to(save).is_some();
        let is_the_save = |file: Location| {
            save.files
                .iter()
                .chain([path])
                .any(|own| own.path() == file.path())
        };
        // A whole file may be given as its own only rank.
        let is_itself =
            |file| options.strategy.is_none() && Location::parse(file).is_ok_and(is_the_save);
        let has_other_files = !options.source_files.iter().all(|(_, file)| is_itself(file));
        let given = [
            ("--stage", options.stage.is_some()),
            ("--source-file", has_other_files),
        ];
        if let Some(flag) = given_flags(given).next().filter(|_| !has_ranks) {
            return Err(Error::invalid(format!(
                "{flag} does not apply to {path}, which has no ranks"
            )));
        }
        if options.strategy.is_some() && !framework.settings().contains(&Setting::Strategy) {
            self.notes().warn(format!(
                "--strategy has no effect on {path}, which is in the format {family}"
            ));
        }
        Ok(())
    }

    /// `--per-file` takes every file that it finds, of whatever save.
    pub(crate) fn check_per_file_options(&self, source: &Location) -> Result<()> {
        let options = self.options;
        let given = [
            ("--step", options.step.is_some()),
            ("--tag", options.tag.is_some()),
            ("--suffix", options.suffix.is_some()),
        ];
        given_flags(given).next().map_or(Ok(()), |flag| {
            Err(Error::invalid(format!(
                "{flag} does not apply to --per-file; choose files of {source} with --match"
            )))
        })
    }

    pub(crate) fn warn_of_output_options(&self, writer: &Writer, output: &Output) {
        let (options, is_file) = (self.options, output.is_single_file());
        let ignores = |flag| !writer.settings.contains(&flag);
        let unheeded = [
            (
                "--max-shard-size",
                options.max_shard_size.is_some() && ignores(Setting::MaxShardSize),
            ),
            ("--wrap", !options.wrap.is_empty() && ignores(Setting::Wrap)),
            (
                "--name",
                options.name.is_some() && (is_file || ignores(Setting::Name)),
            ),
            // A preset reads the model's config.
            (
                "--assets",
                options.assets.is_some() && is_file && options.rules.is_none(),
            ),
        ];
        for flag in given_flags(unheeded) {
            self.notes().warn(format!(
                "{flag} has no effect on {} {}",
                writer.name,
                if is_file { "files" } else { "folders" }
            ));
        }
    }
}

fn given_flags<const N: usize>(
    flags: [(&'static str, bool); N],
) -> impl Iterator<Item = &'static str> {
    flags
        .into_iter()
        .filter_map(|(flag, is_given)| is_given.then_some(flag))
}
