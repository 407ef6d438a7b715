//! Cuts a prompt into words, numbers, and text that has to be matched as it stands.

use std::ops::Range;

use unicode_normalization::UnicodeNormalization;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Letters, which the word lists may rewrite.
    Word,
    Number,
    /// Such as `node.js`, `EC2` or `C++`.
    Name,
    /// A word that is quoted, or is not English. Only a careless writer may change its case or its punctuation.
    Fixed,
    /// A flag, a path or an operator.
    Code,
    /// Matched byte for byte.
    Literal,
}

/// What comes before a token.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Gap {
    Space,
    Hyphen,
    Comma,
    Bracket,
    /// The beginning of a sentence.
    Stop,
    /// A colon or a line break, which often brings in the text to be worked on.
    Colon,
}

#[derive(Debug, Clone)]
pub struct Token {
    /// In lower case, unless it is code or a literal.
    pub text: String,
    pub range: Range<usize>,
    pub kind: Kind,
    pub gap: Gap,
}

impl Token {
    pub fn is_after_pause(&self) -> bool {
        !matches!(self.gap, Gap::Space | Gap::Hyphen)
    }
}

pub fn split(prompt: &str) -> Vec<Token> {
    let (mut tokens, mut at) = (Tokens { prompt, found: Vec::new() }, 0);
    while let Some(skipped) = prompt[at..].find(|c: char| !c.is_whitespace()) {
        at += skipped;
        let rest = &prompt[at..];
        if let Some(length) = quotation(rest) {
            tokens.push(at..at + length, Kind::Literal);
            at += length;
        } else {
            let length = rest.find(char::is_whitespace).unwrap_or(rest.len());
            tokens.chunk(at, &rest[..length]);
            at += length;
        }
    }
    tokens.found
}

struct Tokens<'a> {
    prompt: &'a str,
    found: Vec<Token>,
}

impl Tokens<'_> {
    /// Takes all between two spaces.
    fn chunk(&mut self, at: usize, chunk: &str) {
        let opened = chunk.trim_start_matches(['(', '¿', '¡']);
        let word = opened.trim_end_matches(['.', ',', '?', '!', ';', ':', ')', '…', '？', '。', '！']);
        // A mark that stands alone is being asked about, and so is the one in "n!".
        let is_last = self.prompt[at + chunk.len()..].trim().is_empty();
        let is_named = self
            .found
            .last()
            .is_none_or(|last| matches!(&*last.text, "for" | "of" | "is" | "the" | "a" | "and" | "or"));
        let mark = chunk.strip_suffix('?').filter(|rest| !rest.is_empty() && *rest != "?").unwrap_or(chunk);
        let is_factorial =
            word.chars().count() == 1 && !word.eq_ignore_ascii_case("i") && opened[word.len()..].starts_with('!');
        if is_factorial
            || word.is_empty()
                && chunk.contains(['?', '!'])
                && (!is_last || is_named)
                && at > self.found.last().map_or(0, |last| last.range.end)
        {
            return self.push(at..at + mark.len(), Kind::Code);
        }
        if word.split('-').all(is_word) && (!word.contains('-') || word.chars().count() > 3) {
            let mut at = at + chunk.len() - opened.len();
            for part in word.split('-') {
                self.push(at..at + part.len(), Kind::Word);
                at += part.len() + 1;
            }
            return;
        }
        // "A 12-week plan".
        if let Some((count, unit)) = word
            .split_once('-')
            .filter(|(count, unit)| number(count) == Some(0..count.len()) && is_word(unit) && unit.len() > 2)
        {
            let at = at + chunk.len() - opened.len();
            self.push(at..at + count.len(), Kind::Number);
            return self.push(at + word.len() - unit.len()..at + word.len(), Kind::Word);
        }
        let follows_quotation = self.found.last().is_some_and(|last| last.range.end == at);
        let core = if follows_quotation && word.is_empty() { word } else { without_punctuation(chunk) };
        if let Some(number) = number(core) {
            self.push(at..at + number.start, Kind::Name);
            self.push(at + number.start..at + number.end, Kind::Number);
            self.push(at + number.end..at + core.len(), Kind::Word);
        } else {
            let is_name = core.starts_with(char::is_alphanumeric)
                && core.chars().all(|c| c.is_alphanumeric() || ".+#-&'’".contains(c));
            let kind = match core {
                "U.S" | "U.K" | "U.S.A" | "&" | "%" | "w/" | "w/o" => Kind::Word,
                _ if is_name => Kind::Name,
                _ => Kind::Code,
            };
            self.push(at..at + core.len(), kind);
        }
    }

    fn push(&mut self, range: Range<usize>, kind: Kind) {
        let written = &self.prompt[range.clone()];
        let is_time =
            written.eq_ignore_ascii_case("am") && self.found.last().is_some_and(|last| last.kind != Kind::Word);
        let kind = if is_time { Kind::Name } else { kind };
        let text = match kind {
            Kind::Word if written == "US" => "usa".to_owned(),
            _ if written.is_empty() => return,
            Kind::Number => written.replace(',', ""),
            Kind::Code => written.to_owned(),
            Kind::Literal => requoted(written),
            Kind::Word | Kind::Name | Kind::Fixed => written.nfc().collect::<String>().to_lowercase().replace('’', "'"),
        };
        let gap = self.found.last().map_or(Gap::Stop, |last| match &self.prompt[last.range.end..range.start] {
            "-" => Gap::Hyphen,
            between if between.contains([':', '\n']) => Gap::Colon,
            between if between.contains(['.', '?', '!', '？', '。', '！']) && last.text != "vs" => Gap::Stop,
            between if between.contains(['(', ')']) => Gap::Bracket,
            between if between.contains([',', ';']) => Gap::Comma,
            _ => Gap::Space,
        });
        self.found.push(Token { text, range, kind, gap });
    }
}

