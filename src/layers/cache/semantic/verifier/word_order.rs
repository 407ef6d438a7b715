//! Rewrites a few constructions into their usual word order, before a prompt is parsed into terms.

use super::{
    lexicon::Lexicon,
    tokens::{PromptToken, Separator, TokenKind},
    verbatim::is_about_words,
};

/// Rewrites "Git: how to …" as "in Git, how to …", "whether cats can swim" as "can cats swim", and "turn it off" as
/// "turn off it".
pub fn normalize(tokens: &mut Vec<PromptToken>, lexicon: &Lexicon) {
    let topic = tokens.iter().take(3).position(|token| token.separator == Separator::Colon);
    let is_topic = |at: &usize| {
        let is_task = is_about_words(&tokens[..*at], lexicon)
            || tokens[..*at].iter().any(|token| lexicon.instructions.contains(&*token.text));
        !is_task && lexicon.questions.contains(&*tokens[*at].text)
    };
    if let Some(length) = topic.filter(is_topic) {
        tokens.insert(
            0,
            PromptToken { text: "in".to_owned(), range: 0..0, kind: TokenKind::Word, separator: Separator::Sentence },
        );
        (tokens[1].separator, tokens[length + 1].separator) = (Separator::Space, Separator::Comma);
    }
    if tokens.first().is_some_and(|first| first.text == "whether" || first.text == "if" && first.range.start > 0)
        && !tokens.iter().skip(1).any(PromptToken::follows_punctuation)
        && let Some(verb) = tokens.iter().take(6).position(|token| lexicon.auxiliaries.contains(&*token.text))
    {
        tokens[0] = PromptToken { separator: Separator::Sentence, ..tokens.remove(verb) };
    }
    let Some(verb) = tokens.iter().position(|token| lexicon.phrasal_verbs.contains(&*token.text)) else { return };
    let is_particle = |at: &usize| {
        let is_last = tokens
            .get(at + 1)
            .is_none_or(|next| lexicon.connectives.contains(&*next.text) && next.text != "of" && next.text != "to");
        is_last
            && matches!(&*tokens[*at].text, "on" | "off" | "up" | "down" | "out")
            && tokens[verb + 1..=*at]
                .iter()
                .all(|token| token.kind == TokenKind::Word && token.separator == Separator::Space)
            && tokens.iter().all(|token| token.separator != Separator::Colon)
    };
    if let Some(particle) = (verb + 2..tokens.len().min(verb + 5)).find(is_particle) {
        tokens[verb + 1..=particle].rotate_right(1);
    }
}
