//! The streams back to the clients. Sending never waits, so no client can hold up another.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fmt::Display;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ndwire_frame::Encoder;
use ndwire_transport::{
    Bytes, Loan, OfferError, OpenError, Publication, SendError, Source, StreamId, Subscription,
};

pub(super) use super::arrays::Shared;
use super::arrays::{Excerpt, Sendable};
use crate::executor::Copies;
use crate::holder::Memory;
use crate::piece::write_head;
use crate::protocol::{self, Answer, REPLIES, Reply};
use crate::tensor::share;
use crate::{Executor, Holder, Refusal, RefusalKind, Region};

/// A longer reply shares the holders' blocks instead of copying them.
const LONGEST_COPIED: usize = 16 << 10;
/// In shared memory one copy is made in any case, and the executor makes it sooner than the
/// background would. A longer reply would hold other clients up.
const LONGEST_WRITTEN_IN_PLACE: usize = 128 << 20;
const BACKGROUND_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Where an answer goes.
#[derive(Clone, Copy)]
pub(super) struct Asker {
    pub connection: Source,
    pub serial: u64,
}

pub(super) struct Replies {
    executor: Executor,
    streams: HashMap<Source, Publication, foldhash::fast::RandomState>,
    meta: Vec<u8>,
    /// What the last region was read into. New memory would cost a fault for each page.
    spare: Option<Arc<Memory>>,
    /// Replies that must not tell of what is not on disk, each with the job that it waits for.
    held: VecDeque<(u64, Asker, Answer, Vec<Shared>)>,
    needed_job: u64,
    done_job: u64,
    /// The shared-memory connections with a reply that was left to the background.
    sending: HashSet<Source>,
    check_at: Option<Instant>,
}

impl Replies {
    pub fn new(executor: Executor) -> Self {
        let (streams, meta, spare, held, sending) = Default::default();
        Self {
            executor,
            streams,
            meta,
            spare,
            held,
            needed_job: 0,
            done_job: 0,
            sending,
            check_at: None,
        }
    }

    pub fn connections(&self) -> impl Iterator<Item = &Source> {
        self.streams.keys()
    }

    /// Whether an earlier reply is still pinning blocks.
    pub fn is_busy(&mut self, connection: &Source) -> bool {
        self.streams.get_mut(connection).is_some_and(Publication::has_owned_messages)
    }

    #[inline]
    pub fn is_open(&self, connection: &Source) -> bool {
        self.streams.contains_key(connection)
    }

    /// Opens the stream to a client before it is owed anything, so that closing it tells the client.
    pub fn open(&mut self, connection: Source, requests: &Subscription) -> Result<(), OpenError> {
        let stream =
            connection.address.socket().map_or(StreamId(connection.session.0), |_| REPLIES);
        self.streams.insert(connection, requests.publish_replies(&connection, stream)?);
        Ok(())
    }

    /// When [`check_background_sends`](Self::check_background_sends) is due.
    pub fn deadline(&self) -> Option<Instant> {
        self.check_at
    }

    /// A reply that finds no shared memory in the background is dropped, and only asking tells.
    pub fn check_background_sends(&mut self, now: Instant) {
        if self.check_at.take_if(|at| *at <= now).is_none() {
            return;
        }
        for connection in std::mem::take(&mut self.sending) {
            let Some(stream) = self.streams.get_mut(&connection) else { continue };
            if stream.has_owned_messages() {
                self.watch_background_send(connection);
                continue;
            }
            match stream.flush(Duration::ZERO) {
                Err(SendError::NoMemory(error)) => self.redirect_to_udp(connection, error),
                Err(SendError::Lost(_)) => self.close(&connection),
                _ => {}
            }
        }
    }

    fn watch_background_send(&mut self, connection: Source) {
        self.sending.insert(connection);
        self.check_at.get_or_insert_with(|| Instant::now() + BACKGROUND_CHECK_INTERVAL);
    }

    fn redirect_to_udp(&mut self, connection: Source, cause: impl Display) {
        tracing::debug!("{} is told to use UDP: {cause}", connection.address);
        let answer = Answer::UseUdp(format!("on the node, {cause}"));
        self.send_now::<Shared>(Asker { connection, serial: 0 }, answer, &[]);
    }

