//! A gateway with a data folder, and a client of its Files and Batch APIs.

use std::{collections::BTreeMap, ops::Deref, sync::Arc};

use tempfile::TempDir;

use super::*;

pub const FORM: &str = "multipart/form-data; boundary=edge";

pub struct JobSite {
    pub gate: Arc<Gate>,
    pub folder: TempDir,
    pub policy: Value,
}

impl Deref for JobSite {
    type Target = Gate;

    fn deref(&self) -> &Gate {
        &self.gate
    }
}

/// A chat line, whose `custom_id` is `id`.
pub fn line(id: impl std::fmt::Display, body: &Value) -> String {
    json!({"custom_id": id.to_string(), "method": "POST", "url": CHAT, "body": body}).to_string() + "\n"
}

/// Lines that ask for eight tokens each.
pub fn lines(count: usize) -> String {
    (0..count).map(|id| line(id, &with(chat(&format!("question {id}")), "max_tokens", 8))).collect()
}

pub fn form(name: &str, content: &[u8]) -> Vec<u8> {
    let file = format!("--edge\r\nContent-Disposition: form-data; name=\"file\"; filename=\"{name}\"\r\n\r\n");
    [
        file.as_bytes(),
        content,
        b"\r\n--edge\r\nContent-Disposition: form-data; name=\"purpose\"\r\n\r\nbatch\r\n--edge--\r\n",
    ]
    .concat()
}

impl JobSite {
    /// `policy` is given `batches`, a data folder, and a pool `p` with the backend `a`, as far as it lacks them.
    pub async fn start(net: &Net, policy: Value) -> Self {
        Self::start_in(TempDir::new().unwrap(), net, policy, "2027-01-10T00:00:00Z").await
    }

    pub async fn start_in(folder: TempDir, net: &Net, mut policy: Value, time: &str) -> Self {
        set_time(time);
        policy["server"]["data_dir"] = json!(folder.path());
        let defaults = [("batches", json!({})), ("pools", json!({"p": {"backends": "a"}}))];
        for (key, value) in defaults {
            policy.as_object_mut().unwrap().entry(key).or_insert(value);
        }
        Self { gate: Arc::new(net.gate(&policy.to_string()).await), folder, policy }
    }

    /// Drops the gateway with all that it was doing, and starts another on its folder.
    pub async fn crash(self) -> Self {
        let (net, Self { gate, folder, policy }) = (self.gate.net().clone(), self);
        for host in ["gateway", "gateway-admin"] {
            net.kill(host);
        }
        drop(gate);
        sleep(secs(15)).await;
        Self { gate: Arc::new(net.gate(&policy.to_string()).await), folder, policy }
    }

    pub fn reload(&mut self, key: &str, value: Value) {
        self.policy[key] = value;
        self.gate.core.reload(&self.policy.to_string());
    }

    /// With the key `k`, as the other methods are.
    pub fn get(&self, path: &str) -> Ask {
        self.ask("GET", path).key("k")
    }

    pub fn upload(&self, content: impl AsRef<[u8]>) -> Ask {
        self.ask("POST", "/v1/files").key("k").header("content-type", FORM).body(form("input.jsonl", content.as_ref()))
    }

    /// Returns the batch's path.
    pub async fn submit_with(&self, content: impl AsRef<[u8]>, mut batch: Value) -> String {
        batch["input_file_id"] = self.upload(content).await.json()["id"].take();
        let created = self.post("/v1/batches", &batch).key("k").await;
        format!("/v1/batches/{}", created.json()["id"].as_str().unwrap_or_else(|| panic!("{}", created.text())))
    }

    pub async fn submit(&self, content: impl AsRef<[u8]>) -> String {
        self.submit_with(content, json!({"endpoint": CHAT, "completion_window": "24h"})).await
    }

    /// A batch or a response, once it has ended.
    pub async fn ended(&self, path: &str) -> Value {
        for _ in 0..3000 {
            let job = self.get(path).await.json();
            if !matches!(
                job["status"].as_str(),
                Some("validating" | "queued" | "in_progress" | "finalizing" | "cancelling")
            ) {
                return job;
            }
            sleep(secs(1)).await;
        }
        panic!("it never ended: {}", self.status().await["batches"]);
    }

    /// By `custom_id`, of which none may have two.
    pub async fn results(&self, batch: &Value) -> BTreeMap<String, Value> {
        let mut results = BTreeMap::new();
        for (file, count) in [("output_file_id", "completed"), ("error_file_id", "failed")] {
            let before = results.len();
            if let Some(id) = batch[file].as_str() {
                for result in self.get(&format!("/v1/files/{id}/content")).await.text().lines() {
                    let result: Value = serde_json::from_str(result).unwrap();
                    assert_eq!(results.insert(result["custom_id"].as_str().unwrap().to_owned(), result), None);
                }
            }
            assert_eq!(batch["request_counts"][count], results.len() - before, "{batch}");
        }
        assert_eq!(batch["request_counts"]["total"], results.len());
        results
    }

    /// The files in the folder, other than the database's.
    pub fn stored_files(&self) -> usize {
        std::fs::read_dir(self.folder.path().join("jobs")).into_iter().flatten().count()
    }
}

/// A batch's status, and how many of its lines completed and failed.
pub fn summary(batch: &Value) -> Value {
    json!([batch["status"], batch["request_counts"]["completed"], batch["request_counts"]["failed"]])
}
