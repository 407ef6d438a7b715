//! Pairs off the terms of two prompts that have equally many.

use super::{
    Vocabulary,
    gist::{Article, Auxiliary, Gist, Opening, Term},
    lexicon::Lexicon,
    tokens::{Gap, Kind},
    typo,
    typo::Slip,
};
use crate::policy::MatchLevel;

/// The greatest liberty that was taken.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Liberty {
    /// Case, punctuation, manners, or a set phrase.
    Surface,
    /// A synonym, a preposition or a change of order, which may or may not be harmless where it stands.
    Wording,
    /// This moves an embedding a long way, whatever was meant.
    Typo,
}

pub struct Pairing<'a> {
    pub a: &'a Gist,
    pub b: &'a Gist,
    vocabulary: &'a Vocabulary,
    pub lexicon: &'static Lexicon,
    pub is_relaxed: bool,
}

impl<'a> Pairing<'a> {
    pub fn new(a: &'a Gist, b: &'a Gist, vocabulary: &'a Vocabulary) -> Self {
        Self { a, b, vocabulary, lexicon: Lexicon::of(a.level), is_relaxed: a.level == MatchLevel::Relaxed }
    }

    pub fn whole(&self) -> Option<Liberty> {
        if self.a.terms.len() != self.b.terms.len() || self.a.terms.is_empty() || !self.opens_alike() {
            return None;
        }
        let (mut at, mut liberty, mut exchanges) = (0, Liberty::Surface, if self.is_relaxed { 3u8 } else { 2 });
        while at < self.a.terms.len() {
            let (length, taken) = self.term(at, at).map(|taken| (1, taken)).or_else(|| {
                exchanges = exchanges.checked_sub(1)?;
                self.exchange(at)
            })?;
            (at, liberty) = (at + length, liberty.max(taken));
        }
        Some(liberty)
    }

    pub fn either(&self, opening: Opening) -> bool {
        self.a.opening == opening || self.b.opening == opening
    }

    fn are_careful(&self) -> bool {
        self.a.is_careful && self.b.is_careful
    }

    fn opens_alike(&self) -> bool {
        let have_one_tense = match (self.a.auxiliary, self.b.auxiliary) {
            (Some(Auxiliary::Does | Auxiliary::Is), None) | (None, Some(Auxiliary::Does | Auxiliary::Is)) => true,
            // "How is it formed", "how does it form". The participle still has to pair.
            (Some(Auxiliary::Does), Some(Auxiliary::Is)) | (Some(Auxiliary::Is), Some(Auxiliary::Does)) => {
                self.is_relaxed && self.is_passive()
            }
            (a, b) => a == b,
        };
        (self.either(Opening::Keywords) || self.a.opening == self.b.opening) && have_one_tense
    }

    fn is_passive(&self) -> bool {
        let ends_in_participle = |gist: &Gist| {
            gist.auxiliary == Some(Auxiliary::Is) && gist.terms.last().is_some_and(|last| last.stem.ends_with("ed"))
        };
        self.a.terms[0].key == "how" && ends_in_participle(self.a) != ends_in_participle(self.b)
    }

    /// Pairs two terms, with their links.
    pub fn term(&self, i: usize, j: usize) -> Option<Liberty> {
        let (a, b) = (&self.a.terms[i], &self.b.terms[j]);
        // "Fly a plane" is not "fly in a plane".
        let is_object = i == 1 && self.a.opening == self.b.opening && self.a.opening == Opening::HowTo;
        if is_object && matches!((a.link, b.link), ("", "in" | "on" | "at") | ("in" | "on" | "at", "")) {
            return None;
        }
        let is_idiom =
            || self.a.terms[i.saturating_sub(1)..=i].iter().any(|term| self.lexicon.idioms.contains(&*term.stem));
        // "Portland, Maine", "Portland in Maine".
        let is_address = a.is_name()
            && [(a, b), (b, a)].iter().any(|(x, y)| x.link == "in" && y.link.is_empty() && y.gap == Gap::Comma);
        let link = self
            .link(a.link, b.link)
            .or(is_address.then_some(Liberty::Wording))
            .filter(|liberty| *liberty == Liberty::Surface || !is_idiom())?;
        self.pauses_alike(i, j).then_some(self.word(a, b)?.max(link))
    }

