//! The sums from which the relative difference and the cosine of two tensors come.

/// Sums over the pairs of numbers in which both are finite.
#[derive(Clone, Copy, Default)]
pub(super) struct Sums {
    squares_a: f64,
    squares_b: f64,
    products: f64,
    /// Summed on its own: worked out from the other three, a small difference would be lost to rounding.
    squared_gaps: f64,
    /// Whether a pair that is left out differs, so that the sums would hide it.
    has_infinite_gap: bool,
}

impl Sums {
    /// Of two tensors that are equal, and whose finite numbers have this sum of squares.
    pub(super) fn of_equal(squares: f64) -> Self {
        Self {
            squares_a: squares,
            squares_b: squares,
            products: squares,
            ..Self::default()
        }
    }

    pub(super) fn of(numbers_a: &[f64], numbers_b: &[f64]) -> Self {
        let mut sums = Self::default();
        for (&a, &b) in numbers_a.iter().zip(numbers_b) {
            if a.is_finite() && b.is_finite() {
                sums.squares_a += a * a;
                sums.squares_b += b * b;
                sums.products += a * b;
                sums.squared_gaps += (a - b) * (a - b);
            } else if a != b && !(a.is_nan() && b.is_nan()) {
                sums.has_infinite_gap = true;
            }
        }
        sums
    }

    pub(super) fn join(self, other: Self) -> Self {
        Self {
            squares_a: self.squares_a + other.squares_a,
            squares_b: self.squares_b + other.squares_b,
            products: self.products + other.products,
            squared_gaps: self.squared_gaps + other.squared_gaps,
            has_infinite_gap: self.has_infinite_gap || other.has_infinite_gap,
        }
    }

    /// `|a - b|`.
    pub(super) fn norm(&self) -> Option<f64> {
        self.if_meaningful(self.squared_gaps.sqrt())
    }

    /// `|a - b| / |b|`.
    pub(super) fn relative_norm(&self) -> Option<f64> {
        if self.squared_gaps == 0.0 {
            return self.if_meaningful(0.0);
        }
        self.if_meaningful(self.squared_gaps.sqrt() / self.squares_b.sqrt())
    }

    pub(super) fn cosine(&self) -> Option<f64> {
        let cosine = self.products / (self.squares_a.sqrt() * self.squares_b.sqrt());
        Some(self.if_meaningful(cosine)?.clamp(-1.0, 1.0))
    }

    fn if_meaningful(&self, value: f64) -> Option<f64> {
        // Only numbers in fp64 can overflow the sums.
        let are_sums_finite = (self.squares_a + self.squares_b).is_finite();
        (value.is_finite() && are_sums_finite && !self.has_infinite_gap).then_some(value)
    }
}
