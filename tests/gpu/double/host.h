// Lets a C++ compiler run CUDA source on the host, unchanged. It includes nothing, for speed.

#define __device__
#define __global__
#define __shared__ static
#define __forceinline__ inline
#define __launch_bounds__(threads)

struct Position { unsigned x; };
static Position blockIdx, threadIdx;
static const char* fault;

template <class To, class From> To same_bits(From from) { return __builtin_bit_cast(To, from); }
inline unsigned __float_as_uint(float a) { return same_bits<unsigned>(a); }
inline float __uint_as_float(unsigned a) { return same_bits<float>(a); }
inline double __longlong_as_double(long long a) { return same_bits<double>(a); }

inline int atomicExch(int* place, int value) { return __atomic_exchange_n(place, value, 0); }

#define ONE(name)                                             \
  static float name(float a) { return __builtin_##name##f(a); } \
  extern "C" double name(double) noexcept;
#define TWO(name)                                                           \
  static float name(float a, float b) { return __builtin_##name##f(a, b); } \
  extern "C" double name(double, double) noexcept;
ONE(fabs) ONE(sqrt) ONE(floor) ONE(ceil) ONE(trunc) ONE(cbrt) ONE(erf) TWO(pow) TWO(fmod)
ONE(exp) ONE(expm1) ONE(log) ONE(log1p) ONE(sin) ONE(cos) ONE(tan) ONE(asin) ONE(acos) ONE(atan)
ONE(log2) ONE(log10) ONE(sinh) ONE(cosh) ONE(tanh) ONE(asinh) ONE(acosh) ONE(atanh)

// Inline PTX is interpreted by its opcode, so a wrong one gives a wrong answer here too. Its
// operands are always called result, a and b.
constexpr unsigned long long opcode(const char* text) {
  unsigned long long hash = 0;
  for (; *text && *text != ' '; ++text)
    if (*text != '"') hash = hash * 131 + *text;
  return hash;
}
template <unsigned long long> struct Instruction;
#define MEANS(text, Type, value)                                       \
  template <> struct Instruction<opcode(text)> {                       \
    static auto run(Type a, float b) { return value; }                 \
  };
MEANS("add.rn.f32", float, a + b)
MEANS("sub.rn.f32", float, a - b)
MEANS("mul.rn.f32", float, a * b)
MEANS("div.rn.f32", float, a / b)
MEANS("sqrt.rn.f32", float, sqrt(a))
MEANS("abs.f32", float, fabs(a))
MEANS("neg.f32", float, -a)
MEANS("cvt.rmi.f32.f32", float, floor(a))
MEANS("cvt.rpi.f32.f32", float, ceil(a))
MEANS("cvt.rzi.f32.f32", float, trunc(a))
MEANS("set.lt.u32.f32", float, a < b ? ~0u : 0u)
MEANS("set.le.u32.f32", float, a <= b ? ~0u : 0u)
MEANS("set.eq.u32.f32", float, a == b ? ~0u : 0u)
MEANS("set.neu.u32.f32", float, a != b ? ~0u : 0u)
MEANS("cvt.rn.f32.f64", double, (float)a)
MEANS("cvt.f64.f32", float, (double)a)
MEANS("cvt.rn.f16.f32", float, same_bits<unsigned short>((_Float16)a))
template <> struct Instruction<opcode("cvt.f32.f16")> {
  template <class Half> static float run(Half a, float) { return same_bits<_Float16>(a); }
};
struct Wide {
  char bytes[16];
  template <class Words> operator Words() const { return same_bits<Words>(*this); }
  static Wide& at(const void* place) {
    if ((unsigned long)place % 16) fault = "misaligned address";
    return *(Wide*)place;
  }
};
template <> struct Instruction<opcode("ld.global.v4.u32")> {
  static Wide run(const void* a, float) { return Wide::at(a); }
};
template <> struct Instruction<opcode("st.global.v4.u32")> {
  template <class Words> static float run(void* a, Words b) {
    Wide::at(a) = same_bits<Wide>(b);
    return 0;
  }
};
static float b, result;  // for instructions that have none
#define asm(...) result = Instruction<opcode(#__VA_ARGS__)>::run(a, b)
#define volatile(...) (""); result = Instruction<opcode(#__VA_ARGS__)>::run(a, b)
#define memcpy __builtin_memcpy

// warp.cpp supplies these.
extern "C" double exchange(unsigned mask, double value, int distance);
extern "C" const char* run_grid(void (*)(void*), void*, unsigned blocks, unsigned threads,
                                unsigned* block, unsigned* thread, bool cooperative);
extern "C" void __syncthreads();
inline void __syncwarp(unsigned mask) { exchange(mask, 0, 0); }
inline double __shfl_xor_sync(unsigned mask, double a, int by) { return exchange(mask, a, by); }
inline float __shfl_xor_sync(unsigned mask, float a, int by) { return exchange(mask, a, by); }

// Returns what went wrong, if anything did.
template <class Batch>
const char* launch(void (*kernel)(Batch), void* argument, unsigned long size, unsigned blocks,
                   unsigned threads, bool cooperative) {
  if (size != sizeof(Batch)) return "the argument has the wrong size";
  struct Call { void (*kernel)(Batch); Batch* batch; } call = {kernel, (Batch*)argument};
  const auto thread = [](void* given) { ((Call*)given)->kernel(*((Call*)given)->batch); };
  fault = nullptr;
  const char* stuck =
      run_grid(thread, &call, blocks, threads, &blockIdx.x, &threadIdx.x, cooperative);
  return stuck ? stuck : fault;
}
