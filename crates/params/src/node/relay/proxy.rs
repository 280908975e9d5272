//! A thread that makes one client's calls upstream, where they may wait.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use ndwire_transport::{Interrupt, Options, Source};

use super::{client_options, refusal_for, spawn};
use crate::client::{Model, Setback};
use crate::node::catalog::gone;
use crate::node::server::{Caller, Server};
use crate::node::services::{Mailbox, Services};
use crate::node::shard::Pieces;
use crate::piece::{Outgoing, Piece};
use crate::protocol::{Answer, Edit, ModelId, Reading, Standing, Ticket};
use crate::{Client, Error, Refusal, Tensor};

/// Shorter than a client's usual timeout, so that it hears which node is missing.
const OPEN_TIMEOUT: Duration = Duration::from_secs(20);
/// Other calls end when the client gives up or goes.
const CALL_TIMEOUT: Duration = Duration::from_secs(365 * 86_400);

type Job = Box<dyn FnOnce(&mut Agent) + Send>;

/// Counts jobs. One is interrupted when it is no longer the one that is wanted.
#[derive(Default)]
struct Turns {
    wanted: AtomicU64,
    running: AtomicU64,
    finished: AtomicU64,
}

pub(super) struct Proxy {
    jobs: mpsc::Sender<(u64, Job)>,
    turns: Arc<Turns>,
}

struct Agent {
    client: Client,
    models: HashMap<ModelId, Model>,
    mailbox: Mailbox,
}

impl Proxy {
    pub fn start(
        upstream: &str,
        transport: &Options,
        connection: Source,
        services: &Services,
    ) -> Result<Self, Refusal> {
        let ((jobs, queue), turns) = (mpsc::channel::<(u64, Job)>(), Arc::<Turns>::default());
        let (watched, counted) = (turns.clone(), turns.clone());
        let is_unwanted = move || {
            watched.wanted.load(Ordering::Relaxed) != watched.running.load(Ordering::Relaxed)
        };
        let transport =
            Options { interrupt: Some(Interrupt::new(is_unwanted)), ..transport.clone() };
        let client = Client::unopened(upstream, &client_options(transport)).map_err(refusal_for)?;
        let mailbox = services.mailbox.clone();
        let renew = move || {
            mailbox.post(move |server| {
                server.services.budget.renew_for(&connection, &mut server.services.replies);
            });
        };
        client
            .set_forwarded_grant_renewal(services.budget.grant_lifetime, renew)
            .map_err(refusal_for)?;
        let mut agent = Agent { client, models: HashMap::new(), mailbox: services.mailbox.clone() };
        spawn("ndwire-proxy", move || {
            for (turn, job) in queue {
                counted.running.store(turn, Ordering::Relaxed);
                job(&mut agent);
                counted.finished.store(turn, Ordering::Relaxed);
            }
        })?;
        Ok(Self { jobs, turns })
    }

    /// Ends the call under way, as its client has moved on. Returns whether there was one.
    pub fn interrupt(&self) -> bool {
        let wanted = self.turns.wanted.load(Ordering::Relaxed);
        let is_busy = wanted % 2 == 1 && self.turns.finished.load(Ordering::Relaxed) != wanted;
        self.turns.wanted.store(wanted.next_multiple_of(2), Ordering::Relaxed);
        is_busy
    }

    /// `copy` is what the relay has under that name.
    pub fn open(&self, caller: Caller, name: String, copy: Option<ModelId>) {
        self.give(move |agent| {
            let opened = agent.open(caller, &name).map(|model| (model.sibling(), model.standing()));
            agent.finish(caller, copy, move |server| {
                let (model, standing) = opened.map_err(refusal_for)?;
                server.opened(caller, &model, standing)
            });
        });
    }

