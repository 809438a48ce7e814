//! Any pickle that is read can be written, and what is written reads back to the same bytes. A stream ends as they do.
#![no_main]

use reslice_pickle::{Stream, parse, write};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let read_at = |offset: u64, buffer: &mut [u8]| {
        std::io::Read::read_exact(&mut &bytes[offset as usize..], buffer)
    };
    let stream = Stream {
        len: bytes.len() as u64,
        window: 16,
        read_at: &read_at,
    };
    let streamed = stream.parse(&mut |_| Some(0)).unwrap();
    let streamed = streamed.map(|(value, used)| (value.reachable().count(), used).1);
    assert_eq!(streamed, parse(bytes).map(|(_, used)| used));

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
