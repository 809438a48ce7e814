//! Reading a value. Every accessor gives `None` for a value of another kind.

use crate::value::{CallForm, CallView, Children, Ref, Repr, Sequence, Value, View};
use std::any::Any;
use std::collections::HashSet;

impl Value {
    /// Whether this is Python's `None`.
    pub fn is_none(&self) -> bool {
        matches!(self.0, Repr::None)
    }

    /// `True` or `False`.
    pub fn as_bool(&self) -> Option<bool> {
        if let Repr::Bool(value) = self.0 {
            Some(value)
        } else {
            None
        }
    }

    /// An integer that fits. A boolean is not one.
    pub fn as_i64(&self) -> Option<i64> {
        if let Repr::Int(value) = self.0 {
            Some(value)
        } else {
            None
        }
    }

    /// An integer that fits, so not a negative one.
    pub fn as_u64(&self) -> Option<u64> {
        match self.view() {
            View::Int(value) => value.try_into().ok(),
            View::BigInt([low @ .., 0]) => low.try_into().ok().map(u64::from_le_bytes),
            _ => None,
        }
    }

    /// An integer too wide for `i64`, in little-endian two's complement with no spare bytes.
    pub fn as_big_int(&self) -> Option<&[u8]> {
        if let View::BigInt(bytes) = self.view() {
            Some(bytes)
        } else {
            None
        }
    }

    /// A float, or an `i64` rounded to one.
    pub fn as_f64(&self) -> Option<f64> {
        match self.0 {
            Repr::Float(value) => Some(value),
            Repr::Int(value) => Some(value as f64),
            _ => None,
        }
    }

    /// A string. Lone surrogates, which Rust cannot hold, read as U+FFFD.
    /// A Python 2 `str` is a string if it is UTF-8, and bytes otherwise.
    pub fn as_str(&self) -> Option<&str> {
        if let View::Str(text) = self.view() {
            Some(text)
        } else {
            None
        }
    }

    /// `bytes` or a `bytearray`, however the protocol spells it.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        let view = match self.view() {
            View::Call(call)
                if matches!(call.class()?, ("builtins" | "__builtin__", "bytearray")) =>
            {
                call.only_argument()?.view()
            }
            view => view,
        };
        if let View::Bytes(bytes) | View::ByteArray(bytes) = view {
            Some(bytes)
        } else {
            None
        }
    }

    /// The module and name of a class or function, spelled as in the pickle.
    pub fn global(&self) -> Option<(&str, &str)> {
        Ref::Value(self).global()
    }

    /// The items of a tuple, list or set; of an object that was appended to (a `deque`, a list subclass); or of a call
    /// whose one argument is a tuple or list (`torch.Size((2, 3))`, `set([1])`).
    pub fn items(&self) -> Option<Vec<Value>> {
        self.item_refs().map(Children::to_vec)
    }

    /// One of [`items`](Value::items), without making the others.
    pub fn item(&self, index: usize) -> Option<Value> {
        self.item_refs()?.get(index).map(Ref::to_value)
    }

    /// How many [`items`](Value::items) there are.
    pub fn item_count(&self) -> Option<usize> {
        self.item_refs().map(Children::len)
    }

    fn item_refs(&self) -> Option<Children<'_>> {
        match self.view() {
            View::Sequence(_, children) => Some(children),
            View::Call(CallView {
                list: Some(list), ..
            }) => Some(list.children()),
            View::Call(call) if !call.is_mapping() => match call.only_argument()?.view() {
                View::Sequence(Sequence::Tuple | Sequence::List, children) => Some(children),
                _ => None,
            },
            _ => None,
        }
    }

    /// Whether this has [`entries`](Value::entries).
    pub fn is_mapping(&self) -> bool {
        Ref::Value(self).pairs().is_some()
    }

    /// The keys and values, in order, of a dict, of a standard mapping such as `OrderedDict`, or of any object that
    /// was given dict items. Of equal string, bytes or integer keys in a parsed pickle, the last value stands.
    pub fn entries(&self) -> Option<Vec<(Value, Value)>> {
        self.iter_entries().map(Iterator::collect)
    }

    /// The [`entries`](Value::entries), made one at a time.
    pub fn iter_entries(&self) -> Option<impl Iterator<Item = (Value, Value)>> {
        let pairs = Ref::Value(self).pairs()?;
        Some(pairs.map(|(key, value)| (key.to_value(), value.to_value())))
    }

    /// How many [`entries`](Value::entries) there are, at most, without making them.
    pub fn entry_count(&self) -> Option<usize> {
        Ref::Value(self)
            .entry_lists()
            .map(|(listed, alternating)| listed.len() + alternating.len() / 2)
    }

    /// A mapping's value for a string key. This scans: to look up many keys, index [`entries`](Value::entries).
    pub fn get(&self, key: &str) -> Option<Value> {
        Ref::Value(self).get(key)
    }

    /// An object's attribute, from a state that is a dict or a `(dict or None, slots)` pair.
    pub fn attr(&self, name: &str) -> Option<Value> {
        let state = self.call()?.state?;
        match state.view() {
            View::Sequence(Sequence::Tuple, pair) if pair.len() == 2 => {
                pair.iter().rev().find_map(|it| it.get(name))
            }
            _ => state.get(name),
        }
    }

    /// The module and name of what a call calls: an object's class, or the function that rebuilds it.
    pub fn class(&self) -> Option<(&str, &str)> {
        self.call()?.class()
    }

    /// The name of [`class`](Value::class), without its module.
    pub fn class_name(&self) -> Option<&str> {
        self.class().map(|(_, name)| name)
    }

    /// How a call makes its object.
    pub fn call_form(&self) -> Option<CallForm> {
        self.call().map(|call| call.form)
    }

    /// What a call calls: nearly always a global.
    pub fn callee(&self) -> Option<Value> {
        self.call().map(|call| call.callee.to_value())
    }

    /// A call's positional arguments.
    pub fn args(&self) -> Option<Vec<Value>> {
        self.call().map(|call| call.args.children().to_vec())
    }

    /// One of [`args`](Value::args), without making the others.
    pub fn arg(&self, index: usize) -> Option<Value> {
        self.call()?.args.children().get(index).map(Ref::to_value)
    }

    /// The dict of a call's keyword arguments, if it has any.
    pub fn kwargs(&self) -> Option<Value> {
        self.call()?.kwargs.map(Ref::to_value)
    }

    /// What Python would pass to the object's `__setstate__`.
    pub fn state(&self) -> Option<Value> {
        self.call()?.state.map(Ref::to_value)
    }

    /// The id inside a reference to something outside the pickle.
    pub fn persistent_id(&self) -> Option<Value> {
        if let View::Persistent(id) = self.view() {
            Some(id.to_value())
        } else {
            None
        }
    }

    /// What [`Value::opaque`] was given, if it is a `T`.
    pub fn as_opaque<T: Any>(&self) -> Option<&T> {
        if let View::Opaque(inner) = self.view() {
            (**inner).downcast_ref()
        } else {
            None
        }
    }

    /// This value and every value that it leads to, once each. `None`, booleans and numbers are left out.
    pub fn reachable(&self) -> impl Iterator<Item = Value> {
        let mut pending = vec![Ref::Value(self)];
        let mut seen = HashSet::new();
        std::iter::from_fn(move || {
            loop {
                let node = pending.pop()?;
                let value = node.to_value();
                if !matches!(value.0, Repr::Parsed(..) | Repr::Built(_))
                    || !seen.insert(value.identity())
                {
                    continue;
                }
                match node.view() {
                    View::Call(call) => pending.extend(call.parts().into_iter().flatten()),
                    View::Persistent(id) => pending.push(id),
                    _ => pending.extend(node.children().iter()),
                }
                return Some(value);
            }
        })
    }

    pub(crate) fn call(&self) -> Option<CallView<'_>> {
        if let View::Call(call) = self.view() {
            Some(call)
        } else {
            None
        }
    }
}

