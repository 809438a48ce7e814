//! A save at a glance: the facts that it has, and its layers folded.

use indicatif::HumanCount;
use reslice::{Inspection, TensorInfo};

use super::{HEADS, cells, sizes};
use crate::fold::fold;
use crate::table::{number, table};
use crate::view::{View, fact, first_few};

/// The most names in one line. `--json` has them all.
const NAMES_SHOWN: usize = 3;

pub(super) fn text(inspection: &Inspection, view: View) -> Vec<String> {
    let step = inspection.step.map(|step| step.to_string());
    let facts = [
        ("save", Some(inspection.path.clone())),
        ("format", Some(format(inspection))),
        ("model", model(inspection)),
        ("parameters", parameters(inspection)),
        ("tied", ties(inspection)),
        ("trainer", inspection.trainer.map(String::from)),
        ("step", step),
        ("lr", learning_rates(inspection)),
        ("bytes", Some(sizes(inspection))),
        ("other saves", other_saves(inspection)),
        ("average", super::average(inspection)),
        ("classes", listed(&inspection.classes, 1)),
        ("code", listed(&inspection.code, NAMES_SHOWN)),
    ];
    let mut lines: Vec<_> = facts
        .into_iter()
        .filter_map(|(label, value)| Some(fact(label, value?)))
        .collect();
    lines.push(String::new());

    let row = |name: String, tensors: &[&TensorInfo]| {
        let bytes = tensors.iter().map(|tensor| tensor.bytes);
        let bytes = bytes.fold(0, u64::saturating_add);
        cells(inspection, name, tensors[0], bytes)
    };
    let mut folded = fold(
        &inspection.tensors,
        |tensor| &tensor.name,
        |it| (it.dtype, &it.shape, it.role, it.unreadable.is_some()),
    );
    // If rows must go, the model's stay.
    folded.sort_by_key(|folded| !matches!(folded.rows[0].role, "weight" | "buffer"));
    let rows = folded.into_iter().map(|it| row(it.name, &it.rows));
    view.add_table(&mut lines, table(HEADS, rows));
    lines
}

fn listed(names: &[String], most: usize) -> Option<String> {
    (!names.is_empty()).then(|| first_few(names, most))
}

/// `zero, stage 3, world size 4`.
fn format(inspection: &Inspection) -> String {
    let mut parts = vec![inspection.format.to_owned()];
    parts.extend(inspection.layout.clone());
    parts.extend(
        inspection
            .world_size
            .map(|size| format!("world size {size}")),
    );
    parts.join(", ")
}

fn model(inspection: &Inspection) -> Option<String> {
    match (&inspection.architecture, &inspection.model_type) {
        (Some(class), Some(model_type)) => Some(format!("{class} ({model_type})")),
        (class, model_type) => class.clone().or(model_type.clone()),
    }
}

/// `134,515,008 in bfloat16`, or each dtype's share if there are several.
fn parameters(inspection: &Inspection) -> Option<String> {
    let total = HumanCount(inspection.parameters?);
    let mut by_dtype = Vec::from_iter(&inspection.parameters_by_dtype);
    if let [(dtype, _)] = by_dtype[..] {
        return Some(format!("{total} in {dtype}"));
    }
    by_dtype.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    let shares: Vec<_> = by_dtype
        .iter()
        .map(|(dtype, count)| format!("{} in {dtype}", HumanCount(**count)))
        .collect();
    Some(format!("{total}: {}", shares.join(", ")))
}

fn ties(inspection: &Inspection) -> Option<String> {
    let ties = inspection.ties.iter();
    let ties: Vec<_> = ties
        .map(|tie| format!("{} to {}", tie.name, tie.of))
        .collect();
    listed(&ties, 1)
}

/// Groups that differ only in their weight decay have one rate.
fn learning_rates(inspection: &Inspection) -> Option<String> {
    let mut rates = inspection.learning_rates.clone();
    rates.sort_by(|a, b| b.total_cmp(a));
    rates.dedup();
    listed(&Vec::from_iter(rates.into_iter().map(number)), NAMES_SHOWN)
}

fn other_saves(inspection: &Inspection) -> Option<String> {
    let saves = inspection.other_saves.iter();
    let tags: Vec<_> = saves.map(|save| save.tag.clone()).collect();
    match tags.as_slice() {
        [oldest, .., newest] if tags.len() > NAMES_SHOWN => {
            Some(format!("{}, from {oldest} to {newest}", tags.len()))
        }
        _ => listed(&tags, NAMES_SHOWN),
    }
}
