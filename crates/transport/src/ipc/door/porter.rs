//! The thread that makes one end's connections, and watches them.

use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytemuck::Zeroable;
use ndwire_protocol::seal::{Doubt, Mismatch};
use ndwire_protocol::{LossCause, Time};

use super::{Greeting, Host, MAX_ENDS, Names, Role};
use crate::ipc::WAKE_CHECK_INTERVAL;
use crate::ipc::vetting::{Verdict, Vetter, Vetting};
use crate::sys::{self, Bell, LocalListener, LocalSocket, PeerError, Readiness, ReserveDescriptor};
use crate::{Key, clock};

/// Trying all names takes milliseconds, so this many are tried at a time, between other work.
const NAMES_PER_LOOK: usize = 32;
/// A handshake or an `accept` that has failed is tried again after this time.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

struct Guest {
    id: u64,
    socket: Arc<LocalSocket>,
    /// The publisher's name, at a subscriber.
    slot: Option<usize>,
    is_sending: bool,
    /// Whether the host knows of it.
    is_greeted: bool,
    vetting: Vetting,
}

pub(super) struct Porter<H> {
    host: H,
    vetter: Vetter,
    /// A guest that was refused, and when to report it unless another is admitted.
    refusal: Option<(u32, Mismatch, Time)>,
    /// The failure that was logged last, so that retries do not repeat it.
    logged_failure: Option<String>,
    names: Names,
    listener: LocalListener,
    reserve: Arc<ReserveDescriptor>,
    stop: Arc<(AtomicBool, Bell)>,
    guests: Vec<Guest>,
    last_id: u64,
    must_look: bool,
    /// The later slots that a look has yet to try. They count on past the last, to the first again.
    unlooked: Range<usize>,
    /// A look that a hang-up or a failure calls for waits, in case every attempt ends that way.
    look_at: Time,
    /// The listener is not watched until then, since it stays readable while `accept` fails.
    accept_at: Time,
}

impl<H: Host> Porter<H> {
    pub fn new(
        host: H,
        key: Option<&Key>,
        names: Names,
        listener: LocalListener,
        stop: Arc<(AtomicBool, Bell)>,
    ) -> io::Result<Self> {
        Ok(Self {
            host,
            vetter: Vetter::new(key, H::ROLE, &names.0),
            refusal: None,
            logged_failure: None,
            names,
            listener,
            reserve: ReserveDescriptor::get_shared()?,
            stop,
            guests: Vec::new(),
            last_id: 0,
            must_look: false,
            unlooked: 0..0,
            look_at: Time::NEVER,
            accept_at: Time::ZERO,
        })
    }

    /// Waits for anything to happen, and deals with it. False when it is time to stop.
    pub fn turn(&mut self) -> bool {
        let (must_stop, bell) = &*self.stop;
        let own = [(bell.as_fd(), true), (self.listener.as_fd(), clock::now() >= self.accept_at)];
        let guests = self.guests.iter().map(|guest| (guest.socket.as_fd(), guest.is_sending));
        let span = if self.unlooked.is_empty() { WAKE_CHECK_INTERVAL } else { Duration::ZERO };
        let ready = sys::wait_for_any(own.into_iter().chain(guests), span);
        if must_stop.load(Ordering::Acquire) {
            return false;
        }
        self.reserve.replenish();
        for (index, &readiness) in ready[2..].iter().enumerate().rev() {
            self.attend(index, readiness);
        }
        if ready[1] != Readiness::Quiet {
            self.accept();
        }
        if self.must_look || clock::now() >= self.look_at {
            self.look();
        }
        self.look_further();
        if let Some((process, mismatch, _)) = self.refusal.take_if(|it| clock::now() >= it.2) {
            self.host.refused(process, LossCause::Key(mismatch));
        }
        self.host.tick();
        true
    }

    /// Tries the first names, where nearly every end is, and leaves the others for later turns.
    /// Those go on from where they were, so that a stream of knocks starves none.
    pub fn look(&mut self) {
        self.unlooked.end = self.unlooked.start + MAX_ENDS;
        if clock::now() >= self.look_at {
            self.look_at = Time::NEVER;
        }
        self.must_look = false;
        self.try_names(0..NAMES_PER_LOOK);
    }

    fn look_further(&mut self) {
        let slots = self.unlooked.by_ref().take(NAMES_PER_LOOK).map(|slot| slot % MAX_ENDS);
        let slots = Vec::from_iter(slots.filter(|&slot| slot >= NAMES_PER_LOOK));
        self.try_names(slots.into_iter());
    }

    fn accept(&mut self) {
        match self.listener.accept() {
            Ok(None) => {}
            Ok(Some(_knock)) if H::ROLE == Role::Subscriber => self.must_look = true,
            Ok(Some(socket)) => self.watch(socket, None),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => self.reserve.clone().release_during(|| match self.listener.accept() {
                Ok(None) => {}
                Ok(Some(_knock)) if H::ROLE == Role::Subscriber => self.must_look = true,
                Ok(Some(socket)) => self.fail_handshake(&socket, &error),
                Err(_) => {
                    self.log_failure(format!("cannot accept a shared-memory connection: {error}"));
                    self.accept_at = clock::now() + RETRY_INTERVAL;
                }
            }),
        }
    }

