//! The list of models, as engines return it and as the gateway serves it.

use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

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

    /// Every name that chooses one of these models: their ids, llama.cpp's aliases, and the adapters' names.
    pub fn names(&self) -> impl Iterator<Item = String> {
        let aliases = self.data.iter().filter_map(|entry| entry.details.get("aliases")?.as_array()).flatten();
        let names = self.data.iter().map(|entry| entry.id.as_str()).chain(aliases.filter_map(Value::as_str));
        names.map(str::to_owned).chain(self.adapter_names())
    }

    /// The names of the LoRA adapters, which are the models that have a `parent`. SGLang's are chosen as `parent:id`.
    pub fn adapter_names(&self) -> impl Iterator<Item = String> {
        let adapters = self.data.iter().filter_map(|entry| Some((entry.details.get("parent")?.as_str()?, &entry.id)));
        adapters.flat_map(|(parent, id)| [id.clone(), format!("{parent}:{id}")])
    }

    /// The list with the members of Anthropic's API as well.
    pub fn with_anthropic_members(&self) -> Value {
        let id = |entry: Option<&ModelEntry>| entry.map(|entry| entry.id.clone());
        let data: Vec<_> = self.data.iter().map(ModelEntry::with_anthropic_members).collect();
        json!({"object": "list", "data": data, "has_more": false, "first_id": id(self.data.first()), "last_id": id(self.data.last())})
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

    /// The entry with the members of Anthropic's API as well.
    pub fn with_anthropic_members(&self) -> Value {
        /// The last second of the year 9999, beyond which a time cannot be written in RFC 3339.
        const MAX_SECONDS: u64 = 253_402_300_799;
        let created = self.details.get("created").and_then(Value::as_u64).filter(|seconds| *seconds <= MAX_SECONDS);
        let created = humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(created.unwrap_or(0)));
        let mut entry = json!(self);
        (entry["type"], entry["display_name"]) = ("model".into(), self.id.as_str().into());
        entry["created_at"] = created.to_string().into();
        entry
    }

    /// A copy under another id, as for an alias.
    pub fn renamed(&self, id: &str) -> Self {
        Self { id: id.to_owned(), details: self.details.clone() }
    }
}
