//! Finding a model on the nodes, making it, and dropping it.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use ndwire_frame::Source;

use super::cluster::{Cluster, Retries};
use super::exchange::Route;
use crate::layout::{Layout, Member, Plan};
use crate::piece::{Cargo, Outgoing, Shipment};
use crate::protocol::{Answer, Ask, Bookmark, Description, ModelAsk, ModelId, Standing, Survey};
use crate::spec::hash_of_name;
use crate::{Error, ModelSpec, Refusal, RefusalKind, Selection};

/// Initial values travel in requests of about this size, so a node never holds them twice.
const LOAD_LEN: usize = 16 << 20;
/// A model that only some of its nodes have for this long is not just being made or dropped.
const SETTLING_TIME: Duration = Duration::from_secs(1);

/// Gives the initial values for a plan.
pub(super) type Initial<'f, 'a> = &'f dyn Fn(&Plan) -> Result<Vec<Outgoing<'a>>, Refusal>;

pub(super) enum Found {
    Model(Route, Standing),
    Nothing(Vec<Survey>),
}

impl Cluster {
    /// Looks for a model on all the nodes, and finishes a creation that its first node has decided.
    pub(super) fn find(&mut self, name: &str) -> Result<Found, Error> {
        let mut retries = Retries::new(SETTLING_TIME);
        loop {
            let surveys = self.survey(name)?;
            let unsettled = match self.route(name, &surveys) {
                Ok(Some((route, standing))) => return Ok(Found::Model(route, standing)),
                Ok(None) => return Ok(Found::Nothing(surveys)),
                Err(refusal) if refusal.kind == RefusalKind::Nodes => {
                    return Err(refusal.about(name, None).into());
                }
                Err(refusal) => refusal,
            };
            if !retries.pause(&self.options) {
                self.heed_interrupt()?;
                return Err(unsettled.about(name, None).into());
            }
        }
    }

    /// Makes a model unless it exists. Returns the way to it, and whether it is new.
    pub(super) fn create(
        &mut self,
        name: &str,
        spec: &ModelSpec,
        initial: Initial<'_, '_>,
        bookmark: Option<Bookmark>,
    ) -> Result<(Route, Standing, bool), Error> {
        let (mut own, mut rival_loads, mut retries) = (None, 0, Retries::new(self.options.timeout));
        loop {
            let surveys = match self.find(name)? {
                Found::Nothing(surveys) => surveys,
                Found::Model(route, standing) => {
                    let is_new = own == Some(route.id);
                    return match route
                        .plan
                        .spec
                        .difference(spec, route.learning_rate)
                        .filter(|_| !is_new)
                    {
                        None => Ok((route, standing, is_new)),
                        Some(how) => Err(RefusalKind::Conflict
                            .because(format!("it exists, and {how}"))
                            .about(name, None)
                            .into()),
                    };
                }
            };
            let (layout, links) = self.lay_out(name, spec, &surveys);
            let about = |refusal: Refusal| refusal.about(name, None);
            let plan = Arc::new(Plan::new(spec.clone(), layout).map_err(about)?);
            let pieces = initial(&plan).map_err(about)?;
            let route = Route {
                id: *own.insert(ModelId(ndwire_transport::random_id())),
                name: name.into(),
                plan,
                links,
                unreserved_len: 0,
                is_relayed: false,
                learning_rate: None,
            };
            let mut awaited = format!("another client to finish making model {name:?}");
            match self.build(name, &route, &surveys, (pieces, &bookmark)) {
                Ok(None) => continue,
                // A rival that is getting on is given more time.
                Ok(Some(loads)) if loads != rival_loads => {
                    (rival_loads, retries) = (loads, Retries::new(self.options.timeout));
                }
                Ok(Some(_)) => {}
                Err(Error::Refused(Refusal { kind: RefusalKind::UnknownModel, .. })) => {
                    awaited = format!(
                        "model {name:?} to be made; last error: a node discarded it, because the \
                         connection broke, the node restarted or the model was dropped"
                    );
                }
                Err(error) => return Err(error),
            }
            if !retries.pause(&self.options) {
                self.heed_interrupt()?;
                return Err(Error::TimedOut(awaited));
            }
        }
    }