    /// A subscriber connects to the publishers in `slots`, and a publisher knocks at the subscribers.
    fn try_names(&mut self, slots: impl Iterator<Item = usize> + Clone) {
        let mut found = Vec::new();
        let names = self.list_unknown_names(slots.clone());
        let outcome = LocalSocket::connect_all(names.into_iter(), |slot, socket| {
            found.extend((H::ROLE == Role::Subscriber).then_some((slot, socket)));
        });
        found.into_iter().for_each(|(slot, socket)| self.watch(socket, Some(slot)));
        let Err(error) = outcome else { return };
        self.schedule_look(RETRY_INTERVAL);
        let names = self.list_unknown_names(slots);
        let outcome = self.reserve.clone().release_during(|| {
            LocalSocket::connect_all(names.into_iter(), |_, socket| {
                if H::ROLE == Role::Subscriber {
                    self.fail_handshake(&socket, &error);
                }
            })
        });
        if outcome.is_err() {
            self.log_failure(format!("cannot make a shared-memory connection: {error}"));
        }
    }

    fn list_unknown_names(&self, slots: impl Iterator<Item = usize>) -> Vec<(usize, String)> {
        let unknown = slots.filter(|&slot| self.guests.iter().all(|it| it.slot != Some(slot)));
        unknown.map(|slot| (slot, self.names.of(H::ROLE.other(), slot))).collect()
    }

    fn schedule_look(&mut self, delay: Duration) {
        self.look_at = self.look_at.min(clock::now() + delay);
    }

    fn watch(&mut self, socket: LocalSocket, slot: Option<usize>) {
        match self.vetter.begin(&socket) {
            Ok(vetting) => {
                self.last_id += 1;
                let (id, socket) = (self.last_id, Arc::new(socket));
                let (is_sending, is_greeted) = (true, false);
                self.guests.push(Guest { id, socket, slot, is_sending, is_greeted, vetting });
            }
            Err(error) => self.fail_handshake(&socket, &error),
        }
    }

    /// Tells both ends why they cannot connect. The caller closes `socket`.
    fn fail_handshake(&mut self, socket: &LocalSocket, error: &io::Error) {
        let reason = if error.get_ref().is_some_and(|cause| cause.is::<PeerError>()) {
            error.to_string()
        } else {
            let role = if H::ROLE == Role::Publisher { "publisher" } else { "subscriber" };
            let is_out_of_descriptors = error.raw_os_error() == Some(libc::EMFILE);
            let advice = if is_out_of_descriptors { "; raise its `ulimit -n`" } else { "" };
            let reason = format!("the {role} cannot set up shared memory: {error}{advice}");
            socket.send_error(&reason);
            reason
        };
        self.log_failure(format!("cannot connect to process {}: {reason}", socket.peer_process));
        if !self.guests.iter().any(|guest| guest.is_greeted && guest.is_sending) {
            self.host.refused(socket.peer_process, LossCause::Handshake(reason));
        }
        if H::ROLE == Role::Subscriber {
            self.schedule_look(RETRY_INTERVAL);
        }
    }

    fn log_failure(&mut self, text: String) {
        if self.logged_failure.as_ref() != Some(&text) {
            tracing::warn!("{}", self.logged_failure.insert(text));
        }
    }

    fn attend(&mut self, index: usize, readiness: Readiness) {
        let Guest { id, is_greeted, vetting: Vetting { verdict, .. }, .. } = self.guests[index];
        let heard = match readiness {
            Readiness::Quiet => return,
            Readiness::Readable if verdict == Verdict::Admitted => self.hear_greeting(index),
            Readiness::Readable => self.vet(index),
            Readiness::HungUp => {
                self.guests.remove(index);
                // Another publisher may have taken the name, and knocked while it seemed known.
                if H::ROLE == Role::Subscriber {
                    self.schedule_look(WAKE_CHECK_INTERVAL / 2);
                }
                Ok(None)
            }
        };
        match heard {
            Ok(Some(())) => {}
            Ok(None) => {
                if readiness == Readiness::Readable {
                    self.guests[index].is_sending = false;
                }
                if is_greeted {
                    self.host.parted(id, readiness == Readiness::HungUp);
                }
            }
            // The kernel reports a reset once, ahead of what the peer sent before it closed.
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => {}
            Err(error) => {
                let guest = self.guests.remove(index);
                self.fail_handshake(&guest.socket, &error);
                if guest.is_greeted {
                    self.host.parted(id, false);
                    self.host.parted(id, true);
                }
            }
        }
    }

    /// `None` at the end of the guest's input.
    fn hear_greeting(&mut self, index: usize) -> io::Result<Option<()>> {
        let (guest, mut greeting) = (&mut self.guests[index], Greeting::zeroed());
        let Some(enclosed) = guest.socket.receive(bytemuck::bytes_of_mut(&mut greeting))? else {
            return Ok(None);
        };
        self.host.greeted(guest.id, &guest.socket, greeting, enclosed)?;
        guest.is_greeted = true;
        Ok(Some(()))
    }

    /// `None` if the guest is to be heard no more. It stays until it hangs up, or it would be back.
    fn vet(&mut self, index: usize) -> io::Result<Option<()>> {
        let is_alone = self.guests.iter().all(|it| it.vetting.verdict != Verdict::Admitted);
        let Guest { socket, vetting, .. } = &mut self.guests[index];
        let heard = self.vetter.hear(vetting, socket)?;
        match vetting.verdict {
            Verdict::Pending => Ok(heard),
            Verdict::Admitted => {
                self.refusal = None;
                self.host.admitted(socket).map(Some)
            }
            Verdict::Refused(mismatch) => {
                tracing::warn!("process {} was turned away: {mismatch}", socket.peer_process);
                let refusal = (socket.peer_process, mismatch, clock::now() + Doubt::PATIENCE);
                self.refusal = self.refusal.or(is_alone.then_some(refusal));
                Ok(None)
            }
        }
    }
}
