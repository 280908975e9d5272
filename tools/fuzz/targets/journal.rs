//! A journal that is cut short or overwritten anywhere.
#![no_main]

use ndwire_params::fuzzing::{self, Written};

/// The records, the length to cut to, and bytes to write at offsets.
type Case<'a> = (Vec<Written<'a>>, Option<u16>, Vec<(u16, &'a [u8])>);

libfuzzer_sys::fuzz_target!(|input: Case<'_>| {
    fuzzing::journal(&input.0, input.1, &input.2);
});
