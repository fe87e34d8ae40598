//! What the scores of many documents say: whether they leaked into training, which are new, and which are odd.

use serde::Serialize;

use super::ranks::{self, Separation};
use super::{figures, median};
use crate::record::TextScore;

/// Fewer documents than this on either side cannot show that there is no leak.
const LEAST_DOCUMENTS: usize = 20;
const SIGNIFICANT: f64 = 0.01;
/// A smaller separation is as easily made by a slight difference in the kind of text.
const LEAST_AUC: f64 = 0.6;
/// Beyond this ratio of median lengths, length alone can separate two sets.
const LENGTH_RATIO: f64 = 1.5;

/// The figures of one document that are kept until the end.
#[derive(Clone, Copy)]
pub struct Kept {
    pub bytes: f64,
    /// Not finite for an empty document.
    pub bpb: f64,
    pub min_k: Option<f64>,
    pub min_k_plus: Option<f64>,
}

impl Kept {
    pub fn of(score: &TextScore) -> Self {
        let TextScore { unit, min_k, min_k_plus, .. } = *score;
        let bpb = if unit.tokens == 0 { f64::NAN } else { figures(&[unit]).bpb };
        Self { bytes: unit.bytes as f64, bpb, min_k, min_k_plus }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum LeakAnswer {
    Leak,
    NoLeak,
    CannotTell,
}

#[derive(Serialize)]
pub struct Leak {
    pub answer: LeakAnswer,
    pub summary: String,
    /// The measure that decides, whose figures stand beside it.
    pub measure: &'static str,
    #[serde(flatten)]
    pub deciding: Separation,
    pub min_k: Separation,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_k_plus: Option<Separation>,
    pub documents: usize,
    pub reference_documents: usize,
}

/// None if a side has no document with a finite score.
pub fn leak(texts: &[Kept], reference: &[Kept]) -> Option<Leak> {
    let values =
        |of: fn(&Kept) -> Option<f64>| [texts, reference].map(|side| side.iter().filter_map(of).collect::<Vec<_>>());
    let test = |[texts, reference]: [Vec<f64>; 2]| ranks::separation(&texts, &reference);
    let (min_k, min_k_plus) = (test(values(|one| one.min_k))?, test(values(|one| one.min_k_plus)));
    let (measure, deciding) = min_k_plus.map_or(("Min-K%", min_k), |plus| ("Min-K%++", plus));
    let [documents, reference_documents] = values(|one| one.min_k).map(|side| side.len());
    let [length, reference_length] = values(|one| one.min_k.map(|_| one.bytes)).map(|side| median(side).unwrap_or(1.0));

    let is_significant = deciding.p_value < SIGNIFICANT;
    let (answer, finding) = if (length / reference_length).ln().abs() > LENGTH_RATIO.ln() && deciding.auc < 0.95 {
        (
            LeakAnswer::CannotTell,
            format!(
                "Cannot tell: the texts have about {length:.0} bytes and the reference {reference_length:.0}, which alone sets them apart; give a reference of like length"
            ),
        )
    } else if is_significant && deciding.auc >= LEAST_AUC {
        (
            LeakAnswer::Leak,
            "Leak: the model knows these texts better than the reference, as if it was trained on them".into(),
        )
    } else if is_significant {
        (LeakAnswer::CannotTell, "Cannot tell: the model knows these texts slightly better, as it would if a few had leaked or they were a little easier".into())
    } else if documents.min(reference_documents) < LEAST_DOCUMENTS {
        (LeakAnswer::CannotTell, format!("Cannot tell: it takes at least {LEAST_DOCUMENTS} documents on each side"))
    } else {
        (LeakAnswer::NoLeak, "No leak is shown: the model knows these texts no better than the reference".into())
    };
    let Separation { auc, z, p_value } = deciding;
    let summary = format!(
        "{finding} ({measure} AUC {auc:.3}, Mann-Whitney z {z:.1}, p {p_value:.1e}; {documents} against {reference_documents} documents)."
    );
    Some(Leak { answer, summary, measure, deciding, min_k, min_k_plus, documents, reference_documents })
}

/// The bits per byte that this share of the documents reach.
pub fn top_threshold(documents: &[Kept], share: f64) -> f64 {
    let mut all: Vec<_> = documents.iter().map(|one| one.bpb).filter(|bpb| bpb.is_finite()).collect();
    all.sort_by(|a, b| b.total_cmp(a));
    let count = (all.len() as f64 * share).round() as usize;
    count.checked_sub(1).map_or(f64::INFINITY, |last| all[last])
}

/// Indices with their scores, the oddest first. A score is positive for text that is harder than usual at its length.
pub fn anomalies(documents: &[Kept]) -> Vec<(usize, f64)> {
    let usable = || documents.iter().enumerate().filter(|(_, one)| one.bpb.is_finite());
    let scores = ranks::scores_for_length(&usable().map(|(_, one)| (one.bytes, one.bpb)).collect::<Vec<_>>());
    let mut ranked: Vec<_> = usable().map(|(index, _)| index).zip(scores).collect();
    ranked.sort_by(|a, b| b.1.abs().total_cmp(&a.1.abs()));
    ranked
}
