//! Frames through the public interface: round trips, and bytes that are not frames.

use std::assert_matches;
use std::time::{Duration, UNIX_EPOCH};

use ndwire_frame::ndarray::{Array2, Array3, ArrayD, Axis, Slice, arr0, array, s};
use ndwire_frame::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn encode(parts: &[Part<'_>]) -> AlignedBytes {
    Encoder::new(parts).unwrap().to_bytes()
}

fn assert_round_trip<T: Element>(view: &ndarray::ArrayViewD<'_, T>) {
    let bytes = encode(&[Part::new("", view)]);
    assert_eq!(&Frame::decode(&bytes).unwrap().single().unwrap().view::<T>().unwrap(), view);
}

/// One f32 array named "w" of shape [2, 3]: its entry is at byte 32 and its shape at byte 40.
fn sample() -> AlignedBytes {
    encode(&[Part::new("w", &Array2::<f32>::ones((2, 3)))])
}

fn error_after(offset: usize, patch: &[u8]) -> DecodeError {
    let mut bytes = sample();
    bytes[offset..][..patch.len()].copy_from_slice(patch);
    Frame::decode(&bytes).unwrap_err()
}

#[test]
fn every_type_comes_back_exactly() {
    for &dtype in DType::ALL {
        let values: Vec<u8> = (0..6 * dtype.size()).map(|index| (index % 3 % 2) as u8).collect();
        let array = Array::new("x", dtype, &[2, 3], &values).unwrap();
        let bytes = encode(&[Part::from(&array)]);
        let decoded = Frame::decode(&bytes).unwrap().single().unwrap();
        assert_eq!(decoded, array);
        with_element!(dtype, T => assert_round_trip(&decoded.view::<T>().unwrap().t()));
        assert_eq!(dtype.name().parse(), Ok(dtype));
        assert_eq!(dtype.numpy_name().parse(), Ok(dtype));
    }
}

#[test]
fn the_layout_is_the_documented_one() {
    let values = array![7u16, 8];
    let parts = [Part::new("ab", &values)];
    let encoder = Encoder::new(&parts).unwrap().with_meta(b"{}").unwrap();
    let bytes = encoder.sent_at(UNIX_EPOCH + Duration::from_nanos(5)).to_bytes();
    let expected: &[&[u8]] = &[
        b"\x89NDW\x01\0\0\0\x01\0\0\0\x02\0\0\0",
        &5u64.to_le_bytes(),
        &24u64.to_le_bytes(),
        b"\x07\x01\0\0\x02\0\0\0",
        &2u64.to_le_bytes(),
        b"ab\0\0\0\0\0\0",
        b"{}\0\0\0\0\0\0",
        b"\x07\0\x08\0",
    ];
    assert_eq!(bytes[..], expected.concat());
}

#[test]
fn views_point_into_the_frame_at_aligned_offsets() {
    let (flags, weights) = (array![true, false, true], array![[1.5f64, 2.5]]);
    let bytes = encode(&[Part::new("flags", &flags), Part::new("weights", &weights)]);
    let frame = Frame::decode(&bytes).unwrap();
    let flags_at = frame.get("flags").unwrap().view::<bool>().unwrap().as_ptr().addr();
    let weights_at = frame.get("weights").unwrap().view::<f64>().unwrap().as_ptr().addr();
    let start = bytes.as_ptr().addr();
    assert_eq!([flags_at - start, weights_at - start], [128, 192]);
}

#[test]
fn metadata_time_and_addresses_travel() {
    let rows = array![[1i32, 2], [3, 4]];
    let along = Address::Along { axes: Axes::new(&[-1, 0]).unwrap(), index: 9 };
    let ids = Address::Rows(&[5, u64::MAX]);
    let parts = [Part::new("a", &rows).at(along), Part::new("b", &rows).at(ids)];
    let time = UNIX_EPOCH + Duration::new(1_800_000_000, 123);
    let bytes = Encoder::new(&parts).unwrap().with_meta(b"note").unwrap().sent_at(time).to_bytes();
    let frame = Frame::decode(&bytes).unwrap();
    assert_eq!((frame.meta(), frame.sent_at()), (&b"note"[..], time));
    assert_eq!(frame.arrays().map(|array| array.address()).collect::<Vec<_>>(), [along, ids]);
}

#[test]
fn ranks_0_and_32_empty_arrays_and_empty_frames_work() {
    assert_round_trip(&arr0(4i8).into_dyn().view());
    assert_round_trip(&ArrayD::from_elem(vec![1; 32], 1u64).view());
    assert_round_trip(&ArrayD::<f32>::zeros(vec![3, 0, 2]).t());
    assert_eq!(Frame::decode(&encode(&[])).unwrap().arrays().len(), 0);
}

#[test]
fn large_strided_arrays_cross_the_scratch_buffer_intact() {
    let matrix = Array2::from_shape_fn((301, 9001), |(row, column)| (row * 9001 + column) as u32);
    assert_round_trip(&matrix.t().into_dyn());
    assert_round_trip(&matrix.slice(s![..;-1, 1..]).into_dyn());
    assert_round_trip(&matrix.slice(s![.., ..;-2]).into_dyn());
    assert_round_trip(&matrix.slice(s![.., 5..8]).into_dyn());
    assert_round_trip(&matrix.row(3).broadcast((4, 9001)).unwrap().into_dyn());
    assert_round_trip(&matrix.slice(s![..;-1, ..;-1]).into_dyn());
    assert_round_trip(&matrix.slice(s![.., ..1]).broadcast((301, 100)).unwrap().into_dyn());
    assert_round_trip(&matrix.slice(s![..3, ..]).t().into_dyn());
    assert_round_trip(&matrix.slice(s![0, 1..]).to_shape((3000, 3)).unwrap().t().into_dyn());
}

/// Every order and direction of the axes, of an array without gaps and of one that is cropped.
fn assert_all_layouts<T: Element>(shape: [usize; 3], element: fn(u64) -> T) {
    let scattered = |index: usize| (index as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 48;
    let values = (0..shape.iter().product()).map(|index| element(scattered(index))).collect();
    let array = Array3::from_shape_vec(shape, values).unwrap();
    for view in [array.view(), array.slice(s![.., 1.., ..]), array.slice(s![..;2, .., 1..])] {
        for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
            for reversed in 0..8 {
                let mut view = view.permuted_axes(order).into_dyn();
                (0..3)
                    .filter(|it| reversed >> it & 1 == 1)
                    .for_each(|it| view.invert_axis(Axis(it)));
                assert_round_trip(&view);
            }
        }
    }
}

#[test]
fn images_and_volumes_come_back_in_every_layout() {
    for shape in [[37, 41, 2], [3, 70, 150], [90, 131, 3], [19, 50, 4], [9, 6, 300], [35, 33, 37]] {
        assert_all_layouts(shape, |it| it as u8);
        assert_all_layouts(shape, |it| it as u16);
        assert_all_layouts(shape, |it| it as f32);
        assert_all_layouts(shape, |it| Complex64::new(it as f64, 1.0));
    }
}

#[test]
fn arrays_that_make_no_frame_are_refused() {
    let one = array![1u8];
    let error = |parts: &[Part<'_>]| Encoder::new(parts).err().unwrap();
    let part = Part::new("a", &one);
    assert_eq!(error(&[part, part]), EncodeError::RepeatedName("a".into()));
    assert_eq!(error(&[part; 40]), EncodeError::RepeatedName("a".into()));
    assert_eq!(error(&[Part::new(&"n".repeat(65_536), &one)]), EncodeError::NameTooLong(65_536));
    assert_eq!(
        error(&[Part::new("", &ArrayD::<u8>::zeros(vec![1; 33]))]),
        ArrayError::TooManyAxes { rank: 33, limit: 32 }.into()
    );
    assert_eq!(
        error(&[part.at(Address::Rows(&[1, 2]))]),
        ArrayError::WrongRowCount { rows: 2, shape: vec![1] }.into()
    );
}

#[test]
fn the_limit_on_axes_can_be_raised_to_255_and_lowered() {
    let shape = [1; 256];
    let array = |rank| Array::new_with("", DType::U8, &shape[..rank], &[7], Limits::WIDEST);
    assert_eq!(array(256), Err(ArrayError::TooManyAxes { rank: 256, limit: 255 }));
    for rank in [2, 33, 255] {
        let array = array(rank.into()).unwrap();
        let parts = [Part::from(&array)];
        let [enough, less] =
            [rank, rank - 1].map(|max_rank| Limits { max_rank, ..Limits::DEFAULT });
        let bytes = Encoder::new_with(&parts, enough).unwrap().to_bytes();
        assert_eq!(Frame::decode_with(&bytes, enough).unwrap().single().unwrap(), array);
        let refusal = ArrayError::TooManyAxes { rank: rank.into(), limit: rank - 1 };
        assert_eq!(Frame::decode_with(&bytes, less).unwrap_err(), refusal.clone().into());
        assert_eq!(Encoder::new_with(&parts, less).err(), Some(refusal.into()));
        assert_eq!(Frame::decode(&bytes).is_ok(), rank <= 32);
    }
}

#[test]
fn the_limit_on_arrays_can_be_raised_and_lowered() {
    let empty = Array::new("", DType::U8, &[0], &[]).unwrap();
    for count in [2, MAX_ARRAYS as u32 + 1] {
        let names = Vec::from_iter((0..count).map(|it| it.to_string()));
        let parts = Vec::from_iter(names.iter().map(|name| Part::new(name, &empty)));
        let [enough, less] =
            [count, count - 1].map(|max_arrays| Limits { max_arrays, ..Limits::DEFAULT });
        let bytes = Encoder::new_with(&parts, enough).unwrap().to_bytes();
        assert_eq!(Frame::decode_with(&bytes, enough).unwrap().arrays().count(), parts.len());
        let limit = count - 1;
        assert_eq!(
            Frame::decode_with(&bytes, less).unwrap_err(),
            DecodeError::TooManyArrays { count, limit }
        );
        assert_eq!(
            Encoder::new_with(&parts, less).err(),
            Some(EncodeError::TooManyArrays { count: parts.len(), limit })
        );
    }
    let mut boastful = sample();
    boastful[8..12].fill(255);
    assert_matches!(
        Frame::decode_with(&boastful, Limits::WIDEST),
        Err(DecodeError::Truncated { .. })
    );
}

#[test]
fn each_bad_header_has_its_own_error() {
    assert_eq!(error_after(0, b"X"), DecodeError::NotAFrame);
    assert_eq!(error_after(4, &[2]), DecodeError::UnknownVersion(2));
    assert_eq!(error_after(6, &[1]), DecodeError::UnknownFlags(1));
    assert_eq!(
        error_after(8, &[255; 4]),
        DecodeError::TooManyArrays { count: u32::MAX, limit: 1 << 20 }
    );
    assert_eq!(error_after(32, &[99]), DecodeError::UnknownDType(99));
    assert_eq!(error_after(34, &[3]), DecodeError::UnknownAddress(3));
    assert_eq!(error_after(40, &[1]), DecodeError::SpareBytes(12));
    assert_eq!(error_after(56, &[255]), DecodeError::InvalidName);
    assert_matches!(error_after(24, &[255; 8]), DecodeError::Truncated { .. });
    assert_matches!(error_after(45, &[1]), DecodeError::Truncated { what: "an array", .. });
    assert_matches!(error_after(40, &[255; 8]), DecodeError::Array(ArrayError::Overflow { .. }));
}

#[test]
fn every_truncation_is_an_error() {
    let bytes = sample();
    for len in 0..bytes.len() {
        assert_matches!(Frame::decode(&bytes[..len]), Err(DecodeError::Truncated { .. }));
    }
}

#[test]
fn a_misaligned_frame_a_wrong_type_and_a_bad_bool_are_errors() {
    let shifted = AlignedBytes::from(&[&[0], &sample()[..]].concat()[..]);
    assert_eq!(Frame::decode(&shifted[1..]).unwrap_err(), DecodeError::Misaligned);
    let array = Array::new("", DType::Bool, &[1], &[2]).unwrap();
    assert_eq!(array.view::<bool>().unwrap_err(), ArrayError::InvalidBool);
    assert_eq!(array.view::<u8>().unwrap_err().to_string(), "the array holds bool, not u8");
}

#[test]
fn axes_count_from_either_end() {
    let axes = Axes::new(&[-1, 0]).unwrap();
    assert_eq!(axes.resolve(3), Ok(vec![true, false, true]));
    let too_far = Axes::new(&[-3]).unwrap().resolve(2);
    assert_eq!(too_far, Err(ArrayError::NoSuchAxis { axis: -3, rank: 2 }));
    assert_eq!(Axes::new(&[]), Err(ArrayError::NoAxes));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_strides_come_back_in_row_major_order(
        axes in prop::collection::vec((0usize..7, prop::sample::select(&[1, 1, 2, -1, -3][..])), 1..5),
        swap in (0usize..4, 0usize..4),
    ) {
        let shape: Vec<usize> = axes.iter().map(|axis| axis.0).collect();
        let values = (0..shape.iter().product::<usize>() as i16).collect();
        let array = ArrayD::from_shape_vec(shape, values).unwrap();
        let mut view = array.view();
        for (index, &(_, step)) in axes.iter().enumerate() {
            view.slice_axis_inplace(Axis(index), Slice::new(0, None, step));
        }
        view.swap_axes(swap.0 % axes.len(), swap.1 % axes.len());
        assert_round_trip(&view);
    }

    #[test]
    fn a_damaged_frame_is_refused_or_stays_consistent(
        damage in prop::collection::vec((0usize..128, any::<u8>()), 1..4),
    ) {
        let rows = array![[1u8], [2]];
        let mut bytes =
            encode(&[Part::new("a", &rows).at(Address::Rows(&[1, 2])), Part::new("b", &rows)]);
        damage.into_iter().for_each(|(offset, byte)| bytes[offset] = byte);
        if let Ok(frame) = Frame::decode(&bytes) {
            prop_assert_eq!(frame.arrays().count(), frame.arrays().len());
            for array in frame.arrays() {
                prop_assert_eq!(array.dtype().byte_len(array.shape()), Ok(array.bytes().len()));
            }
        }
    }
}
