//! Whether a reply holds an expected answer, for prompt sheets and `contains` tasks alike.

use std::sync::LazyLock;

use regex::Regex;

/// Raise it when a change would move a mark. Results are filed under it.
pub const RULE_VERSION: u32 = 2;

/// What makes the digits that follow it the end of another number.
static LEADS_INTO_NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?: \p{N} [.,:'’_٫٬·]               # 3.4  1,4  3:4
            | (?: ^ | [^\p{L}.] ) \.          # .4, but not No.4 or ...4
            | [-–±] \p{Sc}?                   # -4  3-4  -$4
            | \b (?: minus | negative ) \s
            | \p{N} \x20? [/⁄] \x20?          # 1/4
            | \p{N} e \+                      # 1e+4
            | (?: [\^√] | \\sqrt ) [{(]?      # 2^4
            | \\ [dt]? frac \{ | \} \{
            | \{ , \}
          ) $",
    )
});

/// What makes the digits before it the start of another number.
static CONTINUES_NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"^ (?: (?: [-–.,:'’_٫٬·] | \{ , \} | \\ , ) \p{N}   # 4.5  4,000  4:30  4-5
              | \p{Zs} \d{3} \b                             # 4 000
              | \x20? [/⁄] \x20? \p{N}                      # 4/5
              | \x20 (?: \d+ / \d | [¼½¾⅐-⅞] )              # 4 1/2
              | \^ | \. e [-+]? \d                          # 4^2  4.e5
              | \x20? (?: [x×*·] | \\times ) \x20? 10 [\^⁰¹²³⁴-⁹⁻]
              | \x20 (?: hundred | thousand | [mb]illion | trillion ) \b
              | [十百千万萬亿億]
            )",
    )
});

/// `1 ` in `1 400`, and the `400`.
static FIRST_GROUP: LazyLock<Regex> = LazyLock::new(|| pattern(r"\b \d{1,3} \p{Zs} $"));
static NEXT_GROUP: LazyLock<Regex> = LazyLock::new(|| pattern(r"^ \d{3} \b"));

fn pattern(source: &str) -> Regex {
    Regex::new(&format!("(?xi){source}")).expect("a valid pattern")
}

/// Whether `text` holds `expected`, and not as part of a longer word or of another number.
pub fn holds(text: &str, expected: &str, case_sensitive: bool) -> bool {
    let tidy = |text: &str| if case_sensitive { text.to_owned() } else { text.to_lowercase() }.replace('−', "-");
    let (text, expected) = (tidy(text), tidy(expected.trim()));
    text.char_indices().any(|(at, _)| {
        let Some(after) = text[at..].strip_prefix(&expected) else { return false };
        starts_apart(&text[..at], &expected) && ends_apart(&expected, after)
    })
}

/// Scripts from Thai onwards are mostly written without spaces.
fn is_in_word(character: char) -> bool {
    character.is_numeric() || character.is_alphabetic() && character < '\u{e00}'
}

fn starts_apart(before: &str, expected: &str) -> bool {
    let is_number = expected.trim_start_matches(['-', '.', '$', '€', '£']).starts_with(char::is_numeric);
    if !is_number {
        return !(expected.starts_with(is_in_word) && before.ends_with(is_in_word));
    }
    let is_joined = before.ends_with(if expected.starts_with(is_in_word) { is_in_word } else { char::is_numeric });
    let is_later_group = NEXT_GROUP.is_match(expected) && FIRST_GROUP.is_match(before);
    !is_joined && !is_later_group && !LEADS_INTO_NUMBER.is_match(before)
}

fn ends_apart(expected: &str, after: &str) -> bool {
    if !expected.ends_with(char::is_numeric) {
        return !(expected.ends_with(is_in_word) && after.starts_with(is_in_word));
    }
    let after = past_idle_zeros(expected, after);
    !after.starts_with(is_in_word) && !CONTINUES_NUMBER.is_match(after)
}

/// 4.00 is 4, and 4.50 is 4.5. But 4.000 is four thousand in much of the world, and 3.10 may be a version.
fn past_idle_zeros<'a>(expected: &str, after: &'a str) -> &'a str {
    let idle: &[&str] = match expected.rsplit_once('.') {
        None => &[".00", ".0"],
        Some((_, decimals)) if decimals.len() == 1 => &["0"],
        Some(_) => &[],
    };
    idle.iter().find_map(|zeros| after.strip_prefix(zeros)).unwrap_or(after)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_is_not_found_inside_another() {
        let others = "14|4.5|-4|−4|–4|4,000|4,5|1,4|.4|0.4|$.4|1/4|4/5|1 / 4|4e5|4E-5|1e-4|1e+4|4.e5|4.0e5|4.05|4.000|4.0.1|\
                      -$4|4 000|4\u{202f}000|4'000|4_000|4:30|3-4|4–5|2^4|4^2|4²|4½|4 1/2|√4|4 x 10^5|4 million|4k|4th|\
                      minus 4|\\frac{1}{4}|\\frac{4}{5}|2^{4}|4{,}000|4万|4０";
        for text in others.split('|') {
            assert!(!holds(text, "4", false) && !holds(&format!("It is {text}."), "4", false), "{text}");
        }
        let same = "4|4.|4, then|(4)|$4|$4.00|4.0|**4**|\\boxed{4}|2+2=4|Answer:4|so...4|- 4|+4|4%|4!|4-legged|\
                    4. 5 is next|3, 4, 5|4.5, no, 4|4\n5|是4个|answer—4";
        for text in same.split('|') {
            assert!(holds(text, "4", false) && holds(&format!("It is {text}"), "4", false), "{text}");
        }
    }

    #[test]
    fn signs_and_decimals_of_the_answer_count() {
        let cases = [
            ("-4", "x = −4.", true),
            ("-4", "5-4", false),
            ("-4", "-4.5", false),
            ("4.5", "$4.50", true),
            ("4.5", "4.55", false),
            ("4.5", "-4.5", false),
            (".5", "1.5", false),
            ("1/4", "1/4 cup", true),
            ("400", "1 400", false),
            ("400", "In 2020 400 came", true),
            ("4,000", "4,000,000", false),
            ("$4", "-$4", false),
            ("4 kg", "0.4 kg", false),
            ("۴", "۴٫۵", false),
        ];
        for (expected, text, passes) in cases {
            assert_eq!(holds(text, expected, false), passes, "{expected} in {text}");
        }
    }

    #[test]
    fn a_word_must_stand_alone() {
        assert!(holds(" is PARIS.", "Paris", false) && holds("是北京市", "北京", false));
        assert!(!holds(" Parisian", "Paris", false) && !holds("Parisian, or paris", "Paris", true));
    }
}
