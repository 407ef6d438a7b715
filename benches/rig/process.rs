//! Servers, each a process of its own.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::SocketAddr,
    process::{Child, Command, Stdio},
};

use tempfile::NamedTempFile;

use super::Result;

const SLUICEGATE: &str = env!("CARGO_BIN_EXE_sluicegate");

/// It is killed when this is dropped.
pub struct Server {
    pub address: SocketAddr,
    child: Child,
    policy: Option<NamedTempFile>,
}

impl Server {
    pub fn engine(flags: &str) -> Result<Self> {
        Self::start(Command::new(SLUICEGATE).args(["engine", "--listen", "0"]).args(flags.split_whitespace()))
    }

    pub fn gateway(policy: &str) -> Result<Self> {
        let mut file = NamedTempFile::new()?;
        file.write_all(policy.as_bytes())?;
        let serve = ["serve", "--listen", "0", "--admin", "0", "--policy"];
        let mut gateway = Self::start(Command::new(SLUICEGATE).args(serve).arg(file.path()))?;
        gateway.policy = Some(file);
        Ok(gateway)
    }

    fn start(command: &mut Command) -> Result<Self> {
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
        let (mut said, mut line) = (BufReader::new(child.stderr.take().ok_or("no stderr")?), String::new());
        while !line.contains("serving") && said.read_line(&mut line)? > 0 {}
        std::thread::spawn(move || io::copy(&mut said, &mut io::sink()));
        let address = line.split_whitespace().find_map(|word| word.strip_prefix("listen=")?.parse().ok());
        Ok(Self { address: address.ok_or(line)?, child, policy: None })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        drop(self.child.kill());
        drop(self.child.wait());
    }
}
