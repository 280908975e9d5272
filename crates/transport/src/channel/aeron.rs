//! Aeron's channel URIs.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use ndwire_protocol::{FlowControl, SessionId, StreamId};

use super::{Mode, UdpPlan};
use crate::options::MIN_PEER_TIMEOUT;
use crate::{HostPort, Options};

/// The group tag of `fc=tagged` that an Aeron driver uses by default.
const DEFAULT_GROUP_TAG: i64 = -1;
/// They describe one stream of the channel, and not its replies.
const STREAM_PARAMETERS: [&str; 5] =
    ["session-id", "stream-id", "init-term-id", "term-id", "term-offset"];

/// A checked `aeron:udp?name=value|name=value`. Its parameters override the [`Options`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AeronUri {
    parameters: Vec<(String, String)>,
}

impl AeronUri {
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let query = match text.split_once('?').unwrap_or((text, "")) {
            ("aeron:udp", query) => query,
            ("aeron:ipc", _) => {
                return Err(
                    "Aeron's shared memory is not supported; ipc://NAME is ndwire's own".to_owned()
                );
            }
            (spy, _) if spy.starts_with("aeron-spy:") => {
                return Err("spy subscriptions are not supported".to_owned());
            }
            (other, _) => return Err(format!("{other} is not supported; only aeron:udp is")),
        };
        let split = |pair: &str| {
            let (name, value) = pair
                .split_once('=')
                .ok_or_else(|| format!("{pair:?} must have the form name=value"))?;
            Ok((name.to_owned(), value.to_owned()))
        };
        let uri = Self {
            parameters: query.split_terminator('|').map(split).collect::<Result<_, String>>()?,
        };
        uri.apply(&mut Options::default())?;
        Ok(uri)
    }

    /// Writes the settings into `options`, and returns the addresses.
    pub(crate) fn apply(&self, options: &mut Options) -> Result<UdpPlan, String> {
        let (mut plan, mut strategy) = (UdpPlan::default(), None);
        for (name, value) in &self.parameters {
            if name == "fc" {
                strategy = Some(value);
            } else {
                set(name, value, &mut plan, options)
                    .map_err(|cause| format!("{name}={value}: {cause}"))?;
            }
        }
        if let Some(value) = strategy {
            set_flow_control(value, options).map_err(|cause| format!("fc={value}: {cause}"))?;
        }
        let get_number = |name| self.get_value(name).and_then(|value| value.parse::<i32>().ok());
        plan.has_start_position = get_number("term-offset").is_some_and(|offset| offset != 0)
            || get_number("term-id").is_some_and(|id| Some(id) != get_number("init-term-id"));
        match (&plan.endpoint, &plan.control, plan.mode) {
            (None, None, Mode::Endpoint) if self.get_value("tags").is_some() => {
                return Err(
                    "finding a channel by its tags is not supported; add endpoint or control"
                        .to_owned(),
                );
            }
            (_, None, Mode::Dynamic) => return Err("control-mode=dynamic needs control".to_owned()),
            (None, None, Mode::Endpoint) => {
                return Err("it needs endpoint, control or control-mode=manual".to_owned());
            }
            (None, Some(_), Mode::Endpoint) => plan.mode = Mode::Dynamic,
            _ => {}
        }
        Ok(plan)
    }

    pub(crate) fn without_stream_parameters(&self) -> Self {
        let mut changed = self.clone();
        changed.parameters.retain(|(name, _)| !STREAM_PARAMETERS.contains(&name.as_str()));
        changed
    }

    fn get_value(&self, name: &str) -> Option<&str> {
        self.parameters.iter().rfind(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    /// The same, with `port` in the address called `name` if that has port 0.
    pub(crate) fn with_port(&self, name: &str, port: u16) -> Self {
        let mut changed = self.clone();
        for (_, value) in changed.parameters.iter_mut().filter(|(known, _)| known == name) {
            *value = value
                .parse()
                .map_or(value.clone(), |place: HostPort| place.or_port(port).to_string());
        }
        changed
    }
}

impl fmt::Display for AeronUri {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs =
            Vec::from_iter(self.parameters.iter().map(|(name, value)| format!("{name}={value}")));
        write!(f, "aeron:udp?{}", pairs.join("|"))
    }
}

