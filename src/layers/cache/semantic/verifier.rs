//! A rule-based paraphrase check: decides whether two prompts ask the same thing.
//!
//! Embeddings cannot tell antonyms from synonyms, or "A to B" from "B to A". So the verifier assumes that every
//! difference matters, unless a rule here or a list in `english.txt` allows it.
//!
//! Each prompt is parsed into terms ([`prompt`]). The two lists of terms must then align one to one and in order
//! ([`alignment`]), except for a few unmatched terms, and for phrases that can move without changing their roles
//! ([`reordering`]).

mod alignment;
mod answers;
mod lexicon;
mod politeness;
mod prompt;
mod reordering;
mod stemming;
mod tokens;
mod typo;
mod verbatim;
mod word_order;

use std::collections::HashSet;

use self::{
    alignment::{Aligner, Variation},
    lexicon::Lexicon,
    prompt::{PromptTerm, RequestForm},
    tokens::{Separator, TokenKind},
};
pub use self::{answers::may_agree, prompt::ParsedPrompt};
use crate::policy::MatchLevel;

/// The words that the embedding model knows. Only an unknown word can be a typo, and an empty set allows no typos.
pub type Vocabulary = HashSet<Box<str>>;

/// The most terms, in both prompts together, that may be left without a counterpart.
const MAX_UNMATCHED_TERMS: usize = 4;
/// The most unmatched terms that may be outside the lexicon's `optional` list, under `match: relaxed`.
const MAX_ADDED_TERMS: usize = 3;

/// In a prompt with more terms than this, every term needs a counterpart.
const MAX_TERMS_TO_DROP_FROM: usize = 48;

/// Returns the cosine similarity that the prompts' embeddings must reach for a hit, or `None` if the prompts may differ
/// in meaning however similar those are.
///
/// Unmatched terms are dropped one at a time until the rest align. Both prompts must be parsed at the same level.
pub fn verify(a: &ParsedPrompt, b: &ParsedPrompt, vocabulary: &Vocabulary) -> Option<f32> {
    let (lexicon, mut prompts) = (
        Lexicon::of(a.level),
        [(a, b), (b, a)].map(|(one, other)| one.joined_as_in(other).unwrap_or_else(|| one.clone())),
    );
    let (mut dropped, mut added) = ([Vec::new(), Vec::new()], 0);
    loop {
        let ([a, b], dropped_count) = (&prompts, dropped[0].len() + dropped[1].len());
        if let Some(variation) = Aligner::new(a, b, vocabulary).align() {
            return Some(min_similarity(
                if dropped_count > 0 { variation.max(Variation::Wording) } else { variation },
                added > 0,
                a,
            ));
        }
        if a.terms.len().max(b.terms.len()) > MAX_TERMS_TO_DROP_FROM {
            return None;
        }
        let optional = (0..2).find_map(|side| {
            Some((
                side,
                unmatched(&prompts[side], &prompts[1 - side]).find(|at| is_optional(&prompts[side], *at, lexicon))?,
            ))
        });
        let (side, at) = optional.or_else(|| {
            let side = usize::from(b.terms.len() > a.terms.len());
            let (longer, shorter) = (&prompts[side], &prompts[1 - side]);
            added += 1;
            // If the other prompt has lost a word too, this is a substitution and not an addition.
            let may_add = a.level == MatchLevel::Relaxed && added <= MAX_ADDED_TERMS && dropped[1 - side].is_empty();
            Some((
                side,
                unmatched(longer, shorter).next().filter(|at| may_add && may_be_added(&longer.terms, *at, lexicon))?,
            ))
        })?;
        dropped[side].push(lexicon.auxiliaries.contains(&*prompts[side].terms[at].key));
        if dropped_count == MAX_UNMATCHED_TERMS || dropped.iter().all(|verbs| verbs.contains(&true)) {
            return None;
        }
        prompts[side] = prompts[side].without(at);
    }
}

/// Whether a conversation sets a task, such as translation, that depends on the exact words of its last message.
pub fn sets_a_task(conversation: &[u8], level: MatchLevel) -> bool {
    let (lexicon, text) =
        (Lexicon::of(level), String::from_utf8_lossy(conversation).to_ascii_lowercase().replace("\\n", " "));
    text.split(|c: char| !c.is_ascii_alphabetic()).any(|word| lexicon.tasks.contains(word))
}

