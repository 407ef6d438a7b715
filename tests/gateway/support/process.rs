//! The real binary, on loopback.

use std::{
    io::{BufRead, BufReader},
    net::SocketAddr,
    process::{Child, Command, Output, Stdio},
};

use sluicegate::testing::Io;
use tokio::net::{TcpListener, TcpStream};

use super::*;

pub fn sluicegate(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_sluicegate"));
    command.args(args).env_clear().stdin(Stdio::null());
    command
}

/// What a command printed, or else what it complained of.
pub fn outcome(output: &Output) -> Result<String, String> {
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

/// A running `sluicegate`, which is killed when this is dropped. Nobody reads its access log.
pub struct Process {
    pub child: Child,
    pub address: SocketAddr,
    admin: Option<SocketAddr>,
}

impl Process {
    pub fn engine(flags: &[&str]) -> Self {
        Self::start(sluicegate(&["engine", "--listen", "0"]).args(flags))
    }

    pub fn gateway(policy: &str) -> Self {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, policy).unwrap();
        Self::start(sluicegate(&["serve", "--listen", "0", "--admin", "0", "--policy"]).arg(file.path()))
    }

    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
        let line = lines.find(|line| line.contains("serving") || line.starts_with("error")).unwrap();
        let field = |name| line.split(' ').find_map(|word| word.strip_prefix(name)?.parse().ok());
        Self { address: field("listen=").expect(&line), admin: field("admin="), child }
    }

    pub fn chat(&self, body: &Value) -> Ask {
        over_tcp(self.address, "POST", CHAT).body(body.to_string())
    }

    pub fn admin_address(&self) -> SocketAddr {
        self.admin.unwrap()
    }

    pub fn admin(&self, path: &str) -> Ask {
        over_tcp(self.admin_address(), "GET", path)
    }

    pub fn signal(&self, name: &str) {
        assert!(
            Command::new("sh").args(["-c", &format!("kill -{name} {}", self.child.id())]).status().unwrap().success()
        );
    }

    pub async fn becomes_idle(&self) {
        eventually(async || is_idle(&self.admin("/status").await.json())).await;
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        drop(self.child.kill());
        drop(self.child.wait());
    }
}

pub fn over_tcp(address: SocketAddr, method: &str, path: &str) -> Ask {
    Ask::new(async move { Box::new(TcpStream::connect(address).await.unwrap()) as Box<dyn Io> }, method, path)
}

impl Mock {
    pub async fn listen(&self) -> SocketAddr {
        let (listener, mock) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), self.clone());
        let address = listener.local_addr().unwrap();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(mock.clone().serve(Box::new(stream)));
            }
        });
        address
    }
}

/// The limit is only there so that a failure ends.
pub async fn eventually(condition: impl AsyncFn() -> bool) {
    let deadline = Instant::now() + secs(20);
    while !condition().await {
        assert!(Instant::now() < deadline, "it never came true");
        sleep(ms(10)).await;
    }
}
