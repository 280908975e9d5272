//! The deliveries of a model's versions, over connections of their own.

use std::time::{Duration, Instant};

use ndwire_transport::{Deadline, Origin};

use super::cluster::{Cluster, Fault, Retries};
use super::delivery::Delivery;
use super::exchange::Route;
use super::link::{Failure, Link, Received};
use crate::protocol::{Answer, Ask, FOLLOWER_GRACE, ModelAsk, Operation, Reading, StepCounts};
use crate::{Error, RefusalKind};

type Take<'a> = &'a mut dyn FnMut(Delivery) -> Result<(), Error>;

/// Each delivery has what has changed since the one before. After a break, it has everything.
pub(crate) struct Feed {
    cluster: Cluster,
    route: Route,
    phase: Phase,
    /// They last from one call to the next, so that a caller who polls also hears of a failure.
    retries: Retries,
    /// The replies so far for the version that is arriving.
    arriving: Vec<Received>,
    has: Option<u64>,
    /// The steps that the other nodes had taken when they heard of it.
    settled: StepCounts,
    /// What was last asked of the first node, over this connection.
    asked: Option<(Option<u64>, bool)>,
    /// When nothing was waiting for the user.
    caught_up_at: Instant,
    origin: Origin,
    on_learning_rate: Option<Box<dyn Fn(f64) + Send + Sync>>,
}

/// How far the nodes know of the follower. The numbers are those of nodes other than the first.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Unstarted,
    /// A relay is opening the model, of which it has no copy after a restart.
    Opening,
    /// The nodes before this one know of it.
    Staging(usize),
    /// This node has restarted, and the first is asked for the log to verify it with.
    ReadingLog(usize),
    Following,
}

enum News {
    Version,
    /// The serial of the request that the first node has sent the current version for.
    UpToDate(u64),
}

impl Feed {
    /// The links of `cluster` are those of the route, in its order.
    pub(super) fn new(cluster: Cluster, route: &Route) -> Self {
        let route = Route { links: Vec::from_iter(0..route.links.len()), ..route.clone() };
        Self {
            retries: Retries::new(cluster.options.timeout),
            cluster,
            route,
            phase: Phase::Unstarted,
            arriving: Vec::new(),
            has: None,
            settled: StepCounts::default(),
            asked: None,
            caught_up_at: Instant::now(),
            origin: Origin::here(),
            on_learning_rate: None,
        }
    }

    /// Calls `callback` with the learning rate, now and from [`advance`](Self::advance) when it changes.
    pub fn watch_learning_rate(&mut self, callback: impl Fn(f64) + Send + Sync + 'static) {
        self.route.learning_rate.into_iter().for_each(&callback);
        self.on_learning_rate = Some(Box::new(callback));
    }

    fn request_learning_rate(&mut self) -> Result<(), Fault> {
        let known = self.route.learning_rate.filter(|_| self.on_learning_rate.is_some());
        known.map_or(Ok(()), |rate| {
            self.cluster.post(0, self.route.ask(0, ModelAsk::WatchLearningRate(rate)))
        })
    }

    /// Asks for the current version, so that no later one is missed.
    pub(super) fn start(&mut self) -> Result<(), Error> {
        let deadline = Deadline::Stalled(self.cluster.options.timeout);
        let asked = self.ask(false, deadline);
        self.caught_up_at = Instant::now();
        match asked {
            Ok(_) => Ok(()),
            Err(Fault(_, Failure::Broken)) => {
                self.start_over();
                Ok(())
            }
            Err(fault) => Err(self.cluster.error(fault)),
        }
    }

    /// Gives `take` the next delivery, or all up to the newest if the caller has fallen behind.
    /// False if the deadline comes first.
    pub fn advance(
        &mut self,
        deadline: Deadline,
        mut take: impl FnMut(Delivery) -> Result<(), Error>,
    ) -> Result<bool, Error> {
        self.origin.check()?;
        let (deadline, had) = (deadline.fixed(), self.has);
        let outcome = loop {
            let fault = match self.catch_up(deadline, &mut take) {
                Ok(()) | Err(Fault(_, Failure::Silent)) => break Ok(self.has != had),
                Err(fault) => fault,
            };
            if !matches!(fault.1, Failure::Other(Error::Interrupted | Error::Receive(_))) {
                self.start_over();
            }
            // A connection that has outlasted every timeout of the transport was no failed attempt.
            let stable_duration = self.cluster.options.transport.peer_timeout.saturating_mul(2);
            if self.retries.attempt_duration() > Some(stable_duration) {
                self.reset_retries();
            }
            match fault {
                _ if self.has != had => break Ok(true),
                Fault(link, Failure::Broken)
                    if self.cluster.prepare_retry(link, &mut self.retries, deadline) => {}
                fault => break Err(self.cluster.error(fault)),
            }
        };
        if !matches!(outcome, Ok(false)) {
            self.reset_retries();
        }
        outcome
    }

    fn reset_retries(&mut self) {
        self.retries = Retries::new(self.cluster.options.timeout);
    }

    fn catch_up(&mut self, deadline: Deadline, take: Take<'_>) -> Result<(), Fault> {
        let (keeps_up, had) = (self.caught_up_at.elapsed() < FOLLOWER_GRACE, self.has);
        while self.phase == Phase::Following {
            match self.receive(Duration::ZERO.into(), deadline, take) {
                Ok(News::Version) if keeps_up => return Ok(()),
                Ok(_) => {}
                Err(Fault(0, Failure::Silent)) => break,
                Err(fault) => return Err(fault),
            }
        }
        // What has been waiting here may be stale, so the node is asked whether it is the newest.
        let confirms = self.has != had;
        let serial = self.ask(confirms, deadline)?;
        let outcome = loop {
            match self.receive(deadline, deadline, take) {
                Ok(News::UpToDate(confirmed)) if confirmed == serial => break Ok(()),
                Ok(News::Version) if !confirms => break Ok(()),
                Ok(_) => {}
                Err(fault) => break Err(fault),
            }
        };
        self.caught_up_at = Instant::now();
        outcome
    }

