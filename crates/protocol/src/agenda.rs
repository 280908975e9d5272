//! Lets a turn's work grow with the streams that are busy, and not with those that are open.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use crate::Time;

/// Looking at this many takes less than setting their alarms would.
const MOST_KEPT_AWAKE: usize = 8;

/// A map of state machines, each of which is awake or rests. One wakes when it is borrowed for a
/// change, and by the time that it has named.
pub struct Agenda<K, V> {
    entries: BTreeMap<K, Entry<V>>,
    awake: Vec<K>,
    /// Only the one that an entry names counts.
    alarms: BinaryHeap<Reverse<(Time, K)>>,
}

struct Entry<V> {
    value: V,
    is_awake: bool,
    /// It is not put off, since waking early costs less than an alarm for each message would.
    alarm: Time,
}

/// What becomes of an entry of an [`Agenda`] after its turn.
pub enum Fate {
    /// It has nothing to do before this time, unless it is changed.
    IdleUntil(Time),
    /// It is removed.
    Over,
}

impl Fate {
    /// It needs the next turn too.
    pub const BUSY: Self = Self::IdleUntil(Time::ZERO);
}

impl<K: Ord, V> Default for Agenda<K, V> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), awake: Vec::new(), alarms: BinaryHeap::new() }
    }
}

impl<V> Entry<V> {
    #[inline]
    fn wake<K>(&mut self, key: K, awake: &mut Vec<K>) -> &mut V {
        if !std::mem::replace(&mut self.is_awake, true) {
            awake.push(key);
        }
        &mut self.value
    }
}

impl<K: Copy + Ord, V> Agenda<K, V> {
    /// How many entries it has.
    #[inline]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether it has none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Adds or replaces an entry, which is awake.
    pub fn insert(&mut self, key: K, value: V) {
        self.remove(key);
        self.entries.insert(key, Entry { value, is_awake: true, alarm: Time::NEVER });
        self.awake.push(key);
    }

    /// Takes an entry out.
    pub fn remove(&mut self, key: K) -> Option<V> {
        let entry = self.entries.remove(&key)?;
        self.awake.retain(|&it| it != key);
        Some(entry.value)
    }

    /// Looks at an entry.
    pub fn get(&self, key: K) -> Option<&V> {
        self.entries.get(&key).map(|entry| &entry.value)
    }

    /// Wakes an entry, and lends it.
    #[inline]
    pub fn wake(&mut self, key: K) -> Option<&mut V> {
        self.entries.get_mut(&key).map(|entry| entry.wake(key, &mut self.awake))
    }

    /// Lends every entry, and wakes those for which `visit` returns true.
    #[inline]
    pub fn wake_if(&mut self, mut visit: impl FnMut(K, &mut V) -> bool) {
        for (&key, entry) in &mut self.entries {
            if visit(key, &mut entry.value) {
                entry.wake(key, &mut self.awake);
            }
        }
    }

    /// All entries, by key.
    pub fn iter(&self) -> impl Iterator<Item = (K, &V)> {
        self.entries.iter().map(|(&key, entry)| (key, &entry.value))
    }

    /// Those that are awake.
    #[inline]
    pub fn awake(&self) -> impl Iterator<Item = (K, &V)> {
        self.awake.iter().map(|key| (*key, &self.entries[key].value))
    }

    /// Whether any is not.
    #[inline]
    pub fn has_resting(&self) -> bool {
        self.awake.len() < self.len()
    }

    /// None of the others wakes by itself before this time.
    #[inline]
    pub fn next_alarm(&self) -> Time {
        self.alarms.peek().map_or(Time::NEVER, |alarm| alarm.0.0)
    }

    /// Lends each entry that is awake or due.
    #[inline]
    pub fn for_each_due(&mut self, now: Time, mut visit: impl FnMut(&mut V)) {
        self.ring_alarms(now);
        for key in &self.awake {
            self.entries.get_mut(key).into_iter().for_each(|entry| visit(&mut entry.value));
        }
    }

    /// Gives each entry that is awake or due a turn. `work` is also told whether entries may rest,
    /// and need not work out until when if they may not.
    #[inline]
    pub fn take_turns(&mut self, now: Time, mut work: impl FnMut(K, &mut V, bool) -> Fate) {
        self.ring_alarms(now);
        let Self { entries, awake, alarms } = self;
        let may_rest = entries.len() > MOST_KEPT_AWAKE;
        awake.retain(|&key| {
            let entry = entries.get_mut(&key).expect("a key is removed with its entry");
            match work(key, &mut entry.value, may_rest) {
                Fate::IdleUntil(time) if time <= now || !may_rest => return true,
                Fate::IdleUntil(time) if time >= entry.alarm => entry.is_awake = false,
                Fate::IdleUntil(time) => {
                    (entry.is_awake, entry.alarm) = (false, time);
                    alarms.push(Reverse((time, key)));
                }
                Fate::Over => drop(entries.remove(&key)),
            }
            false
        });
    }

    #[inline]
    fn ring_alarms(&mut self, now: Time) {
        if self.next_alarm() <= now {
            self.ring_due_alarms(now);
        }
    }

    /// It also drops the alarms at the top that no longer count, so that nobody wakes for them.
    #[inline(never)]
    fn ring_due_alarms(&mut self, now: Time) {
        while let Some(&Reverse((time, key))) = self.alarms.peek() {
            match self.entries.get_mut(&key).filter(|entry| entry.alarm == time) {
                Some(_) if time > now => break,
                Some(entry) => {
                    entry.alarm = Time::NEVER;
                    entry.wake(key, &mut self.awake);
                }
                None => {}
            }
            self.alarms.pop();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each value is when its entry is due. Returns the keys that had a turn.
    fn turn(agenda: &mut Agenda<u64, u64>, now: u64) -> Vec<u64> {
        let mut keys = Vec::new();
        agenda.take_turns(Time(now), |key, &mut due, _| {
            keys.push(key);
            if due <= now { Fate::Over } else { Fate::IdleUntil(Time(due)) }
        });
        keys
    }

    #[test]
    fn among_many_only_those_that_were_changed_or_are_due_get_a_turn() {
        let mut agenda = Agenda::default();
        (0..20).for_each(|key| agenda.insert(key, 100 + key));
        assert_eq!(turn(&mut agenda, 0).len(), 20);
        assert_eq!((turn(&mut agenda, 99), agenda.next_alarm()), (vec![], Time(100)));

        *agenda.wake(1).unwrap() = 500;
        agenda.wake_if(|key, _| key == 7);
        agenda.remove(2);
        assert_eq!(turn(&mut agenda, 99), [1, 7]);
        assert_eq!((turn(&mut agenda, 100), agenda.next_alarm()), (vec![0], Time(101)));
        assert_eq!(turn(&mut agenda, 107), [1, 3, 4, 5, 6, 7]);
        assert_eq!(turn(&mut agenda, 499).len(), 12);
        assert_eq!((turn(&mut agenda, 500), agenda.len()), (vec![1], 0));
    }

    #[test]
    fn a_few_never_rest() {
        let mut agenda = Agenda::default();
        (0..2).for_each(|key| agenda.insert(key, 100));
        assert_eq!([turn(&mut agenda, 0), turn(&mut agenda, 1)], [[0, 1]; 2]);
    }
}
