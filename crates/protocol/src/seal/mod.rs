//! Sealed datagrams, between sockets that hold the same [`Secret`].
//!
//! A [`Gate`] stands between a socket and its streams, which know nothing of it:
//!
//! ```text
//! KNOCK      ->                  has a tag of its path, and is answered without keeping anything
//!            <-  CHALLENGE       has a cookie for this path and moment, and says if the tag fits
//! HELLO      ->                  the cookie, and Noise's `psk, e`
//!            <-  WELCOME         Noise's `e, ee`
//! SEALED    <->  SEALED          one key for each direction
//! ```
//!
//! It needs no timer. Streams repeat whatever is not answered, and each repeat moves it on.

mod cipher;
mod gate;
mod handshake;
mod message;
mod mismatch;
mod path;
mod peer;
mod primitives;
mod replay;
mod secret;

pub use cipher::Sealer;
pub use gate::{Gate, GateConfig, Opened, SealCounters};
pub use message::{OVERHEAD, Unkeyed};
pub use mismatch::{Doubt, Mismatch};
pub use path::Path;
pub use secret::{Secret, TAG_LEN, Tag};
