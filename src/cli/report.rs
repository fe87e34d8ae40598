//! `stepwatch report`

use std::path::PathBuf;

use anyhow::Result;

use super::options::StateOption;
use super::terminal::Output;
use crate::escape::printable;
use crate::files;
use crate::serve::{answers, page};
use crate::status::Run;

#[derive(clap::Args)]
pub struct Args {
    /// Names or folders of runs [default: all runs]
    #[arg(value_name = "RUN")]
    runs: Vec<String>,
    #[command(flatten)]
    state: StateOption,
    /// The file to write. It holds the generations, which can echo the training data
    #[arg(long, value_name = "FILE.html")]
    out: PathBuf,
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    let store = args.state.open()?;
    let runs = Run::load_all(&store, &args.runs)?;
    let document = page::document(&store.transaction(|| answers::report(&store, &runs))?);
    files::write_whole(&args.out, document.as_bytes())?;
    let path = args.out.display().to_string();
    output.print(&serde_json::json!({"path": path, "bytes": document.len()}), || {
        format!("Wrote {} ({}).", printable(&path), bytesize::ByteSize(document.len() as u64))
    })
}
