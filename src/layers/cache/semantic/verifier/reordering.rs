//! The rules for when two adjacent phrases may swap places.
//!
//! Any other change of order may swap two semantic roles, as in "A to B" and "B to A". That is the most common false
//! hit.

use super::{
    alignment::{Aligner, Variation},
    prompt::{Article, ParsedPrompt, PromptTerm, RequestForm},
    tokens::{Separator, TokenKind},
};

/// The most terms in two swapped phrases together.
const MAX_SWAP_TERMS: usize = 24;

/// Two adjacent phrases of one prompt, which the other prompt has in the opposite order.
struct PhraseSwap<'a> {
    first: &'a [PromptTerm],
    second: &'a [PromptTerm],
    is_at_start: bool,
    is_at_end: bool,
    /// Whether the next term, if any, cannot be a continuation of the second phrase.
    ends_phrase: bool,
}

impl<'a> PhraseSwap<'a> {
    fn of(prompt: &'a ParsedPrompt, at: usize, first: usize, second: usize) -> Self {
        let next = prompt.terms.get(at + first + second);
        Self {
            first: &prompt.terms[at..at + first],
            second: &prompt.terms[at + first..at + first + second],
            is_at_start: at == 0,
            is_at_end: next.is_none(),
            ends_phrase: next.is_none_or(|next| {
                !matches!(next.connective, "" | "of" | "'s")
                    || matches!(next.separator, Separator::Comma | Separator::Bracket | Separator::Sentence)
            }),
        }
    }

    /// The connectives before the first phrase and between the two.
    fn connectives(&self) -> (&'static str, &'static str) {
        (self.first[0].connective, self.second[0].connective)
    }
}

/// Whether a phrase has no connective or punctuation inside it.
fn is_simple_phrase(phrase: &[PromptTerm]) -> bool {
    phrase[1..].iter().all(|term| {
        term.connective.is_empty()
            && (!matches!(term.separator, Separator::Comma | Separator::Bracket | Separator::Sentence)
                || term.kind == TokenKind::Number)
    })
}

/// Whether a phrase is simple, or is simple phrases joined by "of" or a possessive.
fn is_noun_phrase(phrase: &[PromptTerm]) -> bool {
    phrase.chunk_by(|_, next| !matches!(next.connective, "of" | "'s")).all(is_simple_phrase)
}

