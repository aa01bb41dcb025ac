#pragma once

#include "gradwire/view.hpp"

namespace gradwire::cli::bench {

/// One thread's part of Machine::add.
void add_on_cpu(View sums, ConstView values);

/// One thread's part of Machine::fill.
void fill_on_cpu(View target);

}  // namespace gradwire::cli::bench
