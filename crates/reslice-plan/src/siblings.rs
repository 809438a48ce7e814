//! Finds the segments of different files that read the same bytes, or bytes in between each other's.

use std::collections::HashMap;
use std::ops::Range;

use crate::FilePlan;

/// A file and a segment of it.
pub(crate) type Place = (usize, usize);

/// The families of segments, of `least_len` bytes or more, that are linked by overlapping footprints.
pub(crate) fn siblings(files: &[FilePlan], wave: Range<usize>, least_len: u64) -> Vec<Vec<Place>> {
    let mut prints: Vec<_> = wave
        .flat_map(|file| {
            files[file]
                .footprints
                .iter()
                .map(move |print| (print, (file, print.segment)))
        })
        .filter(|&(_, (file, segment))| files[file].file.segments[segment].byte_len() >= least_len)
        .collect();
    prints.sort_unstable_by_key(|(print, place)| (print.source, print.range.start, *place));
    let mut links = Links::default();
    let mut open: Option<(usize, u64, Place)> = None;
    for (print, place) in prints {
        open = Some(match open {
            Some((source, end, first)) if source == print.source && print.range.start < end => {
                links.join(first, place);
                (source, end.max(print.range.end), first)
            }
            _ => (print.source, print.range.end, place),
        });
    }
    links.families()
}

/// A union-find over places.
#[derive(Default)]
struct Links(HashMap<Place, Place>);

impl Links {
    fn root(&mut self, mut place: Place) -> Place {
        loop {
            let parent = *self.0.entry(place).or_insert(place);
            if parent == place {
                return place;
            }
            self.0.insert(place, self.0[&parent]);
            place = parent;
        }
    }

    fn join(&mut self, a: Place, b: Place) {
        let a = self.root(a);
        let b = self.root(b);
        self.0.insert(b, a);
    }

    /// Two segments of one file cannot advance together, so the nth of each file goes with the nth of the others.
    fn families(mut self) -> Vec<Vec<Place>> {
        let places: Vec<Place> = self.0.keys().copied().collect();
        let mut rooted: Vec<_> = places
            .into_iter()
            .map(|place| (self.root(place), place))
            .collect();
        rooted.sort_unstable();
        let mut families: Vec<Vec<Place>> = Vec::new();
        for linked in rooted.chunk_by(|a, b| a.0 == b.0) {
            let first = families.len();
            for of_file in linked.chunk_by(|a, b| a.1.0 == b.1.0) {
                families.resize_with(families.len().max(first + of_file.len()), Vec::new);
                of_file
                    .iter()
                    .zip(&mut families[first..])
                    .for_each(|(&(_, place), family)| family.push(place));
            }
        }
        families
    }
}
