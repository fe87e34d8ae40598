//! The daemon's decisions in a seeded model of the world: a trainer, a user, disks, workers and a webhook, all of which
//! misbehave. `STEPWATCH_SEED=N cargo test --test simulation one_history -- --ignored --nocapture` tells one history.

mod daemon;
mod disk;
mod memory;
mod promises;
mod trainer;
mod user;
mod worker;
mod world;

use rayon::prelude::*;

use trainer::Style;
use world::{Climate, Tally, World};

fn play(seeds: std::ops::Range<u64>, climate: impl Fn(u64) -> Climate + Sync) -> Tally {
    let played =
        seeds.into_par_iter().map(|seed| World::new(seed, climate(seed)).play().map_err(|breach| (seed, breach)));
    let (tallies, breaches): (Vec<_>, Vec<_>) = played.collect::<Vec<_>>().into_iter().partition(Result::is_ok);
    let shown: Vec<_> = breaches
        .iter()
        .take(12)
        .filter_map(|breach| breach.as_ref().err())
        .map(|(seed, breach)| format!("seed {seed}: {breach}"))
        .collect();
    assert!(breaches.is_empty(), "{} histories broke a promise:\n{}", breaches.len(), shown.join("\n"));
    tallies.into_iter().flatten().fold(Tally::default(), Tally::add)
}

fn number(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().map(|number| number.parse().unwrap())
}

#[test]
fn ten_thousand_histories_keep_the_promises() {
    let count = number("STEPWATCH_HISTORIES").unwrap_or(10_000);
    let tally = play(0..count, Climate::any);
    println!("{tally:#?}");
    // A promise that was never put to the test has not been kept.
    for what in [
        "crash",
        "crash within a chore",
        "failed commit",
        "dead worker",
        "resume",
        "new experiment",
        "move",
        "restore",
        "settings",
        "full disk",
        "clock jump",
        "forget",
        "last copy of a beaten best deleted",
        "best given up for room",
        "rescored from a copy",
        "hard link",
        "command",
        "command while behind",
        "webhook after a restart",
        "rest",
        "part-scored loss",
        "deeper stage",
        "claimed stage",
        "files gone from under a streamed model",
    ] {
        assert!(tally.get(what) >= count / 1000, "only {} of: {what}", tally.get(what));
    }
}

#[test]
fn histories_beyond_those_that_once_broke_a_promise_keep_them() {
    for seed in [43_051, 63_212, 65_063, 99_283, 166_857] {
        World::new(seed, Climate::any(seed)).play().unwrap();
    }
}

#[test]
fn the_hook_fires_though_scoring_never_catches_up() {
    let tally = play(0..300, Climate::always_behind);
    assert!(tally.get("command") == 300 && tally.get("command while behind") > 200, "{tally:?}");
}

#[test]
fn saves_that_outpace_whole_results_put_the_hook_off_by_at_most_two() {
    (0..300).into_par_iter().for_each(|seed| {
        let outpaced = Climate::outpaced(seed, [5.0, 10.0][seed as usize % 2]);
        let at_leisure = Climate { scoring: 0.5, is_crowded: false, ..outpaced.clone() };
        let [late, soonest] = [outpaced, at_leisure].map(|climate| {
            let tally = World::new(seed, climate).play().unwrap_or_else(|breach| panic!("seed {seed}: {breach}"));
            tally.get("saves before the command")
        });
        assert!(late <= soonest + 2 && (late == 0) == (soonest == 0), "seed {seed}: after {late} saves, not {soonest}");
    });
}

#[test]
fn with_little_room_the_copies_keep_to_their_budget_and_the_best_is_among_them() {
    for (room, most) in [(12.0, 4), (60.0, 8)] {
        (0..100).into_par_iter().for_each(|seed| {
            let climate = Climate { room: Some(room), shares_disk: false, ..Climate::outpaced(seed, 10.0) };
            let tally = World::new(seed, climate).play().unwrap_or_else(|breach| panic!("seed {seed}: {breach}"));
            let copies = tally.get("most copies at once");
            assert!(copies <= most, "seed {seed}: {copies} copies, with room for {room}");
        });
    }
}

#[test]
fn checkpoints_left_long_ago_stop_no_job_until_their_run_saves_again() {
    let commands = |lateness: f64| {
        let climate = |seed: u64| {
            let plain = Climate { style: Style::Logged, limit: None, scoring: 0.5, ..Climate::any(5 * seed) };
            Climate { overfits: true, finishes: false, lateness, dust: 86_400.0, ..plain }
        };
        play(0..50, climate).get("command")
    };
    assert_eq!([commands(20.0), commands(8.5)], [0, 50]);
}

#[test]
fn the_database_keeps_them_too() {
    let tally = play(0..120, |seed| Climate { has_real_database: true, ..Climate::any(seed) });
    assert!(tally.get("crash") > 0 && tally.get("forget") > 0 && tally.get("settings") > 0, "{tally:?}");
}

#[test]
fn a_run_that_is_judged_by_its_preference_loss_keeps_them_too() {
    let tally = play(0..200, |seed| Climate { has_pairs: true, has_real_database: seed < 20, ..Climate::any(seed) });
    assert!(tally.get("command") > 0 && tally.get("part-scored loss") > 0, "{tally:?}");
}

#[test]
fn a_large_run_that_always_improves_is_copied_only_at_its_start_and_its_end() {
    for limit in [None, Some(2), Some(3), Some(1)] {
        for shares_disk in [true, false] {
            let tally = play(0..20, |seed| Climate::always_improving(seed, limit, shares_disk));
            let (saves, copies) = (tally.get("save"), tally.get("copy"));
            assert_eq!(saves, 20 * 30);
            // Only a trainer that deletes each checkpoint at its next save, out of a link's reach, leaves no choice.
            let most = if limit == Some(1) && !shares_disk { saves } else { 20 * 4 };
            assert!(copies <= most, "{copies} copies of {saves} saves, with a limit of {limit:?}");
        }
    }
}

#[test]
#[ignore = "tells the history that STEPWATCH_SEED names"]
fn one_history() {
    let seed = number("STEPWATCH_SEED").unwrap_or(0);
    let climate = match std::env::var("STEPWATCH_CLIMATE").as_deref() {
        Ok("behind") => Climate::always_behind(seed),
        Ok("outpaced") => Climate::outpaced(seed, [5.0, 10.0][seed as usize % 2]),
        Ok("cramped") => Climate { room: Some(12.0), shares_disk: false, ..Climate::outpaced(seed, 10.0) },
        _ => Climate::any(seed),
    };
    let mut world = World::new(seed, climate);
    world.is_told = true;
    world.play().unwrap();
}
