//! The text of a streamed answer, kept for resuming it.

use super::{bounded_string, fields::PayloadFields};

/// The answer so far, kept so that another engine can continue it if the stream breaks.
#[derive(Debug, Default, Clone)]
#[expect(clippy::struct_excessive_bools, reason = "independent observations")]
pub struct PartialAnswer {
    /// JSON-escaped, without quotes.
    pub text: String,
    /// The answer is more than one run of plain text (it has reasoning or a tool call, say), or is too long to keep.
    pub is_unresumable: bool,
    /// Its engine cannot continue from a text, so any text makes it unresumable.
    pub must_stay_empty: bool,
    /// The engine's running count at the event that brought the last of the text, if it gives one.
    pub tokens: Option<u64>,
    /// In the Responses API: the id of the text's item, and the `sequence_number` of the last event.
    pub item_id: Option<String>,
    pub sequence: Option<u64>,
    /// Whether the first content block or part has been started, and stopped.
    pub is_block_opened: bool,
    pub is_block_closed: bool,
}

impl PartialAnswer {
    const MAX_BYTES: usize = 1 << 20;

    /// Frees the text, and marks the answer as one that cannot be resumed.
    pub fn discard(&mut self) {
        (self.is_unresumable, self.text) = (true, String::new());
    }

    /// `None` if it ends between the halves of a surrogate pair.
    pub fn unescaped(&self) -> Option<String> {
        serde_json::from_str(&format!(r#""{}""#, self.text)).ok()
    }

    pub fn push_text(&mut self, text: &str) {
        if self.is_unresumable || self.must_stay_empty || self.text.len() + text.len() > Self::MAX_BYTES {
            self.discard();
        } else {
            self.text.push_str(text);
        }
    }

    pub(super) fn add(&mut self, kind: &[u8], fields: &PayloadFields<'_>, running_count: Option<u64>) {
        let opens_block = matches!(kind, b"content_block_start" | b"response.content_part.added");
        let is_other_delta =
            kind.starts_with(b"response.") && fields.has_token && kind != b"response.output_text.delta";
        self.is_unresumable |= fields.has_other_output || is_other_delta || opens_block && self.is_block_opened;
        self.is_block_opened |= opens_block;
        self.item_id = self.item_id.take().or_else(|| bounded_string(fields.item_id?));
        self.sequence = fields.sequence.or(self.sequence);
        if !fields.text.is_empty() {
            self.push_text(fields.text);
            self.tokens = running_count.filter(|_| fields.has_usage);
        }
    }
}
