//! Picks the store that a URL names.

use crate::{Error, Location, Result};

/// `None` if `text` is no URL, and so a local path.
pub(crate) fn parse(text: &str) -> Option<Result<Location>> {
    let (scheme, rest) = text.split_once("://")?;
    if scheme.is_empty() || !scheme.chars().all(|letter| letter.is_ascii_alphanumeric() || "+-".contains(letter)) {
        return None;
    }
    let (host, _) = rest.split_once('/').unwrap_or((rest, ""));
    // A secret may hold a slash, which would end the host early.
    if host.contains('@') || (scheme.eq_ignore_ascii_case("s3") && host.contains(':')) {
        let reason = "a URL may not hold credentials, nor an S3 URL a port; set those in the environment";
        return Some(Err(Error::refused(format!("{scheme}://..."), reason)));
    }
    Some(open(&scheme.to_ascii_lowercase(), host, &rest[host.len()..]))
}

fn open(scheme: &str, host: &str, path: &str) -> Result<Location> {
    let refused = |reason: String| Err(Error::refused(format!("{scheme}://{host}{path}"), reason));
    match scheme {
        #[cfg(feature = "s3")]
        "s3" => crate::remote::s3::locate(host, path),
        #[cfg(feature = "hdfs")]
        "hdfs" => crate::remote::hdfs::locate(host, path),
        _ if ["s3", "hdfs"].contains(&scheme) => refused(format!("this build lacks the `{scheme}` feature")),
        _ => refused(format!("{scheme}:// is not supported; give a local path, s3://BUCKET/KEY or hdfs://HOST/PATH")),
    }
}
