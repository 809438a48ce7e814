//! What glibc's allocator must be told, so that the memory of a large index goes back to the system.

/// Blocks of this size and more get a mapping of their own.
const LARGE_BYTES: libc::c_int = 1 << 20;

/// Keeps large blocks out of the heap.
///
/// By default the limit rises to the largest block that was freed, up to 32 MiB. The tables of one phase of a job then
/// leave holes that the next cannot use: a third more memory for 100,000 tensors.
pub(crate) fn free_large_blocks_at_once() {
    // SAFETY: these calls take plain numbers, and only change how later blocks are placed.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, LARGE_BYTES);
        // Smaller blocks come and go with each tile, and must not make the heap shrink and grow each time.
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 * LARGE_BYTES);
    }
}
