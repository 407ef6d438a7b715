//! Reduces a word to its canonical form: American spelling, the singular, and one word for each set of synonyms.

use unicode_normalization::{UnicodeNormalization, char::is_combining_mark};

use super::lexicon::Lexicon;

/// The canonical synonym of `word`, with the same "-ed" or "-ing" ending.
pub fn canonical_synonym(word: &str, lexicon: &Lexicon) -> Option<String> {
    let inflected = || {
        let (root, ending) = ["ed", "ing"].into_iter().find_map(|ending| Some((word.strip_suffix(ending)?, ending)))?;
        let form = lexicon.synonyms.get(root).or_else(|| lexicon.synonyms.get(&*format!("{root}e")))?;
        (root.len() > 2 && !lexicon.stemming_exceptions.contains(word))
            .then(|| format!("{}{ending}", form.strip_suffix('e').filter(|rest| rest.len() > 1).unwrap_or(form)))
    };
    lexicon.synonyms.get(word).map(|form| (*form).to_owned()).or_else(inflected)
}

/// Removes accents, and replaces the regular British endings with American ones.
pub fn normalize_spelling(word: &str) -> String {
    const BRITISH_ENDINGS: [(&str, &str); 6] =
        [("our", "or"), ("ise", "ize"), ("isa", "iza"), ("isi", "izi"), ("yse", "yze"), ("tre", "ter")];
    const SUFFIXES: [&str; 12] = ["", "s", "d", "ed", "r", "ng", "ing", "ite", "ites", "tion", "tions", "able"];
    let is_latin = word.chars().all(|c| c < '\u{250}');
    let word: String = if is_latin { word.nfd().filter(|c| !is_combining_mark(*c)).collect() } else { word.to_owned() };
    let respelled = BRITISH_ENDINGS.into_iter().find_map(|(british, american)| {
        let (root, after) = word.rsplit_once(british)?;
        // A short root is left alone: "four" and "prise" are not British spellings.
        (root.len() >= if british == "tre" { 2 } else { 3 } && SUFFIXES.contains(&after))
            .then(|| format!("{root}{american}{after}"))
    });
    respelled.unwrap_or(word)
}

/// The singular of `word`, and whether `word` was plural.
pub fn singular(word: &str, lexicon: &Lexicon) -> (String, bool) {
    if let Some(one) = [("children", "child"), ("men", "man"), ("women", "woman"), ("teeth", "tooth"), ("feet", "foot")]
        .iter()
        .find(|(plural, _)| *plural == word)
    {
        return (one.1.to_owned(), true);
    }
    let is_plural = word.len() > 3
        && word.ends_with('s')
        && !["ss", "us", "is"].iter().any(|ending| word.ends_with(ending))
        && !lexicon.stemming_exceptions.contains(word);
    let stem = match word.strip_suffix("ies") {
        _ if !is_plural => word.to_owned(),
        Some(root) if root.len() > 1 && !matches!(root, "mov" | "cook" | "calor") => format!("{root}y"),
        _ if ["sses", "xes", "ches", "shes", "atoes"].iter().any(|ending| word.ends_with(ending)) => {
            word[..word.len() - 2].to_owned()
        }
        _ => word[..word.len() - 1].to_owned(),
    };
    (stem, is_plural)
}
