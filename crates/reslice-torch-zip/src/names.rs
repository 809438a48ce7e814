//! Finding the tensors of a graph, and the keys that lead to each.
//!
//! A node that is shared is listed under every path to it, so a few bytes of pickle can hold 2^100 paths. The walk
//! therefore has two passes: one visits each node once, to learn which lead to a tensor; the other follows only
//! those, on a budget that grows with their number.

use foldhash::{HashMap, HashSet};
use reslice_core::{Error, Key, Result, Tensor, Value};
use reslice_pickle::Kind;

use crate::tensor::{file_of, tensor_of};

/// The most containers around one tensor.
pub const MAX_NESTING: usize = 256;
/// The most children, of any kind, that are looked at.
const MAX_SCANNED: usize = 1 << 27;
/// The bytes of paths that any graph may have, and how many more each of its containers and tensors allows.
const PATH_BYTES: (usize, usize) = (32 << 20, 4096);
/// The links among containers and tensors that any graph may have, and how many more each of those allows.
const LINKS: (usize, usize) = (1 << 20, 16);

/// A tensor, and where in the graph it is.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NamedTensor {
    /// The keys and indices from the root. Empty if the root itself is the tensor.
    pub path: Vec<Key>,
    /// Its elements.
    pub tensor: Tensor,
    /// Its node.
    pub value: Value,
    /// Whether a pickled module holds it as a buffer.
    pub is_buffer: bool,
}

impl NamedTensor {
    /// The path, joined with dots.
    pub fn name(&self) -> String {
        match self.path.as_slice() {
            [Key::Name(only)] => only.clone(),
            path => path
                .iter()
                .map(Key::to_string)
                .collect::<Vec<_>>()
                .join("."),
        }
    }
}

/// Every tensor under `root`, in order: through mappings, lists, tuples, and what `state_dict()` would give of a
/// pickled module. Other objects are passed over, and no path goes round a cycle.
///
/// # Errors
/// If tensors are nested over [`MAX_NESTING`] deep, or shared nodes make far more paths than the graph has nodes.
pub fn named_tensors(root: &Value) -> Result<Vec<NamedTensor>> {
    let beyond = |what: &str| Error::limit(format!("{}: {what}", file_of(root)));
    let nodes = survey(root).ok_or_else(|| beyond("its containers hold too many items"))?;
    let mut budget =
        PATH_BYTES.0 + PATH_BYTES.1 * nodes.iter().filter(|node| node.is_fruitful).count();
    let mut found = Vec::new();
    let mut on_path = vec![false; nodes.len()];
    // Each open container, and how many of its links have been followed.
    let mut open: Vec<(usize, usize)> = Vec::new();
    let mut next = Some((0, false));
    loop {
        if let Some((index, is_buffer)) = next.take() {
            let node = &nodes[index];
            let mut cost = size_of::<Key>();
            if let Some(tensor) = &node.tensor {
                let path: Vec<Key> = open
                    .iter()
                    .map(|&(parent, at)| key(&nodes[parent].links[at - 1].key))
                    .collect();
                let text = |key: &Key| {
                    if let Key::Name(name) = key {
                        name.len()
                    } else {
                        0
                    }
                };
                cost += size_of::<NamedTensor>()
                    + path
                        .iter()
                        .map(|key| size_of::<Key>() + text(key))
                        .sum::<usize>();
                found.push(NamedTensor {
                    path,
                    tensor: tensor.clone(),
                    value: node.value.clone(),
                    is_buffer,
                });
            } else if !std::mem::replace(&mut on_path[index], true) {
                open.push((index, 0));
            }
            budget = budget
                .checked_sub(cost)
                .ok_or_else(|| beyond("its shared containers give too many names"))?;
            if open.len() > MAX_NESTING {
                return Err(beyond(&format!(
                    "its tensors are nested over {MAX_NESTING} deep"
                )));
            }
        }
        let Some((parent, at)) = open.last_mut() else {
            return Ok(found);
        };
        match nodes[*parent].links.get(*at) {
            Some(link) => {
                *at += 1;
                next = Some((link.child, link.is_buffer));
            }
            None => {
                on_path[*parent] = false;
                open.pop();
            }
        }
    }
}

/// Whether this is a pickled `torch.nn.Module`.
pub fn is_module(value: &Value) -> bool {
    MODULE_PARTS
        .iter()
        .all(|part| value.attr(part).is_some_and(|part| part.is_mapping()))
}

