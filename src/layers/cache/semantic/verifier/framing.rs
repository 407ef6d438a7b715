//! Finds the parts of a prompt that are only manners, and those that are material and must not be reworded.

use std::ops::Range;

use super::{
    lexicon::{Lexicon, Phrases},
    tokens::{Gap, Kind, Token},
};

/// In tokens.
const LONGEST_ENDING: usize = 24;

/// The lengths of the phrases that `tokens` begin with.
fn lengths(phrases: &Phrases, tokens: &[Token]) -> impl Iterator<Item = usize> {
    phrases.starting(tokens.iter().map(|token| token.text.as_str())).map(|(length, _)| length)
}

/// Drops greetings and thanks, unless they are what the prompt is about.
pub fn drop_manners(tokens: &mut Vec<Token>, lexicon: &Lexicon) {
    let skipped = manners(tokens, lexicon, 0).unwrap_or(0);
    tokens.drain(..skipped);
    if let Some(first) = tokens.first_mut().filter(|_| skipped > 0) {
        first.gap = Gap::Stop;
        first.text = instruction(&first.text, lexicon).map_or(first.text.clone(), str::to_owned);
    }
    // What follows a colon is all material.
    let colon = tokens.iter().position(|token| token.gap == Gap::Colon).unwrap_or(tokens.len());
    let first = tokens.len().saturating_sub(LONGEST_ENDING).max(1);
    let is_quoting = mentions(tokens, lexicon);
    let mut end = tokens.len();
    while let Some(at) = (first..end).find(|at| {
        let (before, rest) = (tokens[at - 1].text.as_str(), &tokens[*at..end]);
        let is_plea = lengths(&lexicon.pleas, rest).any(|length| length == rest.len());
        let is_object =
            lexicon.links.contains(before) || matches!(before, "give" | "a" | "the" | "my" | "no" | "not" | "than");
        match rest[0].gap {
            _ if *at == colon => {
                lexicon.questions.contains(&*tokens[0].text)
                    && *at > 2
                    && rest[0].text.starts_with("thank")
                    && is_courtesy(rest, lexicon)
            }
            _ if *at > colon => false,
            Gap::Stop if is_courtesy(rest, lexicon) => true,
            _ if matches!(rest, [smile] if lexicon.smiles.contains(&*smile.text)) => {
                !is_object && (!is_quoting || lexicon.courtesies.contains(before) || before == "much")
            }
            _ if is_quoting => false,
            Gap::Comma | Gap::Stop => is_plea || is_courtesy(rest, lexicon),
            _ => is_plea && !is_object,
        }
    }) {
        end = at;
    }
    tokens.truncate(end);
}

fn is_courtesy(clause: &[Token], lexicon: &Lexicon) -> bool {
    let is_polite = |token: &Token| lexicon.courtesies.contains(&*token.text);
    clause.iter().any(is_polite)
        && clause.iter().all(|token| is_polite(token) || lexicon.small_talk.contains(&*token.text))
}

/// The instruction that a word is, or that it is the "-ing" form of.
fn instruction(word: &str, lexicon: &Lexicon) -> Option<&'static str> {
    let root = word.strip_suffix("ing").unwrap_or(word);
    lexicon
        .instructions
        .get(root)
        .or_else(|| lexicon.instructions.get(&*format!("{root}e")).filter(|_| root != word))
        .copied()
}

/// How many leading tokens are manners. `None` unless they are followed by a request.
fn manners(tokens: &[Token], lexicon: &Lexicon, depth: u8) -> Option<usize> {
    const MOST_PHRASES: u8 = 6;
    let is = |list: &super::lexicon::List, at: usize| tokens.get(at).is_some_and(|token| list.contains(&*token.text));
    let skip = |phrases, may_stop: &dyn Fn(usize) -> bool| {
        lengths(phrases, tokens).filter(|_| depth < MOST_PHRASES).find_map(|length| {
            let more = manners(&tokens[length..], lexicon, depth + 1);
            more.or((length < tokens.len() && may_stop(length)).then_some(0)).map(|more| length + more)
        })
    };
    let begins_request = |at: usize| {
        is(&lexicon.questions, at)
            || is(&lexicon.instructions, at)
            || is(&lexicon.auxiliaries, at)
                && tokens.get(at + 1).is_some_and(|next| matches!(&*next.text, "i" | "you" | "it" | "there"))
            || tokens[at].is_after_pause() && tokens.len() > at + 2 && !is(&lexicon.links, at)
    };
    let is_indirect = |at: usize| {
        tokens.len() > at + 2 && (is(&lexicon.questions, at) || matches!(&*tokens[at].text, "whether" | "if"))
    };
    let courtesy = || {
        let length = (1..tokens.len())
            .find(|at| tokens[*at].is_after_pause())
            .filter(|at| is_courtesy(&tokens[..*at], lexicon))?;
        let more = (depth < MOST_PHRASES).then(|| manners(&tokens[length..], lexicon, depth + 1))?;
        more.or(begins_request(length).then_some(0)).map(|more| length + more)
    };
    skip(&lexicon.entreaties, &|at| instruction(&tokens[at].text, lexicon).is_some())
        .or_else(courtesy)
        .or_else(|| skip(&lexicon.greetings, &begins_request))
        .or_else(|| skip(&lexicon.preambles, &is_indirect))
}

