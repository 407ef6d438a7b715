//! Which pool serves a request, and whether its tenant may use it.

use std::sync::Arc;

use super::invalid;
use crate::{
    call::error::{Code, Error},
    policy,
    policy::Settings,
    protocol::route::Route,
};

pub fn find<'a>(
    policy: &'a Settings,
    tenant: &policy::TenantConfig,
    route: Route,
    model: Option<&str>,
) -> Result<(&'a Arc<str>, &'a Arc<policy::PoolConfig>), Error> {
    let Some(model) = model else {
        // A relayed request may have no way to name a model.
        let mut allowed = policy.pools.iter().filter(|(name, _)| tenant.may_use_pool(name));
        let first = allowed.next().filter(|_| allowed.next().is_none() || !route.is_parsed());
        return policy
            .pool_for("", tenant)
            .filter(|(name, _)| tenant.may_use_pool(name))
            .or(first)
            .ok_or_else(|| invalid("the request needs a `model`; GET /v1/models lists them".to_owned()));
    };
    policy.pool_for(model, tenant).ok_or_else(|| {
        Error::new(
            Code::ModelNotFound,
            format!("no pool serves the model `{model}`; GET /v1/models lists those that are served"),
        )
    })
}

/// `model` is the name that was asked for, and the one that it stands for.
pub fn permit(
    tenant: &policy::TenantConfig,
    pool: &str,
    model: Option<(&str, &str)>,
    is_bodiless: bool,
) -> Result<(), Error> {
    let message = match model {
        Some((asked, model)) if !tenant.may_use_model(asked, model) || !tenant.may_use_pool(pool) => {
            format!("this tenant may not use the model `{asked}`; GET /v1/models lists those that it may")
        }
        // The engine would answer with a model of its own choosing.
        None if tenant.models.is_some() && !is_bodiless => {
            "this tenant may use only some models, so the request must name one; GET /v1/models lists them".to_owned()
        }
        _ => return Ok(()),
    };
    Err(Error::new(Code::ModelNotAllowed, message))
}
