//! Making values, and edited copies of values. A built node may hold parts of any number of parsed pickles.

use crate::value::{Built, CallForm, Kind, Ref, Repr, Sequence, Shared, Value};

impl Value {
    /// Python's `None`.
    pub fn none() -> Value {
        Value(Repr::None)
    }

    /// Python's `bytes`.
    pub fn bytes(bytes: impl Into<Vec<u8>>) -> Value {
        Value::built(Built::Bytes(bytes.into().into()))
    }

    /// An integer of any width, from little-endian two's complement.
    pub fn big_int(bytes: &[u8]) -> Value {
        match narrow(bytes) {
            Ok(value) => Value(Repr::Int(value)),
            Err(bytes) => Value::built(Built::BigInt(bytes.into())),
        }
    }

    /// A tuple.
    pub fn tuple(items: impl IntoIterator<Item = Value>) -> Value {
        Value::built(Built::Sequence(
            Sequence::Tuple,
            items.into_iter().collect(),
        ))
    }

    /// A list.
    pub fn list(items: impl IntoIterator<Item = Value>) -> Value {
        Value::built(Built::Sequence(Sequence::List, items.into_iter().collect()))
    }

    /// A set of items that differ.
    pub fn set(items: impl IntoIterator<Item = Value>) -> Value {
        Value::built(Built::Sequence(Sequence::Set, items.into_iter().collect()))
    }

    /// A dict of entries whose keys differ.
    pub fn dict<K: Into<Value>>(entries: impl IntoIterator<Item = (K, Value)>) -> Value {
        Value::built(Built::Dict(
            entries
                .into_iter()
                .flat_map(|(key, value)| [key.into(), value])
                .collect(),
        ))
    }

    /// A dict with no entries.
    pub fn empty_dict() -> Value {
        Value::built(Built::Dict(Box::default()))
    }

    /// A `collections.OrderedDict` of entries whose keys differ.
    pub fn ordered_dict<K: Into<Value>>(entries: impl IntoIterator<Item = (K, Value)>) -> Value {
        Value::reduce(Value::new_global("collections", "OrderedDict"), []).with_entries(entries)
    }

    /// The name of a class or function. [`Value::global`] reads it back.
    pub fn new_global(module: &str, name: &str) -> Value {
        Value::built(Built::Global(Box::new([module.into(), name.into()])))
    }

    /// `callee(*args)`.
    pub fn reduce(callee: Value, args: impl IntoIterator<Item = Value>) -> Value {
        Value::new_call(CallForm::Reduce, callee, args)
    }

    /// An instance of `class` with this state, as Python pickles a plain object. A state of `None` is left out.
    pub fn new_object(class: Value, state: Value) -> Value {
        Value::new_call(CallForm::New, class, []).with_state(state)
    }

    /// A call of either form, with no state. A named tuple is a [`CallForm::New`] with its fields as arguments.
    pub fn new_call(form: CallForm, callee: Value, args: impl IntoIterator<Item = Value>) -> Value {
        let mut parts: [Value; 6] = Default::default();
        parts[0] = callee;
        parts[ARGS] = Value::tuple(args);
        Value::built(Built::Call(form, Box::new(parts)))
    }

    /// A reference to something outside the pickle.
    pub fn persistent(id: Value) -> Value {
        Value::built(Built::Persistent(id))
    }

    /// A node that holds something of the caller's. The hook of [`write`](crate::write()) must replace it.
    pub fn opaque(inner: Shared) -> Value {
        Value::built(Built::Opaque(inner))
    }

    /// A copy of a mapping with these entries *instead of* its own. An object keeps its class and state;
    /// anything else becomes a dict.
    #[must_use]
    pub fn with_entries<K: Into<Value>>(
        &self,
        entries: impl IntoIterator<Item = (K, Value)>,
    ) -> Value {
        let dict = Value::dict(entries);
        let Some(call) = self.call() else { return dict };
        self.with_parts(|parts| {
            if call.takes_entries_as_argument() && call.args.children().len() == 1 {
                parts[ARGS] = Value::tuple([]);
            }
            parts[DICT] = dict;
        })
    }

