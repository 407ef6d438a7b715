//! Servers, each a process of its own.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::SocketAddr,
    process::{Child, Command, Stdio},
    time::Duration,
};

use tempfile::NamedTempFile;

use super::Result;

pub const SLUICEGATE: &str = env!("CARGO_BIN_EXE_sluicegate");

/// It is killed when this is dropped.
pub struct Server {
    pub address: SocketAddr,
    pub(super) child: Child,
    /// Its configuration.
    pub(super) file: Option<NamedTempFile>,
}

impl Server {
    pub fn engine(flags: &str) -> Result<Self> {
        Self::start(Command::new(SLUICEGATE).args(["engine", "--listen", "0"]).args(flags.split_whitespace()))
    }

    pub fn gateway(policy: &str) -> Result<Self> {
        Self::gateway_of(SLUICEGATE, policy)
    }

    /// With another build's binary.
    pub fn gateway_of(program: &str, policy: &str) -> Result<Self> {
        let mut file = NamedTempFile::new()?;
        file.write_all(policy.as_bytes())?;
        let serve = ["serve", "--listen", "0", "--admin", "0", "--policy"];
        let mut gateway = Self::start(Command::new(program).args(serve).arg(file.path()))?;
        gateway.file = Some(file);
        Ok(gateway)
    }

    /// A series of an engine's `/metrics`.
    pub fn metric(&self, name: &str) -> Result<f64> {
        let mut stream = std::net::TcpStream::connect(self.address)?;
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
        let text = io::read_to_string(stream)?;
        let series = text.lines().find(|line| line.starts_with(name)).and_then(|line| line.rsplit(' ').next());
        Ok(series.ok_or("no such metric")?.parse()?)
    }

    /// In mebibytes.
    pub fn resident_memory(&self) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let kib = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next());
        Ok(kib.ok_or("no VmRSS")?.parse::<f64>()? / 1024.0)
    }

    /// The time that all its threads have spent on a core, in user and kernel code.
    pub fn cpu(&self) -> Result<Duration> {
        let mut nanos = 0;
        for thread in std::fs::read_dir(format!("/proc/{}/task", self.child.id()))? {
            // A thread may end at any moment.
            let Ok(stat) = std::fs::read_to_string(thread?.path().join("schedstat")) else { continue };
            nanos += stat.split(' ').next().unwrap_or_default().parse::<u64>()?;
        }
        Ok(Duration::from_nanos(nanos))
    }

    pub fn pinned(self, cores: &str) -> Result<Self> {
        pin(self.child.id(), cores).map(|()| self)
    }

    /// It must say where it listens, as `sluicegate` does.
    pub fn start(command: &mut Command) -> Result<Self> {
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
        let (mut said, mut line) = (BufReader::new(child.stderr.take().ok_or("no stderr")?), String::new());
        while !line.contains("serving") && said.read_line(&mut line)? > 0 {}
        std::thread::spawn(move || io::copy(&mut said, &mut io::sink()));
        let address = line.split_whitespace().find_map(|word| word.strip_prefix("listen=")?.parse().ok());
        Ok(Self { address: address.ok_or(line)?, child, file: None })
    }
}

/// Keeps a process and its threads to some cores, such as `0,1`.
pub fn pin(process: u32, cores: &str) -> Result<()> {
    let status = Command::new("taskset").args(["-apc", cores, &process.to_string()]).output()?.status;
    if status.success() { Ok(()) } else { Err("the benchmark needs two cores".into()) }
}

impl Drop for Server {
    fn drop(&mut self) {
        drop(self.child.kill());
        drop(self.child.wait());
    }
}
