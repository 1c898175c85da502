// Determinants, solves and least squares, from the factorisations that are lowered.
#include <ATen/native/LinearAlgebraUtils.h>
#include <ATen/ops/_linalg_check_errors.h>
#include <ATen/ops/_linalg_det.h>
#include <ATen/ops/_linalg_slogdet.h>
#include <ATen/ops/_linalg_solve_ex.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/linalg_eig.h>
#include <ATen/ops/linalg_lu_factor_ex.h>
#include <ATen/ops/linalg_lu_solve.h>
#include <ATen/ops/linalg_svd.h>
#include <ATen/ops/ones.h>
#include <torch/library.h>

#include "device/dispatch/registration.h"
#include "device/kernels/composing.h"
#include "hlo/type.h"

namespace torch_tpu::device {
namespace {

// The gradients of determinants and solves expect the LU factorisation that the CPU makes: in some
// releases and for some strides, that of the transpose.
Tensor probe() { return at::ones({2, 2}, at::kFloat).triu(); }
bool is_of_transpose(const Tensor& probe_factors) { return !probe_factors.equal(probe()); }

// Writes the factors and pivots, and gives LAPACK's `info`.
Tensor factorize(const Tensor& a, bool transposed, Tensor& factors, Tensor& pivots) {
  Tensor info = a.new_empty({0}, at::kInt);
  at::linalg_lu_factor_ex_out(factors, pivots, info, transposed ? a.mT() : a);
  return info;
}

bool is_real_and_contiguous(const Tensor& a) { return a.is_contiguous() && !a.is_complex(); }

// The diagonal of U, negated wherever a row was swapped.
Tensor signed_pivots(const Tensor& factors, const Tensor& pivots) {
  const Tensor diagonal = factors.diagonal(0, -2, -1);
  return diagonal.where(pivots.eq(at::arange(1, pivots.size(-1) + 1, pivots.options())),
                        diagonal.neg());
}

std::tuple<Tensor&, Tensor&, Tensor&> det(const Tensor& a, Tensor& result, Tensor& factors,
                                          Tensor& pivots) {
  static const bool transposes = is_of_transpose(std::get<1>(at::_linalg_det(probe())));
  at::native::squareCheckInputs(a, "linalg.det");
  factorize(a, transposes && is_real_and_contiguous(a), factors, pivots);
  return {write_out(signed_pivots(factors, pivots).prod(-1), result), factors, pivots};
}

std::tuple<Tensor&, Tensor&, Tensor&, Tensor&> slogdet(const Tensor& a, Tensor& sign,
                                                       Tensor& logarithm, Tensor& factors,
                                                       Tensor& pivots) {
  static const bool transposes = is_of_transpose(std::get<2>(at::_linalg_slogdet(probe())));
  at::native::squareCheckInputs(a, "linalg.slogdet");
  factorize(a, transposes && is_real_and_contiguous(a), factors, pivots);
  const Tensor terms = signed_pivots(factors, pivots);
  return {write_out(terms.sgn().prod(-1), sign), write_out(terms.abs().log().sum(-1), logarithm),
          factors, pivots};
}

std::tuple<Tensor&, Tensor&, Tensor&, Tensor&> solve(const Tensor& a, const Tensor& b, bool left,
                                                     bool check, Tensor& result, Tensor& factors,
                                                     Tensor& pivots, Tensor& info) {
  static const bool transposes =
      is_of_transpose(std::get<1>(at::_linalg_solve_ex(probe(), probe())));
  at::native::squareCheckInputs(a, "linalg.solve");
  const bool transposed = transposes && is_real_and_contiguous(a);
  write_out(factorize(a, transposed, factors, pivots), info);
  if (check) at::_linalg_check_errors(info, "torch.linalg.solve_ex", a.dim() == 2);
  const bool vectors = at::native::linalg_solve_is_vector_rhs(a, b);
  const Tensor x =
      at::linalg_lu_solve(factors, pivots, vectors ? b.unsqueeze(-1) : b, left, transposed);
  return {write_out(vectors ? x.squeeze(-1) : x, result), factors, pivots, info};
}

// Every driver is served by the SVD, and decides only what is returned, as on the CPU.
std::tuple<Tensor&, Tensor&, Tensor&, Tensor&> least_squares(const Tensor& a, const Tensor& b,
                                                             std::optional<double> cutoff,
                                                             std::optional<c10::string_view> chosen,
                                                             Tensor& solution, Tensor& residuals,
                                                             Tensor& rank,
                                                             Tensor& singular_values) {
  const c10::string_view driver = chosen.value_or("gelsy");
  const bool spectral = driver == "gelsd" || driver == "gelss";
  TORCH_CHECK(
      spectral || driver == "gels" || driver == "gelsy",
      "torch.linalg.lstsq: parameter `driver` should be one of (gels, gelsy, gelsd, gelss)");
  TORCH_CHECK(a.dim() >= 2 && b.dim() >= 1 && (a.dim() == b.dim() || a.dim() == b.dim() + 1),
              "torch.linalg.lstsq: expected matrices, and right-hand sides with as many dimensions "
              "or one fewer");
  TORCH_CHECK(a.scalar_type() == b.scalar_type(),
              "torch.linalg.lstsq: Expected input and other to have the same dtype");
  const bool vectors = at::native::linalg_solve_is_vector_rhs(a, b);
  const Tensor sides = vectors ? b.unsqueeze(-1) : b;
  TORCH_CHECK(sides.dim() == a.dim() && a.size(-2) == sides.size(-2),
              "torch.linalg.lstsq: input.size(-2) should match other.size(", vectors ? -1 : -2,
              ")");

  const auto [u, s, vh] = at::linalg_svd(a, false);
  const double rounding = at::native::_get_epsilon(s.scalar_type());
  double share = cutoff.value_or(rounding * static_cast<double>(std::max(a.size(-2), a.size(-1))));
  if (share < 0) share = rounding;
  const Tensor kept = s.le(s.slice(-1, 0, 1).mul(driver == "gels" ? 0 : share)).logical_not();
  const auto product = [](const Tensor& x, const Tensor& y) {
    return call_own("torch_tpu::matrix_product", {x, y})[0].toTensor();
  };
  const Tensor x =
      product(vh.mH(), product(u.mH(), sides).mul(s.reciprocal().where(kept, 0).unsqueeze(-1)));
  const auto batch = x.sizes().slice(0, x.dim() - 2);
  const auto for_each_system = [&](const Tensor& each) {
    return each.expand(at::DimVector(hlo::concat(batch.vec(), {each.size(-1)})));
  };

  if (solution.numel() == 0) {  // as LAPACK leaves it: in columns as long as the longer side
    const Tensor columns =
        x.new_empty(hlo::concat(batch.vec(), {x.size(-1), std::max(a.size(-2), a.size(-1))}));
    const Tensor place = columns.mT().slice(-2, 0, x.size(-2));
    solution.set_(vectors ? place.squeeze(-1) : place);
  }
  write_out(vectors ? x.squeeze(-1) : x, solution);
  if (driver != "gels") write_out(for_each_system(kept).sum(-1), rank);
  if (spectral) write_out(for_each_system(s), singular_values);
  if (a.size(-2) > a.size(-1) && (driver == "gels" || (spectral && kept.all().item<bool>()))) {
    write_out(product(a, x).sub(sides).abs().square().sum(-2), residuals);
  }
  return {solution, residuals, rank, singular_values};
}

// The eigenvectors are dropped, and so not computed.
Tensor eigenvalues(const Tensor& a) { return std::get<0>(at::linalg_eig(a)); }

}  // namespace

void register_solver_kernels(torch::Library& aten, torch::Library& own) {
  own.def("matrix_product(Tensor a, Tensor b) -> Tensor");
  aten.impl("_linalg_eigvals", TORCH_FN(eigenvalues));
  derive_out_form(aten, "linalg_eigvals.out");
  aten.impl("linalg_lstsq.out", TORCH_FN(least_squares));
  aten.impl("_linalg_det.result", TORCH_FN(det));
  aten.impl("_linalg_slogdet.sign", TORCH_FN(slogdet));
  aten.impl("_linalg_solve_ex.result", TORCH_FN(solve));
}

}  // namespace torch_tpu::device
