//! Cross-field validation: the checks that concern more than one value.

mod budgets;
mod identity;
mod routing;

use std::{
    cell::RefCell,
    collections::{HashMap, HashSet},
};

use super::{
    address::Endpoint,
    callers::TenantConfig,
    error::ConfigError,
    pattern::Pattern,
    pool::{Engine, PoolConfig, Routing},
    prefill::{HandoffProtocol, PrefillConfig},
    schema::Settings,
    yaml::YamlNode,
};

const MAX_WARMUP_PREFIXES: u32 = 64;

/// Every mistake that is found.
pub fn validate(settings: &Settings, root: &YamlNode) -> Vec<ConfigError> {
    let validator = Validator { settings, root, errors: RefCell::default() };
    validator.server();
    validator.pools();
    validator.prefills();
    validator.providers();
    validator.routes();
    validator.fallbacks();
    validator.aliases();
    validator.cache();
    validator.batches();
    validator.connections();
    validator.tenants();
    validator.budgets();
    validator.issuers();
    validator.subjects();
    validator.errors.into_inner()
}

struct Validator<'a> {
    settings: &'a Settings,
    root: &'a YamlNode,
    errors: RefCell<Vec<ConfigError>>,
}

impl Validator<'_> {
    fn server(&self) {
        let server = &self.settings.server;
        if server.listen == server.admin && server.listen.0.port() != 0 && self.root.is_resolved(&["server"]) {
            self.reject(&["server", "admin"], format!("`listen` is {} too; give each its own port", server.listen.0));
        }
        if server.cors.as_ref().is_some_and(|cors| cors.origins.is_empty()) {
            self.reject(&["server", "cors", "origins"], "needs at least one origin, or \"*\" for any");
        }
    }

    fn pools(&self) {
        if self.settings.pools.is_empty() {
            return self.reject(&["pools"], "needs at least one pool");
        }
        let mut owners = HashMap::new();
        for (name, pool) in &self.settings.pools {
            let models = ["pools", name, "models"];
            self.backends(&["pools", name], pool);
            let prefills = pool.prefill.iter();
            let listed: Vec<_> =
                pool.backends.iter().chain(prefills.clone().flat_map(|prefill| &prefill.backends)).collect();
            let discovers = pool.discover.is_some() || prefills.clone().any(|prefill| prefill.discover.is_some());
            if let Some(unknown) =
                pool.cordon.iter().find(|url| !listed.iter().any(|member| member.url.is_same_server(url)))
                && !discovers
                && self.root.is_resolved(&["pools", name])
            {
                self.reject(&["pools", name, "cordon"], format!("{unknown} is not among the pool's `backends`"));
            }
            if pool.breaker.failure_rate.0 == 0.0 {
                self.reject(
                    &["pools", name, "breaker", "failure_rate"],
                    "0 would open at every failure; 1 turns the rule off",
                );
            }
            if pool.breaker.slow_factor.0 == 1 {
                self.reject(
                    &["pools", name, "breaker", "slow_factor"],
                    "1 would open for any backend; 0 turns the rule off",
                );
            }
            let prefixes = ["pools", name, "warmup", "prefixes"];
            if pool.warmup.prefixes.0 > MAX_WARMUP_PREFIXES {
                self.reject(&prefixes, format!("at most {MAX_WARMUP_PREFIXES} can be kept"));
            }
            if pool.warmup.prefixes.0 > 0
                && pool.routing != Routing::PrefixAffinity
                && self.root.is_resolved(&["pools", name])
            {
                self.reject(&prefixes, "needs `routing: prefix_affinity`, which finds the shared prefixes");
            }
            if pool.models.is_empty() {
                self.reject(&models, "needs at least one name, or \"*\" for all");
            }
            // Two pools may serve one pattern only if a tenant, a route or a fallback selects the later one,
            // which is otherwise shadowed.
            let is_named = |tenant: &TenantConfig| tenant.pools.is_some() && tenant.may_use_pool(name);
            let is_reachable =
                self.settings.listed_tenants().any(|(_, tenant)| is_named(tenant)) || self.is_a_destination(name);
            for pattern in pool.models.iter().filter(|_| self.root.is_resolved(&models)).map(Pattern::as_str) {
                if let Some(owner) = owners.insert(pattern, name).filter(|owner| *owner != name && !is_reachable) {
                    self.reject(
                        &models,
                        format!("pool `{owner}` already serves `{pattern}`; give each pool its own `models`"),
                    );
                }
            }
        }
    }

    /// Checks the `backends` and `discover` of the `section` that `pool` was read from.
    fn backends(&self, section: &[&str], pool: &PoolConfig) {
        let path = |keys: &[&'static str]| [section, keys].concat();
        let backends = path(&["backends"]);
        if pool.backends.is_empty()
            && pool.discover.is_none()
            && pool.provider.is_none()
            && pool.queue.cold_start_wait.0.is_zero()
        {
            self.reject(&backends, "needs at least one address, such as `http://127.0.0.1:8000`, or `discover`");
        }
        if pool.discover.as_ref().is_some_and(|discover| discover.kubernetes.is_some() == discover.dns.is_some()) {
            self.reject(&path(&["discover"]), "takes either `kubernetes` or `dns`");
        }
        let port = pool.discover.as_ref().and_then(|discover| discover.kubernetes.as_ref()?.port.as_ref());
        if port.and_then(|port| port.0.parse::<u64>().ok()).is_some_and(|number| !(1..=65_535).contains(&number)) {
            self.reject(&path(&["discover", "kubernetes", "port"]), "must be a name, or from 1 to 65535");
        }
        let mut seen = HashSet::new();
        for url in pool.backends.iter().map(|member| &member.url).filter(|_| self.root.is_resolved(&backends)) {
            if !seen.insert(url) {
                self.reject(&backends, format!("{url} is listed twice; use `weight` to give it more traffic"));
            }
            if self.settings.server.listen.is_reached_at(url) && self.root.is_resolved(&["server"]) {
                let problem =
                    format!("{url} is this gateway's own address; move it with `server.listen` or `--listen`");
                self.reject(&backends, problem);
            }
            // It would look secure, and not be.
            if pool.tls.is_some() && !url.is_tls() {
                self.reject(&backends, format!("the pool has `tls`, but {url} is not `https://`"));
            }
        }
    }

    fn prefills(&self) {
        for (name, pool) in &self.settings.pools {
            let (Some(prefill), section) = (pool.prefill_pool(), ["pools", name, "prefill"]) else { continue };
            let prefill = PoolConfig { tls: pool.tls.clone(), ..prefill };
            self.backends(&section, &prefill);
            let own_name = PrefillConfig::pool_name(name);
            if self.settings.pools.contains_key(&*own_name) {
                self.reject(&section, format!("is called `{own_name}` in metrics, as is another pool; rename that"));
            }
            if !self.root.is_resolved(&["pools", name]) {
                continue;
            }
            let settings = pool.prefill.clone().unwrap_or_default();
            let contradiction = match (pool.engine, settings.protocol) {
                (Engine::LlamaCpp, _) | (Engine::OpenAi, HandoffProtocol::Auto) => {
                    Some("needs an `engine` that can hand a request over: vLLM or SGLang")
                }
                (Engine::Vllm, HandoffProtocol::Sglang) | (Engine::Sglang, HandoffProtocol::Nixl) => Some(
                    "has the `protocol` of another `engine`; `nixl` is vLLM's, whatever SGLang uses for its transfers",
                ),
                (Engine::Vllm, _) | (_, HandoffProtocol::Nixl) if settings.bootstrap_port.is_some() => {
                    Some("has a `bootstrap_port`, which only SGLang uses")
                }
                _ => None,
            };
            if let Some(problem) = contradiction {
                self.reject(&section, problem);
            }
            let is_decoder = |url: &&Endpoint| pool.backends.iter().any(|member| member.url == **url);
            if let Some(url) = prefill.backends.iter().map(|member| &member.url).find(is_decoder) {
                let problem =
                    format!("{url} is in the pool's own `backends` too; an engine cannot hand over to itself");
                self.reject(&["pools", name, "prefill", "backends"], problem);
            }
            if prefill.discover.is_some() && prefill.discover == pool.discover {
                let problem = "is the same as the pool's own; give the prefill engines a Service of their own";
                self.reject(&["pools", name, "prefill", "discover"], problem);
            }
        }
    }

    fn fallbacks(&self) {
        let pools: Vec<&str> = self.settings.pools.keys().map(|name| &**name).collect();
        for (name, pool) in &self.settings.pools {
            let path = ["pools", name, "fallback"];
            for fallback in pool.fallback.iter().filter(|_| self.root.is_resolved(&path)) {
                if !pools.contains(&&*fallback.pool) {
                    self.reject(&path, ConfigError::unknown("pool", &fallback.pool, &pools).to_string());
                    continue;
                }
                let model = fallback.model.as_deref().map(|model| self.settings.resolve_exact(model));
                let is_served =
                    |model| self.settings.pools[&fallback.pool].models.iter().any(|pattern| pattern.matches(model));
                if let Some(model) = model
                    .filter(|model| !is_served(model) && self.root.is_resolved(&["pools", &fallback.pool, "models"]))
                {
                    self.reject(&path, format!("`{model}` is not among the `models` of pool `{}`", fallback.pool));
                }
                if fallback.causes.is_empty() || fallback.priorities.is_empty() {
                    self.reject(&path, "would never be tried with an empty `causes` or `priorities`");
                }
                if fallback.pool == *name && fallback.model.is_none() {
                    self.reject(&path, "names its own pool and no other `model`");
                }
            }
        }
    }

    fn aliases(&self) {
        let models_resolved = self.are_models_resolved();
        for (alias, model) in &self.settings.aliases {
            let path = ["aliases", alias];
            if model.is_empty() {
                self.reject(&path, "needs the name of a model");
            } else if model != alias && self.settings.aliases.contains_key(model) {
                self.reject(&path, format!("`{model}` is an alias too; name the model itself"));
            } else if self.settings.pool_for(model, &TenantConfig::default()).is_none()
                && self.settings.routes_for(model).next().is_none()
                && models_resolved
                && self.root.is_resolved(&path)
            {
                self.reject(&path, format!("no pool serves `{model}`; add it to a pool's `models`"));
            }
        }
    }

    /// Rejects a `tls` section beside a plaintext address, which would look secure and not be.
    fn connections(&self) {
        let Settings { telemetry, store, .. } = self.settings;
        let (collector, url) = (["telemetry", "otlp_endpoint"], ["store", "url"]);
        if telemetry.tls.is_some()
            && telemetry.otlp_endpoint.as_ref().is_some_and(|it| !it.0.is_tls())
            && self.root.is_resolved(&collector)
        {
            self.reject(&collector, "must be `https://`, since there is a `tls` section");
        }
        let is_protocol_chosen = telemetry.otlp_protocol.is_some()
            || ["OTEL_EXPORTER_OTLP_PROTOCOL", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"]
                .iter()
                .any(|name| std::env::var_os(name).is_some());
        if let Some(address) = telemetry.otlp_endpoint.as_ref().filter(|it| it.has_grpc_port() && !is_protocol_chosen) {
            let address = address.0.authority();
            self.reject(&collector, format!("`{address}` is for OTLP over gRPC; set `otlp_protocol: grpc`, or use the collector's HTTP port, normally 4318"));
        }
        if store.as_ref().is_some_and(|store| store.tls.is_some() && !store.url.server.is_tls())
            && self.root.is_resolved(&url)
        {
            self.reject(&url, "must be `rediss://`, since there is a `tls` section");
        }
    }

    fn batches(&self) {
        let Settings { batches, server, .. } = self.settings;
        if batches.is_some() && server.data_dir.is_none() {
            self.reject(&["batches"], "needs `server.data_dir`, where files and results are kept");
        }
        let tenants = self
            .settings
            .listed_tenants()
            .map(|(name, tenant)| (vec!["tenants", name, "webhook"], tenant.webhook.as_ref()));
        for (path, webhook) in
            tenants.chain([(vec!["batches", "webhook"], batches.as_ref().and_then(|it| it.webhook.as_ref()))])
        {
            if webhook.is_some() && batches.is_none() {
                self.reject(&path, "needs a `batches` section, without which nothing is announced");
            }
            if webhook.is_some_and(|it| it.tls.is_some() && !it.url.server.is_tls()) {
                self.reject(&path, "has `tls`, so its `url` must be `https://`");
            }
        }
    }

    fn cache(&self) {
        match &self.settings.cache.semantic {
            Some(semantic) if semantic.api_key.is_some() && semantic.endpoint.is_none() => self
                .reject(&["cache", "semantic", "api_key"], "is for an `endpoint`; the hub's token goes in `HF_TOKEN`"),
            Some(semantic)
                if semantic.endpoint.is_none()
                    && semantic.model.as_ref().is_some_and(|model| model.contains("://")) =>
            {
                self.reject(
                    &["cache", "semantic", "model"],
                    "takes a name or a folder; a server's address goes in `endpoint`",
                );
            }
            _ => {}
        }
    }

    fn tenants(&self) {
        if self.settings.identity.is_some() && self.settings.tenants.is_none() {
            self.reject(&["identity"], "needs `tenants`; add `tenants: {default: {}}` to accept any name");
        }
        let pools: Vec<&str> = self.settings.pools.keys().map(|name| &**name).collect();
        let mut owners = HashMap::new();
        for (name, tenant) in self.settings.listed_tenants() {
            let (keys, allowed) = (["tenants", name, "api_keys"], ["tenants", name, "pools"]);
            let mut own = HashSet::new();
            if tenant.keys().any(|key| !own.insert(key.key) && (key.name.is_some() || key.expires.is_some()))
                && self.root.is_resolved(&keys)
            {
                self.reject(&keys, "has a key twice, so its `name` or `expires` is ambiguous");
            }
            for key in tenant.keys() {
                if let Some(owner) = owners.insert(key.key, name).filter(|owner| *owner != name)
                    && self.root.is_resolved(&keys)
                {
                    self.reject(&keys, format!("tenant `{owner}` has one of these keys too"));
                }
            }
            if let Some(pool) = tenant.pools.iter().flatten().find(|pool| !pools.contains(&pool.as_str()))
                && self.root.is_resolved(&allowed)
            {
                self.reject(&allowed, ConfigError::unknown("pool", pool, &pools).to_string());
            }
        }
    }

    fn reject(&self, path: &[&str], problem: impl Into<String>) {
        self.errors.borrow_mut().push(self.root.error_at(path, problem));
    }

    /// Rejects one item of the list under the top-level `key`.
    fn reject_item(&self, key: &str, position: usize, problem: impl Into<String>) {
        let line = self.root.get(&[key]).and_then(|list| list.items().get(position)?.line);
        self.errors.borrow_mut().push(ConfigError::new(problem).at_line(line).under_key(key));
    }
}
