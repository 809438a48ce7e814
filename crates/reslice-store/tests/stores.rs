//! One suite for every store. `cargo xtask servers` runs it on MinIO (as S3 and as GCS), Azurite and HDFS.

use std::collections::BTreeMap;

use reslice_store::{
    Destination, Error, Existing, Layout, Location, Result, Staging, StagingOptions, Writer,
};

macro_rules! suite {
    ($($test:ident),* $(,)?) => {
        mod local {
            $(#[test]
            fn $test() -> super::Result<()> {
                super::$test(&super::Location::local(tempfile::tempdir().unwrap().path()))
            })*
        }
        mod s3 {
            $(#[test]
            #[ignore = "needs MinIO: run `cargo xtask servers`"]
            fn $test() -> super::Result<()> {
                super::$test(&super::remote_folder("RESLICE_TEST_S3"))
            })*
        }
        mod gcs {
            $(#[test]
            #[ignore = "needs MinIO: run `cargo xtask servers`"]
            fn $test() -> super::Result<()> {
                super::$test(&super::remote_folder("RESLICE_TEST_GCS"))
            })*
        }
        mod azure {
            $(#[test]
            #[ignore = "needs Azurite: run `cargo xtask servers`"]
            fn $test() -> super::Result<()> {
                super::$test(&super::remote_folder("RESLICE_TEST_AZURE"))
            })*
        }
        mod hdfs {
            $(#[test]
            #[ignore = "needs HDFS: run `cargo xtask servers`"]
            fn $test() -> super::Result<()> {
                super::$test(&super::remote_folder("RESLICE_TEST_HDFS"))
            })*
        }
    };
}

suite![
    files_and_folders_are_found,
    any_range_of_a_large_file_is_read,
    a_long_listing_is_whole,
    a_replaced_file_has_changed,
    nothing_shows_before_the_commit_or_after_a_drop,
    an_existing_target_needs_force,
    force_removes_the_old_checkpoint_and_nothing_else,
    force_replaces_large_files,
    a_file_and_a_folder_never_replace_each_other,
    paths_that_leave_the_target_are_refused,
    an_unfinished_output_is_not_committed,
    workers_add_to_a_shared_folder,
    the_second_of_two_runs_is_refused_or_replaces_all,
];

fn remote_folder(variable: &str) -> Location {
    let url = std::env::var(variable).expect("the server is missing: run `cargo xtask servers`");
    let setting = |name| std::env::var(name).unwrap_or_default();
    for (endpoint, key) in [
        ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID"),
        ("AZURE_STORAGE_ENDPOINT", "AZURE_STORAGE_ACCOUNT_KEY"),
        ("GOOGLE_BASE_URL", "GOOGLE_SERVICE_ACCOUNT_KEY"),
    ] {
        assert!(setting(endpoint).starts_with("http://127.0.0.1:") && !setting(key).is_empty());
    }
    Location::parse(format!("{url}/stores/{:x}", fastrand::u64(..))).expect("a URL")
}

fn stage(
    target: &Location,
    layout: Layout,
    force: bool,
    files: &[(&str, impl AsRef<[u8]>)],
) -> Result<Staging> {
    let sizes: Vec<_> = files
        .iter()
        .map(|(path, bytes)| (path.to_string(), bytes.as_ref().len() as u64))
        .collect();
    let is_replaceable = |path: &str| path.ends_with(".bin") || path == "index";
    let staging = Staging::begin(
        target,
        layout,
        &sizes,
        StagingOptions {
            force,
            sync: true,
            is_replaceable,
        },
    )?;
    for (path, bytes) in files {
        const BLOCK: usize = 3_000_001;
        let sink = staging.create(path, bytes.as_ref().len() as u64)?;
        let mut blocks: Vec<_> = bytes.as_ref().chunks(BLOCK).enumerate().collect();
        if !staging.in_order() {
            blocks.reverse();
        }
        blocks
            .into_iter()
            .try_for_each(|(index, block)| sink.write_at((index * BLOCK) as u64, block))?;
        sink.finish()?;
    }
    Ok(staging)
}

