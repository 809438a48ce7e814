//! The storages of a file, and the persistent ids by which its pickle refers to them.

use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use foldhash::HashMap;
use reslice_core::{DType, ElementOp, Error, Result, Span, Tensor, Value, row_major_strides};

use crate::read::Records;
use crate::tensor::View;

/// The dtypes that have a storage class of their own. Others lie in an `UntypedStorage`, which counts bytes.
const TYPED_CLASSES: [(&str, DType); 12] = [
    ("FloatStorage", DType::F32),
    ("BFloat16Storage", DType::BF16),
    ("HalfStorage", DType::F16),
    ("DoubleStorage", DType::F64),
    ("LongStorage", DType::I64),
    ("IntStorage", DType::I32),
    ("ShortStorage", DType::I16),
    ("CharStorage", DType::I8),
    ("ByteStorage", DType::U8),
    ("BoolStorage", DType::Bool),
    ("ComplexFloatStorage", DType::C64),
    ("ComplexDoubleStorage", DType::C128),
];

/// torch's keys are counters or addresses. A bound keeps each look-up cheap.
const MAX_KEY_BYTES: usize = 256;

pub(crate) fn typed_class(dtype: DType) -> Option<&'static str> {
    TYPED_CLASSES
        .iter()
        .find(|(_, its)| *its == dtype)
        .map(|(class, _)| *class)
}

fn class_dtype(class: &str) -> Option<DType> {
    match class {
        "UntypedStorage" | "_UntypedStorage" | "QUInt8Storage" | "QUInt4x2Storage"
        | "QUInt2x4Storage" => Some(DType::U8),
        "QInt8Storage" => Some(DType::I8),
        "QInt32Storage" => Some(DType::I32),
        _ => TYPED_CLASSES
            .iter()
            .find(|(name, _)| *name == class)
            .map(|(_, dtype)| *dtype),
    }
}

/// The context of every node of a file's pickle.
pub(crate) struct Storages {
    pub(crate) file: String,
    pub(crate) big_endian: bool,
    /// Set after the pickle is parsed, since in a legacy file only the pickle says where they lie.
    pub(crate) contents: OnceLock<Contents>,
    tensors: Mutex<Tensors>,
}

pub(crate) enum Contents {
    ByKey {
        records: Arc<Records>,
        /// The records' indices, in the [order](key_order) of their keys.
        sorted: Vec<usize>,
        /// What the deflated records inflate to, by index.
        inflated: HashMap<usize, Span>,
    },
    /// The one storage, whatever its key.
    Only(Span),
}

/// Short keys come first, so that torch's counters are in order as they are.
fn key_order(key: &str) -> (usize, &str) {
    (key.len(), key)
}

impl Contents {
    pub(crate) fn by_key(records: Arc<Records>, inflated: HashMap<usize, Span>) -> Self {
        let mut sorted: Vec<usize> = (0..records.count()).collect();
        sorted.sort_by_key(|&index| key_order(records.key(index)));
        Self::ByKey {
            records,
            sorted,
            inflated,
        }
    }

    /// The number and the bytes of the storage `key`. A pickle mostly names them in order, so `likely` is tried first.
    fn find(&self, key: &str, likely: usize) -> Option<(usize, Span)> {
        let (records, sorted, inflated) = match self {
            Self::Only(bytes) => return Some((0, bytes.clone())),
            Self::ByKey {
                records,
                sorted,
                inflated,
            } => (records, sorted, inflated),
        };
        // Of records with one key, the last counts.
        let is_up_to_key = |&index: &usize| key_order(records.key(index)) <= key_order(key);
        let has_key = |place: usize| sorted.get(place).is_some_and(|&it| records.key(it) == key);
        let place = match has_key(likely) && !has_key(likely + 1) {
            true => likely,
            false => sorted
                .partition_point(is_up_to_key)
                .checked_sub(1)
                .filter(|&it| has_key(it))?,
        };
        let bytes = match inflated.get(&sorted[place]) {
            Some(bytes) => bytes.clone(),
            None => records.bytes(sorted[place]).ok()?,
        };
        Some((place, bytes))
    }
}

/// The tensors that have been made. Tied weights are separate nodes with equal views, and must give one tensor.
#[derive(Default)]
struct Tensors {
    /// For each storage, the first view of it that [is plain](View::is_plain). Most storages have no other.
    plain: Vec<Option<Tensor>>,
    /// By the view, as plain numbers.
    others: HashMap<Box<[u64]>, Tensor>,
}

impl View {
    /// Whether it is dense from the start of its storage, so that its dtype and shape say all.
    fn is_plain(&self) -> bool {
        let is_dense = self.strides == row_major_strides(&self.shape);
        is_dense && self.offset == 0 && self.storage.part.is_none() && !self.conj && !self.neg
    }
}

