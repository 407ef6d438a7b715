//! Reads the top-level members of a request body that the gateway acts on.

use std::{borrow::Cow, ops::Range};

use super::{MAX_ADAPTERS, MAX_CONTROL_MEMBERS};
use crate::{
    policy::units::round_to_u64,
    protocol::{
        engine::{self, ControlAction},
        json::{JsonReader, JsonResult, RawJson},
        prompt::PromptScanner,
        route::Route,
        stream_options::StreamOptionsMembers,
    },
    runtime::hash::xxh3_64,
};

/// Parses a count leniently. Engines accept `100.0` and `"100"` as 100, so token budgets must too.
fn count(value: RawJson<'_>) -> Option<u32> {
    let number = value.escaped().unwrap_or(value.raw).trim().parse::<f64>().ok().filter(|number| *number >= 0.0)?;
    Some(u32::try_from(round_to_u64(number)).unwrap_or(u32::MAX))
}

/// The top-level members that the gateway acts on, collected during the scan.
#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "independent observations")]
pub struct TopLevelMembers<'a> {
    pub model: Option<RawJson<'a>>,
    pub stream: Option<RawJson<'a>>,
    pub stream_options: StreamOptionsMembers<'a>,
    pub max_tokens: Option<u32>,
    pub max_completion_tokens: Option<u32>,
    pub temperature: Option<f64>,
    pub n: Option<u32>,
    pub n_cmpl: Option<u32>,
    pub n_predict: Option<u32>,
    pub is_output_unlimited: bool,
    pub prompts: u32,
    pub prompt: PromptScanner,
    pub previous_response: Option<String>,
    pub conversation: Option<String>,
    pub prompt_cache_key: Option<String>,
    pub cache_salt: Option<RawJson<'a>>,
    pub engine_control: Option<String>,
    /// Each member to remove, and whether a member that stays comes before it.
    pub control_removals: Vec<(Range<usize>, bool)>,
    has_kept_member: bool,
    pub adapters: Vec<String>,
    pub picks_adapters_by_id: bool,
    pub picks_rank: bool,
    pub names_prefill_rank: bool,
    pub has_bootstrap_room: bool,
    pub has_tools: bool,
    pub forbids_tools: bool,
    pub hides_output: bool,
    pub is_background: bool,
    /// The sum of the hashes of the members' names.
    pub member_names: u64,
    /// A bit for each of `UNIQUE_MEMBERS` that has been read.
    seen: u16,
    pub repeated: Option<&'static str>,
}

