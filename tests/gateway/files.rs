//! The Files API, and the bounds on what is stored.

use crate::support::*;

async fn site(policy: Value) -> JobSite {
    let net = Net::default();
    net.engine("a", "");
    JobSite::start(&net, policy).await
}

#[tokio::test(start_paused = true)]
async fn a_file_is_kept_as_it_came_and_its_name_is_only_text() {
    let site = site(json!({})).await;
    let content: Vec<u8> = (0..400_000u32).flat_map(u32::to_le_bytes).chain(*b"\r\n--edg").collect();
    for name in ["../../etc/passwd", "<b>é</b>.html"] {
        let file = site.upload("").body(form(name, &content)).chunked().await.json();
        assert_eq!(
            [&file["filename"], &file["bytes"], &file["purpose"]],
            [&json!(name), &json!(content.len()), &json!("batch")]
        );
        let path = format!("/v1/files/{}", file["id"].as_str().unwrap());
        let download = site.get(&format!("{path}/content")).await;
        assert!(download.body == content && download.header("content-type") == Some("application/octet-stream"));
        assert_eq!((site.get(&path).await.json(), site.stored_files()), (file, 1));
        assert_eq!(site.ask("DELETE", &path).key("k").await.json()["deleted"], true);
        site.get(&path).await.assert_error(404, "not_found", "no file");
    }
    assert_eq!((site.stored_files(), site.status().await["batches"]["stored_bytes"].take()), (0, json!(0)));
}

#[tokio::test(start_paused = true)]
async fn lists_are_paged_in_either_order_even_while_files_are_deleted() {
    let (site, mut ids) = (site(json!({})).await, Vec::new());
    for _ in 0..5 {
        ids.push(site.upload("x").await.json()["id"].as_str().unwrap().to_owned());
    }
    let page = async |query: &str| {
        let list = site.get(&format!("/v1/files?{query}")).await.json();
        let position = |file: &Value| ids.iter().position(|id| file["id"] == **id).unwrap();
        (list["data"].as_array().unwrap().iter().map(position).collect::<Vec<_>>(), list["has_more"] == true)
    };
    assert_eq!(page("limit=2").await, (vec![4, 3], true));
    site.ask("DELETE", &format!("/v1/files/{}", ids[3])).key("k").await;
    assert_eq!(page(&format!("limit=3&after={}", ids[3])).await, (vec![2, 1, 0], false));
    assert_eq!(page(&format!("order=asc&purpose=batch&after={}", ids[1])).await, (vec![2, 4], false));
    assert_eq!(page("purpose=batch_output").await, (vec![], false));
    site.get("/v1/files?limit=0").await.assert_error(400, "invalid_request", "`limit`");
}

