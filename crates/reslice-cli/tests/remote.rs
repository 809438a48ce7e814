//! The command line on MinIO, Azurite and HDFS, which `cargo xtask servers` starts.

mod support;

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::{fs, thread};

use reslice_store::{Destination, Layout, Location, Staging, StagingOptions};
use socket2::{Domain, Socket, Type};
use support::{HANG, Outcome, Scratch, corpus, outcome};

const ZERO: &str = "zero/stage3-bf16-w4";

type Files = BTreeMap<String, Vec<u8>>;

fn variable(name: &str) -> String {
    std::env::var(name).expect("the servers are missing: run `cargo xtask servers`")
}

/// A new folder in the store that `RESLICE_TEST_{store}` names.
fn folder_in(store: &str) -> Location {
    for (endpoint, key) in [
        ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID"),
        ("AZURE_STORAGE_ENDPOINT", "AZURE_STORAGE_ACCOUNT_KEY"),
        ("GOOGLE_BASE_URL", "GOOGLE_SERVICE_ACCOUNT_KEY"),
    ] {
        assert!(variable(endpoint).starts_with("http://127.0.0.1:") && !variable(key).is_empty());
    }
    Location::parse(format!(
        "{}/cli/{:x}",
        variable(&format!("RESLICE_TEST_{store}")),
        fastrand::u64(..)
    ))
    .expect("a URL")
}

fn files_of(folder: &Location) -> Files {
    let read = |name: String| {
        (
            name.clone(),
            folder
                .join(name)
                .open()
                .and_then(|file| file.read_all())
                .expect("read"),
        )
    };
    folder
        .walk()
        .expect("walk")
        .into_iter()
        .map(|entry| read(entry.name))
        .collect()
}

fn local_files(path: PathBuf) -> Files {
    files_of(&Location::local(path))
}

fn upload(files: &Files, folder: &Location) -> reslice_store::Result<()> {
    let sizes: Vec<_> = files
        .iter()
        .map(|(name, bytes)| (name.clone(), bytes.len() as u64))
        .collect();
    let options = StagingOptions {
        force: true,
        sync: false,
        is_replaceable: |_| false,
    };
    let staging = Staging::begin(folder, Layout::SharedFolder, &sizes, options)?;
    for (name, bytes) in files {
        let sink = staging.create(name, bytes.len() as u64)?;
        sink.write_at(0, bytes)?;
        sink.finish()?;
    }
    staging.commit(&[])
}

/// A scratch copy of `case`, and a remote folder with its `input`.
fn uploaded(case: &str, store: &str) -> (Scratch, Location) {
    let scratch = Scratch::of(case);
    let remote = folder_in(store);
    upload(&local_files(scratch.path("input")), &remote.join("input")).expect("upload");
    (scratch, remote)
}

fn sorted_children(folder: &Path) -> Vec<String> {
    let entries = Location::local(folder).list().expect("list").into_iter();
    entries
        .filter(|entry| entry.stat.is_folder)
        .map(|entry| entry.name)
        .collect()
}

/// The first call of `command` in the case's checks that takes its input to an output and succeeds.
fn first_call(case: &str, command: &str) -> Option<Vec<String>> {
    let description: serde_json::Value =
        serde_json::from_slice(&fs::read(corpus(case).join("case.json")).ok()?).ok()?;
    let is_plain = |check: &&serde_json::Value| {
        check["tensors"].is_object() && corpus(case).join("input").is_dir()
    };
    let calls = description["checks"]
        .as_array()?
        .iter()
        .filter(is_plain)
        .flat_map(|check| [&check["first"][0], &check["args"]]);
    let mut calls =
        calls.filter_map(|call| serde_json::from_value::<Vec<String>>(call.clone()).ok());
    calls.find(|call| {
        matches!(&call[..], [first, source, target, ..] if first == command && source.starts_with("input") && target.starts_with("out/"))
            && outcome(&mut Scratch::of(case).command(call)).status == Some(0)
    })
}