fn write(
    target: &Location,
    layout: Layout,
    force: bool,
    files: &[(&str, impl AsRef<[u8]>)],
) -> Result<()> {
    stage(target, layout, force, files)?.commit(&["index"])
}

/// Also fails if a work folder is left at the top of `folder`.
#[track_caller]
fn assert_holds(folder: &Location, expected: &[(&str, &str)]) {
    let read = |name: String| (name.clone(), folder.join(name).read_text().expect("read"));
    let found: BTreeMap<_, _> = folder
        .walk()
        .expect("walk")
        .into_iter()
        .map(|entry| read(entry.name))
        .collect();
    assert_eq!(
        found,
        expected
            .iter()
            .map(|(path, text)| (path.to_string(), text.to_string()))
            .collect()
    );
    assert_eq!(
        folder.store().list(folder.path()).expect("list").len(),
        folder.list().expect("list").len()
    );
}

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

fn files_and_folders_are_found(root: &Location) -> Result<()> {
    let files = [
        ("a.bin", "one"),
        ("a/empty", ""),
        ("a/b/epoch=1 é%20+#?.ckpt", "odd"),
    ];
    write(root, Layout::Folder, false, &files)?;
    assert_holds(root, &files);
    let listing: Vec<_> = root
        .list()?
        .into_iter()
        .map(|entry| (entry.name, entry.stat.is_folder))
        .collect();
    assert_eq!(listing, [("a".into(), true), ("a.bin".into(), false)]);
    assert!(root.join("a/b").is_folder()? && root.join("a/empty").is_file()?);
    assert!(
        root.join("a.bin")
            .stat()?
            .is_some_and(|stat| stat.len == 3 && stat.modified.is_some())
    );
    assert_eq!(
        root.join("a/../a.bin").canonical().to_string(),
        root.canonical().join("a.bin").to_string()
    );
    for absent in ["a.b", "none/none", "a.bin/under"] {
        assert_eq!(root.join(absent).stat()?, None, "{absent}");
    }
    assert!(matches!(
        root.join("none").open(),
        Err(Error::NotFound { .. })
    ));
    assert!(matches!(
        root.join("none").list(),
        Err(Error::NotFound { .. })
    ));
    assert!(root.join("a").open().is_err() && root.join("a.bin").list().is_err());
    Ok(())
}

fn any_range_of_a_large_file_is_read(root: &Location) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(2);
    // One is exactly a part of an upload, and the other has a short last part.
    for len in [5 << 20, (11 << 20) + 17] {
        let file = root.join(format!("deep/er/{len}"));
        let bytes = noise(len);
        write(&file, Layout::File, false, &[("", &bytes)])?;
        let span = file.open()?;
        assert!(span.read_all()? == bytes);
        for _ in 0..40 {
            let count = random.usize(..2 << 20) >> random.u32(..20);
            let start = random.usize(..=len - count);
            assert!(
                span.slice(start as u64, count as u64)?.read_all()? == bytes[start..start + count]
            );
        }
        assert!(matches!(
            span.source().read_at(len as u64 - 1, &mut [0; 2]),
            Err(Error::Short { .. })
        ));
        span.source().check_unchanged()?;
    }
    Ok(())
}

fn a_long_listing_is_whole(root: &Location) -> Result<()> {
    // S3 and HDFS give 1000 names a page.
    let names: Vec<_> = (0..1010).map(|rank| format!("{rank:04}.bin")).collect();
    write(
        root,
        Layout::Folder,
        false,
        &names
            .iter()
            .map(|name| (name.as_str(), ""))
            .collect::<Vec<_>>(),
    )?;
    assert_eq!(
        root.list()?
            .into_iter()
            .map(|entry| entry.name)
            .collect::<Vec<_>>(),
        names
    );
    Ok(())
}

