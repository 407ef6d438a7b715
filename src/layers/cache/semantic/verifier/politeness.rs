//! Strips greetings, thanks and polite request phrases from the start and end of a prompt.

use super::{
    lexicon::{Lexicon, PhraseTable},
    tokens::{PromptToken, Separator},
    verbatim::is_about_words,
};

/// How far from the end of a prompt a sign-off may start.
const MAX_SIGN_OFF_TOKENS: usize = 24;

/// The length of each phrase that `tokens` start with, longest first.
fn match_lengths(phrases: &PhraseTable, tokens: &[PromptToken]) -> impl Iterator<Item = usize> {
    phrases.prefixes_of(tokens.iter().map(|token| token.text.as_str())).map(|(length, _)| length)
}

/// Removes greetings and thanks, unless they are what the prompt is about.
pub fn strip(tokens: &mut Vec<PromptToken>, lexicon: &Lexicon) {
    let skipped = polite_prefix(tokens, lexicon, 0).unwrap_or(0);
    tokens.drain(..skipped);
    if let Some(first) = tokens.first_mut().filter(|_| skipped > 0) {
        first.separator = Separator::Sentence;
        first.text = instruction(&first.text, lexicon).map_or(first.text.clone(), str::to_owned);
    }
    // Everything after a colon is the text to be worked on, and is kept.
    let colon = tokens.iter().position(|token| token.separator == Separator::Colon).unwrap_or(tokens.len());
    let first = tokens.len().saturating_sub(MAX_SIGN_OFF_TOKENS).max(1);
    let is_metalinguistic = is_about_words(tokens, lexicon);
    let mut end = tokens.len();
    while let Some(at) = (first..end).find(|at| {
        let (before, rest) = (tokens[at - 1].text.as_str(), &tokens[*at..end]);
        let is_request_suffix = match_lengths(&lexicon.request_suffixes, rest).any(|length| length == rest.len());
        let is_object = lexicon.connectives.contains(before)
            || matches!(before, "give" | "a" | "the" | "my" | "no" | "not" | "than");
        match rest[0].separator {
            _ if *at == colon => {
                lexicon.questions.contains(&*tokens[0].text)
                    && *at > 2
                    && rest[0].text.starts_with("thank")
                    && is_courtesy(rest, lexicon)
            }
            _ if *at > colon => false,
            Separator::Sentence if is_courtesy(rest, lexicon) => true,
            _ if matches!(rest, [smile] if lexicon.emoticons.contains(&*smile.text)) => {
                !is_object && (!is_metalinguistic || lexicon.courtesies.contains(before) || before == "much")
            }
            _ if is_metalinguistic => false,
            Separator::Comma | Separator::Sentence => is_request_suffix || is_courtesy(rest, lexicon),
            _ => is_request_suffix && !is_object,
        }
    }) {
        end = at;
    }
    tokens.truncate(end);
}

/// Whether a clause has a courtesy word, and otherwise only small talk.
fn is_courtesy(clause: &[PromptToken], lexicon: &Lexicon) -> bool {
    let is_polite = |token: &PromptToken| lexicon.courtesies.contains(&*token.text);
    clause.iter().any(is_polite)
        && clause.iter().all(|token| is_polite(token) || lexicon.small_talk.contains(&*token.text))
}

/// The instruction verb that `word` is, or is the "-ing" form of.
fn instruction(word: &str, lexicon: &Lexicon) -> Option<&'static str> {
    let root = word.strip_suffix("ing").unwrap_or(word);
    lexicon
        .instructions
        .get(root)
        .or_else(|| lexicon.instructions.get(&*format!("{root}e")).filter(|_| root != word))
        .copied()
}

/// The number of leading tokens that are only politeness. `None` unless a request follows them.
fn polite_prefix(tokens: &[PromptToken], lexicon: &Lexicon, depth: u8) -> Option<usize> {
    const MAX_LEADING_PHRASES: u8 = 6;
    let is =
        |list: &super::lexicon::WordSet, at: usize| tokens.get(at).is_some_and(|token| list.contains(&*token.text));
    let skip = |phrases, may_stop: &dyn Fn(usize) -> bool| {
        match_lengths(phrases, tokens).filter(|_| depth < MAX_LEADING_PHRASES).find_map(|length| {
            let more = polite_prefix(&tokens[length..], lexicon, depth + 1);
            more.or((length < tokens.len() && may_stop(length)).then_some(0)).map(|more| length + more)
        })
    };
    let begins_request = |at: usize| {
        is(&lexicon.questions, at)
            || is(&lexicon.instructions, at)
            || is(&lexicon.auxiliaries, at)
                && tokens.get(at + 1).is_some_and(|next| matches!(&*next.text, "i" | "you" | "it" | "there"))
            || tokens[at].follows_punctuation() && tokens.len() > at + 2 && !is(&lexicon.connectives, at)
    };
    let is_indirect = |at: usize| {
        tokens.len() > at + 2 && (is(&lexicon.questions, at) || matches!(&*tokens[at].text, "whether" | "if"))
    };
    let courtesy = || {
        let length = (1..tokens.len())
            .find(|at| tokens[*at].follows_punctuation())
            .filter(|at| is_courtesy(&tokens[..*at], lexicon))?;
        let more = (depth < MAX_LEADING_PHRASES).then(|| polite_prefix(&tokens[length..], lexicon, depth + 1))?;
        more.or(begins_request(length).then_some(0)).map(|more| length + more)
    };
    skip(&lexicon.request_prefixes, &|at| instruction(&tokens[at].text, lexicon).is_some())
        .or_else(courtesy)
        .or_else(|| skip(&lexicon.greetings, &begins_request))
        .or_else(|| skip(&lexicon.preambles, &is_indirect))
}
