//! Any bytes as a frame. One that decodes must encode to the same arrays.
#![no_main]

use ndwire_frame::{AlignedBytes, Encoder, Frame, Part, with_element};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let bytes = AlignedBytes::from(bytes);
    let Ok(frame) = Frame::decode(&bytes) else { return };
    let arrays = Vec::from_iter(frame.arrays());
    for array in &arrays {
        let len = with_element!(array.dtype(), T => array.view::<T>().map(|view| view.len()));
        assert!(len.is_err() || len == Ok(array.bytes().len() / array.dtype().size()));
    }
    let parts = Vec::from_iter(arrays.iter().map(Part::from));
    let encoder = Encoder::new(&parts).and_then(|it| it.with_meta(frame.meta())).unwrap();
    let again = encoder.sent_at(frame.sent_at()).to_bytes();
    let again = Frame::decode(&again).unwrap();
    assert!(again.arrays().eq(arrays) && again.meta() == frame.meta());
});
