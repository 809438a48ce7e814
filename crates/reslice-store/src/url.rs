//! Picks the store that a URL names.

use crate::{Error, Location, Result};

/// `None` if `text` is no URL, and so a local path.
pub(crate) fn parse(text: &str) -> Option<Result<Location>> {
    let (scheme, rest) = text.split_once("://")?;
    if scheme.is_empty()
        || !scheme
            .chars()
            .all(|letter| letter.is_ascii_alphanumeric() || "+-".contains(letter))
    {
        return None;
    }
    let (host, _) = rest.split_once('/').unwrap_or((rest, ""));
    Some(open(
        &scheme.to_ascii_lowercase(),
        host,
        &rest[host.len()..],
    ))
}

/// Fails, without repeating them, if a URL anywhere in `text` holds credentials.
pub(crate) fn refuse_credentials(text: &str) -> Result<()> {
    for (colon, _) in text.match_indices(":/") {
        let scheme = text[..colon]
            .rsplit(|letter: char| !letter.is_ascii_alphanumeric())
            .next()
            .unwrap_or_default();
        if !scheme.is_empty() && has_credentials(&scheme.to_ascii_lowercase(), &text[colon + 2..]) {
            let reason = "a URL may not hold credentials, nor a bucket's URL a port; set those in the environment";
            return Err(Error::refused(format!("{scheme}://..."), reason));
        }
    }
    Ok(())
}

/// `rest` is what follows the first slash.
fn has_credentials(scheme: &str, rest: &str) -> bool {
    // Python's pathlib, for one, makes one slash of the two.
    let (is_url, rest) = rest
        .strip_prefix('/')
        .map_or((false, rest), |rest| (true, rest));
    if is_signed(rest) {
        return true;
    }
    let host = rest.split('/').next().unwrap_or_default();
    let after_address = host.rsplit(']').next().unwrap_or_default();
    let Some((_, port)) = after_address.split_once(':') else {
        return is_url && host.contains('@');
    };
    // A secret may hold a slash, which ends the host early.
    let is_name_node = scheme == "hdfs" && port.parse::<u16>().is_ok();
    let is_bucket = scheme.starts_with("s3") || ["gs", "az"].contains(&scheme);
    (rest.contains('@') && !is_name_node) || (is_url && is_bucket)
}

/// Whether its query is Azure's SAS token, or that of a URL signed for S3 or GCS.
fn is_signed(url: &str) -> bool {
    const FIELDS: [&str; 4] = [
        "sig=",
        "signature=",
        "x-amz-signature=",
        "x-goog-signature=",
    ];
    let (_, query) = url.split_once('?').unwrap_or_default();
    let is_signature = |field: &str| FIELDS.iter().any(|name| field.starts_with(name));
    query.to_ascii_lowercase().split('&').any(is_signature)
}

fn open(scheme: &str, host: &str, path: &str) -> Result<Location> {
    let refused = |reason: String| Err(Error::refused(format!("{scheme}://{host}{path}"), reason));
    let lacks = |feature| refused(format!("this build lacks the `{feature}` feature"));
    #[allow(unreachable_patterns, reason = "a build may have every store")]
    match scheme {
        // Hadoop's `s3a://` becomes `s3://`, since a source is guarded by its spelling.
        #[cfg(feature = "s3")]
        "s3" | "s3a" => crate::remote::s3::locate(host, path),
        #[cfg(feature = "gcs")]
        "gs" => crate::remote::gcs::locate(host, path),
        #[cfg(feature = "azure")]
        "az" => crate::remote::azure::locate(host, path),
        #[cfg(feature = "hdfs")]
        "hdfs" | "viewfs" => crate::remote::hdfs::locate(scheme, host, path),
        #[cfg(feature = "hub")]
        "hf" => crate::remote::hub::locate(&format!("{host}{path}")),
        "s3" | "s3a" => lacks("s3"),
        "gs" => lacks("gcs"),
        "az" => lacks("azure"),
        "hdfs" | "viewfs" => lacks("hdfs"),
        "hf" => lacks("hub"),
        _ => refused(format!(
            "{scheme}:// is not supported; give a local path, hf://ORG/NAME, s3://BUCKET/KEY, gs://BUCKET/KEY, \
             az://CONTAINER/KEY or hdfs://HOST/PATH"
        )),
    }
}