    /// Drops whatever the nodes have under a name.
    pub(super) fn drop_model(&mut self, name: &str) -> Result<(), Error> {
        let surveys = self.survey(name)?;
        // In a list that is long enough, another node may stand in for one that is lost for good.
        if let Some(it) = described(&surveys).find(|it| it.layout.members.len() > surveys.len()) {
            self.links_to(&it.layout, &surveys).map_err(|refusal| refusal.about(name, None))?;
        }
        let drafts = surveys.iter().flat_map(|survey| survey.unconfirmed.iter().copied());
        let ids = HashSet::<_>::from_iter(described(&surveys).map(|it| it.id).chain(drafts));
        if ids.is_empty() {
            return Err(unknown(name, &surveys).into());
        }
        // A creator may make more parts until the first round has reached the model's first node.
        let links = Vec::from_iter(0..surveys.len());
        ids.iter().chain(&ids).try_for_each(|&id| self.tell(&links, id, || ModelAsk::Drop))
    }

    fn survey(&mut self, name: &str) -> Result<Vec<Survey>, Error> {
        let links = Vec::from_iter(0..self.links.len());
        let surveys = self.request_surveys(&links, name)?;
        for (link, survey) in surveys.iter().enumerate() {
            if let Some(twin) = surveys[..link].iter().position(|it| it.node == survey.node) {
                let cause = format!(
                    "{} and {} are the same node",
                    self.links[twin].place, self.links[link].place
                );
                return Err(RefusalKind::Nodes.because(cause).into());
            }
        }
        self.resolve_pending_parts(&surveys).map(|()| surveys)
    }

    fn route(&self, name: &str, surveys: &[Survey]) -> Result<Option<(Route, Standing)>, Refusal> {
        let Some(Description { id, spec, layout, .. }) = described(surveys).next() else {
            return Ok(None);
        };
        if described(surveys).any(|other| other.id != *id) {
            return Err(RefusalKind::Conflict
                .because(format!("the nodes have different models named {name:?}")));
        }
        let mut links = self.links_to(layout, surveys)?;
        if let Some(&link) = links.iter().find(|&&link| surveys[link].model.is_none()) {
            let cause = format!(
                "{} lacks its part, so it must be dropped, unless that node was started on an \
                 older copy of its data directory",
                self.links[link].place
            );
            return Err(RefusalKind::UnknownModel.because(cause));
        }
        let plan = Arc::new(Plan::new(spec.clone(), layout.clone())?);
        links.truncate(layout.spread);
        let Survey { unreserved_len, is_relay: is_relayed, learning_rate, ref model, .. } =
            surveys[links[0]];
        Ok(model.as_ref().map(|&(_, standing)| {
            (
                Route {
                    id: *id,
                    name: name.into(),
                    plan,
                    links,
                    unreserved_len,
                    is_relayed,
                    learning_rate,
                },
                standing,
            )
        }))
    }

    fn links_to(&self, layout: &Layout, surveys: &[Survey]) -> Result<Vec<usize>, Refusal> {
        let link_to = |Member { id, address }: &Member| {
            surveys.iter().position(|survey| survey.node == *id).ok_or_else(|| {
                let count = layout.members.len();
                let cause = match self.links.iter().any(|it| it.place.to_string() == *address) {
                    true => format!(
                        "the node at {address} has restarted and lost its part, \
                         so the model must be dropped"
                    ),
                    false => format!("it lies on {count} nodes, and the list lacks {address}"),
                };
                RefusalKind::Nodes.because(cause)
            })
        };
        layout.members.iter().map(link_to).collect()
    }

    /// Every client must pick the same first node, in whatever order it lists them. The name picks
    /// it, so that small models spread.
    fn lay_out(&self, name: &str, spec: &ModelSpec, surveys: &[Survey]) -> (Layout, Vec<usize>) {
        let mut links = Vec::from_iter(0..surveys.len());
        links.sort_by_key(|&link| surveys[link].node);
        links.rotate_left(hash_of_name(name) as usize % surveys.len());
        let member = |&link: &usize| Member {
            id: surveys[link].node,
            address: self.links[link].place.to_string(),
        };
        (Layout::plan(spec, links.iter().map(member).collect()), links)
    }

