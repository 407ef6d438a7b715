//! Gives a decoded policy what lies in the files that it names.

use std::sync::Arc;

use super::{
    certificates::{Flaw, Keyring},
    error::ConfigError,
    schema::Settings,
    yaml::YamlNode,
};

pub fn attach(settings: &mut Settings, root: &YamlNode, mut keyring: Keyring<'_>) -> Result<(), ConfigError> {
    let placed = |section: &[&str], (key, problem): Flaw| root.mistake(&[section, &["tls", key]].concat(), problem);
    if let Some(tls) = &mut settings.server.tls {
        keyring.server(tls).map_err(|flaw| placed(&["server"], flaw))?;
    }
    for (name, pool) in &mut settings.pools {
        let pool = Arc::make_mut(pool);
        let Some(tls) = &mut pool.tls else { continue };
        // The addresses that are discovered are in nobody's certificate.
        tls.server_name = tls.server_name.take().or_else(|| pool.discover.as_ref()?.server_name());
        keyring.client(tls).map_err(|flaw| placed(&["pools", name], flaw))?;
    }
    let store = settings.store.as_mut().and_then(|store| store.tls.as_mut());
    for (section, tls) in [("telemetry", settings.telemetry.tls.as_mut()), ("store", store)] {
        tls.map_or(Ok(()), |tls| keyring.client(tls)).map_err(|flaw| placed(&[section], flaw))?;
    }
    if let Some(semantic) = &mut settings.cache.semantic {
        keyring.folder.clone_into(&mut semantic.folder);
    }
    settings.warnings = keyring.warnings;
    Ok(())
}
