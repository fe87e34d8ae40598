//! Keeping other people's text inert on a terminal.

/// The text on one line, with control characters and overrides of direction spelt out.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

/// The text as it reads, within a Markdown table or paragraph.
pub fn markdown(text: &str) -> String {
    printable(text)
        .chars()
        .flat_map(|character| "\\`*_[]<>|&~$".contains(character).then_some('\\').into_iter().chain([character]))
        .collect()
}
