gradwire_module(capi SOURCES codec.cpp sharer.cpp status.cpp transport.cpp USES gradwire_share)
