//! The metrics of usage and cost, by listed tenant and by the model that answered.

use prometheus::Result;
use tokio::time::Instant;

use super::StatusMetrics;
use crate::{
    app::{App, UsageStatus},
    call::tenant::Account,
};

impl StatusMetrics {
    pub(super) fn add_usage(&self, app: &App, status: &UsageStatus) -> Result<()> {
        let help = "Whether budgets or usage cannot be saved, so that a restart would lose them.";
        self.gauge("sluicegate_usage_unsaved", help, status.problem.is_some().into())?;
        let counter = |name, help| self.counter_family(name, help, &["tenant", "model"]);
        let requests =
            counter("sluicegate_usage_requests_total", "Requests that an engine worked on, or a cache answered.")?;
        let cost = counter("sluicegate_usage_cost_total", "What requests cost, at the policy's prices.")?;
        let saved = counter("sluicegate_usage_saved_cost_total", "What more they would have cost with no caches.")?;
        let tokens = self.counter_family(
            "sluicegate_usage_tokens_total",
            "Tokens that were charged: input, the cached part of the input, and output.",
            &["tenant", "model", "kind"],
        )?;
        for ([tenant, model], totals) in app.accounting.ledger.for_metrics() {
            let labels = [&*tenant, &*model];
            requests.with_label_values(&labels).inc_by(totals.requests as f64);
            cost.with_label_values(&labels).inc_by(totals.cost.approximate());
            saved.with_label_values(&labels).inc_by(totals.saved_cost.approximate());
            for (kind, count) in
                [("input", totals.input_tokens), ("cached", totals.cached_tokens), ("output", totals.output_tokens)]
            {
                tokens.with_label_values(&[&*tenant, &*model, kind]).inc_by(count as f64);
            }
        }
        self.add_cost_limits(app)
    }

    fn add_cost_limits(&self, app: &App) -> Result<()> {
        let used = self.gauge_family(
            "sluicegate_cost_limit_used_ratio",
            "The share of a limit on cost that has been spent in this period.",
            &["limits", "period"],
        )?;
        let tenants = &app.current().tenants;
        let add = |account: &Account| {
            let Some(limits) = account.limits() else { return };
            for (limit, spending) in limits.cost.iter().zip(account.balance(Instant::now()).cost) {
                let share = spending.spent.approximate() / limit.amount.approximate();
                used.with_label_values(&[&limits.path, limit.per.name()]).set(if share.is_finite() {
                    share
                } else {
                    1.0
                });
            }
        };
        for account in tenants.listed().map(|(_, account)| account).chain([&*tenants.overall]) {
            add(account);
            account.scoped_accounts().iter().for_each(|scope| add(scope));
        }
        Ok(())
    }
}
