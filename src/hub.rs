//! Models, tokenizers and data named as on the Hugging Face hub, and the cache of what is downloaded.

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

fn endpoint() -> String {
    format!("{}/", std::env::var("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/'))
}

/// The hub's token goes only to the hub.
pub fn fetch(url: &str) -> Result<Vec<u8>, ureq::Error> {
    let mut request = client(Duration::from_secs(600)).get(url);
    let token = std::env::var("HF_TOKEN").or_else(|_| files::read_text(&hub_home().join("token")));
    if let Some(token) = token.ok().filter(|_| url.starts_with(&endpoint())) {
        request = request.header("Authorization", format!("Bearer {}", token.trim()));
    }
    request.call()?.body_mut().with_config().limit(files::MAX_FILE_BYTES).read_to_vec()
}

/// A folder of our own cache. The first time, `fill` downloads its contents, and it appears only once they are whole.
pub fn downloaded(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    // systemd names a folder for a service whose home is read-only.
    let folder = variable("CACHE_DIRECTORY").unwrap_or_else(|| cache_home().join("stepwatch")).join(name);
    if folder.is_dir() {
        return Ok(folder);
    }
    if variable("HF_HUB_OFFLINE").is_some_and(|value| value != Path::new("0")) {
        refuse!(Unreadable, "HF_HUB_OFFLINE forbids a download");
    }
    let parent = files::parent(&folder);
    let draft = std::fs::create_dir_all(parent).and_then(|()| tempfile::tempdir_in(parent));
    let draft = draft.with_context(|| format!("cannot write in {}", parent.display()))?;
    fill(draft.path())?;
    // Another process may have been quicker.
    std::fs::rename(&draft, &folder).or_else(|error| if folder.is_dir() { Ok(()) } else { Err(error) })?;
    Ok(folder)
}

/// A folder with the repository's tokenizer: the hub client's if it has one, else our own.
pub fn tokenizer(name: &Path) -> Result<PathBuf> {
    const FILES: [&str; 4] =
        ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"];
    let neither = format!("the tokenizer {} is not a file or folder", name.display());
    let repository = repository(name).ok_or_else(|| fault!(Unreadable, "{neither}", advice = "check the path"))?;
    if let Some(folder) = cached(name, None).filter(|folder| folder.join(FILES[0]).exists()) {
        return Ok(folder);
    }
    let fill = |folder: &Path| {
        FILES.iter().try_for_each(|&file| match fetch(&format!("{}{repository}/resolve/main/{file}", endpoint())) {
            Err(ureq::Error::StatusCode(403 | 404)) if file != FILES[0] => Ok(()),
            bytes => Ok(std::fs::write(folder.join(file), bytes?)?),
        })
    };
    downloaded(&format!("tokenizers/{}", repository.replace('/', "--")), fill).map_err(|error| {
        fault!(Unreadable, "{neither}, and the hub did not give it ({error:#})", advice = "give its path")
    })
}

/// The hub's Parquet export of one split. `dataset` is `owner/name/configuration`.
pub fn dataset(dataset: &str, split: &str) -> Result<Vec<PathBuf>> {
    let whole = format!("{dataset}/{split}");
    let is_named =
        |(name, rest): &(&str, &str)| [name, rest, &split].iter().all(|part| repository(part.as_ref()).is_some());
    let (name, configuration) = dataset
        .rsplit_once('/')
        .filter(is_named)
        .ok_or_else(|| fault!(Usage, "{whole} is not owner/name/configuration/split"))?;
    let fill = |folder: &Path| {
        tracing::info!("downloading {whole}");
        let listing = fetch(&format!("{}api/datasets/{name}/parquet/{configuration}/{split}", endpoint()))?;
        let shards: Vec<String> = serde_json::from_slice(&listing)?;
        anyhow::ensure!(!shards.is_empty(), "it has no files");
        for (index, url) in shards.iter().enumerate() {
            let bytes = fetch(url)?;
            anyhow::ensure!(bytes.ends_with(b"PAR1"), "{url} is not a whole Parquet file");
            std::fs::write(folder.join(format!("{index:05}.parquet")), bytes)?;
        }
        Ok(())
    };
    Ok(files::children(&downloaded(&format!("datasets/{}", whole.replace('/', "--")), fill)?))
}
