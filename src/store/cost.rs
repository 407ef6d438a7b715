//! Fleet-wide limits on cost: what an account has spent in each calendar period, and what its requests in flight hold.
//!
//! A hold is a lease, so that the requests of a gateway that dies do not tie up the budget until the end of the month. When
//! a request ends, one script adds its cost and releases its hold.

use std::sync::{Arc, LazyLock};

use tokio::{
    sync::oneshot,
    time::{Instant, timeout},
};

use super::{
    LuaScript, MONEY_FUNCTIONS, SharedStore, StoreUnavailable,
    budgets::LEASE_TTL,
    settlements::{SETTLEMENT_TTL, Settlement, SettlementId},
    spawn_cleanup, unique_id,
};
use crate::{
    call::tenant::{Account, AccountBalance, LimitExceeded, Spending},
    policy::{CalendarPeriod, LimitsConfig, Money},
    runtime::clock,
};

/// A period's total is kept this long after its end, for gateways whose clocks are behind.
const GRACE_SECONDS: i64 = 86_400;
/// A settlement releases no more holds than this. During an outage, the others expire.
const MAX_RELEASES: usize = 1024;

/// `KEYS[1]` is the sorted set of holds, by expiry time, and `KEYS[2]` their sum. A hold's name ends in its amount.
const HOLD_FUNCTIONS: &str = "
    local held = read(KEYS[2])
    local function release(hold)
        if redis.call('ZREM', KEYS[1], hold) == 0 then return end
        local units, picos = string.match(hold, ' (%d+) (%d+)$')
        held = add(held, {-units, -picos})
    end
    local function save_held(ttl)
        if redis.call('ZCARD', KEYS[1]) == 0 then return redis.call('DEL', KEYS[2]) end
        redis.call('SET', KEYS[2], text(held), 'PX', 2 * ttl)
        redis.call('PEXPIRE', KEYS[1], 2 * ttl)
    end";