fn assert_same_as_locally(case: &str, call: &[String], store: &str) {
    let (scratch, remote) = uploaded(case, store);
    let place = |word: &String| {
        let is_path = matches!(word.split('/').next(), Some("input" | "out"));
        if is_path {
            remote.join(word).to_string()
        } else {
            word.clone()
        }
    };
    let mut command = scratch.command(call.iter().map(place));
    let result = outcome(command.env("AWS_ENDPOINT_URL", variable("RESLICE_TEST_FLAKY_ENDPOINT")));
    assert_eq!(result.status, Some(0), "{case} {call:?}: {}", result.stderr);
    outcome(&mut scratch.command(call));
    assert!(
        files_of(&remote.join("out")) == local_files(scratch.path("out")),
        "{case} {call:?}"
    );
}

#[test]
#[ignore = "needs MinIO: run `cargo xtask servers`"]
fn each_family_converts_from_and_to_s3_over_a_link_that_drops_requests() {
    let mut converted = Vec::new();
    for family in sorted_children(&corpus("")) {
        let cases: Vec<_> = sorted_children(&corpus(&family))
            .iter()
            .map(|case| format!("{family}/{case}"))
            .collect();
        for command in ["convert", "reshard"] {
            // The choice among saves can rest on times of change, which an upload does not keep.
            let calls = cases
                .iter()
                .filter(|case| !case.contains("mtime"))
                .filter_map(|case| Some((case, first_call(case, command)?)));
            for (case, call) in calls.take(3) {
                assert_same_as_locally(case, &call, "S3");
                converted.push(family.clone());
            }
        }
    }
    for family in [
        "colossalai",
        "dcp",
        "fsdp",
        "hf",
        "megatron",
        "mindspore",
        "torch",
        "zero",
    ] {
        assert!(
            converted.iter().any(|name| name == family),
            "no case of {family} among {converted:?}"
        );
    }
}

#[test]
#[ignore = "needs HDFS: run `cargo xtask servers`"]
fn a_run_on_hdfs_is_found_converted_and_resharded() {
    let (scratch, remote) = uploaded(ZERO, "HDFS");
    let mut files = local_files(scratch.path("input"));
    files.retain(|name, _| name.contains("pp_rank_0"));
    let unfinished = files
        .into_iter()
        .map(|(name, bytes)| (name.replace("step2", "step10"), bytes))
        .collect();
    upload(&unfinished, &remote.join("input")).unwrap();
    remote.join("input/latest").remove_file().unwrap();
    assert_eq!(
        scratch.ok(&format!("latest {remote}/input")).stdout.trim(),
        format!("{remote}/input/global_step2")
    );
    let on_default = format!("hdfs://{}/input", remote.path().display());
    assert_eq!(
        scratch
            .ok(&format!("latest {on_default} --print step"))
            .stdout
            .trim(),
        "2"
    );
    for command in ["convert", "reshard"] {
        assert_same_as_locally(ZERO, &first_call(ZERO, command).unwrap(), "HDFS");
    }
}

#[test]
#[ignore = "needs the servers: run `cargo xtask servers`"]
fn parts_add_up_and_a_job_that_was_cut_off_is_taken_up() {
    for store in ["S3", "AZURE", "HDFS"] {
        let (scratch, remote) = uploaded(ZERO, store);
        scratch.ok("reshard input out --world-size 3");
        let expected = local_files(scratch.path("out"));
        let job = |target: &str, flags: &str| {
            scratch.ok(&format!(
                "reshard {remote}/input {remote}/{target} --step 2 --world-size 3 {flags}"
            ))
        };

        thread::scope(|scope| {
            ["--part 0/3", "--part 1/3", "--part 2/3"]
                .map(|part| scope.spawn(move || job("parts", part)))
                .len()
        });
        assert!(files_of(&remote.join("parts")) == expected, "{store}");

        job("resumed", "--part 0/2");
        let before = remote.join("resumed").walk().unwrap();
        assert!(
            !before.is_empty() && before.iter().all(|file| file.name != "latest"),
            "{store}"
        );
        job("resumed", "--skip-existing");
        let after = remote.join("resumed").walk().unwrap();
        assert!(
            before.iter().all(|file| after.contains(file))
                && files_of(&remote.join("resumed")) == expected,
            "{store}"
        );
    }
}

