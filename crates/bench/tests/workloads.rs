//! The workloads, over a link in memory that can be made to misbehave.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use ndwire_bench::{Link, Plan, answer, latency, throughput};

type Fault = fn(usize, &mut Vec<u8>);

struct Pipe {
    out: Sender<Vec<u8>>,
    incoming: Receiver<Vec<u8>>,
    sent: usize,
    fault: Fault,
}

impl Link for Pipe {
    fn send(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let mut bytes = vec![0; len];
        fill(&mut bytes);
        self.sent += 1;
        (self.fault)(self.sent, &mut bytes);
        Ok(self.out.send(bytes)?)
    }

    fn receive(&mut self, patience: Duration, mut handler: impl FnMut(&[u8])) -> Result<usize> {
        Ok(self.incoming.recv_timeout(patience).into_iter().map(|bytes| handler(&bytes)).count())
    }
}

fn plan(size: usize, rate: Option<f64>) -> Plan {
    let (duration, timeout) = (Duration::from_millis(100), Duration::from_secs(60));
    Plan { size, rate, warm_up: Duration::ZERO, duration, timeout }
}

/// The outcomes of the measuring end and of the answering end.
fn run<T>(fault: Fault, measure: impl FnOnce(&mut Pipe) -> Result<T>) -> (Result<T>, Result<()>) {
    let ((there, arrived), (back, returned)) = (channel(), channel());
    let mut far = Pipe { out: back, incoming: arrived, sent: 0, fault: |_, _| () };
    let answering = thread::spawn(move || answer(&mut far, Duration::from_secs(60)));
    let measured = measure(&mut Pipe { out: there, incoming: returned, sent: 0, fault });
    (measured, answering.join().unwrap())
}

#[test]
fn every_size_runs_to_the_end() {
    for size in [0, 1, 2, 3, 13, 1000] {
        let (measured, answered) = run(|_, _| (), |link| throughput(link, &plan(size, None)));
        answered.unwrap();
        assert!(measured.unwrap().count > 0);
    }
}

#[test]
fn one_wrong_bit_fails_the_run() {
    for size in [5, 32, 1001] {
        let flip: Fault = |sent, bytes| *bytes.last_mut().unwrap() ^= u8::from(sent == 3);
        let (measured, answered) = run(flip, |link| latency(link, &plan(size, None)));
        assert!(measured.is_err());
        assert_eq!(answered.unwrap_err().to_string(), "message 1 is damaged or out of order");
    }
}

#[test]
fn a_stall_counts_against_every_message_that_was_due_during_it() {
    let stall: Fault =
        |sent, _| thread::sleep(Duration::from_millis(if sent == 3 { 200 } else { 0 }));
    let latency = run(stall, |link| latency(link, &plan(32, Some(1000.0)))).0.unwrap();
    assert_eq!(latency.count, 100);
    assert!(latency.p50_us >= 100_000.0, "{latency:?}");
}
