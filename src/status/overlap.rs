//! Validation text that is also training text.

/// `documents` are those of the whole sample, where that number is known.
pub fn overlap_note(set: &str, in_training: Option<u64>, documents: Option<u64>) -> Option<String> {
    let count = in_training.filter(|&count| count > 0)?;
    let of_all = documents.map_or(String::new(), |documents| format!(" {documents}"));
    Some(format!(
        "{count} of the{of_all} documents of {set} are also in the training data, where they hide overfitting."
    ))
}
