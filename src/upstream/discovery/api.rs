//! A minimal Kubernetes API client: lists and watches one Service's `EndpointSlice` objects.

use std::{io, time::Duration};

use bytes::{Bytes, BytesMut};
use http::{Request, StatusCode};
use tokio::time::{Instant, timeout, timeout_at};

use crate::{
    policy::KubernetesService,
    protocol::{envelope, http1::EncodedRequest},
    upstream::{
        kubeconfig::ApiAccess,
        net,
        net::{Connection, Network},
    },
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// The range of a watch's `timeoutSeconds`. A watch that outlasts its timeout has silently lost its connection.
const WATCH_SECONDS: std::ops::Range<u64> = 40..80;
const MAX_EVENT_BYTES: usize = 8 << 20;

pub struct KubernetesApi {
    access: ApiAccess,
    namespace: String,
    path: String,
}

impl KubernetesApi {
    /// Reads the credentials afresh, since tokens are rotated.
    pub fn load(service: &KubernetesService) -> Result<Self, String> {
        let access = ApiAccess::load()?;
        let namespace = service.namespace.as_ref().map_or_else(|| access.namespace.clone(), ToString::to_string);
        let selector = format!("labelSelector=kubernetes.io%2Fservice-name%3D{}", service.name);
        Ok(Self {
            path: format!("/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices?{selector}"),
            access,
            namespace,
        })
    }

    pub async fn list(&self, network: &dyn Network) -> Result<Bytes, String> {
        let ApiAccess { server, tls, .. } = &self.access;
        let response = self.with_timeout(net::fetch(network, server, Some(tls), self.get(""))).await?;
        self.check(response.status(), "list", response.body())?;
        Ok(response.into_body())
    }

    /// `None` if `version` is too old to watch from.
    pub async fn watch(&self, network: &dyn Network, version: &str) -> Result<Option<WatchStream>, String> {
        let (ApiAccess { server, tls, .. }, seconds) = (&self.access, fastrand::u64(WATCH_SECONDS));
        let version: String = form_urlencoded::byte_serialize(version.as_bytes()).collect();
        let request =
            self.get(&format!("&watch=1&allowWatchBookmarks=true&resourceVersion={version}&timeoutSeconds={seconds}"));
        let opened = self.with_timeout(async {
            let mut connection = Connection::open(network, server, Some(tls)).await?;
            let head = connection.send(EncodedRequest::to(server.authority(), &request)).await?;
            Ok((connection, head))
        });
        let (connection, head) = opened.await?;
        if matches!(head.status, StatusCode::GONE | StatusCode::GATEWAY_TIMEOUT) {
            return Ok(None);
        }
        self.check(head.status, "watch", &[])?;
        let deadline = Instant::now() + Duration::from_secs(seconds) + REQUEST_TIMEOUT;
        Ok(Some(WatchStream { connection, buffer: BytesMut::new(), deadline }))
    }

    fn get(&self, query: &str) -> Request<Bytes> {
        net::get(&self.access.server, &format!("{}{query}", self.path), self.access.token.as_ref())
    }

    async fn with_timeout<T>(&self, exchange: impl Future<Output = io::Result<T>>) -> Result<T, String> {
        let result = timeout(REQUEST_TIMEOUT, exchange).await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
        result.map_err(|error| {
            format!("cannot reach the API server at {}: {}", self.access.server, net::root_cause(&error))
        })
    }

    fn check(&self, status: StatusCode, verb: &str, body: &[u8]) -> Result<(), String> {
        let detail = envelope::error_message(body).map(|message| format!(": {message:.500}")).unwrap_or_default();
        match status {
            StatusCode::OK => Ok(()),
            StatusCode::FORBIDDEN => Err(format!(
                "forbidden: the service account lacks the permission to {verb} `endpointslices` in namespace `{}`; bind it to a Role with `list` and `watch`{detail}",
                self.namespace
            )),
            StatusCode::UNAUTHORIZED => Err("the API server does not accept the service account's token".to_owned()),
            _ => Err(format!("the API server answered {status}{detail}")),
        }
    }
}

/// An open watch, which sends one line of JSON for each change.
pub struct WatchStream {
    connection: Connection,
    buffer: BytesMut,
    deadline: Instant,
}

impl WatchStream {
    /// The next event, or `None` once the watch has ended for any reason. The watch that follows shows whether the
    /// server is down.
    pub async fn next(&mut self) -> Result<Option<BytesMut>, String> {
        loop {
            if let Some(end) = memchr::memchr(b'\n', &self.buffer) {
                return Ok(Some(self.buffer.split_to(end + 1)));
            }
            let data = timeout_at(self.deadline, self.connection.data()).await;
            let Ok(Ok(Some(data))) = data else { return Ok(None) };
            self.buffer.extend_from_slice(&data);
            if self.buffer.len() > MAX_EVENT_BYTES {
                return Err("the API server sent an event larger than 8 MiB".to_owned());
            }
        }
    }
}
