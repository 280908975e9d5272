//! Call for call what `python/workloads.py` does with arrays, to show what Python adds.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use multiversion::multiversion;
use ndwire_params::frame::ndarray::{Array1, ArrayView1};
use ndwire_params::frame::{Encoder, Frame, Part};
use ndwire_transport::{Publication, Subscription};
use peers_end::{End, Outcome, Work};

/// Numbers that ask for a reply, and for the last one.
const SYNCHRONISE: i32 = -1;
const CLOSE: i32 = -2;
/// A streamed array is filled with copies of a block of this many numbers.
const BLOCK_LEN: usize = 4096;

struct Sender(Publication, Duration);

impl Sender {
    fn send(&mut self, array: ArrayView1<'_, i32>) -> Result<()> {
        let parts = [Part::new("", &array)];
        let frame = Encoder::new(&parts)?;
        Ok(self.0.send_with(frame.encoded_len(), self.1, |out| frame.write_to(out))?)
    }
}

struct Receiver(Subscription, Duration);

impl Receiver {
    fn receive<T>(&mut self, read: impl FnOnce(&[i32]) -> Result<T>) -> Result<T> {
        let message = self.0.recv(self.1)?;
        read(Frame::decode(&message)?.single()?.as_slice()?)
    }

    fn expect(&mut self, number: i32) -> Result<()> {
        let found = self.receive(|array| Ok(array[0]))?;
        ensure!(found == number, "the reply to {number} is {found}");
        Ok(())
    }
}

pub fn run(end: &End, (publication, subscription): (Publication, Subscription)) -> Result<()> {
    let timeout = end.plan.timeout;
    let (mut sender, mut receiver) =
        (Sender(publication, timeout), Receiver(subscription, timeout));
    if !end.measures {
        end.announce();
        answer(end.work == Work::ArrayRoundTrip, &mut sender, &mut receiver)?;
        end.stay();
        return Ok(());
    }
    let mut array = Array1::zeros(end.plan.size / size_of::<i32>());
    let mut ask = |sender: &mut Sender, array: &mut Array1<i32>, number| {
        array[0] = number;
        sender.send(array.view())?;
        receiver.expect(number)
    };
    let mut number = 0;
    let outcome = if end.work == Work::ArrayRoundTrip {
        let timed = end.time(|| {
            number += 1;
            ask(&mut sender, &mut array, number)
        });
        timed?.0
    } else {
        let mut rate = 0.0;
        for duration in [end.plan.warm_up, end.plan.duration] {
            let (start, first) = (Instant::now(), number);
            while number == first || start.elapsed() < duration {
                number += 1;
                let (block, elements) =
                    ([number; BLOCK_LEN], array.as_slice_mut().expect("packed"));
                elements.as_chunks_mut().0.fill(block);
                sender.send(array.view())?;
            }
            ask(&mut sender, &mut array, SYNCHRONISE)?;
            rate = f64::from(number - first) / start.elapsed().as_secs_f64();
        }
        Outcome::MessagesPerS(rate)
    };
    ask(&mut sender, &mut array, CLOSE)?;
    outcome.print()
}

fn answer(echoes: bool, sender: &mut Sender, receiver: &mut Receiver) -> Result<()> {
    let (mut count, mut number) = (0, 0);
    while number != CLOSE {
        receiver.receive(|array| {
            number = array[0];
            if echoes || number < 0 {
                return sender.send(array[..if echoes { array.len() } else { 1 }].into());
            }
            count += 1;
            ensure!(least(array) == count, "array {count} is damaged or out of order");
            Ok(())
        })?;
    }
    Ok(())
}

#[multiversion(targets = "simd")]
fn least(array: &[i32]) -> i32 {
    array.iter().copied().fold(i32::MAX, i32::min)
}
