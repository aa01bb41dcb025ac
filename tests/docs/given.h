#pragma once

/* What the manual's C blocks take for granted. A block reports a failure by exiting. */

#include <gradwire/gradwire.h>
#include <stdio.h>
#include <stdlib.h>

#define C_BLOCK(name) void name(gradwire_transport* transport, float* data, int64_t count)
