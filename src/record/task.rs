//! The results of tasks.

use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};

use super::real;

/// An item as people see it. Long texts are cut.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Question {
    /// Its place in the data, from 0.
    pub row: usize,
    pub prompt: String,
    pub expected: String,
    /// The size of a document, in a task that scores text.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes_and_words: Option<(u64, u64)>,
}

/// What a checkpoint made of one item.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub right: bool,
    /// By the task's second rule, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub also_right: Option<bool>,
    /// The loss on the right answer, 0 for a reply, and NaN if any of the model's output was not finite.
    #[serde(deserialize_with = "real")]
    pub nats: f64,
    /// The choice or reply.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub given: String,
}

/// What a task of CORE adds to its accuracy.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Baseline {
    /// The accuracy that centres to 0.
    pub chance: f64,
    /// How many of CORE's tasks are scored together; none for one that was asked for alone.
    pub together: Option<usize>,
}

/// Which figures a task's outcomes give.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Measures {
    Accuracy,
    AlsoNormalised,
    AlsoFlexible,
    AlsoPerplexity,
    Text,
}

/// One task on one checkpoint.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TaskResult {
    pub name: String,
    /// That of its order.
    pub key: String,
    /// Equal for two results exactly when the items, their shots and the rules were the same.
    pub protocol: String,
    pub shots: usize,
    pub settings: String,
    pub measures: Measures,
    pub baseline: Option<Baseline>,
    pub questions: Vec<Question>,
    pub outcomes: Vec<Outcome>,
}

/// A figure with its 95% half-width and interval.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Measure {
    pub name: String,
    #[serde(deserialize_with = "real")]
    pub value: f64,
    pub margin: Option<f64>,
    pub interval: Option<[f64; 2]>,
}

/// The figures shown for a task. As JSON, each measure is a key, and the first one's margin is plain `margin`.
#[derive(Clone, Debug, PartialEq)]
pub struct TaskFigures {
    pub n: usize,
    /// None for a mean over tasks whose shots differ.
    pub shots: Option<usize>,
    pub settings: String,
    pub measures: Vec<Measure>,
}

impl Serialize for TaskFigures {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("n", &self.n)?;
        self.shots.iter().try_for_each(|shots| map.serialize_entry("shots", shots))?;
        map.serialize_entry("metric", &self.measures[0].name)?;
        for (index, Measure { name, value, margin, interval }) in self.measures.iter().enumerate() {
            let key = |part: &str| if index == 0 { part.to_owned() } else { format!("{name}_{part}") };
            map.serialize_entry(name, value)?;
            margin.iter().try_for_each(|margin| map.serialize_entry(&key("margin"), margin))?;
            interval.iter().try_for_each(|interval| map.serialize_entry(&key("interval"), interval))?;
        }
        map.serialize_entry("settings", &self.settings)?;
        map.end()
    }
}

impl Measure {
    pub fn is_share(name: &str) -> bool {
        name.starts_with("accuracy")
    }

    /// A value of the measure with this name, or a difference of two, as people read it.
    pub fn spell(name: &str, value: f64) -> String {
        match name {
            _ if !value.is_finite() => "not finite".into(),
            _ if Self::is_share(name) => format!("{:.1}%", 100.0 * value),
            _ if value.abs() >= 1e6 => format!("{value:.2e}"),
            _ if value.abs() >= 10.0 => format!("{value:.2}"),
            _ => format!("{value:.4}"),
        }
    }
}

/// As in `30.0% ±4.0`. Where the interval is lopsided, as near 0 and 100%, it stands in for the margin.
impl std::fmt::Display for Measure {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let spell = |value: f64| Self::spell(&self.name, value);
        formatter.write_str(&spell(self.value))?;
        let Some((margin, [low, high])) = self.margin.zip(self.interval) else { return Ok(()) };
        if ((high + low) / 2.0 - self.value).abs() > 0.2 * margin {
            write!(formatter, " ({} to {})", spell(low), spell(high))
        } else {
            write!(formatter, " ±{}", spell(margin).trim_end_matches('%'))
        }
    }
}
