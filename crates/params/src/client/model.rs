//! A client's handle on one model: pushing, pulling and following.

use std::fmt;

use ndwire_frame::{Address, DType, Part, Source};
use ndwire_transport::{Options, TooLong};

use super::cluster::Cluster;
use super::delivery::Delivery;
use super::exchange::{Exchange, Route, Setback};
use super::feed::Feed;
use super::fitting::{fit_buffers, fit_unconverted};
use super::residuals::{Residuals, Undo};
use super::version::Replica;
use super::{Client, Follower, Shares, Version};
use crate::piece::{Form, Outgoing, Shipment};
use crate::protocol::{Answer, Edit, ModelId, Reading, Standing, Ticket};
use crate::{
    ClientOptions, Encoding, Error, ModelSpec, Refusal, RefusalKind, TensorSpec, Training, WorkerId,
};

/// A model on its nodes. Every call is atomic over all of them, and counts once however often the
/// connection breaks.
///
/// Where a call names a tensor, `""` will do for a model's only one.
pub struct Model {
    client: Client,
    name: String,
    pub(super) route: Route,
    pub(super) worker: Option<WorkerId>,
    pub(super) is_new: bool,
    standing: Standing,
    pub(super) basis: u64,
    encoding: Encoding,
    residuals: Residuals,
}