/// An address that passes all on to the server whose URL is in the variable `server`, but holds back requests that have
/// `trigger` in them. Each goes on when the sender that comes through the channel is dropped.
fn gate(server: &str, trigger: &'static str) -> (SocketAddr, mpsc::Receiver<mpsc::Sender<()>>) {
    let listener = TcpListener::bind("127.0.0.1:0").expect("listen");
    let (reached, receiver) = mpsc::channel();
    let address = listener.local_addr().expect("an address");
    let server: SocketAddr = variable(server)
        .rsplit('/')
        .next()
        .and_then(|host| host.parse().ok())
        .expect("a URL");
    thread::spawn(move || -> std::io::Result<()> {
        loop {
            let (mut client, _) = listener.accept()?;
            let mut server = TcpStream::connect(server)?;
            let mut from_server = server.try_clone()?;
            let mut to_client = client.try_clone()?;
            let reached = reached.clone();
            thread::spawn(move || std::io::copy(&mut from_server, &mut to_client));
            thread::spawn(move || {
                let mut buffer = vec![0; 1 << 16];
                while let Ok(len @ 1..) = client.read(&mut buffer) {
                    if String::from_utf8_lossy(&buffer[..len.min(2000)]).contains(trigger) {
                        let (go_on, wait) = mpsc::channel();
                        drop(reached.send(go_on));
                        let _ = wait.recv();
                    }
                    server.write_all(&buffer[..len])?;
                }
                server.shutdown(Shutdown::Both)
            });
        }
    });
    (address, receiver)
}

/// Runs `line`, and calls `meanwhile` with its process's number when it makes a request that has `trigger` in it.
fn run_with_pause(
    scratch: &Scratch,
    line: &str,
    trigger: &'static str,
    meanwhile: impl FnOnce(u32),
) -> (Option<i32>, String) {
    let (address, reached) = gate("AWS_ENDPOINT_URL", trigger);
    let endpoint = format!("http://{address}");
    let mut command = scratch.command(line.split(' '));
    let job = command
        .env("AWS_ENDPOINT_URL", endpoint)
        .stderr(std::process::Stdio::piped())
        .spawn()
        .expect("run");
    let go_on = reached.recv_timeout(HANG).expect("the request never came");
    meanwhile(job.id());
    drop((reached, go_on));
    let output = job.wait_with_output().expect("wait");
    (
        output.status.code(),
        String::from_utf8_lossy(&output.stderr).into_owned(),
    )
}

fn write_large(scratch: &Scratch, value: f32) {
    scratch.write_tensors(
        "input/large.safetensors",
        &[("w", &[4 << 20], &vec![value; 4 << 20])],
    );
}

#[test]
#[ignore = "needs MinIO: run `cargo xtask servers`"]
fn an_object_that_changes_midway_is_an_error() {
    let scratch = Scratch::empty();
    let remote = folder_in("S3");
    let put = |value| {
        write_large(&scratch, value);
        upload(&local_files(scratch.path("input")), &remote).unwrap();
    };
    put(1.0);
    let line = format!("convert {remote}/large.safetensors out.safetensors");
    let (status, said) = run_with_pause(&scratch, &line, "if-match", |_| put(2.0));
    assert!(
        status == Some(2) && said.contains(&format!("{remote}/large.safetensors changed")),
        "{said}"
    );
    assert_eq!(scratch.snapshot("").len(), 1);
}

