//! The bodies of the two legs of a prefill/decode handoff, each made from the caller's.
//!
//! With vLLM's NIXL connector the legs are sequential: the prefill engine answers with `kv_transfer_params`, by which the
//! decoder then fetches the KV cache. With SGLang they are concurrent, and meet in a *bootstrap room* on the prefill engine.

use std::borrow::Cow;

use indexmap::IndexMap;
use serde::Serialize;
use serde_json::{
    json,
    value::{RawValue, to_raw_value},
};

use super::{raw_object, route::Route};

/// SGLang's `--disaggregation-bootstrap-port`, unless that is given.
pub const DEFAULT_BOOTSTRAP_PORT: u16 = 8998;
const TRANSFER_PARAMS: &str = "kv_transfer_params";

/// Where the two legs of a handoff between SGLang engines meet.
#[derive(Debug, Clone)]
pub struct Bootstrap {
    /// The prefill engine's.
    pub host: String,
    pub port: u16,
    pub rank: Option<u32>,
    /// A number below 2⁶³ that no other request has.
    pub room: u64,
}

/// The body for a NIXL prefill engine, which is to stop at its first token and keep the prompt's KV cache.
///
/// `None` if the decoder must read the prompt itself: for its log probabilities, or to search among several answers.
pub fn nixl_prefill(route: Route, body: &[u8]) -> Option<Vec<u8>> {
    let mut body = LegBody::parse(body)?;
    if ["echo", "prompt_logprobs", "use_beam_search"].into_iter().any(|name| body.is_set(name)) {
        return None;
    }
    body.expect_no_answer(route)?;
    body.remove(&["max_completion_tokens", "min_tokens"]);
    body.set(if route == Route::Responses { "max_output_tokens" } else { "max_tokens" }, 1)?;
    let params = json!({
        "do_remote_decode": true,
        "do_remote_prefill": false,
        "remote_engine_id": null,
        "remote_block_ids": null,
        "remote_host": null,
        "remote_port": null,
    });
    body.set(TRANSFER_PARAMS, params)?;
    body.into_json()
}

/// The `kv_transfer_params` of a NIXL prefill engine's reply. What is in them is between the engines.
pub fn transfer_params(reply: &[u8]) -> Option<Box<RawValue>> {
    let params = *raw_object::of_request(reply)?.get(TRANSFER_PARAMS)?;
    params.get().starts_with('{').then(|| params.to_owned())
}

/// The body for a NIXL decoder.
pub fn nixl_decode(body: &[u8], params: &RawValue) -> Option<Vec<u8>> {
    let mut body = LegBody::parse(body)?;
    body.set(TRANSFER_PARAMS, params)?;
    body.into_json()
}

/// The bodies for SGLang's prefill engine and for its decoder.
pub fn sglang_legs(route: Route, body: &[u8], bootstrap: &Bootstrap) -> Option<(Vec<u8>, Vec<u8>)> {
    let mut decode = LegBody::parse(body)?;
    let Bootstrap { host, port, rank, room } = bootstrap;
    let members = match decode.batch_size().filter(|_| route == Route::Completions) {
        None => [json!(host), json!(port), json!(room)],
        Some(size) => {
            let rooms: Vec<_> = (*room..).take(size).map(|room| room & (u64::MAX >> 1)).collect();
            [json!(vec![host; size]), json!(vec![port; size]), json!(rooms)]
        }
    };
    for (name, value) in ["bootstrap_host", "bootstrap_port", "bootstrap_room"].into_iter().zip(members) {
        decode.set(name, value)?;
    }
    rank.map_or(Some(()), |rank| decode.set("disagg_prefill_dp_rank", rank))?;
    let mut prefill = decode.clone();
    prefill.expect_no_answer(route)?;
    prefill.into_json().zip(decode.into_json())
}

/// A request's members, of which those that are not set again stay as they were written.
#[derive(Clone)]
struct LegBody<'a>(IndexMap<String, Cow<'a, RawValue>>);

impl<'a> LegBody<'a> {
    fn parse(body: &'a [u8]) -> Option<Self> {
        Some(Self(
            raw_object::of_request(body)?.into_iter().map(|(name, value)| (name, Cow::Borrowed(value))).collect(),
        ))
    }

