//! Reading and checking a header. The checks are those of `gguf.cpp` in llama.cpp.

use std::collections::HashSet;

use reslice_core::{DType, Error, Result, Span, Tensor, element_count};

use crate::cursor::Cursor;
use crate::{ALIGNMENT, ALIGNMENT_KEY, MAGIC, MAX_ENTRIES, MAX_NDIM, TensorType, Value};

/// What a GGUF file holds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Header {
    /// The keys, in the file's order.
    pub keys: Vec<(String, Value)>,
    /// The tensors, in the order of their data.
    pub tensors: Vec<Listed>,
}

/// One tensor of a file.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Listed {
    /// Its name.
    pub name: String,
    /// How it is stored.
    pub tensor_type: TensorType,
    /// The number of values in each dimension, outermost first as in torch.
    pub shape: Vec<u64>,
    /// Its size in the file.
    pub byte_len: u64,
    /// Its elements, which in Q8_0 are groups. It is refused if its type has no dtype.
    pub tensor: Tensor,
}

/// A tensor as the header gives it.
struct Info {
    name: String,
    shape: Vec<u64>,
    type_number: u32,
    offset: u64,
}

impl Header {
    /// Reads the header of a file, and checks that its tensors follow one another within the file.
    pub fn open(file: Span) -> Result<Self> {
        let cursor = &mut Cursor::new(&file);
        check_start(cursor, &file)?;
        let tensor_count = read_count(cursor, &file, "tensors")?;
        let key_count = read_count(cursor, &file, "keys")?;
        let mut header = Self {
            keys: Vec::new(),
            tensors: Vec::new(),
        };
        for _ in 0..key_count {
            header.keys.push((cursor.string()?, Value::read(cursor)?));
        }
        let infos = (0..tensor_count).map(|_| Info::read(cursor));
        let infos = infos.collect::<Result<Vec<_>>>()?;

        let repeated_key = repeated(header.keys.iter().map(|(key, _)| key.as_str()));
        let repeated_tensor = repeated(infos.iter().map(|info| info.name.as_str()));
        if let Some(name) = repeated_key.or(repeated_tensor) {
            return Err(cursor.damaged(format!("the header lists {name} twice")));
        }
        let alignment = match header.get(ALIGNMENT_KEY) {
            None => ALIGNMENT,
            Some(&Value::U32(alignment)) if alignment.is_power_of_two() => alignment.into(),
            Some(_) => return Err(cursor.damaged(format!("{ALIGNMENT_KEY} is no power of two"))),
        };

        let data_start = (cursor.position() as u64).next_multiple_of(alignment);
        let mut filled = 0;
        for info in infos {
            if info.offset != filled {
                return Err(cursor.damaged(format!(
                    "the tensor {} lies at {}, but must start at {filled}",
                    info.name, info.offset
                )));
            }
            let listed = info.locate(&file, data_start);
            let listed = listed.map_err(|error| error.in_tensor(&info.name))?;
            filled += listed.byte_len.next_multiple_of(alignment);
            header.tensors.push(listed);
        }
        Ok(header)
    }

    /// The value of `key`.
    pub fn get(&self, key: &str) -> Option<&Value> {
        let found = self.keys.iter().find(|(name, _)| name == key);
        found.map(|(_, value)| value)
    }
}

impl Info {
    fn read(cursor: &mut Cursor) -> Result<Self> {
        let name = cursor.string()?;
        let ndim = cursor.u32()?;
        if ndim as usize > MAX_NDIM {
            return Err(cursor.damaged(format!("the tensor {name} has {ndim} dimensions")));
        }
        let lengths = (0..ndim).map(|_| cursor.u64());
        let mut shape = lengths.collect::<Result<Vec<_>>>()?;
        shape.reverse();
        Ok(Self {
            name,
            shape,
            type_number: cursor.u32()?,
            offset: cursor.u64()?,
        })
    }

    fn locate(&self, file: &Span, data_start: u64) -> Result<Listed> {
        let Some(tensor_type) = TensorType::numbered(self.type_number) else {
            return Err(Error::unsupported(format!(
                "{}: reslice does not know GGUF's type {}",
                file.name(),
                self.type_number
            )));
        };
        let type_name = tensor_type.name;
        let impossible = || {
            let reason = format!("no {type_name} tensor has the shape {:?}", self.shape);
            Error::damaged(file.name(), reason)
        };
        let row_len = self.shape.last().unwrap_or(&1);
        if !row_len.is_multiple_of(tensor_type.group_len) {
            return Err(impossible());
        }
        let mut groups = self.shape.clone();
        if let Some(last) = groups.last_mut() {
            *last /= tensor_type.group_len;
        }
        let byte_len = element_count(&groups)
            .and_then(|count| count.checked_mul(tensor_type.group_bytes))
            .ok_or_else(impossible)?;
        let bytes = file.slice(data_start + self.offset, byte_len)?;
        let tensor = match tensor_type.dtype {
            Some(dtype) => Tensor::stored(bytes, dtype, groups)?,
            None => {
                let why = format!(
                    "{} has it in {type_name}, and q8_0 is the only quantized type that reslice reads",
                    file.name()
                );
                Tensor::refused(DType::F32, self.shape.clone(), Error::unsupported(why))
            }
        };
        Ok(Listed {
            name: self.name.clone(),
            tensor_type,
            shape: self.shape.clone(),
            byte_len,
            tensor,
        })
    }
}

fn check_start(cursor: &mut Cursor, file: &Span) -> Result<()> {
    if cursor.bytes()? != MAGIC {
        return Err(cursor.damaged("it does not start with GGUF"));
    }
    let what = match cursor.u32()? {
        // Version 3 only added files of the other byte order.
        2 | 3 => return Ok(()),
        version if matches!(version.swap_bytes(), 2 | 3) => "big-endian GGUF".into(),
        version => format!("GGUF version {version}"),
    };
    Err(Error::unsupported(format!(
        "{} is {what}, and reslice reads the little-endian versions 2 and 3",
        file.name()
    )))
}

fn read_count(cursor: &mut Cursor, file: &Span, what: &str) -> Result<u64> {
    let count = cursor.u64()?;
    if count > MAX_ENTRIES {
        return Err(Error::limit(format!(
            "{}: its header has {count} {what}, over the limit of {MAX_ENTRIES}",
            file.name()
        )));
    }
    Ok(count)
}

/// The first name that came before.
pub(crate) fn repeated<'a>(mut names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let mut seen = HashSet::new();
    names.find(|name| !seen.insert(*name))
}