#[test]
#[ignore = "needs MinIO: run `cargo xtask servers`"]
fn an_interrupted_upload_is_aborted() {
    use sha2::{Digest, Sha256};

    let scratch = Scratch::empty();
    let target = folder_in("S3").join("out.safetensors");
    write_large(&scratch, 1.0);
    // MinIO keeps an object's unfinished uploads under the hash of its name.
    let hash = Sha256::digest(target.to_string().trim_start_matches("s3://"));
    let folder = Path::new(&variable("RESLICE_TEST_S3_UPLOADS")).join(
        hash.iter()
            .map(|byte| format!("{byte:02x}"))
            .collect::<String>(),
    );
    let uploads = || fs::read_dir(&folder).map_or(0, Iterator::count);
    let line = format!("convert input/large.safetensors {target} --reads 1 --threads 1");
    let (status, said) = run_with_pause(&scratch, &line, "partNumber=1&", |process| {
        assert_eq!(uploads(), 1);
        // SAFETY: it takes no pointer, and the number is that of a child that has not been waited for.
        unsafe { libc::kill(process as libc::pid_t, libc::SIGTERM) };
    });
    assert_eq!(
        (status, uploads(), target.stat().unwrap()),
        (Some(128 + libc::SIGTERM), 0, None),
        "{said}"
    );
}

/// An address that refuses connections while the socket lives. A port that was merely freed could go to anyone.
fn closed_address() -> (Socket, SocketAddr) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).expect("a socket");
    socket
        .bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())
        .expect("bind");
    let address = socket
        .local_addr()
        .ok()
        .and_then(|address| address.as_socket())
        .expect("an address");
    (socket, address)
}

#[test]
#[ignore = "needs the servers: run `cargo xtask servers`"]
fn a_wrong_key_an_absent_bucket_and_an_unreachable_server_each_get_one_line() {
    let scratch = Scratch::of(ZERO);
    let url = folder_in("S3").to_string();
    let (_held, closed) = closed_address();
    let closed_endpoint = format!("http://{closed}");
    let azure = folder_in("AZURE").to_string();
    let gcs = folder_in("GCS").to_string();
    let closed_hdfs = format!("hdfs://{closed}/run");
    let cases = [
        (
            url.as_str(),
            Some(("AWS_ACCESS_KEY_ID", "a-mistaken-key")),
            "the access key is unknown",
        ),
        (
            &url,
            Some(("AWS_SECRET_ACCESS_KEY", "a-mistaken-secret")),
            "the secret key is wrong",
        ),
        ("s3://absent/run", None, "the bucket absent does not exist"),
        (
            &url,
            Some(("AWS_ENDPOINT_URL", &closed_endpoint)),
            "Connection refused",
        ),
        (&closed_hdfs, None, "Connection refused"),
        (
            "az://absent/run",
            None,
            "the container absent does not exist",
        ),
        (
            &azure,
            Some(("AZURE_STORAGE_ACCOUNT_KEY", "aMistakenKey")),
            "does not accept the key",
        ),
        (
            &azure,
            Some(("AZURE_STORAGE_ACCOUNT_NAME", "")),
            "set AZURE_STORAGE_ACCOUNT_NAME",
        ),
        (
            &azure,
            Some(("AZURE_STORAGE_TOKEN", "a-mistaken\r")),
            "odd character",
        ),
        (
            &azure,
            Some(("AZURE_STORAGE_ENDPOINT", &closed_endpoint)),
            "Connection refused",
        ),
        (
            &gcs,
            Some(("GOOGLE_BASE_URL", &closed_endpoint)),
            "Connection refused",
        ),
        (
            &gcs,
            Some(("GOOGLE_SERVICE_ACCOUNT_KEY", "\"a-mistaken-key\" ")),
            "not valid",
        ),
    ];
    for (url, setting, cause) in cases {
        // `latest` must not take any of these for a run with no saves yet.
        for arguments in [
            &["inspect", url][..],
            &["latest", url],
            &["convert", "input", url, "--to", "torch"],
        ] {
            let Outcome { status, stderr, .. } =
                outcome(scratch.command(arguments).arg("-q").envs(setting));
            assert!(
                status == Some(2) && stderr.lines().count() == 1,
                "{arguments:?}: {status:?} {stderr}"
            );
            assert!(stderr.contains(url) && stderr.contains(cause), "{stderr}");
            assert!(
                !stderr.to_lowercase().contains("mistaken")
                    && !stderr.contains(&variable("AWS_SECRET_ACCESS_KEY"))
            );
        }
    }
}

