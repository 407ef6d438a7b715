//! `sluicegate drain`: starts a drain through the admin port, and waits for it to finish.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use http::Method;

use super::CommandResult;
use crate::{
    policy::{Credential, Endpoint, Listen},
    upstream::{net, net::Tcp},
};

#[derive(clap::Args)]
pub struct DrainArgs {
    /// The gateway's admin port
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8081")]
    admin: Listen,
    /// The policy's `server.admin_token`, if it has one
    #[arg(long, env = "SLUICEGATE_ADMIN_TOKEN", hide_env_values = true)]
    token: Option<String>,
}

pub async fn run(args: DrainArgs) -> CommandResult {
    let host: IpAddr = match args.admin.0.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        host => host,
    };
    let admin = Endpoint::at(SocketAddr::new(host, args.admin.0.port()), false).ok_or("--admin is not an address")?;
    if args.token.as_ref().is_some_and(|token| token.starts_with("sha256:")) {
        return Err("--token must be the admin token itself, not its digest".into());
    }
    let token =
        args.token.filter(|token| !token.trim().is_empty()).map(|token| token.parse().map(|Credential(value)| value));
    let token = token.transpose().map_err(|_| "the token contains a control character")?;
    for (method, path) in [(Method::POST, "/drain"), (Method::GET, "/drained")] {
        let mut request = net::get(&admin, path, token.as_ref());
        *request.method_mut() = method;
        let response = match net::fetch(&Tcp, &admin, None, request).await {
            Ok(response) => response,
            // The gateway finished draining and has already exited.
            Err(_) if path == "/drained" => break,
            Err(error) => {
                return Err(format!(
                    "cannot reach the admin port at {admin}: {}; set its address with --admin",
                    net::root_cause(&error)
                )
                .into());
            }
        };
        if matches!(response.status().as_u16(), 400 | 404) {
            return Err(format!("{admin} is not a gateway's admin port; set the right address with --admin").into());
        }
        if !response.status().is_success() {
            let body = String::from_utf8_lossy(response.body());
            return Err(format!("{admin}{path} answered {}: {:.200}", response.status(), body.trim()).into());
        }
    }
    Ok(())
}
