//! Aligns the terms of two prompts one to one, and classifies how much the aligned terms differ.
//!
//! Each `match_` method returns the variation between its two arguments, or `None` if they may differ in meaning.

use super::{
    Vocabulary,
    lexicon::Lexicon,
    prompt::{Article, Auxiliary, ParsedPrompt, PromptTerm, RequestForm},
    tokens::{Separator, TokenKind},
    typo,
    typo::TypoKind,
};
use crate::policy::MatchLevel;

/// A class of allowed difference. The largest in an alignment sets the similarity threshold.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Variation {
    /// Case, punctuation, politeness, or a set phrase.
    Surface,
    /// A synonym, a preposition or a change of order, which may or may not be harmless in its context.
    Wording,
    /// A misspelling, which moves an embedding far even though the meaning is the same.
    Typo,
}

/// Two prompts under comparison.
pub struct Aligner<'a> {
    pub a: &'a ParsedPrompt,
    pub b: &'a ParsedPrompt,
    vocabulary: &'a Vocabulary,
    pub lexicon: &'static Lexicon,
    pub is_relaxed: bool,
}

impl<'a> Aligner<'a> {
    pub fn new(a: &'a ParsedPrompt, b: &'a ParsedPrompt, vocabulary: &'a Vocabulary) -> Self {
        Self { a, b, vocabulary, lexicon: Lexicon::of(a.level), is_relaxed: a.level == MatchLevel::Relaxed }
    }

    /// Aligns all terms, with up to two swaps of adjacent phrases, or three if relaxed. Returns the largest variation.
    pub fn align(&self) -> Option<Variation> {
        if self.a.terms.len() != self.b.terms.len() || self.a.terms.is_empty() || !self.forms_match() {
            return None;
        }
        let (mut at, mut variation, mut swaps_left) = (0, Variation::Surface, if self.is_relaxed { 3u8 } else { 2 });
        while at < self.a.terms.len() {
            let (length, taken) = self.match_term(at, at).map(|taken| (1, taken)).or_else(|| {
                swaps_left = swaps_left.checked_sub(1)?;
                self.match_swap(at)
            })?;
            (at, variation) = (at + length, variation.max(taken));
        }
        Some(variation)
    }

    pub fn either_is(&self, form: RequestForm) -> bool {
        self.a.form == form || self.b.form == form
    }

    fn both_use_capitals(&self) -> bool {
        self.a.uses_capitals && self.b.uses_capitals
    }

    /// Whether the prompts are the same kind of request, in the same tense.
    fn forms_match(&self) -> bool {
        let have_one_tense = match (self.a.auxiliary, self.b.auxiliary) {
            (Some(Auxiliary::Does | Auxiliary::Is), None) | (None, Some(Auxiliary::Does | Auxiliary::Is)) => true,
            // "How is it formed" may match "how does it form", provided that the participle matches the verb.
            (Some(Auxiliary::Does), Some(Auxiliary::Is)) | (Some(Auxiliary::Is), Some(Auxiliary::Does)) => {
                self.is_relaxed && self.is_passive()
            }
            (a, b) => a == b,
        };
        (self.either_is(RequestForm::Keywords) || self.a.form == self.b.form) && have_one_tense
    }

    /// Whether these are "how" questions of which exactly one is in the passive voice.
    fn is_passive(&self) -> bool {
        let ends_in_participle = |prompt: &ParsedPrompt| {
            prompt.auxiliary == Some(Auxiliary::Is) && prompt.terms.last().is_some_and(|last| last.stem.ends_with("ed"))
        };
        self.a.terms[0].key == "how" && ends_in_participle(self.a) != ends_in_participle(self.b)
    }

    /// Matches term `i` of `a` with term `j` of `b`, including their connectives and separators.
    pub fn match_term(&self, i: usize, j: usize) -> Option<Variation> {
        let (a, b) = (&self.a.terms[i], &self.b.terms[j]);
        // "Fly a plane" is not "fly in a plane".
        let is_object = i == 1 && self.a.form == self.b.form && self.a.form == RequestForm::HowTo;
        if is_object && matches!((a.connective, b.connective), ("", "in" | "on" | "at") | ("in" | "on" | "at", "")) {
            return None;
        }
        let is_idiom =
            || self.a.terms[i.saturating_sub(1)..=i].iter().any(|term| self.lexicon.idioms.contains(&*term.stem));
        // "Portland, Maine" matches "Portland in Maine".
        let is_address = a.is_name()
            && [(a, b), (b, a)]
                .iter()
                .any(|(x, y)| x.connective == "in" && y.connective.is_empty() && y.separator == Separator::Comma);
        let connective = self
            .match_connective(a.connective, b.connective)
            .or(is_address.then_some(Variation::Wording))
            .filter(|variation| *variation == Variation::Surface || !is_idiom())?;
        self.separators_match(i, j).then_some(self.match_word(a, b)?.max(connective))
    }

