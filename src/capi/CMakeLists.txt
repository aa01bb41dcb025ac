gradwire_module(capi SOURCES callback_transport.cpp codec.cpp sharer.cpp status.cpp transport.cpp USES gradwire_share)
