//! Locking that ignores poison: a panic is reported to the host, whose later calls must still work.

use std::sync::{LockResult, Mutex, MutexGuard, PoisonError};

pub fn ignore_poison<T>(result: LockResult<T>) -> T {
    result.unwrap_or_else(PoisonError::into_inner)
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    ignore_poison(mutex.lock())
}
