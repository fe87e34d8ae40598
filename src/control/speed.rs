//! How long a run's scoring takes, and so how much of it fits between two saves.

use crate::job::Timing;
use crate::record::Stage;

/// What fits in this share of the time between saves is a first stage.
const FIRST_STAGE_SHARE: f64 = 0.5;

#[derive(Default)]
pub struct Speed {
    /// Of the last first stage, and whether that had to claim its share of busy cores.
    first: Option<(Cost, bool)>,
    /// Of the last piece of scoring of any kind.
    whole_seconds: Option<f64>,
    pub is_streamed: bool,
}

#[derive(Clone, Copy)]
struct Cost {
    /// For starting, reading and loading.
    fixed_seconds: f64,
    whole_seconds: f64,
}

impl Speed {
    pub fn note_step(&mut self, timing: Timing) {
        if timing.share > 0.0 {
            self.whole_seconds = Some(timing.seconds / timing.share);
        }
    }

    /// `seconds` are from the worker's start.
    pub fn note_first_stage(&mut self, timing: Timing, seconds: f64, is_claimed: bool) {
        if timing.share > 0.0 {
            let cost = Cost { fixed_seconds: seconds - timing.seconds, whole_seconds: timing.seconds / timing.share };
            self.first = Some((cost, is_claimed));
        }
    }

    /// `gap` is the seconds between saves, if more are coming.
    pub fn first_stage(&self, gap: Option<f64>, is_claimed: bool) -> Stage {
        let cost = self.first.filter(|&(_, was_claimed)| was_claimed == is_claimed).map(|(cost, _)| cost);
        let Some((cost, gap)) = cost.zip(gap) else {
            return if is_claimed { Stage::SHORTEST } else { Stage::LONGEST_FIRST };
        };
        let is_short_enough = |stage: &Stage| {
            let scoring = stage.share() * cost.whole_seconds;
            // Once starting takes most of the time, a shorter stage would be less sure and hardly sooner.
            cost.fixed_seconds + scoring <= FIRST_STAGE_SHARE * gap || scoring <= cost.fixed_seconds / 2.0
        };
        Stage::all().filter(|&stage| stage <= Stage::LONGEST_FIRST).rfind(is_short_enough).unwrap_or(Stage::SHORTEST)
    }

    /// Whether a checkpoint can be scored whole before the next comes, for all that is known.
    pub fn keeps_up(&self, gap: Option<f64>) -> bool {
        self.whole_seconds.zip(gap).is_none_or(|(seconds, gap)| seconds <= gap)
    }

    /// Deeper work is lost back to its last report when a save comes. Each report costs a streamed model a read.
    pub fn step_seconds(&self, gap: Option<f64>) -> Option<f64> {
        gap.map(|gap| gap / if self.is_streamed { 3.0 } else { 6.0 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(fixed_seconds: f64, whole_seconds: f64) -> Speed {
        let (mut speed, seconds) = (Speed::default(), whole_seconds / 32.0);
        speed.note_first_stage(Timing { seconds, share: 1.0 / 32.0 }, fixed_seconds + seconds, false);
        speed
    }

    #[test]
    fn a_first_stage_is_cut_to_half_the_time_between_saves() {
        let share = |gap| after(20.0, 5400.0).first_stage(gap, false).share();
        assert_eq!([None, Some(3600.0), Some(300.0), Some(10.0)].map(share), [32.0, 32.0, 64.0, 256.0].map(f64::recip));
    }

    #[test]
    fn it_is_not_cut_where_starting_takes_the_time() {
        assert_eq!(after(20.0, 100.0).first_stage(Some(10.0), false), Stage::LONGEST_FIRST);
    }
}
