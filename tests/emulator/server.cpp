// The process in which kernels run. It reads launches from stdin and answers each with a line.
// Any fault ends it, with a report on stderr. It keeps no state that a restart would lose.
//
// Usage: server <arena's file descriptor> <arena's address> <arena's bytes>
#include <dlfcn.h>
#include <link.h>
#include <pmmintrin.h>
#include <sanitizer/asan_interface.h>
#include <sys/time.h>

#include <cstring>
#include <vector>

#include "block.h"

namespace cupyloss {
// What `dynamic_shared` declares. It is larger than any GPU's, and poisoned past a launch's size.
alignas(16) thread_local char shared_bytes[1 << 20];
}  // namespace cupyloss

namespace emulator {

constexpr int kCpuSecondsPerLaunch = 120;

// The fixed part of a request; `_REQUEST` in server.py packs it.
struct Request {
  long blocks, threads_x, threads_y, shared, wave, reverse, garbage;
  long path_bytes, geometry_bytes, argument_bytes, allocations;
};

struct Span {
  char* start;
  size_t bytes;
};

template <class T>
static std::vector<T> receive(size_t count) {
  std::vector<T> items(count);
  if (fread(items.data(), sizeof(T), count, stdin) != count) _Exit(0);
  return items;
}

// Returns the kernel's `__shared__` variables: its thread-local segment.
static Span static_shared(void* library) {
  size_t module = 0;
  dlinfo(library, RTLD_DI_TLS_MODID, &module);
  if (!module) return {};
  struct Search {
    size_t module, bytes;
  } search{module, 0};
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* data) {
        auto& search = *static_cast<Search*>(data);
        if (info->dlpi_tls_modid != search.module) return 0;
        for (int i = 0; i < info->dlpi_phnum; ++i) {
          if (info->dlpi_phdr[i].p_type == PT_TLS) search.bytes = info->dlpi_phdr[i].p_memsz;
        }
        return 1;
      },
      &search);
  // The segment is made on first use, which this is.
  using Lookup = char* (*)(const size_t* module_and_offset);
  static const auto lookup = reinterpret_cast<Lookup>(dlsym(RTLD_DEFAULT, "__tls_get_addr"));
  const size_t first_byte[] = {module, 0};
  return {lookup(first_byte), search.bytes};
}

static void serve_one_launch() {
  const Request request = receive<Request>(1)[0];
  const auto path = receive<char>(request.path_bytes);
  const auto geometry = receive<char>(request.geometry_bytes);
  const auto arguments = receive<char>(request.argument_bytes);
  auto accessible = receive<Span>(request.allocations);

  void* library = dlopen(path.data(), RTLD_NOW);
  if (!library) fail(dlerror());
  const auto* entry = static_cast<const Entry*>(dlsym(library, "entry"));
  if (entry->geometry_bytes != geometry.size() || entry->argument_bytes != arguments.size()) {
    fail("the host packed another number of bytes than the kernel takes");
  }

  const Span shared[] = {{cupyloss::shared_bytes, size_t(request.shared)}, static_shared(library)};
  accessible.push_back(shared[0]);
  for (const Span& span : accessible) __asan_unpoison_memory_region(span.start, span.bytes);

  // An endless loop ends the process with SIGVTALRM.
  const itimerval limit{{}, {kCpuSecondsPerLaunch, 0}};
  setitimer(ITIMER_VIRTUAL, &limit, nullptr);

  block = {entry, geometry.data(), arguments.data(), int(request.wave), bool(request.reverse)};
  gridDim = {unsigned(request.blocks), 1, 1};
  blockDim = {unsigned(request.threads_x), unsigned(request.threads_y), 1};
  for (int i = 0; i < request.blocks; ++i) {
    blockIdx = {unsigned(in_order(i, request.blocks)), 0, 0};
    for (const Span& span : shared) memset(span.start, request.garbage, span.bytes);
    run_block();
  }

  for (const Span& span : accessible) __asan_poison_memory_region(span.start, span.bytes);
}

}  // namespace emulator

int main(int, char** argv) {
  void* const arena = reinterpret_cast<void*>(atol(argv[2]));
  const size_t bytes = atol(argv[3]);
  if (mmap(arena, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, atoi(argv[1]), 0) != arena) {
    emulator::fail("cannot map the arena at its address");
  }
  __asan_poison_memory_region(arena, bytes);
  __asan_poison_memory_region(cupyloss::shared_bytes, sizeof(cupyloss::shared_bytes));

  // CuPy compiles with float denormals flushed. The CPU's switch flushes doubles as well.
  _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
  _MM_SET_DENORMALS_ZERO_MODE(_MM_DENORMALS_ZERO_ON);

  while (true) {
    emulator::serve_one_launch();
    puts(".");
    fflush(stdout);
  }
}
