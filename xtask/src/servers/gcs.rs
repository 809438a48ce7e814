//! A stand-in for Google Cloud Storage: a bucket of MinIO that anyone may use.
//!
//! Google's XML API lists, reads and uploads as S3 does. MinIO knows neither Google's tokens nor its conditions.

use std::process::Command;

use anyhow::{Context, Result};

use super::minio::{self, Minio};
use super::process::forget_variables;
use crate::environments::CURL;
use crate::shell::{self, succeed};

/// The client percent-encodes a hyphen in this name, and MinIO does not decode it.
const BUCKET: &str = "reslicegcs";
/// With this key the client asks nobody for a token.
const KEY: &str =
    r#"{"disable_oauth": true, "client_email": "", "private_key": "", "private_key_id": ""}"#;

/// Makes the bucket, and points `command` at it and at no other server. `RESLICE_TEST_GCS` is its URL.
pub(super) fn configure(minio: &Minio, command: &mut Command) -> Result<()> {
    let policy = format!(
        r#"{{"Version": "2012-10-17", "Statement": [{{"Effect": "Allow", "Principal": "*", "Action": "s3:*",
            "Resource": ["arn:aws:s3:::{BUCKET}", "arn:aws:s3:::{BUCKET}/*"]}}]}}"#
    );
    for (path, body) in [(BUCKET, ""), (&format!("{BUCKET}?policy="), &policy)] {
        put(minio, path, body).context("cannot make a bucket")?;
    }
    forget_variables(command, "GOOGLE_");
    command
        .env_remove("SERVICE_ACCOUNT")
        .env("GOOGLE_SERVICE_ACCOUNT_KEY", KEY)
        .env("GOOGLE_BASE_URL", format!("http://{}", minio.address()))
        .env("RESLICE_TEST_GCS", format!("gs://{BUCKET}"));
    Ok(())
}

/// Sends `body` to `path`, signed with MinIO's key.
fn put(server: &Minio, path: &str, body: &str) -> Result<()> {
    let flags = "--disable --silent --show-error --fail --noproxy * --request PUT --aws-sigv4 aws:amz:us-east-1:s3";
    succeed(
        shell::command(CURL.program("curl")?, flags)
            .args(["--user", &format!("{}:{}", minio::KEY, minio::SECRET)])
            .args(["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"])
            .args(["--data", body])
            .arg(format!("http://{}/{path}", server.address())),
    )
}
