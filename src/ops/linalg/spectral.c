// spectral.c: eigh and svd, and what is made from them: roots, polar factors, pseudoinverses and least squares.
#include <inttypes.h>
#include <strings.h>

#include "base/memory.h"
#include "ops/linalg/jacobi.h"

// _linalg_eigh(Tensor A, str UPLO="L", bool compute_v=True) -> (Tensor eigenvalues, Tensor eigenvectors)
static Val lower_linalg_eigh(Builder *b, Args *args) {
  Val a = arg_square_matrices(b, args, 0);
  Shape batch = matrix_batch(a);
  const char *triangle = arg_string(args, 1);
  bool upper = strcasecmp(triangle, "U") == 0;
  REQUIRE(b, upper || strcasecmp(triangle, "L") == 0, "Expected UPLO argument to be 'L' or 'U', but got %s", triangle);
  Spectrum s = decompose_hermitian(b, matrix_hermitian(b, matrix_stack(b, a, batch), upper));
  Val vectors = arg_bool(args, 2) ? result_matrices(b, args, s.left, batch) : result_omitted(b, val_dtype(a));
  return val_tuple(b, VALS(result_vectors(b, s.values, batch), vectors));
}

static Spectrum checked_svd(Builder *b, Val a, bool full) {
  v_check(b, v_eq(b, a, a), ERR_LINALG,
          "The algorithm failed to converge because the input matrix contained non-finite values");
  return decompose_singular(b, a, full);
}

// _linalg_svd(Tensor A, bool full_matrices=False, bool compute_uv=True, *, str? driver=None)
//     -> (Tensor U, Tensor S, Tensor Vh)
static Val lower_linalg_svd(Builder *b, Args *args) {
  REQUIRE(b, !arg_given(args, 3), "keyword argument `driver=` is only supported on CUDA inputs");
  Val a = arg_matrices(b, args, 0);
  Shape batch = matrix_batch(a);
  Spectrum s = checked_svd(b, matrix_stack(b, a, batch), arg_bool(args, 1));
  Val values = result_vectors(b, s.values, batch), none = result_omitted(b, val_dtype(a));
  if (!arg_bool(args, 2)) return val_tuple(b, VALS(none, values, none));
  Val right = result_matrices(b, args, matrix_adjoint(b, s.right), batch);
  return val_tuple(b, VALS(result_matrices(b, args, s.left, batch), values, right));
}

// The Hermitian matrix with these eigenvectors and eigenvalues. The mean makes it so in its last bits too.
static Val compose_hermitian(Builder *b, Val vectors, Val values) {
  Val x = v_matmul_precisely(b, v_mul(b, vectors, values), matrix_adjoint(b, vectors));
  return v_mul(b, v_add(b, x, matrix_adjoint(b, x)), v_like(b, x, 0.5));
}

// linalg_matrix_sqrth(Tensor self) -> Tensor
static Val lower_linalg_matrix_sqrth(Builder *b, Args *args) {
  Val a = arg_square_matrices(b, args, 0);
  Shape batch = matrix_batch(a);
  Spectrum s = decompose_hermitian(b, matrix_hermitian(b, matrix_stack(b, a, batch), false));
  Val roots = v_sqrt(b, v_max(b, s.values, v_like(b, s.values, 0)));
  return unstack(b, compose_hermitian(b, s.left, roots), batch);
}

// linalg_polar(Tensor A) -> (Tensor U, Tensor H)
static Val lower_linalg_polar(Builder *b, Args *args) {
  Val a = arg_matrices(b, args, 0);
  int64_t rows = matrix_rows(b, a), columns = matrix_columns(b, a);
  REQUIRE(b, rows >= columns,
          "input must have at least as many rows as columns, but got %" PRId64 " by %" PRId64 " matrices", rows,
          columns);
  Shape batch = matrix_batch(a);
  Spectrum s = checked_svd(b, matrix_stack(b, a, batch), false);
  Val unitary = v_matmul_precisely(b, s.left, matrix_adjoint(b, s.right));
  return val_tuple(b, VALS(unstack(b, unitary, batch), unstack(b, compose_hermitian(b, s.right, s.values), batch)));
}

static Val largest_value(Builder *b, Spectrum s) { return largest_magnitude(b, s.values, DIM_BIT(COLUMNS)); }

// right diag(1 / values), with zeros for the values that do not exceed the cutoff.
static Val inverted_right(Builder *b, Spectrum s, Val cutoff) {
  return v_keep(b, v_not(b, v_le(b, v_abs(b, s.values), cutoff)), divide_unless_zero(b, s.right, s.values));
}

static double default_tolerance(Builder *b, Val a) {
  return machine_epsilon(val_dtype(a)) * (double)MAX(matrix_rows(b, a), matrix_columns(b, a));
}

// One for each matrix, or NULL.
static Val arg_tolerance(Builder *b, Args *args, int index, Shape batch) {
  if (!arg_given(args, index)) return NULL;
  REQUIRE(b, !dtype_is_complex(arg_dtype(args, index)), "a tolerance of complex type is not supported");
  Val tolerance = arg_as(args, index, dtype_real(arg_dtype(args, 0)));
  return vector_stack(b, v_unsqueeze(b, tolerance, val_rank(tolerance)), batch);
}

