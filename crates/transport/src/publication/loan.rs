//! Room for one message that the user owns while filling it.

use std::ops::Deref;

use super::Publication;
use crate::ipc::{self, LentSegment};
use crate::link::Writer;
use crate::pool::{Buffer, Pool};
use crate::wait::Wait;
use crate::{Deadline, NoMemory, SendError};

/// Room for one message of any size, on a 64-byte boundary. Unlike a [`Claim`](crate::Claim) it
/// leaves the publication free for other calls, and it can still be read after it is sent.
pub struct Loan {
    room: Room,
    is_sent: bool,
}

enum Room {
    Private(Buffer),
    Shared(LentSegment),
}

impl Loan {
    /// The message, until it is sent. Each byte starts out as zero, or as one that this
    /// publication has already sent to every present subscriber.
    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        match &mut self.room {
            _ if self.is_sent => None,
            Room::Private(buffer) => Some(buffer.bytes_mut()),
            Room::Shared(segment) => segment.message_mut(),
        }
    }
}

impl Deref for Loan {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.room {
            Room::Private(buffer) => buffer,
            Room::Shared(segment) => segment.message(),
        }
    }
}

impl Publication {
    /// Lends room for a message of `len` bytes. It waits as a [`send`](Self::send) would.
    ///
    /// ```
    /// # use ndwire_transport::{Publication, Subscription};
    /// # let timeout = std::time::Duration::from_secs(5);
    /// # let mut subscription = Subscription::open("ipc://loan-example", 1)?;
    /// # let mut publication = Publication::open("ipc://loan-example", 1)?;
    /// let mut loan = publication.loan(1 << 20, timeout)?;
    /// loan.bytes_mut().expect("it is not sent yet").fill(7);
    /// publication.send_loan(&mut loan, timeout)?;
    /// assert_eq!(subscription.recv(timeout)?[..], loan[..]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn loan(&mut self, len: usize, deadline: impl Into<Deadline>) -> Result<Loan, SendError> {
        let mut shared = None;
        self.run_loan_call(|this| {
            this.waiting(len, &mut Wait::new(deadline), |link| match link {
                Writer::Ipc(link) => link.lend(len).map(|segment| shared = segment),
                Writer::Udp(_) => Ok(()),
            })
        })?;
        let room = match shared {
            Some(segment) => Room::Shared(segment),
            None => {
                // Over UDP a subscriber joins at any moment, also while the loan is being filled.
                let buffer = self.loans.get_or_insert_with(Pool::new).take_zeroed_buffer(len);
                Room::Private(buffer.map_err(|_| NoMemory { needed: len, available: None })?)
            }
        };
        Ok(Loan { room, is_sent: false })
    }

    /// Sends a loan. In shared memory, subscribers read the very bytes that were written, the
    /// first time that it is sent by the publication that lent it. Otherwise it is copied.
    pub fn send_loan(
        &mut self,
        loan: &mut Loan,
        deadline: impl Into<Deadline>,
    ) -> Result<(), SendError> {
        let (deadline, mut is_in_place) = (deadline.into().fixed(), false);
        if let Room::Shared(segment) = &mut loan.room {
            self.run_loan_call(|this| {
                this.waiting(segment.message().len(), &mut Wait::new(deadline), |link| match link {
                    Writer::Ipc(link) => link.publish_lent(segment).map(|it| is_in_place = it),
                    Writer::Udp(_) => Ok(()),
                })
            })?;
        }
        if is_in_place {
            self.meter.count(loan.len());
        } else {
            self.send_loan_copy(loan, deadline)?;
        }
        loan.is_sent = true;
        Ok(())
    }

    /// Sends a copy of a loan, for bindings whose users may still be able to write to it.
    #[doc(hidden)]
    pub fn send_loan_copy(
        &mut self,
        loan: &Loan,
        deadline: impl Into<Deadline>,
    ) -> Result<(), SendError> {
        self.run_loan_call(|this| this.send(loan, deadline))?;
        if let (Room::Shared(segment), Some(link)) = (&loan.room, self.get_ipc_writer()) {
            link.mark_loan_copied(segment);
        }
        Ok(())
    }

    /// Runs `call`, during which new subscribers wait for the loans that were made before they came.
    fn run_loan_call<T>(&mut self, call: impl FnOnce(&mut Self) -> T) -> T {
        self.get_ipc_writer().into_iter().for_each(|link| link.set_in_loan_call(true));
        let outcome = call(self);
        self.get_ipc_writer().into_iter().for_each(|link| link.set_in_loan_call(false));
        outcome
    }

    fn get_ipc_writer(&mut self) -> Option<&mut ipc::Writer> {
        match &mut **self.link.get_mut().ok()? {
            Writer::Ipc(link) => Some(link),
            Writer::Udp(_) => None,
        }
    }
}
