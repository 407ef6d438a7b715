//! The `tls` sections, and the reading of their files. A change to one of those reloads the policy.

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{ClientConfig, ServerConfig, pki_types::ServerName};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{expand::OnMissing, files::WatchedFiles};
use crate::policy::{
    tls,
    tls::{Chain, Identity},
};

/// TLS for callers.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ServerTls {
    /// The file of the certificate and its chain, in PEM.
    cert: PathBuf,
    /// The file of its key.
    key: PathBuf,
    /// With this file of authorities, every caller needs a certificate from one of them.
    client_ca: Option<PathBuf>,
    #[serde(skip)]
    pub config: Loaded<ServerConfig>,
}

/// TLS to a server.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct ClientTls {
    /// The file of authorities to trust, in PEM, in place of the system's.
    pub ca: Option<PathBuf>,
    /// The file of a client certificate and its chain.
    pub cert: Option<PathBuf>,
    /// The file of its key.
    pub key: Option<PathBuf>,
    /// The name that the server's certificate must have, in place of its host.
    pub server_name: Option<String>,
    #[serde(skip)]
    pub config: Loaded<ClientConfig>,
    /// A digest of the authorities, the client certificate and the server name. Two sections with the same one make
    /// interchangeable connections.
    #[serde(skip)]
    pub fingerprint: [u8; 32],
}

/// `None` until its files have been read.
pub struct Loaded<T>(pub Option<Arc<T>>);

impl<T> Default for Loaded<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T> Clone for Loaded<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> fmt::Debug for Loaded<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

/// The key of a section that is at fault, and why.
pub type Flaw = (&'static str, String);

pub struct Keyring<'a> {
    pub folder: &'a Path,
    pub missing: OnMissing,
    pub files: &'a mut WatchedFiles,
    pub warnings: Vec<String>,
}

impl Keyring<'_> {
    pub fn server(&mut self, section: &mut ServerTls) -> Result<(), Flaw> {
        if self.may_skip([Some(&section.cert), Some(&section.key), section.client_ca.as_ref()]) {
            return Ok(());
        }
        let (identity, ca) =
            (self.identity(&section.cert, &section.key)?, self.authorities("client_ca", section.client_ca.as_deref())?);
        section.config.0 = Some(tls::server(identity, ca).map_err(|problem| ("key", problem))?);
        Ok(())
    }

    pub fn client(&mut self, section: &mut ClientTls) -> Result<(), Flaw> {
        if let Some(name) = section.server_name.as_deref().filter(|name| ServerName::try_from(*name).is_err()) {
            return Err((
                "server_name",
                format!("`{:.64}` is not a host's name or address", name.escape_debug().to_string()),
            ));
        }
        let pair = match (&section.cert, &section.key) {
            (Some(_), None) => return Err(("cert", "needs `key` too".to_owned())),
            (None, Some(_)) => return Err(("key", "needs `cert` too".to_owned())),
            (cert, key) => cert.as_ref().zip(key.as_ref()),
        };
        if self.may_skip([section.ca.as_ref(), section.cert.as_ref(), section.key.as_ref()]) {
            return Ok(());
        }
        let (identity, ca) = (
            pair.map(|(cert, key)| self.identity(cert, key)).transpose()?,
            self.authorities("ca", section.ca.as_deref())?,
        );
        section.fingerprint = fingerprint(ca.as_ref(), identity.as_ref(), section.server_name.as_deref());
        section.config.0 = Some(tls::client(ca, identity).map_err(|problem| ("key", problem))?);
        Ok(())
    }

    fn may_skip(&self, paths: [Option<&PathBuf>; 3]) -> bool {
        self.missing == OnMissing::Accept
            && paths.into_iter().flatten().any(|path| !is_contents(path) && !self.folder.join(path).exists())
    }

    fn identity(&mut self, cert: &Path, key: &Path) -> Result<Identity, Flaw> {
        let chain = self.read("cert", cert, tls::chain)?;
        tls::check(&chain[0]).map_err(|problem| ("cert", format!("cannot use {}: {problem}", cert.display())))?;
        self.warnings.extend(
            tls::staleness(&chain[0]).map(|problem| format!("the certificate in {} {problem}", cert.display())),
        );
        Ok((chain, self.read("key", key, tls::key)?))
    }

    fn authorities(&mut self, name: &'static str, path: Option<&Path>) -> Result<Option<Chain>, Flaw> {
        path.map(|path| self.read(name, path, tls::chain)).transpose()
    }

    fn read<T>(&mut self, name: &'static str, path: &Path, parse: fn(&str) -> Result<T, String>) -> Result<T, Flaw> {
        if is_contents(path) {
            return Err((name, "takes the path of a file, and not what is in one".to_owned()));
        }
        let path = self.folder.join(path);
        self.files
            .read(&path)
            .map_err(
                |problem| {
                    if problem.contains("UTF-") { "it is not text; convert it to PEM".to_owned() } else { problem }
                },
            )
            .and_then(|text| parse(&text))
            .map_err(|problem| (name, format!("cannot use {}: {problem}", path.display())))
    }
}

fn fingerprint(ca: Option<&Chain>, identity: Option<&Identity>, server_name: Option<&str>) -> [u8; 32] {
    let mut digest = blake3::Hasher::new();
    for chain in [ca, identity.map(|(chain, _)| chain)] {
        let certificates = chain.map_or(&[][..], Vec::as_slice);
        digest.update(&certificates.len().to_le_bytes());
        for certificate in certificates {
            digest.update(blake3::hash(certificate).as_bytes());
        }
    }
    digest.update(server_name.unwrap_or_default().as_bytes()).finalize().into()
}

/// Then it may be a private key, which no message may repeat.
fn is_contents(path: &Path) -> bool {
    let text = path.to_string_lossy();
    text.contains('\n') || text.contains("-----") || text.len() > 255 || text.starts_with("LS0tLS")
}

impl ClientTls {
    /// Reads the files of a section that is no part of a policy.
    pub fn loaded(mut self) -> Result<Self, String> {
        let mut keyring = Keyring {
            folder: Path::new(""),
            missing: OnMissing::Reject,
            files: &mut WatchedFiles::default(),
            warnings: Vec::new(),
        };
        keyring.client(&mut self).map_err(|(name, problem)| format!("{name}: {problem}"))?;
        Ok(self)
    }
}
