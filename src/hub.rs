//! Models and tokenizers named as on the Hugging Face hub.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use ureq::tls::{RootCerts, TlsConfig};

use crate::fault::{fault, refuse};
use crate::files;

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn cache_home() -> PathBuf {
    variable("XDG_CACHE_HOME").unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache"))
}

fn hub_home() -> PathBuf {
    variable("HF_HOME").unwrap_or_else(|| cache_home().join("huggingface"))
}

/// `name` or `owner/name`, if that is how the path reads.
fn repository(path: &Path) -> Option<&str> {
    let part = |part: &str| {
        part.starts_with(char::is_alphanumeric) && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    path.to_str().filter(|name| name.split('/').count() <= 2 && name.split('/').all(part))
}

/// The folder in which the hub's own client has cached a repository.
pub fn cached(name: &Path, revision: Option<&str>) -> Option<PathBuf> {
    let cache = variable("HF_HUB_CACHE").unwrap_or_else(|| hub_home().join("hub"));
    let folder = cache.join(format!("models--{}", repository(name)?.replace('/', "--")));
    let revision = revision.unwrap_or("main");
    let commit = files::read_text(&folder.join("refs").join(revision)).unwrap_or(revision.to_owned());
    Some(folder.join("snapshots").join(commit.trim())).filter(|snapshot| snapshot.is_dir())
}

/// An HTTP client that trusts the system's certificates and gives up after `timeout`.
#[expect(deprecated, reason = "ring lacks post-quantum key exchange; the other provider needs a long C build")]
pub fn client(timeout: Duration) -> ureq::Agent {
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
    ureq::Agent::config_builder().tls_config(tls.build()).timeout_global(Some(timeout)).build().into()
}

/// A folder with the repository's tokenizer: the hub client's if it has one, else our own, downloaded once.
pub fn tokenizer(name: &Path) -> Result<PathBuf> {
    // Written last, so that its presence means that all are there.
    const REQUIRED: &str = "tokenizer.json";
    const OPTIONAL: [&str; 3] = ["tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"];
    let neither = || format!("the tokenizer {} is not a file or folder", name.display());
    let repository = repository(name).ok_or_else(|| fault!(Unreadable, "{}; check the path", neither()))?;
    // systemd names a folder for a service whose home is read-only.
    let ours = variable("CACHE_DIRECTORY")
        .unwrap_or_else(|| cache_home().join("stepwatch"))
        .join("tokenizers")
        .join(repository.replace('/', "--"));
    if let Some(folder) =
        cached(name, None).into_iter().chain([ours.clone()]).find(|folder| folder.join(REQUIRED).exists())
    {
        return Ok(folder);
    }
    if variable("HF_HUB_OFFLINE").is_some_and(|value| value != Path::new("0")) {
        refuse!(Unreadable, "{}, and HF_HUB_OFFLINE forbids a download; give its path", neither());
    }

    let endpoint = std::env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    let token = std::env::var("HF_TOKEN").or_else(|_| files::read_text(&hub_home().join("token")));
    let client = client(Duration::from_secs(300));
    let fetch = |file: &str| {
        let mut request = client.get(format!("{}/{repository}/resolve/main/{file}", endpoint.trim_end_matches('/')));
        if let Ok(token) = &token {
            request = request.header("Authorization", format!("Bearer {}", token.trim()));
        }
        request.call()?.body_mut().with_config().limit(files::MAX_FILE_BYTES).read_to_vec()
    };
    let failed = |error| fault!(Unreadable, "{}, and the hub did not give it ({error}); give its path", neither());
    let mut fetched = vec![(REQUIRED, fetch(REQUIRED).map_err(failed)?)];
    for file in OPTIONAL {
        match fetch(file) {
            Err(ureq::Error::StatusCode(403 | 404)) => {}
            bytes => fetched.push((file, bytes.map_err(failed)?)),
        }
    }
    std::fs::create_dir_all(&ours).with_context(|| format!("cannot make {}", ours.display()))?;
    for (file, bytes) in fetched.iter().rev() {
        files::write_whole(&ours.join(file), bytes)?;
    }
    Ok(ours)
}
