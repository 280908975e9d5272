//! Any text as a channel, an address or a number. What parses must read back from its own text.
#![no_main]

use std::fmt::Display;
use std::str::FromStr;

use ndwire_params::Scalar;
use ndwire_transport::{Channel, HostPort};

fn reads_back<T: FromStr + Display>(text: &str) {
    let Ok(shown) = text.parse::<T>().map(|it| it.to_string()) else { return };
    assert_eq!(shown.parse::<T>().ok().map(|it| it.to_string()), Some(shown));
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    reads_back::<Channel>(text);
    reads_back::<Channel>(&format!("aeron:udp?{text}"));
    reads_back::<HostPort>(text);
    reads_back::<Scalar>(text);
});
