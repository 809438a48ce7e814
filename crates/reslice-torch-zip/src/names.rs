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
    let graph = Graph::survey(root).ok_or_else(|| beyond("its containers hold too many items"))?;
    let Graph {
        containers,
        tensors,
    } = &graph;
    let fruitful = tensors.len() + containers.iter().filter(|it| it.is_fruitful).count();
    let mut budget = PATH_BYTES.0 + PATH_BYTES.1 * fruitful;
    let mut found = Vec::with_capacity(tensors.len());
    let mut on_path = vec![false; containers.len()];
    // Each open container, and how many of its links have been followed.
    let mut open: Vec<(usize, usize)> = Vec::new();
    let mut next = Some((graph.root(), false));
    loop {
        if let Some((node, is_buffer)) = next.take() {
            let mut cost = size_of::<Key>();
            match node {
                Node::Tensor(index) => {
                    let (value, tensor) = tensors[index as usize].clone();
                    let path: Vec<Key> = open
                        .iter()
                        .map(|&(parent, at)| key(&containers[parent].links[at - 1].key))
                        .collect();
                    cost += size_of::<NamedTensor>() + path.iter().map(size_of_key).sum::<usize>();
                    found.push(NamedTensor {
                        path,
                        tensor,
                        value,
                        is_buffer,
                    });
                }
                Node::Container(index) => {
                    if !std::mem::replace(&mut on_path[index as usize], true) {
                        open.push((index as usize, 0));
                    }
                }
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
        match containers[*parent].links.get(*at) {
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

fn size_of_key(key: &Key) -> usize {
    match key {
        Key::Name(name) => size_of::<Key>() + name.len(),
        Key::Index(_) => size_of::<Key>(),
    }
}

/// Whether this is a pickled `torch.nn.Module`.
pub fn is_module(value: &Value) -> bool {
    MODULE_PARTS
        .iter()
        .all(|part| value.attr(part).is_some_and(|part| part.is_mapping()))
}

const MODULE_PARTS: [&str; 3] = ["_parameters", "_buffers", "_modules"];

/// The containers and tensors under a root, with only the links that lead to a tensor.
#[derive(Default)]
struct Graph {
    containers: Vec<Container>,
    tensors: Vec<(Value, Tensor)>,
}

/// An index into one of a graph's lists. [`MAX_SCANNED`] keeps it small.
#[derive(Clone, Copy)]
enum Node {
    Container(u32),
    Tensor(u32),
}

struct Container {
    value: Value,
    links: Vec<Link>,
    parents: Vec<usize>,
    /// Whether it leads to a tensor.
    is_fruitful: bool,
}

struct Link {
    key: Value,
    child: Node,
    is_buffer: bool,
}

impl Graph {
    fn survey(root: &Value) -> Option<Self> {
        let mut graph = Self::default();
        let mut nodes = HashMap::from_iter([(root.identity(), graph.add(root.clone()))]);
        let mut holders = Vec::new();
        let mut at = 0;
        let mut scanned = 0;
        let mut link_count = 0;
        while at < graph.containers.len() {
            let children = children(&graph.containers[at].value, &mut scanned);
            let mut links = Vec::with_capacity(children.len());
            nodes.reserve(children.len().min(LINKS.0));
            for (key, value, is_buffer) in children {
                let known = nodes.entry(value.identity());
                let child = *known.or_insert_with(|| graph.add(value));
                if let Node::Container(index) = child {
                    graph.containers[index as usize].parents.push(at);
                }
                links.push(Link {
                    key,
                    child,
                    is_buffer,
                });
            }
            link_count += links.len();
            if scanned > MAX_SCANNED || link_count > LINKS.0 + LINKS.1 * nodes.len() {
                return None;
            }
            if links
                .iter()
                .any(|link| matches!(link.child, Node::Tensor(_)))
            {
                holders.push(at);
            }
            graph.containers[at].links = links;
            at += 1;
        }
        graph.prune(holders);
        Some(graph)
    }

    fn root(&self) -> Node {
        match self.containers.is_empty() {
            true => Node::Tensor(0),
            false => Node::Container(0),
        }
    }

    fn add(&mut self, value: Value) -> Node {
        if let Some(tensor) = tensor_of(&value) {
            self.tensors.push((value, tensor));
            return Node::Tensor(self.tensors.len() as u32 - 1);
        }
        self.containers.push(Container {
            value,
            links: Vec::new(),
            parents: Vec::new(),
            is_fruitful: false,
        });
        Node::Container(self.containers.len() as u32 - 1)
    }

    /// Drops the links that lead to no tensor. `pending` are the containers that hold one themselves.
    fn prune(&mut self, mut pending: Vec<usize>) {
        let mut fruitful = vec![false; self.containers.len()];
        while let Some(index) = pending.pop() {
            fruitful[index] = true;
            pending.append(&mut self.containers[index].parents);
        }
        for (container, &is_fruitful) in self.containers.iter_mut().zip(&fruitful) {
            container.is_fruitful = is_fruitful;
            container.links.retain(|link| match link.child {
                Node::Container(index) => fruitful[index as usize],
                Node::Tensor(_) => true,
            });
        }
    }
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
