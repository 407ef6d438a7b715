//! `POST /cache/purge`, and who may post to the admin port.

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_purge_takes_a_tenant_or_a_model() {
    let (gate, _mock) =
        under("cache: {exact: {}}, identity: {}, tenants: {default: {}}, aliases: {alias: n}", [Script::ok()]).await;
    let fill = async || {
        for (tenant, model) in [("ann", "m"), ("ann", "n"), ("bob b", "m"), ("bob b", "n"), ("cy", "n")] {
            gate.post(CHAT, &with(cold("hi"), "model", model)).tenant(tenant).await;
        }
    };
    for (query, body, purged) in [
        ("?tenant=bob+b", "", 2),
        ("?model=alias", "", 3),
        ("?tenant=ann", r#"{"model":"m"}"#, 1),
        ("", "tenant=cy", 1),
        ("", "", 5),
    ] {
        fill().await;
        assert_eq!(gate.admin_post(&format!("/cache/purge{query}")).body(body).await.json(), json!({"purged": purged}));
        assert_eq!(gate.status().await["cache"]["entries"], 5 - purged);
    }
    fill().await;
    for (query, body) in [("?tennant=ann", ""), ("?tenant=", ""), ("", "{"), ("", r#"{"tenant":null}"#)] {
        assert_eq!(gate.admin_post(&format!("/cache/purge{query}")).body(body).await.status, 400);
    }
    assert_eq!(
        (gate.admin("/cache/purge").await.status.as_u16(), gate.status().await["cache"]["entries"].take()),
        (405, json!(5))
    );
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_was_begun_before_a_purge_is_not_stored() {
    let (gate, _mock) = under("cache: {exact: {}}", [Script::ok().after(secs(2))]).await;
    let other = with(cold("hi"), "model", "other");
    let (before, _unnamed) = (gate.post(CHAT, &cold("hi")).spawn(), gate.post(CHAT, &other).spawn());
    settle().await;
    gate.admin_post("/cache/purge?model=m").await;
    assert_eq!((before.await.unwrap().status.as_u16(), gate.post(CHAT, &cold("hi")).await.cached()), (200, "fwd=miss"));
    assert_eq!(gate.post(CHAT, &other).await.cached(), "hit");
}

#[tokio::test(start_paused = true)]
async fn a_post_needs_the_token_or_else_loopback_and_never_comes_from_another_site() {
    for (server, peer, header, status) in [
        ("{}", [127, 0, 0, 1], ("accept", "*/*"), 200),
        ("{}", [10, 0, 0, 1], ("accept", "*/*"), 403),
        ("{}", [127, 0, 0, 1], ("origin", "http://example.com"), 403),
        ("{}", [127, 0, 0, 1], ("origin", "http://gateway"), 403),
        ("{}", [127, 0, 0, 1], ("sec-fetch-site", "cross-site"), 403),
        ("{admin_token: t}", [127, 0, 0, 1], ("authorization", "Bearer u"), 401),
        ("{admin_token: t}", [10, 0, 0, 1], ("authorization", "Bearer t"), 200),
    ] {
        let (gate, _mock) = under(&format!("server: {server}"), [Script::ok()]).await;
        let core = gate.core.clone();
        gate.net().host("far", move |stream| core.serve_admin(stream, peer.into()));
        let answer = gate.net().ask("far", "POST", "/cache/purge").header(header.0, header.1).await;
        assert_eq!(answer.status, status, "{server} {peer:?} {header:?}");
    }
}
