//! The calls by which torch's pickles rebuild tensors.

use reslice_core::{DType, Error, Result, Setting, Tensor, Value, message};

use crate::numpy;
use crate::storage::{StorageId, Storages};
use crate::values::{dtype_of, shape_of};

/// Real files wrap a tensor two or three times: a parameter of a subclass, say.
const MAX_WRAPPERS: usize = 16;

/// The tensor that a node stands for; `None` if it is no tensor. Reads nothing.
///
/// One that has no dense bytes (sparse, quantized, meta, a `DTensor`), or whose storage is damaged, is
/// [refused](Tensor::refusal). Equal views of one storage give [the same](Tensor::same) tensor.
pub fn tensor_of(value: &Value) -> Option<Tensor> {
    within_wrappers(value, MAX_WRAPPERS)
}

/// Whether a node is a call that rebuilds one of torch's tensors. That costs far less than [`tensor_of`].
pub fn is_torch_tensor(value: &Value) -> bool {
    value.class().is_some_and(rebuilds_tensor)
}

fn rebuilds_tensor((module, name): (&str, &str)) -> bool {
    module.starts_with("torch") && (name.starts_with("_rebuild_") || name == "ShardedTensor")
}

/// Which elements of which storage a tensor is. Within one file, tied weights have equal views.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct StorageView {
    /// The storage's key in its file.
    pub key: String,
    /// Where the first element lies, in elements.
    pub offset: u64,
    /// The tensor's shape.
    pub shape: Vec<u64>,
    /// In elements.
    pub strides: Vec<u64>,
}

/// The view that a tensor of a file is; `None` for any other node.
pub fn storage_view(value: &Value) -> Option<StorageView> {
    let mut rebuild = Rebuild::of(value)?;
    for _ in 0..MAX_WRAPPERS {
        match rebuild.form() {
            Form::Parameter => rebuild = Rebuild::of(&rebuild.arg(0)?)?,
            _ => break,
        }
    }
    let View {
        storage,
        offset,
        shape,
        strides,
        ..
    } = rebuild.view()?;
    let offset = offset.checked_add(storage.part.map_or(0, |(start, _)| start))?;
    Some(StorageView {
        key: storage.key.into(),
        offset,
        shape,
        strides,
    })
}

pub(crate) struct View {
    pub(crate) storage: StorageId,
    pub(crate) dtype: DType,
    pub(crate) offset: u64,
    pub(crate) shape: Vec<u64>,
    pub(crate) strides: Vec<u64>,
    pub(crate) conj: bool,
    pub(crate) neg: bool,
}

fn within_wrappers(value: &Value, wrappers_left: usize) -> Option<Tensor> {
    if let Some(tensor) = value.as_opaque::<Tensor>() {
        return Some(tensor.clone());
    }
    let Some(rebuild) = Rebuild::of(value) else {
        return numpy::array(value);
    };
    let inner = || {
        let inner = wrappers_left
            .checked_sub(1)
            .and_then(|left| within_wrappers(&rebuild.arg(0)?, left));
        inner.ok_or_else(|| rebuild.malformed())
    };
    let tensor = match rebuild.form() {
        Form::Typed | Form::Untyped => rebuild.stored(),
        Form::Parameter => inner(),
        Form::OnDevice => {
            inner().and_then(|data| data.cast(rebuild.dtype().ok_or_else(|| rebuild.malformed())?))
        }
        Form::NotDense => Err(rebuild.not_dense()),
    };
    Some(tensor.unwrap_or_else(|why| {
        Tensor::refused(
            rebuild.dtype().unwrap_or(DType::U8),
            rebuild.shape().unwrap_or_default(),
            why,
        )
    }))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    /// `storage, offset, shape, strides[, requires_grad, hooks[, flags]]`
    Typed,
    /// `storage, offset, shape, strides, requires_grad, hooks, dtype[, flags]`
    Untyped,
    /// `tensor, ...`
    Parameter,
    /// `tensor or array, dtype, ...`
    OnDevice,
    NotDense,
}

impl Form {
    fn of(function: &str) -> Self {
        match function {
            "_rebuild_tensor" | "_rebuild_tensor_v2" => Self::Typed,
            "_rebuild_tensor_v3" => Self::Untyped,
            "_rebuild_parameter" | "_rebuild_parameter_with_state" => Self::Parameter,
            "_rebuild_device_tensor_from_cpu_tensor"
            | "_rebuild_device_tensor_from_numpy"
            | "_rebuild_xla_tensor" => Self::OnDevice,
            _ => Self::NotDense,
        }
    }
}

/// A call of one of torch's `_rebuild` functions, seen through `_rebuild_from_type`.
pub(crate) struct Rebuild {
    call: Value,
    function: Value,
    form: Form,
    /// The tuple of arguments, if they are not the call's own.
    pub(crate) passed_on: Option<Value>,
}

