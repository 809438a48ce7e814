//! Splits bytes into opcodes and their operands.

use super::{Fault, Step};
use crate::opcode::*;

/// What takes the opcodes of a pickle, one by one.
pub(super) trait Visitor {
    /// Takes one opcode, and says whether it was the last. The operand is without its count or its last line break.
    fn visit(&mut self, opcode: u8, operand: &[u8]) -> Step<bool>;
}

/// Hands opcodes to `visitor` until the last one or a fault. Gives the place after the last, or that of the fault.
pub(super) fn scan(bytes: &[u8], visitor: &mut impl Visitor) -> (usize, Step) {
    let mut rest = bytes;
    loop {
        let offset = bytes.len() - rest.len();
        match step(&mut rest, visitor) {
            Ok(false) => {}
            Ok(true) => return (bytes.len() - rest.len(), Ok(())),
            Err(fault) => return (offset, Err(fault)),
        }
        // Most values are memoized, and a test for that is cheaper than a jump among all opcodes.
        if let [MEMOIZE, after @ ..] = rest {
            if let Err(fault) = visitor.visit(MEMOIZE, &[]) {
                return (bytes.len() - rest.len(), Err(fault));
            }
            rest = after;
        }
    }
}

#[inline(always)]
fn step(rest: &mut &[u8], visitor: &mut impl Visitor) -> Step<bool> {
    // Each of the opcodes that objects are made of gets a copy of the visitor, which the compiler cuts down to its case.
    macro_rules! visit {
        ($($common:ident),*) => {
            match *rest.split_off_first().ok_or(Fault::Truncated)? {
                $($common => visitor.visit($common, operand($common, rest).ok_or(Fault::Truncated)?),)*
                other => visitor.visit(other, operand(other, rest).ok_or(Fault::Truncated)?),
            }
        };
    }
    visit!(
        BINGET,
        LONG_BINGET,
        BININT,
        BININT1,
        BININT2,
        SHORT_BINUNICODE,
        MARK,
        EMPTY_TUPLE,
        TUPLE1,
        TUPLE2,
        EMPTY_DICT,
        SETITEMS,
        REDUCE,
        NEWOBJ,
        BUILD
    )
}

/// `None` if the bytes end first.
#[cfg_attr(not(debug_assertions), inline(always))]
fn operand<'a>(opcode: u8, rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    Some(match opcode {
        PROTO | BININT1 | BINPUT | BINGET => take(rest, 1)?,
        BININT2 => take(rest, 2)?,
        BININT | LONG_BINPUT | LONG_BINGET => take(rest, 4)?,
        FRAME | BINFLOAT => take(rest, 8)?,
        LONG1 | SHORT_BINUNICODE | SHORT_BINBYTES | SHORT_BINSTRING => counted(rest, 1)?,
        LONG4 | BINUNICODE | BINBYTES | BINSTRING => counted(rest, 4)?,
        BINUNICODE8 | BINBYTES8 | BYTEARRAY8 => counted(rest, 8)?,
        INT | LONG | FLOAT | STRING | UNICODE | PUT | GET | PERSID => lines(rest, 1)?,
        GLOBAL | INST => lines(rest, 2)?,
        _ => &[],
    })
}

#[inline(always)]
fn take<'a>(rest: &mut &'a [u8], count: usize) -> Option<&'a [u8]> {
    let (taken, after) = rest.split_at_checked(count)?;
    *rest = after;
    Some(taken)
}

/// Bytes that follow their count, which is `width` bytes long.
#[inline(always)]
fn counted<'a>(rest: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let mut count = [0; 8];
    count[..width].copy_from_slice(take(rest, width)?);
    take(rest, u64::from_le_bytes(count).try_into().ok()?)
}

#[inline(always)]
fn lines<'a>(rest: &mut &'a [u8], count: usize) -> Option<&'a [u8]> {
    let end = line_break(rest, count)?;
    Some(&take(rest, end + 1)?[..end])
}

/// Where the `count`th line ends.
fn line_break(bytes: &[u8], count: usize) -> Option<usize> {
    (0..bytes.len())
        .filter(|at| bytes[*at] == b'\n')
        .nth(count - 1)
}

/// An operand of a fixed length.
#[inline(always)]
pub(super) fn array<const N: usize>(operand: &[u8]) -> Step<[u8; N]> {
    operand.try_into().map_err(|_| Fault::Truncated)
}

/// The key that a PUT or a GET of any width names.
#[inline(always)]
pub(super) fn memo_key(opcode: u8, operand: &[u8]) -> Step<usize> {
    match opcode {
        BINPUT | BINGET => array(operand).map(|[key]| key.into()),
        LONG_BINPUT | LONG_BINGET => array(operand).map(|key| u32::from_le_bytes(key) as usize),
        _ => super::text::number(operand),
    }
}
