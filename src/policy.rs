//! The policy: immutable configuration, read from YAML and validated in full before anything uses it.
//!
//! The stages are: text → `yaml` tree → command-line overrides → `expand` variables → `include` other files → `decode` into
//! the types of `schema` → `validate` across keys → `load` the files that keys name. The tree keeps line numbers, so that
//! every stage can say where an error is.

mod address;
mod batches;
mod cache;
mod calendar;
mod callers;
mod certificates;
mod decode;
mod discover;
mod error;
mod error_recovery;
mod expand;
mod failure_handling;
mod files;
mod include;
mod jwt;
mod key;
mod limits;
mod load;
mod money;
mod pattern;
mod pool;
mod prefill;
mod provider;
mod routes;
mod schema;
mod server;
mod slo;
mod store;
mod telemetry;
pub mod text_value;
pub mod tls;
pub mod units;
mod validate;
mod values;
mod warnings;
pub mod yaml;

use std::{
    fmt,
    path::{Path, PathBuf},
    str::FromStr,
    sync::Arc,
};

pub use self::{
    address::{Collector, Endpoint, Listen},
    batches::{BatchesConfig, WebhookConfig},
    cache::*,
    calendar::{CalendarPeriod, CalendarUnit},
    callers::*,
    certificates::ClientTls,
    decode::decode,
    discover::{DiscoveryConfig, KubernetesService},
    error::PolicyError,
    expand::OnMissing,
    failure_handling::*,
    files::{WatchedFiles, read_text},
    jwt::{JwtConfig, KeySet},
    key::{ApiKey, Expiry},
    limits::{BucketConfig, CostLimit, LimitsConfig, Reserve},
    money::{Money, Price},
    pattern::Pattern,
    pool::*,
    prefill::{HandoffProtocol, MinTokens, PrefillConfig},
    provider::{ProviderApi, ProviderConfig},
    routes::{NamedPool, RouteConditions, RouteConfig},
    schema::Settings,
    server::{CorsConfig, ReadyCondition, ServerConfig},
    slo::Slo,
    store::{OnFailure, SharedFeature, StoreConfig},
    telemetry::{RecordConfig, TelemetryConfig},
    values::{Concurrency, Credential, OtlpProtocol, Ranks, SessionAdmission},
};
use self::{
    certificates::TlsLoader, error::ConfigError, error_recovery::ErrorCollector, include::Includes, yaml::YamlNode,
};

/// A validated policy. See `docs/reference/policy.md` for the keys.
///
/// ```
/// use sluicegate::Policy;
///
/// let error = "pools: {llama: {backend: gpu-1:8000}}".parse::<Policy>().unwrap_err();
/// assert!(error.to_string().contains("did you mean `backends`?"));
/// ```
#[derive(Clone)]
pub struct Policy {
    pub(crate) settings: Arc<Settings>,
    pub(crate) source: Option<PolicySource>,
}

/// Prints the settings only, and not their source.
impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.settings.fmt(f)
    }
}

/// A policy's file and command-line overrides, kept so that it can be reloaded.
#[derive(Debug, Clone)]
pub struct PolicySource {
    path: PathBuf,
    flags: CliOverrides,
    /// The files that the last read opened, whether or not it succeeded.
    pub files: WatchedFiles,
}

impl PolicySource {
    /// Reads and validates the policy again, and records which files that took.
    pub fn read(&mut self, missing: OnMissing) -> Result<Arc<Settings>, PolicyError> {
        let Self { path, flags, files } = self;
        *files = WatchedFiles::default();
        let text = files.read(path).map_err(|problem| vec![ConfigError::new(format!("cannot be read: {problem}"))]);
        let mut includes = Includes::default();
        text.and_then(|text| parse(&text, path.parent().unwrap_or(Path::new("")), flags, missing, files, &mut includes))
            .map_err(|error| includes.locate(Some(path), error))
    }
}

/// Settings from the command line, which override those in the file.
#[derive(Debug, Clone, Default)]
pub struct CliOverrides {
    pub backends: Vec<Endpoint>,
    pub listen: Option<Listen>,
    pub admin: Option<Listen>,
}

