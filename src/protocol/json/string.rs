//! Finds where the ordinary text in a JSON string ends, a block of bytes at a time.
//!
//! Most of a request is strings. The scans are compiled for each SIMD instruction set, and the CPU's best is chosen at
//! run time.
#![expect(clippy::inline_always, reason = "a function gets the chosen instruction set only by being inlined")]

use fearless_simd::{Level, dispatch, mask8x32, prelude::*, u8x16, u8x32};

pub const BLOCK_BYTES: usize = 32;

/// The length of the string whose contents begin `bytes`, if it is under 16 bytes and has no escapes, as most names are.
#[inline]
pub fn short_len(bytes: &[u8]) -> Option<usize> {
    let block: &[u8; 16] = bytes.first_chunk()?;
    let stops = dispatch!(Level::baseline(), simd => {
        let bytes = u8x16::from_slice(simd, block);
        (bytes.simd_eq(b'"') | bytes.simd_eq(b'\\') | bytes.simd_lt(b' ')).to_bitmask()
    });
    Some(stops.trailing_zeros() as usize).filter(|length| block.get(*length) == Some(&b'"'))
}

/// The length of the leading run of plain text, `\n` and `\"` in a string. The first byte must be plain text.
///
/// This is the cheapest scan, and prose holds little else. It may stop early, but never inside an escape.
pub fn prose_len(bytes: &[u8]) -> usize {
    let last = dispatch!(Level::new(), simd => first_prose_stop(simd, bytes));
    // The marked byte is the run's last, unless it is a backslash, which begins an escape for the caller to read.
    last + usize::from(bytes[last] != b'\\')
}

#[inline(always)]
fn first_prose_stop<S: Simd>(simd: S, bytes: &[u8]) -> usize {
    const STRIDE_BYTES: usize = 2 * BLOCK_BYTES;
    let mut rest = bytes;
    let stops = loop {
        let Some(blocks) = rest.first_chunk::<{ STRIDE_BYTES + 1 }>() else {
            let mut padded = [0; STRIDE_BYTES + 1];
            padded[..rest.len()].copy_from_slice(rest);
            break [prose_stops(simd, &padded), prose_stops(simd, &padded[BLOCK_BYTES..])];
        };
        let stops = [prose_stops(simd, blocks), prose_stops(simd, &blocks[BLOCK_BYTES..])];
        if (stops[0] | stops[1]).any_true() {
            break stops;
        }
        rest = &rest[STRIDE_BYTES..];
    };
    bytes.len() - rest.len() + (stops[0].to_bitmask() | stops[1].to_bitmask() << BLOCK_BYTES).trailing_zeros() as usize
}

/// Of the first block in `bytes`, marks each byte that is followed by a control character or by what may be the closing
/// quote, and each backslash that is followed by anything but `n` or `"`.
#[inline(always)]
fn prose_stops<S: Simd>(simd: S, bytes: &[u8]) -> mask8x32<S> {
    let these = u8x32::from_slice(simd, &bytes[..BLOCK_BYTES]);
    let next = u8x32::from_slice(simd, &bytes[1..=BLOCK_BYTES]);
    // A backslash and a quote cancel out, since together they are `\"`.
    let escape_or_quote = these.simd_eq(b'\\') ^ next.simd_eq(b'"');
    (escape_or_quote & !next.simd_eq(b'n')) | next.simd_le(0x1f)
}

/// The length of the leading run of plain text, `\n`, `\"`, `\\`, `\t` and `\r` in a string. It must begin with one of
/// those escapes. It may stop early, but never inside an escape.
///
/// Source code and JSON inside a string have such an escape every few bytes. This scan does more work on each block than
/// [`prose_len`], but does not branch on each escape.
pub fn code_len(bytes: &[u8]) -> usize {
    // With less than a block left in the document, only the first escape is taken.
    dispatch!(Level::new(), simd => first_code_stop(simd, bytes)).max(2)
}

#[inline(always)]
fn first_code_stop<S: Simd>(simd: S, bytes: &[u8]) -> usize {
    let (mut at, mut is_in_escape) = (0, false);
    for block in bytes.as_chunks::<BLOCK_BYTES>().0 {
        let block = u8x32::from_slice(simd, block);
        let (quotes, backslashes) = (block.simd_eq(b'"'), block.simd_eq(b'\\'));
        let letters = block.simd_eq(b'n') | block.simd_eq(b't') | block.simd_eq(b'r');
        let may_be_escaped = (quotes | backslashes | letters).to_bitmask();
        let must_be_escaped = (quotes | block.simd_le(0x1f)).to_bitmask();

        let starts = escape_starts(backslashes.to_bitmask() & !u64::from(is_in_escape));
        let escaped = (starts << 1 | u64::from(is_in_escape)) & u64::from(u32::MAX);
        let stops = (escaped & !may_be_escaped) | (!escaped & must_be_escaped);
        if stops != 0 {
            let stop = stops.trailing_zeros();
            (at, is_in_escape) = (at + stop as usize, escaped >> stop & 1 == 1);
            break;
        }
        (at, is_in_escape) = (at + BLOCK_BYTES, starts >> (BLOCK_BYTES - 1) == 1);
    }
    at - usize::from(is_in_escape)
}

/// Of a bitmask of backslashes, keeps those that begin an escape: the first, third, fifth and so on of each run.
///
/// As in simdjson, an addition finds the runs that begin on an odd bit: its carry ripples through them and clears them.
fn escape_starts(backslashes: u64) -> u64 {
    const EVEN_BITS: u64 = 0x5555_5555;
    let run_starts = backslashes & !(backslashes << 1);
    let even_runs = backslashes & (backslashes + (run_starts & !EVEN_BITS));
    let odd_runs = backslashes & !even_runs;
    (even_runs & EVEN_BITS) | (odd_runs & !EVEN_BITS)
}
