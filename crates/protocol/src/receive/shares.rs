//! Dividing a socket's buffer among the publishers that send to it.

/// The window of each publisher. Together they fit in the buffer, unless that would leave one of
/// them less than a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shares {
    pub(super) active: usize,
    pub(super) idle: usize,
}

impl Shares {
    /// Idle publishers keep up to half of the buffer, so that each can start at once. The `active`
    /// ones have the rest.
    #[inline]
    pub fn new(buffer_len: usize, publishers: usize, active: usize) -> Self {
        if publishers <= 1 {
            return Self { active: buffer_len, idle: buffer_len };
        }
        let idle = buffer_len / 2 / publishers;
        Self {
            active: (buffer_len - idle * publishers.saturating_sub(active)) / active.max(1),
            idle,
        }
    }
}
