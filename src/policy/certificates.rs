//! The `tls` sections, and the loading of their certificates and keys. A change to one of those files reloads the
//! policy.

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::pki_types::ServerName;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{expand::OnMissing, files::WatchedFiles};
use crate::policy::{
    tls,
    tls::{CertChain, TlsIdentity},
};

/// TLS on the gateway's listener.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ServerTls {
    /// The PEM file of the certificate and its chain.
    cert: PathBuf,
    /// The PEM file of the private key.
    key: PathBuf,
    /// A PEM file of certificate authorities. If set, every caller needs a client certificate from one of them.
    pub(super) client_ca: Option<PathBuf>,
    #[serde(skip)]
    pub config: LoadedConfig<rustls::ServerConfig>,
}

/// TLS for outgoing connections.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct ClientTls {
    /// A PEM file of certificate authorities to trust instead of the system's.
    pub ca: Option<PathBuf>,
    /// The PEM file of a client certificate and its chain.
    pub cert: Option<PathBuf>,
    /// The PEM file of the client certificate's private key.
    pub key: Option<PathBuf>,
    /// The name to verify in the server's certificate, instead of its host.
    pub server_name: Option<String>,
    #[serde(skip)]
    pub config: LoadedConfig<rustls::ClientConfig>,
    /// A digest of the authorities, the client certificate and the server name. Connections made under equal
    /// fingerprints are interchangeable.
    #[serde(skip)]
    pub fingerprint: [u8; 32],
}

/// A rustls configuration, or `None` until the section's files have been read.
pub struct LoadedConfig<T>(pub Option<Arc<T>>);

impl<T> Default for LoadedConfig<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T> Clone for LoadedConfig<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> fmt::Debug for LoadedConfig<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

/// The key at fault within a `tls` section, and the error message.
pub type TlsError = (&'static str, String);

/// Reads the files that `tls` sections name, and builds their rustls configurations.
pub struct TlsLoader<'a> {
    pub folder: &'a Path,
    pub missing: OnMissing,
    pub files: &'a mut WatchedFiles,
    /// Certificates that have expired or are not yet valid.
    pub warnings: Vec<String>,
}

impl TlsLoader<'_> {
    pub fn load_server(&mut self, section: &mut ServerTls) -> Result<(), TlsError> {
        if self.is_absent_and_optional([Some(&section.cert), Some(&section.key), section.client_ca.as_ref()]) {
            return Ok(());
        }
        let (identity, ca) = (
            self.read_identity(&section.cert, &section.key)?,
            self.read_authorities("client_ca", section.client_ca.as_deref())?,
        );
        section.config.0 = Some(tls::server_config(identity, ca).map_err(|problem| ("key", problem))?);
        Ok(())
    }

    pub fn load_client(&mut self, section: &mut ClientTls) -> Result<(), TlsError> {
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
        if self.is_absent_and_optional([section.ca.as_ref(), section.cert.as_ref(), section.key.as_ref()]) {
            return Ok(());
        }
        let (identity, ca) = (
            pair.map(|(cert, key)| self.read_identity(cert, key)).transpose()?,
            self.read_authorities("ca", section.ca.as_deref())?,
        );
        section.fingerprint = fingerprint(ca.as_ref(), identity.as_ref(), section.server_name.as_deref());
        section.config.0 = Some(tls::client_config(ca, identity).map_err(|problem| ("key", problem))?);
        Ok(())
    }

    /// Whether one of the files does not exist, and `check --no-env` allows that.
    fn is_absent_and_optional(&self, paths: [Option<&PathBuf>; 3]) -> bool {
        self.missing == OnMissing::Accept
            && paths.into_iter().flatten().any(|path| !looks_like_pem(path) && !self.folder.join(path).exists())
    }

    fn read_identity(&mut self, cert: &Path, key: &Path) -> Result<TlsIdentity, TlsError> {
        let chain = self.read("cert", cert, tls::parse_chain)?;
        tls::check_certificate(&chain[0])
            .map_err(|problem| ("cert", format!("cannot use {}: {problem}", cert.display())))?;
        self.warnings.extend(
            tls::validity_problem(&chain[0]).map(|problem| format!("the certificate in {} {problem}", cert.display())),
        );
        Ok((chain, self.read("key", key, tls::parse_key)?))
    }

    fn read_authorities(&mut self, name: &'static str, path: Option<&Path>) -> Result<Option<CertChain>, TlsError> {
        path.map(|path| self.read(name, path, tls::parse_chain)).transpose()
    }

    fn read<T>(
        &mut self,
        name: &'static str,
        path: &Path,
        parse: fn(&str) -> Result<T, String>,
    ) -> Result<T, TlsError> {
        if looks_like_pem(path) {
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

fn fingerprint(ca: Option<&CertChain>, identity: Option<&TlsIdentity>, server_name: Option<&str>) -> [u8; 32] {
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

/// Whether a file's contents, plain or in base64, were given in place of its path. They may be a private key, which no
/// message may repeat.
fn looks_like_pem(path: &Path) -> bool {
    let text = path.to_string_lossy();
    text.contains('\n') || text.contains("-----") || text.len() > 255 || text.starts_with("LS0tLS")
}

impl ClientTls {
    /// Loads the files of a section that was built from flags, outside any policy.
    pub fn loaded(mut self) -> Result<Self, String> {
        let mut loader = TlsLoader {
            folder: Path::new(""),
            missing: OnMissing::Reject,
            files: &mut WatchedFiles::default(),
            warnings: Vec::new(),
        };
        loader.load_client(&mut self).map_err(|(name, problem)| format!("{name}: {problem}"))?;
        Ok(self)
    }
}
