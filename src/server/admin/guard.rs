//! Who may change things through the admin port.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use http::{HeaderName, Request, StatusCode, header, uri::Authority};

use super::Refusal;
use crate::{
    call::RequestBody,
    policy::{ApiKey, ServerConfig},
    protocol::headers,
};

const OWN: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

pub fn permit(request: &Request<RequestBody>, server: &ServerConfig) -> Result<(), Refusal> {
    let text = |name| headers::text(request.headers(), &name);
    let is_foreign_page = text(HeaderName::from_static("sec-fetch-site"))
        .is_some_and(|site| !matches!(site, "same-origin" | "none"))
        || text(header::ORIGIN).is_some_and(|origin| !is_own(origin, text(header::HOST), server.admin_token.is_some()));
    let token = text(header::AUTHORIZATION)
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let (status, why) = match server.admin_token {
        _ if is_foreign_page => (StatusCode::FORBIDDEN, "another site's page may not do this"),
        Some(expected) if token.is_some_and(|(_, token)| ApiKey::of(token.trim().as_bytes()) == expected) => {
            return Ok(());
        }
        Some(_) => {
            (StatusCode::UNAUTHORIZED, "this needs `Authorization: Bearer` with the policy's `server.admin_token`")
        }
        // A service mesh delivers other Pods' requests from elsewhere on loopback, such as 127.0.0.6.
        None if OWN.contains(&request.body().peer().to_canonical()) => return Ok(()),
        None => (
            StatusCode::FORBIDDEN,
            "only a caller on loopback (127.0.0.1 or ::1) may do this, unless the policy has `server.admin_token`",
        ),
    };
    Err((status, why.to_owned()))
}

/// A site can point a name of its own at loopback, so without a token only an address counts as ours.
fn is_own(origin: &str, host: Option<&str>, has_token: bool) -> bool {
    let is_address =
        |host: Authority| host.host() == "localhost" || host.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    origin
        .split_once("://")
        .is_some_and(|(_, authority)| Some(authority) == host && (has_token || authority.parse().is_ok_and(is_address)))
}