    pub fn link(&self, a: &str, b: &str) -> Option<Liberty> {
        let is_alike = match (a, b) {
            _ if a == b => return Some(Liberty::Surface),
            ("", link) | (link, "") => {
                let is_weak =
                    self.lexicon.weak_links.contains(link) && (link != "and" || self.either(Opening::Keywords));
                is_weak || self.is_relaxed && matches!(link, "and" | "with" | "via" | "through")
            }
            _ => self.lexicon.alike_links.iter().any(|pair| *pair == (a, b) || *pair == (b, a)),
        };
        is_alike.then_some(Liberty::Wording)
    }

    fn pauses_alike(&self, i: usize, j: usize) -> bool {
        let (a, b) = (&self.a.terms[i], &self.b.terms[j]);
        let follows_negation = i > 0 && matches!(&*self.a.terms[i - 1].stem, "no" | "not");
        match (a.gap, b.gap) {
            _ if a.gap == b.gap || i == 0 || j == 0 => true,
            _ if follows_negation || self.a.terms[i - 1].stem == "re" => false,
            (Gap::Bracket, Gap::Space) | (Gap::Space, Gap::Bracket) if !a.is_name() => false,
            _ if !self.are_careful() => true,
            _ if a.kind == Kind::Fixed => false,
            (Gap::Hyphen, _) | (_, Gap::Hyphen) => {
                let before = &self.a.terms[i - 1];
                self.is_relaxed || before.kind == Kind::Number || self.lexicon.prefixes.contains(&*before.stem)
            }
            // "Let's eat, Grandma."
            _ => self.is_relaxed || i + 1 < self.a.terms.len() || !a.link.is_empty() || !b.link.is_empty(),
        }
    }

    /// Pairs two terms, whatever their links.
    pub fn word(&self, a: &Term, b: &Term) -> Option<Liberty> {
        let is_name = a.is_name() || b.is_name();
        let is_short_for = |short: &Term, long: &Term| {
            short.stem.len() <= 4
                && short.stem != short.key
                && long.stem.starts_with(&short.stem[..short.stem.floor_char_boundary(1)])
        };
        let liberty = match () {
            () if a.stem == b.stem => self.cases_alike(a, b).then_some(Liberty::Surface)?,
            () if a.kind != Kind::Word || b.kind != Kind::Word => return None,
            () if a.key == b.key && (!is_name || is_short_for(a, b) || is_short_for(b, a)) => Liberty::Wording,
            () if self.is_typo(a, b) || self.is_typo(b, a) => {
                return self.articles_alike(a, b).then_some(Liberty::Typo);
            }
            () if !is_name && (self.is_gerund(a, b) || self.is_gerund(b, a)) => Liberty::Wording,
            () if self.is_relaxed && self.is_passive() && (is_participle(a, b) || is_participle(b, a)) => {
                Liberty::Wording
            }
            () => return None,
        };
        let number = if a.is_plural == b.is_plural {
            Liberty::Surface
        } else {
            self.numbers_alike(a, b).then_some(Liberty::Wording)?
        };
        self.articles_alike(a, b).then_some(liberty.max(number))
    }

