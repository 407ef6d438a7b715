//! A heuristic check for contradictions between two answers, which may be worded differently. Audits use it.

use std::collections::HashSet;

use super::{
    prompt::ParsedPrompt,
    tokens::{Separator, TokenKind},
};
use crate::policy::MatchLevel;

/// The lowest overlap coefficient, `|A ∩ B| / min(|A|, |B|)`, for the words of two answers on the same subject.
const MIN_WORD_OVERLAP: f64 = 0.4;

/// False if the answers share few words, or differ in numbers, names or negation. Those are compared in the first
/// sentence, which usually holds an answer's point.
pub fn may_agree(a: &str, b: &str) -> bool {
    let [a, b] =
        [a, b].map(|answer| ParsedPrompt::parse(&answer.replace([':', '\n', '*', '#'], " "), MatchLevel::Relaxed));
    let (a, b) = (AnswerFacts::of(&a), AnswerFacts::of(&b));
    let shared = a.words.intersection(&b.words).count() as f64 / a.words.len().min(b.words.len()) as f64;
    let are_nested = a.facts.is_subset(&b.words) || b.facts.is_subset(&a.words);
    let is_negated = |ours: &AnswerFacts<'_>, theirs: &AnswerFacts<'_>| {
        ours.words
            .difference(&theirs.words)
            .filter_map(|word| word.strip_prefix("un").or(word.strip_prefix("in")))
            .any(|root| root.len() > 3 && theirs.words.contains(root))
    };
    a.is_negative == b.is_negative
        && !is_negated(&a, &b)
        && !is_negated(&b, &a)
        && are_nested
        && shared >= MIN_WORD_OVERLAP
}

/// What is compared of an answer.
struct AnswerFacts<'a> {
    words: HashSet<&'a str>,
    /// The names, numbers, code and quotations in the first sentence.
    facts: HashSet<&'a str>,
    /// Whether the first sentence has a negation.
    is_negative: bool,
}

impl<'a> AnswerFacts<'a> {
    fn of(answer: &'a ParsedPrompt) -> Self {
        let sentence = answer
            .terms
            .iter()
            .enumerate()
            .take_while(|(at, term)| *at < 3 || term.separator != Separator::Sentence)
            .map(|(_, term)| term);
        let facts = sentence
            .clone()
            .filter(|term| term.is_name() || !matches!(term.kind, TokenKind::Word | TokenKind::Protected));
        Self {
            words: answer.terms.iter().map(|term| &*term.key).collect(),
            facts: facts.map(|term| &*term.key).collect(),
            is_negative: sentence
                .clone()
                .any(|term| matches!(&*term.key, "no" | "not" | "never" | "false") || term.key.ends_with("n't")),
        }
    }
}
