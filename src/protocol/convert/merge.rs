//! The ways in which the pieces of a stream add up. Each gives `None` if they do not.

use serde_json::{Map, Value};

pub fn into_members(value: Value) -> Option<Map<String, Value>> {
    if let Value::Object(members) = value { Some(members) } else { None }
}

pub fn is_empty(value: &Value) -> bool {
    value.is_null() || value.as_array().is_some_and(Vec::is_empty)
}

/// For a value that is said once, or the same each time.
pub fn set(place: &mut Value, value: Value) -> Option<()> {
    if is_empty(place) && !value.is_null() {
        *place = value;
        return Some(());
    }
    (is_empty(&value) || *place == value).then_some(())
}

/// For text or a list that arrives bit by bit.
pub fn append(place: &mut Value, more: Value) -> Option<()> {
    match (place, more) {
        (_, Value::Null) => {}
        (Value::String(text), Value::String(more)) => text.push_str(&more),
        (Value::Array(list), Value::Array(more)) => list.extend(more),
        (place @ Value::Null, more @ (Value::String(_) | Value::Array(_))) => *place = more,
        _ => return None,
    }
    Some(())
}

/// The object at `index` in a list, which is made if it is new.
pub fn slot<'a>(list: &'a mut Value, index: &Value) -> Option<&'a mut Value> {
    const MOST: u64 = 1024;
    let index = usize::try_from(index.as_u64().filter(|index| *index < MOST)?).ok()?;
    append(list, Value::Array(Vec::new()))?;
    let list = list.as_array_mut()?;
    list.resize(list.len().max(index + 1), Value::Object(Map::new()));
    list.get_mut(index)
}

/// A copy of an object, with some of its members replaced.
pub fn with<const N: usize>(object: &Value, members: [(&str, Value); N]) -> Option<Value> {
    let mut copy = object.as_object()?.clone();
    copy.extend(members.map(|(name, value)| (name.to_owned(), value)));
    Some(copy.into())
}
