//! Tests of the real binary and of the forward pass. Those marked `ignore` need outside parts, which `.ci/run` installs.

mod acting;
mod chat;
mod commands;
mod data;
mod decisions;
mod faults;
mod fixtures;
mod hostile;
mod identity;
mod keeping;
mod models;
mod processes;
mod rows;
mod score;
mod service;
mod sheets;
mod slurm;
mod stages;
mod storage;
mod structure;
mod stuck;
mod support;
mod tables;
mod tasks;
mod templates;
mod watching;
