//! The manual agrees with the product.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::support::*;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// The path and the text of the README and of each page under `docs/`.
fn pages() -> Vec<(PathBuf, String)> {
    let pattern = format!("{}/docs/**/*.md", glob::Pattern::escape(root().to_str().unwrap()));
    let paths = glob::glob(&pattern).unwrap().map(Result::unwrap).chain([root().join("README.md")]);
    paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

/// A page's text outside its code blocks.
fn prose(text: &str) -> String {
    text.split("```").step_by(2).collect()
}

#[test]
fn the_reference_names_every_key() {
    let reference = fs::read_to_string(root().join("docs/reference/policy.md")).unwrap();
    let schema: Value = serde_json::from_slice(&fs::read(root().join("policies/schema.json")).unwrap()).unwrap();
    let sections = schema["definitions"].as_object().unwrap().values().chain([&schema]);
    for key in sections.filter_map(|section| section["properties"].as_object()).flat_map(|keys| keys.keys()) {
        let mentions = [format!("`{key}`"), format!(".{key}`"), format!("`{key}."), format!("{key}:")];
        assert!(mentions.iter().any(|mention| reference.contains(mention)), "the policy reference lacks `{key}`");
    }
}

/// An example that is not a policy begins with a comment that says what it is. The Kubernetes tests apply their own.
#[test]
fn every_yaml_example_is_accepted() {
    let (file, mut count) = (tempfile::NamedTempFile::new().unwrap(), 0);
    for (path, text) in pages() {
        for example in text.split("```").filter_map(|block| block.strip_prefix("yaml\n")) {
            let command: &[&str] = match example.strip_prefix("# ") {
                Some(what) if what.starts_with("sluicegate plan") => &["plan"],
                Some(_) => continue,
                None => &["check", "--no-env"],
            };
            fs::write(&file, example).unwrap();
            let output = sluicegate(command).arg(file.path()).output().unwrap();
            assert_eq!(outcome(&output).err(), None, "{}:\n{example}", path.display());
            // The files that an example includes are not beside it here.
            let warnings = String::from_utf8_lossy(&output.stderr);
            assert!(warnings.lines().all(|line| line.contains("`include`")), "{}: {warnings}", path.display());
            count += 1;
        }
    }
    assert!(count > 5);
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let anchor = |heading: &str| -> String {
        let kept = heading.trim_start_matches('#').trim().chars().filter(|c| c.is_alphanumeric() || "-_ ".contains(*c));
        kept.collect::<String>().to_lowercase().replace(' ', "-")
    };
    let mut broken = Vec::new();
    for (path, text) in pages() {
        let text = prose(&text);
        let links = text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_heading = || {
                let text = prose(&fs::read_to_string(&target).unwrap());
                text.lines().any(|line| line.starts_with('#') && anchor(line) == heading)
            };
            if !target.exists() || !heading.is_empty() && !has_heading() {
                broken.push(format!("{}: {link}", path.display()));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}
