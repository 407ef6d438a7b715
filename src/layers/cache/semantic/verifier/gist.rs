//! A prompt reduced to the terms that carry its meaning, each with the small words that led up to it.

use std::ops::Range;

use unicode_normalization::{UnicodeNormalization, char::is_combining_mark};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{
    framing,
    lexicon::{Lexicon, Phrases},
    tokens,
    tokens::{Gap, Kind, Token},
};
use crate::policy::MatchLevel;

#[derive(Debug, Clone)]
pub struct Gist {
    pub(super) level: MatchLevel,
    pub(super) opening: Opening,
    /// The verb that makes it a question, which an indirect question has elsewhere.
    pub(super) auxiliary: Option<Auxiliary>,
    pub(super) terms: Vec<Term>,
    /// Its writer used capitals, so their absence means something too.
    pub(super) is_careful: bool,
    /// Where the prompt lies, less its manners.
    pub core: Range<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Opening {
    What,
    HowTo,
    Instruction,
    /// A search query, with no grammar.
    Keywords,
    Other,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Auxiliary {
    Is,
    Was,
    Does,
    Did,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Article {
    None,
    A,
    The,
    Some,
    My,
    Your,
}

#[derive(Debug, Clone)]
pub(super) struct Term {
    /// The same for synonyms, and for one and several.
    pub key: String,
    /// The word itself, in lower case and in the singular.
    pub stem: String,
    /// As it was written. Empty if it has been rewritten.
    pub written: String,
    pub kind: Kind,
    pub is_plural: bool,
    /// Its preposition or conjunction, or nothing.
    pub link: &'static str,
    pub article: Article,
    pub gap: Gap,
}

impl Term {
    /// In its sentence, so that its capital says nothing.
    pub fn is_first(&self) -> bool {
        self.gap == Gap::Stop && self.link.is_empty() && self.article == Article::None
    }

    pub fn is_name(&self) -> bool {
        !self.is_first() && self.written.starts_with(char::is_uppercase)
    }
}

impl Gist {
    pub fn of(prompt: &str, level: MatchLevel) -> Self {
        let (lexicon, mut tokens) = (Lexicon::of(level), tokens::split(prompt));
        let is_careful = prompt.contains(char::is_lowercase)
            && tokens.iter().any(|token| token.text != "i" && prompt[token.range.clone()].contains(char::is_uppercase));
        framing::drop_manners(&mut tokens, lexicon);
        let core = tokens.first().zip(tokens.last()).map_or(0..0, |(first, last)| first.range.start..last.range.end);
        if tokens.iter().all(|token| token.kind != Kind::Code) {
            framing::straighten(&mut tokens, lexicon);
        }
        framing::shield(prompt, &mut tokens, lexicon);
        if is_careful {
            name_capitals(prompt, &mut tokens, lexicon);
        }
        let mut tokens = rewrite(&rewrite(&tokens, &lexicon.spelling), &lexicon.phrases);
        if level == MatchLevel::Relaxed && matches!(&tokens[..], [can, i, _, ..] if can.text == "can" && i.text == "i")
        {
            tokens.remove(0);
            "howto".clone_into(&mut tokens[0].text);
        }
        let (opening, auxiliary) = take_opening(&mut tokens, lexicon);
        Self { level, opening, auxiliary, terms: terms(prompt, &tokens, opening, lexicon), is_careful, core }
    }

    /// The next term takes over the small words that led up to this one, if it has none.
    pub(super) fn without(&self, at: usize) -> Self {
        let mut less = self.clone();
        let gone = less.terms.remove(at);
        if let Some(next) = less.terms.get_mut(at).filter(|next| next.link.is_empty() && next.gap == Gap::Space) {
            (next.link, next.gap) = (gone.link, gone.gap);
            next.article = if next.article == Article::None { gone.article } else { next.article };
        }
        less
    }

    /// With two neighbours written as one word, if `other` has that word.
    pub(super) fn joined_as_in(&self, other: &Self) -> Option<Self> {
        let (at, word) = self.terms.windows(2).enumerate().find_map(|(at, pair)| {
            let may_join = pair[1].gap == Gap::Hyphen || self.level == MatchLevel::Relaxed && pair[1].gap == Gap::Space;
            // "Re-sign" is not "resign", nor "any one" "anyone".
            let is_safe = pair[1].link.is_empty()
                && pair[1].article == Article::None
                && !matches!(&*pair[0].stem, "re" | "co" | "un" | "every" | "any" | "some" | "may");
            let is_joined = |term: &&Term| term.stem.strip_prefix(&*pair[0].stem) == Some(&pair[1].stem);
            other
                .terms
                .iter()
                .find(is_joined)
                .filter(|term| may_join && is_safe && term.kind == Kind::Word)
                .map(|term| (at, term))
        })?;
        let mut joined = self.clone();
        let second = joined.terms.remove(at + 1);
        let first = &joined.terms[at];
        joined.terms[at] = Term {
            link: first.link,
            article: first.article,
            gap: first.gap,
            is_plural: second.is_plural,
            ..word.clone()
        };
        Some(joined)
    }

    /// A hash of the terms that no rewording may touch. Prompts that match have the same one.
    pub fn anchor(&self) -> u64 {
        let rigid = self.terms.iter().filter(|term| matches!(term.kind, Kind::Number | Kind::Fixed | Kind::Literal));
        rigid.fold(self.level as u64, |sum, term| sum.wrapping_add(xxh3_64(term.key.as_bytes())))
    }

    /// Each term flips three bits, so prompts that match differ in at most [`NEAR`](Self::NEAR) however long they
    /// are. One of the three is for its first letters, which a typo seldom touches.
    pub fn sketch(&self) -> u128 {
        let bit = |bytes: &[u8], seed| 1u128 << (xxh3_64_with_seed(bytes, seed) % 128);
        let keys = self.terms.iter().map(|term| term.key.as_bytes());
        keys.fold(0, |bits, key| bits ^ bit(&key[..key.len().min(3)], 0) ^ bit(key, 1) ^ bit(key, 2))
    }

    pub const NEAR: u32 = 14;
}

/// A small word with a capital is a name or part of one: "IT", "vitamin A", "The Who".
fn name_capitals(prompt: &str, tokens: &mut [Token], lexicon: &Lexicon) {
    let is_title =
        tokens.len() > 3 && tokens.iter().all(|token| !prompt[token.range.clone()].starts_with(char::is_lowercase));
    for token in tokens.iter_mut().filter(|token| token.kind == Kind::Word && !is_title) {
        let (written, word) = (&prompt[token.range.clone()], token.text.as_str());
        let is_small = matches!(word, "a" | "an" | "the" | "my" | "u") || lexicon.links.contains(word);
        let is_capital = |c: char| c.is_uppercase();
        if is_small
            && (token.gap == Gap::Space && written.starts_with(is_capital) || written.matches(is_capital).count() > 1)
        {
            token.kind = Kind::Name;
        }
    }
}

fn rewrite(mut rest: &[Token], phrases: &Phrases) -> Vec<Token> {
    let mut tokens = Vec::with_capacity(rest.len());
    while let Some(first) = rest.first() {
        let is_open = |token: &Token| matches!(token.kind, Kind::Word | Kind::Number);
        let run =
            rest.iter().enumerate().take_while(|(at, token)| is_open(token) && (*at == 0 || !token.is_after_pause()));
        let (length, form) = match phrases.starting(run.map(|(_, token)| token.text.as_str())).next() {
            // "Not really" is not "not".
            Some((_, "")) if tokens.last().is_some_and(|last: &Token| last.text == "not") => (1, None),
            Some((length, form)) => (length, Some(form)),
            None => (1, None),
        };
        match form {
            None => tokens.push(first.clone()),
            Some(form) => tokens.extend(form.split_whitespace().enumerate().map(|(at, word)| Token {
                text: word.to_owned(),
                range: 0..0,
                kind: if word.starts_with(|c: char| c.is_ascii_digit()) { Kind::Number } else { Kind::Word },
                gap: if at == 0 { first.gap } else { Gap::Space },
            })),
        }
        rest = &rest[length..];
    }
    tokens
}

/// Takes out the words that only say what kind of request this is.
fn take_opening(tokens: &mut Vec<Token>, lexicon: &Lexicon) -> (Opening, Option<Auxiliary>) {
    let is = |token: &Token, words: &[&str]| token.kind == Kind::Word && words.contains(&token.text.as_str());
    // It may follow a phrase such as "in Python" or "if it rains".
    let is_fronted = tokens
        .first()
        .is_some_and(|first| lexicon.links.contains(&*first.text) || lexicon.conjunctions.contains(&*first.text));
    let main = tokens.iter().position(|token| is_fronted && token.gap == Gap::Comma);
    let starts = main.into_iter().chain(0..if is_fronted { 6 } else { 1 }).filter(|at| *at < tokens.len());
    let is_question = |at: &usize| {
        tokens[*at].kind == Kind::Word
            && (tokens[*at].text == "howto" || lexicon.questions.contains(&*tokens[*at].text))
    };
    let Some(at) = starts.clone().find(is_question) else {
        let has_grammar = tokens.iter().any(|token| {
            token.kind == Kind::Fixed
                || lexicon.auxiliaries.contains(&*token.text)
                || is(token, &["a", "an", "the", "i", "my", "me", "you"])
        });
        return match tokens.get(main.unwrap_or(0)) {
            Some(first)
                if lexicon.commissions.contains(&*first.text)
                    || has_grammar && lexicon.instructions.contains(&*first.text) =>
            {
                (Opening::Instruction, None)
            }
            _ if has_grammar || tokens.len() < 2 => (Opening::Other, None),
            _ => (Opening::Keywords, None),
        };
    };
    let verb = (at..tokens.len())
        .find(|at| tokens[*at].kind == Kind::Word && lexicon.auxiliaries.contains(&*tokens[*at].text));
    let auxiliary = verb.filter(|_| tokens[at].text != "howto").and_then(|verb| match &*tokens[verb].text {
        "is" | "are" | "am" => Some((verb, Auxiliary::Is)),
        "was" | "were" => Some((verb, Auxiliary::Was)),
        "do" | "does" if verb + 1 < tokens.len() => Some((verb, Auxiliary::Does)),
        "did" if verb + 1 < tokens.len() => Some((verb, Auxiliary::Did)),
        _ => None,
    });
    let opening = match &*tokens[at].text {
        "howto" => Opening::HowTo,
        "what" | "which" => Opening::What,
        _ => Opening::Other,
    };
    if let Some((verb, _)) = auxiliary {
        tokens.remove(verb);
    }
    if opening != Opening::Other {
        let gap = tokens.remove(at).gap;
        tokens.iter_mut().skip(at).take(1).filter(|_| at > 0).for_each(|next| next.gap = gap);
    }
    (opening, auxiliary.map(|(_, auxiliary)| auxiliary))
}

fn terms(prompt: &str, tokens: &[Token], opening: Opening, lexicon: &Lexicon) -> Vec<Term> {
    let (mut terms, mut link, mut article, mut gap) = (Vec::<Term>::new(), "", Article::None, None);
    for (at, token) in tokens.iter().enumerate() {
        let next = tokens.get(at + 1).filter(|next| token.kind == Kind::Word && next.gap == Gap::Space);
        let found = match &*token.text {
            "a" if at > 0 && lexicon.labels.contains(&*tokens[at - 1].text) && opening != Opening::HowTo => None,
            "a" | "an" => Some(Article::A),
            "the" => Some(Article::The),
            "some" | "any" if opening != Opening::Other && !terms.iter().any(|term| term.key == "not") => {
                Some(Article::Some)
            }
            "my" => Some(Article::My),
            "your" | "our" | "1's" | "one's" if opening == Opening::HowTo => Some(Article::My),
            "your" => Some(Article::Your),
            _ => None,
        };
        let is_link = |token: &Token| lexicon.links.get(&*token.text).copied().filter(|_| token.kind == Kind::Word);
        match (next, found, is_link(token)) {
            (Some(next), Some(found), _) if article == Article::None && is_link(next).is_none() => article = found,
            (Some(_), _, Some(found)) if link.is_empty() && article == Article::None => link = found,
            _ => {
                let owner = token.text.strip_suffix("'s").filter(|_| token.kind == Kind::Word);
                let (stem, is_plural) = match token.kind {
                    Kind::Word => singular(&american(owner.unwrap_or(&token.text)), lexicon),
                    _ => (token.text.clone(), false),
                };
                let (written, kind) = (prompt[token.range.clone()].to_owned(), token.kind);
                let gap = gap.take().unwrap_or(token.gap);
                let mut term = Term { key: stem.clone(), stem, written, kind, is_plural, link, article, gap };
                if let Some(form) = synonym(&term.stem, lexicon).filter(|_| kind == Kind::Word) {
                    term.key = form;
                }
                terms.push(term);
                (link, article) = (if owner.is_some() && next.is_some() { "'s" } else { "" }, Article::None);
                continue;
            }
        }
        gap.get_or_insert(token.gap);
    }
    terms
}

/// The form that stands for a word, with the word's own ending.
fn synonym(word: &str, lexicon: &Lexicon) -> Option<String> {
    let inflected = || {
        let (root, ending) = ["ed", "ing"].into_iter().find_map(|ending| Some((word.strip_suffix(ending)?, ending)))?;
        let form = lexicon.synonyms.get(root).or_else(|| lexicon.synonyms.get(&*format!("{root}e")))?;
        (root.len() > 2 && !lexicon.whole_words.contains(word))
            .then(|| format!("{}{ending}", form.strip_suffix('e').filter(|rest| rest.len() > 1).unwrap_or(form)))
    };
    lexicon.synonyms.get(word).map(|form| (*form).to_owned()).or_else(inflected)
}

/// Without accents, and without the regular British endings.
fn american(word: &str) -> String {
    const ENDINGS: [(&str, &str); 6] =
        [("our", "or"), ("ise", "ize"), ("isa", "iza"), ("isi", "izi"), ("yse", "yze"), ("tre", "ter")];
    const AFTER: [&str; 12] = ["", "s", "d", "ed", "r", "ng", "ing", "ite", "ites", "tion", "tions", "able"];
    let is_latin = word.chars().all(|c| c < '\u{250}');
    let word: String = if is_latin { word.nfd().filter(|c| !is_combining_mark(*c)).collect() } else { word.to_owned() };
    let respelled = ENDINGS.into_iter().find_map(|(british, american)| {
        let (root, after) = word.rsplit_once(british)?;
        // "Four" and "prise" are words of their own.
        (root.len() >= if british == "tre" { 2 } else { 3 } && AFTER.contains(&after))
            .then(|| format!("{root}{american}{after}"))
    });
    respelled.unwrap_or(word)
}

fn singular(word: &str, lexicon: &Lexicon) -> (String, bool) {
    if let Some(one) = [("children", "child"), ("men", "man"), ("women", "woman"), ("teeth", "tooth"), ("feet", "foot")]
        .iter()
        .find(|(several, _)| *several == word)
    {
        return (one.1.to_owned(), true);
    }
    let is_plural = word.len() > 3
        && word.ends_with('s')
        && !["ss", "us", "is"].iter().any(|ending| word.ends_with(ending))
        && !lexicon.whole_words.contains(word);
    let stem = match word.strip_suffix("ies") {
        _ if !is_plural => word.to_owned(),
        Some(root) if root.len() > 1 && !matches!(root, "mov" | "cook" | "calor") => format!("{root}y"),
        _ if ["sses", "xes", "ches", "shes", "atoes"].iter().any(|ending| word.ends_with(ending)) => {
            word[..word.len() - 2].to_owned()
        }
        _ => word[..word.len() - 1].to_owned(),
    };
    (stem, is_plural)
}
