//! What must not get out: private weights, secrets in URLs, terminal escapes, and code in pickles.
#![allow(clippy::unwrap_used, reason = "the helpers of tests")]

mod support;

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;

use reslice::{DType, Location, Options, Span, Tensor, Value, tree};
use support::{BINARY, Scratch, outcome};

const TRAINER: &str = "zero/trainer-stage3-w2";
/// `print("hello")`, whose result is dropped.
const PRINTS: &[u8] = b"\x80\x02cbuiltins\nprint\nX\x05\0\0\0hello\x85R0}.";

/// Runs `script` under the umask 022, with `reslice` as a command.
#[track_caller]
fn shell(scratch: &Scratch, script: &str) {
    let script = format!("set -e; umask 022; reslice() {{ \"$0\" \"$@\"; }}; {script}");
    let done = outcome(
        Command::new("sh")
            .args(["-c", &script, BINARY])
            .current_dir(scratch.path("")),
    );
    assert_eq!(done.status, Some(0), "{script}\n{}", done.stderr);
}

fn mode(scratch: &Scratch, path: &str) -> String {
    format!(
        "{:o}",
        fs::metadata(scratch.path(path)).unwrap().mode() & 0o777
    )
}

/// The modes that the files under `folder` have, once each.
fn modes(scratch: &Scratch, folder: &str) -> String {
    let all: BTreeSet<_> = scratch
        .files(folder)
        .iter()
        .map(|file| mode(scratch, &format!("{folder}/{file}")))
        .collect();
    Vec::from_iter(all).join(" ")
}

fn with_weights() -> Scratch {
    let scratch = Scratch::empty();
    scratch.write_tensors("in/w.safetensors", &[("w", &[2], &[1.0, 2.0])]);
    shell(&scratch, "chmod 755 in; chmod 644 in/*");
    scratch
}

#[test]
fn an_output_is_no_more_public_than_its_source() {
    for (before, file, folder) in [
        ("true", "644", "755"),
        ("chmod 600 in/*", "600", "700"),
        ("chmod 640 in/*", "640", "750"),
        ("chmod 444 in/*", "644", "755"),
        ("chmod 700 in", "600", "700"),
        ("chmod 750 in", "640", "750"),
        ("umask 077", "600", "700"),
        ("umask 002", "644", "755"),
        ("umask 002; chmod 664 in/*", "664", "775"),
        (
            "mkdir -m 700 vault; mv in/* vault; ln -s ../vault/w.safetensors in",
            "600",
            "700",
        ),
    ] {
        let scratch = with_weights();
        let convert = "reslice convert in/w.safetensors";
        shell(
            &scratch,
            &format!("{before}; {convert} w.pt; {convert} hf; {convert} shared --skip-existing"),
        );
        assert_eq!(mode(&scratch, "w.pt"), file, "{before}");
        for output in ["hf", "shared"] {
            assert_eq!(
                [modes(&scratch, output), mode(&scratch, output)],
                [file, folder],
                "{before}: {output}"
            );
        }
    }
}

#[test]
fn any_private_file_of_a_save_makes_the_output_private() {
    for (private, verb) in [
        ("config.json", "convert input out"),
        ("generation_config.json", "convert input out"),
        (
            "global_step2/*1_mp_rank_00_model_states.pt",
            "zero-to-fp32 input/checkpoint-2 out",
        ),
        ("scheduler.pt", "reshard input out --world-size 3"),
        (
            "global_step2",
            "reshard input/checkpoint-2 out --world-size 3 --rank 1",
        ),
    ] {
        let scratch = Scratch::of(TRAINER);
        shell(
            &scratch,
            &format!("chmod -R a+rX input; chmod go= input/checkpoint-2/{private}; reslice {verb}"),
        );
        assert_eq!(modes(&scratch, "out"), "600", "{private}");
    }
    let scratch = Scratch::of("mindspore/pp2-to-pp1");
    shell(
        &scratch,
        "chmod 600 strategy/*_0.ckpt; reslice strategy merge strategy merged.ckpt",
    );
    assert_eq!(mode(&scratch, "merged.ckpt"), "600");
}

