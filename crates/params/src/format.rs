//! The version of what is stored.

use std::io;

/// Of data folders and of saved models.
pub(crate) const FORMAT: u32 = 2;

pub(crate) fn check(found: Option<u64>) -> io::Result<()> {
    let cause = match found {
        Some(1 | 2) => return Ok(()),
        Some(newer @ 3..) => {
            format!("it has format {newer}, and this ndwire reads up to {FORMAT}; use a newer one")
        }
        _ => "it is damaged: it names no format".to_owned(),
    };
    Err(io::Error::other(cause))
}
