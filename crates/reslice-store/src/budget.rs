//! The memory that a job on a remote store may take, and how it is shared out.

const MIB: u64 = 1 << 20;

/// The bytes that a job on a remote store may take in all, besides the index of its checkpoint.
pub const TOTAL: u64 = 128 * MIB;
/// For the blocks being read, gathered and cast, and the buffers of their connections.
pub const BLOCKS: u64 = TOTAL - PROGRAM - CACHE - PARTS - SMALL_OBJECTS;
/// For the parts of all uploads, whether they are being filled or sent.
pub const PARTS: u64 = 30 * MIB;
/// For small objects that wait whole, to go in one request.
pub const SMALL_OBJECTS: u64 = 4 * MIB;
/// For small reads, such as headers.
pub const CACHE: u64 = 6 * MIB;
/// For code and stacks.
const PROGRAM: u64 = 18 * MIB;
