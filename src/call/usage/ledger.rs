//! The usage totals that are in memory: those that have not been saved yet, and those for the metrics.
//!
//! Callers choose some of the names: a model under a pool's `*`, a token's subject, an unlisted tenant. So each table has a
//! bound, beyond which usage is still counted, under the name `(other)`. A tenant reaches its own bound first.

use std::{
    hash::BuildHasher,
    sync::{Arc, LazyLock},
};

use foldhash::{HashMap, HashSet};
use indexmap::IndexMap;
use jiff::civil::Date;
use parking_lot::Mutex;

use super::{UsageKey, UsageTotals, day_of};
use crate::{
    call::{
        Call,
        tenant::{CredentialName, SpentTokens, TenantName},
        timeline::ChargeRecord,
    },
    policy::{Money, Price, Settings},
    runtime::clock,
};

const MAX_ROWS_PER_TENANT_AND_DAY: u32 = 1000;
const MAX_ROWS_WITHOUT_KEY: u32 = 50;
/// For one day, and for all the days that have not been saved.
const MAX_ROWS: usize = 200_000;
/// A day's rows may name this many times `identity.max_tenants` unlisted tenants, since idle ones are evicted for others.
const TENANT_TURNOVER: usize = 4;
const MAX_MODEL_LABELS_PER_TENANT: usize = 32;

static OTHER: LazyLock<Arc<str>> = LazyLock::new(|| "(other)".into());

#[derive(Default)]
pub struct UsageLedger(Mutex<LedgerState>);

#[derive(Default)]
struct LedgerState {
    unsaved: HashMap<UsageKey, UsageTotals>,
    today: RowsOfDay,
    /// Since the start: by listed tenant, and then by model.
    for_metrics: HashMap<Arc<str>, Vec<(Arc<str>, UsageTotals)>>,
}

/// The rows that one day has had, saved or not.
#[derive(Default)]
struct RowsOfDay {
    day: Date,
    hashes: HashSet<u64>,
    by_tenant: HashMap<Arc<str>, u32>,
}

/// What is needed to put one request's usage in the ledger, once its body is gone.
#[derive(Clone)]
pub struct UsageMeter {
    ledger: Arc<UsageLedger>,
    tenant: Option<TenantName>,
    max_tenants_per_day: usize,
    key: Arc<str>,
    pool: Arc<str>,
    pub model: Arc<str>,
    pub price: Option<Price>,
}

impl UsageMeter {
    pub fn new(ledger: &Arc<UsageLedger>, policy: &Settings, call: &Call) -> Self {
        let model = call.target.billed_model();
        Self {
            ledger: ledger.clone(),
            tenant: call.caller.tenant.name.clone(),
            max_tenants_per_day: policy.identity.as_ref().map_or(MAX_ROWS, |identity| {
                TENANT_TURNOVER * identity.max_tenants.0 as usize + policy.tenants.as_ref().map_or(0, IndexMap::len)
            }),
            key: call
                .caller
                .credential
                .clone()
                .map(|(CredentialName::Key(it) | CredentialName::Subject(it))| it)
                .unwrap_or_default(),
            pool: call.target.pool_name.clone(),
            price: policy.price_of(&model),
            model,
        }
    }

    /// Counts a request that an engine worked on.
    pub fn charge(self, tokens: SpentTokens) -> ChargeRecord {
        let ([input, cached, output], price) = (tokens.counts(), self.price);
        let (cost, discount) = (price.map(|price| tokens.cost(price)), price.unwrap_or_default().discount(cached));
        let model_label =
            self.add(&UsageTotals::new([1, input, cached, output, 0, 0], [cost.unwrap_or_default(), discount]));
        ChargeRecord { model_label, cost }
    }

    /// Counts requests that were answered without an engine, each of which would have taken `tokens`.
    pub fn count_hits(self, hits: u64, tokens: SpentTokens) {
        let [input, _, output] = tokens.counts().map(|count| count.saturating_mul(hits));
        let saved = self.price.unwrap_or_default().cost(input, 0, output);
        self.add(&UsageTotals::new([hits, 0, 0, 0, hits, input.saturating_add(output)], [Money::ZERO, saved]));
    }

