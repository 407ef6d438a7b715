//! The flags and the client of the commands that talk to a running gateway.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use bytes::Bytes;
use http::{HeaderValue, Method};

use crate::{
    policy::{Credential, Endpoint, Listen},
    stats::printable,
    upstream::net::{self, Connection, Tcp},
};

const MAX_RESPONSE_MEBIBYTES: usize = 512;

#[derive(clap::Args)]
pub struct AdminArgs {
    /// The gateway's admin port
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8081")]
    admin: String,
    /// The policy's `server.admin_token`, if it has one
    #[arg(long, env = "SLUICEGATE_ADMIN_TOKEN", hide_env_values = true)]
    token: Option<String>,
}

pub struct AdminClient {
    endpoint: Endpoint,
    token: Option<HeaderValue>,
}

pub enum AdminFailure {
    Unreachable(String),
    Refused(String),
}

impl AdminArgs {
    pub fn client(self) -> Result<AdminClient, String> {
        let endpoint = match self.admin.parse() {
            // As `server.admin` has it, which may be a bare port or every interface.
            Ok(Listen(address)) => {
                let host: IpAddr = match address.ip() {
                    IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
                    IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
                    host => host,
                };
                Endpoint::at(SocketAddr::new(host, address.port()), false).ok_or("--admin is not an address")?
            }
            Err(_) => self.admin.parse().map_err(|problem| format!("--admin: {problem}"))?,
        };
        if self.token.as_ref().is_some_and(|token| token.starts_with("sha256:")) {
            return Err("--token must be the admin token itself, not its digest".into());
        }
        let token = self
            .token
            .filter(|token| !token.trim().is_empty())
            .map(|token| token.parse().map(|Credential(value)| value));
        Ok(AdminClient { endpoint, token: token.transpose().map_err(|_| "the token contains a control character")? })
    }
}

impl AdminClient {
    /// Returns the body of a successful response.
    pub async fn ask(&self, method: Method, path: &str) -> Result<Bytes, AdminFailure> {
        let admin = &self.endpoint;
        let mut request = net::get(admin, path, self.token.as_ref());
        *request.method_mut() = method;
        let response = async {
            Connection::open(&Tcp, admin, None).await?.fetch_up_to(MAX_RESPONSE_MEBIBYTES, admin, request).await
        };
        let response = response.await.map_err(|error| {
            let cause = net::root_cause(&error);
            AdminFailure::Unreachable(format!(
                "cannot reach the admin port at {admin}: {cause}; set its address with --admin"
            ))
        })?;
        let is_admin_port = response.headers().contains_key(http::header::CONTENT_SECURITY_POLICY);
        match response.status() {
            status if status.is_success() && is_admin_port => Ok(response.into_body()),
            status if is_admin_port => {
                let body = printable(String::from_utf8_lossy(response.body()).trim());
                Err(AdminFailure::Refused(format!("{admin} answered {status}: {body}")))
            }
            _ => Err(AdminFailure::Refused(format!(
                "{admin} is not a gateway's admin port; set the right address with --admin"
            ))),
        }
    }
}

impl From<AdminFailure> for Box<dyn std::error::Error> {
    fn from((AdminFailure::Unreachable(message) | AdminFailure::Refused(message)): AdminFailure) -> Self {
        message.into()
    }
}
