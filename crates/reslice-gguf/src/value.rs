//! The values of a header's keys, and their bytes.

use reslice_core::Result;

use crate::cursor::Cursor;

const I32: u32 = 5;
const BOOL: u32 = 7;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

macro_rules! values {
    ($($variant:ident($number:ty) = $code:literal,)*) => {
        /// The value of one key. llama.cpp refuses a number of another width than it expects.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Value {
            $(#[doc = concat!("A `", stringify!($number), "`.")] $variant($number),)*
            /// True or false.
            Bool(bool),
            /// A text.
            String(String),
            /// A list of one type.
            Array(Array),
        }

        impl Value {
            /// Reads a type and a value of it.
            pub(crate) fn read(cursor: &mut Cursor) -> Result<Self> {
                Ok(match cursor.u32()? {
                    $($code => Self::$variant(<$number>::from_le_bytes(cursor.bytes()?)),)*
                    BOOL => Self::Bool(cursor.bytes()? != [0]),
                    STRING => Self::String(cursor.string()?),
                    ARRAY => Self::Array(Array::read(cursor)?),
                    code => return Err(cursor.damaged(format!("a key has the unknown type {code}"))),
                })
            }

            /// Appends its type and itself.
            pub(crate) fn write(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$variant(number) => {
                        out.extend(u32::to_le_bytes($code));
                        out.extend(number.to_le_bytes());
                    })*
                    Self::Bool(is_on) => {
                        out.extend(BOOL.to_le_bytes());
                        out.push((*is_on).into());
                    }
                    Self::String(text) => {
                        out.extend(STRING.to_le_bytes());
                        write_string(text, out);
                    }
                    Self::Array(array) => {
                        out.extend(ARRAY.to_le_bytes());
                        array.write(out);
                    }
                }
            }
        }

        /// The size of a value of this type, if all have the same.
        fn size_of_type(code: u32) -> Option<u64> {
            match code {
                $($code => Some(size_of::<$number>() as u64),)*
                BOOL => Some(1),
                _ => None,
            }
        }
    };
}

values! {
    U8(u8) = 0,
    I8(i8) = 1,
    U16(u16) = 2,
    I16(i16) = 3,
    U32(u32) = 4,
    I32(i32) = 5,
    F32(f32) = 6,
    U64(u64) = 10,
    I64(i64) = 11,
    F64(f64) = 12,
}

impl Value {
    /// The text, if it is one.
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::String(text) => Some(text),
            _ => None,
        }
    }

    /// The number, if it is a whole one of any width, and not negative.
    pub fn as_u64(&self) -> Option<u64> {
        match *self {
            Self::U8(number) => Some(number.into()),
            Self::U16(number) => Some(number.into()),
            Self::U32(number) => Some(number.into()),
            Self::U64(number) => Some(number),
            Self::I8(number) => number.try_into().ok(),
            Self::I16(number) => number.try_into().ok(),
            Self::I32(number) => number.try_into().ok(),
            Self::I64(number) => number.try_into().ok(),
            _ => None,
        }
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::String(text.into())
    }
}

/// A list of values of one type. It stays encoded, since a tokenizer has half a million short strings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Array {
    item_type: u32,
    count: u64,
    items: Vec<u8>,
}

impl Array {
    /// A list of strings.
    pub fn of_strings(strings: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let mut array = Self::empty(STRING);
        for text in strings {
            write_string(text.as_ref(), &mut array.items);
            array.count += 1;
        }
        array
    }

    /// A list of `i32`.
    pub fn of_i32(numbers: impl IntoIterator<Item = i32>) -> Self {
        let mut array = Self::empty(I32);
        for number in numbers {
            array.items.extend(number.to_le_bytes());
            array.count += 1;
        }
        array
    }

    /// How many items it has.
    pub fn count(&self) -> u64 {
        self.count
    }

    fn empty(item_type: u32) -> Self {
        Self {
            item_type,
            count: 0,
            items: Vec::new(),
        }
    }

    fn read(cursor: &mut Cursor) -> Result<Self> {
        let item_type = cursor.u32()?;
        let count = cursor.u64()?;
        let start = cursor.position();
        if item_type == STRING {
            for _ in 0..count {
                let len = cursor.u64()?;
                cursor.take(len)?;
            }
        } else if let Some(size) = size_of_type(item_type) {
            cursor.take(count.saturating_mul(size))?;
        } else {
            // llama.cpp reads no list of lists either.
            return Err(cursor.damaged(format!("a key is a list of the type {item_type}")));
        }
        Ok(Self {
            item_type,
            count,
            items: cursor.since(start).into(),
        })
    }

    fn write(&self, out: &mut Vec<u8>) {
        out.extend(self.item_type.to_le_bytes());
        out.extend(self.count.to_le_bytes());
        out.extend(&self.items);
    }
}

pub(crate) fn write_string(text: &str, out: &mut Vec<u8>) {
    out.extend((text.len() as u64).to_le_bytes());
    out.extend(text.as_bytes());
}
