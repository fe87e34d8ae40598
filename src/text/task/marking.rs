//! Whether a generated reply is right.

use std::sync::LazyLock;

use anyhow::{Context, Result};
use regex::{Captures, Regex};

use super::Items;
use super::fields::regex;
use crate::config::task::{Definition, Kind};
use crate::fault::fault;
use crate::record::digest;
use crate::text::answer;

/// A comma is part of a number only between groups of three digits, and a dash only if no digit is before it.
static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?:\B[-−])?(?:(?:[0-9]{1,3}(?:,[0-9]{3})+\b|[0-9]+)(?:\.[0-9]+)?|\B\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
        .expect("a valid pattern")
});

pub struct Marker<'a> {
    definition: &'a Definition,
    pattern: Option<Regex>,
    flexible: Option<Regex>,
    ignored: Vec<Regex>,
}

/// The first group that took part, else the whole match.
fn captured<'a>(found: Captures<'a>) -> &'a str {
    found.iter().skip(1).flatten().next().or(found.get(0)).map_or("", |group| group.as_str())
}

fn number(text: &str) -> Option<f64> {
    text.replace(',', "").replace('−', "-").parse().ok()
}

/// A hash of a task, made to depend on the version of its marking where that has changed.
pub fn versioned(hash: String, definition: &Definition) -> String {
    if definition.kind == Kind::Contains { digest(&(hash, answer::RULE_VERSION)) } else { hash }
}

impl<'a> Marker<'a> {
    pub fn new(definition: &'a Definition) -> Result<Self> {
        Ok(Self {
            definition,
            pattern: definition.pattern.as_deref().map(regex).transpose()?,
            flexible: definition.flexible_pattern.as_deref().map(regex).transpose()?,
            ignored: definition.ignore.iter().map(|pattern| regex(pattern)).collect::<Result<_>>()?,
        })
    }

    /// Finds answers that no reply could be marked against.
    pub fn check(&self, items: &Items) -> Result<()> {
        let mut answers = items.items.iter().flat_map(|item| item.answers.iter().map(|answer| (item.row + 1, answer)));
        answers.try_for_each(|(row, answer)| self.matches("0", answer).map(drop).with_context(|| format!("row {row}")))
    }

    /// The reply up to where it is to end, if it has got there. White space at its start does not end it.
    pub fn ended<'b>(&self, reply: &'b str) -> Option<&'b str> {
        let (reply, line) = (reply.trim_start(), [String::from("\n")]);
        let stops = self.definition.until.as_deref().unwrap_or(if self.definition.chat { &[] } else { &line });
        stops.iter().filter(|stop| !stop.is_empty()).filter_map(|stop| reply.find(stop)).min().map(|end| &reply[..end])
    }

    /// By the task's rule, and by its flexible one if it has that.
    pub fn mark(&self, reply: &str, answers: &[String]) -> Result<(bool, Option<bool>)> {
        let any = |given: Option<&str>| {
            let each = answers.iter().filter_map(|answer| Some(self.matches(given?, answer)));
            anyhow::Ok(each.collect::<Result<Vec<_>>>()?.contains(&true))
        };
        let strict = any(self.pattern.as_ref().map_or(Some(reply), |pattern| pattern.captures(reply).map(captured)))?;
        let flexible = self.flexible.as_ref().map(|pattern| any(pattern.captures_iter(reply).last().map(captured)));
        Ok((strict, flexible.transpose()?))
    }

    fn matches(&self, given: &str, answer: &str) -> Result<bool> {
        let tidy = |text: &str| {
            self.ignored.iter().fold(text.trim().to_owned(), |text, rule| rule.replace_all(&text, "").into_owned())
        };
        let (given, exact) = (tidy(given), self.definition.case_sensitive);
        Ok(match self.definition.kind {
            Kind::Contains => answer::holds(&given, &tidy(answer), exact),
            Kind::Regex => regex(&format!("{}{answer}", if exact { "" } else { "(?i)" }))?.is_match(&given),
            Kind::Number => {
                let answer = tidy(answer);
                // 1,234 is a thousand and more in one country, and one and a bit in the next.
                let is_plain = answer.matches(',').count() != 1 || answer.contains('.');
                let whole = NUMBER.find(&answer).filter(|found| is_plain && found.len() == answer.len());
                let wanted = whole.and_then(|found| number(found.as_str()));
                let wanted = wanted.ok_or_else(|| {
                    fault!(Usage, "the answer {answer} is not a plain number", advice = "write it like 1234.5")
                })?;
                let found = NUMBER.find_iter(&given).last().and_then(|found| number(found.as_str()));
                found.is_some_and(|found| {
                    (found - wanted).abs() <= self.definition.tolerance.unwrap_or(0.0) + 1e-12 * wanted.abs()
                })
            }
            _ if exact => given == tidy(answer),
            _ => given.to_lowercase() == tidy(answer).to_lowercase(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mark(yaml: &str, reply: &str, answer: &str) -> Result<(bool, Option<bool>)> {
        let definition: Definition = serde_yaml::from_str(yaml).unwrap();
        let marker = Marker::new(&definition)?;
        marker.mark(marker.ended(reply).unwrap_or(reply), &[answer.into()])
    }

    #[test]
    fn each_kind_marks_as_documented() {
        let cases = [
            ("exact_match", "\n Lima \nQuito", "lima", true),
            ("exact_match", " Lima, Peru", "Lima", false),
            ("exact_match, case_sensitive: true", " lima", "Lima", false),
            ("exact_match, pattern: 'is (\\w+)'", " It is Lima, is it", "Lima", true),
            ("contains", " It is LIMA.", "Lima", true),
            ("contains", " Limassol", "Lima", false),
            ("contains", " It is $4.", "4", true),
            ("contains", " 4.5, -4 or 4,000", "4", false),
            ("contains, case_sensitive: true", " Limassol or lima", "Lima", false),
            ("regex", " Gray", "^gr[ae]y$", true),
            ("regex", " greyish", "^gr[ae]y$", false),
            ("number", " 12 * 100 = $1,200.00.", "1200", true),
            ("number", " 5-3", "3", true),
            ("number", " -3", "3", false),
            ("number", " about .5", "0.50", true),
            ("number", " none", "0", false),
            ("number, tolerance: 0.01", " 3.14", "3.1416", true),
        ];
        for (kind, reply, answer, right) in cases {
            assert_eq!(mark(&format!("{{data: x, kind: {kind}}}"), reply, answer).unwrap().0, right, "{kind}: {reply}");
        }
        for answer in ["3,5", "1,234", "five"] {
            assert!(mark("{data: x, kind: number}", "1234", answer).unwrap_err().to_string().contains(answer));
        }
    }

    #[test]
    fn gsm8k_is_marked_as_lm_eval_and_nanochat_mark_it() {
        let (harness, chat) = (include_str!("built-in/gsm8k.yaml"), include_str!("built-in/chat/gsm8k.yaml"));
        let worked = "So 9 * 2 = 18\n#### 1,018";
        assert_eq!(mark(harness, " x\n#### 1018.\n\nQuestion: 7", worked).unwrap(), (true, Some(true)));
        assert_eq!(mark(harness, " 3 eggs make $1,018.", worked).unwrap(), (false, Some(true)));
        assert_eq!(mark(harness, " #### 1018 or 5", worked).unwrap(), (true, Some(false)));
        let marks = ["#### 1,018\n#### 3", "#### 1018.", "#### 1018.0", "1018"]
            .map(|reply| mark(chat, reply, worked).unwrap().0);
        assert_eq!(marks, [true, false, false, false]);
    }
}
