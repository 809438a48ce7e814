//! A DCP save in which every rank has a row of every tensor.
//!
//! reslice's own writer would join the rows of neighbouring ranks, and share equal objects. So `.metadata` is pickled
//! here as Python does it for a real job: every value is memoized, and each chunk has its own copy of its name.

use std::collections::HashMap;
use std::fs;

use anyhow::Result;
use reslice_core::DType;
use reslice_torch_zip::tensor_value;

use crate::files::save;
use crate::model::noise;

const COLUMNS: u64 = 8;
const METADATA: &str = "torch.distributed.checkpoint.metadata";
const FILESYSTEM: &str = "torch.distributed.checkpoint.filesystem";

pub(crate) fn make(tensors: u64, ranks: u64) -> Result<()> {
    let file = |rank: u64| format!("__{rank}_0.distcp");
    save("chunk", &tensor_value(noise(DType::F32, &[1, COLUMNS])?))?;
    let chunk = fs::read("chunk")?;
    fs::remove_file("chunk")?;
    fs::write(file(0), chunk.repeat(tensors as usize))?;
    for rank in 1..ranks {
        fs::hard_link(file(0), file(rank))?;
    }

    let fqn = |tensor: u64| format!("model.layers.{tensor}.weight");
    let mut pickler = Pickler::default();
    pickler.out.extend(b"\x80\x04");
    pickler.object(METADATA, "Metadata", |out| {
        out.shared_text("state_dict_metadata").dict(|out| {
            for tensor in 0..tensors {
                out.text(&fqn(tensor)).tensor(ranks);
            }
        });
        out.shared_text("storage_data").dict(|out| {
            for rank in 0..ranks {
                out.next_batch();
                for tensor in 0..tensors {
                    out.index(&fqn(tensor), rank);
                    out.storage(&file(rank), tensor, chunk.len() as u64);
                }
            }
        });
    });
    pickler.out.push(b'.');
    Ok(fs::write(".metadata", pickler.out)?)
}

#[derive(Default)]
struct Pickler {
    out: Vec<u8>,
    memoized: u32,
    /// The memo's keys of the texts and globals that are written once.
    keys: HashMap<String, u32>,
}

impl Pickler {
    fn tensor(&mut self, ranks: u64) {
        self.object(METADATA, "TensorStorageMetadata", |out| {
            out.shared_text("properties");
            out.object(METADATA, "TensorProperties", |out| {
                out.shared_text("dtype").global("torch", "float32");
            });
            out.shared_text("size").size([ranks, COLUMNS]);
            out.shared_text("chunks").memoize(b"]").out.push(b'(');
            for rank in 0..ranks {
                out.object(METADATA, "ChunkStorageMetadata", |out| {
                    out.shared_text("offsets").size([rank, 0]);
                    out.shared_text("sizes").size([1, COLUMNS]);
                });
            }
            out.out.push(b'e');
        });
    }

    fn index(&mut self, fqn: &str, rank: u64) {
        self.object(METADATA, "MetadataIndex", |out| {
            out.shared_text("fqn").text(fqn);
            out.shared_text("index").int(rank);
            out.shared_text("offset").size([rank, 0]);
        });
    }

    fn storage(&mut self, file: &str, item: u64, length: u64) {
        self.object(FILESYSTEM, "_StorageInfo", |out| {
            out.shared_text("relative_path").shared_text(file);
            out.shared_text("offset").int(item * length);
            out.shared_text("length").int(length);
        });
    }

    /// NEWOBJ, the state, and BUILD.
    fn object(&mut self, module: &str, class: &str, fields: impl FnOnce(&mut Self)) {
        self.global(module, class);
        self.memoize(b")\x81").dict(fields);
        self.out.push(b'b');
    }

    fn dict(&mut self, entries: impl FnOnce(&mut Self)) {
        self.memoize(b"}").out.push(b'(');
        entries(self);
        self.out.push(b'u');
    }

    /// Python sets the entries of a dict 1000 at a time.
    fn next_batch(&mut self) {
        self.out.extend(b"u(");
    }

    /// TUPLE2, TUPLE1 and REDUCE.
    fn size(&mut self, [rows, columns]: [u64; 2]) {
        self.global("torch", "Size");
        self.int(rows).int(columns);
        self.memoize(b"\x86").memoize(b"\x85").memoize(b"R");
    }

    fn int(&mut self, number: u64) -> &mut Self {
        let (opcode, width) = match number {
            0..0x100 => (b'K', 1),
            0x100..0x1_0000 => (b'M', 2),
            _ => (b'J', 4),
        };
        self.out.push(opcode);
        self.out.extend(&number.to_le_bytes()[..width]);
        self
    }

    fn text(&mut self, text: &str) -> &mut Self {
        self.out.extend([0x8c, text.len() as u8]);
        self.memoize(text.as_bytes())
    }

    fn shared_text(&mut self, text: &str) -> &mut Self {
        self.once(text, |out| _ = out.text(text))
    }

    fn global(&mut self, module: &str, name: &str) {
        self.once(name, |out| {
            _ = out.shared_text(module).text(name).memoize(b"\x93")
        });
    }

    /// Writes a value the first time, and fetches it from then on.
    fn once(&mut self, name: &str, write: impl FnOnce(&mut Self)) -> &mut Self {
        match self.keys.get(name) {
            Some(&key @ 0..0x100) => self.out.extend([b'h', key as u8]),
            Some(key) => self.out.extend([b'j'].into_iter().chain(key.to_le_bytes())),
            None => {
                write(self);
                self.keys.insert(name.into(), self.memoized - 1);
            }
        }
        self
    }

    fn memoize(&mut self, opcodes: &[u8]) -> &mut Self {
        self.out.extend(opcodes);
        self.out.push(0x94);
        self.memoized += 1;
        self
    }
}
