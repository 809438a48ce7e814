//! Which trainer wrote a save. Few say so, but most leave a file or a key that no other has.

use std::collections::BTreeSet;
use std::path::Path;

use reslice_core::Extras;

use crate::{CONVENTIONS, Convention, KnownFile, lightning, megatron, torchtitan};

/// Formats that only one program writes.
const BY_FORMAT: [(&str, &str); 4] = [
    ("zero", "DeepSpeed"),
    (crate::colossalai::NAME, "ColossalAI"),
    (crate::mindformers::NAME, "MindFormers"),
    (megatron::NAME, "Megatron-LM"),
];

/// The [name](Convention::name) of the trainer whose save has these `extras`, if anything shows it.
///
/// Of a trainer and the engine below it, such as Trainer and DeepSpeed, this is the trainer.
pub fn trainer_of(extras: &Extras) -> Option<&'static str> {
    let by_sign = by_own_file(extras).or_else(|| by_own_key(extras));
    let by_format = BY_FORMAT
        .iter()
        .find(|(format, _)| *format == extras.format);
    by_sign
        .map(|trainer| trainer.name)
        .or(by_format.map(|(_, name)| *name))
}

fn by_own_file(extras: &Extras) -> Option<&'static Convention> {
    let paths = extras.side_files.iter();
    let files: BTreeSet<_> = paths
        .filter_map(|file| KnownFile::named(Path::new(&file.path).file_name()?.to_str()?))
        .collect();
    let has_written = |trainer: &&Convention| {
        let own: Vec<_> = trainer
            .files
            .iter()
            .filter(|it| files.contains(it))
            .collect();
        // One name that anyone might use proves nothing, but two together do.
        own.len() > 1 || own.iter().any(|file| !file.has_generic_name)
    };
    CONVENTIONS.iter().copied().find(has_written)
}

fn by_own_key(extras: &Extras) -> Option<&'static Convention> {
    let has = |key: &str| extras.entries.iter().any(|(name, _)| is_within(name, key));
    let titan = &torchtitan::CONVENTION;
    if has(lightning::VERSION_KEY) {
        Some(&lightning::CONVENTION)
    } else if titan.keys.progress.iter().any(|key| has(key)) {
        Some(titan)
    } else if has(megatron::VERSION) || extras.training.remainder.of(megatron::NAME).is_some() {
        Some(&megatron::CONVENTION)
    } else {
        None
    }
}

/// Whether the flattened `name` is `key`, or lies under it.
fn is_within(name: &str, key: &str) -> bool {
    name.split('.').next() == Some(key)
}
