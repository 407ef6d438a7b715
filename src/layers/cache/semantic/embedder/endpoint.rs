//! A client for an OpenAI-style `/v1/embeddings` endpoint, with keep-alive connections.

use std::{sync::Arc, time::Duration};

use http::HeaderValue;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{
    layers::cache::semantic::verifier::Vocabulary,
    policy::Endpoint,
    upstream::{
        net,
        net::{Connection, Network},
    },
};

/// How long an idle connection is reused. Engines close one after 5 s.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_DIMENSIONS: usize = 8192;

pub struct EmbeddingsClient {
    network: Arc<dyn Network>,
    endpoint: Endpoint,
    model: Option<String>,
    key: Option<HeaderValue>,
    idle: Mutex<Vec<(Connection, Instant)>>,
    /// Always empty, since the API does not expose the model's vocabulary. The verifier then accepts no typos.
    pub vocabulary: Vocabulary,
}

impl EmbeddingsClient {
    pub fn new(network: Arc<dyn Network>, endpoint: Endpoint, model: Option<String>, key: Option<HeaderValue>) -> Self {
        Self { network, endpoint, model, key, idle: Mutex::default(), vocabulary: Vocabulary::new() }
    }

    pub async fn embed(&self, text: &str) -> Result<Vec<f32>, String> {
        let mut body = json!({"input": [text], "encoding_format": "float"});
        if let Some(model) = &self.model {
            body["model"] = model.as_str().into();
        }
        let request = net::post(&self.endpoint, "/v1/embeddings", self.key.as_ref(), body.to_string().into());

        let unreachable =
            |error: std::io::Error| format!("the embeddings endpoint cannot be reached: {}", net::root_cause(&error));
        let mut connection = match self.take_idle() {
            Some(idle) => idle,
            None => Connection::open(&*self.network, &self.endpoint, None).await.map_err(unreachable)?,
        };
        let response = connection.fetch(&self.endpoint, request).await.map_err(unreachable)?;
        self.idle.lock().push((connection, Instant::now()));
        if !response.status().is_success() {
            // The error's body is left out, because it may quote the prompt.
            return Err(format!("the embeddings endpoint answered {}", response.status()));
        }
        let reply = serde_json::from_slice::<Value>(response.body()).ok();
        let vector = reply.and_then(|mut reply| {
            serde_json::from_value::<Vec<f32>>(reply.pointer_mut("/data/0/embedding")?.take()).ok()
        });
        vector
            .filter(|vector| (1..=MAX_DIMENSIONS).contains(&vector.len()))
            .ok_or_else(|| "the embeddings endpoint answered with no vector".to_owned())
    }

    /// The most recently used connection that is still open.
    fn take_idle(&self) -> Option<Connection> {
        let mut idle = self.idle.lock();
        idle.retain_mut(|(connection, since)| since.elapsed() < IDLE_TIMEOUT && connection.is_ready());
        idle.pop().map(|(connection, _)| connection)
    }
}