fn is_word(text: &str) -> bool {
    text.starts_with(char::is_alphabetic) && text.chars().all(|c| c.is_alphabetic() || matches!(c, '\'' | '’'))
}

/// Leaves what may be part of an expression, as in `5!`, `cd ..` and `x = 1;`.
fn without_punctuation(chunk: &str) -> &str {
    let core = chunk.trim_end_matches([',', '?', ':', '？', '。', '！']);
    let core = core.strip_suffix('.').filter(|rest| rest.ends_with(|c: char| !"./".contains(c))).unwrap_or(core);
    if core.chars().all(|c| matches!(c, '!' | '?' | '—' | '–')) { "" } else { core }
}

/// Where the number lies, in text such as `$1,200.50` or `5kg`.
fn number(text: &str) -> Option<Range<usize>> {
    let digits = text.strip_prefix(['$', '€', '£', '₹']).unwrap_or(text);
    let unit = digits.trim_start_matches(|c: char| c.is_ascii_digit() || matches!(c, ',' | '.'));
    let number = &digits[..digits.len() - unit.len()];
    let mut groups = number.split('.').next()?.split(',');
    let is_number = !groups.next()?.is_empty() && groups.all(|group| group.len() == 3);
    let is_plain = number.split('.').skip(1).all(|fraction| !fraction.contains(','));
    (is_number && is_plain && (unit == "%" || unit.chars().all(char::is_alphabetic)))
        .then(|| text.len() - digits.len()..text.len() - unit.len())
}

/// The length of the quotation or code span that `text` begins with.
fn quotation(text: &str) -> Option<usize> {
    const MARKS: [(&str, &str); 7] =
        [("```", "```"), ("`", "`"), ("\"", "\""), ("“", "”"), ("'", "'"), ("‘", "’"), ("«", "»")];
    let (open, close) = MARKS.into_iter().find(|(open, _)| text.starts_with(open))?;
    let mut ends = text[open.len()..].match_indices(close).map(|(at, _)| open.len() + at + close.len());
    // An apostrophe is followed by more of its word.
    ends.find(|end| !text[*end..].starts_with(char::is_alphabetic))
}

/// Keyboards curl quotation marks of their own accord.
fn requoted(quotation: &str) -> String {
    let inside = |open, close| quotation.strip_prefix(open)?.strip_suffix(close);
    match (inside('“', '”'), inside('‘', '’')) {
        (Some(text), _) => format!("\"{text}\""),
        (_, Some(text)) => format!("'{text}'"),
        _ => quotation.to_owned(),
    }
}
