//! A port on which connections are accepted.

use std::{
    io,
    net::{IpAddr, SocketAddr, TcpListener},
    time::Duration,
};

use tokio::time::sleep;

use crate::runtime::descriptors;

/// A bound port that belongs to no runtime yet.
pub struct Listener {
    socket: TcpListener,
    pub address: SocketAddr,
}

impl Listener {
    /// `setting` names what the user can change if the port cannot be had.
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

    /// Hands each new connection, and the address that it came from, to `serve`.
    pub async fn accept(self, mut serve: impl FnMut(tokio::net::TcpStream, IpAddr)) {
        let listener = match tokio::net::TcpListener::from_std(self.socket) {
            Ok(listener) => listener,
            Err(error) => return tracing::error!(address = %self.address, %error, "cannot accept connections"),
        };
        let mut starved = false;
        loop {
            match listener.accept().await {
                Ok((stream, peer)) => {
                    starved = false;
                    // Each event must leave at once. This fails only if the caller is already gone.
                    if stream.set_nodelay(true).is_ok() {
                        serve(stream, peer.ip().to_canonical());
                    }
                }
                Err(error) => {
                    if descriptors::ran_out(&error) && !std::mem::replace(&mut starved, true) {
                        tracing::warn!(%error, "new connections must wait");
                    }
                    sleep(Duration::from_millis(if starved { 50 } else { 1 })).await;
                }
            }
        }
    }
}
