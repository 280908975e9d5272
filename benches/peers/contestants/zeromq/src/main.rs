//! The system's libzmq, with a PUSH and a PULL socket at each end.
#![allow(unsafe_code, reason = "ZeroMQ is a C library")]

use std::ffi::{CString, c_char, c_int, c_void};
use std::time::Duration;
use std::{io, ptr, slice, thread};

use anyhow::{Context, Result};
use ndwire_bench::Link;
use peers_end::{End, Medium, spin};

const DONTWAIT: c_int = 1;
const PULL: c_int = 7;
const PUSH: c_int = 8;
const SNDBUF: c_int = 11;
const RCVBUF: c_int = 12;
const RECONNECT_IVL: c_int = 18;
const SNDHWM: c_int = 23;
const RCVHWM: c_int = 24;
const RCVTIMEO: c_int = 27;
const SNDTIMEO: c_int = 28;

/// `zmq_msg_t`.
#[repr(C)]
struct Message([u64; 8]);

#[link(name = "zmq")]
unsafe extern "C" {
    safe fn zmq_ctx_new() -> *mut c_void;
    fn zmq_socket(context: *mut c_void, kind: c_int) -> *mut c_void;
    fn zmq_setsockopt(socket: *mut c_void, name: c_int, value: *const c_void, len: usize) -> c_int;
    fn zmq_bind(socket: *mut c_void, endpoint: *const c_char) -> c_int;
    fn zmq_connect(socket: *mut c_void, endpoint: *const c_char) -> c_int;
    fn zmq_msg_init(message: *mut Message) -> c_int;
    fn zmq_msg_init_size(message: *mut Message, len: usize) -> c_int;
    fn zmq_msg_data(message: *mut Message) -> *mut u8;
    fn zmq_msg_send(message: *mut Message, socket: *mut c_void, flags: c_int) -> c_int;
    fn zmq_msg_recv(message: *mut Message, socket: *mut c_void, flags: c_int) -> c_int;
    fn zmq_msg_close(message: *mut Message) -> c_int;
}

fn checked(status: c_int) -> io::Result<usize> {
    usize::try_from(status).map_err(|_| io::Error::last_os_error())
}

/// It stays open until the process ends.
struct Socket(*mut c_void);

impl Socket {
    fn set(&self, name: c_int, value: usize) -> io::Result<()> {
        let value = c_int::try_from(value).unwrap_or(c_int::MAX);
        // SAFETY: libzmq refuses a null socket, and copies the value.
        let status = unsafe {
            zmq_setsockopt(self.0, name, ptr::from_ref(&value).cast(), size_of::<c_int>())
        };
        checked(status).map(drop)
    }
}

fn main() -> Result<()> {
    let end = End::from_args()?;
    let context = zmq_ctx_new();
    // SAFETY: libzmq refuses a null context.
    let [push, pull] = [PUSH, PULL].map(|kind| Socket(unsafe { zmq_socket(context, kind) }));
    push.set(SNDHWM, end.queue_depth()?)?;
    pull.set(RCVHWM, end.queue_depth()?)?;
    push.set(SNDTIMEO, end.plan.timeout.as_millis() as usize)?;
    push.set(RECONNECT_IVL, 5)?;
    let [leaving, arriving] = if end.tuning.medium == Medium::Tcp {
        [end.there, end.here].map(|address| format!("tcp://{address}"))
    } else {
        // TCP grows its own buffers, and Unix sockets do not.
        push.set(SNDBUF, 4 << 20)?;
        pull.set(RCVBUF, 4 << 20)?;
        end.directions().map(|name| format!("ipc://{}/{name}", end.folder.display()))
    };
    let (leaving, arriving) = (CString::new(leaving)?, CString::new(arriving)?);
    // SAFETY: the sockets are open, and the endpoints are copied.
    unsafe {
        checked(zmq_bind(pull.0, arriving.as_ptr()))?;
        checked(zmq_connect(push.0, leaving.as_ptr()))?;
    }
    end.run(ZeroMq {
        push,
        pull,
        patience: None,
        spins: end.tuning.spins,
        timeout: end.plan.timeout,
    })
}

struct ZeroMq {
    push: Socket,
    pull: Socket,
    /// What the socket was last told.
    patience: Option<Duration>,
    spins: bool,
    timeout: Duration,
}

impl ZeroMq {
    /// Calls `transfer` with its flags until it succeeds, or `timeout` passes. The I/O thread may
    /// need this core, so a poll that fails yields it.
    #[inline]
    fn wait_for(
        &self,
        timeout: Duration,
        mut transfer: impl FnMut(c_int) -> c_int,
    ) -> Result<Option<usize>> {
        let mut attempt = |flags| match checked(transfer(flags)) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            len => len.map(Some),
        };
        if !self.spins {
            return Ok(attempt(0)?);
        }
        let mut len = None;
        spin(timeout, || {
            len = attempt(DONTWAIT)?;
            if len.is_none() {
                thread::yield_now();
            }
            Ok(len.is_some().into())
        })?;
        Ok(len)
    }
}

impl Link for ZeroMq {
    /// The message is written in ZeroMQ's own buffer, which its I/O thread then takes over.
    #[inline]
    fn send(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let mut message = Message([0; 8]);
        // SAFETY: the message has `len` bytes, and `fill` writes all of them and reads none.
        unsafe {
            checked(zmq_msg_init_size(&mut message, len))?;
            fill(slice::from_raw_parts_mut(zmq_msg_data(&mut message), len));
            self.wait_for(self.timeout, |flags| zmq_msg_send(&mut message, self.push.0, flags))?
                .context("ZeroMQ took no message")?;
        }
        Ok(())
    }

    #[inline]
    fn receive(&mut self, patience: Duration, mut handler: impl FnMut(&[u8])) -> Result<usize> {
        if self.patience.replace(patience) != Some(patience) {
            self.pull.set(RCVTIMEO, patience.as_millis() as usize)?;
        }
        let mut message = Message([0; 8]);
        // SAFETY: the message is initialised first, and its bytes are read before it is closed.
        unsafe {
            zmq_msg_init(&mut message);
            match self.wait_for(patience, |flags| zmq_msg_recv(&mut message, self.pull.0, flags))? {
                None => return Ok(0),
                Some(len) => handler(slice::from_raw_parts(zmq_msg_data(&mut message), len)),
            }
            zmq_msg_close(&mut message);
        }
        Ok(1)
    }
}
