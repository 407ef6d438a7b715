//! The Kubernetes API server's address and credentials: from the file that `KUBECONFIG` names if it is set, and
//! otherwise from the Pod's service account (in-cluster configuration).

use std::{
    env,
    path::{Path, PathBuf},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::HeaderValue;

use crate::policy::{
    ClientTls, Credential, Endpoint, read_text, tls, yaml,
    yaml::{YamlNode, YamlValue},
};

const SERVICE_ACCOUNT_FOLDER: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const MAX_FILE_MIB: usize = 4;

pub struct ApiAccess {
    pub server: Endpoint,
    pub tls: ClientTls,
    pub token: Option<HeaderValue>,
    /// The gateway's own namespace, which is the default for a Service.
    pub namespace: String,
}

impl ApiAccess {
    pub fn load() -> Result<Self, String> {
        let named =
            env::var_os("KUBECONFIG").and_then(|paths| env::split_paths(&paths).find(|path| path != Path::new("")));
        named.map_or_else(Self::in_cluster, |path| {
            Self::from_kubeconfig(&path).map_err(|problem| format!("KUBECONFIG: {problem}"))
        })
    }

    fn in_cluster() -> Result<Self, String> {
        let host = env::var("KUBERNETES_SERVICE_HOST")
            .map_err(|_| "this is not a Pod (`KUBERNETES_SERVICE_HOST` is unset), and `KUBECONFIG` is unset too")?;
        let host = if host.contains(':') { format!("[{host}]") } else { host };
        let port = env::var("KUBERNETES_SERVICE_PORT").unwrap_or_else(|_| "443".to_owned());
        let file = |name| {
            read(&Path::new(SERVICE_ACCOUNT_FOLDER).join(name))
                .map_err(|problem| format!("{problem}; is the service account's token mounted?"))
        };
        Self::new(
            &format!("https://{host}:{port}"),
            [Some(file("ca.crt")?), None, None],
            Some(&file("token")?),
            &file("namespace")?,
        )
    }

    fn from_kubeconfig(path: &Path) -> Result<Self, String> {
        let root = yaml::parse(&read(path)?).map_err(|error| error.to_string())?;
        let entry = |kind: &str, name: Option<&str>| {
            let YamlValue::List(entries) = &root.get(&[&format!("{kind}s")])?.value else { return None };
            entries.iter().find(|entry| text(entry, "name") == name)?.get(&[kind])
        };
        let context = entry("context", text(&root, "current-context")).ok_or("it has no current context")?;
        let cluster = entry("cluster", text(context, "cluster")).ok_or("its context names no cluster")?;
        let user = entry("user", text(context, "user")).ok_or("its context names no user")?;
        if user.get(&["exec"]).is_some() {
            return Err("its user runs a program; only a token or a client certificate will do".to_owned());
        }
        let file = |node, key: &str| {
            text(node, key).map(|name| read(&path.parent().map(PathBuf::from).unwrap_or_default().join(name)))
        };
        let pem = |node, key: &str| {
            let decoded = |data| String::from_utf8(BASE64_STANDARD.decode(data).ok()?).ok();
            let inline = text(node, &format!("{key}-data"))
                .map(|data| decoded(data).ok_or(format!("`{key}-data` is not PEM in base64")));
            inline.or_else(|| file(node, key)).transpose()
        };
        let pems = [pem(cluster, "certificate-authority")?, pem(user, "client-certificate")?, pem(user, "client-key")?];
        let token = file(user, "tokenFile").transpose()?;
        let server = text(cluster, "server").ok_or("its cluster has no server")?;
        Self::new(
            server,
            pems,
            token.as_deref().or(text(user, "token")),
            text(context, "namespace").unwrap_or("default"),
        )
    }

    fn new(
        server: &str,
        [ca, cert, key]: [Option<String>; 3],
        token: Option<&str>,
        namespace: &str,
    ) -> Result<Self, String> {
        let identity = cert
            .zip(key)
            .map(|(cert, key)| Ok::<_, String>((tls::parse_chain(&cert)?, tls::parse_key(&key)?)))
            .transpose()?;
        let mut trust = ClientTls::default();
        trust.config.0 = Some(tls::client_config(ca.as_deref().map(tls::parse_chain).transpose()?, identity)?);
        let token = token.map(|token| token.parse().map(|Credential(value)| value)).transpose();
        let token = token.map_err(|_| "the token holds a control character")?;
        Ok(Self { server: server.parse()?, tls: trust, token, namespace: namespace.trim().to_owned() })
    }
}

fn read(path: &Path) -> Result<String, String> {
    read_text(path, MAX_FILE_MIB).map_err(|problem| format!("cannot read {}: {problem}", path.display()))
}

fn text<'a>(node: &'a YamlNode, key: &str) -> Option<&'a str> {
    if let YamlValue::Text(text) = &node.get(&[key])?.value { Some(text) } else { None }
}
