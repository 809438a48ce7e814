//! ByteCheckpoint's decomposed form: FSDP1's flat parameters, and the table that cuts them apart.

use std::collections::HashMap;
use std::ops::Range;

use reslice_core::{Key, Result, Tensor, Value};
use reslice_torch_zip::shape_of;

use crate::common::distributed::pickled::{Budget, field};

const FLAT_PARAM: &str = "_flat_param";
const COLUMNS: [&str; 4] = [
    "fsdp_flat_param_to_fqns",
    "fsdp_shapes",
    "fsdp_numels_with_padding",
    "fsdp_is_padding_mask",
];

/// The parameters in each flat one, by its fqn.
pub(super) type FlatParams = HashMap<String, Vec<Parameter>>;

#[derive(Clone)]
pub(super) struct Parameter {
    /// Its name within the module that the flat parameter belongs to.
    name: String,
    shape: Vec<u64>,
    elements: Range<u64>,
}

/// Reads the table in the metadata `root`. A save of several models has one under each model's key.
pub(super) fn flat_params(root: &Value, budget: &mut Budget) -> Result<FlatParams> {
    let top = field(root, "user_defined_dict").unwrap_or_default();
    let mut found = FlatParams::new();
    read_table("", &top, &mut found, budget)?;
    for (model, table) in top.entries().unwrap_or_default() {
        read_table(
            &format!("{}.", model.as_str().unwrap_or_default()),
            &table,
            &mut found,
            budget,
        )?;
    }
    Ok(found)
}

/// Pieces of 5, 3, 35 and 1 elements, the second and fourth marked as padding, are parameters at 0..5 and 8..43.
fn read_table(
    prefix: &str,
    table: &Value,
    found: &mut FlatParams,
    budget: &mut Budget,
) -> Result<()> {
    budget.spend(prefix.len() + table.entry_count().unwrap_or(0) * size_of::<Value>())?;
    let mut rows: HashMap<String, [Vec<Value>; 4]> = HashMap::new();
    for (column, name) in COLUMNS.iter().enumerate() {
        for (flat, list) in table
            .get(name)
            .and_then(|column| column.entries())
            .unwrap_or_default()
        {
            let fqn = budget.text(&format!("{prefix}{}", flat.as_str().unwrap_or_default()))?;
            rows.entry(fqn).or_default()[column] = budget.items(Some(list))?;
        }
    }
    for (fqn, [names, shapes, counts, padding]) in rows {
        let misfit = budget.damaged(format!(
            "the table of the parameters in {fqn} does not add up"
        ));
        let mut described = names.iter().zip(&shapes);
        let mut parameters = Vec::new();
        let mut end = 0u64;
        for (count, is_padding) in counts.iter().zip(&padding) {
            let start = end;
            end = count
                .as_u64()
                .and_then(|count| start.checked_add(count))
                .ok_or_else(|| misfit.clone())?;
            if is_padding.as_bool() == Some(false) {
                let next = described
                    .next()
                    .and_then(|(name, shape)| name.as_str().zip(shape_of(shape)));
                let (name, shape) = next.ok_or_else(|| misfit.clone())?;
                budget.spend(fqn.len() + size_of::<Parameter>() + size_of_val(shape.as_slice()))?;
                parameters.push(Parameter {
                    name: budget.text(name)?,
                    shape,
                    elements: start..end,
                });
            }
        }
        if parameters.len() != names.len() {
            return Err(misfit);
        }
        found.insert(fqn, parameters);
    }
    Ok(())
}

/// The path and elements of each parameter in `flat`, which lies at `path`.
pub(super) fn unpack(
    path: &[Key],
    flat: &Tensor,
    parameters: &[Parameter],
) -> Vec<(Vec<Key>, Tensor)> {
    let Some((last, outer)) = path.split_last() else {
        return Vec::new();
    };
    let last = last.to_string();
    let module = last.strip_suffix(FLAT_PARAM).unwrap_or(&last);
    let mut unpacked = Vec::new();
    for Parameter {
        name,
        shape,
        elements,
    } in parameters
    {
        let mut path = outer.to_vec();
        path.push(Key::Name(format!("{module}{name}")));
        let tensor = flat
            .narrow(0, elements.clone())
            .and_then(|part| part.reshape(shape.clone()))
            .unwrap_or_else(|why| Tensor::refused(flat.dtype(), shape.clone(), why));
        unpacked.push((path, tensor));
    }
    unpacked
}
