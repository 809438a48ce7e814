//! The reader against CPython's own pickles, the writer against the reader, and both against hostile shapes.
#![allow(clippy::unwrap_used)]

use std::sync::Arc;

use reslice_pickle::{Error, Kind, Value, parse, parse_with_context, write};

fn sample(protocol: u8) -> Vec<u8> {
    std::fs::read(format!(
        "{}/tests/data/protocol{protocol}.pkl",
        env!("CARGO_MANIFEST_DIR")
    ))
    .unwrap()
}

fn read(bytes: &[u8]) -> Value {
    let (value, used) = parse(bytes).unwrap();
    assert_eq!(used, bytes.len());
    value
}

fn dump(value: &Value) -> Vec<u8> {
    write(value, &mut |_| None).unwrap()
}

fn check_sample(root: &Value) {
    let get = |key| root.get(key).unwrap();
    let integers = [
        0,
        255,
        256,
        65536,
        -1,
        1 << 31,
        -(1 << 63),
        (1 << 64) - 1,
        -(1i128 << 100),
    ];
    assert_eq!(get("integers"), Value::list(integers.map(Value::from)));
    assert_eq!(get("integers").item(7).unwrap().as_u64(), Some(u64::MAX));
    assert_eq!(
        get("constants"),
        Value::tuple([
            Value::none(),
            true.into(),
            false.into(),
            f64::INFINITY.into()
        ])
    );
    assert_eq!(get("text").as_str(), Some("a\\u0041\né模😀"));
    let bytes: Vec<_> = get("bytes")
        .items()
        .unwrap()
        .iter()
        .map(|it| it.as_bytes().unwrap().to_vec())
        .collect();
    assert_eq!(bytes, [&b""[..], b"\x00\x80\xff", b"ab"]);
    assert_eq!(get("set").items().unwrap(), [7.into()]);
    assert_eq!(
        get("ordered").entries().unwrap(),
        [("b".into(), 1.into()), ("a".into(), 2.into())]
    );
    assert_eq!(get("counter").get("x"), Some(3.into()));
    assert_eq!(get("deque").items().unwrap(), [4.into(), 5.into()]);
    assert_eq!(
        get("shared").item(0).unwrap().identity(),
        get("shared").item(1).unwrap().identity()
    );
    assert_eq!(
        get("knot").item(0).unwrap().item(0).unwrap().identity(),
        get("knot").identity()
    );
    assert_eq!(get("args").class(), Some(("argparse", "Namespace")));
    assert_eq!(get("args").attr("lr"), Some(0.25.into()));
    assert_eq!(
        get("args").attr("me").unwrap().identity(),
        get("args").identity()
    );
    assert_eq!(
        root.entries().unwrap().pop().unwrap().0,
        Value::tuple([1.into(), 2.into()])
    );
}

#[test]
fn every_protocol_reads_alike_and_survives_a_rewrite() {
    for protocol in 0..=5 {
        let root = read(&sample(protocol));
        check_sample(&root);
        check_sample(&read(&dump(&root)));
    }
}

#[test]
fn a_prefix_is_cut_short_and_other_bytes_are_malformed() {
    for bytes in (0..=5).map(sample) {
        assert!((0..bytes.len()).all(|end| parse(&bytes[..end]).unwrap_err() == Error::Truncated));
    }
    for bytes in [
        &b"<html>"[..],
        b".",
        b"\x80\x06N.",
        b"h\x05.",
        b"N(a.",
        b"}(Nu.",
        b"NNR.",
        b"]Nb.",
        b"NN\x93.",
    ] {
        assert!(
            matches!(parse(bytes), Err(Error::Malformed { .. })),
            "{bytes:?}"
        );
    }
}

#[test]
fn python_2_spellings_are_read() {
    let ordered = read(b"ccollections\nOrderedDict\n]](U\x01aK\x01ea\x85R.");
    assert_eq!(ordered.get("a"), Some(1.into()));
    assert_eq!(
        read(&dump(&ordered.with_entry("b", 2)))
            .entries()
            .unwrap()
            .len(),
        2
    );
    assert_eq!(read(b"S'a\\n\\xff'\n.").as_bytes(), Some(&b"a\n\xff"[..]));
    assert_eq!(read(b"(I1\nim\nC\n.").args(), Some(vec![1.into()]));
}

#[test]
fn a_repeated_key_keeps_its_first_place_and_last_value() {
    for count in [2, 300] {
        let entries = (0..count)
            .map(|key| (key, Value::none()))
            .chain([(0, "last".into())]);
        let entries = read(&dump(&Value::dict(entries))).entries().unwrap();
        assert_eq!(
            (entries.len(), &entries[0]),
            (count, &(0.into(), "last".into()))
        );
    }
}

