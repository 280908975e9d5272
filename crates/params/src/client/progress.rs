//! Telling the user how far a long transfer has got.

use std::fmt;
use std::io::{self, Write};
use std::sync::Arc;

use ndwire_frame::Encoder;

/// A report is made for about this many bytes.
const STEP_LEN: usize = 1 << 20;
const UPLOAD_STEP_LEN: usize = 128 << 10;

/// Is called, on the calling thread, with the bytes so far and in all of a long transfer.
#[derive(Clone)]
pub struct Progress(Arc<dyn Fn(usize, usize) + Send + Sync>);

impl Progress {
    /// Wraps `report`.
    pub fn new(report: impl Fn(usize, usize) + Send + Sync + 'static) -> Self {
        Self(Arc::new(report))
    }

    /// Calls it.
    pub fn report(&self, done: usize, total: usize) {
        (self.0)(done, total);
    }

    /// Passes `total` bytes on to `out`, and reports how far they have got.
    pub fn writer<W: Write>(&self, out: W, total: usize) -> impl Write {
        Reporting { out, progress: self, done: 0, total }
    }
}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Progress")
    }
}

/// Writes a request. It calls `on_upload` after each [`UPLOAD_STEP_LEN`] bytes at most.
pub(super) fn write(
    encoder: &Encoder<'_>,
    out: impl Write,
    progress: Option<&Progress>,
    on_upload: Option<impl FnMut()>,
) -> io::Result<()> {
    match on_upload {
        Some(on_write) => write_with_progress(encoder, Notifying { out, on_write }, progress),
        None => write_with_progress(encoder, out, progress),
    }
}

fn write_with_progress(
    encoder: &Encoder<'_>,
    out: impl Write,
    progress: Option<&Progress>,
) -> io::Result<()> {
    match progress {
        Some(progress) => encoder.write_to(progress.writer(out, encoder.encoded_len())),
        None => encoder.write_to(out),
    }
}

struct Notifying<W, F> {
    out: W,
    on_write: F,
}

impl<W: Write, F: FnMut()> Write for Notifying<W, F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.out.write(&bytes[..bytes.len().min(UPLOAD_STEP_LEN)]).inspect(|_| (self.on_write)())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

struct Reporting<'a, W> {
    out: W,
    progress: &'a Progress,
    done: usize,
    total: usize,
}

impl<W: Write> Write for Reporting<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.out.write(&bytes[..bytes.len().min(STEP_LEN)])?;
        self.done += written;
        if self.done % STEP_LEN < written {
            self.progress.report(self.done, self.total);
        }
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
