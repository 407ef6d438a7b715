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

impl TraceContext {
    /// Joins the caller's trace or starts one. `share` is how many new traces to sample, if tracing is on.
    pub fn new(traceparent: Option<&str>, share: Option<f64>) -> Self {
        match traceparent.and_then(parse) {
            Some((id, parent, sampled)) => Self { id, parent: Some(parent), sampled: share.map(|_| sampled) },
            None => Self {
                id: fastrand::u128(1..).into(),
                parent: None,
                sampled: share.map(|share| fastrand::f64() < share),
            },
        }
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
