//! The `reslice` command.

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod allocator;
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
mod static_glibc;

use std::process::ExitCode;

fn main() -> ExitCode {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    allocator::free_large_blocks_at_once();
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    static_glibc::use_built_in_lookups();
    ExitCode::from(reslice_cli::run(std::env::args_os()))
}
