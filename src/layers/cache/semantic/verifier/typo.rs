//! Typo detection: whether two spellings are one plausible typing error apart.

/// A kind of typing error.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TypoKind {
    /// Two adjacent letters are transposed, or a letter is wrongly doubled or single. This is rarely another word.
    SwapOrRepeat,
    /// One letter is deleted, inserted or substituted.
    SingleEdit,
}

/// The typing error that turns `word` into `typed`, if there is a plausible one.
///
/// Rare words tend to differ from common ones near the end, as "sulfite" and "silicone" do, so a single edit is not
/// accepted there.
pub fn classify(typed: &str, word: &str) -> Option<TypoKind> {
    const MIN_WORD_LENGTH: usize = 5;
    let (typed, word) = (typed.as_bytes(), word.as_bytes());
    let start = typed.iter().zip(word).take_while(|(a, b)| a == b).count();
    let end = typed[start..].iter().rev().zip(word[start..].iter().rev()).take_while(|(a, b)| a == b).count();
    if start == 0 || word.len() < MIN_WORD_LENGTH || !word.is_ascii() {
        return None;
    }
    let is_long = word.len() > MIN_WORD_LENGTH + 1;
    match (&typed[start..typed.len() - end], &word[start..word.len() - end]) {
        ([a, b], [c, d]) if a == d && b == c => Some(TypoKind::SwapOrRepeat),
        ([letter], []) | ([], [letter]) if *letter == word[start - 1] => Some(TypoKind::SwapOrRepeat),
        ([], [_]) | ([_], []) if end > 0 && word.len() > MIN_WORD_LENGTH => Some(TypoKind::SingleEdit),
        ([a], [b]) if is_long && start > 1 && (end > 2 || !is_vowel(*a)) && end > 0 && are_confusable(*a, *b) => {
            Some(TypoKind::SingleEdit)
        }
        _ => None,
    }
}

fn is_vowel(letter: u8) -> bool {
    b"aeiou".contains(&letter)
}

/// Whether two letters are both vowels, or are neighbours on a QWERTY keyboard.
fn are_confusable(a: u8, b: u8) -> bool {
    const KEYBOARD: &[u8] = b"qwertyuiop asdfghjkl zxcvbnm";
    is_vowel(a) && is_vowel(b) || KEYBOARD.windows(2).any(|keys| keys == [a, b] || keys == [b, a])
}
