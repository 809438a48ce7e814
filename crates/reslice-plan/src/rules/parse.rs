//! From the TOML of a rules file to checked rules.

use reslice_core::{Error, Rank, Result};
use reslice_layout::cut::Cut;
use serde::Deserialize;
use toml::Spanned;

use super::layers::{Layers, check_counts};
use super::{Fuse, How, Located, Pattern, Rename, Split, Tables, Unfuse, Unstack};

/// The largest rules file, in bytes.
const SIZE_LIMIT: usize = 1 << 20;
/// The most axes of a grid.
const AXIS_LIMIT: usize = 16;
/// The most tensors that one rule fuses or unfuses, and the most `parts`.
const PART_LIMIT: usize = 1024;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    grid: Option<Spanned<Vec<Rank>>>,
    #[serde(default)]
    layers: Vec<Spanned<LayersTable>>,
    #[serde(default)]
    split: Vec<Spanned<SplitTable>>,
    #[serde(default)]
    drop: Vec<Spanned<DropTable>>,
    #[serde(default)]
    unstack: Vec<Spanned<UnstackTable>>,
    #[serde(default)]
    unfuse: Vec<Spanned<UnfuseTable>>,
    #[serde(default)]
    fuse: Vec<Spanned<FuseTable>>,
    #[serde(default)]
    rename: Vec<Spanned<RenameTable>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LayersTable {
    name: String,
    to: Option<String>,
    counts: Option<Vec<u64>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SplitTable {
    name: String,
    dim: Option<usize>,
    parts: Option<Vec<u64>>,
    axes: Option<Vec<Vec<usize>>>,
    ranks: Option<Vec<Rank>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DropTable {
    name: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct UnstackTable {
    from: String,
    to: String,
    #[serde(default)]
    dim: usize,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct UnfuseTable {
    from: String,
    to: Vec<String>,
    dim: usize,
    sizes: Vec<u64>,
    groups: Option<u64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FuseTable {
    from: Vec<String>,
    to: String,
    dim: usize,
    groups: Option<u64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RenameTable {
    from: String,
    to: String,
}

pub(super) fn tables(text: &str, file: &str) -> Result<Tables> {
    if text.len() > SIZE_LIMIT {
        return Err(Error::limit(format!(
            "{file}: a rules file may have at most {SIZE_LIMIT} bytes"
        )));
    }
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let source = Source {
        file,
        text: &text,
        line_ends: text.match_indices('\n').map(|(at, _)| at).collect(),
    };
    let parsed: File = toml::from_str(&text).map_err(|error| source.syntax_error(&error))?;
    let grid = source.check("grid", parsed.grid, grid)?.pop();
    Ok(Tables {
        layers: source.check("[[layers]]", parsed.layers, layers)?,
        split: source.check("[[split]]", parsed.split, |table| {
            split(table, grid.as_ref().map(|it| &it.rule[..]))
        })?,
        drop: source.check("[[drop]]", parsed.drop, |table| pattern(&table.name, &[]))?,
        unstack: source.check("[[unstack]]", parsed.unstack, unstack)?,
        unfuse: source.check("[[unfuse]]", parsed.unfuse, unfuse)?,
        fuse: source.check("[[fuse]]", parsed.fuse, fuse)?,
        rename: source.check("[[rename]]", parsed.rename, rename)?,
        grid,
    })
}

struct Source<'a> {
    file: &'a str,
    text: &'a str,
    line_ends: Vec<usize>,
}

impl Source<'_> {
    fn check<T, R>(
        &self,
        kind: &str,
        tables: impl IntoIterator<Item = Spanned<T>>,
        check: impl Fn(T) -> Result<R>,
    ) -> Result<Vec<Located<R>>> {
        let locate = |table: Spanned<T>| {
            let at = format!("{}:{}: {kind}", self.file, self.line_at(table.span().start));
            Ok(Located {
                rule: check(table.into_inner()).map_err(|error| error.within(&at))?,
                at,
            })
        };
        tables.into_iter().map(locate).collect()
    }

    fn line_at(&self, offset: usize) -> usize {
        self.line_ends.partition_point(|&end| end < offset) + 1
    }

    fn syntax_error(&self, error: &toml::de::Error) -> Error {
        let number = self.line_at(error.span().map_or(0, |span| span.start));
        let line: String = self
            .text
            .lines()
            .nth(number - 1)
            .unwrap_or_default()
            .chars()
            .take(200)
            .collect();
        let message = error
            .message()
            .replace(" field ", " key ")
            .replace("usize", "a number from 0 up");
        let hint = if line.contains(['“', '”', '‘', '’']) {
            "; use straight quotes, not curly ones"
        } else if line.contains(|c: char| {
            !c.is_ascii() && c.is_whitespace() || matches!(c, '\u{200b}' | '\u{feff}')
        }) {
            "; the line has a non-breaking or invisible space, so type it again"
        } else if message.contains("invalid type: map") {
            "; a rule's heading takes double brackets, as in [[split]]"
        } else if message.contains("unknown key `grid`") {
            "; `grid` goes before the first rule"
        } else {
            ""
        };
        Error::invalid(format!(
            "{}:{number}: {}{hint}\n    {line}",
            self.file,
            message.trim_end()
        ))
    }
}

fn invalid<T>(why: impl Into<reslice_core::Message>) -> Result<T> {
    Err(Error::invalid(why))
}

/// A pattern that names are matched against.
fn pattern(text: &str, numbers: &[&str]) -> Result<Pattern> {
    let pattern = Pattern::with_numbers(text, numbers)?;
    let mut fields: Vec<_> = pattern.fields().collect();
    fields.sort_unstable();
    if let Some([field, _]) = fields.array_windows().find(|[a, b]| a == b) {
        return invalid(format!(
            "{text:?} has {{{field}}} twice; give the second another word"
        ));
    }
    Ok(pattern)
}

/// A pattern that is filled in from what `from` matched.
fn template(text: &str, from: &Pattern) -> Result<Pattern> {
    let template = Pattern::new(text)?;
    check_within(&template, from, "")?;
    Ok(template)
}

fn check_within(inner: &Pattern, outer: &Pattern, except: &str) -> Result<()> {
    match inner
        .fields()
        .find(|field| *field != except && !outer.has(field))
    {
        Some(field) if field.starts_with('*') => {
            invalid(format!("\"{inner}\" has more * than \"{outer}\""))
        }
        Some(field) => invalid(format!(
            "\"{inner}\" has {{{field}}}, which \"{outer}\" lacks"
        )),
        None => Ok(()),
    }
}

fn check_ratio(key: &str, ratio: &[u64]) -> Result<()> {
    if ratio.is_empty() || ratio.len() > PART_LIMIT || ratio.contains(&0) {
        return invalid(format!(
            "`{key}` must list 1 to {PART_LIMIT} numbers above 0"
        ));
    }
    Ok(())
}

fn groups(groups: Option<u64>) -> Result<u64> {
    if groups == Some(0) {
        invalid("`groups` must be at least 1")
    } else {
        Ok(groups.unwrap_or(1))
    }
}

fn grid(grid: Vec<Rank>) -> Result<Vec<Rank>> {
    if grid.len() > AXIS_LIMIT {
        return invalid(format!("it may have at most {AXIS_LIMIT} axes"));
    }
    Cut::on_grid(&grid, &[]).map(|_| grid)
}

fn layers(table: LayersTable) -> Result<Layers> {
    let local = pattern(&table.name, &["n", "chunk"])?;
    let merged = pattern(table.to.as_ref().unwrap_or(&table.name), &["n", "chunk"])?;
    if !local.has("n") {
        return invalid("`name` needs {n} where the layer's number stands");
    }
    check_within(&merged, &local, "")?;
    check_within(&local, &merged, "chunk")?;
    check_counts(table.counts.as_deref().unwrap_or_default())?;
    Ok(Layers {
        local,
        merged,
        counts: table.counts,
    })
}

fn split(table: SplitTable, grid: Option<&[Rank]>) -> Result<Split> {
    let how = match (table.dim, table.parts, table.axes) {
        (Some(_), _, Some(_)) => return invalid("give `dim` or `axes`, not both"),
        (None, Some(_), _) => return invalid("`parts` needs `dim`"),
        (None, None, None) if table.ranks.is_none() => {
            return invalid("it needs `dim`, `axes` or `ranks`");
        }
        (None, None, None) => How::Whole,
        (Some(dim), None, None) => How::Along {
            dim,
            parts: Vec::new(),
        },
        (Some(dim), Some(parts), None) => {
            check_ratio("parts", &parts).map(|()| How::Along { dim, parts })?
        }
        (None, None, Some(axes)) => match grid {
            Some(grid) => How::OnGrid {
                cut: Cut::on_grid(grid, &axes)?,
                ndim: axes.len(),
            },
            None => {
                return invalid(
                    "`axes` needs a line such as `grid = [2, 2]` before the first rule",
                );
            }
        },
    };
    if table.ranks.as_ref().is_some_and(Vec::is_empty) {
        return invalid("`ranks` is empty");
    }
    Ok(Split {
        name: pattern(&table.name, &[])?,
        how,
        ranks: table.ranks,
    })
}

fn unstack(table: UnstackTable) -> Result<Unstack> {
    let from = pattern(&table.from, &[])?;
    let to = Pattern::new(&table.to)?;
    let Some(index) = to
        .fields()
        .find(|field| !from.has(field) && !field.starts_with('*'))
        .map(str::to_owned)
    else {
        return invalid("`to` needs one placeholder that `from` lacks, such as {n}, for the index");
    };
    check_within(&to, &from, &index)?;
    Ok(Unstack {
        from,
        to,
        index,
        dim: table.dim,
    })
}

fn unfuse(table: UnfuseTable) -> Result<Unfuse> {
    check_ratio("sizes", &table.sizes)?;
    if table.to.len() != table.sizes.len() {
        return invalid(format!(
            "`to` has {} names, but `sizes` has {} numbers",
            table.to.len(),
            table.sizes.len()
        ));
    }
    let from = pattern(&table.from, &[])?;
    let to = table
        .to
        .iter()
        .map(|to| template(to, &from))
        .collect::<Result<_>>()?;
    Ok(Unfuse {
        from,
        to,
        dim: table.dim,
        sizes: table.sizes,
        groups: groups(table.groups)?,
    })
}

fn fuse(table: FuseTable) -> Result<Fuse> {
    let from = table
        .from
        .iter()
        .map(|from| pattern(from, &[]))
        .collect::<Result<Vec<_>>>()?;
    let Some(first) = from.first().filter(|_| from.len() <= PART_LIMIT) else {
        return invalid(format!("`from` must list 1 to {PART_LIMIT} names"));
    };
    from.iter()
        .try_for_each(|other| check_within(other, first, "").and(check_within(first, other, "")))?;
    Ok(Fuse {
        to: template(&table.to, first)?,
        from,
        dim: table.dim,
        groups: groups(table.groups)?,
    })
}

fn rename(table: RenameTable) -> Result<Rename> {
    let from = pattern(&table.from, &[])?;
    Ok(Rename {
        to: template(&table.to, &from)?,
        from,
    })
}