    fn cases_alike(&self, a: &Term, b: &Term) -> bool {
        let is_first = a.is_first() || b.is_first();
        let capitals = |term: &Term| {
            let letters = term.written.chars().take(term.stem.chars().count()).enumerate().skip(is_first.into());
            letters.filter(|(_, letter)| letter.is_uppercase()).map(|(at, _)| at).collect::<Vec<_>>()
        };
        let (ours, theirs) = (capitals(a), capitals(b));
        match a.kind {
            _ if ours == theirs || a.written.is_empty() || b.written.is_empty() || a.kind == Kind::Literal => true,
            _ if self.lexicon.cased.contains(&*a.stem) => false,
            _ if !self.are_careful() => true,
            // "Co" and "CO" are two things, where "tv" and "TV" are one.
            Kind::Word if a.stem.len() <= 2 => {
                a.stem == "i" || a.stem.len() == 2 && (ours.is_empty() || theirs.is_empty())
            }
            // A longer prompt shows which is meant.
            Kind::Word => {
                !self.lexicon.cased_with_care.contains(&*a.stem) || self.a.terms.len() > 3 && a.article == b.article
            }
            Kind::Name => !a.stem.contains('.') && ours.iter().chain(&theirs).all(|at| *at == 0),
            _ => false,
        }
    }

    /// One or several is all the same to a general question, but not to a task, or to one about a thing of one's own.
    fn numbers_alike(&self, a: &Term, b: &Term) -> bool {
        let is_own = a.article == Article::My && b.article == Article::My;
        let is_name = a.is_name() && b.is_name();
        !is_name && !self.either(Opening::Instruction) && (!is_own || self.is_relaxed)
    }

    fn articles_alike(&self, a: &Term, b: &Term) -> bool {
        let is_generic = self.either(Opening::HowTo) || self.either(Opening::Keywords);
        match (a.article, b.article) {
            _ if a.article == b.article => true,
            _ if self.lexicon.institutions.contains(&*a.stem)
                && (!a.link.is_empty()
                    || self.either(Opening::What) && std::ptr::eq(a, &raw const self.a.terms[0]))
                && !self.either(Opening::Keywords) =>
            {
                false
            }
            (Article::My, Article::Your) | (Article::Your, Article::My) => false,
            // "What is my address" is not "what is an address". Further on in a question, it matters less.
            (Article::My | Article::Your, other) | (other, Article::My | Article::Your) => {
                is_generic || other != Article::A && (!a.link.is_empty() || self.is_relaxed && self.a.terms.len() > 2)
            }
            (Article::A, Article::The) | (Article::The, Article::A) => {
                is_generic || self.is_relaxed || self.a.terms.len() > 3 || a.key == "best"
            }
            _ => true,
        }
    }

    fn is_typo(&self, typed: &Term, meant: &Term) -> bool {
        const LONG: usize = 8;
        let [typed_as, meant_as] = [typed, meant].map(|term| term.written.to_lowercase());
        let is_known =
            |term: &Term, written: &str| self.vocabulary.contains(&*term.stem) || self.vocabulary.contains(written);
        let is_name = typed.is_name() || meant.is_name();
        match typo::slip(&typed_as, &meant_as).filter(|_| !is_known(typed, &typed_as) && !self.vocabulary.is_empty()) {
            Some(Slip::Stumble) => {
                meant_as.len() > LONG || !is_name && (meant_as.len() == LONG || is_known(meant, &meant_as))
            }
            Some(Slip::Miss) => {
                (is_known(meant, &meant_as) || self.is_relaxed && meant_as.len() > LONG)
                    && (!is_name || meant_as.len() > LONG)
            }
            None => false,
        }
    }

    fn is_gerund(&self, gerund: &Term, verb: &Term) -> bool {
        let is_verb = |root: &&str| root.len() > 2 && !self.lexicon.whole_words.contains(&*gerund.stem);
        gerund.stem.strip_suffix("ing").filter(is_verb).is_some_and(|root| {
            let is_doubled =
                root.strip_prefix(&*verb.stem).is_some_and(|more| more.len() <= 1 && verb.stem.ends_with(more));
            // "Stop to smoke" is not "stop smoking".
            (verb.link != "to" || !gerund.link.is_empty()) && (is_doubled || verb.stem.strip_suffix('e') == Some(root))
        })
    }
}

fn is_participle(participle: &Term, verb: &Term) -> bool {
    matches!(participle.stem.strip_prefix(&*verb.stem), Some("d" | "ed"))
}
