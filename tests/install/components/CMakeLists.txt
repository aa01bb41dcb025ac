cmake_minimum_required(VERSION 3.25)
project(components_user LANGUAGES CXX)

find_package(gradwire 0.2 REQUIRED COMPONENTS linalg mpi nccl)
add_executable(components_client ../components_client.cpp)
target_link_libraries(components_client PRIVATE gradwire::linalg gradwire::mpi gradwire::nccl)
