//! verl's device mesh for another number of ranks (`create_device_mesh` in `workers/engine/fsdp/utils.py`, verl 0.9.1).

use reslice_core::{DType, Error, Rank, Result, Setting, Span, Tensor, Value, message};
use reslice_torch_zip::tensor_value;

use super::nodes::malformed;
use crate::common::distributed::pickled::field;

/// Copies of the model, each of which is cut over `shards` ranks in a row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Mesh {
    pub(super) replicas: Rank,
    pub(super) shards: Rank,
    /// Whether it has an axis for the replicas.
    pub(super) is_hybrid: bool,
}

impl Mesh {
    pub(super) fn flat(ranks: Rank) -> Self {
        Self {
            replicas: 1,
            shards: ranks,
            is_hybrid: false,
        }
    }

    /// The mesh with axes of these sizes, if it is of verl's kind and has all the `ranks`.
    pub(super) fn of_sizes(sizes: &[u64], ranks: Rank) -> Option<Self> {
        let mesh = match *sizes {
            [shards] => Self::flat(shards.try_into().ok()?),
            [replicas, shards] => Self {
                replicas: replicas.try_into().ok()?,
                shards: shards.try_into().ok()?,
                is_hybrid: true,
            },
            _ => return None,
        };
        (mesh.replicas.checked_mul(mesh.shards) == Some(ranks)).then_some(mesh)
    }

    /// The mesh that the same job makes on `ranks` ranks. Its `fsdp_size` stays.
    pub(super) fn on(self, ranks: Rank) -> Result<Self> {
        let shards = self.shards;
        if !self.is_hybrid || ranks <= shards {
            return Ok(Self::flat(ranks));
        }
        if !ranks.is_multiple_of(shards) {
            return Err(Error::invalid(message!(
                "the job has an fsdp_size of {shards}, which does not divide {}; for another fsdp_size, give a save of \
                 the new job as {}",
                Setting::WorldSize.to(ranks),
                Setting::Like
            )));
        }
        Ok(Self {
            replicas: ranks / shards,
            ..self
        })
    }

    fn ranks(self) -> Rank {
        self.replicas * self.shards
    }

    /// One item for each axis.
    pub(super) fn by_axis<T>(self, of_replicas: T, of_shards: T) -> Vec<T> {
        if self.is_hybrid {
            vec![of_replicas, of_shards]
        } else {
            vec![of_shards]
        }
    }

    /// This mesh as `rank` pickles it. `old` is the job's earlier mesh, as rank 0 pickled it.
    ///
    /// Each version of torch has some of these attributes (`distributed/device_mesh.py`, 2.1 to 2.13).
    pub(super) fn pickled(self, old: &Value, rank: Rank) -> Result<Value> {
        let all_ranks = Value::tuple((0..self.ranks()).map(Value::from));
        let coordinates = self.by_axis(rank / self.shards, rank % self.shards);
        let coordinates = coordinates.into_iter().map(Value::from);
        let mut mesh = old.clone();
        let mut set = |name: &str, new: &dyn Fn(Value) -> Result<Value>| -> Result<()> {
            if let Some(value) = field(old, name) {
                mesh = mesh.with_attr(name, new(value)?);
            }
            Ok(())
        };
        set("_layout", &|layout| self.layout(&layout))?;
        set("_rank_map", &|_| self.rank_tensor(vec![self.ranks()]))?;
        for name in ["mesh", "_mesh"] {
            set(name, &|_| self.rank_tensor(self.sizes()))?;
        }
        for name in ["_flatten_rank_map", "_flatten_mesh_list"] {
            set(name, &|_| Ok(all_ranks.clone()))?;
        }
        for name in ["_mesh_dim_names", "mesh_dim_names"] {
            set(name, &|names| Ok(Value::tuple(self.last_axes(&names))))?;
        }
        set("_flatten_mapping", &|_| Ok(Value::empty_dict()))?;
        set("_rank", &|_| Ok(rank.into()))?;
        set("_coordinate_on_dim", &|old| {
            Ok(match old.kind() {
                reslice_pickle::Kind::Tuple => Value::tuple(coordinates.clone()),
                _ => Value::list(coordinates.clone()),
            })
        })?;
        set("_dim_group_names", &|names| {
            let first = names.item(0).unwrap_or_default();
            let is_same = names.item_count() == Some(1);
            let new = self.group_names(&first, rank).filter(|_| !is_same);
            Ok(Value::list(new.unwrap_or_else(|| self.last_axes(&names))))
        })?;
        set("_dim_group_infos", &|infos| {
            Ok(self.group_infos(&infos, rank))
        })?;
        Ok(mesh)
    }