impl Policy {
    /// Reads a policy file, expanding `${…}` from the environment and from files beside it.
    /// A [`Gateway`](crate::Gateway) that runs it follows changes to those files.
    ///
    /// # Errors
    ///
    /// If the file cannot be read or is not a valid policy. The error names the line and the key.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, PolicyError> {
        Self::load(path.as_ref(), CliOverrides::default(), OnMissing::Reject)
    }

    pub(crate) fn load(path: &Path, flags: CliOverrides, missing: OnMissing) -> Result<Self, PolicyError> {
        let mut source = PolicySource { path: path.to_owned(), flags, files: WatchedFiles::default() };
        Ok(Self { settings: source.read(missing)?, source: Some(source) })
    }

    pub(crate) fn from_text(text: &str, flags: &CliOverrides) -> Result<Self, PolicyError> {
        let mut includes = Includes::default();
        let settings =
            parse(text, Path::new(""), flags, OnMissing::Reject, &mut WatchedFiles::default(), &mut includes);
        Ok(Self { settings: settings.map_err(|error| includes.locate(None, error))?, source: None })
    }
}

impl FromStr for Policy {
    type Err = PolicyError;

    /// Reads a policy from YAML text. Relative paths start at the working directory.
    fn from_str(text: &str) -> Result<Self, PolicyError> {
        Self::from_text(text, &CliOverrides::default())
    }
}

fn parse(
    text: &str,
    folder: &Path,
    flags: &CliOverrides,
    missing: OnMissing,
    files: &mut WatchedFiles,
    includes: &mut Includes,
) -> Result<Arc<Settings>, Vec<ConfigError>> {
    let mut root = yaml::parse(text).map_err(|error| vec![error])?;
    apply_overrides(flags, &mut root).map_err(|error| vec![error])?;
    let mut mistakes = ErrorCollector::default();
    mistakes.add_replaced(expand::expand(&mut root, folder, missing, files));
    if let Err(error) = includes.merge_into(&mut root, folder, missing, files, &mut mistakes) {
        // Without that file, whatever refers to its pools and tenants would look wrong too.
        mistakes.add(vec![error]);
        return mistakes.into_result(None);
    }
    let mut settings = decode_and_validate(&mut root, &mut mistakes);
    if let Some(settings) = &mut settings {
        let loader = TlsLoader { folder, missing, files, warnings: Vec::new() };
        mistakes.add(load::load_referenced_files(settings, &root, loader));
    }
    mistakes.into_result(settings.map(Arc::new))
}

fn decode_and_validate(root: &mut YamlNode, mistakes: &mut ErrorCollector) -> Option<Settings> {
    let settings = mistakes.decode(root)?;
    mistakes.add(validate::validate(&settings, root));
    Some(settings)
}

/// The mistakes that can be found without reading any variable or file.
#[cfg(feature = "testing")]
pub fn mistakes_in(text: &str) -> Vec<String> {
    let Ok(mut root) = yaml::parse(text) else { return Vec::new() };
    let mut mistakes = ErrorCollector::default();
    let settings = decode_and_validate(&mut root, &mut mistakes);
    let result = mistakes.into_result(settings).inspect_err(|errors| assert!(!errors.is_empty()));
    result.map_or_else(|all| all.iter().map(ToString::to_string).collect(), |settings| warnings::of(&settings, &root))
}

/// Writes the overrides into the tree, so that they are validated like any other value.
fn apply_overrides(flags: &CliOverrides, root: &mut YamlNode) -> Result<(), ConfigError> {
    for (key, address) in [("listen", &flags.listen), ("admin", &flags.admin)] {
        if let Some(address) = address {
            root.set(&["server", key], YamlNode::text(address.0));
        }
    }
    if !flags.backends.is_empty() {
        let pool = match root.get(&["pools"]).map(YamlNode::entries).unwrap_or_default() {
            [] => "default".to_owned(),
            [only] => only.key.clone(),
            _ => {
                return Err(ConfigError::new(
                    "has several pools, so `--backend` is ambiguous; list the backends in the file",
                ));
            }
        };
        root.set(&["pools", &pool, "discover"], YamlNode::default());
        root.set(&["pools", &pool, "backends"], YamlNode::list(flags.backends.iter().map(YamlNode::text)));
    }
    Ok(())
}

/// The policy's JSON Schema, for editors.
pub fn json_schema() -> schemars::Schema {
    let settings = schemars::generate::SchemaSettings::draft07().with_transform(decode::relax_schema);
    settings.into_generator().into_root_schema_for::<Settings>()
}