#[test]
fn edits_keep_the_class_and_the_state() {
    let slotted = Value::tuple([Value::none(), Value::dict([("x", 1.into())])]);
    let object = Value::new_object(Value::new_global("m", "C"), slotted)
        .with_entries([("k", Value::none())]);
    let edited = read(&dump(
        &object
            .with_attr("x", 2)
            .with_entry("j", 3)
            .without_entry("k"),
    ));
    assert_eq!(
        (edited.class_name(), edited.attr("x")),
        (Some("C"), Some(2.into()))
    );
    assert_eq!(edited.entries().unwrap(), [("j".into(), 3.into())]);
    assert_eq!(object.attr("x"), Some(1.into()));
}

#[test]
fn parts_of_several_pickles_keep_their_contexts() {
    let part = |name: &'static str| parse_with_context(b"]K\x01Qa.", Arc::new(name)).unwrap().0;
    let mixed = Value::list([part("first"), part("second")]);
    let bytes = write(&mixed, &mut |value| {
        value
            .persistent_id()
            .and(value.context::<&str>())
            .map(|&name| name.into())
    });
    assert_eq!(
        format!("{:?}", read(&bytes.unwrap())),
        r#"[["first"], ["second"]]"#
    );
}

#[test]
fn an_opaque_node_is_replaced_once_or_refused() {
    let opaque = Value::opaque(Arc::new(5u8));
    let root = Value::list([opaque.clone(), opaque]);
    assert!(matches!(
        write(&root, &mut |_| None),
        Err(Error::Unwritable(_))
    ));
    let mut calls = 0;
    let mut replace = |value: &Value| {
        value
            .as_opaque::<u8>()
            .inspect(|_| calls += 1)
            .map(|&n| Value::list([n.into()]))
    };
    assert_eq!(
        write(&root, &mut replace).unwrap(),
        b"\x80\x02](]q\x00(K\x05eh\x00e."
    );
    assert_eq!(calls, 1);
}

#[test]
fn a_nested_class_is_reached_through_getattr() {
    let written = read(&dump(&Value::new_global("m", "A.B")));
    assert_eq!(written.class(), Some(("__builtin__", "getattr")));
    assert_eq!(
        written.args().unwrap(),
        [Value::new_global("m", "A"), "B".into()]
    );
}

#[test]
fn depth_overflows_no_stack() {
    let nest = || (0..100_000).fold(Value::none(), |inner, _| Value::tuple([inner]));
    let parsed = read(&dump(&nest()));
    assert_eq!(parsed, nest());
    assert_eq!(parsed.reachable().count(), 100_000);
    assert!(format!("{parsed:?}").len() < 100);
}

#[test]
fn sharing_multiplies_no_work() {
    let double = || {
        (0..100).fold(Value::from("leaf"), |inner, _| {
            Value::list([inner.clone(), inner])
        })
    };
    let bytes = dump(&double());
    assert!(bytes.len() < 1000);
    assert_eq!(read(&bytes), double());
    assert!(format!("{:?}", double()).len() < 3000);
    // A memo key of four billion allocates no table.
    assert_eq!(
        read(b"]r\xff\xff\xff\xff0j\xff\xff\xff\xff.").kind(),
        Kind::List
    );
}

#[test]
fn a_set_that_holds_itself_is_refused() {
    assert!(matches!(
        write(&read(b"\x8f\x94(h\x00\x90."), &mut |_| None),
        Err(Error::Unwritable(_))
    ));
}

#[test]
fn random_graphs_survive_a_rewrite() {
    for seed in 0..30 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut pool = vec![Value::none()];
        for _ in 0..600 {
            let parts: Vec<_> = (0..random.usize(..6))
                .map(|_| pool[random.usize(..pool.len())].clone())
                .collect();
            pool.push(match random.u8(..8) {
                0 => (random.i128(..) >> random.u32(..128)).into(),
                1 => random.u8(..20).to_string().into(),
                2 => Value::bytes([random.u8(..)]),
                3 => Value::tuple(parts),
                4 => Value::list(parts),
                5 => Value::dict(parts.into_iter().enumerate()),
                6 => Value::persistent(Value::tuple(parts)),
                _ => Value::reduce(Value::new_global("m", "f"), parts.clone())
                    .with_state(Value::list(parts)),
            });
        }
        let root = Value::list(pool);
        let bytes = dump(&root);
        assert_eq!(read(&bytes), root, "seed {seed}");
        assert_eq!(dump(&read(&bytes)), bytes, "seed {seed}");
        assert_ne!(
            read(&bytes),
            Value::list(root.items().unwrap().into_iter().rev()),
            "seed {seed}"
        );
    }
}