impl<'a> Ref<'a> {
    fn global(self) -> Option<(&'a str, &'a str)> {
        if let View::Global(module, name) = self.view() {
            Some((module, name))
        } else {
            None
        }
    }

    fn get(self, wanted: &str) -> Option<Value> {
        let found = self
            .pairs()?
            .find(|(key, _)| matches!(key.view(), View::Str(key) if key == wanted));
        found.map(|(_, value)| value.to_value())
    }

    fn pairs(self) -> Option<impl Iterator<Item = (Ref<'a>, Ref<'a>)>> {
        let (listed, alternating) = self.entry_lists()?;
        Some(
            listed
                .iter()
                .filter_map(|pair| pair.children().pairs().next())
                .chain(alternating.pairs()),
        )
    }

    /// A mapping's entries: those that are a list of pairs, and those that are keys and values in turn.
    fn entry_lists(self) -> Option<(Children<'a>, Children<'a>)> {
        Some(match self.view() {
            View::Dict(children) => (Children::EMPTY, children),
            View::Call(CallView {
                dict: Some(dict), ..
            }) => (Children::EMPTY, dict.children()),
            View::Call(call) if call.is_mapping() => match call.only_argument().map(Ref::view) {
                // Python 2 wrote `OrderedDict([[key, value], ...])`.
                Some(View::Sequence(_, pairs)) => (pairs, Children::EMPTY),
                // `Counter({...})`.
                Some(View::Dict(children)) => (Children::EMPTY, children),
                _ => (Children::EMPTY, Children::EMPTY),
            },
            _ => return None,
        })
    }
}

impl<'a> CallView<'a> {
    fn class(self) -> Option<(&'a str, &'a str)> {
        match self.callee.global()? {
            // How protocols 0 and 1 make a plain object.
            ("copy_reg" | "copyreg", "_reconstructor") => self.args.children().get(0)?.global(),
            class => Some(class),
        }
    }

    fn only_argument(self) -> Option<Ref<'a>> {
        let args = self.args.children();
        args.get(0).filter(|_| args.len() == 1)
    }

    fn is_mapping(self) -> bool {
        self.dict.is_some()
            || self.takes_entries_as_argument()
            || self.class() == Some(("collections", "defaultdict"))
    }

    pub(crate) fn takes_entries_as_argument(self) -> bool {
        matches!(
            self.class(),
            Some(("collections", "OrderedDict" | "Counter") | ("builtins" | "__builtin__", "dict"))
        )
    }
}
