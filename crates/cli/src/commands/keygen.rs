//! `ndwire keygen`.

use std::path::PathBuf;

use anyhow::Result;
use ndwire_transport::Key;
use serde_json::json;

use crate::output::Format;

#[derive(clap::Args)]
pub struct Args {
    /// The file to make. Only its owner can read it, and it never replaces one
    file: PathBuf,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: &Args) -> Result<()> {
    Key::generate()?.write_new(&args.file)?;
    let file = args.file.to_string_lossy();
    let text = format_args!("wrote a key to {file}; give it to every end with --key-file");
    Ok(args.format.print(json!({"file": file}), text)?)
}
