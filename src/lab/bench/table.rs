//! The rows of a CSV file whose cells may have been typed by hand.
//!
//! The `csv` crate never rejects a quote. It reads `"Hello" in French?` as `Hello in French?`, and after a quote that is not
//! closed it joins rows up to the next one. So each row is checked against its own text.

pub struct Row {
    pub line: u64,
    pub cells: Vec<String>,
    /// It begins a quoted cell that does not end as one, so the rows after it cannot be trusted.
    pub has_unclosed_quote: bool,
}

impl Row {
    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.cells.iter().map(String::as_str)
    }
}

/// The rows that are not blank. A cell that only begins with a quotation keeps its quotes.
pub fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = Row> {
    let mut reader = csv::ReaderBuilder::new();
    let mut reader = reader.delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes());
    let (mut record, mut start, mut line) = (csv::StringRecord::new(), 0, 1);
    let next_row = move || {
        reader.read_record(&mut record).ok().filter(|has_read| *has_read)?;
        let end = usize::try_from(reader.position().byte()).ok()?;
        let source = text.get(std::mem::replace(&mut start, end)..end)?;
        let row = source.trim_start_matches(['\r', '\n']);
        let newlines = |text: &str| text.matches('\n').count() as u64;
        let first_line = line + newlines(source) - newlines(row);
        line += newlines(source);
        let cells = cells_as_written(row.trim_end_matches(['\r', '\n']), &record, delimiter.into());
        let has_unclosed_quote = cells.is_none();
        let cells = cells.unwrap_or_else(|| record.iter().map(str::to_owned).collect());
        Some(Row { line: first_line, cells, has_unclosed_quote })
    };
    std::iter::from_fn(next_row).filter(|row| row.has_unclosed_quote || row.names().any(|cell| !cell.trim().is_empty()))
}

/// Finds each of the `parsed` cells in the row's `source`. `None` if a quote is not closed.
fn cells_as_written(mut source: &str, parsed: &csv::StringRecord, delimiter: char) -> Option<Vec<String>> {
    let mut cells = Vec::new();
    for cell in parsed {
        let quoted_length = if source.starts_with('"') { closing_quote(source)? + 1 } else { 0 };
        let (after, rest) = source[quoted_length..].split_once(delimiter).unwrap_or((&source[quoted_length..], ""));
        let written = &source[..quoted_length + after.len()];
        match quoted_length > 0 && !after.trim().is_empty() {
            true if written.contains(['\n', '\r']) => return None,
            true => cells.push(written.to_owned()),
            false => cells.push(cell.to_owned()),
        }
        source = rest;
    }
    Some(cells)
}

/// The position of the quote that closes the one with which `text` begins. Two quotes in a row stand for one.
fn closing_quote(text: &str) -> Option<usize> {
    let mut quotes = text.match_indices('"').map(|(at, _)| at).skip(1).peekable();
    loop {
        let at = quotes.next()?;
        if quotes.next_if_eq(&(at + 1)).is_none() {
            return Some(at);
        }
    }
}
