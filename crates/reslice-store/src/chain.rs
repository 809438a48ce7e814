//! Several spans read as one.

use std::ops::Range;
use std::sync::Arc;

use crate::{Covered, Error, Lent, Location, Result, Source, Span};

pub(crate) struct Chain {
    spans: Vec<Span>,
    ends: Vec<u64>,
    coverage: Vec<Covered>,
}

impl Chain {
    pub(crate) fn new(spans: Vec<Span>) -> Self {
        let running_total = |end: &mut u64, span: &Span| {
            *end = end.saturating_add(span.len());
            Some(*end)
        };
        let ends: Vec<u64> = spans.iter().scan(0, running_total).collect();
        let mut coverage = Vec::new();
        for (span, end) in spans.iter().zip(&ends).filter(|(span, _)| !span.is_empty()) {
            let in_chain = |offset: u64| end - span.len() + (offset - span.start());
            for covered in
                Covered::within(&**span.source(), span.start()..span.start() + span.len())
            {
                coverage.push(Covered {
                    range: in_chain(covered.range.start)..in_chain(covered.range.end),
                    ..covered
                });
            }
        }
        Self {
            spans,
            ends,
            coverage,
        }
    }

    /// The span that holds byte `offset`, and where in it.
    fn find(&self, offset: u64) -> Option<(&Span, u64)> {
        let index = self.ends.partition_point(|&end| end <= offset);
        let span = self.spans.get(index)?;
        Some((span, offset - (self.ends[index] - span.len())))
    }
}

impl Source for Chain {
    fn name(&self) -> &str {
        self.spans.first().map_or("", Span::name)
    }

    fn size(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }

    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        let needed = offset.saturating_add(buffer.len() as u64);
        while !buffer.is_empty() {
            let short = || Error::Short {
                path: self.name().into(),
                len: self.size(),
                needed,
            };
            let (span, within) = self.find(offset).ok_or_else(short)?;
            let (head, rest) =
                buffer.split_at_mut((span.len() - within).min(buffer.len() as u64) as usize);
            span.read_at(within, head)?;
            offset += head.len() as u64;
            buffer = rest;
        }
        Ok(())
    }

    fn lend(&self, offset: u64, len: usize) -> Option<Lent<'_>> {
        let (span, within) = self.find(offset)?;
        (len as u64 <= span.len() - within)
            .then(|| span.source().lend(span.start() + within, len))?
    }

    fn check_unchanged(&self) -> Result<()> {
        let runs = self
            .spans
            .chunk_by(|a, b| Arc::ptr_eq(a.source(), b.source()));
        runs.filter_map(<[Span]>::first)
            .try_for_each(|span| span.source().check_unchanged())
    }

    fn is_remote(&self) -> bool {
        self.spans
            .first()
            .is_some_and(|span| span.source().is_remote())
    }

    fn location(&self) -> Option<Location> {
        self.spans.first()?.source().location()
    }

    fn first_covered(&self, range: Range<u64>) -> Option<Covered> {
        Covered::first_of(&self.coverage, range)
    }
}
