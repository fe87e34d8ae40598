//! Tables that stay aligned around wide and right-to-left characters.

use unicode_width::UnicodeWidthStr;

use crate::escape::printable;
use crate::record::{Figures, Preference, TaskFigures};

/// Keep a right-to-left cell from reordering its neighbours. They take no room.
const ISOLATE: [char; 2] = ['\u{2068}', '\u{2069}'];

fn is_right_to_left(character: char) -> bool {
    matches!(character, '\u{590}'..='\u{8ff}' | '\u{fb1d}'..='\u{fdff}' | '\u{fe70}'..='\u{fefc}')
}

/// Terminals draw lam and alef in two cells, though Unicode's rule joins them into one.
fn width(text: &str) -> usize {
    text.split_inclusive('\u{644}').map(str::width).sum()
}

pub fn isolated(text: &str) -> String {
    if text.contains(is_right_to_left) { format!("{}{text}{}", ISOLATE[0], ISOLATE[1]) } else { text.to_owned() }
}

fn pad(text: &str, room: usize, right: bool) -> String {
    let space = " ".repeat(room.saturating_sub(width(text)));
    let text = isolated(text);
    if right { space + &text } else { text + &space }
}

/// One line a row, with columns of numbers set to the right. The first row is the heading.
pub fn columns(rows: &[Vec<String>]) -> String {
    let rows: Vec<Vec<_>> = rows.iter().map(|row| row.iter().map(|cell| printable(cell)).collect()).collect();
    let layout = |column: usize| {
        let cells = || rows.iter().filter_map(|row| row.get(column));
        let numeric = cells().skip(1).all(|cell| {
            !cell.contains(", ")
                && cell.chars().next().is_none_or(|first| first.is_ascii_digit() || "+-N".contains(first))
        });
        (cells().map(|cell| width(cell)).max().unwrap_or(0), numeric)
    };
    let layouts: Vec<_> = (0..rows.first().map_or(0, Vec::len)).map(layout).collect();
    let line = |row: &Vec<String>| {
        row.iter().zip(&layouts).map(|(cell, &(room, right))| pad(cell, room, right)).collect::<Vec<_>>().join("  ")
    };
    rows.iter().map(|row| format!("  {}", line(row)).trim_end().to_owned() + "\n").collect()
}

/// Cells wrapped to share `total` columns, with a rule under each row.
pub fn grid(rows: &[Vec<String>], total: usize) -> String {
    let count = rows.first().map_or(1, Vec::len);
    let room = (total.saturating_sub(3 * (count - 1)) / count).max(12);
    let rule = vec!["─".repeat(room); count].join("─┼─") + "\n";
    let mut out = String::new();
    for row in rows {
        let cells: Vec<_> = row
            .iter()
            .map(|cell| {
                (wrap(cell, room), cell.chars().find(|first| first.is_alphabetic()).is_some_and(is_right_to_left))
            })
            .collect();
        for line in 0..cells.iter().map(|(lines, _)| lines.len()).max().unwrap_or(0) {
            let parts: Vec<_> = cells
                .iter()
                .map(|(lines, right)| pad(lines.get(line).map_or("", String::as_str), room, *right))
                .collect();
            out += parts.join(" │ ").trim_end();
            out.push('\n');
        }
        out += &rule;
    }
    out
}

/// Breaks after spaces where it can, and between characters where it cannot.
fn wrap(text: &str, room: usize) -> Vec<String> {
    let mut lines = Vec::new();
    for paragraph in text.split('\n').map(printable) {
        let mut line = String::new();
        for word in paragraph.split_inclusive(' ') {
            if !line.is_empty() && width(&line) + width(word.trim_end()) > room && width(word.trim_end()) <= room {
                lines.push(std::mem::take(&mut line));
            }
            for character in word.chars() {
                line.push(character);
                if character != ' ' && width(&line) > room {
                    line.pop();
                    lines.push(std::mem::replace(&mut line, character.into()));
                }
            }
        }
        lines.push(line);
    }
    lines.into_iter().map(|line| line.trim_end().to_owned()).collect()
}

/// A figure and its margin, as in `2.5952 ±0.083`.
pub fn with_margin(value: f64, margin: Option<f64>, digits: usize) -> String {
    match margin {
        _ if value.abs() >= 1e7 => format!("{value:.2e}"),
        Some(margin) => format!("{value:.digits$} ±{margin:.0$}", digits.min(3)),
        None => format!("{value:.digits$}"),
    }
}

pub fn duration(seconds: f64) -> String {
    match seconds {
        ..9.95 => format!("{seconds:.1} s"),
        ..120.0 => format!("{seconds:.0} s"),
        ..7200.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
}

pub fn loss(figures: &Figures) -> String {
    with_margin(figures.loss, figures.loss_margin, 4)
}

pub fn bpb(figures: &Figures) -> String {
    with_margin(figures.bpb, figures.bpb_margin, 4)
}

pub const PREFERENCE_HEADINGS: [&str; 3] = ["preference loss", "accuracy", "reward margin"];

pub fn preference(figures: Preference) -> [String; 3] {
    let accuracy = format!("{:.1}%", 100.0 * figures.accuracy);
    [with_margin(figures.loss, figures.loss_margin, 4), accuracy, with_margin(figures.reward_margin, None, 4)]
}

/// One line for each measure of each task, with the step if that is given.
pub fn tasks<'a>(tasks: impl Iterator<Item = (&'a str, Option<u64>, &'a TaskFigures)>) -> String {
    let text = |number: Option<u64>| number.map_or(String::new(), |number| number.to_string());
    let mut rows = vec![["task", "step", "metric", "score", "n", "shots", "settings"].map(String::from).to_vec()];
    for (name, step, figures) in tasks {
        for (index, measure) in figures.measures.iter().enumerate() {
            let mut row = vec![String::new(), String::new(), measure.name.clone(), measure.to_string()];
            if index == 0 {
                (row[0], row[1]) = (name.into(), text(step));
                row.extend([
                    figures.n.to_string(),
                    text(figures.shots.map(|shots| shots as u64)),
                    figures.settings.clone(),
                ]);
            }
            rows.push(row);
        }
    }
    if rows[1..].iter().all(|row| row[1].is_empty()) {
        rows.iter_mut().for_each(|row| _ = row.remove(1));
    }
    columns(&rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_line_up_around_wide_and_right_to_left_text() {
        let rows = [["日本語のテキストは幅が二倍です", "سلام دنیا", "x\u{1b}[31m"].map(String::from).to_vec()];
        let drawn = grid(&rows, 42);
        let expected = [
            "日本語のテキ │    \u{2068}سلام دنیا\u{2069} │ x\\u{1b}[31m",
            "ストは幅が二 │              │",
            "倍です       │              │",
        ];
        assert_eq!(drawn.lines().take(3).collect::<Vec<_>>(), expected);
    }
}
