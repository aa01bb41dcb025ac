#pragma once

// All of gradwire's linear algebra.

#include "gradwire/linalg/blas.hpp"
#include "gradwire/linalg/elementwise.hpp"
#include "gradwire/linalg/solvers.hpp"
