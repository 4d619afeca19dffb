// Runs a grid on one host thread. Each CUDA thread goes as far as it can before the next starts,
// so one that should have waited for its neighbours reads or overwrites the wrong values.

#include <ucontext.h>

namespace {

constexpr unsigned WARP = 32, BLOCK = 1024;

struct Lane {
  ucontext_t context;
  bool done, at_barrier;
  unsigned awaited;  // the mask that it waits with, or 0
  int distance;
  double sent, received;
  alignas(64) char stack[1 << 18];
};

Lane lanes[BLOCK];
ucontext_t scheduler;
unsigned running;
void (*body)(void*);
void* argument;

void start() {
  body(argument);
  lanes[running].done = true;
}

// Lets the lanes of a mask go on, if all of them wait with it.
bool release(Lane* warp, unsigned mask) {
  for (unsigned at = 0; at < WARP; ++at)
    if (mask >> at & 1 && (warp[at].awaited != mask || !(mask >> (at ^ warp[at].distance) & 1)))
      return false;
  for (unsigned at = 0; at < WARP; ++at)
    if (mask >> at & 1) {
      warp[at].received = warp[at ^ warp[at].distance].sent;
      warp[at].awaited = 0;
    }
  return true;
}

// Runs one warp until it has ended, or waits for something outside it.
void run_warp(unsigned first, unsigned* thread) {
  for (bool moved = true; moved;) {
    moved = false;
    for (running = first; running < first + WARP; ++running) {
      Lane& lane = lanes[running];
      if (lane.done || lane.at_barrier) continue;
      if ((lane.awaited && !release(lanes + first, lane.awaited)) || lane.awaited) continue;
      *thread = running;
      swapcontext(&scheduler, &lane.context);
      moved = true;
    }
  }
}

bool run_block(unsigned threads, unsigned* thread) {
  for (unsigned at = 0; at < threads; ++at) {
    Lane& lane = lanes[at];
    getcontext(&lane.context);
    lane.context.uc_stack = {lane.stack, 0, sizeof lane.stack};
    lane.context.uc_link = &scheduler;
    lane.done = lane.at_barrier = lane.awaited = 0;
    makecontext(&lane.context, start, 0);
  }
  for (;;) {
    for (unsigned first = 0; first < threads; first += WARP) run_warp(first, thread);
    unsigned done = 0, arrived = 0;
    for (unsigned at = 0; at < threads; ++at) {
      done += lanes[at].done, arrived += lanes[at].at_barrier;
      lanes[at].at_barrier = false;
    }
    if (arrived < threads) return done == threads;
  }
}

}  // namespace

extern "C" void __syncthreads() {
  lanes[running].at_barrier = true;
  swapcontext(&lanes[running].context, &scheduler);
}

extern "C" double exchange(unsigned mask, double value, int distance) {
  Lane& lane = lanes[running];
  lane.awaited = mask, lane.sent = value, lane.distance = distance;
  swapcontext(&lane.context, &scheduler);
  return lane.received;
}

extern "C" const char* run_grid(void (*function)(void*), void* given, unsigned blocks,
                                unsigned threads, unsigned* block, unsigned* thread,
                                bool cooperative) {
  body = function, argument = given;
  for (*block = 0; *block < blocks; ++*block) {
    if (!cooperative)
      for (*thread = 0; *thread < threads; ++*thread) body(argument);
    else if (!run_block(threads, thread))
      return "some threads wait for others that never come";
  }
  return nullptr;
}
