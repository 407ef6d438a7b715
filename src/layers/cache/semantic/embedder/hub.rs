//! Downloads a model's files from the Hugging Face hub, into the cache that the hub's other clients use.
//!
//! The `hf-hub` crate is not used: its clients bring in aws-lc as a second TLS provider, and the blocking one has no
//! timeouts, ignores the system's root certificates and does not verify checksums.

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

const MAX_FILE_BYTES: u64 = 2 << 30;

/// Returns the model's snapshot folder, after downloading what it lacks. Each list in `wanted` names alternatives for
/// one file, of which the first that the model has is used.
///
/// `name` is `owner/model` or `owner/model@revision`. A complete cached snapshot is used without contacting the hub.
pub fn fetch(name: &str, wanted: &[&[&str]], progress: &dyn Fn(String)) -> Result<PathBuf, String> {
    let (repository, revision) = name.split_once('@').unwrap_or((name, "main"));
    if ![repository, revision].iter().flat_map(|part| part.split('/')).all(is_safe_segment) {
        return Err(format!("`{name}` is not a valid model name for the hub"));
    }
    let folder = cache_dir()?.join(format!("models--{}", repository.replace('/', "--")));
    let (ref_file, snapshot) =
        (folder.join("refs").join(revision), |commit: &str| folder.join("snapshots").join(commit));
    // A revision with no ref may be a commit hash.
    let cached = snapshot(fs::read_to_string(&ref_file).as_deref().unwrap_or(revision).trim());
    if wanted.iter().all(|files| files.iter().any(|file| cached.join(file).is_file())) {
        return Ok(cached);
    }
    if env_var("HF_HUB_OFFLINE").is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "true" | "yes" | "on")) {
        return Err(format!("`{name}` is not in {}, and `HF_HUB_OFFLINE` is set", folder.display()));
    }
    let unwritable =
        |error| format!("cannot write to {}: {error}; set `HF_HOME` to a folder that can be written", folder.display());
    fs::create_dir_all(ref_file.parent().unwrap_or(&folder)).map_err(unwritable)?;

    let (hub, mut commit) = (HubClient::new(repository), revision.to_owned());
    for files in wanted {
        let found = files.iter().find_map(|file| hub.find(&commit, file).transpose()).transpose()?;
        let remote = found.ok_or_else(|| format!("the hub has no model `{name}` with {}", files.join(" or ")))?;
        commit.clone_from(&remote.commit);
        let path = snapshot(&commit).join(remote.file);
        if !path.is_file() {
            hub.download(&remote, &path, progress)
                .map_err(|error| format!("cannot download {} of `{name}`: {error}", remote.file))?;
        }
    }
    if commit != revision {
        fs::write(&ref_file, &commit).map_err(unwritable)?;
    }
    Ok(snapshot(&commit))
}