/// Whether the term at `at` is a filler word, in a position where dropping it keeps the meaning.
fn is_optional(prompt: &ParsedPrompt, at: usize, lexicon: &Lexicon) -> bool {
    let (term, rest) = (&prompt.terms[at], &prompt.terms[at + 1..]);
    let is_droppable_here = match &*term.key {
        "why" => rest.is_empty(),
        "best" => prompt.form == RequestForm::What && at == 0 && rest.iter().take(3).any(|term| term.is_plural),
        "more" => {
            prompt.form == RequestForm::HowTo
                && rest.first().is_none_or(|next| !next.connective.is_empty() && next.connective != "than")
        }
        "i" | "it" => at > 0 && lexicon.auxiliaries.contains(&*prompt.terms[at - 1].key),
        verb if lexicon.auxiliaries.contains(verb) => at > 0,
        _ => true,
    };
    let is_compounded =
        term.separator == Separator::Hyphen || rest.first().is_some_and(|next| next.separator == Separator::Hyphen);
    lexicon.optional.contains(&*term.key)
        && term.kind == TokenKind::Word
        && is_droppable_here
        && !is_compounded
        && !term.is_name()
}

/// The positions of the terms that occur more often in `ours` than in `theirs`, after the prompts' common prefix.
fn unmatched<'a>(ours: &'a ParsedPrompt, theirs: &'a ParsedPrompt) -> impl Iterator<Item = usize> + 'a {
    let count =
        |prompt: &ParsedPrompt, term: &PromptTerm| prompt.terms.iter().filter(|other| other.key == term.key).count();
    let shared = ours.terms.iter().zip(&theirs.terms).take_while(|(a, b)| a.key == b.key).count();
    (shared..ours.terms.len()).filter(move |at| count(ours, &ours.terms[*at]) > count(theirs, &ours.terms[*at]))
}

/// Whether the embeddings can be trusted to judge a word that only one prompt has. They barely register negations,
/// names, units and the like, which do change the meaning.
fn may_be_added(terms: &[PromptTerm], at: usize, lexicon: &Lexicon) -> bool {
    let (term, next) = (&terms[at], terms.get(at + 1));
    let is_compounded =
        term.separator == Separator::Hyphen || next.is_some_and(|next| next.separator == Separator::Hyphen);
    let is_repeated = terms[at.saturating_sub(1)..].iter().take(3).filter(|near| near.key == term.key).count() > 1;
    let is_significant =
        is_repeated || [&*term.key, &term.stem, term.connective].iter().any(|word| lexicon.significant.contains(word));
    term.kind == TokenKind::Word
        && term.stem.len() > 1
        && !term.is_name()
        && !is_compounded
        && !is_significant
        && (at == 0 || terms[at - 1].kind != TokenKind::Number)
        && !term.stem.starts_with("un")
        && !term.stem.starts_with("non")
        && !lexicon.languages.contains(&*term.stem)
}

