//! The calls that differ between systems, and the shares of the limit on open files.

use std::fs::File;
use std::io;
use std::path::Path;

use rustix::process::{Pid, Resource, getrlimit, test_kill_process};

/// A quarter of the process's limit on open files. Sources get one such share, and outputs another.
pub(super) fn descriptor_share() -> usize {
    (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4).clamp(1, 4096) as usize
}

pub(crate) fn host_name() -> String {
    rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned()
}

/// Differs between machines, and after each start of one. Only Linux has it.
pub(crate) fn boot_id() -> Option<String> {
    let text = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(text.trim().to_owned()).filter(|id| !id.is_empty())
}

/// Where a process's number has meaning: containers on one host may share its name, and not its numbers.
pub(crate) fn machine() -> String {
    let boot = boot_id().unwrap_or_default();
    let namespace = std::fs::read_link("/proc/self/ns/pid").unwrap_or_default();
    format!("{} {boot} {}", host_name(), namespace.display())
}

/// Whether `process` is a number that no process of this [`machine`] has.
pub(crate) fn has_ended(process: &str) -> bool {
    let number = process.parse().ok().filter(|&number: &i32| number > 0);
    number
        .and_then(Pid::from_raw)
        .is_some_and(|process| test_kill_process(process) == Err(rustix::io::Errno::SRCH))
}

/// Whether other machines may change this file, unseen by this one's locks and mappings.
#[cfg(target_os = "linux")]
pub(super) fn is_on_network(file: &File) -> bool {
    // A list of the local ones, since there are far more kinds of network file systems.
    const LOCAL: [u32; 12] = [
        0xEF53,      // ext2, ext3, ext4
        0x5846_5342, // XFS
        0x9123_683E, // Btrfs
        0x0102_1994, // tmpfs
        0x8584_58F6, // ramfs
        0x794C_7630, // overlayfs
        0x2FC1_2FC1, // ZFS
        0xF2F5_2010, // F2FS
        0xCA45_1A4E, // bcachefs
        0x7371_7368, // SquashFS
        0x2011_BAB0, // exFAT
        0x4D44,      // FAT
    ];
    !rustix::fs::fstatfs(file).is_ok_and(|system| LOCAL.contains(&(system.f_type as u32)))
}

#[cfg(not(target_os = "linux"))]
pub(super) fn is_on_network(file: &File) -> bool {
    !rustix::fs::fstatfs(file)
        .is_ok_and(|system| system.f_flags as u64 & libc::MNT_LOCAL as u64 != 0)
}

pub(super) fn is_mount_point(folder: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;

    // A bind mount can have the device of its parent.
    #[cfg(target_os = "linux")]
    {
        use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};
        let found = statx(CWD, folder, AtFlags::empty(), StatxFlags::empty());
        if found.is_ok_and(|found| found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)) {
            return true;
        }
    }
    let device = |path: &Path| path.metadata().ok().map(|metadata| metadata.dev());
    folder
        .parent()
        .is_none_or(|parent| device(parent) != device(folder))
}

/// Keeps a cold disk busy while the threads write. Scattered reads start no read-ahead, so they lose nothing.
#[cfg(target_os = "linux")]
pub(super) fn widen_read_ahead(file: &File) {
    // Only a hint, so a file system may refuse it.
    let _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::Sequential);
}

#[cfg(not(target_os = "linux"))]
pub(super) fn widen_read_ahead(_: &File) {}

/// Sizes a new file, and reserves its blocks where the file system can.
pub(super) fn preallocate(file: &File, len: u64) -> io::Result<()> {
    // Going past this limit would raise SIGXFSZ, which kills.
    if getrlimit(Resource::Fsize)
        .current
        .is_some_and(|limit| len > limit)
    {
        return Err(rustix::io::Errno::FBIG.into());
    }
    #[cfg(target_os = "linux")]
    {
        use rustix::io::Errno;
        match rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, len) {
            Ok(()) => return Ok(()),
            Err(full @ (Errno::NOSPC | Errno::DQUOT | Errno::FBIG)) => return Err(full.into()),
            Err(_) => {}
        }
    }
    file.set_len(len)
}

/// Starts writing a range to the disk, and does not wait. A `len` of 0 means up to the end.
#[cfg(target_os = "linux")]
pub(super) fn start_write_back(file: &File, offset: u64, len: u64) {
    use std::os::fd::AsRawFd;

    // SAFETY: the descriptor is open, and the call takes no pointer. The later fsync reports any failure.
    unsafe {
        libc::sync_file_range(
            file.as_raw_fd(),
            offset as _,
            len as _,
            libc::SYNC_FILE_RANGE_WRITE,
        )
    };
}

#[cfg(not(target_os = "linux"))]
pub(super) fn start_write_back(_: &File, _: u64, _: u64) {}

/// Closes a file and reports failure, which is how NFS tells of a write that was lost.
pub(super) fn close(file: File) -> io::Result<()> {
    use std::os::fd::IntoRawFd;

    // SAFETY: the descriptor is owned here, and is not used again.
    if unsafe { libc::close(file.into_raw_fd()) } == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}
