//! Writing a message in place, on several threads.

use std::io;

use ndwire_frame::{DType, Encoder, Source};

use super::Cargo;
use crate::executor::Copies;
use crate::{Executor, Values};

/// The last array of a request that is [packed](pack): whether all its values are finite.
///
/// The sender has each in the cache as it copies it, where the node would take a pass over memory.
/// A false claim gains nothing that `set` does not allow.
pub(crate) const VERDICT: Cargo<'static> =
    Cargo::Values(Values { dtype: DType::Bool, bytes: &[0] }, [1]);

/// Writes all of `frame` but the elements of its `arrays`, and lends the place of each to `fill`.
pub(crate) fn write_head<'a, A: Source>(
    frame: &Encoder<'_>,
    arrays: &'a [A],
    mut room: &'a mut [u8],
    mut fill: impl FnMut(&'a A, &'a mut [u8]),
) {
    let written = frame.write_around(&mut room, |room, index| {
        let Some(array) = arrays.get(index) else { return Ok(()) };
        let len = array.shape().iter().product::<usize>() * array.dtype().size();
        fill(array, room.split_off_mut(..len).ok_or(io::ErrorKind::WriteZero)?);
        Ok(())
    });
    written.expect("the room is as long as the frame");
}

/// Fills `room` with `frame`, which is that of `arrays` and then the [`VERDICT`].
pub(crate) fn pack(frame: &Encoder<'_>, arrays: &[Cargo<'_>], room: &mut [u8]) -> io::Result<()> {
    let (mut copies, mut strided) = (Copies::default(), Vec::new());
    write_head(frame, arrays, room, |array, mut place| match (array.packed(), array) {
        (Some(bytes), _) if bytes.len() == place.len() => {
            copies.add_values(array.dtype(), bytes, &mut place);
        }
        (_, Cargo::Some(whole, ranges, _)) => {
            let whole = whole.values();
            let picked = ranges.iter().map(|range| whole.slice(range.clone()).bytes);
            picked.for_each(|bytes| copies.add_values(whole.dtype, bytes, &mut place));
        }
        _ => strided.push((array, place)),
    });
    let is_finite = copies.make_and_scan(Executor::copier()) && strided.is_empty();
    for (array, mut place) in strided {
        array.write_elements(&mut place)?;
        if !place.is_empty() {
            return Err(io::Error::other("an array has fewer elements than its shape"));
        }
    }
    room[room.len() - 1] = is_finite.into();
    Ok(())
}
