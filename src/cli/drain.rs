//! `sluicegate drain`: starts a drain through the admin port, and waits for it to finish.

use http::Method;

use super::{
    CommandResult,
    admin_port::{AdminArgs, AdminFailure},
};

pub async fn run(args: AdminArgs) -> CommandResult {
    let admin = args.client()?;
    admin.ask(Method::POST, "/drain").await?;
    match admin.ask(Method::GET, "/drained").await {
        // If it cannot be reached, the gateway finished draining and has already exited.
        Ok(_) | Err(AdminFailure::Unreachable(_)) => Ok(()),
        Err(refused) => Err(refused.into()),
    }
}
