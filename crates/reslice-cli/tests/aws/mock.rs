//! An HTTP server on loopback that notes each request, and a small S3 on top of it.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub(crate) method: String,
    /// With the query. A proxy gets the whole URL.
    pub(crate) target: String,
    headers: BTreeMap<String, String>,
    pub(crate) body: Vec<u8>,
}

pub(crate) struct Answer {
    pub(crate) status: u16,
    pub(crate) headers: String,
    pub(crate) body: String,
}

pub(crate) struct Server {
    pub(crate) url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Request {
    /// Empty if there is none.
    pub(crate) fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }

    /// The access key that signed it.
    pub(crate) fn key(&self) -> &str {
        let scope = self.header("authorization").split_once("Credential=");
        scope.map_or("", |(_, scope)| scope.split('/').next().unwrap())
    }

    pub(crate) fn is_listing(&self) -> bool {
        self.target.contains("list-type=2")
    }

    fn read(stream: &TcpStream) -> Option<Self> {
        let mut reader = BufReader::new(stream);
        let mut lines = reader.by_ref().lines().map_while(Result::ok);
        let first = lines.next()?;
        let mut words = first.split(' ').map(str::to_owned);
        let mut request = Self {
            method: words.next()?,
            target: words.next()?,
            headers: BTreeMap::new(),
            body: Vec::new(),
        };
        for line in lines.take_while(|line| !line.is_empty()) {
            let (name, value) = line.split_once(": ")?;
            request.headers.insert(name.to_lowercase(), value.into());
        }
        request.body = vec![0; request.header("content-length").parse().unwrap_or(0)];
        reader.read_exact(&mut request.body).ok()?;
        Some(request)
    }
}

impl Answer {
    pub(crate) fn new(status: u16, body: impl Into<String>) -> Self {
        Self {
            status,
            headers: String::new(),
            body: body.into(),
        }
    }

    pub(crate) fn with(mut self, name: &str, value: &str) -> Self {
        self.headers += &format!("{name}: {value}\r\n");
        self
    }
}

impl Server {
    pub(crate) fn start(answer: impl Fn(&Request) -> Answer + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::new(Mutex::new(Vec::new()));
        let noted = requests.clone();
        let answer = Arc::new(Mutex::new(answer));
        std::thread::spawn(move || {
            for stream in listener.incoming().map_while(Result::ok) {
                let noted = noted.clone();
                let answer = answer.clone();
                std::thread::spawn(move || {
                    let Some(request) = Request::read(&stream) else {
                        return;
                    };
                    noted.lock().unwrap().push(request.clone());
                    let answer = answer.lock().unwrap()(&request);
                    send(stream, &request, &answer);
                });
            }
        });
        Self { url, requests }
    }

    /// A bucket that is always empty, and takes any upload.
    pub(crate) fn s3() -> Self {
        Self::start(empty_bucket)
    }

    /// The requests since the last call.
    pub(crate) fn take(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

fn send(mut stream: TcpStream, request: &Request, answer: &Answer) {
    let Answer {
        status,
        headers,
        body,
    } = answer;
    let len = body.len();
    let body = if request.method == "HEAD" { "" } else { body };
    // The client may have gone, which is its affair.
    let _ = write!(
        stream,
        "HTTP/1.1 {status} Mock\r\n{headers}Content-Length: {len}\r\nConnection: close\r\n\r\n{body}"
    );
}

pub(crate) fn empty_bucket(request: &Request) -> Answer {
    let checksum = request.header("x-amz-checksum-sha256");
    match request.method.as_str() {
        "GET" if request.is_listing() => Answer::new(200, "<ListBucketResult></ListBucketResult>"),
        "PUT" if checksum.is_empty() => Answer::new(200, "").with("ETag", "\"e\""),
        "PUT" => Answer::new(200, "")
            .with("ETag", "\"e\"")
            .with("x-amz-checksum-sha256", checksum),
        "POST" => Answer::new(
            200,
            "<Result><UploadId>u</UploadId><ETag>\"e\"</ETag></Result>",
        ),
        "DELETE" => Answer::new(204, ""),
        _ => Answer::new(404, "<Error><Code>NoSuchKey</Code></Error>"),
    }
}
