//! Writable NumPy arrays on a publisher's loan.
#![allow(unsafe_code, reason = "NumPy takes foreign memory as a pointer")]

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use ndwire_frame::DType;
use ndwire_transport::Loan;
use numpy::npyffi::{NPY_ARRAY_WRITEABLE, PyArrayObject};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::lent::view;

/// The `base` of the arrays. A loan's bytes never move, and it is never taken out.
#[pyclass(frozen, module = "ndwire._ndwire")]
struct LentMemory(Mutex<Loan>);

pub struct Fillable {
    memory: Py<LentMemory>,
    /// Each of the user's arrays, after the hidden one that it and all views of it have as `base`.
    arrays: Vec<[Py<PyAny>; 2]>,
    /// Whether subscribers may read this very memory. The user then gets `copies`, each made on
    /// first use, since PyTorch writes to an array whatever its flags are.
    is_frozen: AtomicBool,
    copies: Vec<PyOnceLock<Py<PyAny>>>,
}

impl Fillable {
    /// An array in each range of the loan, which has not been sent.
    pub fn new<'a>(
        py: Python<'_>,
        mut loan: Loan,
        arrays: impl Iterator<Item = (DType, &'a [usize], Range<usize>)>,
    ) -> PyResult<Self> {
        let bytes = loan.bytes_mut().expect("it has not been sent");
        let (start, len) = (bytes.as_mut_ptr(), bytes.len());
        let memory = Bound::new(py, LentMemory(Mutex::new(loan)))?;
        let arrays = arrays.map(|(dtype, shape, range)| {
            assert!(range.end <= len && dtype.byte_len(shape) == Ok(range.len()));
            // SAFETY: the range is within the loan, which `memory` keeps.
            let hidden = unsafe {
                view(&memory, dtype, shape, start.add(range.start), NPY_ARRAY_WRITEABLE)
            }?;
            let given = hidden.call_method0(intern!(py, "view"))?;
            Ok([hidden.unbind(), given.unbind()])
        });
        let arrays: Vec<_> = arrays.collect::<PyResult<_>>()?;
        let copies = arrays.iter().map(|_| PyOnceLock::new()).collect();
        Ok(Self { arrays, memory: memory.unbind(), is_frozen: AtomicBool::new(false), copies })
    }

    pub fn array(&self, py: Python<'_>, index: usize) -> PyResult<&Py<PyAny>> {
        let [_, array] = &self.arrays[index];
        if !self.is_frozen.load(Ordering::Relaxed) {
            return Ok(array);
        }
        self.copies[index].get_or_try_init(py, || {
            let copy = array.call_method0(py, intern!(py, "copy"))?;
            copy.call_method1(py, intern!(py, "setflags"), (false,))?;
            Ok(copy)
        })
    }

    /// Makes the arrays read-only. False if anything else has one, and so may have a way to write
    /// that does not look at the flag: a view, a buffer or a tensor.
    pub fn freeze(&self, _: Python<'_>) -> bool {
        let mut is_frozen = true;
        for (array, own_references) in self.arrays.iter().flat_map(|it| it.iter().zip([2, 1])) {
            // SAFETY: it is a live array, and the GIL is held.
            unsafe {
                (*array.as_ptr().cast::<PyArrayObject>()).fields.flags &= !NPY_ARRAY_WRITEABLE;
                is_frozen &= pyo3::ffi::Py_REFCNT(array.as_ptr()) == own_references;
            }
        }
        self.is_frozen.store(is_frozen, Ordering::Relaxed);
        is_frozen
    }

    pub fn loan(&self) -> MutexGuard<'_, Loan> {
        self.memory.get().0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
