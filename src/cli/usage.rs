//! `sluicegate usage`: prints a running gateway's `GET /usage`.

use std::time::Duration;

use clap::ValueEnum;
use http::Method;
use tokio::time::timeout;

use super::{CommandResult, admin_port::AdminArgs, print};
use crate::stats::output::OutputFormat;

const TIMEOUT: Duration = Duration::from_mins(2);

#[derive(clap::Args)]
pub struct UsageArgs {
    #[command(flatten)]
    admin: AdminArgs,
    /// The first day, such as 2027-01-31, or month, in UTC [default: the start of the month]
    #[arg(long, value_name = "DAY")]
    from: Option<String>,
    /// The last day or month, which is included [default: the end of this month]
    #[arg(long, value_name = "DAY")]
    to: Option<String>,
    /// Only this tenant
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// What to group by, of month, day, tenant, key, model and pool
    #[arg(long, value_name = "FIELDS", default_value = "tenant,model")]
    by: String,
    /// The output format
    #[arg(long, value_enum, default_value = "text")]
    format: OutputFormat,
}

pub async fn run(UsageArgs { admin, from, to, tenant, by, format }: UsageArgs) -> CommandResult {
    let format = format.to_possible_value().map(|value| value.get_name().to_owned());
    let parameters = [("from", from), ("to", to), ("tenant", tenant), ("by", Some(by)), ("format", format)];
    let query = form_urlencoded::Serializer::new(String::new())
        .extend_pairs(parameters.into_iter().filter_map(|(name, value)| Some((name, value?))))
        .finish();
    let report = timeout(TIMEOUT, admin.client()?.ask(Method::GET, &format!("/usage?{query}"))).await;
    print(String::from_utf8_lossy(&report.map_err(|_| "the gateway did not answer within two minutes")??).trim_end())
}
