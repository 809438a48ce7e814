//! Staging to local targets that are not plain new paths.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use reslice_store::{Destination, Layout, Location, Result, Staging, StagingOptions};

const OPTIONS: StagingOptions = StagingOptions {
    force: true,
    sync: false,
    is_replaceable: |path| path.ends_with(".bin"),
};

fn write(target: &Path, layout: Layout, paths: &[&str], text: &str) -> Result<()> {
    let files: Vec<_> = paths
        .iter()
        .map(|path| (path.to_string(), text.len() as u64))
        .collect();
    let staging = Staging::begin(&Location::local(target), layout, &files, OPTIONS)?;
    for (path, len) in &files {
        let sink = staging.create(path, *len)?;
        sink.write_at(0, text.as_bytes())?;
        sink.finish()?;
    }
    staging.commit(&[])
}

fn names(folder: &Path) -> Vec<String> {
    let name = |entry: std::io::Result<fs::DirEntry>| {
        entry
            .expect("list")
            .file_name()
            .to_string_lossy()
            .into_owned()
    };
    let mut names: Vec<_> = fs::read_dir(folder).expect("list").map(name).collect();
    names.sort();
    names
}

#[test]
fn the_working_folder_stays_the_same_folder() {
    let folder = tempfile::tempdir().unwrap();
    std::env::set_current_dir(&folder).unwrap();
    fs::write("notes", "mine").unwrap();
    write(Path::new("."), Layout::Folder, &["old.bin"], "old").unwrap();
    write(Path::new("."), Layout::Folder, &["new.bin"], "new").unwrap();
    assert_eq!(names(Path::new(".")), ["new.bin", "notes"]);
}

#[test]
fn a_link_to_a_folder_is_followed_and_no_other_link_is() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    write(&at("real"), Layout::Folder, &["old.bin"], "old").unwrap();
    write(&at("cache"), Layout::Folder, &["blob.bin"], "cached").unwrap();
    for (to, link) in [
        ("real", "link"),
        ("cache", "real/data"),
        ("cache/blob.bin", "real/a.bin"),
        ("cache/blob.bin", "file"),
    ] {
        symlink(at(to), at(link)).unwrap();
    }
    write(&at("link"), Layout::Folder, &["a.bin"], "new").unwrap();
    write(&at("file"), Layout::File, &[""], "new").unwrap();
    assert!(at("link").is_symlink() && at("real/data").is_symlink());
    assert_eq!(names(&at("real")), ["a.bin", "data"]);
    assert_eq!(fs::read(at("cache/blob.bin")).unwrap(), b"cached");
}

#[test]
fn a_replaced_folder_keeps_its_permissions_and_its_open_log() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("out");
    write(&out, Layout::Folder, &["old.bin", "log"], "old").unwrap();
    fs::create_dir(out.join("empty")).unwrap();
    fs::set_permissions(&out, fs::Permissions::from_mode(0o710)).unwrap();
    let log = fs::File::open(out.join("log")).unwrap();
    write(&out, Layout::Folder, &["new.bin"], "new").unwrap();
    assert_eq!(names(&out), ["empty", "log", "new.bin"]);
    assert_eq!(out.metadata().unwrap().mode() & 0o777, 0o710);
    assert_eq!(
        out.join("log").metadata().unwrap().ino(),
        log.metadata().unwrap().ino()
    );
}

#[test]
fn a_pipe_and_an_output_larger_than_the_disk_are_refused() {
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
        write(&pipe, Layout::File, &[""], "new")
            .unwrap_err()
            .to_string()
            .contains("not a regular file")
    );
    let target = Location::local(folder.path().join("a/b"));
    let error = Staging::begin(&target, Layout::File, &[(String::new(), 1 << 62)], OPTIONS)
        .err()
        .unwrap();
    assert!(error.to_string().contains("not enough space"), "{error}");
    assert_eq!(names(folder.path()), ["pipe"]);
}

#[test]
fn runs_that_race_leave_one_whole_result() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("out");
    for _ in 0..20 {
        std::thread::scope(|scope| {
            for run in ["1", "2", "3", "4"] {
                let out = &out;
                scope.spawn(move || {
                    write(
                        out,
                        Layout::Folder,
                        &["all.bin", &format!("{run}.bin")],
                        run,
                    )
                    .unwrap()
                });
            }
        });
        let winner = fs::read_to_string(out.join("all.bin")).unwrap();
        assert_eq!(names(&out), [format!("{winner}.bin"), "all.bin".into()]);
        assert_eq!(names(folder.path()), ["out"]);
    }
}

#[test]
fn other_schemes_and_credentials_in_a_url_are_refused() {
    assert!(
        Location::parse("ftp://host/key")
            .unwrap_err()
            .to_string()
            .contains("ftp:// is not supported")
    );
    assert!(
        !Location::parse("s3://key:se/cret@bucket/key")
            .unwrap_err()
            .to_string()
            .contains("cret")
    );
    for url in [
        "az://container/key?sv=2024&sig=hush",
        "https://account.blob.example/container?sig=hush",
        "https://bucket.example/key?X-Amz-Signature=hush",
        "gs://ID:hush",
    ] {
        let said = Location::parse(url).unwrap_err().to_string();
        assert!(
            said.contains("credentials") && !said.contains("hush"),
            "{said}"
        );
    }
    assert_eq!(
        Location::parse("runs/a://b").unwrap().path(),
        Path::new("runs/a:/b")
    );
}

/// Parsing makes no request.
#[test]
#[cfg(feature = "hdfs")]
fn a_name_node_without_a_port_gets_the_default() {
    for host in ["127.0.0.1", "[::1]"] {
        let place = Location::parse(format!("hdfs://{host}/run")).unwrap();
        assert_eq!(place.to_string(), format!("hdfs://{host}:8020/run"));
    }
}
