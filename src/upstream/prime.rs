//! Sends the hottest shared prefixes to a backend that has come up, before it takes callers' requests.

use std::time::Duration;

use tokio::time::timeout;

use super::checker::Checker;
use crate::{
    call::backend::{Backend, Finding},
    upstream::net,
};

/// Its capacity is worth more than the rest of the prefixes.
const LONGEST: Duration = Duration::from_secs(15);

pub async fn prime(checker: &Checker) {
    let Backend { endpoint, credential, tls, .. } = &*checker.backend;
    let all = async {
        for primer in checker.pool.primers(checker.backend.id) {
            let request = net::post(endpoint, &primer.path, credential.as_ref(), primer.body.clone());
            match net::fetch(&*checker.network, endpoint, tls.as_ref(), request).await.map(|response| response.status())
            {
                Ok(status) if status.is_success() => checker.tell(Finding::Primed(primer)),
                Ok(status) => {
                    tracing::warn!(backend = checker.backend.url, %status, "a prefix for warming was refused");
                }
                Err(_) => return,
            }
        }
    };
    drop(timeout(LONGEST, all).await);
}
