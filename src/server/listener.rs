//! A listening TCP socket and its accept loop.

use std::{
    io,
    net::{IpAddr, SocketAddr, TcpListener},
    time::Duration,
};

use tokio::time::sleep;

use crate::runtime::descriptors;

/// A bound socket that is not yet registered with a runtime.
pub struct Listener {
    socket: TcpListener,
    pub address: SocketAddr,
}

impl Listener {
    /// `setting` is the flag or key that the error suggests changing if the address cannot be bound.
    pub fn bind(address: SocketAddr, setting: &str) -> io::Result<Self> {
        // The standard library's backlog of 128 would drop connections in a burst.
        const BACKLOG: i32 = 4096;
        let bind = || {
            let socket = socket2::Socket::new(socket2::Domain::for_address(address), socket2::Type::STREAM, None)?;
            socket.set_reuse_address(true)?;
            socket.set_nonblocking(true)?;
            socket.bind(&address.into())?;
            socket.listen(BACKLOG)?;
            let socket = TcpListener::from(socket);
            Ok(Self { address: socket.local_addr()?, socket })
        };
        bind().map_err(|error: io::Error| {
            io::Error::new(
                error.kind(),
                format!("cannot listen on {address}: {error}; choose another address with {setting}"),
            )
        })
    }

    /// Passes each new connection and its peer's address to `serve`.
    pub async fn accept(self, mut serve: impl FnMut(tokio::net::TcpStream, IpAddr)) {
        let listener = match tokio::net::TcpListener::from_std(self.socket) {
            Ok(listener) => listener,
            Err(error) => return tracing::error!(address = %self.address, %error, "cannot accept connections"),
        };
        let mut out_of_descriptors = false;
        loop {
            match listener.accept().await {
                Ok((stream, peer)) => {
                    out_of_descriptors = false;
                    // Nagle's algorithm would delay streamed events. This fails only if the caller is already gone.
                    if stream.set_nodelay(true).is_ok() {
                        serve(stream, peer.ip().to_canonical());
                    }
                }
                Err(error) => {
                    if descriptors::are_exhausted(&error) && !std::mem::replace(&mut out_of_descriptors, true) {
                        tracing::warn!(%error, "out of file descriptors; new connections must wait");
                    }
                    sleep(Duration::from_millis(if out_of_descriptors { 50 } else { 1 })).await;
                }
            }
        }
    }
}