fn set(name: &str, value: &str, plan: &mut UdpPlan, options: &mut Options) -> Result<(), String> {
    let or_default = |default: usize| size(value).map(|len| if len == 0 { default } else { len });
    let lack = |feature: &str| Err(format!("it needs {feature}, which ndwire does not support"));
    match name {
        "endpoint" => plan.endpoint = Some(parse(value)?),
        "control" => plan.control = Some(parse(value)?),
        "control-mode" if value == "dynamic" => plan.mode = Mode::Dynamic,
        "control-mode" if value == "manual" => plan.mode = Mode::Manual,
        "control-mode" if value == "response" => return lack("response channels"),
        "control-mode" => {
            return Err("the modes that are supported are dynamic and manual".to_owned());
        }
        "interface" => options.interface = Some(parse(value)?),
        "ttl" => options.ttl = Some(parse(value)?),
        "mtu" => options.mtu = size(value)?,
        "term-length" => options.term_len = size(value)?,
        "session-id" if value.starts_with("tag:") => {
            return lack("references to a publication by its tag");
        }
        "session-id" => {
            plan.session = Some(SessionId(parse(value)?));
            options.session_id = plan.session;
        }
        "stream-id" => plan.stream = Some(StreamId(parse(value)?)),
        "init-term-id" => options.initial_term_id = Some(parse(value)?),
        "term-id" | "term-offset" => _ = parse::<i32>(value)?,
        "so-tos" => options.tos = Some(parse(value)?),
        "gtag" => options.group_tag = Some(parse(value)?),
        "reliable" => options.reliable = parse(value)?,
        "tether" => options.tether = parse(value)?,
        "linger" => options.linger = duration(value)?,
        "so-sndbuf" => options.send_buffer_len = or_default(options.send_buffer_len)?,
        "so-rcvbuf" => options.receive_buffer_len = or_default(options.receive_buffer_len)?,
        "rcv-wnd" => options.window_len = or_default(options.window_len)?,
        // These label or tune parts of Aeron's driver that ndwire lacks, or has in another form.
        "alias" | "tags" | "cc" | "response-endpoint" => {}
        "sparse" | "ssc" | "eos" | "group" | "rejoin" => _ = parse::<bool>(value)?,
        "pub-wnd" | "max-resend" => _ = size(value)?,
        "nak-delay"
        | "untethered-window-limit-timeout"
        | "untethered-linger-timeout"
        | "untethered-resting-timeout" => _ = duration(value)?,
        "ats" if !parse::<bool>(value)? => {}
        "ats" => return lack("Aeron Transport Security"),
        "response-correlation-id" => return lack("response channels"),
        "media-rcv-ts-offset" | "channel-rcv-ts-offset" | "channel-snd-ts-offset" => {
            return lack("timestamps that the transport writes into messages");
        }
        _ => return Err("Aeron 1.54 has no parameter of this name".to_owned()),
    }
    Ok(())
}

/// Reads `min`, `max` or `tagged`, followed by any of `,g:TAG/SIZE`, `,t:TIMEOUT` and `,rrwm:N`.
fn set_flow_control(value: &str, options: &mut Options) -> Result<(), String> {
    let mut parts = value.split(',');
    let (strategy, mut tag) = (parts.next(), options.group_tag);
    for part in parts {
        match part.split_once(':') {
            Some(("t", timeout)) => options.peer_timeout = duration(timeout)?.max(MIN_PEER_TIMEOUT),
            // It bounds a repair, which the congestion window does here.
            Some(("rrwm", multiple)) => _ = parse::<u32>(multiple)?,
            Some(("g", group)) => {
                let (named, size) = group.split_once('/').unwrap_or((group, ""));
                tag = if named.is_empty() { tag } else { Some(parse(named)?) };
                options.min_group_size = if size.is_empty() { 0 } else { parse(size)? };
            }
            _ => return Err(format!("{part:?} is none of g:TAG/SIZE, t:TIMEOUT and rrwm:N")),
        }
    }
    options.flow_control = match strategy {
        Some("min") => FlowControl::Min,
        Some("max") => FlowControl::Max,
        Some("tagged") => FlowControl::Tagged(tag.unwrap_or(DEFAULT_GROUP_TAG)),
        _ => return Err("the strategies are min, max and tagged".to_owned()),
    };
    Ok(())
}

fn parse<T: FromStr<Err: ToString>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|error: T::Err| error.to_string())
}

/// A whole number times the factor of its suffix.
fn scaled(text: &str, factors: &[(&str, u64)]) -> Result<u64, String> {
    let (digits, suffix) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    let factor = factors.iter().find(|(known, _)| known.eq_ignore_ascii_case(suffix));
    let (_, factor) = factor.ok_or_else(|| format!("{suffix:?} is not a unit here"))?;
    parse::<u64>(digits)?.checked_mul(*factor).ok_or_else(|| "it is too large".to_owned())
}

fn size(text: &str) -> Result<usize, String> {
    scaled(text, &[("", 1), ("k", 1 << 10), ("m", 1 << 20), ("g", 1 << 30)]).map(|len| len as usize)
}

fn duration(text: &str) -> Result<Duration, String> {
    scaled(text, &[("", 1), ("ns", 1), ("us", 1000), ("ms", 1_000_000), ("s", 1_000_000_000)])
        .map(Duration::from_nanos)
}
