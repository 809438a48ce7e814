//! A `torch.save` file, zip or legacy, or a bare `data.pkl`: open, name, read and describe it.
#![no_main]

use reslice_fuzz::{file, read_some};
use reslice_torch_zip::{Archive, describe, is_torch, named_tensors, storage_view};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // A bare pickle can grow and shrink under mutation, which one inside a zip hardly can.
    let archive = if is_torch(bytes) {
        Archive::open(file(bytes))
    } else {
        Archive::from_parts(bytes, file(&[1; 48]))
    };
    let Ok(archive) = archive else { return };
    if let Ok(tensors) = named_tensors(&archive.root()) {
        tensors
            .iter()
            .take(32)
            .for_each(|named| drop(storage_view(&named.value)));
        read_some(tensors.iter().map(|named| &named.tensor));
    }
    let _ = describe(&archive.root());
});
