//! Remembers which send counters have been seen.

const WORDS: usize = 128;
/// A datagram that this many have overtaken is dropped, and then repaired like any lost one.
const SPAN: u64 = (WORDS as u64 - 1) * 64;

/// A ring of bits that moves a word at a time.
pub(super) struct ReplayWindow {
    newest: u64,
    words: [u64; WORDS],
}

impl ReplayWindow {
    pub fn new() -> Self {
        Self { newest: 0, words: [0; WORDS] }
    }

    #[inline]
    pub fn is_fresh(&self, counter: u64) -> bool {
        counter > self.newest
            || (self.newest - counter < SPAN
                && self.words[slot(counter / 64)] & (1 << (counter % 64)) == 0)
    }

    /// Only for a datagram that has proved genuine, or a forged one could move the window.
    #[inline]
    pub fn mark(&mut self, counter: u64) {
        for word in (self.newest / 64 + 1..counter / 64 + 1).take(WORDS) {
            self.words[slot(word)] = 0;
        }
        self.newest = self.newest.max(counter);
        self.words[slot(counter / 64)] |= 1 << (counter % 64);
    }
}

#[inline]
fn slot(word: u64) -> usize {
    word as usize % WORDS
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn a_counter_is_fresh_once_and_only_within_the_span() {
        let (mut window, mut seen) = (ReplayWindow::new(), HashSet::new());
        let (mut rng, mut newest) = (fastrand::Rng::with_seed(1), 0u64);
        for _ in 0..300_000 {
            let reach = [2, 70, SPAN + 200, SPAN * 3][rng.usize(..4)];
            let counter = match rng.u16(..1000) {
                0 => newest + rng.u64(..reach),
                1..200 => newest + rng.u64(..3),
                _ => newest.saturating_sub(rng.u64(..reach)),
            };
            let is_fresh = counter + SPAN > newest && seen.insert(counter);
            assert_eq!(window.is_fresh(counter), is_fresh, "{counter} after {newest}");
            if is_fresh {
                window.mark(counter);
                newest = newest.max(counter);
            }
        }
    }
}
