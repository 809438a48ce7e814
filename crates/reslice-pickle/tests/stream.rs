//! A streamed read, with its objects folded and freed, against the read of the whole graph.
#![allow(clippy::unwrap_used)]

use std::cell::Cell;
use std::io::{self, Read};

use fastrand::Rng;
use reslice_pickle::{Audit, Error, Kind, Peek, Stream, Value, parse};

const CASES: u64 = 3000;
/// How deep two graphs are compared. They may have cycles.
const DEPTH: usize = 7;

fn streamed<T>(bytes: &[u8], window: usize, read: impl FnOnce(&Stream<io::Error>) -> T) -> T {
    read(&Stream {
        len: bytes.len() as u64,
        window,
        read_at: &|offset, buffer| (&bytes[offset as usize..]).read_exact(buffer),
    })
}

/// Writes random pickles whose values are often memoized, fetched, and changed long after they were made.
struct Pickler {
    random: Rng,
    out: Vec<u8>,
    /// Whether it stores with MEMOIZE, or else with BINPUT.
    counts_keys: bool,
    /// The keys that may be fetched.
    complete: Vec<u8>,
    stored: u8,
    is_unruly: bool,
}

impl Pickler {
    fn pickle(seed: u64) -> Vec<u8> {
        let mut random = Rng::with_seed(seed);
        let mut pickler = Self {
            counts_keys: random.bool(),
            is_unruly: random.u8(..4) == 0,
            random,
            out: b"\x80\x04".into(),
            complete: Vec::new(),
            stored: 0,
        };
        for class in ["job\nPoint", "job\nBox", "argparse\nNamespace"] {
            pickler.out.extend(format!("c{class}\n").bytes());
            pickler.store();
            pickler.out.push(b'0');
        }
        pickler.out.push(b'(');
        for _ in 0..6 {
            pickler.value(4);
        }
        pickler.out.extend(b"l.");
        if pickler.is_unruly && pickler.random.bool() {
            let at = pickler.random.usize(..pickler.out.len());
            match pickler.random.bool() {
                true => pickler.out[at] = pickler.random.u8(..),
                false => pickler.out.truncate(at),
            }
        }
        pickler.out
    }

    fn store(&mut self) -> Option<u8> {
        let key = self.stored;
        self.stored = key.checked_add(1)?;
        match self.counts_keys {
            true => self.out.push(0x94),
            false => self.out.extend([b'q', key]),
        }
        Some(key)
    }

    /// Writes `opening`, and stores that value before `fill` completes it.
    fn filled(&mut self, opening: &[u8], fill: impl FnOnce(&mut Self)) {
        self.out.extend(opening);
        let key = self.store();
        if self.is_unruly && self.random.u8(..8) == 0 {
            self.complete.extend(key);
        }
        fill(self);
        self.complete.extend(key);
    }

    fn whole(&mut self, opcodes: &[u8]) {
        self.filled(opcodes, |_| {});
    }

    fn dict(&mut self, depth: usize) {
        self.filled(b"}", |this| {
            for _ in 0..this.random.u8(..4) {
                let key = this.random.u8(b'a'..=b'c');
                this.whole(&[0x8c, 1, key]);
                this.value(depth);
                this.out.push(b's');
            }
        });
    }

