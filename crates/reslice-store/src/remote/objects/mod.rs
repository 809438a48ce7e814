//! What S3, GCS, Azure and the hub share: one store over any client of the `object_store` library.
//!
//! A provider builds its client with [`retries`] and [`Connector`], implements [`Provider`], and calls [`locate`].
//! A store that only reads byte ranges uses a [`Reader`].

mod adopted;
mod bucket;
mod fault;
mod listing;
mod object;
mod part;
mod target;
mod transport;
mod upload;
#[cfg(any(feature = "azure", feature = "gcs"))]
pub(super) mod variables;

use object_store::ObjectStore;
use object_store::list::PaginatedListStore;
use object_store::multipart::MultipartStore;

pub(super) use self::bucket::locate;
pub(super) use self::fault::Fault;
pub(super) use self::object::Reader;
pub(super) use self::transport::{Connector, retries};

/// What a bucket needs of the library's client.
pub(super) trait Client: ObjectStore + MultipartStore + PaginatedListStore {}

impl<T: ObjectStore + MultipartStore + PaginatedListStore> Client for T {}

/// What differs among the providers once their client is built.
pub(crate) trait Provider: Send + Sync + 'static {
    /// What errors call the server.
    fn server(&self) -> String;
    /// `text` without the secrets, since servers may quote a request's credentials in their answer.
    fn redact(&self, text: String) -> String;
    /// Better words than the general ones, such as the variable to check.
    fn explain(&self, fault: &Fault) -> Option<String>;
    /// Whether the parts of an unfinished upload go when the object of that name is deleted, as Azure's blocks do.
    fn keeps_parts_with_the_object(&self) -> bool {
        false
    }
}