    pub fn close(&mut self, connection: &Source) {
        self.streams.remove(connection).into_iter().for_each(Publication::abort);
    }

    pub fn send(&mut self, to: Asker, answer: Answer) {
        self.send_with(to, answer, Vec::new());
    }

    pub fn send_with(&mut self, to: Asker, answer: Answer, arrays: Vec<Shared>) {
        if self.done_job < self.needed_job {
            return self.held.push_back((self.needed_job, to, answer, arrays));
        }
        self.send_now(to, answer, &arrays);
    }

    /// Sends the values in `region`, if it has any. Where it can, it reads them into the message.
    pub fn send_region(&mut self, to: Asker, answer: Answer, holder: &Holder, region: &Region) {
        let dtype = holder.spec().dtype;
        let len = region.len() * dtype.size();
        if region.is_empty() {
            self.send(to, answer);
        } else if self.done_job >= self.needed_job
            && (to.connection.address.socket().is_none() || len <= LONGEST_COPIED)
        {
            self.send_now(to, answer, &[Excerpt::new(holder, region)]);
        } else {
            let spare = self
                .spare
                .take()
                .filter(|it| Arc::strong_count(it) == 1 && (len..len * 4).contains(&it.len()));
            let Some(mut bytes) = spare.or_else(|| Memory::try_zeroed(len).map(Arc::new)) else {
                let cause = format!("the node has no memory for a reply of {len} bytes");
                return self.send(to, Answer::Unread(RefusalKind::Limit.because(cause)));
            };
            holder.read_into(region, &mut Arc::make_mut(&mut bytes)[..len]);
            let values = share(self.spare.insert(bytes).clone()).slice(..len);
            self.send_with(to, answer, vec![Shared::vector(dtype, std::iter::once(values))]);
        }
    }

    /// Room for a reply whose answer is no longer than this one, and where each array starts.
    pub fn lend(
        &mut self,
        to: Asker,
        answer: Answer,
        arrays: &[Shared],
    ) -> Option<(Loan, Vec<usize>)> {
        let stream = self.streams.get_mut(&to.connection)?;
        protocol::encode(&Reply { serial: to.serial, answer }, &mut self.meta);
        let lent = protocol::with_frame(&self.meta, arrays, |frame| {
            let mut loan = stream.loan(frame.encoded_len(), Duration::ZERO)?;
            let (room, mut starts) = (loan.bytes_mut().expect("it is new"), Vec::new());
            let first = room.as_ptr().addr();
            write_head(frame, arrays, room, |_, place| starts.push(place.as_ptr().addr() - first));
            Ok((loan, starts))
        });
        lent.ok()?.inspect_err(|error| self.close_if_lost(to, error)).ok()
    }

    /// Sends what was [lent](Self::lend), once the elements of `arrays` are in it.
    pub fn send_lent(&mut self, to: Asker, answer: Answer, arrays: &[Shared], mut message: Loan) {
        const FITTED: &str = "a longer answer has fitted";
        let Some(stream) = self.streams.get_mut(&to.connection) else { return };
        let reply = Reply { serial: to.serial, answer };
        protocol::encode(&reply, &mut self.meta);
        // The arrays stay where they are if the answer is padded to what it was allowed.
        let len = protocol::with_frame(&self.meta, arrays, |it| it.encoded_len()).expect(FITTED);
        self.meta.resize(self.meta.len() + message.len() - len, 0);
        let room = message.bytes_mut().expect("it is not sent yet");
        protocol::with_frame(&self.meta, arrays, |it| write_head(it, arrays, room, |_, _| ()))
            .expect(FITTED);
        if let Err(error) = stream.send_loan(&mut message, Duration::ZERO) {
            self.close_if_lost(to, &error);
            self.send_now(to, reply.answer, arrays);
        }
    }

    /// Replies from now on wait for this job of the storage.
    pub fn hold_until(&mut self, job: u64) {
        self.needed_job = job;
    }

