//! Several registers as one vector.

use super::Lanewise;

/// Issues each operation on `COUNT` registers in turn, which hides the latency of a long formula.
#[derive(Clone, Copy)]
pub(crate) struct Unrolled<S, const COUNT: usize>(pub S);

macro_rules! define_unrolled_methods {
    ($($name:ident($first:ident $(, $other:ident)*);)*) => {$(
        #[inline(always)]
        fn $name(self, mut $first: Self::Vector $(, $other: Self::Vector)*) -> Self::Vector {
            for index in 0..COUNT {
                $first[index] = self.0.$name($first[index] $(, $other[index])*);
            }
            $first
        }
    )*};
}

impl<S: Lanewise, const COUNT: usize> Lanewise for Unrolled<S, COUNT> {
    const LANES: usize = COUNT * S::LANES;
    type Vector = [S::Vector; COUNT];

    #[inline(always)]
    fn load(self, source: &[f32]) -> Self::Vector {
        let mut vector = self.zero();
        // One check of the length serves all registers.
        if source.len() >= Self::LANES {
            for index in 0..COUNT {
                vector[index] = self.0.load(&source[index * S::LANES..][..S::LANES]);
            }
        } else {
            std::hint::cold_path();
            for index in 0..COUNT {
                vector[index] = self.0.load(source.get(index * S::LANES..).unwrap_or_default());
            }
        }
        vector
    }

    #[inline(always)]
    fn store(self, target: &mut [f32], vector: Self::Vector) {
        if target.len() >= Self::LANES {
            for index in 0..COUNT {
                self.0.store(&mut target[index * S::LANES..][..S::LANES], vector[index]);
            }
        } else {
            std::hint::cold_path();
            for index in 0..COUNT {
                self.0.store(target.get_mut(index * S::LANES..).unwrap_or_default(), vector[index]);
            }
        }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        [self.0.splat(value); COUNT]
    }

    #[inline(always)]
    fn shift_left(self, mut vector: Self::Vector, bit_count: i32) -> Self::Vector {
        for index in 0..COUNT {
            vector[index] = self.0.shift_left(vector[index], bit_count);
        }
        vector
    }

    define_unrolled_methods! {
        add(a, b);
        sub(a, b);
        mul(a, b);
        div(a, b);
        sqrt(vector);
        max(a, b);
        min(a, b);
        mul_add(a, b, c);
        compare_less(a, b);
        select(mask, a, b);
        and(a, b);
        or(a, b);
        round_to_int(vector);
        convert_to_float(vector);
    }
}
