//! Servers, each a process of its own.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::{SocketAddr, TcpListener},
    process::{Child, Command, Stdio},
    time::Duration,
};

use parking_lot::Mutex;
use tempfile::NamedTempFile;
use tokio::{net::TcpStream, time::sleep};

use super::Result;

pub const SLUICEGATE: &str = env!("CARGO_BIN_EXE_sluicegate");

/// It is killed when this is dropped.
pub struct Server {
    pub address: SocketAddr,
    child: Child,
    /// Its configuration.
    file: Option<NamedTempFile>,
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
        gateway.file = Some(file);
        Ok(gateway)
    }

    /// Round robin, with kept connections and nothing buffered.
    pub async fn nginx(backends: &[SocketAddr]) -> Result<Self> {
        let (address, mut file) = (free_address()?, NamedTempFile::new()?);
        let servers = backends.iter().map(|backend| format!("server {backend};")).collect::<Vec<_>>().concat();
        write!(
            file,
            "daemon off; master_process off; pid {pid}.pid; events {{ worker_connections 8192; }}
            http {{
              access_log off; client_max_body_size 8m; client_body_buffer_size 8m; proxy_read_timeout 5m;
              client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
              upstream engines {{ {servers} keepalive 64; keepalive_timeout 4s; }}
              server {{
                listen {address};
                location / {{ proxy_pass http://engines; proxy_http_version 1.1; proxy_set_header Connection ''; proxy_buffering off; }}
              }}
            }}",
            pid = address.port(),
        )?;
        let mut nginx = Command::new(if std::fs::exists("/usr/sbin/nginx")? { "/usr/sbin/nginx" } else { "nginx" });
        nginx.args(["-e", "stderr", "-p", env!("CARGO_TARGET_TMPDIR"), "-c"]).arg(file.path());
        Self::peer(&mut nginx, address, Some(file)).await
    }

    /// Its `cache_aware` policy, on its defaults.
    pub async fn smg(backends: &[SocketAddr]) -> Result<Self> {
        let (address, metrics, mut smg) = (free_address()?, free_address()?, Command::new("smg"));
        smg.args(["launch", "--disable-tokenizer-autoload", "--policy", "cache_aware", "--log-level", "warn"])
            .args(["--host", "127.0.0.1", "--port", &address.port().to_string()])
            .args(["--prometheus-host", "127.0.0.1", "--prometheus-port", &metrics.port().to_string()])
            .arg("--worker-urls")
            .args(backends.iter().map(|backend| format!("http://{backend}")))
            .env("TOKIO_WORKER_THREADS", "1");
        Self::peer(&mut smg, address, None).await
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

    async fn peer(command: &mut Command, address: SocketAddr, file: Option<NamedTempFile>) -> Result<Self> {
        let name = command.get_program().display().to_string();
        let child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let server = Self { address, child: child.map_err(|error| format!("cannot run {name}: {error}"))?, file };
        for _ in 0..600 {
            if TcpStream::connect(address).await.is_ok() {
                return Ok(server);
            }
            sleep(Duration::from_millis(50)).await;
        }
        Err(format!("{name} did not start").into())
    }

    fn start(command: &mut Command) -> Result<Self> {
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
        let (mut said, mut line) = (BufReader::new(child.stderr.take().ok_or("no stderr")?), String::new());
        while !line.contains("serving") && said.read_line(&mut line)? > 0 {}
        std::thread::spawn(move || io::copy(&mut said, &mut io::sink()));
        let address = line.split_whitespace().find_map(|word| word.strip_prefix("listen=")?.parse().ok());
        Ok(Self { address: address.ok_or(line)?, child, file: None })
    }
}

/// Never the same one twice, since its server may be slow to take it.
fn free_address() -> Result<SocketAddr> {
    static GIVEN: Mutex<Vec<SocketAddr>> = Mutex::new(Vec::new());
    loop {
        let (address, mut given) = (TcpListener::bind("127.0.0.1:0")?.local_addr()?, GIVEN.lock());
        if !given.contains(&address) {
            given.push(address);
            return Ok(address);
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        drop(self.child.kill());
        drop(self.child.wait());
    }
}
