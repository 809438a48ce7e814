//! Lists, reads, maps, stages and commits files, wherever they are kept. Knows nothing of tensors.
//!
//! Every call blocks. The features `s3`, `gcs`, `azure` and `hdfs` let [`Location::parse`] take `s3://`, `gs://`, `az://`
//! and `hdfs://` URLs.
//! The feature `hub` adds `hf://`, for reading models on the Hugging Face hub.
//!
//! ```
//! use reslice_store::Location;
//!
//! let folder = tempfile::tempdir()?;
//! std::fs::write(folder.path().join("latest"), "global_step20")?;
//! let file = Location::local(folder.path()).join("latest").open()?;
//! assert_eq!(file.slice(11, 2)?.read_all()?, b"20");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod budget;
mod chain;
mod checksum;
mod decode;
mod error;
mod local;
mod location;
mod model_name;
mod parallel;
mod privacy;
#[cfg(any(feature = "objects", feature = "hdfs"))]
mod remote;
mod sink;
mod span;
mod spill;
mod staging;
mod store;
mod url;
mod writer;

pub use checksum::{Checksum, ChecksumId, ChecksumList, ChecksumNumbers, ChecksumRef, Covered};
pub use decode::Codec;
pub use error::{Error, Result};
pub use local::guard_mappings;
pub use location::Location;
pub use privacy::{Permissions, Privacy};
pub use sink::{Destination, Sink};
pub use span::{Lent, Source, Span};
pub use staging::{Layout, RECORDS_FOLDER, Staging, StagingOptions, is_staging_name};
pub use store::{Entry, Stat, Store};
pub use writer::{Claim, Existing, Folders, Kind, Objects, Rename, Standing, Upload, Writer};
