//! A MindSpore `.ckpt`: index, read and describe it.
#![no_main]

use reslice_fuzz::{file, read_some};
use reslice_mindspore_ckpt::{Index, Kind, Options, describe};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = Kind::of(&file(bytes));
    let Ok(index) = Index::open(&file(bytes)) else {
        return;
    };
    read_some(index.tensors.iter().map(|(_, tensor)| tensor));
    let _ = describe(
        index
            .tensors
            .iter()
            .map(|(name, tensor)| (name.as_str(), tensor)),
        &Options::default(),
    );
});
