/* What the Python package needs beyond gradwire.h. It is not API, and may change in any version. */
#ifndef GRADWIRE_DETAIL_H
#define GRADWIRE_DETAIL_H

#include "gradwire/gradwire.h"

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

/* Takes one value of a document, as text. `pointer` is its place, such as "/rows/0/bits", and `type` is
 * "null", "bool", "int", "float", "str", or "list" for an empty one. */
typedef void (*gradwire_detail_sink)(const char* pointer, const char* type, const char* text);

/* Gives "/NAME/summary", "/NAME/example" and "/NAME/flags" for each command of `python -m gradwire`. */
gradwire_status gradwire_detail_list_commands(gradwire_detail_sink sink);

/* Runs a command with `count` flags and as many values. Gives its document as "/json", and its table as
 * "/text". */
gradwire_status gradwire_detail_run_command(const char* command, const char* const* flags,
                                            const char* const* values, int64_t count,
                                            gradwire_detail_sink sink);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif /* GRADWIRE_DETAIL_H */
