//! The product that LoRA adds to one weight, and DoRA's norms.

use reslice_core::{DType, Entry, Error, Result, Span, Tensor};
use reslice_plan::edit::shapes;

/// How many elements are read at a time for the norms of columns.
const NORM_BLOCK: u64 = 1 << 19;

/// `scale` times `b` times `a`.
#[derive(Clone, Debug)]
pub(crate) struct Update {
    /// `[rank, in]`, under its name in the source.
    pub(crate) a: Entry,
    /// `[out, rank]`.
    pub(crate) b: Tensor,
    pub(crate) rank: u64,
    pub(crate) scale: f32,
    /// Whether a matrix that it is added to is `[in, out]`.
    pub(crate) is_transposed: bool,
    /// Set if the weight may be a stack of experts.
    pub(crate) stacking: Option<Stacking>,
    /// DoRA's length for each output.
    pub(crate) magnitude: Option<Tensor>,
}

/// How the product for an expert lies in its slice of the stack.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stacking {
    pub(crate) is_transposed: bool,
    /// Whether only the shapes can confirm that.
    pub(crate) is_in_doubt: bool,
}

impl Update {
    /// `weight` with the update, rounded once to `dtype`.
    pub(crate) fn apply(&self, weight: &Tensor, dtype: DType) -> Result<Tensor> {
        if self.a.tensor.ndim() > 2 {
            return self.apply_to_convolution(weight, dtype);
        }
        match (weight.shape(), self.stacking) {
            (&[rows, columns], _) => self.apply_to_matrix(weight, [rows, columns], dtype),
            (&[count, rows, columns], Some(stacking)) => {
                self.apply_to_stack(weight, [count, rows, columns], stacking, dtype)
            }
            _ => Err(self.misfit(weight, "")),
        }
    }

    fn apply_to_matrix(&self, weight: &Tensor, shape: [u64; 2], dtype: DType) -> Result<Tensor> {
        let [outputs, inputs] = oriented(shape, self.is_transposed);
        if !self.has_shapes(&[self.rank, inputs], &[outputs, self.rank]) {
            return Err(self.misfit(weight, ""));
        }
        let sum = |dtype| self.add(weight, &self.a.tensor, &self.b, self.is_transposed, dtype);
        let Some(magnitude) = &self.magnitude else {
            return sum(dtype);
        };
        if magnitude.element_count() != outputs {
            return Err(Error::mismatch(format!(
                "its lora_magnitude_vector is {magnitude}, but it has {outputs} outputs"
            )));
        }
        let (sum, magnitude) = (sum(DType::F32)?, magnitude.flatten()?);
        match self.is_transposed {
            true => with_column_norms(&sum, shape, &magnitude, dtype),
            false => sum.with_row_norms(&magnitude, dtype),
        }
    }

    fn apply_to_convolution(&self, weight: &Tensor, dtype: DType) -> Result<Tensor> {
        let name = &self.a.name;
        if self.magnitude.is_some() {
            return Err(Error::unsupported(format!(
                "{name} adapts a convolution, on which DoRA (use_dora) cannot be merged"
            )));
        }
        let [outputs, inputs, kernel @ ..] = weight.shape() else {
            return Err(self.misfit(weight, ""));
        };
        // Each filter of a grouped convolution sees only a part of the channels.
        let channels = self.a.tensor.shape()[1];
        if channels > *inputs && channels.is_multiple_of(*inputs) && !kernel.is_empty() {
            return Err(Error::unsupported(format!(
                "{name} has {channels} channels for the weight's {inputs}; a grouped convolution (groups > 1) cannot be merged"
            )));
        }
        let ones = vec![1; kernel.len()];
        let of_a = [&[self.rank, *inputs], kernel].concat();
        let of_b = [&[*outputs, self.rank], &ones[..]].concat();
        if !self.has_shapes(&of_a, &of_b) {
            return Err(self.misfit(weight, ""));
        }
        let width = inputs * kernel.iter().product::<u64>();
        let a = self.a.tensor.reshape(vec![self.rank, width])?;
        let b = self.b.reshape(vec![*outputs, self.rank])?;
        let matrix = weight.reshape(vec![*outputs, width])?;
        self.add(&matrix, &a, &b, false, dtype)?
            .reshape(weight.shape().into())
    }

