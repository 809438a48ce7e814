//! What one rank's file holds of each tensor.

use reslice_core::{
    DType, Error, Key, Location, Rank, Region, Result, Setting, Tensor, Value, element_count,
    message,
};
use reslice_layout::placement::{Block, LocalShard, MeshAxis, Placement, local_shard};
use reslice_torch_zip::{Archive, NamedTensor, dtype_of, named_tensors, shape_of, tensor_of};

use crate::common::distributed::pickled::{Budget, field};

/// The most axes of a mesh.
const AXIS_LIMIT: usize = 64;

/// One rank's state dict.
pub(super) struct RankState {
    pub(super) root: Value,
    pub(super) file_len: u64,
    pub(super) tensors: Vec<(Vec<Key>, Holding)>,
    /// The least number of ranks that its meshes and process groups imply.
    pub(super) world_size: Rank,
    /// The most ranks that any one of its tensors is spread over by a mesh.
    pub(super) widest_mesh: u64,
}

pub(super) struct Holding {
    /// Those of the whole tensor.
    pub(super) dtype: DType,
    pub(super) shape: Vec<u64>,
    pub(super) share: Result<Share>,
}

pub(super) enum Share {
    /// A plain tensor.
    Whole(Tensor),
    /// Local tensors that have elements, and where each belongs.
    Shards(Vec<(LocalShard, Tensor)>),
}

impl RankState {
    pub(super) fn open(file: &Location) -> Result<Self> {
        let span = file.open()?;
        let root = Archive::open(span.clone())?.root();
        if !root.is_mapping() {
            return Err(Error::damaged(file, "it holds no state dict"));
        }
        let mut reader = Reader {
            budget: Budget::new(span.name(), span.len()),
            world_size: 0,
            widest_mesh: 0,
        };
        let mut tensors = Vec::new();
        for NamedTensor {
            path,
            tensor,
            value,
            ..
        } in named_tensors(&root)?
        {
            match reader.holding(&value, tensor) {
                Holding {
                    share: Err(beyond @ Error::Limit(_)),
                    ..
                } => return Err(beyond),
                holding => tensors.push((path, holding)),
            }
        }
        let world_size =
            Rank::try_from(reader.world_size.max(reader.widest_mesh)).unwrap_or(Rank::MAX);
        Ok(Self {
            root,
            file_len: span.len(),
            tensors,
            world_size,
            widest_mesh: reader.widest_mesh,
        })
    }
}

struct Reader<'a> {
    budget: Budget<'a>,
    world_size: u64,
    widest_mesh: u64,
}

