//! Before any memory is shared, two ends learn whether they agree on the key.
//!
//! Each says whether it has one, with a nonce. If both have, each signs the two nonces.

use std::io;

use bytemuck::{Pod, Zeroable};
use ndwire_protocol::seal::{Mismatch, Secret, Tag};

use super::door::{MAGIC, Role, send_unless_closed};
use crate::Key;
use crate::sys::{self, LocalSocket};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Claim {
    magic: u64,
    has_key: u64,
    nonce: [u8; Secret::LEN],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Pending,
    Admitted,
    Refused(Mismatch),
}

/// What one door asks of its guests.
pub(super) struct Vetter {
    /// What this end signs with and what the other does, so that no proof can be sent back.
    keys: Option<[Secret; 2]>,
}

/// How far one guest has got.
pub(super) struct Vetting {
    ours: Claim,
    theirs: Option<Claim>,
    pub verdict: Verdict,
}

impl Vetter {
    /// A proof holds only for `place`, which names the channel and the stream.
    pub fn new(key: Option<&Key>, role: Role, place: &str) -> Self {
        let keys = key.map(|key| {
            [role, role.other()].map(|it| key.0.derive(&format!("ndwire 1 ipc {it:?} {place}")))
        });
        Self { keys }
    }

    pub fn begin(&self, socket: &LocalSocket) -> io::Result<Vetting> {
        if self.keys.is_none() && !socket.is_user_verified {
            return Err(io::Error::other(
                "the processes may belong to different users, since the user namespace reports \
                 both as the overflow uid; map the uid, or use a key",
            ));
        }
        let mut ours = Claim { magic: MAGIC, ..Claim::zeroed() };
        if self.keys.is_some() {
            (ours.has_key, ours.nonce) = (1, *sys::random_secret()?.expose());
        }
        send_unless_closed(socket, bytemuck::bytes_of(&ours), &[])?;
        Ok(Vetting { ours, theirs: None, verdict: Verdict::Pending })
    }

    /// Takes the guest's next message. `None` at the end of its input.
    pub fn hear(&self, vetting: &mut Vetting, socket: &LocalSocket) -> io::Result<Option<()>> {
        let ours = &vetting.ours.nonce;
        if let (Some([_, key]), Some(theirs)) = (&self.keys, &vetting.theirs) {
            let mut proof = Tag::default();
            let Some([]) = socket.receive::<[_; 0]>(&mut proof)? else { return Ok(None) };
            vetting.verdict = match key.verify(&[ours, &theirs.nonce], &proof) {
                true => Verdict::Admitted,
                false => Verdict::Refused(Mismatch::OtherKey),
            };
            return Ok(Some(()));
        }
        let theirs = vetting.theirs.insert(Claim::zeroed());
        let Some([]) = socket.receive::<[_; 0]>(bytemuck::bytes_of_mut(theirs))? else {
            return Ok(None);
        };
        if theirs.magic != MAGIC {
            return Err(io::Error::other("the two processes run different versions of ndwire"));
        }
        vetting.verdict = match (&self.keys, theirs.has_key != 0) {
            (None, false) => Verdict::Admitted,
            (None, true) => Verdict::Refused(Mismatch::NeedsKey),
            (Some(_), false) => Verdict::Refused(Mismatch::NoKey),
            (Some([key, _]), true) => {
                send_unless_closed(socket, &key.sign(&[&theirs.nonce, ours]), &[])?;
                Verdict::Pending
            }
        };
        Ok(Some(()))
    }
}
