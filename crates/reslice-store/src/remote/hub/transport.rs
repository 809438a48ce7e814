//! One attempt at a request. It lies below object_store, which repeats it, and decides who gets the token.

use async_trait::async_trait;
use futures_util::TryStreamExt;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use reqwest::header::{self, HeaderValue};
use reqwest::{Method, StatusCode, Url};

use super::fault::Fault;

const REDIRECT_LIMIT: usize = 10;
/// The most bytes in an answer that is held in memory.
const DOCUMENT_LIMIT: usize = 64 << 20;

#[derive(Clone, Debug)]
pub(super) struct Transport {
    /// It follows no redirects by itself.
    pub(super) http: reqwest::Client,
    pub(super) endpoint: Url,
    pub(super) token: Option<HeaderValue>,
}

/// Where an answer points: to a listing's next page or, after HEAD, to the host that has the file's bytes.
#[derive(Clone)]
pub(super) struct Next(pub(super) Url);

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let mut url = Url::parse(&request.uri().to_string()).map_err(|_| bad_link())?;
        for _ in 0..REDIRECT_LIMIT {
            let response = self.send(&request, &url).await?;
            let redirect = header_text(&response, "location");
            if !response.status().is_redirection() || redirect.is_empty() {
                return accept(&request, &url, response).await;
            }
            url = resolve_link(&url, redirect)?;
            if request.method() == Method::HEAD && !self.is_hub(&url) {
                return Ok(document(Vec::new(), Some(url)));
            }
        }
        Err(invalid("it redirects without end"))
    }
}

impl Transport {
    /// Whether scheme, host and port are the hub's.
    fn is_hub(&self, url: &Url) -> bool {
        url.origin() == self.endpoint.origin()
    }

    async fn send(&self, request: &HttpRequest, url: &Url) -> Result<HttpResponse, HttpError> {
        let mut request = request.clone();
        *request.uri_mut() = url.as_str().parse().map_err(|_| bad_link())?;
        if let Some(token) = &self.token
            && self.is_hub(url)
        {
            let headers = request.headers_mut();
            headers.insert(header::AUTHORIZATION, token.clone());
        }
        HttpService::call(&self.http, request).await
    }
}

/// Turns an error into a [`Fault`], and any other answer into one that object_store can use.
async fn accept(
    request: &HttpRequest,
    url: &Url,
    mut response: HttpResponse,
) -> Result<HttpResponse, HttpError> {
    if !response.status().is_success() {
        return Err(failed(Fault::Answer {
            status: response.status(),
            code: header_text(&response, "x-error-code").into(),
        }));
    }
    if request.headers().contains_key(header::RANGE) {
        // object_store resumes a broken download only under an unchanged ETag. A commit's files never change.
        let headers = response.headers_mut();
        headers.insert(header::ETAG, HeaderValue::from_static("pinned"));
        headers.remove(header::LAST_MODIFIED);
        // It wants a length too, but takes a range's from `Content-Range`.
        headers.entry(header::CONTENT_LENGTH).or_insert(0.into());
        return Ok(response);
    }
    let next = next_page(&response)
        .map(|link| resolve_link(url, link))
        .transpose()?;
    let mut chunks = response.into_body().bytes_stream();
    let mut body = Vec::new();
    let broke_off = |cause| HttpError::new(HttpErrorKind::Interrupted, cause);
    while let Some(chunk) = chunks.try_next().await.map_err(broke_off)? {
        if body.len() + chunk.len() > DOCUMENT_LIMIT {
            return Err(invalid("it is longer than 64 MiB"));
        }
        body.extend_from_slice(&chunk);
    }
    Ok(document(body, next))
}

/// An answer with a length, which the hub's own may lack.
fn document(body: Vec<u8>, next: Option<Url>) -> HttpResponse {
    let len = body.len();
    let mut response = HttpResponse::new(body.into());
    *response.status_mut() = StatusCode::OK;
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_LENGTH, len.into());
    if let Some(url) = next {
        response.extensions_mut().insert(Next(url));
    }
    response
}

/// The URL in `Link: <URL>; rel="next"`.
fn next_page(response: &HttpResponse) -> Option<&str> {
    let headers = response.headers().get_all(header::LINK);
    let (link, _) = headers
        .into_iter()
        .filter_map(|value| value.to_str().ok())
        .flat_map(|value| value.split('<'))
        .filter_map(|link| link.split_once('>'))
        .find(|(_, about)| about.replace(['"', '\''], "").contains("rel=next"))?;
    Some(link)
}

fn header_text<'a>(response: &'a HttpResponse, name: &str) -> &'a str {
    let value = response.headers().get(name);
    value.and_then(|it| it.to_str().ok()).unwrap_or_default()
}

fn resolve_link(base: &Url, link: &str) -> Result<Url, HttpError> {
    base.join(link)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https"))
        .ok_or_else(bad_link)
}

fn bad_link() -> HttpError {
    invalid("it has a link that is no URL")
}

fn invalid(cause: &str) -> HttpError {
    failed(Fault::Invalid(cause.into()))
}

/// The kind tells object_store whether to try again.
fn failed(fault: Fault) -> HttpError {
    let kind = if fault.is_outage() {
        HttpErrorKind::Request
    } else {
        HttpErrorKind::Unknown
    };
    HttpError::new(kind, fault)
}
