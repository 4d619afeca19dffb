// Runs a grid on one host thread. Each CUDA thread goes as far as it can before the next starts,
// so one that should have waited for its neighbours reads or overwrites the wrong values.

#include <ucontext.h>

namespace {

constexpr unsigned WARP = 32;

struct Lane {
  ucontext_t context;
  bool done;
  unsigned awaited;  // the mask that it waits with, or 0
  int distance;
  double sent, received;
  alignas(64) char stack[1 << 18];
};

Lane lanes[WARP];
ucontext_t scheduler;
unsigned running;
void (*body)(void*);
void* argument;

void start() {
  body(argument);
  lanes[running].done = true;
}

// Lets the lanes of a mask go on, if all of them wait with it.
bool release(unsigned mask) {
  for (unsigned at = 0; at < WARP; ++at)
    if (mask >> at & 1 && (lanes[at].awaited != mask || !(mask >> (at ^ lanes[at].distance) & 1)))
      return false;
  for (unsigned at = 0; at < WARP; ++at)
    if (mask >> at & 1) {
      lanes[at].received = lanes[at ^ lanes[at].distance].sent;
      lanes[at].awaited = 0;
    }
  return true;
}

bool run_warp(unsigned first, unsigned* thread) {
  for (Lane& lane : lanes) {
    getcontext(&lane.context);
    lane.context.uc_stack = {lane.stack, 0, sizeof lane.stack};
    lane.context.uc_link = &scheduler;
    lane.done = lane.awaited = 0;
    makecontext(&lane.context, start, 0);
  }
  for (bool moved = true; moved;) {
    moved = false;
    for (running = 0; running < WARP; ++running) {
      Lane& lane = lanes[running];
      if (lane.done || (lane.awaited && !release(lane.awaited)) || lane.awaited) continue;
      *thread = first + running;
      swapcontext(&scheduler, &lane.context);
      moved = true;
    }
  }
  for (Lane& lane : lanes)
    if (!lane.done) return false;
  return true;
}

}  // namespace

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
    else
      for (unsigned first = 0; first < threads; first += WARP)
        if (!run_warp(first, thread)) return "a warp waits for lanes that never come";
  }
  return nullptr;
}