#[tokio::test(start_paused = true)]
async fn a_bad_upload_is_refused_with_the_cause_and_leaves_nothing() {
    let site = site(json!({"batches": {"max_size": "20MiB"}})).await;
    let good = String::from_utf8(form("a", b"x")).unwrap();
    for (ask, status, cause) in [
        (site.post("/v1/files", &json!({})), 400, "multipart/form-data"),
        (site.upload(""), 400, "is empty"),
        (site.upload("").body(good.replace("\nbatch", "\nfine-tune")), 400, "`purpose` must be `batch`"),
        (site.upload("").body(good.replace("name=\"file\"", "name=\"data\"")), 400, "no `file`"),
        (site.upload("").body(good[..good.len() - 12].to_owned()), 400, "malformed"),
        (site.upload("").body(vec![b'x'; 9 << 20]), 400, "malformed"),
        (site.upload("x").header("content-encoding", "gzip"), 400, "Content-Encoding"),
        (site.upload("").body(vec![0; 201 << 20]), 413, "200 MiB"),
        (site.upload(vec![b'x'; 17 << 20]), 507, "batches.max_size"),
        (site.upload(vec![b'x'; 17 << 20]).chunked(), 507, "batches.max_size"),
    ] {
        let answer = ask.await;
        assert!(answer.status == status && answer.text().contains(cause), "{}", answer.text());
        sleep(secs(1)).await;
        assert_eq!(
            (site.stored_files(), site.status().await["batches"]["stored_bytes"].take()),
            (0, json!(0)),
            "{cause}"
        );
    }
    site.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn uploads_leave_room_for_results_and_a_batch_waits_for_more() {
    let site = site(json!({"batches": {"max_size": "400KiB"}})).await;
    let (small, mut fillers) = (site.submit(lines(40)).await, Vec::new());
    let large = site.submit(lines(400)).await;
    while let Some(id) = site.upload([b'x'; 8000]).await.json()["id"].as_str() {
        fillers.push(format!("/v1/files/{id}"));
    }
    assert_eq!(summary(&site.ended(&small).await), json!(["completed", 40, 0]));
    sleep(secs(60)).await;
    let status = site.status().await["batches"].take();
    assert!(status["open"][0]["waiting_for"].to_string().contains("max_size"), "{status}");
    assert_eq!(site.chat().await.status, 200);
    for filler in fillers {
        site.ask("DELETE", &filler).key("k").await;
    }
    assert_eq!(site.results(&site.ended(&large).await).await.len(), 400);
}

#[tokio::test(start_paused = true)]
async fn everything_is_deleted_after_its_retention_but_not_from_under_a_batch() {
    let net = Net::default();
    let site = JobSite::start(&net, json!({"batches": {"retention": "1m"}})).await;
    let (expiring, deleted) = (site.submit(lines(3)).await, site.submit(lines(3)).await);
    let input = async |batch| format!("/v1/files/{}", site.get(batch).await.json()["input_file_id"].as_str().unwrap());
    assert_eq!(site.ask("DELETE", &input(&deleted).await).key("k").await.status, 200);
    sleep(secs(90)).await;
    assert_eq!(site.get(&input(&expiring).await).await.status, 404);
    let site = site.crash().await;
    net.engine("a", "");
    for batch in [&expiring, &deleted] {
        assert_eq!(summary(&site.ended(batch).await), json!(["completed", 3, 0]));
    }
    site.post("/v1/responses", &json!({"input": "hi", "background": true, "stream": true})).key("k").await;
    sleep(secs(70)).await;
    assert_eq!(site.get(&expiring).await.status, 404);
    assert_eq!((site.stored_files(), site.status().await["batches"]["stored_bytes"].take()), (0, json!(0)));
}

#[tokio::test(start_paused = true)]
async fn files_expire_even_after_batches_is_removed() {
    let mut site = site(json!({"batches": {"retention": "1m"}})).await;
    site.upload("x").await;
    site.policy.as_object_mut().unwrap().remove("batches");
    let site = site.crash().await;
    assert_eq!(site.stored_files(), 1);
    sleep(secs(60)).await;
    assert_eq!(site.stored_files(), 0);
}

#[tokio::test(start_paused = true)]
async fn another_tenant_or_credential_gets_404_for_everything() {
    for policy in [json!({"tenants": {"t": {"api_keys": "k"}, "u": {"api_keys": "other"}}}), json!({})] {
        let site = site(policy).await;
        let path = site.submit(lines(2)).await;
        let batch = site.ended(&path).await;
        let background = json!({"input": "hi", "background": true, "stream": true});
        let id = site.post("/v1/responses", &background).key("k").await.events()[0]["response"]["id"].take();
        let mut routes = vec![("GET", path.clone()), ("POST", format!("{path}/cancel"))];
        for (method, rest) in [("GET", ""), ("GET", "?stream=true"), ("POST", "/cancel"), ("DELETE", "")] {
            routes.push((method, format!("/v1/responses/{}{rest}", id.as_str().unwrap())));
        }
        for file in ["input_file_id", "output_file_id"] {
            let routes_of = [("GET", ""), ("GET", "/content"), ("DELETE", "")].into_iter();
            routes.extend(
                routes_of.map(|(method, rest)| (method, format!("/v1/files/{}{rest}", batch[file].as_str().unwrap()))),
            );
        }
        let theirs = [
            ("/v1/batches", json!({"input_file_id": batch["input_file_id"], "endpoint": CHAT})),
            ("/v1/responses", json!({"input": "hi", "previous_response_id": id})),
        ];
        for (path, body) in theirs {
            assert_eq!(site.post(path, &body).key("other").await.status, 404, "{path}");
        }
        for list in ["/v1/files", "/v1/batches"] {
            assert_eq!(site.ask("GET", list).key("other").await.json()["data"], json!([]));
        }
        for (method, path) in routes {
            assert_eq!(site.ask(method, &path).key("other").await.status, 404, "{method} {path}");
            assert_ne!(site.ask(method, &path).key("k").await.status, 404, "{method} {path}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn without_batches_these_routes_are_as_they_were() {
    let (gate, mock) = under("server: {passthrough: /v1/files}", [Script::ok()]).await;
    gate.ask("GET", "/v1/batches").await.assert_error(404, "unknown_route", "needs `batches`");
    gate.ask("GET", "/v1/files").await;
    gate.post("/v1/responses", &json!({"input": "hi", "background": true})).await;
    assert_eq!((mock.calls(), mock.last().json()["background"].take()), (2, json!(true)));
    assert!(
        gate.status().await["batches"].is_null() && !gate.admin("/metrics").await.text().contains("sluicegate_jobs")
    );
}

#[test]
fn mistakes_are_named() {
    for (sections, message) in [
        ("batches: {}", "needs `server.data_dir`"),
        ("tenants: {t: {webhook: {url: 'http://a', secret: s}}}", "needs a `batches` section"),
        ("server: {data_dir: d}, batches: {webhook: {url: a/hook, secret: s}}", "begins with `https://`"),
        ("server: {data_dir: d}, batches: {webhook: {url: 'http://a'}}", "secret"),
        ("server: {data_dir: d}, batches: {webhook: {url: 'http://a', secret: 'whsec_?'}}", "must be base64"),
    ] {
        let error = mistake(&format!("{{pools: {{p: {{backends: a}}}}, {sections}}}"));
        assert!(error.contains(message), "{error}");
    }
}
