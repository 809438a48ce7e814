//! What the static Linux binary must tell its own copy of glibc.

use std::ffi::{c_char, c_int};

unsafe extern "C" {
    /// From glibc's `nss.h`. It overrides one line of `/etc/nsswitch.conf` for this process.
    fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
}

/// Looks up hosts and users only in the ways that are built in.
///
/// For any other way, such as `myhostname` or `sss`, glibc would load a library of the machine's own glibc. That
/// can crash when the two versions differ.
pub(crate) fn use_built_in_lookups() {
    for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files")] {
        // SAFETY: both strings end in a zero byte and outlive the call.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}