    /// As `ParamWrapper.get_delta_weight` in `layer.py`.
    fn apply_to_stack(
        &self,
        stack: &Tensor,
        [count, rows, columns]: [u64; 3],
        stacking: Stacking,
        dtype: DType,
    ) -> Result<Tensor> {
        let name = &self.a.name;
        if self.magnitude.is_some() {
            return Err(Error::unsupported(format!(
                "{name} adapts a stack of experts, on which DoRA (use_dora) cannot be merged"
            )));
        }
        let [outputs, inputs] = oriented([rows, columns], stacking.is_transposed);
        let ranks = count.saturating_mul(self.rank);
        if !self.has_shapes(&[ranks, inputs], &[outputs, ranks]) {
            return Err(self.misfit(stack, " and its peft_version"));
        }
        if stacking.is_in_doubt && rows == columns {
            return Err(Error::unsupported(format!(
                "the experts are square, and under this peft_version nothing else tells whether {name} is transposed"
            )));
        }
        // An expert has adjacent rows of A, but every `count`th column of B.
        let all_a = self.a.tensor.reshape(vec![count, self.rank, inputs])?;
        let all_b = self.b.reshape(vec![outputs, self.rank, count])?;
        let pairs = shapes::unstack(&all_a, 0)?
            .into_iter()
            .zip(shapes::unstack(&all_b, 2)?);
        let mut experts = Vec::new();
        for (expert, (a, b)) in shapes::unstack(stack, 0)?.iter().zip(pairs) {
            experts.push(self.add(expert, &a, &b, stacking.is_transposed, dtype)?);
        }
        shapes::stack(&experts)
    }

    fn add(
        &self,
        matrix: &Tensor,
        a: &Tensor,
        b: &Tensor,
        is_transposed: bool,
        dtype: DType,
    ) -> Result<Tensor> {
        match is_transposed {
            true => matrix.plus_product(&transposed(a)?, &transposed(b)?, self.scale, dtype),
            false => matrix.plus_product(b, a, self.scale, dtype),
        }
    }

    fn has_shapes(&self, of_a: &[u64], of_b: &[u64]) -> bool {
        self.a.tensor.shape() == of_a && self.b.shape() == of_b
    }

    fn misfit(&self, weight: &Tensor, more_settings: &str) -> Error {
        Error::mismatch(format!(
            "the shape {:?} does not fit {} {:?} and its B {:?}, by the config's rank r = {}{more_settings}",
            weight.shape(),
            self.a.name,
            self.a.tensor.shape(),
            self.b.shape(),
            self.rank
        ))
    }

    /// Whether this update of an embedding and that of an output layer add the same matrix. It compares their ends.
    pub(crate) fn mirrors(&self, head: &Self) -> Result<bool> {
        let is_plain = |it: &Self| it.magnitude.is_none() && it.a.tensor.ndim() == 2;
        if !is_plain(self) || !is_plain(head) || self.scale != head.scale {
            return Ok(false);
        }
        let are_equal = |a: &Tensor, b| reslice_exec::have_equal_ends(&transposed(a)?, b);
        Ok(are_equal(&self.a.tensor, &head.b)? && are_equal(&self.b, &head.a.tensor)?)
    }
}

/// The lengths of a matrix as `[out, in]`.
fn oriented([rows, columns]: [u64; 2], is_transposed: bool) -> [u64; 2] {
    match is_transposed {
        true => [columns, rows],
        false => [rows, columns],
    }
}

fn transposed(matrix: &Tensor) -> Result<Tensor> {
    matrix.permute(vec![1, 0])
}

/// `matrix` with each column scaled to its `magnitude`.
///
/// Every block of rows needs the norms of all columns, so they are read here, once.
fn with_column_norms(
    matrix: &Tensor,
    [rows, columns]: [u64; 2],
    magnitude: &Tensor,
    dtype: DType,
) -> Result<Tensor> {
    let mut squares = vec![0.0; columns as usize];
    let step = (NORM_BLOCK / columns.max(1)).max(1);
    for start in (0..rows).step_by(step as usize) {
        let block = numbers(&matrix.narrow(0, start..rows.min(start + step))?)?;
        for row in block.chunks(squares.len().max(1)) {
            for (sum, value) in squares.iter_mut().zip(row) {
                *sum += value * value;
            }
        }
    }
    let mut scales = Vec::new();
    for (length, sum) in numbers(magnitude)?.into_iter().zip(squares) {
        scales.extend(((length / sum.sqrt()) as f32).to_le_bytes());
    }
    let scales = Span::memory("the scales of DoRA", scales);
    let scales = Tensor::stored(scales, DType::F32, vec![1, columns])?;
    matrix.scaled_by_blocks(&scales, [rows.max(1), 1], dtype)
}

fn numbers(tensor: &Tensor) -> Result<Vec<f64>> {
    let mut numbers = Vec::new();
    let bytes = reslice_exec::read(tensor)?;
    tensor.dtype().widen(&bytes, &mut numbers);
    Ok(numbers)
}
