//! A safetensors file: what is opened can be read, and described again.
#![no_main]

use reslice_fuzz::{file, read_some};
use reslice_safetensors::{Header, describe};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(header) = Header::open_embedded(file(bytes)) else {
        return;
    };
    assert!(header.byte_len <= bytes.len() as u64);
    read_some(header.tensors.iter().map(|(_, tensor)| tensor));
    let is_refused = header
        .tensors
        .iter()
        .any(|(_, tensor)| tensor.refusal().is_some());
    assert_eq!(
        describe(header.tensors, &header.metadata).is_err(),
        is_refused
    );
});
