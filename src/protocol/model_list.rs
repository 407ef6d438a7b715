//! The list that `GET /v1/models` returns.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// A list of models.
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

    /// The models that are adapters on another.
    pub fn adapters(&self) -> impl Iterator<Item = &ModelEntry> {
        let is_adapter = |entry: &&ModelEntry| entry.details.get("parent").is_some_and(Value::is_string);
        self.data.iter().filter(is_adapter)
    }

    /// The engine's name for itself.
    pub fn owner(&self) -> Option<&str> {
        self.data.iter().find_map(|entry| entry.details.get("owned_by")?.as_str())
    }
}

impl ModelEntry {
    pub fn new(id: &str, owner: &str) -> Self {
        let details = [("object", "model".into()), ("created", 0.into()), ("owned_by", owner.into())];
        Self {
            id: id.to_owned(),
            details: details.into_iter().map(|(name, value): (&str, Value)| (name.to_owned(), value)).collect(),
        }
    }

    pub fn renamed(&self, id: &str) -> Self {
        Self { id: id.to_owned(), details: self.details.clone() }
    }
}
