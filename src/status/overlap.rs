//! Validation text that is also training text.

use crate::record::Overlap;

/// `documents` are those of the whole sample, where that number is known.
pub fn overlap_note(set: &str, in_training: Option<Overlap>, documents: Option<u64>) -> Option<String> {
    let overlap = in_training?;
    let of_all = documents.map_or(String::new(), |documents| format!(" {documents}"));
    let found = format!(
        "{} of the{of_all} documents of {set} are also in the training data, where they hide overfitting",
        overlap.documents
    );
    match (overlap.documents, overlap.searched.map(percent)) {
        (0, None) => None,
        (_, None) => Some(format!("{found}.")),
        (0, Some(share)) => Some(format!(
            "Whether {set} is also in the training data is unknown: that is over 1 GiB, and {share} of it was searched."
        )),
        (_, Some(share)) => Some(format!("At least {found}; {share} of it was searched.")),
    }
}

/// The share of the training data that was searched, rounded down so that a part never reads as all.
pub(super) fn percent(share: f64) -> String {
    match (share * 1000.0).floor() / 10.0 {
        0.0 => "under 0.1%".into(),
        percent => format!("{percent}%"),
    }
}
