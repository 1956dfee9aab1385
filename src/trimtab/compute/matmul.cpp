// Float32 matrix products for compiled steps that run on one thread.
//
// At the sizes of RL networks, much of a BLAS product's time goes to dispatch, to copying both operands and to
// a separate pass for the bias. These functions stand in for AOTInductor's, and pass on what they do not suit.

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#include <torch/csrc/inductor/cpp_prefix.h>

namespace {

using Vector = at::vec::Vectorized<float>;
// An array of these stays in registers, while an array of Vectors is first cleared in memory.
using Register = float __attribute__((vector_size(sizeof(Vector))));
constexpr int64_t LANES = Vector::size();
// A tile's sums must fit in the registers: AVX-512 has 32, and AVX2 16.
constexpr int ROWS = 6, VECTORS = LANES == 16 ? 4 : 2;
// Beyond this depth or height the operands outgrow the cache, which BLAS handles by blocking.
constexpr int64_t LONGEST = 512;

// A tensor seen as [batch, rows, columns]. An axis that is broadcast has stride 0.
struct Operand {
  float* data = nullptr;
  int64_t size[3] = {1, 1, 1}, stride[3] = {0, 0, 0};

  explicit Operand(AtenTensorHandle tensor) {
    if (!tensor) return;
    int64_t dim, *sizes, *strides;
    aoti_torch_get_data_ptr(tensor, reinterpret_cast<void**>(&data));
    aoti_torch_get_dim(tensor, &dim);
    aoti_torch_get_sizes(tensor, &sizes);
    aoti_torch_get_strides(tensor, &strides);
    for (int64_t axis = 0; axis < dim; ++axis) {
      size[3 - dim + axis] = sizes[axis];
      stride[3 - dim + axis] = sizes[axis] == 1 ? 0 : strides[axis];
    }
  }
  float* at(int64_t batch, int64_t row, int64_t column) const {
    return data + batch * stride[0] + row * stride[1] + column * stride[2];
  }
  bool dense_along(int axis) const { return size[axis] == 1 || stride[axis] == 1; }

  // Copies a block into rows of `span` floats, padded with zeros.
  void copy(int64_t batch, int64_t row, int64_t column, int64_t height, int64_t width, float* to, int64_t span) const {
    if (width < span) std::fill_n(to, height * span, 0.0f);
    const float* from = at(batch, row, column);
    const int64_t down = stride[1], along = stride[2];
    int64_t done = 0;
    if (dense_along(2)) {
      for (; done < height; ++done) {
        for (int64_t j = 0; j < width; j += LANES) {
          Vector::loadu(from + done * down + j, std::min(LANES, width - j)).store(to + done * span + j);
        }
      }
    } else if (dense_along(1) && width % LANES == 0) {
      done = height - height % LANES;
      for (int64_t j = 0; j < width; j += LANES) {
        for (int64_t i = 0; i < done; i += LANES) {
          at::vec::transpose_mxn<float, LANES, LANES>(from + i + j * along, along, to + i * span + j, span);
        }
      }
    }
    for (int64_t i = done; i < height; ++i) {
      for (int64_t j = 0; j < width; ++j) to[i * span + j] = from[i * down + j * along];
    }
  }
};

struct Product {
  Operand out, bias, a, b;
  int64_t rows = out.size[1], columns = out.size[2], depth = a.size[2];

  void run() const {
    for (int64_t batch = 0; batch < out.size[0]; ++batch) {
      if (std::min(rows, columns) <= 2 && a.dense_along(2) && b.dense_along(1)) {
        dots(batch);
        continue;
      }
      int64_t column = skipping_zeros(batch);
      for (; columns - column > 2 * LANES; column += VECTORS * LANES) panel<VECTORS>(batch, column);
      for (; columns - column > LANES; column += 2 * LANES) panel<2>(batch, column);
      if (column < columns) panel<1>(batch, column);
    }
  }

