#include "amx_check.h"

static_assert(headrace::kHasAmx);

// Bochs 3.0 takes the signed bytes of a tile product for unsigned. So this draws only what amx_check.h turns into
// positive numbers, and into weights without a sign bit.
struct WithoutSigns {
  std::minstd_rand random;

  unsigned long operator()() {
    while (true) {
      const unsigned long number = random();
      if (number % 2001 > 1000 && !(number >> 8 & 0x88)) return number;
    }
  }
};

bool try_amx() { return headrace::amx_agrees<WithoutSigns>(); }
