//! A fleet's usage totals: one hash for each day, which every gateway adds to.

use std::{collections::HashMap, sync::LazyLock};

use jiff::civil::Date;

use super::{LuaScript, MONEY_FUNCTIONS, SharedStore, StoreUnavailable, money_text, unique_id};
use crate::{
    call::usage::{RETENTION_DAYS, UsageKey, UsageTotals},
    policy::Money,
};

/// No script handles more rows, since the store does nothing else meanwhile.
const ROWS_PER_SCRIPT: usize = 200;
/// The store remembers a gateway's last batch for this long, so that sending it again adds nothing.
const RECEIPT_SECONDS: u64 = 7 * 86_400;

/// Adds rows, which are pairs of field and value from `ARGV[4]`, unless the number `ARGV[1]` is no more than that in
/// `KEYS[2]`. A value is two amounts of money and then counts, between commas.
static ADD: LazyLock<LuaScript> = LazyLock::new(|| {
    LuaScript::new(&format!(
        "{MONEY_FUNCTIONS}
        if (tonumber(redis.call('GET', KEYS[2])) or 0) >= tonumber(ARGV[1]) then return 0 end
        redis.call('SET', KEYS[2], ARGV[1], 'EX', ARGV[2])
        for row = 4, #ARGV, 2 do
            local sum, column = {{}}, 0
            for value in string.gmatch(redis.call('HGET', KEYS[1], ARGV[row]) or '', '[^,]+') do table.insert(sum, value) end
            for value in string.gmatch(ARGV[row + 1], '[^,]+') do
                column = column + 1
                if column <= 2 then sum[column] = text(add(parse(sum[column]), parse(value)))
                else sum[column] = string.format('%.0f', (sum[column] or 0) + value) end
            end
            redis.call('HSET', KEYS[1], ARGV[row], table.concat(sum, ','))
        end
        return redis.call('EXPIRE', KEYS[1], ARGV[3])"
    ))
});

static SCAN: LazyLock<LuaScript> =
    LazyLock::new(|| LuaScript::new("return redis.call('HSCAN', KEYS[1], ARGV[1], 'COUNT', ARGV[2])"));

/// Rows on their way to the store. Each is added exactly once, however often the batch is sent.
pub struct UsageBatch {
    /// The rows of one script each, with its number. They are sent from the end, where the numbers are lowest.
    parts: Vec<(u64, Vec<(UsageKey, UsageTotals)>)>,
    gateway_id: String,
    serial: u64,
}

impl Default for UsageBatch {
    fn default() -> Self {
        Self { parts: Vec::new(), gateway_id: unique_id(), serial: 0 }
    }
}

impl UsageBatch {
    /// Sends the rows that are left from before and, once those are in, what `more` returns. It may be cancelled.
    pub async fn send(
        &mut self,
        store: &SharedStore,
        more: impl FnOnce() -> Vec<(UsageKey, UsageTotals)>,
    ) -> Result<(), StoreUnavailable> {
        self.send_parts(store).await?;
        let mut rows = more();
        rows.sort_unstable_by_key(|(key, _)| key.day);
        let parts = rows.chunk_by(|a, b| a.0.day == b.0.day).flat_map(|day| day.chunks(ROWS_PER_SCRIPT));
        self.parts = (self.serial + 1..).zip(parts.map(<[_]>::to_vec)).collect();
        self.serial += self.parts.len() as u64;
        self.parts.reverse();
        self.send_parts(store).await
    }

    pub fn unsent(&self) -> impl Iterator<Item = &(UsageKey, UsageTotals)> {
        self.parts.iter().flat_map(|(_, rows)| rows)
    }

    async fn send_parts(&mut self, store: &SharedStore) -> Result<(), StoreUnavailable> {
        while let Some((serial, rows)) = self.parts.last() {
            let key = store.key("usage", &rows[0].0.day.to_string());
            let keys = [key.clone(), format!("{key}:settled:{}", self.gateway_id)];
            let numbers = [*serial, RECEIPT_SECONDS, u64::from(RETENTION_DAYS) * 86_400];
            let rows: Vec<_> = rows.iter().map(|(key, totals)| encode(key, totals)).collect();
            store.send_with_keys::<()>(&ADD, &keys, |command| command.arg(&numbers).arg(&rows)).await?;
            self.parts.pop();
        }
        Ok(())
    }
}

impl SharedStore {
    pub async fn usage_of(&self, day: Date) -> Result<Vec<(UsageKey, UsageTotals)>, StoreUnavailable> {
        // A scan may return a field twice.
        let (key, mut cursor, mut fields) = (self.key("usage", &day.to_string()), "0".to_owned(), HashMap::new());
        loop {
            let (next, page): (String, Vec<(String, String)>) =
                self.send(&SCAN, &key, |command| command.arg(&cursor).arg(ROWS_PER_SCRIPT)).await?;
            fields.extend(page);
            if next == "0" {
                return Ok(fields.iter().filter_map(|(field, value)| decode(day, field, value)).collect());
            }
            cursor = next;
        }
    }
}

fn encode(key: &UsageKey, totals: &UsageTotals) -> (String, String) {
    let values =
        [totals.cost, totals.saved_cost].map(money_text).into_iter().chain(totals.counts().map(|it| it.to_string()));
    (serde_json::json!(key.names()).to_string(), values.collect::<Vec<_>>().join(","))
}

/// Numbers after those that are known are ignored, so that a later release can add some.
fn decode(day: Date, field: &str, value: &str) -> Option<(UsageKey, UsageTotals)> {
    let numbers: Vec<i64> = value.split([',', ' ']).map(|number| number.parse().ok()).collect::<Option<_>>()?;
    let (&[cost, picos, saved, saved_picos], counts) = numbers.split_first_chunk()?;
    let money = [[cost, picos], [saved, saved_picos]].map(Money::from_parts);
    Some((
        UsageKey::new(day, serde_json::from_str(field).ok()?),
        UsageTotals::new(counts.first_chunk()?.map(i64::unsigned_abs), money),
    ))
}
