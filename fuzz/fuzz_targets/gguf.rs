//! A GGUF file: what is opened lies within the file, can be read, and can be described again or is refused.
#![no_main]

use reslice_fuzz::{file, read_some};
use reslice_gguf::{Header, describe};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(header) = Header::open(file(bytes)) else {
        return;
    };
    let data_len: u64 = header.tensors.iter().map(|listed| listed.byte_len).sum();
    assert!(data_len <= bytes.len() as u64);
    read_some(header.tensors.iter().map(|listed| &listed.tensor));
    let tensors = header.tensors.into_iter();
    let _ = describe(
        &header.keys,
        tensors.map(|listed| (listed.name, listed.tensor)),
    );
});
