//! A second copy of a model's values, written while a step has them in the cache.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use ndwire_transport::Loan;

use super::{Holder, Stretch};
use crate::Executor;
use crate::executor::{Copies, LEAST_UNCACHED_LEN};

/// Holders with one stamp have the same values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stamp(u64);

impl Stamp {
    pub fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// A message with a place for the values of each holder. Steps fill what they can on their way,
/// and [`complete`](Self::complete) fills the rest, so it is right whatever the rule does.
pub(crate) struct Mirror {
    message: Loan,
    /// They ascend. Each has the stamp of what was written there.
    places: Vec<(Range<usize>, Option<Stamp>)>,
}

/// One holder's place in a [`Mirror`].
pub(crate) struct Reflection<'a> {
    place: Mutex<(&'a mut [u8], &'a mut Option<Stamp>)>,
    is_uncached: bool,
}

impl Mirror {
    pub fn new(message: Loan, places: impl Iterator<Item = Range<usize>>) -> Self {
        Self { message, places: places.map(|place| (place, None)).collect() }
    }

    /// One for each holder.
    pub fn reflections(&mut self) -> impl Iterator<Item = Reflection<'_>> {
        let is_uncached = self.message.len() >= LEAST_UNCACHED_LEN;
        self.places().map(move |place| Reflection { place: Mutex::new(place), is_uncached })
    }

    /// The message, with the values that `holders` have now.
    pub fn complete(mut self, holders: &[Holder], executor: &Executor) -> Loan {
        let mut copies = Copies::default();
        for (holder, (mut place, stamp)) in holders.iter().zip(self.places()) {
            if *stamp != Some(holder.stamp) {
                holder.values.iter().for_each(|block| copies.add(block, &mut place));
            }
        }
        copies.make(executor);
        self.message
    }

    fn places(&mut self) -> impl Iterator<Item = (&mut [u8], &mut Option<Stamp>)> {
        let (mut rest, mut done) = (self.message.bytes_mut().expect("it is not sent yet"), 0);
        self.places.iter_mut().map(move |(place, stamp)| {
            let front = rest.split_off_mut(..place.end - done).expect("they lie in the message");
            let start = place.start - std::mem::replace(&mut done, place.end);
            (&mut front[start..], stamp)
        })
    }
}

/// A [`Reflection`], whatever it borrows.
pub(crate) trait Reflect: Sync {
    /// Changes all of `holder`, and keeps a copy of the outcome.
    fn modify(&self, holder: &mut Holder, change: &(dyn Fn(Stretch<'_>) + Sync));
}

impl Reflect for Reflection<'_> {
    fn modify(&self, holder: &mut Holder, change: &(dyn Fn(Stretch<'_>) + Sync)) {
        let (place, stamp) = &mut *self.place.lock().expect("a panic ends the step");
        **stamp = None;
        let is_copied = holder.modify_and_copy(place, self.is_uncached, change);
        **stamp = is_copied.then_some(holder.stamp);
    }
}
