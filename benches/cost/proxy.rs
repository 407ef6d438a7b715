//! The contenders, each with one worker on the first core and its access log off.

use std::{
    fs,
    net::{SocketAddr, TcpListener},
    path::Path,
    process::{Child, Command, Stdio},
    time::Duration,
};

use tempfile::TempDir;
use tokio::{net::TcpStream, time::sleep};

use crate::Result;

pub struct Proxy {
    pub address: SocketAddr,
    child: Child,
    _folder: TempDir,
}

impl Proxy {
    /// A plain proxy, with kept connections and nothing buffered to disk.
    pub async fn nginx(backend: SocketAddr) -> Result<Self> {
        let program = if Path::new("/usr/sbin/nginx").exists() { "/usr/sbin/nginx" } else { "nginx" };
        let config = |listen| {
            format!(
                "daemon off; master_process off; pid nginx.pid; error_log stderr;
                events {{ worker_connections 4096; }}
                http {{
                  access_log off; keepalive_requests 1000000000; client_body_buffer_size 2m;
                  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
                  upstream engine {{ server {backend}; keepalive 512; keepalive_requests 1000000000; }}
                  server {{
                    listen {listen};
                    location / {{ proxy_pass http://engine; proxy_http_version 1.1; proxy_set_header Connection ''; proxy_buffering off; }}
                  }}
                }}"
            )
        };
        Self::start(&[program, "-e", "stderr", "-p", ".", "-c"], config).await
    }

    /// The whole stack: the request bucket, routing, the breaker, retries and metrics.
    pub async fn sluicegate(backend: SocketAddr, cache: &str) -> Result<Self> {
        let config = |listen| {
            format!(
                "{{server: {{listen: '{listen}', admin: 0}}, pools: {{bench: {{backends: '{backend}'}}}},
                  cache: {cache}, limits: {{requests: 10M/s}}, telemetry: {{access_log: false}}}}"
            )
        };
        Self::start(&[env!("CARGO_BIN_EXE_sluicegate"), "serve", "--policy"], config).await
    }

    /// `command` is followed by the name of the file that holds `config`.
    async fn start(command: &[&str], config: impl Fn(SocketAddr) -> String) -> Result<Self> {
        let (folder, address) = (TempDir::new()?, TcpListener::bind("127.0.0.1:0")?.local_addr()?);
        fs::write(folder.path().join("config"), config(address))?;
        let mut pinned = Command::new("taskset");
        pinned.args(["-c", "0"]).args(command).arg("config").current_dir(&folder).stderr(Stdio::null());
        let proxy = Self { address, child: pinned.spawn()?, _folder: folder };
        for _ in 0..100 {
            if TcpStream::connect(address).await.is_ok() {
                return Ok(proxy);
            }
            sleep(Duration::from_millis(50)).await;
        }
        Err(format!("{} did not start; is it installed?", command[0]).into())
    }

    /// The time that all its threads have spent on a core, in user and kernel code.
    pub fn cpu(&self) -> Result<Duration> {
        let mut nanos = 0;
        for thread in fs::read_dir(format!("/proc/{}/task", self.child.id()))? {
            let stat = fs::read_to_string(thread?.path().join("schedstat"))?;
            nanos += stat.split(' ').next().unwrap_or_default().parse::<u64>()?;
        }
        Ok(Duration::from_nanos(nanos))
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        drop(self.child.kill());
        drop(self.child.wait());
    }
}
