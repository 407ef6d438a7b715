//! The word lists of `english.txt`.

use std::{
    collections::{HashMap, HashSet},
    sync::LazyLock,
};

use crate::policy::MatchLevel;

type Entries = Vec<(&'static str, &'static str)>;
pub type List = HashSet<&'static str>;

/// Runs of words, each with what it is rewritten to.
pub struct Phrases {
    /// By their first words, the longest first.
    by_first: HashMap<&'static str, Vec<(Vec<&'static str>, &'static str)>>,
}

impl Phrases {
    fn new(entries: Entries) -> Self {
        let mut by_first = HashMap::<_, Vec<(Vec<_>, _)>>::new();
        // A later entry beats an earlier one.
        for (phrase, form) in entries.into_iter().rev() {
            let words: Vec<_> = phrase.split_whitespace().collect();
            by_first.entry(words[0]).or_default().push((words, form));
        }
        for phrases in by_first.values_mut() {
            phrases.sort_by_key(|(words, _)| std::cmp::Reverse(words.len()));
        }
        Self { by_first }
    }

    /// The length and the form of each phrase that `words` begin with, the longest first.
    pub fn starting<'a>(
        &self,
        words: impl Iterator<Item = &'a str> + Clone,
    ) -> impl Iterator<Item = (usize, &'static str)> {
        let phrases = words.clone().next().and_then(|first| self.by_first.get(first)).into_iter().flatten();
        phrases
            .filter(move |(phrase, _)| words.clone().take(phrase.len()).eq(phrase.iter().copied()))
            .map(|(phrase, form)| (phrase.len(), *form))
    }
}

pub struct Lexicon {
    pub greetings: Phrases,
    pub entreaties: Phrases,
    pub preambles: Phrases,
    pub courtesies: List,
    pub small_talk: List,
    pub smiles: List,
    pub separable: List,
    pub pleas: Phrases,
    pub spelling: Phrases,
    pub phrases: Phrases,
    pub synonyms: HashMap<&'static str, &'static str>,
    pub alike_links: Entries,
    pub instructions: List,
    pub questions: List,
    pub auxiliaries: List,
    pub mentions: List,
    pub tasks: List,
    pub languages: List,
    pub foreign: List,
    pub cased: List,
    pub cased_with_care: List,
    pub links: List,
    pub weak_links: List,
    pub idioms: List,
    pub measures: List,
    pub labels: List,
    pub whole_words: List,
    pub optional: List,
    pub institutions: List,
    pub months: List,
    pub prefixes: List,
    pub titles: List,
    pub decisive: List,
    pub conjunctions: List,
    pub commissions: List,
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
        let phrases = |name| Phrases::new(entries(name));
        let list = |name| entries(name).into_iter().map(|(word, _)| word).collect();
        let named: HashMap<_, _> = entries("synonyms").into_iter().collect();
        // A form may itself stand for another.
        let root =
            |form| std::iter::successors(Some(form), |form| named.get(form).copied()).take(4).last().unwrap_or(form);
        let synonyms = named.keys().map(|word| (*word, root(*word))).collect();
        Self {
            greetings: phrases("greetings"),
            entreaties: phrases("entreaties"),
            preambles: phrases("preambles"),
            courtesies: list("courtesies"),
            small_talk: list("small talk"),
            smiles: list("smiles"),
            separable: list("separable"),
            pleas: phrases("pleas"),
            spelling: phrases("spelling"),
            phrases: phrases("phrases"),
            synonyms,
            alike_links: entries("alike links"),
            instructions: list("instructions"),
            questions: list("questions"),
            auxiliaries: list("auxiliaries"),
            mentions: list("mentions"),
            tasks: list("tasks"),
            languages: list("languages"),
            foreign: list("foreign"),
            cased: list("cased"),
            cased_with_care: list("cased with care"),
            links: list("links"),
            weak_links: list("weak links"),
            idioms: list("idioms"),
            measures: list("measures"),
            labels: list("labels"),
            whole_words: list("whole words"),
            optional: list("optional"),
            institutions: list("institutions"),
            months: list("months"),
            prefixes: list("prefixes"),
            titles: list("titles"),
            decisive: list("decisive"),
            conjunctions: list("conjunctions"),
            commissions: list("commissions"),
        }
    }
}

/// Each section's words or phrases, with their forms.
fn sections(level: MatchLevel) -> HashMap<&'static str, Entries> {
    let (mut sections, mut name, mut form) = (HashMap::<_, Entries>::new(), "", "");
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
