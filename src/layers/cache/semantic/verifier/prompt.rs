//! Parses a prompt into normalized terms: its content words, each with the preposition and article before it.

use std::ops::Range;

use super::{
    lexicon::{Lexicon, PhraseTable},
    politeness,
    stemming::{canonical_synonym, normalize_spelling, singular},
    tokens,
    tokens::{PromptToken, Separator, TokenKind},
    verbatim, word_order,
};
use crate::{
    policy::MatchLevel,
    runtime::hash::{xxh3_64, xxh3_64_with_seed},
};

/// A prompt in the form that the verifier compares.
#[derive(Debug, Clone)]
pub struct ParsedPrompt {
    pub(super) level: MatchLevel,
    pub(super) form: RequestForm,
    /// The question's auxiliary verb. It is kept apart from the terms, since an indirect question puts it elsewhere.
    pub(super) auxiliary: Option<Auxiliary>,
    pub(super) terms: Vec<PromptTerm>,
    /// Whether the prompt is in mixed case. If so, a lower-case word is deliberate too.
    pub(super) uses_capitals: bool,
    /// The prompt's bytes without greetings and thanks. This is the text to embed.
    pub core: Range<usize>,
}

/// The grammatical form of a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum RequestForm {
    What,
    HowTo,
    Instruction,
    /// A search query, with no grammar.
    Keywords,
    Other,
}

/// An auxiliary verb, whatever its person and number.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Auxiliary {
    Is,
    Was,
    Does,
    Did,
}

/// The article or possessive before a term.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Article {
    None,
    A,
    The,
    Some,
    My,
    Your,
}

/// A content word, number, name or literal.
#[derive(Debug, Clone)]
pub(super) struct PromptTerm {
    /// What is compared: the stem's canonical synonym, or else the stem.
    pub key: String,
    /// The word in lower case, in American spelling and in the singular.
    pub stem: String,
    /// The original text. Empty if a rewrite produced the term.
    pub written: String,
    pub kind: TokenKind,
    pub is_plural: bool,
    /// The preposition or conjunction before the term, `'s` after a possessive, or empty.
    pub connective: &'static str,
    pub article: Article,
    pub separator: Separator,
}

impl PromptTerm {
    /// Whether the term is the first word of a sentence, where a capital does not indicate a name.
    pub fn starts_sentence(&self) -> bool {
        self.separator == Separator::Sentence && self.connective.is_empty() && self.article == Article::None
    }

    pub fn is_name(&self) -> bool {
        !self.starts_sentence() && self.written.starts_with(char::is_uppercase)
    }
}

impl ParsedPrompt {
    /// Tokenizes a prompt, strips its politeness, protects what must match verbatim, and normalizes the rest.
    pub fn parse(prompt: &str, level: MatchLevel) -> Self {
        let (lexicon, mut tokens) = (Lexicon::of(level), tokens::split(prompt));
        let uses_capitals = prompt.contains(char::is_lowercase)
            && tokens.iter().any(|token| token.text != "i" && prompt[token.range.clone()].contains(char::is_uppercase));
        politeness::strip(&mut tokens, lexicon);
        let core = tokens.first().zip(tokens.last()).map_or(0..0, |(first, last)| first.range.start..last.range.end);
        if tokens.iter().all(|token| token.kind != TokenKind::Code) {
            word_order::normalize(&mut tokens, lexicon);
        }
        verbatim::protect(prompt, &mut tokens, lexicon);
        if uses_capitals {
            mark_capitalized_names(prompt, &mut tokens, lexicon);
        }
        let mut tokens = rewrite(&rewrite(&tokens, &lexicon.spelling), &lexicon.phrases);
        if level == MatchLevel::Relaxed && matches!(&tokens[..], [can, i, _, ..] if can.text == "can" && i.text == "i")
        {
            tokens.remove(0);
            "howto".clone_into(&mut tokens[0].text);
        }
        let (form, auxiliary) = take_request_form(&mut tokens, lexicon);
        Self { level, form, auxiliary, terms: terms(prompt, &tokens, form, lexicon), uses_capitals, core }
    }

    /// A copy without the term at `at`. The next term inherits its connective and article, if it has none.
    pub(super) fn without(&self, at: usize) -> Self {
        let mut rest = self.clone();
        let removed = rest.terms.remove(at);
        if let Some(next) =
            rest.terms.get_mut(at).filter(|next| next.connective.is_empty() && next.separator == Separator::Space)
        {
            (next.connective, next.separator) = (removed.connective, removed.separator);
            next.article = if next.article == Article::None { removed.article } else { next.article };
        }
        rest
    }

