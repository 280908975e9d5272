//! Two gates whose datagrams are dropped, repeated, altered, misaddressed and made up. Whatever
//! one opens, the other has sealed, and none is opened twice.
#![no_main]

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use arbitrary::Arbitrary;
use ndwire_protocol::Time;
use ndwire_protocol::seal::{Gate, GateConfig, Opened, Path, Secret};

#[derive(Arbitrary, Debug)]
enum Action<'a> {
    Send(bool),
    Deliver,
    Drop,
    /// Puts any earlier datagram in front, for either gate.
    Replay(u8, bool),
    Alter(u8, &'a [u8]),
    Forge(&'a [u8], bool),
    /// Delivers the next datagram from an address that has no gate.
    Misaddress,
    Wait(u8),
    Restart(bool),
}

fn path(local: usize, remote: usize) -> Path {
    let [local, remote] = [local, remote].map(|end| ([127, 0, 0, 1], 1000 + end as u16).into());
    Path { remote, local }
}

libfuzzer_sys::fuzz_target!(|actions: Vec<Action<'_>>| {
    let (mut now, mut lives) = (Time(1 << 40), 0u64);
    let mut start = |now| {
        lives += 1;
        let seed = std::array::from_fn(|at| lives.to_le_bytes()[at % 8]);
        Gate::new(&Secret::new(&[7; 32]), Secret::new(&seed), GateConfig::default(), now)
    };
    let mut gates = [start(now), start(now)];
    // Each datagram with the gate that it is for.
    let (mut wire, mut history) = (VecDeque::<(usize, Vec<u8>)>::new(), Vec::<Vec<u8>>::new());
    let mut unopened = [HashSet::new(), HashSet::new()];
    for (number, action) in actions.into_iter().enumerate() {
        let mut sent = Vec::new();
        match action {
            Action::Send(from) => {
                let (from, to) = (usize::from(from), usize::from(!from));
                unopened[to].insert(number.to_le_bytes().to_vec());
                gates[from].send(path(from, to), &number.to_le_bytes(), now, &mut |it| {
                    sent.push((to, it.to_vec()))
                });
            }
            Action::Deliver | Action::Misaddress => {
                let Some((to, datagram)) = wire.pop_front() else { continue };
                let (from, mut room) =
                    (if let Action::Deliver = action { 1 - to } else { 2 }, [0; 2048]);
                let answer = &mut |it: &[u8]| sent.push((1 - to, it.to_vec()));
                if let Opened::Datagram(plain) =
                    gates[to].open(&datagram, path(to, from), &mut room, now, answer)
                {
                    assert!(unopened[to].remove(plain));
                }
            }
            Action::Drop => drop(wire.pop_front()),
            Action::Replay(which, to) => {
                let earlier = history.get(usize::from(which) % history.len().max(1));
                earlier.into_iter().for_each(|it| wire.push_front((to.into(), it.clone())));
            }
            Action::Alter(at, bytes) => {
                let place =
                    wire.front_mut().into_iter().flat_map(|it| it.1.iter_mut().skip(at.into()));
                place.zip(bytes).for_each(|(old, new)| *old = *new);
            }
            Action::Forge(bytes, to) => wire.push_front((to.into(), bytes.to_vec())),
            Action::Wait(scale) => now = now + Duration::from_millis(1 << (scale % 19)),
            Action::Restart(end) => gates[usize::from(end)] = start(now),
        }
        history.extend(sent.iter().map(|(_, datagram)| datagram.clone()));
        wire.extend(sent);
        assert!(gates.iter().all(|gate| gate.peers() <= 2));
    }
});
