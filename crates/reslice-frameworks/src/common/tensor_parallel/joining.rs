//! From each rank's tensors to whole ones.

use std::collections::HashMap;

use reslice_core::{Complaint, Entry, Error, Rank, Result, Setting, Tensor, message};
use reslice_layout::cut::Cut;
use reslice_plan::edit::{derived, is_scalar_state, subject};
use reslice_plan::rules::Rules;

use super::RankFile;
use super::held::{in_a_row, of_rank};

/// Joins the ranks of one tensor-parallel group. A tensor that cannot be joined fails only if it is selected.
///
/// `global` gives a weight's name in the whole model, and `built_in` the family's own cut for that name.
pub(crate) fn join_ranks(
    group: &[RankFile],
    rules: &Rules,
    global: impl Fn(&str) -> String,
    built_in: impl Fn(&str, &Tensor) -> Option<Cut>,
) -> Vec<Entry> {
    // Tied weights have the same pieces, and must stay one tensor.
    let mut joined = HashMap::new();
    let mut entries = Vec::new();
    for (entry, held) in by_name(group) {
        let name = global(subject(entry));
        let whole = if is_scalar_state(entry) {
            join_scalars(group, &held, &name)
        } else {
            match rules.cut(&name, entry.tensor.ndim(), group.len() as Rank) {
                Ok(cut) => {
                    let cut = cut.or_else(|| built_in(&name, &entry.tensor));
                    let identities: Vec<_> =
                        held.iter().map(|(_, tensor)| tensor.identity()).collect();
                    let slot = joined.entry((identities, cut.clone()));
                    slot.or_insert_with(|| join_pieces(group, entry, &held, &name, rules, cut))
                        .clone()
                }
                Err(why) => Err(why),
            }
        };
        let whole = whole.unwrap_or_else(|why| refusal(&entry.tensor, why));
        entries.push(derived(entry, &name, whole));
    }
    entries
}

/// State such as the step of the weight `name`, which is the same on every rank.
fn join_scalars(group: &[RankFile], held: &Holders, name: &str) -> Result<Tensor> {
    let mut copies = Vec::new();
    for (index, tensor) in held {
        copies.push(of_rank(tensor, group[*index].rank)?);
    }
    Tensor::matching(
        copies,
        format!("the ranks differ in optimizer state such as the step of {name}"),
    )
}

fn join_pieces(
    group: &[RankFile],
    entry: &Entry,
    held: &Holders,
    name: &str,
    rules: &Rules,
    cut: Option<Cut>,
) -> Result<Tensor> {
    if let Some(cut) = &cut
        && let Some(whole) = join_blocks(group, held, cut)
    {
        return Ok(whole);
    }
    let pieces = pieces(group, entry, held, cut.is_some())?;
    rules.join_or(name, &pieces, cut)
}

/// The ranks that have a tensor, by their places in the group, each with its piece.
type Holders<'a> = Vec<(usize, &'a Tensor)>;

fn by_name(group: &[RankFile]) -> Vec<(&Entry, Holders<'_>)> {
    let mut rows = Vec::new();
    let mut row_of = HashMap::new();
    for (index, rank) in group.iter().enumerate() {
        for (entry, tensor) in rank.tensors(&group[0]) {
            let row = *row_of.entry(entry.name.as_str()).or_insert(rows.len());
            if row == rows.len() {
                rows.push((entry, Vec::new()));
            }
            rows[row].1.push((index, tensor));
        }
    }
    rows
}

/// The whole tensor, if every rank has one block of it along one dimension.
fn join_blocks(group: &[RankFile], held: &Holders, cut: &Cut) -> Option<Tensor> {
    let (dim, _) = cut.dims().first()?;
    let is_plain = *cut == Cut::along(*dim, group.len() as Rank)
        && held.iter().map(|it| it.0).eq(0..group.len());
    if !is_plain {
        return None;
    }
    let blocks = held.iter().map(|(_, block)| Tensor::clone(block)).collect();
    in_a_row(blocks, *dim, group[0].rank)
}

/// A piece for every rank. One that a rank lacks matters only if the cut reads that rank.
fn pieces(
    group: &[RankFile],
    entry: &Entry,
    held: &Holders,
    is_cut_known: bool,
) -> Result<Vec<Tensor>> {
    if let Some([(index, _), _]) = held.array_windows().find(|[a, b]| a.0 == b.0) {
        return Err(Error::damaged(
            &group[*index].file,
            format!("two tensors are named {}", entry.name),
        ));
    }
    // A rank whose copy is not trained has no state for it.
    let lacking = |file: &str| match entry.role.is_model() || is_cut_known {
        true => Error::incomplete(format!("{file} lacks it")),
        false => Error::unknown_cut(message!(
            "{file} lacks it, though other ranks have it, and no rule says why; see {}",
            Setting::Rules
        )),
    };
    let mut held = held.iter().peekable();
    let mut pieces = Vec::new();
    for (index, rank) in group.iter().enumerate() {
        pieces.push(match held.next_if(|(holder, _)| *holder == index) {
            Some((_, tensor)) => of_rank(tensor, rank.rank)?,
            None => refusal(&entry.tensor, lacking(&rank.file)),
        });
    }
    Ok(pieces)
}

/// The entries of all stages, each with its stage. Those of one name are copies, which must match.
pub(crate) fn join_stages(entries: Vec<(u32, Entry)>, advice: &Complaint) -> Vec<Entry> {
    let mut rows: Vec<(Entry, Vec<(u32, Tensor)>)> = Vec::with_capacity(entries.len());
    let mut row_of = HashMap::new();
    for (stage, entry) in entries {
        let row = *row_of.entry(entry.name.clone()).or_insert(rows.len());
        let tensor = entry.tensor.clone();
        if row == rows.len() {
            rows.push((entry, Vec::new()));
        }
        rows[row].1.push((stage, tensor));
    }
    let join_row = |(mut entry, copies): (Entry, Vec<(u32, Tensor)>)| {
        if copies.len() > 1 {
            let (mut stages, copies): (Vec<_>, Vec<_>) = copies.into_iter().unzip();
            stages.dedup();
            let complaint = advice.after(format_args!(
                "the copies of {} in the stages {stages:?} differ, ",
                entry.name
            ));
            entry.tensor = Tensor::matching(copies, complaint)
                .unwrap_or_else(|why| refusal(&entry.tensor, why));
        }
        entry
    };
    rows.into_iter().map(join_row).collect()
}

/// Undoes the interleaving of chunks. A tensor of no layer stays behind the one before it.
pub(crate) fn sort_by_layer(
    entries: Vec<Entry>,
    layer_of: impl Fn(&str) -> Option<u64>,
) -> Vec<Entry> {
    let mut layer = 0;
    let mut keyed = Vec::with_capacity(entries.len());
    for entry in entries {
        layer = layer_of(subject(&entry)).unwrap_or(layer);
        keyed.push((layer, entry));
    }
    keyed.sort_by_key(|(layer, _)| *layer);
    keyed.into_iter().map(|(_, entry)| entry).collect()
}

fn refusal(like: &Tensor, why: Error) -> Tensor {
    // Whoever selects the tensor names it.
    let why = match why {
        Error::Within { subject, cause } if subject.to_string().starts_with("tensor ") => *cause,
        other => other,
    };
    Tensor::refused(like.dtype(), like.shape().to_vec(), why)
}
