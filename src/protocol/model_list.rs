//! The list of models, as engines return it and as the gateway serves it.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The body of `GET /v1/models`.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(tag = "object", rename = "list")]
pub struct ModelList {
    pub data: Vec<ModelEntry>,
}

/// One model, with every member that its engine gave it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ModelEntry {
    pub id: String,
    #[serde(flatten)]
    details: Map<String, Value>,
}

impl ModelList {
    pub fn find(&self, id: &str) -> Option<&ModelEntry> {
        self.data.iter().find(|entry| entry.id == id)
    }

    /// The LoRA adapters: the models that have a `parent`.
    pub fn adapters(&self) -> impl Iterator<Item = &ModelEntry> {
        let is_adapter = |entry: &&ModelEntry| entry.details.get("parent").is_some_and(Value::is_string);
        self.data.iter().filter(is_adapter)
    }

    /// The first `owned_by`, which engines set to their own name.
    pub fn owner(&self) -> Option<&str> {
        self.data.iter().find_map(|entry| entry.details.get("owned_by")?.as_str())
    }
}

impl ModelEntry {
    /// An entry for a model that no engine has listed.
    pub fn new(id: &str, owner: &str) -> Self {
        let details = [("object", "model".into()), ("created", 0.into()), ("owned_by", owner.into())];
        Self {
            id: id.to_owned(),
            details: details.into_iter().map(|(name, value): (&str, Value)| (name.to_owned(), value)).collect(),
        }
    }

    /// A copy under another id, as for an alias.
    pub fn renamed(&self, id: &str) -> Self {
        Self { id: id.to_owned(), details: self.details.clone() }
    }
}