#[test]
fn an_output_is_no_more_public_than_what_it_replaces() {
    let scratch = with_weights();
    shell(
        &scratch,
        "touch w.pt; chmod 600 w.pt; reslice convert in/w.safetensors w.pt --force",
    );
    assert_eq!(mode(&scratch, "w.pt"), "600");
    shell(
        &scratch,
        "mkdir -m 700 closed; reslice convert in/w.safetensors closed",
    );
    assert_eq!(mode(&scratch, "closed"), "700");
    let earlier = "mkdir open; touch open/pytorch_model.bin; chmod 600 open/*";
    shell(
        &scratch,
        &format!("{earlier}; reslice convert in/w.safetensors open --force"),
    );
    assert_eq!(
        [modes(&scratch, "open"), mode(&scratch, "open")],
        ["600", "755"]
    );
}

#[test]
fn nobody_else_can_look_into_unfinished_output() {
    use reslice_store::{Layout, Staging, StagingOptions};

    let scratch = Scratch::empty();
    let options = StagingOptions {
        force: false,
        sync: false,
        is_replaceable: |_| false,
    };
    let target = Location::local(scratch.path("out"));
    let _staging = Staging::begin(&target, Layout::File, &[(String::new(), 1)], options).unwrap();
    let work = fs::read_dir(scratch.path(""))
        .unwrap()
        .next()
        .unwrap()
        .unwrap();
    assert_eq!(work.metadata().unwrap().permissions().mode() & 0o077, 0);
}

#[test]
fn no_message_repeats_the_secret_of_a_url() {
    let scratch = with_weights();
    let urls = [
        "s3://ID:hush@b/k",
        "s3://ID:hu/hush@b",
        "s3://ID:/hush@b",
        "s3a://ID:12/hush@b",
        "s3:/ID:hush@b/k",
    ];
    for url in urls.into_iter().chain([
        "hdfs://me:hush/x@node/p",
        "https://hush@host/p",
        "s3://ID:hush",
    ]) {
        for line in [
            "inspect URL --json",
            "URL",
            "convert in/w.safetensors URL -vv",
            "convert in/w.safetensors out URL",
            "convert in/w.safetensors out --assets=URL",
            "convert in/w.safetensors out --source-file 0=URL",
            "convert in/w.safetensors out --tag URL",
            "convert in/w.safetensors out --threads URL",
        ] {
            let said = scratch.refuses(&line.replace("URL", url), &["credentials"]);
            assert!(
                !(said.stdout + &said.stderr).contains("hush"),
                "{line} {url}"
            );
        }
        assert!(
            !Location::parse(url)
                .unwrap_err()
                .to_string()
                .contains("hush"),
            "{url}"
        );
    }
    for sound in [
        "hdfs://node:8020/run@2",
        "hdfs://[::1]:8020/run@2",
        "s3://bucket/12:30@a",
        "runs/me@home:1",
    ] {
        assert!(Location::refuse_credentials(sound).is_ok(), "{sound}");
    }
}

#[test]
fn a_path_reaches_no_terminal_unescaped() {
    let scratch = Scratch::empty();
    let name = "a\x1b]0;title\x07\u{9b}\r\u{202e}b";
    scratch.write_tensors(&format!("{name}.safetensors"), &[("w", &[1], &[1.0])]);
    let [source, target] = ["safetensors", "pt"].map(|extension| format!("{name}.{extension}"));
    for words in [
        &["convert", &source, &target, "-vv"][..],
        &["inspect", &source, name],
        &["inspect", "--step", name],
    ] {
        let said = outcome(scratch.command(words).env("CLICOLOR_FORCE", "1")).stderr;
        assert!(said.contains("\\u{202e}b"), "{said}");
        assert!(
            !said.contains(['\x1b', '\x07', '\u{9b}', '\r', '\u{202e}']),
            "{said:?}"
        );
    }
}

fn byte_tensor(bytes: &'static [u8]) -> Value {
    tree::tensor_value(
        Tensor::stored(
            Span::memory("bytes", bytes),
            DType::U8,
            vec![bytes.len() as u64],
        )
        .unwrap(),
    )
}

