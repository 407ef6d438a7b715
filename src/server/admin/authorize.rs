//! Authorization of the admin port's POST routes and of `/usage`, with protection against cross-site request forgery.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use http::{HeaderName, Request, StatusCode, header, uri::Authority};

use super::AdminError;
use crate::{
    call::RequestBody,
    policy::{ApiKey, ServerConfig},
    protocol::headers,
};

const LOOPBACK_ADDRESSES: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// Requires `server.admin_token` if it is set, and otherwise a loopback peer. Cross-site requests are always refused.
pub fn check(request: &Request<RequestBody>, server: &ServerConfig) -> Result<(), AdminError> {
    let text = |name| headers::text(request.headers(), &name);
    let is_cross_site = text(HeaderName::from_static("sec-fetch-site"))
        .is_some_and(|site| !matches!(site, "same-origin" | "none"))
        || text(header::ORIGIN)
            .is_some_and(|origin| !is_same_origin(origin, text(header::HOST), server.admin_token.is_some()));
    let token = text(header::AUTHORIZATION)
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let (status, message) = match server.admin_token {
        _ if is_cross_site => (StatusCode::FORBIDDEN, "another site's page may not do this"),
        Some(expected) if token.is_some_and(|(_, token)| ApiKey::of(token.trim().as_bytes()) == expected) => {
            return Ok(());
        }
        Some(_) if token.is_some() => (StatusCode::UNAUTHORIZED, "that is not the policy's `server.admin_token`"),
        Some(_) => (
            StatusCode::UNAUTHORIZED,
            "this needs the policy's `server.admin_token`, as `Authorization: Bearer` or a command's --token",
        ),
        // A service mesh delivers other Pods' requests from elsewhere on loopback, such as 127.0.0.6.
        None if LOOPBACK_ADDRESSES.contains(&request.body().peer().address.to_canonical()) => return Ok(()),
        None => (
            StatusCode::FORBIDDEN,
            "only a caller on loopback (127.0.0.1 or ::1) may do this, unless the policy has `server.admin_token`",
        ),
    };
    Err((status, message.to_owned()))
}

/// Without a token, the host must be an IP address or `localhost`: with DNS rebinding, any site can point its own name at
/// loopback.
fn is_same_origin(origin: &str, host: Option<&str>, has_token: bool) -> bool {
    let is_address =
        |host: Authority| host.host() == "localhost" || host.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    origin
        .split_once("://")
        .is_some_and(|(_, authority)| Some(authority) == host && (has_token || authority.parse().is_ok_and(is_address)))
}
