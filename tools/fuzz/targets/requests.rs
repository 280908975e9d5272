//! Any requests, from a few clients, to a node that has models of each kind.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| ndwire_params::fuzzing::requests(bytes));
