//! The checks of `jwt`, and of tenants' `subjects`.

use std::collections::HashMap;

use http::Uri;

use super::Validator;
use crate::policy::JwtConfig;

impl Validator<'_> {
    pub(super) fn issuers(&self) {
        if !self.settings.jwt.is_empty() && self.settings.tenants.is_none() {
            self.reject(&["jwt"], "needs `tenants` with `subjects`; without any, anyone may call");
        }
        for (position, issuer) in self.settings.jwt.iter().enumerate().filter(|_| self.root.is_resolved(&["jwt"])) {
            if let Err(problem) = check_issuer(issuer) {
                self.reject_item("jwt", position, problem);
            }
        }
    }

    pub(super) fn subjects(&self) {
        let has_certificates = self.settings.server.tls.as_ref().is_some_and(|tls| tls.client_ca.is_some());
        let mut owners = HashMap::new();
        for (name, tenant) in self.settings.listed_tenants() {
            let path = ["tenants", name, "subjects"];
            for subject in tenant.subjects.iter().flatten() {
                if self.settings.jwt.is_empty() && !has_certificates && self.root.is_resolved(&path) {
                    self.reject(&path, "needs `jwt`, or `server.tls.client_ca`, to learn callers' subjects from");
                }
                if let Some(owner) = owners.insert(subject.as_str(), name).filter(|owner| *owner != name)
                    && self.root.is_resolved(&path)
                {
                    self.reject(&path, format!("tenant `{owner}` has `{}` too", subject.as_str()));
                }
            }
        }
    }
}

fn check_issuer(config: &JwtConfig) -> Result<(), &'static str> {
    let is_url = |text: &str| text.parse::<Uri>().is_ok_and(|url| matches!(url.scheme_str(), Some("http" | "https")));
    if config.audience.is_empty() || config.audience.iter().any(String::is_empty) {
        Err("`audience` may not be empty, or a token that was meant for any other service would do")
    } else if config.is_kubernetes() && (config.jwks.is_some() || config.tls.is_some()) {
        Err("`issuer: kubernetes` takes its keys from the API server; with `jwks`, give the tokens' own `iss`")
    } else if config.jwks.is_none() && !config.is_kubernetes() && !is_url(&config.issuer) {
        Err("`issuer` must be `kubernetes` or a URL, unless `jwks` says where its keys are")
    } else if config.jwks_url().is_some_and(|url| !is_url(url)) {
        Err("`jwks` must be an `https://` URL, or a file")
    } else {
        Ok(())
    }
}