    pub fn match_connective(&self, a: &str, b: &str) -> Option<Variation> {
        let is_alike = match (a, b) {
            _ if a == b => return Some(Variation::Surface),
            ("", connective) | (connective, "") => {
                let is_weak = self.lexicon.omissible_connectives.contains(connective)
                    && (connective != "and" || self.either_is(RequestForm::Keywords));
                is_weak || self.is_relaxed && matches!(connective, "and" | "with" | "via" | "through")
            }
            _ => self.lexicon.equivalent_connectives.iter().any(|pair| *pair == (a, b) || *pair == (b, a)),
        };
        is_alike.then_some(Variation::Wording)
    }

    fn separators_match(&self, i: usize, j: usize) -> bool {
        let (a, b) = (&self.a.terms[i], &self.b.terms[j]);
        let follows_negation = i > 0 && matches!(&*self.a.terms[i - 1].stem, "no" | "not");
        match (a.separator, b.separator) {
            _ if a.separator == b.separator || i == 0 || j == 0 => true,
            _ if follows_negation || self.a.terms[i - 1].stem == "re" => false,
            (Separator::Bracket, Separator::Space) | (Separator::Space, Separator::Bracket) if !a.is_name() => false,
            _ if !self.both_use_capitals() => true,
            _ if a.kind == TokenKind::Protected => false,
            (Separator::Hyphen, _) | (_, Separator::Hyphen) => {
                let before = &self.a.terms[i - 1];
                self.is_relaxed || before.kind == TokenKind::Number || self.lexicon.prefixes.contains(&*before.stem)
            }
            // A comma before the last word can change the meaning: "Let's eat, Grandma."
            _ => self.is_relaxed || i + 1 < self.a.terms.len() || !a.connective.is_empty() || !b.connective.is_empty(),
        }
    }

    /// Matches two terms and their articles, ignoring their connectives.
    pub fn match_word(&self, a: &PromptTerm, b: &PromptTerm) -> Option<Variation> {
        let is_name = a.is_name() || b.is_name();
        let is_short_for = |short: &PromptTerm, long: &PromptTerm| {
            short.stem.len() <= 4
                && short.stem != short.key
                && long.stem.starts_with(&short.stem[..short.stem.floor_char_boundary(1)])
        };
        let variation = match () {
            () if a.stem == b.stem => self.cases_match(a, b).then_some(Variation::Surface)?,
            () if a.kind != TokenKind::Word || b.kind != TokenKind::Word => return None,
            () if a.key == b.key && (!is_name || is_short_for(a, b) || is_short_for(b, a)) => Variation::Wording,
            () if self.is_typo(a, b) || self.is_typo(b, a) => {
                return self.articles_match(a, b).then_some(Variation::Typo);
            }
            () if !is_name && (self.is_gerund(a, b) || self.is_gerund(b, a)) => Variation::Wording,
            () if self.is_relaxed && self.is_passive() && (is_participle(a, b) || is_participle(b, a)) => {
                Variation::Wording
            }
            () => return None,
        };
        let number = if a.is_plural == b.is_plural {
            Variation::Surface
        } else {
            self.plurality_may_differ(a, b).then_some(Variation::Wording)?
        };
        self.articles_match(a, b).then_some(variation.max(number))
    }

    fn cases_match(&self, a: &PromptTerm, b: &PromptTerm) -> bool {
        let starts_sentence = a.starts_sentence() || b.starts_sentence();
        let capitals = |term: &PromptTerm| {
            let letters = term.written.chars().take(term.stem.chars().count()).enumerate().skip(starts_sentence.into());
            letters.filter(|(_, letter)| letter.is_uppercase()).map(|(at, _)| at).collect::<Vec<_>>()
        };
        let (ours, theirs) = (capitals(a), capitals(b));
        match a.kind {
            _ if ours == theirs || a.written.is_empty() || b.written.is_empty() || a.kind == TokenKind::Literal => true,
            _ if self.lexicon.case_sensitive.contains(&*a.stem) => false,
            _ if !self.both_use_capitals() => true,
            // "Co" and "CO" are different things, whereas "tv" and "TV" are the same.
            TokenKind::Word if a.stem.len() <= 2 => {
                a.stem == "i" || a.stem.len() == 2 && (ours.is_empty() || theirs.is_empty())
            }
            // In a longer prompt, the context shows which sense is meant.
            TokenKind::Word => {
                !self.lexicon.sometimes_case_sensitive.contains(&*a.stem)
                    || self.a.terms.len() > 3 && a.article == b.article
            }
            TokenKind::Name => !a.stem.contains('.') && ours.iter().chain(&theirs).all(|at| *at == 0),
            _ => false,
        }
    }

