//! Keeping other people's text inert: on a terminal, in Markdown and in a spreadsheet.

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

/// The text as a spreadsheet cell that is never read as a formula.
pub fn cell(text: &str) -> String {
    let text = printable(text);
    if text.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{text}") } else { text }
}

/// At most the first `length` characters, with a mark if there were more.
pub fn excerpt(text: &str, length: usize) -> String {
    text.char_indices().nth(length).map_or(text.to_owned(), |(end, _)| format!("{}…", &text[..end]))
}
