//! What an operator reads from its node when it is created.

use std::ffi::CStr;

use crate::error::{Result, bail};

/// A call in a graph. Each `read` method gives `None` if the attribute is missing or has another type.
#[expect(missing_docs, reason = "the names say it")]
pub trait Node {
    fn get_output_count(&self) -> Result<usize>;
    fn read_float(&self, name: &CStr) -> Option<f32>;
    fn read_int(&self, name: &CStr) -> Option<i64>;
    fn read_ints(&self, name: &CStr) -> Option<Vec<i64>>;
    fn read_string(&self, name: &CStr) -> Option<String>;
}

impl dyn Node + '_ {
    /// A wrong type must not give the default, as a missing attribute does.
    fn check_type<T>(&self, name: &CStr, expected: &str, value: Option<T>) -> Result<Option<T>> {
        let has_other_type = value.is_none()
            && (self.read_float(name).is_some()
                || self.read_int(name).is_some()
                || self.read_ints(name).is_some()
                || self.read_string(name).is_some());
        if has_other_type {
            bail!("attribute {} must be {expected}", name.to_string_lossy());
        }
        Ok(value)
    }

    pub(super) fn get_float(&self, name: &CStr) -> Result<Option<f32>> {
        self.check_type(name, "a float", self.read_float(name))
    }

    pub(super) fn get_string(&self, name: &CStr) -> Result<Option<String>> {
        self.check_type(name, "a string", self.read_string(name))
    }

    pub(super) fn get_size(&self, name: &CStr) -> Result<Option<usize>> {
        let value = self.check_type(name, "an int", self.read_int(name))?;
        value.map(|value| convert_to_size(name, value)).transpose()
    }

    /// Empty if the attribute is missing.
    pub(super) fn get_sizes(&self, name: &CStr) -> Result<Vec<usize>> {
        let values = self.check_type(name, "a list of ints", self.read_ints(name))?;
        values.into_iter().flatten().map(|value| convert_to_size(name, value)).collect()
    }

    /// False if the attribute is missing.
    pub(super) fn get_flag(&self, name: &CStr) -> Result<bool> {
        match self.get_size(name)?.unwrap_or(0) {
            value @ (0 | 1) => Ok(value == 1),
            value => bail!("{} is {value}, expected 0 or 1", name.to_string_lossy()),
        }
    }
}

fn convert_to_size(name: &CStr, value: i64) -> Result<usize> {
    match usize::try_from(value) {
        Ok(size) => Ok(size),
        Err(_) => bail!("{} is {value}, expected a non-negative integer", name.to_string_lossy()),
    }
}
