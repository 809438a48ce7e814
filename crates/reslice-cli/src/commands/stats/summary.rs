//! The statistics at a glance: first what is wrong, and else the layers folded.

use std::collections::BTreeSet;

use reslice::{Search, Stats, TensorStats};

use crate::fold::{Folded, fold, natural_order};
use crate::table::{counted, number, or_dash, rank_runs, table};
use crate::view::{View, fact, first_few};

/// The most folded names in one line.
const NAMES_SHOWN: usize = 2;

pub(super) fn text(stats: &Stats, view: View) -> Vec<String> {
    let mut lines = vec![fact("save", &stats.path)];
    let bad = tensors_with(stats, |tensor| tensor.nan + tensor.inf > 0);
    lines.push(fact("NaN or Inf", share(bad.len(), stats)));
    lines.extend(named(stats, "on purpose", |tensor| tensor.inf_on_purpose));
    lines.extend(named(stats, "all zero", |tensor| tensor.all_zero));
    lines.push(String::new());
    if !bad.is_empty() {
        view.add_table(&mut lines, bad_table(bad));
        // More rows would push these off the screen.
        if view != View::Summary {
            return lines;
        }
        lines.push(String::new());
    }
    let finite = stats.tensors.iter().filter(|it| it.nan + it.inf == 0);
    let mut folded = fold(
        finite,
        |tensor| &tensor.name,
        |tensor| (tensor.dtype, &tensor.shape, tensor.all_zero),
    );
    folded.sort_by_key(|folded| is_state(folded.rows[0]));
    let heads = ["tensor", "dtype", "min>", "max>", "mean>", "norm>"];
    view.add_table(&mut lines, table(heads, folded.into_iter().map(together)));
    lines
}

/// The outcome of `--first-bad`.
pub(super) fn of_search(stats: &Stats, search: &Search, view: View) -> Vec<String> {
    let read = format!("{} of {}", search.saves_read, counted(search.saves, "save"));
    if stats.ok {
        let newest = format!("none: the newest complete save, {}, is finite", stats.path);
        return vec![fact("first bad", newest), fact("read", read)];
    }
    let bad = tensors_with(stats, TensorStats::is_broken);
    let last_good = search.last_good.as_deref().unwrap_or("none");
    let mut lines = vec![
        fact("first bad", &stats.path),
        fact("last good", last_good),
        fact("read", read),
        fact("NaN or Inf", share(bad.len(), stats)),
        String::new(),
    ];
    view.add_table(&mut lines, bad_table(bad));
    lines
}

/// The optimizer's rows come after the model's, and so are the first to go on a low screen.
fn is_state(tensor: &TensorStats) -> bool {
    tensor.name.starts_with("optimizer.")
}

fn tensors_with(stats: &Stats, test: fn(&TensorStats) -> bool) -> Vec<&TensorStats> {
    stats.tensors.iter().filter(|tensor| test(tensor)).collect()
}

/// `in 2 of 38 tensors`.
fn share(count: usize, stats: &Stats) -> String {
    let all = counted(stats.tensors.len(), "tensor");
    match count {
        0 => format!("none in {all}"),
        _ => format!("in {count} of {all}"),
    }
}

/// A line that names the tensors which pass `test`, if there are any.
fn named(stats: &Stats, label: &str, test: fn(&TensorStats) -> bool) -> Option<String> {
    let folded = fold(tensors_with(stats, test), |tensor| &tensor.name, |_| ());
    let names: Vec<_> = folded.into_iter().map(|folded| folded.name).collect();
    (!names.is_empty()).then(|| fact(label, first_few(&names, NAMES_SHOWN)))
}

/// Each bad tensor has a row of its own, since its counts and places are its own.
fn bad_table(mut bad: Vec<&TensorStats>) -> Vec<String> {
    bad.sort_by_cached_key(|&tensor| {
        (
            tensor.inf_on_purpose,
            is_state(tensor),
            natural_order(&tensor.name),
        )
    });
    let row = |tensor: &TensorStats| {
        [
            tensor.name.clone(),
            tensor.nan.to_string(),
            tensor.inf.to_string(),
            or_dash(tensor.first_at.as_ref().map(|at| format!("{at:?}"))),
            holders(tensor),
        ]
    };
    let heads = ["tensor", "NaN>", "Inf>", "first at", "held by"];
    table(heads, bad.into_iter().map(row))
}

/// `ranks 0-3`, or the names of the files where those belong to no rank.
fn holders(tensor: &TensorStats) -> String {
    let ranks: BTreeSet<_> = tensor.holders.iter().filter_map(|it| it.rank).collect();
    let ranks = Vec::from_iter(ranks);
    match ranks[..] {
        [] => {
            let files = tensor
                .holders
                .iter()
                .filter_map(|it| it.file.rsplit('/').next());
            first_few(&Vec::from_iter(files.map(String::from)), 1)
        }
        [only] => format!("rank {only}"),
        _ => format!("ranks {}", rank_runs(&ranks)),
    }
}

/// The row of finite tensors of one shape, taken as one.
fn together(folded: Folded<TensorStats>) -> [String; 6] {
    let tensors = || folded.rows.iter();
    let min = tensors().filter_map(|it| it.min).reduce(f64::min);
    let max = tensors().filter_map(|it| it.max).reduce(f64::max);
    let sum_of_means: Option<f64> = tensors().map(|it| it.mean).sum();
    let mean = sum_of_means.map(|sum| sum / folded.rows.len() as f64);
    let norm = tensors().map(|it| it.norm).reduce(f64::hypot);
    let [min, max, mean, norm] = [min, max, mean, norm].map(|value| or_dash(value.map(number)));
    let dtype = folded.rows[0].dtype.into();
    [folded.name, dtype, min, max, mean, norm]
}