    /// A copy with two adjacent terms joined into a compound that `other` has, such as "e-mail" into "email".
    pub(super) fn joined_as_in(&self, other: &Self) -> Option<Self> {
        let (at, word) = self.terms.windows(2).enumerate().find_map(|(at, pair)| {
            let may_join = pair[1].separator == Separator::Hyphen
                || self.level == MatchLevel::Relaxed && pair[1].separator == Separator::Space;
            // "Re-sign" is not "resign", nor "any one" "anyone".
            let is_safe = pair[1].connective.is_empty()
                && pair[1].article == Article::None
                && !matches!(&*pair[0].stem, "re" | "co" | "un" | "every" | "any" | "some" | "may");
            let is_joined = |term: &&PromptTerm| term.stem.strip_prefix(&*pair[0].stem) == Some(&pair[1].stem);
            other
                .terms
                .iter()
                .find(is_joined)
                .filter(|term| may_join && is_safe && term.kind == TokenKind::Word)
                .map(|term| (at, term))
        })?;
        let mut joined = self.clone();
        let second = joined.terms.remove(at + 1);
        let first = &joined.terms[at];
        joined.terms[at] = PromptTerm {
            connective: first.connective,
            article: first.article,
            separator: first.separator,
            is_plural: second.is_plural,
            ..word.clone()
        };
        Some(joined)
    }

    /// An order-independent hash of the terms that cannot be reworded. Matching prompts have the same hash.
    pub fn exact_terms_hash(&self) -> u64 {
        let exact = self
            .terms
            .iter()
            .filter(|term| matches!(term.kind, TokenKind::Number | TokenKind::Protected | TokenKind::Literal));
        exact.fold(self.level as u64, |sum, term| sum.wrapping_add(xxh3_64(term.key.as_bytes())))
    }

    /// A 128-bit locality-sensitive hash of the terms, for the index.
    ///
    /// Each term flips three bits, so matching prompts differ in at most [`Self::MAX_SKETCH_DISTANCE`] bits whatever
    /// their length. One of the three depends only on the term's first three letters, which a typo seldom changes.
    pub fn sketch(&self) -> u128 {
        let bit = |bytes: &[u8], seed| 1u128 << (xxh3_64_with_seed(bytes, seed) % 128);
        let keys = self.terms.iter().map(|term| term.key.as_bytes());
        keys.fold(0, |bits, key| bits ^ bit(&key[..key.len().min(3)], 0) ^ bit(key, 1) ^ bit(key, 2))
    }

    /// The largest Hamming distance between the sketches of prompts that may match.
    pub const MAX_SKETCH_DISTANCE: u32 = 14;
}

/// Marks a capitalized function word as a name or part of one: "IT", "vitamin A", "The Who".
fn mark_capitalized_names(prompt: &str, tokens: &mut [PromptToken], lexicon: &Lexicon) {
    let is_title =
        tokens.len() > 3 && tokens.iter().all(|token| !prompt[token.range.clone()].starts_with(char::is_lowercase));
    for token in tokens.iter_mut().filter(|token| token.kind == TokenKind::Word && !is_title) {
        let (written, word) = (&prompt[token.range.clone()], token.text.as_str());
        let is_function_word = matches!(word, "a" | "an" | "the" | "my" | "u") || lexicon.connectives.contains(word);
        let is_capital = |c: char| c.is_uppercase();
        if is_function_word
            && (token.separator == Separator::Space && written.starts_with(is_capital)
                || written.matches(is_capital).count() > 1)
        {
            token.kind = TokenKind::Name;
        }
    }
}

/// Replaces each phrase that `phrases` lists, longest match first. No phrase spans punctuation.
fn rewrite(mut rest: &[PromptToken], phrases: &PhraseTable) -> Vec<PromptToken> {
    let mut tokens = Vec::with_capacity(rest.len());
    while let Some(first) = rest.first() {
        let is_rewritable = |token: &PromptToken| matches!(token.kind, TokenKind::Word | TokenKind::Number);
        let run = rest
            .iter()
            .enumerate()
            .take_while(|(at, token)| is_rewritable(token) && (*at == 0 || !token.follows_punctuation()));
        let (length, replacement) = match phrases.prefixes_of(run.map(|(_, token)| token.text.as_str())).next() {
            // A filler is kept after "not": "not really" differs from "not".
            Some((_, "")) if tokens.last().is_some_and(|last: &PromptToken| last.text == "not") => (1, None),
            Some((length, replacement)) => (length, Some(replacement)),
            None => (1, None),
        };
        match replacement {
            None => tokens.push(first.clone()),
            Some(replacement) => {
                for (at, word) in replacement.split_whitespace().enumerate() {
                    let is_number = word.starts_with(|c: char| c.is_ascii_digit());
                    let kind = if is_number { TokenKind::Number } else { TokenKind::Word };
                    let separator = if at == 0 { first.separator } else { Separator::Space };
                    tokens.push(PromptToken { text: word.to_owned(), range: 0..0, kind, separator });
                }
            }
        }
        rest = &rest[length..];
    }
    tokens
}

