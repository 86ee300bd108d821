// Runs one block, with a fibre for each GPU thread.
//
// A thread runs until it has to meet others, and a wave until it reaches a barrier of the block.
// That is as far apart as a GPU may let them drift, so a missing barrier gives a wrong result in
// one of the two orders.
#pragma once

#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <initializer_list>

#include "hip.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

// Saves the registers that a call must preserve, and resumes the stack `to`. ucontext would make a
// system call for each switch, which is forty times as slow.
extern "C" void switch_stack(void** from, void* to);
asm(R"(
.pushsection .text
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
.popsection
)");

namespace emulator {

constexpr int kMaxThreads = 1024;
constexpr int kSavedRegisters = 6;
constexpr long kPage = 4096;
constexpr long kStackBytes = 65 * kPage;

struct Fibre {
  void* stack;
  dim3 index;
  int lane;
  Wait wait;
  int detail;
  unsigned value;
  unsigned long long result;
};

struct Block {
  const Entry* entry;
  const void *geometry, *arguments;
  int wave;
  bool reverse;
};

static Block block;
static Fibre fibres[kMaxThreads];
static Fibre* running;
static void* scheduler_stack;

[[noreturn]] static void fail(const char* message) {
  fprintf(stderr, "%s (block %u)\n", message, blockIdx.x);
  _Exit(1);
}

int lane() { return running->lane; }

unsigned long long meet(Wait wait, unsigned value, int detail) {
  Fibre& self = *running;
  self.wait = wait;
  self.value = value;
  self.detail = detail;
  switch_stack(&self.stack, scheduler_stack);
  return self.result;
}

static void run_thread() {
  block.entry->call(block.geometry, block.arguments);
  meet(Wait::kFinished, 0, 0);
}

static char* map_stacks() {
  auto* stacks = static_cast<char*>(mmap(nullptr, kMaxThreads * kStackBytes, PROT_READ | PROT_WRITE,
                                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  if (stacks == MAP_FAILED) fail("cannot map the fibres' stacks");
  for (int i = 0; i < kMaxThreads; ++i) mprotect(stacks + i * kStackBytes, kPage, PROT_NONE);
  return stacks;
}

static void start(int thread) {
  static char* const stacks = map_stacks();
  // Staggered, or the tops of all stacks would compete for the same cache sets.
  auto* top = reinterpret_cast<void**>(stacks + (thread + 1) * kStackBytes - thread % 64 * 64);
  *--top = nullptr;  // The return address at which a sanitizer's stack trace ends.
  *--top = reinterpret_cast<void*>(run_thread);
  fibres[thread] = {
      top - kSavedRegisters, {thread % blockDim.x, thread / blockDim.x, 0}, thread % block.wave};
}

static int in_order(int i, int count) { return block.reverse ? count - 1 - i : i; }

static void require_same_wait(const Fibre& a, const Fibre& b) {
  if (a.wait == b.wait && (a.wait != Wait::kBlock || a.detail == b.detail)) return;
  static const char* const kNames[] = {"",          "__syncthreads", "a wave barrier",
                                       "a shuffle", "a ballot",      "the kernel's end"};
  for (const Fibre* fibre : {&a, &b}) {
    fprintf(stderr, "thread %td is at %s", fibre - fibres, kNames[int(fibre->wait)]);
    fprintf(stderr, fibre->wait == Wait::kBlock ? " on line %d\n" : "\n", fibre->detail);
  }
  fail("deadlock: these threads never meet");
}

static void exchange(Fibre* lanes) {
  if (lanes->wait == Wait::kShuffle) {
    for (int i = 0; i < block.wave; ++i) {
      lanes[i].result = lanes[lanes[i].detail & (block.wave - 1)].value;
    }
  } else if (lanes->wait == Wait::kBallot) {
    unsigned long long votes = 0;
    for (int i = 0; i < block.wave; ++i) votes |= 1ull * lanes[i].value << i;
    for (int i = 0; i < block.wave; ++i) lanes[i].result = votes;
  }
}

// Runs a wave up to the block's next barrier, or to its end.
static void run_wave(Fibre* lanes) {
  do {
    for (int i = 0; i < block.wave; ++i) {
      running = &lanes[in_order(i, block.wave)];
      threadIdx = running->index;
      switch_stack(&scheduler_stack, running->stack);
    }
    for (int i = 1; i < block.wave; ++i) require_same_wait(lanes[0], lanes[i]);
    exchange(lanes);
  } while (lanes->wait != Wait::kBlock && lanes->wait != Wait::kFinished);
}

static void run_block() {
  const int threads = blockDim.x * blockDim.y, waves = threads / block.wave;
  for (int thread = 0; thread < threads; ++thread) start(thread);
  do {
    for (int i = 0; i < waves; ++i) run_wave(&fibres[in_order(i, waves) * block.wave]);
    for (int i = 1; i < waves; ++i) require_same_wait(fibres[0], fibres[i * block.wave]);
  } while (fibres->wait != Wait::kFinished);
}

}  // namespace emulator
