//! Fault injection: the scripts that `--fault` takes.

use std::{str::FromStr, time::Duration};

use http::StatusCode;

use crate::policy::units::{Count, CountOrZero, TimeOrZero};

/// How a request fails.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ScriptedFaultKind {
    /// Responds immediately with this status.
    Status(StatusCode),
    /// Reports a server error: in a stream, as an event that is followed by `[DONE]`.
    Error,
    /// Resets the connection.
    Reset,
    /// Closes the response cleanly before the generation is finished.
    Close,
    /// Stops sending and keeps the connection open.
    Stall,
}

/// A fault to inject, and the requests that it applies to.
#[derive(Debug, Clone, Copy)]
pub struct ScriptedFault {
    pub(super) kind: ScriptedFaultKind,
    /// The number of output tokens to send before failing.
    pub(super) after: u32,
    /// The `Retry-After` header to send with a status.
    pub(super) retry_after: Option<Duration>,
    /// Apply to every nth request.
    every: u32,
    /// Apply only among the first n requests.
    first: Option<u32>,
}

impl ScriptedFault {
    /// Whether the request with this serial number fails. Serial numbers start at 1.
    pub(super) fn applies_to(&self, serial: u64) -> bool {
        serial.is_multiple_of(self.every.into()) && self.first.is_none_or(|first| serial <= first.into())
    }
}

impl FromStr for ScriptedFault {
    type Err = String;

    fn from_str(script: &str) -> Result<Self, String> {
        let mut parts = script
            .split(',')
            .map(|part| part.split_once('=').unwrap_or((part, "")))
            .map(|(key, value)| (key.trim(), value.trim()));
        let kind = match parts.next().unwrap_or_default() {
            ("status", code) => ScriptedFaultKind::Status(
                code.parse()
                    .ok()
                    .filter(|code: &StatusCode| code.as_u16() >= 400)
                    .ok_or("status takes a code from 400 up")?,
            ),
            ("error", "") => ScriptedFaultKind::Error,
            ("reset", "") => ScriptedFaultKind::Reset,
            ("close", "") => ScriptedFaultKind::Close,
            ("stall", "") => ScriptedFaultKind::Stall,
            _ => return Err("a fault starts with status=CODE, error, reset, close or stall".to_owned()),
        };
        let mut fault = Self { kind, after: 0, retry_after: None, every: 1, first: None };
        for (key, value) in parts {
            match key {
                "after" => fault.after = value.parse::<CountOrZero>()?.0,
                "every" => fault.every = value.parse::<Count>()?.0,
                "first" => fault.first = Some(value.parse::<Count>()?.0),
                "retry-after" => fault.retry_after = Some(value.parse::<TimeOrZero>()?.0),
                _ => return Err(format!("unknown option `{key}`; expected after, every, first or retry-after")),
            }
        }
        Ok(fault)
    }
}