    /// A copy of a mapping with one entry replaced where it stands, or added at the end.
    #[must_use]
    pub fn with_entry(&self, key: impl Into<Value>, value: impl Into<Value>) -> Value {
        let key = key.into();
        let value = value.into();
        let mut entries = self.entries().unwrap_or_default();
        match entries.iter_mut().find(|(old, _)| *old == key) {
            Some(entry) => entry.1 = value,
            None => entries.push((key, value)),
        }
        self.with_entries(entries)
    }

    /// A copy of a mapping without one entry. Anything else is returned as it is.
    #[must_use]
    pub fn without_entry(&self, key: impl Into<Value>) -> Value {
        let key = key.into();
        match self.entries() {
            Some(entries) => self.with_entries(entries.into_iter().filter(|(old, _)| *old != key)),
            None => self.clone(),
        }
    }

    /// A copy of an object with another state. Anything else is returned as it is.
    #[must_use]
    pub fn with_state(&self, state: Value) -> Value {
        self.with_parts(|parts| parts[STATE] = state)
    }

    /// A copy of a call with other arguments. Anything else is returned as it is.
    #[must_use]
    pub fn with_args(&self, args: impl IntoIterator<Item = Value>) -> Value {
        self.with_parts(|parts| parts[ARGS] = Value::tuple(args))
    }

    /// A copy of an object with one attribute set. Anything else is returned as it is.
    #[must_use]
    pub fn with_attr(&self, name: &str, value: impl Into<Value>) -> Value {
        let state = self.state().unwrap_or_default();
        self.with_state(
            match state
                .items()
                .filter(|pair| state.kind() == Kind::Tuple && pair.len() == 2)
            {
                Some(mut pair) => {
                    let in_slots = pair[0].is_none() || pair[1].get(name).is_some();
                    let holder = &mut pair[usize::from(in_slots)];
                    *holder = holder.with_entry(name, value);
                    Value::tuple(pair)
                }
                None => state.with_entry(name, value),
            },
        )
    }

    fn with_parts(&self, edit: impl FnOnce(&mut [Value; 6])) -> Value {
        let Some(call) = self.call() else {
            return self.clone();
        };
        let mut parts = call
            .parts()
            .map(|part| part.map(Ref::to_value).unwrap_or_default());
        edit(&mut parts);
        Value::built(Built::Call(call.form, Box::new(parts)))
    }
}

const ARGS: usize = 1;
const STATE: usize = 3;
const DICT: usize = 5;

/// Little-endian two's complement without the bytes that only repeat the sign.
pub(crate) fn trim_sign(mut bytes: &[u8]) -> &[u8] {
    while let [.., 0x00..=0x7f, 0x00] | [.., 0x80..=0xff, 0xff] = bytes {
        bytes = &bytes[..bytes.len() - 1];
    }
    bytes
}

/// The integer as an `i64`, or else its trimmed bytes.
pub(crate) fn narrow(bytes: &[u8]) -> Result<i64, &[u8]> {
    let bytes = trim_sign(bytes);
    let mut wide = [if matches!(bytes, [.., 0x80..=0xff]) {
        0xff
    } else {
        0
    }; 8];
    wide.get_mut(..bytes.len())
        .ok_or(bytes)?
        .copy_from_slice(bytes);
    Ok(i64::from_le_bytes(wide))
}

macro_rules! from_integers {
    ($($integer:ty),*) => {$(
        impl From<$integer> for Value {
            fn from(value: $integer) -> Value {
                Value::big_int(&(value as i128).to_le_bytes())
            }
        }
    )*};
}
from_integers!(u8, u16, u32, u64, usize, i8, i16, i32, i64, isize, i128);

impl From<bool> for Value {
    fn from(value: bool) -> Value {
        Value(Repr::Bool(value))
    }
}

impl From<f64> for Value {
    fn from(value: f64) -> Value {
        Value(Repr::Float(value))
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Value {
        Value::built(Built::Str(text.into()))
    }
}

impl From<String> for Value {
    fn from(text: String) -> Value {
        Value::built(Built::Str(text.into()))
    }
}

impl From<&String> for Value {
    fn from(text: &String) -> Value {
        text.as_str().into()
    }
}

impl From<&Value> for Value {
    fn from(value: &Value) -> Value {
        value.clone()
    }
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Value {
        value.map(Into::into).unwrap_or_default()
    }
}
