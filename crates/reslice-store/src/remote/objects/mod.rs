//! What S3, GCS, Azure and the hub share: one store over any client of the `object_store` library.
//!
//! A provider builds its client with [`retries`] and [`Connector`], implements [`Provider`], and calls [`locate`].
//! A store that only reads byte ranges uses a [`Reader`].

mod bucket;
mod fault;
mod object;
mod transport;
mod upload;

use object_store::ObjectStore;
use object_store::list::PaginatedListStore;
use object_store::multipart::MultipartStore;

pub(super) use self::bucket::locate;
pub(super) use self::fault::Fault;
pub(super) use self::object::Reader;
#[allow(unused_imports)]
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
}
