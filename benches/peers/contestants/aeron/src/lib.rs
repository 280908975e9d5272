//! Aeron's C driver and client, both run by the calling thread.
#![allow(unsafe_code, reason = "Aeron is a C library")]

use std::cell::Cell;
use std::ffi::{CStr, CString, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};
use std::{ptr, slice};

use anyhow::{Result, bail, ensure};
use rusteron_media_driver::bindings::*;
use tempfile::TempDir;

/// The client's conductor is not on the path of a message, so it runs once in this many turns.
const CONDUCTOR_INTERVAL: u32 = 64;
const FRAGMENTS_PER_POLL: usize = 4096;

fn checked(status: c_int) -> Result<c_int> {
    // SAFETY: the message is a string that this thread owns.
    ensure!(status >= 0, "Aeron: {}", unsafe { CStr::from_ptr(aeron_errmsg()) }.to_string_lossy());
    Ok(status)
}

/// A client, with its driver unless another process runs that.
pub struct Aeron {
    driver_context: *mut aeron_driver_context_t,
    driver: *mut aeron_driver_t,
    context: *mut aeron_context_t,
    client: *mut aeron_t,
    turns: Cell<u32>,
    _folder: Option<TempDir>,
}

impl Aeron {
    /// Starts a driver that no other process uses.
    pub fn start() -> Result<Rc<Self>> {
        let folder = tempfile::tempdir_in("/dev/shm")?;
        let mut this = Self::open(folder.path(), true)?;
        this._folder = Some(folder);
        Ok(Rc::new(this))
    }

    /// Joins the driver in `folder`, which this thread starts first if it `drives`.
    pub fn open(folder: &Path, drives: bool) -> Result<Self> {
        let mut this = Self {
            driver_context: ptr::null_mut(),
            driver: ptr::null_mut(),
            context: ptr::null_mut(),
            client: ptr::null_mut(),
            turns: Cell::new(0),
            _folder: None,
        };
        let folder = CString::new(folder.join("aeron").as_os_str().as_bytes())?;
        let invoker = aeron_threading_mode_enum::AERON_THREADING_MODE_INVOKER;
        // SAFETY: each object is used only after its `init` has succeeded, and the path is copied.
        unsafe {
            if drives {
                checked(aeron_driver_context_init(&mut this.driver_context))?;
                checked(aeron_driver_context_set_dir(this.driver_context, folder.as_ptr()))?;
                checked(aeron_driver_context_set_threading_mode(this.driver_context, invoker))?;
                checked(aeron_driver_init(&mut this.driver, this.driver_context))?;
                checked(aeron_driver_start(this.driver, true))?;
                checked(aeron_driver_main_do_work(this.driver))?;
            }
            checked(aeron_context_init(&mut this.context))?;
            checked(aeron_context_set_dir(this.context, folder.as_ptr()))?;
            checked(aeron_context_set_use_conductor_agent_invoker(this.context, true))?;
            checked(aeron_init(&mut this.client, this.context))?;
            checked(aeron_start(this.client))?;
        }
        Ok(this)
    }

    /// One turn of the driver.
    #[inline]
    pub fn work(&self) {
        let turn = self.turns.replace(self.turns.get().wrapping_add(1));
        // SAFETY: each was started, and `Self` stays on one thread.
        unsafe {
            if !self.driver.is_null() {
                aeron_driver_main_do_work(self.driver);
            }
            if turn.is_multiple_of(CONDUCTOR_INTERVAL) {
                aeron_main_do_work(self.client);
            }
        }
    }

    /// The driver's counts of invalid packets, of errors, and of rejected status messages.
    pub fn complaints(&self) -> [i64; 3] {
        use aeron_system_counter_enum_stct::*;
        let ids = [
            AERON_SYSTEM_COUNTER_INVALID_PACKETS,
            AERON_SYSTEM_COUNTER_ERRORS,
            AERON_SYSTEM_COUNTER_STATUS_MESSAGES_REJECTED,
        ];
        // SAFETY: the counters exist while the client does, and only this thread writes them.
        ids.map(|id| unsafe {
            *aeron_counters_reader_addr(aeron_counters_reader(self.client), id as i32)
        })
    }

    pub fn publish(self: &Rc<Self>, uri: &str, stream: i32) -> Result<Publication> {
        let (uri, mut request, mut raw) = (CString::new(uri)?, ptr::null_mut(), ptr::null_mut());
        // SAFETY: the URI is copied, and the request is polled only until it is answered.
        unsafe {
            checked(aeron_async_add_exclusive_publication(
                &mut request,
                self.client,
                uri.as_ptr(),
                stream,
            ))?;
            self.work_until(|| aeron_async_add_exclusive_publication_poll(&mut raw, request))?;
        }
        Ok(Publication { raw, _aeron: self.clone() })
    }

    pub fn subscribe(self: &Rc<Self>, uri: &str, stream: i32) -> Result<Subscription> {
        let (uri, mut request, mut raw) = (CString::new(uri)?, ptr::null_mut(), ptr::null_mut());
        let (handler, mut assembler) =
            (Box::new(Cell::new(ptr::null_mut::<c_void>())), ptr::null_mut());
        let (none, handler_address) = (ptr::null_mut(), handler.as_ptr().cast());
        // SAFETY: as in `publish`. The assembler is deleted before the boxed `handler` is.
        unsafe {
            let uri = uri.as_ptr();
            checked(aeron_async_add_subscription(
                &mut request,
                self.client,
                uri,
                stream,
                None,
                none,
                None,
                none,
            ))?;
            self.work_until(|| aeron_async_add_subscription_poll(&mut raw, request))?;
            checked(aeron_fragment_assembler_create(
                &mut assembler,
                Some(deliver),
                handler_address,
            ))?;
        }
        Ok(Subscription { raw, assembler, handler, _aeron: self.clone() })
    }