    pub fn forward(
        &self,
        caller: Caller,
        (id, name): (ModelId, String),
        (edit, reading): (Option<(Ticket, Edit)>, Option<Reading>),
        pieces: Pieces,
        decoded: Vec<Option<Tensor>>,
        rate_report_count: u64,
    ) {
        self.give(move |agent| {
            let (has_edit, mut outcome) = (edit.is_some(), Ok(Standing::default()));
            let new_rate = match edit {
                Some((_, Edit::LearningRate(rate))) => Some(rate),
                _ => None,
            };
            let mut pieces = Some(pieces);
            if let Some(pieces) = pieces.take_if(|_| has_edit) {
                let (parsed, model) = (pieces.parse(), agent.model(caller, id, &name));
                let outgoing = parsed.iter().zip(decoded).map(outgoing).collect();
                outcome = model
                    .map_err(Setback::Error)
                    .and_then(|it| it.forward(caller.worker, edit, outgoing));
            }
            if outcome.is_ok() && reading.is_some() && caller.worker.is_some() {
                // The pass that it waits for may need the memory.
                agent.mailbox.post(move |server| {
                    server.services.budget.release_grant(&caller.asker.connection);
                });
                let model = agent.model(caller, id, &name).map_err(Setback::Error);
                outcome = model.and_then(|it| it.forward(caller.worker, None, Vec::new())).map_err(
                    |setback| match setback {
                        Setback::Error(error) if has_edit => {
                            Setback::Error(Error::Accepted(error.into()))
                        }
                        other => other,
                    },
                );
            }
            agent.finish(caller, Some(id), move |server| {
                if let (Some(rate), Ok(_)) = (new_rate, &outcome) {
                    server.set_relayed_learning_rate(id, rate, Some(rate_report_count));
                }
                let answer = match outcome {
                    Ok(standing) => match server.read_copy(id, caller, reading, pieces, standing) {
                        Ok(()) => return Ok(()),
                        Err(refusal) => Answer::Unread(refusal),
                    },
                    Err(Setback::Abandoned) => Answer::Abandoned,
                    Err(Setback::Error(error @ Error::Unconfirmed(_))) => {
                        Answer::Unconfirmed(refusal_for(error))
                    }
                    Err(Setback::Error(error @ Error::Accepted(_))) => {
                        Answer::Unread(refusal_for(error))
                    }
                    Err(Setback::Error(error)) => return Err(refusal_for(error)),
                };
                server.services.budget.release_grant(&caller.asker.connection);
                server.services.replies.send(caller.asker, answer);
                Ok(())
            });
        });
    }

    /// Passes on what the call that was interrupted had been waiting for, and what became of its edit.
    pub fn explain(
        &self,
        caller: Caller,
        (id, name): (ModelId, String),
        ticket: Option<Ticket>,
        was_held_back: bool,
    ) {
        self.give(move |agent| {
            // The client waits less long than it takes to find that a node still does not answer.
            if let Some(error) = agent.client.find_unreachable_node() {
                let answer = Answer::UpstreamFailure(refusal_for(error).message);
                agent
                    .mailbox
                    .post(move |server| server.services.replies.send(caller.asker, answer));
            }
            let model = agent.model(caller, id, &name).ok();
            let mut answer = model.and_then(|model| model.give_up(caller.worker, ticket));
            if let (true, Some(Answer::WasWaiting { for_what, .. })) = (was_held_back, &mut answer)
            {
                *for_what = Some("memory on the relay, which other updates have".to_owned());
            }
            agent.finish(caller, Some(id), move |server| {
                server.services.budget.release(&caller.asker.connection);
                if let Some(answer) = answer {
                    server.services.replies.send(caller.asker, answer);
                }
                Ok(())
            });
        });
    }

    /// Jobs have odd turns, so that an even one is wanted by none.
    fn give(&self, job: impl FnOnce(&mut Agent) + Send + 'static) {
        let turn = (self.turns.wanted.load(Ordering::Relaxed) + 1) | 1;
        self.turns.wanted.store(turn, Ordering::Relaxed);
        drop(self.jobs.send((turn, Box::new(job))));
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.interrupt();
    }
}

impl Agent {
    fn open(&mut self, caller: Caller, name: &str) -> Result<&mut Model, Error> {
        self.client.set_timeout(OPEN_TIMEOUT);
        let model = self.client.open_as(name, caller.worker)?;
        self.models.retain(|_, known| known.name() != name);
        Ok(self.models.entry(model.id()).or_insert(model))
    }

    fn model(&mut self, caller: Caller, id: ModelId, name: &str) -> Result<&mut Model, Error> {
        if !self.models.contains_key(&id) {
            self.open(caller, name)?;
        }
        self.client.set_timeout(CALL_TIMEOUT);
        Ok(self.models.get_mut(&id).ok_or_else(gone)?)
    }

    /// Ends a job on the node's thread. `copy` is the model that it was about.
    fn finish(
        &self,
        caller: Caller,
        copy: Option<ModelId>,
        end: impl FnOnce(&mut Server) -> Result<(), Refusal> + Send + 'static,
    ) {
        self.mailbox.post(move |server| {
            if let Err(refusal) = end(server) {
                if let Some(copy) = copy {
                    server.heed_refusal(copy, &refusal);
                }
                server.services.budget.release_grant(&caller.asker.connection);
                server.services.replies.send(caller.asker, Answer::Refused(refusal));
            }
        });
    }
}

/// A piece for the whole of a model, to be cut up again.
fn outgoing<'a>((piece, decoded): (&Piece<'a>, Option<Tensor>)) -> Outgoing<'a> {
    let Piece { header, selection, data } = *piece;
    let data = header.form.has_data().then(|| decoded.map_or(data.into(), Into::into));
    Outgoing {
        tensor: header.tensor,
        selection,
        form: header.form.clone(),
        data,
        args: header.args.clone(),
    }
}