/// Whether `part` is safe as one segment of a file path and of a URL.
fn is_safe_segment(part: &str) -> bool {
    !part.is_empty() && !part.starts_with('.') && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// An empty variable counts as unset.
fn env_var(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn hf_home() -> Option<PathBuf> {
    let caches = || env_var("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    env_var("HF_HOME").map(PathBuf::from).or_else(|| Some(caches()?.join("huggingface")))
}

fn cache_dir() -> Result<PathBuf, &'static str> {
    let named = env_var("HF_HUB_CACHE").or_else(|| env_var("HUGGINGFACE_HUB_CACHE")).map(PathBuf::from);
    named.or_else(|| Some(hf_home()?.join("hub"))).ok_or("there is no home folder to keep the model in; set `HF_HOME`")
}

/// A blocking HTTP client for one repository on the hub.
struct HubClient {
    agent: Agent,
    endpoint: String,
    repository: String,
    token: Option<String>,
}

/// A file's metadata on the hub.
struct HubFile<'a> {
    file: &'a str,
    url: String,
    commit: String,
    /// The file's checksum, which the hub reports only for large (LFS) files.
    sha256: Option<String>,
}

impl HubClient {
    fn new(repository: &str) -> Self {
        let roots = rustls_native_certs::load_native_certs().certs;
        let roots: Vec<_> = roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::new_with_certs(&roots))
            .unversioned_rustls_crypto_provider(tls::provider());
        let seconds = env_var("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u32>().ok());
        let timeout = Some(Duration::from_secs(seconds.unwrap_or(10).max(1).into()));
        let config = Agent::config_builder().tls_config(tls.build()).http_status_as_error(false);
        let saved = || {
            fs::read_to_string(env_var("HF_TOKEN_PATH").map(PathBuf::from).or_else(|| Some(hf_home()?.join("token")))?)
                .ok()
        };
        Self {
            agent: config.timeout_connect(timeout).timeout_per_read(timeout).build().into(),
            endpoint: env_var("HF_ENDPOINT")
                .as_deref()
                .unwrap_or("https://huggingface.co")
                .trim_end_matches('/')
                .to_owned(),
            repository: repository.to_owned(),
            token: env_var("HF_TOKEN").or_else(saved).map(|token| format!("Bearer {}", token.trim())),
        }
    }

    /// Sends an authenticated request. The token is not forwarded on redirects.
    fn request(&self, method: &str, url: &str, redirects: u32) -> Result<Response<Body>, ureq::Error> {
        let request = http::Request::builder().method(method).uri(url);
        let request =
            self.token.iter().fold(request, |request, token| request.header(header::AUTHORIZATION, token)).body(())?;
        self.agent.run(self.agent.configure_request(request).max_redirects(redirects).build())
    }

    /// Fetches a file's metadata, following the redirects of a renamed repository. `None` if there is no such file.
    fn find<'a>(&self, revision: &str, file: &'a str) -> Result<Option<HubFile<'a>>, String> {
        const MAX_RENAMES: usize = 3;
        let mut url = format!("{}/{}/resolve/{revision}/{file}", self.endpoint, self.repository);
        for _ in 0..=MAX_RENAMES {
            let response = self
                .request("HEAD", &url, 0)
                .map_err(|error| format!("cannot reach the hub at {}: {error}", self.endpoint))?;
            let text = |name: &'static str| headers::text(response.headers(), &header::HeaderName::from_static(name));
            match (response.status(), text("x-repo-commit").filter(|commit| is_safe_segment(commit)), text("location"))
            {
                (StatusCode::NOT_FOUND, ..) => return Ok(None),
                (status, Some(commit), _) if status.is_success() || status.is_redirection() => {
                    let tag = text("x-linked-etag")
                        .or(text("etag"))
                        .map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
                    let (commit, sha256) = (commit.to_owned(), tag.filter(|tag| tag.len() == 64).map(str::to_owned));
                    return Ok(Some(HubFile { file, url, commit, sha256 }));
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

    /// Downloads to a temporary file and renames it, so that `path` never holds a partial file.
    fn download(&self, remote: &HubFile<'_>, path: &Path, progress: &dyn Fn(String)) -> Result<(), Box<dyn Error>> {
        let response = self.request("GET", &remote.url, 5)?;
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

/// Streams `body` to `path`, reports progress, and verifies the checksum.
fn save(body: Body, path: &Path, remote: &HubFile<'_>, progress: &dyn Fn(String)) -> Result<(), Box<dyn Error>> {
    let (total, is_terminal) = (body.content_length(), io::stderr().is_terminal());
    let (mut reader, mut file) = (body.into_with_config().limit(MAX_FILE_BYTES).reader(), File::create(path)?);
    let (mut buffer, mut hash, mut done, mut shown) = (vec![0; 64 << 10], Sha256::new(), 0, None::<Instant>);
    while let length @ 1.. = reader.read(&mut buffer)? {
        file.write_all(&buffer[..length])?;
        hash.update(&buffer[..length]);
        done += length;
        if shown.is_none_or(|at| at.elapsed() > Duration::from_millis(if is_terminal { 100 } else { 2000 })) {
            let total = total.map(|total| format!(" of {:.1}", total as f64 / 1e6)).unwrap_or_default();
            let line = format!("downloading {}: {:.1}{total} MB", remote.file, done as f64 / 1e6);
            if is_terminal {
                drop(write!(io::stderr(), "\r{line}\x1b[K\r"));
            } else {
                tracing::info!("{line}");
            }
            progress(line);
            shown = Some(Instant::now());
        }
    }
    if is_terminal {
        drop(write!(io::stderr(), "\x1b[K"));
    }
    if remote.sha256.as_ref().is_some_and(|expected| *expected != hex::encode(hash.finalize())) {
        return Err("its SHA-256 does not match the one that the hub reports".into());
    }
    Ok(file.sync_all()?)
}