impl Storages {
    pub(crate) fn new(file: &str, big_endian: bool) -> Self {
        Self {
            file: file.into(),
            big_endian,
            contents: OnceLock::new(),
            tensors: Mutex::default(),
        }
    }

    /// The bytes that `id` refers to, which must be as many as it says.
    pub(crate) fn bytes(&self, id: &StorageId) -> Result<Span> {
        Ok(self.find(id, 0)?.1)
    }

    /// The same after the storage's number, which may well be `likely`.
    fn find(&self, id: &StorageId, likely: usize) -> Result<(usize, Span)> {
        let damaged = |problem: String| {
            Error::damaged(&self.file, format!("the storage {} {problem}", id.key))
        };
        let found = self
            .contents
            .get()
            .and_then(|all| all.find(&id.key, likely));
        let (number, record) = found.ok_or_else(|| damaged("is missing".into()))?;
        if id.byte_len() != record.len() {
            return Err(damaged(format!(
                "has {} bytes, but {} are expected",
                record.len(),
                id.byte_len()
            )));
        }
        let size = id.dtype.size();
        let bytes = match id.part {
            Some((offset, count)) => {
                record.slice(offset.saturating_mul(size), count.saturating_mul(size))?
            }
            None => record,
        };
        Ok((number, bytes))
    }

    pub(crate) fn in_native_order(&self, tensor: Tensor) -> Result<Tensor> {
        if self.big_endian && tensor.dtype().size() > 1 {
            tensor.map(ElementOp::SwapBytes)
        } else {
            Ok(tensor)
        }
    }

    pub(crate) fn tensor(&self, view: View) -> Result<Tensor> {
        let mut tensors = self.tensors.lock().unwrap_or_else(PoisonError::into_inner);
        let Tensors { plain, others } = &mut *tensors;
        let (number, bytes) = self.find(&view.storage, plain.len())?;
        plain.resize(plain.len().max(number + 1), None);
        if view.is_plain() {
            match &mut plain[number] {
                first @ None => return Ok(first.insert(self.new_tensor(&bytes, view)?).clone()),
                Some(first) if (first.dtype(), first.shape()) == (view.dtype, &view.shape) => {
                    return Ok(first.clone());
                }
                Some(_) => {}
            }
        }
        let bits = u64::from(view.conj) * 2 + u64::from(view.neg);
        let place = [
            number as u64,
            bytes.start(),
            bytes.len(),
            view.offset,
            view.dtype as u64,
            bits,
            view.shape.len() as u64,
        ];
        let key = [&place, &view.shape[..], &view.strides].concat();
        Ok(match others.entry(key.into()) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(unknown) => unknown.insert(self.new_tensor(&bytes, view)?).clone(),
        })
    }

    fn new_tensor(&self, bytes: &Span, view: View) -> Result<Tensor> {
        let stored = Tensor::strided(bytes, view.dtype, view.shape, view.offset, view.strides)?;
        let flags = [(view.conj, ElementOp::Conj), (view.neg, ElementOp::Neg)];
        let mut ops = flags
            .into_iter()
            .filter_map(|(is_set, op)| is_set.then_some(op));
        ops.try_fold(self.in_native_order(stored)?, |tensor, op| tensor.map(op))
    }
}

/// `("storage", class, key, location, count)`, to which legacy files add `None` or `(view key, offset, count)`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct StorageId {
    pub(crate) key: Box<str>,
    pub(crate) dtype: DType,
    pub(crate) count: u64,
    /// The offset and count of the elements meant, if not all are.
    pub(crate) part: Option<(u64, u64)>,
}

impl StorageId {
    pub(crate) fn of(reference: &Value) -> Option<Self> {
        let id = reference.persistent_id().filter(|id| {
            id.item(0)
                .is_some_and(|tag| tag.as_str() == Some("storage"))
        })?;
        let part = match id.item(5).filter(|part| !part.is_none()) {
            Some(part) => Some((part.item(1)?.as_u64()?, part.item(2)?.as_u64()?)),
            None => None,
        };
        let dtype = class_dtype(id.item(1)?.global()?.1)?;
        Some(Self {
            key: key_of(&id.item(2)?)?,
            dtype,
            count: id.item(4)?.as_u64()?,
            part,
        })
    }

    pub(crate) fn byte_len(&self) -> u64 {
        self.count.saturating_mul(self.dtype.size())
    }
}

pub(crate) fn key_of(key: &Value) -> Option<Box<str>> {
    match key.as_str() {
        Some(text) => (text.len() <= MAX_KEY_BYTES).then(|| text.into()),
        None => key.as_i64().map(|number| number.to_string().into()),
    }
}
