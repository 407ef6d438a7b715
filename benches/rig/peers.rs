//! The proxies that Sluicegate is compared with. Each has one worker, and no access log.

use std::{
    env,
    io::Write,
    net::{SocketAddr, TcpListener},
    path::PathBuf,
    process::{Command, Stdio},
    time::Duration,
};

use parking_lot::Mutex;
use tempfile::NamedTempFile;
use tokio::{net::TcpStream, time::sleep};

use super::{Result, Server};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Peer {
    /// Round robin, with kept connections and nothing buffered to disk.
    Nginx,
    HaProxy,
    /// Its `cache_aware` policy, on its defaults.
    Smg,
    VllmRouter,
}

impl Peer {
    pub const ALL: [Self; 4] = [Self::Nginx, Self::HaProxy, Self::Smg, Self::VllmRouter];

    pub fn name(self) -> &'static str {
        match self {
            Self::Nginx => "nginx",
            Self::HaProxy => "haproxy",
            Self::Smg => "smg",
            Self::VllmRouter => "vllm-router",
        }
    }

    /// `None` if it is not installed.
    pub fn program(self) -> Option<PathBuf> {
        let path = env::var_os("PATH").unwrap_or_default();
        let folders = env::split_paths(&path).chain(["/usr/sbin".into()]);
        folders.map(|folder| folder.join(self.name())).find(|program| program.exists())
    }

    pub async fn start(self, backends: &[SocketAddr]) -> Result<Server> {
        let (address, mut file) = (free_address()?, NamedTempFile::new()?);
        let mut command = Command::new(self.program().ok_or_else(|| format!("{} is not installed", self.name()))?);
        match self {
            Self::Nginx => {
                file.write_all(nginx(address, backends).as_bytes())?;
                command.args(["-e", "stderr", "-p", env!("CARGO_TARGET_TMPDIR"), "-c"]).arg(file.path())
            }
            Self::HaProxy => {
                file.write_all(haproxy(address, backends).as_bytes())?;
                command.args(["-db", "-f"]).arg(file.path())
            }
            Self::Smg => {
                command.args(["launch", "--disable-tokenizer-autoload", "--log-level", "warn"]);
                command.args(router(address, backends)?)
            }
            Self::VllmRouter => command.args(["--log-level", "error"]).args(router(address, backends)?),
        };
        let child = command.env("TOKIO_WORKER_THREADS", "1").stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        let server = Server { address, child, file: Some(file) };
        for _ in 0..600 {
            if TcpStream::connect(address).await.is_ok() {
                return Ok(server);
            }
            sleep(Duration::from_millis(50)).await;
        }
        Err(format!("{} did not start", self.name()).into())
    }
}

fn nginx(address: SocketAddr, backends: &[SocketAddr]) -> String {
    let servers = backends.iter().map(|backend| format!("server {backend};")).collect::<Vec<_>>().concat();
    format!(
        "daemon off; master_process off; pid {pid}.pid; worker_rlimit_nofile 8192; events {{ worker_connections 8192; }}
        http {{
          access_log off; client_max_body_size 32m; client_body_buffer_size 32m; proxy_read_timeout 5m;
          client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
          keepalive_requests 1000000000;
          upstream engines {{ {servers} keepalive 512; keepalive_timeout 4s; keepalive_requests 1000000000; }}
          server {{
            listen {address} backlog=4096;
            location / {{ proxy_pass http://engines; proxy_http_version 1.1; proxy_set_header Connection ''; proxy_buffering off; }}
          }}
        }}",
        pid = address.port(),
    )
}

fn haproxy(address: SocketAddr, backends: &[SocketAddr]) -> String {
    let servers = backends.iter().map(|backend| format!("server s{} {backend}\n", backend.port()));
    format!(
        "global\nnbthread 1\nmaxconn 4096
        listen engines\nmode http\nbind {address}\nhttp-reuse always\noption http-no-delay
        timeout connect 5s\ntimeout client 5m\ntimeout server 5m\n{}",
        servers.collect::<String>()
    )
}

/// The flags that SMG and vllm-router share.
fn router(address: SocketAddr, backends: &[SocketAddr]) -> Result<Vec<String>> {
    let flags = format!(
        "--policy cache_aware --host 127.0.0.1 --port {} --prometheus-host 127.0.0.1 --prometheus-port {} --worker-urls",
        address.port(),
        free_address()?.port()
    );
    Ok(flags.split(' ').map(str::to_owned).chain(backends.iter().map(|backend| format!("http://{backend}"))).collect())
}

/// Never the same one twice, since its server may be slow to take it.
pub fn free_address() -> Result<SocketAddr> {
    static GIVEN: Mutex<Vec<SocketAddr>> = Mutex::new(Vec::new());
    loop {
        let (address, mut given) = (TcpListener::bind("127.0.0.1:0")?.local_addr()?, GIVEN.lock());
        if !given.contains(&address) {
            given.push(address);
            return Ok(address);
        }
    }
}
