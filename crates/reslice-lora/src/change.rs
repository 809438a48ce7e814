//! All that an adapter does to one tensor of the base.

use std::collections::BTreeMap;

use reslice_core::{DType, ElementOp, Error, Result, Tensor};
use reslice_plan::edit::has_token_rows;

use crate::update::Update;

/// By the tensor's name in the model that was trained.
pub(crate) type Changes = BTreeMap<String, Change>;

/// The steps, in their order.
#[derive(Clone, Debug, Default)]
pub(crate) struct Change {
    /// Takes the place of the base's tensor, also for the modules that are tied to it.
    pub(crate) shared: Option<Tensor>,
    /// Takes its place for this module alone.
    pub(crate) saved: Option<Tensor>,
    pub(crate) update: Option<Update>,
    /// For a bias: that of `lora_B`, and its factor.
    pub(crate) shift: Option<(Tensor, f32)>,
    pub(crate) rows: Option<Rows>,
}

/// Rows that take the place of those at `indices`.
#[derive(Clone, Debug)]
pub(crate) struct Rows {
    pub(crate) indices: Vec<u64>,
    pub(crate) values: Tensor,
}

impl Change {
    /// Whether it gives its module other values than a module that is tied to it has.
    pub(crate) fn breaks_ties(&self) -> bool {
        self.saved.is_some() || self.update.is_some()
    }

    /// What the base's tensor `name` becomes, if it is to end up in `dtype` and be rounded only once.
    pub(crate) fn apply(&self, name: &str, base: &Tensor, dtype: DType) -> Result<Tensor> {
        let mut tensor = base.clone();
        if let Some(replacement) = self.saved.as_ref().or(self.shared.as_ref()) {
            tensor = replacement.clone();
        }
        if let Some(why) = tensor.refusal().or(base.refusal()) {
            return Err(why.clone());
        }
        check_replacement(name, base, &tensor)?;
        let is_computed = self.update.is_some() || self.shift.is_some() || self.rows.is_some();
        if !is_computed && dtype != base.dtype() {
            // The caller's cast is then the only one.
            return Ok(tensor);
        }
        if is_computed && !tensor.dtype().is_wide_float() {
            return Err(Error::unsupported(format!(
                "it is {tensor}, and so quantized; merge into the model that it was quantized from"
            )));
        }
        if let Some(update) = &self.update {
            tensor = update.apply(&tensor, dtype)?;
        }
        if let Some((shift, scale)) = &self.shift {
            tensor = shifted(&tensor, shift, *scale, dtype)?;
        }
        tensor = tensor.cast(dtype)?;
        match &self.rows {
            Some(rows) => rows.put_in(&tensor),
            None => Ok(tensor),
        }
    }
}

/// Only the number of tokens may differ.
fn check_replacement(name: &str, base: &Tensor, replacement: &Tensor) -> Result<()> {
    let first = usize::from(has_token_rows(name) && base.ndim() > 0);
    if base.ndim() == replacement.ndim() && base.shape()[first..] == replacement.shape()[first..] {
        return Ok(());
    }
    Err(Error::mismatch(format!(
        "its shape is {:?} in the base and {:?} in the adapter",
        base.shape(),
        replacement.shape()
    )))
}

/// `bias` plus `scale` times `shift`, as a product with the number 1.
fn shifted(bias: &Tensor, shift: &Tensor, scale: f32, dtype: DType) -> Result<Tensor> {
    if bias.shape() != shift.shape() {
        return Err(Error::mismatch(format!(
            "its shape is {:?}, but that of lora_B.bias is {:?}",
            bias.shape(),
            shift.shape()
        )));
    }
    let one = Tensor::zeros(DType::F32, vec![1, 1])?.map(ElementOp::AddOne)?;
    let as_row = |tensor: &Tensor| tensor.reshape(vec![1, tensor.element_count()]);
    let sum = as_row(bias)?.plus_product(&one, &as_row(shift)?, scale, dtype)?;
    sum.reshape(bias.shape().into())
}

impl Rows {
    fn put_in(&self, matrix: &Tensor) -> Result<Tensor> {
        let (height, width) = (matrix.len_of(0)?, matrix.len_of(1)?);
        let count = self.indices.len() as u64;
        if self.values.shape() != [count, width] {
            return Err(Error::mismatch(format!(
                "trainable_tokens_delta has the shape {:?}, but there are {count} trainable_token_indices and {width} columns",
                self.values.shape()
            )));
        }
        let values = self.values.cast(matrix.dtype())?;
        let mut places: Vec<(u64, u64)> = self.indices.iter().copied().zip(0..).collect();
        places.sort_unstable();
        let mut parts = Vec::new();
        let mut done = 0;
        for (index, row) in places {
            if index < done || index >= height {
                return Err(Error::mismatch(format!(
                    "trainable_token_indices has {index}, which is there twice or is not among the {height} rows"
                )));
            }
            parts.push(matrix.narrow(0, done..index)?);
            parts.push(values.narrow(0, row..row + 1)?);
            done = index + 1;
        }
        parts.push(matrix.narrow(0, done..height)?);
        Tensor::concat(parts, 0)
    }
}
