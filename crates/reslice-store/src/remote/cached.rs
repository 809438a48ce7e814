//! Makes the many small reads of header parsing cost few requests.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::lock;
use crate::{Error, Location, Result, Source};

/// The bytes that all sources together keep.
const CAPACITY: usize = crate::budget::CACHE as usize;
/// A read of this size goes straight to the store.
const LARGE: usize = 64 << 10;
/// Read-ahead starts here, and doubles for as long as each miss follows the last.
const FIRST_WINDOW: u64 = 8 << 10;
const LAST_WINDOW: u64 = 256 << 10;
/// A zip is read backwards from its end, so this much of a file's end is fetched as one.
const TAIL: u64 = 64 << 10;
/// How long a check stands if nothing is read, since thousands of spans may ask about one file in turn.
const CHECK_LIFE: Duration = Duration::from_secs(1);

static CACHE: Mutex<Cache> = Mutex::new(Cache {
    extents: BTreeMap::new(),
    oldest_first: VecDeque::new(),
    bytes: 0,
});

/// What tells a file's content from all others, and an offset in it.
type Key = (Arc<str>, u64);

struct Cache {
    extents: BTreeMap<Key, Arc<Vec<u8>>>,
    oldest_first: VecDeque<Key>,
    bytes: usize,
}

impl Cache {
    fn insert(&mut self, key: Key, extent: Arc<Vec<u8>>) {
        if extent.len() <= self.extents.get(&key).map_or(0, |known| known.len()) {
            return;
        }
        self.bytes += extent.len();
        match self.extents.insert(key.clone(), extent) {
            Some(replaced) => self.bytes -= replaced.len(),
            None => self.oldest_first.push_back(key),
        }
        while self.bytes > CAPACITY
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.bytes -= self
                .extents
                .remove(&oldest)
                .map_or(0, |extent| extent.len());
        }
    }

    /// The extent that holds the byte at `offset`, and where it starts.
    fn find(&self, content: &Arc<str>, offset: u64) -> Option<(u64, Arc<Vec<u8>>)> {
        let (&(_, start), extent) = self
            .extents
            .range((content.clone(), 0)..=(content.clone(), offset))
            .next_back()?;
        (offset - start < extent.len() as u64).then(|| (start, extent.clone()))
    }
}

/// A remote file, which `inner` is only asked about within its size.
pub(super) struct Cached<S> {
    inner: S,
    content: Arc<str>,
    last_miss: Mutex<Range<u64>>,
    checked: Mutex<Option<Instant>>,
}

impl<S: Source> Cached<S> {
    /// `head` is as much of the file's start as opening it brought along.
    /// With a `version` that names its content, a file that is opened again finds what was read before.
    pub(super) fn new(inner: S, version: Option<String>, head: Vec<u8>) -> Self {
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);
        let content: Arc<str> = version
            .unwrap_or_else(|| NEXT_NUMBER.fetch_add(1, Ordering::Relaxed).to_string())
            .into();
        let last_miss = Mutex::new(0..head.len() as u64);
        lock(&CACHE).insert((content.clone(), 0), Arc::new(head));
        Self {
            inner,
            content,
            last_miss,
            checked: Mutex::default(),
        }
    }

    fn fetch_around(&self, offset: u64, len: u64) -> Result<(u64, Arc<Vec<u8>>)> {
        let mut last = lock(&self.last_miss);
        let window = if offset == last.end {
            2 * (last.end - last.start)
        } else {
            0
        };
        let end = offset
            .saturating_add(window.clamp(FIRST_WINDOW, LAST_WINDOW).max(len))
            .min(self.size());
        let start = if end == self.size() {
            offset.min(end.saturating_sub(TAIL))
        } else {
            offset
        };
        *last = start..end;
        drop(last);
        let mut extent = vec![0; (end - start) as usize];
        self.inner.read_at(start, &mut extent)?;
        let extent = Arc::new(extent);
        lock(&CACHE).insert((self.content.clone(), start), extent.clone());
        Ok((start, extent))
    }
}

impl<S: Source> Source for Cached<S> {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn size(&self) -> u64 {
        self.inner.size()
    }

    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        let needed = offset.saturating_add(buffer.len() as u64);
        if needed > self.size() {
            return Err(Error::Short {
                path: self.name().into(),
                len: self.size(),
                needed,
            });
        }
        *lock(&self.checked) = None;
        while !buffer.is_empty() {
            let found = lock(&CACHE).find(&self.content, offset);
            let (start, extent) = match found {
                Some(found) => found,
                None if buffer.len() >= LARGE => return self.inner.read_at(offset, buffer),
                None => self.fetch_around(offset, buffer.len() as u64)?,
            };
            let available = &extent[(offset - start) as usize..];
            let (head, rest) = buffer.split_at_mut(available.len().min(buffer.len()));
            head.copy_from_slice(&available[..head.len()]);
            offset += head.len() as u64;
            buffer = rest;
        }
        Ok(())
    }

    fn check_unchanged(&self) -> Result<()> {
        let mut checked = lock(&self.checked);
        if checked.is_none_or(|time| time.elapsed() > CHECK_LIFE) {
            self.inner.check_unchanged()?;
            *checked = Some(Instant::now());
        }
        Ok(())
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn location(&self) -> Option<Location> {
        self.inner.location()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each byte follows from its offset. Notes the size of each request.
    #[derive(Default)]
    struct Counting(Mutex<Vec<usize>>);

    impl Source for Counting {
        fn name(&self) -> &str {
            "counting"
        }

        fn size(&self) -> u64 {
            3_000_001
        }

        fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
            assert!(offset + buffer.len() as u64 <= self.size());
            lock(&self.0).push(buffer.len());
            (offset..)
                .zip(buffer)
                .for_each(|(at, byte)| *byte = (at % 251) as u8);
            Ok(())
        }
    }

    fn read(source: &impl Source, offset: u64, len: usize) {
        let mut bytes = vec![0; len];
        source.read_at(offset, &mut bytes).unwrap();
        assert!(
            (offset..)
                .zip(bytes)
                .all(|(at, byte)| byte == (at % 251) as u8),
            "{len} bytes at {offset}"
        );
    }

    #[test]
    fn reads_are_right_and_small_ones_share_requests() {
        let source = Cached::new(Counting::default(), Some("v1".into()), Vec::new());
        (0..500).for_each(|index| read(&source, index * 100, 100));
        read(&source, source.size() - 22, 22);
        read(&source, source.size() - 5000, 4000);
        read(&source, 1_000_000, 100_000);
        assert_eq!(
            *lock(&source.inner.0),
            [8 << 10, 16 << 10, 32 << 10, 64 << 10, 100_000]
        );

        for (version, requests) in [("v1", 0), ("v2", 1)] {
            let again = Cached::new(Counting::default(), Some(version.into()), Vec::new());
            read(&again, 100, 100);
            assert_eq!(lock(&again.inner.0).len(), requests);
        }

        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let len = random.usize(..2 * LARGE) >> random.u32(..12);
            read(&source, random.u64(..=source.size() - len as u64), len);
        }
    }
}
