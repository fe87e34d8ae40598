//! Tests of the real binary and of the forward pass. Those marked `ignore` need outside parts, which `.ci/run` installs.

mod commands;
mod fixtures;
mod service;
mod support;
mod watching;
