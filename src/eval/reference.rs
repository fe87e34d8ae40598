//! Finding the model that preference pairs are scored against.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::subject::{Subject, find_model};
use crate::config::Settings;
use crate::fault::{fault, refuse};
use crate::job::{Job, ModelPart};
use crate::layout::Checkpoint;
use crate::record::{DpoLoss, Fingerprint, Method, Objective, Protocol, ReferenceScores};
use crate::text::Tokenizer;
use crate::text::windows::Window;
use crate::{files, hub, weights};

/// Where, in a checkpoint, `DPOTrainer` saves the frozen copy of an adapter that it went on training.
const FROZEN_ADAPTER: &str = "ref";

const ADVICE: &str = "give `reference`, the folder or cached hub name of the model that training started from";

/// A reference model, and the loss that is taken against it.
pub struct Reference {
    pub loss: DpoLoss,
    /// None if it is gone, and only its scores are left.
    model: Option<Subject>,
    fingerprint: Fingerprint,
    name: String,
    is_base: bool,
}

impl Reference {
    /// None if there can be no preference loss. Either way `notes` are told what the figures rest on.
    pub fn find(job: &Job, subject: &Subject, notes: &mut Vec<String>) -> Result<Option<Self>> {
        let objective = &subject.checkpoint.facts.objective;
        if let Objective::Other(Method::UnmatchedDpo, name) = objective {
            notes.push(format!("There is no preference loss, since stepwatch does not compute that of {name}; the figures are those of the chosen replies."));
            return Ok(None);
        }
        let recorded = if let Objective::Dpo(recorded) = objective { recorded.clone() } else { None };
        let Some(reference) = Self::locate(job, subject, recorded.clone().unwrap_or_default())? else {
            notes.push(format!("With no reference model there is no preference loss, and the figures are those of the chosen replies; {ADVICE}."));
            return Ok(None);
        };
        let source = match recorded {
            Some(_) => "the run's own loss and beta,",
            None => "the sigmoid loss and, since the run records no DPO settings, a beta of",
        };
        notes.push(format!(
            "Preference pairs are scored against {}, with {source} {}. The other figures are those of the chosen replies.",
            reference.name, reference.loss.beta
        ));
        if subject.config["router_aux_loss_coef"].as_f64().is_some_and(|weight| weight != 0.0) {
            notes.push(
                "The preference loss leaves out the router's auxiliary loss, which DPOTrainer adds to its eval_loss."
                    .into(),
            );
        }
        Ok(Some(reference))
    }

    fn locate(job: &Job, subject: &Subject, loss: DpoLoss) -> Result<Option<Self>> {
        let (settings, origin) = (&job.settings, &job.model.origin);
        let kept = job.references.first().map(|(_, scores)| scores);
        let path = match &settings.reference {
            Some(name) if name.is_absolute() => Some(name.0.clone()).filter(|path| path.exists()),
            Some(name) => hub::cached(name, None),
            None if subject.is_adapter(settings) => frozen_adapter(job),
            None => starting_model(subject, origin),
        };
        // A copy of an adapter has no frozen one in it, and must not be taken to have had none.
        let may_be_base = path.is_none() && settings.reference.is_none() && kept.is_none_or(|kept| kept.is_base);
        let model = match path {
            Some(path) => Some(open(&path, job).context("the reference model")?),
            None => subject.base_alone(settings).filter(|_| may_be_base),
        };
        match (model, kept, &settings.reference) {
            (Some(model), ..) => Ok(Some(Self {
                loss,
                fingerprint: weights::fingerprint(&model.own_tensors()?)?,
                name: model.paths().0.display().to_string(),
                is_base: may_be_base,
                model: Some(model),
            })),
            (None, Some(kept), _) => Ok(Some(Self {
                loss,
                model: None,
                fingerprint: kept.model,
                name: kept.name.clone(),
                is_base: kept.is_base,
            })),
            (None, None, Some(name)) => refuse!(
                Unreadable,
                "the reference {} is neither a model folder nor in the hub cache",
                name.display(),
                advice = "{ADVICE}"
            ),
            (None, None, None) => Ok(None),
        }
    }