    /// Returns the progress of a rival that is in the way, if there is one.
    fn build(
        &mut self,
        name: &str,
        route: &Route,
        surveys: &[Survey],
        initial: (Vec<Outgoing<'_>>, &Option<Bookmark>),
    ) -> Result<Option<u64>, Error> {
        let Route { id, links, .. } = route;
        let drafted = self.draft(name, route, surveys, initial);
        if !matches!(drafted, Ok(None)) {
            for &link in links {
                drop(self.hastily(SETTLING_TIME, |it| it.tell(&[link], *id, || ModelAsk::Drop)));
            }
            return drafted;
        }
        self.tell(&links[..1], *id, || ModelAsk::Confirm)?;
        self.tell(&links[1..], *id, || ModelAsk::Confirm).map(|()| None)
    }

    /// All of [`build`](Self::build) that can be taken back.
    fn draft(
        &mut self,
        name: &str,
        route: &Route,
        surveys: &[Survey],
        (initial, bookmark): (Vec<Outgoing<'_>>, &Option<Bookmark>),
    ) -> Result<Option<u64>, Error> {
        let Route { id, plan, links, .. } = route;
        for members in [0..1, 1..links.len()] {
            let create = |place| {
                let (spec, layout) = (plan.spec.clone(), plan.layout.clone());
                let description =
                    Description { id: *id, member: members.start + place, spec, layout };
                (Ask::Create(name.to_owned(), description.into()), &[][..])
            };
            // Once this client holds the name, those that were making it before have failed.
            if members.start > 0 {
                self.resolve_pending_parts(surveys)?;
            }
            for answer in self.ask_each(&links[members.clone()], create)? {
                if let Answer::Busy(loads) = answer {
                    return Ok(Some(loads));
                }
            }
        }
        self.load(route, initial)?;
        self.tell(links, *id, || ModelAsk::Seal(bookmark.clone())).map(|()| None)
    }

    fn load(&mut self, route: &Route, initial: Vec<Outgoing<'_>>) -> Result<(), Error> {
        // The user hears of the whole, and not of each request.
        let progress = self.options.progress.take();
        let total = initial.iter().flat_map(|it| &it.data).map(Cargo::len).sum();
        let (mut batch, mut batch_len, mut done) = (Vec::new(), 0, 0);
        let mut pieces = initial.into_iter().flat_map(in_portions).peekable();
        let mut outcome = Ok(());
        while let (Ok(()), Some(piece)) = (&outcome, pieces.next()) {
            batch_len += piece.data.as_ref().map_or(0, Cargo::len);
            batch.push(piece);
            if batch_len >= LOAD_LEN || pieces.peek().is_none() {
                let shipments = Shipment::split(&route.plan, std::mem::take(&mut batch));
                let load = |member: usize| {
                    let Shipment { headers, arrays, .. } = &shipments[member];
                    (route.ask(member, ModelAsk::Load(headers.clone())), &arrays[..])
                };
                outcome = self.ask_each(&route.links[..shipments.len()], load).map(drop);
                done += std::mem::take(&mut batch_len);
                if let Some(progress) = &progress {
                    progress.report(done, total);
                }
            }
        }
        self.options.progress = progress;
        outcome
    }

    fn tell(
        &mut self,
        links: &[usize],
        id: ModelId,
        ask: impl Fn() -> ModelAsk,
    ) -> Result<(), Error> {
        self.ask_each(links, |_| (Ask::Model(id, 0, ask()), &[])).map(drop)
    }
}

/// Cuts the values of a whole tensor, or of rows, into pieces of about [`LOAD_LEN`].
fn in_portions(mut piece: Outgoing<'_>) -> Vec<Outgoing<'_>> {
    let is_divisible = matches!(piece.selection, Selection::Whole | Selection::Rows(_));
    let Some(data) =
        piece.data.take_if(|it| is_divisible && it.len() > LOAD_LEN).map(Cargo::into_packed)
    else {
        return vec![piece];
    };
    let count = data.values().count();
    let each = if let Selection::Rows(rows) = piece.selection { count / rows.len() } else { 1 };
    let step = (LOAD_LEN / data.dtype().size()).next_multiple_of(each);
    let portion = |start: usize| {
        let end = count.min(start + step);
        let selection = match piece.selection {
            Selection::Rows(rows) => Selection::Rows(&rows[start / each..end / each]),
            _ => Selection::Span { start, len: end - start },
        };
        let values = Outgoing::values(
            piece.tensor,
            selection,
            data.clone().pick(Vec::from_iter(Some(start..end))),
        );
        Outgoing { form: piece.form.clone(), ..values }
    };
    (0..count).step_by(step).map(portion).collect()
}

fn described(surveys: &[Survey]) -> impl Iterator<Item = &Description> {
    surveys.iter().filter_map(|survey| survey.model.as_ref().map(|(description, _)| description))
}

pub(super) fn unknown(name: &str, surveys: &[Survey]) -> Refusal {
    let names = surveys.first().map_or("", |survey| &survey.names);
    RefusalKind::UnknownModel.because(format!("there is no model {name:?}; the node has [{names}]"))
}
