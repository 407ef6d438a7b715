//! Stream conversion for Anthropic's Messages API.

use serde_json::{Value, json};

use super::merge::{append, element_at, into_members, with_members};

pub fn to_whole(events: impl Iterator<Item = Value>) -> Option<Value> {
    let (mut whole, mut input) = (json!({}), Value::Null);
    for event in events {
        let mut event = Value::from(into_members(event)?);
        let (kind, delta) = (event["type"].take(), event["delta"].take());
        match kind.as_str()? {
            "ping" | "message_stop" => {}
            "message_start" => whole = into_members(event["message"].take())?.into(),
            "content_block_start" => {
                *element_at(&mut whole["content"], &event["index"])? =
                    into_members(event["content_block"].clone())?.into();
            }
            "content_block_delta" => {
                let block = element_at(&mut whole["content"], &event["index"])?.as_object_mut()?;
                for (name, more) in into_members(delta)?.into_iter().filter(|(name, _)| name != "type") {
                    match name.as_str() {
                        "text" | "thinking" | "signature" => append(block.entry(name).or_insert(Value::Null), more)?,
                        "partial_json" => append(&mut input, more)?,
                        _ => return None,
                    }
                }
            }
            "content_block_stop" => {
                if let Some(json) = input.take().as_str().filter(|json| !json.is_empty()) {
                    let block = element_at(&mut whole["content"], &event["index"])?.as_object_mut()?;
                    block.insert("input".to_owned(), serde_json::from_str(json).ok()?);
                }
            }
            "message_delta" => {
                whole.as_object_mut()?.extend(into_members(delta)?);
                let counts = into_members(event["usage"].take()).into_iter().flatten();
                whole["usage"].as_object_mut()?.extend(counts.filter(|(_, count)| !count.is_null()));
            }
            _ => return None,
        }
    }
    (whole["stop_reason"].is_string() && input.is_null()).then_some(whole)
}

pub fn to_stream(whole: &Value) -> Option<Vec<Value>> {
    let blank = [("content", json!([])), ("stop_reason", Value::Null), ("stop_sequence", Value::Null)];
    let mut events = vec![json!({"type": "message_start", "message": with_members(whole, blank)?})];
    for (index, block) in whole["content"].as_array()?.iter().enumerate() {
        let delta = |name: &str| json!({"type": format!("{name}_delta"), name: block[name]});
        let (start, deltas) = match block["type"].as_str()? {
            "text" => (with_members(block, [("text", "".into())])?, vec![delta("text")]),
            "thinking" => {
                let signature = block.get("signature").map(|_| delta("signature"));
                (
                    with_members(block, [("thinking", "".into()), ("signature", "".into())])?,
                    [delta("thinking")].into_iter().chain(signature).collect(),
                )
            }
            "tool_use" => {
                let input = json!({"type": "input_json_delta", "partial_json": block["input"].to_string()});
                (with_members(block, [("input", json!({}))])?, vec![input])
            }
            _ => return None,
        };
        events.push(json!({"type": "content_block_start", "index": index, "content_block": start}));
        events
            .extend(deltas.iter().map(|delta| json!({"type": "content_block_delta", "index": index, "delta": delta})));
        events.push(json!({"type": "content_block_stop", "index": index}));
    }
    let ending = json!({"stop_reason": whole["stop_reason"], "stop_sequence": whole["stop_sequence"]});
    events.push(json!({"type": "message_delta", "delta": ending, "usage": whole.get("usage")?}));
    events.push(json!({"type": "message_stop"}));
    Some(events)
}
