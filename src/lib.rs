//! stepwatch watches a language-model training run, scores each checkpoint itself and says when the run overfits.
//!
//! The library exists for the `stepwatch` binary and its tests. `docs/architecture.md` has the map of its modules.

pub mod cli;
pub mod config;
pub mod control;
pub mod daemon;
pub mod escape;
pub mod eval;
pub mod family;
pub mod fault;
pub mod files;
pub mod history;
pub mod hub;
pub mod job;
pub mod layout;
pub mod model;
pub mod pickle;
pub mod priority;
pub mod record;
pub mod serve;
pub mod stats;
pub mod status;
pub mod store;
pub mod text;
pub mod verdict;
pub mod weights;
