//! Picking one of the host's network interfaces.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use crate::OpenError;

/// A local interface, as its address, as a subnet that it lies in, or by its name: `10.0.0.5`,
/// `10.0.0.0/24`, `[fd00::5]`, `{eth0}`. A port may follow the address or the name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interface {
    address: SocketAddr,
    prefix_len: u32,
    /// If it has a name, only the port of `address` counts.
    name: Option<DeviceName>,
}

/// Padded with zeros.
type DeviceName = [u8; libc::IFNAMSIZ];

fn pad_name(name: &str) -> Option<DeviceName> {
    let mut padded = [0; libc::IFNAMSIZ];
    padded.get_mut(..name.len()).filter(|_| !name.is_empty())?.copy_from_slice(name.as_bytes());
    Some(padded)
}

/// IPv4 is mapped into IPv6, which puts this many bits in front.
const MAPPED_BITS: u32 = 96;

fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(v4) => v4.to_ipv6_mapped().to_bits(),
        IpAddr::V6(v6) => v6.to_bits(),
    }
}

impl Interface {
    /// Its address, with the port that was asked for, and its index. For one that is named,
    /// `is_ipv6` picks the family.
    pub(crate) fn find(self, is_ipv6: bool) -> Result<(SocketAddr, u32), OpenError> {
        if self.name.is_none() && self.address.ip().is_unspecified() {
            return Ok((self.address, 0));
        }
        let wanted = self.address.ip();
        let matches = |interface: &if_addrs::Interface| match (self.name, interface.ip()) {
            (Some(_), ip) => pad_name(&interface.name) == self.name && ip.is_ipv6() == is_ipv6,
            (None, ip) => {
                ip.is_ipv4() == wanted.is_ipv4()
                    && (bits(ip) ^ bits(wanted)).leading_zeros() >= self.prefix_len
            }
        };
        let found = if_addrs::get_if_addrs()?.into_iter().find(matches);
        let found = found.ok_or_else(|| OpenError::Address {
            text: self.name.map_or(wanted.to_string(), |name| {
                String::from_utf8_lossy(&name).trim_end_matches('\0').to_owned()
            }),
            reason: "no interface of this host matches it",
        })?;
        Ok((SocketAddr::new(found.ip(), self.address.port()), found.index.unwrap_or(0)))
    }
}

impl FromStr for Interface {
    type Err = OpenError;

    fn from_str(text: &str) -> Result<Self, OpenError> {
        let parse = || {
            if let Some((name, rest)) = text.strip_prefix('{').and_then(|it| it.split_once('}')) {
                let port =
                    if rest.is_empty() { 0 } else { rest.strip_prefix(':')?.parse().ok()? };
                let address = SocketAddr::from(([0; 4], port));
                return Some(Self { address, prefix_len: 0, name: Some(pad_name(name)?) });
            }
            let (place, prefix) =
                text.split_once('/').map_or((text, None), |(place, prefix)| (place, Some(prefix)));
            let place = place.replace("localhost", "127.0.0.1");
            let bare = || Some(SocketAddr::new(place.trim_matches(['[', ']']).parse().ok()?, 0));
            let address = place.parse().ok().or_else(bare)?;
            let ahead = if address.is_ipv4() { MAPPED_BITS } else { 0 };
            let prefix_len = prefix
                .map_or(Some(u128::BITS), |it| Some(u32::from(it.parse::<u8>().ok()?) + ahead))?;
            (prefix_len <= u128::BITS).then_some(Self { address, prefix_len, name: None })
        };
        parse().ok_or(OpenError::Address {
            text: text.to_owned(),
            reason: "an interface must be an IP address, one with /PREFIX, or {DEVICE}; a host name is not supported",
        })
    }
}