    fn value(&mut self, depth: usize) {
        let byte = self.random.u8(b'a'..=b'z');
        let inner = depth.saturating_sub(1);
        match self.random.u8(..if depth == 0 { 7 } else { 16 }) {
            0 => self.out.extend([b'K', byte]),
            1 => self.out.extend([b'J', 0, 0, 0, byte]),
            2 => self.whole(&[0x8c, 2, byte, byte]),
            3 => self.whole(&[b'C', 1, byte]),
            4 => self.whole(&[0x8a, 9, byte, 0, 0, 0, 0, 0, 0, 0, 1]),
            5 | 6 => match self.random.choice(&self.complete) {
                Some(&key) => {
                    self.out.extend([b'h', key]);
                    if self.is_unruly && self.random.u8(..16) == 0 {
                        self.out.extend(self.random.choice([b"Na", b"}b"]).unwrap());
                    }
                }
                None => self.out.push(b'N'),
            },
            7 => self.dict(inner),
            8 => self.filled(b"]", |this| {
                for _ in 0..this.random.u8(..4) {
                    this.value(inner);
                    this.out.push(b'a');
                }
            }),
            9 => {
                self.value(inner);
                self.value(inner);
                self.whole(b"\x86");
            }
            10 => {
                let (callee, argument) = self.random.choice(CALLS).unwrap();
                self.whole(callee);
                self.out.push(b'(');
                match callee.starts_with(b"c_codecs") {
                    true => self.whole(&[0x8c, 1, byte]),
                    false => self.value(inner),
                }
                self.out.extend(argument);
                self.whole(b"tR");
            }
            _ => {
                let class = self.random.u8(..3);
                self.filled(&[b'h', class, b')', 0x81], |this| {
                    this.dict(inner);
                    this.out.push(b'b');
                });
            }
        }
    }
}

/// Functions, each with the argument that follows a random one.
const CALLS: [(&[u8], &[u8]); 5] = [
    (b"ctorch\nSize\n", b""),
    (b"cos\nsystem\n", b""),
    (b"cbuiltins\ngetattr\n", b"\x8c\x03run"),
    (b"ctorch.storage\n_load_from_bytes\n", b""),
    (b"c_codecs\nencode\n", b"\x8c\x06latin1"),
];

/// All that a fold can see of a node. `folded` has that of each object that was folded before.
fn seen(node: Peek, folded: &[Vec<String>], depth: usize) -> String {
    if let Some(number) = node.folded() {
        return folded[number as usize][depth].clone();
    }
    let inner = |node| seen(node, folded, depth - 1);
    let mut text = format!("{:?}", (node.as_u64(), node.as_str(), node.callee_name()));
    if depth > 0 {
        let items = node
            .items()
            .map(|items| items.map(inner).collect::<String>());
        let attrs = node.attrs(["a", "b", "c"], 8).map(|it| it.map(inner));
        for part in attrs.into_iter().chain([items]) {
            text += &format!("({})", part.unwrap_or_default());
        }
    }
    text
}

/// Checks that two graphs are equal, where a folded object must have been seen as the other graph's is.
fn assert_same(streamed: &Value, whole: &Value, folded: &[Vec<String>], depth: usize) {
    if let Some(number) = streamed.peek().and_then(Peek::folded) {
        let expected = seen(whole.peek().unwrap(), &[], 3);
        return assert_eq!(folded[number as usize][3], expected);
    }
    assert_eq!(streamed.kind(), whole.kind());
    let parts = |value: &Value| -> Option<Vec<Value>> {
        match value.kind() {
            Kind::Call => Some(
                [value.callee(), value.state()]
                    .into_iter()
                    .flatten()
                    .chain(value.args()?)
                    .collect(),
            ),
            Kind::Dict => Some(
                value
                    .entries()?
                    .into_iter()
                    .flat_map(<[_; 2]>::from)
                    .collect(),
            ),
            Kind::Persistent => Some(vec![value.persistent_id()?]),
            _ => value.items(),
        }
    };
    let (Some(ours), Some(theirs)) = (parts(streamed), parts(whole)) else {
        return assert_eq!(
            format!(
                "{streamed:?}{:?}{:?}",
                streamed.as_bytes(),
                streamed.as_big_int()
            ),
            format!("{whole:?}{:?}{:?}", whole.as_bytes(), whole.as_big_int())
        );
    };
    assert_eq!(ours.len(), theirs.len());
    for (ours, theirs) in ours.iter().zip(&theirs).filter(|_| depth > 0) {
        assert_same(ours, theirs, folded, depth - 1);
    }
}

