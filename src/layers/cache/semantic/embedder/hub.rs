//! Fetches a model's files from the Hugging Face hub, into the cache that its other clients use.

use std::{
    env,
    error::Error,
    fs::{self, File},
    io::{self, IsTerminal, Read, Write},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use http::{Response, StatusCode, header};
use sha2::{Digest, Sha256};
use ureq::{
    Agent, Body,
    tls::{Certificate, RootCerts, TlsConfig},
};

use crate::{policy::tls, protocol::headers};

const MAX_FILE: u64 = 2 << 30;

/// The folder that holds, for each list in `wanted`, the first file of it that the model has.
///
/// `name` is `owner/model`, or that with `@revision`. What is in the cache is used without asking the hub.
pub fn fetch(name: &str, wanted: &[&[&str]], progress: &dyn Fn(String)) -> Result<PathBuf, String> {
    let (repository, revision) = name.split_once('@').unwrap_or((name, "main"));
    if ![repository, revision].iter().flat_map(|part| part.split('/')).all(is_plain) {
        return Err(format!("`{name}` is not a model's name on the hub"));
    }
    let home = cache()?.join(format!("models--{}", repository.replace('/', "--")));
    let reference = home.join("refs").join(revision);
    let cached = home.join("snapshots").join(fs::read_to_string(&reference).as_deref().unwrap_or(revision).trim());
    if wanted.iter().all(|files| files.iter().any(|file| cached.join(file).is_file())) {
        return Ok(cached);
    }
    if variable("HF_HUB_OFFLINE").is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "true" | "yes" | "on")) {
        return Err(format!("`{name}` is not in {}, and `HF_HUB_OFFLINE` is set", home.display()));
    }
    let unwritable =
        |error| format!("cannot write to {}: {error}; set `HF_HOME` to a folder that can be written", home.display());
    fs::create_dir_all(home.join("refs")).map_err(unwritable)?;

    let (hub, mut commit) = (Hub::new(repository), revision.to_owned());
    for files in wanted {
        let found = files.iter().find_map(|file| hub.find(&commit, file).transpose()).transpose()?;
        let remote = found.ok_or_else(|| format!("the hub has no model `{name}` with {}", files.join(" or ")))?;
        commit.clone_from(&remote.commit);
        let path = home.join("snapshots").join(&commit).join(remote.file);
        if !path.is_file() {
            hub.download(&remote, &path, progress)
                .map_err(|error| format!("cannot download {} of `{name}`: {error}", remote.file))?;
        }
    }
    if commit != revision {
        fs::write(reference, &commit).map_err(unwritable)?;
    }
    Ok(home.join("snapshots").join(commit))
}

/// Whether it is safe in a path and in a URL.
fn is_plain(part: &str) -> bool {
    !part.is_empty() && !part.starts_with('.') && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn home() -> Option<PathBuf> {
    let caches = || variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    variable("HF_HOME").map(PathBuf::from).or_else(|| Some(caches()?.join("huggingface")))
}

fn cache() -> Result<PathBuf, &'static str> {
    let named = variable("HF_HUB_CACHE").or_else(|| variable("HUGGINGFACE_HUB_CACHE")).map(PathBuf::from);
    named.or_else(|| Some(home()?.join("hub"))).ok_or("there is no home folder to keep the model in; set `HF_HOME`")
}

struct Hub {
    agent: Agent,
    endpoint: String,
    repository: String,
    token: Option<String>,
}

struct Remote<'a> {
    file: &'a str,
    url: String,
    commit: String,
    /// The hub gives it for large files.
    sha256: Option<String>,
}

