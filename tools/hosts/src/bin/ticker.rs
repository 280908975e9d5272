//! One end of an endless stream of numbered messages, for tests to stop, kill and cut off.
//! It prints a line for each message and each loss, and ends when its input does.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Parser;
use ndwire_transport::{
    Channel, Deadline, Options, Publication, RecvError, SendError, Subscription,
};

#[derive(Parser)]
struct Args {
    channel: Channel,
    /// Send messages of this length. Without it, receive.
    #[arg(long)]
    send: Option<usize>,
    /// The pause after each message, in milliseconds.
    #[arg(long, default_value_t = 2)]
    pause: u64,
    /// The peer timeout, in milliseconds.
    #[arg(long, default_value_t = 2000)]
    timeout: u64,
    #[arg(long)]
    latest: bool,
    #[arg(long)]
    plaintext: bool,
}

fn main() -> Result<()> {
    let Args { channel, send, pause, timeout, latest, plaintext } = Args::parse();
    tracing_subscriber::fmt().with_max_level(tracing_subscriber::filter::LevelFilter::WARN).init();
    std::thread::spawn(|| {
        std::process::exit(io::copy(&mut io::stdin(), &mut io::sink()).is_err().into())
    });
    let options = Options {
        plaintext,
        latest,
        peer_timeout: Duration::from_millis(timeout),
        ..Options::default()
    };
    match send {
        Some(len) => publish(
            Publication::open_with(&channel, 1, &options)?,
            len,
            Duration::from_millis(pause),
        ),
        None => receive(Subscription::open_with(&channel, 1, &options)?),
    }
}

/// A message is its number, repeated. The two halves are written apart, so a kill can come between.
fn publish(mut publication: Publication, len: usize, pause: Duration) -> Result<()> {
    for number in 0u64.. {
        let half = number.to_le_bytes().repeat(len.div_ceil(16));
        let write =
            |out: &mut dyn Write| [&half, &half].iter().try_for_each(|half| out.write_all(half));
        while let Err(error) =
            publication.send_with(2 * half.len(), Deadline::Never, |out| write(out))
        {
            let SendError::Lost(loss) = error else { return Err(error.into()) };
            println!("lost {}", loss.cause);
        }
        println!("sent {number}");
        std::thread::sleep(pause);
    }
    Ok(())
}

fn receive(mut subscription: Subscription) -> Result<()> {
    loop {
        match subscription.recv(Deadline::Never) {
            Ok(message) => {
                ensure!(message[8..] == message[..message.len() - 8], "a message is damaged");
                println!(
                    "got {} {}",
                    u64::from_le_bytes(message[..8].try_into()?),
                    message.skipped()
                );
            }
            Err(RecvError::Lost(loss)) => println!("lost {}", loss.cause),
            Err(other) => return Err(other.into()),
        }
    }
}
