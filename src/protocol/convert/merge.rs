//! Helpers that merge a stream's deltas into one JSON value. Each returns `None` if a delta does not fit.

use serde_json::{Map, Value};

pub fn into_members(value: Value) -> Option<Map<String, Value>> {
    if let Value::Object(members) = value { Some(members) } else { None }
}

pub fn is_empty(value: &Value) -> bool {
    value.is_null() || value.as_array().is_some_and(Vec::is_empty)
}

/// Sets a value that is sent once, or is the same in every delta. `None` on a conflict.
pub fn set_once(target: &mut Value, value: Value) -> Option<()> {
    if is_empty(target) && !value.is_null() {
        *target = value;
        return Some(());
    }
    (is_empty(&value) || *target == value).then_some(())
}

/// Appends to a string or an array that arrives in parts.
pub fn append(target: &mut Value, more: Value) -> Option<()> {
    match (target, more) {
        (_, Value::Null) => {}
        (Value::String(text), Value::String(more)) => text.push_str(&more),
        (Value::Array(list), Value::Array(more)) => list.extend(more),
        (target @ Value::Null, more @ (Value::String(_) | Value::Array(_))) => *target = more,
        _ => return None,
    }
    Some(())
}

/// The object at `index` in an array, which is grown to hold it.
pub fn element_at<'a>(list: &'a mut Value, index: &Value) -> Option<&'a mut Value> {
    const MAX_ELEMENTS: u64 = 1024;
    let index = usize::try_from(index.as_u64().filter(|index| *index < MAX_ELEMENTS)?).ok()?;
    append(list, Value::Array(Vec::new()))?;
    let list = list.as_array_mut()?;
    list.resize(list.len().max(index + 1), Value::Object(Map::new()));
    list.get_mut(index)
}

/// A copy of an object, with some of its members replaced.
pub fn with_members<const N: usize>(object: &Value, members: [(&str, Value); N]) -> Option<Value> {
    let mut copy = object.as_object()?.clone();
    copy.extend(members.map(|(name, value)| (name.to_owned(), value)));
    Some(copy.into())
}
