//! Real signals, full disks, sources that change and rival runs: the target is the old or the new.

#![cfg(target_os = "linux")]

#[path = "interruptions/resume.rs"]
mod resume;

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

const RESLICE: &str = env!("CARGO_BIN_EXE_reslice");
const TENSOR_BYTES: usize = 24 << 20;
const OLD: &[u8] = b"an earlier output";

/// Where each kind of target keeps its weights.
const TARGETS: [(&str, &str); 2] = [
    ("out.safetensors", "out.safetensors"),
    ("out", "out/model.safetensors"),
];

/// A folder with the sources `large` and `small`, and an earlier output.
struct Scene {
    folder: tempfile::TempDir,
    target: &'static str,
    weights: PathBuf,
}

impl Scene {
    fn new((target, weights): (&'static str, &str)) -> Self {
        let folder = tempfile::tempdir().expect("a folder");
        for (name, len) in [("large", TENSOR_BYTES), ("small", 64)] {
            let header = format!(
                r#"{{"w":{{"dtype":"F32","shape":[{}],"data_offsets":[0,{len}]}}}}"#,
                len / 4
            );
            let bytes = [
                &(header.len() as u64).to_le_bytes()[..],
                header.as_bytes(),
                &vec![0x40; len],
            ]
            .concat();
            fs::write(folder.path().join(format!("{name}.safetensors")), bytes).expect("write");
        }
        let weights = folder.path().join(weights);
        fs::create_dir_all(weights.parent().expect("a parent"))
            .and_then(|()| fs::write(&weights, OLD))
            .expect("write");
        Self {
            folder,
            target,
            weights,
        }
    }

    fn spawn(&self, source: &str, flags: &[&str]) -> Child {
        let mut command = Command::new(RESLICE);
        command.args([
            "convert",
            &format!("{source}.safetensors"),
            self.target,
            "--force",
            "--dtype=bf16",
            "--threads=1",
        ]);
        command
            .args(flags)
            .current_dir(&self.folder)
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .expect("run")
    }

    /// A scene, and a job in it that is stopped before it has written half of its output.
    fn midway(target: (&'static str, &str), flags: &[&str]) -> (Self, Child) {
        for _ in 0..50 {
            let scene = Self::new(target);
            let mut job = scene.spawn("large", flags);
            while !scene.has_written(1000) && job.try_wait().expect("wait").is_none() {
                std::thread::sleep(std::time::Duration::from_micros(200));
            }
            if job.try_wait().expect("wait").is_none() {
                stop(&job);
                if scene.has_written(1000) && !scene.has_written(TENSOR_BYTES as u64 / 4) {
                    return (scene, job);
                }
            }
            let _ = job.kill().and_then(|()| job.wait());
        }
        panic!("no job was caught midway");
    }

    fn work_folders(&self) -> Vec<PathBuf> {
        let paths = fs::read_dir(&self.folder)
            .expect("list")
            .flatten()
            .map(|entry| entry.path());
        paths
            .filter(|path| {
                path.extension()
                    .is_some_and(|extension| extension == "partial")
            })
            .collect()
    }

    fn has_written(&self, offset: u64) -> bool {
        let staged = self
            .work_folders()
            .into_iter()
            .flat_map(|work| [work.join("new"), work.join("new/model.safetensors")]);
        let mut byte = [0];
        staged
            .flat_map(File::open)
            .any(|file| file.read_exact_at(&mut byte, offset).is_ok() && byte != [0])
    }

    #[track_caller]
    fn assert_old(&self) {
        assert!(fs::read(&self.weights).expect("read") == OLD && self.work_folders().is_empty());
    }

    /// The output of a source whose tensor has `len` bytes.
    #[track_caller]
    fn assert_new(&self, len: usize) {
        let bytes = fs::read(&self.weights).expect("read");
        let header_len = u64::from_le_bytes(*bytes.first_chunk().expect("a header")) as usize;
        assert!(bytes[8 + header_len..] == vec![0x40; len / 2]);
    }
}

fn send(job: &Child, signal: libc::c_int) {
    // SAFETY: it takes no pointer, and the child has not been waited for, so the number is still its own.
    assert_eq!(unsafe { libc::kill(job.id() as libc::pid_t, signal) }, 0);
}

fn stop(job: &Child) {
    send(job, libc::SIGSTOP);
    // SAFETY: all zeros is a valid `siginfo_t`, and WNOWAIT leaves the child for `Child` to wait for.
    unsafe {
        libc::waitid(
            libc::P_PID,
            job.id(),
            &mut std::mem::zeroed(),
            libc::WSTOPPED | libc::WEXITED | libc::WNOWAIT,
        )
    };
}

/// Lets the job run to its end, and returns its exit code and what it said.
fn finish(job: Child) -> (Option<i32>, String) {
    send(&job, libc::SIGCONT);
    let output = job.wait_with_output().expect("wait");
    (
        output.status.code(),
        String::from_utf8_lossy(&output.stderr).into_owned(),
    )
}

#[test]
fn sigint_and_sigterm_leave_nothing() {
    for (target, signal) in TARGETS
        .into_iter()
        .flat_map(|target| [(target, libc::SIGINT), (target, libc::SIGTERM)])
    {
        let (scene, job) = Scene::midway(target, &[]);
        send(&job, signal);
        assert_ne!(finish(job).0, Some(0));
        scene.assert_old();
    }
}

#[test]
fn what_sigkill_leaves_is_no_save_and_the_next_run_clears_it() {
    for target in TARGETS {
        let (scene, job) = Scene::midway(target, &[]);
        send(&job, libc::SIGKILL);
        assert_eq!(finish(job).0, None);
        assert_eq!(fs::read(&scene.weights).unwrap(), OLD);
        let [left] = scene.work_folders().try_into().unwrap();

        let root = tempfile::tempdir().unwrap();
        let moved = root.path().join(left.file_name().unwrap());
        fs::rename(&left, &moved).unwrap();
        assert_eq!(
            Command::new(RESLICE)
                .arg("latest")
                .arg(root.path())
                .output()
                .unwrap()
                .status
                .code(),
            Some(1)
        );
        fs::rename(&moved, &left).unwrap();

        assert_eq!(finish(scene.spawn("small", &[])).0, Some(0));
        scene.assert_new(64);
        assert!(scene.work_folders().is_empty());
    }
}

#[test]
fn a_source_that_is_cut_or_overwritten_midway_is_an_error() {
    let changes: [fn(&File) -> std::io::Result<()>; 2] = [
        |file| file.set_len(200),
        |file| file.write_all_at(b"x", 200),
    ];
    for (flags, change) in [&[][..], &["--no-mmap"]]
        .into_iter()
        .flat_map(|flags| changes.map(|change| (flags, change)))
    {
        let (scene, job) = Scene::midway(TARGETS[0], flags);
        change(
            &File::options()
                .write(true)
                .open(scene.folder.path().join("large.safetensors"))
                .unwrap(),
        )
        .unwrap();
        let (code, said) = finish(job);
        assert!(
            code == Some(2) && said.contains("large.safetensors changed"),
            "{flags:?}: {code:?} {said}"
        );
        scene.assert_old();
    }
}

#[test]
fn a_source_that_is_deleted_midway_is_still_read_whole() {
    for flags in [&[][..], &["--no-mmap"]] {
        let (scene, job) = Scene::midway(TARGETS[0], flags);
        fs::remove_file(scene.folder.path().join("large.safetensors")).unwrap();
        assert_eq!(finish(job).0, Some(0));
        scene.assert_new(TENSOR_BYTES);
    }
}

#[test]
fn two_runs_with_one_target_each_leave_a_whole_result() {
    for target in TARGETS {
        let (scene, first) = Scene::midway(target, &[]);
        assert_eq!(finish(scene.spawn("small", &[])).0, Some(0));
        scene.assert_new(64);
        assert_eq!(finish(first).0, Some(0));
        scene.assert_new(TENSOR_BYTES);
        assert!(scene.work_folders().is_empty());
    }
}

/// Runs `script` in `sh` with `reslice` as `$0`, and returns all that it printed.
fn run_script(mut sh: Command, folder: &Path, script: &str) -> String {
    let output = sh
        .args(["-c", script, RESLICE])
        .current_dir(folder)
        .output()
        .expect("run");
    String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned()
}

/// A shell that is root in a namespace of its own, so that it may mount and nobody else sees its mounts.
fn sh_with_private_mounts() -> Command {
    // SAFETY: these calls take no arguments and cannot fail.
    let (user, group) = unsafe { (libc::geteuid(), libc::getegid()) };
    let settings = [
        ("/proc/self/setgroups", "deny".to_owned()),
        ("/proc/self/uid_map", format!("0 {user} 1")),
        ("/proc/self/gid_map", format!("0 {group} 1")),
    ];
    let mut sh = Command::new("sh");
    // SAFETY: between fork and exec this only makes system calls. Paths this short need no allocation.
    unsafe {
        sh.pre_exec(move || {
            if libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNS) != 0 {
                return Err(std::io::Error::last_os_error());
            }
            settings
                .iter()
                .try_for_each(|(file, text)| fs::write(file, text))
        })
    };
    sh
}

#[test]
fn a_limit_on_file_size_leaves_nothing() {
    for target in TARGETS {
        let scene = Scene::new(target);
        let script = format!(
            "ulimit -f 1000; \"$0\" convert large.safetensors {} --force; echo exit $?",
            scene.target
        );
        let said = run_script(Command::new("sh"), scene.folder.path(), &script);
        assert!(
            said.starts_with("exit 2") && said.contains("too large"),
            "{said}"
        );
        scene.assert_old();
    }
}

#[test]
#[ignore = "needs mount namespaces: run `cargo xtask servers`"]
fn a_mount_point_is_a_target_and_a_full_one_stays_as_it_was() {
    let scene = Scene::new(TARGETS[1]);
    let script = r#"mount -t tmpfs -o size=1m small out && echo mine > out/notes && "$0" convert -q small.safetensors out --force
        echo exit $?; cp -r out before; "$0" convert large.safetensors out --force; echo exit $?; diff -r before out && ls -A out"#;
    let said = run_script(sh_with_private_mounts(), scene.folder.path(), script);
    assert!(
        said.contains("exit 0\nexit 2\nmodel.safetensors\nnotes\n")
            && said.contains("not enough space"),
        "{said}"
    );
}

#[test]
#[ignore = "needs mount namespaces: run `cargo xtask servers`"]
fn a_folder_from_a_containers_image_is_a_target() {
    // Without `userxattr` this overlay has no extended attributes, and so renames even fewer folders.
    for options in [",userxattr", ""] {
        let scene = Scene::new(TARGETS[1]);
        let script = format!(
            r#"set -e; mkdir -p layers merged; mount -t tmpfs layers layers; cd layers; mkdir -p image/empty upper work
            cp -r ../out image; mkdir image/out/logs; echo mine > image/out/logs/notes; echo old > image/out/pytorch_model.bin
            mount -t overlay -o lowerdir=image,upperdir=upper,workdir=work{options} overlay ../merged; cd ../merged
            mkdir ../layers/expected; "$0" convert -q ../small.safetensors ../layers/expected 2> /dev/null
            for target in empty out new; do
                "$0" convert -q ../small.safetensors $target --force 2>&1 | grep -v ^warning || true
                cmp $target/model.safetensors ../layers/expected/model.safetensors
            done
            find . -mindepth 1 | sort | xargs"#
        );
        let said = run_script(sh_with_private_mounts(), scene.folder.path(), &script);
        let new = "./empty ./empty/model.safetensors ./new ./new/model.safetensors";
        assert_eq!(
            said,
            format!("{new} ./out ./out/logs ./out/logs/notes ./out/model.safetensors\n"),
            "{options}"
        );
    }
}
