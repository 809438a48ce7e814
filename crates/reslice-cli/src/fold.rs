//! Folds the rows of numbered layers and experts into one, such as `layers.{0-29}.mlp.up_proj.weight`.

use std::collections::BTreeMap;
use std::mem::take;

/// Further numbers in a name stay text, so that the work for a name is in proportion to its length.
const MOST_INDICES: usize = 6;
/// Transformer Engine numbers grouped experts so: `linear_fc1.weight7`.
const NUMBERED_WORDS: [&str; 2] = ["weight", "bias"];

/// Rows that are alike.
pub(crate) struct Folded<'a, T> {
    /// Every combination of its numbers names one of `rows`.
    pub(crate) name: String,
    /// Never empty.
    pub(crate) rows: Vec<&'a T>,
}

/// Folds the `rows` that have the same `facts`, and whose names differ only in indices. The result is in natural order.
pub(crate) fn fold<'a, T, F: Ord>(
    rows: impl IntoIterator<Item = &'a T>,
    name: impl Fn(&'a T) -> &'a str,
    facts: impl Fn(&'a T) -> F,
) -> Vec<Folded<'a, T>> {
    let mut alike: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for row in rows {
        let (texts, indices) = split(name(row));
        let indices = indices.into_iter().map(|index| vec![index]).collect();
        let rows = vec![row];
        let group = alike.entry((texts, facts(row))).or_default();
        group.push(Block { indices, rows });
    }
    let mut folded = Vec::new();
    for ((texts, _), mut blocks) in alike {
        for position in (0..texts.len() - 1).rev() {
            blocks = merge(blocks, position);
        }
        folded.extend(blocks.into_iter().map(|block| Folded {
            name: block.name(&texts),
            rows: block.rows,
        }));
    }
    folded.sort_by_cached_key(|folded| natural_order(name(folded.rows[0])));
    folded
}

/// A key by which `layers.2` comes before `layers.10`.
pub(crate) fn natural_order(name: &str) -> Vec<(usize, &[u8])> {
    let is_same_kind = |a: &u8, b: &u8| a.is_ascii_digit() == b.is_ascii_digit();
    let runs = name.as_bytes().chunk_by(is_same_kind);
    // Of two numbers, the shorter is the smaller.
    runs.map(|run| {
        (
            if run[0].is_ascii_digit() {
                run.len()
            } else {
                0
            },
            run,
        )
    })
    .collect()
}

/// The rows for all combinations of some indices.
struct Block<'a, T> {
    /// For each place in the name, its values in ascending order.
    indices: Vec<Vec<u64>>,
    /// The one with the lowest indices first.
    rows: Vec<&'a T>,
}

impl<T> Block<'_, T> {
    fn name(&self, texts: &[&str]) -> String {
        let mut name = texts[0].to_owned();
        for (values, text) in self.indices.iter().zip(&texts[1..]) {
            name += &braced(values);
            name += text;
        }
        name
    }
}

/// Joins the blocks that differ only at `position`, where each still has one value.
fn merge<T>(mut blocks: Vec<Block<'_, T>>, position: usize) -> Vec<Block<'_, T>> {
    blocks.sort_by_key(|block| block.indices[position][0]);
    let mut by_others: BTreeMap<_, (Vec<u64>, Vec<_>)> = BTreeMap::new();
    for mut block in blocks {
        let own = take(&mut block.indices[position]);
        let (values, rows) = by_others.entry(block.indices).or_default();
        values.extend(own);
        rows.extend(block.rows);
    }
    let merged = by_others.into_iter().map(|(mut indices, (values, rows))| {
        indices[position] = values;
        Block { indices, rows }
    });
    merged.collect()
}

/// The indices in `name`, and the texts before, between and after them. The 1 of `fc1` is no index.
fn split(name: &str) -> (Vec<&str>, Vec<u64>) {
    let mut texts = Vec::new();
    let mut indices = Vec::new();
    let mut text_start = 0;
    let mut part_start = 0;
    for part in name.split(['.', '/']) {
        let end = part_start + part.len();
        part_start = end + 1;
        let after_word = NUMBERED_WORDS
            .iter()
            .find_map(|word| part.strip_prefix(word));
        let digits = after_word.unwrap_or(part);
        // `07` and `+7` could not be spelled again from their value.
        if let Ok(index) = digits.parse::<u64>()
            && index.to_string() == digits
            && indices.len() < MOST_INDICES
        {
            texts.push(&name[text_start..end - digits.len()]);
            indices.push(index);
            text_start = end;
        }
    }
    texts.push(&name[text_start..]);
    (texts, indices)
}

/// Ascending values: `7`, `{0-3,6}` or `{1,3,...,31}`.
fn braced(values: &[u64]) -> String {
    if let [only] = values {
        return only.to_string();
    }
    if let [first, second, _, _, .., last] = values
        && second - first > 1
        && values.windows(2).all(|it| it[1] - it[0] == second - first)
    {
        return format!("{{{first},{second},...,{last}}}");
    }
    let runs = values.chunk_by(|a, b| b - a == 1).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    format!("{{{}}}", runs.collect::<Vec<_>>().join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folded(rows: &[(String, u8)]) -> Vec<String> {
        let folded = fold(rows, |row| &row.0, |row| row.1);
        assert_eq!(
            folded.iter().map(|it| it.rows.len()).sum::<usize>(),
            rows.len()
        );
        folded.into_iter().map(|it| it.name).collect()
    }

    #[test]
    fn only_rows_that_are_alike_fold() {
        let mut rows = Vec::new();
        for layer in (0..12).rev() {
            rows.push((format!("layers.{layer}.w"), u8::from(layer == 10)));
            rows.push((format!("layers.{layer}.x"), layer % 2));
        }
        rows.extend(["fc1.w", "fc2.w", "n.07", "n.08"].map(|name| (name.into(), 0)));
        let expected = [
            "fc1.w",
            "fc2.w",
            "layers.{0-9,11}.w",
            "layers.{0,2,...,10}.x",
            "layers.{1,3,...,11}.x",
            "layers.10.w",
            "n.07",
            "n.08",
        ];
        assert_eq!(folded(&rows), expected);
    }

    #[test]
    fn a_folded_name_stands_for_no_expert_that_is_absent() {
        let mut rows = Vec::new();
        for layer in 0..3 {
            for expert in (0..4).filter(|&expert| (layer, expert) != (1, 2)) {
                rows.push((format!("{layer}.experts.weight{expert}"), 0));
            }
        }
        let expected = ["{0,2}.experts.weight{0-3}", "1.experts.weight{0-1,3}"];
        assert_eq!(folded(&rows), expected);
    }
}
