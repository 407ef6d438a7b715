//! Builds rustls configurations from PEM, and turns rustls's errors into messages that an operator can act on.

use std::sync::{Arc, LazyLock};

use rustls::{
    AlertDescription, CertificateError, ClientConfig, Error, RootCertStore, ServerConfig,
    client::verify_server_cert_signed_by_trust_anchor,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
    server::{ParsedCertificate, WebPkiClientVerifier},
};

pub type CertChain = Vec<CertificateDer<'static>>;
/// A certificate chain and its private key.
pub type TlsIdentity = (CertChain, PrivateKeyDer<'static>);

/// The crypto provider. It is always passed explicitly, since rustls's default builders panic in a program that links two.
#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but builds in seconds and adds little to the binary"
)]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

pub fn parse_chain(pem: &str) -> Result<CertChain, String> {
    let chain = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<CertChain, _>>().ok();
    chain.filter(|chain| !chain.is_empty()).ok_or_else(|| "it holds no certificate in PEM".to_owned())
}

pub fn parse_key(pem: &str) -> Result<PrivateKeyDer<'static>, String> {
    PrivateKeyDer::from_pem_slice(pem.as_bytes())
        .map_err(|_| "it holds no private key in PEM, or only an encrypted one".to_owned())
}

/// With `client_ca`, every caller must have a certificate from it.
pub fn server_config((chain, key): TlsIdentity, client_ca: Option<CertChain>) -> Result<Arc<ServerConfig>, String> {
    let builder = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| explain(&error))?;
    let builder = match client_ca {
        Some(ca) => {
            let verifier = WebPkiClientVerifier::builder_with_provider(root_store(ca), provider()).build();
            builder.with_client_cert_verifier(verifier.map_err(|error| error.to_string())?)
        }
        None => builder.with_no_client_auth(),
    };
    let mut config = builder.with_single_cert(chain, key).map_err(|error| explain(&error))?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(Arc::new(config))
}

/// With no `ca`, the system's root certificates are trusted.
pub fn client_config(ca: Option<CertChain>, identity: Option<TlsIdentity>) -> Result<Arc<ClientConfig>, String> {
    static SYSTEM: LazyLock<Arc<RootCertStore>> =
        LazyLock::new(|| root_store(rustls_native_certs::load_native_certs().certs));
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| explain(&error))?;
    let builder = builder.with_root_certificates(ca.map_or_else(|| SYSTEM.clone(), root_store));
    Ok(Arc::new(match identity {
        Some((chain, key)) => builder.with_client_auth_cert(chain, key).map_err(|error| explain(&error))?,
        None => builder.with_no_client_auth(),
    }))
}

fn root_store(certificates: CertChain) -> Arc<RootCertStore> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(certificates);
    Arc::new(store)
}

/// Checks that rustls can parse one of the gateway's own certificates.
pub fn check_certificate(certificate: &CertificateDer<'_>) -> Result<(), String> {
    ParsedCertificate::try_from(certificate).map(drop).map_err(|error| match error.to_string() {
        message if message.contains("UnsupportedCertVersion") => {
            "it is not an X.509 v3 certificate; issue it with a subjectAltName".to_owned()
        }
        message => format!("it is malformed: {message}"),
    })
}

/// Says if one of the gateway's own certificates has expired or is not yet valid, which otherwise only its peers would
/// notice.
pub fn validity_problem(certificate: &CertificateDer<'_>) -> Option<String> {
    let (parsed, algorithms) =
        (ParsedCertificate::try_from(certificate).ok()?, provider().signature_verification_algorithms);
    // Dates are checked before issuers, so no roots are needed.
    match verify_server_cert_signed_by_trust_anchor(
        &parsed,
        &RootCertStore::empty(),
        &[],
        UnixTime::now(),
        algorithms.all,
    ) {
        Err(Error::InvalidCertificate(error)) => describe_validity(&error),
        _ => None,
    }
}

fn describe_validity(error: &CertificateError) -> Option<String> {
    let date = |time: &UnixTime| {
        httpdate::fmt_http_date(std::time::UNIX_EPOCH + std::time::Duration::from_secs(time.as_secs().min(1 << 37)))
    };
    match error {
        CertificateError::ExpiredContext { not_after, .. } => Some(format!("expired on {}", date(not_after))),
        CertificateError::Expired => Some("has expired".to_owned()),
        CertificateError::NotValidYetContext { not_before, .. } => {
            Some(format!("is not valid until {}", date(not_before)))
        }
        _ => None,
    }
}

/// A message for a TLS error, with the policy key that fixes it where there is one.
pub fn explain(error: &Error) -> String {
    use AlertDescription as Alert;
    let reason = match error {
        Error::InvalidCertificate(error) => match (describe_validity(error), error) {
            (Some(validity), _) => return format!("TLS: the peer's certificate {validity}"),
            (_, CertificateError::UnknownIssuer | CertificateError::BadSignature) => {
                "the peer's certificate has an unknown issuer; its authority belongs in `tls.ca`, or `tls.client_ca` for a caller"
            }
            _ if error.to_string().contains("CaUsedAsEndEntity") => {
                "the peer's certificate is an authority's (CA:TRUE); it needs one of its own, signed by that"
            }
            _ => return format!("TLS: the peer's certificate is refused: {error}"),
        },
        Error::NoCertificatesPresented => "the peer sent no certificate, and one is required",
        Error::AlertReceived(Alert::CertificateRequired) => {
            "the peer requires a client certificate; set `tls.cert` and `tls.key`"
        }
        Error::AlertReceived(Alert::CertificateExpired) => "the peer says that our certificate has expired",
        Error::AlertReceived(
            Alert::UnknownCA | Alert::BadCertificate | Alert::CertificateUnknown | Alert::DecryptError,
        ) => "the peer does not trust our certificate",
        Error::AlertReceived(Alert::UnsupportedCertificate) => {
            "the peer refuses our kind of certificate; a client's needs the usage clientAuth"
        }
        Error::General(message) if message.contains("private key") => {
            "the key must be RSA of 2,048 to 4,096 bits, P-256, P-384 or Ed25519"
        }
        Error::InvalidMessage(_) => "the peer does not speak TLS on this port",
        Error::InconsistentKeys(_) => {
            return "the key does not belong to the certificate, which must be the first in its file".to_owned();
        }
        _ => return format!("TLS: {error}"),
    };
    format!("TLS: {reason}")
}
