//! A gateway on the pipes.

use std::{
    io::{self, Write},
    sync::Arc,
};

use parking_lot::Mutex;
use sluicegate::testing::{InMemoryGateway, SimulatedEngine};

use super::*;

pub struct Gate {
    pub core: Arc<InMemoryGateway>,
    net: Net,
    name: String,
    log: Log,
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// One mock behind a pool `p` with these further settings.
pub async fn one(settings: &str, scripts: impl IntoIterator<Item = Script>) -> (Gate, Mock) {
    let net = Net::default();
    let mock = net.mock("a", scripts);
    (net.gate(&format!("pools: {{p: {{backends: a, {settings}}}}}")).await, mock)
}

/// One mock behind a pool `p`, under a policy with these further sections.
pub async fn under(sections: &str, scripts: impl IntoIterator<Item = Script>) -> (Gate, Mock) {
    let net = Net::default();
    let mock = net.mock("a", scripts);
    (net.gate(&format!("{{pools: {{p: {{backends: a}}}}, {sections}}}")).await, mock)
}

/// A simulated engine `a` with these flags, behind a gateway with this policy.
pub async fn simulated(flags: &str, policy: &str) -> (Arc<Gate>, Arc<SimulatedEngine>) {
    let net = Net::default();
    let engine = net.engine("a", flags);
    (Arc::new(net.gate(policy).await), engine)
}

/// Simulated engines `a` to `d` with these flags, behind a pool `p` with these further settings.
pub async fn fleet(flags: &str, settings: &str) -> Arc<Gate> {
    let net = Net::default();
    for name in ["a", "b", "c", "d"] {
        net.engine(name, flags);
    }
    Arc::new(net.gate(&format!("pools: {{p: {{backends: [a, b, c, d], {settings}}}}}")).await)
}

/// Two mocks, of which `a` is sent the first request.
pub async fn two(settings: &str, a: Script, b: Script) -> (Gate, Mock, Mock) {
    let net = Net::default();
    let (a, b) = (net.mock("a", [a]), net.mock("b", [b]));
    (net.gate(&format!("pools: {{p: {{backends: [a, b], routing: round_robin, {settings}}}}}")).await, a, b)
}

impl Net {
    pub async fn gate(&self, policy: &str) -> Gate {
        self.named_gate("gateway", policy).await
    }

    pub async fn named_gate(&self, name: &str, policy: &str) -> Gate {
        let log = Log::default();
        Gate { log: log.clone(), ..self.logging_gate(name, policy, log).await }
    }

    pub async fn logging_gate(&self, name: &str, policy: &str, log: impl Write + Send + 'static) -> Gate {
        let core =
            Arc::new(InMemoryGateway::start(policy.parse().unwrap(), Arc::new(self.clone()), Box::new(log)).unwrap());
        let (front, admin) = (Arc::downgrade(&core), Arc::downgrade(&core));
        self.host(name, move |stream| front.upgrade().unwrap().serve(stream));
        self.host(&format!("{name}-admin"), move |stream| {
            admin.upgrade().unwrap().serve_admin(stream, [127, 0, 0, 1].into())
        });
        settle().await;
        Gate { core, net: self.clone(), name: name.to_owned(), log: Log::default() }
    }

    pub fn ask(&self, host: &str, method: &str, path: &str) -> Ask {
        let (net, host) = (self.clone(), host.to_owned());
        Ask::new(async move { net.open(&host).await }, method, path)
    }
}

impl Gate {
    pub fn net(&self) -> &Net {
        &self.net
    }

    pub fn ask(&self, method: &str, path: &str) -> Ask {
        self.net.ask(&self.name, method, path)
    }

    pub fn post(&self, path: &str, body: &(impl ToString + ?Sized)) -> Ask {
        self.ask("POST", path).header("content-type", "application/json").body(body.to_string())
    }

    pub fn chat(&self) -> Ask {
        self.post(CHAT, &chat("hi"))
    }

    pub fn stream(&self) -> Ask {
        self.post(CHAT, &streamed("hi"))
    }

    pub fn admin(&self, path: &str) -> Ask {
        self.net.ask(&format!("{}-admin", self.name), "GET", path)
    }

    pub fn admin_post(&self, path: &str) -> Ask {
        self.net.ask(&format!("{}-admin", self.name), "POST", path)
    }

    pub async fn status(&self) -> Value {
        self.admin("/status").await.json()
    }

    /// The status of one backend of pool `p`.
    pub async fn backend(&self, index: usize) -> Value {
        self.status().await["pools"]["p"]["backends"][index].take()
    }

    /// The backend that serves a chat request.
    pub async fn route(&self, body: &Value) -> String {
        self.post(CHAT, body).await.backend().to_owned()
    }

    pub async fn metric(&self, prefix: &str) -> f64 {
        self.admin("/metrics").await.metric(prefix)
    }

    pub fn log_text(&self) -> String {
        self.core.drain_log();
        String::from_utf8(self.log.0.lock().clone()).unwrap()
    }

    pub fn log(&self) -> Vec<Value> {
        self.log_text().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn last_record(&self) -> Value {
        self.log().pop().unwrap()
    }

    pub async fn assert_idle(&self) {
        settle().await;
        let status = self.status().await;
        assert!(is_idle(&status), "{status:#}");
    }
}

pub fn is_idle(status: &Value) -> bool {
    let pools = status["pools"].as_object().unwrap().values();
    let mut pools = pools.flat_map(|pool| [pool, pool.get("prefill").unwrap_or(pool)]);
    status["in_flight"] == 0
        && status["buffered_bytes"] == 0
        && status["limits"]["in_flight"] == 0
        && pools.all(|pool| pool["queued"] == 0 && pool["held_sessions"] == 0 && pool["in_flight"] == 0)
}
