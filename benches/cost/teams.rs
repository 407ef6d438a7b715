//! A gateway with all that is needed to charge teams: tokens, prices, limits on cost, and a data folder.

use std::{net::SocketAddr, path::Path};

use serde_json::json;

use crate::{
    contender::{Contender, Extras, program},
    rig::{Result, Server},
    signing::SigningKey,
};

pub const COUNT: usize = 1000;

/// Each token has the claims of a Kubernetes `ServiceAccount`'s, and is as long as one.
pub async fn contender(backend: SocketAddr, folder: &Path) -> Result<Contender> {
    let (key, jwks) = (SigningKey::new("bench"), folder.join("keys.json"));
    std::fs::write(&jwks, json!({"keys": [key.jwk()]}).to_string())?;
    let token = |team: usize| {
        let subject = format!("system:serviceaccount:t{team}:app");
        let expires = jsonwebtoken::get_current_timestamp() + 3600;
        key.sign(&json!({"iss": "bench", "aud": "sluicegate", "sub": subject, "exp": expires, "kubernetes.io": "x".repeat(600)}))
    };
    let limits = json!({"requests": "10M/s", "tokens": "1000M/s", "cost": ["1M/day", "9M/month"]});
    let tenant =
        |team| (format!("t{team}"), json!({"subjects": format!("system:serviceaccount:t{team}:*"), "limits": limits}));
    let sections = [
        format!("jwt: {}", json!({"issuer": "bench", "audience": "sluicegate", "jwks": jwks})),
        "prices: {'*': {input: 0.6, cached_input: 0.06, output: 2.4}}".to_owned(),
        format!("tenants: {}", serde_json::Value::Object((0..COUNT).map(tenant).collect())),
    ];
    let base =
        Extras::default().policy(backend).replacen("server: {", &format!("server: {{data_dir: {}, ", json!(folder)), 1);
    let server = Server::gateway_of(&program(), &format!("{base}\n{}", sections.join("\n")))?;
    Contender::ready("tokens and prices", server, (0..COUNT).map(token).collect()).await
}
