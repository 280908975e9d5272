//! Picks the socket for a channel, and tells its stream where the other end is.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use ndwire_protocol::StreamId;

use super::{Reader, Writer};
use crate::channel::{Mode, UdpPlan, has_listener};
use crate::{Endpoint, HostPort, OpenError, Options};

pub(crate) fn writer(
    plan: &UdpPlan,
    stream: StreamId,
    options: &Options,
) -> Result<Writer, OpenError> {
    check_stream(plan, stream)?;
    if plan.has_start_position {
        return Err(OpenError::Unsupported(
            "a publication that starts after position 0 (term-id other than init-term-id, or \
             term-offset other than 0)",
        ));
    }
    let control = plan.control.as_ref().map(|place| listen(place, options)).transpose()?;
    let Some(place) = plan.endpoint.as_ref().filter(|_| plan.mode == Mode::Endpoint) else {
        let endpoint = control.map_or_else(|| anywhere(options), Ok)?;
        return Writer::open(&endpoint, stream, plan.mode == Mode::Dynamic);
    };
    let to = resolve_peer(place, options)?;
    let (endpoint, follows_name) = match (control, to) {
        (_, Some(group)) if group.ip().is_multicast() => {
            (Endpoint::in_group(control_group(group), None, options)?, place.may_move())
        }
        (Some(endpoint), _) => (endpoint, place.may_move()),
        (None, _) => toward(place, to, options)?,
    };
    let writer = Writer::open(&endpoint, stream, false)?;
    to.map(|to| writer.add_destination(to)).transpose()?;
    if follows_name {
        writer.follow_name(place, to)?;
    }
    Ok(writer)
}

pub(crate) fn reader(
    plan: &UdpPlan,
    stream: StreamId,
    options: &Options,
) -> Result<Reader, OpenError> {
    check_stream(plan, stream)?;
    if plan.mode == Mode::Manual {
        return Err(OpenError::Unsupported(
            "a multi-destination subscription (control-mode=manual)",
        ));
    }
    let Some(control) = &plan.control else {
        let address = plan
            .endpoint
            .as_ref()
            .ok_or(OpenError::Unsupported("a channel without an address"))?
            .resolve(options)?;
        let endpoint = match address.ip().is_multicast() {
            true => Endpoint::in_group(address, Some(control_group(address)), options)?,
            false => Endpoint::shared(address, options)?,
        };
        return Reader::open(&endpoint, stream, plan.session);
    };
    let publisher = resolve_peer(control, options)?;
    if publisher.is_some_and(|address| address.ip().is_multicast()) {
        return Err(OpenError::Unsupported("a fan-out on a multicast address (udp:// takes one)"));
    }
    let (endpoint, follows_name) = match &plan.endpoint {
        Some(place) => (listen(place, options)?, control.may_move()),
        None => toward(control, publisher, options)?,
    };
    let reader = Reader::open(&endpoint, stream, plan.session)?;
    publisher.inspect(|&address| reader.join(address));
    if follows_name {
        reader.follow_name(control, publisher, options)?;
    }
    Ok(reader)
}

fn check_stream(plan: &UdpPlan, stream: StreamId) -> Result<(), OpenError> {
    plan.stream.filter(|&named| named != stream).map_or(Ok(()), |named| {
        let rule = format!("{stream}, the stream that is being opened");
        Err(OpenError::Option { name: "stream-id", value: named.to_string(), rule })
    })
}

fn listen(place: &HostPort, options: &Options) -> Result<Endpoint, OpenError> {
    Endpoint::shared(place.resolve(options)?, options)
}

/// `None` for a name that may resolve later. One that does not resolve is not loopback, so it is
/// worth waiting for only if other addresses are allowed.
fn resolve_peer(place: &HostPort, options: &Options) -> Result<Option<SocketAddr>, OpenError> {
    match place.resolve_peer(options) {
        Ok(address) => options.check_peer(address).map(|()| Some(address)),
        Err(_) if options.reaches_beyond_loopback() && place.may_move() => Ok(None),
        Err(error) => Err(error),
    }
}

/// A socket of its own for the one peer at `place`, and whether that name has to be followed.
fn toward(
    place: &HostPort,
    address: Option<SocketAddr>,
    options: &Options,
) -> Result<(Endpoint, bool), OpenError> {
    let picks_family = options.interface.is_none();
    if let Some(address) = address.filter(|_| !place.may_move()) {
        // A listener that has yet to start may take either loopback address.
        if place.is_localhost()
            && picks_family
            && !has_listener(address)
            && let Ok(endpoint) = Endpoint::connect_dual_stack(address, options)
        {
            return Ok((endpoint, true));
        }
        return Ok((Endpoint::connect(address, options)?, false));
    }
    // `[::]` reaches both families, so the name may come to mean either.
    let is_ipv6 = address.is_some_and(|address| address.is_ipv6());
    let ipv6 = (picks_family && (is_ipv6 || options.reaches_beyond_loopback()))
        .then(|| Endpoint::bind(local_address(true, options), options));
    let endpoint = ipv6.filter(|outcome| outcome.is_ok() || is_ipv6);
    Ok((endpoint.unwrap_or_else(|| anywhere(options))?, true))
}

/// A socket for peers that are not known yet.
fn anywhere(options: &Options) -> Result<Endpoint, OpenError> {
    let chosen = options.interface.map(|interface| interface.find(false)).transpose()?;
    Endpoint::bind(chosen.map_or(local_address(false, options), |(address, _)| address), options)
}

fn local_address(is_ipv6: bool, options: &Options) -> SocketAddr {
    let ip = match (is_ipv6, options.reaches_beyond_loopback()) {
        (false, false) => IpAddr::from(Ipv4Addr::LOCALHOST),
        (false, true) => Ipv4Addr::UNSPECIFIED.into(),
        (true, false) => std::net::Ipv6Addr::LOCALHOST.into(),
        (true, true) => std::net::Ipv6Addr::UNSPECIFIED.into(),
    };
    SocketAddr::new(ip, 0)
}

/// The group that subscribers answer in. For an odd last byte, which is all that Aeron takes, it
/// is the next address; for an even one, the one before.
fn control_group(mut group: SocketAddr) -> SocketAddr {
    fn step<const N: usize>(mut octets: [u8; N]) -> [u8; N] {
        let last = &mut octets[N - 1];
        *last = if *last % 2 == 1 { last.wrapping_add(1) } else { last.wrapping_sub(1) };
        octets
    }
    group.set_ip(match group.ip() {
        IpAddr::V4(ip) => step(ip.octets()).into(),
        IpAddr::V6(ip) => step(ip.octets()).into(),
    });
    group
}
