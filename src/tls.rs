//! What all uses of TLS share.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;

/// It is always passed explicitly, since rustls's plain builders panic in a program that has two.
#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but builds in seconds and adds little to the binary"
)]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
