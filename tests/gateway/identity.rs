//! Tenants that are named by a token or a client certificate, and keys with a name and an expiry.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use jsonwebtoken::{EncodingKey, Header, get_current_timestamp};

use crate::support::*;

const TENANTS: &str =
    "tenants: {search: {subjects: 'team:search:*', api_keys: k}, ops: {subjects: ['team:search:admin', ops]}}";

fn claims(subject: impl Into<Value>) -> Value {
    json!({"iss": "http://login", "aud": "sluicegate", "sub": subject.into(), "exp": get_current_timestamp() + 600})
}

fn publish(issuer: &Mock, keys: &[&SigningKey]) {
    issuer.page(
        "/keys",
        Script::json(200, json!({"keys": keys.iter().map(|key| key.jwk()).collect::<Vec<_>>()}).to_string()),
    );
}

fn issuer(net: &Net, key: &SigningKey) -> Mock {
    let issuer = net.mock("login", [Script::bare(404)]);
    issuer.page(
        "/openid-configuration",
        Script::json(200, r#"{"issuer": "http://login", "jwks_uri": "http://login/keys"}"#),
    );
    publish(&issuer, &[key]);
    issuer
}

async fn trusting(key: &SigningKey, settings: &str) -> (Gate, Mock, Mock) {
    let net = Net::default();
    let (issuer, engine) = (issuer(&net, key), net.mock("a", [Script::ok()]));
    let jwt = format!("jwt: {{issuer: 'http://login', audience: sluicegate, {settings}}}");
    (net.gate(&format!("{{pools: {{p: {{backends: a}}}}, {jwt}, {TENANTS}}}")).await, issuer, engine)
}

#[tokio::test(start_paused = true)]
async fn a_token_names_the_tenant_with_the_most_specific_subject_and_goes_no_further() {
    let key = SigningKey::new("1");
    let (gate, _issuer, engine) = trusting(&key, "").await;
    for (subject, tenant) in [("team:search:web", "search"), ("team:search:admin", "ops")] {
        let token = key.sign(&claims(subject));
        for ask in [gate.chat().key(&token), gate.chat().header("x-api-key", &token)] {
            assert_eq!(ask.await.status, 200);
            let record = gate.last_record();
            assert_eq!([&record["tenant"], &record["subject"]], [tenant, subject]);
        }
        assert!(!format!("{:?}{}", engine.seen(), gate.log_text()).contains(&token));
    }
    gate.chat().key(&key.sign(&claims("stranger"))).await.assert_error(401, "invalid_api_key", "`stranger`");
    assert_eq!(gate.chat().key("k").await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn a_token_that_is_wrong_in_any_way_is_refused_with_the_cause() {
    let (key, now) = (SigningKey::new("1"), get_current_timestamp());
    let (gate, _issuer, engine) = trusting(&key, "").await;
    let (good, encode) = (key.sign(&claims("ops")), |part: &Value| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()));
    let parts: Vec<_> = good.split('.').collect();
    let changed = |name, value: Value| key.sign(&with(claims("ops"), name, value));
    let public_key_as_secret = EncodingKey::from_secret(key.jwk().to_string().as_bytes()).unwrap();
    for (token, cause) in [
        (changed("exp", json!(now - 1)), "has expired"),
        (changed("exp", Value::Null), "`exp`"),
        (changed("nbf", json!(now + 300)), "not valid yet"),
        (changed("aud", json!(["other"])), "another audience"),
        (changed("aud", Value::Null), "`aud`"),
        (changed("iss", json!("http://other")), "not from an issuer"),
        (changed("sub", json!(7)), "no text in its claim"),
        (SigningKey::new("1").sign(&claims("ops")), "not signed with any"),
        (format!("{}.{}.{}", parts[0], encode(&claims("team:search:x")), parts[2]), "not signed with any"),
        (format!("{}.{}.", encode(&json!({"alg": "none"})), parts[1]), "not signed"),
        (
            jsonwebtoken::encode(&Header::default(), &claims("ops"), &public_key_as_secret).unwrap(),
            "not signed with any",
        ),
        ("eyJ.x".to_owned(), "malformed"),
    ] {
        gate.chat().key(&token).await.assert_error(401, "invalid_api_key", cause);
    }
    assert_eq!(engine.calls(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_remembered_token_is_refused_once_it_expires() {
    let key = SigningKey::new("1");
    let (gate, ..) = trusting(&key, "").await;
    set_time(&jiff::Timestamp::now().to_string());
    let token = key.sign(&claims("ops"));
    assert_eq!(gate.chat().key(&token).await.status, 200);
    sleep(secs(601)).await;
    gate.chat().key(&token).await.assert_error(401, "invalid_api_key", "has expired");
}

#[tokio::test(start_paused = true)]
async fn a_claim_may_be_a_nested_list_and_take_a_prefix() {
    let key = SigningKey::new("1");
    let (gate, ..) = trusting(&key, "claim: /realm/groups, prefix: 'team:'").await;
    let token = key.sign(&with(claims("alice"), "realm", json!({"groups": ["all", "search:web"]})));
    assert_eq!(gate.chat().key(&token).await.status, 200);
    assert_eq!([gate.last_record()["tenant"].take(), gate.last_record()["subject"].take()], ["search", "alice"]);
}

#[tokio::test(start_paused = true)]
async fn keys_rotate_and_unknown_ones_cause_no_flood_of_fetches() {
    let (old, new) = (SigningKey::new("old"), SigningKey::new("new"));
    let (gate, issuer, _engine) = trusting(&old, "").await;
    let tokens = [&old, &new].map(|key| key.sign(&claims("ops")));
    assert_eq!(gate.chat().key(&tokens[0]).await.status, 200);
    for number in 0..300 {
        assert_eq!(gate.chat().key(&SigningKey::new(&number.to_string()).sign(&claims("ops"))).await.status, 401);
        sleep(ms(100)).await;
    }
    assert!((2..=4).contains(&issuer.visits("/keys")), "{}", issuer.visits("/keys"));
    sleep(secs(20)).await;
    publish(&issuer, &[&new]);
    assert_eq!(gate.chat().key(&tokens[1]).await.status, 401);
    settle().await;
    assert_eq!(gate.chat().key(&tokens[1]).await.status, 200);
    assert_eq!(gate.chat().key(&tokens[0]).await.status, 401);
}

#[tokio::test(start_paused = true)]
async fn keys_survive_the_issuers_outage_and_a_reload() {
    let key = SigningKey::new("1");
    let (gate, ..) = trusting(&key, "").await;
    gate.net().kill("login");
    sleep(secs(400)).await;
    gate.core.reload(&format!(
        "{{pools: {{p: {{backends: a}}}}, jwt: {{issuer: 'http://login', audience: sluicegate}}, {TENANTS}}}"
    ));
    assert_eq!(gate.chat().key(&key.sign(&claims("ops"))).await.status, 200);
    assert!(gate.status().await["issuers"][0]["problem"].as_str().unwrap().contains("cannot reach"));
    assert_eq!(gate.metric("sluicegate_issuer_stale").await.to_string(), "1");
}

#[tokio::test(start_paused = true)]
async fn until_the_first_keys_are_fetched_a_token_is_to_be_sent_again() {
    let key = SigningKey::new("1");
    let (gate, _engine) =
        under(&format!("jwt: {{issuer: 'http://login', audience: sluicegate}}, {TENANTS}"), [Script::ok()]).await;
    let token = key.sign(&claims("ops"));
    gate.chat().key(&token).await.assert_error(503, "issuer_unavailable", "/status");
    assert_eq!(gate.chat().key("k").await.status, 200);
    issuer(gate.net(), &key);
    sleep(secs(2)).await;
    assert_eq!(gate.chat().key(&token).await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn a_key_is_logged_by_its_name_and_works_to_the_end_of_its_last_day() {
    set_time("2027-06-30T23:59:50Z");
    let (gate, _engine) =
        under("tenants: {t: {api_keys: [{key: a, name: ci, expires: 2027-06-30}, b]}}", [Script::ok()]).await;
    assert_eq!((gate.chat().key("a").await.status.as_u16(), gate.last_record()["key"].take()), (200, json!("ci")));
    sleep(secs(10)).await;
    gate.chat().key("a").await.assert_error(401, "invalid_api_key", "has expired");
    assert_eq!((gate.chat().key("b").await.status.as_u16(), gate.last_record()["key"].take()), (200, Value::Null));
}

#[tokio::test]
async fn a_client_certificate_names_a_tenant() {
    let (ca, engine) = (Authority::new("ours"), Mock::new([Script::ok()]));
    let gateway = Process::gateway(&format!(
        "{{server: {{tls: {{{}, client_ca: '{}'}}}}, pools: {{p: {{backends: '{}'}}}}, tenants: {{t: {{subjects: '*.search.svc'}}}}}}",
        ca.issue("localhost").keys(),
        ca.file(),
        engine.listen().await
    ));
    for (name, status) in [("web.search.svc", 200), ("web.other.svc", 401)] {
        let connection = ca.connect(gateway.address, Some(&ca.issue(name)), "h2").await.unwrap();
        let answer = Multiplexed::over(connection).await.post(&chat("hi")).await.finish().await;
        assert!(answer.status == status && (status == 200 || answer.text().contains(name)), "{}", answer.text());
    }
    assert_eq!((engine.calls(), engine.last().header("x-tenant")), (1, Some("t")));
}

#[test]
fn mistakes_are_named() {
    for (sections, message) in [
        ("jwt: {issuer: kubernetes, audience: a}", "jwt: needs `tenants`"),
        ("tenants: {}, jwt: {issuer: kubernetes}", "audience"),
        ("tenants: {}, jwt: {issuer: kubernetes, audience: []}", "may not be empty"),
        ("tenants: {}, jwt: {issuer: login, audience: a}", "`kubernetes` or a URL"),
        ("tenants: {}, jwt: {issuer: login, audience: a, jwks: absent.json}", "cannot use absent.json"),
        ("tenants: {t: {subjects: a}}", "needs `jwt`"),
        (
            "tenants: {t: {subjects: a}, u: {subjects: a}}, jwt: {issuer: kubernetes, audience: a}",
            "tenant `t` has `a` too",
        ),
        ("tenants: {t: {api_keys: {key: a, expires: 30/06/2027}}}", "a date"),
    ] {
        let error = mistake(&format!("{{pools: {{p: {{backends: a}}}}, {sections}}}"));
        assert!(error.contains(message), "{error}");
    }
}
