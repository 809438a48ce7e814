//! Element types.

use std::fmt;

macro_rules! dtypes {
    ($($(#[$doc:meta])* $variant:ident = $name:literal, $size:literal;)*) => {
        /// The type of a tensor's elements. All are little-endian, and a whole number of bytes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", $name, "`.")] $(#[$doc])* $variant,)*
        }

        impl DType {
            /// Every dtype.
            pub const ALL: &[DType] = &[$(Self::$variant,)*];

            /// Bytes in one element.
            pub const fn size(self) -> u64 {
                match self { $(Self::$variant => $size,)* }
            }

            /// Its name, which is torch's wherever torch has one.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }
    };
}

dtypes! {
    Bool = "bool", 1;
    U8 = "uint8", 1;
    I8 = "int8", 1;
    U16 = "uint16", 2;
    I16 = "int16", 2;
    U32 = "uint32", 4;
    I32 = "int32", 4;
    U64 = "uint64", 8;
    I64 = "int64", 8;
    F16 = "float16", 2;
    BF16 = "bfloat16", 2;
    F32 = "float32", 4;
    F64 = "float64", 8;
    C32 = "complex32", 4;
    C64 = "complex64", 8;
    C128 = "complex128", 16;
    F8E4M3 = "float8_e4m3fn", 1;
    F8E5M2 = "float8_e5m2", 1;
    F8E4M3Fnuz = "float8_e4m3fnuz", 1;
    F8E5M2Fnuz = "float8_e5m2fnuz", 1;
    F8E8M0 = "float8_e8m0fnu", 1;
    /// Two 4-bit floats in a byte. Shapes count bytes, as torch's do.
    F4x2 = "float4_e2m1fn_x2", 1;
    /// MindSpore's two 4-bit integers in a byte. Shapes count bytes.
    I4x2 = "int4_x2", 1;
    /// GGUF's group of 32 values: an fp16 scale, and a signed byte for each. Shapes count groups.
    Q8_0 = "q8_0", 34;
}

impl DType {
    /// The dtype with this [`name`](Self::name).
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|dtype| dtype.name() == name)
    }

    /// Whether it is one of the four floats that can be cast. Narrower ones mean nothing without their scales.
    pub const fn is_wide_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// Whether it is one of the 8-bit floats that hold weights.
    pub const fn is_fp8(self) -> bool {
        matches!(
            self,
            Self::F8E4M3 | Self::F8E5M2 | Self::F8E4M3Fnuz | Self::F8E5M2Fnuz
        )
    }

    /// Whether an element is a real part and then an imaginary one.
    pub const fn is_complex(self) -> bool {
        matches!(self, Self::C32 | Self::C64 | Self::C128)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
