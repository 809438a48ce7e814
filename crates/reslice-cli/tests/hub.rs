//! `hf://` against a mock hub on loopback, with a home and a cache of each test's own.
#![cfg(feature = "hub")]
#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

#[path = "support/mock_hub.rs"]
mod mock_hub;
mod support;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;

use mock_hub::{COMMIT, MockHub, TOKEN, hash_of};
use serde_json::json;
use support::{Outcome, Scratch, outcome};

const CACHED: &str = "home/.cache/huggingface/hub/models--org--model";
const SHARDS: [&str; 3] = [
    "model-00001-of-00003.safetensors",
    "model-00002-of-00003.safetensors",
    "model-00003-of-00003.safetensors",
];
const OFFLINE: [(&str, &str); 1] = [("HF_HUB_OFFLINE", "1")];

/// The sharded model of the corpus in `input`, and the same on a hub as `org/model`.
struct Setup {
    scratch: Scratch,
    hub: MockHub,
}

impl Setup {
    fn new() -> Self {
        let scratch = Scratch::of("hf/sharded");
        scratch.write("input/tokenizer_config.json", "{}");
        scratch.write("input/tokenizer.json", r#"{"a":1}"#);
        let mut files = BTreeMap::new();
        for name in scratch.files("input") {
            let bytes = scratch.read(&format!("input/{name}"));
            files.insert(name, bytes);
        }
        let hub = MockHub::start(files);
        Self { scratch, hub }
    }

    #[track_caller]
    fn exits(&self, status: i32, line: &str, variables: &[(&str, &str)]) -> Outcome {
        let mut command = self.scratch.command(line.split_whitespace());
        command.env_clear();
        command.env("HOME", self.scratch.path("home"));
        command.env("HF_ENDPOINT", &self.hub.url);
        command.envs(variables.iter().copied());
        let outcome = outcome(&mut command);
        assert_eq!(outcome.status, Some(status), "{line}: {outcome:?}");
        assert!(!format!("{outcome:?}").contains("hush"), "{outcome:?}");
        outcome
    }

    #[track_caller]
    fn refuses(&self, line: &str, variables: &[(&str, &str)], words: &[&str]) {
        let stderr = self.exits(2, line, variables).stderr;
        let errors = stderr.lines().filter(|line| !line.starts_with("warning"));
        assert_eq!(errors.count(), 1, "{stderr}");
        for word in words {
            assert!(stderr.contains(word), "{line}: no {word:?} in {stderr}");
        }
        assert!(!self.scratch.path("out").exists());
    }

    /// Converts `url`, which must give what the local folder gives.
    #[track_caller]
    fn converts(&self, url: &str, variables: &[(&str, &str)]) -> Outcome {
        self.exits(0, "convert input expected --force", &[]);
        let outcome = self.exits(0, &format!("convert {url} out"), variables);
        let written = self.scratch.snapshot("out");
        assert_eq!(written, self.scratch.snapshot("expected"));
        fs::remove_dir_all(self.scratch.path("out")).unwrap();
        outcome
    }

    /// Fills the cache as huggingface_hub does, but for the files in `left_out`.
    fn download_all_but(&self, left_out: &[&str]) {
        self.scratch.write(&format!("{CACHED}/refs/main"), COMMIT);
        let snapshot = self.scratch.path(format!("{CACHED}/snapshots/{COMMIT}"));
        fs::create_dir_all(&snapshot).unwrap();
        for (name, bytes) in &self.hub.state().files {
            if !left_out.contains(&name.as_str()) {
                let blob = format!("blobs/{}", hash_of(bytes));
                self.scratch.write(&format!("{CACHED}/{blob}"), bytes);
                symlink(format!("../../{blob}"), snapshot.join(name)).unwrap();
            }
        }
    }

    fn record_listing(&self) {
        let mut files = serde_json::Map::new();
        for (name, bytes) in &self.hub.state().files {
            let file = json!({ "size": bytes.len(), "blob_id": hash_of(bytes) });
            files.insert(name.clone(), file);
        }
        let tree = json!({ "format_version": 1, "files": files });
        let path = format!("{CACHED}/trees/{COMMIT}.json");
        self.scratch.write(&path, tree.to_string());
    }

    fn requests_with(&self, word: &str) -> usize {
        let state = self.hub.state();
        let paths = state.requests.iter().map(|request| &request.path);
        paths.filter(|path| path.contains(word)).count()
    }
}

#[test]
fn a_model_is_a_source_assets_or_a_template() {
    let setup = Setup::new();
    setup.converts("hf://org/model", &[]);
    setup.converts("hf://org/model@refs/pr/1", &[]);
    setup.converts(&format!("hf://org/model@{COMMIT}/"), &[]);
    assert!(!setup.scratch.path("home").exists());

    let shard = SHARDS[0];
    setup.exits(
        0,
        &format!("diff hf://org/model/{shard} input/{shard}"),
        &[],
    );
    setup.exits(0, "convert input bare/one.safetensors", &[]);
    let options = "--to hf --assets hf://org/model --like hf://org/model";
    setup.exits(
        0,
        &format!("convert bare/one.safetensors out {options}"),
        &[],
    );
    setup.exits(0, "diff out input", &[]);
    assert_eq!(setup.scratch.files("out"), setup.scratch.files("expected"));
}

#[test]
fn inspect_fetches_headers_and_convert_asks_the_hub_once_for_a_file() {
    let setup = Setup::new();
    let values = Vec::from_iter((0..4 << 20).map(|index| index as f32));
    let scratch = &setup.scratch;
    scratch.write_tensors("large.safetensors", &[("w", &[4 << 20], &values)]);
    let large = scratch.read("large.safetensors");
    setup.hub.state().files = [("v1/model.safetensors".into(), large)].into();

    setup.exits(0, "inspect hf://org/model/v1", &[]);
    assert!((1..100_000).contains(&setup.hub.state().bytes_sent));
    setup.hub.state().requests.clear();
    setup.exits(0, "convert hf://org/model/v1 out.safetensors", &[]);
    let expected = scratch.digests("large.safetensors");
    assert_eq!(scratch.digests("out.safetensors"), expected);
    assert!(setup.requests_with("/cdn/") >= 8);
    assert!(setup.requests_with("/resolve/") <= 2);
}

#[test]
fn the_token_goes_to_the_hub_alone() {
    let setup = Setup::new();
    setup.hub.state().is_private = true;
    setup.converts("hf://org/model", &[("HF_TOKEN", TOKEN)]);
    let file = format!("\u{feff}{TOKEN} \r\n");
    setup.scratch.write("home/.cache/huggingface/token", file);
    setup.converts("hf://org/model", &[]);

    assert!(setup.requests_with("/cdn/") > 0);
    assert!(setup.requests_with("/page/") > 0);
    for request in &setup.hub.state().requests {
        assert_eq!(request.token.is_some(), request.is_to_hub, "{request:?}");
    }
    let without = [("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")];
    setup.refuses("inspect hf://org/model", &without, &["private"]);
}

#[test]
fn errors_broken_answers_and_expired_links_are_overcome() {
    let setup = Setup::new();
    setup.hub.state().is_flaky = true;
    setup.converts("hf://org/model", &[]);
    setup.hub.state().is_flaky = false;
    setup.hub.state().first_links_expire = true;
    setup.converts("hf://org/model", &[]);
}

#[test]
fn only_what_the_cache_lacks_is_fetched() {
    let setup = Setup::new();
    setup.download_all_but(&SHARDS[1..]);
    let snapshot = format!("{CACHED}/snapshots/{COMMIT}");
    setup
        .scratch
        .write(&format!("{snapshot}/{}", SHARDS[2]), "cut");
    // Of the listed size, but a link out of the cache.
    setup.scratch.write("private", r#"{"a":2}"#);
    let link = setup.scratch.path(format!("{snapshot}/tokenizer.json"));
    fs::remove_file(&link).unwrap();
    symlink(setup.scratch.path("private"), link).unwrap();

    setup.converts("hf://org/model", &[]);
    let fetched = SHARDS.map(|shard| setup.requests_with(shard) > 0);
    assert_eq!(fetched, [false, true, true]);
    assert_eq!(setup.requests_with(".json"), 0);
}

#[test]
fn a_stale_snapshot_is_not_taken_for_the_branch() {
    let setup = Setup::new();
    let old = "0".repeat(40);
    setup.scratch.write(&format!("{CACHED}/refs/main"), &old);
    let stale = format!("{CACHED}/snapshots/{old}/tokenizer.json");
    setup.scratch.write(&stale, r#"{"a":0}"#);
    setup.converts("hf://org/model", &[]);
}

#[test]
fn the_cache_serves_without_the_hub_wherever_the_variables_put_it() {
    let setup = Setup::new();
    setup.download_all_but(&[]);
    let warned = setup.converts("hf://org/model", &OFFLINE).stderr;
    assert!(warned.contains("only the files"), "{warned}");
    setup.record_listing();
    let home = setup.scratch.path("home");
    for variable in [
        ("XDG_CACHE_HOME", "${OLD}/.cache"),
        ("HF_HOME", "$OLD/.cache/huggingface"),
        ("HF_HUB_CACHE", "~/../home/.cache/huggingface/hub"),
    ] {
        let other_home = setup.scratch.path("input");
        let variables = [
            ("HOME", other_home.to_str().unwrap()),
            ("OLD", home.to_str().unwrap()),
            ("TRANSFORMERS_OFFLINE", "yes"),
            variable,
        ];
        let quiet = setup.converts("hf://org/model", &variables).stderr;
        assert!(!quiet.contains("only the files"), "{quiet}");
    }
    assert_eq!(setup.requests_with(""), 0);
    setup.hub.state().is_down = true;
    setup.converts("hf://org/model", &[]);
}

#[test]
fn a_partial_snapshot_is_not_the_model() {
    let convert = "convert hf://org/model out";
    let index = "model.safetensors.index.json";
    let setup = Setup::new();
    setup.refuses(convert, &OFFLINE, &["not in the cache", "HF_HUB_OFFLINE"]);
    setup.download_all_but(&[SHARDS[1], index]);
    setup.refuses(convert, &OFFLINE, &[]);

    let setup = Setup::new();
    setup.download_all_but(&[SHARDS[0], SHARDS[1], SHARDS[2], index]);
    setup.refuses("latest hf://org/model", &OFFLINE, &["HF_HUB_OFFLINE"]);

    let setup = Setup::new();
    setup.download_all_but(&["tokenizer.json"]);
    setup.record_listing();
    setup.refuses(convert, &OFFLINE, &["tokenizer.json", "not in the cache"]);
}

#[test]
fn each_failure_is_one_line_with_the_url_and_the_cause() {
    let setup = Setup::new();
    let convert = "convert hf://org/model out";
    let good = [("HF_TOKEN", TOKEN)];
    setup.refuses("latest hf://org/no", &[], &["hf://org/no", "not exist"]);
    setup.refuses("inspect hf://org/model@v9", &[], &["model@v9", "revision"]);
    setup.refuses("inspect hf://org/model/no", &[], &["model/no does not"]);
    let wrong = [("HF_TOKEN", "hf_hush_wrong")];
    setup.refuses(convert, &wrong, &["hf://org/model", "HF_TOKEN is wrong"]);
    let with_password = setup.hub.url.replace("//", "//me:hush@");
    setup.refuses(
        convert,
        &[("HF_ENDPOINT", &with_password)],
        &["HF_ENDPOINT"],
    );

    setup.hub.state().is_gated = true;
    setup.refuses(convert, &[], &["hf://org/model", "gated", "HF_TOKEN"]);
    setup.refuses(convert, &good, &["hf://org/model", "gated"]);
    let with_assets = "convert input out --assets hf://org/model";
    setup.refuses(with_assets, &[], &["gated"]);

    setup.hub.state().files.insert("../../x".into(), Vec::new());
    setup.refuses(convert, &[], &["../../x", "leaves"]);
    setup.hub.state().is_down = true;
    setup.refuses(convert, &good, &["hf://org/model", "cannot reach"]);
}

#[test]
fn a_bare_name_gets_the_hint_and_the_hub_is_no_destination() {
    let setup = Setup::new();
    let hint = ["write hf://org/model"];
    setup.refuses("inspect org/model", &[], &hint);
    setup.refuses("convert hf:/org/model out", &[], &hint);
    setup.refuses("convert input out --assets org/model", &[], &hint);
    setup.refuses("convert input out --like org/model", &[], &hint);
    for path in ["input/model", "./org/model", "org/model.pt", "a/b/c"] {
        let stderr = setup.exits(2, &format!("inspect {path}"), &[]).stderr;
        assert!(!stderr.contains("hf://"), "{stderr}");
    }
    for verb in ["convert", "plan", "watch"] {
        let line = format!("{verb} input hf://org/model");
        setup.refuses(&line, &[], &["hf://org/model", "can only be read"]);
    }
    assert_eq!(setup.requests_with(""), 0);
}
