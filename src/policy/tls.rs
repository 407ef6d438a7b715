//! Makes rustls's configurations from PEM, and puts its errors in an operator's words.

use std::sync::{Arc, LazyLock};

use rustls::{
    AlertDescription, CertificateError, ClientConfig, Error, RootCertStore, ServerConfig,
    client::verify_server_cert_signed_by_trust_anchor,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
    server::{ParsedCertificate, WebPkiClientVerifier},
};

pub type Chain = Vec<CertificateDer<'static>>;
pub type Identity = (Chain, PrivateKeyDer<'static>);

/// It is always passed explicitly, since rustls's plain builders panic in a program that has two.
#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but builds in seconds and adds little to the binary"
)]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

pub fn chain(pem: &str) -> Result<Chain, String> {
    let chain = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Chain, _>>().ok();
    chain.filter(|chain| !chain.is_empty()).ok_or_else(|| "it holds no certificate in PEM".to_owned())
}

pub fn key(pem: &str) -> Result<PrivateKeyDer<'static>, String> {
    PrivateKeyDer::from_pem_slice(pem.as_bytes())
        .map_err(|_| "it holds no private key in PEM, or only an encrypted one".to_owned())
}

/// With `client_ca`, every caller must have a certificate from it.
pub fn server((chain, key): Identity, client_ca: Option<Chain>) -> Result<Arc<ServerConfig>, String> {
    let builder = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| explain(&error))?;
    let builder = match client_ca {
        Some(ca) => {
            let verifier = WebPkiClientVerifier::builder_with_provider(roots(ca), provider()).build();
            builder.with_client_cert_verifier(verifier.map_err(|error| error.to_string())?)
        }
        None => builder.with_no_client_auth(),
    };
    let mut config = builder.with_single_cert(chain, key).map_err(|error| explain(&error))?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(Arc::new(config))
}

/// With no `ca`, it trusts the system's roots.
pub fn client(ca: Option<Chain>, identity: Option<Identity>) -> Result<Arc<ClientConfig>, String> {
    static SYSTEM: LazyLock<Arc<RootCertStore>> =
        LazyLock::new(|| roots(rustls_native_certs::load_native_certs().certs));
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| explain(&error))?;
    let builder = builder.with_root_certificates(ca.map_or_else(|| SYSTEM.clone(), roots));
    Ok(Arc::new(match identity {
        Some((chain, key)) => builder.with_client_auth_cert(chain, key).map_err(|error| explain(&error))?,
        None => builder.with_no_client_auth(),
    }))
}

fn roots(certificates: Chain) -> Arc<RootCertStore> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(certificates);
    Arc::new(store)
}

/// Whether a certificate of our own can be used at all.
pub fn check(certificate: &CertificateDer<'_>) -> Result<(), String> {
    ParsedCertificate::try_from(certificate).map(drop).map_err(|error| match error.to_string() {
        said if said.contains("UnsupportedCertVersion") => {
            "it is not an X.509 v3 certificate; issue it with a subjectAltName".to_owned()
        }
        said => format!("it is malformed: {said}"),
    })
}

/// What is wrong with the dates of a certificate of our own, which only its peers would otherwise find out.
pub fn staleness(certificate: &CertificateDer<'_>) -> Option<String> {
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
        Err(Error::InvalidCertificate(error)) => dates(&error),
        _ => None,
    }
}

fn dates(error: &CertificateError) -> Option<String> {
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

pub fn explain(error: &Error) -> String {
    use AlertDescription as Alert;
    let why = match error {
        Error::InvalidCertificate(error) => match (dates(error), error) {
            (Some(dates), _) => return format!("TLS: the peer's certificate {dates}"),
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
        Error::General(said) if said.contains("private key") => {
            "the key must be RSA of 2,048 to 4,096 bits, P-256, P-384 or Ed25519"
        }
        Error::InvalidMessage(_) => "the peer does not speak TLS on this port",
        Error::InconsistentKeys(_) => {
            return "the key does not belong to the certificate, which must be the first in its file".to_owned();
        }
        _ => return format!("TLS: {error}"),
    };
    format!("TLS: {why}")
}
