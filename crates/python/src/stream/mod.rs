//! The two ends of a stream.

mod loan;
mod outgoing;
mod publisher;
mod subscriber;

pub use loan::Loan;
pub use publisher::Publisher;
pub use subscriber::Subscriber;
