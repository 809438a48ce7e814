//! Python pickles as inert data: read them without running them, edit them, and write them again.
//!
//! A global is only a name, and a call is only a node that holds its callee, arguments, state and items. So any
//! class can be read and written back, with its shared parts and cycles. No input makes this crate recurse deeply.
//! A pickle of millions of small objects is read as a [`Stream`], which never holds them all.
//!
//! ```
//! use reslice_pickle::{Value, parse, write};
//!
//! // pickle.dumps(argparse.Namespace(lr=0.5), protocol=2)
//! let bytes = b"\x80\x02cargparse\nNamespace\n)\x81}X\x02\0\0\0lrG?\xe0\0\0\0\0\0\0sb.";
//! let (args, used) = parse(bytes)?;
//! assert_eq!(used, bytes.len());
//! assert_eq!(args.class_name(), Some("Namespace"));
//! assert_eq!(args.attr("lr").and_then(|lr| lr.as_f64()), Some(0.5));
//!
//! let edited = Value::dict([("args", args.with_attr("seed", 7))]);
//! let (again, _) = parse(&write(&edited, &mut |_| None)?)?;
//! assert_eq!(again, edited);
//! # Ok::<(), reslice_pickle::Error>(())
//! ```

mod access;
mod arena;
mod audit;
mod build;
mod compare;
mod debug;
mod error;
mod opcode;
mod peek;
mod read;
mod value;
mod write;

pub use audit::Audit;
pub use compare::MAX_COMPARED;
pub use error::Error;
pub use peek::Peek;
pub use read::{MAX_PICKLE_BYTES, Stream, parse, parse_with_context};
pub use value::{CallForm, Identity, Kind, Shared, Value};
pub use write::write;
