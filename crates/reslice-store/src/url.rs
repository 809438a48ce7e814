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
            let reason = "a URL may not hold credentials, nor an S3 URL a port; set those in the environment";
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
    let host = rest.split('/').next().unwrap_or_default();
    let after_address = host.rsplit(']').next().unwrap_or_default();
    let Some((_, port)) = after_address.split_once(':') else {
        return is_url && host.contains('@');
    };
    // A secret may hold a slash, which ends the host early.
    let is_name_node = scheme == "hdfs" && port.parse::<u16>().is_ok();
    (rest.contains('@') && !is_name_node) || (is_url && scheme.starts_with("s3"))
}

fn open(scheme: &str, host: &str, path: &str) -> Result<Location> {
    let refused = |reason: String| Err(Error::refused(format!("{scheme}://{host}{path}"), reason));
    match scheme {
        #[cfg(feature = "s3")]
        "s3" | "s3a" => crate::remote::s3::locate(scheme, host, path),
        #[cfg(feature = "hdfs")]
        "hdfs" => crate::remote::hdfs::locate(host, path),
        #[cfg(feature = "hub")]
        "hf" => crate::remote::hub::locate(&format!("{host}{path}")),
        #[cfg(not(feature = "hub"))]
        "hf" => refused("this build lacks the `hub` feature".into()),
        _ if ["s3", "hdfs"].contains(&scheme) => {
            refused(format!("this build lacks the `{scheme}` feature"))
        }
        _ => refused(format!(
            "{scheme}:// is not supported; give a local path, hf://ORG/NAME, s3://BUCKET/KEY or hdfs://HOST/PATH"
        )),
    }
}
