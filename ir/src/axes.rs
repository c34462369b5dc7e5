//! Axis attributes as indices.

/// Converts `axis` to an index below `rank`. A negative `axis` counts from the end.
pub fn axis(axis: i64, rank: usize) -> Option<usize> {
    let index = if axis < 0 { axis.checked_add(rank as i64)? } else { axis };
    usize::try_from(index).ok().filter(|&index| index < rank)
}

/// For each of `rank` axes, whether `axes` contains it. `None` if an entry is out of range or
/// repeated.
pub(crate) fn get_axis_mask(axes: &[i64], rank: usize) -> Option<Vec<bool>> {
    let mut mask = vec![false; rank];
    for &entry in axes {
        if std::mem::replace(&mut mask[axis(entry, rank)?], true) {
            return None;
        }
    }
    Some(mask)
}

/// Converts `axes` to indices, keeping their order. `None` for `axes` selects all `rank` axes.
pub(crate) fn normalize_axes(axes: Option<&[i64]>, rank: usize) -> Option<Vec<usize>> {
    let Some(axes) = axes else { return Some((0..rank).collect()) };
    get_axis_mask(axes, rank)?;
    axes.iter().map(|&entry| axis(entry, rank)).collect()
}