impl<'a> TopLevelMembers<'a> {
    pub fn read_member(&mut self, route: Route, reader: &mut JsonReader<'a>, name: &str) -> JsonResult {
        self.check_unique(name);
        let control = engine::control_member(route, name);
        if control == Some(ControlAction::Remove) {
            let (start, value) = (reader.member_start(), reader.value()?);
            let member = start..value.range().end;
            match name {
                _ if value.is_null() => {}
                "routed_dp_rank" | "data_parallel_rank" => self.picks_rank = true,
                "disagg_prefill_dp_rank" => self.names_prefill_rank = true,
                _ => {}
            }
            if self.control_removals.len() <= MAX_CONTROL_MEMBERS {
                self.control_removals.push((member, self.has_kept_member));
            }
            return Ok(());
        }
        self.has_kept_member = true;
        if !name.starts_with("stream") {
            self.member_names = self.member_names.wrapping_add(xxh3_64(name.as_bytes()));
        }
        match name {
            "model" => self.model = Some(reader.value()?),
            "lora_path" => self.read_adapters(reader)?,
            "lora" => self.picks_adapters_by_id |= reader.value()?.is_non_empty(),
            _ if control == Some(ControlAction::Refuse) => {
                let control = (!reader.value()?.is_null()).then(|| name.chars().take(64).collect());
                self.has_bootstrap_room |= name == "bootstrap_room" && control.is_some();
                self.engine_control = self.engine_control.take().or(control);
            }
            // vLLM reads its transfer parameters from here too.
            "vllm_xargs" => reader.members(|_, name| {
                if name.ends_with("_transfer_params") {
                    self.engine_control.get_or_insert_with(|| "vllm_xargs".to_owned());
                }
                Ok(())
            })?,
            "query" | "queries" | "documents" | "items" | "text_1" | "text_2" | "data_1" | "data_2" | "texts"
            | "input" | "inputs" | "messages"
                if route == Route::Scoring =>
            {
                self.prompt.raw_input(reader)?;
            }
            "previous_response_id" if matches!(route, Route::Responses | Route::Scoring | Route::Relayed) => {
                self.previous_response = self.read_id(reader)?;
            }
            _ if !route.is_parsed() => {}
            "stream" => self.stream = Some(reader.value()?),
            "stream_options" => self.repeated = self.stream_options.read(reader)?.or(self.repeated),
            // Only the limits that the engine honours on this route.
            "max_tokens" if route != Route::Responses => self.max_tokens = count(reader.value()?),
            "max_output_tokens" if route == Route::Responses => self.max_tokens = count(reader.value()?),
            "max_completion_tokens" if route == Route::Chat => self.max_completion_tokens = count(reader.value()?),
            "temperature" => self.temperature = reader.value()?.number(),
            "n" => self.n = count(reader.value()?),
            "n_cmpl" => self.n_cmpl = self.n_cmpl.max(count(reader.value()?)),
            "n_predict" if route != Route::Responses => {
                let value = reader.value()?;
                self.is_output_unlimited |= value.raw.starts_with('-');
                self.n_predict = self.n_predict.max(count(value));
            }
            "background" if route == Route::Responses => self.is_background |= !is_off(reader.value()?),
            "tool_choice" => self.forbids_tools = reader.value()?.escaped() == Some("none"),
            "include_reasoning" | "stream_reasoning" => self.hides_output |= reader.value()?.raw == "false",
            "use_beam_search" => self.hides_output |= !is_off(reader.value()?),
            "best_of" => self.hides_output |= count(reader.value()?) > Some(1),
            "thinking" | "reasoning" => reader.members(|reader, name| {
                self.hides_output |=
                    matches!((name, reader.value()?.raw), ("display", r#""omitted""#) | ("exclude", "true"));
                Ok(())
            })?,
            "system" | "instructions" => self.prompt.system(reader)?,
            "messages" => self.prompt.messages(reader)?,
            "input" if route == Route::Responses => self.prompt.messages(reader)?,
            "input" if route == Route::Embeddings => _ = self.prompt.raw_input(reader)?,
            "tools" | "functions" => {
                let tools = reader.value()?;
                self.has_tools |= tools.is_non_empty();
                self.prompt.tools(tools);
            }
            "conversation" if route == Route::Responses => self.conversation = self.read_id(reader)?,
            "prompt_cache_key" => self.prompt_cache_key = reader.value()?.text().map(Cow::into_owned),
            "cache_salt" => self.cache_salt = Some(reader.value()?),
            "prompt" if route == Route::Completions => self.prompts = self.prompt.raw_input(reader)?,
            _ => {}
        }
        Ok(())
    }

    fn check_unique(&mut self, name: &str) {
        const UNIQUE_MEMBERS: [&str; 13] = [
            "model",
            "stream",
            "stream_options",
            "messages",
            "prompt",
            "input",
            "n",
            "max_tokens",
            "max_completion_tokens",
            "max_output_tokens",
            "previous_response_id",
            "conversation",
            "cache_salt",
        ];
        if let Some(index) = UNIQUE_MEMBERS.iter().position(|unique| *unique == name) {
            if self.seen & (1 << index) != 0 {
                self.repeated = Some(UNIQUE_MEMBERS[index]);
            }
            self.seen |= 1 << index;
        }
    }

    /// Reads an id, which is either a string or an object with an `id` member.
    fn read_id(&mut self, reader: &mut JsonReader<'a>) -> JsonResult<Option<String>> {
        let mut inner = None;
        let outer = reader.capture(|object| {
            object.members(|reader, name| {
                if name == "id" && inner.replace(reader.value()?).is_some() {
                    self.repeated = Some("id");
                }
                Ok(())
            })
        })?;
        Ok(inner.unwrap_or(outer).text().filter(|id| !id.is_empty()).map(Cow::into_owned))
    }

    /// Reads `lora_path`: a name, or a list of them.
    fn read_adapters(&mut self, reader: &mut JsonReader<'a>) -> JsonResult {
        if reader.at_array() {
            return reader.elements(|adapter| self.read_adapters(adapter));
        }
        let name = reader.value()?.text().filter(|name| !name.is_empty() && self.adapters.len() <= MAX_ADAPTERS);
        self.adapters.extend(name.map(Cow::into_owned));
        Ok(())
    }
}

/// Engines take many spellings for true, such as `1` and `"yes"`.
fn is_off(flag: RawJson<'_>) -> bool {
    matches!(flag.raw, "false" | "null")
}
