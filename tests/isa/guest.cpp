// Runs under qemu-user, and makes the calls of guest.py into the library that its argument names.
//
// The arguments point into Python's memory. The first touch of such a page faults, and Python then sends it, to be
// mapped at the same address here. After the call, all those pages go back.
#include <dlfcn.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>

constexpr long kPageBytes = 4096, kMostPages = 1 << 20;
enum Kind : int64_t { kWantsPage, kReturnsPage, kResult };

struct Call {
  char name[32];
  int64_t arguments[6];
};

char* pages[kMostPages];
long num_pages;

// The C library's version clears memory with `dc zva`, which qemu 7 does not resume correctly after a fault.
extern "C" void* memset(void* to, int byte, size_t size) noexcept {
  for (size_t i = 0; i < size; i++) static_cast<volatile char*>(to)[i] = byte;
  return to;
}

template <class Move, class Bytes>
void move_all(Move move, int file, Bytes* bytes, long size) {
  for (long done = 0, count; done < size; done += count) {
    if ((count = move(file, bytes + done, size - done)) <= 0) _exit(0);  // Python has hung up
  }
}

void send(Kind kind, int64_t value) {
  const int64_t message[] = {kind, value};
  move_all(write, STDOUT_FILENO, reinterpret_cast<const char*>(message), sizeof message);
}

void fetch_page(int, siginfo_t* fault, void*) {
  char* page = reinterpret_cast<char*>(reinterpret_cast<intptr_t>(fault->si_addr) & -kPageBytes);
  send(kWantsPage, reinterpret_cast<intptr_t>(page));
  if (num_pages == kMostPages || mmap(page, kPageBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != page) abort();
  move_all(read, STDIN_FILENO, page, kPageBytes);
  pages[num_pages++] = page;
}

int main(int, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return std::fprintf(stderr, "%s\n", dlerror());
  struct sigaction action = {};
  action.sa_sigaction = fetch_page, action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, nullptr);

  // Every function takes and returns only integers and pointers, which pass in the same registers.
  using Function = int64_t (*)(int64_t, int64_t, int64_t, int64_t, int64_t, int64_t);
  while (true) {
    Call call;
    move_all(read, STDIN_FILENO, reinterpret_cast<char*>(&call), sizeof call);
    const auto [a, b, c, d, e, f] = call.arguments;
    const int64_t result = reinterpret_cast<Function>(dlsym(library, call.name))(a, b, c, d, e, f);
    while (num_pages) {
      char* page = pages[--num_pages];
      send(kReturnsPage, reinterpret_cast<intptr_t>(page));
      move_all(write, STDOUT_FILENO, page, kPageBytes);
      munmap(page, kPageBytes);
    }
    send(kResult, result);
  }
}
