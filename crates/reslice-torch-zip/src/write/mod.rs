//! Describing a new file: the pickle, and a storage for each tensor in it.

mod container;

use std::collections::HashMap;

use reslice_core::{DType, Error, Result, Segment, Tensor, Value, row_major_strides};

use crate::storage::{StorageId, Storages, typed_class};
use crate::tensor::{Form, Rebuild, file_of};
use crate::values::{Run, dtype_value, tuple_value};
use crate::{named_tensors, tensor_of};
use container::Zip;

/// The segments of a file that `torch.load` reads as `root`, also with `mmap=True`, and with `weights_only=True`
/// unless `root` holds classes that torch does not allow.
///
/// Tensors are [`tensor_value`](crate::tensor_value)s, or nodes of files that were read. Each is written dense, with
/// a storage of just its own elements, which it shares with those that are [the same](Tensor::same).
pub fn describe(root: &Value) -> Result<Vec<Segment>> {
    let mut writer = Writer::default();
    let mut failure = None;
    let pickle = reslice_pickle::write(root, &mut |value| {
        writer.replace(value).unwrap_or_else(|error| {
            failure.get_or_insert(error);
            Some(Value::none())
        })
    });
    if let Some(error) = failure {
        return Err(error);
    }
    let pickle = pickle.map_err(|error| Error::unsupported(error.to_string()))?;

    // Names only serve error messages, so a graph that is too tangled to name is still written.
    let named = named_tensors(root).unwrap_or_default();
    let mut names: HashMap<_, _> = named
        .iter()
        .rev()
        .map(|named| (named.tensor.identity(), named.name()))
        .collect();
    let mut zip = Zip::default();
    zip.add_bytes("archive/data.pkl", pickle);
    for (key, tensor) in writer.storages.into_iter().enumerate() {
        let name = names.remove(&tensor.identity()).unwrap_or_default();
        if let Some(why) = tensor.refusal().cloned() {
            return Err(if name.is_empty() {
                why
            } else {
                why.in_tensor(&name)
            });
        }
        zip.add_tensor(&format!("archive/data/{key}"), name, tensor)?;
    }
    zip.add_bytes("archive/version", b"3\n".into());
    Ok(zip.finish())
}

#[derive(Default)]
struct Writer {
    /// The contents of each record, whose key is its index.
    storages: Vec<Tensor>,
    keys: HashMap<usize, usize>,
    /// The new reference for each storage of another file that is carried over whole.
    carried: HashMap<(usize, StorageId), Value>,
}

impl Writer {
    fn replace(&mut self, value: &Value) -> Result<Option<Value>> {
        if let Some(tensor) = value.as_opaque::<Tensor>() {
            let (function, args) = self.rebuild(tensor, false);
            return Ok(Some(Value::reduce(function, args)));
        }
        if let Some(Run { storage, run }) = value.as_opaque::<Run>() {
            let len = storage.flatten()?.narrow(0, run.clone())?.element_count();
            let (function, mut args) = self.rebuild(storage, false);
            args.splice(
                1..4,
                [run.start.into(), tuple_value(&[len]), tuple_value(&[1])],
            );
            return Ok(Some(Value::reduce(function, args)));
        }
        if let Some(id) = value.persistent_id() {
            return self.reference(value, &id);
        }
        let rebuild = Rebuild::of(value)
            .filter(|rebuild| matches!(rebuild.form(), Form::Typed | Form::Untyped));
        let Some((rebuild, tensor)) =
            rebuild.and_then(|rebuild| Some((rebuild, tensor_of(value)?)))
        else {
            return Ok(None);
        };
        if matches!(tensor.refusal(), Some(Error::Unsupported(_))) {
            // A dtype that only torch knows: the call stays as it is, and its storage is carried over.
            return Ok(None);
        }
        let requires_grad = rebuild
            .arg(4)
            .and_then(|flag| flag.as_bool())
            .unwrap_or(false);
        let (function, args) = self.rebuild(&tensor, requires_grad);
        Ok(Some(match rebuild.passed_on {
            Some(_) => {
                let [class, state] = [1, 3].map(|index| value.arg(index).unwrap_or_default());
                value.with_args([function, class, Value::tuple(args), state])
            }
            None => Value::reduce(function, args),
        }))
    }

    /// The function and arguments that rebuild `tensor`.
    fn rebuild(&mut self, tensor: &Tensor, requires_grad: bool) -> (Value, Vec<Value>) {
        let dtype = if tensor.dtype() == DType::I4x2 {
            DType::I8
        } else {
            tensor.dtype()
        };
        let (function, class, count, dtype) = match typed_class(dtype) {
            Some(class) => (
                "_rebuild_tensor_v2",
                Value::new_global("torch", class),
                tensor.element_count(),
                None,
            ),
            None => {
                let class = Value::new_global("torch.storage", "UntypedStorage");
                (
                    "_rebuild_tensor_v3",
                    class,
                    tensor.byte_len(),
                    Some(dtype_value(dtype)),
                )
            }
        };
        let storage = self.store(tensor, class, count);
        let shape = tuple_value(tensor.shape());
        let strides = tuple_value(&row_major_strides(tensor.shape()));
        let hooks = Value::reduce(Value::new_global("collections", "OrderedDict"), []);
        let args = [
            storage,
            0.into(),
            shape,
            strides,
            requires_grad.into(),
            hooks,
        ]
        .into_iter()
        .chain(dtype);
        (Value::new_global("torch._utils", function), args.collect())
    }

    fn store(&mut self, tensor: &Tensor, class: Value, count: u64) -> Value {
        let key = *self
            .keys
            .entry(tensor.identity())
            .or_insert(self.storages.len());
        if key == self.storages.len() {
            self.storages.push(tensor.clone());
        }
        Value::persistent(Value::tuple([
            "storage".into(),
            class,
            key.to_string().into(),
            "cpu".into(),
            count.into(),
        ]))
    }

    /// Replaces a reference that no dense tensor has taken along: a bare storage, or a quantized tensor's.
    fn reference(&mut self, reference: &Value, id: &Value) -> Result<Option<Value>> {
        let Some(storages) = reference.context::<Storages>() else {
            let key = StorageId::of(reference).and_then(|id| id.key.parse::<usize>().ok());
            let is_new = id.context::<Storages>().is_none()
                && key.is_some_and(|key| key < self.storages.len());
            return if is_new {
                Ok(None)
            } else {
                Err(unknown(reference))
            };
        };
        let class = id.item(1).ok_or_else(|| unknown(reference))?;
        // A legacy file refers to a module's class together with its source code.
        if id.item(0).is_some_and(|tag| tag.as_str() == Some("module")) {
            return class
                .global()
                .map(|_| Some(class.clone()))
                .ok_or_else(|| unknown(reference));
        }
        let old = (
            std::ptr::from_ref(storages).addr(),
            StorageId::of(reference).ok_or_else(|| unknown(reference))?,
        );
        if !self.carried.contains_key(&old) {
            let bytes = storages.bytes(&old.1)?;
            let count = bytes.len() / old.1.dtype.size();
            let tensor =
                storages.in_native_order(Tensor::stored(bytes, old.1.dtype, vec![count])?)?;
            let new = self.store(&tensor, class, count);
            self.carried.insert(old.clone(), new);
        }
        Ok(self.carried.get(&old).cloned())
    }
}

fn unknown(reference: &Value) -> Error {
    Error::unsupported(format!(
        "{}: cannot write {reference:?}, whose contents are not known",
        file_of(reference)
    ))
}
