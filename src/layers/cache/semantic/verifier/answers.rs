//! Looks for a plain contradiction between two answers, which need not have the same words.

use std::collections::HashSet;

use super::{
    gist::Gist,
    tokens::{Gap, Kind},
};
use crate::policy::MatchLevel;

/// Answers that have less than this share of the shorter one's words in common are about different things.
const LEAST_OVERLAP: f64 = 0.4;

/// An answer's first sentence usually holds its point, so that is where numbers, names and negation are compared.
pub fn may_agree(a: &str, b: &str) -> bool {
    let [a, b] = [a, b].map(|answer| Gist::of(&answer.replace([':', '\n', '*', '#'], " "), MatchLevel::Relaxed));
    let (a, b) = (Claims::of(&a), Claims::of(&b));
    let shared = a.words.intersection(&b.words).count() as f64 / a.words.len().min(b.words.len()) as f64;
    let are_nested = a.facts.is_subset(&b.words) || b.facts.is_subset(&a.words);
    let is_negated = |ours: &Claims<'_>, theirs: &Claims<'_>| {
        ours.words
            .difference(&theirs.words)
            .filter_map(|word| word.strip_prefix("un").or(word.strip_prefix("in")))
            .any(|root| root.len() > 3 && theirs.words.contains(root))
    };
    a.is_negative == b.is_negative
        && !is_negated(&a, &b)
        && !is_negated(&b, &a)
        && are_nested
        && shared >= LEAST_OVERLAP
}

struct Claims<'a> {
    words: HashSet<&'a str>,
    facts: HashSet<&'a str>,
    is_negative: bool,
}

impl<'a> Claims<'a> {
    fn of(answer: &'a Gist) -> Self {
        let sentence = answer
            .terms
            .iter()
            .enumerate()
            .take_while(|(at, term)| *at < 3 || term.gap != Gap::Stop)
            .map(|(_, term)| term);
        let facts = sentence.clone().filter(|term| term.is_name() || !matches!(term.kind, Kind::Word | Kind::Fixed));
        Self {
            words: answer.terms.iter().map(|term| &*term.key).collect(),
            facts: facts.map(|term| &*term.key).collect(),
            is_negative: sentence
                .clone()
                .any(|term| matches!(&*term.key, "no" | "not" | "never" | "false") || term.key.ends_with("n't")),
        }
    }
}
