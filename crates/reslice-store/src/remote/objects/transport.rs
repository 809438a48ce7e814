//! The HTTP client, time limits and retry settings that every provider gives its builder.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    ReqwestConnector,
};
use object_store::{BackoffConfig, ClientOptions, RetryConfig};

use super::listing::ListingCheck;
use crate::remote::lock;

/// How long a server may be silent, and how long its failures are retried, once it has answered.
const PATIENCE: Duration = Duration::from_secs(30);
/// The same two before that, when a typing mistake is more likely than an outage.
const FIRST_SILENCE: Duration = Duration::from_secs(5);
const FIRST_PATIENCE: Duration = Duration::from_secs(2);
/// For sending a part over a slow link, and for the server to join the parts.
pub(super) const SLOW_REQUEST: Duration = Duration::from_secs(600);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
const NOT_IMPLEMENTED: u16 = 501;

/// For a builder's `with_retry`.
pub(crate) fn retries() -> RetryConfig {
    RetryConfig {
        backoff: BackoffConfig {
            init_backoff: Duration::from_millis(20),
            max_backoff: Duration::from_secs(4),
            base: 5.0,
        },
        // Their pauses add up to a little more than `PATIENCE`.
        max_retries: 20,
        // This counts from a request's start, so it leaves room for one that fails late. A signature lasts 5 minutes.
        retry_timeout: Duration::from_secs(240),
    }
}

/// For a builder's `with_http_connector`. It sets the time limits, whatever the builder's options say.
#[derive(Debug)]
pub(crate) struct Connector;

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        // This fails if the program has chosen a provider already, which is as good.
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, which no store requires"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = |silence| {
            let options = options
                .clone()
                .with_timeout_disabled()
                .with_connect_timeout(CONNECT_TIMEOUT)
                .with_read_timeout(silence);
            ReqwestConnector::default().connect(&options)
        };
        let transport = HttpClient::new(Transport {
            quick: client(PATIENCE)?,
            slow: client(SLOW_REQUEST)?,
            has_answered: AtomicBool::new(false),
            failing_since: Mutex::new(None),
        });
        Ok(HttpClient::new(ListingCheck(transport)))
    }
}

/// The server lacks something that the request used.
#[derive(Debug, thiserror::Error)]
#[error("the server does not implement this request")]
pub(super) struct NotImplemented;

#[derive(Debug, thiserror::Error)]
#[error("no answer in {} seconds", FIRST_SILENCE.as_secs())]
struct Silent;

/// Sends each request once, and marks the failures that the library should not retry.
#[derive(Debug)]
struct Transport {
    quick: HttpClient,
    /// For requests with a body, since the limit on silence runs while that is sent.
    slow: HttpClient,
    has_answered: AtomicBool,
    /// Shared by all requests, so that those that clean up after an outage do not wait it out again.
    failing_since: Mutex<Option<Instant>>,
}

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let started = Instant::now();
        let error = match self.send(request).await {
            Ok(response) => return self.answered(response),
            Err(error) => error,
        };
        let (failed, patience) = if self.has_answered.load(Ordering::Relaxed) {
            (Instant::now(), PATIENCE)
        } else {
            (started, FIRST_PATIENCE)
        };
        let since = *lock(&self.failing_since).get_or_insert(failed);
        // Every request that we make is safe to repeat, which the library assumes only of some.
        let kind = if since.elapsed() > patience {
            HttpErrorKind::Unknown
        } else {
            HttpErrorKind::Request
        };
        Err(HttpError::new(kind, error))
    }
}

impl Transport {
    async fn send(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let client = if request.body().is_empty() {
            &self.quick
        } else {
            &self.slow
        };
        let is_download = request.headers().contains_key("range");
        let response = client.execute(request);
        let response = if self.has_answered.load(Ordering::Relaxed) {
            response.await?
        } else {
            tokio::time::timeout(FIRST_SILENCE, response)
                .await
                .map_err(|_| HttpError::new(HttpErrorKind::Timeout, Silent))??
        };
        if is_download && response.status().is_success() {
            return Ok(response);
        }
        // The library resumes a download that breaks off, but not a listing. Read here, that is retried too.
        let (head, body) = response.into_parts();
        Ok(HttpResponse::from_parts(head, body.bytes().await?.into()))
    }

    fn answered(&self, response: HttpResponse) -> Result<HttpResponse, HttpError> {
        self.has_answered.store(true, Ordering::Relaxed);
        *lock(&self.failing_since) = None;
        // The library would retry this like any other server error.
        if response.status() == NOT_IMPLEMENTED {
            return Err(HttpError::new(HttpErrorKind::Unknown, NotImplemented));
        }
        Ok(response)
    }
}