/// Writes a Lightning file with `note` beside its one tensor.
fn write_with_note(scratch: &Scratch, file: &str, note: Value) {
    let weights = Value::dict([("w", byte_tensor(b"12"))]);
    let root = Value::dict([
        ("state_dict", weights),
        ("pytorch-lightning_version", "2.5.0".into()),
        ("note", note),
    ]);
    let mut options = Options::default();
    options.allow = vec![reslice::Allow::Code];
    options.force = true;
    options.to = Some("torch".into());
    tree::write(&root, &Location::local(scratch.path(file)), &options).unwrap();
}

fn call(module: &str, name: &str, argument: Value) -> Value {
    Value::reduce(Value::new_global(module, name), [argument])
}

#[test]
fn a_pickle_that_runs_code_is_written_only_if_allowed() {
    for note in [
        call("builtins", "print", "hello".into()),
        call(
            "torch.storage",
            "_load_from_bytes",
            Value::bytes(&PRINTS[2..]),
        ),
        call("_io", "BytesIO", Value::bytes(PRINTS)),
    ] {
        let scratch = Scratch::empty();
        write_with_note(&scratch, "in.ckpt", note);
        scratch.refuses(
            "convert in.ckpt out.ckpt",
            &["builtins.print", "--allow code"],
        );
        scratch.refuses("plan in.ckpt out.ckpt", &["builtins.print"]);
        scratch.exits(
            0,
            "convert in.ckpt out.ckpt --allow code",
            &["warning", "builtins.print"],
        );
        scratch.ok("convert in.ckpt out.safetensors");
        assert_eq!(
            scratch.ok("inspect in.ckpt --json").json()["code"],
            serde_json::json!(["builtins.print"])
        );
    }
}

#[test]
fn a_pickle_that_is_carried_unread_is_checked_too() {
    let scratch = Scratch::of(TRAINER);
    let reshard = "reshard input out --world-size 3";
    write_with_note(
        &scratch,
        "input/checkpoint-2/training_args.bin",
        call("posix", "getcwd", Value::none()),
    );
    scratch.refuses(reshard, &["training_args.bin", "posix.getcwd"]);

    let scratch = Scratch::of("dcp/fsdp2-adam");
    let state_of_a_class = b"\x80\x02cmine\nNet\n}b0cbuiltins\nprint\n)R.";
    for (pickle, named) in [
        (PRINTS, "builtins.print"),
        (&PRINTS[2..], "builtins.print"),
        (state_of_a_class, "checked"),
    ] {
        scratch.write("input/loader.pkl", pickle);
        scratch.refuses(reshard, &["loader.pkl", named]);
    }
    fs::remove_file(scratch.path("input/loader.pkl")).unwrap();
    scratch.write("input/tokens.bin", b"I\x01\x02\n\x03");
    scratch.write("input/notes.txt", "code\nreview\n");
    scratch.ok(reshard);

    // A bytes item of DCP: the pickle of a float gives way to one of the same length, which spoils its checksum too.
    let mut data = scratch.read("input/__3_0.distcp");
    let start = data
        .windows(3)
        .position(|bytes| bytes == b"\x80\x02G")
        .unwrap();
    data[start..start + 12].copy_from_slice(b"\x80\x02cos\nnice\n.");
    scratch.write("input/__3_0.distcp", data);
    scratch.refuses(
        "reshard input again --world-size 2 --allow damaged",
        &[".distcp", "os.nice"],
    );
}

#[test]
fn a_pickle_in_a_layers_extra_state_is_checked_too() {
    let scratch = Scratch::empty();
    let root = Value::dict([("fc._extra_state", byte_tensor(PRINTS))]);
    let refusal = tree::write(
        &root,
        &Location::local(scratch.path("w.pt")),
        &Options::default(),
    )
    .unwrap_err();
    assert!(refusal.to_string().contains("builtins.print"), "{refusal}");
}

#[test]
fn inspect_lists_the_classes_of_other_modules() {
    let scratch = Scratch::of(TRAINER);
    let inspection = scratch.ok("inspect input --json").json();
    assert_eq!(inspection["code"], serde_json::json!([]));
    let text = scratch.ok("inspect input").stdout;
    for class in [
        "deepspeed.runtime.fp16.loss_scaler.LossScaler",
        "transformers.training_args.TrainingArguments",
    ] {
        assert!(
            inspection["classes"]
                .as_array()
                .unwrap()
                .contains(&class.into()),
            "{inspection}"
        );
        assert!(text.contains(class), "{text}");
    }
}