impl Aligner<'_> {
    /// Matches the phrases `U V` that start at `at` in one prompt with `V U` in the other. Returns their total length.
    pub fn match_swap(&self, at: usize) -> Option<(usize, Variation)> {
        let room = (self.a.terms.len() - at).min(MAX_SWAP_TERMS);
        (2..=room).flat_map(|length| (1..length).map(move |u| (u, length - u))).find_map(|(u, v)| {
            let phrase = |i: usize, j: usize, length: usize| {
                let (head, tail) = (&self.a.terms[i], &self.b.terms[j]);
                let head = Some(()).filter(|()| head.key == tail.key).and_then(|()| self.match_word(head, tail))?;
                (1..length).try_fold(head, |variation, step| Some(variation.max(self.match_term(i + step, j + step)?)))
            };
            let variation = phrase(at, at + v, u)?.max(phrase(at + u, at, v)?);
            let (ours, theirs) = (PhraseSwap::of(self.a, at, u, v), PhraseSwap::of(self.b, at, v, u));
            let is_quoted = ours.first.iter().chain(ours.second).any(|term| term.kind == TokenKind::Protected);
            let keeps_roles = self.keeps_roles(&ours, &theirs) || self.keeps_roles(&theirs, &ours);
            (keeps_roles && !is_quoted).then_some((u + v, variation.max(Variation::Wording)))
        })
    }

    /// Whether any rule allows the swap. `x.first` is the same phrase as `y.second`, and `x.second` as `y.first`.
    fn keeps_roles(&self, x: &PhraseSwap<'_>, y: &PhraseSwap<'_>) -> bool {
        self.is_coordination(x, y)
            || self.is_genitive(x, y)
            || self.is_adjunct(x, y)
            || self.is_movable_word(x, y)
            || self.is_date(x, y)
            || self.is_title(x, y)
            || self.is_query(x, y)
    }

    /// Coordinated phrases: "cats and dogs", "dogs and cats". Steps and operands are excluded, since their order
    /// matters.
    fn is_coordination(&self, x: &PhraseSwap<'_>, y: &PhraseSwap<'_>) -> bool {
        let (outer, inner) = x.connectives();
        let has_number =
            x.first.iter().chain(x.second).any(|term| term.kind != TokenKind::Word && term.kind != TokenKind::Name);
        let is_comparison = (outer == "between" || inner != "and") && x.ends_phrase && y.ends_phrase
            || self.a.terms[0].key == "compare" && x.first.len() == x.second.len();
        let are_names = x.first[0].is_name() && x.second[0].is_name();
        let is_listed =
            |list: &PhraseSwap<'_>| list.second[0].separator == Separator::Comma && list.connectives().1.is_empty();
        let is_list = self.is_relaxed && is_listed(x) && is_listed(y) && !x.is_at_end && x.ends_phrase && y.ends_phrase;
        (matches!(inner, "and" | "or" | "vs") || is_list)
            && x.connectives() == y.connectives()
            && is_noun_phrase(x.first)
            && is_noun_phrase(x.second)
            && !has_number
            && (is_comparison || self.is_relaxed && (are_names || !outer.is_empty() || inner != "and"))
    }

    /// A genitive and its compound: "the symptoms of flu", "flu symptoms".
    fn is_genitive(&self, x: &PhraseSwap<'_>, y: &PhraseSwap<'_>) -> bool {
        let ((outer, inner), (same, joint)) = (x.connectives(), y.connectives());
        let head = x.first.last().map_or("", |term| &term.stem);
        let is_source = !matches!(inner, "from" | "by")
            || x.second[0].kind == TokenKind::Number
            || x.second[0].is_name() && inner == "by";
        let is_short = is_simple_phrase(x.first) && x.first.len() <= 4 || self.either_is(RequestForm::Keywords);
        matches!(inner, "of" | "for" | "in" | "on" | "at" | "from" | "by")
            && self.match_connective(outer, same).is_some()
            && is_short
            && is_source
            && is_simple_phrase(x.second)
            && (x.ends_phrase || self.is_relaxed)
            && (joint == "'s" || joint.is_empty() && !self.lexicon.measures.contains(head))
    }

    /// An adjunct that moves with its preposition: "in Python, sort a list", "sort a list in Python"; "from A to B",
    /// "to B from A".
    fn is_adjunct(&self, x: &PhraseSwap<'_>, y: &PhraseSwap<'_>) -> bool {
        let ((own, other), (other_there, own_there)) = (x.connectives(), y.connectives());
        let is_preposition = |connective| {
            matches!(
                connective,
                "in" | "on"
                    | "at"
                    | "for"
                    | "with"
                    | "from"
                    | "to"
                    | "during"
                    | "after"
                    | "before"
                    | "since"
                    | "by"
                    | "under"
            )
        };
        let moves_with_connective = self.match_connective(own, own_there).is_some()
            && other == other_there
            && is_preposition(own)
            && !own_there.is_empty();
        // Moving past a phrase with the same preposition could exchange their roles.
        let crosses_same_connective = x.second.iter().any(|term| term.connective == own) && !x.is_at_start;
        let is_fronted = x.is_at_start && other.is_empty();
        let are_neighbours = is_preposition(other) && is_noun_phrase(x.second) && x.ends_phrase;
        let is_from_to = (own, other) == ("from", "to")
            && moves_with_connective
            && is_simple_phrase(x.first)
            && is_simple_phrase(x.second)
            && (x.first.len() + x.second.len() == 2);
        let is_set_off =
            is_fronted && moves_with_connective && x.second[0].separator == Separator::Comma && y.is_at_end;
        let is_clause = x.is_at_start && y.is_at_end && self.lexicon.conjunctions.contains(&*x.first[0].stem);
        let swaps_sentences = x.is_at_start
            && y.is_at_end
            && x.second[0].separator == Separator::Sentence
            && y.second[0].separator == Separator::Sentence;
        is_clause
            || is_from_to
            || is_set_off
            || self.is_relaxed && swaps_sentences
            || moves_with_connective
                && is_noun_phrase(x.first)
                && !crosses_same_connective
                && (y.ends_phrase && (is_fronted || are_neighbours || self.is_relaxed))
    }

    /// A keyword search, which may put its topic anywhere. The other prompt must be a sentence, so that the roles are
    /// known.
    fn is_query(&self, x: &PhraseSwap<'_>, y: &PhraseSwap<'_>) -> bool {
        let is_bare =
            |phrase: &PhraseSwap<'_>| phrase.first.iter().chain(phrase.second).all(|term| term.connective.is_empty());
        let has_roles = x
            .first
            .iter()
            .chain(x.second)
            .any(|term| matches!(term.connective, "to" | "from" | "than" | "into" | "by"));
        self.is_relaxed
            && (self.a.form == RequestForm::Keywords) != (self.b.form == RequestForm::Keywords)
            && is_bare(y)
            && !x.connectives().1.is_empty()
            && !has_roles
    }

    /// A day and its month: "3 March", "March 3".
    fn is_date(&self, x: &PhraseSwap<'_>, y: &PhraseSwap<'_>) -> bool {
        let ([day], [month]) = (x.first, x.second) else { return false };
        let is_day = day.kind == TokenKind::Number && day.stem.len() <= 2;
        is_day
            && self.lexicon.months.contains(&*month.stem)
            && self.match_connective(day.connective, y.first[0].connective).is_some()
    }

    /// A name and its title: "the river Thames", "the Thames river".
    fn is_title(&self, x: &PhraseSwap<'_>, y: &PhraseSwap<'_>) -> bool {
        let is_name = x.second.iter().all(|term| term.written.starts_with(char::is_uppercase))
            && is_simple_phrase(x.second)
            && x.connectives() == y.connectives()
            && x.connectives().1.is_empty();
        matches!(x.first, [kind] if self.lexicon.titles.contains(&*kind.stem) || self.is_relaxed && kind.article == Article::The && !kind.is_name())
            && is_name
    }

    /// An adverb or an auxiliary verb: "quickly thaw it", "thaw it quickly"; "when I should", "when should I".
    fn is_movable_word(&self, x: &PhraseSwap<'_>, y: &PhraseSwap<'_>) -> bool {
        let [word] = x.first else { return false };
        let is_adverb =
            word.stem.ends_with("ly") && word.stem.len() > 5 && !self.lexicon.significant.contains(&*word.stem)
                || word.key == "best" && self.either_is(RequestForm::What) && is_simple_phrase(x.second);
        let is_inverted = self.lexicon.auxiliaries.contains(&*word.stem)
            && is_simple_phrase(x.second)
            && x.second.len() <= 2
            && (!x.is_at_start || self.is_relaxed);
        let keeps_connectives =
            x.connectives() == (y.second[0].connective, y.first[0].connective) || x.connectives() == y.connectives();
        word.kind == TokenKind::Word
            && !word.is_name()
            && keeps_connectives
            && (is_inverted
                || is_adverb
                    && x.second
                        .iter()
                        .all(|term| !self.lexicon.significant.contains(&*term.stem) && term.connective != "to"))
    }
}
