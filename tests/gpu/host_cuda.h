// Just enough of CUDA and of CuPy's CArray to run transpiled kernels on the host.
// Unlike a GPU, it checks every index and notes which threads touch each element.

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <tuple>
#include <type_traits>
#include <ucontext.h>
#include <utility>
#include <vector>

#define __global__ static
#define __device__ static inline
// Blocks run one after another, so they can use the same memory.
#define __shared__ static

namespace STD = std;
using std::floor, std::isnan, std::ptrdiff_t, std::rint, std::sqrt;

template <class A, class B> std::common_type_t<A, B> min(A a, B b) { return b < a ? b : a; }
template <class A, class B> std::common_type_t<A, B> max(A a, B b) { return a < b ? b : a; }

template <class T> T floor_divide(T a, T b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }
inline int _floor_divide(int a, int b) { return floor_divide(a, b); }
inline unsigned _floor_divide(unsigned a, unsigned b) { return a / b; }
inline long long _floor_divide(long long a, long long b) { return floor_divide(a, b); }

inline int __float_as_int(float value) { int bits; std::memcpy(&bits, &value, 4); return bits; }
inline float __int_as_float(int bits) { float value; std::memcpy(&value, &bits, 4); return value; }

// What `users` holds for an element that more than one thread has touched.
constexpr int SEVERAL = -1, ATOMIC = -2;
struct OutOfBounds {};

struct Argument {
  char* data;
  int* users;  // For each element: 0, its one thread's number plus 1, SEVERAL or ATOMIC.
  ptrdiff_t bytes, shape[4];
};

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

static struct {
  void (*body)();
  Argument* arguments;
  int count, started, thread, nested;
  bool backwards, has_barriers;
} launched;

static void run_next_thread() {
  int number = launched.started++, threads = gridDim.x * blockDim.x;
  auto before = std::make_tuple(launched.thread, blockIdx.x, threadIdx.x);
  launched.thread = launched.backwards ? threads - 1 - number : number;
  blockIdx.x = launched.thread / blockDim.x;
  threadIdx.x = launched.thread % blockDim.x;
  launched.body();
  std::tie(launched.thread, blockIdx.x, threadIdx.x) = before;
}

static bool threads_left() { return launched.started < int(gridDim.x * blockDim.x); }

// In a kernel with barriers, each thread of the running block is a coroutine.
constexpr size_t STACK_BYTES = 1 << 17;
enum Status { SUCCESS, OUT_OF_BOUNDS, DIVERGENT_BARRIER };
static struct {
  ucontext_t scheduler;
  std::vector<ucontext_t> threads;
  std::vector<char> stacks;
  unsigned finished;
  bool out_of_bounds;
} block;

inline void __syncthreads() { swapcontext(&block.threads[threadIdx.x], &block.scheduler); }

static void run_coroutine() {
  try {
    launched.body();
  } catch (OutOfBounds) {
    block.out_of_bounds = true;
  }
  block.finished++;
}

static Status run_block() {
  block.threads.resize(blockDim.x);
  block.stacks.resize(blockDim.x * STACK_BYTES);
  block.finished = block.out_of_bounds = 0;
  for (unsigned thread = 0; thread < blockDim.x; thread++) {
    getcontext(&block.threads[thread]);
    block.threads[thread].uc_stack = {&block.stacks[thread * STACK_BYTES], 0, STACK_BYTES};
    block.threads[thread].uc_link = &block.scheduler;
    makecontext(&block.threads[thread], run_coroutine, 0);
  }
  while (!block.finished)
    for (unsigned thread = 0; thread < blockDim.x; thread++) {
      threadIdx.x = launched.backwards ? blockDim.x - 1 - thread : thread;
      launched.thread = blockIdx.x * blockDim.x + threadIdx.x;
      swapcontext(&block.scheduler, &block.threads[threadIdx.x]);
    }
  if (block.out_of_bounds) return OUT_OF_BOUNDS;
  return block.finished == blockDim.x ? SUCCESS : DIVERGENT_BARRIER;
}

template <class T> T exchange(T* at, T value) {
  for (Argument* each = launched.arguments; each < launched.arguments + launched.count; each++)
    if (each->data <= (char*)at && (char*)at < each->data + each->bytes)
      each->users[at - (T*)each->data] = ATOMIC;
  return std::exchange(*at, value);
}

template <class T, class V> T atomicAdd(T* at, V value) { return exchange<T>(at, *at + value); }

template <class T, class V> T atomicMax(T* at, V value) { return exchange(at, max(*at, T(value))); }

template <class T, class V> T atomicMin(T* at, V value) {
  // Another thread gets in first, as on a GPU, so what this one has just read may be stale.
  if (!launched.has_barriers && launched.nested < 8 && threads_left()) {
    launched.nested++;
    run_next_thread();
    launched.nested--;
  }
  return exchange<T>(at, min(*at, T(value)));
}

template <int> struct Dim {};

template <class T, int N, bool, bool> struct CArray {
  T* data;
  int* users;
  const ptrdiff_t* shape;
  bool outside;  // A row that does not exist may be named, but not read or written.

  auto get_shape() const {
    if constexpr (N == 1) return std::make_tuple(shape[0]);
    else return std::tuple_cat(std::make_tuple(shape[0]), _slicing(0).get_shape());
  }

  CArray<T, N - 1, true, false> _slicing(ptrdiff_t i) const {
    ptrdiff_t at = i;
    for (int axis = 1; axis < N; axis++) at *= shape[axis];
    return {data + at, users + at, shape + 1, outside || i < 0 || i >= shape[0]};
  }

  template <int FIRST = 0, class Index, int K> auto _slicing(const Index& index, Dim<K>) const {
    if constexpr (FIRST == K) return *this;
    else return _slicing(std::get<FIRST>(index)).template _slicing<FIRST + 1>(index, Dim<K>());
  }

  template <class Index> T& _indexing(const Index& index) const {
    return _slicing(index, Dim<N - 1>())[std::get<N - 1>(index)];
  }

  T& operator[](ptrdiff_t i) const {
    if (outside || i < 0 || i >= shape[0]) throw OutOfBounds();
    int own = launched.thread + 1;
    if (users[i] != ATOMIC) users[i] = users[i] == 0 || users[i] == own ? own : SEVERAL;
    return data[i];
  }
};

template <class T> T unpack(const Argument& given) {
  if constexpr (std::is_arithmetic_v<T>) return *(T*)given.data;
  else return {decltype(T::data)(given.data), given.users, given.shape, false};
}

template <class... P, size_t... I> void call(void (*kernel)(P...), std::index_sequence<I...>) {
  kernel(unpack<P>(launched.arguments[I])...);
}

template <class... P> void call(void (*kernel)(P...)) {
  call(kernel, std::index_sequence_for<P...>());
}

// Runs the threads one after another. Each runs to its end, or to the next barrier.
extern "C" Status launch(
    void (*body)(), Argument* arguments, int count, int block_count, int block_size, bool backwards,
    bool has_barriers) {
  launched = {body, arguments, count, 0, 0, 0, backwards, has_barriers};
  gridDim.x = block_count;
  blockDim.x = block_size;
  if (has_barriers) {
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
      if (Status status = run_block()) return status;
    return SUCCESS;
  }
  try {
    while (threads_left()) run_next_thread();
  } catch (OutOfBounds) {
    return OUT_OF_BOUNDS;
  }
  return SUCCESS;
}