#[test]
#[ignore = "needs the servers: run `cargo xtask servers`"]
fn a_run_on_azure_or_gcs_is_found_converted_and_resharded() {
    for store in ["AZURE", "GCS"] {
        let (scratch, remote) = uploaded(ZERO, store);
        let latest = scratch.ok(&format!("latest {remote}/input")).stdout;
        assert_eq!(latest.trim(), format!("{remote}/input/global_step2"));
        for command in ["convert", "reshard"] {
            assert_same_as_locally(ZERO, &first_call(ZERO, command).unwrap(), store);
        }
    }
}

#[test]
#[ignore = "needs Azurite: run `cargo xtask servers`"]
fn a_sas_token_works_and_is_never_shown() {
    let scratch = Scratch::empty();
    scratch.write_tensors("w.safetensors", &[("w", &[1 << 19], &vec![1.0; 1 << 19])]);
    let target = folder_in("AZURE").to_string();
    let convert = |token: &str, endpoint: &str| {
        let mut command = scratch.command(["convert", "w.safetensors", &target, "--force", "-vv"]);
        command
            .env_remove("AZURE_STORAGE_ACCOUNT_KEY")
            .env("AZURE_STORAGE_SAS_TOKEN", token)
            .env("AZURE_STORAGE_ENDPOINT", endpoint);
        let done = outcome(&mut command);
        assert!(!done.stderr.contains("sig="), "{}", done.stderr);
        done
    };
    let token = variable("RESLICE_TEST_AZURE_SAS");
    let endpoint = variable("AZURE_STORAGE_ENDPOINT");
    let (_held, closed) = closed_address();
    for (token, endpoint, status, words) in [
        (&token, &endpoint, 0, ""),
        // The second time there is an output to replace.
        (&token, &endpoint, 0, ""),
        (
            &token.replace("sig=", "sig=AAAA"),
            &endpoint,
            2,
            "does not accept the key or token",
        ),
        (&token, &format!("http://{closed}"), 2, "Connection refused"),
        (
            &token,
            &format!("{endpoint}?{token}"),
            2,
            "with no credentials",
        ),
    ] {
        let done = convert(token, endpoint);
        assert!(
            done.status == Some(status) && done.stderr.contains(words),
            "{}",
            done.stderr
        );
    }
    scratch.ok(&format!("diff w.safetensors {target}"));
}

#[test]
#[ignore = "needs the servers: run `cargo xtask servers`"]
fn hadoops_own_schemes_are_accepted() {
    let (scratch, remote) = uploaded(ZERO, "S3");
    let as_s3a = remote.to_string().replace("s3://", "s3a://");
    let step = scratch.ok(&format!("latest {as_s3a}/input --print step"));
    assert_eq!(step.stdout.trim(), "2");
    // The other spelling must not get a job past the guard of its source.
    let onto_itself = format!("reshard {remote}/input {as_s3a}/input --world-size 2 --force");
    scratch.exits(2, &onto_itself, &["source"]);

    let (scratch, remote) = uploaded(ZERO, "HDFS");
    let links = [
        ("link./runs", remote.to_string()),
        ("linkFallback", variable("RESLICE_TEST_HDFS")),
    ];
    let links = links.map(|(name, value)| {
        format!("<property><name>fs.viewfs.mounttable.lab.{name}</name><value>{value}</value></property>")
    });
    scratch.write(
        "conf/core-site.xml",
        format!("<configuration>{}</configuration>", links.concat()),
    );
    let mut convert = scratch.command([
        "convert",
        "viewfs://lab/runs/input",
        "viewfs://lab/runs/out.pt",
    ]);
    let done = outcome(convert.env("HADOOP_CONF_DIR", scratch.path("conf")));
    assert_eq!(done.status, Some(0), "{}", done.stderr);
    scratch.ok(&format!("diff input {remote}/out.pt"));
}

