//! Finds the parts of a prompt that must match verbatim: code, text to be worked on, and other languages.

use std::ops::Range;

use super::{
    lexicon::Lexicon,
    tokens::{PromptToken, Separator, TokenKind},
};

/// Whether the prompt is about its own wording, as a request to translate, spell or correct is.
pub fn is_about_words(tokens: &[PromptToken], lexicon: &Lexicon) -> bool {
    let names_language = |pair: &[PromptToken]| {
        matches!(&*pair[0].text, "in" | "to" | "into") && lexicon.languages.contains(&*pair[1].text)
    };
    let asks_if_right = |pair: &[PromptToken]| {
        matches!(&*pair[0].text, "correct" | "right" | "wrong" | "ok") && pair[1].separator == Separator::Sentence
    };
    // Such a task is stated at the start or at the end.
    let mut ends = tokens.iter().take(8).chain(tokens.iter().rev().take(4));
    ends.any(|token| lexicon.metalinguistic.contains(&*token.text))
        || tokens.windows(2).any(|pair| names_language(pair) || asks_if_right(pair))
}

/// Whether foreign words outnumber English function words.
fn is_foreign(tokens: &[PromptToken], lexicon: &Lexicon) -> bool {
    let count =
        |is: &dyn Fn(&str) -> bool| tokens.iter().filter(|it| it.kind == TokenKind::Word && is(&it.text)).count();
    let english = count(&|word| {
        matches!(word, "the" | "of" | "to")
            || word.len() > 2
                && [&lexicon.questions, &lexicon.auxiliaries, &lexicon.connectives, &lexicon.instructions]
                    .iter()
                    .any(|list| list.contains(word))
    });
    count(&|word| lexicon.foreign.contains(word) || !word.is_ascii()) > english
}

/// Merges code, and text after a colon, into literals. Marks the words of a foreign prompt, or of one about its own
/// wording, as protected. The lexicon rewrites neither.
pub fn protect(prompt: &str, tokens: &mut Vec<PromptToken>, lexicon: &Lexicon) {
    if let Some(colon) = tokens.iter().position(|token| token.separator == Separator::Colon) {
        let is_quoted = colon + 1 == tokens.len() && tokens[colon].kind == TokenKind::Literal;
        if !is_quoted {
            let payload = prompt[tokens[colon - 1].range.end..].trim_start_matches([':', ' ']).trim_end();
            merge_into_literal(tokens, colon..tokens.len(), payload);
        }
    }
    let is_code = |token: &PromptToken| token.kind == TokenKind::Code;
    if let Some((first, last)) = tokens.iter().position(is_code).zip(tokens.iter().rposition(is_code)) {
        // The words on either side of code may be its command and its argument, so they are included.
        let is_operand = |at: &usize| tokens.get(*at).is_some_and(|token| token.kind != TokenKind::Literal);
        let first = first.checked_sub(1).filter(|at| *at > 0 && is_operand(at)).unwrap_or(first);
        let last = Some(last + 1).filter(is_operand).unwrap_or(last);
        let code = prompt.get(tokens[first].range.start..tokens[last].range.end).unwrap_or(prompt);
        merge_into_literal(tokens, first..last + 1, code);
    }
    let from = if is_foreign(tokens, lexicon) {
        0
    } else if is_about_words(tokens, lexicon) && tokens.iter().all(|token| token.kind != TokenKind::Literal) {
        opening_length(tokens, lexicon)
    } else {
        return;
    };
    for token in tokens.iter_mut().skip(from).filter(|token| token.kind == TokenKind::Word) {
        token.kind = TokenKind::Protected;
    }
}

/// The number of tokens in an opening such as "what does" or "how do I".
fn opening_length(tokens: &[PromptToken], lexicon: &Lexicon) -> usize {
    let word = |at: usize| tokens.get(at).map_or("", |token| &token.text);
    match (word(0), word(1), word(2)) {
        ("how", "do" | "can", "i" | "you") => 3,
        ("how", "to", _) | ("what", "is" | "does" | "are", _) => 2,
        (first, ..) => lexicon.questions.contains(first).into(),
    }
}

/// Replaces the tokens in `which` with one literal.
fn merge_into_literal(tokens: &mut Vec<PromptToken>, which: Range<usize>, text: &str) {
    let range = tokens[which.start].range.start..tokens[which.end - 1].range.end;
    tokens.splice(
        which,
        [PromptToken { text: text.to_owned(), range, kind: TokenKind::Literal, separator: Separator::Space }],
    );
}
