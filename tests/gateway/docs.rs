//! The manual agrees with the product.

use std::{fs, path::Path};

use crate::support::*;

#[test]
fn the_reference_names_every_key() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let reference = fs::read_to_string(root.join("docs/policy.md")).unwrap();
    let schema: Value = serde_json::from_slice(&fs::read(root.join("policies/schema.json")).unwrap()).unwrap();
    let sections = schema["definitions"].as_object().unwrap().values().chain([&schema]);
    for key in sections.filter_map(|section| section["properties"].as_object()).flat_map(|keys| keys.keys()) {
        let mentions = [format!("`{key}`"), format!(".{key}`"), format!("`{key}."), format!("{key}:")];
        assert!(mentions.iter().any(|mention| reference.contains(mention)), "docs/policy.md lacks `{key}`");
    }
}

/// An example that is not a policy begins with a comment that says what it is. The Kubernetes tests apply their own.
#[test]
fn every_yaml_example_is_accepted() {
    let (file, mut count) = (tempfile::NamedTempFile::new().unwrap(), 0);
    for page in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("docs")).unwrap() {
        let text = fs::read_to_string(page.unwrap().path()).unwrap_or_default();
        for example in text.split("```").filter_map(|block| block.strip_prefix("yaml\n")) {
            let command: &[&str] = match example.strip_prefix("# ") {
                Some(what) if what.starts_with("sluicegate plan") => &["plan"],
                Some(_) => continue,
                None => &["check", "--no-env"],
            };
            fs::write(&file, example).unwrap();
            assert_eq!(outcome(&sluicegate(command).arg(file.path()).output().unwrap()).err(), None, "{example}");
            count += 1;
        }
    }
    assert!(count > 5);
}
