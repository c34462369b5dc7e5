//! Tensor element types.

use std::fmt;

/// An element type, numbered as in `TensorProto.DataType`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, prost::Enumeration)]
#[repr(i32)]
#[expect(missing_docs, reason = "the variants are those of `TensorProto.DataType`")]
pub enum DType {
    Undefined = 0,
    F32 = 1,
    U8 = 2,
    I8 = 3,
    U16 = 4,
    I16 = 5,
    I32 = 6,
    I64 = 7,
    String = 8,
    Bool = 9,
    F16 = 10,
    F64 = 11,
    U32 = 12,
    U64 = 13,
    Complex64 = 14,
    Complex128 = 15,
    BF16 = 16,
    F8E4M3FN = 17,
    F8E4M3FNUZ = 18,
    F8E5M2 = 19,
    F8E5M2FNUZ = 20,
    U4 = 21,
    I4 = 22,
    F4E2M1 = 23,
    F8E8M0 = 24,
    U2 = 25,
    I2 = 26,
    F6E2M3 = 27,
    F6E3M2 = 28,
}

impl DType {
    /// The type with the `TensorProto.DataType` value `code`, or `Undefined` if there is none.
    pub fn from_code(code: i64) -> Self {
        i32::try_from(code).ok().and_then(|code| code.try_into().ok()).unwrap_or(Self::Undefined)
    }

    /// Bits of one stored element; 0 for strings.
    pub fn bits(self) -> usize {
        use DType::*;
        match self {
            Undefined | String => 0,
            U2 | I2 => 2,
            U4 | I4 | F4E2M1 => 4,
            F6E2M3 | F6E3M2 => 6,
            U8 | I8 | Bool | F8E4M3FN | F8E4M3FNUZ | F8E5M2 | F8E5M2FNUZ | F8E8M0 => 8,
            U16 | I16 | F16 | BF16 => 16,
            F32 | I32 | U32 => 32,
            I64 | U64 | F64 | Complex64 => 64,
            Complex128 => 128,
        }
    }

    /// The size of one element in bytes. `None` for strings and sub-byte types.
    pub fn width(self) -> Option<usize> {
        (self.bits() >= 8).then(|| self.bits() / 8)
    }

    /// Whether this is f16, bf16, f32 or f64.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// Whether this is an integer type of 8 to 64 bits.
    pub fn is_integer(self) -> bool {
        self != Self::Bool && self.integer_range().is_some()
    }

    /// The minimum and maximum of an integer or boolean type.
    pub fn integer_range(self) -> Option<(i128, i128)> {
        use DType::*;
        match self {
            Bool => Some((0, 1)),
            U8 | U16 | U32 | U64 => Some((0, (1 << self.bits()) - 1)),
            I8 | I16 | I32 | I64 => Some((-(1 << (self.bits() - 1)), (1 << (self.bits() - 1)) - 1)),
            _ => None,
        }
    }

    /// Whether a cast to `target` is lossless.
    pub fn fits_in(self, target: Self) -> bool {
        let exact_integers = match target {
            Self::BF16 => Some((-(1 << 8), 1 << 8)),
            Self::F16 => Some((-(1 << 11), 1 << 11)),
            Self::F32 => Some((-(1 << 24), 1 << 24)),
            Self::F64 => Some((-(1 << 53), 1 << 53)),
            _ => target.integer_range(),
        };
        match (self.integer_range(), exact_integers) {
            (Some(from), Some(to)) => to.0 <= from.0 && from.1 <= to.1,
            _ if self.is_float() && target.is_float() => {
                self == target || self.bits() < target.bits()
            }
            _ => self == target && self != Self::Undefined,
        }
    }

    /// The IR version that introduced the type.
    pub fn ir_version(self) -> i64 {
        match self as i32 {
            ..=16 => 4,
            17..=20 => 9,
            21..=22 => 10,
            23 => 11,
            24 => 12,
            25..=26 => 13,
            27.. => 14,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