impl Reader<'_> {
    /// A sharded tensor is `_rebuild_from_type_v2(function, class, (class, dtype, whole shape, ...), state)`.
    fn holding(&mut self, value: &Value, plain: Tensor) -> Holding {
        let is_parameter = value
            .class_name()
            .is_some_and(|name| name.starts_with("_rebuild_parameter"));
        let value = match value.arg(0) {
            Some(data) if is_parameter => data,
            _ => value.clone(),
        };
        let [class, args, state] = [1, 2, 3].map(|at| value.arg(at).unwrap_or_default());
        let whole = args
            .item(1)
            .as_ref()
            .and_then(dtype_of)
            .zip(args.item(2).as_ref().and_then(shape_of));
        let (dtype, shape, shards) = match (class.global().map(|(_, name)| name), whole) {
            (Some("DTensor"), Some((dtype, shape))) => (
                dtype,
                shape.clone(),
                self.dtensor(&value.with_state(state), &shape),
            ),
            (Some("ShardedTensor"), Some((dtype, shape))) => {
                (dtype, shape.clone(), self.sharded_tensor(&state, &shape))
            }
            _ => {
                return Holding {
                    dtype: plain.dtype(),
                    shape: plain.shape().into(),
                    share: Ok(Share::Whole(plain)),
                };
            }
        };
        Holding {
            dtype,
            shape,
            share: shards.and_then(|shards| self.checked(shards, dtype)),
        }
    }

    fn checked(&mut self, shards: Vec<(LocalShard, Option<Value>)>, dtype: DType) -> Result<Share> {
        let mut checked = Vec::with_capacity(shards.len());
        for (shard, local) in shards {
            self.budget.spend(
                shard.blocks.len() * (size_of::<Block>() + 4 * size_of_val(shard.shape.as_slice())),
            )?;
            let local = local
                .as_ref()
                .and_then(tensor_of)
                .ok_or_else(|| self.malformed("local tensor"))?;
            if let Some(why) = local.refusal() {
                return Err(why.clone());
            }
            if shard.blocks.is_empty() && local.element_count() == 0 {
                continue;
            }
            if local.dtype() != dtype || local.shape() != shard.shape {
                let expected = format!("{dtype} {:?}", shard.shape);
                return Err(self.budget.damaged(format!(
                    "its shard is {local}, but its placement gives {expected}"
                )));
            }
            checked.push((shard, local));
        }
        Ok(Share::Shards(checked))
    }

    fn dtensor(
        &mut self,
        dtensor: &Value,
        shape: &[u64],
    ) -> Result<Vec<(LocalShard, Option<Value>)>> {
        let spec = field(dtensor, "_spec").unwrap_or_default();
        let mesh = field(&spec, "mesh").unwrap_or_default();
        let sizes = axis_sizes(&mesh).ok_or_else(|| self.malformed("mesh"))?;
        self.widest_mesh = self
            .widest_mesh
            .max(element_count(&sizes).unwrap_or(u64::MAX));
        // Since torch 2.10, a part of a mesh keeps the ranks of the whole.
        let all_ranks = field(&mesh, "_rank_map").as_ref().and_then(tensor_of);
        self.world_size = self
            .world_size
            .max(all_ranks.map_or(0, |ranks| ranks.element_count()));

        // A rank outside the mesh has no coordinate, and holds nothing.
        let Some(coordinates) = field(&mesh, "_coordinate_on_dim") else {
            return Ok(Vec::new());
        };
        let coordinates = shape_of(&coordinates).filter(|it| it.len() == sizes.len());
        let coordinates = coordinates.ok_or_else(|| self.malformed("coordinate"))?;
        let placements = self.budget.items(field(&spec, "placements"))?;
        if placements.len() != sizes.len() {
            return Err(self.malformed("placements"));
        }
        let mut axes = Vec::with_capacity(sizes.len());
        for ((placement, size), coordinate) in placements.iter().zip(sizes).zip(coordinates) {
            let placement = self.placement(placement, shape.len())?;
            if let Placement::StridedShard { split_factor, .. } = placement {
                self.budget.spend(
                    usize::from(u16::try_from(split_factor).unwrap_or(u16::MAX))
                        * size_of::<Block>(),
                )?;
            }
            axes.push(MeshAxis {
                placement,
                size,
                coordinate,
            });
        }
        self.check_order(&spec, &axes)?;
        let shard = local_shard(shape, &axes).map_err(|why| self.budget.damaged(why))?;
        Ok(vec![(shard, field(dtensor, "_local_tensor"))])
    }

    fn placement(&self, placement: &Value, ndim: usize) -> Result<Placement> {
        let dim = field(placement, "dim").and_then(|dim| dim.as_i64());
        let dim =
            dim.and_then(|dim| usize::try_from(if dim < 0 { dim + ndim as i64 } else { dim }).ok());
        let split_factor = field(placement, "split_factor").and_then(|factor| factor.as_u64());
        match (
            placement.class_name().unwrap_or_default(),
            dim,
            split_factor,
        ) {
            ("Replicate", ..) => Ok(Placement::Replicate),
            ("Shard", Some(dim), _) => Ok(Placement::Shard { dim }),
            ("_StridedShard", Some(dim), Some(split_factor)) => {
                Ok(Placement::StridedShard { dim, split_factor })
            }
            ("Shard" | "_StridedShard", ..) => Err(self.malformed("placements")),
            (name, ..) => Err(Error::unsupported(message!(
                "its placement {name:.64} is neither Shard nor Replicate, so no rank holds its values; redistribute it \
                 before saving, or leave it out with {}",
                Setting::Exclude
            ))),
        }
    }

    /// `shard_order` can say that the axes apply in another order than from left to right. With a `_StridedShard`, it
    /// only repeats what that says.
    fn check_order(&mut self, spec: &Value, axes: &[MeshAxis]) -> Result<()> {
        let is_strided = axes
            .iter()
            .any(|axis| matches!(axis.placement, Placement::StridedShard { .. }));
        let order = self.budget.items(field(spec, "shard_order"))?;
        let mut mesh_dims = order.iter().filter_map(|entry| shape_of(&entry.arg(1)?));
        if !is_strided && mesh_dims.any(|dims| !dims.is_sorted()) {
            return Err(Error::unsupported(
                "its shard_order is not that of its mesh; save it with DCP instead",
            ));
        }
        Ok(())
    }

    /// The state is the rank's shards, the metadata of all, the process group, and more.
    fn sharded_tensor(
        &mut self,
        state: &Value,
        shape: &[u64],
    ) -> Result<Vec<(LocalShard, Option<Value>)>> {
        let group_size = state
            .item(2)
            .and_then(|group| field(&group, "global_world_size")?.as_u64());
        self.world_size = self.world_size.max(group_size.unwrap_or(0));
        let mut shards = Vec::new();
        for shard in self.budget.items(state.item(0))? {
            let metadata = field(&shard, "metadata").unwrap_or_default();
            let [start, sizes] =
                ["shard_offsets", "shard_sizes"].map(|name| shape_of(&field(&metadata, name)?));
            let placed = start
                .zip(sizes)
                .filter(|(start, sizes)| start.len() == sizes.len());
            let (start, sizes) = placed.ok_or_else(|| self.malformed("shards"))?;
            let block = Block {
                whole: Region::at(&start, &sizes),
                local: Region::whole(&sizes),
            };
            let blocks = if sizes.contains(&0) {
                Vec::new()
            } else {
                vec![block]
            };
            if let Some(Block { whole, .. }) = blocks.iter().find(|block| !block.whole.fits(shape))
            {
                return Err(self
                    .budget
                    .damaged(format!("its shard {whole} lies outside {shape:?}")));
            }
            shards.push((
                LocalShard {
                    shape: sizes,
                    blocks,
                },
                field(&shard, "tensor"),
            ));
        }
        Ok(shards)
    }

    fn malformed(&self, what: &str) -> Error {
        self.budget.damaged(format!(
            "cannot make out its {what}, which no torch from 2.1 to 2.13 pickles in this way"
        ))
    }
}

/// Up to torch 2.9 a mesh is a tensor of ranks. Later it has a layout, with a shape or, from 2.13, with one for each axis.
pub(super) fn axis_sizes(mesh: &Value) -> Option<Vec<u64>> {
    let Some(layout) = field(mesh, "_layout") else {
        let ranks = field(mesh, "mesh").or_else(|| field(mesh, "_mesh"))?;
        return Some(tensor_of(&ranks)?.shape().into());
    };
    let axes = field(&layout, "axes").or_else(|| field(&layout, "shape"))?;
    let size = |axis: Value| {
        axis.as_u64()
            .or_else(|| element_count(&shape_of(&field(&axis, "shape").unwrap_or(axis))?))
    };
    match axes.as_u64() {
        Some(only) => Some(vec![only]),
        None => (0..axes.item_count().filter(|count| *count <= AXIS_LIMIT)?)
            .map(|at| size(axes.item(at)?))
            .collect(),
    }
}