    /// Returns the serial of the request.
    fn ask(&mut self, confirms: bool, deadline: Deadline) -> Result<u64, Fault> {
        while self.phase != Phase::Following {
            self.phase = self.advance_phase(deadline)?;
        }
        let (has, settled) = (self.has, self.settled);
        // While the node is away, the same request must not pile up.
        if self.asked.replace((has, confirms)) != Some((has, confirms))
            || !self.cluster.links[0].is_posting()
        {
            self.cluster.next_id();
            self.cluster.post(0, self.route.ask(0, ModelAsk::Follow { has, confirms, settled }))?;
        }
        Ok(self.cluster.id.serial)
    }

    /// Takes one step towards [`Phase::Following`], and returns the phase after it.
    fn advance_phase(&mut self, deadline: Deadline) -> Result<Phase, Fault> {
        let node_count = self.route.links.len();
        match self.phase {
            Phase::Unstarted => {
                self.cluster.next_id();
                self.settled = StepCounts::default();
                if self.route.is_relayed {
                    self.cluster.post(0, Ask::Survey(self.route.name.to_string()))?;
                    return Ok(Phase::Opening);
                }
                (1..node_count).try_for_each(|member| self.post_stage(member))?;
                Ok(Phase::Staging(1))
            }
            Phase::Opening => match self.next_reply(0, deadline) {
                Ok(_) => Ok(Phase::Staging(1)),
                // The relay cannot reach its nodes, which is an outage like any other.
                Err(Fault(_, Failure::Other(Error::Refused(it))))
                    if it.kind == RefusalKind::Failed =>
                {
                    self.cluster.links[0].last_error = Some(it.message);
                    Err(Fault(0, Failure::Unreachable))
                }
                Err(fault) => Err(fault),
            },
            Phase::Staging(member) if member < node_count => {
                match self.next_reply(member, deadline)?.answer {
                    Answer::Staged { steps_taken, .. } => {
                        self.settled.include(steps_taken);
                        Ok(Phase::Staging(member + 1))
                    }
                    Answer::Unverified => {
                        self.cluster.post(0, self.route.ask(0, ModelAsk::ReadLog))?;
                        Ok(Phase::ReadingLog(member))
                    }
                    // It is verified.
                    Answer::Done(_) => self.post_stage(member).map(|()| self.phase),
                    _ => Err(self.cluster.wrong_answer(member)),
                }
            }
            Phase::ReadingLog(member) => {
                let Answer::Steps(from, steps) = self.next_reply(0, deadline)?.answer else {
                    return Err(self.cluster.wrong_answer(0));
                };
                self.cluster.post(member, self.route.ask(member, ModelAsk::Verify(from, steps)))?;
                Ok(Phase::Staging(member))
            }
            Phase::Staging(_) | Phase::Following => {
                self.request_learning_rate().map(|()| Phase::Following)
            }
        }
    }

    fn post_stage(&mut self, member: usize) -> Result<(), Fault> {
        let operation = Operation { read: Some(Reading::Follow), ..Operation::default() };
        self.cluster.post(member, self.route.ask(member, ModelAsk::Stage(operation)))
    }

    /// Waits for the first node until `first`, and for the rest of a version until `rest`.
    fn receive(&mut self, first: Deadline, rest: Deadline, take: Take<'_>) -> Result<News, Fault> {
        let nodes = self.route.links.len();
        while self.arriving.len() < nodes {
            let link = self.arriving.len();
            let received = self.next_reply(link, if link == 0 { first } else { rest })?;
            match &received.answer {
                Answer::Values(..) => self.arriving.push(received),
                Answer::Done(_) => return Ok(News::UpToDate(received.serial)),
                &Answer::LearningRate(rate) => {
                    self.route.learning_rate = Some(rate);
                    self.on_learning_rate.iter().for_each(|callback| callback(rate));
                    self.request_learning_rate()?;
                }
                Answer::Steps(from, steps) => (1..nodes).try_for_each(|member| {
                    self.cluster
                        .post(member, self.route.ask(member, ModelAsk::Carry(*from, steps.clone())))
                })?,
                _ => return Err(self.cluster.wrong_answer(link)),
            }
        }
        let delivery = Delivery::new(self.route.plan.clone(), std::mem::take(&mut self.arriving));
        let delivery = delivery.ok_or_else(|| self.cluster.wrong_answer(0))?;
        let version = delivery.version;
        take(delivery).map_err(|error| Fault(0, error.into()))?;
        self.has = Some(version);
        Ok(News::Version)
    }

    fn next_reply(&mut self, link: usize, deadline: Deadline) -> Result<Received, Fault> {
        match self.cluster.receive(link, deadline)? {
            Received {
                answer: Answer::Refused(it) | Answer::Unread(it) | Answer::Unconfirmed(it),
                ..
            } => Err(Fault(link, it.into())),
            received => Ok(received),
        }
    }

    /// The nodes take it for a new follower.
    fn start_over(&mut self) {
        self.cluster.links.iter_mut().for_each(Link::close);
        self.cluster.id.client = ndwire_transport::random_id();
        (self.phase, self.asked) = (Phase::Unstarted, None);
        self.arriving.clear();
    }
}
