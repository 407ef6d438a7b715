//! Tells a slip of the fingers from another word.

/// A kind of misspelling, the plainest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Slip {
    /// Two letters in each other's places, or one doubled or not.
    Stumble,
    /// A letter lost, gained or changed.
    Miss,
}

/// How `typed` is a misspelling of `word`, if it could be.
///
/// Rare words tend to differ from common ones at their ends, as "sulfite" and "silicone" do, so no miss is forgiven there.
pub fn slip(typed: &str, word: &str) -> Option<Slip> {
    const SHORTEST: usize = 5;
    let (typed, word) = (typed.as_bytes(), word.as_bytes());
    let start = typed.iter().zip(word).take_while(|(a, b)| a == b).count();
    let end = typed[start..].iter().rev().zip(word[start..].iter().rev()).take_while(|(a, b)| a == b).count();
    if start == 0 || word.len() < SHORTEST || !word.is_ascii() {
        return None;
    }
    let is_long = word.len() > SHORTEST + 1;
    match (&typed[start..typed.len() - end], &word[start..word.len() - end]) {
        ([a, b], [c, d]) if a == d && b == c => Some(Slip::Stumble),
        ([letter], []) | ([], [letter]) if *letter == word[start - 1] => Some(Slip::Stumble),
        ([], [_]) | ([_], []) if end > 0 && word.len() > SHORTEST => Some(Slip::Miss),
        ([a], [b]) if is_long && start > 1 && (end > 2 || !is_vowel(*a)) && end > 0 && are_confused(*a, *b) => {
            Some(Slip::Miss)
        }
        _ => None,
    }
}

fn is_vowel(letter: u8) -> bool {
    b"aeiou".contains(&letter)
}

fn are_confused(a: u8, b: u8) -> bool {
    const KEYBOARD: &[u8] = b"qwertyuiop asdfghjkl zxcvbnm";
    is_vowel(a) && is_vowel(b) || KEYBOARD.windows(2).any(|keys| keys == [a, b] || keys == [b, a])
}
