//! The lexicon: the word lists and rewrite rules of `english.txt`, parsed once for each match level.

use std::{
    collections::{HashMap, HashSet},
    sync::LazyLock,
};

use crate::policy::MatchLevel;

/// A section's words or phrases, each with its replacement, which is empty in a plain list.
type LexiconEntries = Vec<(&'static str, &'static str)>;
pub type WordSet = HashSet<&'static str>;

/// Phrases with their replacements, for longest-match lookup.
pub struct PhraseTable {
    /// Keyed by first word, and sorted longest first.
    by_first: HashMap<&'static str, Vec<(Vec<&'static str>, &'static str)>>,
}

impl PhraseTable {
    fn new(entries: LexiconEntries) -> Self {
        let mut by_first = HashMap::<_, Vec<(Vec<_>, _)>>::new();
        // Reversed, so that a later entry overrides an earlier one.
        for (phrase, form) in entries.into_iter().rev() {
            let words: Vec<_> = phrase.split_whitespace().collect();
            by_first.entry(words[0]).or_default().push((words, form));
        }
        for phrases in by_first.values_mut() {
            phrases.sort_by_key(|(words, _)| std::cmp::Reverse(words.len()));
        }
        Self { by_first }
    }

    /// The length and replacement of each phrase that `words` start with, longest first.
    pub fn prefixes_of<'a>(
        &self,
        words: impl Iterator<Item = &'a str> + Clone,
    ) -> impl Iterator<Item = (usize, &'static str)> {
        let phrases = words.clone().next().and_then(|first| self.by_first.get(first)).into_iter().flatten();
        phrases
            .filter(move |(phrase, _)| words.clone().take(phrase.len()).eq(phrase.iter().copied()))
            .map(|(phrase, form)| (phrase.len(), *form))
    }
}

/// One field for each section of `english.txt`, whose comments say what the sections mean.
pub struct Lexicon {
    pub greetings: PhraseTable,
    pub request_prefixes: PhraseTable,
    pub preambles: PhraseTable,
    pub courtesies: WordSet,
    pub small_talk: WordSet,
    pub emoticons: WordSet,
    pub phrasal_verbs: WordSet,
    pub request_suffixes: PhraseTable,
    pub spelling: PhraseTable,
    pub phrases: PhraseTable,
    pub synonyms: HashMap<&'static str, &'static str>,
    pub equivalent_connectives: LexiconEntries,
    pub instructions: WordSet,
    pub questions: WordSet,
    pub auxiliaries: WordSet,
    pub metalinguistic: WordSet,
    pub tasks: WordSet,
    pub languages: WordSet,
    pub foreign: WordSet,
    pub case_sensitive: WordSet,
    pub sometimes_case_sensitive: WordSet,
    pub connectives: WordSet,
    pub omissible_connectives: WordSet,
    pub idioms: WordSet,
    pub measures: WordSet,
    pub labels: WordSet,
    pub stemming_exceptions: WordSet,
    pub optional: WordSet,
    pub institutions: WordSet,
    pub months: WordSet,
    pub prefixes: WordSet,
    pub titles: WordSet,
    pub significant: WordSet,
    pub conjunctions: WordSet,
    pub creation_verbs: WordSet,
}

impl Lexicon {
    pub fn of(level: MatchLevel) -> &'static Self {
        static STRICT: LazyLock<Lexicon> = LazyLock::new(|| Lexicon::read(MatchLevel::Strict));
        static RELAXED: LazyLock<Lexicon> = LazyLock::new(|| Lexicon::read(MatchLevel::Relaxed));
        match level {
            MatchLevel::Strict => &STRICT,
            MatchLevel::Relaxed => &RELAXED,
        }
    }

    fn read(level: MatchLevel) -> Self {
        let sections = sections(level);
        let entries = |name: &str| sections[name].clone();
        let phrases = |name| PhraseTable::new(entries(name));
        let list = |name| entries(name).into_iter().map(|(word, _)| word).collect();
        let named: HashMap<_, _> = entries("synonyms").into_iter().collect();
        // A canonical form may itself be a synonym of another, so follow the chain.
        let root =
            |form| std::iter::successors(Some(form), |form| named.get(form).copied()).take(4).last().unwrap_or(form);
        let synonyms = named.keys().map(|word| (*word, root(*word))).collect();
        Self {
            greetings: phrases("greetings"),
            request_prefixes: phrases("request prefixes"),
            preambles: phrases("preambles"),
            courtesies: list("courtesies"),
            small_talk: list("small talk"),
            emoticons: list("emoticons"),
            phrasal_verbs: list("phrasal verbs"),
            request_suffixes: phrases("request suffixes"),
            spelling: phrases("spelling"),
            phrases: phrases("phrases"),
            synonyms,
            equivalent_connectives: entries("equivalent connectives"),
            instructions: list("instructions"),
            questions: list("questions"),
            auxiliaries: list("auxiliaries"),
            metalinguistic: list("metalinguistic"),
            tasks: list("tasks"),
            languages: list("languages"),
            foreign: list("foreign"),
            case_sensitive: list("case sensitive"),
            sometimes_case_sensitive: list("sometimes case sensitive"),
            connectives: list("connectives"),
            omissible_connectives: list("omissible connectives"),
            idioms: list("idioms"),
            measures: list("measures"),
            labels: list("labels"),
            stemming_exceptions: list("stemming exceptions"),
            optional: list("optional"),
            institutions: list("institutions"),
            months: list("months"),
            prefixes: list("prefixes"),
            titles: list("titles"),
            significant: list("significant"),
            conjunctions: list("conjunctions"),
            creation_verbs: list("creation verbs"),
        }
    }
}

/// Parses `english.txt`. At the relaxed level, each section `NAME relaxed` is merged into `NAME`.
fn sections(level: MatchLevel) -> HashMap<&'static str, LexiconEntries> {
    let (mut sections, mut name, mut form) = (HashMap::<_, LexiconEntries>::new(), "", "");
    for line in include_str!("english.txt").lines().filter(|line| !line.starts_with('#')) {
        if let Some(heading) = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            (name, form) =
                (heading.strip_suffix(" relaxed").filter(|_| level == MatchLevel::Relaxed).unwrap_or(heading), "");
            continue;
        }
        let list;
        (form, list) = line.split_once('=').map_or((form, line), |(form, list)| (form.trim(), list));
        let words = list.split(',').map(str::trim).filter(|word| !word.is_empty());
        sections.entry(name).or_default().extend(words.map(|word| (word, form)));
    }
    sections
}