impl Hub {
    fn new(repository: &str) -> Self {
        let roots = rustls_native_certs::load_native_certs().certs;
        let roots: Vec<_> = roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::new_with_certs(&roots))
            .unversioned_rustls_crypto_provider(tls::provider());
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u32>().ok());
        let patience = Some(Duration::from_secs(seconds.unwrap_or(10).max(1).into()));
        let config = Agent::config_builder().tls_config(tls.build()).http_status_as_error(false);
        let saved = || {
            fs::read_to_string(variable("HF_TOKEN_PATH").map(PathBuf::from).or_else(|| Some(home()?.join("token")))?)
                .ok()
        };
        Self {
            agent: config.timeout_connect(patience).timeout_per_read(patience).build().into(),
            endpoint: variable("HF_ENDPOINT")
                .as_deref()
                .unwrap_or("https://huggingface.co")
                .trim_end_matches('/')
                .to_owned(),
            repository: repository.to_owned(),
            token: variable("HF_TOKEN").or_else(saved).map(|token| format!("Bearer {}", token.trim())),
        }
    }

    /// The token is not passed on to where a download is redirected.
    fn ask(&self, method: &str, url: &str, redirects: u32) -> Result<Response<Body>, ureq::Error> {
        let request = http::Request::builder().method(method).uri(url);
        let request =
            self.token.iter().fold(request, |request, token| request.header(header::AUTHORIZATION, token)).body(())?;
        self.agent.run(self.agent.configure_request(request).max_redirects(redirects).build())
    }

    /// `None` if there is no such file.
    fn find<'a>(&self, revision: &str, file: &'a str) -> Result<Option<Remote<'a>>, String> {
        const MOST_RENAMES: usize = 3;
        let mut url = format!("{}/{}/resolve/{revision}/{file}", self.endpoint, self.repository);
        for _ in 0..=MOST_RENAMES {
            let response = self
                .ask("HEAD", &url, 0)
                .map_err(|error| format!("cannot reach the hub at {}: {error}", self.endpoint))?;
            let text = |name: &'static str| headers::text(response.headers(), &header::HeaderName::from_static(name));
            match (response.status(), text("x-repo-commit").filter(|commit| is_plain(commit)), text("location")) {
                (StatusCode::NOT_FOUND, ..) => return Ok(None),
                (status, Some(commit), _) if status.is_success() || status.is_redirection() => {
                    let tag = text("x-linked-etag")
                        .or(text("etag"))
                        .map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
                    let (commit, sha256) = (commit.to_owned(), tag.filter(|tag| tag.len() == 64).map(str::to_owned));
                    return Ok(Some(Remote { file, url, commit, sha256 }));
                }
                (_, _, Some(moved)) if moved.starts_with('/') => url = format!("{}{moved}", self.endpoint),
                (status, ..) => {
                    return Err(format!(
                        "the hub answered {status} for `{}`; check its name, and `HF_TOKEN` if it is private",
                        self.repository
                    ));
                }
            }
        }
        Err("the hub redirects in a loop".to_owned())
    }

    /// The file appears whole or not at all.
    fn download(&self, remote: &Remote<'_>, path: &Path, progress: &dyn Fn(String)) -> Result<(), Box<dyn Error>> {
        let response = self.ask("GET", &remote.url, 5)?;
        if !response.status().is_success() {
            return Err(format!("the hub answered {}", response.status()).into());
        }
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        let partial = path.with_extension(format!("{:08x}.incomplete", fastrand::u32(..)));
        let saved =
            save(response.into_body(), &partial, remote, progress).and_then(|()| Ok(fs::rename(&partial, path)?));
        saved.inspect_err(|_| drop(fs::remove_file(&partial)))
    }
}

fn save(body: Body, path: &Path, remote: &Remote<'_>, progress: &dyn Fn(String)) -> Result<(), Box<dyn Error>> {
    let (total, is_watched) = (body.content_length(), io::stderr().is_terminal());
    let (mut reader, mut file) = (body.into_with_config().limit(MAX_FILE).reader(), File::create(path)?);
    let (mut buffer, mut hash, mut done, mut shown) = (vec![0; 64 << 10], Sha256::new(), 0, None::<Instant>);
    while let length @ 1.. = reader.read(&mut buffer)? {
        file.write_all(&buffer[..length])?;
        hash.update(&buffer[..length]);
        done += length;
        if shown.is_none_or(|at| at.elapsed() > Duration::from_millis(if is_watched { 100 } else { 2000 })) {
            let total = total.map(|total| format!(" of {:.1}", total as f64 / 1e6)).unwrap_or_default();
            let line = format!("downloading {}: {:.1}{total} MB", remote.file, done as f64 / 1e6);
            if is_watched {
                drop(write!(io::stderr(), "\r{line}\x1b[K\r"));
            } else {
                tracing::info!("{line}");
            }
            progress(line);
            shown = Some(Instant::now());
        }
    }
    if is_watched {
        drop(write!(io::stderr(), "\x1b[K"));
    }
    if remote.sha256.as_ref().is_some_and(|expected| *expected != hex::encode(hash.finalize())) {
        return Err("it does not have the digest that the hub gives for it".into());
    }
    Ok(file.sync_all()?)
}
