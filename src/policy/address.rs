//! Network addresses in the forms that people type: listeners, subnets, backends and the OTLP collector.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    str::FromStr,
};

use http::{Uri, uri::Authority};
use ipnet::IpNet;

use super::{
    Pattern,
    text_value::{invalid, text_value},
};

/// Where to listen: `127.0.0.1:8080`, `localhost:8080`, `8080` for loopback, or `:8080` for all.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Listen(pub SocketAddr);
text_value!(Listen, "an address to listen on", "127.0.0.1:8080", ["string", "integer"]);

impl Listen {
    pub fn loopback(port: u16) -> Self {
        Self((Ipv4Addr::LOCALHOST, port).into())
    }

    /// Whether `endpoint` points at this listener, as far as can be told without a DNS lookup.
    pub fn is_reached_at(self, endpoint: &Endpoint) -> bool {
        let host =
            if endpoint.host() == "localhost" { Ok(Ipv4Addr::LOCALHOST.into()) } else { endpoint.host().parse() };
        let is_ours = |host: IpAddr| {
            host == self.0.ip() || self.0.ip().is_unspecified() && (host.is_loopback() || host.is_unspecified())
        };
        endpoint.port() == self.0.port() && host.is_ok_and(is_ours)
    }
}

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let address = match text.rsplit_once(':') {
            None => format!("127.0.0.1:{text}"),
            Some(("", port)) => format!("0.0.0.0:{port}"),
            Some((host, port)) if host.eq_ignore_ascii_case("localhost") => format!("127.0.0.1:{port}"),
            Some(_) => text.to_owned(),
        };
        address.parse().map(Self).map_err(|_| invalid::<Self>(text))
    }
}

/// A CIDR range, or a single IP address.
#[derive(Debug, Clone, Copy)]
pub struct Subnet(pub IpNet);
text_value!(Subnet, "an IP address or a range", "10.0.0.0/8", "string");

impl FromStr for Subnet {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let single = || text.parse::<IpAddr>().map(IpNet::from);
        text.parse().or_else(|_| single()).map(Self).map_err(|_| invalid::<Self>(text))
    }
}

/// An HTTP server's base URL: scheme, authority and path prefix.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Endpoint {
    is_tls: bool,
    authority: Authority,
    /// The path prefix. Either empty, or with a leading slash and no trailing one.
    base: String,
}
text_value!(Endpoint, "a server's address", "http://127.0.0.1:8000", "string");

impl Endpoint {
    pub fn at(address: SocketAddr, is_tls: bool) -> Option<Self> {
        Some(Self { is_tls, authority: address.to_string().parse().ok()?, base: String::new() })
    }

    /// This endpoint with its host replaced by an `address` that the host resolved to.
    pub fn resolved(&self, address: SocketAddr, is_tls: bool) -> Option<Self> {
        Some(Self { base: self.base.clone(), ..Self::at(address, is_tls || self.is_tls)? })
    }

    pub fn is_tls(&self) -> bool {
        self.is_tls
    }

    pub fn authority(&self) -> &str {
        self.authority.as_str()
    }

    pub fn host(&self) -> &str {
        self.authority.host().trim_matches(['[', ']'])
    }

    pub fn port(&self) -> u16 {
        self.authority.port_u16().unwrap_or(if self.is_tls { 443 } else { 80 })
    }

    /// Whether the two have the same host and port.
    pub fn is_same_server(&self, other: &Self) -> bool {
        self.host() == other.host() && self.port() == other.port()
    }

    pub fn base(&self) -> &str {
        &self.base
    }

    fn parse(text: &str) -> Result<Self, String> {
        // Checked first, so that no message repeats a password.
        if text.contains('@') {
            return Err("an address may not hold a user name or password".to_owned());
        }
        let (is_tls, rest) = match text.split_once("://") {
            None => (false, text),
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => (false, rest),
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("https") => (true, rest),
            Some((scheme, _)) => {
                return Err(format!("`{}://` is not supported; use `http://` or `https://`", scheme.escape_debug()));
            }
        };
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let has_valid_port = |authority: &Authority| {
            authority.as_str() == authority.host() || authority.port_u16().is_some_and(|port| port > 0)
        };
        let is_name = |host: &str| !host.contains([',', ';']) && !host.bytes().all(|byte| byte.is_ascii_digit());
        format!("http://{}{path}", authority.to_lowercase())
            .parse::<Uri>()
            .ok()
            .filter(|_| !rest.contains(['?', '#']))
            .and_then(|uri| uri.into_parts().authority)
            .filter(|authority| is_name(authority.host()) && has_valid_port(authority))
            .map(|authority| Self { is_tls, authority, base: path.trim_end_matches('/').to_owned() })
            .ok_or_else(|| invalid::<Self>(text))
    }
}