  // With so few rows or columns, copying b would cost as much as the product.
  void dots(int64_t batch) const {
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) {
        const float *left = a.at(batch, i, 0), *right = b.at(batch, 0, j);
        Vector sums(0.0f);
        int64_t k = 0;
        for (; k + LANES <= depth; k += LANES) {
          sums = at::vec::fmadd(Vector::loadu(left + k), Vector::loadu(right + k), sums);
        }
        float sum = k ? at::vec::vec_reduce_all<float>(std::plus<Vector>(), sums) : 0.0f;
        for (; k < depth; ++k) sum += left[k] * right[k];
        *out.at(batch, i, j) = bias.data ? sum + *bias.at(batch, i, j) : sum;
      }
    }
  }

#ifdef CPU_CAPABILITY_AVX2
  // After a ReLU, half or more of a is zero, and so is its gradient. Leaving those terms out of the sums changes no
  // finite result. Returns the number of columns done.
  int64_t skipping_zeros(int64_t batch) const {
    constexpr int64_t BLOCK = 64, SAMPLES = 256;  // A square block of b stays in the first cache.
    if (std::min({rows, columns, depth}) < 2 * BLOCK) return 0;
    int64_t zeros = 0;
    for (int64_t n = 0; n < SAMPLES; ++n) zeros += *a.at(batch, n * 7 % rows, n * 13 % depth) == 0;
    if (zeros < 0.35 * SAMPLES) return 0;

    const int64_t whole = columns - columns % BLOCK;
    alignas(64) float left[LONGEST * BLOCK], right[BLOCK * BLOCK];
    uint64_t nonzero[LONGEST];
    for (int64_t k = 0; k < depth; k += BLOCK) {
      const int64_t count = std::min(BLOCK, depth - k);
      a.copy(batch, 0, k, rows, count, left, BLOCK);
      for (int64_t i = 0; i < rows; ++i) {
        uint64_t bits = 0;
        for (int j = 0; j < BLOCK; j += LANES) {
          const __m256 differs = _mm256_cmp_ps(_mm256_load_ps(left + i * BLOCK + j), __m256{}, _CMP_NEQ_UQ);
          bits |= uint64_t(_mm256_movemask_ps(differs)) << j;
        }
        nonzero[i] = bits;
      }
      const Operand& start = k ? out : bias;
      for (int64_t column = 0; column < whole; column += BLOCK) {
        b.copy(batch, k, column, count, BLOCK, right, BLOCK);
        const float* from = start.data ? start.at(batch, 0, column) : nullptr;
        float* result = out.at(batch, 0, column);
        const int64_t height = rows, from_down = start.stride[1], out_down = out.stride[1];
        for (int64_t i = 0; i < height; ++i) {
          __m256 sums[BLOCK / LANES];
#pragma GCC unroll 8
          for (int n = 0; n < BLOCK / LANES; ++n) {
            sums[n] = from ? _mm256_loadu_ps(from + i * from_down + n * LANES) : __m256{};
          }
          for (uint64_t bits = nonzero[i]; bits; bits &= bits - 1) {
            const int64_t term = __builtin_ctzll(bits);
            const __m256 factor = _mm256_set1_ps(left[i * BLOCK + term]);
#pragma GCC unroll 8
            for (int n = 0; n < BLOCK / LANES; ++n) {
              sums[n] = _mm256_fmadd_ps(factor, _mm256_load_ps(right + term * BLOCK + n * LANES), sums[n]);
            }
          }
#pragma GCC unroll 8
          for (int n = 0; n < BLOCK / LANES; ++n) _mm256_storeu_ps(result + i * out_down + n * LANES, sums[n]);
        }
      }
    }
    return whole;
  }
#else
  int64_t skipping_zeros(int64_t) const { return 0; }