impl Model {
    pub(super) fn new(
        client: Client,
        name: &str,
        route: Route,
        worker: Option<WorkerId>,
        standing: Standing,
    ) -> Self {
        let (name, basis, (encoding, residuals)) =
            (name.to_owned(), standing.version, Default::default());
        Self { client, name, route, worker, is_new: false, standing, basis, encoding, residuals }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its tensors, updater and rule, as it was made.
    pub fn spec(&self) -> &ModelSpec {
        &self.route.plan.spec
    }

    /// Its updater and rule, with the learning rate that was in force when this handle was opened,
    /// or that it has set since.
    pub fn training(&self) -> Training {
        self.spec().training.with_learning_rate(self.route.learning_rate)
    }

    /// Where a tensor stands among those of the [`spec`](Self::spec).
    pub fn place_of(&self, tensor: &str) -> Result<usize, Refusal> {
        self.route.plan.place_of(tensor).map_err(|refusal| self.about(refusal))
    }

    /// Tells it from any other model that had, or will have, its name.
    pub fn instance_id(&self) -> u64 {
        self.route.id.0
    }

    /// Whether the call that gave this handle made the model.
    pub fn is_new(&self) -> bool {
        self.is_new
    }

    /// The version that was published as of this handle's last call.
    pub fn version(&self) -> u64 {
        self.standing.version
    }

    /// The pass that this worker's next push belongs to, counted from 0. A worker that restarts
    /// resumes there.
    pub fn next_pass(&self) -> u64 {
        self.standing.next_pass.unwrap_or(0)
    }

    /// Says which version the next pushes were computed from, for their staleness. It is otherwise
    /// the one that this handle last read.
    pub fn set_basis(&mut self, version: u64) {
        self.basis = version;
    }

    /// Makes later pushes smaller. What a threshold has kept back stays for the next threshold.
    pub fn set_encoding(&mut self, encoding: Encoding) -> Result<(), Refusal> {
        encoding.check().map_err(|cause| RefusalKind::Invalid.because(cause))?;
        let has_f32 = self.spec().tensors.iter().any(|tensor| tensor.dtype == DType::F32);
        if encoding != Encoding::Exact && !has_f32 {
            let cause = "an encoding is for f32 tensors, and the model has none";
            return Err(self.about(RefusalKind::Mismatch.because(cause)));
        }
        self.encoding = encoding;
        Ok(())
    }

    /// What a threshold has kept back, for each tensor that it was used on. Save it to go on
    /// with another handle, or push it to send it after all.
    pub fn remainder(&self) -> Version {
        let holders = (0..self.spec().tensors.len()).map(|tensor| self.residuals.get(tensor));
        Version::of_holders(self.route.plan.clone(), self.basis, holders)
    }

    /// Replaces what a threshold has kept back, as far as `values` go.
    pub fn set_remainder(&mut self, values: &[Part<'_>]) -> Result<(), Refusal> {
        let (pieces, tensors) =
            (super::fit(&self.route.plan, values)?, &self.route.plan.spec.tensors);
        pieces.into_iter().try_for_each(|piece| {
            let tensor = &tensors[piece.tensor];
            self.residuals.set(piece, tensor)
        })
    }

    /// Sends an update for some or all of the tensors, each whole, as a sub-tensor or as rows. It
    /// returns when the update is accepted.
    pub fn push(&mut self, update: &[Part<'_>]) -> Result<(), Error> {
        self.send_push(None, update, &[], None).map(drop)
    }

    /// A [`push`](Self::push) of rows of one tensor.
    pub fn push_rows(
        &mut self,
        tensor: &str,
        rows: &[u64],
        values: &dyn Source,
    ) -> Result<(), Error> {
        self.push(&[Part::new(tensor, values).at(Address::Rows(rows))])
    }

    /// Like [`push`](Self::push), but it is ignored if this worker's push for `pass` was taken.
    pub fn push_for_pass(&mut self, pass: u64, update: &[Part<'_>]) -> Result<(), Error> {
        self.send_push(Some(pass), update, &[], None).map(drop)
    }

    /// A [`push`](Self::push), perhaps [for a pass](Self::push_for_pass), with new values for
    /// `buffers`: whole tensors that the rule does not update, such as BatchNorm's running
    /// statistics. The pass publishes those of its lowest worker id.
    pub fn push_with_buffers(
        &mut self,
        pass: Option<u64>,
        update: &[Part<'_>],
        buffers: &[Part<'_>],
    ) -> Result<(), Error> {
        self.send_push(pass, update, buffers, None).map(drop)
    }

    /// The published version. A worker waits as the updater says: under `sync`, for the pass that
    /// holds its last push.
    pub fn pull(&mut self) -> Result<Version, Error> {
        self.pull_shares(None)?.join()
    }

    /// A [`pull`](Self::pull) of one tensor.
    pub fn pull_tensor(&mut self, tensor: &str) -> Result<Version, Error> {
        self.pull_shares(Some(tensor))?.join()
    }

    /// A [`push`](Self::push) and a [`pull`](Self::pull) in one operation.
    pub fn push_pull(&mut self, update: &[Part<'_>]) -> Result<Version, Error> {
        self.push_pull_shares(None, update)?.join().map_err(|error| Error::Accepted(error.into()))
    }

    /// A [`pull`](Self::pull), of one tensor or of all, into memory of the caller's.
    pub fn pull_shares(&mut self, tensor: Option<&str>) -> Result<Shares, Error> {
        let only = tensor.map(|name| self.place_of(name)).transpose()?;
        self.check_version_fits(only)?;
        Shares::new(self.exchange(None, Some(Reading::Pull(only)), &[])?, only)
    }

    /// A [`push_pull`](Self::push_pull) into memory of the caller's, perhaps
    /// [for a pass](Self::push_for_pass).
    pub fn push_pull_shares(
        &mut self,
        pass: Option<u64>,
        update: &[Part<'_>],
    ) -> Result<Shares, Error> {
        self.push_pull_with_buffers(pass, update, &[])
    }

    /// Like [`push_pull_shares`](Self::push_pull_shares), [with buffers](Self::push_with_buffers).
    pub fn push_pull_with_buffers(
        &mut self,
        pass: Option<u64>,
        update: &[Part<'_>],
        buffers: &[Part<'_>],
    ) -> Result<Shares, Error> {
        self.check_version_fits(None)?;
        let delivery = self.send_push(pass, update, buffers, Some(Reading::Pull(None)))?;
        Shares::new(delivery, None).map_err(|error| Error::Accepted(error.into()))
    }

    /// Receives the current version and then later ones, over connections of its own.
    pub fn follow(&self) -> Result<Follower, Error> {
        self.check_version_fits(None)?;
        let mut feed = self.feed(None);
        feed.start()?;
        Ok(Follower { feed, replica: Replica::new(self.route.plan.clone()), given: None })
    }

    /// Changes the rule's learning rate, from the pass that closes next.
    pub fn set_learning_rate(&mut self, rate: f64) -> Result<(), Error> {
        self.exchange(Some(Edit::LearningRate(rate)), None, &[])?;
        self.route.learning_rate = Some(rate);
        Ok(())
    }

    /// The other workers go on without this one, once its pushes have had their passes.
    pub fn leave(&mut self) -> Result<(), Error> {
        self.exchange(Some(Edit::Leave), None, &[]).map(drop)
    }

    /// Makes this worker one of the model's, even if it has left or there are enough without it.
    pub fn join(&mut self) -> Result<(), Error> {
        self.exchange(Some(Edit::Join), None, &[]).map(drop)
    }

    pub(crate) fn id(&self) -> ModelId {
        self.route.id
    }

    pub(crate) fn standing(&self) -> Standing {
        self.standing
    }

    /// Another handle through the same client.
    pub(crate) fn sibling(&self) -> Self {
        Self::new(self.client.clone(), &self.name, self.route.clone(), self.worker, self.standing)
    }

    /// A feed with the client's settings, or with these for its streams.
    pub(crate) fn feed(&self, transport: Option<Options>) -> Feed {
        let (links, options) = self.client.twins(&self.route.links);
        let options =
            ClientOptions { transport: transport.unwrap_or(options.transport.clone()), ..options };
        Feed::new(Cluster::new(links, options), &self.route)
    }

    /// Passes on another client's edit. Without one, it waits as that worker's read would.
    pub(crate) fn forward(
        &mut self,
        worker: Option<WorkerId>,
        edit: Option<(Ticket, Edit)>,
        mut pieces: Vec<Outgoing<'_>>,
    ) -> Result<Standing, Setback> {
        (self.worker, self.standing.next_pass) = (worker, None);
        self.fetch_operands(&mut pieces).map_err(Setback::Error)?;
        let shipments = Shipment::split(&self.route.plan, pieces);
        let edit = edit.map(|(ticket, edit)| (Some(ticket), edit));
        let read = edit.is_none().then_some(Reading::Nothing);
        self.run(edit, read, &shipments).map(|_| self.standing)
    }

    pub(crate) fn give_up(
        &mut self,
        worker: Option<WorkerId>,
        ticket: Option<Ticket>,
    ) -> Option<Answer> {
        self.route.give_up(&mut *self.client.cluster(worker).ok()?, ticket)
    }

    /// Returns the nodes' replies to the read, if there is one.
    pub(super) fn exchange(
        &mut self,
        edit: Option<Edit>,
        read: Option<Reading>,
        shipments: &[Shipment<'_>],
    ) -> Result<Option<Delivery>, Error> {
        let delivery =
            self.run(edit.map(|edit| (None, edit)), read, shipments).map_err(|setback| {
                match setback {
                    Setback::Error(error) => error,
                    Setback::Abandoned => {
                        unreachable!("only a ticket that was given is not replaced")
                    }
                }
            })?;
        self.basis = delivery.as_ref().map_or(self.basis, |delivery| delivery.version);
        Ok(delivery)
    }

    pub(super) fn about(&self, refusal: Refusal) -> Refusal {
        refusal.about(&self.name, self.worker)
    }

    fn run(
        &mut self,
        edit: Option<(Option<Ticket>, Edit)>,
        read: Option<Reading>,
        shipments: &[Shipment<'_>],
    ) -> Result<Option<Delivery>, Setback> {
        let mut cluster = self.client.cluster(self.worker).map_err(Setback::Error)?;
        let replies = Exchange::new(&mut cluster, &self.route, &mut self.standing, shipments)
            .run(edit, read)?;
        Ok(Delivery::new(self.route.plan.clone(), replies))
    }

    fn send_push(
        &mut self,
        pass: Option<u64>,
        update: &[Part<'_>],
        buffers: &[Part<'_>],
        read: Option<Reading>,
    ) -> Result<Option<Delivery>, Error> {
        let (mut undo, is_repeat) =
            (Undo::default(), pass.is_some_and(|pass| pass < self.next_pass()));
        let pieces =
            self.encode(update, buffers, &mut undo).map_err(|refusal| self.about(refusal).into());
        let outcome = pieces.and_then(|pieces| {
            let shipments = Shipment::split(&self.route.plan, pieces);
            self.exchange(Some(Edit::Push { pass, basis: self.basis }), read, &shipments)
        });
        if is_repeat
            || outcome
                .as_ref()
                .is_err_and(|it| !matches!(it, Error::Unconfirmed(_) | Error::Accepted(_)))
        {
            self.residuals.undo(undo);
        }
        outcome
    }

    fn encode<'a>(
        &mut self,
        update: &[Part<'a>],
        buffers: &[Part<'a>],
        undo: &mut Undo,
    ) -> Result<Vec<Outgoing<'a>>, Refusal> {
        let plan = &self.route.plan;
        let mut pieces = fit_unconverted(plan, update)?;
        let buffers = fit_buffers(plan, buffers, &pieces)?;
        for piece in &mut pieces {
            let tensor = &plan.spec.tensors[piece.tensor];
            let Some(data) = piece.data.as_mut().filter(|_| tensor.dtype == DType::F32) else {
                continue;
            };
            let encoding = match (self.encoding, Encoding::for_half_floats(data.dtype())) {
                (Encoding::Exact, None) => continue,
                (encoding @ Encoding::Threshold(threshold), _) => {
                    piece.data = piece.data.take().map(|data| data.convert(DType::F32));
                    self.residuals.quantise(piece, tensor, threshold, undo)?;
                    encoding
                }
                (_, Some(unchanged)) => unchanged,
                (encoding, None) => {
                    *data = data.clone().into_packed();
                    encoding.check_range(data.values(), tensor)?;
                    encoding
                }
            };
            piece.form = Form::Encoded(encoding);
        }
        pieces.extend(buffers);
        Ok(pieces)
    }

    fn check_version_fits(&self, only: Option<usize>) -> Result<(), Error> {
        let tensors = &self.spec().tensors;
        let len = tensors[only.map_or(0..tensors.len(), |it| it..it + 1)]
            .iter()
            .map(TensorSpec::byte_len)
            .fold(0, usize::saturating_add);
        let limit = self.client.max_message_len();
        if len > limit { Err(TooLong::ForSubscriber { len, limit }.into()) } else { Ok(()) }
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Model").field(&self.name).finish()
    }
}
