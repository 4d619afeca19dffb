// What every opreg kernel starts with. It needs no header.

#define INLINE __device__ __forceinline__

typedef long long Index;

// A float32 whose arithmetic is exact IEEE 754. CuPy compiles with -ftz=true, which flushes
// subnormals from every instruction that is not spelt out in PTX.
struct Single {
  float value;
  Single() = default;
  INLINE Single(float given) : value(given) {}
  INLINE operator float() const { return value; }
};

#define UNARY(function, instruction)                             \
  INLINE Single function(Single a) {                             \
    float result;                                                \
    asm(instruction " %0, %1;" : "=f"(result) : "f"(a.value));   \
    return result;                                               \
  }
#define BINARY(Result, Held, constraint, function, instruction)                            \
  INLINE Result function(Single a, Single b) {                                             \
    Held result;                                                                           \
    asm(instruction " %0, %1, %2;" : constraint(result) : "f"(a.value), "f"(b.value));     \
    return result;                                                                         \
  }
UNARY(sqrt, "sqrt.rn.f32")
UNARY(floor, "cvt.rmi.f32.f32")
UNARY(ceil, "cvt.rpi.f32.f32")
UNARY(trunc, "cvt.rzi.f32.f32")
UNARY(fabs, "abs.f32")
UNARY(operator-, "neg.f32")
BINARY(Single, float, "=f", operator+, "add.rn.f32")
BINARY(Single, float, "=f", operator-, "sub.rn.f32")
BINARY(Single, float, "=f", operator*, "mul.rn.f32")
BINARY(Single, float, "=f", operator/, "div.rn.f32")
BINARY(bool, unsigned, "=r", operator<, "set.lt.u32.f32")
BINARY(bool, unsigned, "=r", operator<=, "set.le.u32.f32")
BINARY(bool, unsigned, "=r", operator==, "set.eq.u32.f32")
BINARY(bool, unsigned, "=r", operator!=, "set.neu.u32.f32")

// The 16-bit floats are only stored. Rounding to them is to nearest, with ties to even.
struct Half { unsigned short bits; };
struct Brain { unsigned short bits; };

INLINE Single to_single(double a) {
  float result;
  asm("cvt.rn.f32.f64 %0, %1;" : "=f"(result) : "d"(a));
  return result;
}
INLINE double to_double(Single a) {
  double result;
  asm("cvt.f64.f32 %0, %1;" : "=d"(result) : "f"(a.value));
  return result;
}
INLINE Single from_half(Half a) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(a.bits));
  return result;
}
INLINE Half to_half(Single a) {
  unsigned short result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result) : "f"(a.value));
  return {result};
}
INLINE Single from_brain(Brain a) { return __uint_as_float((unsigned)a.bits << 16); }
INLINE Brain to_brain(Single a) {
  const unsigned bits = __float_as_uint(a);
  return {(unsigned short)(a != a ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)};
}

// 16 bytes in one access. Left to itself, the optimizer splits some of them up.
struct Words { unsigned x, y, z, w; };
INLINE Words load_words(const void* a) {
  Words result;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(result.x), "=r"(result.y), "=r"(result.z), "=r"(result.w)
               : "l"(a) : "memory");
  return result;
}
INLINE void store_words(void* a, Words b) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
               : : "l"(a), "r"(b.x), "r"(b.y), "r"(b.z), "r"(b.w) : "memory");
}

// One element, or N that fill whole Words.
template <class T, int N> struct Pack { T at[N]; };

template <int N, class T> INLINE Pack<T, N> load(const T* place) {
  Pack<T, N> pack;
  if constexpr (N == 1) pack.at[0] = *place;
  else {
#pragma unroll
    for (int at = 0; at < N; at += 16 / sizeof(T)) {
      const Words words = load_words(place + at);
      memcpy(pack.at + at, &words, 16);
    }
  }
  return pack;
}
template <int N, class T> INLINE void store(T* place, const Pack<T, N>& pack) {
  if constexpr (N == 1) *place = pack.at[0];
  else {
#pragma unroll
    for (int at = 0; at < N; at += 16 / sizeof(T)) {
      Words words;
      memcpy(&words, pack.at + at, 16);
      store_words(place + at, words);
    }
  }
}
template <class... T> INLINE bool aligned(const T*... places) {
  return (0 | ... | (Index)places) % 16 == 0;
}

// NaN if either is.
template <class Real> INLINE Real larger(Real a, Real b) { return a < b || b != b ? b : a; }

// The threads that share one stretch of elements.
struct Team {
  Index member, size;

  // These are for a whole block, or for a team within one warp whose size is a power of two.
  INLINE unsigned mask() const {
    return size < 32 ? ~0u >> (32 - size) << (threadIdx.x % 32 - member) : ~0u;
  }
  INLINE void meet() const {
    if (size > 32) __syncthreads();
    else __syncwarp(mask());
  }

  // Every member gets the same result, combined in the same order each time.
  template <bool sums, class Real> INLINE Real reduce(Real part) const {
    const auto both = [](Real a, Real b) { return sums ? a + b : larger(a, b); };
    for (int distance = size < 32 ? size / 2 : 16; distance; distance /= 2)
      part = both(part, Real(__shfl_xor_sync(mask(), part, distance)));
    if (size <= 32) return part;
    __shared__ Real warps[32];
    if (member % 32 == 0) warps[member / 32] = part;
    __syncthreads();
    part = warps[0];
    for (int warp = 1; warp < size / 32; ++warp) part = both(part, warps[warp]);
    __syncthreads();  // The next reduction writes there again.
    return part;
  }

  // Gives a row's mark a new value, and every member the old one. Of the teams that meet the same
  // row, only one gets it.
  INLINE Index claim(int* mark, int now) const {
    double old = 0;
    if (member == 0) old = *mark == now ? now : atomicExch(mark, now);
    return reduce<true>(old);
  }
};

// The last of the ascending starts[0 .. groups) that is not above a place, or else the first.
INLINE Index group_of(const Index* starts, Index groups, Index place) {
  Index low = 0;
  for (Index high = groups; high - low > 1;) {
    const Index middle = (low + high) / 2;
    if (starts[middle] <= place) low = middle;
    else high = middle;
  }
  return low;
}

// Whether one of the groups that begin at starts[0 .. groups] has all of [first, last).
INLINE bool in_one_group(const Index* starts, Index groups, Index first, Index last) {
  const Index group = group_of(starts, groups, first);
  return starts[group] <= first && last <= starts[group + 1];
}

// The tasks of one launch. Each has the blocks from its first_block on.
template <class Task, int N> struct Batch {
  Task tasks[N];

  INLINE const Task& mine() const {
    int at = 0;
#pragma unroll
    for (int step = 128; step; step /= 2)
      if (step < N && at + step < N && tasks[at + step].first_block <= blockIdx.x) at += step;
    return tasks[at];
  }
};