const MODULE_PARTS: [&str; 3] = ["_parameters", "_buffers", "_modules"];

struct Node {
    value: Value,
    tensor: Option<Tensor>,
    links: Vec<Link>,
    is_fruitful: bool,
}

struct Link {
    key: Value,
    child: usize,
    is_buffer: bool,
}

/// The containers and tensors under `root`, which comes first, with only the links that lead to a tensor.
fn survey(root: &Value) -> Option<Vec<Node>> {
    let node = |value: Value| Node {
        tensor: tensor_of(&value),
        value,
        links: Vec::new(),
        is_fruitful: false,
    };
    let mut nodes = vec![node(root.clone())];
    let mut indices = HashMap::from_iter([(root.identity(), 0)]);
    let mut parents = vec![Vec::new()];
    let mut at = 0;
    let mut scanned = 0;
    let mut links = 0;
    while at < nodes.len() {
        let children = if nodes[at].tensor.is_some() {
            Vec::new()
        } else {
            children(&nodes[at].value, &mut scanned)
        };
        for (key, value, is_buffer) in children {
            let child = *indices.entry(value.identity()).or_insert(nodes.len());
            if child == nodes.len() {
                nodes.push(node(value));
                parents.push(Vec::new());
            }
            parents[child].push(at);
            nodes[at].links.push(Link {
                key,
                child,
                is_buffer,
            });
            links += 1;
        }
        if scanned > MAX_SCANNED || links > LINKS.0 + LINKS.1 * nodes.len() {
            return None;
        }
        at += 1;
    }

    let mut fruitful = vec![false; nodes.len()];
    let mut pending: Vec<usize> = (0..nodes.len())
        .filter(|&index| nodes[index].tensor.is_some())
        .collect();
    while let Some(index) = pending.pop() {
        fruitful[index] = true;
        pending.append(&mut parents[index]);
    }
    for (node, &is_fruitful) in nodes.iter_mut().zip(&fruitful) {
        node.is_fruitful = is_fruitful;
        node.links.retain(|link| fruitful[link.child]);
    }
    Some(nodes)
}

/// The key and value of each child that may be or hold a tensor, and whether it is a buffer.
fn children(value: &Value, scanned: &mut usize) -> Vec<(Value, Value, bool)> {
    let may_hold = |value: &Value| {
        matches!(
            value.kind(),
            Kind::Call | Kind::Opaque | Kind::Dict | Kind::List | Kind::Tuple
        )
    };
    if matches!(value.kind(), Kind::List | Kind::Tuple) {
        let count = value.item_count().unwrap_or(0);
        *scanned += count;
        let child = |index: usize| Some((index.into(), value.item(index).filter(may_hold)?, false));
        return (0..count).filter_map(child).collect();
    }
    let state = value.state().unwrap_or_default();
    *scanned += [state.item(0), state.item(1), Some(state)]
        .iter()
        .flatten()
        .filter_map(Value::entry_count)
        .sum::<usize>();
    let parts = if is_module(value) {
        MODULE_PARTS.map(|part| value.attr(part))
    } else {
        [Some(value.clone()), None, None]
    };

    let transient = value
        .attr("_non_persistent_buffers_set")
        .and_then(|names| names.items())
        .unwrap_or_default();
    *scanned += transient
        .iter()
        .map(|name| 1 + name.as_str().map_or(0, str::len))
        .sum::<usize>();
    let mut children = Vec::new();
    if *scanned > MAX_SCANNED {
        return children;
    }
    let transient: HashSet<&str> = transient.iter().filter_map(Value::as_str).collect();
    for (part, mapping) in MODULE_PARTS.iter().zip(parts) {
        let is_buffer = *part == "_buffers";
        *scanned += mapping.as_ref().and_then(Value::entry_count).unwrap_or(0);
        for (key, child) in mapping
            .and_then(|mapping| mapping.entries())
            .unwrap_or_default()
        {
            let buffer_name = key
                .as_str()
                .filter(|_| is_buffer && *scanned <= MAX_SCANNED);
            *scanned += buffer_name.map_or(0, str::len);
            if may_hold(&child) && !buffer_name.is_some_and(|name| transient.contains(name)) {
                children.push((key, child, is_buffer));
            }
        }
    }
    children
}

fn key(key: &Value) -> Key {
    match (key.as_str(), key.as_i64()) {
        (Some(name), _) => Key::Name(name.into()),
        (_, Some(index)) => Key::Index(index),
        _ => Key::Name(format!("{key:?}")),
    }
}
