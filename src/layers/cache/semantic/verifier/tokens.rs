//! The verifier's tokenizer: splits a prompt into words, numbers, names, and text that must match exactly.

use std::ops::Range;

use unicode_normalization::UnicodeNormalization;

/// A token's class, which decides how it may differ between two prompts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TokenKind {
    /// An ordinary word, which the lexicon may rewrite.
    Word,
    Number,
    /// A technical name, such as `node.js`, `EC2` or `C++`.
    Name,
    /// A word that the prompt is about, or that is not English. It is never rewritten, and its case and punctuation may
    /// differ only if one of the prompts does not use capitals.
    Protected,
    /// A flag, a path or an operator.
    Code,
    /// A quotation, code span or other payload, which must match byte for byte.
    Literal,
}

/// The whitespace or punctuation before a token.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Separator {
    Space,
    Hyphen,
    Comma,
    Bracket,
    /// The start of a sentence.
    Sentence,
    /// A colon or a line break, which often introduces the text to be worked on.
    Colon,
}

#[derive(Debug, Clone)]
pub struct PromptToken {
    /// The normalized text: in lower case, except for code and literals.
    pub text: String,
    /// The token's bytes in the prompt. Empty for a token that a rewrite produced.
    pub range: Range<usize>,
    pub kind: TokenKind,
    pub separator: Separator,
}

impl PromptToken {
    /// Whether any separator but a space or a hyphen precedes the token.
    pub fn follows_punctuation(&self) -> bool {
        !matches!(self.separator, Separator::Space | Separator::Hyphen)
    }
}

pub fn split(prompt: &str) -> Vec<PromptToken> {
    let (mut tokens, mut at) = (PromptTokenizer { prompt, found: Vec::new() }, 0);
    while let Some(skipped) = prompt[at..].find(|c: char| !c.is_whitespace()) {
        at += skipped;
        let rest = &prompt[at..];
        if let Some(length) = quotation(rest) {
            tokens.push(at..at + length, TokenKind::Literal);
            at += length;
        } else {
            let length = rest.find(char::is_whitespace).unwrap_or(rest.len());
            tokens.chunk(at, &rest[..length]);
            at += length;
        }
    }
    tokens.found
}

struct PromptTokenizer<'a> {
    prompt: &'a str,
    found: Vec<PromptToken>,
}

impl PromptTokenizer<'_> {
    /// Tokenizes one whitespace-delimited chunk, which starts at byte `at` of the prompt.
    fn chunk(&mut self, at: usize, chunk: &str) {
        let opened = chunk.trim_start_matches(['(', '¿', '¡']);
        let word = opened.trim_end_matches(['.', ',', '?', '!', ';', ':', ')', '…', '？', '。', '！']);
        // A "?" or "!" that stands alone is the subject of the question, and the one in "n!" is an operator.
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
            return self.push(at..at + mark.len(), TokenKind::Code);
        }
        if word.split('-').all(is_word) && (!word.contains('-') || word.chars().count() > 3) {
            let mut at = at + chunk.len() - opened.len();
            for part in word.split('-') {
                self.push(at..at + part.len(), TokenKind::Word);
                at += part.len() + 1;
            }
            return;
        }
        // A number with a hyphenated unit, as in "a 12-week plan".
        if let Some((count, unit)) = word
            .split_once('-')
            .filter(|(count, unit)| number(count) == Some(0..count.len()) && is_word(unit) && unit.len() > 2)
        {
            let at = at + chunk.len() - opened.len();
            self.push(at..at + count.len(), TokenKind::Number);
            return self.push(at + word.len() - unit.len()..at + word.len(), TokenKind::Word);
        }
        let follows_quotation = self.found.last().is_some_and(|last| last.range.end == at);
        let core = if follows_quotation && word.is_empty() { word } else { without_punctuation(chunk) };
        if let Some(number) = number(core) {
            self.push(at..at + number.start, TokenKind::Name);
            self.push(at + number.start..at + number.end, TokenKind::Number);
            self.push(at + number.end..at + core.len(), TokenKind::Word);
        } else {
            let is_name = core.starts_with(char::is_alphanumeric)
                && core.chars().all(|c| c.is_alphanumeric() || ".+#-&'’".contains(c));
            let kind = match core {
                "U.S" | "U.K" | "U.S.A" | "&" | "%" | "w/" | "w/o" => TokenKind::Word,
                _ if is_name => TokenKind::Name,
                _ => TokenKind::Code,
            };
            self.push(at..at + core.len(), kind);
        }
    }

    fn push(&mut self, range: Range<usize>, kind: TokenKind) {
        let written = &self.prompt[range.clone()];
        let is_time =
            written.eq_ignore_ascii_case("am") && self.found.last().is_some_and(|last| last.kind != TokenKind::Word);
        let kind = if is_time { TokenKind::Name } else { kind };
        let text = match kind {
            TokenKind::Word if written == "US" => "usa".to_owned(),
            _ if written.is_empty() => return,
            TokenKind::Number => written.replace(',', ""),
            TokenKind::Code => written.to_owned(),
            TokenKind::Literal => straighten_quotes(written),
            TokenKind::Word | TokenKind::Name | TokenKind::Protected => {
                written.nfc().collect::<String>().to_lowercase().replace('’', "'")
            }
        };
        let separator =
            self.found.last().map_or(Separator::Sentence, |last| match &self.prompt[last.range.end..range.start] {
                "-" => Separator::Hyphen,
                between if between.contains([':', '\n']) => Separator::Colon,
                between if between.contains(['.', '?', '!', '？', '。', '！']) && last.text != "vs" => {
                    Separator::Sentence
                }
                between if between.contains(['(', ')']) => Separator::Bracket,
                between if between.contains([',', ';']) => Separator::Comma,
                _ => Separator::Space,
            });
        self.found.push(PromptToken { text, range, kind, separator });
    }
}

fn is_word(text: &str) -> bool {
    text.starts_with(char::is_alphabetic) && text.chars().all(|c| c.is_alphabetic() || matches!(c, '\'' | '’'))
}

/// Trims trailing punctuation, except what may be part of an expression, as in `5!`, `cd ..` and `x = 1;`.
fn without_punctuation(chunk: &str) -> &str {
    let core = chunk.trim_end_matches([',', '?', ':', '？', '。', '！']);
    let core = core.strip_suffix('.').filter(|rest| rest.ends_with(|c: char| !"./".contains(c))).unwrap_or(core);
    if core.chars().all(|c| matches!(c, '!' | '?' | '—' | '–')) { "" } else { core }
}

/// The range of the number in text such as `$1,200.50` or `5kg`.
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
    const QUOTE_PAIRS: [(&str, &str); 7] =
        [("```", "```"), ("`", "`"), ("\"", "\""), ("“", "”"), ("'", "'"), ("‘", "’"), ("«", "»")];
    let (open, close) = QUOTE_PAIRS.into_iter().find(|(open, _)| text.starts_with(open))?;
    let mut ends = text[open.len()..].match_indices(close).map(|(at, _)| open.len() + at + close.len());
    // A mark that a letter follows is an apostrophe, not a closing quote.
    ends.find(|end| !text[*end..].starts_with(char::is_alphabetic))
}

/// Replaces enclosing curly quotes with straight ones, since keyboards substitute them automatically.
fn straighten_quotes(quotation: &str) -> String {
    let inside = |open, close| quotation.strip_prefix(open)?.strip_suffix(close);
    match (inside('“', '”'), inside('‘', '’')) {
        (Some(text), _) => format!("\"{text}\""),
        (_, Some(text)) => format!("'{text}'"),
        _ => quotation.to_owned(),
    }
}