/// The similarity threshold for the largest variation between two prompts.
fn min_similarity(variation: Variation, has_additions: bool, prompt: &ParsedPrompt) -> f32 {
    match (variation, prompt.level) {
        // 1 - 0.108 × 7 / n, for n terms clamped to 7..=14: one word moves a longer prompt's embedding less.
        _ if has_additions => {
            1.0 - 0.108 * 7.0 / f32::from(u8::try_from(prompt.terms.len().clamp(7, 14)).unwrap_or(u8::MAX))
        }
        (Variation::Typo, _) => 0.5,
        (Variation::Surface, _) => 0.7,
        (Variation::Wording, MatchLevel::Relaxed) => 0.76,
        (Variation::Wording, MatchLevel::Strict) => 0.8,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const LEVELS: [MatchLevel; 2] = [MatchLevel::Strict, MatchLevel::Relaxed];

    fn passes(a: &str, b: &str, level: MatchLevel) -> bool {
        let vocabulary = ["address", "desert", "dessert", "sulfate", "form", "from"].map(Box::from).into();
        let (a, b) = (ParsedPrompt::parse(a, level), ParsedPrompt::parse(b, level));
        let is_near = a.exact_terms_hash() == b.exact_terms_hash()
            && (a.sketch() ^ b.sketch()).count_ones() <= ParsedPrompt::MAX_SKETCH_DISTANCE;
        is_near && verify(&a, &b, &vocabulary).is_some()
    }

    #[test]
    fn rewordings_pass() {
        for (a, b) in [
            ("What's the colour of a lock gate?", "what is the color of a lock gate"),
            ("Hi, could you please explain how a weir works? Thanks!", "How does a weir work?"),
            ("How do I change my address?", "how to change my adress"),
            ("List three canals", "List 3 canals."),
            ("What are the symptoms of flu?", "flu symptoms"),
            ("In Python, how do I sort a list?", "How can I sort a list in Python?"),
            ("Trains from Leeds to York", "Trains to York from Leeds"),
            ("Where can I buy a bicycle?", "Where can I purchase a bike?"),
            ("What is the difference between a weir and a dam?", "What's the difference between a dam and a weir?"),
            ("What does “sluice” mean?", "what does \"sluice\" mean"),
            ("¿Cuál es la capital de Perú?", "cuál es la capital de perú"),
        ] {
            assert!(LEVELS.iter().all(|level| passes(a, b, *level) && passes(b, a, *level)), "{a} | {b}");
        }
    }

    #[test]
    fn look_alikes_do_not() {
        for (a, b) in [
            ("Flights from Oslo to Rome", "Flights from Rome to Oslo"),
            ("Can a landlord sue a tenant?", "Can a tenant sue a landlord?"),
            ("What is 17*23?", "What is 17*24?"),
            ("What is 9 am in Tokyo?", "What is 9 pm in Tokyo?"),
            ("How do I enable the firewall?", "How do I disable the firewall?"),
            ("Is it safe for dogs?", "Is it not safe for dogs?"),
            ("capital of Brazil", "What was the capital of Brazil?"),
            ("Print: kitchen lights off", "Print: bedroom lights off"),
            ("What does the ? operator do?", "What does the ! operator do?"),
            ("What is the derivative of n!", "What is the derivative of n"),
            ("What is (two plus three) times four?", "What is two plus (three times four)?"),
            ("How do I fly a plane?", "How do I fly in a plane?"),
            ("What is the time?", "What is time?"),
            ("Is this right? I have two cat.", "Is this right? I have two cats."),
            ("Who is the mayor?", "Who was the mayor?"),
            ("How do I write a poem?", "Write a poem"),
            ("What does ls -r do?", "What does ls -R do?"),
            ("Fix this: me and him goes", "Fix this: him and me goes"),
            ("How do you say thanks in French?", "How do you say thank you in French?"),
            ("What is a desert?", "What is a dessert?"),
            ("What is sulfate?", "What is sulfite?"),
            ("How heavy is a glass of wine?", "How heavy is a wine glass?"),
            ("What is my address?", "What is an address?"),
            ("What is vitamin a deficiency?", "What is vitamin deficiency?"),
            ("What does 👍 mean?", "What does 💀 mean?"),
            ("Voy a la playa con un amigo", "Voy la playa con un amigo"),
            ("Print this:\nif a:\n  b\n  c", "Print this:\nif a:\n  b\nc"),
        ] {
            assert!(LEVELS.iter().all(|level| !passes(a, b, *level) && !passes(b, a, *level)), "{a} | {b}");
        }
    }

    #[test]
    fn only_relaxed_leaves_an_added_word_to_the_embeddings() {
        let (a, b) = ("How do I make a horror movie?", "How do I make a creepy horror movie?");
        assert_eq!(LEVELS.map(|level| passes(a, b, level)), [false, true]);
    }

    #[test]
    fn answers_disagree_on_facts_and_not_on_words() {
        assert!(may_agree("The capital of France is Paris.", "Paris is the capital of France, on the Seine."));
        for other in ["The capital of France is Lyon.", "The capital of France is not Paris.", "I like boats."] {
            assert!(!may_agree("The capital of France is Paris.", other), "{other}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn no_text_panics(a in PROMPT, b in PROMPT) {
            for level in LEVELS {
                passes(&a, &b, level);
                prop_assert!(a.get(ParsedPrompt::parse(&a, level).core).is_some());
            }
            may_agree(&a, &b);
        }
    }

    const PROMPT: &str = "((what|is|do|how to|please|hi|thanks|the|a|of|in|and|not|say|why|it|turn|off|whether|can|if|dear|É|İ|ß|中|5|x's|-r)[ ,.:?'\"“`(\n-]{0,2}){0,8}";
}
