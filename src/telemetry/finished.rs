//! A request that is over.

use std::{borrow::Cow, time::Duration};

use http::{Method, StatusCode};
use tokio::time::Instant;

use crate::call::{
    reply::Progress,
    timeline::{Failure, Record},
};

/// What the request's head said.
#[derive(Debug, Clone)]
pub struct RequestInfo {
    pub id: String,
    pub method: Method,
    /// Without the query, which may hold a key.
    pub path: String,
}

#[derive(Debug, Clone)]
pub enum RequestEnd {
    Complete,
    Failed(Failure),
    ClientGone,
}

/// It borrows, and is copied only if it has to wait for export.
#[derive(Debug)]
pub struct Finished<'a> {
    pub head: Cow<'a, RequestInfo>,
    pub record: Cow<'a, Record>,
    pub progress: Cow<'a, Progress>,
    /// `None` if the caller left before there was one.
    pub status: Option<StatusCode>,
    pub ending: RequestEnd,
    pub at: Instant,
}

impl Finished<'_> {
    pub fn outcome(&self) -> &'static str {
        match &self.ending {
            RequestEnd::Complete => "ok",
            RequestEnd::Failed(failure) => failure.code.name(),
            RequestEnd::ClientGone => "client_gone",
        }
    }

    pub fn failure(&self) -> Option<&Failure> {
        match &self.ending {
            RequestEnd::Failed(failure) => Some(failure),
            RequestEnd::Complete | RequestEnd::ClientGone => None,
        }
    }

    pub fn total(&self) -> Duration {
        self.at - self.record.started
    }

    /// As the caller saw it, from the request's first byte.
    pub fn time_to_first_token(&self) -> Option<Duration> {
        self.progress.tokens.map(|tokens| tokens.first - self.record.started)
    }

    /// In the order of [`Slo::targets`](crate::policy::Slo::targets).
    pub fn times(&self) -> [Option<Duration>; 3] {
        [self.time_to_first_token(), self.progress.time_per_token(), Some(self.total())]
    }

    /// A caller who left shows how long it would wait, and a WebSocket how long it would talk. Neither is a latency.
    pub fn is_timed(&self) -> bool {
        matches!(self.ending, RequestEnd::Complete)
            && self.record.asked.is_some()
            && self.status != Some(StatusCode::SWITCHING_PROTOCOLS)
    }

    /// Its caller left without having seen any of an answer.
    pub fn is_given_up(&self) -> bool {
        matches!(self.ending, RequestEnd::ClientGone)
            && self.record.asked.is_some()
            && self.progress.tokens.is_none()
            && self.status.is_none()
    }

    pub fn to_owned(&self) -> Finished<'static> {
        Finished {
            head: Cow::Owned((*self.head).clone()),
            record: Cow::Owned((*self.record).clone()),
            progress: Cow::Owned((*self.progress).clone()),
            status: self.status,
            ending: self.ending.clone(),
            at: self.at,
        }
    }
}