    /// Returns the model's label in the metrics.
    fn add(self, totals: &UsageTotals) -> Arc<str> {
        let Self { ledger, tenant, max_tenants_per_day, key, pool, model, .. } = self;
        let (actual, listed) = tenant.map(|name| (name.actual, name.listed)).unwrap_or_default();
        let mut row = UsageKey { day: day_of(clock::now()), tenant: actual, key, model, pool };
        let state = &mut *ledger.0.lock();
        let label = state.add_to_metrics(&listed, &row.model, totals);
        if row.tenant != listed && !state.today.admits_tenant(&row, max_tenants_per_day) {
            row.tenant = listed.clone();
        }
        if let Some(known) = state.unsaved.get_mut(&row) {
            known.add(totals);
            return label;
        }
        let has_room = state.unsaved.len() < MAX_ROWS;
        // The key goes first, since the model explains the cost.
        let is_admitted = has_room
            && (state.today.admits(&row, MAX_ROWS_PER_TENANT_AND_DAY) || {
                row.key = OTHER.clone();
                state.today.admits(&row, MAX_ROWS_PER_TENANT_AND_DAY + MAX_ROWS_WITHOUT_KEY)
            });
        if !is_admitted {
            let tenant = if state.today.by_tenant.contains_key(&row.tenant) { row.tenant } else { listed };
            row = UsageKey { tenant, key: OTHER.clone(), model: OTHER.clone(), ..row };
        }
        state.unsaved.entry(row).or_default().add(totals);
        label
    }
}

impl LedgerState {
    fn add_to_metrics(&mut self, tenant: &Arc<str>, model: &Arc<str>, totals: &UsageTotals) -> Arc<str> {
        let models = self.for_metrics.entry(tenant.clone()).or_default();
        let position = |label: &Arc<str>| models.iter().position(|(known, _)| known == label);
        let label =
            if models.len() < MAX_MODEL_LABELS_PER_TENANT || position(model).is_some() { model } else { &*OTHER };
        let index = position(label).unwrap_or_else(|| {
            models.push((label.clone(), UsageTotals::default()));
            models.len() - 1
        });
        models[index].1.add(totals);
        label.clone()
    }
}

impl RowsOfDay {
    fn admits_tenant(&self, row: &UsageKey, max_tenants: usize) -> bool {
        row.day != self.day || self.by_tenant.len() < max_tenants || self.by_tenant.contains_key(&row.tenant)
    }

    fn admits(&mut self, row: &UsageKey, max_for_tenant: u32) -> bool {
        if row.day != self.day {
            *self = Self { day: row.day, ..Self::default() };
        }
        let hash = self.hashes.hasher().hash_one(row);
        let count = self.by_tenant.get(&row.tenant).copied().unwrap_or(0);
        if count < max_for_tenant && self.hashes.len() < MAX_ROWS && self.hashes.insert(hash) {
            self.by_tenant.insert(row.tenant.clone(), count + 1);
        }
        self.hashes.contains(&hash)
    }
}

impl UsageLedger {
    /// Removes the rows that have not been saved.
    pub fn take(&self) -> Vec<(UsageKey, UsageTotals)> {
        let rows = std::mem::take(&mut self.0.lock().unsaved);
        rows.into_iter().collect()
    }

    /// Takes back rows that could not be saved.
    pub fn put_back(&self, rows: Vec<(UsageKey, UsageTotals)>) {
        let mut rows: HashMap<_, _> = rows.into_iter().collect();
        let unsaved = &mut self.0.lock().unsaved;
        std::mem::swap(unsaved, &mut rows);
        for (row, totals) in rows {
            unsaved.entry(row).or_default().add(&totals);
        }
    }

    pub fn unsaved_on(&self, day: Date) -> Vec<(UsageKey, UsageTotals)> {
        self.0
            .lock()
            .unsaved
            .iter()
            .filter(|(row, _)| row.day == day)
            .map(|(row, totals)| (row.clone(), *totals))
            .collect()
    }

    pub fn forget_before(&self, day: Date) {
        self.0.lock().unsaved.retain(|row, _| row.day >= day);
    }

    /// The totals since the start, by listed tenant and by model.
    pub fn for_metrics(&self) -> Vec<([Arc<str>; 2], UsageTotals)> {
        let state = self.0.lock();
        let by_tenant = state.for_metrics.iter();
        by_tenant
            .flat_map(|(tenant, models)| {
                models.iter().map(|(model, totals)| ([tenant.clone(), model.clone()], *totals))
            })
            .collect()
    }
}