/// Classifies the request, and removes the question word and auxiliary verb that the result stands for.
fn take_request_form(tokens: &mut Vec<PromptToken>, lexicon: &Lexicon) -> (RequestForm, Option<Auxiliary>) {
    let is =
        |token: &PromptToken, words: &[&str]| token.kind == TokenKind::Word && words.contains(&token.text.as_str());
    // The question word may follow a fronted phrase, such as "in Python" or "if it rains".
    let is_fronted = tokens
        .first()
        .is_some_and(|first| lexicon.connectives.contains(&*first.text) || lexicon.conjunctions.contains(&*first.text));
    let main_clause = tokens.iter().position(|token| is_fronted && token.separator == Separator::Comma);
    let starts = main_clause.into_iter().chain(0..if is_fronted { 6 } else { 1 }).filter(|at| *at < tokens.len());
    let is_question = |at: &usize| {
        tokens[*at].kind == TokenKind::Word
            && (tokens[*at].text == "howto" || lexicon.questions.contains(&*tokens[*at].text))
    };
    let Some(at) = starts.clone().find(is_question) else {
        let has_grammar = tokens.iter().any(|token| {
            token.kind == TokenKind::Protected
                || lexicon.auxiliaries.contains(&*token.text)
                || is(token, &["a", "an", "the", "i", "my", "me", "you"])
        });
        return match tokens.get(main_clause.unwrap_or(0)) {
            Some(first)
                if lexicon.creation_verbs.contains(&*first.text)
                    || has_grammar && lexicon.instructions.contains(&*first.text) =>
            {
                (RequestForm::Instruction, None)
            }
            _ if has_grammar || tokens.len() < 2 => (RequestForm::Other, None),
            _ => (RequestForm::Keywords, None),
        };
    };
    let verb = (at..tokens.len())
        .find(|at| tokens[*at].kind == TokenKind::Word && lexicon.auxiliaries.contains(&*tokens[*at].text));
    let auxiliary = verb.filter(|_| tokens[at].text != "howto").and_then(|verb| match &*tokens[verb].text {
        "is" | "are" | "am" => Some((verb, Auxiliary::Is)),
        "was" | "were" => Some((verb, Auxiliary::Was)),
        "do" | "does" if verb + 1 < tokens.len() => Some((verb, Auxiliary::Does)),
        "did" if verb + 1 < tokens.len() => Some((verb, Auxiliary::Did)),
        _ => None,
    });
    let form = match &*tokens[at].text {
        "howto" => RequestForm::HowTo,
        "what" | "which" => RequestForm::What,
        _ => RequestForm::Other,
    };
    if let Some((verb, _)) = auxiliary {
        tokens.remove(verb);
    }
    if form != RequestForm::Other {
        let separator = tokens.remove(at).separator;
        tokens.iter_mut().skip(at).take(1).filter(|_| at > 0).for_each(|next| next.separator = separator);
    }
    (form, auxiliary.map(|(_, auxiliary)| auxiliary))
}

/// Folds each connective and article into the term that follows it, and stems the words.
fn terms(prompt: &str, tokens: &[PromptToken], form: RequestForm, lexicon: &Lexicon) -> Vec<PromptTerm> {
    let (mut terms, mut connective, mut article, mut separator) = (Vec::<PromptTerm>::new(), "", Article::None, None);
    for (at, token) in tokens.iter().enumerate() {
        let next =
            tokens.get(at + 1).filter(|next| token.kind == TokenKind::Word && next.separator == Separator::Space);
        let found = match &*token.text {
            "a" if at > 0 && lexicon.labels.contains(&*tokens[at - 1].text) && form != RequestForm::HowTo => None,
            "a" | "an" => Some(Article::A),
            "the" => Some(Article::The),
            "some" | "any" if form != RequestForm::Other && !terms.iter().any(|term| term.key == "not") => {
                Some(Article::Some)
            }
            "my" => Some(Article::My),
            "your" | "our" | "1's" | "one's" if form == RequestForm::HowTo => Some(Article::My),
            "your" => Some(Article::Your),
            _ => None,
        };
        let as_connective = |token: &PromptToken| {
            lexicon.connectives.get(&*token.text).copied().filter(|_| token.kind == TokenKind::Word)
        };
        match (next, found, as_connective(token)) {
            (Some(next), Some(found), _) if article == Article::None && as_connective(next).is_none() => {
                article = found;
            }
            (Some(_), _, Some(found)) if connective.is_empty() && article == Article::None => connective = found,
            _ => {
                let owner = token.text.strip_suffix("'s").filter(|_| token.kind == TokenKind::Word);
                let (stem, is_plural) = match token.kind {
                    TokenKind::Word => singular(&normalize_spelling(owner.unwrap_or(&token.text)), lexicon),
                    _ => (token.text.clone(), false),
                };
                let (written, kind) = (prompt[token.range.clone()].to_owned(), token.kind);
                let separator = separator.take().unwrap_or(token.separator);
                let mut term =
                    PromptTerm { key: stem.clone(), stem, written, kind, is_plural, connective, article, separator };
                if let Some(canonical) = canonical_synonym(&term.stem, lexicon).filter(|_| kind == TokenKind::Word) {
                    term.key = canonical;
                }
                terms.push(term);
                (connective, article) = (if owner.is_some() && next.is_some() { "'s" } else { "" }, Article::None);
                continue;
            }
        }
        separator.get_or_insert(token.separator);
    }
    terms
}
