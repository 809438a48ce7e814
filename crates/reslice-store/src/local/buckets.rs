//! Recognizes a mounted bucket that takes a file's bytes only in order, and so cannot hold a staged output.
//!
//! Mountpoint for Amazon S3 (doc/SEMANTICS.md) refuses any other write, and renames no folder. goofys refuses such
//! writes too. Mounts that buffer whole files, such as s3fs and gcsfuse, take them and are not refused.

use std::fs;
use std::path::{Path, PathBuf};

use crate::{Error, Result};

/// Fails if `target`, a canonical path, lies in such a mount.
pub(super) fn refuse_sequential(target: &Path) -> Result<()> {
    // A system without these tables has no such mounts that could be recognized.
    let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
    match objection(target, &read("/proc/self/mountinfo"), &read("/etc/fstab")) {
        Some(reason) => Err(Error::refused(target.display(), reason)),
        None => Ok(()),
    }
}

/// One line of `mountinfo`, as proc(5) describes it.
struct Mount<'a> {
    /// The folder of the file system that shows at `point`. It is `/`, but for a bind mount.
    root: PathBuf,
    point: PathBuf,
    kind: &'a str,
    source: String,
}

impl<'a> Mount<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (place, file_system) = line.split_once(" - ")?;
        let mut place = place.split(' ').skip(3);
        let mut file_system = file_system.split(' ');
        Some(Self {
            root: unescape(place.next()?).into(),
            point: unescape(place.next()?).into(),
            kind: file_system.next()?,
            source: unescape(file_system.next()?),
        })
    }
}

fn objection(target: &Path, mountinfo: &str, fstab: &str) -> Option<String> {
    // A later mount hides what an earlier one has at or under its point.
    let mount = mountinfo
        .lines()
        .filter_map(Mount::parse)
        .filter(|mount| target.starts_with(&mount.point))
        .max_by_key(|mount| mount.point.components().count())?;
    let (program, bucket) = match (mount.kind, mount.source.as_str()) {
        ("fuse.mountpoint-s3", _) | ("fuse", "mountpoint-s3") => {
            ("Mountpoint for S3", bucket_in_fstab(fstab, &mount.point))
        }
        // The source is `BUCKET` or `BUCKET:PREFIX`, or a URL for another cloud.
        ("fuse.goofys", source) if source.contains("://") => ("goofys", None),
        ("fuse.goofys", source) => ("goofys", Some(source.replacen(':', "/", 1))),
        _ => return None,
    };
    let within_root = target.strip_prefix(&mount.point).ok()?;
    let path = mount.root.join(within_root);
    let key = path.to_string_lossy();
    let key = key.trim_end_matches('/');
    let advice = match bucket {
        Some(bucket) => format!("s3://{}{key} instead", bucket.trim_end_matches('/')),
        None => format!("s3://BUCKET{key} instead, with the mount's bucket and prefix for BUCKET"),
    };
    Some(format!(
        "{} is a bucket mounted with {program}, which allows only sequential writes; write to {advice}",
        mount.point.display()
    ))
}

/// Mountpoint keeps its bucket out of `mountinfo`, but a line of `fstab` names it as `s3://BUCKET/PREFIX`.
fn bucket_in_fstab(fstab: &str, point: &Path) -> Option<String> {
    fstab.lines().find_map(|line| {
        let mut fields = line.split_whitespace();
        let bucket = fields.next()?.strip_prefix("s3://")?;
        let is_for_point = Path::new(&unescape(fields.next()?)) == point;
        is_for_point.then(|| unescape(bucket))
    })
}

/// Both tables write these four characters in octal.
fn unescape(field: &str) -> String {
    field
        .replace("\\040", " ")
        .replace("\\011", "\t")
        .replace("\\012", "\n")
        .replace("\\134", "\\")
}

#[cfg(test)]
mod tests {
    use super::*;

    const MOUNTINFO: &str = r"22 1 259:1 / / rw,relatime shared:1 - ext4 /dev/root rw
90 22 0:51 / /mnt/s3 rw,nosuid,nodev,noatime shared:48 - fuse mountpoint-s3 rw,user_id=0,group_id=0
91 90 0:52 / /mnt/s3/scratch rw - tmpfs tmpfs rw
92 22 0:51 /team/a /my\040data rw - fuse mountpoint-s3 rw,user_id=0,group_id=0
93 22 0:53 / /mnt/listed rw - fuse mountpoint-s3 rw,user_id=0,group_id=0
94 22 0:54 / /mnt/goofys rw - fuse.goofys runs:llama/ rw,user_id=0,group_id=0
95 22 0:55 / /mnt/s3fs rw - fuse.s3fs s3fs rw,user_id=0,group_id=0
96 22 0:56 / /mnt/hidden rw - fuse mountpoint-s3 rw,user_id=0,group_id=0
97 96 0:57 / /mnt/hidden rw - nfs4 server:/export rw";
    const FSTAB: &str = "# s3://old /mnt/listed mount-s3 rw 0 0
s3://models/exports/\t/mnt/listed/  mount-s3 _netdev,nosuid,nodev,rw 0 0";

    #[test]
    fn a_sequential_mount_is_refused_with_the_url_to_use() {
        for (target, url) in [
            ("/mnt/s3/run/out", "s3://BUCKET/run/out instead, with"),
            ("/mnt/s3", "s3://BUCKET instead, with"),
            ("/my data/out", "s3://BUCKET/team/a/out instead, with"),
            ("/mnt/listed/a.pt", "s3://models/exports/a.pt instead"),
            ("/mnt/goofys/out", "s3://runs/llama/out instead"),
        ] {
            let reason = objection(Path::new(target), MOUNTINFO, FSTAB).unwrap();
            assert!(reason.contains(url), "{target}: {reason}");
        }
    }

    #[test]
    fn other_mounts_are_not_refused() {
        for target in [
            "/home/out",
            "/mnt/s3fs/out",
            "/mnt/s3/scratch/out",
            "/mnt/hidden/out",
        ] {
            assert_eq!(objection(Path::new(target), MOUNTINFO, FSTAB), None);
        }
    }
}
