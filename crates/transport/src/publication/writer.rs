//! A message that streams through the log.

use std::io;

use super::Publication;
use crate::SendError;
use crate::link::Writes;
use crate::wait::Wait;

/// Takes one message in pieces, for [`Publication::send_with`]. Writes block while the log is full.
pub struct MessageWriter<'a> {
    publication: &'a mut Publication,
    wait: Wait,
    announced: usize,
    given: usize,
    is_finished: bool,
}

impl<'a> MessageWriter<'a> {
    pub(super) fn begin(
        publication: &'a mut Publication,
        len: usize,
        mut wait: Wait,
    ) -> Result<Self, SendError> {
        publication.waiting(len, &mut wait, |link| link.begin(len))?;
        Ok(Self { publication, wait, announced: len, given: 0, is_finished: false })
    }

    /// A failed write counts only what it wrote, so that the message can never seem whole.
    #[inline]
    pub(super) fn write_bytes(&mut self, mut bytes: &[u8]) -> Result<(), SendError> {
        let (announced, given) = (self.announced, self.given.saturating_add(bytes.len()));
        if given > announced {
            return Err(SendError::WrongLength { announced, given });
        }
        loop {
            let written = self.publication.link.get_mut()?.write(bytes);
            self.given += written;
            bytes = &bytes[written..];
            if bytes.is_empty() {
                return Ok(());
            }
            let Publication { link, events, .. } = self.publication;
            // While other subscribers remain, the message goes on, and the next call tells.
            if link.update(events).count == 0 {
                events.check().map_err(SendError::from_offer)?;
            }
            link.check_interrupt().map_err(|_| SendError::Interrupted)?;
            if link.is_log_full() {
                self.publication.meter.count_back_pressure();
                self.publication.pause(&mut self.wait)?;
            }
        }
    }

    pub(super) fn finish(mut self) -> Result<(), SendError> {
        let Self { announced, given, .. } = self;
        if given != announced {
            return Err(SendError::WrongLength { announced, given });
        }
        self.is_finished = true;
        self.publication.link.get_mut()?.finish();
        self.publication.meter.count(given);
        Ok(())
    }
}

impl io::Write for MessageWriter<'_> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_bytes(bytes)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for MessageWriter<'_> {
    fn drop(&mut self) {
        if let (false, Ok(link)) = (self.is_finished, self.publication.link.get_mut()) {
            link.cancel();
        }
    }
}
