//! Text on its way to and from a model: tokenizers, corpora, frozen samples, windows, prompt sheets and tasks.

mod added_tokens;
pub mod answer;
pub mod chat;
mod class;
pub mod corpus;
mod encoding;
mod reading;
pub mod recall;
pub mod sample;
pub mod sheet;
pub mod spans;
pub mod task;
mod tokenizer;
mod vocabulary;
pub mod windows;
mod words;

pub use reading::Reading;
pub use tokenizer::{Tokenizer, tokenizer_files};
