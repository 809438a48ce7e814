//! Random metadata, streamed and folded, against the same as a whole graph and against what was written.

use std::hash::{DefaultHasher, Hasher};

use reslice_core::{Region, Result, Span, Value};
use reslice_torch_zip::size_value;

use super::records::Records;
use super::{Content, Encoding, Metadata};
use crate::common::distributed::pickled::Budget;

/// Numbers that follow from a seed.
struct Random(DefaultHasher);

impl Random {
    fn with_seed(seed: u64) -> Self {
        let mut hasher = DefaultHasher::new();
        hasher.write_u64(seed);
        Self(hasher)
    }

    fn below(&mut self, end: u64) -> u64 {
        self.0.write_u8(0);
        self.0.finish() % end
    }

    fn shuffle<T>(&mut self, items: &mut [T]) {
        items.sort_by_cached_key(|_| self.below(u64::MAX));
    }
}

/// Makes a `.metadata` whose equal parts are sometimes shared.
struct Job {
    random: Random,
    /// Whether a field is now and then missing or of another type.
    is_faulty: bool,
    made: Vec<Value>,
    storage: Vec<(Value, Value)>,
    pickles: Vec<(Value, Value)>,
    plans: Vec<Value>,
    /// Each chunk that has elements, as [`chunks_of`] spells it.
    chunks: Vec<String>,
}

impl Job {
    fn shared(&mut self, value: Value) -> Value {
        let known = self.made.iter().find(|known| **known == value).cloned();
        if let Some(known) = known.filter(|_| self.random.below(4) > 0) {
            return known;
        }
        self.made.push(value.clone());
        value
    }

    fn object(&mut self, class: &str, fields: Vec<(&str, Value)>) -> Value {
        let mut entries = Vec::new();
        for (name, value) in fields {
            let value = match self.random.below(if self.is_faulty { 200 } else { 1 }) {
                1 => continue,
                2 => Value::from(-1),
                3 => size_value(&[1, 2, 3, 4]),
                _ => value,
            };
            entries.push((self.shared(name.into()), value));
        }
        self.random.shuffle(&mut entries);
        let state = match self.random.below(8) {
            0 => Value::tuple([Value::none(), Value::dict(entries)]),
            _ => Value::dict(entries),
        };
        let class = self.shared(Value::new_global("torch.distributed.checkpoint", class));
        Value::new_object(class, state)
    }

    fn size(&mut self, lengths: &[u64]) -> Value {
        match self.random.below(8) {
            0 => Value::list(lengths.iter().map(|&len| len.into())),
            _ => self.shared(size_value(lengths)),
        }
    }

    fn store(&mut self, fqn: &str, region: Option<&Region>) {
        let start = region.map(|region| self.size(&region.start()));
        let fields = vec![("fqn", self.shared(fqn.into())), ("offset", start.into())];
        let index = self.object("MetadataIndex", fields);
        let file = format!("__{}_0.distcp", self.random.below(5));
        let [offset, length] = [0; 2].map(|_| self.random.below(u64::MAX) >> self.random.below(64));
        let (transforms, mut encoding) = match self.random.below(8) {
            0 => (vec!["stream.zstd/1".into()], "zstd"),
            1 => (vec!["a".into(), "b".into()], "a + b"),
            _ => (Vec::new(), "plain"),
        };
        if self.random.below(8) == 0 {
            encoding = "raw";
            self.pickles.push((index.clone(), Value::bytes(encoding)));
        }
        let fields = vec![
            ("relative_path", self.shared(file.as_str().into())),
            ("offset", offset.into()),
            ("length", length.into()),
            ("transform_descriptors", Value::list(transforms)),
        ];
        let info = self.object("_StorageInfo", fields);
        self.storage.push((index, info));
        if let Some(region) = region.filter(|region| !region.is_void()) {
            self.chunks.push(format!(
                "{fqn} {region} {file} {offset} {length} {encoding}"
            ));
        }
    }

