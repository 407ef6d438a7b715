//! A lenient serde `Deserializer` over the YAML tree, which fills the schema's types.
//!
//! A single value stands for a list of one, a key with no value for an empty section, and an enum's value may be in any
//! letter case. An unresolved variable stands for any valid value. [`relax_schema`] makes the JSON Schema accept the
//! same forms.

use std::{iter::Enumerate, slice};

use schemars::Schema;
use serde::{
    de::{self, DeserializeOwned, DeserializeSeed, IntoDeserializer, Visitor},
    forward_to_deserialize_any,
};
use serde_json::json;

use super::{
    error::ConfigError,
    yaml::{YamlEntry, YamlNode, YamlValue},
};

pub fn decode<T: DeserializeOwned>(root: &YamlNode) -> Result<T, ConfigError> {
    T::deserialize(root)
}

/// For `deserialize_with` on an optional section: a key that is written becomes `Some` even if its value is empty.
pub fn present<'de, D: de::Deserializer<'de>, T: de::Deserialize<'de>>(value: D) -> Result<Option<T>, D::Error> {
    T::deserialize(value).map(Some)
}

/// For `deserialize_with` on a list that `${NAME:-}` may leave off.
pub fn or_default<'de, D: de::Deserializer<'de>, T: de::Deserialize<'de> + Default>(value: D) -> Result<T, D::Error> {
    <Option<T> as de::Deserialize>::deserialize(value).map(Option::unwrap_or_default)
}

impl YamlNode {
    fn expected(&self, what: &str) -> ConfigError {
        // The value itself is left out: a secret under the wrong key is still a secret.
        let found = match self.value {
            YamlValue::Null => "nothing",
            YamlValue::Text(_) | YamlValue::Unresolved => "a single value",
            YamlValue::List(_) => "a list",
            YamlValue::Map(_) => "a section",
        };
        ConfigError::new(format!("expected {what}, found {found}"))
    }

    /// The text of a scalar, or `placeholder` if it is an unresolved variable.
    fn scalar<'a>(&'a self, what: &str, placeholder: &'a str) -> Result<&'a str, ConfigError> {
        match &self.value {
            YamlValue::Text(text) => Ok(text.trim()),
            YamlValue::Unresolved => Ok(placeholder),
            _ => Err(self.expected(what)),
        }
    }
}

impl<'de> de::Deserializer<'de> for &'de YamlNode {
    type Error = ConfigError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ConfigError> {
        match &self.value {
            YamlValue::Text(text) => visitor.visit_str(text.trim()),
            YamlValue::Unresolved => visitor.visit_none(),
            YamlValue::Map(_) => self.deserialize_map(visitor),
            YamlValue::Null | YamlValue::List(_) => Err(self.expected(&(&visitor as &dyn de::Expected).to_string())),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ConfigError> {
        visitor.visit_str(self.scalar("text", "unresolved")?)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ConfigError> {
        match self.scalar("true or false", "true")?.to_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => visitor.visit_bool(true),
            "false" | "no" | "off" | "0" => visitor.visit_bool(false),
            other => Err(ConfigError::unknown("value", other, &["true", "false"])),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ConfigError> {
        match &self.value {
            YamlValue::Null => visitor.visit_none(),
            // So that `${NAME:-}` leaves a setting off.
            YamlValue::Text(text) if text.trim().is_empty() => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &'static str, visitor: V) -> Result<V::Value, ConfigError> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ConfigError> {
        let list = visitor.visit_seq(ListAccess(self.items().iter().enumerate()));
        // A single value that stands for a list has no position in one.
        list.map_err(|mut error| {
            error.positions.pop_if(|_| !matches!(self.value, YamlValue::List(_)));
            error
        })
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ConfigError> {
        match self.value {
            YamlValue::Map(_) | YamlValue::Null => {
                visitor.visit_map(SectionAccess { entries: self.entries(), position: 0 })
            }
            _ => Err(self.expected("a section of `key: value` lines").at_line(self.line)),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        keys: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ConfigError> {
        match self.value {
            YamlValue::Map(_) | YamlValue::Null => self.deserialize_map(visitor),
            _ => Err(self.expected(&format!("a section with any of: {}", keys.join(", "))).at_line(self.line)),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        choices: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ConfigError> {
        let letters = |name: &str| name.to_lowercase().replace(['_', '-', '.', ' '], "");
        let found = self.scalar(&format!("one of: {}", choices.join(", ")), choices[0])?;
        let choice = choices.iter().find(|choice| letters(choice) == letters(found));
        visitor.visit_enum(choice.ok_or_else(|| ConfigError::unknown("choice", found, choices))?.into_deserializer())
    }

    forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str bytes byte_buf unit unit_struct tuple
        tuple_struct identifier ignored_any
    }
}

struct ListAccess<'de>(Enumerate<slice::Iter<'de, YamlNode>>);

impl<'de> de::SeqAccess<'de> for ListAccess<'de> {
    type Error = ConfigError;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>, ConfigError> {
        let Some((position, item)) = self.0.next() else { return Ok(None) };
        seed.deserialize(item).map(Some).map_err(|error| error.at_line(item.line).at_position(position))
    }
}

struct SectionAccess<'de> {
    entries: &'de [YamlEntry],
    /// That of the entry being read.
    position: usize,
}

impl<'de> de::MapAccess<'de> for SectionAccess<'de> {
    type Error = ConfigError;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, ConfigError> {
        let key = |entry: &YamlEntry| {
            seed.deserialize(entry.key.as_str().into_deserializer())
                .map_err(|error: ConfigError| error.at_line(entry.line).at_position(self.position))
        };
        self.entries.get(self.position).map(key).transpose()
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, ConfigError> {
        let position = self.position;
        let entry = self.entries.get(position).ok_or_else(|| ConfigError::new("a value without a key"))?;
        self.position += 1;
        // A value from the command line has no line number, even if the file has the same key.
        let line = entry.node.line.and(entry.line);
        seed.deserialize(&entry.node).map_err(|error| error.at_line(line).under_key(&entry.key).at_position(position))
    }
}

/// Widens a generated schema to the forms that decoding accepts.
pub fn relax_schema(schema: &mut Schema) {
    schemars::transform::transform_subschemas(&mut relax_schema, schema);
    let kind = schema.get("type").and_then(|kind| kind.as_str()).unwrap_or_default().to_owned();
    if kind == "object" {
        schema.insert("type".into(), json!(["object", "null"]));
    } else if kind == "boolean" {
        schema.insert("type".into(), json!(["boolean", "string"]));
    } else if let Some(item) = schema.get("items").cloned() {
        schema.remove("type");
        schema.insert("if".into(), json!({"type": ["array", "null"]}));
        schema.insert("else".into(), item);
    }
    // The listed spellings are offered for completion. Other letter cases and variables are valid too.
    if let Some(choices) = schema.remove("enum") {
        let words = choices.as_array().into_iter().flatten().filter_map(|choice| choice.as_str());
        let any_case = |c: char| {
            if c.is_ascii_alphabetic() { format!("[{c}{}]", c.to_ascii_uppercase()) } else { "[-_. ]?".to_owned() }
        };
        let words: Vec<String> = words.map(|word| word.chars().map(any_case).collect()).collect();
        let pattern = format!(r"^({})$|\$\{{", words.join("|"));
        schema.insert("anyOf".into(), json!([{"enum": choices}, {"pattern": pattern}]));
    }
}