    /// The storage has done its jobs up to this one.
    pub fn release(&mut self, job: u64) {
        self.done_job = job;
        while let Some((_, to, answer, arrays)) = self.held.pop_front_if(|it| it.0 <= job) {
            self.send_now(to, answer, &arrays);
        }
    }

    /// Tells those whose replies are held that the storage has failed.
    pub fn give_up_held(&mut self, cause: &Refusal) {
        for (_, to, ..) in std::mem::take(&mut self.held) {
            self.send_now::<Shared>(to, Answer::Unconfirmed(cause.clone()), &[]);
        }
    }

    /// Waits for the replies that are under way.
    pub fn flush(&mut self, until: Instant) {
        self.streams.values_mut().for_each(|stream| drop(stream.flush(until)));
    }

    /// A stream tells of a loss only once.
    fn close_if_lost(&mut self, to: Asker, error: &SendError) {
        if let SendError::Lost(_) = error {
            self.close(&to.connection);
        }
    }

    /// If the stream is broken it is closed, and the client connects again and repeats its request.
    fn send_now<A: Sendable>(&mut self, to: Asker, answer: Answer, arrays: &[A]) {
        let Some(stream) = self.streams.get_mut(&to.connection) else { return };
        protocol::encode(&Reply { serial: to.serial, answer }, &mut self.meta);
        let cause = match protocol::with_frame(&self.meta, arrays, |frame| {
            offer(stream, frame, arrays, &self.executor)
        }) {
            Ok(Ok(Sent::InBackground)) if to.connection.address.socket().is_none() => {
                return self.watch_background_send(to.connection);
            }
            Ok(Ok(_)) => return,
            Ok(Err(OfferError::NoMemory(error))) if !arrays.is_empty() => {
                return self.redirect_to_udp(to.connection, error);
            }
            Ok(Err(OfferError::TooLong(error))) if !arrays.is_empty() => error.to_string(),
            Err(error) if !arrays.is_empty() => error.to_string(),
            failure => {
                tracing::debug!("cannot reply to {}: {failure:?}", to.connection.address);
                return self.close(&to.connection);
            }
        };
        self.send_now::<Shared>(to, Answer::Unread(RefusalKind::Limit.because(cause)), &[]);
    }
}

#[derive(Debug)]
enum Sent {
    InPlace,
    InBackground,
}

fn offer(
    stream: &mut Publication,
    frame: &Encoder<'_>,
    arrays: &[impl Sendable],
    executor: &Executor,
) -> Result<Sent, OfferError> {
    if frame.encoded_len()
        <= stream.max_in_place_len().clamp(LONGEST_COPIED, LONGEST_WRITTEN_IN_PLACE)
    {
        match stream.claim(frame.encoded_len()) {
            Ok(mut claim) => {
                let mut copies = Copies::default();
                write_head(frame, arrays, claim.bytes(), |it, place| {
                    it.copy_to(place, &mut copies)
                });
                copies.make(executor);
                claim.commit();
                return Ok(Sent::InPlace);
            }
            Err(error) if !error.is_transient() => return Err(error),
            Err(_) => {}
        }
    }
    let mut gathered = Gathered::default();
    let written = frame.write_around(&mut gathered, |out, at| out.share(&arrays[at].pieces()));
    written.expect("a list takes any bytes");
    gathered.seal();
    stream.offer_owned(&gathered.parts).map(|()| Sent::InBackground)
}

impl Drop for Replies {
    fn drop(&mut self) {
        self.streams.drain().for_each(|(_, stream)| stream.abort());
    }
}

/// A frame as a list of shared parts.
#[derive(Default)]
struct Gathered {
    parts: Vec<Bytes>,
    open: Vec<u8>,
}

impl Gathered {
    fn share(&mut self, pieces: &[Bytes]) -> io::Result<()> {
        if let [short] = pieces
            && short.len() <= LONGEST_COPIED
        {
            return self.write_all(short);
        }
        self.seal();
        self.parts.extend_from_slice(pieces);
        Ok(())
    }

    fn seal(&mut self) {
        self.parts.push(std::mem::take(&mut self.open).into());
    }
}

impl Write for Gathered {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.open.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