#[test]
fn a_stream_reads_what_the_whole_graph_has() {
    let mut with_folded = 0;
    for seed in 0..CASES {
        let bytes = Pickler::pickle(seed);
        let mut folded = Vec::new();
        let read = streamed(&bytes, 1 << (seed % 12), |stream| {
            stream.parse(&mut |object| {
                object.callee_name().filter(|name| *name != "Box")?;
                let by_depth = (0..=3).map(|depth| seen(object, &folded, depth)).collect();
                folded.push(by_depth);
                Some(folded.len() as u32 - 1)
            })
        });
        match (read.unwrap(), parse(&bytes)) {
            (Ok((ours, used)), Ok((theirs, expected))) => {
                assert_eq!(used, expected, "seed {seed}");
                assert_same(&ours, &theirs, &folded, DEPTH);
                with_folded += u64::from(ours.reachable().any(|it| it.kind() == Kind::Opaque));
            }
            (ours, theirs) => assert_eq!(ours.err(), theirs.err(), "seed {seed}"),
        }
    }
    assert!(with_folded > CASES / 2, "only {with_folded} were folded");
}

type Add<'a> = dyn Fn(&mut Audit, &mut dyn FnMut(&[u8], bool)) -> Result<usize, Error> + 'a;

#[test]
fn a_stream_is_audited_as_the_whole_graph_is() {
    for seed in 0..CASES {
        let bytes = Pickler::pickle(seed);
        let found = |add: &Add| {
            let mut audit = Audit::default();
            let mut nested = Vec::new();
            let end = add(&mut audit, &mut |bytes, is_loaded| {
                nested.push((bytes.to_vec(), is_loaded))
            });
            (end, audit.classes, audit.code, nested)
        };
        let ours = found(&|audit, nested| {
            streamed(&bytes, 64, |stream| {
                audit.add_stream(stream, nested).unwrap()
            })
        });
        let with_value = found(&|audit, nested| {
            let read = streamed(&bytes, 64, |stream| {
                audit.add_and_parse(stream, nested, &mut |_| Some(7))
            });
            read.unwrap().map(|(_, used)| used)
        });
        assert_eq!(ours, with_value, "seed {seed}");
        assert_eq!(
            ours,
            found(&|audit, nested| audit.add(&bytes, nested)),
            "seed {seed}"
        );
    }
}

#[test]
fn every_protocol_is_streamed() {
    for protocol in 0..=5 {
        let path = format!(
            "{}/tests/data/protocol{protocol}.pkl",
            env!("CARGO_MANIFEST_DIR")
        );
        let bytes = std::fs::read(path).unwrap();
        let read = streamed(&bytes, 5, |stream| stream.parse(&mut |_| None));
        assert_same(
            &read.unwrap().unwrap().0,
            &parse(&bytes).unwrap().0,
            &[],
            DEPTH,
        );
    }
}

#[test]
fn a_pickle_that_fits_the_window_is_read_once_and_a_longer_one_twice() {
    let bytes = [&b"]"[..], &b"K\x01a".repeat(1000), b"."].concat();
    for (window, expected) in [(bytes.len(), 1), (1000, 8)] {
        let reads = Cell::new(0);
        let read_at = |offset: u64, buffer: &mut [u8]| {
            reads.set(reads.get() + 1);
            assert!(buffer.len() <= window);
            (&bytes[offset as usize..]).read_exact(buffer)
        };
        let stream = Stream {
            len: bytes.len() as u64,
            window,
            read_at: &read_at,
        };
        let (list, _) = stream.parse(&mut |_| None).unwrap().unwrap();
        assert_eq!((list.item_count(), reads.get()), (Some(1000), expected));
    }
}

#[test]
fn a_failing_read_is_no_truncated_pickle() {
    let stream = Stream {
        len: 100,
        window: 10,
        read_at: &|_, _| Err("the disk failed"),
    };
    assert_eq!(stream.parse(&mut |_| None).err(), Some("the disk failed"));
}