#[test]
#[ignore = "waits out time limits: run `cargo xtask servers`"]
fn a_name_node_that_refuses_is_told_from_one_that_is_silent() {
    let scratch = Scratch::empty();
    let (_held, closed) = closed_address();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let settings = [
        ("fs.defaultFS", format!("hdfs://{closed}")),
        ("dfs.ha.namenodes.pair", "a,b".into()),
        ("dfs.namenode.rpc-address.pair.a", closed.to_string()),
        ("dfs.namenode.rpc-address.pair.b", closed.to_string()),
    ];
    let settings = settings.map(|(name, value)| {
        format!("<property><name>{name}</name><value>{value}</value></property>")
    });
    scratch.write(
        "core-site.xml",
        format!("<configuration>{}</configuration>", settings.concat()),
    );
    let cases = [
        ("hdfs:///run".to_owned(), "Connection refused"),
        ("hdfs://pair/run".to_owned(), "Connection refused"),
        (
            format!("hdfs://{}/run", silent.local_addr().unwrap()),
            "no answer in 10 seconds",
        ),
    ];
    thread::scope(|scope| {
        for (url, cause) in &cases {
            let mut command = scratch.command(["latest", url, "-q"]);
            command.env("HADOOP_CONF_DIR", scratch.path(""));
            scope.spawn(move || {
                let Outcome { status, stderr, .. } = outcome(&mut command);
                assert!(
                    status == Some(2) && stderr.lines().count() == 1,
                    "{url}: {status:?} {stderr}"
                );
                assert!(stderr.contains(url) && stderr.contains(cause), "{stderr}");
            });
        }
    });
}

#[test]
#[ignore = "needs HDFS: run `cargo xtask servers`"]
fn a_slow_first_answer_from_a_live_name_node_is_waited_for() {
    let (scratch, remote) = uploaded(ZERO, "HDFS");
    // Each connection to a name node starts with this word.
    let (address, reached) = gate("RESLICE_TEST_HDFS", "hrpc");
    let line = format!(
        "latest hdfs://{address}{}/input --print step",
        remote.path().display()
    );
    thread::scope(|scope| {
        let job = scope.spawn(|| scratch.ok(&line));
        let held = [(); 2].map(|()| {
            reached
                .recv_timeout(HANG)
                .expect("the connection never came")
        });
        drop((reached, held));
        assert_eq!(job.join().unwrap().stdout.trim(), "2");
    });
}