#endif

  // Copies some columns of b side by side, and multiplies every row of a by them.
  template <int vectors>
  void panel(int64_t batch, int64_t column) const {
    constexpr int64_t span = vectors * LANES;
    alignas(64) float packed[LONGEST * span];
    const int64_t width = std::min(span, columns - column);
    b.copy(batch, 0, column, depth, width, packed, span);
    int64_t row = 0;
    for (; row + ROWS <= rows; row += ROWS) tile<ROWS, vectors>(packed, batch, row, column, width);
    for (; row + 2 <= rows; row += 2) tile<2, vectors>(packed, batch, row, column, width);
    if (row < rows) tile<1, vectors>(packed, batch, row, column, width);
  }

  template <int height, int vectors>
  void tile(const float* packed, int64_t batch, int64_t row, int64_t column, int64_t width) const {
    // Locals, because the compiler must assume that a vector store changes any member.
    const int64_t down = a.stride[1], along = a.stride[2], out_down = out.stride[1], bias_down = bias.stride[1];
    const float *left = a.at(batch, row, 0), *start = bias.data ? bias.at(batch, row, column) : nullptr;
    float* result = out.at(batch, row, column);
    const bool whole = width == vectors * LANES;

    Register sums[height * vectors];
#pragma GCC unroll 24
    for (int n = 0; n < height * vectors; ++n) {
      const int64_t i = n / vectors, j = n % vectors * LANES;
      if (!start || j >= width) sums[n] = Vector(0.0f);
      else sums[n] = Vector::loadu(start + i * bias_down + j, whole ? LANES : std::min(LANES, width - j));
    }
    for (int64_t k = depth; k > 0; --k, left += along, packed += vectors * LANES) {
#pragma GCC unroll 24
      for (int n = 0; n < height * vectors; ++n) {
        const int64_t i = n / vectors, j = n % vectors * LANES;
        sums[n] = at::vec::fmadd(Vector(left[i * down]), Vector::loadu(packed + j), Vector(sums[n]));
      }
    }
#pragma GCC unroll 24
    for (int n = 0; n < height * vectors; ++n) {
      const int64_t i = n / vectors, j = n % vectors * LANES;
      if (whole) Vector(sums[n]).store(result + i * out_down + j);
      else if (j < width) Vector(sums[n]).store(result + i * out_down + j, std::min(LANES, width - j));
    }
  }
};

// Does out = bias + a × b and returns true, or returns false having done nothing.
bool multiplied(AtenTensorHandle out, AtenTensorHandle bias, AtenTensorHandle a, AtenTensorHandle b) {
  int32_t dtype;
  aoti_torch_get_dtype(out, &dtype);
  const Product product{Operand(out), Operand(bias), Operand(a), Operand(b)};
  const bool suits = dtype == aoti_torch_dtype_float32() && product.depth <= LONGEST &&
      product.rows <= LONGEST && product.out.dense_along(2) &&
      (!bias || product.columns == 1 || product.bias.stride[2] == 1);
  if (suits) product.run();
  return suits;
}

}  // namespace

using Handle = AtenTensorHandle;

extern "C" AOTITorchError trimtab_mm_out(Handle out, Handle a, Handle b) {
  return multiplied(out, nullptr, a, b) ? 0 : aoti_torch_cpu_mm_out(out, a, b);
}

extern "C" AOTITorchError trimtab_bmm_out(Handle out, Handle a, Handle b) {
  return multiplied(out, nullptr, a, b) ? 0 : aoti_torch_cpu_bmm_out(out, a, b);
}

extern "C" AOTITorchError trimtab_addmm_out(Handle out, Handle c, Handle a, Handle b, double beta, double alpha) {
  const bool done = beta == 1 && alpha == 1 && multiplied(out, c, a, b);
  return done ? 0 : aoti_torch_cpu_addmm_out(out, c, a, b, beta, alpha);
}

extern "C" AOTITorchError trimtab_baddbmm_out(Handle out, Handle c, Handle a, Handle b, double beta, double alpha) {
  const bool done = beta == 1 && alpha == 1 && multiplied(out, c, a, b);
  return done ? 0 : aoti_torch_cpu_baddbmm_out(out, c, a, b, beta, alpha);
}
