gradwire_module(capi
  SOURCES callback_transport.cpp codec.cpp commands.cpp sharer.cpp status.cpp transport.cpp
  USES gradwire_commands gradwire_share)
