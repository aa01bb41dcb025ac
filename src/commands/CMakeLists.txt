# The program links these beside libgradwire.so, so they name none of the modules that have public functions.
gradwire_module(units SOURCES units.cpp)
gradwire_module(commands OPENMP SOURCES answer.cpp info.cpp plan.cpp plan_model.cpp USES gradwire_units)