    fn work_until(&self, mut is_done: impl FnMut() -> c_int) -> Result<()> {
        let start = Instant::now();
        while checked(is_done())? == 0 {
            ensure!(start.elapsed() < Duration::from_secs(30), "Aeron's driver does not answer");
            self.work();
        }
        Ok(())
    }
}

impl Drop for Aeron {
    fn drop(&mut self) {
        // SAFETY: each accepts null, and every publication and subscription has been dropped.
        unsafe {
            aeron_close(self.client);
            aeron_context_close(self.context);
            if !self.driver.is_null() {
                aeron_driver_close(self.driver);
            }
            if !self.driver_context.is_null() {
                aeron_driver_context_close(self.driver_context);
            }
        }
    }
}

/// An exclusive publication, which is Aeron's fastest kind.
pub struct Publication {
    raw: *mut aeron_exclusive_publication_t,
    _aeron: Rc<Aeron>,
}

/// False if the caller should work and try again.
#[inline]
fn taken(position: i64) -> Result<bool> {
    if position < AERON_PUBLICATION_ADMIN_ACTION.into() {
        checked(-1)?;
        bail!("Aeron refused a message with {position}");
    }
    Ok(position >= 0)
}

impl Publication {
    #[inline]
    pub fn offer(&mut self, bytes: &[u8]) -> Result<bool> {
        let (start, len) = (bytes.as_ptr(), bytes.len());
        // SAFETY: the publication is open, and the bytes are copied.
        taken(unsafe {
            aeron_exclusive_publication_offer(self.raw, start, len, None, ptr::null_mut())
        })
    }

    pub fn is_connected(&self) -> bool {
        // SAFETY: the publication is open.
        unsafe { aeron_exclusive_publication_is_connected(self.raw) }
    }

    /// Takes and calls `fill` if there is room.
    #[inline]
    pub fn claim(&mut self, len: usize, fill: &mut Option<impl FnOnce(&mut [u8])>) -> Result<()> {
        let mut claim = aeron_buffer_claim_t {
            frame_header: ptr::null_mut(),
            data: ptr::null_mut(),
            length: 0,
        };
        // SAFETY: the publication is open, and the claimed bytes are this thread's until the commit.
        unsafe {
            if taken(aeron_exclusive_publication_try_claim(self.raw, len, &mut claim))? {
                fill.take()
                    .into_iter()
                    .for_each(|fill| fill(slice::from_raw_parts_mut(claim.data, len)));
                aeron_buffer_claim_commit(&mut claim);
            }
        }
        Ok(())
    }
}

impl Drop for Publication {
    fn drop(&mut self) {
        // SAFETY: it is open, and not used again.
        unsafe { aeron_exclusive_publication_close(self.raw, None, ptr::null_mut()) };
    }
}

type Handler<'a> = &'a mut dyn FnMut(&[u8]);

/// A subscription that gives whole messages.
pub struct Subscription {
    raw: *mut aeron_subscription_t,
    assembler: *mut aeron_fragment_assembler_t,
    /// Points at a [`Handler`] during a poll.
    handler: Box<Cell<*mut c_void>>,
    _aeron: Rc<Aeron>,
}

unsafe extern "C-unwind" fn assemble(
    assembler: *mut c_void,
    start: *const u8,
    len: usize,
    header: *mut aeron_header_t,
) {
    // SAFETY: it passes on what Aeron gave it. Only the declared ABI differs.
    unsafe { aeron_fragment_assembler_handler(assembler, start, len, header) }
}

unsafe extern "C-unwind" fn deliver(
    slot: *mut c_void,
    start: *const u8,
    len: usize,
    _: *mut aeron_header_t,
) {
    // SAFETY: this runs only within `poll`, which has pointed the slot at its handler, and Aeron
    // lends the message for the call.
    unsafe { (**slot.cast::<*mut Handler<'_>>())(slice::from_raw_parts(start, len)) }
}

impl Subscription {
    pub fn images(&self) -> usize {
        // SAFETY: the subscription is open.
        unsafe { aeron_subscription_image_count(self.raw) as usize }
    }

    /// Returns the number of fragments.
    #[inline]
    pub fn poll(&mut self, mut handler: Handler<'_>) -> Result<usize> {
        self.handler.set((&raw mut handler).cast());
        let (assemble, assembler) = (Some(assemble as _), self.assembler.cast());
        // SAFETY: the subscription is open, and `handler` outlives the call.
        let count =
            unsafe { aeron_subscription_poll(self.raw, assemble, assembler, FRAGMENTS_PER_POLL) };
        Ok(checked(count)? as usize)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        // SAFETY: both are open, and not used again.
        unsafe {
            aeron_subscription_close(self.raw, None, ptr::null_mut());
            aeron_fragment_assembler_delete(self.assembler);
        }
    }
}