    fn sizes(self) -> Vec<Rank> {
        self.by_axis(self.replicas, self.shards)
    }

    /// Of a sequence with an item for each old axis, those of the axes that stay.
    pub(super) fn last_axes(self, sequence: &Value) -> Vec<Value> {
        let mut items = sequence.items().unwrap_or_default();
        items.split_off(items.len().saturating_sub(self.sizes().len()))
    }

    fn rank_tensor(self, shape: Vec<Rank>) -> Result<Value> {
        let bytes: Vec<u8> = (0..self.ranks()).flat_map(Rank::to_le_bytes).collect();
        let span = Span::memory("the ranks of a mesh", bytes);
        let shape = shape.into_iter().map(u64::from).collect();
        Ok(tensor_value(Tensor::stored(span, DType::I32, shape)?))
    }

    /// torch 2.10 has one shape and stride, and 2.13 a pair for each axis.
    fn layout(self, old: &Value) -> Result<Value> {
        let strides = self.by_axis(self.shards, 1);
        let with_shape = |layout: &Value, sizes: &[Rank], strides: &[Rank]| {
            let tuple = |numbers: &[Rank]| Value::tuple(numbers.iter().map(|&it| it.into()));
            layout
                .with_attr("shape", tuple(sizes))
                .with_attr("stride", tuple(strides))
        };
        let Some(axes) = field(old, "axes") else {
            return Ok(with_shape(old, &self.sizes(), &strides));
        };
        let axis = axes.item(0).ok_or_else(|| malformed("mesh"))?;
        let mut new = Vec::new();
        for (size, stride) in self.sizes().into_iter().zip(strides) {
            // `_FlatLayout` leaves a dimension of one element out.
            new.push(match size {
                1 => with_shape(&axis, &[], &[]),
                _ => with_shape(&axis, &[size], &[stride]),
            });
        }
        Ok(old.with_attr("axes", Value::tuple(new)))
    }

    /// torch numbers its process groups as it makes them, axis by axis. A mesh of one axis takes the default group.
    fn group_names(self, first_of_rank_0: &Value, rank: Rank) -> Option<Vec<Value>> {
        if !self.is_hybrid {
            return Some(vec!["0".into()]);
        }
        let first = u64::from(first_of_rank_0.as_str()?.parse::<u32>().ok()?);
        let offsets = [rank % self.shards, self.shards + rank / self.shards];
        let names = offsets.map(|offset| (first + u64::from(offset)).to_string().into());
        Some(names.into())
    }

    /// Before torch 2.8 each axis has its group's tag, ranks and, from 2.3, name.
    fn group_infos(self, old: &Value, rank: Rank) -> Value {
        let first_in_row = rank - rank % self.shards;
        let column = (0..self.replicas).map(|row| row * self.shards + rank % self.shards);
        let members: Vec<Vec<Rank>> = self.by_axis(
            column.collect(),
            (first_in_row..first_in_row + self.shards).collect(),
        );
        let first_name = old.item(0).and_then(|info| info.item(2));
        let names = first_name
            .filter(|_| old.item_count() != Some(1))
            .and_then(|first| self.group_names(&first, rank));
        let mut infos = Vec::new();
        for (axis, (info, members)) in self.last_axes(old).iter().zip(members).enumerate() {
            let mut parts = info.items().unwrap_or_default();
            if let Some(ranks) = parts.get_mut(1) {
                *ranks = Value::list(members.into_iter().map(Value::from));
            }
            if let ([tag, _, name], Some(names)) = (parts.as_mut_slice(), &names) {
                *name = names[axis].clone();
                *tag = format!("ptd:{}", name.as_str().unwrap_or_default()).into();
            }
            infos.push(Value::tuple(parts));
        }
        Value::list(infos)
    }
}