fn a_replaced_file_has_changed(root: &Location) -> Result<()> {
    let file = root.join("a.bin");
    write(&file, Layout::File, false, &[("", vec![1; 300_000])])?;
    let span = file.open()?;
    write(&file, Layout::File, true, &[("", vec![2; 300_000])])?;
    match span.read_all() {
        Ok(bytes) => assert!(bytes == vec![1; 300_000], "it read the other file"),
        Err(error) => assert!(matches!(error, Error::Changed { .. }), "{error}"),
    }
    assert!(matches!(
        span.source().check_unchanged(),
        Err(Error::Changed { .. })
    ));
    Ok(())
}

fn nothing_shows_before_the_commit_or_after_a_drop(root: &Location) -> Result<()> {
    write(root, Layout::Folder, false, &[("notes", "mine")])?;
    for (layout, path) in [
        (Layout::File, ""),
        (Layout::Folder, "x/a.bin"),
        (Layout::SharedFolder, "x/a.bin"),
    ] {
        let staging = stage(
            &root.join("new/out"),
            layout,
            false,
            &[(path, noise(2 << 20))],
        )?;
        assert_holds(root, &[("notes", "mine")]);
        drop(staging);
        assert_eq!(root.join("new").stat()?, None);
    }
    Ok(())
}

fn an_existing_target_needs_force(root: &Location) -> Result<()> {
    write(root, Layout::Folder, false, &[("a.bin", "old")])?;
    let file = root.join("a.bin");
    for (target, layout, path) in [
        (root, Layout::Folder, "b.bin"),
        (root, Layout::SharedFolder, "a.bin"),
        (&file, Layout::File, ""),
    ] {
        assert!(
            matches!(
                stage(target, layout, false, &[(path, "new")]),
                Err(Error::Exists { .. })
            ),
            "{layout:?}"
        );
    }
    assert_holds(root, &[("a.bin", "old")]);
    write(&file, Layout::File, true, &[("", "new")])?;
    assert_holds(root, &[("a.bin", "new")]);
    Ok(())
}

fn force_removes_the_old_checkpoint_and_nothing_else(root: &Location) -> Result<()> {
    let out = root.join("out");
    write(&out, Layout::Folder, false, &[("gone.bin", "old")])?;
    let old = [
        ("a.bin", "old"),
        ("index", "old"),
        ("stale/b.bin", "old"),
        ("logs/c.bin", "old"),
        ("config", "old"),
    ];
    write(&out, Layout::Folder, true, &old)?;
    assert_holds(&out, &old);
    write(
        &out,
        Layout::SharedFolder,
        false,
        &[("notes", "mine"), ("logs/run", "mine")],
    )?;
    let staging = stage(
        &out,
        Layout::Folder,
        true,
        &[("a.bin", "new"), ("config", "new")],
    )?;
    write(&out.join("late"), Layout::File, false, &[("", "mine")])?;
    staging.commit(&[])?;
    assert_holds(
        &out,
        &[
            ("a.bin", "new"),
            ("config", "new"),
            ("notes", "mine"),
            ("logs/run", "mine"),
            ("late", "mine"),
        ],
    );
    assert_eq!(out.join("stale").stat()?, None);
    assert_eq!(root.store().list(root.path())?.len(), 1);
    Ok(())
}

/// On Azure, deleting the old file would delete the new one's parts too.
fn force_replaces_large_files(root: &Location) -> Result<()> {
    let [old, new, newer] = ["o", "n", "r"].map(|letter| letter.repeat(2 << 20));
    write(
        root,
        Layout::Folder,
        false,
        &[("a.bin", &old), ("index", &old)],
    )?;
    let staging = stage(
        root,
        Layout::Folder,
        true,
        &[("a.bin", &new), ("index", &new)],
    )?;
    assert_holds(root, &[("a.bin", &old), ("index", &old)]);
    staging.commit(&["index"])?;
    write(&root.join("a.bin"), Layout::File, true, &[("", &newer)])?;
    assert_holds(root, &[("a.bin", &newer), ("index", &new)]);
    Ok(())
}