    fn tensor(&mut self, fqn: &str) -> Value {
        let block: Vec<u64> = (0..self.random.below(3))
            .map(|_| self.random.below(300))
            .collect();
        let mut chunks = Vec::new();
        for number in 0..1 << block.len() {
            let start: Vec<u64> = (0..block.len())
                .map(|dim| (number >> dim & 1) * block[dim])
                .collect();
            self.store(fqn, Some(&Region::at(&start, &block)));
            let fields = vec![("offsets", self.size(&start)), ("sizes", self.size(&block))];
            let chunk = self.object("ChunkStorageMetadata", fields);
            let plan = self.object("WriteItem", vec![("chunk", chunk.clone())]);
            self.plans.push(plan);
            chunks.push(chunk);
        }
        let shape: Vec<u64> = block.iter().map(|len| 2 * len).collect();
        let dtype = self.shared(Value::new_global("torch", "bfloat16"));
        let fields = vec![
            (
                "properties",
                self.object("TensorProperties", vec![("dtype", dtype)]),
            ),
            ("size", self.size(&shape)),
            ("chunks", Value::list(chunks)),
        ];
        self.object("TensorStorageMetadata", fields)
    }

    fn metadata(&mut self) -> Value {
        let mut keys = Vec::new();
        for number in 0..=self.random.below(5) {
            let fqn = format!("layers.{number}");
            let described = if self.random.below(4) == 0 {
                self.store(&fqn, None);
                self.object("BytesStorageMetadata", Vec::new())
            } else {
                self.tensor(&fqn)
            };
            keys.push((self.shared(fqn.into()), described));
        }
        self.random.shuffle(&mut self.storage);
        let fields = vec![
            ("state_dict_metadata", Value::dict(keys)),
            ("storage_data", Value::dict(self.storage.clone())),
            ("all_tensor_metadata", Value::dict(self.pickles.clone())),
            ("all_local_plans", Value::list(self.plans.clone())),
        ];
        self.object("Metadata", fields)
    }
}

fn chunks_of(metadata: &Metadata) -> Vec<String> {
    let mut lines = Vec::new();
    for item in &metadata.items {
        let Content::Tensor(tensor) = &item.content else {
            continue;
        };
        for (region, place) in tensor.chunks.iter() {
            let encoding = match &place.encoding {
                Encoding::Plain => "plain".into(),
                Encoding::Zstd => "zstd".into(),
                Encoding::Raw(pickle) => String::from_utf8_lossy(pickle),
                Encoding::Unknown(name) => name.as_ref().into(),
            };
            let (fqn, file) = (&item.fqn, &metadata.files[place.file].0);
            lines.push(format!(
                "{fqn} {region} {file} {} {} {encoding}",
                place.offset, place.length
            ));
        }
    }
    lines
}

fn all_of(metadata: &Result<Metadata>) -> Vec<String> {
    let metadata = match metadata {
        Ok(metadata) => metadata,
        Err(error) => return vec![error.to_string()],
    };
    let mut lines = chunks_of(metadata);
    lines.push(format!(
        "{:?} {}",
        metadata.files, metadata.has_megatron_fields
    ));
    for item in &metadata.items {
        let places: Vec<_> = item
            .places()
            .map(|it| (it.file, it.offset, it.length))
            .collect();
        lines.push(format!("{} {:?} {places:?}", item.fqn, item.path));
        match &item.content {
            Content::Tensor(tensor) => lines.push(format!("{} {:?}", tensor.dtype, tensor.shape)),
            Content::Refused(dtype, shape, why) => lines.push(format!("{dtype} {shape:?} {why}")),
            Content::Bytes(_) => {}
        }
    }
    lines
}

#[test]
fn the_streamed_read_equals_that_of_the_whole_graph() {
    for seed in 0..400 {
        let mut job = Job {
            random: Random::with_seed(seed),
            is_faulty: seed % 2 == 1,
            made: Vec::new(),
            storage: Vec::new(),
            pickles: Vec::new(),
            plans: Vec::new(),
            chunks: Vec::new(),
        };
        let bytes = reslice_pickle::write(&job.metadata(), &mut |_| None).unwrap();
        let (root, len) = reslice_pickle::parse(&bytes).unwrap();
        let whole = Metadata::of_root(&root, Records::new(), &mut Budget::new("m", len as u64));
        let streamed = Metadata::parse(&Span::memory("m", bytes));
        assert_eq!(all_of(&streamed), all_of(&whole), "seed {seed}");
        if !job.is_faulty {
            assert_eq!(chunks_of(&streamed.unwrap()), job.chunks, "seed {seed}");
        }
    }
}
