//! Builds what people download into `dist/`, and tries it as they would.

mod build;
mod from_source;
mod trial;

use std::fs;

use anyhow::Result;

use self::trial::Trial;
use crate::shell::repository;

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(clap::Args)]
pub(crate) struct Ship {
    /// Instead, try `cargo install`, the packaged crates and `pip install` on the last commit
    #[arg(long)]
    from_source: bool,
}

impl Ship {
    pub(crate) fn run(&self) -> Result<()> {
        let trial = Trial::new()?;
        if self.from_source {
            return from_source::try_each(&trial);
        }
        let dist = repository().join("dist");
        if dist.exists() {
            fs::remove_dir_all(&dist)?;
        }
        fs::create_dir(&dist)?;
        let archive = build::archive(&dist)?;
        trial.archive(&archive)?;
        let wheel = build::wheel(&dist)?;
        trial.wheel(&wheel)?;
        for file in [archive, wheel] {
            println!("built and tried {}", file.display());
        }
        Ok(())
    }
}
