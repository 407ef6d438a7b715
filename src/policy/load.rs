//! The last stage of reading a policy: loads the certificates and keys that it names, fills in what a provider implies
//! and what a section inherits, and records where relative paths start.

use std::sync::Arc;

use super::{
    LimitsConfig, SharedFeature,
    certificates::{TlsError, TlsLoader},
    error::ConfigError,
    expand::OnMissing,
    jwt::KeySet,
    schema::Settings,
    yaml::YamlNode,
};

/// Returns an error for each file that cannot be used.
pub fn load_referenced_files(settings: &mut Settings, root: &YamlNode, mut loader: TlsLoader<'_>) -> Vec<ConfigError> {
    let mut errors = Vec::new();
    let locate =
        |section: &[&str], (key, problem): TlsError| root.error_at(&[section, &["tls", key]].concat(), problem);
    if let Some(tls) = &mut settings.server.tls {
        errors.extend(loader.load_server(tls).map_err(|error| locate(&["server"], error)).err());
    }
    for (name, pool) in &mut settings.pools {
        let pool = Arc::make_mut(pool);
        pool.adopt_provider();
        pool.slo = pool.slo.or(settings.slo);
        let Some(tls) = &mut pool.tls else { continue };
        let prefill = pool.prefill.as_mut().map(|prefill| (prefill.tls.insert(tls.clone()), &prefill.discover));
        for (tls, discover) in [(tls, &pool.discover)].into_iter().chain(prefill) {
            // Discovery yields IP addresses, which certificates rarely list, so the discovered name is verified instead.
            tls.server_name = tls.server_name.take().or_else(|| discover.as_ref()?.server_name());
            errors.extend(loader.load_client(tls).map_err(|error| locate(&["pools", name], error)).err());
        }
    }
    for issuer in &mut settings.jwt {
        let locate = |problem| root.error_at(&["jwt"], problem);
        if let Some(tls) = &mut issuer.tls {
            errors.extend(
                loader.load_client(tls).map_err(|(key, problem)| locate(format!("`tls.{key}`: {problem}"))).err(),
            );
        }
        if issuer.jwks_url().unwrap_or(&issuer.issuer).starts_with("http://")
            && issuer.jwks.is_some() == issuer.jwks_url().is_some()
        {
            loader.warnings.push(format!(
                "the keys of `{}` are fetched without TLS, so the network could forge them",
                issuer.issuer
            ));
        }
        let Some(path) =
            issuer.jwks.as_ref().filter(|_| issuer.jwks_url().is_none()).map(|file| loader.folder.join(file))
        else {
            continue;
        };
        if loader.missing == OnMissing::Reject || path.exists() {
            let keys = loader.files.read(&path).and_then(|text| KeySet::parse(text.as_bytes()));
            match keys {
                Ok(keys) => issuer.keys = Some(Arc::new(keys)),
                Err(problem) => errors.push(locate(format!("cannot use {}: {problem}", path.display()))),
            }
        }
    }
    for (name, tenant) in settings.tenants.iter_mut().flatten() {
        if let Some(tls) = Arc::make_mut(tenant).webhook.as_mut().and_then(|webhook| webhook.tls.as_mut()) {
            errors.extend(loader.load_client(tls).map_err(|error| locate(&["tenants", name, "webhook"], error)).err());
        }
    }
    if let Some(tls) = settings.batches.as_mut().and_then(|batches| batches.webhook.as_mut()?.tls.as_mut()) {
        errors.extend(loader.load_client(tls).map_err(|error| locate(&["batches", "webhook"], error)).err());
    }
    let store = settings.store.as_mut().and_then(|store| store.tls.as_mut());
    for (section, tls) in [("telemetry", settings.telemetry.tls.as_mut()), ("store", store)] {
        errors
            .extend(tls.map_or(Ok(()), |tls| loader.load_client(tls)).map_err(|error| locate(&[section], error)).err());
    }
    if let Some(semantic) = &mut settings.cache.semantic {
        loader.folder.clone_into(&mut semantic.folder);
    }
    if let Some(record) = &mut settings.telemetry.record {
        record.path = loader.folder.join(&record.path);
        let folder = record.path.parent().filter(|folder| !folder.as_os_str().is_empty() && !folder.is_dir());
        if let Some(folder) = folder.filter(|_| loader.missing == OnMissing::Reject) {
            loader.warnings.push(format!("telemetry.record.path: there is no folder {}", folder.display()));
        }
    }
    if root.get(&["store", "share"]).is_none() && settings.counts_usage() {
        settings.store.iter_mut().for_each(|store| store.share.push(SharedFeature::Usage));
    }
    settings.server.data_dir = settings.server.data_dir.take().map(|path| loader.folder.join(path));
    if let Some(path) = settings.server.data_dir.as_ref().filter(|path| path.exists() && !path.is_dir()) {
        loader.warnings.push(format!("server.data_dir: {} is not a folder", path.display()));
    }
    Arc::make_mut(&mut settings.limits).resolve("limits".to_owned(), &LimitsConfig::default());
    for (name, tenant) in settings.tenants.iter_mut().flatten() {
        Arc::make_mut(&mut Arc::make_mut(tenant).limits).resolve(format!("tenants.{name}.limits"), &settings.limits);
    }
    settings.warnings = [loader.warnings, super::warnings::of(settings, root)].concat();
    settings.warnings.dedup();
    errors
}
