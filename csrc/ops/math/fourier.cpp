// Discrete Fourier transforms, an axis at a time.
#include <bit>
#include <cmath>
#include <numbers>

#include "ops/common.h"

namespace torch_tpu::ops {
namespace {

// at::native::fft_norm_mode: the result is divided by the length to the power of half of this.
using Normalization = int64_t;

// The transform of the rows of `x`, whose length is a power of two. Every pass of Stockham's
// algorithm has the same shapes, so they are one loop. `roots` is the unit circle's lower half.
Value stockham(Value x, Value roots) {
  const int64_t half = x.size(1) / 2;
  if (half == 0) return x;
  const Value place = iota(x.builder(), {DType::I32, {2 * half}}, 0);
  const auto pick = [](Value from, Value places) {
    return gather(from, as_coordinates(places), slices_along(from.rank() - 1, from.rank(), 1));
  };
  return for_loop(std::bit_width<uint64_t>(half), {x}, [&](Value pass, const Values& s) {
    const Value span = shift_left(1, pass);
    const Value offset = place & (span - 1);
    const Value source = shift_right_logical(place, pass + 1) * span + offset;
    const Value root = pick(roots, offset * (half / span));
    return Values{pick(s[0], source) +
                  select(eq(place & span, 0), root, -root) * pick(s[0], source + half)};
  })[0];
}

// exp(-i pi turns / length)
Value phases(Value turns, int64_t length) {
  const Value angle =
      convert(turns, DType::F64) * (-std::numbers::pi / static_cast<double>(length));
  return complex(cos(angle), sin(angle));
}

// A short row is multiplied by the transform's matrix. Any other length is a convolution with a
// chirp (Bluestein, 1970).
Value forward_rows(Value x) {
  constexpr int64_t kLongestProduct = 64;
  const int64_t length = x.size(1);
  if (length <= kLongestProduct) {
    const Value j = iota(x.builder(), {DType::I32, {length, length}}, 0);
    const Value matrix = phases(2 * remainder(j * iota_like(j, 1), length), length);
    return reduce_sum(as_coordinates(x) * matrix, {1});
  }
  const auto size = static_cast<int64_t>(
      std::bit_ceil<uint64_t>(std::has_single_bit<uint64_t>(length) ? length : (2 * length) - 1));
  const Value roots = phases(2 * iota(x.builder(), {DType::I32, {size / 2}}, 0), size);
  if (size == length) return stockham(x, roots);
  const Value k = iota(x.builder(), {index_type(length * length), {1, length}}, 1);
  const Value chirp = phases(remainder(k * k, 2 * length), length);
  const Value kernel = concatenate({pad_in_dim(chirp, 0, 1, 0, size - (2 * length) + 1),
                                    reverse(slice_in_dim(chirp, 1, 1, length), {1})},
                                   1);
  const Value both = stockham(
      concatenate({conj(kernel), pad_in_dim(x * chirp, 0, 1, 0, size - length)}, 0), roots);
  const Value spectrum = slice_in_dim(both, 0, 0, 1) * slice_in_dim(both, 0, 1, both.size(0));
  return slice_in_dim(conj(stockham(conj(spectrum), roots)), 1, 0, length) * chirp *
         (1 / static_cast<double>(size));
}

// hlo::fft in double precision, for a target that has none.
Value own_fft(Value x, std::string_view kind, int64_t length) {
  const Type result = fft(x, kind, length).type();
  if (x.numel() == 0) return full(x.builder(), result, 0);
  Value rows = reshape(convert(x, DType::C128), {x.numel() / x.size(-1), x.size(-1)});
  if (kind == "IRFFT") {
    rows = concatenate({rows, conj(reverse(slice_in_dim(rows, 1, 1, (length + 1) / 2), {1}))}, 1);
  }
  rows = kind.starts_with('I') ? conj(forward_rows(conj(rows))) * (1 / static_cast<double>(length))
                               : forward_rows(rows);
  return reshape(convert(slice_in_dim(rows, 1, 0, result.dims.back()), result.dtype), result.dims);
}

Value transform(const Op& op, Value x, int64_t axis, std::string_view kind, int64_t length,
                Normalization normalization) {
  const int64_t last = x.rank() - 1;
  const bool native = real_type(x.dtype()) != DType::F64 || op.target().has_complex128_fft;
  const Value y =
      move_axis((native ? fft : own_fft)(move_axis(x, axis, last), kind, length), last, axis);
  // XLA's inverses have already divided by the length.
  const double exponent =
      (kind.starts_with('I') ? 1 : 0) - (static_cast<double>(normalization) / 2);
  return exponent == 0 ? y : y * std::pow(length, exponent);
}

Value complex_transform(Op& op, Value x, const Dims& axes, Normalization normalization,
                        bool forward) {
  for (int64_t axis : axes)
    x = transform(op, x, axis, forward ? "FFT" : "IFFT", x.size(axis), normalization);
  return x;
}
LOWER("_fft_c2c", complex_transform, Strides::Fourier);

Dims all_but_last(const Dims& axes) {
  require(!axes.empty(), "expected at least one dimension");
  return {axes.begin(), axes.end() - 1};
}

LOWER(
    "_fft_r2c",
    [](Op& op, Value x, const Dims& axes, Normalization normalization, bool onesided) {
      if (!onesided)
        return complex_transform(op, complex(x, full_like(x, 0)), axes, normalization, true);
      const Dims rest = all_but_last(axes);
      return complex_transform(
          op, transform(op, x, axes.back(), "RFFT", x.size(axes.back()), normalization), rest,
          normalization, true);
    },
    Strides::HalvedFourier);

LOWER(
    "_fft_c2r",
    [](Op& op, Value x, const Dims& axes, Normalization normalization, int64_t length) {
      x = complex_transform(op, x, all_but_last(axes), normalization, false);
      return transform(op, slice_in_dim(x, axes.back(), 0, (length / 2) + 1), axes.back(), "IRFFT",
                       length, normalization);
    },
    Strides::HalvedFourier);

}  // namespace
}  // namespace torch_tpu::ops
