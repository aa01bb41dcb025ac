# What `pip install` adds to python/gradwire: the C library, as one plain file.

set_property(TARGET libgradwire PROPERTY VERSION)
set_property(TARGET libgradwire PROPERTY SOVERSION)

# An interpreter may bring an older libstdc++ than the compiler's, as Conda's does. libgomp stays shared, so
# that a process has one pool of threads, also with PyTorch in it.
include(CheckLinkerFlag)
check_linker_flag(CXX -static-libstdc++ GRADWIRE_HAS_STATIC_LIBSTDCXX)
if(GRADWIRE_HAS_STATIC_LIBSTDCXX)
  target_link_options(libgradwire PRIVATE -static-libstdc++)
endif()

install(TARGETS libgradwire LIBRARY DESTINATION gradwire COMPONENT wheel)
