//! Phrases that may change places. Any other change of order may swap two roles, which is the commonest wrong hit.

use super::{
    gist::{Article, Gist, Opening, Term},
    pairing::{Liberty, Pairing},
    tokens::{Gap, Kind},
};

/// The most terms that may take part.
const MOST: usize = 24;

/// Two neighbouring phrases of one prompt, which the other has the other way round.
struct Exchange<'a> {
    first: &'a [Term],
    second: &'a [Term],
    is_at_start: bool,
    is_at_end: bool,
    /// What follows cannot be more of the second.
    ends_phrase: bool,
}

impl<'a> Exchange<'a> {
    fn of(gist: &'a Gist, at: usize, first: usize, second: usize) -> Self {
        let next = gist.terms.get(at + first + second);
        Self {
            first: &gist.terms[at..at + first],
            second: &gist.terms[at + first..at + first + second],
            is_at_start: at == 0,
            is_at_end: next.is_none(),
            ends_phrase: next.is_none_or(|next| {
                !matches!(next.link, "" | "of" | "'s") || matches!(next.gap, Gap::Comma | Gap::Bracket | Gap::Stop)
            }),
        }
    }

    /// The links before the first phrase and between the two.
    fn links(&self) -> (&'static str, &'static str) {
        (self.first[0].link, self.second[0].link)
    }
}

fn is_plain(phrase: &[Term]) -> bool {
    phrase[1..].iter().all(|term| {
        term.link.is_empty()
            && (!matches!(term.gap, Gap::Comma | Gap::Bracket | Gap::Stop) || term.kind == Kind::Number)
    })
}

/// Whether a phrase has no links within it but "of".
fn is_single(phrase: &[Term]) -> bool {
    phrase.chunk_by(|_, next| !matches!(next.link, "of" | "'s")).all(is_plain)
}

