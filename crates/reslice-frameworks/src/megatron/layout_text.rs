//! The text of `pipeline_model_parallel_layout`, as in megatron-core 0.19's `pipeline_parallel_layer_layout.py`.
//!
//! `E` is the embedding, `t` a layer, `m` a layer of multi-token prediction and `L` the loss, and `|` ends a chunk.
//! `x*3` and `(xy)*3` repeat, and commas mean nothing: `Et|(tt|)*2,t*3L` has chunks of 1, 2, 2 and 3 layers.

/// The most letters in a layout, once its repeats are written out.
const LENGTH_LIMIT: usize = 1 << 20;

/// The layers in each chunk, and the chunk that holds `m`.
pub(super) fn parse(layout: &str) -> Result<(Vec<u64>, Option<usize>), String> {
    let letters = written_out(&layout.trim().replace(',', ""))?;
    if let Some(other) = letters.chars().find(|letter| !"EtmL|".contains(*letter)) {
        return Err(format!(
            "the layout {layout:?} has {other:?}, which is none of E, t, m, L and |"
        ));
    }
    let between = letters
        .strip_prefix('E')
        .and_then(|rest| rest.strip_suffix('L'));
    if between.is_none_or(|between| between.contains(['E', 'L'])) {
        return Err(format!(
            "the layout {layout:?} must start with its only E and end with its only L"
        ));
    }
    let sizes = letters
        .split('|')
        .map(|chunk| chunk.matches('t').count() as u64)
        .collect();
    Ok((
        sizes,
        letters.split('|').position(|chunk| chunk.contains('m')),
    ))
}

/// The layout with chunks of these sizes.
pub(super) fn of_sizes(sizes: &[u64]) -> String {
    let chunks: Vec<_> = sizes.iter().map(|size| format!("t*{size}")).collect();
    format!("E{}L", chunks.join("|"))
}

fn written_out(layout: &str) -> Result<String, String> {
    let mut letters = String::new();
    let mut rest = layout;
    while let Some(first) = rest.chars().next() {
        let (unit, after) = match rest
            .strip_prefix('(')
            .and_then(|group| group.split_once(')'))
        {
            Some((group, _)) if group.contains('(') => {
                return Err("a layout's brackets cannot be nested".into());
            }
            Some((group, after)) => (written_out(group)?, after),
            None => (first.to_string(), &rest[first.len_utf8()..]),
        };
        let (count, after) = repeats(after)?;
        if unit.len().saturating_mul(count) > LENGTH_LIMIT - letters.len() {
            return Err(format!("a layout may have up to {LENGTH_LIMIT} letters"));
        }
        letters.push_str(&unit.repeat(count));
        rest = after;
    }
    Ok(letters)
}

/// The number in a leading `*N`, or else 1, and what follows.
fn repeats(text: &str) -> Result<(usize, &str), String> {
    let Some(starred) = text.strip_prefix('*') else {
        return Ok((1, text));
    };
    let after = starred.trim_start_matches(|letter: char| letter.is_ascii_digit());
    let count = starred[..starred.len() - after.len()].parse();
    Ok((
        count.map_err(|_| "a layout needs a number after each *")?,
        after,
    ))
}

#[cfg(test)]
mod tests {
    use super::{of_sizes, parse};

    #[test]
    fn repeats_and_empty_chunks() {
        assert_eq!(parse("Et|(tt|)*2,t*3L"), Ok((vec![1, 2, 2, 3], None)));
        assert_eq!(parse("E|(t*2|)*2m|L"), Ok((vec![0, 2, 2, 0, 0], Some(3))));
        assert_eq!(parse(&of_sizes(&[0, 12, 1])), Ok((vec![0, 12, 1], None)));
    }

    #[test]
    fn bad_layouts_are_refused() {
        for (layout, word) in [
            ("tt|L", "only E"),
            ("Ex|L", "'x'"),
            ("Et*|L", "number"),
            ("Et*9999999999L", "up to"),
        ] {
            assert!(parse(layout).unwrap_err().contains(word), "{layout}");
        }
    }
}