    fn is_set(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|value| !matches!(value.get(), "null" | "false"))
    }

    fn set(&mut self, name: &str, value: impl Serialize) -> Option<()> {
        self.0.insert(name.to_owned(), Cow::Owned(to_raw_value(&value).ok()?));
        Some(())
    }

    fn remove(&mut self, names: &[&str]) {
        self.0.retain(|name, _| !names.contains(&name.as_str()));
    }

    /// Makes it a prefill leg, whose reply is neither streamed nor stored. A rank that the caller chose is the decoder's.
    fn expect_no_answer(&mut self, route: Route) -> Option<()> {
        self.remove(&["stream", "stream_options", "background", "routed_dp_rank", "data_parallel_rank"]);
        if route == Route::Responses { self.set("store", false) } else { Some(()) }
    }

    /// How many prompts it has, if `prompt` is a list of them and not a list of token ids.
    fn batch_size(&self) -> Option<usize> {
        /// A longer batch is given one room, from which SGLang numbers the rest itself.
        const MAX_BATCH_SIZE: usize = 4096;
        let prompt = self.0.get("prompt")?.get();
        prompt.strip_prefix('[')?.trim_start().strip_prefix(['"', '['])?;
        let size = serde_json::from_str::<Vec<serde::de::IgnoredAny>>(prompt).ok()?.len();
        (size <= MAX_BATCH_SIZE).then_some(size)
    }

    fn into_json(self) -> Option<Vec<u8>> {
        serde_json::to_vec(&self.0).ok()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn parsed(body: Option<Vec<u8>>) -> Value {
        serde_json::from_slice(&body.unwrap()).unwrap()
    }

    #[test]
    fn a_nixl_prefill_asks_for_one_token_however_the_limit_was_given() {
        let chat = br#"{"stream":true,"stream_options":{},"max_completion_tokens":90,"min_tokens":5,"kv_transfer_params":null}"#;
        let leg = parsed(nixl_prefill(Route::Chat, chat));
        assert_eq!(leg.as_object().unwrap().keys().collect::<Vec<_>>(), [TRANSFER_PARAMS, "max_tokens"]);
        assert_eq!((&leg["max_tokens"], &leg[TRANSFER_PARAMS]["do_remote_decode"]), (&json!(1), &json!(true)));
        let leg = parsed(nixl_prefill(Route::Responses, br#"{"max_output_tokens":90,"store":true}"#));
        assert_eq!((&leg["max_output_tokens"], &leg["store"]), (&json!(1), &json!(false)));
        assert!(nixl_prefill(Route::Completions, br#"{"echo":true}"#).is_none());
        assert!(nixl_prefill(Route::Completions, br#"{"echo":false,"prompt_logprobs":null}"#).is_some());
    }

    #[test]
    fn transfer_parameters_and_the_callers_values_are_copied_as_written() {
        let params = transfer_params(br#"{"id":"x","kv_transfer_params":{"at": 4091.726824603000}}"#).unwrap();
        let body = nixl_decode(b"\xef\xbb\xbf{\"seed\": 1e400, \"prompt\":\"\\ud83d\"}", &params).unwrap();
        assert_eq!(body, br#"{"seed":1e400,"prompt":"\ud83d","kv_transfer_params":{"at": 4091.726824603000}}"#);
        assert!(transfer_params(br#"{"kv_transfer_params":null}"#).is_none());
    }

    #[test]
    fn each_prompt_of_a_batch_has_its_own_room() {
        let bootstrap = Bootstrap { host: "p".to_owned(), port: 8998, rank: Some(1), room: u64::MAX >> 1 };
        let rooms = |body: &[u8]| {
            let (prefill, decode) = sglang_legs(Route::Completions, body, &bootstrap).unwrap();
            assert_eq!(prefill, decode);
            parsed(Some(decode))["bootstrap_room"].take()
        };
        assert_eq!(rooms(br#"{"prompt":[ "a","b"]}"#), json!([i64::MAX, 0]));
        assert_eq!(rooms(br#"{"prompt":[[1],[2]]}"#), json!([i64::MAX, 0]));
        assert_eq!(rooms(br#"{"prompt":[1,2]}"#), json!(i64::MAX));
    }
}