/// Takes the hold `ARGV[2]` for `ARGV[1]` ms, unless one of the periods in `KEYS[3..]` has reached its limit in `ARGV[3..]`.
/// Returns what was held before, and what each period has spent.
static HOLD: LazyLock<LuaScript> = LazyLock::new(|| {
    LuaScript::new(&format!(
        "{MONEY_FUNCTIONS}{HOLD_FUNCTIONS}
        for _, hold in ipairs(redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', now)) do release(hold) end
        if redis.call('ZCARD', KEYS[1]) == 0 or held[1] < 0 then held = {{0, 0}} end
        local answer, has_room = {{held}}, true
        for period = 3, #KEYS do
            local spent, limit = read(KEYS[period]), parse(ARGV[period])
            has_room = has_room and add(add(spent, held), {{-limit[1], -limit[2]}})[1] < 0
            table.insert(answer, spent)
        end
        if has_room then
            redis.call('ZADD', KEYS[1], now + ARGV[1], ARGV[2])
            held = add(held, parse(ARGV[2]))
        end
        save_held(ARGV[1])
        return answer"
    ))
});

/// Extends the hold `ARGV[2]` by `ARGV[1]` ms, unless it has been released.
static RENEW: LazyLock<LuaScript> = LazyLock::new(|| {
    LuaScript::new(
        "redis.call('ZADD', KEYS[1], 'XX', now + ARGV[1], ARGV[2])
        for _, key in ipairs(KEYS) do redis.call('PEXPIRE', key, 2 * ARGV[1]) end
        return 1",
    )
});

/// Adds the amount `ARGV[4]` to the periods in `KEYS[4..]`, and releases some holds, unless the number `ARGV[2]` is no more
/// than that in `KEYS[3]`. From `ARGV[5]` come the periods' TTLs, and then the holds.
static SETTLE: LazyLock<LuaScript> = LazyLock::new(|| {
    LuaScript::new(&format!(
        "{MONEY_FUNCTIONS}{HOLD_FUNCTIONS}
        if (tonumber(redis.call('GET', KEYS[3])) or 0) >= tonumber(ARGV[2]) then return 0 end
        redis.call('SET', KEYS[3], ARGV[2], 'EX', ARGV[3])
        for period = 4, #KEYS do
            redis.call('SET', KEYS[period], text(add(read(KEYS[period]), parse(ARGV[4]))), 'EX', ARGV[period + 1])
        end
        for hold = #KEYS + 2, #ARGV do release(ARGV[hold]) end
        save_held(ARGV[1])
        return 1"
    ))
});

static READ: LazyLock<LuaScript> = LazyLock::new(|| {
    LuaScript::new(&format!(
        "{MONEY_FUNCTIONS}\nlocal spent = {{}}\nfor period = 3, #KEYS do table.insert(spent, read(KEYS[period])) end\nreturn spent"
    ))
});

/// One account's `cost` limits in the store.
#[derive(Clone)]
struct SharedCost {
    store: Arc<SharedStore>,
    /// The start of each of its keys.
    key: String,
    limits: Arc<LimitsConfig>,
}

/// What one request holds of an account's `cost`. A background task renews it until it is settled.
pub struct CostHold {
    account: SharedCost,
    name: String,
    stop_renewing: Option<oneshot::Sender<()>>,
}

/// What some requests of one account cost, and their holds.
pub(super) struct CostSettlement {
    account: SharedCost,
    periods: Vec<CalendarPeriod>,
    spent: Money,
    holds: Vec<String>,
}

impl SharedCost {
    fn periods(&self) -> Vec<CalendarPeriod> {
        let time = clock::now();
        self.limits.cost.iter().map(|limit| limit.per.period_at(time)).collect()
    }

    /// The keys of the holds, of their sum, of each of `more` and of each period.
    fn keys(&self, more: &[&str], periods: &[CalendarPeriod]) -> Vec<String> {
        let named = ["holds", "held"].iter().chain(more).map(|name| format!("{}:{name}", self.key));
        named.chain(periods.iter().map(|period| format!("{}:{}", self.key, period_name(period)))).collect()
    }
}

fn money_of(parts: &[i64]) -> Money {
    Money::from_parts(parts.try_into().unwrap_or_default())
}

fn spending_of(periods: &[CalendarPeriod], spent: &[Vec<i64>]) -> Vec<Spending> {
    periods
        .iter()
        .zip(spent)
        .map(|(period, spent)| Spending { per: period.unit, until: period.end, spent: money_of(spent) })
        .collect()
}

impl SharedStore {
    /// Copies what the fleet has spent of an account's `cost` to this gateway's own account, which may have had no request yet.
    pub async fn mirror_cost(
        self: &Arc<Self>,
        account: &Account,
        limits: Arc<LimitsConfig>,
    ) -> Result<(), StoreUnavailable> {
        let shared = SharedCost { store: self.clone(), key: self.key("cost", &account.name), limits };
        let periods = shared.periods();
        let spent: Vec<Vec<i64>> = self.run_with_keys(&READ, &shared.keys(&[], &periods), |command| command).await?;
        account.mirror(
            &AccountBalance { cost: spending_of(&periods, &spent), ..AccountBalance::default() },
            Instant::now(),
        );
        Ok(())
    }
}

fn period_name(period: &CalendarPeriod) -> String {
    format!("{}:{}", period.unit.name(), period.start.strftime("%FT%H"))
}

impl CostHold {
    /// A hold that the store does not know yet. Even if it never does, [`settle`](Self::settle) charges the cost there.
    pub fn new(store: &Arc<SharedStore>, account: &str, limits: &Arc<LimitsConfig>, amount: Money) -> Self {
        let account = SharedCost { store: store.clone(), key: store.key("cost", account), limits: limits.clone() };
        Self { account, name: format!("{} {}", unique_id(), super::money_text(amount)), stop_renewing: None }
    }

    /// Returns what each period has spent, and the limit that refused the hold, if one did.
    pub async fn acquire(&mut self) -> Result<(Vec<Spending>, Option<LimitExceeded>), StoreUnavailable> {
        let (SharedCost { store, limits, .. }, periods) = (&self.account, self.account.periods());
        let amounts: Vec<_> = limits.cost.iter().map(|limit| super::money_text(limit.amount)).collect();
        let (keys, ttl_ms) = (self.account.keys(&[], &periods), LEASE_TTL.as_secs() * 1000);
        let answer: Vec<Vec<i64>> =
            store.run_with_keys(&HOLD, &keys, |command| command.arg(ttl_ms).arg(&self.name).arg(&amounts)).await?;
        let held = answer.first().map(|held| money_of(held)).unwrap_or_default();
        let spending = spending_of(&periods, answer.get(1..).unwrap_or_default());
        let exceeded = LimitExceeded::of_cost(&limits.cost, &spending, held);
        if exceeded.is_none() {
            let (store, name, (stop, mut stopped)) = (store.clone(), self.name.clone(), oneshot::channel());
            self.stop_renewing = Some(stop);
            spawn_cleanup(async move {
                while timeout(LEASE_TTL / 3, &mut stopped).await.is_err() {
                    drop(store.run_with_keys::<()>(&RENEW, &keys[..2], |command| command.arg(ttl_ms).arg(&name)).await);
                }
            });
        }
        Ok((spending, exceeded))
    }

    /// Charges `spent` to the periods that it is now, and releases the hold, in the background.
    pub fn settle(self, spent: Money) {
        if spent == Money::ZERO && self.stop_renewing.is_none() {
            return;
        }
        let settlement =
            CostSettlement { periods: self.account.periods(), account: self.account, spent, holds: vec![self.name] };
        let key = format!("{}:{}", settlement.account.key, settlement.periods_name());
        Settlement::Cost(settlement).submit(key);
    }
}

impl CostSettlement {
    pub fn store(&self) -> &SharedStore {
        &self.account.store
    }

    pub fn merged(mut self, later: Self) -> Self {
        self.spent += later.spent;
        self.holds.extend(later.holds);
        self.holds.truncate(MAX_RELEASES);
        self
    }

    /// Settlements for the same periods are applied in order, and so can share a number in the store.
    fn periods_name(&self) -> String {
        self.periods.iter().map(period_name).collect::<Vec<_>>().join("+")
    }

    pub async fn apply(&self, (gateway, serial): SettlementId<'_>) -> Result<(), StoreUnavailable> {
        let keys = self.account.keys(&[&format!("{}:settled:{gateway}", self.periods_name())], &self.periods);
        let ttl = |period: &CalendarPeriod| clock::now().duration_until(period.end).as_secs().max(0) + GRACE_SECONDS;
        let (ttls, spent) = (self.periods.iter().map(ttl).collect::<Vec<_>>(), super::money_text(self.spent));
        let numbers = [LEASE_TTL.as_secs() * 1000, serial, SETTLEMENT_TTL.as_secs()];
        self.store()
            .send_with_keys(&SETTLE, &keys, |command| command.arg(&numbers).arg(&spent).arg(&ttls).arg(&self.holds))
            .await
    }
}
