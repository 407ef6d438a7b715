//! Generates a coding agent's turn: a chat request of about 400 KB, with 20 tools and 200 messages.
//!
//! Most of it is source code in tool results, which has an escape every few bytes. Tool calls hold JSON inside a string,
//! so their code is escaped twice.

use std::fmt::Write;

use fastrand::Rng;
use serde_json::{Value, json};

const BODY_BYTES: usize = 400_000;
/// Each is two messages. With the system prompt, the task, a summary and the last message, that makes 200.
const TOOL_CALLS: usize = 98;

const VERBS: [&str; 5] = ["read", "edit", "search", "test", "format"];
const NOUNS: [&str; 4] = ["file", "module", "directory", "package"];
const NAMES: [&str; 8] = ["order", "invoice", "session", "cursor", "payload", "account", "ledger", "batch"];
const GUIDANCE: &str =
    "Read the code before you change it, keep to the project's style, and run the \"test\" tools when you are done.\n";

/// Lines of Go, in which `$` stands for a name. The last is coloured test output, whose escape character becomes `\u001b`.
const LINES: [&str; 16] = [
    "func (s *Server) load_$(ctx context.Context, id string) (*Record, error) {",
    "\t// Looks the $ up in the cache first, and falls back to the database.",
    "\t$, err := s.store.Query(ctx, \"SELECT * FROM $ WHERE id = ?\", id)",
    "\tif err != nil {",
    "\t\treturn nil, fmt.Errorf(\"loading $ %q: %w\", id, err)",
    "\t}",
    "\tfor index, item := range $.Items {",
    "\t\tlog.Printf(\"%d\\t%s\\n\", index, item.Name)",
    "\t\ttotals[item.Kind] += item.Price * item.Quantity",
    "\tpattern := regexp.MustCompile(`^$\\.\\d+\\s*\"(\\w+)\"`)",
    "\tpath := filepath.Join(\"C:\\\\data\\\\$\", id+\".json\")",
    "\tlabels[\"$\"] = \"Größe geändert → 已更新 ✓\"",
    "\treturn &Record{ID: id, Value: $, UpdatedAt: time.Now()}, nil",
    "}",
    "",
    "\u{1b}[32mok\u{1b}[0m  \texample.com/shop/$\t0.012s",
];

/// The body up to its last message, which [`last_message`] supplies. The same `seed` gives the same conversation.
pub fn history(seed: u64) -> String {
    let random = &mut Rng::with_seed(seed);
    let tools: Value = VERBS.iter().flat_map(|verb| NOUNS.map(|noun| tool_definition(verb, noun))).collect();
    let mut body = format!(r#"{{"model":"bench","stream":false,"max_tokens":100,"tools":{tools},"messages":["#);
    push(&mut body, &json!({"role": "system", "content": GUIDANCE.repeat(60)}));
    push(&mut body, &json!({"role": "user", "content": format!("Fix the failing tests of release {seed}.")}));
    for remaining in (1..=TOOL_CALLS).rev() {
        let id = format!("call_{:016x}", random.u64(..));
        push(&mut body, &tool_call(&id, random));
        // Results vary in size around an equal share of the bytes that are left. Escapes add about a sixth.
        let share = BODY_BYTES.saturating_sub(body.len()) / remaining;
        let code = source_code(share * random.usize(30..=130) / 100, random);
        push(&mut body, &json!({"role": "tool", "tool_call_id": id, "content": code}));
    }
    push(&mut body, &json!({"role": "assistant", "content": "The tests pass now. Shall I go on?"}));
    body
}

/// The end of the body, which differs for each `nonce`.
pub fn last_message(nonce: u64) -> String {
    format!(r#"{{"role":"user","content":"Yes, now fix ticket {nonce:016x}."}}]}}"#)
}

fn push(body: &mut String, message: &Value) {
    write!(body, "{message},").expect("a string can always be written to");
}

fn tool_definition(verb: &str, noun: &str) -> Value {
    let parameter = |kind: &str, description: &str| json!({"type": kind, "description": description});
    json!({"type": "function", "function": {
        "name": format!("{verb}_{noun}"),
        "description": format!("Use this to {verb} one {noun}.\n\n{}", GUIDANCE.repeat(3)),
        "parameters": {
            "type": "object",
            "properties": {
                "path": parameter("string", "An absolute path, such as \"/src/main.go\"."),
                "text": parameter("string", "The text to write or to search for."),
                "limit": parameter("integer", "The most lines to return."),
            },
            "required": ["path"],
            "additionalProperties": false,
        },
    }})
}

fn tool_call(id: &str, random: &mut Rng) -> Value {
    let (verb, noun, name) = (pick(&VERBS, random), pick(&NOUNS, random), pick(&NAMES, random));
    let text = source_code(if verb == "edit" { 1200 } else { 1 }, random);
    let arguments = json!({"path": format!("/src/shop/{name}.go"), "text": text, "limit": 200}).to_string();
    json!({
        "role": "assistant",
        "content": format!("Next I will {verb} the {noun} for `{name}`."),
        "tool_calls": [{"id": id, "type": "function", "function": {"name": format!("{verb}_{noun}"), "arguments": arguments}}],
    })
}

/// Whole lines, of at least `bytes` in all.
fn source_code(bytes: usize, random: &mut Rng) -> String {
    let mut code = String::new();
    while code.len() < bytes {
        code += &pick(&LINES, random).replace('$', pick(&NAMES, random));
        code.push('\n');
    }
    code
}

fn pick(choices: &[&'static str], random: &mut Rng) -> &'static str {
    choices[random.usize(..choices.len())]
}
