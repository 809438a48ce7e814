//! The `reslice` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    ExitCode::from(reslice_cli::run(std::env::args_os()))
}
