//! Finds the models that a caller names in WebSocket messages, such as the realtime API's `session.update`.

use std::io::Cursor;

use bytes::{Bytes, BytesMut};
use tungstenite::protocol::frame::{
    FrameHeader,
    coding::{Data, OpCode},
};

use super::json::{self, JsonReader, JsonResult};

const MAX_MESSAGE_BYTES: usize = 16 << 20;

/// A close frame with the status 1008, "policy violation".
pub const POLICY_VIOLATION: &[u8] = &[0x88, 2, 0x03, 0xf0];

/// Holds back a caller's frames until they make a whole message.
#[derive(Default)]
pub struct MessageBuffer {
    pub frames: BytesMut,
    /// How much of `frames` has been parsed.
    parsed: usize,
    /// The unmasked data of the message so far.
    data: Vec<u8>,
    is_in_message: bool,
    is_binary: bool,
}

/// A message or a control frame.
pub struct CallerMessage {
    /// Its frames, as they were sent.
    pub frames: Bytes,
    pub models: Vec<String>,
}

impl MessageBuffer {
    /// The next whole message. `Err` says why one cannot be checked.
    pub fn next_message(&mut self) -> Result<Option<CallerMessage>, &'static str> {
        loop {
            let mut cursor = Cursor::new(&self.frames[self.parsed..]);
            let Some((header, length)) = FrameHeader::parse(&mut cursor).map_err(|_| "a frame is malformed")? else {
                return Ok(None);
            };
            let offset = |bytes: u64| usize::try_from(bytes).unwrap_or(usize::MAX);
            let start = self.parsed + offset(cursor.position());
            let end = start.saturating_add(offset(length));
            if end > MAX_MESSAGE_BYTES || header.rsv1 {
                return Err("a message is compressed, or larger than 16 MiB");
            }
            let Some(payload) = self.frames.get(start..end) else { return Ok(None) };
            if let OpCode::Data(kind) = header.opcode {
                self.is_binary = kind == Data::Binary || kind == Data::Continue && self.is_binary;
                let mask = header.mask.unwrap_or_default().into_iter().cycle();
                self.data.extend(payload.iter().zip(mask).map(|(byte, mask)| byte ^ mask));
                self.is_in_message = !header.is_final;
            }
            self.parsed = end;
            if !self.is_in_message {
                // Audio may happen to begin as JSON does.
                let models = models_in(&std::mem::take(&mut self.data))
                    .or_else(|problem| if self.is_binary { Ok(Vec::new()) } else { Err(problem) })?;
                let frames = self.frames.split_to(std::mem::take(&mut self.parsed)).freeze();
                return Ok(Some(CallerMessage { frames, models }));
            }
        }
    }
}

/// Every `model` in a JSON object and in the objects that are its members. Other data names none.
fn models_in(data: &[u8]) -> Result<Vec<String>, &'static str> {
    fn visit(reader: &mut JsonReader<'_>, models: &mut Vec<String>) -> JsonResult {
        reader.members(|reader, name| match name {
            "model" if !reader.at_object() => reader.value().map(|model| models.extend(model.text().map(String::from))),
            _ => visit(reader, models),
        })
    }
    let mut models = Vec::new();
    if json::strip_bom(data).trim_ascii_start().starts_with(b"{") {
        json::read(data, |reader| visit(reader, &mut models)).map_err(|_| "a message is not valid JSON")?;
    }
    Ok(models)
}
