//! Measures streams of 1 MiB messages between test hosts, over a narrow path and a long one.
//! It needs root. A name on the command line picks the cases that contain it.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ndwire_testkit::{Faults, Hosts, Wiring, pattern};
use ndwire_transport::{Channel, Options, Publication, Subscription};
use socket2::{Domain, Socket, Type};

const RATE_BYTES_PER_S: f64 = 125e6;
const WARM_UP: Duration = Duration::from_secs(1);
const MEASURED: Duration = Duration::from_secs(5);
const PATIENCE: Duration = Duration::from_secs(30);
const PORT: u16 = 7000;

#[derive(Clone, Copy)]
struct Case {
    name: &'static str,
    publishers: usize,
    /// The length of a 1 Gbit/s bottleneck's queue. Without one, the round trip is 20 ms.
    queue_kib: Option<u32>,
    /// The congestion control of a TCP flow beside the stream.
    tcp: Option<&'static str>,
    /// The size of each socket buffer.
    buffer_len: usize,
}

const BASE: Case = Case {
    name: "bottleneck",
    publishers: 1,
    queue_kib: Some(128),
    tcp: None,
    buffer_len: 4 << 20,
};
const CASES: [Case; 8] = [
    BASE,
    Case { name: "bottleneck-48KiB-queue", queue_kib: Some(48), ..BASE },
    Case { name: "bottleneck-beside-cubic", tcp: Some("cubic"), ..BASE },
    Case { name: "bottleneck-beside-bbr", tcp: Some("bbr"), ..BASE },
    Case { name: "bottleneck-16-publishers", publishers: 16, ..BASE },
    Case {
        name: "bottleneck-16-publishers-48KiB-queue",
        publishers: 16,
        queue_kib: Some(48),
        ..BASE
    },
    Case { name: "20ms", queue_kib: None, ..BASE },
    Case { name: "20ms-208KiB-buffer", queue_kib: None, buffer_len: 208 << 10, ..BASE },
];

fn main() -> Result<()> {
    tracing_subscriber::fmt().with_max_level(tracing_subscriber::filter::LevelFilter::WARN).init();
    let filter = std::env::args().nth(1).unwrap_or_default();
    CASES.iter().filter(|case| case.name.contains(&filter)).try_for_each(measure)
}

fn measure(case: &Case) -> Result<()> {
    let hosts = Hosts::new(Wiring::Switched, false);
    let target = hosts.right.address(PORT);
    let relay = case.queue_kib.is_none().then(|| {
        hosts.switch.relay(target, Faults { delay: Duration::from_millis(10), ..Faults::default() })
    });
    if let Some(kib) = case.queue_kib {
        hosts.switch.shell(&format!(
            "tc qdisc add dev right0 root tbf rate 1gbit burst 32kb limit {kib}kb"
        ));
    }
    let options = Options {
        plaintext: true,
        receive_buffer_len: case.buffer_len,
        send_buffer_len: case.buffer_len,
        ..Options::default()
    };
    let subscription =
        hosts.right.run(|| Subscription::open_with(&Channel::Udp(target.into()), 1, &options))?;
    let to = Channel::Udp(relay.as_ref().map_or(target, |relay| relay.address()).into());
    let (message, stop, start) =
        (pattern(1, 1 << 20), AtomicBool::new(false), Instant::now() + WARM_UP);

    thread::scope(|scope| {
        let publish = || {
            publish(hosts.left.run(|| Publication::open_with(&to, 1, &options))?, &message, &stop)
        };
        let publishers = Vec::from_iter((0..case.publishers).map(|_| scope.spawn(publish)));
        let tcp = case.tcp.map(|control| scope.spawn(|| tcp_rate(&hosts, control, start)));
        let rates = receive(subscription, &message, start, &stop)?;
        let (mut sent, mut repaired) = (0, 0);
        for publisher in publishers {
            let counts = publisher.join().expect("it does not panic")?;
            (sent, repaired) = (sent + counts.0, repaired + counts.1);
        }
        let total: f64 = rates.iter().sum();
        print!(
            "{:38} {:6.1} MB/s, {:.1}% resent",
            case.name,
            total / 1e6,
            100.0 * repaired as f64 / sent as f64
        );
        if case.queue_kib.is_some() {
            print!(", {:.0}% of the link", 100.0 * total / RATE_BYTES_PER_S);
        }
        if case.publishers > 1 {
            let least = if rates.len() < case.publishers { 0.0 } else { rates[0] };
            print!(", {:.1} to {:.1} MB/s each", least / 1e6, rates[rates.len() - 1] / 1e6);
        }
        if let Some(tcp) = tcp {
            print!(
                ", TCP {:.0}%",
                100.0 * tcp.join().expect("it does not panic")? / RATE_BYTES_PER_S
            );
        }
        println!();
        Ok(())
    })
}

/// Returns the bytes that it sent, and that it sent again.
fn publish(mut publication: Publication, message: &[u8], stop: &AtomicBool) -> Result<(u64, u64)> {
    while !stop.load(Ordering::Relaxed) {
        let sent = publication.send(message, PATIENCE);
        ensure!(sent.is_ok() || stop.load(Ordering::Relaxed), "{sent:?}");
    }
    let stats = publication.stats();
    publication.abort();
    Ok((stats.sent_bytes, stats.repaired_bytes))
}

/// Returns the rate of each publisher, the lowest first.
fn receive(
    mut subscription: Subscription,
    expected: &[u8],
    start: Instant,
    stop: &AtomicBool,
) -> Result<Vec<f64>> {
    let mut counts = HashMap::<_, usize>::new();
    let outcome = (|| {
        while Instant::now() < start + MEASURED {
            let message = subscription.recv(PATIENCE)?;
            ensure!(message[..] == *expected, "a message is damaged");
            *counts.entry(*message.source()).or_default() += usize::from(Instant::now() > start);
        }
        Ok(())
    })();
    let seconds = start.elapsed().as_secs_f64();
    stop.store(true, Ordering::Relaxed);
    let mut rates =
        Vec::from_iter(counts.values().map(|count| (count * expected.len()) as f64 / seconds));
    rates.sort_by(f64::total_cmp);
    outcome.map(|()| rates)
}

fn tcp_rate(hosts: &Hosts, control: &str, start: Instant) -> Result<f64> {
    let address: SocketAddr = hosts.right.address(PORT);
    let listener = hosts.right.run(|| TcpListener::bind(address))?;
    let mut sender = hosts.left.run(|| Socket::new(Domain::IPV4, Type::STREAM, None))?;
    sender.set_tcp_congestion(control.as_bytes())?;
    sender.connect(&address.into())?;
    thread::spawn(move || while sender.write_all(&[0; 1 << 16]).is_ok() {});
    let (mut receiver, mut buffer, mut len) = (listener.accept()?.0, vec![0; 1 << 18], 0);
    while Instant::now() < start + MEASURED {
        len += receiver.read(&mut buffer)? * usize::from(Instant::now() > start);
    }
    Ok(len as f64 / start.elapsed().as_secs_f64())
}
