//! A stand-in for Google Cloud Storage: a bucket of MinIO that anyone may use.
//!
//! Google's XML API lists, reads and uploads as S3 does. MinIO knows neither Google's tokens nor its conditions.

use std::process::Command;

use anyhow::{Context, Result};

use super::Minio;
use super::process::forget_variables;
use crate::shell::succeed;

/// The client percent-encodes a hyphen in this name, and MinIO does not decode it.
const BUCKET: &str = "reslicegcs";
/// With this key the client asks nobody for a token.
const KEY: &str =
    r#"{"disable_oauth": true, "client_email": "", "private_key": "", "private_key_id": ""}"#;
/// Sends `$2` to the path `$1`, with MinIO's key.
const PUT: &str = r#"curl --silent --show-error --fail --request PUT "$AWS_ENDPOINT_URL/$1" --data "$2" \
    --aws-sigv4 aws:amz:us-east-1:s3 --user "$AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY" \
    --header "x-amz-content-sha256: UNSIGNED-PAYLOAD""#;

/// Makes the bucket, and points `command` at it and at no other server. `RESLICE_TEST_GCS` is its URL.
pub(super) fn configure(minio: &Minio, command: &mut Command) -> Result<()> {
    let policy = format!(
        r#"{{"Version": "2012-10-17", "Statement": [{{"Effect": "Allow", "Principal": "*", "Action": "s3:*",
            "Resource": ["arn:aws:s3:::{BUCKET}", "arn:aws:s3:::{BUCKET}/*"]}}]}}"#
    );
    for (path, body) in [(BUCKET, ""), (&format!("{BUCKET}?policy="), &policy)] {
        let mut put = Command::new("sh");
        put.args(["-c", PUT, "put", path, body]);
        succeed(minio.configure(&mut put)).context("cannot make a bucket, which needs curl")?;
    }
    forget_variables(command, "GOOGLE_");
    command
        .env_remove("SERVICE_ACCOUNT")
        .env("GOOGLE_SERVICE_ACCOUNT_KEY", KEY)
        .env("GOOGLE_BASE_URL", format!("http://{}", minio.address()))
        .env("RESLICE_TEST_GCS", format!("gs://{BUCKET}"));
    Ok(())
}