impl Rebuild {
    pub(crate) fn of(value: &Value) -> Option<Self> {
        let (_, name) = value.class().filter(|class| rebuilds_tensor(*class))?;
        let (function, passed_on) = match name {
            "_rebuild_from_type" | "_rebuild_from_type_v2" => (
                value.arg(0).unwrap_or_default(),
                Some(value.arg(2).unwrap_or_default()),
            ),
            _ => (value.callee()?, None),
        };
        Some(Self {
            call: value.clone(),
            form: Form::of(function.global().map_or("", |(_, name)| name)),
            function,
            passed_on,
        })
    }

    fn name(&self) -> &str {
        self.function.global().map_or("", |(_, name)| name)
    }

    pub(crate) fn form(&self) -> Form {
        self.form
    }

    pub(crate) fn arg(&self, index: usize) -> Option<Value> {
        self.passed_on
            .as_ref()
            .map_or_else(|| self.call.arg(index), |args| args.item(index))
    }

    fn dtype(&self) -> Option<DType> {
        match (self.form(), self.name()) {
            (Form::Typed, _) | (_, "_rebuild_qtensor") => Some(StorageId::of(&self.arg(0)?)?.dtype),
            (Form::Untyped, _) => dtype_of(&self.arg(6)?),
            _ => (0..2).find_map(|index| dtype_of(&self.arg(index)?)),
        }
    }

    fn shape(&self) -> Option<Vec<u64>> {
        shape_of(&match self.name() {
            "_rebuild_meta_tensor_no_storage" => self.arg(1)?,
            "_rebuild_sparse_tensor" => (2..4)
                .filter_map(|index| self.arg(1)?.item(index))
                .find(is_size)?,
            _ => self.arg(2)?,
        })
    }

    fn view(&self) -> Option<View> {
        let flags = match self.form() {
            Form::Typed => self.arg(6),
            Form::Untyped => self.arg(7),
            _ => return None,
        };
        // torch has two flags, so a long dict is not scanned.
        let flags = flags.filter(|flags| !flags.is_none());
        if flags
            .as_ref()
            .is_some_and(|flags| flags.entry_count().is_none_or(|count| count > 64))
        {
            return None;
        }
        let flag = |name| {
            flags
                .as_ref()
                .and_then(|flags| flags.get(name)?.as_bool())
                .unwrap_or(false)
        };
        let storage = StorageId::of(&self.arg(0)?)?;
        let dtype = match self.form() {
            Form::Typed => storage.dtype,
            _ => self.dtype()?,
        };
        Some(View {
            storage,
            dtype,
            offset: self.arg(1)?.as_u64()?,
            shape: shape_of(&self.arg(2)?)?,
            strides: shape_of(&self.arg(3)?)?,
            conj: flag("conj"),
            neg: flag("neg"),
        })
    }

    fn stored(&self) -> Result<Tensor> {
        if self.form() == Form::Untyped
            && self.dtype().is_none()
            && let Some(dtype) = self.arg(6)
        {
            return Err(self.unsupported(&format!("its dtype {dtype:?} is not supported")));
        }
        let (view, storage) = self
            .view()
            .zip(self.arg(0))
            .ok_or_else(|| self.malformed())?;
        storage
            .context::<Storages>()
            .ok_or_else(|| self.unsupported("its storage is in no torch file"))?
            .tensor(view)
    }

    fn not_dense(&self) -> Error {
        let class = self
            .passed_on
            .as_ref()
            .and_then(|_| self.call.arg(1))
            .or_else(|| self.arg(0));
        let class = class.as_ref().and_then(Value::global).map(|(_, name)| name);
        self.unsupported(&match (self.name(), class) {
            ("ShardedTensor", _) | (_, Some("DTensor" | "ShardedTensor")) => {
                "it is one rank's shard; give the folder that holds the files of all ranks".into()
            }
            ("_rebuild_sparse_tensor" | "_rebuild_sparse_csr_tensor", _) => {
                "it is sparse, not dense".into()
            }
            ("_rebuild_qtensor", _) => {
                "it is quantized, and means nothing without its scales".into()
            }
            ("_rebuild_meta_tensor_no_storage", _) => {
                "it is on the meta device, so no values were saved".into()
            }
            ("_rebuild_nested_tensor", _) => "it is a nested tensor, which has no one shape".into(),
            ("_rebuild_wrapper_subclass", _) => {
                "it is a tensor subclass with no elements of its own".into()
            }
            _ => format!("it is made by {:?}, which is not known", self.function),
        })
    }

    fn unsupported(&self, why: &str) -> Error {
        Error::unsupported(message!(
            "{}: {why}; leave it out with {}",
            file_of(&self.call),
            Setting::Exclude
        ))
    }

    fn malformed(&self) -> Error {
        Error::damaged(
            file_of(&self.call),
            format!("the arguments of {:?} describe no tensor", self.function),
        )
    }
}

fn is_size(value: &Value) -> bool {
    shape_of(value).is_some()
}

/// What errors call the file that a node came from.
pub(crate) fn file_of(value: &Value) -> &str {
    value
        .context::<Storages>()
        .map_or("a pickle", |storages| &storages.file)
}