impl Pairing<'_> {
    /// Pairs the phrases `U V` that begin at `at` in one prompt with `V U` in the other. Returns their length.
    pub fn exchange(&self, at: usize) -> Option<(usize, Liberty)> {
        let room = (self.a.terms.len() - at).min(MOST);
        (2..=room).flat_map(|length| (1..length).map(move |u| (u, length - u))).find_map(|(u, v)| {
            let phrase = |i: usize, j: usize, length: usize| {
                let (head, tail) = (&self.a.terms[i], &self.b.terms[j]);
                let head = Some(()).filter(|()| head.key == tail.key).and_then(|()| self.word(head, tail))?;
                (1..length).try_fold(head, |liberty, step| Some(liberty.max(self.term(i + step, j + step)?)))
            };
            let liberty = phrase(at, at + v, u)?.max(phrase(at + u, at, v)?);
            let (ours, theirs) = (Exchange::of(self.a, at, u, v), Exchange::of(self.b, at, v, u));
            let is_quoted = ours.first.iter().chain(ours.second).any(|term| term.kind == Kind::Fixed);
            let keeps_roles = self.keeps_roles(&ours, &theirs) || self.keeps_roles(&theirs, &ours);
            (keeps_roles && !is_quoted).then_some((u + v, liberty.max(Liberty::Wording)))
        })
    }

    /// `x.first` is `y.second`, and the reverse.
    fn keeps_roles(&self, x: &Exchange<'_>, y: &Exchange<'_>) -> bool {
        self.is_coordination(x, y)
            || self.is_genitive(x, y)
            || self.is_adjunct(x, y)
            || self.is_floating(x, y)
            || self.is_date(x, y)
            || self.is_title(x, y)
            || self.is_query(x, y)
    }

    /// "Cats and dogs", "dogs and cats". Steps and operands have an order.
    fn is_coordination(&self, x: &Exchange<'_>, y: &Exchange<'_>) -> bool {
        let (outer, inner) = x.links();
        let has_number = x.first.iter().chain(x.second).any(|term| term.kind != Kind::Word && term.kind != Kind::Name);
        let is_comparison = (outer == "between" || inner != "and") && x.ends_phrase && y.ends_phrase
            || self.a.terms[0].key == "compare" && x.first.len() == x.second.len();
        let are_names = x.first[0].is_name() && x.second[0].is_name();
        let is_listed = |list: &Exchange<'_>| list.second[0].gap == Gap::Comma && list.links().1.is_empty();
        let is_list = self.is_relaxed && is_listed(x) && is_listed(y) && !x.is_at_end && x.ends_phrase && y.ends_phrase;
        (matches!(inner, "and" | "or" | "vs") || is_list)
            && x.links() == y.links()
            && is_single(x.first)
            && is_single(x.second)
            && !has_number
            && (is_comparison || self.is_relaxed && (are_names || !outer.is_empty() || inner != "and"))
    }

    /// "The symptoms of flu", "flu symptoms".
    fn is_genitive(&self, x: &Exchange<'_>, y: &Exchange<'_>) -> bool {
        let ((outer, inner), (same, joint)) = (x.links(), y.links());
        let head = x.first.last().map_or("", |term| &term.stem);
        let is_source = !matches!(inner, "from" | "by")
            || x.second[0].kind == Kind::Number
            || x.second[0].is_name() && inner == "by";
        let is_short = is_plain(x.first) && x.first.len() <= 4 || self.either(Opening::Keywords);
        matches!(inner, "of" | "for" | "in" | "on" | "at" | "from" | "by")
            && self.link(outer, same).is_some()
            && is_short
            && is_source
            && is_plain(x.second)
            && (x.ends_phrase || self.is_relaxed)
            && (joint == "'s" || joint.is_empty() && !self.lexicon.measures.contains(head))
    }

    /// "In Python, sort a list", "sort a list in Python"; "from A to B", "to B from A". It takes its link along.
    fn is_adjunct(&self, x: &Exchange<'_>, y: &Exchange<'_>) -> bool {
        let ((own, other), (other_there, own_there)) = (x.links(), y.links());
        let is_preposition = |link| {
            matches!(
                link,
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
        let travels =
            self.link(own, own_there).is_some() && other == other_there && is_preposition(own) && !own_there.is_empty();
        // Another of its kind could take over its place.
        let passes_a_twin = x.second.iter().any(|term| term.link == own) && !x.is_at_start;
        let is_fronted = x.is_at_start && other.is_empty();
        let are_neighbours = is_preposition(other) && is_single(x.second) && x.ends_phrase;
        let is_journey = (own, other) == ("from", "to")
            && travels
            && is_plain(x.first)
            && is_plain(x.second)
            && (x.first.len() + x.second.len() == 2);
        let is_set_off = is_fronted && travels && x.second[0].gap == Gap::Comma && y.is_at_end;
        let is_clause = x.is_at_start && y.is_at_end && self.lexicon.conjunctions.contains(&*x.first[0].stem);
        let swaps_sentences =
            x.is_at_start && y.is_at_end && x.second[0].gap == Gap::Stop && y.second[0].gap == Gap::Stop;
        is_clause
            || is_journey
            || is_set_off
            || self.is_relaxed && swaps_sentences
            || travels
                && is_single(x.first)
                && !passes_a_twin
                && (y.ends_phrase && (is_fronted || are_neighbours || self.is_relaxed))
    }

    /// A search query puts its topic anywhere. The other prompt has grammar, so the roles are known.
    fn is_query(&self, x: &Exchange<'_>, y: &Exchange<'_>) -> bool {
        let is_bare = |phrase: &Exchange<'_>| phrase.first.iter().chain(phrase.second).all(|term| term.link.is_empty());
        let has_roles =
            x.first.iter().chain(x.second).any(|term| matches!(term.link, "to" | "from" | "than" | "into" | "by"));
        self.is_relaxed
            && (self.a.opening == Opening::Keywords) != (self.b.opening == Opening::Keywords)
            && is_bare(y)
            && !x.links().1.is_empty()
            && !has_roles
    }

    /// "3 March", "March 3".
    fn is_date(&self, x: &Exchange<'_>, y: &Exchange<'_>) -> bool {
        let ([day], [month]) = (x.first, x.second) else { return false };
        let is_day = day.kind == Kind::Number && day.stem.len() <= 2;
        is_day && self.lexicon.months.contains(&*month.stem) && self.link(day.link, y.first[0].link).is_some()
    }

    /// "The river Thames", "the Thames river".
    fn is_title(&self, x: &Exchange<'_>, y: &Exchange<'_>) -> bool {
        let is_name = x.second.iter().all(|term| term.written.starts_with(char::is_uppercase))
            && is_plain(x.second)
            && x.links() == y.links()
            && x.links().1.is_empty();
        matches!(x.first, [kind] if self.lexicon.titles.contains(&*kind.stem) || self.is_relaxed && kind.article == Article::The && !kind.is_name())
            && is_name
    }

    /// "Quickly thaw it", "thaw it quickly"; "when I should", "when should I".
    fn is_floating(&self, x: &Exchange<'_>, y: &Exchange<'_>) -> bool {
        let [word] = x.first else { return false };
        let is_adverb =
            word.stem.ends_with("ly") && word.stem.len() > 5 && !self.lexicon.decisive.contains(&*word.stem)
                || word.key == "best" && self.either(Opening::What) && is_plain(x.second);
        let is_inverted = self.lexicon.auxiliaries.contains(&*word.stem)
            && is_plain(x.second)
            && x.second.len() <= 2
            && (!x.is_at_start || self.is_relaxed);
        let is_unlinked = x.links() == (y.second[0].link, y.first[0].link) || x.links() == y.links();
        word.kind == Kind::Word
            && !word.is_name()
            && is_unlinked
            && (is_inverted
                || is_adverb
                    && x.second.iter().all(|term| !self.lexicon.decisive.contains(&*term.stem) && term.link != "to"))
    }
}
