//! The ports that this thread has lately sent on.
//!
//! A thread that sends a request on one port and waits for the reply on another still owes the
//! first its held-back burst, its probe and its repairs. Doing those here saves a hand-over.

use std::cell::Cell;
use std::sync::{Arc, Weak};

use ndwire_protocol::Time;

use super::driver::{Driver, Turn};

const CAPACITY: usize = 8;

thread_local! {
    static COMPANIONS: Cell<Vec<Weak<Driver>>> = const { Cell::new(Vec::new()) };
}

/// The list is taken out for the call, because a turn can end in the user's code.
#[inline]
fn with_list(work: impl FnOnce(&mut Vec<Weak<Driver>>)) {
    // A thread that is ending has no list, and the background threads stand in for it.
    let _ = COMPANIONS.try_with(|cell| {
        let mut list = cell.take();
        work(&mut list);
        cell.set(list);
    });
}

#[inline]
pub(super) fn remember(driver: &Arc<Driver>) {
    with_list(|list| {
        if !list.iter().any(|known| known.as_ptr() == Arc::as_ptr(driver)) {
            list.retain(|known| known.strong_count() > 0);
            list.truncate(CAPACITY - 1);
            list.insert(0, Arc::downgrade(driver));
        }
    });
}

/// Takes a turn at each that is due, but for `own`.
#[inline]
pub(super) fn tend(own: &Arc<Driver>, now: Time) {
    with_list(|list| {
        let others = list.iter().filter(|known| known.as_ptr() != Arc::as_ptr(own));
        for driver in others.filter_map(Weak::upgrade).filter(|it| it.needs_tending(now)) {
            driver.try_turn(Turn::Tend, now);
        }
    });
}
