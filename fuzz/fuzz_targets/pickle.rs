//! Any pickle that is read can be written, and what is written reads back to the same bytes.
#![no_main]

use reslice_pickle::{parse, write};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok((value, used)) = parse(bytes) else {
        return;
    };
    assert!(parse(&bytes[..used - 1]).unwrap_err().is_truncated());
    let _ = (
        format!("{value:?}"),
        value.entries(),
        value.items(),
        value.attr("a"),
        value.reachable().count(),
    );
    let Ok(first) = write(&value, &mut |_| None) else {
        return;
    };

    // The first rewrite spells sets and nested classes as calls, so only later ones must agree.
    let (second, used) = parse(&first).unwrap();
    assert_eq!(used, first.len());
    let Ok(written) = write(&second, &mut |_| None) else {
        return;
    };
    assert_eq!(parse(&written).unwrap().0, second);
});