fn a_file_and_a_folder_never_replace_each_other(root: &Location) -> Result<()> {
    let files = [("notes", "mine"), ("logs/run", "mine")];
    write(root, Layout::Folder, false, &files)?;
    let cases = [
        ("logs", Layout::File, ""),
        ("notes", Layout::Folder, "a.bin"),
        ("notes", Layout::SharedFolder, "a.bin"),
        ("", Layout::Folder, "logs"),
        ("", Layout::Folder, "notes/a.bin"),
    ];
    for (target, layout, path) in cases {
        let error = stage(&root.join(target), layout, true, &[(path, "new")])
            .err()
            .expect("a refusal");
        assert!(error.to_string().contains("but the output is a"), "{error}");
    }
    assert_holds(root, &files);
    Ok(())
}

fn paths_that_leave_the_target_are_refused(root: &Location) -> Result<()> {
    for path in ["../a", "a/../../b", "/a", "a//b", "", "a\0"] {
        assert!(
            matches!(
                stage(root, Layout::Folder, true, &[(path, "")]),
                Err(Error::Escapes { .. })
            ),
            "{path}"
        );
    }
    assert!(stage(root, Layout::Folder, true, &[("a", ""), ("a", "")]).is_err());
    assert!(stage(root, Layout::Folder, true, &[("a", ""), ("a/b", "")]).is_err());
    Ok(())
}

fn an_unfinished_output_is_not_committed(root: &Location) -> Result<()> {
    let out = root.join("out");
    let options = StagingOptions {
        force: false,
        sync: false,
        is_replaceable: |_| false,
    };
    let staging = Staging::begin(&out, Layout::File, &[(String::new(), 4)], options)?;
    staging.create("", 4)?.write_at(0, b"ab")?;
    assert!(staging.commit(&[]).is_err());
    assert_eq!(out.stat()?, None);
    Ok(())
}

fn workers_add_to_a_shared_folder(root: &Location) -> Result<()> {
    let out = root.join("out");
    let files = [
        ("r/0.bin", "0"),
        ("r/1.bin", "1"),
        ("r/2.bin", "2"),
        ("index", "all"),
    ];
    let stagings = std::thread::scope(|scope| {
        let out = &out;
        let index = files[3];
        let begin =
            |file| scope.spawn(move || stage(out, Layout::SharedFolder, false, &[file, index]));
        [files[0], files[1], files[2]]
            .map(begin)
            .map(|worker| worker.join().expect("no panic"))
    });
    stagings
        .into_iter()
        .try_for_each(|staging| staging?.commit(&["index"]))?;
    assert_holds(&out, &files);
    Ok(())
}

fn the_second_of_two_runs_is_refused_or_replaces_all(root: &Location) -> Result<()> {
    let out = root.join("out");
    let first = [("a.bin", "1"), ("b.bin", "1")];
    let last = [("a.bin", "3"), ("c.bin", "3")];
    let winner = stage(&out, Layout::Folder, false, &first)?;
    let loser = stage(&out, Layout::Folder, false, &[("a.bin", "2")])?;
    let forced = stage(&out, Layout::Folder, true, &last)?;
    winner.commit(&[])?;
    assert!(matches!(loser.commit(&[]), Err(Error::Exists { .. })));
    assert_holds(&out, &first);
    forced.commit(&[])?;
    assert_holds(&out, &last);
    Ok(())
}

#[test]
#[ignore = "needs MinIO and Azurite: run `cargo xtask servers`"]
fn a_marker_does_not_replace_one_that_came_after_the_last_look() -> Result<()> {
    for variable in ["RESLICE_TEST_S3", "RESLICE_TEST_AZURE"] {
        let marker = remote_folder(variable).join("latest");
        let Some(Writer::Objects(objects)) = marker.store().writer() else {
            panic!("{marker} is no object");
        };
        let upload = |text: &[u8]| {
            let upload = objects.upload(marker.path(), 1, Existing::Keep)?;
            upload.write_at(0, text)?;
            upload.finish().map(|()| upload)
        };
        let first = upload(b"1")?;
        let second = upload(b"2")?;
        first.publish()?;
        assert!(matches!(second.publish(), Err(Error::Exists { .. })));
        // The request is made again when its answer is lost.
        first.publish()?;
        assert_eq!(marker.read_text()?, "1");
    }
    Ok(())
}
