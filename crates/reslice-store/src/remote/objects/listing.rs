//! Refuses an answer to a listing that is no listing.
//!
//! A server that does not look for the bucket in the host name answers with its list of buckets, and a web console
//! with a page. The client library reads either as an empty folder, so that an existing run would seem to have no saves.

use object_store::client::{
    HttpClient, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};

/// A listing's root element is the first. Servers made from AWS's API model name it after the call. The last is Azure's.
const ROOTS: [&[u8]; 3] = [b"ListBucketResult", b"ListObjectsV2", b"<Blobs"];

#[derive(Debug, thiserror::Error)]
#[error(
    "its answer is no listing of the bucket; check the endpoint, and on S3 whether the server takes this addressing_style"
)]
struct NoListing;

#[derive(Debug)]
pub(super) struct ListingCheck(pub(super) HttpClient);

#[async_trait::async_trait]
impl HttpService for ListingCheck {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let query = request.uri().query().unwrap_or_default();
        let is_listing = query
            .split('&')
            .any(|pair| ["list-type=2", "comp=list"].contains(&pair));
        let response = self.0.execute(request).await?;
        if !is_listing || !response.status().is_success() {
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        let body = body.bytes().await?;
        let has = |root: &[u8]| body.windows(root.len()).any(|window| window == root);
        if !ROOTS.into_iter().any(has) {
            return Err(HttpError::new(HttpErrorKind::Decode, NoListing));
        }
        Ok(HttpResponse::from_parts(head, body.into()))
    }
}
