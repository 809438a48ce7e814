//! Reading local files: changes, mappings, odd files and compressed ranges.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use reslice_store::{Codec, Error, Location, Span, guard_mappings};
use rustix::process::{Resource, getrlimit, setrlimit};

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8 + 1).collect()
}

fn make(path: &Path, bytes: &[u8]) -> Span {
    fs::write(path, bytes).expect("write");
    Location::local(path).open().expect("open")
}

fn limit_open_files() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = Some(256);
    setrlimit(Resource::Nofile, limit).expect("lower the limit");
}

fn is_changed<T>(result: Result<T, Error>) -> bool {
    matches!(result, Err(Error::Changed { .. }))
}

#[test]
fn more_files_than_descriptors_are_read_and_each_stays_the_same_file() {
    limit_open_files();
    let folder = tempfile::tempdir().unwrap();
    let path = |rank: u32| folder.path().join(rank.to_string());
    let spans: Vec<_> = (0..1024)
        .map(|rank| make(&path(rank), &rank.to_le_bytes()))
        .collect();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                (0u32..).zip(&spans).for_each(|(rank, span)| {
                    assert_eq!(span.read_all().unwrap(), rank.to_le_bytes())
                })
            });
        }
    });
    spans[512..]
        .iter()
        .for_each(|span| drop(span.read_all().unwrap()));
    fs::rename(path(1), path(0)).unwrap();
    assert!(is_changed(spans[0].read_all()), "replaced");
    assert!(is_changed(spans[1].read_all()), "gone");
    assert!(is_changed(spans[1].source().check_unchanged()));
    spans[2].source().check_unchanged().unwrap();
}

#[test]
fn a_file_that_is_written_cut_or_replaced_has_changed() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    let open = || File::options().write(true).open(&path).unwrap();

    make(&path, b"before");
    open().set_modified(std::time::UNIX_EPOCH).unwrap();
    let span = Location::local(&path).open().unwrap();
    open().write_all(b"after!").unwrap();
    assert!(is_changed(span.source().check_unchanged()));

    let span = make(&path, b"before");
    open().set_len(2).unwrap();
    assert!(is_changed(span.read_all()));

    let span = make(&path, b"before");
    make(&folder.path().join("other"), b"before");
    fs::rename(folder.path().join("other"), &path).unwrap();
    assert!(is_changed(span.source().check_unchanged()));
}

#[test]
fn a_mapped_file_that_shrinks_is_an_error_and_no_crash() {
    guard_mappings();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    let bytes = pattern(1 << 20);
    let span = make(&path, &bytes);
    let modified = fs::metadata(&path).unwrap().modified().unwrap();
    assert!(span.source().lend(1, 1 << 20).is_none(), "past the end");
    let lent = span
        .source()
        .lend(4099, 900_000)
        .expect("a local file can be mapped");
    assert_eq!(&lent[..], &bytes[4099..904_099]);

    let file = File::options().write(true).open(&path).unwrap();
    file.set_len(10).unwrap();
    assert_eq!(std::hint::black_box(&lent)[800_000], 0);
    // Even with its size and time put back, the zeros are not forgotten.
    file.set_len(1 << 20).unwrap();
    file.set_modified(modified).unwrap();
    assert!(is_changed(span.source().check_unchanged()));
}

#[test]
fn only_regular_files_are_opened() {
    let folder = tempfile::tempdir().unwrap();
    let pipe = folder.path().join("pipe");
    assert!(
        std::process::Command::new("mkfifo")
            .arg(&pipe)
            .status()
            .unwrap()
            .success()
    );
    assert!(
        Location::local(&pipe)
            .open()
            .unwrap_err()
            .to_string()
            .contains("not a regular file")
    );
    assert!(
        Location::local(folder.path())
            .open()
            .unwrap_err()
            .to_string()
            .contains("is a folder")
    );
}

fn deflate(bytes: &[u8]) -> Span {
    let mut encoder = flate2::write::DeflateEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).expect("compress");
    Span::memory("packed", encoder.finish().expect("compress"))
}

/// A zstd frame of `blocks` times 128 KiB of one byte, at four bytes a block.
fn run_of(byte: u8, blocks: usize) -> Span {
    let mut frame = vec![0x28, 0xB5, 0x2F, 0xFD, 0x00, 0x38];
    for block in 1..=blocks {
        frame.extend([0x02 | u8::from(block == blocks), 0x00, 0x10, byte]);
    }
    Span::memory("packed", frame)
}

#[test]
fn compressed_items_share_descriptors() {
    limit_open_files();
    let item = |index: usize| pattern(index % 7 + 1);
    let packed: Vec<_> = (0..7).map(|index| deflate(&item(index))).collect();
    let spans: Vec<_> = (0..2000)
        .map(|index| packed[index % 7].decoded(Codec::Deflate, index as u64 % 7 + 1))
        .collect();
    for _ in 0..2 {
        spans
            .iter()
            .enumerate()
            .for_each(|(index, span)| assert_eq!(span.read_all().unwrap(), item(index)));
    }
}

#[test]
fn runs_of_zeros_come_back_in_their_place() {
    let bytes = [vec![0; 200_000], pattern(70_000), vec![0; 200_000]].concat();
    assert_eq!(
        deflate(&bytes)
            .decode_at_most(Codec::Deflate, 470_000)
            .unwrap()
            .read_all()
            .unwrap(),
        bytes
    );
}

#[test]
fn a_wrong_decoded_size_is_refused() {
    let packed = deflate(&pattern(100));
    assert!(matches!(
        packed.decoded(Codec::Deflate, 101).read_all(),
        Err(Error::Short {
            len: 100,
            needed: 101,
            ..
        })
    ));
    assert!(
        packed
            .decoded(Codec::Deflate, 99)
            .read_all()
            .unwrap_err()
            .to_string()
            .contains("over 99 bytes")
    );
    assert!(
        packed
            .decoded(Codec::Zstd, 100)
            .read_all()
            .unwrap_err()
            .to_string()
            .contains("cannot decompress")
    );
}

#[test]
fn a_tiny_file_cannot_fill_the_disk() {
    assert_eq!(
        run_of(7, 2)
            .decoded(Codec::Zstd, 256 << 10)
            .read_all()
            .unwrap(),
        vec![7; 256 << 10]
    );
    let error = run_of(7, 4096)
        .decode_at_most(Codec::Zstd, u64::MAX)
        .unwrap_err();
    assert!(
        error.to_string().contains("grows over 1100 times"),
        "{error}"
    );
}