impl FromStr for Endpoint {
    type Err = String;

    /// Accepts an SDK's base URL too, whose `/v1` is already part of every route.
    fn from_str(text: &str) -> Result<Self, String> {
        let mut endpoint = Self::parse(text)?;
        if let Some(base) = ["/v1", "/v1/embeddings"].iter().find_map(|route| endpoint.base.strip_suffix(route)) {
            endpoint.base.truncate(base.trim_end_matches('/').len());
        } else if endpoint.base.ends_with("/completions") {
            return Err(format!("`{text}` is one route; give the server's address, without `/v1/…`"));
        }
        Ok(endpoint)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}{}", if self.is_tls { "https" } else { "http" }, self.authority, self.base)
    }
}

/// A hosted API's base URL, whose path is kept as it is written.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BaseUrl(pub Endpoint);
text_value!(BaseUrl, "a base URL", "https://api.openai.com/v1", "string");

impl FromStr for BaseUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // Neither message repeats the text, whose query may hold a key.
        if text.contains('?') {
            return Err("may not have a query; put its parameters under `query`".to_owned());
        }
        if !text.contains("://") {
            return Err("needs its scheme, as in `https://api.openai.com/v1`".to_owned());
        }
        let url = Endpoint::parse(text)?;
        if ["/completions", "/responses", "/messages", "/embeddings"].iter().any(|route| url.base.ends_with(route)) {
            return Err(format!("`{text}` is one route; give the base URL that an SDK takes"));
        }
        Ok(Self(url))
    }
}

/// The address of an OpenTelemetry collector.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Collector(pub Endpoint);

text_value!(Collector, "an OTLP collector's address", "http://jaeger:4318", "string");

impl Collector {
    /// Whether it has the port that is registered for OTLP over gRPC.
    pub fn has_grpc_port(&self) -> bool {
        self.0.port() == 4317
    }
}

impl FromStr for Collector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Endpoint::parse(text).map(Self)
    }
}

/// A web page's origin, as a browser sends it, in which `*` stands for any run of characters.
#[derive(Debug, Clone)]
pub struct Origin(pub Pattern);

text_value!(Origin, "an origin, or \"*\"", "https://chat.example.com", "string");

impl FromStr for Origin {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let origin = text.trim().trim_end_matches('/').to_lowercase();
        // A browser leaves out a default port.
        let origin = match origin.split_once("://") {
            None if origin == "*" => &origin,
            _ if origin.contains(',') => {
                return Err("write several origins as a list: [https://a.example, https://b.example]".to_owned());
            }
            _ if !origin.is_ascii() => return Err("a browser sends a host in punycode; write it as `xn--…`".to_owned()),
            _ if origin.contains(['^', '$', '\\', '(']) => {
                return Err("this is no regular expression; `*` is the only wildcard".to_owned());
            }
            Some((_, host)) if host.contains(['/', '?', '#', '@', ' ']) => {
                return Err(format!(
                    "`{}` is more than an origin; give only its scheme, host and port",
                    text.escape_debug()
                ));
            }
            Some(("https", _)) => origin.trim_end_matches(":443"),
            Some(("http", _)) => origin.trim_end_matches(":80"),
            Some(_) => &origin,
            None => return Err(invalid::<Self>(text)),
        };
        origin.parse().map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_backend_are_equal() {
        for text in ["gpu:8000", "http://gpu:8000/", "HTTP://GPU:8000/v1", "http://gpu:8000/v1/", "gpu:8000//v1"] {
            assert_eq!(text.parse::<Endpoint>().unwrap().to_string(), "http://gpu:8000");
        }
        let nested: Endpoint = "[::1]:8000/llama/v1".parse().unwrap();
        assert_eq!((nested.host(), nested.port(), nested.base()), ("::1", 8000, "/llama"));
    }

    #[test]
    fn impossible_backends_are_refused() {
        for text in [
            "",
            "8000",
            ":8000",
            "gpu:",
            "gpu:99999",
            "gpu:http",
            "a:1,b:2",
            "ftp://gpu",
            "gpu:1/?x",
            "gpu:1/v1/chat/completions",
        ] {
            assert!(text.parse::<Endpoint>().is_err(), "{text}");
        }
        assert!(!"http://me:secret@gpu".parse::<Endpoint>().unwrap_err().contains("secret"));
    }
}
