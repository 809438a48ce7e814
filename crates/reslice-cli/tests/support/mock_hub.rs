//! A hub with one model, `org/model`. A second server stands for the CDN, and also has the listing's later pages.

use std::collections::{BTreeMap, HashSet};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use serde_json::json;
use sha2::{Digest, Sha256};

pub(crate) const COMMIT: &str = "12fd25f77366fa6b3b4b768ec3050bf629380bac";
pub(crate) const TOKEN: &str = "hf_hush";
const PAGE_LEN: usize = 3;

pub(crate) struct MockHub {
    pub url: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub(crate) struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    pub is_private: bool,
    pub is_gated: bool,
    /// Every connection is closed unanswered.
    pub is_down: bool,
    /// For each path, the first answer is an error and the second breaks off.
    pub is_flaky: bool,
    /// The CDN refuses the links that HEAD gave.
    pub first_links_expire: bool,
    pub requests: Vec<Request>,
    /// How many bytes of files were sent.
    pub bytes_sent: usize,
    cdn: String,
    failed: HashSet<String>,
    broken: HashSet<String>,
}

#[derive(Debug, Default)]
pub(crate) struct Request {
    pub is_to_hub: bool,
    pub path: String,
    pub token: Option<String>,
    method: String,
    range: Option<(usize, usize)>,
}

struct Answer {
    status: u16,
    header: String,
    body: Vec<u8>,
}

pub(crate) fn hash_of(bytes: &[u8]) -> String {
    // The start and the length tell the tests' files apart, and hashing megabytes is slow in a debug build.
    let digest = Sha256::digest(&bytes[..bytes.len().min(4096)]);
    let digits = Vec::from_iter(digest.iter().map(|byte| format!("{byte:02x}")));
    format!("{}{:x}", digits.concat(), bytes.len())
}

impl MockHub {
    pub(crate) fn start(files: BTreeMap<String, Vec<u8>>) -> Self {
        let state = Arc::new(Mutex::new(State {
            files,
            ..State::default()
        }));
        let cdn = serve(state.clone(), false);
        state.lock().unwrap().cdn = cdn;
        let url = serve(state.clone(), true);
        Self { url, state }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

fn serve(state: Arc<Mutex<State>>, is_hub: bool) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let request = read_request(&stream, is_hub);
            let bytes = state.lock().unwrap().respond(request);
            thread::spawn(move || stream.write_all(&bytes));
        }
    });
    url
}

fn read_request(stream: &TcpStream, is_to_hub: bool) -> Request {
    let mut request = Request {
        is_to_hub,
        ..Request::default()
    };
    for line in BufReader::new(stream).lines().map_while(Result::ok) {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [] => break,
            [method, path, "HTTP/1.1"] => {
                request.method = method.into();
                request.path = path.into();
            }
            ["authorization:", _, token] => request.token = Some(token.into()),
            ["range:", range] => {
                let (first, last) = range["bytes=".len()..].split_once('-').unwrap();
                request.range = Some((first.parse().unwrap(), last.parse().unwrap()));
            }
            _ => {}
        }
    }
    request
}

fn answer(status: u16, header: &str, body: impl Into<Vec<u8>>) -> Answer {
    Answer {
        status,
        header: header.into(),
        body: body.into(),
    }
}

/// Its body repeats the token, which no message may then show.
fn error(status: u16, code: &str) -> Answer {
    answer(status, &format!("X-Error-Code: {code}\r\n"), TOKEN)
}

impl State {
    fn respond(&mut self, request: Request) -> Vec<u8> {
        if self.is_down {
            return Vec::new();
        }
        let mut answer = self.route(&request);
        let mut lost = 0;
        if self.is_flaky && self.failed.insert(request.path.clone()) {
            answer = error(503, "Busy");
        } else if self.is_flaky && self.broken.insert(request.path.clone()) {
            lost = answer.body.len() / 2;
        }
        let head = format!(
            "HTTP/1.1 {} X\r\nConnection: close\r\nContent-Length: {}\r\n{}\r\n",
            answer.status,
            answer.body.len(),
            answer.header
        );
        if request.method == "HEAD" {
            lost = answer.body.len();
        }
        self.requests.push(request);
        [head.as_bytes(), &answer.body[..answer.body.len() - lost]].concat()
    }

    fn route(&mut self, request: &Request) -> Answer {
        let (path, query) = request.path.split_once('?').unwrap_or((&request.path, ""));
        let is_wrong = request.token.as_ref().is_some_and(|token| token != TOKEN);
        if request.is_to_hub && (is_wrong || self.is_private && request.token.is_none()) {
            return error(401, "RepoNotFound");
        }
        match path.split('/').skip(1).collect::<Vec<_>>()[..] {
            ["api", "models", "org", "model", "revision", revision] => match revision {
                "main" | "refs%2Fpr%2F1" => answer(200, "", json!({ "sha": COMMIT }).to_string()),
                _ => error(404, "RevisionNotFound"),
            },
            ["api", "models", "org", "model", "tree", COMMIT] => self.page(0),
            ["page", number] => self.page(number.parse().unwrap()),
            ["org", "model", "resolve", ..] if self.is_gated => error(403, "GatedRepo"),
            ["org", "model", "resolve", COMMIT, ref name @ ..] => {
                let name = name.join("/");
                let host = if is_large(&name) { &self.cdn } else { "" };
                let link = format!("{host}/cdn/{name}?hush={}", request.method);
                answer(302, &format!("Location: {link}\r\n"), "")
            }
            ["cdn", ..]
                if self.first_links_expire && !request.is_to_hub && query == "hush=HEAD" =>
            {
                error(403, "Expired")
            }
            ["cdn", ref name @ ..] => self.file(&name.join("/"), request.range),
            _ => error(401, "RepoNotFound"),
        }
    }

    fn page(&self, number: usize) -> Answer {
        let mut entries = vec![json!({ "type": "directory", "path": "v1" })];
        for (name, bytes) in self.files.iter().skip(number * PAGE_LEN).take(PAGE_LEN) {
            let oid = hash_of(bytes);
            let lfs = is_large(name).then(|| json!({ "oid": oid }));
            let size = bytes.len();
            entries.push(
                json!({ "type": "file", "path": name, "size": size, "oid": oid, "lfs": lfs }),
            );
        }
        let next = number + 1;
        let mut header = String::new();
        if next * PAGE_LEN < self.files.len() {
            header = format!("Link: <{}/page/{next}>; rel=\"next\"\r\n", self.cdn);
        }
        answer(200, &header, json!(entries).to_string())
    }

    fn file(&mut self, name: &str, range: Option<(usize, usize)>) -> Answer {
        let bytes = &self.files[name];
        let found = match range {
            None => answer(200, "", &bytes[..]),
            Some((first, last)) => {
                let header = format!("Content-Range: bytes {first}-{last}/{}\r\n", bytes.len());
                answer(206, &header, &bytes[first..=last])
            }
        };
        self.bytes_sent += found.body.len();
        found
    }
}

fn is_large(name: &str) -> bool {
    name.ends_with(".safetensors")
}