    pub fn no_scores_yet(&self, tokens: Protocol) -> ReferenceScores {
        let (model, name, is_base) = (self.fingerprint, self.name.clone(), self.is_base);
        ReferenceScores { tokens, model, name, is_base, pairs: Vec::new() }
    }

    /// Whether it is the very model under test, as an adapter's base is at step 0.
    pub fn is_under_test(&self, job: &Job, subject: &Subject) -> Result<bool> {
        Ok(job.model.part == ModelPart::Base && weights::fingerprint(&subject.own_tensors()?)? == self.fingerprint)
    }

    /// For pairs that it has yet to score, as `tokenizer` has made them into these windows.
    pub fn model_for(&self, windows: &[&Window], tokenizer: &Tokenizer, settings: &Settings) -> Result<&Subject> {
        let model = self.model.as_ref().ok_or_else(|| {
            fault!(
                Unreadable,
                "the reference {} is gone, and had not scored all the pairs",
                self.name,
                advice = "{ADVICE}"
            )
        })?;
        let Some(own) = model.tokenizer(settings).ok().filter(|_| !self.is_base) else { return Ok(model) };
        let known = own.size().min(tokenizer.size());
        for window in windows {
            let ids: Vec<_> = window.targets.iter().copied().filter(|&id| (id as usize) < known).collect();
            if own.bytes(&ids, false)? != tokenizer.bytes(&ids, false)? {
                refuse!(
                    Unsupported,
                    "the reference {} has another tokenizer than the run",
                    self.name,
                    advice = "{ADVICE}"
                );
            }
        }
        Ok(model)
    }
}

fn open(path: &Path, job: &Job) -> Result<Subject> {
    let mut settings = job.settings.clone();
    settings.model_config.take_if(|_| path.join("config.json").exists());
    if path.ends_with(FROZEN_ADAPTER) {
        return Ok(Subject::open(path, &job.model.origin, &settings, ModelPart::Whole)?.in_run_of(&job.model));
    }
    Subject::open(path, path, &settings, ModelPart::Whole)
}

/// That of this checkpoint, or for a copy that of any in the run's folder. They are all the same.
fn frozen_adapter(job: &Job) -> Option<PathBuf> {
    let is_copy = job.model.path != job.model.origin;
    let others = if is_copy { files::children(&job.model.origin) } else { Vec::new() };
    let mut places =
        [job.model.path.0.clone()].into_iter().chain(others).map(|checkpoint| checkpoint.join(FROZEN_ADAPTER));
    places.find(|place| place.join("adapter_config.json").exists())
}

/// The model that a Trainer's full fine-tune started from, as its config or the model card in its folder names it.
fn starting_model(subject: &Subject, origin: &Path) -> Option<PathBuf> {
    let checkpoint = &subject.checkpoint;
    if checkpoint.log_file.is_none() && checkpoint.facts.objective == Objective::CrossEntropy {
        return None;
    }
    let is_numbered = files::name(origin).starts_with("checkpoint-");
    let run_folder = files::canonical(if is_numbered { files::parent(origin) } else { origin });
    let in_card = || {
        let card = files::read_text(&run_folder.join("README.md")).ok()?;
        let name = card.lines().find_map(|line| line.strip_prefix("base_model:"))?;
        Some(name.trim().trim_matches(['"', '\'']).to_owned())
    };
    let names = [checkpoint.config["_name_or_path"].as_str().map(str::to_owned), in_card()];
    let found = names.into_iter().flatten().filter(|name| !name.is_empty());
    let mut found = found.filter_map(|name| find_model(name.as_ref(), origin, None));
    // A resumed run names its own checkpoint, and a cache may hold only a model's config.
    found.find(|path| !files::canonical(path).starts_with(&run_folder) && Checkpoint::inspect(path).is_ok())
}
