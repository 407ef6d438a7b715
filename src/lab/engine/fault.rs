//! Scripted faults.

use std::{str::FromStr, time::Duration};

use http::StatusCode;

use crate::policy::units::{Count, CountOrZero, TimeOrZero};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ScriptedFaultKind {
    /// Answers with this status at once.
    Status(StatusCode),
    /// Reports a server error: in a stream, as an event that is followed by `[DONE]`.
    Error,
    /// Breaks the connection.
    Reset,
    /// Ends the response in good order, with the answer unfinished.
    Close,
    /// Goes silent.
    Stall,
}

/// What goes wrong, and for which requests.
#[derive(Debug, Clone, Copy)]
pub struct ScriptedFault {
    pub(super) kind: ScriptedFaultKind,
    /// Output tokens before it strikes.
    pub(super) after: u32,
    pub(super) retry_after: Option<Duration>,
    every: u32,
    first: Option<u32>,
}

impl ScriptedFault {
    /// Requests are numbered from 1.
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
