//! The policy: an immutable value, read from YAML and checked whole before anything uses it.
//!
//! Reading goes text → tree → variables → flags → schema → cross-checks. The tree keeps line
//! numbers, so that every stage can say where a mistake is.

mod address;
mod decode;
mod expand;
mod mistake;
mod pattern;
mod schema;
mod tree;
pub mod units;
mod validate;
mod values;
mod written;

use std::{path::Path, str::FromStr, sync::Arc};

pub use self::{
    address::{Collector, Endpoint, Listen},
    expand::Missing,
    mistake::PolicyError,
    pattern::Pattern,
    schema::*,
};
use self::{mistake::Mistake, tree::Node};

/// A checked policy. See `docs/policy.md` for the keys.
///
/// ```
/// use sluicegate::Policy;
///
/// let error = "pools: {llama: {backend: gpu-1:8000}}".parse::<Policy>().unwrap_err();
/// assert!(error.to_string().contains("did you mean `backends`?"));
/// ```
#[derive(Debug, Clone)]
pub struct Policy(pub(crate) Arc<Settings>);

/// What the command line says, which beats the file.
#[derive(Debug, Default)]
pub struct Flags {
    pub backends: Vec<Endpoint>,
    pub listen: Option<Listen>,
    pub admin: Option<Listen>,
}

impl Policy {
    /// Reads a policy file, expanding `${…}` from the environment and from files beside it.
    ///
    /// # Errors
    ///
    /// If the file cannot be read or is not a valid policy. The error names the line and the key.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, PolicyError> {
        Self::load(Some(path.as_ref()), &Flags::default(), Missing::Refuse)
    }

    pub(crate) fn load(path: Option<&Path>, flags: &Flags, missing: Missing) -> Result<Self, PolicyError> {
        let folder = path.and_then(Path::parent).unwrap_or(Path::new(""));
        path.map_or(Ok(String::new()), expand::read_text)
            .map_err(|problem| Mistake::new(format!("cannot be read: {problem}")))
            .and_then(|text| Self::parse(&text, folder, flags, missing))
            .map_err(|mistake| PolicyError::new(path, mistake))
    }

    fn parse(text: &str, folder: &Path, flags: &Flags, missing: Missing) -> Result<Self, Mistake> {
        let mut root = tree::parse(text)?;
        apply(flags, &mut root)?;
        expand::expand(&mut root, folder, missing)?;
        let settings = decode::decode(&root)?;
        validate::validate(&settings, &root)?;
        Ok(Self(Arc::new(settings)))
    }
}

impl FromStr for Policy {
    type Err = PolicyError;

    /// Reads a policy from YAML text. Relative paths start at the working directory.
    fn from_str(text: &str) -> Result<Self, PolicyError> {
        Self::parse(text, Path::new(""), &Flags::default(), Missing::Refuse)
            .map_err(|mistake| PolicyError::new(None, mistake))
    }
}

fn apply(flags: &Flags, root: &mut Node) -> Result<(), Mistake> {
    for (key, address) in [("listen", &flags.listen), ("admin", &flags.admin)] {
        if let Some(address) = address {
            root.set(&["server", key], Node::text(address.0));
        }
    }
    if !flags.backends.is_empty() {
        let pool = match root.get(&["pools"]).map(Node::entries).unwrap_or_default() {
            [] => "default".to_owned(),
            [only] => only.key.clone(),
            _ => {
                return Err(Mistake::new(
                    "has several pools, so `--backend` is ambiguous; list the backends in the file",
                ));
            }
        };
        root.set(&["pools", &pool, "backends"], Node::list(flags.backends.iter().map(Node::text)));
    }
    Ok(())
}

/// The policy's JSON Schema, for editors.
pub fn json_schema() -> schemars::Schema {
    let settings = schemars::generate::SchemaSettings::draft07().with_transform(decode::loosen);
    settings.into_generator().into_root_schema_for::<Settings>()
}
