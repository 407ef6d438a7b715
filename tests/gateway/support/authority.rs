//! Certificates, and both ends of TLS.

use std::{fs, net::SocketAddr, path::Path, sync::Arc};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use sluicegate::testing::Io;
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, client::TlsStream};

use super::*;

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    folder: TempDir,
}

/// The files of a certificate and its key.
pub struct Papers {
    pub cert: String,
    pub key: String,
}

impl Authority {
    pub fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let authority = Self { issuer, folder: TempDir::new().unwrap() };
        fs::write(authority.file(), authority.issuer.pem()).unwrap();
        authority
    }

    pub fn file(&self) -> String {
        self.path("ca.crt")
    }

    pub fn issue(&self, name: &str) -> Papers {
        self.issue_until(name, 2999)
    }

    pub fn issue_until(&self, name: &str, year: i32) -> Papers {
        let (mut params, key) = (CertificateParams::new([name.to_owned()]).unwrap(), KeyPair::generate().unwrap());
        params.not_after = rcgen::date_time_ymd(year, 1, 1);
        let papers =
            Papers { cert: self.path(&format!("{name}-{year}.crt")), key: self.path(&format!("{name}-{year}.key")) };
        fs::write(&papers.cert, params.signed_by(&key, &self.issuer).unwrap().pem()).unwrap();
        fs::write(&papers.key, key.serialize_pem()).unwrap();
        papers
    }

    /// To a server named `localhost` that this authority vouches for.
    pub async fn connect(
        &self,
        address: SocketAddr,
        own: Option<&Papers>,
        protocol: &str,
    ) -> std::io::Result<TlsStream<TcpStream>> {
        let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions().unwrap();
        let builder = builder.with_root_certificates(self.roots());
        let mut config = match own.map(Papers::read) {
            Some((chain, key)) => builder.with_client_auth_cert(chain, key).unwrap(),
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![protocol.into()];
        TlsConnector::from(Arc::new(config))
            .connect("localhost".try_into().unwrap(), TcpStream::connect(address).await?)
            .await
    }

    fn roots(&self) -> Arc<RootCertStore> {
        let mut roots = RootCertStore::empty();
        roots.add(self.issuer.der().clone()).unwrap();
        Arc::new(roots)
    }

    fn path(&self, name: &str) -> String {
        self.folder.path().join(name).display().to_string()
    }
}

impl Papers {
    /// As the keys of a `tls` section.
    pub fn keys(&self) -> String {
        format!("cert: '{}', key: '{}'", self.cert, self.key)
    }

    fn read(&self) -> (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) {
        (
            vec![CertificateDer::from_pem_file(&self.cert).unwrap()],
            PrivateKeyDer::from_pem_file(Path::new(&self.key)).unwrap(),
        )
    }
}

impl Net {
    /// A mock under TLS, which with `callers` wants a certificate from that authority.
    pub fn tls_mock(&self, name: &str, papers: &Papers, callers: Option<&Authority>) -> Mock {
        let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions().unwrap();
        let verifier = callers.map_or_else(WebPkiClientVerifier::no_client_auth, |callers| {
            WebPkiClientVerifier::builder_with_provider(callers.roots(), provider()).build().unwrap()
        });
        let (chain, key) = papers.read();
        let acceptor = TlsAcceptor::from(Arc::new(
            builder.with_client_cert_verifier(verifier).with_single_cert(chain, key).unwrap(),
        ));
        let mock = Mock::new([Script::ok()]);
        let served = mock.clone();
        self.host(name, move |stream| {
            let (accepted, mock) = (acceptor.accept(stream).into_fallible(), served.clone());
            async move {
                match accepted.await {
                    Ok(stream) => mock.serve(Box::new(stream) as Box<dyn Io>).await,
                    // A pipe that is closed takes no more, where a socket would.
                    Err(_open) => sleep(secs(1)).await,
                }
            }
        });
        mock
    }
}

#[expect(deprecated, reason = "it is the gateway's own provider")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
