//! Derives `Deserialize` and `JsonSchema` for policy values that implement `FromStr`.

use std::{borrow::Cow, fmt, marker::PhantomData, ops::Deref, str::FromStr};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{self, Deserialize, Deserializer, MapAccess, Visitor, value::MapAccessDeserializer};

/// A policy value that is parsed from one scalar.
pub trait TextValue: FromStr<Err = String> {
    /// What the value is, as a noun phrase for error messages.
    const EXPECTED: &'static str;
    /// A valid value. It also stands in for one that `check --no-env` cannot resolve.
    const EXAMPLE: &'static str;
}

/// Implements [`TextValue`], `Deserialize` and `JsonSchema` for a type with `FromStr`. `Type as "Name"` sets the name
/// of its definition in the JSON Schema.
macro_rules! text_value {
    ($name:ident, $($rest:tt)*) => {
        $crate::policy::text_value::text_value!($name as stringify!($name), $($rest)*);
    };
    ($name:ident as $schema_name:expr, $expected:literal, $example:literal, $json_type:tt) => {
        impl $crate::policy::text_value::TextValue for $name {
            const EXPECTED: &'static str = $expected;
            const EXAMPLE: &'static str = $example;
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_any($crate::policy::text_value::TextVisitor(std::marker::PhantomData))
            }
        }

        impl schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                $schema_name.into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!({"type": $json_type, "title": $expected, "examples": [$example]})
            }
        }
    };
}
pub(crate) use text_value;

pub struct TextVisitor<T>(pub PhantomData<T>);

impl<T: TextValue> Visitor<'_> for TextVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, such as `{}`", T::EXPECTED, T::EXAMPLE)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_none<E: de::Error>(self) -> Result<T, E> {
        self.visit_str(T::EXAMPLE)
    }
}

/// A setting that is written either as a `Short` scalar or as a `Long` section. It dereferences to the section.
#[derive(Debug, Clone, Copy)]
pub struct Shorthand<Short, Long>(Long, PhantomData<Short>);

impl<Short, Long> From<Long> for Shorthand<Short, Long> {
    fn from(long: Long) -> Self {
        Self(long, PhantomData)
    }
}

impl<Short, Long> Deref for Shorthand<Short, Long> {
    type Target = Long;

    fn deref(&self) -> &Long {
        &self.0
    }
}

impl<'de, Short: TextValue, Long: Deserialize<'de> + From<Short>> Deserialize<'de> for Shorthand<Short, Long> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let long = deserializer.deserialize_any(ShorthandVisitor(TextVisitor::<Short>(PhantomData), PhantomData))?;
        Ok(Self(long, PhantomData))
    }
}

impl<Short: JsonSchema, Long: JsonSchema> JsonSchema for Shorthand<Short, Long> {
    fn schema_name() -> Cow<'static, str> {
        format!("{}Or{}", Short::schema_name(), Long::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({"anyOf": [generator.subschema_for::<Short>(), generator.subschema_for::<Long>()]})
    }
}

struct ShorthandVisitor<Short, Long>(TextVisitor<Short>, PhantomData<Long>);

impl<'de, Short: TextValue, Long: Deserialize<'de> + From<Short>> Visitor<'de> for ShorthandVisitor<Short, Long> {
    type Value = Long;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.expecting(f)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Long, E> {
        self.0.visit_str(text).map(Long::from)
    }

    fn visit_none<E: de::Error>(self) -> Result<Long, E> {
        self.0.visit_none().map(Long::from)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Long, A::Error> {
        Long::deserialize(MapAccessDeserializer::new(map))
    }
}

/// The error message for `text` that does not parse as a `T`.
pub fn invalid<T: TextValue>(text: &str) -> String {
    let text = text[..text.floor_char_boundary(80)].escape_debug();
    format!("`{text}` is not {}; write it like `{}`", T::EXPECTED, T::EXAMPLE)
}
