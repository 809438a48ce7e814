//! Builds a `.metadata` that every torch from 2.1 on loads.
//!
//! It has no `storage_meta`, whose path does not pickle across Python versions. Equal parts are made once and shared.

use std::collections::HashMap;

use reslice_core::{DType, Error, Key, Region, Result, Tensor, Value};
use reslice_pickle::Identity;
use reslice_torch_zip::{dtype_value, size_value};

use super::SHAPE_FIELD;

const METADATA: &str = "torch.distributed.checkpoint.metadata";
const FILESYSTEM: &str = "torch.distributed.checkpoint.filesystem";
/// The one module that has `TensorProperties` in all versions.
const SHARDED: &str = "torch.distributed._shard.sharded_tensor.metadata";

/// Where an item was put.
pub(super) struct Spot {
    pub(super) file: String,
    pub(super) offset: u64,
    pub(super) length: u64,
}

#[derive(Default)]
pub(super) struct MetadataWriter {
    keys: Vec<(Value, Value)>,
    paths: Vec<(Value, Value)>,
    places: Vec<(Value, Value)>,
    texts: HashMap<String, Value>,
    classes: HashMap<&'static str, Value>,
    sizes: HashMap<Vec<u64>, Value>,
    chunks: HashMap<Region, Value>,
    states: HashMap<(DType, Vec<u64>, Vec<Identity>), Value>,
}

impl MetadataWriter {
    pub(super) fn add_bytes(&mut self, fqn: &str, path: &[Key], spot: Spot) {
        let fqn = Value::from(fqn);
        let index = self.object(METADATA, "MetadataIndex", [("fqn", fqn.clone())]);
        self.add_place(index, spot);
        let described = self.object(METADATA, "BytesStorageMetadata", []);
        self.add_key(fqn, path, described);
    }

    pub(super) fn add_tensor(
        &mut self,
        fqn: &str,
        path: &[Key],
        tensor: &Tensor,
        chunks: Vec<(Region, Spot)>,
    ) {
        let fqn = Value::from(fqn);
        let mut listed = Vec::with_capacity(chunks.len());
        for (region, spot) in chunks {
            let fields = [("fqn", fqn.clone()), ("offset", self.size(region.start()))];
            let index = self.object(METADATA, "MetadataIndex", fields);
            self.add_place(index, spot);
            listed.push(self.chunk(region));
        }
        // Python copies a state into its object, so tensors that are cut alike can share one.
        let layout = (
            tensor.dtype(),
            tensor.shape().to_vec(),
            listed.iter().map(Value::identity).collect(),
        );
        let state = self.states.entry(layout).or_insert_with(|| {
            let fields = [
                ("properties", properties(tensor.dtype())),
                ("size", size_value(tensor.shape())),
            ];
            Value::dict(fields.into_iter().chain([("chunks", Value::list(listed))]))
        });
        let state = state.clone();
        let described = Value::new_object(self.class(METADATA, "TensorStorageMetadata"), state);
        self.add_key(fqn, path, described);
    }

    pub(super) fn finish(
        self,
        is_megatron: bool,
        unflattened_shapes: &[(String, Vec<u64>)],
    ) -> Result<Vec<u8>> {
        drop(self.texts);
        let mut fields = vec![
            ("state_dict_metadata", Value::dict(self.keys)),
            (
                "planner_data",
                if is_megatron {
                    Value::none()
                } else {
                    Value::dict(self.paths)
                },
            ),
            ("storage_data", Value::dict(self.places)),
        ];
        if !unflattened_shapes.is_empty() {
            let facts = |shape: &[u64]| {
                Value::dict([(
                    SHAPE_FIELD,
                    Value::tuple(shape.iter().map(|&len| len.into())),
                )])
            };
            fields.push((
                "mcore_data",
                Value::dict(
                    unflattened_shapes
                        .iter()
                        .map(|(fqn, shape)| (fqn, facts(shape))),
                ),
            ));
        }
        let root = Value::new_object(Value::new_global(METADATA, "Metadata"), Value::dict(fields));
        reslice_pickle::write(&root, &mut |_| None)
            .map_err(|cause| Error::limit(format!(".metadata: {cause}")))
    }

    fn add_key(&mut self, fqn: Value, path: &[Key], described: Value) {
        let keys = path.iter().map(|key| match key {
            Key::Name(name) => self.text(name),
            Key::Index(index) => (*index).into(),
        });
        let path = Value::tuple(keys);
        self.paths.push((fqn.clone(), path));
        self.keys.push((fqn, described));
    }

    fn add_place(
        &mut self,
        index: Value,
        Spot {
            file,
            offset,
            length,
        }: Spot,
    ) {
        let fields = [
            ("relative_path", self.text(&file)),
            ("offset", offset.into()),
            ("length", length.into()),
        ];
        let info = self.object(FILESYSTEM, "_StorageInfo", fields);
        self.places.push((index, info));
    }

    fn chunk(&mut self, region: Region) -> Value {
        if let Some(known) = self.chunks.get(&region) {
            return known.clone();
        }
        let fields = [
            ("offsets", self.size(region.start())),
            ("sizes", self.size(region.shape())),
        ];
        let chunk = self.object(METADATA, "ChunkStorageMetadata", fields);
        self.chunks.insert(region, chunk.clone());
        chunk
    }

    fn object<const N: usize>(
        &mut self,
        module: &str,
        class: &'static str,
        fields: [(&str, Value); N],
    ) -> Value {
        let class = self.class(module, class);
        Value::new_object(
            class,
            Value::dict(fields.map(|(name, value)| (self.text(name), value))),
        )
    }

    fn class(&mut self, module: &str, class: &'static str) -> Value {
        self.classes
            .entry(class)
            .or_insert_with(|| Value::new_global(module, class))
            .clone()
    }

    fn size(&mut self, lengths: Vec<u64>) -> Value {
        self.sizes
            .entry(lengths)
            .or_insert_with_key(|lengths| size_value(lengths))
            .clone()
    }

    fn text(&mut self, text: &str) -> Value {
        if let Some(known) = self.texts.get(text) {
            return known.clone();
        }
        let value = Value::from(text);
        self.texts.insert(text.into(), value.clone());
        value
    }
}

/// The state is the dtype, the layout, `requires_grad`, the memory format and `pin_memory`.
fn properties(dtype: DType) -> Value {
    let layout = Value::reduce(
        Value::new_global("torch.serialization", "_get_layout"),
        ["torch.strided".into()],
    );
    let contiguous = Value::reduce(
        Value::new_global(SHARDED, "MEM_FORMAT_ENCODING"),
        [0.into()],
    );
    let state = Value::tuple([
        dtype_value(dtype),
        layout,
        false.into(),
        contiguous,
        false.into(),
    ]);
    Value::new_object(Value::new_global(SHARDED, "TensorProperties"), state)
}
