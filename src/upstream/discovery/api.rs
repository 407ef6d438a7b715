//! The two requests that discovery makes of the Kubernetes API.

use std::{io, time::Duration};

use bytes::{Bytes, BytesMut};
use http::{Request, StatusCode};
use tokio::time::{Instant, timeout, timeout_at};

use super::kubeconfig::Access;
use crate::{
    policy::KubernetesService,
    protocol::{envelope, http1::EncodedRequest},
    upstream::{
        net,
        net::{Connection, Network},
    },
};

const PATIENCE: Duration = Duration::from_secs(5);
/// The server is asked to end a watch within this, so one that lasts longer has lost its connection unawares.
const WATCH_SECONDS: std::ops::Range<u64> = 40..80;
const MAX_EVENT: usize = 8 << 20;

pub struct Api {
    access: Access,
    namespace: String,
    path: String,
}

impl Api {
    /// Reads the credentials afresh, since tokens are rotated.
    pub fn find(service: &KubernetesService) -> Result<Self, String> {
        let access = Access::find()?;
        let namespace = service.namespace.as_ref().map_or_else(|| access.namespace.clone(), ToString::to_string);
        let selector = format!("labelSelector=kubernetes.io%2Fservice-name%3D{}", service.name);
        Ok(Self {
            path: format!("/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices?{selector}"),
            access,
            namespace,
        })
    }

    pub async fn list(&self, network: &dyn Network) -> Result<Bytes, String> {
        let Access { server, tls, .. } = &self.access;
        let response = self.within(net::fetch(network, server, Some(tls), self.get(""))).await?;
        self.check(response.status(), "list", response.body())?;
        Ok(response.into_body())
    }

    pub async fn watch(&self, network: &dyn Network, version: &str) -> Result<Events, String> {
        let (Access { server, tls, .. }, seconds) = (&self.access, fastrand::u64(WATCH_SECONDS));
        let version: String = form_urlencoded::byte_serialize(version.as_bytes()).collect();
        let request = self.get(&format!("&watch=1&resourceVersion={version}&timeoutSeconds={seconds}"));
        let opened = self.within(async {
            let mut connection = Connection::open(network, server, Some(tls)).await?;
            let head = connection.send(EncodedRequest::to(server.authority(), &request)).await?;
            Ok((connection, head))
        });
        let (connection, head) = opened.await?;
        self.check(head.status, "watch", &[])?;
        let deadline = Instant::now() + Duration::from_secs(seconds) + PATIENCE;
        Ok(Events { connection, unread: BytesMut::new(), deadline })
    }

    fn get(&self, more: &str) -> Request<Bytes> {
        net::get(&self.access.server, &format!("{}{more}", self.path), self.access.token.as_ref())
    }

    async fn within<T>(&self, exchange: impl Future<Output = io::Result<T>>) -> Result<T, String> {
        let result = timeout(PATIENCE, exchange).await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
        result.map_err(|error| {
            format!("cannot reach the API server at {}: {}", self.access.server, net::root_cause(&error))
        })
    }

    fn check(&self, status: StatusCode, verb: &str, body: &[u8]) -> Result<(), String> {
        let said = envelope::error_message(body).map(|message| format!(": {message:.500}")).unwrap_or_default();
        match status {
            StatusCode::OK => Ok(()),
            StatusCode::FORBIDDEN => Err(format!(
                "forbidden: the service account lacks the permission to {verb} `endpointslices` in namespace `{}`; bind it to a Role with `list` and `watch`{said}",
                self.namespace
            )),
            StatusCode::UNAUTHORIZED => Err("the API server does not accept the service account's token".to_owned()),
            _ => Err(format!("the API server answered {status}{said}")),
        }
    }
}

/// A watch, which is a line of JSON for each change.
pub struct Events {
    connection: Connection,
    unread: BytesMut,
    deadline: Instant,
}

impl Events {
    /// `None` when it has ended, however it did. The next list shows whether the server is away.
    pub async fn next(&mut self) -> Result<Option<BytesMut>, String> {
        loop {
            if let Some(end) = memchr::memchr(b'\n', &self.unread) {
                return Ok(Some(self.unread.split_to(end + 1)));
            }
            let data = timeout_at(self.deadline, self.connection.data()).await;
            let Ok(Ok(Some(data))) = data else { return Ok(None) };
            self.unread.extend_from_slice(&data);
            if self.unread.len() > MAX_EVENT {
                return Err("the API server sent an event larger than 8 MiB".to_owned());
            }
        }
    }
}