/// Puts some phrases where they more often stand: "Git: how to …" as "how to … in Git", "turn it off" as "turn off it",
/// and "whether cats can swim" as "can cats swim".
pub fn straighten(tokens: &mut Vec<Token>, lexicon: &Lexicon) {
    let topic = tokens.iter().take(3).position(|token| token.gap == Gap::Colon);
    let is_topic = |at: &usize| {
        let is_task = mentions(&tokens[..*at], lexicon)
            || tokens[..*at].iter().any(|token| lexicon.instructions.contains(&*token.text));
        !is_task && lexicon.questions.contains(&*tokens[*at].text)
    };
    if let Some(length) = topic.filter(is_topic) {
        tokens.insert(0, Token { text: "in".to_owned(), range: 0..0, kind: Kind::Word, gap: Gap::Stop });
        (tokens[1].gap, tokens[length + 1].gap) = (Gap::Space, Gap::Comma);
    }
    if tokens.first().is_some_and(|first| first.text == "whether" || first.text == "if" && first.range.start > 0)
        && !tokens.iter().skip(1).any(Token::is_after_pause)
        && let Some(verb) = tokens.iter().take(6).position(|token| lexicon.auxiliaries.contains(&*token.text))
    {
        tokens[0] = Token { gap: Gap::Stop, ..tokens.remove(verb) };
    }
    let Some(verb) = tokens.iter().position(|token| lexicon.separable.contains(&*token.text)) else { return };
    let is_particle = |at: &usize| {
        let is_last = tokens
            .get(at + 1)
            .is_none_or(|next| lexicon.links.contains(&*next.text) && next.text != "of" && next.text != "to");
        is_last
            && matches!(&*tokens[*at].text, "on" | "off" | "up" | "down" | "out")
            && tokens[verb + 1..=*at].iter().all(|token| token.kind == Kind::Word && token.gap == Gap::Space)
            && tokens.iter().all(|token| token.gap != Gap::Colon)
    };
    if let Some(particle) = (verb + 2..tokens.len().min(verb + 5)).find(is_particle) {
        tokens[verb + 1..=particle].rotate_right(1);
    }
}

fn mentions(tokens: &[Token], lexicon: &Lexicon) -> bool {
    let names_language =
        |pair: &[Token]| matches!(&*pair[0].text, "in" | "to" | "into") && lexicon.languages.contains(&*pair[1].text);
    let asks_if_right =
        |pair: &[Token]| matches!(&*pair[0].text, "correct" | "right" | "wrong" | "ok") && pair[1].gap == Gap::Stop;
    // A task is set at the beginning or at the end.
    let mut ends = tokens.iter().take(8).chain(tokens.iter().rev().take(4));
    ends.any(|token| lexicon.mentions.contains(&*token.text))
        || tokens.windows(2).any(|pair| names_language(pair) || asks_if_right(pair))
}

fn is_foreign(tokens: &[Token], lexicon: &Lexicon) -> bool {
    let count = |is: &dyn Fn(&str) -> bool| tokens.iter().filter(|it| it.kind == Kind::Word && is(&it.text)).count();
    let english = count(&|word| {
        matches!(word, "the" | "of" | "to")
            || word.len() > 2
                && [&lexicon.questions, &lexicon.auxiliaries, &lexicon.links, &lexicon.instructions]
                    .iter()
                    .any(|list| list.contains(word))
    });
    count(&|word| lexicon.foreign.contains(word) || !word.is_ascii()) > english
}

/// Shields code, text that is to be worked on, and other languages from the word lists.
pub fn shield(prompt: &str, tokens: &mut Vec<Token>, lexicon: &Lexicon) {
    if let Some(colon) = tokens.iter().position(|token| token.gap == Gap::Colon) {
        let is_quoted = colon + 1 == tokens.len() && tokens[colon].kind == Kind::Literal;
        if !is_quoted {
            let material = prompt[tokens[colon - 1].range.end..].trim_start_matches([':', ' ']).trim_end();
            fuse(tokens, colon..tokens.len(), material);
        }
    }
    let is_code = |token: &Token| token.kind == Kind::Code;
    if let Some((first, last)) = tokens.iter().position(is_code).zip(tokens.iter().rposition(is_code)) {
        // The words on either side are its command and its argument.
        let is_operand = |at: &usize| tokens.get(*at).is_some_and(|token| token.kind != Kind::Literal);
        let first = first.checked_sub(1).filter(|at| *at > 0 && is_operand(at)).unwrap_or(first);
        let last = Some(last + 1).filter(is_operand).unwrap_or(last);
        let code = prompt.get(tokens[first].range.start..tokens[last].range.end).unwrap_or(prompt);
        fuse(tokens, first..last + 1, code);
    }
    let from = if is_foreign(tokens, lexicon) {
        0
    } else if mentions(tokens, lexicon) && tokens.iter().all(|token| token.kind != Kind::Literal) {
        opening(tokens, lexicon)
    } else {
        return;
    };
    for token in tokens.iter_mut().skip(from).filter(|token| token.kind == Kind::Word) {
        token.kind = Kind::Fixed;
    }
}

/// The length of a beginning such as "what does" or "how do I".
fn opening(tokens: &[Token], lexicon: &Lexicon) -> usize {
    let word = |at: usize| tokens.get(at).map_or("", |token| &token.text);
    match (word(0), word(1), word(2)) {
        ("how", "do" | "can", "i" | "you") => 3,
        ("how", "to", _) | ("what", "is" | "does" | "are", _) => 2,
        (first, ..) => lexicon.questions.contains(first).into(),
    }
}

fn fuse(tokens: &mut Vec<Token>, which: Range<usize>, text: &str) {
    let range = tokens[which.start].range.start..tokens[which.end - 1].range.end;
    tokens.splice(which, [Token { text: text.to_owned(), range, kind: Kind::Literal, gap: Gap::Space }]);
}
