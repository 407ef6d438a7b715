//! Decides whether two prompts ask the same thing.
//!
//! Embeddings cannot tell opposites from synonyms, or "A to B" from "B to A". So the verifier assumes that every
//! difference matters, unless it is of a kind that is listed here or in `english.txt`. The terms of the two prompts
//! must pair off, one to one and in order, but for a few that may be left over and phrases that keep their roles.

mod answers;
mod exchange;
mod framing;
mod gist;
mod lexicon;
mod pairing;
mod tokens;
mod typo;

use std::collections::HashSet;

pub use self::{answers::may_agree, gist::Gist};
use self::{
    gist::{Opening, Term},
    lexicon::Lexicon,
    pairing::{Liberty, Pairing},
    tokens::{Gap, Kind},
};
use crate::policy::MatchLevel;

/// The words that a model knows. Without them, no typo is forgiven.
pub type Vocabulary = HashSet<Box<str>>;

/// How many terms may be left over, and how many of those may be outside the list of optional words.
const MOST_SPARE: (usize, usize) = (4, 3);

/// In a prompt with more terms, none may.
const LONGEST: usize = 48;

/// How close the prompts' embeddings must be for them to ask the same thing. `None` if no closeness would do.
///
/// Both must have been read for the same level.
pub fn verify(a: &Gist, b: &Gist, vocabulary: &Vocabulary) -> Option<f32> {
    let (lexicon, mut gists) = (
        Lexicon::of(a.level),
        [(a, b), (b, a)].map(|(one, other)| one.joined_as_in(other).unwrap_or_else(|| one.clone())),
    );
    let (mut dropped, mut added) = ([Vec::new(), Vec::new()], 0);
    loop {
        let ([a, b], spared) = (&gists, dropped[0].len() + dropped[1].len());
        if let Some(liberty) = Pairing::new(a, b, vocabulary).whole() {
            return Some(least_similarity(
                if spared > 0 { liberty.max(Liberty::Wording) } else { liberty },
                added > 0,
                a,
            ));
        }
        if a.terms.len().max(b.terms.len()) > LONGEST {
            return None;
        }
        let optional = (0..2).find_map(|side| {
            Some((side, spare(&gists[side], &gists[1 - side]).find(|at| is_optional(&gists[side], *at, lexicon))?))
        });
        let (side, at) = optional.or_else(|| {
            let side = usize::from(b.terms.len() > a.terms.len());
            let (longer, shorter) = (&gists[side], &gists[1 - side]);
            added += 1;
            // With a word dropped from the other prompt too, one would have been put in place of another.
            let may_add = a.level == MatchLevel::Relaxed && added <= MOST_SPARE.1 && dropped[1 - side].is_empty();
            Some((
                side,
                spare(longer, shorter).next().filter(|at| may_add && is_harmless(&longer.terms, *at, lexicon))?,
            ))
        })?;
        dropped[side].push(lexicon.auxiliaries.contains(&*gists[side].terms[at].key));
        if spared == MOST_SPARE.0 || dropped.iter().all(|verbs| verbs.contains(&true)) {
            return None;
        }
        gists[side] = gists[side].without(at);
    }
}

/// Whether a conversation sets a task, such as translation, that depends on the very words of its last message.
pub fn sets_a_task(conversation: &[u8], level: MatchLevel) -> bool {
    let (lexicon, text) =
        (Lexicon::of(level), String::from_utf8_lossy(conversation).to_ascii_lowercase().replace("\\n", " "));
    text.split(|c: char| !c.is_ascii_alphabetic()).any(|word| lexicon.tasks.contains(word))
}

