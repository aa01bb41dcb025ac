#pragma once

#include <cstdio>
#include <cstdlib>

/// The clients use nothing but gradwire, so that they build against an installed copy.
inline void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "wrong: %s\n", what);
  std::_Exit(EXIT_FAILURE);
}
