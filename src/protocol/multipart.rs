//! Finds a field in a `multipart/form-data` body, without touching the rest.

use std::ops::Range;

use memchr::memmem;

/// A part whose headers are longer than this is skipped.
const MAX_PART_HEADER_BYTES: usize = 4096;

/// The byte range of the value of the field `name`. `None` if it is absent or the body is not a form.
///
/// A repeated field is an error, whose message is for the caller.
pub fn field(content_type: &str, body: &[u8], name: &str) -> Result<Option<Range<usize>>, String> {
    let Some(boundary) = boundary(content_type) else {
        return Ok(None);
    };
    let delimiter = format!("\r\n--{boundary}");
    let mut found = None;
    // The first delimiter needs no line break, so the first part's headers include it.
    let mut start = 0;
    for end in memmem::find_iter(body, &delimiter) {
        let part = &body[start..end];
        if let Some(head) = memmem::find(&part[..part.len().min(MAX_PART_HEADER_BYTES)], b"\r\n\r\n")
            && has_field_name(&String::from_utf8_lossy(&part[..head]), name)
            && found.replace(start + head + 4..end).is_some()
        {
            return Err(format!("`{name}` appears more than once in the form; send it once"));
        }
        start = end + delimiter.len();
    }
    Ok(found)
}

/// The `boundary` parameter of a `Content-Type`.
pub fn boundary(content_type: &str) -> Option<&str> {
    parameter(content_type, "boundary").filter(|text| !text.is_empty())
}

/// Whether a part's headers give it this field name.
fn has_field_name(head: &str, name: &str) -> bool {
    head.lines().filter_map(|line| line.split_once(':')).any(|(header, value)| {
        header.eq_ignore_ascii_case("content-disposition") && parameter(value, "name") == Some(name)
    })
}

fn parameter<'a>(header: &'a str, name: &str) -> Option<&'a str> {
    let mut parameters = header.split(';').skip(1).filter_map(|pair| pair.split_once('='));
    let (_, value) = parameters.find(|(key, _)| key.trim().eq_ignore_ascii_case(name))?;
    Some(value.trim().trim_matches('"'))
}