    /// Singular and plural are equivalent in a general question, but not in an instruction, a name, or a question about
    /// something of the writer's own.
    fn plurality_may_differ(&self, a: &PromptTerm, b: &PromptTerm) -> bool {
        let is_own = a.article == Article::My && b.article == Article::My;
        let is_name = a.is_name() && b.is_name();
        !is_name && !self.either_is(RequestForm::Instruction) && (!is_own || self.is_relaxed)
    }

    fn articles_match(&self, a: &PromptTerm, b: &PromptTerm) -> bool {
        let is_generic = self.either_is(RequestForm::HowTo) || self.either_is(RequestForm::Keywords);
        match (a.article, b.article) {
            _ if a.article == b.article => true,
            _ if self.lexicon.institutions.contains(&*a.stem)
                && (!a.connective.is_empty()
                    || self.either_is(RequestForm::What) && std::ptr::eq(a, &raw const self.a.terms[0]))
                && !self.either_is(RequestForm::Keywords) =>
            {
                false
            }
            (Article::My, Article::Your) | (Article::Your, Article::My) => false,
            // "What is my address" is not "what is an address". Later in a question, the possessive matters less.
            (Article::My | Article::Your, other) | (other, Article::My | Article::Your) => {
                is_generic
                    || other != Article::A && (!a.connective.is_empty() || self.is_relaxed && self.a.terms.len() > 2)
            }
            (Article::A, Article::The) | (Article::The, Article::A) => {
                is_generic || self.is_relaxed || self.a.terms.len() > 3 || a.key == "best"
            }
            _ => true,
        }
    }

    /// Whether `typed` is an unknown word that is a plausible misspelling of `meant`.
    fn is_typo(&self, typed: &PromptTerm, meant: &PromptTerm) -> bool {
        const LONG_WORD_LENGTH: usize = 8;
        let [typed_as, meant_as] = [typed, meant].map(|term| term.written.to_lowercase());
        let is_known = |term: &PromptTerm, written: &str| {
            self.vocabulary.contains(&*term.stem) || self.vocabulary.contains(written)
        };
        let is_name = typed.is_name() || meant.is_name();
        match typo::classify(&typed_as, &meant_as)
            .filter(|_| !is_known(typed, &typed_as) && !self.vocabulary.is_empty())
        {
            Some(TypoKind::SwapOrRepeat) => {
                meant_as.len() > LONG_WORD_LENGTH
                    || !is_name && (meant_as.len() == LONG_WORD_LENGTH || is_known(meant, &meant_as))
            }
            Some(TypoKind::SingleEdit) => {
                (is_known(meant, &meant_as) || self.is_relaxed && meant_as.len() > LONG_WORD_LENGTH)
                    && (!is_name || meant_as.len() > LONG_WORD_LENGTH)
            }
            None => false,
        }
    }

    /// Whether `gerund` is the "-ing" form of `verb`, and can replace it here.
    fn is_gerund(&self, gerund: &PromptTerm, verb: &PromptTerm) -> bool {
        let is_verb = |root: &&str| root.len() > 2 && !self.lexicon.stemming_exceptions.contains(&*gerund.stem);
        gerund.stem.strip_suffix("ing").filter(is_verb).is_some_and(|root| {
            let is_doubled =
                root.strip_prefix(&*verb.stem).is_some_and(|more| more.len() <= 1 && verb.stem.ends_with(more));
            // "Stop to smoke" is not "stop smoking".
            (verb.connective != "to" || !gerund.connective.is_empty())
                && (is_doubled || verb.stem.strip_suffix('e') == Some(root))
        })
    }
}

fn is_participle(participle: &PromptTerm, verb: &PromptTerm) -> bool {
    matches!(participle.stem.strip_prefix(&*verb.stem), Some("d" | "ed"))
}
