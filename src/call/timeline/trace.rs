//! A request's place in a distributed trace (W3C Trace Context).

use opentelemetry::{SpanId, TraceId};

#[derive(Debug, Clone, Copy)]
pub struct TraceContext {
    pub id: TraceId,
    /// The caller's span.
    pub parent: Option<SpanId>,
    /// `None` where tracing is off. The caller's `traceparent` then passes through untouched, so
    /// that the engine's spans do not name a parent that was never sent.
    pub sampled: Option<bool>,
}

/// Decides which traces are recorded.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Sampler {
    pub ratio: f64,
    /// Whether the flag in a caller's `traceparent` overrides the ratio.
    pub follows_parent: bool,
}

impl Sampler {
    /// Goes by the trace id's random bits, so that every gateway on a request's path decides alike.
    fn samples(self, id: TraceId, by_parent: Option<bool>) -> bool {
        const RANDOM_VALUES: u128 = 1 << 56;
        let random = (u128::from_be_bytes(id.to_bytes()) % RANDOM_VALUES) as f64 / RANDOM_VALUES as f64;
        by_parent.filter(|_| self.follows_parent).unwrap_or(self.ratio >= 1.0 || random < self.ratio)
    }
}

impl TraceContext {
    /// Joins the caller's trace or starts one. There is no `sampler` if tracing is off.
    pub fn new(traceparent: Option<&str>, sampler: Option<Sampler>) -> Self {
        let caller = traceparent.and_then(parse);
        let (id, by_parent) = (caller.map_or_else(|| fastrand::u128(1..).into(), |it| it.0), caller.map(|it| it.2));
        Self { id, parent: caller.map(|it| it.1), sampled: sampler.map(|sampler| sampler.samples(id, by_parent)) }
    }

    pub(super) fn parent_header(self, span: SpanId) -> Option<String> {
        Some(format!("00-{:032x}-{span:016x}-{:02x}", self.id, u8::from(self.sampled?)))
    }
}

pub fn new_span_id() -> SpanId {
    fastrand::u64(1..).into()
}

fn parse(traceparent: &str) -> Option<(TraceId, SpanId, bool)> {
    let mut fields = traceparent.split('-');
    let mut hex = |digits: usize| {
        let field = fields
            .next()
            .filter(|field| field.len() == digits && field.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f')))?;
        u128::from_str_radix(field, 16).ok()
    };
    let (version, id, parent, flags) = (hex(2)?, hex(32)?, u64::try_from(hex(16)?).ok()?, hex(2)?);
    // A later version may add fields.
    let valid = version != 0xff && id != 0 && parent != 0 && (version > 0 || fields.next().is_none());
    valid.then(|| (id.into(), parent.into(), flags & 1 == 1))
}