#[test]
#[ignore = "needs HDFS: run `cargo xtask servers`"]
fn hdfs_heeds_the_clusters_umask_and_a_private_source() {
    use std::os::unix::fs::PermissionsExt;

    let scratch = Scratch::empty();
    let remote = folder_in("HDFS");
    let mode = |place: Location| {
        place
            .store()
            .permissions(place.path())
            .expect("stat")
            .expect("there")
            .mode
    };
    scratch.write_tensors("w.safetensors", &[("w", &[1], &[1.0])]);
    for (name, umask, source, expected) in [
        ("open", "022", 0o644, [0o755, 0o644]),
        ("masked", "027", 0o644, [0o750, 0o640]),
        ("own", "022", 0o600, [0o700, 0o600]),
    ] {
        let property = format!("<name>fs.permissions.umask-mode</name><value>{umask}</value>");
        scratch.write(
            "conf/core-site.xml",
            format!("<configuration><property>{property}</property></configuration>"),
        );
        for (path, mode) in [("", 0o755), ("w.safetensors", source)] {
            fs::set_permissions(scratch.path(path), fs::Permissions::from_mode(mode))
                .expect("chmod");
        }
        let target = remote.join(name);
        let mut convert = scratch.command(["convert", "w.safetensors", &target.to_string()]);
        let done = outcome(convert.env("HADOOP_CONF_DIR", scratch.path("conf")));
        assert_eq!(done.status, Some(0), "{}", done.stderr);
        assert_eq!(
            [mode(target.clone()), mode(target.join("model.safetensors"))],
            expected,
            "{name}"
        );
    }
    scratch.ok(&format!("convert {remote}/own back.pt"));
    assert_eq!(mode(Location::local(scratch.path("back.pt"))), 0o600);
    scratch.ok(&format!("convert {remote}/open {remote}/masked --force"));
    assert_eq!(mode(remote.join("masked/model.safetensors")), 0o640);
}

#[test]
#[ignore = "needs the servers: run `cargo xtask servers`"]
fn records_prove_whose_a_remote_file_is() {
    for store in ["S3", "AZURE", "HDFS"] {
        let scratch = Scratch::empty();
        let remote = folder_in(store);
        let save = |step: u8| {
            scratch.write_tensors(
                &format!("run/checkpoint-{step}/model.safetensors"),
                &[("w", &[1], &[step.into()])],
            )
        };
        let watch = format!("watch run {remote}/best --once");
        for step in [1, 2] {
            save(step);
            scratch.ok(&watch);
            scratch.ok(&format!("diff run {remote}/best"));
            fs::remove_dir_all(scratch.path("run")).unwrap();
        }

        // These follow each other within a second, which is all that S3's times can tell.
        save(3);
        save(4);
        scratch.ok(&format!("convert run/checkpoint-3 {remote}/best --force"));
        let job = format!("convert {remote}/best {remote}/m.pt --skip-existing -v");
        scratch.ok(&job);
        assert!(
            !scratch.ok(&job).stderr.contains("comparing every byte"),
            "{store}"
        );
        scratch.ok(&format!("convert run/checkpoint-4 {remote}/best --force"));
        scratch.exits(2, &job, &["not what this job writes"]);

        fs::remove_dir_all(scratch.path("run")).unwrap();
        save(5);
        scratch.exits(2, &watch, &["--force"]);
    }
}

#[test]
#[ignore = "needs the servers: run `cargo xtask servers`"]
fn prune_does_on_each_store_what_it_does_on_a_disk() {
    let without_markers = |mut files: Files| {
        files.retain(|name, _| !name.ends_with(".reslice-pruned.json"));
        files
    };
    for store in ["S3", "AZURE", "GCS", "HDFS"] {
        // One that is exported, one that is written again, and one that only loses a file.
        for case in [
            "trainers/openrlhf-sft",
            "trainers/nemo-unfinished",
            "hf/trainer",
        ] {
            let (scratch, remote) = uploaded(case, store);
            let run = remote.join("input");
            for flags in ["--strip-optimizer --yes", "--yes"] {
                let before = files_of(&run);
                scratch.ok(&format!("prune input --keep-last 1 {flags}"));
                let line = format!("prune {run} --keep-last 1 {flags}");
                scratch.ok(&line);
                let after = files_of(&run);
                assert!(after != before, "{line}");
                let expected = without_markers(local_files(scratch.path("input")));
                assert!(without_markers(after) == expected, "{line}");
                assert!(scratch.ok(&line).stdout.contains("nothing to prune"));
                let saves = scratch.ok(&format!("latest {run} --all")).stdout;
                assert_eq!(saves.contains("only its weights"), flags != "--yes");
            }
        }
    }
}