fn is_optional(prompt: &Gist, at: usize, lexicon: &Lexicon) -> bool {
    let (term, rest) = (&prompt.terms[at], &prompt.terms[at + 1..]);
    let is_placed = match &*term.key {
        "why" => rest.is_empty(),
        "best" => prompt.opening == Opening::What && at == 0 && rest.iter().take(3).any(|term| term.is_plural),
        "more" => {
            prompt.opening == Opening::HowTo
                && rest.first().is_none_or(|next| !next.link.is_empty() && next.link != "than")
        }
        "i" | "it" => at > 0 && lexicon.auxiliaries.contains(&*prompt.terms[at - 1].key),
        verb if lexicon.auxiliaries.contains(verb) => at > 0,
        _ => true,
    };
    let is_compounded = term.gap == Gap::Hyphen || rest.first().is_some_and(|next| next.gap == Gap::Hyphen);
    lexicon.optional.contains(&*term.key) && term.kind == Kind::Word && is_placed && !is_compounded && !term.is_name()
}

/// The terms that `ours` has more often than `theirs`, leaving out any that stands where theirs does.
fn spare<'a>(ours: &'a Gist, theirs: &'a Gist) -> impl Iterator<Item = usize> + 'a {
    let count = |gist: &Gist, term: &Term| gist.terms.iter().filter(|other| other.key == term.key).count();
    let shared = ours.terms.iter().zip(&theirs.terms).take_while(|(a, b)| a.key == b.key).count();
    (shared..ours.terms.len()).filter(move |at| count(ours, &ours.terms[*at]) > count(theirs, &ours.terms[*at]))
}

/// Whether the embeddings may judge a word that only one prompt has. They are blind to some.
fn is_harmless(terms: &[Term], at: usize, lexicon: &Lexicon) -> bool {
    let (term, next) = (&terms[at], terms.get(at + 1));
    let is_compounded = term.gap == Gap::Hyphen || next.is_some_and(|next| next.gap == Gap::Hyphen);
    let is_repeated = terms[at.saturating_sub(1)..].iter().take(3).filter(|near| near.key == term.key).count() > 1;
    let is_decisive =
        is_repeated || [&*term.key, &term.stem, term.link].iter().any(|word| lexicon.decisive.contains(word));
    term.kind == Kind::Word
        && term.stem.len() > 1
        && !term.is_name()
        && !is_compounded
        && !is_decisive
        && (at == 0 || terms[at - 1].kind != Kind::Number)
        && !term.stem.starts_with("un")
        && !term.stem.starts_with("non")
        && !lexicon.languages.contains(&*term.stem)
}

fn least_similarity(liberty: Liberty, has_additions: bool, prompt: &Gist) -> f32 {
    match (liberty, prompt.level) {
        // One word moves the embedding of a long prompt less.
        _ if has_additions => {
            1.0 - 0.108 * 7.0 / f32::from(u8::try_from(prompt.terms.len().clamp(7, 14)).unwrap_or(u8::MAX))
        }
        (Liberty::Typo, _) => 0.5,
        (Liberty::Surface, _) => 0.7,
        (Liberty::Wording, MatchLevel::Relaxed) => 0.76,
        (Liberty::Wording, MatchLevel::Strict) => 0.8,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const LEVELS: [MatchLevel; 2] = [MatchLevel::Strict, MatchLevel::Relaxed];

    fn passes(a: &str, b: &str, level: MatchLevel) -> bool {
        let vocabulary = ["address", "desert", "dessert", "sulfate", "form", "from"].map(Box::from).into();
        let (a, b) = (Gist::of(a, level), Gist::of(b, level));
        let is_near = a.anchor() == b.anchor() && (a.sketch() ^ b.sketch()).count_ones() <= Gist::NEAR;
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
                prop_assert!(a.get(Gist::of(&a, level).core).is_some());
            }
            may_agree(&a, &b);
        }
    }

    const PROMPT: &str = "((what|is|do|how to|please|hi|thanks|the|a|of|in|and|not|say|why|it|turn|off|whether|can|if|dear|É|İ|ß|中|5|x's|-r)[ ,.:?'\"“`(\n-]{0,2}){0,8}";
}