// linalg_pinv.atol_rtol_tensor(Tensor self, *, Tensor? atol=None, Tensor? rtol=None, bool hermitian=False) -> Tensor
static Val lower_linalg_pinv(Builder *b, Args *args) {
  Val a = arg_bool(args, 3) ? arg_square_matrices(b, args, 0) : arg_matrices(b, args, 0);
  Shape batch = matrix_batch(a);
  a = matrix_stack(b, a, batch);
  Spectrum s = arg_bool(args, 3) ? decompose_hermitian(b, matrix_hermitian(b, a, false)) : checked_svd(b, a, false);
  Val absolute = arg_tolerance(b, args, 1, batch), relative = arg_tolerance(b, args, 2, batch);
  Val zero = v_like(b, s.values, 0);
  if (!absolute) absolute = zero;
  if (!relative) relative = v_keep(b, v_le(b, absolute, zero), v_like(b, zero, default_tolerance(b, a)));
  Val right = inverted_right(b, s, v_max(b, absolute, v_mul(b, relative, largest_value(b, s))));
  return unstack(b, v_matmul_precisely(b, right, matrix_adjoint(b, s.left)), batch);
}

// Every driver is served by the SVD. They differ in which results they give, as they do on the CPU.
typedef struct {
  Val a, rhs, cutoff, rank;
  Spectrum spectrum;
  Shape own, batch;  // of A, and broadcast
  bool are_vectors, assumes_full_rank, gives_values;
} LeastSquares;

static bool driver_is(Args *args, const char *name) {
  return strcasecmp(arg_given(args, 3) ? arg_string(args, 3) : "gelsy", name) == 0;
}

static LeastSquares read_least_squares(Builder *b, Args *args) {
  LeastSquares p = {.assumes_full_rank = driver_is(args, "gels"),
                    .gives_values = driver_is(args, "gelsd") || driver_is(args, "gelss")};
  if (!p.assumes_full_rank && !p.gives_values && !driver_is(args, "gelsy"))
    builder_fail(b, ERR_RUNTIME, "parameter `driver` should be one of (gels, gelsy, gelsd, gelss)");
  Val a = arg_matrices(b, args, 0), rhs = arg_right_hand_sides(b, args, 1, a, &p.are_vectors);
  int extra_dims = val_rank(a) - val_rank(rhs) + p.are_vectors;
  if (extra_dims < 0 || extra_dims > 1)
    builder_fail(b, ERR_RUNTIME,
                 "input.dim() must be greater or equal to other.dim() and (input.dim() - other.dim()) <= 1");
  p.own = matrix_batch(a);
  p.batch = system_batch(b, a, rhs, true);
  p.a = matrix_stack(b, a, p.own);
  p.rhs = matrix_stack(b, rhs, p.batch);
  p.spectrum = checked_svd(b, p.a, false);

  DType real = dtype_real(val_dtype(a));
  Val rcond = arg_scalar_or(args, 2, real, default_tolerance(b, a));
  if (arg_below(args, 2, 0)) rcond = v_float(b, real, machine_epsilon(real) / 2);
  p.cutoff = p.assumes_full_rank ? v_float(b, real, 0) : v_mul(b, rcond, largest_value(b, p.spectrum));
  p.rank = v_sum(b, v_cast(b, v_gt(b, p.spectrum.values, p.cutoff), DTYPE_I32), DIM_BIT(COLUMNS));
  return p;
}

// Whether there are residuals.
static Val measure_linalg_lstsq(Builder *b, Args *args) {
  LeastSquares p = read_least_squares(b, args);
  int64_t columns = matrix_columns(b, p.a);
  if (matrix_rows(b, p.a) <= columns) return v_int(b, DTYPE_I64, 0);
  if (!p.gives_values) return v_int(b, DTYPE_I64, p.assumes_full_rank);
  return v_cast(b, v_all(b, v_eq(b, p.rank, v_int(b, DTYPE_I64, columns))), DTYPE_I64);
}

// linalg_lstsq(Tensor self, Tensor b, float? rcond=None, *, str? driver=None)
//     -> (Tensor solution, Tensor residuals, Tensor rank, Tensor singular_values)
static Val lower_linalg_lstsq(Builder *b, Args *args) {
  LeastSquares p = read_least_squares(b, args);
  if (p.assumes_full_rank)
    require_success(b, v_eq(b, p.spectrum.values, p.cutoff), "the input matrix does not have full rank");
  Val left = matrix_stack(b, unstack(b, p.spectrum.left, p.own), p.batch);
  Val right = matrix_stack(b, unstack(b, inverted_right(b, p.spectrum, p.cutoff), p.own), p.batch);
  Val projected = v_matmul_precisely(b, matrix_adjoint(b, left), p.rhs), x = v_matmul_precisely(b, right, projected);

  Val none = result_omitted(b, dtype_real(val_dtype(p.a))), residuals = none;
  if (size_is(b, arg_measured(args), 1)) {
    Val missed = v_sub(b, p.rhs, v_matmul_precisely(b, left, projected));
    residuals = unstack(b, v_sum(b, squared_magnitude(b, missed), DIM_BIT(ROWS)), p.batch);
  }
  Val rank = result_scalars(b, v_cast(b, p.rank, DTYPE_I64), p.own);
  return val_tuple(b, VALS(p.are_vectors ? result_vectors(b, x, p.batch) : result_matrices(b, args, x, p.batch),
                           residuals, p.assumes_full_rank ? result_omitted(b, DTYPE_I64) : rank,
                           p.gives_values ? result_vectors(b, p.spectrum.values, p.own) : none));
}

const OpDef spectral_ops[] = {
    {"_linalg_eigh", lower_linalg_eigh, LINALG_DTYPES},
    {"_linalg_svd", lower_linalg_svd, LINALG_DTYPES},
    {"linalg_matrix_sqrth", lower_linalg_matrix_sqrth, LINALG_DTYPES},
    {"linalg_polar", lower_linalg_polar, LINALG_DTYPES},
    {"linalg_pinv.atol_rtol_tensor", lower_linalg_pinv, LINALG_DTYPES, CASTS_OUT},
    {"linalg_lstsq", lower_linalg_lstsq, LINALG_DTYPES, CASTS_OUT, .measure = measure_linalg_lstsq},
    {0},
};
